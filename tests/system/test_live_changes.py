"""Models come and go on real Ray and llama.cpp, beside a stream that must not notice."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from gguf import GGUFReader

from benchmarks import churn
from benchmarks.churn import post
from tests.support.server import CARAVAN, serve, title, wait_until
from tests.support.tiny_models import write_tiny_model

SMALL = {"threads": 1, "ctx_size": 512, "kv_cells": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        write_tiny_model(folder / f"{name}.gguf", "attention", seed=seed)
    return folder


@pytest.fixture
def broken(folder, tmp_path):
    """Passes every check of its file, and fails when it starts."""
    path = shutil.copy(folder / "c.gguf", tmp_path / "broken.gguf")
    GGUFReader(path, "r+").tensors[-2].data[:] = np.nan
    return path


def caravan(server, *words, **options):
    command = [CARAVAN, *map(str, words), "--url", server.url]
    return subprocess.run(command, capture_output=True, text=True, **options)


def text_of(server, model, key=None):
    body = {"model": model, "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    headers = {"x-api-key": key} if key else {}
    url = f"{server.url}/v1/completions"
    reply = httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False)
    return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code


def states(server):
    return {model["name"]: model["state"] for model in server.get("/cluster").json()["models"]}


def test_an_empty_server_loads_evicts_swaps_and_unloads(folder, broken, tmp_path):
    with serve("--models-dir", folder, "--max-loaded-models", 2) as server:
        assert [card["id"] for card in server.get("/v1/models").json()["data"]] == list("abc")
        assert text_of(server, str(folder / "a.gguf")) == text_of(server, "../a") == 404
        a, b = text_of(server, "a"), text_of(server, "b")
        assert len({a, b, text_of(server, "a"), text_of(server, "c")}) == 3
        assert states(server) == {"a": "ready", "b": "evicted", "c": "ready"}
        assert "b: evicted" in caravan(server, "status").stdout

        loaded = caravan(server, "load", "a.gguf", "--name", "chat", "-c", 512, cwd=folder)
        assert (loaded.stdout, "Loading chat" in loaded.stderr) == ("Loaded chat.\n", True)
        assert (states(server)["chat"], text_of(server, "chat")) == ("ready", a)
        assert post(server, "/models/load", model=str(folder / "b.gguf"), name="chat").is_success
        assert text_of(server, "chat") == b

        (template := tmp_path / "bad.jinja").write_text("{% if %}")
        for settings, cause in (
            ({"model": str(broken)}, "weights give NaN"),
            ({"model": "/absent.gguf"}, "model not found"),
            ({"model": "chat", "chat_template": str(template)}, "not valid Jinja"),
            ({"model": "chat", "aliases": ["a"]}, "'a' is in use"),
            ({"model": "chat", "ctx_sise": 9}, "did you mean ctx_size"),
        ):
            assert cause in post(server, "/models/load", **settings, name="chat").text
        assert text_of(server, "chat") == b

        for mode in "off", "auto":  # the second is the default
            assert (
                caravan(server, "load", "chat", "--speculation", mode).stdout == "Swapped chat.\n"
            )

        # The registry outlives the router, its replica and the ingress, and a model's file.
        gone = shutil.copy(folder / "c.gguf", tmp_path / "gone.gguf")
        assert post(server, "/models/load", model=str(gone)).is_success
        os.remove(gone)
        for name in ("RouterActor", ":router", ":ingress"):
            os.kill(next(p.pid for p in server.processes() if name in title(p)), signal.SIGKILL)
        wait_until(server.healthy)
        assert (text_of(server, "chat"), text_of(server, "gone")) == (b, 404)
        assert caravan(server, "unload", "chat").stdout == "Unloaded chat.\n"
        assert text_of(server, "chat") == 404
        assert "chat is not loaded" in caravan(server, "unload", "chat").stderr


def test_a_reload_changes_only_what_was_edited_or_nothing(folder, tmp_path):
    def write(*models, **settings):
        access = {"api_key_file": "keys.txt"}
        config.write_text(json.dumps({"models": models, "access": access, **settings}))

    def model(name, weights):
        return {"model": str(folder / f"{weights}.gguf"), "name": name, **SMALL}

    def target_of(name):
        return [target["id"] for target in server.replicas() if target["model"] == name]

    config, keys = tmp_path / "c.yaml", tmp_path / "keys.txt"
    keys.write_text("ann")
    write(model("stays", "a"), model("changes", "b"), model("goes", "c"))
    with serve("--config", config, "--admin-key", "root") as server:
        server.headers = {"x-api-key": "ann"}
        first, texts = target_of("stays"), [text_of(server, n, "ann") for n in ("stays", "goes")]
        assert (
            "needs the server's admin key" in caravan(server, "reload", "--admin-key", "ann").stderr
        )

        keys.write_text("bob")
        for edit, cause in (
            (lambda: write(model("stays", "a"), model("changes", "absent")), "model not found"),
            (
                lambda: write(model("stays", "a"), router={"max_queued": 1}),
                "router needs a restart",
            ),
        ):
            edit()
            assert cause in caravan(server, "reload", "--admin-key", "root").stderr
        assert (text_of(server, "goes", "ann"), text_of(server, "goes", "bob")) == (texts[1], 401)

        write(model("stays", "a"), model("changes", "c"), model("comes", "a"))
        said = caravan(server, "reload", "--admin-key", "root").stdout
        assert said == "Loaded comes. Swapped changes. Unloaded goes. Read the keys again.\n"
        server.headers = {"x-api-key": "bob"}
        found = [text_of(server, name, "bob") for name in ("comes", "changes", "goes")]
        assert (found, text_of(server, "stays", "ann")) == ([*texts, 404], 401)
        wait_until(lambda: len(server.replicas()) == 3)
        assert target_of("stays") == first


def test_a_pinned_model_is_swapped_where_there_is_no_room_for_both(folder):
    with serve(folder / "a.gguf", "--name", "chat", "--max-loaded-models", 1) as server:
        before = text_of(server, "chat")
        refused = post(server, "/models/load", model=str(folder / "c.gguf"))
        assert "c does not fit beside the pinned chat" in refused.text
        assert post(server, "/models/load", model=str(folder / "b.gguf"), name="chat").is_success
        assert text_of(server, "any name, as before") not in (before, 404)
        assert len(server.replicas()) == 1


def test_a_reload_that_fails_halfway_is_undone_and_loses_no_request(folder, broken, tmp_path):
    def write(**weights):
        narrow = SMALL | {"parallel": 1}  # so that requests are queued when the change is undone
        models = [{"model": str(path), "name": name, **narrow} for name, path in weights.items()]
        config.write_text(json.dumps({"models": models, "max_loaded_models": 2}))

    def ask_until_done():
        statuses = set()
        while not reloading.done():
            body = {"model": "comes", "prompt": "Hi", "max_tokens": 400, "ignore_eos": True}
            statuses.add(post(server, "/v1/completions", **body).status_code)
            time.sleep(0.05)
        return statuses

    config = tmp_path / "c.yaml"
    write(chat=folder / "a.gguf")
    with serve("--config", config) as server, ThreadPoolExecutor(33) as pool:
        before = text_of(server, "chat")
        write(comes=folder / "b.gguf", chat=broken)
        reloading = pool.submit(post, server, "/reload")
        clients = [pool.submit(ask_until_done) for _ in range(32)]
        assert "weights give NaN" in reloading.result().text
        assert {200} <= {status for client in clients for status in client.result()} <= {200, 404}
        assert (text_of(server, "chat"), text_of(server, "comes")) == (before, 404)
        wait_until(lambda: states(server) == {"chat": "ready"})


def test_random_changes_under_traffic_fail_no_request():
    assert churn.measure(changes=10, seed=1)
