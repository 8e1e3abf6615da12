"""The input of a decode that is given as embeddings, in place of tokens."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import BatchEntry, Hidden
from caravan.cluster.media import MediaPiece
from caravan.llama.errors import DecodeError
from caravan.llama.library import lib
from caravan.llama.positions import POSITION_SECTIONS


class RowBatch:
    """A `llama_batch` that is filled anew for each decode, and borrows its rows."""

    def __init__(self, capacity: int, width: int, *, outputs: bool | None = None) -> None:
        """`outputs` says for every row whether it is one, whatever the entries ask for."""
        self._capacity, self._width, self._fixed_outputs = capacity, width, outputs
        self._positions = np.zeros(POSITION_SECTIONS * capacity, np.int32)
        self._seq_ids = np.zeros(capacity, np.int32)
        self._outputs = np.full(capacity, bool(outputs), np.int8)
        self._arrays: dict[str, NDArray[Any]] = {
            "pos": self._positions,
            "n_seq_id": np.ones(capacity, np.int32),
            "seq_id": np.arange(capacity, dtype=np.uintp) * 4 + self._seq_ids.ctypes.data,
            "logits": self._outputs,
        }
        self.struct = struct = lib.llama_batch()
        for name, array in self._arrays.items():
            setattr(struct, name, ctypes.cast(array.ctypes.data, type(getattr(struct, name))))
        self._rows_pointer = ctypes.c_void_p.from_buffer(struct, lib.llama_batch.embd.offset)
        self.n_tokens = self.n_outputs = 0
        self.causal = True

    def set_text(self, entries: list[BatchEntry], rows: Hidden) -> None:
        """With the positions that llama.cpp gives a token: its own three times, and zero."""
        positions = self._fill(entries, rows, causal=True)
        own: list[int] = []
        for entry in entries:
            own += range(entry.cached_len, entry.cached_len + len(entry.input_tokens))
        positions[:3], positions[3] = own, 0

    def set_media(
        self, entry: BatchEntry, rows: Hidden, positions: NDArray[np.int32], *, causal: bool
    ) -> None:
        """`positions` has a row for each cell."""
        self._fill([entry], rows, causal=causal)[:] = positions.T

    def _fill(self, entries: list[BatchEntry], rows: Hidden, *, causal: bool) -> NDArray[np.int32]:
        """Returns the place for the positions."""
        seq_ids: list[int] = []
        outputs: list[int] = []
        for entry in entries:
            seq_ids += [entry.seq_id] * len(entry.input_tokens)
            outputs += [0] * (len(entry.input_tokens) - entry.output_rows) + [1] * entry.output_rows
        if (size := len(seq_ids)) > self._capacity:
            raise DecodeError(f"{size} tokens are more than n_batch ({self._capacity})")
        if rows.shape != (size, self._width):
            raise DecodeError(f"{size} tokens cannot have embeddings of shape {rows.shape}")
        self._arrays["embd"] = rows = np.ascontiguousarray(rows, np.float32)
        self._rows_pointer.value = rows.ctypes.data
        self._seq_ids[:size] = seq_ids
        if self._fixed_outputs is None:
            self._outputs[:size], self.n_outputs = outputs, sum(outputs)
        else:
            self.n_outputs = size * self._fixed_outputs
        self.struct.n_tokens = self.n_tokens = size
        self.causal = causal
        return self._positions[: POSITION_SECTIONS * size].reshape(POSITION_SECTIONS, size)


def rows_of(piece: MediaPiece, n_cells: int) -> Hidden:
    rows = piece.embedding.rows[piece.offset : piece.offset + n_cells]
    return np.ascontiguousarray(rows, np.float32)
