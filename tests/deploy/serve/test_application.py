"""`caravan:build_app` under `serve run`, on a Ray with its own defaults."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from caravan.deploy.serve.application import read_arguments
from caravan.errors import UserError
from tests.support.server import Server, free_port, say_hello, wait_until
from tests.support.tiny_projectors import write_tiny_projector


def test_three_forms_of_arguments(tmp_path):
    whole = {"models": [{"model": "a.gguf", "replicas": 2, "draft": {"model": "b.gguf"}}]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(whole))
    expected = read_arguments(whole)
    assert expected.models[0].draft.model == "b.gguf"
    assert read_arguments({"config": str(tmp_path / "c.yaml")}) == expected
    assert read_arguments({"model": "a.gguf", "replicas": "2", "draft": "b.gguf"}) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "models: is required"),
        ({"model": "a", "replica": "2"}, "did you mean replicas"),
        ({"config": "c.yaml", "threads": "2"}, "threads belongs in it"),
        ({"port": 1, "models": [{"model": "a"}]}, "port is Serve's to set"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        read_arguments(arguments)


def test_serve_run_answers(small_model, tmp_path):
    port = free_port()
    pool = {"model": str(small_model), "threads": 1, "kv_cells": 1024}
    projector = write_tiny_projector(tmp_path / "mmproj.gguf", "gemma3", width=576)
    helpers = {"draft": pool.copy(), "mmproj": str(projector)}
    application = {"import_path": "caravan:build_app", "args": pool | helpers}
    settings = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(settings))
    # With this file in its home, Ray's dashboard does not ask which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(dir="/tmp") as short_folder:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "CARAVAN_API_KEY": "sk-secret",
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_folder,
            "RAY_ADDRESS": "local",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        command = [Path(sys.executable).with_name("serve"), "run", "serve.yaml"]
        server = Server(command, port, cwd=tmp_path, env=environment)
        try:
            wait_until(server.healthy, 300)
            assert server.get("/cluster").status_code == 401
            server.headers = {"x-api-key": "sk-secret"}
            wait_until(lambda: server.replicas("draft") and server.replicas("encoder"), 300)
            assert say_hello(server)
            [log] = Path(short_folder).glob("ray/session_2*/logs/serve/replica_*ingress*.log")
            wait_until(lambda: "path=/v1/chat/completions status=200" in log.read_text())
            assert "caravan_request_success_total" in server.get("/metrics").text
            logs = [path for path in Path(short_folder).rglob("*") if path.is_file()]
            assert any("proxy" in path.name for path in logs)
            assert not [path for path in logs if re.search(b"sk-secret|Hello!", path.read_bytes())]
        finally:
            server.stop()
            print(server.output)  # shown if the test fails
