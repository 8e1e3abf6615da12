import pytest

from caravan.cluster.routing.messages import Report
from caravan.cluster.routing.router import QueueFullError, Router
from caravan.cluster.routing.scaling import Backlog
from tests.cluster.routing.test_scaling import Clock, pool, replica


def encoder(name="e", **load):
    return replica(name, "eyes", "encoder", **load)


def router_with(*encoders, **settings):
    router = Router(**settings)
    for status in encoders:
        router.report(Report(status), 0)
    return router


def test_a_burst_is_spread_and_a_file_returns_to_its_encoder():
    router = router_with(encoder("a"), encoder("b"), encoder("busy", running=1, waiting=5))
    first = [router.encoder_for("m", file) for file in "wxyz"]
    assert sorted(first) == ["a", "a", "b", "b"]
    assert [router.encoder_for("m", file) for file in "zyxw"] == first[::-1]
    router.forget("a"), router.forget("b")
    assert router.encoder_for("m", "w") == "busy"
    assert router.encoder_for("other", "w") is None


def test_a_burst_of_new_files_is_laid_out_on_every_encoder():
    router = router_with(encoder("a"), encoder("b"))
    assert sorted(router.encoder_for("m", None) for _ in range(4)) == ["a", "a", "b", "b"]


def test_a_full_queue_refuses_new_files_but_not_those_of_a_request_under_way():
    router = router_with(encoder(running=1, waiting=4), max_queued=3)
    with pytest.raises(QueueFullError, match="4 files"):
        router.encoder_for("m", None)
    assert router.encoder_for("m", "file") == "e"


def test_the_pool_wakes_for_a_file_and_follows_its_queue():
    clock, target = Clock(pool(min=1), pool("eyes", "encoder")), replica(running=1)
    assert clock.run(60, [target]) == [1, 0]
    assert clock.run(1, [target], Backlog(files=1)) == [1, 1]
    assert clock.run(9, [target, encoder(running=1, waiting=5)]) == [1, 3]
    assert clock.run(40, [target, encoder()]) == [1, 0]


def test_a_model_stays_awake_while_its_sequences_wait_for_an_encoder():
    clock = Clock(pool())
    clock.scaler.adopt("gpu", 1, 0)
    assert clock.run(100, [replica(awaiting_media=1)]) == [1]
    assert clock.run(40, [replica()]) == [0]
