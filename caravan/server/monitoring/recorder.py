"""Adds up an ingress's requests, and hands the sums to the router while there are any."""

import asyncio
import contextlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from time import monotonic

from caravan.cluster.gateway import Gateway, UnavailableError
from caravan.cluster.monitoring.messages import (
    Activity,
    Event,
    EventKind,
    MonitorCall,
    Snapshot,
    Wanted,
)
from caravan.cluster.monitoring.monitor import PERIOD_S
from caravan.cluster.monitoring.tally import Tally, add_counts
from caravan.server.monitoring.record import RequestRecord

REFUSALS = {429: "overloaded", 503: "unavailable"}
_EVENT_OF: dict[str, EventKind] = {"lost": "failover", "moved": "moved"}

Observer = Callable[[RequestRecord], None]  # logs or traces a request that has ended
_CLIENT_LEFT = 499
_PATH_CHARACTERS = 200


class Recorder:
    def __init__(self, cluster: Gateway, routes: set[str], observers: list[Observer]) -> None:
        self._observers = observers
        self._cluster = cluster
        self._routes = routes
        self._id = uuid.uuid4().hex
        self._open: set[RequestRecord] = set()
        self._activity = Activity()
        self._moves: Counter[tuple[EventKind, str, str]] = Counter()
        self._number = 0
        self._unanswered: Activity | None = None
        self._sending: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def recording(self, record: RequestRecord) -> Iterator[None]:
        self._open.add(record)
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_while_busy())
        try:
            yield
        except Exception:
            record.status = record.status or 500
            raise
        finally:
            self.end(record)
            for observe in self._observers:
                observe(record)

    @property
    def models_in_use(self) -> set[str]:
        """The keys of those that open requests have chosen."""
        return {record.model_key for record in self._open if record.model_key}

    def end(self, record: RequestRecord) -> None:
        """Counts the request, once. Call it early to have that done before the last write."""
        if record.ended_s:
            return
        record.ended_s, record.status = monotonic(), record.status or _CLIENT_LEFT
        self._open.remove(record)
        self._collect(record)
        record.path = record.path[:_PATH_CHARACTERS]
        route = record.path if record.path in self._routes else "other"
        add_counts(self._activity.responses, {f"{route} {record.status}": 1})
        if not record.model:
            return
        tally = self._tally(record.model)
        if record.truncated:
            tally.count("truncated")
        if refusal := REFUSALS.get(record.error_status):
            tally.count(f"refused:{refusal}")
        elif record.finish:
            tally.count(f"finished:{record.finish}")
        if record.finish in ("stop", "length") and (phases := record.phases()):
            tally.observe("e2e_request_latency_seconds", record.ended_s - record.started_s)
            tally.observe("request_queue_time_seconds", phases.queue_s)
            tally.observe("request_prefill_time_seconds", phases.prefill_s)
            tally.observe("request_prompt_tokens", record.prompt_tokens)
            if record.generates:
                tally.observe("request_decode_time_seconds", phases.decode_s)
                tally.observe("request_generation_tokens", record.generated_tokens)

    async def snapshot(self, wanted: Wanted) -> Snapshot:
        """The whole cluster's, with this ingress's requests up to now. May be unavailable."""
        snapshot = await self._call(wanted)
        assert snapshot is not None
        return snapshot

    async def flush(self) -> None:
        self._collect_open()
        if self._has_unsent():
            with contextlib.suppress(UnavailableError):
                await self._call("nothing")

    async def _send_while_busy(self) -> None:
        while self._open or self._has_unsent():
            await asyncio.sleep(PERIOD_S)
            await self.flush()

    def _has_unsent(self) -> bool:
        return bool(self._unanswered or self._activity.models or self._activity.responses)

    async def _call(self, wanted: Wanted) -> Snapshot | None:
        """An activity is sent until it is answered, and its number keeps it from counting twice."""
        self._collect_open()
        if self._unanswered is None and self._has_unsent():
            self._activity.events = [Event(*move, count=n) for move, n in self._moves.items()]
            self._moves.clear()
            self._unanswered, self._activity = self._activity, Activity()
            self._number += 1
        call = MonitorCall(self._id, self._number, self._unanswered or Activity(), wanted)
        answer = await self._cluster.monitor(call)
        if call.number == self._number:
            self._unanswered = None
        return answer

    def _tally(self, model: str) -> Tally:
        return self._activity.models.setdefault(model, Tally())

    def _collect_open(self) -> None:
        for record in self._open:
            self._collect(record)

    def _collect(self, record: RequestRecord) -> None:
        """What should not wait for the end of a long stream."""
        for placement in record.placements[record.counted_placements :]:
            if kind := _EVENT_OF.get(placement.cause):
                self._tally(record.model).count(f"failover:{placement.cause}", placement.sequences)
                self._moves[kind, record.model, placement.previous or ""] += placement.sequences
        record.counted_placements = len(record.placements)
        if not (record.generates and record.first_s):
            return
        if not record.counted_first_token:
            record.counted_first_token = True
            waited_s = record.first_s - record.started_s
            self._tally(record.model).observe("time_to_first_token_seconds", waited_s)
        if gaps_s := record.take_gaps_s():
            self._tally(record.model).observe("inter_token_latency_seconds", *gaps_s)
