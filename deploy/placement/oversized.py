"""A model that no single machine of a cluster holds is divided into stages, unasked."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from caravan.cluster.stages.division import LayerTable
from caravan.config.pools import MAX_STAGES
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.lines import cells_wanted, could_hold
from caravan.deploy.placement.per_node import Node, PerNodeReplicas
from caravan.deploy.placement.placement import ModelPlacement, TargetPool
from caravan.store.inspect import has_deepstack


class LineShape(NamedTuple):
    stages: int = 1
    least_device_bytes: int = 0  # a smaller device gets no stage
    least_gpu_bytes: int = 0  # a machine whose GPUs have less runs its stage on the CPU
    cpu_stages: int = 0


def divisible_table(model: ModelConfig) -> LayerTable | None:
    """The layers of a model with local files, if its settings and its kind leave stages open."""
    from caravan.llama.errors import LoadError
    from caravan.llama.slicing import layer_table

    is_plain = model.task == "generate" and not (model.extra_pools or model.unfit_for_stages())
    if model.stages or not is_plain or not os.path.isfile(model.model):
        return None
    if model.projector and has_deepstack(Path(model.model)):
        return None
    try:
        return layer_table(Path(model.model))
    except LoadError:
        return None


def whole_bytes(model: ModelConfig, table: LayerTable) -> int:
    return table.needed_bytes(range(table.layers), cells_wanted(model, table))


def fewest_stages(
    model: ModelConfig, table: LayerTable, nodes: Sequence[Node], gpu_build: bool
) -> LineShape | None:
    """One stage if a machine holds it, in its memory and GPUs together. None if no line does.

    A machine's GPUs are given up for its memory only if no line would hold the model otherwise.
    """
    first_choice = PerNodeReplicas.for_lines(model, gpu_build)
    needed = whole_bytes(model, table)
    for node in nodes:
        own = first_choice.slots(node)
        on_gpus = [slot.size_bytes for slot in own if slot.is_gpu]
        # A card of unknown size may well hold it.
        if own and (0 in on_gpus or node.memory_bytes + sum(on_gpus) >= needed):
            return LineShape()
    for rule in first_choice.with_fallbacks(nodes):
        slots = [slot for node in nodes for slot in rule.slots(node)]
        slots.sort(key=lambda slot: slot.size_bytes)
        for stages in range(2, min(len(slots), MAX_STAGES) + 1):
            sizes = [slot.size_bytes for slot in slots[-stages:]]
            if sum(sizes) >= needed and could_hold(sizes, table, cells_wanted(model, table)):
                on_cpus = sum(not slot.is_gpu for slot in slots[-stages:])
                # With some slack, for a machine that comes back with a little less memory free.
                return LineShape(stages, int(0.9 * sizes[0]), rule.least_gpu_bytes, on_cpus)
    return None


def better_shape(model: ModelPlacement, nodes: Sequence[Node], gpu_build: bool) -> LineShape | None:
    """None while it should stay as it is: a line that can run is never taken apart."""
    if (table := model.oversized) is None:
        return None
    pool = model.targets[0]
    if pool.stages > 1 and pool.per_node:
        sizes = sorted(slot.size_bytes for node in nodes for slot in pool.per_node.slots(node))
        line = sizes[-pool.stages :]
        if len(line) == pool.stages and could_hold(line, table, cells_wanted(model.config, table)):
            return None
    shape = fewest_stages(model.config, table, nodes, gpu_build)
    return None if shape == LineShape() and pool.stages == 1 else shape


def with_stages(model: ModelConfig, shape: LineShape | None) -> ModelConfig:
    return model.model_copy(update={"stages": shape.stages}) if shape else model


def as_asked(
    placed: ModelPlacement, model: ModelConfig, table: LayerTable | None, shape: LineShape | None
) -> ModelPlacement:
    """Gives the placement of `with_stages(model, shape)` its own config back, with stages open."""

    def shaped(pool: TargetPool) -> TargetPool:
        if not (shape and pool.per_node):
            return pool
        rule = replace(
            pool.per_node,
            least_device_bytes=shape.least_device_bytes,
            least_gpu_bytes=shape.least_gpu_bytes,
        )
        return replace(pool, per_node=rule, cpu_stages=shape.cpu_stages)

    return replace(placed, config=model, targets=[*map(shaped, placed.targets)], oversized=table)
