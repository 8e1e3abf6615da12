"""The router's part in failover, without Ray."""

from caravan.cluster.routing.contexts import ExpectedContexts, FixedPool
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
    waits_s = [failures.add("target", "m", "t", "the disk is full", 0) for _ in range(8)]
    assert waits_s == [1, 2, 4, 8, 16, 32, 60, 60]
    assert failures.add("draft", "m", "d", "no such file", 500_000) == 1
    failures.expire(700_000)
    assert [failure.cause for failure in failures.current()] == ["no such file"]
    failures.clear("d")
    assert failures.current() == []


def test_each_pool_keeps_its_own_failures():
    failures = StartFailures()
    for _ in range(3):
        failures.add("target", "m", "long", "no memory", 0)
    assert failures.add("target", "m", "short", "no file", 0) == 1
    assert failures.lasting_cause(["long", "short"]) is None
    failures.clear("short")
    assert failures.lasting_cause(["long"]) == "no memory"
    assert failures.add("target", "m", "long", "no memory", 0) == 8


def test_a_reply_goes_on_with_its_own_weights_while_a_target_has_them():
    router = router_of(report("old", weights="a", running=9), report("new", weights="b"))
    assert place(router, ask(weights="a")).target == "old"
    router.forget("old")
    assert place(router, ask(weights="a")).target == "new"  # which refuses it
    router.report(report("short", weights="a", ctx_size=400), 0)
    assert place(router, ask(weights="a")).target == "new"


def test_a_draining_target_hears_of_the_longest_peer_with_its_weights():
    router = router_of(
        report("short", weights="a", ctx_size=400), report("other", weights="b", ctx_size=9000)
    )
    leaving = report("long", weights="a", ctx_size=3200, state="draining")
    assert router.report(leaving, 0).peer_context_tokens == 400


def test_a_pools_context_is_expected_back_until_something_says_otherwise():
    contexts = ExpectedContexts([FixedPool("auto", "m"), FixedPool("set", "n", 2000)], 0)

    def hear(now_ms, *, is_new=False, **fields):
        contexts.observe(report("t", **fields).status, now_ms, is_new=is_new)
        return contexts.longest("m", now_ms), contexts.longest("n", now_ms)

    assert hear(0, pool="auto", ctx_size=900) == (900, 2000)
    assert hear(0, pool="set", ctx_size=4000) == (900, 2000)  # of the config before
    assert hear(1, pool="auto", ctx_size=800, is_new=True) == (800, 2000)
    assert hear(2, pool="auto", ctx_size=850) == (850, 2000)
    assert hear(3, pool="auto", ctx_size=850, state="draining") == (800, 2000)
    assert hear(700_000, pool="removed", ctx_size=5000) == (0, 0)
