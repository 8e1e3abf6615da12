"""What a slice's GGUF says of itself. Reading it needs no llama.cpp."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from caravan.llama.errors import LoadError

SLICE_FORMAT = 1
_PREFIX = "caravan.slice."


class SliceInfo(NamedTuple):
    model: str  # the whole model's fingerprint
    layers: range
    model_layers: int

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.model_layers

    @property
    def label(self) -> str:
        return f"layers {self.layers.start}-{self.layers.stop - 1}"

    def as_metadata(self) -> dict[str, int | str]:
        values: dict[str, int | str] = {
            "format": SLICE_FORMAT,
            "model": self.model,
            "first_layer": self.layers.start,
            "end_layer": self.layers.stop,
            "model_layers": self.model_layers,
        }
        return {_PREFIX + key: value for key, value in values.items()}


def slice_info(metadata: Mapping[str, Any]) -> SliceInfo | None:
    """None for a whole model. The values may be numbers, or text as llama.cpp gives them."""
    if (version := metadata.get(f"{_PREFIX}format")) is None:
        return None
    if str(version) != str(SLICE_FORMAT):
        raise LoadError(f"this slice has format {version}, and Caravan reads {SLICE_FORMAT}")
    try:
        keys = ("first_layer", "end_layer", "model_layers")
        first, end, total = (int(metadata[_PREFIX + key]) for key in keys)
        return SliceInfo(str(metadata[f"{_PREFIX}model"]), range(first, end), total)
    except (KeyError, TypeError, ValueError):
        raise LoadError("this slice's header does not say which layers it has") from None
