"""How a line would divide its model on one machine, whose devices are taken to be equally fast."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from caravan.cluster.specs import EngineSpec
from caravan.cluster.stages.division import StageDevice, divide
from caravan.deploy.placement.lines import cache_scale, cells_wanted
from caravan.deploy.placement.placement import TargetPool
from caravan.llama.errors import OptionError
from caravan.llama.fitting import DRIVER_BYTES, Card, Fit, Room, fit
from caravan.llama.slicing import layer_table
from caravan.llama.stand_in import stand_ins


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    first_layer: int
    last_layer: int
    weight_bytes: int
    kv_bytes: int
    device_bytes: int  # weights, cache and buffers, on its GPU or on the host


def fit_line(pool: TargetPool, spec: EngineSpec, room: Room) -> tuple[Fit, list[StagePlan]]:
    """`spec` is one stage's, with the whole model's path, and `room` is the whole machine.

    The line is sized as one replica that has all of its devices, and splits its layers over them.
    """
    host_bytes = int(spec.memory_share * room.host_bytes)
    cards = _cards_bytes(pool, room)
    table = layer_table(Path(spec.path))
    on_gpus = [max(0, size - DRIVER_BYTES) for size in cards]
    # Weights on the host are mapped, so a shortage there is for the whole plan to report.
    sizes = on_gpus or [table.needed_bytes(range(table.layers), 1 << 32)] * pool.stages
    try:
        slices = divide(
            table, [StageDevice(s, 1.0) for s in sizes], cells_wanted(pool.config, table)
        )
    except ValueError as error:
        raise OptionError(str(error)) from None
    scale, mask_bytes = cache_scale(pool.config), table.buffer_bytes(1) - table.buffer_bytes(0)
    most_cells = [
        int((size - table.needed_bytes(layers, 0)) / (scale * cell_bytes + mask_bytes))
        for layers, size in zip(slices, sizes, strict=True)
        if (cell_bytes := table.cache_bytes(layers, 1))
    ]
    whole = replace(
        spec,
        gpus=len(cards),
        most_cells=min([*most_cells, spec.most_cells or 1 << 32]),
        model_options={"n_gpu_layers": -1 if cards else 0},
        context_options=spec.context_options | {"swa_full": True},  # as stages keep windows
    )
    together = [Card(d, size, size) for d, size in zip(stand_ins(cards), cards, strict=True)]
    found = fit(whole, "generate", "target", Room(host_bytes * pool.stages, together), False)
    host, gpus = found.footprint
    cache_bytes = sum(use.cache_bytes for use in (host, *gpus))
    buffer_bytes = table.buffer_bytes(found.sizes.options["n_ctx"])
    stages = []
    for layers in slices:
        part = table.cache_bytes(layers, 1) / max(1, sum(table.cell_bytes))
        weight_bytes, kv_bytes = table.stored_bytes(layers), round(part * cache_bytes)
        stages.append(
            StagePlan(
                first_layer=layers[0],
                last_layer=layers[-1],
                weight_bytes=weight_bytes,
                kv_bytes=kv_bytes,
                device_bytes=weight_bytes + kv_bytes + buffer_bytes + DRIVER_BYTES * bool(cards),
            )
        )
    return found, stages


def _cards_bytes(pool: TargetPool, room: Room) -> list[int]:
    """Each stage's part of the GPUs. Ray may give a line any of them, so it gets the tightest."""
    if not (pool.gpus and room.cards):
        return []
    each = math.ceil(pool.gpus)
    on_card = max(1, int(1 / pool.reserved_gpus + 1e-6))
    sizes = sorted(min(free, int(min(1.0, pool.gpus) * total)) for _, free, total in room.cards)
    return [
        sum(sizes[(stage // on_card * each + n) % len(sizes)] for n in range(each))
        for stage in range(pool.stages)
    ]
