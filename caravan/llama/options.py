"""The options of a model and of a context. They can be checked without loading llama.cpp."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args, get_origin

from caravan.llama.errors import OptionError
from caravan.llama.host import usable_cpus

MAX_SEQUENCES = 256
MAX_THREADS = 512
MAX_TOKENS = 2**24
EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"  # what `n_cpu_moe` keeps on the CPU
_MAX_FLOAT32 = 3e38

CacheType = Literal["f16", "f32", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
PoolingType = Literal["unspecified", "none", "mean", "cls", "last", "rank"]
FlashAttention = Literal["auto", "enabled", "disabled"]
RopeScalingType = Literal["unspecified", "none", "linear", "yarn", "longrope"]
AttentionType = Literal["unspecified", "causal", "non_causal"]
SplitMode = Literal["none", "layer", "row", "tensor"]
KernelChoice = Literal["auto", "caravan", "stock"]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"]


def _number(default: float | None, low: float, high: float = _MAX_FLOAT32) -> Any:
    """A field with bounds. A default of None is filled in from other fields."""
    return field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class _Options:
    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown name is an OptionError that suggests a known one."""
        known = [option.name for option in fields(cls)]
        for name in values:
            if name not in known:
                close = difflib.get_close_matches(str(name).lower(), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
                raise OptionError(f"unknown option {name!r}; {hint}")
        return cls(**values)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _checked(option, value))

    def _fill(self, name: str, value: int) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(_Options):
    vocab_only: bool = False
    n_gpu_layers: int = _number(-1, -1, 2**31 - 1)  # -1 is all of them
    split_mode: SplitMode = "layer"
    main_gpu: int = _number(0, 0, 255)
    tensor_split: tuple[float, ...] | None = None  # each GPU's share of the weights
    n_cpu_moe: int = _number(0, 0, 4096)  # the experts of this many layers stay on the CPU
    load_mode: LoadMode = "auto"
    kernels: KernelChoice = "auto"


@dataclass(frozen=True, kw_only=True)
class ContextOptions(_Options):
    n_ctx: int = _number(2048, 1, MAX_TOKENS)
    n_batch: int = _number(None, 1, MAX_TOKENS)  # n_ctx
    n_ubatch: int = _number(512, 1, MAX_TOKENS)
    n_threads: int = _number(None, 1, MAX_THREADS)  # the usable CPUs
    n_threads_batch: int = _number(None, 1, MAX_THREADS)  # n_threads
    n_seq_max: int = _number(1, 1, MAX_SEQUENCES)
    n_outputs_max: int = _number(None, 1, MAX_TOKENS)  # n_batch
    embeddings: bool = False
    pooling_type: PoolingType = "unspecified"
    type_k: CacheType = "f16"
    type_v: CacheType = "f16"
    flash_attn: FlashAttention = "auto"
    offload_kqv: bool = True
    op_offload: bool = True
    rope_scaling_type: RopeScalingType = "unspecified"
    # Zero in the next two and the last, and -1 in the YaRN factors, keep the model's own value.
    rope_freq_base: float = _number(0.0, 0)
    rope_freq_scale: float = _number(0.0, 0)
    yarn_ext_factor: float = _number(-1.0, -1)
    yarn_attn_factor: float = _number(-1.0, -1)
    yarn_beta_fast: float = _number(-1.0, -1)
    yarn_beta_slow: float = _number(-1.0, -1)
    yarn_orig_ctx: int = _number(0, 0, MAX_TOKENS)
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


def _checked(option: Field[Any], value: object) -> object:
    """The value in its field's own type."""
    if option.type is bool:
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    elif get_origin(option.type) is Literal:
        if isinstance(value, str) and value.strip().lower() in get_args(option.type):
            return value.strip().lower()
        wanted = f"one of {', '.join(get_args(option.type))}"
    elif option.type is int:
        low, high = option.metadata["low"], option.metadata["high"]
        if isinstance(value, Integral) and low <= _real(value) <= high:
            return int(value)
        wanted = f"a whole number from {low} to {high}"
    elif option.type is float:
        if option.metadata["low"] <= _real(value) <= option.metadata["high"]:
            return _real(value)
        wanted = f"a finite number, at least {option.metadata['low']}"
    else:
        shares = tuple(map(_real, value)) if isinstance(value, list | tuple) else ()
        if any(shares) and all(0 <= share <= _MAX_FLOAT32 for share in shares):
            return shares
        wanted = "a list of shares, none negative and not all zero"
    raise OptionError(f"{option.name} should be {wanted}, not {value!r}")


def _real(value: object) -> float:
    """NaN, which is in no range, for what is not a number. YAML reads 1e6 as text."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan
