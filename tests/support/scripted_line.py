"""A line of scripted stages, each with a clock of its own."""

from collections import deque

import numpy as np
from msgspec.structs import replace

from caravan.cluster.engine.pipeline import PipelinedEngine
from caravan.cluster.stages.line import Line
from caravan.cluster.stages.messages import Decode
from caravan.cluster.stages.stage import serve
from tests.support.scripted import Clock, Harness, ScriptedBackend, linear_cost

_UNKNOWN = -1


class ScriptedSlice(ScriptedBackend):
    """A hidden row has its token and its cell's digest, which every stage must agree on."""

    def __init__(self, is_last, *args, **limits):
        super().__init__(*args, **limits)
        self._is_last = is_last

    def look_up(self, entries):
        if piece := entries[0].media:
            rows = piece.embedding.rows[piece.offset : piece.offset + entries[0].n_tokens]
            tokens = rows[:, 0].view(np.int32).tolist()
        else:
            tokens = [token for entry in entries for token in entry.input_tokens]
        return np.array([tokens, [_UNKNOWN] * len(tokens)], np.int32).T.copy().view(np.float32)

    def forward(self, entries, hidden):
        if piece := entries[0].media:
            rows = np.pad(hidden[:, :1], ((piece.offset, 0), (0, 0)))
            whole = piece._replace(embedding=piece.embedding._replace(rows=rows))
            entries = [replace(entries[0], media=whole)]
        logits, rows = self.decode(entries), hidden.view(np.int32).copy()
        cells = (cell for e in entries for cell in self.sequences[e.seq_id][e.cached_len :])
        digests = [cell.digest % 2**31 for cell in cells]
        assert rows[0, 1] == _UNKNOWN or rows[:, 1].tolist() == digests
        rows[:, 1] = digests
        return logits if self._is_last else rows.view(np.float32)


class ScriptedRing:
    """No stage waits for a later message, so each one's whole trip is worked out as it is sent."""

    def __init__(self, upstream, clock, latency_ms=0.0, token_ms=0.0):
        self.upstream, self._clock = upstream, clock
        self._latency_ms, self._token_ms = latency_ms, token_ms
        self._free_ms = [0.0] * (len(upstream) + 1)  # when each link has sent all that it has
        self._arrivals = deque()
        self.most_in_flight = 0

    def send(self, message):
        now_ms = self._clock()
        for link, stage in enumerate(self.upstream):
            arrived_ms = self._cross(link, message, now_ms)
            stage.clock.now_ms = max(stage.clock(), arrived_ms)
            try:
                serve(stage, message, arrived_ms, stage.clock)
            except Exception as error:
                raise ConnectionError("a stage has died") from error
            now_ms = stage.clock()
        self._arrivals.append((message, self._cross(-1, message, now_ms)))
        self.most_in_flight = max(self.most_in_flight, len(self._arrivals))

    def receive(self):
        message, arrived_ms = self._arrivals.popleft()
        self._clock.now_ms = max(self._clock(), arrived_ms)
        return message, arrived_ms

    def _cross(self, link, message, now_ms):
        tokens = len(message.work.hidden) if isinstance(message.work, Decode) else 0
        self._free_ms[link] = max(self._free_ms[link], now_ms) + tokens * self._token_ms
        return self._free_ms[link] + self._latency_ms


def _part(share, cost):
    return lambda shape: share * cost(shape)


class LineHarness(Harness):
    """`stages` is a number, or each one's share of the whole model's `cost`.

    `backend` is the last stage.
    """

    def __init__(self, stages, script=None, cost=linear_cost, link=(), limits=(), **settings):
        shares = [1 / stages] * stages if isinstance(stages, int) else stages
        self.stages = [
            ScriptedSlice(n == len(shares), script, Clock(), _part(share, cost), **dict(limits))
            for n, share in enumerate(shares, 1)
        ]
        *upstream, last = self.stages
        self.ring = ScriptedRing(upstream, last.clock, *link)
        self.line = Line(last, self.ring, last.clock)
        super().__init__(last, **settings)

    def _make_engine(self, **settings):
        return PipelinedEngine(self.line, self._receive, self.clock, **settings)
