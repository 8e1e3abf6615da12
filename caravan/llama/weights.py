"""A model as llama.cpp holds it, and what its metadata says."""

import ctypes
import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from caravan.llama.errors import LoadError
from caravan.llama.header import Header, read_header
from caravan.llama.library import explain, forget_errors, lib
from caravan.llama.native import Native, Owner

MemoryKind = Literal["attention", "window", "recurrent", "none"]

# Their caches are compressed as they go, so they can no more go back than a recurrent state can.
COMPRESSING_ARCHITECTURES = ("deepseek4", "deepseek41")


class Weights(Owner):
    """What a `Model` has in common with an `Outline`, which has no data in its tensors."""

    def __init__(self, path: Path, params: Any) -> None:
        self.path = path
        forget_errors()
        pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise LoadError(explain(f"cannot load {path}"))

        def free(pointer: int, _outlives_model: object = params) -> None:
            lib.llama_model_free(pointer)

        self._native = Native(pointer, free)
        self.metadata = _read_metadata(pointer)
        self.architecture = self.metadata["general.architecture"]
        # From the metadata, because llama.cpp reads no dimensions with `vocab_only`.
        self.n_ctx_train = self._number("context_length")
        self.n_embd = self._number("embedding_length")
        self.window_tokens: int = (
            self._number("attention.sliding_window")
            if params.vocab_only
            else lib.llama_model_n_swa(pointer)
        )
        self.memory_kind = self._memory_kind(pointer)

    @property
    def size_bytes(self) -> int:
        return sum(self._header.tensor_bytes.values())

    @property
    def has_rank_head(self) -> bool:
        return any(name.startswith("cls.") for name in self._header.tensor_bytes)

    @property
    def position_limit(self) -> int | None:
        """Learned position embeddings, unlike RoPE, end with the trained context."""
        return self.n_ctx_train if "position_embd.weight" in self._header.tensor_bytes else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the architecture's settings and a sample of every tensor."""
        settings = sorted(x for x in self.metadata.items() if x[0].startswith(self.architecture))
        return hashlib.sha256(f"{settings}{self._header.digest}".encode()).hexdigest()[:32]

    @cached_property
    def _header(self) -> Header:
        return read_header(self.path)

    def _number(self, key: str) -> int:
        """A setting of the architecture: its largest if it differs by layer, and 0 if absent."""
        text = self.metadata.get(key := f"{self.architecture}.{key}")
        if text is None and key.endswith("head_count"):  # llama.cpp's metadata has no arrays
            return max(self._header.arrays.get(key, [0]))
        return int(text) if text and text.isdecimal() else 0

    def _memory_kind(self, pointer: int) -> MemoryKind:
        causal = self.metadata.get(f"{self.architecture}.attention.causal") != "false"
        if not (causal and lib.llama_model_has_decoder(pointer)):
            return "none"
        has_state = lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        if has_state or self.architecture in COMPRESSING_ARCHITECTURES:
            return "recurrent"
        return "window" if self.window_tokens else "attention"


def _read_metadata(pointer: int) -> dict[str, str]:
    def text(read: Any, index: int) -> str:
        buffer = ctypes.create_string_buffer(read(pointer, index, None, 0) + 1)
        read(pointer, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    key, value = lib.llama_model_meta_key_by_index, lib.llama_model_meta_val_str_by_index
    return {text(key, n): text(value, n) for n in range(lib.llama_model_meta_count(pointer))}
