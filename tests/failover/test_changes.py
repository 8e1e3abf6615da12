"""Planned changes under running streams, and parts that come back slowly or not at all."""

import os
import signal

import pytest

from tests.support.scripted_cluster import SPREAD, alive, scripted_cluster
from tests.support.server import title, wait_until
from tests.support.streams import all_go_on

SETTINGS = {"replicas": 2, "parallel": 4, "router": SPREAD}
LONG = [{"seed": seed, "max_tokens": 300} for seed in range(4)]


@pytest.fixture(scope="module")
def running_cluster():
    with scripted_cluster(**SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    return running_cluster.at_rest(targets=2)


def test_a_dead_ingress_drops_its_connections_and_leaves_nothing_behind(cluster):
    cluster.cues.pace(200)
    streams = [cluster.stream(max_tokens=4000) for _ in range(108)]
    wait_until(lambda: cluster.queued() == 100)
    [ingress] = [p for p in cluster.server.processes() if ":ingress" in title(p)]
    ingress.kill()
    assert not any(stream.wait().done for stream in streams)
    cluster.wait_ready(targets=2)
    # Were its asks left to reserve the seats in turn, the queue would stand for two minutes.
    wait_until(lambda: not cluster.queued(), 60)
    cluster.wait_idle()
    assert cluster.stream(max_tokens=2).wait().done


def test_a_later_load_failure_backs_off_and_shows_its_cause(cluster, disturbed):
    model, seen = cluster.cues.model, {}
    whole = model.read_bytes()

    def two_attempts():
        seen.update({failure["attempts"]: failure for failure in cluster.status()["failures"]})
        return 2 in seen

    with disturbed(LONG) as streams:
        all_go_on(streams)
        model.unlink()  # the running actors have it mapped
        model.write_bytes(whole[:1000])
        os.kill(cluster.ready()[0]["pid"], signal.SIGKILL)
        wait_until(two_attempts)
        model.write_bytes(whole)
        assert cluster.server.healthy()
        all_go_on(streams)
    assert [seen[attempt]["backoff_s"] for attempt in (1, 2)] == [1, 2]
    assert (seen[2]["role"], seen[2]["model"]) == ("target", "script")
    assert "model.gguf is truncated" in seen[2]["cause"]
    cluster.wait_ready(targets=2)
    assert cluster.status()["failures"] == []


def test_a_new_config_and_a_scale_down_fail_no_stream(cluster, disturbed):
    crashes = cluster.server.output.count("replacing it")
    old = cluster.ready()
    with disturbed(LONG) as streams:
        all_go_on(streams)
        cluster.order("deploy", cluster.cues.config(**SETTINGS, ctx_size=2048))
        wait_until(lambda: not cluster.server.healthy())  # every part is being replaced
        all_go_on(streams)
    wait_until(lambda: not any(alive(target["pid"]) for target in old))
    cluster.wait_ready(targets=2)
    both = cluster.ready()
    assert [target["ctx_size"] for target in both] == [2048, 2048]

    with disturbed(LONG) as streams:
        assert len({stream.replica for stream in all_go_on(streams)}) == 2
        cluster.order("scale", 1)
        wait_until(lambda: sum(alive(target["pid"]) for target in both) == 1)
        wait_until(lambda: cluster.total("running") == len(LONG))  # they moved
    assert cluster.server.output.count("replacing it") == crashes
    cluster.order("scale", 2)


def test_sigterm_finishes_what_runs_and_what_waits_though_a_target_dies(cluster, disturbed):
    """The last test here, since it ends the cluster."""
    with disturbed([{"seed": seed} for seed in range(12)]):
        wait_until(lambda: (cluster.total("running"), cluster.queued()) == (8, 4))
        victim = cluster.ready()[0]
        cluster.server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Finishing the requests" in cluster.server.output)
        os.kill(victim["pid"], signal.SIGKILL)
    assert cluster.server.wait_exit() == 0
