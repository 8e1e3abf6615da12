"""Gumbel noise as a pure function of (seed, position, token id).

A token's noise is -log(E), with E exponential. Each block of ids draws its smallest E and the
token that has it first, and the others lie an exponential above. That is the same joint
distribution as independent draws, and it bounds a block's noise without making any of it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.arrays import Floats, Ints

BLOCK_BITS = 8
BLOCK_TOKENS = 1 << BLOCK_BITS

# SplitMix64
_STRIDE, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = (1 << 64) - 1
_FEW_TOKENS = 10  # are quicker one by one than as an array


def _mix(key: int, index: int = 1) -> int:
    value = (key + index * _STRIDE) & _WORD
    value = (value ^ value >> 30) * _FIRST & _WORD
    value = (value ^ value >> 27) * _SECOND & _WORD
    return value ^ value >> 31


def _mix_all(key: int, indices: Ints) -> NDArray[np.uint64]:
    value = indices.astype(np.uint64)
    value *= _STRIDE
    value += key
    value ^= value >> 30
    value *= _FIRST
    value ^= value >> 27
    value *= _SECOND
    value ^= value >> 31
    return value


def _exponential(bits: int) -> float:
    return -math.log(((bits >> 12) + 0.5) * 2.0**-52)


def _exponentials(bits: NDArray[np.uint64]) -> Floats:
    draws: Floats = -np.log(((bits >> 12).view(np.int64) + 0.5) * 2.0**-52)
    return draws


class Noise:
    def __init__(self, seed: int, position: int) -> None:
        self._block_key = _mix(_mix(seed) ^ position)
        self._token_key = _mix(self._block_key)

    def peaks(self, blocks: Ints) -> tuple[Ints, Floats]:
        """For each block, the token with the most noise, and that noise."""
        luckiest, smallest = self._minima(blocks)
        return luckiest, -np.log(smallest)

    def at(self, token: int) -> float:
        bits = _mix(self._block_key, token >> BLOCK_BITS)
        draw = _exponential(bits) / BLOCK_TOKENS
        if (bits ^ token) & BLOCK_TOKENS - 1:
            draw += _exponential(_mix(self._token_key, token))
        return -math.log(draw)

    def of(self, tokens: Ints) -> Floats:
        if len(tokens) <= _FEW_TOKENS:
            return np.array([self.at(token) for token in tokens.tolist()])
        luckiest, smallest = self._minima(tokens >> BLOCK_BITS)
        above = _exponentials(_mix_all(self._token_key, tokens))
        above[tokens == luckiest] = 0.0
        noise: Floats = -np.log(smallest + above)
        return noise

    def _minima(self, blocks: Ints) -> tuple[Ints, Floats]:
        bits = _mix_all(self._block_key, blocks)
        offsets = bits.view(np.int64) & BLOCK_TOKENS - 1
        return blocks << BLOCK_BITS | offsets, _exponentials(bits) / BLOCK_TOKENS
