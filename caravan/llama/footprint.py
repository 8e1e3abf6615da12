"""Where a replica's weights and cache lie: on the host, or on which of its GPUs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from caravan.llama.options import EXPERT_TENSORS

GPU_BUFFER_BYTES = 1 << 30  # on each card: the driver's context, and llama.cpp's compute buffers
GPU_HEADROOM = 0.95

_LAYER = re.compile(r"blk\.(\d+)\.")
_EXPERTS = re.compile(EXPERT_TENSORS)


class Card(NamedTuple):
    free_bytes: int
    total_bytes: int


class Room(NamedTuple):
    """The memory around a replica whose weights are loaded."""

    host_bytes: int
    cards: Sequence[Card] = ()


@dataclass(frozen=True)
class Footprint:
    host_weight_bytes: int
    gpu_weight_bytes: int = 0
    gpu_cache_share: float = 0.0  # a layer's cache lies where the layer does

    @classmethod
    def offloaded(
        cls, tensor_bytes: Mapping[str, int], options: Mapping[str, Any], offload_kqv: bool
    ) -> "Footprint":
        """llama.cpp offloads the output first, and then layers from the last one back."""
        layers = {name: int(m[1]) for name in tensor_bytes if (m := _LAYER.match(name))}
        count = max(layers.values(), default=-1) + 1
        wanted = options.get("n_gpu_layers", -1)
        first = 0 if wanted < 0 else max(0, count + 1 - wanted)

        def on_gpu(name: str) -> bool:
            if name not in layers:
                return first <= count and name.startswith(("output", "cls"))
            kept = layers[name] < options.get("n_cpu_moe", 0) and _EXPERTS.search(name)
            return layers[name] >= first and not kept

        gpu_bytes = sum(size for name, size in tensor_bytes.items() if on_gpu(name))
        host_bytes = sum(tensor_bytes.values()) - gpu_bytes
        if first <= count and "output.weight" not in tensor_bytes:  # tied, so it is copied
            gpu_bytes += tensor_bytes.get("token_embd.weight", 0)
        cache_share = max(0, count - first) / max(1, count) if offload_kqv else 0.0
        return cls(host_bytes, gpu_bytes, cache_share)


def card_shares(options: Mapping[str, Any], cards: Sequence[Card]) -> list[float]:
    """Each card's part of what is offloaded. Left to itself, llama.cpp goes by free memory."""
    given = [1.0] if options.get("split_mode") == "none" else options.get("tensor_split")
    weights = [*given, *[0.0] * len(cards)] if given else [max(1, c.free_bytes) for c in cards]
    weights = weights[: len(cards)]
    return [weight / (sum(weights) or 1) for weight in weights]
