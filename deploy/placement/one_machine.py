"""Turns the sizes that a config leaves open into numbers, from what one machine has."""

import math
from dataclasses import replace
from typing import TypeVar

from caravan.config.pools import EncoderConfig, PoolSettings, ScalingConfig
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.gpu_shares import (
    Counted,
    fit,
    gpus_kept_back,
    rounded_down,
    share_out,
    spreading_share,
)
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.placement import (
    HELPER_MEMORY_WEIGHT,
    AnyPool,
    EncoderPool,
    ModelPlacement,
    PoolPlacement,
    TargetPool,
    pools,
    stages_of,
)
from caravan.errors import UserError

H = TypeVar("H", bound=PoolSettings)


def place(config: Config, machine: Machine) -> list[ModelPlacement]:
    return spread(divide_machine(config, machine), machine.gpus)


def spread(placements: list[ModelPlacement], gpus: int) -> list[ModelPlacement]:
    """Ray puts a fraction on the fullest card that has room, so this leaves less room.

    It is for GPUs that cannot leave the cluster: the replicas would not fit on fewer.
    """
    targets = [pool for model in placements for pool in model.targets]
    shares = [pool.gpus for pool in targets for _ in range(pool.replicas * pool.stages)]
    helpers = sum(model.helper_gpus for model in placements)
    if not (share := spreading_share(shares, helpers, gpus)):
        return placements

    def widened(pool: TargetPool) -> TargetPool:
        return replace(pool, spread_gpus=share) if pool.gpus and not pool.per_node else pool

    return [replace(model, targets=list(map(widened, model.targets))) for model in placements]


def divide_machine(config: Config, machine: Machine) -> list[ModelPlacement]:
    targets, helpers = count_replicas(config, machine.gpus)
    shares = share_out(machine.gpus, targets, helpers)
    reserving = targets + [(pool, n) for pool, n in helpers if isinstance(pool, EncoderConfig)]
    free_cpus = max(0, machine.cpus - sum((pool.threads or 0) * n for pool, n in reserving))
    cpus_each = free_cpus / max(1, sum(n for pool, n in targets if pool.threads is None))
    weights = sum(n for _, n in targets) + HELPER_MEMORY_WEIGHT * sum(n for _, n in helpers)
    counts = (n for _, n in targets)

    def place_target(pool: ModelConfig) -> TargetPool:
        threads = pool.threads or max(1, int(cpus_each))
        return PoolPlacement(
            config=pool,
            replicas=next(counts) // stages_of(pool),
            threads=threads,
            cpus=pool.threads or rounded_down(min(threads, cpus_each)),
            gpus=shares.target if pool.gpus is None else pool.gpus,
            memory_share=1 / weights,
            scaling=pool.scaling,
        )

    def place_helper(pool: H, placed: list[TargetPool]) -> PoolPlacement[H]:
        default_gpus = shares.of_helper(pool) if placed[0].gpus or pool.needs_gpu else 0.0
        return PoolPlacement(
            config=pool,
            replicas=pool.most_replicas or 1,
            # A target waits while its draft is made, so the draft runs on the target's cores.
            threads=pool.threads or placed[0].threads,
            cpus=0,
            gpus=default_gpus if pool.gpus is None else pool.gpus,
            memory_share=HELPER_MEMORY_WEIGHT / weights,
            scaling=pool.scaling if pool.replicas else _scaling_with_targets(placed),
        )

    def place_encoder(own: EncoderConfig, placed: list[TargetPool]) -> EncoderPool:
        if not own.label_selector:  # nobody may have asked for it, so it keeps to its model's nodes
            own = own.model_copy(update={"node_labels": placed[0].config.label_selector})
        pool = replace(place_helper(own, placed), cpus=own.threads or 0)
        if asleep := _scaling_with_targets(placed):
            scaling = own.scaling or asleep
            delay_s = min(scaling.down_delay_s, asleep.down_delay_s)  # it never outlasts its model
            limits = {"min": 0, "max": pool.replicas, "down_delay_s": delay_s}
            return replace(pool, scaling=scaling.model_copy(update=limits))
        return pool

    placements = []
    for model in config.models:
        placed = [place_target(pool) for pool in model.target_pools()]
        draft = place_helper(model.draft, placed) if model.draft else None
        encoder = place_encoder(own, placed) if (own := model.encoder_pool) else None
        placements.append(ModelPlacement(model, placed, draft, encoder=encoder))
    return placements


def check_fit(placements: list[ModelPlacement], machine: Machine) -> None:
    """Refuses what does not fit on a lone machine, where a replica would wait for ever."""
    for model in placements:
        for pool in pools([model]):
            if pool.gpus or pool.config.needs_gpu:
                machine.require_gpu()
                if not pool.gpus:
                    raise UserError(f"{model.config.name} needs a GPU, but none is left for it")
                machine.check_split(pool.split_mode)
    for grown in placements:  # models that scale may take turns on a GPU
        replicas = replicas_while(grown, placements)
        shares = [pool.gpus for _, pool in replicas for _ in range(pool.stages)]
        if not fit(shares, machine.gpus):
            raise UserError(
                f"the replicas ask for {round(sum(shares), 4):g} GPUs, which do not fit on this "
                f"machine's {machine.gpus}: lower `replicas` or `gpus`"
            )
    for model in placements:
        if any(pool.config.label_selector for pool in pools([model])):
            raise UserError(
                f"{model.config.name} chooses nodes by node_labels or accelerator_type, "
                "which needs a cluster: add --cluster or --address"
            )


def replicas_while(
    grown: ModelPlacement, placements: list[ModelPlacement]
) -> list[tuple[ModelPlacement, AnyPool]]:
    """Every replica, when one model has its most and the others their fewest."""
    return [
        (model, pool)
        for model in placements
        for pool in pools([model])
        for _ in range(pool.replicas if model is grown else pool.fewest_replicas)
    ]


def count_replicas(config: Config, gpus: int) -> tuple[Counted, Counted]:
    """The pools of targets and of their helpers, each with the most replicas that it has.

    A line counts once for each of its stages.
    """
    targets = [pool for model in config.models for pool in model.target_pools()]
    others = (pool for model in config.models for pool in (model.draft, model.encoder_pool))
    helpers: Counted = [(pool, pool.most_replicas or 1) for pool in others if pool]
    counted: Counted = [(p, n * stages_of(p)) for p in targets if (n := p.most_replicas)]
    gpus -= gpus_kept_back(counted, helpers)
    sharers = sum(not pool.replicas and pool.gpus != 0 for pool in targets)

    def by_machine(pool: ModelConfig) -> int:
        each = math.ceil(pool.gpus or 1) * stages_of(pool)
        return 1 if pool.gpus == 0 else max(1, gpus // each // sharers)

    return [(p, (p.most_replicas or by_machine(p)) * stages_of(p)) for p in targets], helpers


def _scaling_with_targets(targets: list[TargetPool]) -> ScalingConfig | None:
    """A helper would keep a part of the device that its idle model has freed."""
    scaling = targets[0].scaling
    if scaling is None or any(pool.fewest_replicas for pool in targets):
        return None
    return scaling.model_copy(update={"max": 1})
