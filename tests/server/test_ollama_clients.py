"""Runs the cases of `ollama_clients.py` away from the network."""

import sys
from pathlib import Path

import pytest

from tests.support.isolated import can_isolate, run_isolated


def test_the_ollama_and_langchain_packages_work(thinker, tmp_path):
    if not can_isolate():
        pytest.skip("needs a network namespace")
    cases = Path(__file__).with_name("ollama_clients.py")
    command = sys.executable, "-m", "pytest", "-n0", "-q", "-p", "no:cacheprovider", cases
    ended = run_isolated(*command, home=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
