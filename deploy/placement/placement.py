"""A placement: the replicas, cores, GPUs and memory of each pool of a model.

`one_machine.py` and `across_nodes.py` make these from a config.
"""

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
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.per_node import PerNodeReplicas

C = TypeVar("C", bound=PoolSettings, covariant=True)

HELPER_MEMORY_WEIGHT = 0.25  # a draft's or an encoder's share of memory, relative to a target's
# Ray refuses an empty bundle, so one that needs nothing reserves this much memory.
LEAST_BUNDLE_BYTES = 1 << 20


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
        return stages_of(self.config)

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
        weight = 1.0 if isinstance(self.config, ModelConfig) else HELPER_MEMORY_WEIGHT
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


def pools(placements: list[ModelPlacement]) -> list[AnyPool]:
    return [pool for model in placements for _, pool in model.roles]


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


def stages_of(pool: PoolSettings) -> int:
    return (pool.stages or 1) if isinstance(pool, ModelConfig) else 1
