"""The Serve application: an ingress, a router, and a pool of targets and of drafts per model."""

import dataclasses
import os
import re
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from caravan.cluster.routing.contexts import FixedPool
from caravan.cluster.routing.scaling import ScaledPool
from caravan.cluster.specs import DiskCacheSpec, Runtime
from caravan.cluster.status import Role
from caravan.config.entry import read_settings
from caravan.config.pools import PoolConfig
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.autoscaling import autoscaling_config, live_nodes
from caravan.deploy.placement.machine import Machine, find_machine
from caravan.deploy.placement.per_node import DEVICE_LABEL
from caravan.deploy.placement.placement import ModelPlacement, PoolPlacement, place_on_cluster
from caravan.deploy.ray_private.driver import HEAD_RESOURCE
from caravan.deploy.serve.engine_replicas import DraftReplica, TargetReplica
from caravan.deploy.serve.ingress import ListeningIngress, ProxiedIngress
from caravan.deploy.serve.replicas import CHECK_TIMEOUT_S, DRAIN_TIMEOUT_S, RouterReplica
from caravan.errors import UserError

_EVERY_DEPLOYMENT: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "health_check_period_s": 3,
    "health_check_timeout_s": 2 * CHECK_TIMEOUT_S,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": DRAIN_TIMEOUT_S + 10,
    "logging_config": {"enable_access_log": False},
}
# Three failures in a row replace a replica. An ingress that was only slow is drained first.
_INGRESS_CHECKS = {"health_check_period_s": 2, "health_check_timeout_s": 2}
_UNLIMITED_REQUESTS = 100_000  # the router's queue is the limit
_TOKEN_BYTES = 1 << 20
_TOKEN_AMOUNT = 0.001
_ON_HEAD = {"num_cpus": 0, "resources": {HEAD_RESOURCE: _TOKEN_AMOUNT}}


def build_app(args: dict[str, Any]) -> Application:
    """The application for `serve run`, `serve deploy` and KubeRay.

    `args` is a whole config, or `config=FILE`, or one model's settings such as `model=SOURCE`.
    """
    return behind_proxy(read_arguments(args), Runtime())


def behind_proxy(config: Config, runtime: Runtime) -> Application:
    placements = place_on_cluster(config, cluster_machine(runtime))
    return assemble(config, placements, runtime, listen=False)


def cluster_machine(runtime: Runtime) -> Machine:
    """This machine's cores, with the GPUs of the whole cluster once Ray is connected."""
    machine = find_machine(runtime.gpus)
    if not ray.is_initialized():
        return machine
    usable = [node for node in live_nodes() if machine.gpu_build or DEVICE_LABEL in node.labels]
    return dataclasses.replace(machine, gpus=sum(node.gpus for node in usable))


def read_arguments(args: dict[str, Any]) -> Config:
    config = read_settings(args)
    if address := sorted(config.model_fields_set & {"host", "port"}):
        raise UserError(f"{address[0]} is Serve's to set here: give it in Serve's http_options")
    return config


def assemble(
    config: Config, placements: list[ModelPlacement], runtime: Runtime, *, listen: bool
) -> Application:
    """With `listen`, the ingress takes the config's host and port itself, on the caller's node."""
    if disk := config.disk_cache:
        spec = DiskCacheSpec(os.path.abspath(os.path.expanduser(disk.path)), disk.size_mb << 20)
        runtime = dataclasses.replace(runtime, disk_cache=spec)
    parts, scaled, fixed = [], [], []
    names: set[str] = set()

    def deployment_of(role: Role, model: str, pool: PoolPlacement[PoolConfig]) -> Any:
        name = _pool_name(role, model, pool, names)
        ctx_size = pool.config.ctx_size if isinstance(pool.config, ModelConfig) else None
        if pool.scaling:
            limits = pool.scaling.model_dump() | {"ctx_size": ctx_size or 0}
            scaled.append(ScaledPool(name=name, role=role, model=model, **limits))
        elif role == "target":  # one that follows the nodes may never have a replica
            fixed.append(FixedPool(name, model, 0 if pool.per_node else ctx_size or 0))
        replica = TargetReplica if role == "target" else DraftReplica
        return _deployment(replica, name, **_pool_options(pool))

    for model in placements:
        name = model.config.name
        beside = list(map(model.draft_beside, model.targets))
        for pool, its_draft in zip(model.targets, beside, strict=True):
            replica = deployment_of("target", name, pool)
            parts.append(replica.bind(pool, config.offline, runtime, its_draft))
        if draft := model.draft:
            replica = deployment_of("draft", name, draft)
            parts.append(replica.bind(name, draft, config.offline, runtime, any(beside)))
    ingress: Any
    if listen:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        pinned: dict[str, Any] = {"num_cpus": 0, "label_selector": here}
        ingress, options = ListeningIngress, dict[str, Any](ray_actor_options=pinned)
    else:
        pinned = _ON_HEAD
        ingress = serve.ingress()(ProxiedIngress)
        # An ingress reserves nothing, so the new ones of an update can start before the old stop.
        options = {"num_replicas": config.ingresses, "max_surge_percent": 100}
    # Ray takes many seconds to notice that a worker is gone, and no request could be placed.
    router = _deployment(RouterReplica, "router", ray_actor_options=pinned)
    parts.insert(0, router.bind(config.router, tuple(scaled), tuple(fixed), runtime))
    deployment = _deployment(
        ingress, "ingress", max_ongoing_requests=_UNLIMITED_REQUESTS, **_INGRESS_CHECKS, **options
    )
    application: Application = deployment.bind(config, runtime, parts)
    return application


def _deployment(replica: Any, name: str, **options: Any) -> Any:
    return serve.deployment(name=name, **(_EVERY_DEPLOYMENT | options))(replica)


def _pool_options(pool: PoolPlacement[PoolConfig]) -> dict[str, Any]:
    scaling = autoscaling_config(pool)
    count = {"autoscaling_config": scaling} if scaling else {"num_replicas": pool.replicas}
    labels = (pool.per_node or pool.config).label_selector
    if pool.one_per_machine:  # which Serve cannot promise of placement groups
        # The token amount keeps it off a head that offers no CPU.
        actor = {"num_cpus": _TOKEN_AMOUNT, "label_selector": labels}
        return count | {"max_replicas_per_node": 1, "ray_actor_options": actor}
    # The bundle keeps a replica's actor on the node that has its file. It may not be empty, so it
    # holds a token amount of memory even for a draft that reserves nothing.
    bundle = {"CPU": pool.cpus, "GPU": pool.reserved_gpus, "memory": _TOKEN_BYTES}
    return {
        **count,
        **({"placement_group_bundle_label_selector": [labels]} if labels else {}),
        "placement_group_bundles": [{name: amount for name, amount in bundle.items() if amount}],
        "placement_group_strategy": "STRICT_PACK",
    }


def _pool_name(role: Role, model: str, pool: PoolPlacement[PoolConfig], taken: set[str]) -> str:
    """Holds the reservation, so that a pool whose reservation changes is replaced as a whole.

    An update in place from one large replica to two small ones would never end: Serve keeps the
    old one until the first new one runs, and that waits for the old one's device.
    """
    label = re.sub(r"[^A-Za-z0-9.]+", "-", model)[:64]  # Serve puts it in file names
    amounts = (
        f"-{n:g}{unit}" for n, unit in ((pool.cpus, "cpu"), (pool.reserved_gpus, "gpu")) if n
    )
    name = f"{role}-{label}{''.join(amounts)}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
