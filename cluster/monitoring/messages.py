"""What passes between an ingress and the monitor."""

from typing import Literal

from msgspec import Struct, field

from caravan.cluster.monitoring.tally import Tally
from caravan.cluster.status import ClusterStatus

EventKind = Literal[
    "router",
    "ready",
    "draining",
    "stopped",
    "lost",
    "failed",
    "failover",
    "moved",
    "scaling",
    "warning",
]
Wanted = Literal["nothing", "totals", "history"]


class Event(Struct):
    kind: EventKind
    model: str = ""
    replica: str = ""
    detail: str = ""
    count: int = 1  # equal events that follow each other closely are one
    time_s: float = 0.0  # since 1970, by the router's clock


class Activity(Struct, omit_defaults=True):
    """What one ingress has seen since its last."""

    models: dict[str, Tally] = field(default_factory=dict)
    responses: dict[str, float] = field(default_factory=dict)  # by "route status"
    events: list[Event] = field(default_factory=list)


class MonitorCall(Struct):
    ingress: str
    number: int  # of the activity, which is sent again until it is answered
    activity: Activity
    wanted: Wanted = "nothing"


class Point(Struct):
    """One model's figures over the seconds before `time_s`. None means nothing to measure."""

    time_s: float
    tokens_per_s: float
    first_token_ms: float | None  # medians
    inter_token_ms: float | None
    first_token_p95_ms: float | None
    inter_token_p95_ms: float | None
    cache_hit_rate: float | None
    acceptance: float | None
    gamma: float | None
    speedup: float | None
    waiting: int


class Snapshot(Struct):
    time_s: float
    started_s: float  # totals count from here
    status: ClusterStatus
    models: dict[str, Tally]
    responses: dict[str, float]
    history: dict[str, list[Point]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)  # oldest first
    depleted: list[str] = field(default_factory=list)  # models with fewer replicas than they had
