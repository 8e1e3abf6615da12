"""Chooses the devices of a line, among a cluster's nodes or on a machine that is alone."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from caravan.cluster.stages.division import LayerTable, StageDevice, divide
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.per_node import Node, NodeSlot
from caravan.deploy.placement.placement import TargetPool

_USABLE_CELLS = 4096
# Bytes for each element of the KV cache, by its type. Any other type has two, as f16 does.
_ELEMENT_BYTES = {
    "f32": 4,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
# What a stage cannot fill of its device: its process or a GPU's driver, and a margin.
_OVERHEAD_BYTES, _SHARE_TO_FILL = 512 << 20, 0.95


class LineDevice(NamedTuple):
    """What one stage gets. Without `gpus` it runs on the CPU."""

    node: str  # its id in Ray
    slot: int  # tells apart a node's GPUs, or the parts of a lone machine
    threads: int
    cpus: float  # reserved in Ray
    gpus: float
    reserved_gpus: float
    memory_share: float


def choose_devices(
    pool: TargetPool,
    nodes: Mapping[str, Node],
    taken: Collection[tuple[str, int]],
    table: LayerTable,
    previous: Sequence[LineDevice] = (),
) -> list[LineDevice]:
    """In the layers' order, so the engine's is last. Raises a ValueError if there are too few.

    `taken` has the nodes and slots of other lines. Those of `previous` that are still on offer
    keep their positions, and so their slices.
    """
    rules = pool.per_node.with_fallbacks(nodes.values()) if pool.per_node else [None]
    offers = [_offered(replace(pool, per_node=rule), nodes) for rule in rules]
    offers = [{d: size for d, size in one.items() if d[:2] not in taken} for one in offers]
    if (lacking := pool.stages - len(offers[0])) > 0:
        raise ValueError(_waiting_for(pool, lacking))

    lines = [line for offered in offers for line in _lines_of(offered, pool.stages, previous)]
    cells = cells_wanted(pool.config, table)
    roomy = (line for line in lines if could_hold(list(line.values()), table, cells))
    return list(next(roomy, lines[0]))


def _lines_of(
    offered: dict[LineDevice, int], stages: int, previous: Sequence[LineDevice]
) -> Iterator[dict[LineDevice, int]]:
    """The fastest devices and then the largest: first around those of `previous`, then afresh."""
    if len(offered) < stages:
        return
    largest_first = sorted(offered, key=lambda device: -offered[device])
    for kept, best_first in product((previous, ()), (list(offered), largest_first)):
        spare = iter([device for device in best_first if device not in kept])
        positions = [*kept, *[None] * stages][:stages]
        # The best goes last, where the output layer and the sampling are.
        backwards = [d if d and d in offered else next(spare) for d in reversed(positions)]
        yield {device: offered[device] for device in reversed(backwards)}


def cells_wanted(config: ModelConfig, table: LayerTable) -> int:
    """The cache that every stage must have room for, in the f16 cells that `table` counts."""
    cells = config.kv_cells or config.ctx_size or _USABLE_CELLS
    return round(cells * cache_scale(config)) if any(table.cell_bytes) else 0


def cache_scale(config: ModelConfig) -> float:
    """The size of its cells, relative to f16's."""
    types = (str(config.context.get(name, "f16")) for name in ("type_k", "type_v"))
    return sum(_ELEMENT_BYTES.get(name, 2) for name in types) / 4


def could_hold(sizes_bytes: Sequence[int], table: LayerTable, cells: int) -> bool:
    """Whether the model fits, by the sizes that nodes report. Only a line's start measures them."""
    usable = (max(0, int(_SHARE_TO_FILL * size) - _OVERHEAD_BYTES) for size in sizes_bytes)
    try:
        divide(table, [StageDevice(size, 1.0) for size in usable], cells)
    except ValueError:
        return False
    return True


def _offered(pool: TargetPool, nodes: Mapping[str, Node]) -> dict[LineDevice, int]:
    """Best first, each with its memory if that is known.

    Neither Ray's ids nor free memory decide the order. Both differ after a restart, when a machine
    should get the slice that it has.
    """
    if pool.per_node is None:
        parts = range(pool.replicas * pool.stages)
        return {_device(pool, node, slot): 0 for node in list(nodes)[:1] for slot in parts}
    offered = {}
    for node_id, node in sorted(nodes.items(), key=lambda item: (-item[1].cpus, item[1].address)):
        for slot in pool.per_node.slots(node):
            sized = _on_slot(pool, slot).on_node(Machine(int(node.cpus), node.gpus))
            share = min(1.0, sized.gpus) or sized.memory_share
            offered[_device(sized, node_id, slot.number)] = int(share * slot.size_bytes)
    ranks = {d: (not d.gpus, -size if d.gpus else 0) for d, size in offered.items()}
    return {device: offered[device] for device in sorted(offered, key=ranks.__getitem__)}


def _on_slot(pool: TargetPool, slot: NodeSlot) -> TargetPool:
    if slot.is_gpu:
        return replace(pool, gpus=pool.gpu_share, node_share=pool.gpu_share)
    return replace(pool, gpus=0, spread_gpus=0, node_share=pool.cpu_share)


def _device(pool: TargetPool, node: str, slot: int) -> LineDevice:
    sizes = pool.threads, pool.cpus, pool.gpus, pool.reserved_gpus, pool.memory_share
    return LineDevice(node, slot, *sizes)


def _waiting_for(pool: TargetPool, lacking: int) -> str:
    if pool.per_node is None:
        return "waiting for another of its lines to stop"
    noun = ("GPU" if pool.config.needs_gpu else "machine") + ("" if lacking == 1 else "s")
    labelled = " with its labels" if pool.config.label_selector else ""
    return f"waiting for {lacking} more {noun}{labelled}, to have {pool.stages} stages"
