"""Gumbel noise as a pure function of (seed, position, token id).

A token's noise is -log(E), with E exponential. Each block of ids draws its smallest E and the
token that has it first, and the others lie an exponential above. That is the same joint
distribution as independent draws, and it bounds a block's noise without making any of it.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Floats, Ints

_Words = NDArray[np.uint64]

BLOCK_BITS = 8
NOISE_BLOCK_TOKENS = 1 << BLOCK_BITS

# SplitMix64
_STRIDE, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = (1 << 64) - 1
# As arrays, which numpy need not convert for every call.
_ROUNDS = [
    (np.array(n, np.uint64), np.array(m, np.uint64)) for n, m in ((30, _FIRST), (27, _SECOND))
]
_LAST_SHIFT = np.array(31, np.uint64)
_FEW_TOKENS = 10  # are quicker one by one than as an array


def _mix(key: int, index: int = 1) -> int:
    value = (key + index * _STRIDE) & _WORD
    value = (value ^ value >> 30) * _FIRST & _WORD
    value = (value ^ value >> 27) * _SECOND & _WORD
    return value ^ value >> 31


def _strided(indices: Ints) -> _Words:
    return indices.astype(np.uint64) * _STRIDE


def _mix_all(key: int, strided: _Words) -> _Words:
    value = strided + np.uint64(key)
    for shift, factor in _ROUNDS:
        value ^= value >> shift
        value *= factor
    value ^= value >> _LAST_SHIFT
    return value


@lru_cache(maxsize=8)
def blocks_of(n_tokens: int) -> tuple[Ints, _Words]:
    """Each block's first token, and its number as `_mix_all` takes it."""
    starts = np.arange(0, n_tokens, NOISE_BLOCK_TOKENS)
    return starts, _strided(starts >> BLOCK_BITS)


def _exponential(bits: int) -> float:
    return -math.log(((bits >> 12) + 0.5) * 2.0**-52)


def _exponentials(bits: _Words) -> Floats:
    draws: Floats = -np.log(((bits >> 12).view(np.int64) + 0.5) * 2.0**-52)
    return draws


class Noise:
    def __init__(self, seed: int, position: int) -> None:
        self._block_key = _mix(_mix(seed) ^ position)
        self._token_key = _mix(self._block_key)

    def peaks(self, n_tokens: int) -> tuple[Ints, Floats]:
        """For each block of a vocabulary, the token with the most noise, and that noise."""
        starts, strided = blocks_of(n_tokens)
        bits = _mix_all(self._block_key, strided)
        luckiest = starts | bits.view(np.int64) & NOISE_BLOCK_TOKENS - 1
        return luckiest, math.log(NOISE_BLOCK_TOKENS) - np.log(_exponentials(bits))

    def coin(self) -> float:
        """Uniform from 0 up to 1, and independent of every token's noise, as no token has id -1."""
        return (_mix(self._token_key, -1) >> 11) * 2.0**-53

    def at(self, token: int) -> float:
        bits = _mix(self._block_key, token >> BLOCK_BITS)
        draw = _exponential(bits) / NOISE_BLOCK_TOKENS
        if (bits ^ token) & NOISE_BLOCK_TOKENS - 1:
            draw += _exponential(_mix(self._token_key, token))
        return -math.log(draw)

    def of(self, tokens: Ints) -> Floats:
        if len(tokens) <= _FEW_TOKENS:
            return np.array([self.at(token) for token in tokens.tolist()])
        bits = _mix_all(self._block_key, _strided(tokens >> BLOCK_BITS))
        above = _exponentials(_mix_all(self._token_key, _strided(tokens)))
        above[(bits.view(np.int64) ^ tokens) & NOISE_BLOCK_TOKENS - 1 == 0] = 0.0
        noise: Floats = -np.log(_exponentials(bits) / NOISE_BLOCK_TOKENS + above)
        return noise
