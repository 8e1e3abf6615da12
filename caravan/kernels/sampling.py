"""The sampling kernel's Python end. It needs only the CPU's instructions, and nothing of ggml."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from ctypes import addressof, c_char, c_int32, c_void_p

import numpy as np
from numpy.typing import NDArray

from caravan.kernels.loader import instruction_sets, open_library

# Logits, seed, position, temperature, top-p, min-p and top-k. A top-k of 1 is greedy.
KernelDraw = tuple[NDArray[np.float32], int, int, float, float, float, int]

_DRAW = struct.Struct("=QQQdddii")  # `Draw` in src/sampling.h
_FLOAT = np.dtype(np.float32)
_UNDECIDED = -1


class SamplingKernel:
    """Raises NoKernelsError where it cannot run. Without an instruction set it takes the best."""

    def __init__(self, libllama: ctypes.CDLL, instruction_set: str | None = None) -> None:
        library = open_library()
        tables = instruction_sets(library)
        self._table = tables[instruction_set or next(iter(tables))]
        self._sample = library.caravan_sample
        self._run_on_team = _openmp_entry(libllama)

    def sample(self, draws: Iterable[KernelDraw], threads: int) -> list[int | None]:
        """None for a row that it leaves undecided. Rows are writable, though it only reads them."""
        rows, packed = [], []
        for row, *settings in draws:
            if row.dtype != _FLOAT or row.ndim != 1:
                raise TypeError(f"a row of logits cannot be {row.dtype} in {row.ndim} dimensions")
            rows.append(c_char.from_buffer(row.data))  # it refuses gaps, and keeps the row alive
            packed.append(_DRAW.pack(addressof(rows[-1]), *settings, len(row)))
        tokens = (c_int32 * len(rows))()
        self._sample(self._table, b"".join(packed), len(rows), tokens, self._run_on_team, threads)
        return [None if token == _UNDECIDED else token for token in tokens[:]]


def _openmp_entry(libllama: ctypes.CDLL) -> int | None:
    """That of the OpenMP which llama.cpp has loaded, if any, so that both use the same threads."""
    with suppress(AttributeError):
        return ctypes.cast(libllama.GOMP_parallel, c_void_p).value
    with suppress(OSError):  # a CPU backend that is loaded at run time is not linked to libllama
        loaded = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        return ctypes.cast(loaded.GOMP_parallel, c_void_p).value
    return None
