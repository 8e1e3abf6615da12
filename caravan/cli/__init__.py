"""The `caravan` command.

Nothing can catch a Ctrl-C until `main` runs, so this module imports only what Python has loaded
already. Even `typing` takes milliseconds.
"""

import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Sequence


def main(argv: "Sequence[str] | None" = None) -> int:
    try:
        return run_command(parse_arguments(argv))
    except BaseException as error:
        if _is_interrupt(error):
            return 130
        raise


def parse_arguments(argv: "Sequence[str] | None") -> "Namespace":
    from caravan.cli.parser import parse

    return parse(argv)


def run_command(arguments: "Namespace") -> int:
    from caravan.cli.logs import log_to_terminal
    from caravan.errors import UserError
    from caravan.terminal import one_line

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


def _is_interrupt(error: BaseException | None) -> bool:
    """An import or a class definition that is interrupted may raise another error instead."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None
