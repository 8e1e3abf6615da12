"""The settings of a pool: how many replicas, where they run, and on how much of a device."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from caravan.cluster.specs import EncoderSpec
from caravan.config.fields import AnyCase, Count, Integer, Number, Section, SettingError, Text
from caravan.llama.errors import OptionError
from caravan.llama.options import (
    MAX_SEQUENCES,
    MAX_THREADS,
    MAX_TOKENS,
    ContextOptions,
    KernelChoice,
    ModelOptions,
    SplitMode,
)

MAX_REPLICAS = 1024
MAX_STAGES = 64
MAX_IMAGE_TOKENS = 65_536

# Context options that are another spelling of a pool's own setting.
_SIZES = {"n_ctx": "kv_cells", "n_seq_max": "parallel", "n_threads": "threads"}
_MODEL_OPTIONS = {"n_gpu_layers", "split_mode", "tensor_split", "n_cpu_moe", "kernels"}

# The syntax of Ray's labels, which is that of Kubernetes.
_LABEL_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_LABEL_WORD}"
_LABEL_CONDITION = rf"!?({_LABEL_WORD}|in\({_LABEL_WORD}(, ?{_LABEL_WORD})*\))"
_ACCELERATOR_LABEL = "ray.io/accelerator-type"

_Replicas = Annotated[Count, Field(le=MAX_REPLICAS)]
Stages = Annotated[Count, Field(le=MAX_STAGES)]


class ScalingConfig(Section):
    """A number of replicas that follows the load."""

    min: Annotated[Integer, Field(ge=0)] = 1
    max: _Replicas
    up_delay_s: Annotated[Number, Field(ge=0)] = 10.0
    down_delay_s: Annotated[Number, Field(ge=1)] = 300.0

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise SettingError(f"cannot exceed max ({self.max})", "min")
        return self


class PoolSettings(Section):
    """What any pool has. A size left as None is chosen from the machine and the model."""

    replicas: int | ScalingConfig | None = None
    node_labels: dict[str, str] = {}
    accelerator_type: Text | None = None
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = None
    gpus: Annotated[Number, Field(ge=0, le=256)] | None = None

    @property
    def scaling(self) -> ScalingConfig | None:
        return self.replicas if isinstance(self.replicas, ScalingConfig) else None

    @property
    def most_replicas(self) -> int | None:
        return self.replicas.max if isinstance(self.replicas, ScalingConfig) else self.replicas

    @property
    def needs_gpu(self) -> bool:
        return bool(self.gpus or self.accelerator_type)

    @property
    def label_selector(self) -> dict[str, str]:
        kind = self.accelerator_type
        selector = self.node_labels | ({_ACCELERATOR_LABEL: kind} if kind else {})
        # Ray accepts a space after a comma, but its scheduler takes it for a part of the value.
        return {key: condition.replace(", ", ",") for key, condition in selector.items()}

    @field_validator("replicas", mode="before")
    @classmethod
    def _read_replicas(cls, value: object) -> object:
        """Left to the union, one mistake would be reported once for each of its members."""
        if isinstance(value, dict | ScalingConfig):
            return ScalingConfig.model_validate(value)
        return TypeAdapter(_Replicas | None).validate_python(value)

    @field_validator("node_labels", mode="before")
    @classmethod
    def _read_labels(cls, labels: object) -> object:
        if not isinstance(labels, dict):
            return labels
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in labels.items()}

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, gpus: float | None) -> float | None:
        if gpus and (gpus < 0.001 or (gpus > 1 and not gpus.is_integer())):
            raise ValueError("should be a whole number, or a fraction from 0.001 to 1")
        return gpus

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.accelerator_type and self.gpus == 0:
            raise SettingError("needs a GPU, but gpus is 0", "accelerator_type")
        for key, condition in self.label_selector.items():
            path = ("node_labels", key) if key in self.node_labels else ("accelerator_type",)
            if not re.fullmatch(_LABEL_KEY, key):
                raise SettingError("is not a label's name, such as example.com/zone", *path)
            if not re.fullmatch(_LABEL_CONDITION, condition):
                raise SettingError("should be a word, !word, in(a,b) or !in(a,b)", *path)
            if self.node_labels.get(key, condition).replace(", ", ",") != condition:
                raise SettingError(f"contradicts accelerator_type {condition}", *path)
        return self


class ReplicaSettings(PoolSettings):
    """The settings of replicas that run a language model."""

    n_gpu_layers: Annotated[Integer, Field(ge=-1)] | None = None
    split_mode: Annotated[SplitMode, AnyCase] | None = None
    tensor_split: list[Number] | None = None
    n_cpu_moe: Integer | None = None
    kernels: Annotated[KernelChoice, AnyCase] | None = None
    kv_cells: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    parallel: Annotated[Count, Field(le=MAX_SEQUENCES)] | None = None
    context: dict[str, Any] = {}

    @property
    def llama_model_options(self) -> dict[str, Any]:
        return self.model_dump(include=_MODEL_OPTIONS, exclude_none=True)

    @property
    def needs_gpu(self) -> bool:
        return super().needs_gpu or bool(self.n_gpu_layers)

    def check_context_options(self, *path: str | int) -> None:
        sizes = {"n_ctx": self.kv_cells or MAX_TOKENS, "n_seq_max": self.parallel or 1}
        _check_options(ContextOptions, self.context | sizes, *path)

    @model_validator(mode="after")
    def _check_model_options(self) -> Self:
        for name, value in self.llama_model_options.items():
            _check_options(ModelOptions, {name: value}, name)
        if self.n_gpu_layers and self.gpus == 0:
            raise SettingError("needs a GPU, but gpus is 0", "n_gpu_layers")
        if self.n_gpu_layers == 0 and self.gpus is None:
            if self.accelerator_type:
                raise SettingError("needs a GPU, but gpus is 0", "accelerator_type")
            self.gpus = 0
        if self.tensor_split:
            cards = max(card for card, share in enumerate(self.tensor_split, 1) if share)
            self.gpus = cards if self.gpus is None else self.gpus
            if cards > math.ceil(self.gpus):
                raise SettingError(f"has more shares than gpus ({self.gpus:g})", "tensor_split")
            if cards > 1 and self.split_mode == "none":
                raise SettingError("contradicts split_mode none", "tensor_split")
        if self.split_mode in ("row", "tensor") and (self.gpus or 0) < 2:
            raise SettingError(f"{self.split_mode} needs gpus to be 2 or more", "split_mode")
        return self

    @model_validator(mode="after")
    def _check_context(self) -> Self:
        self.context = {
            name: getattr(_check_options(ContextOptions, {name: value}, "context", name), name)
            for name, value in self.context.items()
            if value is not None
        }
        if self.context.get("kv_unified") is False:
            raise SettingError("cannot be off: sequences share one cache", "context", "kv_unified")
        for option, setting in _SIZES.items():
            if (value := self.context.pop(option, None)) is None:
                continue
            if (other := getattr(self, setting)) not in (None, value):
                raise SettingError(f"is {value}, but {setting} is {other}", "context", option)
            setattr(self, setting, value)
        if self.kv_cells and self.parallel and self.parallel > self.kv_cells:
            raise SettingError(f"cannot exceed kv_cells ({self.kv_cells})", "parallel")
        self.check_context_options("context")
        return self


class PoolConfig(ReplicaSettings):
    """Replicas of one GGUF."""

    model: Text
    revision: Text | None = None


class ExtraPoolConfig(ReplicaSettings):
    """More targets for a model, on other devices, with another context limit or role."""

    ctx_size: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    stages: Stages | None = None
    role: Annotated[Literal["mixed", "prefill"], AnyCase] = "mixed"

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role == "prefill":  # one on every device would leave none to decode in peace
            self.replicas = self.replicas or 1
        if self.ctx_size and self.kv_cells and self.ctx_size > self.kv_cells:
            raise SettingError(f"cannot exceed kv_cells ({self.kv_cells})", "ctx_size")
        if "embeddings" in self.context:
            raise SettingError("is the model's to set", "context", "embeddings")
        return self


class DraftConfig(PoolConfig):
    @model_validator(mode="before")
    @classmethod
    def _refuse_stages(cls, value: object) -> object:
        if isinstance(value, dict) and "stages" in value:
            raise SettingError("is for targets: a draft runs whole, on one device", "stages")
        return value

    @model_validator(mode="after")
    def _check_generates(self) -> Self:
        if self.context.pop("embeddings", False):
            raise SettingError("cannot be true for a draft", "context", "embeddings")
        return self


class EncoderConfig(PoolSettings):
    """The replicas that run a model's projector."""

    cache_mb: Annotated[Integer, Field(ge=0)] = EncoderSpec.cache_mb
    image_min_tokens: Annotated[Count, Field(le=MAX_IMAGE_TOKENS)] | None = None
    image_max_tokens: Annotated[Count, Field(le=MAX_IMAGE_TOKENS)] | None = None

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if (most := self.image_max_tokens) and (self.image_min_tokens or 0) > most:
            raise SettingError(f"cannot exceed image_max_tokens ({most})", "image_min_tokens")
        if (self.gpus or 0) > 1:
            raise SettingError("cannot exceed 1: a projector is not split among GPUs", "gpus")
        return self


def _check_options(
    options: type[ContextOptions | ModelOptions], values: dict[str, Any], *path: str | int
) -> object:
    try:
        return options.from_mapping(values)
    except OptionError as error:
        raise SettingError(str(error).removeprefix(f"{path[-1]} "), *path) from None
