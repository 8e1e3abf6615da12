"""What a config would take of one machine, by the rules that its replicas size themselves by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from caravan.cluster.specs import EngineSpec, Task
from caravan.cluster.status import Role
from caravan.config.pools import PoolConfig
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.placement import (
    ModelPlacement,
    PoolPlacement,
    check_fit,
    place,
    pools,
    replicas_while,
)
from caravan.errors import UserError
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.footprint import GPU_BUFFER_BYTES, Card, Room, card_shares
from caravan.llama.kernels import choose_kernels
from caravan.llama.model import Model
from caravan.llama.sizing import cell_bytes, choose_sizes, footprint_of
from caravan.terminal import size

_CELL_PADDING = 256  # llama.cpp rounds a cache up to this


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
    kernels: str


@dataclass(frozen=True)
class Plan:
    pools: list[PoolPlan]
    problems: list[str]


def make_plan(config: Config, cpus: int, room: Room) -> Plan:
    """`config` is one `with_local_files`, and `room` is the machine with nothing loaded."""
    machine = Machine(cpus, len(room.cards))
    placements = place(config, machine)
    problems: list[str] = []
    try:
        check_fit(placements, machine)
    except UserError as error:
        problems.append(str(error))
    planned: dict[int, PoolPlan] = {}
    for model in placements:
        for pool in pools([model]):
            try:
                planned[id(pool)] = _plan_pool(model, pool, room, problems)
            except (LoadError, OptionError) as error:
                problems.append(f"{model.config.name}: {error}")

    def host_bytes(grown: ModelPlacement) -> int:
        replicas = [p for _, p in replicas_while(grown, placements) if id(p) in planned]
        return sum(planned[id(pool)].host_bytes for pool in replicas)

    if (needed := max(map(host_bytes, placements))) > room.host_bytes:
        problems.append(
            f"the replicas need {size(needed)} of host memory, and {size(room.host_bytes)} is "
            "free: lower `replicas`, `kv_cells` or `ctx_size`, or choose a smaller quantisation"
        )
    return Plan(list(planned.values()), list(dict.fromkeys(problems)))


def _plan_pool(
    placed: ModelPlacement, pool: PoolPlacement[PoolConfig], room: Room, problems: list[str]
) -> PoolPlan:
    name, config = placed.config.name, pool.config
    role: Role = "draft" if pool is placed.draft else "target"
    task: Task = "generate" if placed.config.task == "auto" else placed.config.task
    ctx_size = config.ctx_size if isinstance(config, ModelConfig) else None
    spec = EngineSpec(
        id="", router="", model=name, path=config.model, ctx_size=ctx_size, **pool.engine_sizes()
    )
    # Ray may give it any of them, so these are the tightest.
    cards = sorted(room.cards)[: math.ceil(pool.gpus)]
    shares = card_shares(spec.model_options, cards)
    with Model(config.model, vocab_only=True) as model:
        footprint = footprint_of(spec, model)
        loaded = [
            Card(card.free_bytes - int(share * footprint.gpu_weight_bytes), card.total_bytes)
            for card, share in zip(cards, shares, strict=True)
        ]
        sizes = choose_sizes(spec, model, task, role == "draft", Room(room.host_bytes, loaded))
        cells = math.ceil(sizes.options["n_ctx"] / _CELL_PADDING) * _CELL_PADDING
        kv_bytes = cells * cell_bytes(spec, model)
        kv_bytes += sizes.parallel * model.state_bytes_per_sequence()
        weight_bytes = model.size_bytes
    gpu_kv_bytes = int(kv_bytes * footprint.gpu_cache_share)
    offloaded_bytes = footprint.gpu_weight_bytes + gpu_kv_bytes
    problems += (
        f"a {role} of {name} {shortage}: raise `gpus`, lower `n_gpu_layers`, `kv_cells` or "
        "`ctx_size`, or choose a smaller quantisation"
        for shortage in _shortages(offloaded_bytes, min(1.0, pool.gpus), cards, shares)
    )
    return PoolPlan(
        model=name,
        role=role,
        min_replicas=pool.fewest_replicas,
        max_replicas=pool.replicas,
        gpus=pool.gpus,
        threads=pool.threads,
        ctx_size=sizes.ctx_size,
        kv_cells=cells,
        parallel=sizes.parallel,
        weight_bytes=weight_bytes,
        kv_bytes=kv_bytes,
        gpu_bytes=offloaded_bytes + GPU_BUFFER_BYTES * sum(share > 0 for share in shares),
        host_bytes=footprint.host_weight_bytes + kv_bytes - gpu_kv_bytes,
        kernels=choose_kernels(config.kernels or "auto").name,
    )


def _shortages(
    offloaded_bytes: int, fraction: float, cards: list[Card], shares: list[float]
) -> Iterator[str]:
    for card, share in zip(cards, shares, strict=True):
        needed = int(share * offloaded_bytes) + GPU_BUFFER_BYTES
        if share and needed > (has := min(card.free_bytes, int(fraction * card.total_bytes))):
            yield f"needs {size(needed)} on a GPU where it has {size(has)}"
