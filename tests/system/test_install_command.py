"""The manual's command for installing outside a checkout."""

import os
import re
import shlex
import tomllib
from itertools import pairwise

import pytest

from caravan.deploy.llama_build import rebuild_command
from tests.support.packages import CHECKOUT, from_git, from_wheel, run

[COMMAND] = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/install.md").read_text(), re.DOTALL)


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


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("CARAVAN_TEST_INSTALL"),
    reason="compiles llama.cpp: set CARAVAN_TEST_INSTALL=1",
)
@pytest.mark.parametrize("make_source", [from_wheel, from_git])
def test_it_gives_the_command_with_kernels_and_libmtmd(make_source, kernels, small_model, tmp_path):
    source = make_source(tmp_path / "source")
    environment = os.environ | {"UV_TOOL_DIR": str(tmp_path), "UV_TOOL_BIN_DIR": str(tmp_path)}
    environment.pop("PYTHONPATH", None)
    options = {"cwd": tmp_path, "env": environment}
    run("sh", "-c", COMMAND.replace("SOURCE", shlex.quote(str(source))), **options)
    [libraries] = tmp_path.glob("llama-caravan/lib/*/site-packages/llama_cpp/lib")
    assert not list(libraries.glob("*common*"))
    check = f"""
import caravan
from caravan.llama.library import installed_kernels, mtmd_library
assert caravan.__file__.startswith({str(tmp_path)!r})
assert mtmd_library()
caravan.Context(caravan.Model({str(small_model)!r}), n_ctx=256).decode([1, 2, 3])
print(*installed_kernels().instruction_sets)
"""
    found = run("llama-caravan/bin/python", "-c", check, **options)
    assert found == " ".join(kernels.instruction_sets)
    assert "serve" in run("./caravan", "--help", **options)
