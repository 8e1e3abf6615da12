"""The number of targets of a pool that follows the GPUs, or the machines, of a cluster."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from caravan.config.schema import ModelConfig

DEVICE_LABEL = "caravan/device"  # "gpu" or "cpu", on the nodes that Caravan starts
# On those too: the memory that was free when the node started, and the size of its smallest GPU.
MEMORY_LABEL, CARD_LABEL = "caravan/memory-mib", "caravan/gpu-mib"


class Node(NamedTuple):
    cpus: float
    gpus: int
    labels: dict[str, str]
    address: str = ""
    ray_memory_bytes: int = 0  # what Ray lets actors reserve

    @property
    def memory_bytes(self) -> int:
        return self._labelled_bytes(MEMORY_LABEL) or self.ray_memory_bytes

    @property
    def card_bytes(self) -> int:
        return self._labelled_bytes(CARD_LABEL)

    @property
    def gpu_bytes(self) -> int:
        return self.gpus * self.card_bytes

    def _labelled_bytes(self, label: str) -> int:
        return int(mib) << 20 if (mib := self.labels.get(label, "")).isdecimal() else 0


class NodeSlot(NamedTuple):
    """A device of a node, for one stage of a line."""

    number: int
    is_gpu: bool
    size_bytes: int  # zero if it is not known


@dataclass(frozen=True, kw_only=True)
class PerNodeReplicas:
    labels: dict[str, str] = field(default_factory=dict)
    gpus: int = 0  # for one replica, rounded up; with 0, each machine has one on its CPU
    has_cpu_fallback: bool = False  # one of a pair: on the GPUs, and on machines with none
    counts_unlabelled_gpus: bool = False  # those that Ray found, and llama.cpp was not asked about
    reserved_gpus: int = 0  # GPUs that other pools take
    per_gpu: float = 1.0
    # The rest is for lines. Their stages take GPUs, and the cores of machines that have none.
    stages: int = 1
    takes_cpus: bool = True
    least_device_bytes: int = 0
    least_gpu_bytes: int = 0  # a machine whose GPUs have less offers its memory, if that is more

    @classmethod
    def for_lines(cls, model: ModelConfig, gpu_build: bool) -> Self:
        return cls(
            labels=model.label_selector,
            gpus=1 if model.gpus is None else math.ceil(model.gpus),
            counts_unlabelled_gpus=gpu_build or model.needs_gpu,
            stages=model.stages or 1,
            takes_cpus=not model.needs_gpu,
        )

    @property
    def label_selector(self) -> dict[str, str]:
        avoids_gpus = self.has_cpu_fallback and not self.gpus
        return ({DEVICE_LABEL: "!gpu"} if avoids_gpus else {}) | self.labels

    def replicas(self, cluster: list[Node]) -> int:
        """With nowhere to run, one replica is wanted all the same: Ray's autoscaler sees that."""
        if self.stages > 1:
            return self._lines(cluster)
        nodes = [node for node in cluster if _selects(self.labels, node.labels)]
        with_gpu = list(filter(self._has_gpu, nodes))
        if self.gpus:
            places = sum(node.gpus // self.gpus for node in with_gpu)
            if self.has_cpu_fallback and not places:
                return 0
            return max(1, int((places - self.reserved_gpus / self.gpus) * self.per_gpu + 1e-6))
        machines = [node for node in nodes if node.cpus]
        if self.has_cpu_fallback and with_gpu:
            # Nothing but the label would keep a replica on the CPU off the machines with GPUs.
            return sum(node.labels.get(DEVICE_LABEL) == "cpu" for node in machines)
        return max(1, len(machines))

    def slots(self, node: Node) -> list[NodeSlot]:
        if not _selects(self.labels, node.labels):
            return []
        is_too_small = 0 < node.gpu_bytes < min(self.least_gpu_bytes, node.memory_bytes)
        if self.gpus and self._has_gpu(node) and not (is_too_small and self.takes_cpus):
            size = self.gpus * node.card_bytes
            found = [NodeSlot(number, True, size) for number in range(node.gpus // self.gpus)]
        else:
            found = [NodeSlot(0, False, node.memory_bytes)] if self.takes_cpus and node.cpus else []
        return [slot for slot in found if slot.size_bytes >= self.least_device_bytes]

    def with_fallbacks(self, cluster: Iterable[Node]) -> list[Self]:
        """This rule, then those that give up GPUs for their machines' memory, smallest first."""
        sizes = {node.gpu_bytes for node in cluster if 0 < node.gpu_bytes < node.memory_bytes}
        larger = sorted(size + 1 for size in sizes if size >= self.least_gpu_bytes)
        return [self, *(replace(self, least_gpu_bytes=size) for size in larger)]

    def _has_gpu(self, node: Node) -> bool:
        return bool(node.gpus) and (self.counts_unlabelled_gpus or DEVICE_LABEL in node.labels)

    def _lines(self, cluster: list[Node]) -> int:
        slots = [slot for node in cluster for slot in self.slots(node)]
        on_gpus = sum(slot.is_gpu for slot in slots)
        free = max(0.0, on_gpus - self.reserved_gpus / max(1, self.gpus)) * min(1.0, self.per_gpu)
        return max(1, (int(free + 1e-6) + len(slots) - on_gpus) // self.stages)


def _selects(selector: dict[str, str], labels: dict[str, str]) -> bool:
    for key, condition in selector.items():
        words = condition.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
        if (labels.get(key) in words) == condition.startswith("!"):
            return False
    return True
