"""Gumbel noise as a pure function of (seed, position, token id).

A token's noise is -log(E), with E exponential. Each block of ids draws its smallest E and the
token that has it first, and the others lie an exponential above. That is the same joint
distribution as independent draws, and it bounds a block's noise without making any of it.
"""

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.arrays import Floats, Ints

BLOCK_BITS = 8
BLOCK_TOKENS = 1 << BLOCK_BITS

# SplitMix64
_STRIDE, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = (1 << 64) - 1


def _scramble(value: int) -> int:
    value = (value + _STRIDE) & _WORD
    value = (value ^ value >> 30) * _FIRST & _WORD
    value = (value ^ value >> 27) * _SECOND & _WORD
    return value ^ value >> 31


def _bits(key: int, indices: Ints) -> NDArray[np.uint64]:
    value = indices.astype(np.uint64)
    value *= np.uint64(_STRIDE)
    value += np.uint64(key)
    value ^= value >> np.uint64(30)
    value *= np.uint64(_FIRST)
    value ^= value >> np.uint64(27)
    value *= np.uint64(_SECOND)
    value ^= value >> np.uint64(31)
    return value


def _exponential(bits: NDArray[np.uint64]) -> Floats:
    draws: Floats = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return draws


class Noise:
    def __init__(self, seed: int, position: int) -> None:
        self._block_key = _scramble(_scramble(seed) ^ position)
        self._token_key = _scramble(self._block_key)

    def peaks(self, blocks: Ints) -> tuple[Ints, Floats]:
        """For each block, the token with the most noise, and that noise."""
        luckiest, smallest = self._minima(blocks)
        return luckiest, -np.log(smallest)

    def of(self, tokens: Ints) -> Floats:
        luckiest, smallest = self._minima(tokens >> BLOCK_BITS)
        above = _exponential(_bits(self._token_key, tokens))
        above[tokens == luckiest] = 0.0
        noise: Floats = -np.log(smallest + above)
        return noise

    def _minima(self, blocks: Ints) -> tuple[Ints, Floats]:
        bits = _bits(self._block_key, blocks)
        offsets = (bits & np.uint64(BLOCK_TOKENS - 1)).astype(np.int64)
        return (blocks << BLOCK_BITS) + offsets, _exponential(bits) / BLOCK_TOKENS
