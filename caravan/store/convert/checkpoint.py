"""Reads the files of a Hugging Face checkpoint."""

import json
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_INDEX = "model.safetensors.index.json"
# Everything that a conversion reads besides the weights.
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "*_Pooling/config.json",
)
# numpy has no bfloat16, so those values travel as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_BLOCK_ITEMS = 1 << 22
_MAX_HEADER_BYTES = 100_000_000
_MALFORMED = (TypeError, ValueError, AttributeError, ArithmeticError, struct.error, re.error)


class ConversionError(Exception):
    """Why a checkpoint cannot be converted, as a clause."""


class UnsupportedError(ConversionError):
    """The checkpoint is sound, but of a kind that the converter does not know."""


@contextmanager
def malformed_input_errors() -> Iterator[None]:
    """Settings are used without a schema, so a wrong one surfaces as one of Python's own errors."""
    try:
        yield
    except KeyError as error:
        raise ConversionError(f"its settings lack {error}") from error
    except _MALFORMED as error:
        raise ConversionError(f"its files are malformed ({error})") from error


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]

    def blocks(self, rows_multiple: int = 1) -> Iterator[NDArray[Any]]:
        """The tensor as stored, a few megabytes of whole rows at a time."""
        n_rows, row_items = self.shape[0], math.prod(self.shape[1:])
        step = max(1, _BLOCK_ITEMS // (row_items * rows_multiple)) * rows_multiple
        with self.path.open("rb") as file:
            file.seek(self.offset_bytes)
            for start in range(0, n_rows, step):
                items = min(step, n_rows - start) * row_items
                yield np.fromfile(file, DTYPES[self.dtype], items).reshape(-1, *self.shape[1:])


def to_float32(block: NDArray[Any]) -> NDArray[np.float32]:
    if block.dtype == DTYPES["BF16"]:
        return (block.astype(np.uint32) << 16).view(np.float32)
    return block.astype(np.float32, copy=False)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConversionError(f"{path.name} cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ConversionError(f"{path.name} is not UTF-8 text") from None


def read_json(path: Path) -> Any:
    """The file's contents, or an empty dict if there is no such file."""
    if not path.exists():
        return {}
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise ConversionError(f"{path.name} is not valid JSON ({error})") from None


def weight_files(folder: Path, names: list[str]) -> list[str]:
    """Which of `names` hold the weights. Some repositories carry a second copy in another form."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if index := read_json(folder / _INDEX):
        return sorted(set(index["weight_map"].values()))
    return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder, [path.name for path in folder.iterdir()]):
        try:
            tensors |= read_table(folder / name)
        except OSError as error:
            raise ConversionError(f"{name} cannot be read ({error.strerror})") from None
    return tensors


def read_table(path: Path) -> dict[str, StoredTensor]:
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ConversionError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        header_bytes = int.from_bytes(start, "little")
        try:
            table = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        except ValueError:
            raise ConversionError(f"{path.name} is truncated or not a safetensors file") from None
    table.pop("__metadata__", None)
    tensors = {}
    for name, entry in table.items():
        begin, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
        if end > size_bytes:
            raise ConversionError(f"{path.name} is truncated; download it again")
        tensors[name] = StoredTensor(path, begin, entry["dtype"], tuple(entry["shape"]))
    return tensors
