"""The ways to put less of a model on its GPUs, from the one that costs least speed to the last."""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from caravan.llama.options import EXPERT_TENSORS
from caravan.llama.outline import Outline

_LAYER = re.compile(r"blk\.(\d+)\.")


class Offload(NamedTuple):
    options: dict[str, Any]  # for Model
    description: str = ""  # empty when all of the model is where the settings put it


def offloads(model: Outline, rooms_bytes: Sequence[float]) -> list[Offload]:
    """Experts go first: a token reads few of them, and attention and its cache stay on the GPU."""
    count, tensors = model.layers, model._header.tensor_bytes
    experts = [name for name in tensors if re.search(EXPERT_TENSORS, name)]
    found = [
        Offload(
            {"n_cpu_moe": n, "tensor_split": _balanced(model, n, rooms_bytes)},
            f"the experts of {n} of {count} layers on the CPU",
        )
        for n in range(1, count + 1 if experts else 0)
    ]
    options, also = ({"n_cpu_moe": count}, ", and no experts") if experts else ({}, "")
    # llama.cpp counts the output matrix as one more layer.
    return found + [
        Offload(options | {"n_gpu_layers": n}, f"{n} of {count + 1} layers on the GPU{also}")
        for n in range(count, 0, -1)
    ]


def _balanced(model: Outline, n_cpu_moe: int, rooms_bytes: Sequence[float]) -> list[int] | None:
    """Layers for each GPU. Those without experts are light, so the first GPU takes more of them."""
    if len(rooms_bytes) < 2:
        return None
    sizes = [0] * (model.layers + 1)
    for name, size in model._header.tensor_bytes.items():
        layer = min(int(match[1]), model.layers) if (match := _LAYER.match(name)) else model.layers
        if name != "token_embd.weight" and not (layer < n_cpu_moe and "exps" in name):
            sizes[layer] += size
    ends = [end / sum(rooms_bytes) * sum(sizes) for end in accumulate(rooms_bytes)]
    middles = (end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
    cards = [bisect(ends[:-1], middle) for middle in middles]
    return [cards.count(card) for card in range(len(rooms_bytes))]
