"""How long a decode takes, learned while running.

Step time is linear in a batch's features, and a Kalman filter tracks the coefficients. It is
uncertain about shapes that it has not seen lately, which makes the gamma controller try them.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caravan.cluster.backend import Backend, BatchEntry, BatchKind, Clock, Floats, Logits

DEFAULT_INTER_TOKEN_MS = 100.0  # what a step aims to stay within

# Time is not quite a line in batch size: a few tokens hide behind the reading of the weights, and
# every kernel has sizes that suit it. So each of these sizes has a correction of its own, and the
# sizes between them interpolate.
_KNOT_TOKENS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64])
_PREFILL_TOKENS = 256
_CALIBRATION_CHECKS = 8
_MICRO_BATCH_TURNS = 3
_SWITCHES_REMEMBERED = 9
# The filter's standard deviations for one step, as fractions of: that step's time, the whole
# machine's speed, and a coefficient's prior spread.
MEASUREMENT_NOISE = 0.06
SPEED_PROCESS_NOISE = 0.02
COEFFICIENT_PROCESS_NOISE = 0.006


class BatchShape(NamedTuple):
    """What a decode's time depends on. Fields may be arrays, for many candidates at once."""

    tokens: ArrayLike
    outputs: ArrayLike
    cells: ArrayLike = 0  # cached cells of the batch's sequences
    pairs: ArrayLike = 0  # (token, cell) pairs attended
    masked: ArrayLike = 0  # pairs that are only masked, as in a batch of unequal runs
    decodes: ArrayLike = 1  # into which it is cut, as runs of unequal length are for a state


def shape_of(entries: Sequence[BatchEntry]) -> BatchShape:
    tokens = outputs = cells = pairs = longest = 0
    for entry in entries:
        run = entry.n_tokens
        longest = max(longest, run)
        tokens += run
        outputs += entry.n_outputs
        cells += entry.cached_len
        pairs += run * (entry.cached_len + run // 2)
    ragged = tokens != len(entries) * longest
    masked = max(0, tokens * cells - pairs) if ragged else 0
    return BatchShape(tokens, outputs, cells, pairs, masked)


# Prior (mean, spread) of each coefficient, in units of a one-token step.
_SLOPES = [
    (0.85, 1.0),  # a decode
    (0.15, 0.2),  # a token
    (0.0, 0.02),  # an output row
    (0.0, 2e-4),  # a cell
    (1e-4, 2e-4),  # a pair
    (0.0, 1e-5),  # a masked pair, which only some kernels skip
]
_CORRECTIONS = [(0.0, 0.25)] * (len(_KNOT_TOKENS) - 1)  # from the last knot on, there is none
_PRIOR_MEAN, _PRIOR_SPREAD = np.array(_SLOPES + _CORRECTIONS).T
# For each batch size up to the last knot, the weight of each correction.
_INTERPOLATION = np.transpose(
    [
        np.interp(np.arange(_KNOT_TOKENS[-1] + 1), _KNOT_TOKENS, at_knots)
        for at_knots in np.eye(len(_KNOT_TOKENS))[:-1]
    ]
)


def _features(shape: BatchShape) -> Floats:
    *sizes, decodes = shape
    tokens = np.atleast_1d(shape.tokens)
    rows = np.empty((len(tokens), len(_PRIOR_MEAN)))
    for column, values in enumerate((decodes, *sizes)):
        rows[:, column] = values
    rows[:, len(_SLOPES) :] = _INTERPOLATION[np.minimum(tokens, _KNOT_TOKENS[-1])]
    return rows


class CostCurve:
    def __init__(self) -> None:
        self.observations = 0
        self._calibration_checks = self._calibrated_tokens = 0
        self._last: Floats = _features(BatchShape(1, 1))[0]
        self._start(10.0)
        self.switch_ms = 0.0  # what a change of adapters takes, by the median of the latest
        self._switches_ms: deque[float] = deque(maxlen=_SWITCHES_REMEMBERED)
        self._begun_switch_ms: float | None = None

    def begin_switch(self, elapsed_ms: float) -> None:
        """Adapters were changed in so much time. The next decode's delay is the rest of it."""
        self._begun_switch_ms = elapsed_ms

    def predict_ms(self, shape: BatchShape, optimism: float = 0.0) -> Floats:
        """Expected times, less `optimism` standard deviations.

        What is uncertain is a shape's time relative to the last one seen, so trying it settles it.
        """
        rows = _features(shape)
        expected: Floats = np.maximum(rows @ self._mean, 1e-3)
        if optimism:
            apart = rows - np.outer(expected / max(self._last @ self._mean, 1e-3), self._last)
            deviation = np.sqrt(np.abs(((apart @ self._covariance) * apart).sum(axis=1)))
            expected = np.maximum(expected - optimism * deviation, expected / 2)
        return expected

    def step_ms(self, cached: int = 0) -> float:
        """The time to decode one token of a sequence that has `cached` before it."""
        return float(self.predict_ms(BatchShape(1, 1, cached, cached))[0])

    def prefill_token_ms(self, cached: int = 0) -> float:
        decode, token, _, cell, pair, _ = self._mean[: len(_SLOPES)].tolist()
        shared = (decode + cell * cached) / _PREFILL_TOKENS
        return max(1e-4, float(shared + token + pair * (cached + _PREFILL_TOKENS // 2)))

    def observe(self, shape: BatchShape, elapsed_ms: float) -> None:
        if self._begun_switch_ms is not None:
            delay_ms = max(0.0, elapsed_ms - float(self.predict_ms(shape)[0]))
            self._switches_ms.append(self._begun_switch_ms + delay_ms)
            self.switch_ms, self._begun_switch_ms = median_low(self._switches_ms), None
            return
        row = self._last = _features(shape)[0]
        elapsed_ms = max(elapsed_ms, 1e-3)
        if not self.observations or self._refutes_calibration(shape, elapsed_ms):
            self._calibration_checks = 0
            self._start(elapsed_ms / float(row @ _PRIOR_MEAN))
        self.observations += 1
        expected_ms = max(float(row @ self._mean), 1e-3)
        residual_ms = elapsed_ms - expected_ms

        drift = SPEED_PROCESS_NOISE
        variance = row @ self._covariance @ row + (MEASUREMENT_NOISE * expected_ms) ** 2
        if residual_ms < -3 * np.sqrt(variance):
            # Noise only slows a step, so a much faster one means that the machine's speed changed.
            drift = -residual_ms / expected_ms
        # No term can take longer than the whole step. The priors are a CPU's, and a GPU's attention
        # is far cheaper: with their spread, every large batch would look worth exploring.
        np.minimum(self._spread, elapsed_ms / np.maximum(row, 1e-9), out=self._spread)
        self._covariance += np.outer(self._mean, self._mean * drift**2)
        self._covariance += np.diag((COEFFICIENT_PROCESS_NOISE * self._spread) ** 2)
        # A slow step may be another process's doing, so the slower it is, the less it counts.
        noise = (MEASUREMENT_NOISE * min(elapsed_ms, expected_ms)) ** 2
        noise += (0.5 * max(residual_ms, 0.0)) ** 2
        shared = self._covariance @ row
        gain = shared / (row @ shared + noise)
        self._mean += gain * residual_ms
        self._covariance -= np.outer(gain, gain) * (row @ shared + noise)
        np.maximum(self._mean[: len(_SLOPES)], 0.0, out=self._mean[: len(_SLOPES)])

    def calibrate(self, times_ms: dict[int, float]) -> None:
        """Begin from times by batch size, of which any may be several times too long.

        They are taken while the rest of a cluster starts on the same cores. So each is cut to
        what the others allow, and none of them lowers the uncertainty.
        """
        times_ms = times_ms | {1: min(times_ms.values())}
        for size in sorted(times_ms):
            in_parts = (ms * size / other for other, ms in times_ms.items() if other <= size)
            times_ms[size] = min(in_parts)
            self.observe(BatchShape(size, size), times_ms[size])
        self._covariance += np.diag(self._spread**2)
        self._calibration_checks, self._calibrated_tokens = _CALIBRATION_CHECKS, max(times_ms)

    def _refutes_calibration(self, shape: BatchShape, elapsed_ms: float) -> bool:
        """Whether an early step is so much quicker than calibrated that the priors are better."""
        if not self._calibration_checks or np.max(shape.tokens) > self._calibrated_tokens:
            return False
        self._calibration_checks -= 1
        return bool(2 * elapsed_ms < self.predict_ms(shape)[0])

    def _start(self, step_ms: float) -> None:
        self._mean = _PRIOR_MEAN * step_ms
        self._spread = _PRIOR_SPREAD * step_ms
        self._covariance = np.diag(self._spread**2)


def check_numbers(outputs: Logits) -> None:
    """-inf is in order: a model may rule a token out."""
    if not np.isfinite(outputs.max(initial=0.0)):
        raise ValueError("its weights give NaN or infinity: the file is damaged or badly converted")


def warm_up(backend: Backend, costs: CostCurve, clock_ms: Clock) -> None:
    """Page the weights in and take first measurements, on a cache that is still empty."""
    limits = backend.limits
    times_ms: dict[int, float] = {}
    for turn, wanted in enumerate((1, 1, 4, 3, 2, 1, 16)):  # the first is not counted
        size = min(wanted, limits.batch_tokens, limits.ctx_size, limits.output_rows)
        started_ms = clock_ms()
        logits = backend.decode([BatchEntry(0, BatchKind.PREFILL_CHUNK, [0] * size, 0, size)])
        if turn:
            times_ms[size] = min(clock_ms() - started_ms, times_ms.get(size, np.inf))
        check_numbers(logits)
        backend.truncate(0, 0)
    costs.calibrate(times_ms)
    # A GPU sets up kernels and scratch space when it first meets a large batch, and what a token
    # costs in one cannot be told from small ones.
    size = min(limits.micro_batch_tokens, limits.batch_tokens, limits.ctx_size)
    for turn in range(_MICRO_BATCH_TURNS if size else 0):
        entries = [BatchEntry(0, BatchKind.PREFILL_CHUNK, [0] * size, 0, 0)]
        started_ms = clock_ms()
        backend.decode(entries)
        if turn:
            costs.observe(shape_of(entries), clock_ms() - started_ms)
        backend.truncate(0, 0)
