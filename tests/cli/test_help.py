import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from caravan import cli
from caravan.cli.parser import COMMANDS

MANUAL = (Path(__file__).parents[2] / "docs/commands.md").read_text()
NAMES = [command.__name__.rpartition(".")[2] for command in COMMANDS]


def examples(text):
    return [shlex.split(words) for words in re.findall(r"(?m)(?:^ *|\| )caravan ([^|#\n]+)", text)]


def test_help_imports_no_library():
    code = (
        "import sys; before = set(sys.modules); from caravan.cli import parse_arguments;"
        "parse_arguments(['doctor']);"
        "new = {name.split('.')[0] for name in sys.modules.keys() - before};"
        "print(*new - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["caravan"]


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_examples_that_parse(caravan, name):
    found = examples(caravan(name, "--help").out.partition("examples:")[2])
    assert name in {cli.parse_arguments(words).command for words in found}
    assert f"| `caravan {name}" in MANUAL


@pytest.mark.parametrize("name", ["chat", "batch", "status", "pull", "models", "doctor"])
def test_the_manual_names_every_flag(caravan, name):
    usage = caravan(name, "--help").out.partition("\n\n")[0]
    section = MANUAL.partition("\n## ")[0] + MANUAL.split(f"\n## {name}\n")[1].partition("\n## ")[0]
    assert set(re.findall(r"--[a-z-]+", usage)) <= set(re.findall(r"--[a-z-]+", section))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stauts"], "unknown command stauts; did you mean status?"),
        (["ps"], "unknown command ps; did you mean status?"),
        (["status", "--wach"], "unknown argument --wach; did you mean --watch?"),
        (["serve", "--log-quiet"], "unknown argument --log-quiet; --help lists them"),
        (["\x1b[2J"], r"unknown command \x1b[2J; --help lists them"),
    ],
)
def test_a_mistyped_word(caravan, arguments, message):
    assert caravan(*arguments) == (2, "", f"caravan: {message}\n")
