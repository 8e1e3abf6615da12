"""Ctrl-C while the command is still importing its modules."""

import subprocess
import sys

import pytest

# It runs the command as its script does, and sends itself the signal when a module is imported.
INTERRUPTED = """
import os, sys
from _signal import SIGINT, default_int_handler, signal
signal(SIGINT, default_int_handler)  # a background job inherits it as ignored
class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            {action}
    def __set_name__(self, *_):
        os.kill(os.getpid(), SIGINT)
sys.meta_path.insert(0, Interrupter())
from caravan.cli import main
sys.exit(main(["plan", "absent.gguf"]))
"""
DIRECTLY, WRAPPED = "self.__set_name__()", "type('Class', (), {'member': self})"


@pytest.mark.parametrize(
    ("module", "action"),
    [("argparse", DIRECTLY), ("caravan.cli.serve", WRAPPED), ("pydantic", WRAPPED)],
)
def test_it_exits_quietly(module, action):
    command = [sys.executable, "-c", INTERRUPTED.format(action=action), module]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, "")


def test_next_to_nothing_is_imported_before_it_can_be_caught():
    code = (
        "import importlib, sys; old = {*sys.modules};"
        "import caravan.cli; print(*{*sys.modules} - old)"
    )
    new = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert sorted(new.split()) == ["caravan", "caravan.cli"]
