"""A backend whose logits are a script, with llama.cpp's cells and limits and a clock of its own.

Logits depend on the tokens that a sequence's cells really hold, so any slip in sharing, rolling
back or restoring changes the output. Whatever llama.cpp would refuse or abort on is an assertion.
"""

from zlib import crc32

import numpy as np
from msgspec.structs import replace

from caravan.cluster.backend import Limits
from caravan.cluster.costs import shape_of
from caravan.cluster.engine.engine import Engine
from caravan.cluster.memory_policy import MemoryPolicy
from caravan.cluster.sampling.sampler import adjust, sample
from caravan.cluster.speculation.client import DrafterError
from tests.support.scripted_projector import embedding_of

END = 0
_ROWS = 509
BETWEEN_MESSAGES = 63
_CHECKPOINTS = {"checkpoint_bytes": 8, "control_tokens": frozenset({BETWEEN_MESSAGES})}
MEMORIES = {
    "attention": MemoryPolicy(),
    "window": MemoryPolicy(window_tokens=16, **_CHECKPOINTS),
    "unshared window": MemoryPolicy(window_tokens=16, shares=False, **_CHECKPOINTS),
    "state": MemoryPolicy(has_state=True, bookmarks=2, **_CHECKPOINTS),
    "snapshots": MemoryPolicy(has_state=True, snapshots=3, bookmarks=2, **_CHECKPOINTS),
}


class Clock:
    def __init__(self):
        self.now_ms = 0.0

    def __call__(self):
        return self.now_ms


class Script:
    """`blur` makes a draft model of it. `habit` is how often the last token alone decides."""

    def __init__(self, vocabulary=64, blur=0.0, habit=0.5, end_bias=-30.0, rows=_ROWS):
        self.vocabulary = vocabulary
        self._habit = habit
        self._table = 3 * np.random.default_rng(0).standard_normal((rows, vocabulary), np.float32)
        if blur:
            self._table += blur * np.random.default_rng(1).standard_normal(self._table.shape)
        self._table[:, END] += end_bias

    @staticmethod
    def digest(before, token):
        return (before * 6364136223846793005 + token + 1442695040888963407) % (2**61 - 1)

    @staticmethod
    def under(adapters):
        """What a set of adapters adds to every token on its way into a cell."""
        return crc32(repr(adapters).encode()) if adapters else 0

    def row(self, digest, token):
        return (token if digest % 1000 < 1000 * self._habit else digest >> 10) % len(self._table)

    def logits(self, rows):
        return self._table[rows]

    def continuation(self, request, ctx_size=1 << 30):
        """What the request gives alone, with no cache and no speculation."""
        tokens, digest, change = list(request.prompt), 0, self.under(request.adapters)
        for token in tokens:
            digest = self.digest(digest, token + change)
        while len(tokens) < min(len(request.prompt) + request.max_tokens, ctx_size):
            logits = self.logits([self.row(digest, tokens[-1])])[0]
            adjust(logits, request.sampling, tokens, len(request.prompt))
            if request.ignore_eos:
                logits[END] = -np.inf
            tokens.append(sample(logits, request.sampling, len(tokens)))
            digest = self.digest(digest, tokens[-1] + change)
            if tokens[-1] == END:
                break
        return tokens[len(request.prompt) :]


def linear_cost(shape):
    return 10.0 + shape.tokens


class _Cell:
    __slots__ = ("digest", "holders")

    def __init__(self, digest):
        self.digest = digest
        self.holders = 0


class ScriptedBackend:
    head = sampler = None

    def __init__(self, script=None, clock=None, cost=linear_cost, **limits):
        self.script = script or Script()
        self.clock = clock or Clock()
        self.cost = cost
        defaults = {
            "cells": 4096,
            "sequence_ids": 32,
            "ctx_size": limits.get("cells", 4096),
            "parallel": min(16, limits.get("sequence_ids", 32)),
            "batch_tokens": 512,
            "output_rows": 128,
            "branches": 2,
            "bytes_per_cell": 8,
            "fingerprint": "script",
            "embedding_width": 1,
            "noncausal_tokens": limits.get("batch_tokens", 512),
        }
        self.limits = Limits(
            vocabulary_size=self.script.vocabulary, end_tokens=frozenset({END}), **defaults | limits
        )
        if not self.limits.memory.keeps_history:
            self.limits = replace(self.limits, branches=0)
        self.sequences = [[] for _ in range(self.limits.sequence_ids)]
        self.used_cells = self.decoded_tokens = self.restores = self.grafts = 0
        self.last_batch = []
        self.media_cells, self._unfinished = 0, {}
        # As in llama.cpp, the decode after a change of adapters is the one that takes longer.
        self.switch_ms, self._owed_ms, self._change = 0.0, 0.0, 0
        self._branches = []
        # For memory without history: how far each sequence can go back, and which cannot go on.
        self._reach, self._unresumed, self.bookmarks = {}, set(), {}

    def decode(self, entries, meanwhile=None):
        shape, limits = shape_of(entries), self.limits
        assert 0 < shape.tokens <= limits.batch_tokens
        assert shape.outputs <= limits.output_rows
        assert self.used_cells + shape.tokens <= limits.cells
        assert len({entry.seq_id for entry in entries}) == len(entries)
        assert not self._branches
        assert not self._unresumed
        memory, rows = limits.memory, []
        assert (
            not memory.has_state
            or len({entry.n_tokens for entry in entries}) == 1
            or not any(entry.output_rows > 1 for entry in entries)
        )
        self._reach = {
            entry.seq_id: entry.cached_len + 1
            for entry in entries
            if not memory.needs_bookmark(entry.n_tokens)
        }
        for entry in entries:
            cells = self.sequences[entry.seq_id]
            assert entry.cached_len == len(cells)
            assert entry.cached_len + len(entry.input_tokens) <= limits.ctx_size
            assert len(entry.branches) <= limits.branches
            own = []
            for token in self._inputs(entry, len(entries)):
                cells.append(self._fill(cells[-1].digest if cells else 0, token))
                own.append(self.script.row(cells[-1].digest, token))
            rows += own[len(own) - entry.output_rows :]
            for position, token in entry.branches:
                self._branches.append((position, self._fill(cells[position - 1].digest, token)))
                rows.append(self.script.row(self._branches[-1][1].digest, token))
        self.decoded_tokens += shape.tokens
        self.last_batch = entries
        self.spend(self.cost(shape) + self._owed_ms)
        self._owed_ms = 0.0
        if meanwhile:
            sequences, self.sequences = self.sequences, None  # so that any use of the cells fails
            meanwhile()
            self.sequences = sequences
        return self.script.logits(rows)

    def _inputs(self, entry, n_entries):
        """A scripted embedding is the token that stands for its cell."""
        assert all(branch.token >= 0 for branch in entry.branches)
        if entry.media is None:
            assert min(entry.input_tokens) >= 0
            return entry.input_tokens
        chunk, embedding, offset = entry.media
        assert n_entries == 1
        assert offset + entry.n_tokens <= chunk.cells
        assert chunk.causal or entry.n_tokens == chunk.cells <= self.limits.noncausal_tokens
        # Only the sequence that began a chunk goes on with it.
        assert not offset or self._unfinished.pop(entry.seq_id) == (chunk, offset)
        self._unfinished[entry.seq_id] = chunk, offset + entry.n_tokens
        self.media_cells += entry.n_tokens
        return embedding.rows[offset : offset + entry.n_tokens, 0].view(np.int32).tolist()

    def use_adapters(self, adapters):
        assert all(adapter.fingerprint in self.limits.adapters for adapter in adapters)
        self._change, self._owed_ms = self.script.under(adapters), self.switch_ms

    def spend(self, elapsed_ms):
        self.clock.now_ms += elapsed_ms

    def share(self, source, destination, n_tokens):
        assert self.limits.memory.shares
        assert not self.sequences[destination]
        assert n_tokens <= len(self.sequences[source])
        self.sequences[destination] = self.sequences[source][:n_tokens]
        self._hold(self.sequences[destination], 1)
        if n_tokens < len(self.sequences[source]) and not self.limits.memory.keeps_history:
            self._unresumed.add(destination)

    def truncate(self, seq_id, n_tokens):
        reach = self._reach.pop(seq_id, len(self.sequences[seq_id]))
        assert self.limits.memory.keeps_history or n_tokens == 0 or n_tokens >= reach
        self._cut(seq_id, n_tokens)

    def checkpoint(self, seq_id):
        return self.save(seq_id)[-8:].copy()

    def resume(self, seq_id, n_tokens, checkpoint):
        self._cut(seq_id, n_tokens)
        assert self.checkpoint(seq_id).tolist() == checkpoint.tolist()

    def bookmark(self, seq_id):
        self.bookmarks[seq_id] = len(self.sequences[seq_id])
        assert len(self.bookmarks) <= self.limits.memory.bookmarks

    def end_bookmark(self, seq_id, *, go_back):
        n_tokens = self.bookmarks.pop(seq_id)
        self._cut(seq_id, n_tokens if go_back else len(self.sequences[seq_id]))

    def graft(self, seq_id, branch):
        if branch is not None:
            position, cell = self._branches.pop(branch)
            assert position == len(self.sequences[seq_id])
            self.sequences[seq_id].append(cell)
            self.grafts += 1
        self._hold([cell for _, cell in self._branches], -1)
        self._branches = []

    def save(self, seq_id):
        return np.array([cell.digest for cell in self.sequences[seq_id]], np.uint64).view(np.uint8)

    def restore(self, seq_id, state):
        self.truncate(seq_id, 0)
        self.sequences[seq_id] = [_Cell(digest) for digest in state.view(np.uint64).tolist()]
        self._hold(self.sequences[seq_id], 1)
        assert self.used_cells <= self.limits.cells
        self.restores += 1

    def save_tail(self, seq_id, start):
        assert self.limits.memory.keeps_history
        return self.save(seq_id)[8 * start :].copy()

    def restore_tail(self, seq_id, start, state):
        assert self.limits.memory.keeps_history
        assert start == len(self.sequences[seq_id])
        cells = [_Cell(digest) for digest in state.view(np.uint64).tolist()]
        self.sequences[seq_id] += cells
        self._hold(cells, 1)
        assert self.used_cells <= self.limits.cells
        self.restores += 1

    def _cut(self, seq_id, n_tokens):
        self._unresumed.discard(seq_id)
        self._unfinished.pop(seq_id, None)
        self._hold(self.sequences[seq_id][n_tokens:], -1)
        del self.sequences[seq_id][n_tokens:]

    def _fill(self, before, token):
        assert token < self.limits.vocabulary_size
        cell = _Cell(self.script.digest(before, token + self._change))
        cell.holders = 1
        self.used_cells += 1
        return cell

    def _hold(self, cells, change):
        for cell in cells:
            self.used_cells += (cell.holders + change > 0) - (cell.holders > 0)
            cell.holders += change


class ScriptedLink:
    """To a drafter that has a clock of its own. `draft` takes a request and returns its reply."""

    def __init__(self, draft, clock, drafter_clock, shares_device=True, round_trip_ms=1.0):
        self._draft = draft
        self._clock = clock
        self.drafter_clock = drafter_clock
        self.shares_device = shares_device
        self.round_trip_ms = round_trip_ms
        self.dead = False
        self.requests = []

    def send(self, request):
        self.requests.append(request)
        self.drafter_clock.now_ms = self._clock.now_ms
        reply = None if self.dead else self._draft(request)
        ready_ms = self.drafter_clock.now_ms + self.round_trip_ms

        def result(timeout_ms):
            if reply is None:
                raise DrafterError
            now_ms = self._clock.now_ms
            self._clock.now_ms = max(now_ms, min(ready_ms, now_ms + timeout_ms))
            return reply if self._clock.now_ms >= ready_ms else None

        return result


class Harness:
    """An engine, and what it has emitted for each sequence."""

    def __init__(self, backend=None, clock=None, **settings):
        self.backend = backend or ScriptedBackend()
        self.clock = clock or self.backend.clock
        self.engine = self._make_engine(**settings)
        self.events, self.outputs, self.times_ms, self.finished = {}, {}, {}, {}
        self.asked, self.supplied_chunks = [], 0  # `asked` has the events that want media
        self.embedding_of = embedding_of  # a chunk

    def _make_engine(self, **settings):
        return Engine(self.backend, self._receive, self.clock, **settings)

    def run(self, *requests, most_steps=100_000):
        for request in requests:
            self.add(request)
        for _ in range(most_steps):
            if not self.engine.sequences:
                return [self.outputs[request.id] for request in requests]
            self.supply()
            self.engine.step()
        raise AssertionError("the engine never finished")

    def add(self, request, **extras):
        self.events[request.id], self.times_ms[request.id] = [], []
        self.outputs[request.id] = list(request.output)
        self.finished.pop(request.id, None)
        self.engine.add(request, **extras)

    def supply(self):
        while self.asked:
            event = self.asked.pop(0)
            if sequence := self.engine.sequences.get(event.id):
                chunks = {c for c in sequence.request.media if c.id in event.wants_media}
                self.supplied_chunks += len(chunks)
                self.engine.supply(event.id, list(map(self.embedding_of, chunks)))

    def cached_tokens(self, sequence_id):
        return self.events[sequence_id][0].cached_tokens

    def _receive(self, events):
        for event in events:
            assert event.id not in self.finished
            if event.wants_media:
                self.asked.append(event)
                continue
            assert event.error or event.position == len(self.outputs[event.id])
            self.events[event.id].append(event)
            self.times_ms[event.id].append(self.clock())
            self.outputs[event.id] += event.tokens
            if event.finish:
                self.finished[event.id] = event.finish
