"""The rendered pods as real Ray nodes, started and given their application as KubeRay does it.

Each has a network namespace that leads only to the others, and a read-only file system but for
/tmp. The model volume and the home folder are read-only too.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from caravan.store.cache import cache_dir
from tests.k8s.chart import render
from tests.support.nodes import Network
from tests.support.server import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
POOL = {"model": MODEL, "replicas": 1, "gpus": 0, "threads": 1, "kv_cells": 1024}
VALUES = {"config": {"models": [POOL | {"draft": POOL}]}, "apiKeys": {"adminSecretName": "root"}}
KEY = {"authorization": "Bearer sk-one"}


class Pod:
    def __init__(self, network, manifest, group, head=None):
        self.node = network.add_node()
        self._ports = {}
        self._container = manifest.container(group)
        flags = manifest.groups[group]["rayStartParams"]
        labels = manifest.groups[group]["labels"]
        flags = {"num-cpus": self._container["resources"]["limits"]["cpu"]} | flags
        flags |= {
            "labels": ",".join(f"{name}={value}" for name, value in labels.items()),
            "node-ip-address": self.node.address,
            "dashboard-agent-listen-port": 52365,
            "object-store-memory": 100 << 20,
        }
        role = f"--address={head.node.ray_address}" if head else "--head --dashboard-host=0.0.0.0"
        start = f"ray start --block {role} " + " ".join(f"--{k}={v}" for k, v in flags.items())

        # The image's home has this file, and so Ray does not ask which cloud it is on.
        home = network.folder / "home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        secrets = {("caravan-keys", "api-keys"): "sk-one,sk-two", ("root", "admin-keys"): "sk-root"}
        environment = manifest.environment(group, secrets)
        [volume] = [
            mount
            for mount in self._container["volumeMounts"]
            if mount["mountPath"] == environment["CARAVAN_CACHE"]
        ]
        assert volume["readOnly"]
        environment |= {
            "CARAVAN_CACHE": str(cache_dir()),
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        script = f"{mounts(home, cache_dir())} cd ~; {start}"
        self.process = self.node.start("unshare", "--mount", "bash", "-ec", script, env=environment)

    def request(self, method, port, path, **options):
        if port not in self._ports:
            self._ports[port] = self.node.forward(port)
        url = f"http://127.0.0.1:{self._ports[port]}{path}"
        return httpx.stream(method, url, timeout=120, trust_env=False, **options)

    def ask(self, method, port, path, **options):
        """The reply, or None while nothing listens."""
        assert self.process.poll() is None, self.node.output
        try:
            with self.request(method, port, path, **options) as reply:
                reply.read()
                return reply
        except httpx.TransportError:
            return None

    def passes(self, probe):
        target = self._container[probe]["httpGet"]
        return (reply := self.ask("GET", target["port"], target["path"])) and reply.is_success


def mounts(*read_only):
    lines = ["mount --rbind /tmp /tmp; mount -o remount,bind,ro /;"]
    for folder in map(shlex.quote, map(str, read_only)):
        lines.append(f"mount --bind {folder} {folder}; mount -o remount,bind,ro {folder};")
        lines.append(f"test ! -w {folder};")
    return " ".join(lines)


def deploy(network, head, manifest):
    token = {"authorization": f"Bearer {network.environment['RAY_AUTH_TOKEN']}"}
    route = 8265, "/api/serve/applications/"
    wait_until(lambda: head.ask("GET", *route, headers=token))
    assert head.ask("PUT", *route, json=manifest.serve_config).status_code == 401
    reply = head.ask("PUT", *route, json=manifest.serve_config, headers=token)
    assert reply.is_success, reply.text

    def running():
        [application] = head.ask("GET", *route, headers=token).json()["applications"].values()
        assert application["status"] != "DEPLOY_FAILED", json.dumps(application, indent=1)
        return application["status"] == "RUNNING" and application["deployments"]

    return wait_until(running, 300)


@pytest.fixture
def network():
    with Network() as network:
        yield network


def test_an_air_gapped_release_answers_and_drains(network, small_model):
    trial = network.add_node().inside("unshare", "--mount", "bash", "-ec", mounts(cache_dir()))
    if (ended := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"needs mount namespaces: {ended.stderr}")
    manifest = render("cpu+air-gapped", VALUES)
    head = Pod(network, manifest, "head")
    wait_until(lambda: head.passes("readinessProbe"))
    worker = Pod(network, manifest, "targets", head)
    deployments = deploy(network, head, manifest)

    for pod in (head, worker):
        wait_until(lambda pod=pod: pod.passes("livenessProbe") and pod.passes("readinessProbe"))
        routes = Path(f"/proc/{pod.process.pid}/net/route").read_text().splitlines()[1:]
        assert len(routes) == 1  # the pods' own subnet
    places = {
        name.split("-")[0]: [replica["node_ip"] for replica in deployment["replicas"]]
        for name, deployment in deployments.items()
    }
    assert places["target"] == places["draft"] == [worker.node.address]
    assert places["ingress"] == [head.node.address]

    chat = 8000, "/v1/chat/completions"
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"messages": [question], "max_tokens": 12, "temperature": 0}
    assert head.ask("POST", *chat, json=body).status_code == 401
    reply = head.ask("POST", *chat, json=body, headers=KEY)
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert head.ask("GET", 8000, "/metrics", headers=KEY).is_success

    admin, more = {"x-api-key": "sk-root"}, {"model": "more"}
    load = 8000, "/models/load"
    assert head.ask("POST", *load, json=POOL, headers=KEY).status_code == 403
    loaded = head.ask("POST", *load, json={"model": MODEL, "name": "more"}, headers=admin)
    assert loaded.is_success, loaded.text
    assert "Paris" in head.ask("POST", *chat, json=body | more, headers=KEY).text
    assert head.ask("POST", 8000, "/models/unload", json=more, headers=admin).is_success
    assert head.ask("POST", *chat, json=body | more, headers=KEY).status_code == 404

    # What the pods of a deleted cluster get. The worker goes as soon as it has drained.
    body |= {"max_tokens": 200, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    with head.request("POST", *chat, json=body, headers=KEY) as reply:
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: "))
        next(events)
        for pod in (head, worker):
            pod.process.send_signal(signal.SIGTERM)
        *_, usage, done = events
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (200, "[DONE]")
    worker.process.wait(120)
