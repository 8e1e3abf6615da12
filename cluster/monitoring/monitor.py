"""The cluster's totals and events.

Totals are sums of increases, so no replica or ingress takes anything away when it goes. A new
router starts them all from zero together, which Prometheus knows as a reset.
"""

from collections import defaultdict, deque
from typing import TypeVar

from caravan.cluster.monitoring.depletion import Depletion
from caravan.cluster.monitoring.history import History
from caravan.cluster.monitoring.messages import Event, EventKind, MonitorCall, Snapshot
from caravan.cluster.monitoring.roles import shown_role
from caravan.cluster.monitoring.tally import Tally, add_counts
from caravan.cluster.status import ClusterStatus, ReplicaStatus, Role

V = TypeVar("V")

PERIOD_S = 2.0  # between two points of a model's history

_TARGET_TOTALS = (
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "accepted_prediction_tokens",
    "rejected_prediction_tokens",
    "preemptions",
    "adapter_switches",
    "decode_ms",
    "plain_decode_ms",
    "handovers_received",
    "handovers_failed",
    "handover_tokens",
)
_TOTALS: dict[Role, tuple[str, ...]] = {
    "target": _TARGET_TOTALS,
    "draft": (),
    "encoder": ("encoded_files", "cached_files", "encode_ms"),
}
_EVENTS = 100
_REPEATING = ("failed", "failover", "moved")
_SAME_EVENT_S = 10.0
_DETAIL_CHARACTERS = 300
_REMEMBERED = 1024  # ingresses, and replicas that have gone


class _Replica:
    def __init__(self, status: ReplicaStatus) -> None:
        self.status = status
        # Its totals count from its first report here. Any before were an earlier router's.
        self.counted = {name: getattr(status, name) for name in _TOTALS[status.role]}
        self.state = "new"
        self.stopping = False


class Monitor:
    def __init__(self, now_s: float) -> None:
        self._started_s = self._sampled_s = now_s
        self._totals: defaultdict[str, Tally] = defaultdict(Tally)
        self._period: defaultdict[str, Tally] = defaultdict(Tally)
        self._responses: dict[str, float] = {}
        self._histories: dict[str, History] = {}
        self._replicas: dict[str, _Replica] = {}
        self._gone: dict[str, _Replica] = {}  # one that was only silent comes back
        self._numbers: dict[str, int] = {}  # of each ingress's last activity
        self._depletion = Depletion()
        self._events = deque([Event("router", time_s=now_s)], maxlen=_EVENTS)

    def observe(self, status: ReplicaStatus) -> None:
        """Called for every report, so it only keeps it."""
        if status.id not in self._replicas:
            self._replicas[status.id] = self._gone.pop(status.id, _Replica(status))
        self._replicas[status.id].status = status

    def expect_stop(self, replica_id: str) -> None:
        if replica := self._replicas.get(replica_id):
            replica.stopping = True

    def note(self, event: Event, now_s: float) -> None:
        event.time_s, event.detail = now_s, event.detail[:_DETAIL_CHARACTERS]
        for known in reversed(self._events):
            if now_s - known.time_s > _SAME_EVENT_S or event.kind not in _REPEATING:
                break
            if _subject(known) == _subject(event):
                event.count += known.count
                self._events.remove(known)
                break
        self._events.append(event)

    def take(self, call: MonitorCall, now_s: float) -> None:
        """Counts an ingress's activity once, however often it is sent."""
        last = self._numbers.pop(call.ingress, 0)
        _remember(self._numbers, call.ingress, max(last, call.number))
        if call.number <= last:
            return
        for model, tally in call.activity.models.items():
            self._add(model, tally)
        add_counts(self._responses, call.activity.responses)
        for event in call.activity.events:
            self.note(event, now_s)

    def answer(self, call: MonitorCall, status: ClusterStatus, now_s: float) -> Snapshot | None:
        self.take(call, now_s)
        if call.wanted == "nothing":
            return None
        return self.snapshot(status, now_s, with_history=call.wanted == "history")

    def tick(self, status: ClusterStatus, now_s: float) -> None:
        self._settle(status, now_s)
        if now_s - self._sampled_s < 0.95 * PERIOD_S:
            return
        for model in self._totals:
            history = self._histories.setdefault(model, History(model))
            history.add(self._period[model], self._sampled_s, now_s, status)
        self._period.clear()
        self._sampled_s = now_s

    def snapshot(self, status: ClusterStatus, now_s: float, with_history: bool) -> Snapshot:
        self._settle(status, now_s)
        snapshot = Snapshot(now_s, self._started_s, status, dict(self._totals), self._responses)
        if with_history:
            snapshot.history = {model: list(h.points) for model, h in self._histories.items()}
            snapshot.events = list(self._events)
            snapshot.depleted = self._depletion.models
        return snapshot

    def _add(self, model: str, tally: Tally) -> None:
        self._totals[model].add(tally)
        self._period[model].add(tally)

    def _settle(self, status: ClusterStatus, now_s: float) -> None:
        """Adds what the replicas have done since the last call, and notes changes of state."""
        self._depletion.follow(status)
        alive = {replica.id for replica in status.replicas}
        for replica in list(self._replicas.values()):
            last, increase = replica.status, Tally()
            for name in _TOTALS[last.role]:
                if (value := getattr(last, name)) > replica.counted[name]:
                    increase.count(name, value - replica.counted[name])
                    replica.counted[name] = value
            state: EventKind = last.state
            if last.id not in alive:
                state = "stopped" if replica.stopping or state == "draining" else "lost"
                _remember(self._gone, last.id, self._replicas.pop(last.id))
            if state == "lost":
                increase.count(f"lost:{shown_role(last)}")
            if state != replica.state:
                replica.state = state
                self.note(Event(state, last.model, last.id), now_s)
            self._add(last.model, increase)


def _subject(event: Event) -> tuple[str, ...]:
    return event.kind, event.model, event.replica, event.detail


def _remember(known: dict[str, V], key: str, value: V) -> None:
    known[key] = value
    if len(known) > _REMEMBERED:
        del known[next(iter(known))]
