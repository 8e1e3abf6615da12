"""How long a decode takes, learned while running.

Step time is linear in a batch's features, and a Kalman filter tracks the coefficients. Its doubt
about shapes that it has not seen lately is what makes the gamma controller try them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caravan.cluster.arrays import Floats
from caravan.cluster.scheduling.backend import Backend
from caravan.cluster.scheduling.batch import BatchEntry, BatchKind

# Matrix kernels take rows four at a time and leftover rows one by one, so time is a staircase in
# batch size. Small sizes also get a term each, for whatever else a device does.
_OWN_TERMS = 32
_TILED_FROM_TOKENS = 64  # where llama.cpp's CPU attention changes kernel
_JITTER = 0.06  # of one step's time
_DRIFT = 0.02  # of the whole machine's speed, each step
_WANDER = 0.006  # of a coefficient's prior spread, each step


class Shape(NamedTuple):
    """What a decode's time depends on. Fields may be arrays, for many candidates at once."""

    tokens: ArrayLike
    outputs: ArrayLike
    cells: ArrayLike = 0  # cached cells of the batch's sequences
    pairs: ArrayLike = 0  # (token, cell) pairs attended
    masked: ArrayLike = 0  # pairs that are only masked, as in a batch of unequal runs


def shape_of(entries: Sequence[BatchEntry]) -> Shape:
    tokens = outputs = cells = pairs = longest = 0
    for entry in entries:
        run = entry.n_tokens
        if run > longest:
            longest = run
        tokens += run
        outputs += entry.n_outputs
        cells += entry.cached_len
        pairs += run * (entry.cached_len + run // 2)
    ragged = tokens != len(entries) * longest
    return Shape(tokens, outputs, cells, pairs, max(0, tokens * cells - pairs) if ragged else 0)


# Prior (mean, spread) of each coefficient, in units of a one-token step.
_SLOPES = [
    (0.85, 1.0),  # a decode
    (0.15, 0.2),  # a token
    (0.0, 0.02),  # an output row
    (0.0, 2e-4),  # a cell
    (1e-4, 2e-4),  # a pair
    (3e-5, 1e-4),  # a pair, tiled
    (5e-6, 1e-5),  # a masked pair
    (5e-6, 2e-5),  # a masked pair, tiled
]
_STAIRS = [(0.0, 0.5)] * 3 + [(0.0, 0.25)] * 8 + [(0.0, 0.12)] * (_OWN_TERMS - 8)
_PRIOR_MEAN, _PRIOR_SPREAD = np.array(_SLOPES + _STAIRS).T


def _features(shape: Shape) -> Floats:
    tokens = np.atleast_1d(shape.tokens)
    rows = np.zeros((len(tokens), len(_PRIOR_MEAN) + 1))  # the last column takes what has no term
    every, tiled = np.arange(len(tokens)), tokens >= _TILED_FROM_TOKENS
    rows[:, 0] = 1.0
    rows[:, 1] = tokens
    rows[:, 2] = shape.outputs
    rows[:, 3] = shape.cells
    rows[every, 4 + tiled] = shape.pairs
    rows[every, 6 + tiled] = shape.masked
    rows[every, np.where(tokens % 4, len(_SLOPES) - 1 + tokens % 4, -1)] = 1.0
    rows[every, np.minimum(len(_SLOPES) + 2 + tokens, len(_PRIOR_MEAN))] = 1.0
    return rows[:, :-1]


class CostCurve:
    def __init__(self) -> None:
        self.observations = 0
        self._last: Floats = _features(Shape(1, 1))[0]
        self._start(10.0)

    def predict_ms(self, shape: Shape, optimism: float = 0.0) -> Floats:
        """Expected times, less `optimism` standard deviations.

        The doubt is about a shape's ratio to the last one seen, so trying the shape removes it.
        """
        rows = _features(shape)
        expected: Floats = np.maximum(rows @ self._mean, 1e-3)
        if optimism:
            apart = rows - np.outer(expected / max(self._last @ self._mean, 1e-3), self._last)
            doubt = np.sqrt(np.abs(((apart @ self._covariance) * apart).sum(axis=1)))
            expected = np.maximum(expected - optimism * doubt, expected / 2)
        return expected

    def step_ms(self) -> float:
        return float(self.predict_ms(Shape(1, 1))[0])

    def prefill_token_ms(self) -> float:
        tokens = 4 * _TILED_FROM_TOKENS
        return max(1e-4, float(self._mean[0] / tokens + self._mean[1] + self._mean[5] * tokens))

    def observe(self, shape: Shape, elapsed_ms: float) -> None:
        row = self._last = _features(shape)[0]
        elapsed_ms = max(elapsed_ms, 1e-3)
        if not self.observations:
            self._start(elapsed_ms / float(row @ _PRIOR_MEAN))
        self.observations += 1
        expected_ms = max(float(row @ self._mean), 1e-3)
        surprise_ms = elapsed_ms - expected_ms

        drift = _DRIFT
        if surprise_ms < -3 * np.sqrt(row @ self._covariance @ row + (_JITTER * expected_ms) ** 2):
            drift = -surprise_ms / expected_ms  # nothing is quick by accident
        # No term exceeds the whole. The priors are a CPU's, and a GPU's attention is far cheaper:
        # doubt that grew by their measure would have every large batch try something new.
        np.minimum(self._spread, elapsed_ms / np.maximum(row, 1e-9), out=self._spread)
        self._covariance += np.outer(self._mean, self._mean * drift**2)
        self._covariance += np.diag((_WANDER * self._spread) ** 2)
        # A slow step may be another process's doing, so the slower it is, the less it counts.
        noise = (_JITTER * min(elapsed_ms, expected_ms)) ** 2 + (0.5 * max(surprise_ms, 0.0)) ** 2
        shared = self._covariance @ row
        gain = shared / (row @ shared + noise)
        self._mean += gain * surprise_ms
        self._covariance -= np.outer(gain, gain) * (row @ shared + noise)
        np.maximum(self._mean[: len(_SLOPES)], 0.0, out=self._mean[: len(_SLOPES)])

    def sketch(self, times_ms: dict[int, float]) -> None:
        """Begin from times by batch size, of which any may be several times too long.

        They are taken while the rest of a cluster starts on the same cores. So each is cut to
        what the others allow, and none of them removes any doubt.
        """
        times_ms = times_ms | {1: min(times_ms.values())}
        for size in sorted(times_ms):
            in_parts = (ms * size / other for other, ms in times_ms.items() if other <= size)
            in_larger = (ms for other, ms in times_ms.items() if other > size and size % 4 == 0)
            times_ms[size] = min((*in_parts, *in_larger))
            self.observe(Shape(size, size), times_ms[size])
        self._covariance += np.diag(self._spread**2)

    def _start(self, step_ms: float) -> None:
        self._mean = _PRIOR_MEAN * step_ms
        self._spread = _PRIOR_SPREAD * step_ms
        self._covariance = np.diag(self._spread**2)


def warm_up(backend: Backend, costs: CostCurve, clock_ms: Callable[[], float]) -> None:
    """Page the weights in and take first measurements, on a cache that is still empty."""
    limits = backend.limits
    times_ms: dict[int, float] = {}
    # The first is not counted. Three and four are the two sides of the staircase's first step.
    for turn, wanted in enumerate((1, 1, 4, 3, 1, 16)):
        size = min(wanted, limits.batch_tokens, limits.ctx_size, limits.output_rows)
        started_ms = clock_ms()
        backend.decode([BatchEntry(0, BatchKind.PREFILL_CHUNK, [0] * size, 0, size)])
        if turn:
            times_ms[size] = min(clock_ms() - started_ms, times_ms.get(size, np.inf))
        backend.truncate(0, 0)
    costs.sketch(times_ms)
