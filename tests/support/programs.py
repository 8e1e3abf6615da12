"""Finds the outside programs that some tests need."""

import os
import shutil
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools/programs/bin"
_FROM_CONDA = "micromamba create -p .tools/programs -c conda-forge kubernetes-{helm,server} etcd"
_INSTALL_LINES = {
    "node-with-zod": "a script that runs Node.js with zod 3, zod 4 and zod-to-json-schema",
    "helm": _FROM_CONDA,
    "etcd": _FROM_CONDA,
    "kube-apiserver": _FROM_CONDA,
    "kube-controller-manager": _FROM_CONDA,
    "openssl": "apt-get install openssl",
    "promtool": "apt-get install prometheus",
    "chromium": "apt-get install chromium",
}


def find_program(name):
    """Its path. Without it the test is skipped, or fails under .ci/run, which installs them all."""
    advice = f"needs {name}: {_INSTALL_LINES[name]} (or run .ci/programs)"
    if path := shutil.which(name, path=_TOOLS) or shutil.which(name):
        return path
    if os.environ.get("CARAVAN_REQUIRE_PROGRAMS"):
        pytest.fail(advice, pytrace=False)
    pytest.skip(advice)
