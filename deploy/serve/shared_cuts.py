"""Has the lines of a model with a prefill pool cut it at the same layers.

A state fits only a line with the same cuts, and each line's own timings would give it others.
"""

from collections.abc import Sequence

from caravan.cluster.stages.division import LayerTable, StageDevice, divide
from caravan.config.schema import ModelConfig
from caravan.deploy.placement.lines import cells_wanted
from caravan.deploy.ray_private.driver import kv_setdefault


def divide_alike(
    owner: str,
    config: ModelConfig,
    table: LayerTable,
    devices: Sequence[StageDevice],
    previous: Sequence[range] | None,
) -> list[range]:
    """As `divide`, but the first line of `owner` decides for all others that have the room."""
    cells = cells_wanted(config, table)
    own = divide(table, devices, cells, previous)
    if not any(pool.role == "prefill" for pool in config.extra_pools):
        return own
    # The table is in the key because Ray may outlast the server, whose next weights may differ.
    key = ["cuts", owner, len(devices), table.weight_bytes, table.cuts]
    first = [range(*pair) for pair in kv_setdefault(key, [(r.start, r.stop) for r in own])]
    return first if divide(table, devices, cells, first) == first else own
