"""What a config would take of one machine, by the rules that its replicas size themselves by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from caravan.cluster.memory_policy import MemoryName
from caravan.cluster.specs import AdapterSpec, EngineSpec, Task
from caravan.cluster.status import Role
from caravan.config.pools import PoolConfig
from caravan.config.schema import Config
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.placement import (
    ModelPlacement,
    PoolPlacement,
    check_fit,
    place,
    replicas_while,
)
from caravan.errors import UserError
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.fitting import DRIVER_BYTES, Fit, Room, fit
from caravan.llama.kernels import choose_kernels
from caravan.llama.outline import CELL_PADDING
from caravan.terminal import size


@dataclass(frozen=True, kw_only=True)
class PoolPlan:
    """Sizes are for each replica."""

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


@dataclass(frozen=True)
class Plan:
    pools: list[PoolPlan]
    problems: list[str]
    warnings: list[str]


def make_plan(config: Config, cpus: int, room: Room) -> Plan:
    """`config` is one `with_local_files`, and `room` is the machine with nothing loaded."""
    without_row_split = next((c.device.backend for c in room.cards if not c.device.splits_rows), "")
    machine = Machine(cpus, len(room.cards), without_row_split=without_row_split)
    placements = place(config, machine)
    problems: list[str] = []
    warnings: list[str] = []
    try:
        check_fit(placements, machine)
    except UserError as error:
        problems.append(str(error))
    planned: dict[int, PoolPlan] = {}
    for model in placements:
        name = model.config.name
        try:
            for pool, role, found in _fit_pools(model, room):
                planned[id(pool)] = _pool_plan(name, role, pool, found)
                warnings += (f"a {role} of {name} {warning}" for warning in found.warnings)
                problems += (f"a {role} of {name} {shortage}" for shortage in _shortages(found))
        except (LoadError, OptionError) as error:
            problems.append(f"{name}: {error}")

    def host_bytes(grown: ModelPlacement) -> int:
        replicas = [p for _, p in replicas_while(grown, placements) if id(p) in planned]
        return sum(planned[id(pool)].host_bytes for pool in replicas)

    if (needed := max(map(host_bytes, placements))) > room.host_bytes:
        problems.append(
            f"the replicas need {size(needed)} of host memory, and {size(room.host_bytes)} is "
            "free: lower `replicas`, `kv_cells` or `ctx_size`, or choose a smaller quantisation"
        )
    return Plan(list(planned.values()), list(dict.fromkeys(problems)), warnings)


def _fit_pools(
    model: ModelPlacement, room: Room
) -> Iterator[tuple[PoolPlacement[PoolConfig], Role, Fit]]:
    """In the order in which the replicas size themselves: a draft gets what its targets leave."""
    task: Task = "generate" if model.config.task == "auto" else model.config.task

    def spec_of(pool: PoolPlacement[PoolConfig], **more: Any) -> EngineSpec:
        name, path = model.config.name, pool.config.model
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
        if beside := model.draft_beside(pool):
            spec = replace(spec, draft=spec_of(beside), draft_replicas=beside.replicas)
        found = fit(spec, task, "target", room_of(spec))
        left += [] if found.draft_bytes is None else [found.draft_bytes]
        yield pool, "target", found
    if model.draft:
        spec = spec_of(model.draft, gpu_bytes=min(left, default=None))
        yield model.draft, "draft", fit(spec, task, "draft", room_of(spec))


def _pool_plan(name: str, role: Role, pool: PoolPlacement[PoolConfig], found: Fit) -> PoolPlan:
    host, gpus = found.footprint
    unified = (use for gpu, use in zip(found.gpus, gpus, strict=True) if gpu.is_unified)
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
        host_bytes=sum(map(sum, (host, *unified))),
        memory=found.sizes.memory.name,
        mtp=bool(found.head),
        kernels=choose_kernels(pool.config.kernels or "auto").name,
        offload=found.offload,
    )


def _shortages(found: Fit) -> Iterator[str]:
    for use, has in zip(found.footprint.gpus, found.available_bytes, strict=True):
        if (needed := DRIVER_BYTES + sum(use)) > has:
            yield (
                f"needs {size(needed)} on a GPU where it has {size(has)}: raise `gpus`, lower "
                "`n_gpu_layers`, `kv_cells` or `ctx_size`, or choose a smaller quantisation"
            )
