"""Reads the command line. Each subcommand is a module with its help, `add_arguments` and `run`.

They import what is heavy inside `run`, so that help and mistakes are answered at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from caravan.cli import (
    batch,
    bench,
    chat,
    doctor,
    join,
    load,
    models,
    plan,
    pull,
    reload,
    serve,
    status,
    unload,
)
from caravan.cli.llama_flags import Refuse
from caravan.errors import did_you_mean, nearest
from caravan.terminal import one_line

COMMANDS = (
    *(serve, plan, join, load, unload, reload),
    *(chat, batch, status, pull, models, doctor, bench),
)
_EXAMPLES = """examples:
  caravan serve HuggingFaceTB/SmolLM2-360M-Instruct
  caravan chat "Hello!"
  caravan chat --help
"""
# What Ollama and the shell call ours.
_OTHER_NAMES = {
    "run": "chat",
    "ps": "status",
    "list": "models",
    "ls": "models",
    "rm": "models remove",
    "stop": "unload",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"caravan: {one_line(message)}\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="caravan",
        description="One OpenAI-compatible endpoint for llama.cpp models, on one device or many.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("llama-caravan"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for command in COMMANDS:
        own = commands.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.SUMMARY,
            description=command.DESCRIPTION,
            epilog=f"examples:{command.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    argv = sys.argv[1:] if argv is None else argv
    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        names = _OTHER_NAMES | {name: name for name in commands.choices}
        close = nearest(argv[0], names)
        hint = f"did you mean {names[close]}?" if close else "--help lists them"
        parser.error(f"unknown command {argv[0]}; {hint}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flag = unknown[0].partition("=")[0]
        actions = commands.choices.get(arguments.command, parser)._option_string_actions
        known = [name for name, action in actions.items() if not isinstance(action, Refuse)]
        hint = did_you_mean(flag, known if flag.startswith("-") else (), "--help lists them")
        parser.error(f"unknown argument {flag}{hint}")
    if arguments.command is None:
        parser.print_help()
        parser.exit(2)
    return arguments
