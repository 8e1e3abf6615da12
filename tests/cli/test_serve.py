"""The command's flags, and the mistakes that it finds before Ray starts."""

import socket
import subprocess

import pytest

from caravan.cli import parse_arguments
from caravan.cli.serve import read_config
from caravan.deploy.placement.machine import find_machine
from caravan.errors import UserError
from tests.support.server import CARAVAN, free_port


def config(line):
    return read_config(parse_arguments(["serve", *line.split()]))


def test_flags_fill_the_config():
    found = config(
        "a.gguf --draft b.gguf --replicas 2 --draft-replicas 3 --threads 4 --ctx-size 500"
        " --kv-cells 600 --parallel 7 --name n --host 0.0.0.0 --port 9 --speculation 5"
        " --policy least-loaded --offline"
    )
    assert found.model_dump(exclude_defaults=True) == {
        "host": "0.0.0.0",
        "port": 9,
        "offline": True,
        "router": {"policy": "least-loaded"},
        "models": [
            {
                "model": "a.gguf",
                "name": "n",
                "replicas": 2,
                "threads": 4,
                "ctx_size": 500,
                "kv_cells": 600,
                "parallel": 7,
                "speculation": 5,
                "draft": {"model": "b.gguf", "replicas": 3},
            }
        ],
    }
    assert config("a.gguf --drafter mine:Drafter").models[0].drafter == "mine:Drafter"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m a -md b -c 512 -np 4 -t 3", "a --draft b --ctx-size 512 --parallel 4 --threads 3"),
        ("-m a -c 0 -np -1 -t -1 -ngl auto", "a"),
        ("-m a -ngl all -a b", "a --n-gpu-layers -1 --name b"),
    ],
)
def test_llama_servers_spellings(theirs, ours):
    assert config(theirs) == config(ours)


def test_flags_for_what_a_modelfile_sets():
    line = "a --system-prompt Hi --stop x,y --stop z --max-tokens 5 --image-note [image]"
    [model] = config(line).models
    found = model.system_prompt, model.stop, model.max_tokens, model.image_note
    assert found == ("Hi", ["x,y", "z"], 5, "[image]")
    assert config("a --max-tokens -1") == config("a")


def test_cluster_flags_override_the_file(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "{port: 1, router: {max_queued: 2}, models: [{model: a, context: {n_ctx: 64}}]}"
    )
    found = config(f"--config {file} --port 3 --policy round-robin")
    assert (found.port, found.router.max_queued, found.router.policy) == (3, 2, "round-robin")
    assert found.models[0].kv_cells == 64


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("a -m b", "give the model once"),
        ("a --replicas two", "^--replicas: should be a valid integer"),
        ("a --draft b --draft-replicas 0", "^--draft-replicas: should be greater"),
        ("a --draft-replicas 2", "needs --draft"),
        ("a -c 512 --kv-cells 256", "^--ctx-size: cannot exceed kv_cells"),
        ("a --stop x --stop=", "^--stop: should have at least 1 character"),
        ("a --policy random", "^--policy: should be 'kv'"),
        ("a --kernels fast", "^--kernels: should be 'auto'"),
        ("--config c.yaml -t 2", "--threads does not go with --config"),
        ("--config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(UserError, match=message):
        config(line)


def refusal(*arguments):
    command = [CARAVAN, "serve", "--port", str(free_port()), *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode in (1, 2)
    [line] = (ended.stdout + ended.stderr).splitlines()
    return line


def test_a_mistyped_flag():
    assert refusal("a", "--replica", 2).endswith("--replica; did you mean --replicas?")


def test_a_missing_model():
    assert "model not found: missing.gguf" in refusal("missing.gguf")


def test_a_truncated_model(small_model, tmp_path):
    with small_model.open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(4 << 20))
    assert "truncated" in refusal(tmp_path / "cut.gguf")


def test_a_port_in_use(small_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal(small_model, "--port", port)


def test_a_missing_drafter(small_model):
    assert "No module named 'absent'" in refusal(small_model, "--drafter", "absent:Drafter")


def test_a_gpu_with_a_cpu_build(small_model):
    if find_machine().gpus:
        pytest.skip("this build has a GPU")
    assert "CMAKE_ARGS" in refusal(small_model, "-ngl", 99)
