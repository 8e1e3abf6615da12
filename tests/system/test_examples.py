"""The files in examples/, run as their docstrings say, and `Cluster` beyond what they show."""

import os
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from caravan import Cluster, ClusterError
from caravan.deploy.processes import is_running
from caravan.store.cache import cache_dir
from tests.support.server import Server, free_port, wait_until

CHECKOUT = Path(__file__).parents[2]


def test_generate(small_model):
    script = Server([sys.executable, CHECKOUT / "examples/generate.py"], None)
    try:
        assert script.wait_exit() == 0, script.output
        assert script.processes() == []
        completion, *_, answer = script.output.strip().splitlines()
        assert "Paris" in completion
        assert "Rome" in answer
    finally:
        script.stop()


def test_serve_handle(small_model):
    port = free_port()
    settings = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [{"import_path": "examples.serve_handle:app"}],
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for Ray's sockets
        Path(home, "serve.yaml").write_text(yaml.safe_dump(settings))
        # With this file in its home, Ray's dashboard does not ask which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_AUTH_MODE": "token",
            "CARAVAN_CACHE": str(cache_dir()),
            "PYTHONPATH": str(CHECKOUT),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_worker_niceness": "0",
        }
        command = [Path(sys.executable).with_name("serve"), "run", "serve.yaml"]
        server = Server(command, port, cwd=home, env=environment)

        def answer():
            assert server.process.poll() is None
            try:
                reply = server.get("/?country=Italy")
            except httpx.TransportError:
                return None
            return reply.status_code == 200 and reply.text

        try:
            assert "Rome" in wait_until(answer, 300)
            assert "Paris" in server.get("/?country=France&stream").text
        finally:
            server.stop()
            print(server.output)  # shown if the test fails


def test_a_cluster_beside_ray_and_behind_keys(small_model, tmp_path):
    import ray  # noqa: F401  # the caller's own

    (tmp_path / "keys").write_text("sk-theirs")
    model = {"model": small_model, "threads": 1, "kv_cells": 512}
    config = {"models": [model], "access": {"api_key_file": tmp_path / "keys"}}
    environment, before = dict(os.environ), set(psutil.Process().children(recursive=True))
    with Cluster(config=config) as cluster:
        started = set(psutil.Process().children(recursive=True)) - before
        assert httpx.get(f"{cluster.url}/cluster", trust_env=False).status_code == 401
        assert cluster.request("/tokenize", {"content": "Hi"})["tokens"]
        with pytest.raises(ClusterError, match="top_p") as raised:
            cluster.generate("Hi", top_p=7)
        assert raised.value.status == 400
    assert len(started) > 3
    assert not [process for process in started if is_running(process)]
    assert dict(os.environ) == environment
    with pytest.raises(ClusterError, match="is closed"):
        cluster.generate("Hi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give either a model or config="),
        ({"model": "a.gguf", "replica": 2}, "did you mean replicas"),
        ({"config": "c.yaml", "threads": 2}, "threads belongs in it"),
        ({"model": Path("missing.gguf")}, "model not found: missing.gguf"),
    ],
)
def test_a_cluster_that_cannot_start(arguments, message):
    with pytest.raises(ClusterError, match=message):
        Cluster(**arguments)


def test_the_manual_shows_the_examples_as_they_are():
    manual = (CHECKOUT / "docs/python.md").read_text()
    for example in sorted(CHECKOUT.glob("examples/*.py")):
        assert example.read_text().split('"""\n\n')[1] in manual, example.name
