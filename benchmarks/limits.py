"""What this machine's cores can do at most, and timing that survives a noisy machine."""

import mmap
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from caravan.kernels.loader import Kernels
from caravan.llama.library import installed_kernels

K = TypeVar("K")

_READ_BYTES = 1 << 30
_TURNS = 10_000_000


@dataclass(frozen=True)
class Limits:
    instruction_set: str
    read_bytes_per_s: float
    int8_multiplies_per_s: float
    float_multiplies_per_s: float

    def __str__(self) -> str:
        return (
            f"{self.instruction_set}: memory reads at {self.read_bytes_per_s / 1e9:.1f} GB/s,"
            f" int8 multiplies at {self.int8_multiplies_per_s / 1e9:.0f} G/s,"
            f" float multiplies at {self.float_multiplies_per_s / 1e9:.0f} G/s"
        )


def require_kernels() -> Kernels:
    kernels = installed_kernels()
    if isinstance(kernels, str):
        raise SystemExit(f"error: {kernels}")
    return kernels


def best_times_s(runs: Mapping[K, Callable[[], object]], repeats: int) -> dict[K, float]:
    """They take turns. Noise only slows a run, so the quickest of each is kept."""
    times_s = dict.fromkeys(runs, np.inf)
    for _ in range(repeats):
        for name, run in runs.items():
            started_s = time.perf_counter()
            run()
            times_s[name] = min(times_s[name], time.perf_counter() - started_s)
    return times_s


def measure_limits(threads: int, instruction_set: str | None = None, repeats: int = 12) -> Limits:
    kernels = require_kernels()
    name = instruction_set or next(iter(kernels.instruction_sets))
    library, table = kernels.library, kernels.instruction_sets[name]
    memory = mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(memory, np.uint8)
    data[:] = 1
    parts = np.array_split(data, threads)

    def rate(loop: Callable[[np.ndarray], float]) -> float:
        with ThreadPoolExecutor(threads) as pool:
            work = sum(pool.map(loop, parts))
            return work / best_times_s({0: lambda: list(pool.map(loop, parts))}, repeats)[0]

    return Limits(
        name,
        rate(lambda part: library.caravan_read_memory(table, part.ctypes.data, part.nbytes)),
        rate(lambda _: library.caravan_multiply_int8(table, _TURNS)),
        rate(lambda _: library.caravan_multiply_floats(table, _TURNS)),
    )
