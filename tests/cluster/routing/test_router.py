import itertools

import pytest
from msgspec.structs import replace

from caravan.cluster.messages import Sequence
from caravan.cluster.routing.messages import Report, ReportQueue, RouteRequest
from caravan.cluster.routing.router import SILENCE_MS, QueueFullError, Router
from caravan.cluster.status import ReplicaStatus

_ids = itertools.count()


def ask(first=1, length=640, max_tokens=100, salt="", **fields):
    sequence = Sequence("s", [first] * length, max_tokens, cache_salt=salt)
    return replace(RouteRequest.of(str(next(_ids)), "m", [sequence]), **fields)


def report(name, blocks=(), token_ms=5.0, fingerprint="f", role="target", node="n", **status):
    status = {"ctx_size": 8192, "parallel": 16, "kv_total_cells": 20_000} | status
    return Report(
        ReplicaStatus(name, role, "m", node, 1, "cpu", **status),
        snapshot=True,
        added=list(blocks),
        step_ms=6 * token_ms,
        token_ms=token_ms,
        bytes_per_cell=100_000,
        fingerprint=fingerprint,
    )


def router_of(*reports, **settings):
    router = Router(**settings)
    for each in reports:
        router.report(each, 0)
    return router


def place(router, question):
    ((ask_id, assignment),) = router.route(question, 0)
    assert ask_id == question.id
    return assignment


def targets(router, questions):
    return [place(router, question).target for question in questions]


def test_kv_load_decides_between_otherwise_equal_targets():
    router = router_of(report("a", kv_used_cells=15_000, running=1), report("b", running=1))
    assert place(router, ask()).target == "b"


def test_a_prompt_goes_where_most_of_it_is_cached_under_its_salt():
    hashes = ask().hashes
    router = router_of(report("a"), report("b", hashes[:5]), report("c", hashes, running=1))
    assignment = place(router, ask())
    assert (assignment.target, assignment.cached_tokens, assignment.candidates) == ("c", 640, 3)
    assert place(router, ask(salt="tenant")).target == "a"


def test_reservations_spread_a_burst_but_keep_one_prefix_together():
    router = router_of(*map(report, "abcd"))
    assert sorted(targets(router, [ask(n) for n in range(8)])) == list("aabbccdd")
    router = router_of(*map(report, "abcd"))
    assert len(set(targets(router, [ask(1, 3200) for _ in range(4)]))) == 1


def test_unequal_targets_get_unequal_shares():
    quick = router_of(report("a", token_ms=1.0), report("b", token_ms=4.0))
    assert 11 <= targets(quick, [ask(n) for n in range(16)]).count("a") <= 14
    large = router_of(report("a"), report("b", kv_total_cells=3000))
    assert targets(large, [ask(n) for n in range(16)]).count("b") <= 4


@pytest.mark.parametrize(("fingerprint", "donor"), [("f", "home"), ("other", None)])
def test_a_hot_prefix_spreads_with_its_kv_where_that_can_be_restored(fingerprint, donor):
    home = report("home", ask().hashes, running=16)
    assignment = place(router_of(home, report("idle", fingerprint=fingerprint)), ask())
    assert (assignment.target, assignment.donor) == ("idle", donor)


def test_kv_that_is_quicker_to_compute_is_not_moved():
    home = report("home", ask().hashes, running=16, token_ms=0.1)
    assert place(router_of(home, report("idle", token_ms=0.1)), ask()).donor is None


def test_the_other_policies_ignore_prefixes():
    reports = report("a", ask().hashes, kv_used_cells=9000, running=1), report("b"), report("c")
    asks = [ask() for _ in range(4)]
    assert targets(router_of(*reports, policy="round-robin"), asks) == list("abca")
    assert targets(router_of(*reports, policy="least-loaded"), asks) == list("bcbc")


def test_asks_wait_in_a_bounded_queue_and_bind_late_by_priority():
    router = router_of(report("a", running=16), report("b", running=16), max_queued=2)
    usual, urgent = ask(), ask(priority=-1)
    assert router.route(usual, 0) == router.route(urgent, 1) == []
    with pytest.raises(QueueFullError):
        router.route(ask(), 2)
    resumed = ask(admitted=True, resumed=True)
    assert router.route(resumed, 3) == []
    router.report(report("b", running=14), 4)
    bound = [(ask_id, assignment.target) for ask_id, assignment in router.dispatch("m", 4)]
    assert bound == [(resumed.id, "b"), (urgent.id, "b")]
    assert router.status().queued == {"m": 1}


def test_a_long_request_waits_for_a_long_context_without_holding_up_short_ones():
    router = router_of(report("short", ctx_size=1024), report("long", running=16))
    assert router.route(ask(length=2000), 0) == []
    assert place(router, ask()).target == "short"


def test_a_reservation_ends_with_the_report_that_counts_it_or_with_time():
    router = router_of(report("a", parallel=1))
    first, second, third = ask(1), ask(2), ask(3)
    place(router, first)
    assert router.route(second, 0) == router.route(third, 0) == []
    router.report(replace(report("a", parallel=1), received=[first.id]), 0)
    assert [ask_id for ask_id, _ in router.dispatch("m", 0)] == [second.id]
    router.report(report("a", parallel=1), 60_000)
    router.expire(60_000)
    assert router.pools["m"].known_blocks == 0
    assert [ask_id for ask_id, _ in router.dispatch("m", 60_000)] == [third.id]


def test_a_missed_report_or_a_new_router_brings_a_snapshot():
    def delta(number, **changes):
        return replace(report("a"), snapshot=False, number=number, **changes)

    router = Router()
    assert router.report(delta(7), 0).snapshot
    assert not router.report(replace(report("a", [1, 2]), number=8), 0).snapshot
    assert not router.report(delta(9, added=[3], removed=[1, 2]), 0).snapshot
    assert router.pools["m"].known_blocks == 1
    assert router.report(delta(11), 0).snapshot
    assert router.report(delta(12), 0).snapshot
    assert not router.report(replace(report("a"), number=13), 0).snapshot
    assert router.pools["m"].known_blocks == 0


def test_silent_and_draining_targets_get_nothing():
    router = router_of(report("silent", ask().hashes))
    router.report(report("draining", state="draining"), SILENCE_MS)
    router.expire(SILENCE_MS)
    assert router.route(ask(), SILENCE_MS) == []
    assert [replica.id for replica in router.status().replicas] == ["draining"]
    assert router.pools["m"].known_blocks == 0


def test_targets_are_spread_over_drafters_and_keep_them():
    router = router_of(report("d1", role="draft"))

    def drafters():
        return [router.report(report(name), 0).drafter.id for name in "abcd"]

    assert drafters() == ["d1"] * 4
    router.report(report("d2", role="draft"), 0)
    spread = drafters()
    assert sorted(spread) == ["d1", "d1", "d2", "d2"]
    assert drafters() == spread
    router.forget("d1")
    assert drafters() == ["d2"] * 4


def test_open_ended_requests_use_targets_of_every_context_size():
    router = router_of(*(report(name, ctx_size=8192 - 256 * n) for n, name in enumerate("abcd")))
    asks = [ask(n, length=20, max_tokens=8172) for n in range(8)]
    assert sorted(targets(router, asks)) == list("aabbccdd")


def test_a_large_ask_keeps_one_target_and_leaves_the_others_open():
    sizes = {"kv_total_cells": 4096, "running": 1}
    router = router_of(
        report("a", kv_used_cells=90, **sizes), report("b", kv_used_cells=900, **sizes)
    )
    assert router.route(ask(sequences=40), 0) == []
    assert targets(router, [ask(n, length=20) for n in range(3)]) == list("bbb")


def test_an_ask_that_comes_twice_is_reserved_once():
    router, question = router_of(report("a", parallel=1)), ask()
    assert targets(router, [question, question]) == ["a", "a"]


def test_reports_that_are_merged_end_every_reservation():
    status = ReplicaStatus("t", "target", "m", "n", 1, "cpu")
    queue = ReportQueue(Report(status, received=["a"]))
    queue.post(Report(status, received=["b"]))
    assert [queue.take().received for _ in range(2)] == [["a", "b"], []]
