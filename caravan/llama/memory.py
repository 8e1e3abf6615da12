"""A native context, and the sequences in its cache."""

import ctypes
import hashlib
import threading
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caravan.llama.compatibility import open_context, round_for_pooling
from caravan.llama.errors import LoadError, OptionError, SequenceError
from caravan.llama.host import total_memory_bytes
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.model import Model
from caravan.llama.native import Native, Owner
from caravan.llama.options import ContextOptions

_SHAPING_OPTIONS = ("type_", "flash_attn", "rope_", "yarn_", "attention_type", "kv_unified")
_CHECKSUM_BYTES = 16


class Memory(Owner):
    """The half of `Context` that manages sequences. Calls from several threads take turns."""

    _options_type = ContextOptions

    def __init__(self, model: Model, **options: Any) -> None:
        self.model = model
        self.options = round_for_pooling(model, self._options_type.from_mapping(options))
        self._lock = threading.RLock()
        model._add_dependant(self)
        if model.options.vocab_only:
            raise LoadError("a context needs weights, and this model was loaded with vocab_only")
        _check_fits(model, self.options)
        self._native = open_context(model, self.options)
        pointer = self._native.pointer
        self._memory = lib.llama_get_memory(pointer)  # null for an encoder, which llama.cpp allows
        self.n_ctx: int = lib.llama_n_ctx(pointer)
        # The most tokens that one sequence can have.
        self.n_ctx_seq: int = min(lib.llama_n_ctx_seq(pointer), model.position_limit or self.n_ctx)
        self.n_seq_max: int = lib.llama_n_seq_max(pointer)
        shaping = [x for x in vars(self.options).items() if x[0].startswith(_SHAPING_OPTIONS)]
        self.fingerprint = hashlib.sha256(f"{model.fingerprint}{shaping}".encode()).hexdigest()[:32]

    def clear(self) -> None:
        """Forget every sequence."""
        with self._lock:
            _context = self._hold()
            lib.llama_memory_clear(self._memory, False)

    def position_range(self, seq_id: int) -> tuple[int, int]:
        """The first and last position that the sequence holds, or (-1, -1) if it is empty.

        The first is above zero when a window has slid, and equals the last for a recurrent state.
        """
        with self._lock:
            _context = self._hold_sequence(seq_id)
            first = lib.llama_memory_seq_pos_min(self._memory, seq_id)
            return first, lib.llama_memory_seq_pos_max(self._memory, seq_id)

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        """Keep at most the first `n_tokens`. Zero always works; see `can_rewind` for the rest."""
        with self._lock:
            _context = self._hold_sequence(seq_id)
            self._check_rewind(seq_id, n_tokens)
            if not lib.llama_memory_seq_rm(self._memory, seq_id, min(n_tokens, 2**31 - 1), -1):
                raise SequenceError(f"sequence {seq_id} cannot go back to {n_tokens} tokens")

    def can_rewind(self, seq_id: int, n_tokens: int) -> bool:
        """Whether the sequence could continue from its first `n_tokens`.

        A recurrent state cannot go back, and a sliding window only as far as its cells remain.
        """
        if n_tokens == 0 or self.model.memory_kind == "attention":
            return True
        first, last = self.position_range(seq_id)
        if n_tokens > last:
            return True
        if self.model.memory_kind == "recurrent":
            return False
        return first <= max(0, n_tokens - self.model.window_tokens + 1)

    def share(self, src: int, dst: int, n_tokens: int) -> None:
        """Replace `dst` with the first `n_tokens` of `src`. A unified cache copies nothing."""
        with self._lock:
            _context = self._hold_sequence(dst)
            length = self.position_range(src)[1] + 1
            if src == dst:
                raise SequenceError(f"sequence {src} cannot be shared with itself")
            if n_tokens > length:
                raise SequenceError(f"sequence {src} has {length} tokens, not {n_tokens}")
            self._check_rewind(src, n_tokens)
            copies_window = self.model.memory_kind == "window" and not self.options.kv_unified
            if copies_window and 0 < n_tokens < length:
                raise SequenceError("part of a sliding window can be shared only with kv_unified")
            self.truncate(dst, 0)
            if n_tokens and self.options.kv_unified:
                lib.llama_memory_seq_cp(self._memory, src, dst, 0, n_tokens)
            elif n_tokens:
                # Between separate caches, seq_cp aborts on a prefix and defers a whole copy.
                self.restore(dst, self.save(src))
                self.truncate(dst, n_tokens)

    def state_bytes(self, seq_id: int) -> int:
        """The size of what `save` would return."""
        with self._lock:
            context = self._hold_sequence(seq_id)
            return int(lib.llama_state_seq_get_size(context.pointer, seq_id)) + _CHECKSUM_BYTES

    def save(self, seq_id: int) -> NDArray[np.uint8]:
        """The sequence's state, for `restore` in any context with the same fingerprint."""
        return self._save(seq_id, 0)

    def restore(self, seq_id: int, data: NDArray[np.uint8] | bytes) -> None:
        """Replace the sequence with a saved one. If that does not fit, it is left empty."""
        self._restore(seq_id, data, 0)

    def _save(self, seq_id: int, flags: int) -> NDArray[np.uint8]:
        with self._lock:
            context = self._hold_sequence(seq_id)
            size = lib.llama_state_seq_get_size_ext(context.pointer, seq_id, flags)
            data = np.empty(size + _CHECKSUM_BYTES, np.uint8)
            forget_errors()
            get = lib.llama_state_seq_get_data_ext
            if not size or get(context.pointer, _bytes(data), size, seq_id, flags) != size:
                raise SequenceError(explain(f"cannot save sequence {seq_id}"))
        data[size:] = np.frombuffer(self._checksum(data[:size]), np.uint8)
        return data

    def _restore(self, seq_id: int, data: NDArray[np.uint8] | bytes, flags: int) -> None:
        whole = np.frombuffer(data, np.uint8)
        state = whole[:-_CHECKSUM_BYTES]
        if whole[-_CHECKSUM_BYTES:].tobytes() != self._checksum(state):
            raise SequenceError("the saved state is damaged, or from another model or options")
        with self._lock:
            context = self._hold_sequence(seq_id)
            if not flags:
                self.truncate(seq_id, 0)
            forget_errors()
            put = lib.llama_state_seq_set_data_ext
            if not put(context.pointer, _bytes(state), len(state), seq_id, flags):
                self.truncate(seq_id, 0)
                raise SequenceError(explain(f"cannot restore sequence {seq_id}"))

    def _checksum(self, state: NDArray[np.uint8]) -> bytes:
        """llama.cpp trusts what it restores. Summing words finds damage at the speed of memory."""
        split = len(state) // 8 * 8
        total = state[:split].view(np.uint64).sum()
        summary = f"{self.fingerprint} {len(state)} {total} {state[split:].tolist()}"
        return hashlib.sha256(summary.encode()).digest()[:_CHECKSUM_BYTES]

    def _check_rewind(self, seq_id: int, n_tokens: int) -> None:
        if index(n_tokens) < 0:
            raise SequenceError(f"a sequence cannot have {n_tokens} tokens")
        if not self.can_rewind(seq_id, n_tokens):
            raise SequenceError(
                f"sequence {seq_id} cannot go back to {n_tokens} tokens: "
                f"this model's {self.model.memory_kind} memory no longer holds them"
            )

    def _hold_sequence(self, seq_id: int) -> Native:
        if not 0 <= index(seq_id) < self.n_seq_max:
            raise SequenceError(
                f"sequence id {seq_id} is out of range for n_seq_max {self.n_seq_max}"
            )
        return self._hold()


def _check_fits(model: Model, options: ContextOptions) -> None:
    """Host memory is overcommitted: too large a cache is not refused, the process is killed."""
    if model._gpus and options.offload_kqv and model.options.n_gpu_layers:
        return
    if model.memory_kind == "window" and not options.swa_full:
        return  # far smaller than its cells in full
    total = total_memory_bytes()
    ids = options.n_seq_max if model.memory_kind == "recurrent" else 0
    # Asking takes a tenth of a second, which a cache that is plainly small can do without.
    far_more_than_a_cell = 16 * model.n_embd * model._number("block_count")
    if far_more_than_a_cell * (options.n_ctx + 1024 * ids) < total:
        return
    try:
        cache_bytes = options.n_ctx * model.kv_bytes_per_cell(options.type_k, options.type_v)
        cache_bytes += ids * model.state_bytes_per_sequence() if ids and options.kv_unified else 0
    except LoadError:  # the file has gone, or the context itself is about to say what is wrong
        return
    if cache_bytes > total:
        raise OptionError(
            f"n_ctx {options.n_ctx} needs a cache of {cache_bytes / 2**30:.1f} GiB, "
            f"and there are {total / 2**30:.1f} GiB of memory"
        )


def _bytes(array: NDArray[np.uint8]) -> Any:
    return ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
