"""Chooses tokens for `Context.generate`, exactly as the cluster does."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, ValidationError, convert
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from caravan.cluster.sampling.order import arranged, read_order
from caravan.cluster.sampling.sampler import adjust, hold_back_end, sample
from caravan.cluster.sampling.settings import (
    DEFAULT_ORDER,
    MAX_BREAKERS,
    TUNABLES,
    LogitBias,
    Sampling,
)
from caravan.llama.breakers import with_breakers
from caravan.llama.errors import OptionError, TokenError
from caravan.llama.native import Closeable
from caravan.llama.options import checked
from caravan.llama.vocabulary import Vocabulary

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Bias = Annotated[float, Meta(le=1e6)]
_Texts = Annotated[list[str], Meta(max_length=MAX_BREAKERS)]
_NOT_ARGUMENTS = ("breakers", "end_tokens", "post_sampling_probs")
_DEFAULTS = {
    name: value for name, value in asdict(Sampling()).items() if name not in _NOT_ARGUMENTS
} | {"logit_bias": None, "seed": None}
_KINDS = {
    name: Annotated[kind, Meta(ge=t.low, le=t.high)] for name, (kind, t) in TUNABLES.items()
} | {
    # These have wider limits here than in a request.
    "temperature": Annotated[float, Meta(ge=0, le=1e6)],
    "repeat_penalty": Annotated[float, Meta(ge=1e-6, le=1e6)],
}


class Sampler(Closeable):
    """The defaults leave the model's distribution as it is.

    With a seed, the same logits at the same position always give the same token.
    """

    __signature__ = Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=value)
            for name, value in _DEFAULTS.items()
        ]
    )

    def __init__(
        self,
        *,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        samplers: str | Sequence[str] = DEFAULT_ORDER,
        dry_sequence_breakers: Sequence[str] = Sampling().dry_sequence_breakers,
        **settings: float,
    ) -> None:
        self.__signature__.bind(**settings)  # an unknown name is a TypeError
        self._seeded = seed is not None
        if seed is not None and not -(2**63) <= (seed := checked("seed", seed, int)) < 2**64:
            raise OptionError(f"seed should fit in 64 bits, not {seed}")
        biases = {
            checked("a token in logit_bias", token, _Count): checked("logit_bias", bias, _Bias)
            for token, bias in (logit_bias or {}).items()
        }
        with np.errstate(over="ignore"):  # below float32's range, a bias is a ban
            packed = LogitBias.of(biases)
        self._biases = biases
        given = Sampling(
            seed=(seed or 0) % 2**64,
            logit_bias=packed,
            dry_sequence_breakers=_texts("dry_sequence_breakers", dry_sequence_breakers),
            **{name: checked(name, value, _KINDS[name]) for name, value in settings.items()},
        )
        names = samplers if isinstance(samplers, str) else _texts("samplers", samplers)
        try:
            self.settings = arranged(given, read_order(names))
        except ValueError as error:
            raise OptionError(f"samplers: {error}") from None

    @classmethod
    def greedy(cls) -> Self:
        return cls(temperature=0.0)

    def sample(
        self,
        logits: NDArray[np.float32],
        tokens: list[int],
        prompt_tokens: int,
        vocabulary: Vocabulary | None = None,
    ) -> int:
        """The token that follows `tokens`, of which the first `prompt_tokens` are the prompt.

        Only DRY's breakers and `min_tokens` need the model's vocabulary.
        """
        settings, row = self.settings, np.array(logits, np.float32)
        if row.ndim != 1 or not row.size:
            raise OptionError(f"logits should be one row with a token in it, not shape {row.shape}")
        checked("prompt_tokens", prompt_tokens, _Count)
        _check_ids("logit_bias", self._biases, len(row))
        by_count = settings.presence_penalty or settings.frequency_penalty
        if by_count or settings.repeat_penalty != 1 or settings.dry_multiplier:
            _check_ids("tokens", tokens, len(row))
        if settings.min_tokens or (settings.dry_multiplier and settings.dry_sequence_breakers):
            if vocabulary is None:
                name = "min_tokens" if settings.min_tokens else "dry_sequence_breakers"
                raise OptionError(f"{name} needs vocabulary=model.vocabulary")
            settings = replace(settings, end_tokens=tuple(vocabulary.end_tokens))
            settings = with_breakers(settings, vocabulary)
        if not self._seeded:
            settings = replace(settings, seed=secrets.randbits(64))
        late = adjust(row, settings, tokens, prompt_tokens)
        hold_back_end(row, settings, max(0, len(tokens) - prompt_tokens))
        return sample(row, settings, len(tokens), late)

    def __repr__(self) -> str:
        fields = {name: getattr(self.settings, name) for name in _DEFAULTS}
        fields["logit_bias"] = self._biases
        return f"Sampler({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def _texts(name: str, value: object) -> tuple[str, ...]:
    try:
        return tuple(convert(value, _Texts))
    except ValidationError:
        wanted = f"a list of up to {MAX_BREAKERS} texts"
        raise OptionError(f"{name} should be {wanted}, not {value!r}") from None


def _check_ids(name: str, tokens: Collection[int], vocabulary_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary_size:
            raise TokenError(f"{name}: {token} is not in the vocabulary of {vocabulary_size}")
