"""Serve's autoscaling policies for our pools. They run in its controller, and must not block it.

Serve's own policy counts calls to its handles, which carry none of our requests.
"""

import time
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from caravan.actors.handle import NAMESPACE, Handle
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import ROUTER_NAME
from caravan.config.pools import MAX_REPLICAS
from caravan.deploy.placement.per_node import Node, PerNodeReplicas
from caravan.deploy.placement.placement import AnyPool
from caravan.deploy.ray_private.controller import hurry_serve_controller
from caravan.deploy.ray_private.driver import draining_nodes

_NODES_FRESH_S = 2.0
# By then Serve has found the replica of a dead node, and so does not stop a sound one instead.
_NODE_GONE_S = 5.0
# Users' Serve configs hold these keys, and the names of this module and its two policies.
_POLICY_FIELDS = {name: name for name in ("labels", "gpus", "per_gpu")} | {
    "either": "has_cpu_fallback",
    "any_gpu": "counts_unlabelled_gpus",
    "spared": "reserved_gpus",
}
_LINE_FIELDS = {
    name: name for name in ("stages", "takes_cpus", "least_device_bytes", "least_gpu_bytes")
}


def autoscaling_config(pool: AnyPool) -> AutoscalingConfig | None:
    first = None
    if pool.scaling:
        policy = AutoscalingPolicy(policy_function=AskRouter)  # type: ignore[no-untyped-call]
        fewest, most, delay_s = pool.scaling.min, pool.scaling.max, 0.0
    elif pool.per_node and not (pool.stages > 1 and pool.config.replicas):
        fields = _POLICY_FIELDS | (_LINE_FIELDS if pool.stages > 1 else {})
        rule = {key: getattr(pool.per_node, field) for key, field in fields.items()}
        policy = AutoscalingPolicy(policy_function=FollowNodes, policy_kwargs=rule)  # type: ignore[no-untyped-call]
        fewest, most, delay_s = int(not pool.per_node.has_cpu_fallback), MAX_REPLICAS, _NODE_GONE_S
        # Or Serve would call the application running before it had a target.
        first = pool.per_node.replicas(live_nodes()) if ray.is_initialized() else pool.replicas
    else:
        return None
    return AutoscalingConfig(
        min_replicas=fewest,
        max_replicas=most,
        initial_replicas=first,
        upscale_delay_s=0,
        downscale_delay_s=delay_s,
        policy=policy,
    )


def live_nodes() -> list[Node]:
    return list(nodes_by_id().values())


def nodes_by_id() -> dict[str, Node]:
    """The nodes that are alive and not draining."""
    draining = draining_nodes()
    return {
        node["NodeID"]: Node(
            cpus=node["Resources"].get("CPU", 0),
            gpus=int(node["Resources"].get("GPU", 0)),
            labels=node["Labels"],
            address=node["NodeManagerAddress"],
            ray_memory_bytes=int(node["Resources"].get("memory", 0)),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and node["NodeID"] not in draining
    }


class AskRouter:
    """Keeps one call open, which the router answers when it wants another number."""

    def __init__(self) -> None:
        self._wanted: int | None = None
        self._answer: Future[int | None] | None = None

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if self._answer and self._answer.done():
            self._wanted = None if self._answer.exception() else self._answer.result()
            self._answer = None
        wanted = context.target_num_replicas if self._wanted is None else self._wanted
        if self._answer is None:
            try:
                router = Handle(ray.get_actor(ROUTER_NAME.format(context.app_name), NAMESPACE))
            except ValueError:  # it is starting
                return wanted, {}
            call = router.call(RouterActor.replicas_wanted, context.deployment_name, wanted)
            self._answer = call.future()
            self._answer.add_done_callback(partial(_hurry_unless, wanted))
        return wanted, {}


def _hurry_unless(current: int, answer: Future[int | None]) -> None:
    if not answer.exception() and answer.result() not in (None, current):
        hurry_serve_controller()


class FollowNodes:
    def __init__(self, **rule: Any) -> None:
        fields = _POLICY_FIELDS | _LINE_FIELDS
        self._rule = PerNodeReplicas(**{fields[key]: value for key, value in rule.items()})
        self._wanted = 0
        self._stale_s = 0.0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if time.monotonic() >= self._stale_s:
            self._wanted = self._rule.replicas(live_nodes())
            self._stale_s = time.monotonic() + _NODES_FRESH_S
        return self._wanted, {}
