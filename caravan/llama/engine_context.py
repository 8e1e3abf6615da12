"""A model and a context with the unguarded calls that an engine's backend needs."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from caravan.cluster.backend import Bytes, Logits, Meanwhile
from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.errors import DecodeError, SequenceError
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.model import Model
from caravan.llama.options import EngineContextOptions, EngineModelOptions
from caravan.llama.row_batch import RowBatch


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
        """Saves the cells from `start` to `end` as a sequence of their own."""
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
        return _copy_of(lib.llama_get_embeddings_nextn(self.pointer), n_rows, width)

    def embedding_rows(self, n_rows: int, width: int) -> Logits:
        """A copy of the last decode's embeddings, in a context that pools none."""
        return _copy_of(lib.llama_get_embeddings(self.pointer), n_rows, width)

    @property
    def embedding_width(self) -> int:
        return int(lib.llama_model_n_embd_inp(lib.llama_get_model(self.pointer)))

    def decode_beside(self, batch: LlamaBatch, meanwhile: Meanwhile) -> Logits:
        """As `decode_batch`, with the host's own work done before it waits for the device."""
        with self._lock:
            self._launch(batch)
            if meanwhile:
                meanwhile()
            return self._wait_for_logits(batch)

    def decode_rows(self, batch: RowBatch) -> Logits:
        """It returns when the device has finished. The logits are a view."""
        size, n_outputs, pointer = batch.n_tokens, batch.n_outputs, self.pointer
        if n_outputs > self.options.n_outputs_max or not (batch.causal or size <= self.n_ubatch):
            raise DecodeError(f"{size} rows with {n_outputs} outputs are too many for one decode")
        if not batch.causal:
            lib.llama_set_causal_attn(pointer, False)
        try:
            self._run(lib.llama_decode, batch.struct)
            lib.llama_synchronize(pointer)
        finally:
            if not batch.causal:
                lib.llama_set_causal_attn(pointer, True)
        return self._logits(n_outputs if self._has_logits else 0)

    def process(self, batch: int, n_outputs: int) -> Logits:
        """Decodes a `llama_batch_ext`. The logits are a view, as from `decode_batch`."""
        self._run(lib.llama_process, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
        return self._logits(n_outputs)

    def _run(self, decode: Callable[..., int], *arguments: object) -> None:
        forget_errors()
        with self._kernels:
            if status := decode(self.pointer, *arguments):
                raise DecodeError(explain(f"llama.cpp could not decode (status {status})"))


def _copy_of(floats: Any, n_rows: int, width: int) -> Logits:
    if not floats:
        raise DecodeError(explain("llama.cpp gave no hidden states"), partial=True)
    rows = np.empty((n_rows, width), np.float32)
    ctypes.memmove(rows.ctypes.data, floats, rows.nbytes)
    return rows
