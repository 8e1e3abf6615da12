"""The manual's command for installing outside a checkout."""

import os
import re
import shlex
import tomllib
from functools import partial
from itertools import pairwise

import pytest

from caravan.deploy.llama_build import rebuild_command
from tests.support.packages import CHECKOUT, from_git, from_wheel, run

[COMMAND] = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/install.md").read_text(), re.DOTALL)
PYTHON = "llama-caravan/bin/python"
LIBRARIES = "llama-caravan/lib/*/site-packages/llama_cpp/lib"


@pytest.mark.parametrize(
    "command", [COMMAND, rebuild_command("1.2", "CUDA")], ids=["the manual's", "doctor's"]
)
def test_it_builds_llama_cpp_as_a_checkout_does(command):
    pairs = pairwise(shlex.split(command))
    settings = dict(setting.split("=", 1) for flag, setting in pairs if flag == "-C")
    for define in settings.pop("cmake.args").split(";"):
        name, value = define.removeprefix("-D").split("=")
        settings[f"cmake.define.{name}"] = value
    uv = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["uv"]
    assert settings == uv["config-settings-package"]["llama-cpp-python"]


compiles = pytest.mark.skipif(
    not os.environ.get("CARAVAN_TEST_INSTALL"),
    reason="compiles llama.cpp: set CARAVAN_TEST_INSTALL=1",
)


def install(source, folder):
    """Returns a function that runs a command beside that install."""
    environment = os.environ | {"UV_TOOL_DIR": str(folder), "UV_TOOL_BIN_DIR": str(folder)}
    environment.pop("PYTHONPATH", None)
    run_there = partial(run, cwd=folder, env=environment)
    run_there("sh", "-c", COMMAND.replace("SOURCE", shlex.quote(str(source))))
    return run_there


def assert_whole(run_there, folder, kernels, model):
    [libraries] = folder.glob(LIBRARIES)
    assert not list(libraries.glob("*common*"))
    check = f"""
import caravan
from caravan.llama.library import installed_kernels, mtmd_library
assert caravan.__file__.startswith({str(folder)!r})
assert mtmd_library()
caravan.Context(caravan.Model({str(model)!r}), n_ctx=256).decode([1, 2, 3])
print(*installed_kernels().instruction_sets)
"""
    assert run_there(PYTHON, "-c", check) == " ".join(kernels.instruction_sets)
    assert "serve" in run_there("./caravan", "--help")


@compiles
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("make_source", [from_wheel, from_git])
def test_it_gives_the_command_with_kernels_and_libmtmd(make_source, kernels, small_model, tmp_path):
    run_there = install(make_source(tmp_path / "source"), tmp_path)
    assert_whole(run_there, tmp_path, kernels, small_model)


@compiles
@pytest.mark.timeout(3600)
def test_doctors_command_mends_an_install_without_libmtmd(kernels, small_model, tmp_path):
    run_there = install(from_wheel(tmp_path / "source"), tmp_path)
    [mtmd] = tmp_path.glob(f"{LIBRARIES}/libmtmd*")
    mtmd.unlink()
    ask = """
from caravan.deploy.llama_build import pinned_version, rebuild_command
print(rebuild_command(pinned_version(), None))
"""
    run_there("sh", "-c", run_there(PYTHON, "-c", ask))
    assert_whole(run_there, tmp_path, kernels, small_model)
