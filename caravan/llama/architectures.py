"""Which architectures can be cut into slices, and what llama.cpp derives from a layer's number.

In these, a layer passes nothing to the next but one hidden state for each token.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import GgufFile

SLICEABLE = (
    *("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3moe", "qwen35", "qwen35moe"),
    *("gemma3", "gpt-oss"),
)
_HYBRIDS = ("qwen35", "qwen35moe")
_WINDOWED, _RECURRENT = "attention.sliding_window_pattern", "attention.recurrent_layers"
_WINDOW_PERIODS = {"gemma3": 6, "gpt-oss": 2}  # the last layer of each period sees all
_USUAL_HYBRID_PERIOD = 4
_GEMMA3_27B_LAYERS = 62
# Keys and tensors that bring in more than the hidden state, by a part of their name.
_UNSLICEABLE_FEATURES = {
    "prism.hadamard.": "Hadamard-rotated weights",
    "realtime_delay_tokens": "realtime audio",
    "rope.section_order": "reordered M-RoPE sections",
    "rope_factors_long": "LongRoPE",  # its factors go by a cache's size, which each stage chooses
}


def check_architecture(name: str) -> None:
    if name not in SLICEABLE:
        raise LoadError(
            f"the architecture {name} cannot be cut into stages; "
            f"those that can are {', '.join(sorted(SLICEABLE))}"
        )


class Architecture:
    """A whole model's layers and attention settings, from the header of its first file."""

    def __init__(self, header: GgufFile) -> None:
        self._metadata: Mapping[str, Any] = header.metadata
        self.name = str(header.metadata.get("general.architecture"))
        check_architecture(self.name)
        for part, feature in _UNSLICEABLE_FEATURES.items():
            if any(part in name for name in (*header.metadata, *header.tensors)):
                raise LoadError(f"{self.name} with {feature} cannot be cut into stages")
        if not self.setting("attention.causal", True):
            raise LoadError(f"{self.name} as an encoder cannot be cut into stages")

    def setting(self, key: str, default: Any = 0) -> Any:
        return self._metadata.get(f"{self.name}.{key}", default)

    def of_layer(self, key: str, layer: int, default: int = 0) -> int:
        value = self.setting(key, default)
        return int(value[layer] if isinstance(value, tuple) else value)

    @property
    def layers(self) -> int:
        """Without those of an MTP head."""
        return int(self.setting("block_count") - self.setting("nextn_predict_layers"))

    @property
    def pattern(self) -> tuple[str, list[bool]] | None:
        """Which layers are windowed or recurrent, and the setting that tells llama.cpp so."""
        if self.name in _HYBRIDS:
            period = self.setting("full_attention_interval", _USUAL_HYBRID_PERIOD)
            key, given = _RECURRENT, self.setting(_RECURRENT, None)
            given = period if given is None else given
        elif self.name in _WINDOW_PERIODS and self.setting("attention.sliding_window"):
            key, given = _WINDOWED, self.setting(_WINDOWED, _WINDOW_PERIODS[self.name])
        else:
            return None
        if isinstance(given, tuple):
            return key, [n < len(given) and bool(given[n]) for n in range(self.layers)]
        return key, [not given or (n + 1) % given != 0 for n in range(self.layers)]

    @property
    def cuts(self) -> list[int]:
        """llama.cpp needs a windowed layer in each slice, or both a recurrent one and another."""
        if not self.pattern:
            return list(range(1, self.layers))
        key, marks = self.pattern
        needed, found = {True, False} if key == _RECURRENT else {True}, [0]
        for n in range(1, self.layers):
            if marks[n] and needed <= set(marks[found[-1] : n]) and needed <= set(marks[n:]):
                found.append(n)
        return found[1:]

    def cell_bytes(self) -> list[int]:
        """The size of one cell of an f16 cache, for each layer."""
        heads = self.of_layer("attention.head_count", 0)
        usual = self.setting("embedding_length") // max(1, heads)
        pair = sum(self.setting(f"attention.{part}_length", usual) for part in ("key", "value"))
        key, marks = self.pattern or ("", [])
        return [
            0
            if key == _RECURRENT and marks[n]
            else 2 * pair * self.of_layer("attention.head_count_kv", n, heads)
            for n in range(self.layers)
        ]


def embedding_scale(architecture: str, width: int) -> float:
    """What llama.cpp multiplies a token's embedding by, and not one that it is given."""
    return float(np.sqrt(np.float32(width))) if architecture == "gemma3" else 1.0


def scales_queries_by_width(architecture: str, model_layers: int) -> bool:
    """Gemma 3 27B does, and llama.cpp knows it only by its number of layers."""
    return architecture == "gemma3" and model_layers == _GEMMA3_27B_LAYERS
