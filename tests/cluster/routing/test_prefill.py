"""When the router names a prefill replica, and all that it never takes one for."""

import pytest
from msgspec.structs import replace

from caravan.cluster.media import MediaFile
from caravan.cluster.messages import Sequence, adapter_set
from caravan.cluster.routing.messages import Report, RouteRequest
from caravan.cluster.routing.scaling import Backlog, Load
from tests.cluster.routing.test_router import ask, place, report, router_of
from tests.cluster.routing.test_scaling import Clock, pool, replica
from tests.support.scripted_projector import ScriptedProjector

PICTURE = ScriptedProjector().lay_out(MediaFile.of("image", b"cat"))


def prefiller(name="p", blocks=(), **fields):
    return report(name, blocks, prefills_only=True, **fields)


def streaming():
    return report("d", running=4)


@pytest.mark.parametrize(
    ("decoder", "reader", "length", "is_named"),
    [
        (streaming(), prefiller(), 2000, True),
        (streaming(), prefiller(), 40, False),
        (report("d"), prefiller(), 2000, False),
        (report("d"), prefiller(token_ms=1.0), 2000, True),
        (report("d"), prefiller(blocks=ask(1, 2000).hashes), 2000, True),
        (report("d", ask(1, 2000).hashes, running=4), prefiller(), 2000, False),
        (streaming(), prefiller(token_ms=50.0), 2000, False),
        (streaming(), replace(prefiller(), queued_prefill_tokens=20_000), 2000, False),
        (replace(streaming(), pull_bytes_per_ms=1000.0), prefiller(), 2000, False),
        (replace(streaming(), copy_bytes_per_ms=1000.0), prefiller(), 2000, False),
        (streaming(), prefiller(fingerprint="other"), 2000, False),
        (streaming(), prefiller(ctx_size=1000), 2000, False),
        (streaming(), prefiller(state="draining"), 2000, False),
    ],
)
def test_it_is_named_when_that_beats_reading_in_place(decoder, reader, length, is_named):
    assignment = place(router_of(decoder, reader), ask(1, length))
    assert (assignment.target, assignment.prefiller) == ("d", "p" if is_named else None)


@pytest.mark.parametrize(
    "fields",
    [
        {"media": PICTURE.chunks},
        {"prompt_logprobs": True},
        {"max_tokens": 0},
        {"adapters": adapter_set([("unknown to it", 1.0)])},
    ],
)
def test_some_prompts_stay_in_place(fields):
    request = RouteRequest.of("r", "m", [replace(Sequence("s", [1] * 2000, 10), **fields)])
    assert place(router_of(streaming(), prefiller()), request).prefiller is None


def test_a_burst_spreads_over_them_and_a_withdrawn_request_frees_its_place():
    router = router_of(streaming(), prefiller("p"), prefiller("q"))
    first, second, third = (ask(n, 2000) for n in range(3))
    assert [place(router, one).prefiller for one in (first, second)] == ["p", "q"]
    router.withdraw("m", second.id)
    assert place(router, third).prefiller == "q"
    router.forget("q")
    assert place(router, ask(9, 2000)).prefiller == "p"


def test_it_is_no_target_peer_or_user_of_a_draft():
    router = router_of(report("draft", role="draft"), prefiller())
    assert router.report(prefiller(), 0).drafter is None
    assert (router.route(ask(), 0), router.context_tokens("m")) == ([], 0)
    assert not router.status().ready_targets()
    assert router.report(report("d", state="draining"), 0).peer_context_tokens == 0


def test_its_pool_wakes_with_the_model_and_grows_on_its_own_queue():
    clock = Clock(pool(), pool("prefill", prefills_only=True))
    assert clock.run(10) == [0, 0]
    assert clock.run(1, backlog=Backlog([Load(1, 100, 50)])) == [1, 1]
    reading = replica("p", "prefill", prefills_only=True, running=5, kv_used_cells=1000)
    assert clock.run(10, [replica(running=5), reading]) == [1, 3]
    assert clock.run(40, [replica(running=5), replace(reading, running=0)]) == [1, 1]
    assert clock.run(40, [replica(), replace(reading, running=0)]) == [0, 0]


def test_other_states_are_a_mismatch_and_a_drain_is_not():
    assert not router_of(streaming()).matches_no_target(prefiller())
    assert router_of(streaming()).matches_no_target(prefiller(fingerprint="other"))
    # The report that announces a drain has only a status.
    decoder = Report(report("d", state="draining").status)
    reader = Report(prefiller(state="draining").status)
    assert not router_of(streaming()).matches_no_target(reader)
    assert not router_of(decoder).matches_no_target(prefiller())
