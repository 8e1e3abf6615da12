"""A prefill replica beside a target on real Ray: losing either side only costs a recompute."""

import os
import signal

import pytest

from tests.support.scripted_cluster import scripted_cluster
from tests.support.server import wait_until
from tests.support.streams import all_go_on

PREFILL_POOL = {"role": "prefill", "gpus": 0, "threads": 1, "replicas": 1}
LONG = {"prompt": [50 + n % 7 for n in range(2400)], "max_tokens": 20}


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(replicas=1, extra_pools=[PREFILL_POOL]) as cluster:
        # One pace throughout: the router compares speeds, and an idle side learns of no change.
        cluster.cues.pace(step_ms=20, token_ms=1.0)
        yield cluster


@pytest.fixture(scope="module")
def read_in_place(running_cluster):
    """The prompt's text and the reply's. Logprobs keep it in place, which times the target."""
    stream = running_cluster.stream(**LONG, echo=True, logprobs=0).wait()
    return stream.outcome[0][0]


@pytest.fixture
def cluster(running_cluster, read_in_place):
    """With streams for a long prompt to stall."""
    cluster = running_cluster
    cluster.wait_ready(targets=2)
    cluster.wait_idle()
    streams = all_go_on([cluster.stream(max_tokens=1500) for _ in range(8)])
    yield cluster
    for stream in streams:
        assert not stream.error
        stream.disconnect()


def side(cluster, *, prefills):
    [replica] = [r for r in cluster.ready() if r["prefills_only"] == prefills]
    return replica


def assert_same_reply(stream, read_in_place):
    texts, finishes, _ = stream.wait().outcome
    assert finishes[0] == "length"
    assert len(texts[0]) >= LONG["max_tokens"]
    assert read_in_place.endswith(texts[0])


def half_handed_over(cluster):
    stream = cluster.stream(**LONG)
    wait_until(lambda: side(cluster, prefills=True)["kv_used_cells"] >= 512 or stream.ended_s)
    assert not stream.texts
    return stream


def test_choices_get_one_hand_over_and_the_text_that_they_would_have(cluster, read_in_place):
    before = cluster.total("handover_tokens"), cluster.total("handovers_sent")
    stream = cluster.stream(**LONG, n=3).wait()
    assert_same_reply(stream, read_in_place)
    assert stream.replica == side(cluster, prefills=False)["id"]
    after = before[0] + 2399, before[1] + 1
    wait_until(lambda: (cluster.total("handover_tokens"), cluster.total("handovers_sent")) == after)


def test_a_client_that_leaves_frees_both_sides(cluster):
    sent = cluster.total("handovers_sent")
    half_handed_over(cluster).disconnect()
    wait_until(lambda: cluster.total("running") == 8)
    assert side(cluster, prefills=True)["kv_used_cells"] == 0
    assert cluster.total("handovers_sent") == sent


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_decoder_reads_on_without_its_prefill_replica(cluster, read_in_place, harm):
    failed, pid = cluster.total("handovers_failed"), side(cluster, prefills=True)["pid"]
    stream = half_handed_over(cluster)
    os.kill(pid, harm)
    try:
        wait_until(lambda: cluster.total("handovers_failed") == failed + 1)
    finally:
        if harm == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
    assert_same_reply(stream, read_in_place)


def test_a_dead_decoders_order_is_given_up(cluster, read_in_place):
    """Last, since the target that replaces it has not learned the pace."""
    stream = half_handed_over(cluster)
    os.kill(side(cluster, prefills=False)["pid"], signal.SIGKILL)
    cluster.cues.pace()
    assert_same_reply(stream, read_in_place)
    wait_until(lambda: side(cluster, prefills=True)["running"] == 0)
