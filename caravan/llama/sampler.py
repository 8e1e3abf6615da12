"""Chooses tokens for `Context.generate`, exactly as the cluster does."""

import math
import secrets
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from caravan.cluster.messages import Sampling
from caravan.cluster.sampling.penalties import adjust
from caravan.cluster.sampling.sampler import sample
from caravan.llama.errors import OptionError, TokenError
from caravan.llama.native import Closeable


class Sampler(Closeable):
    """The defaults leave the model's distribution as it is.

    With a seed, the same logits at the same position always give the same token.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        repeat_last_n: int = 64,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
    ) -> None:
        self._seeded = seed is not None
        self.settings = Sampling(
            seed=0 if seed is None else _whole("seed", seed, -(2**63), 2**64 - 1) % 2**64,
            temperature=_real("temperature", temperature, 0, 1e6),
            top_k=_whole("top_k", top_k, 0),
            top_p=_real("top_p", top_p, 0, 1),
            min_p=_real("min_p", min_p, 0, 1),
            presence_penalty=_real("presence_penalty", presence_penalty, -2, 2),
            frequency_penalty=_real("frequency_penalty", frequency_penalty, -2, 2),
            repeat_penalty=_real("repeat_penalty", repeat_penalty, 1e-6, 1e6),
            repeat_last_n=_whole("repeat_last_n", repeat_last_n, -1),
            logit_bias={
                _whole("a token in logit_bias", token, 0): _real("logit_bias", bias, -math.inf, 1e6)
                for token, bias in (logit_bias or {}).items()
            },
        )

    @classmethod
    def greedy(cls) -> Self:
        return cls(temperature=0.0)

    def sample(self, logits: NDArray[np.float32], tokens: list[int], prompt_tokens: int) -> int:
        """The token that follows `tokens`, of which the first `prompt_tokens` are the prompt."""
        settings, row = self.settings, np.array(logits, np.float32)
        if row.ndim != 1 or not row.size:
            raise OptionError(f"logits should be one row with a token in it, not shape {row.shape}")
        _whole("prompt_tokens", prompt_tokens, 0)
        _check_ids("logit_bias", settings.logit_bias, len(row))
        if settings.repeat_penalty != 1 or settings.presence_penalty or settings.frequency_penalty:
            _check_ids("tokens", tokens, len(row))
        if not self._seeded:
            settings = replace(settings, seed=secrets.randbits(64))
        adjust(row, settings, tokens, prompt_tokens)
        return sample(row, settings, len(tokens))

    def close(self) -> None:
        """A sampler holds no native memory; this lets it be handled like the other objects."""

    def __repr__(self) -> str:
        return repr(self.settings).replace("Sampling", "Sampler", 1)


def _check_ids(name: str, tokens: Collection[int], vocabulary_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary_size:
            raise TokenError(f"{name}: {token} is not in the vocabulary of {vocabulary_size}")


def _real(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise OptionError(f"{name} should be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)


def _whole(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise OptionError(f"{name} should be a whole number from {low} to {high}, not {value!r}")
    return int(value)
