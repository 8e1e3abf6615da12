import pytest
from msgspec.structs import replace

from caravan.cluster.monitoring.messages import Activity, Event, MonitorCall
from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.monitoring.tally import Histogram, Tally
from caravan.cluster.status import ClusterStatus, ModelStatus, PoolStatus, ReplicaStatus

FIRST_TOKEN = "time_to_first_token_seconds"


class Cluster:
    """Plays the router."""

    def __init__(self):
        self.now_s = 0.0
        self.monitor = Monitor(self.now_s)
        self.replicas = {}

    def report(self, name, role="target", **fields):
        known = self.replicas.get(name) or ReplicaStatus(name, role, "m", "node", 1, "cpu")
        self.replicas[name] = replace(known, **fields)
        self.monitor.observe(self.replicas[name])

    def status(self):
        return ClusterStatus(list(self.replicas.values()), {"m": 3})

    def wait(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            self.monitor.tick(self.status(), self.now_s)

    def snapshot(self):
        return self.monitor.snapshot(self.status(), self.now_s, with_history=True)

    def total(self, name):
        return self.snapshot().models["m"].counts.get(name, 0)

    def events(self):
        return [(event.kind, event.replica) for event in self.snapshot().events[1:]]


@pytest.fixture
def cluster():
    return Cluster()


def test_a_total_keeps_what_a_dead_replica_did_and_counts_no_draft(cluster):
    cluster.report("a")
    cluster.report("a", generated_tokens=50)
    del cluster.replicas["a"]
    assert cluster.total("generated_tokens") == 50
    for name, role in ("a.1", "target"), ("d", "draft"):
        cluster.report(name, role)
        cluster.report(name, generated_tokens=7)
    assert cluster.total("generated_tokens") == 57


def test_a_new_router_does_not_count_again_what_the_last_one_did(cluster):
    cluster.report("a", generated_tokens=1_000_000)
    cluster.report("a", generated_tokens=1_000_005)
    assert cluster.total("generated_tokens") == 5


def test_a_replica_that_was_only_silent_or_reports_late_counts_once(cluster):
    cluster.report("a")
    cluster.report("a", generated_tokens=10)
    del cluster.replicas["a"]
    cluster.wait(1)
    for tokens, total in (30, 30), (25, 30), (31, 31):
        cluster.report("a", generated_tokens=tokens)
        assert cluster.total("generated_tokens") == total


def test_an_activity_that_comes_again_counts_once(cluster):
    activity = Activity({"m": Tally({"finished:stop": 1})})
    for ingress, number in ("x", 1), ("x", 1), ("y", 1), ("x", 2), ("x", 1), ("x", 2):
        cluster.monitor.take(MonitorCall(ingress, number, activity), 0)
    assert cluster.total("finished:stop") == 3


def test_histograms_of_another_version_are_left_out(cluster):
    strange = Tally({"finished:stop": 1}, {FIRST_TOKEN: Histogram([1]), "new": Histogram([1])})
    cluster.monitor.take(MonitorCall("x", 1, Activity({"m": strange})), 0)
    assert cluster.snapshot().models["m"] == Tally({"finished:stop": 1})


def test_events_tell_a_planned_stop_from_a_loss(cluster):
    for name in "abc":
        cluster.report(name)
    cluster.wait(1)
    cluster.report("a", state="draining")
    cluster.wait(2)
    cluster.monitor.expect_stop("b")
    cluster.replicas.clear()
    cluster.wait(2)
    assert cluster.events() == [
        *(("ready", name) for name in "abc"),
        ("draining", "a"),
        ("stopped", "a"),
        ("stopped", "b"),
        ("lost", "c"),
    ]
    assert cluster.total("lost:target") == 1


def test_a_burst_of_failovers_is_one_event_and_old_events_give_way(cluster):
    for now_s, replica in (1, "a"), (2, "b"), (3, "a"), (60, "a"):
        cluster.monitor.note(Event("failover", "m", replica, count=2), now_s)
    events = cluster.snapshot().events[1:]
    assert [(event.replica, event.count) for event in events] == [("b", 2), ("a", 4), ("a", 2)]
    for number in range(500):
        cluster.monitor.note(Event("failed", "m", detail=f"{number} " * 1000), 61)
    events = cluster.snapshot().events
    assert (len(events), events[-1].detail[:4], len(events[-1].detail)) == (100, "499 ", 300)


def test_history_has_recent_rates_and_nothing_where_nothing_happened(cluster):
    cluster.report("a")
    for second in range(1, 21):
        cluster.report(
            "a",
            generated_tokens=40 * second,
            prompt_tokens=100 * second,
            cached_tokens=25 * second,
            accepted_prediction_tokens=6 * second,
            rejected_prediction_tokens=4 * second,
            decode_ms=800 * second,
            plain_decode_ms=1200 * second,
            running=2,
            waiting=1,
            gamma=3.0,
        )
        cluster.wait(1)
    point = cluster.snapshot().history["m"][-1]
    assert (point.tokens_per_s, point.cache_hit_rate, point.acceptance) == (40, 0.25, 0.6)
    assert (point.speedup, point.gamma, point.waiting, point.first_token_ms) == (1.5, 3, 4, None)
    cluster.report("a", running=0)
    cluster.wait(400)
    history = cluster.snapshot().history["m"]
    assert (len(history), history[-1].tokens_per_s, history[-1].acceptance) == (150, 0, None)


@pytest.mark.parametrize(
    ("steps", "depleted"),
    [
        # Each step is the ready replicas, the number that autoscaling wants, and the model's state.
        ([(0, None, "loading"), (1, None, "ready")], False),
        ([(2, None, "ready"), (1, None, "ready")], True),
        ([(2, None, "ready"), (0, None, "loading"), (1, None, "ready")], True),
        ([(2, None, "ready"), (1, None, "ready"), (2, None, "ready")], False),
        ([(3, 3, "ready"), (1, 1, "ready"), (1, 3, "ready")], False),
        ([(3, 3, "ready"), (2, 3, "ready")], True),
        ([(1, 1, "ready"), (0, 0, "asleep"), (0, 1, "loading")], False),
        ([(1, None, "ready"), (0, None, "unloading"), (0, None, "loading")], False),
    ],
)
def test_a_model_is_depleted_only_by_replicas_that_it_still_wants(steps, depleted):
    monitor = Monitor(0)
    for ready, wanted, state in steps:
        status = ClusterStatus(
            [
                ReplicaStatus(f"{n}", "target", "m", "node", 1, "cpu", pool="p")
                for n in range(ready)
            ],
            {},
            scaling=[] if wanted is None else [PoolStatus("p", "target", "m", 0, 3, wanted)],
            models=[ModelStatus("m", state, pinned=False)],
        )
        monitor.tick(status, 0)
    assert monitor.snapshot(status, 0, with_history=True).depleted == ["m"] * depleted


def test_quantiles_lie_in_the_bucket_of_the_true_ones():
    tally = Tally()
    tally.observe(FIRST_TOKEN, *[0.02] * 90, *[2.0] * 9, 1e6)
    assert 0.015 < tally.quantile(FIRST_TOKEN, 0.5) <= 0.025
    assert 1.5 < tally.quantile(FIRST_TOKEN, 0.95) <= 2.5
    assert tally.quantile(FIRST_TOKEN, 1.0) == 600
