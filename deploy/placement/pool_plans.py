"""What each pool of a model would take, by the rules that its replicas size themselves by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from caravan.cluster.memory_policy import MemoryName
from caravan.cluster.specs import AdapterSpec, EngineSpec, Task
from caravan.cluster.status import Role
from caravan.config.pools import PoolConfig
from caravan.deploy.placement.encoders import encoder_bytes, encoder_room
from caravan.deploy.placement.line_plans import StagePlan, fit_line
from caravan.deploy.placement.placement import EncoderPool, ModelPlacement, PoolPlacement
from caravan.llama.fitting import DRIVER_BYTES, Fit, Room, fit
from caravan.llama.kernels import choose_kernels
from caravan.llama.outline import CELL_PADDING
from caravan.llama.projector_file import read_projector


@dataclass(frozen=True, kw_only=True)
class PoolPlan:
    """Sizes are for each replica. An encoder has no context, and so those sizes are 0.

    A line's sizes are its stages' together, but `gpus` and `threads` are for each stage.
    """

    model: str
    role: Role
    min_replicas: int
    max_replicas: int
    gpus: float
    threads: int
    ctx_size: int
    kv_cells: int
    parallel: int
    weight_bytes: int
    kv_bytes: int
    gpu_bytes: int  # weights, cache and buffers, on all of its cards together
    host_bytes: int
    memory: MemoryName
    mtp: bool  # whether it drafts with its model's own head
    kernels: str
    offload: str  # what is left on the host for want of room on the GPU, in words
    modalities: tuple[str, ...] = ()  # what an encoder takes
    prefills_only: bool = False
    stages: tuple[StagePlan, ...] = ()  # none for a whole replica


class FittedPool(NamedTuple):
    pool: PoolPlacement[PoolConfig]
    role: Role
    fit: Fit
    stages: tuple[StagePlan, ...] = ()


def fit_pools(
    model: ModelPlacement, room: Room, most_cells: int | None = None
) -> Iterator[FittedPool]:
    """In the order in which the replicas size themselves: a draft gets what its targets leave."""
    task: Task = "generate" if model.config.task == "auto" else model.config.task

    def spec_of(pool: PoolPlacement[PoolConfig], **more: Any) -> EngineSpec:
        name, path = model.config.name, pool.config.model
        more["most_cells"] = most_cells
        return EngineSpec(id="", router="", model=name, path=path, **pool.engine_sizes(), **more)

    def room_of(spec: EngineSpec) -> Room:
        # Ray may give it any of them, so these are the tightest.
        cards = sorted(room.cards, key=lambda card: card.free_bytes)[: math.ceil(spec.gpus)]
        return Room(int(spec.memory_share * room.host_bytes), () if spec.gpu_bytes == 0 else cards)

    left: list[int] = []
    for pool in model.targets:
        config = pool.config
        spec = spec_of(
            pool,
            ctx_size=config.ctx_size,
            speculation=config.speculation,
            drafter=config.drafter,
            adapters=tuple(AdapterSpec(a.name, a.model) for a in config.adapters),
            has_draft_pool=config.draft is not None,
        )
        if pool.stages > 1:
            found, stages = fit_line(pool, spec, room)
            yield FittedPool(pool, "target", found, tuple(stages))
            continue
        if beside := model.draft_beside(pool):
            spec = replace(spec, draft=spec_of(beside), draft_replicas=beside.replicas)
        if (encoders := model.encoder_beside(pool)) and (projector := config.projector):
            spec = replace(spec, encoders=encoder_room(projector, encoders, pool))
        found = fit(spec, task, "target", room_of(spec))
        left += [] if found.draft_bytes is None else [found.draft_bytes]
        yield FittedPool(pool, "target", found)
    if model.draft:
        spec = spec_of(model.draft, gpu_bytes=min(left, default=None))
        yield FittedPool(model.draft, "draft", fit(spec, task, "draft", room_of(spec)))


def pool_plan(name: str, fitted: FittedPool) -> PoolPlan:
    pool, role, found, stages = fitted
    host, gpus = found.footprint
    unified = (use for gpu, use in zip(found.gpus, gpus, strict=True) if gpu.is_unified)
    host_bytes = sum(map(sum, (host, *unified))) + (pool.stages - 1) * host.buffer_bytes
    return PoolPlan(
        model=name,
        role=role,
        min_replicas=pool.fewest_replicas,
        max_replicas=pool.replicas,
        gpus=pool.gpus,
        threads=pool.threads,
        ctx_size=found.sizes.ctx_size,
        kv_cells=math.ceil(found.sizes.options["n_ctx"] / CELL_PADDING) * CELL_PADDING,
        parallel=found.sizes.parallel,
        weight_bytes=found.weight_bytes,
        kv_bytes=sum(use.cache_bytes for use in (host, *gpus)),
        gpu_bytes=sum(DRIVER_BYTES + sum(use) for use in gpus),
        host_bytes=host_bytes,
        memory=found.sizes.memory.name,
        mtp=bool(found.head),
        kernels=choose_kernels(pool.config.kernels or "auto").name,
        offload=found.offload,
        prefills_only=pool.prefills_only,
        stages=stages,
    )


def encoder_plan(name: str, projector: str, pool: EncoderPool, room: Room) -> PoolPlan:
    file, size_bytes = read_projector(Path(projector)), encoder_bytes(projector, pool)
    host_bytes = 0 if pool.gpus else size_bytes
    if pool.gpus and any(card.device.is_unified for card in room.cards):
        host_bytes = size_bytes - DRIVER_BYTES
    return PoolPlan(
        model=name,
        role="encoder",
        min_replicas=pool.fewest_replicas,
        max_replicas=pool.replicas,
        gpus=pool.gpus,
        threads=pool.threads,
        ctx_size=0,
        kv_cells=0,
        parallel=1,
        weight_bytes=file.size_bytes,
        kv_bytes=0,
        gpu_bytes=size_bytes if pool.gpus else 0,
        host_bytes=host_bytes + (pool.config.cache_mb << 20),
        memory="attention",
        mtp=False,
        kernels="",
        offload="",
        modalities=tuple(sorted(file.modalities)),
    )
