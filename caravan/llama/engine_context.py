"""A model and a context with the unguarded calls that an engine's backend needs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Bytes, Logits
from caravan.llama.context import Context
from caravan.llama.errors import DecodeError, SequenceError
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.model import Model
from caravan.llama.native import Native
from caravan.llama.options import EngineContextOptions, EngineModelOptions


class EngineModel(Model):
    _options_type = EngineModelOptions


class EngineContext(Context):
    _options_type = EngineContextOptions

    @property
    def pointer(self) -> int:
        return self._hold().pointer

    @property
    def snapshots(self) -> int:
        """llama.cpp silently gives none to an architecture that cannot keep them."""
        return int(lib.llama_n_rs_seq(self.pointer))

    def length(self, seq_id: int) -> int:
        return int(lib.llama_memory_seq_pos_max(self._memory, seq_id)) + 1

    def tag(self, source: int, destination: int, start: int, end: int) -> None:
        """Adds these cells of a unified cache to `destination`, with the state at any range."""
        lib.llama_memory_seq_cp(self._memory, source, destination, start, end)

    def cut(self, seq_id: int, n_tokens: int) -> None:
        """This succeeds even where a window no longer has the cells before the cut."""
        if not lib.llama_memory_seq_rm(self._memory, seq_id, n_tokens, -1):
            raise SequenceError(f"sequence {seq_id} cannot go back to {n_tokens} tokens")

    def save_partial(self, seq_id: int) -> Bytes:
        """Only the window and the recurrent state."""
        return self._save(seq_id, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def restore_partial(self, seq_id: int, data: Bytes) -> None:
        self._restore(seq_id, data, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def save_range(self, seq_id: int, start: int, end: int) -> Bytes:
        """Those positions' cells, as a sequence of their own."""
        with self._borrowed_id(seq_id) as spare:
            self.tag(seq_id, spare, start, end)
            return self.save(spare)

    def restore_range(self, seq_id: int, data: Bytes) -> int:
        """Appends what `save_range` gave to a sequence, and returns its new length."""
        with self._borrowed_id(seq_id) as spare:
            self.restore(spare, data)
            (first, last), length = self.position_range(spare), self.length(seq_id)
            if last >= 0 and first != length:
                raise SequenceError(f"cells from {first} on cannot follow {length} tokens")
            self.tag(spare, seq_id, 0, last + 1)
        return max(length, last + 1)

    @contextmanager
    def _borrowed_id(self, other_than: int) -> Iterator[int]:
        """Sizing leaves the last id free between steps, unless `parallel` takes them all."""
        ids = (n for n in reversed(range(self.n_seq_max)) if n != other_than)
        if (spare := next((n for n in ids if not self.length(n)), None)) is None:
            raise SequenceError("no sequence id is free to carry part of a sequence")
        try:
            yield spare
        finally:
            self.cut(spare, 0)

    def hidden_rows(self, n_rows: int, width: int) -> Logits:
        """A copy of what the last decode left for an MTP head."""
        rows = lib.llama_get_embeddings_nextn(self.pointer)
        return np.ctypeslib.as_array(rows, (n_rows, width)).copy()

    @property
    def embedding_width(self) -> int:
        return int(lib.llama_model_n_embd_inp(lib.llama_get_model(self.pointer)))

    def decode_embeddings(
        self, rows: Logits, positions: NDArray[np.int32], seq_id: int, n_outputs: int, causal: bool
    ) -> Logits:
        """A run of one sequence, given as input embeddings with four positions each."""
        batch = Native(lib.llama_batch_ext_init(self.pointer), lib.llama_batch_ext_free)
        for index, row in enumerate(np.ascontiguousarray(rows, np.float32)):
            data = ctypes.cast(row.ctypes.data, ctypes.POINTER(ctypes.c_float))
            lib.llama_batch_ext_add_embd(batch.pointer, seq_id, lib.llama_embd(data, 1, len(row)))
            lib.llama_batch_ext_set_pos(
                batch.pointer, index, (ctypes.c_int32 * 4)(*positions[index])
            )
            if index >= len(rows) - n_outputs:
                lib.llama_batch_ext_set_output_logits(batch.pointer, index, True)
        lib.llama_set_causal_attn(self.pointer, causal)
        try:
            logits = self.process(batch.pointer, n_outputs)
            lib.llama_synchronize(self.pointer)
        finally:
            lib.llama_set_causal_attn(self.pointer, True)
        return logits

    def process(self, batch: int, n_outputs: int) -> Logits:
        """Decodes a `llama_batch_ext`. The logits are a view, as from `decode_batch`."""
        forget_errors()
        with self._kernels:
            if status := lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, batch):
                raise DecodeError(explain(f"llama.cpp could not decode (status {status})"))
        if not n_outputs:
            return np.empty((0, self._vocabulary_size), np.float32)
        logits = lib.llama_get_logits(self.pointer)
        return np.ctypeslib.as_array(logits, (n_outputs, self._vocabulary_size))
