"""Options, as the structures that llama.cpp takes."""

import ctypes
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

from caravan.kernels.ggml import GGML_TYPES
from caravan.llama.devices import Device
from caravan.llama.errors import OptionError
from caravan.llama.library import ggml, lib
from caravan.llama.options import (
    EXPERT_TENSORS,
    NO_ROW_SPLIT,
    AttentionType,
    CacheType,
    ContextOptions,
    EngineModelOptions,
    LoadMode,
    ModelOptions,
    PoolingType,
    RopeScalingType,
    SplitMode,
)


def _numbered(literal: object, first: int) -> dict[str, int]:
    """These literals list their values in the order of llama.cpp's enums."""
    return {name: number for number, name in enumerate(get_args(literal), first)}


_CACHE_TYPES = {name: GGML_TYPES[name.upper()] for name in get_args(CacheType)}
POOLING_TYPES = _numbered(PoolingType, -1)
_ENUMS = {
    "pooling_type": POOLING_TYPES,
    "rope_scaling_type": _numbered(RopeScalingType, -1),
    "attention_type": _numbered(AttentionType, -1),
    "flash_attn": {"auto": -1, "disabled": 0, "enabled": 1},
    "type_k": _CACHE_TYPES,
    "type_v": _CACHE_TYPES,
}


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def context_params(options: ContextOptions) -> Any:
    params = lib.llama_context_default_params()
    for name, value in asdict(options).items():
        member = "flash_attn_type" if name == "flash_attn" else name
        setattr(params, member, _ENUMS[name][value] if name in _ENUMS else value)
    return params


def model_params(options: ModelOptions, gpus: Sequence[Device]) -> Any:
    """llama.cpp keeps pointers into the result, so it must live as long as the model."""
    params = lib.llama_model_default_params()
    if options.split_mode == "row" and (gpu := next((g for g in gpus if not g.splits_rows), None)):
        raise OptionError(NO_ROW_SPLIT.format(gpu.backend))
    # Left null, this would have llama.cpp open every GPU, even to read a vocabulary.
    params.gpus = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.pointer for gpu in gpus))
    params.devices = ctypes.addressof(params.gpus)
    params.vocab_only = options.vocab_only
    params.load_mtp = isinstance(options, EngineModelOptions) and options.load_mtp
    params.n_gpu_layers = options.n_gpu_layers
    params.main_gpu = options.main_gpu
    params.split_mode = _numbered(SplitMode, 0)[options.split_mode]
    params.load_mode = _numbered(LoadMode, -1)[options.load_mode]
    if options.tensor_split:
        limit = lib.llama_max_devices()
        if len(options.tensor_split) > limit:
            raise OptionError(f"tensor_split should have at most {limit} shares")
        params.tensor_split = (ctypes.c_float * limit)(*options.tensor_split)
    if options.n_cpu_moe:
        cpu = ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        layers = "|".join(map(str, range(options.n_cpu_moe)))
        experts = _Override(rf"blk\.({layers})\.{EXPERT_TENSORS}".encode(), cpu)
        params.overrides = (_Override * 2)(experts)  # ends with a null
        params.tensor_buft_overrides = ctypes.addressof(params.overrides)
    return params
