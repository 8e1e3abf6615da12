"""The replicas of targets, drafts and encoders: each fetches its files, and fits its node."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import ray
from msgspec import msgpack
from ray import serve

from caravan.actors.draft.actor import DraftActor
from caravan.actors.encoder.actor import EncoderActor
from caravan.actors.router.actor import RouterActor
from caravan.actors.target.actor import TargetActor
from caravan.cluster.specs import AdapterSpec, EncoderSpec, EngineSpec, Runtime, TargetSpec
from caravan.cluster.status import ClusterStatus, ReplicaStatus, Role
from caravan.config.pools import PoolConfig
from caravan.config.schema import ModelConfig
from caravan.deploy.engine_environment import ENGINE_ENVIRONMENT
from caravan.deploy.placement.encoders import encoder_room, noncausal_tokens
from caravan.deploy.placement.machine import Machine, find_machine
from caravan.deploy.placement.placement import AnyPool, EncoderPool, PoolPlacement
from caravan.deploy.serve.preflight import fetch, on_this_node
from caravan.deploy.serve.replicas import (
    ActorOwner,
    backing_off,
    router_name,
    tell_router,
    this_node,
)
from caravan.deploy.serve.slice_files import without_weights
from caravan.errors import HubOutageError, UserError
from caravan.llama.host import physical_cpus

_POLL_S = 0.2


class TargetReplica(ActorOwner):
    async def __init__(  # type: ignore[misc]
        self,
        model: str,
        pool: PoolPlacement[ModelConfig],
        offline: bool,
        runtime: Runtime,
        beside: PoolPlacement[PoolConfig] | None = None,
        encoders: EncoderPool | None = None,  # those that share its card
        encoders_name: str = "",
    ) -> None:
        async def start() -> None:
            await tell_router(RouterActor.loading, model, pool_name())
            # It reads the projector only to see how much of the card to leave.
            wanted = pool.config if encoders else pool.config.without_projector()
            config = await asyncio.to_thread(on_this_node, wanted, offline)
            spec = target_spec(config, runtime, **_engine_fields("target", model, pool))
            if beside and config.draft:
                fields = _engine_fields("draft", config.name, beside)
                draft = EngineSpec(**fields, path=config.draft.model)
                spec = replace(spec, draft=draft, draft_replicas=beside.replicas)
                spec = replace(
                    spec, draft_is_loaded=bool(await running_replicas(config.name, "draft"))
                )
            if encoders and config.projector:
                loaded = sum(
                    e.pool == encoders_name for e in await running_replicas(config.name, "encoder")
                )
                room = encoder_room(config.projector, encoders, pool, loaded)
                spec = replace(spec, encoders=room)
            await self.own(TargetActor, spec, spec.id, **await _engine_options(pool, runtime))

        await keep_trying(start, "target", model, pool)


class DraftReplica(ActorOwner):
    async def __init__(  # type: ignore[misc]
        self,
        model: str,
        pool: PoolPlacement[PoolConfig],
        offline: bool,
        runtime: Runtime,
        beside_targets_of: str | None = None,
    ) -> None:
        async def start() -> None:
            path = await asyncio.to_thread(fetch, pool.config, offline)
            spec = EngineSpec(
                **_engine_fields("draft", model, pool), path=str(path), runtime=runtime
            )
            if beside_targets_of:
                spec = replace(spec, gpu_bytes=await _left_by_targets(beside_targets_of))
            await self.own(DraftActor, spec, spec.id, **await _engine_options(pool, runtime))

        await keep_trying(start, "draft", model, pool)


class EncoderReplica(ActorOwner):
    async def __init__(  # type: ignore[misc]
        self, model: str, pool: EncoderPool, offline: bool, runtime: Runtime, served: ModelConfig
    ) -> None:
        async def start() -> None:
            alone = served.model_copy(update={"draft": None, "adapters": []})
            config = await asyncio.to_thread(without_weights, alone, offline)
            if not config.projector:  # what `auto` expected is of no use, and text is still served
                return
            spec = EncoderSpec(
                **_engine_fields("encoder", model, pool),
                runtime=runtime,
                path=config.model,
                projector_path=config.projector,
                image_min_tokens=pool.config.image_min_tokens,
                image_max_tokens=pool.config.image_max_tokens,
                noncausal_tokens=noncausal_tokens(config),
                cache_mb=pool.config.cache_mb,
            )
            await self.own(EncoderActor, spec, spec.id, **await _engine_options(pool, runtime))

        await keep_trying(start, "encoder", model, pool)


def target_spec(config: ModelConfig, runtime: Runtime, **engine_fields: Any) -> TargetSpec:
    """`config` has its task, and its files are on this node."""
    assert config.task != "auto"
    return TargetSpec(
        **engine_fields,
        runtime=runtime,
        path=config.model,
        ctx_size=config.ctx_size,
        task=config.task,
        speculation=config.speculation,
        drafter=config.drafter,
        has_draft_pool=config.draft is not None,
        adapters=tuple(AdapterSpec(a.name, a.model) for a in config.adapters),
        inter_token_ms=config.inter_token_ms,
        ram_cache_mb=config.ram_cache_mb,
        prefills_only=config.prefills_only,
    )


async def running_replicas(model: str, role: Role) -> list[ReplicaStatus]:
    answer = await tell_router(RouterActor.status)
    replicas = msgpack.decode(answer, type=ClusterStatus).replicas if answer else []
    return [replica for replica in replicas if (replica.model, replica.role) == (model, role)]


async def _left_by_targets(model: str) -> int | None:
    """A target sizes itself first. None means that the draft has its whole share."""
    while True:
        targets = await running_replicas(model, "target")
        if on_gpus := [target.draft_bytes for target in targets if target.device != "cpu"]:
            return min((size for size in on_gpus if size is not None), default=None)
        await asyncio.sleep(_POLL_S)


async def keep_trying(
    start: Callable[[], Awaitable[None]], role: Role, model: str, pool: AnyPool
) -> None:
    """Serve gives up for good on a pool whose first replicas all fail.

    That suits a new deployment with a fault of its own, but not a pool that is first needed much
    later, nor one that only has to wait for the hub.
    """
    while True:
        try:
            async with backing_off(role, model, pool_name()):
                return await start()
        except UserError as error:
            if pool.fewest_replicas and not isinstance(error.__cause__, HubOutageError):
                raise


def pool_name() -> str:
    return serve.get_replica_context().deployment


def _engine_fields(role: Role, model: str, pool: AnyPool) -> dict[str, Any]:
    if pool.node_share is not None:
        pool = pool.on_node(_this_machine())
    return replica_names(role, model) | pool.engine_sizes()


def replica_names(role: Role, model: str) -> dict[str, Any]:
    """Fields of `EngineSpec`."""
    context = serve.get_replica_context()
    return {
        "id": f"{role}-{context.replica_id.unique_id}",
        "router": router_name(),
        "pool": context.deployment,
        "model": model,
    }


def _this_machine() -> Machine:
    here = ray.get_runtime_context().get_node_id()
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    [offered] = [node["Resources"] for node in nodes if node["NodeID"] == here]
    cores = physical_cpus()
    return Machine(min(cores, int(offered.get("CPU", 0)) or cores), int(offered.get("GPU", 0)))


def check_gpus(pool: AnyPool, runtime: Runtime) -> None:
    """Ray may count GPUs that this node's llama.cpp cannot use."""
    machine = find_machine(runtime.gpus)
    machine.require_gpu()
    machine.check_split(pool.split_mode)


async def _engine_options(pool: AnyPool, runtime: Runtime) -> dict[str, Any]:
    if pool.gpus:
        await asyncio.to_thread(check_gpus, pool, runtime)
    options: dict[str, Any] = {"num_cpus": pool.cpus, "num_gpus": pool.reserved_gpus}
    if ray.util.get_current_placement_group() is None:  # which would keep the actor beside it
        options["scheduling_strategy"] = this_node()
    return options | environment_options()


def environment_options() -> dict[str, Any]:
    """A runtime environment slows the start, so it carries only what the node does not set."""
    unset = {k: v for k, v in ENGINE_ENVIRONMENT.items() if k not in os.environ}
    return {"runtime_env": {"env_vars": unset}} if unset else {}
