"""`caravan join`: lends this machine to a cluster."""

import argparse
import re
from typing import TYPE_CHECKING

from caravan.cli.logs import use_format
from caravan.cli.options import hide_values
from caravan.config.keys import TOKEN_VARIABLE, given_token
from caravan.deploy.launch.lifetime import run_until_stopped
from caravan.errors import UserError

if TYPE_CHECKING:
    from caravan.deploy.launch.member import Member

SUMMARY = "lend this machine to a cluster"
DESCRIPTION = "Run replicas for another machine's cluster, until Ctrl-C."
EXAMPLES = """
  caravan join 10.0.0.5:7400 --token TOKEN
  caravan join 10.0.0.5 --token TOKEN --label room=attic

`caravan serve --cluster` prints the line to use.
"""
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"  # as Ray and Kubernetes have it
_LABEL = re.compile(rf"((?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?/)?{_WORD})=({_WORD})", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("head", metavar="HOST:PORT", help="the machine that runs `caravan serve`")
    parser.add_argument("--token", help=f"the cluster's token; also read from {TOKEN_VARIABLE}")
    parser.add_argument(
        "--node-address",
        default="",
        metavar="HOST[:PORT]",
        help="where the others reach this machine (default: as the head sees it, ports from 7400)",
    )
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for a pool's node_labels to match; may be repeated",
    )
    parser.add_argument(
        "--log-format", type=str.lower, choices=("text", "json"), help="default: text"
    )


def run(arguments: argparse.Namespace) -> None:
    hide_values("--token")
    use_format(arguments.log_format)
    run_until_stopped(lambda: _read_member(arguments))


def _read_member(arguments: argparse.Namespace) -> "Member":
    from caravan.deploy.launch.member import Member
    from caravan.deploy.launch.versions import require_linux
    from caravan.deploy.ports import NodeAddress

    require_linux()
    if (token := given_token(arguments.token)) is None:
        raise UserError(f"give the cluster's token, with --token or in {TOKEN_VARIABLE}")
    head = NodeAddress.parse(arguments.head, "the head's address")
    if not head.host:
        raise UserError("the head's address should be HOST or HOST:PORT")
    own = NodeAddress.parse(arguments.node_address, "--node-address")
    return Member(head, own, token, dict(map(_read_label, arguments.label)))


def _read_label(text: str) -> tuple[str, str]:
    if not (match := _LABEL.fullmatch(text.strip())):
        raise UserError(f"--label should be KEY=VALUE, in letters, digits and -_. : {text!r}")
    if match[1].startswith(("ray.io/", "caravan/")):
        raise UserError(f"--label cannot set {match[1]}: that prefix is reserved")
    return match[1], match[2]
