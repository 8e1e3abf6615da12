"""The sampling settings. Request fields, config keys and `Sampler` are all made from these."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Tunable(NamedTuple):
    low: float
    high: float
    stage: str = ""  # in llama-server's `samplers`. One that has a stage is a config key too
    gguf_key: str = ""  # after "general.sampling.", where a model may recommend a value


class LogitBias(Struct, frozen=True, array_like=True):
    """Two packed arrays, so that the largest is cheap to send and to apply. -inf bans a token."""

    packed_tokens: bytes = b""
    packed_values: bytes = b""

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        tokens, values = np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float32)
        return cls(tokens.tobytes(), values.tobytes())

    def __bool__(self) -> bool:
        return bool(self.packed_tokens)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_tokens, np.int32)

    @property
    def values(self) -> NDArray[np.float32]:
        return np.frombuffer(self.packed_values, np.float32)

    def bans(self, tokens: list[int]) -> list[bool]:
        found: list[bool] = np.isin(tokens, self.tokens[np.isneginf(self.values)]).tolist()
        return found

    def banning(self, tokens: Iterable[int]) -> "LogitBias":
        """Of a token that is listed twice, numpy applies the later value."""
        more = LogitBias.of(dict.fromkeys(tokens, -np.inf))
        return LogitBias(
            self.packed_tokens + more.packed_tokens, self.packed_values + more.packed_values
        )


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen. Every default leaves the model's distribution as it is."""

    seed: int = 0  # 0 <= seed < 2**64
    temperature: Annotated[float, Tunable(0, 100, "temperature", "temp")] = 1.0
    top_k: Annotated[int, Tunable(0, 2**31 - 1, "top_k", "top_k")] = 0
    top_p: Annotated[float, Tunable(0, 1, "top_p", "top_p")] = 1.0
    min_p: Annotated[float, Tunable(0, 1, "min_p", "min_p")] = 0.0
    # These two count generated tokens only.
    presence_penalty: Annotated[float, Tunable(-2, 2, "penalties")] = 0.0
    frequency_penalty: Annotated[float, Tunable(-2, 2, "penalties")] = 0.0
    # Over the last repeat_last_n tokens, prompt included; -1 is the whole sequence.
    repeat_penalty: Annotated[float, Tunable(0.01, 100, "penalties", "penalty_repeat")] = 1.0
    repeat_last_n: Annotated[int, Tunable(-1, 2**31 - 1)] = 64
    logit_bias: LogitBias = LogitBias()


# Each one's type and description, by name.
TUNABLES: dict[str, tuple[Any, Tunable]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
