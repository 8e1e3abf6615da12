"""Real Ray nodes in network namespaces: a head and two workers, with a target on each.

The ingress is on the head, and the router on the second worker. Run as a script, this deploys them.
"""

import json
import signal
import sys

import pytest

from tests.support.nodes import Network
from tests.support.scripted_cluster import SPREAD, Cues, ScriptedCluster
from tests.support.server import title, wait_until
from tests.support.streams import Clients, all_go_on

LONG = [{"seed": seed, "max_tokens": 300} for seed in range(6)]
NOTICED_S = 10
HEAD = "node:__internal_head__"
FOR_ROUTER = '--resources={"router": 1}'


@pytest.fixture(scope="module")
def nodes():
    with Network() as network:
        head, plain, routing = (network.add_node() for _ in range(3))
        head.start_ray("--head", "--num-cpus=1", FOR_ROUTER)
        join = f"--address={head.ray_address}", "--num-cpus=1"
        # One at a time: the nodes share Ray's session folder, and pick free socket names in it.
        plain.start_ray(*join)
        routing.start_ray(*join, FOR_ROUTER)
        yield {"head": head, "plain": plain, "routing": routing}


@pytest.fixture(scope="module")
def cluster(nodes, tmp_path_factory):
    head, cues = nodes["head"], Cues(tmp_path_factory.mktemp("cues"))
    config = json.dumps(cues.config(replicas=3, router=SPREAD))
    server = head.serve([sys.executable, __file__, head.ray_address, config], 8000)
    try:
        server.wait_ready()
        with Clients(server.url) as clients:
            yield ScriptedCluster(server, cues, clients).at_rest(targets=3)
    finally:
        server.stop()
        print(server.output)  # shown if a test fails


def longest_pause_s(cluster, disturbed, node, fault):
    pids = {process.pid for process in node.processes()}
    [lost] = [target["id"] for target in cluster.ready() if target["pid"] in pids]
    with disturbed(LONG, step_ms=300) as streams:
        assert lost in {stream.replica for stream in all_go_on(streams)}
        fault()
        newcomers = [cluster.stream(max_tokens=1) for _ in range(3)]
        all_go_on(streams)
        assert all(newcomer.wait().done for newcomer in newcomers)
    wait_until(lambda: cluster.ready() and lost not in str(cluster.status()["replicas"]))
    return max(stream.longest_pause_s for stream in streams)


def test_a_worker_that_is_cut_off_is_noticed_in_time(nodes, cluster, disturbed):
    node = nodes["plain"]
    assert longest_pause_s(cluster, disturbed, node, node.cut_off) < NOTICED_S


def test_a_worker_is_killed_with_a_target_and_the_router_on_it(nodes, cluster, disturbed):
    def has_router(node):
        return any("RouterActor" in title(process) for process in node.processes())

    node = nodes["routing"]
    assert has_router(node)
    longest_pause_s(cluster, disturbed, node, node.kill)
    assert has_router(nodes["head"])


def deploy(ray_address, config):
    import ray
    from ray import serve

    from caravan.deploy import application
    from tests.support.scripted_actors import install

    install()
    deployment, places = application._deployment, {"ingress": HEAD, "router": "router"}

    def placed(replica, name, **options):
        made = deployment(replica, name, **options)
        if name not in places:
            return made
        return made.options(ray_actor_options={"num_cpus": 0, "resources": {places[name]: 0.01}})

    application._deployment = placed
    ray.init(address=ray_address, _node_ip_address=ray_address.partition(":")[0])
    keeps_router_off_head = ray.util.placement_group([{"router": 1, HEAD: 0.01}])
    assert keeps_router_off_head.wait(60)
    serve.start(proxy_location="HeadOnly")
    serve.run(application.build_app(config))
    ray.util.remove_placement_group(keeps_router_off_head)
    print("Serving at port 8000")
    signal.pause()


if __name__ == "__main__":
    deploy(sys.argv[1], json.loads(sys.argv[2]))
