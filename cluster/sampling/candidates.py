"""The tokens that are still in the running, and the stages that narrow them, as llama.cpp's do.

A filter finds its cut without sorting more than the tokens near it, and tokens that tie at the
cut all stay, but for top-k.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Ints, Logits
from caravan.cluster.sampling.noise import NOISE_BLOCK_TOKENS, Noise
from caravan.cluster.sampling.row import Row, weights
from caravan.cluster.sampling.settings import GREEDY_BELOW, Sampling

_BINS = 1024
_BINNED_NATS = 128.0  # a token that is further from the cut's origin has no weight in float32
_LOWEST = -1e12  # its square fits float32, and so does its quotient by any temperature


@lru_cache(maxsize=8)
def _all_tokens(n_tokens: int) -> Ints:
    return np.arange(n_tokens)


class Candidates:
    """Their probabilities are softmax(logits / temperature). The row itself is never changed."""

    def __init__(self, row: Logits, settings: Sampling, noise: Noise) -> None:
        self.tokens, self.logits, self.temperature = _all_tokens(len(row)), row, 1.0
        self._settings, self._noise = settings, noise
        self._vocabulary_size = len(row)
        # llama.cpp leaves banned tokens in its list until a filter cuts it, and dynamic
        # temperature and `min_keep` count them.
        self._listed = len(row)

    def row(self) -> Logits:
        """Their logits at their places in the vocabulary, with every other token banned."""
        if self.tokens is _all_tokens(self._vocabulary_size):
            return self.logits
        row = np.full(self._vocabulary_size, -np.inf, np.float32)
        row[self.tokens] = self.logits
        return row

    def penalise(self, penalty: Callable[[Logits], None]) -> None:
        row = self.row() / self.temperature
        penalty(row)
        self.logits, self.temperature = row[self.tokens], 1.0

    def scale(self) -> None:
        """Dynamic temperature goes from the bottom of its range to the top as entropy grows."""
        settings = self._settings
        temperature = settings.temperature
        if spread := settings.dynatemp_range:
            low, high = max(0.0, temperature - spread), temperature + spread
            self._drop_banned()
            nats = self._nats_below_top()
            masses = np.exp(-nats)
            entropy = _mean(nats, masses) + math.log(masses.sum())
            share = min(1.0, entropy / math.log(max(2, self._listed)))
            temperature = low + (high - low) * share**settings.dynatemp_exponent
        if temperature < GREEDY_BELOW:
            self._take(self.logits.argmax(0, keepdims=True))
        else:
            self.temperature = temperature

    def top_n_sigma(self) -> None:
        if (sigmas := self._settings.top_n_sigma) > 0:
            self._drop_banned()
            floor = self.logits.max() - sigmas * self.logits.std()
            self._take((self.logits >= floor).nonzero()[0])

    def top_k(self) -> None:
        count = self._settings.top_k
        if 0 < count <= len(self.tokens) // (2 * NOISE_BLOCK_TOKENS):
            self._take(Row(self.logits).largest(count))
        elif 0 < count < len(self.tokens):
            floor = np.partition(self.logits, -count)[-count]
            above, tied = (self.logits > floor).nonzero()[0], (self.logits == floor).nonzero()[0]
            self._take(np.concatenate((above, tied[: count - len(above)])))
        self._listed = min(self._listed, count or self._listed)

    def typical_p(self) -> None:
        """Keeps those whose surprise is nearest to the entropy."""
        if (share := self._settings.typical_p) < 1.0:
            self._drop_banned()
            nats = self._nats_below_top()
            masses = np.exp(-nats)
            distances = np.abs(nats - _mean(nats, masses))
            # The heavy ones alone overstate the reach, and so say which others could matter.
            heavy, wanted = _heavy(masses, share)
            near = (distances <= _reach(distances[heavy], masses[heavy], wanted)).nonzero()[0]
            self._cut(distances, _reach(distances[near], masses[near], wanted))

    def top_p(self) -> None:
        if (share := self._settings.top_p) < 1.0:
            nats = self._nats_below_top()
            masses = np.exp(-nats)
            heavy, wanted = _heavy(masses, share)
            self._cut(nats, _reach(nats[heavy], masses[heavy], wanted))

    def min_p(self) -> None:
        if (ratio := self._settings.min_p) > 0.0:
            self._cut(self._nats_below_top(), -math.log(ratio))

    def xtc(self) -> None:
        """On a toss of the coin, drops all that reach the threshold but the least likely one."""
        settings = self._settings
        if settings.xtc_threshold > 0.5 or self._noise.coin() >= settings.xtc_probability:
            return
        masses = weights(self.logits, float(self.logits.max()), self.temperature)
        likely = (masses >= settings.xtc_threshold * masses.sum()).nonzero()[0]
        likely = likely[self.logits[likely] > -np.inf]  # which a threshold of 0 lets in
        if len(likely) > 1 and self._listed - len(likely) + 1 >= settings.min_keep:
            dropped = np.delete(likely, self.logits[likely].argmin())
            self.logits = self.logits.copy()
            self.logits[dropped] = -np.inf
            self._listed -= len(dropped)

    def _take(self, places: Ints) -> None:
        self.tokens, self.logits = self.tokens[places], self.logits[places]

    def _cut(self, distances: Logits, reach: float) -> None:
        """Keep those within reach, or the nearest `min_keep` if that is more."""
        if (least := min(self._settings.min_keep, len(distances))) > 1:
            reach = max(reach, float(np.partition(distances, least - 1)[least - 1]))
        self._take((distances <= reach).nonzero()[0])
        self._listed = max(len(self.tokens), min(self._settings.min_keep, self._listed))

    def _drop_banned(self) -> None:
        if self.logits.min() < _LOWEST:
            allowed = self.logits > -np.inf
            self.tokens = self.tokens[allowed]
            self.logits = np.maximum(self.logits[allowed], _LOWEST)

    def _nats_below_top(self) -> Logits:
        nats: Logits = self.logits.max() - self.logits
        if self.temperature != 1.0:
            nats *= 1 / self.temperature
        return nats


def _mean(values: Logits, masses: Logits) -> float:
    # A dot product would wake BLAS's threads, which take cores from the decode.
    return float((values * masses).sum() / masses.sum())


def _heavy(masses: Logits, share: float) -> tuple[Ints, float]:
    """The places of all but those too light to be needed for that share, and its mass."""
    total = float(masses.sum())
    return (masses >= (1 - share) * total / (2 * len(masses))).nonzero()[0], share * total


def _reach(distances: Logits, masses: Logits, wanted: float) -> float:
    """The least distance within which the masses come to `wanted`."""
    if len(distances) > _BINS:
        farthest = min(float(distances.max()), _BINNED_NATS) + 1e-6
        bins = (np.minimum(distances, farthest) * (_BINS / farthest)).astype(np.intp)
        totals = np.bincount(bins, masses).cumsum()
        crossing = _crossing(totals, wanted)
        wanted -= totals[crossing - 1] if crossing else 0.0
        inside = (
            (bins == crossing).nonzero()[0] if wanted > 0 else distances.argmin(0, keepdims=True)
        )
        distances, masses = distances[inside], masses[inside]
    order = distances.argsort()
    return float(distances[order[_crossing(masses[order].cumsum(dtype=np.float64), wanted)]])


def _crossing(totals: NDArray[np.floating], wanted: float) -> int:
    """Rounding may leave the last total a little short of what is wanted."""
    return int(totals.searchsorted(min(wanted, totals[-1])))


FILTERS: dict[str, Callable[[Candidates], None]] = {
    "temperature": Candidates.scale,
    "top_n_sigma": Candidates.top_n_sigma,
    "top_k": Candidates.top_k,
    "typ_p": Candidates.typical_p,
    "top_p": Candidates.top_p,
    "min_p": Candidates.min_p,
    "xtc": Candidates.xtc,
}
