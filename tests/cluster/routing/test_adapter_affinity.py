"""The router and LoRA adapters."""

from msgspec import msgpack

from caravan.cluster.messages import Sequence, adapter_key, adapter_set
from caravan.cluster.routing.messages import AdapterReport, Report, RouteRequest
from tests.cluster.routing.test_router import ask, place, report, router_of, targets

SQL, TERSE = adapter_set([("f0", 1)]), adapter_set([("f1", 1)])
ACTIVE = {"a": (), "b": SQL, "c": TERSE}


def target(name, active=(), loaded=("f0", "f1"), running=0):
    made, key = report(name, running=running), adapter_key(active)
    made.adapters = AdapterReport(frozenset(loaded), key, frozenset([key][:running]), 5.0)
    return msgpack.decode(msgpack.encode(made), type=Report)


def test_a_request_goes_where_its_adapter_is_active():
    for running in (0, 3):
        for adapters, expected in (((), "a"), (SQL, "b"), (TERSE, "c")):
            reports = (target(*pair, running=running) for pair in ACTIVE.items())
            request = RouteRequest.of("r", "m", [Sequence("s", [1], 100, adapters=adapters)])
            assert place(router_of(*reports), request).target == expected


def test_joining_a_fuller_batch_beats_taking_turns_but_not_an_idle_target():
    busy = target("a", TERSE, running=1), target("b", SQL, running=4)
    assert place(router_of(*busy), ask(length=8, adapters=SQL)).target == "b"
    assert place(router_of(*busy, target("c")), ask(length=8, adapters=SQL)).target == "c"


def test_a_burst_sorts_itself_by_adapter():
    order = [SQL, TERSE, TERSE, SQL, SQL, TERSE]
    asks = [ask(n, length=8, adapters=adapters) for n, adapters in enumerate(order)]
    assert targets(router_of(target("a"), target("b")), asks) == list("abbaab")


def test_a_target_that_lacks_the_adapter_is_passed_over():
    router = router_of(report("a"), target("b", loaded=["f1"]), target("c", TERSE, running=9))
    assert place(router, ask(adapters=SQL)).target == "c"
