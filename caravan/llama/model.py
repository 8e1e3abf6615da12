"""A GGUF's weights and what is known about them."""

import ctypes
import hashlib
import os
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from caravan.llama.errors import LoadError
from caravan.llama.kernels import KernelsInUse, choose_kernels
from caravan.llama.library import explain, forget_errors, initialise, lib
from caravan.llama.native import Native, Owner
from caravan.llama.options import CacheType, ModelOptions
from caravan.llama.params import model_params
from caravan.llama.shape import Header, Shape, read_header
from caravan.llama.vocabulary import Vocabulary

MemoryKind = Literal["attention", "window", "recurrent", "none"]


class Model(Owner):
    """Takes the fields of `ModelOptions`. Closing it closes its contexts and its vocabulary."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._dependants: weakref.WeakSet[Owner] = weakref.WeakSet()
        self.options = ModelOptions.from_mapping(options)
        self.path = Path(path).expanduser().absolute()
        if not self.path.is_file():
            raise LoadError(f"cannot load {self.path}: no such file")
        self.kernels = choose_kernels("stock" if self.options.vocab_only else self.options.kernels)
        native = _load(self.path, self.options, self.kernels)
        self.metadata = _read_metadata(native.pointer)
        if not lib.llama_vocab_type(lib.llama_model_get_vocab(native.pointer)):
            raise LoadError(f"cannot load {self.path}: it has no tokeniser")
        self.architecture = self.metadata["general.architecture"]
        self.vocabulary = Vocabulary(native, self.metadata)
        self._dependants.add(self.vocabulary)
        self._native = native

        # From the metadata, because llama.cpp reads no dimensions with `vocab_only`.
        self.n_ctx_train = int(self._setting("context_length") or 0)
        self.n_embd = int(self._setting("embedding_length") or 0)
        self.window_tokens: int = (
            int(self._setting("attention.sliding_window") or 0)
            if self.options.vocab_only
            else lib.llama_model_n_swa(native.pointer)
        )
        self.memory_kind = self._memory_kind(native.pointer)
        if not self.options.vocab_only:
            _ = self._header  # read now, in case the file is replaced later

    def close(self) -> None:
        for dependant in list(self._dependants):
            dependant.close()
        super().close()

    def chat_template(self, name: str | None = None) -> str | None:
        """The default template, or a named one such as "tool_use"."""
        return self.metadata.get("tokenizer.chat_template" + (f".{name}" if name else ""))

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        return self.vocabulary.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return self.vocabulary.detokenize(tokens, special=special)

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
        """Of the architecture's settings and a sample of every tensor, whatever the file's name."""
        settings = sorted(x for x in self.metadata.items() if x[0].startswith(self.architecture))
        return hashlib.sha256(f"{settings}{self._header.digest}".encode()).hexdigest()[:32]

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.metadata, self._header)

    def kv_bytes_per_cell(self, type_k: CacheType = "f16", type_v: CacheType = "f16") -> int:
        """An estimate, in which layers with a sliding window count in full, as with `swa_full`."""
        return 0 if self.memory_kind == "none" else self.shape.kv_bytes_per_cell(type_k, type_v)

    def state_bytes_per_sequence(self) -> int:
        """An estimate of the recurrent state, which each sequence id costs whatever its length."""
        return self.shape.state_bytes_per_sequence()

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}{', closed' if self.closed else ''})"

    def _lend(self, dependant: Owner) -> Native:
        """The weights, for an object that is to be closed with this model."""
        self._dependants.add(dependant)
        return self._hold()

    @cached_property
    def _header(self) -> Header:
        return read_header(self.path)

    def _setting(self, key: str) -> str | None:
        return self.metadata.get(f"{self.architecture}.{key}")

    def _memory_kind(self, pointer: int) -> MemoryKind:
        if self._setting("attention.causal") == "false" or not lib.llama_model_has_decoder(pointer):
            return "none"
        if lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer):
            return "recurrent"
        return "window" if self.window_tokens else "attention"


def _load(path: Path, options: ModelOptions, kernels: KernelsInUse) -> Native:
    initialise()
    params = model_params(options)
    forget_errors()
    with kernels.loading(path, options.load_mode, params):
        pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not pointer:
        raise LoadError(explain(f"cannot load {path}"))

    def free(pointer: int, _outlives_model: object = params) -> None:
        lib.llama_model_free(pointer)

    return Native(pointer, free)


def _read_metadata(pointer: int) -> dict[str, str]:
    def text(read: Any, index: int) -> str:
        buffer = ctypes.create_string_buffer(read(pointer, index, None, 0) + 1)
        read(pointer, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    key, value = lib.llama_model_meta_key_by_index, lib.llama_model_meta_val_str_by_index
    return {text(key, n): text(value, n) for n in range(lib.llama_model_meta_count(pointer))}
