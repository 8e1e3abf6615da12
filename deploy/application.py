"""The Serve application: an ingress, a router, and a pool of targets and of drafts per model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve import Application

from caravan.deploy.config import Config
from caravan.deploy.config_errors import validate
from caravan.deploy.config_file import load_config
from caravan.deploy.errors import UserError
from caravan.deploy.ingress import ListeningIngress, ProxiedIngress
from caravan.deploy.machine import find_machine
from caravan.deploy.placement import ModelPlacement, PoolPlacement, place
from caravan.deploy.replicas import (
    CHECK_TIMEOUT_S,
    DRAIN_TIMEOUT_S,
    DraftReplica,
    RouterReplica,
    TargetReplica,
)

_EVERY_DEPLOYMENT: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "health_check_period_s": 3,
    "health_check_timeout_s": 2 * CHECK_TIMEOUT_S,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": DRAIN_TIMEOUT_S + 10,
    "logging_config": {"enable_access_log": False},
}
_UNLIMITED_REQUESTS = 100_000  # the router's queue is the limit
_TOKEN_BYTES = 1 << 20


def build_app(args: dict[str, Any]) -> Application:
    """The application for `serve run`, `serve deploy` and KubeRay.

    `args` is a whole config, or `config=FILE`, or one model's settings such as `model=SOURCE`.
    """
    config = read_arguments(args)
    return assemble(config, place(config, find_machine()), listen=False)


def read_arguments(args: dict[str, Any]) -> Config:
    if "config" in args:
        if others := sorted(args.keys() - {"config"}):
            raise UserError(f"config names a file, so {others[0]} belongs in that file")
        config = load_config(Path(args["config"]))
    elif "model" in args:
        draft = {"draft": {"model": args["draft"]}} if isinstance(args.get("draft"), str) else {}
        config = validate({"models": [args | draft]})
    else:
        config = validate(args)
    if address := sorted(config.model_fields_set & {"host", "port"}):
        raise UserError(f"{address[0]} is Serve's to set here: give it in Serve's http_options")
    return config


def assemble(config: Config, placements: list[ModelPlacement], *, listen: bool) -> Application:
    """With `listen`, the ingress takes the config's host and port itself."""
    parts = [_deployment(RouterReplica, "router").bind(config.router)]
    for model, label in zip(placements, _labels(config), strict=True):
        for replica, role, pool in (
            (TargetReplica, "target", model.target),
            (DraftReplica, "draft", model.draft),
        ):
            if pool:
                deployment = _deployment(replica, f"{role}-{label}", **_pool_options(pool))
                parts.append(deployment.bind(model, config.offline))
    ingress = ListeningIngress if listen else serve.ingress()(ProxiedIngress)
    deployment = _deployment(ingress, "ingress", max_ongoing_requests=_UNLIMITED_REQUESTS)
    application: Application = deployment.bind(config, parts)
    return application


def _deployment(replica: Any, name: str, **options: Any) -> Any:
    return serve.deployment(name=name, **_EVERY_DEPLOYMENT, **options)(replica)


def _pool_options(pool: PoolPlacement) -> dict[str, Any]:
    # The bundle keeps a replica's actor on the node that has its file. It may not be empty, so it
    # holds a token amount of memory even for a draft that reserves nothing.
    bundle = {"CPU": pool.cpus, "GPU": pool.gpus, "memory": _TOKEN_BYTES}
    return {
        "num_replicas": pool.replicas,
        "placement_group_bundles": [{name: amount for name, amount in bundle.items() if amount}],
        "placement_group_strategy": "STRICT_PACK",
    }


def _labels(config: Config) -> Iterator[str]:
    """Model names as Serve can take them: it puts a deployment's name in file names."""
    taken: set[str] = set()
    for model in config.models:
        label = re.sub(r"[^A-Za-z0-9.]+", "-", model.name)[:64]
        while label in taken:
            label += "_"
        taken.add(label)
        yield label
