"""Reads a GGUF file's header. `gguf.GGUFReader` takes many seconds over a large vocabulary."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from caravan.deploy.errors import UserError

_STRING, _ARRAY = int(GGUFValueType.STRING), int(GGUFValueType.ARRAY)
_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # Strings inside arrays stay bytes.
    tensor_names: frozenset[str]
    size_bytes: int


def read_header(path: Path) -> Header:
    """Parse one file, and check that it is long enough to hold all of its tensors."""
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(8))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header, needed_bytes = _parse(_Cursor(data))
    except FileNotFoundError:
        raise UserError(f"model file not found: {path}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError):
        raise UserError(f"{path} is truncated inside its header; download it again") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); download it again") from None
    if header.size_bytes < needed_bytes:
        raise UserError(
            f"{path} is truncated: it has {header.size_bytes:,} of {needed_bytes:,} bytes; "
            "download it again"
        )
    return header


def _check_magic(path: Path, start: bytes) -> None:
    if not start:
        raise UserError(f"{path} is empty, not a GGUF file")
    if start == b"version ":
        raise UserError(f"{path} is a Git LFS pointer, not a GGUF file; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise UserError(f"{path} is not a GGUF file")
    (version,) = struct.unpack("<I", start[4:])
    if version not in (2, 3):
        raise UserError(f"{path} has GGUF version {version}; llama.cpp reads versions 2 and 3")


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.offset = 8

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def strings(self, count: int) -> list[bytes]:
        data, offset, size, length_at = self.data, self.offset, len(self.data), _LENGTH.unpack_from
        if offset + 8 * count > size:
            raise struct.error
        found = []
        for _ in range(count):
            start = offset + 8
            offset = start + length_at(data, offset)[0]
            if offset > size:
                raise struct.error
            found.append(data[start:offset])
        self.offset = offset
        return found

    def text(self) -> str:
        return self.strings(1)[0].decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self._scalars(kind, 1)[0]
        kind, count = self.numbers("IQ")
        return self.strings(count) if kind == _STRING else self._scalars(kind, count)

    def _scalars(self, kind: int, count: int) -> tuple[Any, ...]:
        if kind not in _SCALAR_FORMATS:
            raise ValueError(f"unknown value type {kind}")
        return self.numbers(f"{count}{_SCALAR_FORMATS[kind]}")


def _parse(cursor: _Cursor) -> tuple[Header, int]:
    n_tensors, n_keys = cursor.numbers("QQ")
    metadata: dict[str, Any] = {}
    for _ in range(n_keys):
        key = cursor.text()
        if not key:
            raise ValueError("a metadata key is empty")
        metadata[key] = cursor.value()

    names: set[str] = set()
    data_bytes = 0
    for _ in range(n_tensors):
        name = cursor.text()
        (n_dimensions,) = cursor.numbers("I")
        if name in names or n_dimensions > _MAX_DIMENSIONS:
            raise ValueError("its tensor table is invalid")
        names.add(name)
        *shape, kind, offset = cursor.numbers(f"{n_dimensions}QIQ")
        # A type newer than the gguf package is left for llama.cpp to measure.
        block_items, block_bytes = _BLOCKS.get(kind, (1, 0))
        data_bytes = max(data_bytes, offset + math.prod(shape) // block_items * block_bytes)

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is invalid")
    needed_bytes = cursor.offset + -cursor.offset % alignment + data_bytes if names else 0
    return Header(metadata, frozenset(names), len(cursor.data)), needed_bytes
