"""The sampling settings. Request fields, config keys and `Sampler` are all made from these."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# llama-server's own order of the stages, which has temperature last.
LLAMA_ORDER = (
    *("penalties", "dry"),
    *("top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"),
    "temperature",
)
# As in OpenAI's API and vLLM, our filters see the distribution that the temperature has made.
DEFAULT_ORDER = (*LLAMA_ORDER[:2], "temperature", *LLAMA_ORDER[2:-1])

# Below this, dividing float32 logits by the temperature only magnifies their rounding.
GREEDY_BELOW = 1e-5
# DRY counts a longer repeat as this long, which bounds its work on a repetitive context.
MAX_REPEAT_TOKENS = 255
MAX_BREAKERS = 64
MAX_BREAKER_TAIL_TOKENS = 20

_MAX_COUNT = 2**31 - 1


class Tunable(NamedTuple):
    low: float
    high: float
    stage: str = ""  # the one in `samplers` that this setting turns on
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


class Breakers(Struct, frozen=True, array_like=True):
    """DRY's sequence breakers as tokens, because a target knows no text.

    A breaker lies within one token, or begins at the end of a head token and goes on in a tail.
    """

    whole: bytes = b""  # a bit for each token, lowest first: whether it holds a breaker
    heads: bytes = b""  # sorted int32 tokens, once for each beginning that a token ends with
    beginnings: bytes = b""  # an int32 index in `tails` for each head
    tails: tuple[tuple[bytes, ...], ...] = ()  # the runs of int32 tokens that complete a beginning


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen. Every default leaves the model's distribution as it is."""

    seed: int = 0  # 0 <= seed < 2**64
    temperature: Annotated[float, Tunable(0, 100, "temperature", "temp")] = 1.0
    top_k: Annotated[int, Tunable(0, _MAX_COUNT, "top_k", "top_k")] = 0
    top_p: Annotated[float, Tunable(0, 1, "top_p", "top_p")] = 1.0
    min_p: Annotated[float, Tunable(0, 1, "min_p", "min_p")] = 0.0
    # These two count generated tokens only.
    presence_penalty: Annotated[float, Tunable(-2, 2, "penalties")] = 0.0
    frequency_penalty: Annotated[float, Tunable(-2, 2, "penalties")] = 0.0
    # Over the last repeat_last_n tokens, prompt included; -1 is the whole sequence.
    repeat_penalty: Annotated[float, Tunable(0.01, 100, "penalties", "penalty_repeat")] = 1.0
    repeat_last_n: Annotated[int, Tunable(-1, _MAX_COUNT)] = 64
    logit_bias: LogitBias = LogitBias()
    typical_p: Annotated[float, Tunable(0, 1, "typ_p")] = 1.0
    top_n_sigma: Annotated[float, Tunable(-1, 100, "top_n_sigma")] = -1.0  # 0 is off as well
    xtc_probability: Annotated[float, Tunable(0, 1, "xtc", "xtc_probability")] = 0.0
    xtc_threshold: Annotated[float, Tunable(0, 1, gguf_key="xtc_threshold")] = 0.1
    dynatemp_range: Annotated[float, Tunable(0, 100, "temperature")] = 0.0
    dynatemp_exponent: Annotated[float, Tunable(0, 100)] = 1.0
    min_keep: Annotated[int, Tunable(0, _MAX_COUNT)] = 0
    dry_multiplier: Annotated[float, Tunable(0, 100, "dry")] = 0.0
    dry_base: Annotated[float, Tunable(1, 100)] = 1.75
    dry_allowed_length: Annotated[int, Tunable(0, MAX_REPEAT_TOKENS)] = 2
    dry_penalty_last_n: Annotated[int, Tunable(-1, _MAX_COUNT)] = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    breakers: Breakers = Breakers()  # what those come to in the model's vocabulary
    samplers: tuple[str, ...] = DEFAULT_ORDER  # a stage that is not listed is off
    min_tokens: Annotated[int, Tunable(0, _MAX_COUNT)] = 0
    end_tokens: tuple[int, ...] = ()  # those that `min_tokens` holds back
    post_sampling_probs: bool = False  # logprobs are those that the token was drawn with


# Each one's type and description, by name.
TUNABLES: dict[str, tuple[Any, Tunable]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
