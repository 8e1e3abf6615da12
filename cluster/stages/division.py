"""Divides a model's layers among the devices of a line.

A line runs at the pace of its slowest stage, so the division minimises that stage's time.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

from msgspec import Struct

# Timings this close are taken for the same, so that a restart cuts alike and copies nothing.
_SPEED_NOISE = 1.2
# A stage's compute buffers hold a micro-batch of 512 tokens in f32: some 16 hidden states for each
# token, and its attention mask over the cache.
_MICRO_BATCH_BYTES, _LIVE_HIDDEN_STATES = 512 * 4, 16


class LayerTable(Struct, frozen=True):
    """What each layer of a model costs. The first three lists have an item for each layer."""

    weight_bytes: list[int]
    work_bytes: list[int]  # read for one token, so only the active experts
    cell_bytes: list[int]  # of an f16 KV cache, for each token
    vocabulary_bytes: int  # what the last stage stores beyond its layers
    output_work_bytes: int
    cuts: list[int]  # the layers before which the model may be cut
    width: int  # of a hidden state

    @property
    def layers(self) -> int:
        return len(self.weight_bytes)

    @property
    def bounds(self) -> list[int]:
        """Where a slice may begin or end."""
        return [0, *sorted({cut for cut in self.cuts if 0 < cut < self.layers}), self.layers]

    def buffer_bytes(self, cells: int) -> int:
        return _MICRO_BATCH_BYTES * (_LIVE_HIDDEN_STATES * self.width + cells)

    def stored_bytes(self, layers: range) -> int:
        vocabulary_bytes = self.vocabulary_bytes if layers.stop == self.layers else 0
        return sum(self.weight_bytes[layers.start : layers.stop]) + vocabulary_bytes

    def cache_bytes(self, layers: range, cells: int) -> int:
        return cells * sum(self.cell_bytes[layers.start : layers.stop])

    def needed_bytes(self, layers: range, cells: int) -> int:
        return (
            self.stored_bytes(layers) + self.cache_bytes(layers, cells) + self.buffer_bytes(cells)
        )


class StageDevice(NamedTuple):
    memory_bytes: int
    ms_per_gb: float  # a batch's time, for each GB of `work_bytes`
    hardware: str = ""  # the same for devices that are built alike; empty if that cannot be told


def divide(
    table: LayerTable,
    devices: Sequence[StageDevice],
    cells: int,
    previous: Sequence[range] | None = None,
) -> list[range]:
    """Each device's layers, with room for a cache of `cells`. The last device is the engine's.

    `previous` is kept if it still fits, so that replacing one stage copies only one slice.
    Raises a ValueError that names the shortfall.
    """
    bounds, stages = table.bounds, len(devices)
    if not 0 < stages < len(bounds):
        raise ValueError(
            f"its {table.layers} layers make at most {len(bounds) - 1} stages, not {stages}"
        )
    layer_bytes = zip(table.weight_bytes, table.cell_bytes, strict=True)
    held = [0, *accumulate(weights + cells * cell for weights, cell in layer_bytes)]
    work = [0, *accumulate(table.work_bytes)]
    held[-1] += table.vocabulary_bytes
    work[-1] += table.output_work_bytes
    buffer_bytes = table.buffer_bytes(cells)
    speeds = _without_noise([_timing(device, devices) for device in devices])

    def excess_bytes(stage: int, start: int, stop: int) -> float:
        return held[stop] - held[start] + buffer_bytes - devices[stage].memory_bytes

    def time(stage: int, start: int, stop: int) -> float:
        fits = excess_bytes(stage, start, stop) <= 0
        return (work[stop] - work[start]) * speeds[stage] if fits else math.inf

    kept = list(previous or ())
    is_complete = len(kept) == stages and kept[-1].stop == table.layers
    if is_complete and all(excess_bytes(n, r.start, r.stop) <= 0 for n, r in enumerate(kept)):
        return kept
    slowest, _ = _cheapest(bounds, stages, time, max)
    if slowest == math.inf:
        short, _ = _cheapest(bounds, stages, lambda *at: max(0, excess_bytes(*at)), add)
        has = " + ".join(_gib(device.memory_bytes) for device in devices)
        raise ValueError(
            f"{stages} stages with {has} GiB are {_gib(max(short, 0.01 * 2**30))} GiB short of "
            f"what its weights and a cache of {cells:,} tokens need: give it more devices, lower "
            "`kv_cells` or `ctx_size`, or choose a smaller quantisation"
        )

    def unevenness(stage: int, start: int, stop: int) -> float:
        """Chooses among the divisions that are as fast. It is least when all take equally long."""
        own = time(stage, start, stop)
        return own * own / speeds[stage] if own <= slowest else math.inf

    return _cheapest(bounds, stages, unevenness, add)[1]


def _cheapest(
    bounds: list[int],
    stages: int,
    cost: Callable[[int, int, int], float],
    combine: Callable[[float, float], float],
) -> tuple[float, list[range]]:
    """`cost` takes a stage, its first layer and the layer after its last."""
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by the layers given out so far
    for stage in range(stages):
        before, best = best, {}
        for stop in bounds[stage + 1 : len(bounds) - (stages - 1 - stage)]:
            least, start = min(
                (combine(so_far, cost(stage, start, stop)), start)
                for start, (so_far, _) in before.items()
                if start < stop
            )
            best[stop] = least, [*before[start][1], range(start, stop)]
    return best[bounds[-1]]


def _timing(own: StageDevice, devices: Sequence[StageDevice]) -> float:
    """Like devices are equally fast, so the least disturbed of their timings stands for all."""
    alike = [device for device in devices if own.hardware and device.hardware == own.hardware]
    return min(device.ms_per_gb for device in alike or [own])


def _without_noise(timings: list[float]) -> list[float]:
    """Relative to the fastest, in whole steps of the noise. Those within one step are equal."""
    fastest = first = max(min(timings), 1e-9)
    steady = {}
    for timing in sorted(timings):
        first = timing if timing > first * _SPEED_NOISE else first
        steady[timing] = _SPEED_NOISE ** round(math.log(first / fastest, _SPEED_NOISE))
    return [steady[timing] for timing in timings]


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f}"
