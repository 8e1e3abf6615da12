"""The `caravan` command. Each subcommand is a module with its help, `add_arguments` and `run`.

They import what is heavy inside `run`, so that help and mistakes are answered at once.
"""

import argparse
import difflib
import io
import os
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
from caravan.cli.logs import log_to_terminal
from caravan.errors import UserError
from caravan.terminal import one_line

_COMMANDS = (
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


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="caravan",
        description="One OpenAI-compatible endpoint for llama.cpp models, on one device or many.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("llama-caravan"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for command in _COMMANDS:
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
        close = difflib.get_close_matches(argv[0].lower(), names, n=1)
        hint = f"did you mean {names[close[0]]}?" if close else "--help lists them"
        parser.error(f"unknown command {argv[0]}; {hint}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flag = unknown[0].partition("=")[0]
        actions = commands.choices.get(arguments.command, parser)._option_string_actions
        known = [name for name, action in actions.items() if not isinstance(action, Refuse)]
        close = difflib.get_close_matches(flag, known, n=1) if flag.startswith("-") else []
        parser.error(f"unknown argument {flag}" + (f"; did you mean {close[0]}?" if close else ""))
    if arguments.command is None:
        parser.print_help()
        parser.exit(2)
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parse_arguments(argv))


def run_command(arguments: argparse.Namespace) -> int:
    log_to_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as into `head`. Python would flush, and fail, again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UserError as error:
        print("caravan:", one_line(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
