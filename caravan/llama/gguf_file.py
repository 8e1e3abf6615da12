"""Reads a GGUF file's header, without llama.cpp. `gguf.GGUFReader` takes many seconds over one."""

import hashlib
import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from caravan.llama.errors import LoadError

_UINT32, FLOAT32_VALUE, _BOOL, _STRING, _ARRAY = 4, 6, 7, 8, 9
_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IIQ")
_MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


class Tensor(NamedTuple):
    kind: int  # a ggml type
    values: int
    offset: int  # in the file
    shape: tuple[int, ...]  # in ggml's order, with the length of a row first


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # An array is a tuple of numbers, or a list of bytes.
    tensors: dict[str, Tensor]
    size_bytes: int
    value_types: dict[str, int]  # of the metadata, as GGUF numbers them
    value_spans: dict[str, range]  # where each value lies in the file, with its type before it


def read_gguf(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(8))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_Cursor(data))
    except FileNotFoundError:
        raise LoadError(f"model file not found: {path}") from None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError):
        raise LoadError(f"{path} is truncated inside its header; download it again") from None
    except ValueError as error:
        raise LoadError(f"{path} is damaged ({error}); download it again") from None


def architecture_in(first_bytes: bytes) -> str:
    """The architecture's name in a file's first bytes, where writers put it. Empty if absent."""
    _, key, rest = first_bytes.partition(b"general.architecture" + struct.pack("<I", _STRING))
    length = int.from_bytes(rest[:8], "little")
    return rest[8 : 8 + length].decode(errors="replace") if key else ""


def shard_names(name: str) -> list[str]:
    """All files of the split model that `name` is part of, or else `name` alone."""
    match = _SHARD.fullmatch(name)
    if match is None or int(match[2]) == 0:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index:05d}-of-{count}{suffix}" for index in range(1, int(count) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.parent / name for name in shard_names(path.name)]


def file_fingerprint(path: Path) -> str:
    """A hash of all of the file's bytes, the same whatever its name or machine."""
    status = path.stat()
    return _hash_once(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(256)
def _hash_once(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def encode_text(text: str) -> bytes:
    return _LENGTH.pack(len(data := text.encode())) + data


def encode_value(value: int | str | list[bool] | list[str]) -> bytes:
    """A metadata value as GGUF stores it, with its type before it."""
    if isinstance(value, int):
        return struct.pack("<II", _UINT32, value)
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + encode_text(value)
    items = [encode_text(item) if isinstance(item, str) else bytes([item]) for item in value]
    kind = _STRING if isinstance(value[0], str) else _BOOL
    return _ARRAY_START.pack(_ARRAY, kind, len(items)) + b"".join(items)


def slice_array(encoded: bytes, kept: range) -> bytes:
    """Some items of an array of numbers, as one of the same type."""
    _, kind, _ = _ARRAY_START.unpack_from(encoded)
    items, size = encoded[_ARRAY_START.size :], struct.calcsize(_SCALAR_FORMATS[kind])
    return _ARRAY_START.pack(_ARRAY, kind, len(kept)) + items[kept.start * size : kept.stop * size]


def _check_magic(path: Path, start: bytes) -> None:
    if not start:
        raise LoadError(f"{path} is empty, not a GGUF file")
    if start == b"version ":
        raise LoadError(f"{path} is a Git LFS pointer, not a GGUF file; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise LoadError(f"{path} is not a GGUF file")
    (version,) = struct.unpack("<I", start[4:])
    if version not in (2, 3):
        raise LoadError(f"{path} has GGUF version {version}; llama.cpp reads versions 2 and 3")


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

    def value(self, kind: int) -> Any:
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


def _parse(cursor: _Cursor) -> GgufFile:
    n_tensors, n_keys = cursor.numbers("QQ")
    metadata: dict[str, Any] = {}
    value_types: dict[str, int] = {}
    value_spans: dict[str, range] = {}
    for _ in range(n_keys):
        key = cursor.text()
        if not key:
            raise ValueError("a metadata key is empty")
        first = cursor.offset
        (value_types[key],) = cursor.numbers("I")
        metadata[key] = cursor.value(value_types[key])
        value_spans[key] = range(first, cursor.offset)

    tensors: dict[str, Tensor] = {}
    for _ in range(n_tensors):
        name = cursor.text()
        (n_dimensions,) = cursor.numbers("I")
        if name in tensors or n_dimensions > _MAX_DIMENSIONS:
            raise ValueError("its tensor table is invalid")
        *shape, kind, offset = cursor.numbers(f"{n_dimensions}QIQ")
        tensors[name] = Tensor(kind, math.prod(shape), offset, tuple(shape))

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is invalid")
    start = cursor.offset + -cursor.offset % alignment
    placed = {name: one._replace(offset=start + one.offset) for name, one in tensors.items()}
    return GgufFile(metadata, placed, len(cursor.data), value_types, value_spans)
