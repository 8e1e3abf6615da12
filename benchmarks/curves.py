"""Decode times for simulations."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from caravan.cluster.costs import BatchShape

Cost = Callable[[BatchShape], float]

# Written by `python -m benchmarks.decodes --json`, on two Zen 4 cores.
MEASURED = Path(__file__).with_name("curves.json")
_FAR_TOKENS = 1 << 16


def measured(source: str) -> Cost:
    """Straight lines between the measured sizes, and on from the last two."""
    times = {int(size): ms for size, ms in json.loads(MEASURED.read_text())[source].items()}
    *_, (before, before_ms), (last, last_ms) = times.items()
    times[last + _FAR_TOKENS] = last_ms + _FAR_TOKENS * (last_ms - before_ms) / (last - before)
    sizes, times_ms = np.array(list(times.items())).T
    return lambda shape: float(np.interp(shape.tokens, sizes, times_ms))


def nearly_flat(step_ms: float) -> Cost:
    """Assumed, not measured: a GPU, where each further token adds half a percent to a step."""
    return lambda shape: step_ms * (1 + 0.005 * (shape.tokens - 1))
