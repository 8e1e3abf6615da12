"""What llama.cpp reads from a GGUF's files but does not tell: arrays and the list of tensors."""

import ctypes
import hashlib
import os
import re
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caravan.actors.llama.errors import LoadError
from caravan.actors.llama.library import explain, forget_errors, ggml

_TYPE_ARRAY = 9
_ELEMENT_TYPES: dict[int, Any] = {4: ctypes.c_uint32, 5: ctypes.c_int32, 7: ctypes.c_bool}
_SAMPLE_BYTES = 256


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", c_void_p))


@dataclass
class Header:
    arrays: dict[str, list[int]] = field(default_factory=dict)  # settings given for each layer
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    digest: str = ""  # of a sample of every tensor, so that a fine-tune differs from its base


def read_header(path: Path) -> Header:
    """Of the model that starts at this file, over all its shards."""
    header, digest = Header(), hashlib.sha256()
    for shard in _shards(path):
        forget_errors()
        load = ggml("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
        gguf = load(os.fsencode(shard), _InitParams(no_alloc=True))
        if not gguf:
            raise LoadError(explain(f"cannot read {shard}"))
        try:
            header.arrays |= _arrays(gguf)
            tensors = _tensors(gguf)
        finally:
            ggml("gguf_free", None, c_void_p)(gguf)
        with shard.open("rb", buffering=0) as file:
            for name, offset, size in tensors:
                header.tensor_bytes[name] = size
                file.seek(offset + size // 2)
                digest.update(name.encode() + file.read(min(_SAMPLE_BYTES, size - size // 2)))
    header.digest = digest.hexdigest()
    return header


def _shards(path: Path) -> list[Path]:
    match = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)
    if not match:
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def _arrays(gguf: int) -> dict[str, list[int]]:
    arrays = {}
    for index in range(ggml("gguf_get_n_kv", c_int64, c_void_p)(gguf)):
        key = _text(gguf, "gguf_get_key", index)
        if key.startswith("tokenizer.") or _get(gguf, "kv_type", index, c_int) != _TYPE_ARRAY:
            continue
        element = _ELEMENT_TYPES.get(_get(gguf, "arr_type", index, c_int))
        if element and (length := _get(gguf, "arr_n", index)):
            data = ctypes.cast(_get(gguf, "arr_data", index), ctypes.POINTER(element))
            arrays[key] = [int(value) for value in data[:length]]
    return arrays


def _tensors(gguf: int) -> list[tuple[str, int, int]]:
    """Each tensor's name, offset in the file and size."""
    start = ggml("gguf_get_data_offset", c_size_t, c_void_p)(gguf)
    return [
        (
            _text(gguf, "gguf_get_tensor_name", index),
            start + _get(gguf, "tensor_offset", index),
            _get(gguf, "tensor_size", index),
        )
        for index in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(gguf))
    ]


def _get(gguf: int, what: str, index: int, result: type = c_size_t) -> int:
    return int(ggml(f"gguf_get_{what}", result, c_void_p, c_int64)(gguf, index))


def _text(gguf: int, function: str, index: int) -> str:
    return str(ggml(function, c_char_p, c_void_p, c_int64)(gguf, index), errors="replace")
