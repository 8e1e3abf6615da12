"""The router's part in failover, without Ray."""

from caravan.cluster.routing.failures import StartFailures
from tests.cluster.routing.test_router import ask, place, report, router_of


def test_suspects_wait_for_one_target_and_leave_the_others_to_the_queue():
    router = router_of(report("busy", running=5), report("nearly empty", running=1))
    suspects = [ask(alone=True, resumed=True) for _ in range(2)]
    assert [router.route(suspect, 0) for suspect in suspects] == [[], []]
    assert place(router, ask()).target == "busy"
    router.report(report("nearly empty"), 0)
    [(ask_id, assignment)] = router.dispatch("m", 0)
    assert (ask_id, assignment.target) == (suspects[0].id, "nearly empty")


def test_nothing_joins_a_suspect_on_its_way_or_on_its_target():
    router, suspect = router_of(report("a")), ask(alone=True)
    place(router, suspect)
    assert router.route(ask(), 0) == []
    running = report("a", running=1)
    running.received, running.isolating = [suspect.id], True
    router.report(running, 0)
    assert router.dispatch("m", 0) == []
    router.report(report("a", running=1), 0)
    assert len(router.dispatch("m", 0)) == 1


def test_the_back_off_doubles_up_to_a_minute_and_is_forgotten():
    failures = StartFailures()
    waits_s = [failures.add("target", "m", "the disk is full", 0) for _ in range(8)]
    assert waits_s == [1, 2, 4, 8, 16, 32, 60, 60]
    assert failures.add("draft", "m", "no such file", 500_000) == 1
    failures.expire(700_000)
    assert [failure.cause for failure in failures.current()] == ["no such file"]
    failures.clear("draft", "m")
    assert failures.current() == []
