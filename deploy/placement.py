"""Turns the sizes that a config leaves open into numbers, from what the machine has."""

import math
from dataclasses import dataclass

from caravan.deploy.config import Config, ModelConfig, PoolConfig
from caravan.deploy.errors import UserError
from caravan.deploy.machine import Machine

# How long OpenMP's threads spin before they sleep: across llama.cpp's barriers, but not across the
# gap between steps, when a draft actor or the ingress wants the core. Read when llama.cpp loads.
ENGINE_ENVIRONMENT = {"GOMP_SPINCOUNT": "50000"}

# All drafts together fit beside any one target, so no order of packing can strand a replica.
_DRAFTS_GPU_SHARE = 0.2
_DRAFT_MEMORY_WEIGHT = 0.25  # of a target's


@dataclass(frozen=True, kw_only=True)
class PoolPlacement:
    """How many replicas a pool has, and what each one gets."""

    replicas: int
    threads: int
    cpus: float  # reserved in Ray
    gpus: float
    memory_share: float


@dataclass(frozen=True)
class ModelPlacement:
    config: ModelConfig
    target: PoolPlacement
    draft: PoolPlacement | None


def place(config: Config, machine: Machine) -> list[ModelPlacement]:
    models = config.models
    targets = [(model, _target_replicas(model, len(models), machine)) for model in models]
    drafts = [(model.draft, model.draft.replicas or 1) for model in models if model.draft]

    free_gpus = machine.gpus - math.ceil(sum((p.gpus or 0) * n for p, n in targets + drafts))
    open_targets = sum(n for pool, n in targets if pool.gpus is None)
    open_drafts = sum(n for pool, n in drafts if pool.gpus is None)
    target_gpus = draft_gpus = 0.0
    if free_gpus > 0:
        for_drafts = _DRAFTS_GPU_SHARE if open_drafts else 0.0
        target_gpus = _rounded_down((1 - for_drafts) / max(1, math.ceil(open_targets / free_gpus)))
        draft_gpus = _rounded_down(for_drafts / max(1, open_drafts))

    free_cpus = max(0, machine.cpus - sum((model.threads or 0) * n for model, n in targets))
    cpus_each = free_cpus / max(1, sum(n for model, n in targets if model.threads is None))
    weights = sum(n for _, n in targets) + _DRAFT_MEMORY_WEIGHT * sum(n for _, n in drafts)

    placements = []
    for model, replicas in targets:
        threads = model.threads or max(1, int(cpus_each))
        target = PoolPlacement(
            replicas=replicas,
            threads=threads,
            cpus=model.threads or _rounded_down(min(threads, cpus_each)),
            gpus=_gpus(model, target_gpus),
            memory_share=1 / weights,
        )
        draft = None
        if model.draft:
            draft = PoolPlacement(
                replicas=model.draft.replicas or 1,
                # A target waits while its draft is made, so the draft runs on the target's cores.
                threads=model.draft.threads or threads,
                cpus=0,
                gpus=_gpus(model.draft, draft_gpus if target.gpus else 0.0),
                memory_share=_DRAFT_MEMORY_WEIGHT / weights,
            )
        placements.append(ModelPlacement(model, target, draft))
    return placements


def pools(placements: list[ModelPlacement]) -> list[PoolPlacement]:
    return [pool for model in placements for pool in (model.target, model.draft) if pool]


def check_fit(placements: list[ModelPlacement], machine: Machine) -> None:
    """For a cluster of this machine alone, where a replica with no room would wait for ever."""
    for model in placements:
        for config, pool in ((model.config, model.target), (model.config.draft, model.draft)):
            if config and pool and (pool.gpus or config.n_gpu_layers):
                machine.require_gpu()
                if not pool.gpus:
                    raise UserError(f"{model.config.name} sets n_gpu_layers, but has no GPU left")
    wanted = round(sum(pool.gpus * pool.replicas for pool in pools(placements)), 4)
    room = [1.0] * machine.gpus
    shares = [pool.gpus for pool in pools(placements) for _ in range(pool.replicas) if pool.gpus]
    for share in sorted(shares, reverse=True):
        for _ in range(math.ceil(share)):
            card = next((i for i, left in enumerate(room) if left >= min(share, 1) - 1e-6), None)
            if card is None:
                raise UserError(
                    f"the replicas ask for {wanted:g} GPUs, which do not fit on this machine's "
                    f"{machine.gpus}: lower `replicas` or `gpus`"
                )
            room[card] -= min(share, 1)


def _target_replicas(model: ModelConfig, model_count: int, machine: Machine) -> int:
    if model.replicas or model.gpus == 0:
        return model.replicas or 1
    return max(1, machine.gpus // math.ceil(model.gpus or 1) // model_count)


def _gpus(pool: PoolConfig, default: float) -> float:
    return default if pool.gpus is None else pool.gpus


def _rounded_down(share: float) -> float:
    """Ray counts resources in ten-thousandths."""
    return math.floor(share * 10_000 + 1e-6) / 10_000
