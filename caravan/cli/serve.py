"""`caravan serve`: a cluster on this machine, one that others join, or an existing one."""

import argparse
import ipaddress
import json
import logging
import secrets
import shlex
from functools import partial
from typing import TYPE_CHECKING

from caravan.cli.flags import add_config_arguments, read_config
from caravan.cli.logs import use_format
from caravan.config.keys import KEYS_VARIABLE, TOKEN_VARIABLE, given_token
from caravan.deploy.launch.lifetime import run_until_stopped
from caravan.errors import UserError

if TYPE_CHECKING:
    from caravan.cluster.specs import Runtime
    from caravan.deploy.launch.local import Invitation
    from caravan.deploy.launch.serving import Serving

SUMMARY = "serve models from this machine"
DESCRIPTION = "Serve models from this machine, until Ctrl-C."
EXAMPLES = """
  caravan serve model.gguf
  caravan serve HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
  caravan serve --config caravan.yaml --port 8080
  caravan serve --models-dir ~/models
  caravan serve model.gguf --cluster
  caravan serve large.gguf --cluster --stages 2
  caravan serve -m model.gguf -c 8192 -fa on -ctk q8_0

llama-server's common flags work too; docs/migrating.md lists them.
"""

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "caravan serve [MODEL | --config FILE] [options]"
    add_config_arguments(parser)
    machines = parser.add_argument_group("several machines")
    machines.add_argument(
        "--cluster", action="store_true", help="let other machines join, with `caravan join`"
    )
    machines.add_argument(
        "--node-address",
        metavar="HOST[:PORT]",
        help="where they reach this one (default: its network address, ports from 7400)",
    )
    machines.add_argument(
        "--address", metavar="HOST:PORT|auto", help="use the Ray cluster that this machine is in"
    )


def run(arguments: argparse.Namespace, runtime: "Runtime | None" = None) -> None:
    run_until_stopped(partial(_choose_cluster, arguments, runtime), _announce)


def _choose_cluster(arguments: argparse.Namespace, runtime: "Runtime | None") -> "Serving":
    config = read_config(arguments, may_be_empty=True)
    use_format(config.logs.format)

    from caravan.deploy.launch.local import LocalCluster

    if arguments.node_address is not None and not arguments.cluster:
        raise UserError("--node-address needs --cluster")
    if arguments.address is None:
        invitation = _invite(arguments.node_address) if arguments.cluster else None
        return LocalCluster(config, invitation, runtime)
    if arguments.cluster:
        raise UserError("--cluster starts a new cluster, so it does not go with --address")
    from caravan.deploy.launch.existing import ExistingCluster

    return ExistingCluster(config, arguments.address, runtime)


def _invite(node_address: str | None) -> "Invitation":
    from caravan.deploy.launch.local import Invitation
    from caravan.deploy.launch.versions import require_linux
    from caravan.deploy.ports import NodeAddress, own_address

    require_linux()
    endpoint = NodeAddress.parse(node_address or "", "--node-address")
    endpoint = endpoint._replace(host=endpoint.host or own_address())
    given = given_token()
    token = given or secrets.token_hex(16)
    # A token that outlasts this run is kept out of whatever records the output.
    shown = f'"${TOKEN_VARIABLE}"' if given else token
    line = f"On each other machine, run:\n  caravan join {endpoint} --token {shown}"
    return Invitation(endpoint, token, lambda: print(line, flush=True))


def _announce(cluster: "Serving") -> None:
    config, url = cluster.config, cluster.url
    if not (config.access.key_digests or _is_loopback(config.host)):
        logger.warning(
            "Warning: whoever can reach %s can use this server. Guard it with --api-key.",
            config.host,
        )
    if config.models and (model := config.models[0]).task == "generate":
        chat = {"model": model.name, "messages": [{"role": "user", "content": "Hello!"}]}
        body = shlex.quote(json.dumps(chat))
        example = f"{url}/v1/chat/completions -H 'Content-Type: application/json' -d {body}"
    else:
        example = f"{url}/v1/models"
    if config.access.key_digests:
        example += f' -H "Authorization: Bearer ${KEYS_VARIABLE}"'
    is_empty = not (config.models or config.models_dir or config.cached_models)
    hint = f"caravan load MODEL --url {url}" if is_empty else f"curl {example}"
    print(f"Serving at {url}/v1\nDashboard: {url}/\nTry: {hint}", flush=True)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
