"""What llama.cpp reads from a model's files but does not expose: arrays and tensor sizes."""

import hashlib
from ctypes import c_int, c_int64, c_size_t
from dataclasses import dataclass, field
from pathlib import Path

from caravan.llama.gguf_file import read_gguf, shard_paths
from caravan.llama.library import ggml

_SAMPLE_BYTES = 256


@dataclass
class Header:
    arrays: dict[str, list[int]] = field(default_factory=dict)  # settings given for each layer
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    digest: str = ""  # of a sample of every tensor, so that a fine-tune differs from its base


def read_header(path: Path) -> Header:
    """Call it only for a model that llama.cpp has loaded, and so knows the tensor types of."""
    header, digest = Header(), hashlib.sha256()
    bytes_of = ggml("ggml_row_size", c_size_t, c_int, c_int64)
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
                size = header.tensor_bytes[name] = bytes_of(tensor.kind, tensor.values)
                file.seek(tensor.offset + size // 2)
                digest.update(name.encode() + file.read(min(_SAMPLE_BYTES, size - size // 2)))
    header.digest = digest.hexdigest()
    return header
