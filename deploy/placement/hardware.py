"""What models are placed on: one machine alone, or a cluster as one of its machines sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from caravan.cluster.routing.residency import Resources
from caravan.cluster.stages.division import LayerTable
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.across_nodes import place_on_cluster
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.one_machine import place, spread
from caravan.deploy.placement.oversized import (
    LineShape,
    divisible_table,
    fewest_stages,
    whole_bytes,
)
from caravan.deploy.placement.per_node import Node
from caravan.deploy.placement.placement import ModelPlacement

if TYPE_CHECKING:
    from caravan.llama.fitting import Card


@dataclass(frozen=True)
class Hardware:
    machine: Machine
    host_bytes: int
    alone: bool = False  # no other machine can join
    can_grow: bool = False  # it is someone else's cluster, which may have an autoscaler
    nodes: Sequence[Node] = ()  # the cluster's, if it runs already

    def capacity(self, config: Config) -> Resources:
        """What this machine has for all of its models together."""
        return Resources(self.machine.gpus, self.host_bytes, config.max_loaded_models or math.inf)

    def shares(self, config: Config) -> list[ModelPlacement]:
        """The placements with all of the machine divided among these models."""
        if self.alone:
            return place(config, self.machine)
        placements = place_on_cluster(config, self.machine)
        return placements if self.can_grow else spread(placements, self.machine.gpus)

    def division(self, model: ModelConfig) -> tuple[LayerTable | None, LineShape | None]:
        """The model's layer table, if it may need stages unasked, and its line on `nodes`."""
        if self.alone or (table := divisible_table(model)) is None:
            return None, None
        gpu_build = self.machine.gpu_build
        if self.nodes:
            shape = fewest_stages(model, table, self.nodes, gpu_build)
            return (None, None) if shape == LineShape() else (table, shape)
        on_gpus = 0 if model.gpus == 0 else self.machine.gpus * self.machine.card_bytes
        return table if whole_bytes(model, table) > self.host_bytes + on_gpus else None, None

    def cards(self) -> "list[Card]":
        """Stand-ins, since a real card may be too full to be opened."""
        from caravan.llama.fitting import Card
        from caravan.llama.stand_in import stand_ins

        size = self.machine.card_bytes
        return [Card(d, size, size) for d in stand_ins([size] * self.machine.gpus)] if size else []
