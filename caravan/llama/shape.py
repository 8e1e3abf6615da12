"""A model's dimensions, and estimates from them of what its sequences cost in memory."""

import hashlib
from collections.abc import Mapping
from ctypes import c_int, c_int64, c_size_t
from dataclasses import dataclass, field
from pathlib import Path

from caravan.llama.gguf_file import read_gguf, shard_paths
from caravan.llama.library import ggml
from caravan.llama.options import CacheType
from caravan.llama.params import CACHE_TYPES

_SAMPLE_BYTES = 256
_bytes_of = ggml("ggml_row_size", c_size_t, c_int, c_int64)


@dataclass
class Header:
    """What llama.cpp reads from a GGUF's files but does not tell."""

    arrays: dict[str, list[int]] = field(default_factory=dict)  # settings given for each layer
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    digest: str = ""  # of a sample of every tensor, so that a fine-tune differs from its base


def read_header(path: Path) -> Header:
    """Of a model that llama.cpp has loaded, and whose tensor types it therefore knows."""
    header, digest = Header(), hashlib.sha256()
    for shard in shard_paths(path):
        gguf = read_gguf(shard)
        header.arrays |= {
            key: [int(item) for item in value]
            for key, value in gguf.metadata.items()
            if isinstance(value, tuple) and value and isinstance(value[0], int)
            if not key.startswith("tokenizer.")
        }
        with shard.open("rb", buffering=0) as file:
            for name, tensor in gguf.tensors.items():
                size = header.tensor_bytes[name] = _bytes_of(tensor.kind, tensor.values)
                file.seek(tensor.offset + size // 2)
                digest.update(name.encode() + file.read(min(_SAMPLE_BYTES, size - size // 2)))
    header.digest = digest.hexdigest()
    return header


_STATE_VALUE_BYTES = 4
_RECURRENT_TENSORS = ("ssm_", "shortconv", "time_mix")
_ATTENTION_TENSORS = ("attn_k.", "attn_kv", "attn_output.")


class Shape:
    def __init__(self, metadata: Mapping[str, str], header: Header) -> None:
        self._prefix = metadata.get("general.architecture", "") + "."
        self._metadata = metadata
        self._header = header

    def number(self, key: str, layer: int = 0) -> int:
        """A setting of the architecture, such as "block_count". Zero if the model lacks it."""
        if values := self._header.arrays.get(self._prefix + key):
            return values[min(layer, len(values) - 1)]
        text = self._metadata.get(self._prefix + key, "")
        return int(text) if text.isdecimal() else 0

    def head_sizes(self) -> tuple[int, int]:
        """Values in one head's key, and in its value."""
        heads = max((self.number("attention.head_count", n) for n in self._layers()), default=0)
        plain = self.number("embedding_length") // heads if heads else 0
        key, value = self.number("attention.key_length"), self.number("attention.value_length")
        return key or plain, value or plain

    def kv_bytes_per_cell(self, type_k: CacheType, type_v: CacheType) -> int:
        key, value = self.head_sizes()
        if self.number("attention.key_length_mla"):
            value = 0  # latent attention reads its values from the keys
        recurrent = self._layers_with(_RECURRENT_TENSORS) - self._layers_with(_ATTENTION_TENSORS)
        heads = sum(
            self.number("attention.head_count_kv", layer)
            if self._has("attention.head_count_kv")
            else self.number("attention.head_count", layer)
            for layer in self._layers()
            if layer not in recurrent
        )
        per_head = key * _bytes_of(CACHE_TYPES[type_k], 32) + value * _bytes_of(
            CACHE_TYPES[type_v], 32
        )
        return int(heads * per_head // 32)

    def state_bytes_per_sequence(self) -> int:
        width = self.number("embedding_length")
        if head := self.number("wkv.head_size"):
            values = width * (head + (self.number("token_shift_count") or 2))
        elif cache := self.number("shortconv.l_cache"):
            values = width * (cache - 1)
        else:
            inner, state = self.number("ssm.inner_size"), self.number("ssm.state_size")
            history = max(0, self.number("ssm.conv_kernel") - 1)
            if head := self.number("kda.head_dim"):
                inner = head * self.number("attention.head_count")
                values = inner * (3 * history + head)
            else:
                groups = self.number("ssm.group_count")
                values = history * (inner + 2 * groups * state) + inner * state
        return values * _STATE_VALUE_BYTES * len(self._layers_with(_RECURRENT_TENSORS))

    def _has(self, key: str) -> bool:
        return self._prefix + key in self._metadata or self._prefix + key in self._header.arrays

    def _layers(self) -> range:
        return range(self.number("block_count") - self.number("nextn_predict_layers"))

    def _layers_with(self, prefixes: tuple[str, ...]) -> set[int]:
        names = (name.split(".", 2) for name in self._header.tensor_bytes)
        return {
            int(name[1])
            for name in names
            if len(name) == 3 and name[0] == "blk" and name[2].startswith(prefixes)
        }
