"""What each family of architectures tells the converter."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from gguf import GGUFWriter
from numpy.typing import NDArray

from caravan.store.convert.checkpoint import DTYPES, ConversionError, StoredTensor, UnsupportedError


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the GGUF file. Its data is read only while it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    blocks: Callable[[], Iterable[NDArray[Any]]]
    keep_float32: bool = False


class Family(Protocol):
    architecture: str
    default_quant: str

    def describe(self, writer: GGUFWriter) -> None:
        """Add the hyperparameters and the vocabulary."""

    def tensors(self, weights: "CheckpointTensors") -> list[PlannedTensor]: ...


class CheckpointTensors:
    """Hands out a checkpoint's tensors, checking each against the shape that the config implies."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._left = {_plain_name(name): tensor for name, tensor in stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def part(self, belongs: Callable[[str], bool], prefix: str) -> "CheckpointTensors":
        """The tensors of one GGUF, where a checkpoint makes two. Their names lose `prefix`."""
        names = filter(belongs, self._left)
        return CheckpointTensors({name.removeprefix(prefix): self._left[name] for name in names})

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._left:
            raise ConversionError(f"its weights lack {name}")
        stored = self._left.pop(name)
        if stored.dtype not in DTYPES:
            raise UnsupportedError(f"its weights are stored as {stored.dtype}")
        if stored.shape != shape:
            raise ConversionError(f"{name} has shape {stored.shape}; config.json implies {shape}")
        return stored

    def copy(self, name: str, gguf_name: str, *shape: int) -> PlannedTensor:
        stored = self.take(name, *shape)
        return PlannedTensor(gguf_name, shape, stored.dtype, stored.blocks)

    def check_all_taken(self, ignored: tuple[str, ...]) -> None:
        """A tensor left over belongs to a computation that the GGUF would silently lack."""
        for name in self._left:
            if not any(part in name for part in ignored):
                raise UnsupportedError(f"it has an unknown tensor, {name}")


def _plain_name(name: str) -> str:
    name = name.removeprefix("model.").removeprefix("bert.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
