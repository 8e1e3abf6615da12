"""A pool with a long context restarts or drains beside one with a short context."""

import os
import signal

import pytest

from tests.support.scripted_cluster import SPREAD, alive, scripted_cluster
from tests.support.server import wait_until
from tests.support.streams import all_go_on

LONG_TOKENS, SHORT_TOKENS = 4000, 256
SHORT_POOL = {"gpus": 0, "threads": 1, "replicas": 1, "ctx_size": SHORT_TOKENS}
SETTINGS = {"replicas": 1, "ctx_size": LONG_TOKENS, "extra_pools": [SHORT_POOL], "router": SPREAD}


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(**SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=2)


def target_with(cluster, tokens):
    [target] = [target for target in cluster.ready() if target["ctx_size"] == tokens]
    return target


def test_long_requests_wait_for_the_pool_that_restarts(cluster):
    (hold := cluster.cues.folder / f"hold-{LONG_TOKENS}").touch()
    os.kill(target_with(cluster, LONG_TOKENS)["pid"], signal.SIGKILL)
    cluster.wait_ready(targets=1)
    assert cluster.stream(max_tokens=3).wait().done
    streams = [cluster.stream(prompt=[50] * 1000, max_tokens=5), cluster.stream(max_tokens=400)]
    wait_until(lambda: cluster.queued() == 2 and streams[1].texts)
    assert cluster.server.get("/v1/models").json()["data"][0]["context_length"] == LONG_TOKENS
    hold.unlink()
    assert [stream.wait().usage["completion_tokens"] for stream in streams] == [5, 400]


def test_a_pools_failures_outlast_another_pools_start(cluster):
    def attempts():
        return sum(failure["attempts"] for failure in cluster.status()["failures"])

    (fail := cluster.cues.folder / f"fail-{LONG_TOKENS}").touch()
    os.kill(target_with(cluster, LONG_TOKENS)["pid"], signal.SIGKILL)
    wait_until(lambda: attempts() >= 2)
    short = target_with(cluster, SHORT_TOKENS)
    os.kill(short["pid"], signal.SIGKILL)
    wait_until(lambda: [t for t in cluster.ready() if t["id"] != short["id"]])
    assert attempts() >= 2
    fail.unlink()


def test_a_draining_pool_finishes_what_no_peer_can_hold(cluster, disturbed):
    old = cluster.ready()
    cluster.order("deploy", cluster.cues.config(**SETTINGS))  # which allows the order to scale
    wait_until(lambda: not any(alive(target["pid"]) for target in old))
    cluster.wait_ready(targets=2)
    leaving, short = target_with(cluster, LONG_TOKENS), target_with(cluster, SHORT_TOKENS)
    requests = [{"prompt": [50] * 1000}, {"max_tokens": 400}, *[{"max_tokens": 200}] * 4]
    with disturbed(requests) as streams:
        all_go_on(streams)
        stays = 1 + (streams[1].replica == leaving["id"])
        assert leaving["id"] in [stream.replica for stream in streams[2:]]
        cluster.order("scale", 0)
        wait_until(lambda: target_with(cluster, SHORT_TOKENS)["running"] == 6 - stays)
        all_go_on(streams, 10)
        assert alive(leaving["pid"])
        assert [target["id"] for target in cluster.ready()] == [short["id"]]
        cluster.order("scale", 1)
