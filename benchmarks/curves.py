"""Decode times for simulations."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from caravan.cluster.scheduling.costs import Shape

Cost = Callable[[Shape], float]

# Written by `python -m benchmarks.decodes --json`; docs/performance.md names the machine.
MEASURED = Path(__file__).with_name("curves.json")


def measured(source: str) -> Cost:
    """Whole groups of four rows lie on the curve, and leftover rows cost what they did from 4."""
    times = {int(size): ms for size, ms in json.loads(MEASURED.read_text())[source].items()}
    groups = [size for size in times if size % 4 == 0]
    slope = (times[groups[-1]] - times[groups[-2]]) / (groups[-1] - groups[-2])
    sizes = [*groups, 1 << 16]
    line = [*(times[size] for size in groups), times[groups[-1]] + slope * (sizes[-1] - groups[-1])]

    def time_ms(tokens: int) -> float:
        if tokens not in times:
            left = tokens % 4
            times[tokens] = float(np.interp(tokens - left, sizes, line))
            times[tokens] += times[4 + left] - times[4]
        return times[tokens]

    return lambda shape: time_ms(shape.tokens)


def nearly_flat(step_ms: float) -> Cost:
    """Assumed, not measured: a GPU, where each further token adds half a percent to a step."""
    return lambda shape: step_ms * (1 + 0.005 * (shape.tokens - 1))
