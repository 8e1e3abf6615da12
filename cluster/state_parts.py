"""Several saved states as one."""

import numpy as np

from caravan.cluster.backend import Bytes


def join_states(parts: list[Bytes]) -> Bytes:
    sizes = np.array([len(parts), *map(len, parts)], np.int64)
    return np.concatenate([sizes.view(np.uint8), *parts])


def split_states(data: Bytes) -> list[Bytes]:
    """Each part has a seal of its own, which shows any damage to these sizes too."""
    count = int(data[:8].view(np.int64)[0]) if len(data) >= 8 else 0
    if not 0 < count < len(data) // 8:
        raise ValueError("the saved state is damaged")
    start = 8 * (1 + count)
    return np.split(data[start:], data[8:start].view(np.int64).cumsum()[:-1])
