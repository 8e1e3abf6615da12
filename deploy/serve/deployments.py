"""Our parts as Serve's deployments."""

from typing import Any

from ray import serve

from caravan.cluster.specs import Runtime
from caravan.config.schema import Config
from caravan.deploy.autoscaling import autoscaling_config
from caravan.deploy.placement.placement import LEAST_BUNDLE_BYTES, AnyPool
from caravan.deploy.ray_private.driver import HEAD_RESOURCE
from caravan.deploy.registry.entries import Entry
from caravan.deploy.serve.engine_replicas import DraftReplica, EncoderReplica, TargetReplica
from caravan.deploy.serve.line_replica import LineReplica
from caravan.deploy.serve.replicas import CHECK_TIMEOUT_S, DRAIN_TIMEOUT_S

_EVERY_DEPLOYMENT: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "health_check_period_s": 3,
    "health_check_timeout_s": 2 * CHECK_TIMEOUT_S,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": DRAIN_TIMEOUT_S + 10,
    "logging_config": {"enable_access_log": False},
}
_NOMINAL_AMOUNT = 0.001  # of a resource: it chooses a node that has some, and takes next to none
ON_HEAD = {"num_cpus": 0, "resources": {HEAD_RESOURCE: _NOMINAL_AMOUNT}}


def pool_deployments(entry: Entry, config: Config, runtime: Runtime) -> list[Any]:
    model, bound = entry.placement, []
    beside = list(map(model.draft_beside, model.targets))
    encoders_name = next((pool.name for pool in entry.pools if pool.role == "encoder"), "")
    for index, (name, role, pool) in enumerate(entry.pools):
        common = entry.key, pool, config.offline, runtime
        if pool.stages > 1:  # its replica reserves the devices itself, all of them or none
            replica = deployment(LineReplica, name, **_count(pool), ray_actor_options=ON_HEAD)
            bound.append(replica.bind(*common))
        elif role == "target":
            replica = deployment(TargetReplica, name, **_pool_options(pool))
            encoders = model.encoder_beside(model.targets[index]), encoders_name
            bound.append(replica.bind(*common, beside[index], *encoders))
        elif role == "encoder":
            replica = deployment(EncoderReplica, name, **_pool_options(pool))
            bound.append(replica.bind(*common, model.config))
        else:
            replica = deployment(DraftReplica, name, **_pool_options(pool))
            bound.append(replica.bind(*common, model.config.name if any(beside) else None))
    return bound


def deployment(replica: Any, name: str, **options: Any) -> Any:
    return serve.deployment(name=name, **(_EVERY_DEPLOYMENT | options))(replica)


def _count(pool: AnyPool) -> dict[str, Any]:
    scaling = autoscaling_config(pool)
    return {"autoscaling_config": scaling} if scaling else {"num_replicas": pool.replicas}


def _pool_options(pool: AnyPool) -> dict[str, Any]:
    count = _count(pool)
    labels = (pool.per_node or pool.config).label_selector
    # The nominal amount keeps it off a head that offers no CPU.
    actor = {"num_cpus": _NOMINAL_AMOUNT, "label_selector": labels}
    if pool.one_per_machine:  # which Serve cannot promise of placement groups
        return count | {"max_replicas_per_node": 1, "ray_actor_options": actor}
    if pool.needs_spreading:  # placement groups would all go to the node with the most memory
        return count | {"ray_actor_options": actor | {"memory": pool.reserved_bytes}}
    # The bundle keeps a replica's actor on the node that has its file.
    memory_bytes = max(LEAST_BUNDLE_BYTES, pool.reserved_bytes)
    bundle = {"CPU": pool.cpus, "GPU": pool.reserved_gpus, "memory": memory_bytes}
    return {
        **count,
        **({"placement_group_bundle_label_selector": [labels]} if labels else {}),
        "placement_group_bundles": [{name: amount for name, amount in bundle.items() if amount}],
        "placement_group_strategy": "STRICT_PACK",
    }
