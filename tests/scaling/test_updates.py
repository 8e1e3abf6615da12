"""Configs applied as `serve deploy` and KubeRay apply them, to a node with two logical GPUs."""

import json
import time

import pytest

from tests.support.proxied_cluster import proxied_cluster
from tests.support.scripted_cluster import alive
from tests.support.server import title, wait_until
from tests.support.streams import all_go_on


@pytest.fixture(scope="module")
def cluster():
    with proxied_cluster() as cluster:
        config = cluster.cues.config(gpus=2, accelerator_type="T4")
        sleeper = {"name": "sleeper", "gpus": 1, "replicas": {"min": 0, "max": 1}, "ctx_size": 256}
        config["models"] += cluster.cues.config(**sleeper)["models"]
        cluster.order("deploy", config)
        wait_until(cluster.server.healthy)
        yield cluster


def seen_gpus(cluster):
    return sorted(cluster.cues.visible_gpus(target["pid"]) for target in cluster.ready())


def test_a_replica_with_no_room_is_demand_for_a_node(cluster):
    def gpus_demanded():
        cluster.order("demand", None)
        bundles = json.loads((cluster.cues.folder / "demand").read_text())
        return [bundle["GPU"] for bundle in bundles]

    assert gpus_demanded() == []
    request = cluster.stream(model="sleeper")
    assert wait_until(gpus_demanded, 30) == [1]
    request.disconnect()


def test_a_new_config_fails_no_request_though_every_gpu_is_taken(cluster):
    """From one target on both GPUs to one on each, which has to wait for the old one to go."""
    [old] = cluster.ready()
    assert sorted(cluster.cues.visible_gpus(old["pid"]).split(",")) == ["0", "1"]
    expected = cluster.stream(max_tokens=3).wait().outcome
    cluster.cues.pace(50)
    long = all_go_on([cluster.stream(max_tokens=1000) for _ in range(2)])

    on_cpu = {"gpus": 0, "threads": 1, "replicas": {"min": 0, "max": 1}, "ctx_size": 2048}
    on_cpu["node_labels"] = {"example.com/zone": "in(Left-1,Left-2)"}
    config = cluster.cues.config(gpus=None, ctx_size=256, extra_pools=[on_cpu])
    cluster.order("deploy", config | {"ingresses": 2})
    steady = []

    def updated():
        steady.append(cluster.stream(max_tokens=3, stream=len(steady) % 2 == 0))
        time.sleep(0.3)
        if old["id"] not in [target["id"] for target in cluster.ready()]:
            cluster.cues.pace()  # it drains, with the long streams still on it
        return [t["ctx_size"] for t in cluster.ready() if t["device"] != "cpu"] == [256, 256]

    wait_until(updated)
    assert not alive(old["pid"])
    assert [request.wait().outcome for request in steady] == [expected] * len(steady)
    assert [stream.wait().outcome[2][1] for stream in long] == [1000, 1000]
    assert [gpus for gpus in seen_gpus(cluster) if gpus] == ["0", "1"]
    wait_until(lambda: sum(":ingress" in title(p) for p in cluster.server.processes()) == 2)


def test_a_prompt_too_long_for_the_gpus_wakes_the_pool_that_can_take_it(cluster):
    request = cluster.stream(prompt=[5] * 1000, max_tokens=2).wait()
    [on_cpu] = [target for target in cluster.ready() if target["device"] == "cpu"]
    assert (request.done, request.replica) == (True, on_cpu["id"])
    assert cluster.cues.visible_gpus(on_cpu["pid"]) == ""
    assert cluster.stream(prompt=[5] * 3000).wait().status == 400
