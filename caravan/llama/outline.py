"""Asks llama.cpp what a model and a context would take of each device, without loading either."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_size_t, c_void_p
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from caravan.llama.compatibility import open_context, round_for_pooling
from caravan.llama.devices import Device
from caravan.llama.gguf_file import read_gguf
from caravan.llama.header import Header, read_header
from caravan.llama.heads import head_options
from caravan.llama.library import ggml, initialise, lib, quietly
from caravan.llama.native import Native
from caravan.llama.options import CacheType, EngineContextOptions, ModelOptions
from caravan.llama.params import model_params
from caravan.llama.weights import Weights

CELL_PADDING = 256  # llama.cpp rounds a cache up to this


class Use(NamedTuple):
    """The memory that a model takes on one device."""

    weight_bytes: int = 0
    cache_bytes: int = 0
    buffer_bytes: int = 0  # for a decode's intermediate results


class Footprint(NamedTuple):
    host: Use
    gpus: list[Use]


class Outline(Weights):
    """A model loaded with `no_alloc`: its tensors have shapes and devices, but no data."""

    def __init__(self, path: Path, options: ModelOptions, gpus: Sequence[Device]) -> None:
        initialise()
        self.gpus = gpus
        self._file_info = _read_once(path, path.stat().st_mtime_ns if path.exists() else 0)
        self._cache_bytes = lru_cache(self._measure_cache)
        if options.split_mode != "none":  # it cannot measure the others, which take about the same
            options = replace(options, split_mode="layer")
        params = model_params(replace(options, load_mode="none"), gpus)
        params.no_alloc, params.use_extra_bufts = True, False
        params.kv_overrides = self._file_info.without_vocabulary
        with quietly():
            super().__init__(path, params)
        self.layers = self._number("block_count")

    def measure(self, options: dict[str, Any], head: "Outline | None" = None) -> Footprint:
        """`head` is the outline with the model's MTP head, which may be this one."""
        with quietly():
            contexts = [self._open(options)]
            if head:
                contexts.append(head._open(head_options(options, head, contexts[0].pointer)))
        places = {gpu.pointer: [0, 0, 0] for gpu in self.gpus}
        host = [0, 0, 0]
        for context in contexts:
            for buffer_type, *sizes in _breakdown(context.pointer):
                if head is self and context is not contexts[0]:
                    sizes[0] = 0  # the same weights
                on_host = ggml("ggml_backend_buft_is_host", c_bool, c_void_p)(buffer_type)
                device = ggml("ggml_backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
                totals = host if on_host else places.get(device, host)
                totals[:] = map(sum, zip(totals, sizes, strict=True))
        return Footprint(Use(*host), [Use(*totals) for totals in places.values()])

    def cell_bytes(self, type_k: CacheType, type_v: CacheType, swa_full: bool = True) -> int:
        """Without `swa_full`, of the layers that have no window."""
        first = CELL_PADDING if swa_full else self.window_tokens + 4 * CELL_PADDING
        small, large = (
            self._cache_bytes(cells, 1, type_k, type_v, swa_full)
            for cells in (first, first + CELL_PADDING)
        )
        return (large - small) // CELL_PADDING

    def state_bytes(self) -> int:
        one, two = (self._cache_bytes(CELL_PADDING, ids, "f16", "f16", True) for ids in (1, 2))
        return two - one

    def checkpoint_bytes(self, type_k: CacheType, type_v: CacheType) -> int:
        """The size of one sequence's window and recurrent state."""
        size = self.state_bytes() if self.memory_kind == "recurrent" else 0
        if self.window_tokens:
            whole, outside = (self.cell_bytes(type_k, type_v, full) for full in (True, False))
            size += self.window_tokens * (whole - outside)
        return size

    def _open(self, options: dict[str, Any]) -> Native:
        chosen = EngineContextOptions.from_mapping(options)
        return open_context(self, round_for_pooling(self, chosen))

    @property
    def _header(self) -> Header:
        self._file_info.header = self._file_info.header or read_header(self.path)
        return self._file_info.header

    def _measure_cache(
        self, cells: int, ids: int, type_k: CacheType, type_v: CacheType, swa_full: bool
    ) -> int:
        if self.memory_kind == "none":
            return 0
        sizes = {"n_ctx": cells, "n_seq_max": ids, "swa_full": swa_full}
        host, gpus = self.measure(sizes | {"type_k": type_k, "type_v": type_v})
        return sum(use.cache_bytes for use in (host, *gpus))


class _FileInfo:
    """What the outlines of one file share."""

    def __init__(self, path: Path) -> None:
        metadata = read_gguf(path).metadata
        self.header: Header | None = None  # safe to read once llama.cpp has accepted the file
        # Building the tokeniser would take most of the time, and only its size matters.
        self.without_vocabulary = overrides = (lib.llama_model_kv_override * 3)()
        overrides[0].tag, overrides[0].key = lib.LLAMA_KV_OVERRIDE_TYPE_STR, b"tokenizer.ggml.model"
        overrides[0].value.val_str = b"none"
        overrides[1].key = f"{metadata.get('general.architecture')}.vocab_size".encode()[:127]
        overrides[1].value.val_i64 = len(metadata.get("tokenizer.ggml.tokens", ()))


@lru_cache(4)
def _read_once(path: Path, _modified_ns: int) -> _FileInfo:
    return _FileInfo(path)


class _Map(ctypes.Structure):
    _fields_ = (("words", c_size_t * 6),)


def _breakdown(context: int) -> Iterator[tuple[int, int, int, int]]:
    """Each buffer type, with its bytes of weights, of cache and for computing.

    llama.cpp returns these only as a C++ `std::map`, so this walks that tree. The two standard
    libraries put its links in different places.
    """
    ask: Any = ggml("_Z26llama_get_memory_breakdownPK13llama_context", _Map, c_void_p)
    root, left = (2, 2) if hasattr(lib._lib, "_ZSt20__throw_length_errorPKc") else (1, 0)
    nodes = [ask(context).words[root]]
    while nodes:
        if address := nodes.pop():
            words = (c_size_t * 8).from_address(address)
            nodes += words[left : left + 2]
            yield words[4], words[5], words[6], words[7]
            ggml("_ZdlPv", None, c_void_p)(address)  # `operator delete`
