"""Installed from a wheel or from git, Caravan serves from a folder that has its own deploy.py."""

import os
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from caravan.kernels import build
from tests.support.packages import UV, from_git, from_wheel, run
from tests.support.server import say_hello, serve


@pytest.mark.parametrize("make_source", [from_wheel, from_git])
def test_an_install_serves_a_chat(make_source, small_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CARAVAN_CXXFLAGS", "-Og")  # the kernels compile four times as quickly
    venv, home = tmp_path / "venv", tmp_path / "home"
    python = venv / "bin/python"
    run(UV, "venv", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--python", python, "--no-deps", make_source(tmp_path / "source"))
    # A plain path entry lends the dependencies, and not the editable install beside them.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    home.mkdir()
    for name in ("deploy", "cluster", "actors"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")

    options = {"cwd": home, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    where = run(python, "-c", "import caravan.cli as cli; print(cli.__file__)", **options)
    assert Path(where).resolve().is_relative_to(packages.resolve() / "caravan")
    arguments = (small_model, "--threads", 1, "--kv-cells", 512)
    with serve(*arguments, caravan=venv / "bin/caravan", **options) as server:
        assert say_hello(server)
        target = psutil.Process(server.replicas("target")[0]["pid"])
        if build.is_supported_platform():
            mapped = {Path(each.path) for each in target.memory_maps()}
            assert packages.resolve() / f"{build.LIBRARY}.so" in mapped
        assert Path(target.parent().cmdline()[0]).parent == python.parent
