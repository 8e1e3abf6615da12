"""Ray as `ray start` makes it, in network namespaces: a head and two workers, each with its disk.

Run as a script on a node, this deploys a scripted target on each, or fetches as a replica would.
"""

import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from caravan.store.cache import SourceCache
from tests.support.nodes import Network
from tests.support.scripted_cluster import SPREAD, Cues, ScriptedCluster, scripted_runtime
from tests.support.server import CARAVAN, say_hello, title, wait_until
from tests.support.streams import Clients, all_go_on
from tests.support.tiny_models import write_tiny_model

LONG = [{"seed": seed, "max_tokens": 300} for seed in range(6)]
NOTICED_S = 10
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def nodes():
    with Network() as network:
        head, first, second = (network.add_node(own_disk=True) for _ in range(3))
        head.start_ray("--head", "--num-cpus=1")
        join = f"--address={head.ray_address}", "--num-cpus=1"
        # One at a time: the nodes share Ray's session folder, and pick free socket names in it.
        first.start_ray(*join)
        second.start_ray(*join, "--labels=room=attic")
        yield SimpleNamespace(head=head, first=first, second=second, disk=network.disk)


@pytest.fixture(scope="module")
def cluster(nodes, tmp_path_factory):
    head, cues = nodes.head, Cues(tmp_path_factory.mktemp("cues"))
    config = json.dumps(cues.config(replicas=3, router=SPREAD))
    script = sys.executable, __file__, "deploy", head.ray_address, head.address, config
    server = head.serve(script, 8000)
    try:
        server.wait_ready()
        with Clients(server.url) as clients:
            yield ScriptedCluster(server, cues, clients).at_rest(targets=3)
    finally:
        server.stop()
        print(server.output)  # shown if a test fails


def test_a_node_gets_what_only_another_has(nodes, monkeypatch):
    head, node, disk = nodes.head, nodes.first, nodes.disk
    (head.disk / "chat.jinja").write_text(TEMPLATE)
    write_tiny_model(head.disk / "uncopied.gguf", "attention")
    monkeypatch.setenv("CARAVAN_CACHE", str(head.disk / "cache"))
    model = write_tiny_model(head.disk / "hub.gguf", "attention", seed=1)
    weights = SourceCache("org/repo").publish("Q8_0", [model], converted=False).read_bytes()
    node.mount(node.disk / "cache", disk / "read-only", "ro")

    script = sys.executable, __file__, "fetch", head.ray_address, node.address, disk
    ended = node.run(*script)
    assert ended.returncode == 0, ended.stdout
    copied, template, cached, uncopied, absent = json.loads((node.disk / "found").read_text())
    assert (node.disk / copied.removeprefix(f"{disk}/")).read_bytes() == weights
    assert template == TEMPLATE
    assert cached == copied.replace("/cache/", "/read-only/")
    assert f"from {head.address}: cannot write to the model cache" in uncopied
    assert absent == "org/absent is not in the model cache, and downloads are off (offline)"

    shutil.rmtree(head.disk / "cache")  # so that only the other worker has it
    later = nodes.second
    ended = later.run(sys.executable, __file__, "fetch", head.ray_address, later.address, disk)
    assert ended.returncode == 0, ended.stdout
    assert (later.disk / copied.removeprefix(f"{disk}/")).read_bytes() == weights


def test_serve_uses_this_cluster_and_leaves_it_as_it_was(nodes, small_model):
    def parts_of_serve():
        everyone = nodes.head.processes() + nodes.first.processes() + nodes.second.processes()
        return [p for p in everyone if title(p).startswith("ray::Serve")]

    shutil.copy(small_model, nodes.head.disk / "m.gguf")
    model = {"model": str(nodes.disk / "m.gguf"), "replicas": 1, "threads": 1, "kv_cells": 512}
    config = nodes.head.disk / "caravan.yaml"
    config.write_text(json.dumps({"models": [model | {"node_labels": {"room": "attic"}}]}))
    command = CARAVAN, "serve", "--config", config, "--address", nodes.head.ray_address

    refused = nodes.head.run(*command, env={"RAY_AUTH_TOKEN": "0" * 32})
    assert "wants its token" in refused.stdout.splitlines()[-1]
    server = nodes.head.serve(command, 8000)
    try:
        server.wait_ready()
        assert say_hello(server)
        [target] = server.replicas("target")
        assert target["pid"] in {process.pid for process in nodes.second.processes()}
        assert parts_of_serve()
        server.process.terminate()
        assert server.process.wait(60) == 0, server.output
    finally:
        server.stop()
    wait_until(lambda: not parts_of_serve())


@pytest.mark.parametrize(("name", "fault"), [("first", "cut_off"), ("second", "kill")])
def test_a_lost_worker_is_noticed_in_time(nodes, cluster, disturbed, name, fault):
    node = getattr(nodes, name)
    pids = {process.pid for process in node.processes()}
    [lost] = [target["id"] for target in cluster.ready() if target["pid"] in pids]
    with disturbed(LONG, step_ms=300) as streams:
        assert lost in {stream.replica for stream in all_go_on(streams)}
        getattr(node, fault)()
        newcomers = [cluster.stream(max_tokens=1) for _ in range(3)]
        all_go_on(streams)
        assert all(newcomer.wait().done for newcomer in newcomers)
    wait_until(lambda: cluster.ready() and lost not in str(cluster.status()["replicas"]))
    assert max(stream.longest_pause_s for stream in streams) < NOTICED_S


def deploy(config):
    from ray import serve

    from caravan.deploy.serve import application

    deployment = application.deployment

    def placed(replica, name, **options):
        if name == "ingress":  # a dead one drops its own connections
            options["ray_actor_options"] = application.ON_HEAD
        return deployment(replica, name, **options)

    application.deployment = placed
    serve.start(proxy_location="HeadOnly")
    serve.run(
        application.behind_proxy(application.read_arguments(json.loads(config)), scripted_runtime())
    )
    print("Serving at port 8000")
    signal.pause()


def fetch(disk):
    import os
    from pathlib import Path

    from caravan.config.schema import ModelConfig
    from caravan.deploy.serve import preflight
    from caravan.errors import UserError

    def offline(source):
        try:
            return str(preflight.fetch(ModelConfig(model=source), offline=True))
        except UserError as error:
            return str(error)

    templated = preflight.with_templates(ModelConfig(model="m", chat_template=f"{disk}/chat.jinja"))
    found = [offline("org/repo:Q8_0"), Path(templated.chat_template).read_text()]
    os.environ["CARAVAN_CACHE"] = f"{disk}/read-only"
    found += map(offline, ["org/repo:Q8_0", f"{disk}/uncopied.gguf", "org/absent"])
    Path(disk, "found").write_text(json.dumps(found))


if __name__ == "__main__":
    import ray

    job, head, own_address, argument = sys.argv[1:]
    ray.init(address=head, _node_ip_address=own_address)
    {"deploy": deploy, "fetch": fetch}[job](argument)
