"""The replicas of targets and drafts: each fetches its model, and sizes itself for its node."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray import serve

from caravan.actors.draft.actor import DraftActor
from caravan.actors.target.actor import TargetActor
from caravan.cluster.specs import EngineSpec, Runtime, TargetSpec
from caravan.cluster.status import Role
from caravan.config.pools import PoolConfig
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.machine import Machine, find_machine
from caravan.deploy.placement.placement import ENGINE_ENVIRONMENT, PoolPlacement
from caravan.deploy.serve.preflight import fetch, on_this_node
from caravan.deploy.serve.replicas import ActorOwner, backing_off, router_name, this_node
from caravan.errors import UserError
from caravan.llama.host import physical_cpus


class TargetReplica(ActorOwner):
    async def __init__(  # type: ignore[misc]
        self, pool: PoolPlacement[ModelConfig], offline: bool, runtime: Runtime
    ) -> None:
        async def start() -> None:
            config = await asyncio.to_thread(on_this_node, pool.config, offline)
            assert config.task != "auto"
            spec = TargetSpec(
                **_engine_fields("target", config.name, pool),
                runtime=runtime,
                path=config.model,
                ctx_size=config.ctx_size,
                task=config.task,
                speculation=config.speculation,
                drafter=config.drafter,
                has_draft_pool=config.draft is not None,
                inter_token_ms=config.inter_token_ms,
                ram_cache_mb=config.ram_cache_mb,
            )
            await self.own(TargetActor, spec, spec.id, **await _engine_options(pool, runtime))

        await _attempt(start, "target", pool.config.name, pool)


class DraftReplica(ActorOwner):
    async def __init__(  # type: ignore[misc]
        self, model: str, pool: PoolPlacement[PoolConfig], offline: bool, runtime: Runtime
    ) -> None:
        async def start() -> None:
            path = await asyncio.to_thread(fetch, pool.config, offline)
            spec = EngineSpec(
                **_engine_fields("draft", model, pool), path=str(path), runtime=runtime
            )
            await self.own(DraftActor, spec, spec.id, **await _engine_options(pool, runtime))

        await _attempt(start, "draft", model, pool)


async def _attempt(
    start: Callable[[], Awaitable[None]], role: Role, model: str, pool: PoolPlacement[PoolConfig]
) -> None:
    """Serve gives up for good on a pool whose first replicas all fail.

    That suits a new deployment, but not a pool that is first needed much later.
    """
    while True:
        try:
            async with backing_off(role, model):
                return await start()
        except UserError:
            if pool.fewest_replicas:
                raise


def _engine_fields(role: Role, model: str, pool: PoolPlacement[PoolConfig]) -> dict[str, Any]:
    context = serve.get_replica_context()
    if pool.node_share is not None:
        pool = pool.on_node(_this_machine())
    return {
        "id": f"{role}-{context.replica_id.unique_id}",
        "router": router_name(),
        "pool": context.deployment,
        "model": model,
        **pool.engine_sizes(),
    }


def _this_machine() -> Machine:
    here = ray.get_runtime_context().get_node_id()
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    [offered] = [node["Resources"] for node in nodes if node["NodeID"] == here]
    cores = physical_cpus()
    return Machine(min(cores, int(offered.get("CPU", 0)) or cores), int(offered.get("GPU", 0)))


async def _engine_options(pool: PoolPlacement[PoolConfig], runtime: Runtime) -> dict[str, Any]:
    if pool.gpus:
        (await asyncio.to_thread(find_machine, runtime.gpus)).require_gpu()
    options: dict[str, Any] = {"num_cpus": pool.cpus, "num_gpus": pool.gpus}
    if pool.one_per_machine:  # it has no placement group to keep its actor beside it
        options["scheduling_strategy"] = this_node()
    # A runtime environment slows the start, so it carries only what the node does not set.
    if unset := {k: v for k, v in ENGINE_ENVIRONMENT.items() if k not in os.environ}:
        options["runtime_env"] = {"env_vars": unset}
    return options
