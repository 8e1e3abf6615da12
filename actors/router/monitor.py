"""The router actor's part in monitoring: keeping the figures behind /metrics and the dashboard."""

import time
from collections.abc import Callable

from msgspec import msgpack

from caravan.cluster.monitoring.messages import Call, Event, EventKind
from caravan.cluster.monitoring.monitor import Books
from caravan.cluster.status import ClusterStatus

_decode = msgpack.Decoder(Call).decode


class Monitor:
    def __init__(self, status: Callable[[], ClusterStatus]) -> None:
        self._status = status
        self._epoch_s = time.time() - time.monotonic()
        self._books = Books(self._now_s())
        self.hear = self._books.hear
        self.expect_stop = self._books.expect_stop

    def note(self, kind: EventKind, model: str, detail: str) -> None:
        self._books.note(Event(kind, model, detail=detail), self._now_s())

    def tick(self) -> None:
        self._books.tick(self._status(), self._now_s())

    def answer(self, payload: bytes) -> bytes:
        """Takes a `Call`, and returns a `Snapshot` if it wants one."""
        call, now_s = _decode(payload), self._now_s()
        self._books.take(call, now_s)
        if call.wanted == "nothing":
            return b""
        return msgpack.encode(self._books.snapshot(self._status(), now_s, call.wanted == "history"))

    def _now_s(self) -> float:
        """The time of day, which never jumps."""
        return self._epoch_s + time.monotonic()
