"""`caravan unload`: one model fewer on a server that is running."""

import argparse

from caravan.cli import options

SUMMARY = "take a model off a running server"
DESCRIPTION = "Stop serving a model, an adapter or an alias. The requests under way finish."
EXAMPLES = """
  caravan unload chat
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="its name in the API")
    options.add_admin_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options.change_server(arguments, "/models/unload", {"model": arguments.name})
