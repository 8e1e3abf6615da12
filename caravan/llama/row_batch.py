"""The input of a decode that is given as embeddings, in place of tokens."""

import ctypes
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import BatchEntry, Hidden
from caravan.llama.library import lib

_Ints = NDArray[np.int32]


@dataclass
class RowBatch:
    rows: Hidden
    positions: _Ints  # four arrays, of which only M-RoPE reads more than the first
    seq_ids: _Ints
    outputs: NDArray[np.int8]  # whether each row is to have logits
    causal: bool = True

    @classmethod
    def of_text(cls, entries: list[BatchEntry], rows: Hidden) -> Self:
        """With the positions that llama.cpp gives a token: its own three times, and zero."""
        own: list[int] = []
        seq_ids: list[int] = []
        outputs: list[int] = []
        for entry in entries:
            size = len(entry.input_tokens)
            own += range(entry.cached_len, entry.cached_len + size)
            seq_ids += [entry.seq_id] * size
            outputs += [0] * (size - entry.output_rows) + [1] * entry.output_rows
        positions = np.zeros((4, len(own)), np.int32)
        positions[:3] = own
        return cls(rows, positions, np.array(seq_ids, np.int32), np.array(outputs, np.int8))

    @classmethod
    def of_media(cls, entry: BatchEntry, rows: Hidden, positions: _Ints, *, causal: bool) -> Self:
        """`positions` has a row of four for each cell."""
        size = entry.n_tokens
        outputs = (np.arange(size) >= size - entry.output_rows).astype(np.int8)
        return cls(rows, positions.T, np.full(size, entry.seq_id, np.int32), outputs, causal)

    def as_struct(self) -> Any:
        """A `llama_batch`, which keeps the arrays that it points into."""
        size, start = len(self.seq_ids), self.seq_ids.ctypes.data
        arrays = {
            "embd": np.require(self.rows, np.float32, ("C", "A")),
            "pos": np.ascontiguousarray(self.positions),
            "n_seq_id": np.ones(size, np.int32),
            "seq_id": np.arange(start, start + size * self.seq_ids.itemsize, 4, np.uintp),
            "logits": self.outputs,
        }
        struct = lib.llama_batch(n_tokens=size)
        for name, array in arrays.items():
            setattr(struct, name, ctypes.cast(array.ctypes.data, type(getattr(struct, name))))
        struct.kept = arrays, self.seq_ids
        return struct
