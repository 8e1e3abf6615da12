"""The options of a model and of a context. They can be checked without loading llama.cpp."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from msgspec import Meta, ValidationError, convert, inspect

from caravan.errors import did_you_mean
from caravan.llama.errors import OptionError
from caravan.llama.host import usable_cpus

MAX_SEQUENCES = 256
MAX_THREADS = 512
MAX_TOKENS = 2**24
EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"  # what `n_cpu_moe` keeps on the CPU
NO_ROW_SPLIT = "split_mode row does not work on {}: use tensor, which splits every layer too"
_MAX_FLOAT32 = 3e38

CacheType = Literal["f16", "f32", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
PoolingType = Literal["unspecified", "none", "mean", "cls", "last", "rank"]
FlashAttention = Literal["auto", "enabled", "disabled"]
RopeScalingType = Literal["unspecified", "none", "linear", "yarn", "longrope"]
AttentionType = Literal["unspecified", "causal", "non_causal"]
SplitMode = Literal["none", "layer", "row", "tensor"]
KernelChoice = Literal["auto", "caravan", "stock"]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"]


TokenCount = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Threads = Annotated[int, Meta(ge=1, le=MAX_THREADS)]
NotNegative = Annotated[float, Meta(ge=0, le=_MAX_FLOAT32)]
YarnFactor = Annotated[float, Meta(ge=-1, le=_MAX_FLOAT32)]

_SHARES = "a list of shares, none negative and not all zero"
_DERIVED: Any = None  # a default that is filled in from other fields


@dataclass(frozen=True, kw_only=True)
class _Options:
    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown name is an OptionError that suggests a known one."""
        known = [option.name for option in fields(cls)]
        for name in values:
            if name not in known:
                hint = did_you_mean(str(name), known, f"there are {', '.join(known)}")
                raise OptionError(f"unknown option {name!r}{hint}")
        return cls(**values)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if isinstance(value, str) and isinstance(option.default, float):
                with suppress(ValueError):
                    value = float(value)  # flags are text, and so is YAML's 1e6
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, checked(option.name, value, option.type))

    def _fill(self, name: str, value: int) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(_Options):
    vocab_only: bool = False
    devices: tuple[str, ...] | None = None  # GPUs by llama.cpp's names, such as CUDA0; None is all
    n_gpu_layers: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1  # -1 is all of them
    split_mode: SplitMode = "layer"
    main_gpu: Annotated[int, Meta(ge=0, le=255)] = 0
    tensor_split: tuple[NotNegative, ...] | None = None  # each GPU's share of the weights
    n_cpu_moe: Annotated[int, Meta(ge=0, le=4096)] = 0  # layers whose experts stay on the CPU
    load_mode: LoadMode = "auto"
    kernels: KernelChoice = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_split is not None and not any(self.tensor_split):
            raise OptionError(f"tensor_split should be {_SHARES}, not {list(self.tensor_split)}")


@dataclass(frozen=True, kw_only=True)
class ContextOptions(_Options):
    n_ctx: TokenCount = 2048
    n_batch: TokenCount = _DERIVED  # n_ctx
    n_ubatch: TokenCount = 512
    n_threads: Threads = _DERIVED  # the usable CPUs
    n_threads_batch: Threads = _DERIVED  # n_threads
    n_seq_max: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    n_outputs_max: TokenCount = _DERIVED  # n_batch
    embeddings: bool = False
    pooling_type: PoolingType = "unspecified"
    type_k: CacheType = "f16"
    type_v: CacheType = "f16"
    flash_attn: FlashAttention = "auto"
    offload_kqv: bool = True
    op_offload: bool = True
    rope_scaling_type: RopeScalingType = "unspecified"
    # Zero in the next two and the last, and -1 in the YaRN factors, keep the model's own value.
    rope_freq_base: NotNegative = 0.0
    rope_freq_scale: NotNegative = 0.0
    yarn_ext_factor: YarnFactor = -1.0
    yarn_attn_factor: YarnFactor = -1.0
    yarn_beta_fast: YarnFactor = -1.0
    yarn_beta_slow: YarnFactor = -1.0
    yarn_orig_ctx: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    attention_type: AttentionType = "unspecified"
    no_perf: bool = True
    swa_full: bool = True
    kv_unified: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fill("n_batch", self.n_ctx)
        self._fill("n_threads", min(usable_cpus(), MAX_THREADS))
        self._fill("n_threads_batch", self.n_threads)
        self._fill("n_outputs_max", self.n_batch)
        for name in ("n_ctx", "n_batch", "n_outputs_max"):
            if self.n_seq_max > getattr(self, name):
                raise OptionError(
                    f"n_seq_max ({self.n_seq_max}) must not exceed {name} ({getattr(self, name)})"
                )
        if self.type_v.startswith("q") and self.flash_attn == "disabled":
            raise OptionError(f"type_v {self.type_v} needs flash_attn, which is disabled")


@dataclass(frozen=True, kw_only=True)
class EngineModelOptions(ModelOptions):
    load_mtp: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineContextOptions(ContextOptions):
    """With those that only Caravan's own engines set."""

    n_rs_seq: int = 0  # snapshots of each recurrent state
    ctx_type: int = 0
    ctx_other: int = 0  # the address of the context that a head guesses for


def checked(name: str, value: object, kind: Any) -> Any:
    """The value as that type, or an OptionError."""
    try:
        return convert(_plain(value), kind)
    except ValidationError:
        match info := inspect.type_info(kind):
            case inspect.IntType() | inspect.FloatType():
                whole = "whole " if isinstance(info, inspect.IntType) else ""
                bounds = (("from", info.ge), ("up to", info.le))
                limits = "".join(f" {word} {n}" for word, n in bounds if n is not None)
                wanted = f"a {whole}number{limits}"
            case inspect.LiteralType():
                wanted = f"one of {', '.join(get_args(kind))}"
            case _:
                listed = "a list of names" if name == "devices" else _SHARES
                wanted = "true or false" if kind is bool else listed
        raise OptionError(f"{name} should be {wanted}, not {value!r}") from None


def _plain(value: object) -> object:
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
