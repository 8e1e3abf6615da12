"""The Dockerfile's build stage, followed line by line without a container engine."""

import os
import platform
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.k8s.chart import K8S
from tests.support.server import say_hello, serve

CHECKOUT = K8S.parent


def build_stage():
    """Its COPY and RUN lines, each as the instruction and its words."""
    [stage] = re.findall(r" AS build\n(.*?)\nFROM ", (K8S / "Dockerfile").read_text(), re.DOTALL)
    return [(kind, rest.split()) for kind, rest in re.findall(r"(?m)^(COPY|RUN) (.*)", stage)]


def test_the_image_gets_all_that_a_wheel_holds():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needed = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    copied = {name for kind, words in build_stage() if kind == "COPY" for name in words[:-1]}
    assert copied >= {*needed, settings["project"]["readme"]}
    assert all((CHECKOUT / name).exists() for name in copied)


@pytest.mark.parametrize("name", ["BACKEND", "CPU_KERNELS"])
def test_a_bad_build_argument_is_named(name, tmp_path):
    command = [K8S / "install.sh", "dependencies"]
    environment = os.environ | {name: "rocm", "PREFIX": str(tmp_path)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2
    assert f"{name} should be" in ended.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("CARAVAN_TEST_IMAGE"),
    reason="compiles llama.cpp: set CARAVAN_TEST_IMAGE to a folder to install in",
)
def test_the_install_steps_give_a_portable_server(small_model):
    folder = Path(os.environ["CARAVAN_TEST_IMAGE"]).absolute()
    source, prefix = folder / "source", folder / "prefix"
    kept = {name: os.environ[name] for name in ["SSL_CERT_FILE"] if name in os.environ}
    clean = kept | {"HOME": str(folder / "home"), "PATH": "/usr/bin:/bin", "PREFIX": str(prefix)}
    for kind, words in build_stage():
        if kind == "COPY":
            (destination := source / words[-1]).mkdir(parents=True, exist_ok=True)
            for name in words[:-1]:
                if (CHECKOUT / name).is_dir():
                    shutil.copytree(CHECKOUT / name, destination, dirs_exist_ok=True)
                else:
                    shutil.copy(CHECKOUT / name, destination)
        elif words[1] != "system":  # which would change this machine
            output = subprocess.check_output(words, cwd=source, env=clean, text=True)

    # llama.cpp builds a backend that rates the processor only when it is not building for this one.
    [kernels] = prefix.glob("lib/*/site-packages/llama_cpp/lib/libggml-cpu.so")
    assert b"ggml_backend_score" in kernels.read_bytes()
    if platform.machine() == "x86_64":
        features = set(re.findall(r"(\w+) = 1", output))
        assert "AVX2" in features
        assert not [feature for feature in features if re.match("AVX512|AVX_VNNI|AMX", feature)]
    shutil.rmtree(source)  # the image has only the prefix
    arguments = small_model, "--threads", 1, "--kv-cells", 512
    with serve(*arguments, caravan=prefix / "bin/caravan", cwd=folder, env=clean) as server:
        assert say_hello(server)


def test_the_cuda_build_has_machine_code_for_datacentre_cards(tmp_path):
    (uv := tmp_path / ".uv/bin/uv").parent.mkdir(parents=True)
    uv.write_text('#!/bin/sh\necho "$CMAKE_ARGS"')
    uv.chmod(0o700)
    environment = os.environ | {"BACKEND": "cuda", "CMAKE_ARGS": "-DLAST=1"}
    command = [K8S / "install.sh", "dependencies"]
    *flags, last = subprocess.check_output(
        command, cwd=tmp_path, env=environment, text=True
    ).split()
    listed = dict(flag.split("=") for flag in flags)["-DCMAKE_CUDA_ARCHITECTURES"].split(";")
    assert {"80", "90"} <= {name.removesuffix("-real") for name in listed}
    assert last == "-DLAST=1"  # so the user's own list wins
