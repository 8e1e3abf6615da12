"""The number of targets of a pool that has one for each GPU, or machine, of a cluster."""

from dataclasses import dataclass, field
from typing import NamedTuple

DEVICE_LABEL = "caravan/device"  # "gpu" or "cpu", on the nodes that Caravan starts


class Node(NamedTuple):
    cpus: float
    gpus: int
    labels: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class PerNodeReplicas:
    labels: dict[str, str] = field(default_factory=dict)
    gpus: int = 0  # for one replica, rounded up; with 0, each machine has one on its CPU
    has_cpu_fallback: bool = False  # one of a pair: on the GPUs, and on machines with none
    counts_unlabelled_gpus: bool = False  # those that Ray found, and llama.cpp was not asked about
    reserved_gpus: int = 0  # GPUs that other pools take
    per_gpu: float = 1.0

    @property
    def label_selector(self) -> dict[str, str]:
        avoids_gpus = self.has_cpu_fallback and not self.gpus
        return ({DEVICE_LABEL: "!gpu"} if avoids_gpus else {}) | self.labels

    def replicas(self, cluster: list[Node]) -> int:
        """With nowhere to run, one replica is wanted all the same: Ray's autoscaler sees that."""
        nodes = [node for node in cluster if _selects(self.labels, node.labels)]
        with_gpu = [
            n for n in nodes if n.gpus and (self.counts_unlabelled_gpus or DEVICE_LABEL in n.labels)
        ]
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


def _selects(selector: dict[str, str], labels: dict[str, str]) -> bool:
    for key, condition in selector.items():
        words = condition.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
        if (labels.get(key) in words) == condition.startswith("!"):
            return False
    return True
