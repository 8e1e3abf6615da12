"""The Serve application: an ingress, a router, and each model's pools."""

import dataclasses
import os
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from caravan.cluster.specs import DiskCacheSpec, Runtime
from caravan.config.entry import read_settings
from caravan.config.schema import Config
from caravan.deploy.autoscaling import live_nodes
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import Machine, find_machine
from caravan.deploy.placement.per_node import DEVICE_LABEL
from caravan.deploy.registry.entries import Registry
from caravan.deploy.serve.deployments import ON_HEAD, deployment, pool_deployments
from caravan.deploy.serve.ingress import ListeningIngress, ProxiedIngress
from caravan.deploy.serve.preflight import with_expected_projectors
from caravan.deploy.serve.router_replica import RouterReplica
from caravan.errors import UserError
from caravan.llama.host import available_memory_bytes

# Three failures in a row replace a replica. An ingress that was only slow is drained first.
_INGRESS_CHECKS = {"health_check_period_s": 2, "health_check_timeout_s": 2}
_UNLIMITED_REQUESTS = 100_000  # the router's queue is the limit


def build_app(args: dict[str, Any]) -> Application:
    """The application for `serve run`, `serve deploy` and KubeRay.

    `args` is a whole config, or `config=FILE`, or one model's settings such as `model=SOURCE`.
    """
    return behind_proxy(read_arguments(args), Runtime())


def behind_proxy(config: Config, runtime: Runtime) -> Application:
    config = with_expected_projectors(config)
    hardware = Hardware(cluster_machine(runtime), available_memory_bytes(), can_grow=True)
    return assemble(Registry.of(config, hardware.shares(config)), runtime, hardware, listen=False)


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
    registry: Registry, runtime: Runtime, hardware: Hardware, *, listen: bool
) -> Application:
    """With `listen`, the ingress takes the config's host and port itself, on the caller's node."""
    config = registry.config
    if disk := config.disk_cache:
        spec = DiskCacheSpec(os.path.abspath(os.path.expanduser(disk.path)), disk.size_mb << 20)
        runtime = dataclasses.replace(runtime, disk_cache=spec)
    parts = [
        pool for entry in registry.entries for pool in pool_deployments(entry, config, runtime)
    ]
    ingress: Any
    if listen:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        pinned: dict[str, Any] = {"num_cpus": 0, "label_selector": here}
        ingress, options = ListeningIngress, dict[str, Any](ray_actor_options=pinned)
    else:
        pinned = ON_HEAD
        ingress = serve.ingress()(ProxiedIngress)
        # An ingress reserves nothing, so the new ones of an update can start before the old stop.
        options = {"num_replicas": config.ingresses, "max_surge_percent": 100}
    # Ray takes many seconds to notice that a worker is gone, and no request could be placed.
    unlimited = {"max_ongoing_requests": _UNLIMITED_REQUESTS}
    router = deployment(RouterReplica, "router", ray_actor_options=pinned, **unlimited)
    parts.insert(0, router.bind(registry, hardware, runtime))
    api = deployment(ingress, "ingress", **unlimited, **_INGRESS_CHECKS, **options)
    application: Application = api.bind(registry, runtime, parts)
    return application
