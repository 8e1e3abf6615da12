"""The `caravan` command. Each subcommand is a module with `add_parser` and `run`.

They import what is heavy inside `run`, so that help and mistakes are answered at once.
"""

import argparse
import difflib
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from caravan.deploy.cli import bench, serve
from caravan.deploy.errors import UserError

_COMMANDS = (serve, bench)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"caravan: {message}\n")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="caravan",
        description="One OpenAI-compatible endpoint for llama.cpp models, on one device or many.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("llama-caravan"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = commands.choices.get(arguments.command, parser)._option_string_actions
        close = difflib.get_close_matches(flag, known, n=1) if flag.startswith("-") else []
        parser.error(f"unknown argument {flag}" + (f"; did you mean {close[0]}?" if close else ""))
    if arguments.command is None:
        parser.print_help()
        parser.exit(2)
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    logger = logging.getLogger("caravan")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        arguments.run(arguments)
    except UserError as error:
        print("caravan:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
