"""A model's multi-token prediction (MTP) head: a second context, which follows the model's own.

At position p the head reads token p beside the model's hidden row for position p - 1, and guesses
token p + 1. For further guesses its own hidden row stands in for the model's.
"""

import ctypes
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from caravan.cluster.backend import BatchEntry, Bytes, Logits
from caravan.llama.engine_context import EngineContext, EngineModel
from caravan.llama.heads import MOST_HEAD_GUESSES, head_options
from caravan.llama.library import lib
from caravan.llama.native import Native
from caravan.llama.sidecars import ASSISTANT_ARCHITECTURE

_MOST_UNREAD_TOKENS = 32  # of a sequence; more are read without waiting for a draft
_NO_CELLS = np.empty(0, np.uint8)


class _Input(NamedTuple):
    token: int
    before: Logits  # the hidden row of the position before


@dataclass
class _HeadSequence:
    """Tokens wait here, so that the head reads them in batches, and never a rejected one."""

    read_tokens: int = 0
    unread: list[_Input] = field(default_factory=list)
    last: Logits | None = None  # the last token's hidden row; a cut far back loses it


class MtpHead:
    most_tokens = MOST_HEAD_GUESSES

    def __init__(self, model: EngineModel, target: EngineContext, options: dict[str, Any]) -> None:
        self._target = target
        self.context = EngineContext(model, **head_options(options, model, target.pointer))
        self._has_cache = model.architecture != ASSISTANT_ARCHITECTURE
        self._width: int = lib.llama_model_n_embd_out(lib.llama_get_model(target.pointer))
        self._zeros = np.zeros(self._width, np.float32)
        lib.llama_set_embeddings_nextn(target.pointer, True, False)
        lib.llama_set_embeddings_nextn(self.context.pointer, True, True)
        batch = lib.llama_batch_ext_init(self.context.pointer)
        self._batch = Native(batch, lib.llama_batch_ext_free)
        self._sequences: defaultdict[int, _HeadSequence] = defaultdict(_HeadSequence)
        self._guessing: dict[int, tuple[int, Logits]] = {}  # the next position, and its hidden row

    def decode(self, tokens: dict[int, int]) -> Logits:
        if not self._guessing:
            # In a decode of its own: unless every token is an output, llama.cpp gives the wrong
            # hidden rows for some heads.
            self._catch_up(list(tokens))
            for seq_id in tokens:
                self._guessing[seq_id] = self._sequences[seq_id].read_tokens, self._last(seq_id)
        for seq_id, token in tokens.items():
            position, before = self._guessing[seq_id]
            row = self._add(seq_id, position, _Input(token, before))
            lib.llama_batch_ext_set_output_logits(self._batch.pointer, row, True)
        logits = self._process(len(tokens))
        rows = self.context.hidden_rows(len(tokens), self._width)
        for seq_id, hidden in zip(tokens, rows, strict=True):
            self._guessing[seq_id] = self._guessing[seq_id][0] + self._has_cache, hidden
        return logits

    def reset(self) -> None:
        for seq_id in self._guessing:
            self.context.cut(seq_id, self._sequences[seq_id].read_tokens)
        self._guessing.clear()

    def follow(self, entries: list[BatchEntry], skipped_rows: int = 0) -> None:
        """After each of the model's decodes, whose first rows may be of no entry."""
        n_rows = skipped_rows + sum(entry.n_tokens for entry in entries)
        rows = iter(self._target.hidden_rows(n_rows, self._width)[skipped_rows:])
        # Only now, when no more of the earlier tokens can be taken back.
        behind = [i for i, one in self._sequences.items() if len(one.unread) > _MOST_UNREAD_TOKENS]
        self._catch_up(behind)
        for entry in entries:
            sequence, before = self._sequences[entry.seq_id], self._last(entry.seq_id)
            for token, hidden in zip(entry.input_tokens, rows, strict=False):
                sequence.unread.append(_Input(token, before))
                before = hidden.copy()  # a view would keep the whole batch's rows alive
            sequence.last = before

    def share(self, source: int, destination: int, n_tokens: int) -> None:
        self._catch_up([source])
        self.context.tag(source, destination, 0, n_tokens)
        sequence = self._sequences[source]
        last = sequence.last if n_tokens == sequence.read_tokens else None
        self._sequences[destination] = _HeadSequence(n_tokens, last=last)

    def truncate(self, seq_id: int, n_tokens: int) -> None:
        sequence = self._sequences[seq_id]
        if (kept := n_tokens - sequence.read_tokens) < 0:
            self.context.cut(seq_id, n_tokens)
            self._sequences[seq_id] = _HeadSequence(n_tokens)
        elif kept < len(sequence.unread):
            sequence.last = sequence.unread[kept].before
            del sequence.unread[kept:]

    def last_row(self, seq_id: int) -> Bytes:
        return self._last(seq_id).view(np.uint8)

    def resume(self, seq_id: int, n_tokens: int, last_row: Bytes) -> None:
        self.truncate(seq_id, n_tokens)
        self._sequences[seq_id].last = last_row.view(np.float32).reshape(self._width).copy()

    def save(self, seq_id: int) -> list[Bytes]:
        self._catch_up([seq_id])
        return [self.last_row(seq_id), self.context.save(seq_id)]

    def restore(self, seq_id: int, length: int, last_row: Bytes, state: Bytes) -> None:
        self._sequences[seq_id] = _HeadSequence(length)
        self.context.restore(seq_id, state)
        self.resume(seq_id, length, last_row)

    def save_tail(self, seq_id: int, start: int) -> list[Bytes]:
        self._catch_up([seq_id])
        cells = self.context.save_range(seq_id, start, -1) if self._has_cache else _NO_CELLS
        return [self.last_row(seq_id), cells]

    def restore_tail(self, seq_id: int, length: int, last_row: Bytes, cells: Bytes) -> None:
        self._catch_up([seq_id])
        self._sequences[seq_id] = _HeadSequence(length)
        if self._has_cache:
            self.context.restore_range(seq_id, cells)
        self.resume(seq_id, length, last_row)

    def _last(self, seq_id: int) -> Logits:
        return self._zeros if (last := self._sequences[seq_id].last) is None else last

    def _catch_up(self, seq_ids: list[int]) -> None:
        rows: list[tuple[int, int, _Input]] = []
        for seq_id in seq_ids:
            sequence = self._sequences[seq_id]
            rows += ((seq_id, *one) for one in enumerate(sequence.unread, sequence.read_tokens))
            sequence.read_tokens += len(sequence.unread)
            sequence.unread = []
        for start in range(0, len(rows) if self._has_cache else 0, self.context.n_batch):
            for row in rows[start : start + self.context.n_batch]:
                self._add(*row)
            self._process(0)

    def _add(self, seq_id: int, position: int, one: _Input) -> int:
        batch = self._batch.pointer
        row: int = lib.llama_batch_ext_add_token(batch, seq_id, one.token)
        lib.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(*[position] * 4))
        data = ctypes.cast(one.before.ctypes.data, ctypes.POINTER(ctypes.c_float))
        lib.llama_batch_ext_set_embd_state(batch, row, lib.llama_embd(data, 1, self._width))
        return row

    def _process(self, n_outputs: int) -> Logits:
        logits = self.context.process(self._batch.pointer, n_outputs)
        lib.llama_batch_ext_clear(self._batch.pointer)
        return logits
