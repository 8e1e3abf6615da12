"""`caravan reload`: a running server reads its files again."""

import argparse

from caravan.cli import options

SUMMARY = "apply an edited config file and keys"
DESCRIPTION = """Have a server apply its edited config file and key files. Models that have not
changed are left alone, and a bad change is refused whole."""
EXAMPLES = """
  caravan reload
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_admin_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options.change_server(arguments, "/reload", {})
