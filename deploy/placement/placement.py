"""Turns the sizes that a config leaves open into numbers, from what the machine has."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from caravan.cluster.stages.division import LayerTable
from caravan.cluster.status import Role
from caravan.config.pools import (
    EncoderConfig,
    PoolConfig,
    PoolSettings,
    ReplicaSettings,
    ScalingConfig,
)
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.gpu_shares import (
    ALONE_ON_A_CARD,
    Counted,
    fit,
    rounded_down,
    share_out,
    spoken_for,
    spreading_share,
)
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.per_node import PerNodeReplicas
from caravan.errors import UserError

C = TypeVar("C", bound=PoolSettings, covariant=True)
H = TypeVar("H", bound=PoolSettings)

ENGINE_ENVIRONMENT = {
    # How long OpenMP's threads spin before they sleep: across llama.cpp's barriers, but not across
    # the gap between steps, when a draft actor or the ingress wants the core.
    "GOMP_SPINCOUNT": "50000",
    # Huge pages for repacked weights and the KV cache, where Linux gives them only on request.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

_HELPER_MEMORY_WEIGHT = 0.25  # of a target's


@dataclass(frozen=True, kw_only=True)
class PoolPlacement(Generic[C]):
    """How many replicas a pool has, and what each one gets, or each of its stages."""

    config: C
    replicas: int  # the most, on the machine that it was placed for
    threads: int
    cpus: float  # reserved in Ray
    gpus: float
    memory_share: float
    scaling: ScalingConfig | None = None
    per_node: PerNodeReplicas | None = None
    # Where nodes differ: its part of a machine's cores, or of those that go with one GPU.
    node_share: float | None = None
    spread_gpus: float = 0.0  # more than `gpus`, where that keeps Ray from crowding one card
    reserved_bytes: int = 0  # of a node's memory, in Ray
    # For lines on a cluster, where devices mix: a stage's part of a GPU, or of a machine with none.
    gpu_share: float = 1.0
    cpu_share: float = 1.0
    cpu_stages: int = 0  # those for which the cluster had no GPU, when it was placed

    @property
    def stages(self) -> int:
        return _stages(self.config)

    @property
    def prefills_only(self) -> bool:
        return isinstance(self.config, ModelConfig) and self.config.prefills_only

    @property
    def reserved_gpus(self) -> float:
        return max(self.gpus, self.spread_gpus)

    @property
    def fewest_replicas(self) -> int:
        return self.scaling.min if self.scaling else self.replicas

    @property
    def one_per_machine(self) -> bool:
        return self.per_node is not None and not self.gpus

    @property
    def needs_spreading(self) -> bool:
        """Targets on a cluster that reserve no device, so that nothing else keeps them apart."""
        several = isinstance(self.config, ModelConfig) and self.replicas > 1
        return several and self.node_share is not None and not (self.cpus or self.gpus)

    @property
    def split_mode(self) -> str | None:
        return self.config.split_mode if isinstance(self.config, ReplicaSettings) else None

    def engine_sizes(self) -> dict[str, Any]:
        """Fields of `EngineSpec`."""
        sizes = {"threads": self.threads, "gpus": self.gpus, "memory_share": self.memory_share}
        if not isinstance(self.config, ReplicaSettings):
            return sizes
        on_cpu = {} if self.gpus else {"n_gpu_layers": 0}
        return sizes | {
            "kv_cells": self.config.kv_cells,
            "parallel": self.config.parallel,
            "model_options": self.config.llama_model_options | on_cpu,
            "context_options": self.config.context,
        }

    def on_node(self, node: Machine) -> Self:
        if self.node_share is None:
            return self
        share = min(1.0, self.node_share / (max(1, node.gpus) if self.gpus else 1))
        threads = self.config.threads or max(1, int(node.cpus * share + 1e-6))
        weight = 1.0 if isinstance(self.config, ModelConfig) else _HELPER_MEMORY_WEIGHT
        return replace(self, threads=threads, memory_share=share * weight)


AnyPool = PoolPlacement[PoolSettings]
TargetPool = PoolPlacement[ModelConfig]
EncoderPool = PoolPlacement[EncoderConfig]


@dataclass(frozen=True)
class ModelPlacement:
    config: ModelConfig
    targets: list[TargetPool]
    draft: PoolPlacement[PoolConfig] | None
    host_bytes: int | None = None  # for its fewest replicas, or one in each pool; once measured
    by_need: bool = False  # it has what it needs, and not a share of the machine
    encoder: EncoderPool | None = None
    oversized: LayerTable | None = None  # if its stages are chosen as machines come and go

    @property
    def roles(self) -> list[tuple[Role, AnyPool]]:
        found: list[tuple[Role, AnyPool | None]] = [("target", pool) for pool in self.targets]
        found += [("draft", self.draft), ("encoder", self.encoder)]
        return [(role, pool) for role, pool in found if pool]

    @property
    def helper_gpus(self) -> float:
        return sum(pool.gpus * pool.replicas for pool in (self.draft, self.encoder) if pool)

    def encoder_beside(self, pool: TargetPool) -> EncoderPool | None:
        """The encoders, if these targets leave them what they need, whatever their share."""
        encoder = self.encoder
        if encoder is None or not (0 < pool.gpus < 1 and 0 < encoder.gpus < 1) or pool.stages > 1:
            return None
        together = pool.config.label_selector == encoder.config.label_selector
        return encoder if together and encoder.config.gpus is None else None

    def draft_beside(self, pool: TargetPool) -> PoolPlacement[PoolConfig] | None:
        """The draft, if these targets choose how a card is divided between the two.

        The draft then waits for a target's word, so it must not be wanted while they sleep.
        """
        draft = self.draft
        if draft is None or not (pool.gpus and draft.gpus) or pool.stages > 1:
            return None
        left_open = pool.config.gpus is None and draft.config.gpus is None
        together = pool.config.label_selector == draft.config.label_selector
        in_step = pool.fewest_replicas or (len(self.targets) == 1 and not draft.fewest_replicas)
        return draft if left_open and together and in_step else None


def place(config: Config, machine: Machine) -> list[ModelPlacement]:
    return spread(_place(config, machine), machine.gpus)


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


def _place(config: Config, machine: Machine) -> list[ModelPlacement]:
    targets, helpers = _count(config, machine.gpus)
    shares = share_out(machine.gpus, targets, helpers)
    reserving = targets + [(pool, n) for pool, n in helpers if isinstance(pool, EncoderConfig)]
    free_cpus = max(0, machine.cpus - sum((pool.threads or 0) * n for pool, n in reserving))
    cpus_each = free_cpus / max(1, sum(n for pool, n in targets if pool.threads is None))
    weights = sum(n for _, n in targets) + _HELPER_MEMORY_WEIGHT * sum(n for _, n in helpers)
    counts = (n for _, n in targets)

    def place_target(pool: ModelConfig) -> TargetPool:
        threads = pool.threads or max(1, int(cpus_each))
        return PoolPlacement(
            config=pool,
            replicas=next(counts) // _stages(pool),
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
            memory_share=_HELPER_MEMORY_WEIGHT / weights,
            scaling=pool.scaling if pool.replicas else _with_targets(placed),
        )

    def place_encoder(own: EncoderConfig, placed: list[TargetPool]) -> EncoderPool:
        if not own.label_selector:  # nobody may have asked for it, so it keeps to its model's nodes
            own = own.model_copy(update={"node_labels": placed[0].config.label_selector})
        pool = replace(place_helper(own, placed), cpus=own.threads or 0)
        if asleep := _with_targets(placed):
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


def place_on_cluster(config: Config, machine: Machine) -> list[ModelPlacement]:
    """For nodes that differ, and come and go. `machine` has the GPUs that are there so far."""
    here = _place(config, machine)
    cluster = _ClusterShares(config, machine, here)
    placements = []
    for model in here:
        targets = [found for pool in model.targets for found in cluster.target_pools(pool)]
        draft = model.draft and cluster.helper_pool(model.draft, targets[0].node_share)
        encoder = model.encoder and cluster.helper_pool(model.encoder, targets[0].node_share)
        placements.append(ModelPlacement(model.config, targets, draft, encoder=encoder))
    return placements


class _ClusterShares:
    """Turns pools that were placed on one machine into pools that follow a cluster's nodes."""

    def __init__(self, config: Config, machine: Machine, here: list[ModelPlacement]) -> None:
        self._machine = machine
        targets, helpers = _count(config, machine.gpus)
        self._reserved_gpus = spoken_for(
            [(pool, n) for pool, n in targets if pool.replicas], helpers
        )
        if not machine.gpus:
            helpers = [(pool, n) for pool, n in helpers if pool.needs_gpu]
        self._shares = share_out(machine.gpus or self._reserved_gpus + 1, targets, helpers)
        # What the only pool of targets has of a card, however few cards have joined so far.
        is_lone = len(targets) == 1
        self._lone_share = share_out(1, [(targets[0][0], 1)], helpers).target if is_lone else 0.0
        per_node = [pool for model in here for pool in model.targets if not pool.config.replicas]
        self._pools_on_gpus = sum(map(self._may_use_gpu, per_node))
        alone = self._pools_on_gpus == 1 and not self._reserved_gpus
        beside = sum(model.helper_gpus for model in here)
        self._own_card = ALONE_ON_A_CARD if alone and beside + ALONE_ON_A_CARD <= 1 else 0.0
        lines = [pool for model in here for pool in model.targets if pool.stages > 1]
        following = per_node + [pool for pool in lines if pool.config.replicas]
        self._pools_on_cpus = sum(not pool.config.needs_gpu for pool in following)

    def target_pools(self, pool: TargetPool) -> list[TargetPool]:
        """Without a number of replicas it may become two: one for GPUs, and one for CPUs."""
        own = pool.config
        if pool.stages > 1:
            return [self._lines(pool)]
        if own.replicas:
            return [_on_gpu(pool, self._shares.target) if pool.gpus or own.needs_gpu else pool]
        rule = PerNodeReplicas(
            labels=own.label_selector,
            has_cpu_fallback=self._may_use_gpu(pool) and not own.needs_gpu,
            counts_unlabelled_gpus=self._machine.gpu_build or own.needs_gpu,
        )
        found = [self._one_per_gpu(pool, rule)] if self._may_use_gpu(pool) else []
        if not own.needs_gpu:
            on_cpu = replace(pool, gpus=0, cpus=0, node_share=1 / self._pools_on_cpus)
            found.append(replace(on_cpu, replicas=0 if pool.gpus else 1, per_node=rule))
        return sorted(found, key=lambda pool: not pool.replicas)

    def _lines(self, pool: TargetPool) -> TargetPool:
        """One pool, whose stages take GPUs and CPUs as they come."""
        own, rule = pool.config, PerNodeReplicas.for_lines(pool.config, self._machine.gpu_build)
        if not self._may_use_gpu(pool):
            rule = replace(rule, gpus=0)
        elif not own.replicas:
            per_gpu = (1 if own.gpus else self._shares.targets_per_gpu) / self._pools_on_gpus
            rule = replace(rule, reserved_gpus=self._reserved_gpus, per_gpu=per_gpu)
        gpu_share = own.gpus or self._lone_share or pool.gpus or self._shares.target or 1.0
        cpu_share = 1 / max(1, self._pools_on_cpus)
        gpus = gpu_share if pool.gpus or own.needs_gpu else 0.0
        lines = replace(
            pool,
            cpus=0,
            gpus=gpus,
            spread_gpus=ALONE_ON_A_CARD if gpus and self._lone_share > 0.5 else 0.0,
            per_node=rule,
            node_share=gpus or cpu_share,
            gpu_share=gpu_share,
            cpu_share=cpu_share,
            cpu_stages=0 if own.needs_gpu else max(0, pool.stages - self._machine.gpus),
        )
        return lines.on_node(self._machine)

    def helper_pool(self, pool: PoolPlacement[C], targets_share: float | None) -> PoolPlacement[C]:
        if pool.gpus or pool.config.needs_gpu:
            return _on_gpu(pool, self._shares.of_helper(pool.config), targets_share)
        return replace(pool, node_share=min(1.0, targets_share)) if targets_share else pool

    def _may_use_gpu(self, pool: TargetPool) -> bool:
        """Not if other pools take all that there are: it would wait, though it asked for none."""
        undecided = pool.config.gpus is None and not self._machine.gpus
        return bool(pool.gpus or pool.config.needs_gpu or undecided)

    def _one_per_gpu(self, pool: TargetPool, rule: PerNodeReplicas) -> TargetPool:
        own = pool.config
        per_gpu = (1 if own.gpus else self._shares.targets_per_gpu) / self._pools_on_gpus
        gpus = math.ceil(own.gpus or 1)
        rule = replace(rule, gpus=gpus, reserved_gpus=self._reserved_gpus, per_gpu=per_gpu)
        count = pool.replicas if pool.gpus or own.needs_gpu else 0
        spread_gpus = self._own_card if own.gpus else 0.0
        pool = _on_gpu(pool, self._shares.target)
        return replace(pool, replicas=count, per_node=rule, spread_gpus=spread_gpus)


def _on_gpu(pool: PoolPlacement[C], default: float, share: float | None = None) -> PoolPlacement[C]:
    gpus = pool.gpus or default or 1.0
    cpus = pool.cpus if pool.config.threads else 0
    return replace(pool, gpus=gpus, cpus=cpus, node_share=share or gpus)


def pools(placements: list[ModelPlacement]) -> list[AnyPool]:
    return [pool for model in placements for _, pool in model.roles]


def check_fit(placements: list[ModelPlacement], machine: Machine) -> None:
    """For a cluster of this machine alone, where a replica with no room would wait for ever."""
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


def describe(model: ModelPlacement) -> str:
    def count(number: float, noun: str) -> str:
        return f"{number:g} {noun}{'' if number <= 1 else 's'}"

    described = [
        (f"{pool.fewest_replicas} to " if pool.fewest_replicas < pool.replicas else "")
        + count(pool.replicas, "prefill target" if pool.prefills_only else role)
        + (f" of {pool.stages} stages on " if pool.stages > 1 else " on ")
        + (count(pool.gpus, "GPU") if pool.gpus else count(pool.threads, "CPU thread"))
        + (" or CPU" if pool.gpus and pool.cpu_stages else "")
        + (" each" if pool.replicas * pool.stages > 1 else "")
        for role, pool in model.roles
        if pool.replicas
    ]
    return f"{model.config.name}: {', '.join(described)}"


def _count(config: Config, gpus: int) -> tuple[Counted, Counted]:
    """The pools of targets and of their helpers, each with the most replicas that it has.

    A line counts once for each of its stages.
    """
    targets = [pool for model in config.models for pool in model.target_pools()]
    others = (pool for model in config.models for pool in (model.draft, model.encoder_pool))
    helpers: Counted = [(pool, pool.most_replicas or 1) for pool in others if pool]
    counted: Counted = [(p, n * _stages(p)) for p in targets if (n := p.most_replicas)]
    gpus -= spoken_for(counted, helpers)
    sharers = sum(not pool.replicas and pool.gpus != 0 for pool in targets)

    def by_machine(pool: ModelConfig) -> int:
        each = math.ceil(pool.gpus or 1) * _stages(pool)
        return 1 if pool.gpus == 0 else max(1, gpus // each // sharers)

    return [(p, (p.most_replicas or by_machine(p)) * _stages(p)) for p in targets], helpers


def _stages(pool: PoolSettings) -> int:
    return (pool.stages or 1) if isinstance(pool, ModelConfig) else 1


def _with_targets(targets: list[TargetPool]) -> ScalingConfig | None:
    """A helper would keep a part of the device that its idle model has freed."""
    scaling = targets[0].scaling
    if scaling is None or any(pool.fewest_replicas for pool in targets):
        return None
    return scaling.model_copy(update={"max": 1})
