"""Models that take turns get what they need, and not a share of the machine.

A share would be lost to the others while its model sleeps.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from caravan.cluster.routing.residency import Resources, total
from caravan.cluster.specs import EngineSpec
from caravan.config.pools import ReplicaSettings
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.gpu_shares import rounded_down
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.oversized import (
    as_asked,
    with_stages,
)
from caravan.deploy.placement.placement import AnyPool, C, ModelPlacement, PoolPlacement, pools
from caravan.errors import UserError

if TYPE_CHECKING:
    from caravan.deploy.placement.pool_plans import PoolPlan
    from caravan.llama.fitting import Card

_MOST_CELLS = 32_768  # unless `ctx_size` or `kv_cells` asks for more
_RAM_TIER_SHARE, _LARGEST_RAM_TIER_MB = 0.05, 1024
_PROCESS_BYTES = 250_000_000  # of a replica and its actor, beside llama.cpp's buffers
_LEAST_GPU = 0.1
_GPU_MARGIN = 1.04  # a replica fills its share only so far
_MOST_COMPARED, _MOST_SETS = 12, 20


def need_of(model: ModelPlacement) -> Resources:
    gpus = sum(
        pool.reserved_gpus * (pool.stages - pool.cpu_stages) * _counted(model, pool)
        for pool in pools([model])
    )
    return Resources(gpus, model.host_bytes or 0, 1)


def with_models(config: Config, models: Iterable[ModelConfig]) -> Config:
    """The config with the pinned ones of these models, and the first that may sleep.

    Models that sleep count as one, since they take turns in what the pinned ones leave.
    """
    models = list(models)
    first = next((model for model in models if model.sleeps), None)
    return config.model_copy(update={"models": [m for m in models if m is first or not m.sleeps]})


def place_in_turns(
    config: Config, hardware: Hardware, cards: "Sequence[Card] | None" = None
) -> list[ModelPlacement]:
    """Places a config that has been through `with_local_files`."""
    divisions = [(model, *hardware.division(model)) for model in config.models]
    models = [with_stages(model, shape) for model, _, shape in divisions]
    placements = _in_turns(config.model_copy(update={"models": models}), hardware, cards)
    return [as_asked(placed, *how) for placed, how in zip(placements, divisions, strict=True)]


def _in_turns(
    config: Config, hardware: Hardware, cards: "Sequence[Card] | None"
) -> list[ModelPlacement]:
    if sum(model.sleeps for model in config.models) < 2:
        return hardware.shares(config)
    cards = hardware.cards() if cards is None else cards
    shares = hardware.shares(with_models(config, config.models))
    placed = {p.config.name: measured(p, hardware, cards) for p in shares if not p.config.sleeps}
    left = hardware.capacity(config).less(total(map(need_of, placed.values())))
    return [
        placed.get(model.name) or by_need(model, config, hardware, cards, left)
        for model in config.models
    ]


def measured(model: ModelPlacement, hardware: Hardware, cards: "Sequence[Card]") -> ModelPlacement:
    """Adds `host_bytes` to a placement: the host memory that it takes, given its share."""
    from caravan.llama.sizing import ram_tier_bytes

    host_bytes = 0
    for pool, plan in _plans(model, hardware, cards, None):
        size = plan.host_bytes + pool.stages * _PROCESS_BYTES
        if isinstance(pool.config, ModelConfig) and pool.config.task == "generate":
            spec = EngineSpec(id="", router="", model="", path="", **pool.engine_sizes())
            usual = ram_tier_bytes(spec)
            size += usual if (mb := pool.config.ram_cache_mb) is None else mb << 20
        host_bytes += size * _counted(model, pool)
    return replace(model, host_bytes=host_bytes)


def by_need(
    model: ModelConfig, config: Config, hardware: Hardware, cards: "Sequence[Card]", left: Resources
) -> ModelPlacement:
    """`left` is what the pinned models leave. The sizes are fixed, so the need is exact."""
    offer = _largest_placement(model, config, hardware, left)
    plans = {id(pool): plan for pool, plan in _plans(offer, hardware, cards, _MOST_CELLS)}
    tier_mb = min(_LARGEST_RAM_TIER_MB, int(_RAM_TIER_SHARE * left.host_bytes) >> 20)
    sizes: list[int] = []

    def needed_gpus(pool: AnyPool) -> float:
        plan = plans[id(pool)]
        size = max((stage.device_bytes for stage in plan.stages), default=plan.gpu_bytes)
        share = _GPU_MARGIN * size / min(card.total_bytes for card in cards)
        return math.ceil(share * 1e3) / 1e3

    def fixed(pool: PoolPlacement[C]) -> PoolPlacement[C]:
        if (plan := plans.get(id(pool))) is None:
            return pool
        settings: dict[str, float] = {}
        if isinstance(pool.config, ReplicaSettings):
            settings |= {"kv_cells": plan.kv_cells, "parallel": plan.parallel}
        size, gpus = plan.host_bytes + pool.stages * _PROCESS_BYTES, pool.gpus
        if isinstance(pool.config, ModelConfig) and pool.config.task == "generate":
            mb = tier_mb if pool.config.ram_cache_mb is None else pool.config.ram_cache_mb
            settings["ram_cache_mb"], size = mb, size + (mb << 20)
        if gpus and pool.config.gpus is None:
            gpus = min(_most_gpus(offer, pool, needed_gpus), needed_gpus(pool))
        sizes.append(size * _counted(offer, pool))
        own = pool.config.model_copy(update=settings | {"gpus": gpus})
        reserved_bytes = 0 if hardware.alone else min(size, int(left.host_bytes))
        return replace(pool, config=own, gpus=gpus, reserved_bytes=reserved_bytes)

    targets, draft = [*map(fixed, offer.targets)], offer.draft and fixed(offer.draft)
    encoder = offer.encoder and fixed(offer.encoder)
    return ModelPlacement(model, targets, draft, sum(sizes), by_need=True, encoder=encoder)


def _largest_placement(
    model: ModelConfig, config: Config, hardware: Hardware, left: Resources
) -> ModelPlacement:
    """The model with all that the pinned ones leave, which `by_need` then cuts down."""
    counted = model.model_copy(update={"replicas": model.replicas or 1})
    [alone] = hardware.shares(with_models(config, [counted]))
    host_scale = 1.0 if hardware.can_grow else min(1.0, left.host_bytes / hardware.host_bytes)
    gpu_scale = 1.0 if hardware.can_grow else min(1.0, left.gpus) * (left.gpus >= _LEAST_GPU)

    def offered(pool: PoolPlacement[C]) -> PoolPlacement[C]:
        gpus = pool.config.gpus or math.floor(pool.gpus * gpu_scale * 1e4) / 1e4
        if pool.stages > 1 and not (pool.config.gpus or pool.per_node or hardware.can_grow):
            gpus = min(gpus, rounded_down(left.gpus / pool.stages))
        if pool.config.needs_gpu and not gpus:
            raise UserError(f"{model.name} needs a GPU, but none is left for it")
        share = pool.memory_share * host_scale
        node_share = None if hardware.alone else 1 / max(1, pool.replicas)
        return replace(
            pool, cpus=0, gpus=gpus, spread_gpus=0, memory_share=share, node_share=node_share
        )

    return ModelPlacement(
        counted,
        [*map(offered, alone.targets)],
        alone.draft and offered(alone.draft),
        encoder=alone.encoder and offered(alone.encoder),
    )


def _most_gpus(
    offer: ModelPlacement, pool: AnyPool, needed_gpus: Callable[[AnyPool], float]
) -> float:
    """Encoders beside a target get what they need, and it has the rest of both shares."""
    most, encoder = pool.gpus + _lent_by_draft(offer, pool), offer.encoder
    for target in offer.targets:
        if encoder and offer.encoder_beside(target) and target.config.gpus is None:
            if pool is encoder:
                return 1.0
            if pool is target:
                over = (encoder.gpus - needed_gpus(encoder)) * encoder.replicas
                return max(0.001, rounded_down(most + over))
    return most


def running_together(placements: list[ModelPlacement], capacity: Resources) -> list[list[str]]:
    """The largest sets of sleeping models that fit beside the pinned ones."""
    left = capacity.less(total(need_of(p) for p in placements if not p.config.sleeps))
    needs = {p.config.name: need_of(p) for p in placements if p.config.sleeps}
    found: list[list[str]] = []
    for size in range(len(needs) if 2 <= len(needs) <= _MOST_COMPARED else 0, 0, -1):
        for names in combinations(needs, size):
            fits = size == 1 or total(needs[name] for name in names).fits_in(left)
            if fits and not any(set(names) <= set(larger) for larger in found):
                found.append(list(names))
    return found[:_MOST_SETS]


def _counted(model: ModelPlacement, pool: AnyPool) -> int:
    return max(1, pool.fewest_replicas) if model.config.sleeps else pool.fewest_replicas


def _lent_by_draft(model: ModelPlacement, pool: AnyPool) -> float:
    """A target that needs more of a card than its share takes it from its draft's."""
    beside = next((model.draft_beside(target) for target in model.targets if target is pool), None)
    return beside.gpus if beside else 0.0


def _plans(
    model: ModelPlacement, hardware: Hardware, cards: "Sequence[Card]", most_cells: int | None
) -> "list[tuple[AnyPool, PoolPlan]]":
    """Each pool's plan. Empty if its files or its GPUs' sizes are not known on this machine."""
    from caravan.deploy.placement.pool_plans import encoder_plan, fit_pools, pool_plan
    from caravan.llama.errors import LoadError, OptionError
    from caravan.llama.fitting import Room

    paths = [model.config.model, *([model.draft.config.model] if model.draft else [])]
    paths += [model.config.projector or ""] if model.encoder else []
    if not all(map(os.path.isfile, paths)) or (not cards and any(p.gpus for p in pools([model]))):
        return []
    if any(pool.stages > 1 and pool.per_node and pool.gpus for pool in model.targets):
        return []  # other machines' devices will hold a part, so this one's say nothing
    name, room = model.config.name, Room(hardware.host_bytes, cards)
    try:
        fitted = fit_pools(model, room, most_cells)
        plans: list[tuple[AnyPool, PoolPlan]]
        plans = [(one.pool, pool_plan(name, one)) for one in fitted]
        if model.encoder and (projector := model.config.projector):
            plans.append((model.encoder, encoder_plan(name, projector, model.encoder, room)))
        return plans
    except (LoadError, OptionError) as error:
        raise UserError(f"{name}: {error}") from None
