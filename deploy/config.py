"""Every setting of a cluster. The config file, the command's flags and `build_app` fill this."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    field_validator,
    model_validator,
)

from caravan.actors.llama.errors import OptionError
from caravan.actors.llama.options import (
    MAX_SEQUENCES,
    MAX_THREADS,
    MAX_TOKENS,
    ContextOptions,
    ModelOptions,
    SplitMode,
)
from caravan.actors.specs import Policy, RouterSpec, Task
from caravan.deploy.config_keys import keys_in_environment, keys_in_file

MAX_GAMMA = 64
MAX_REPLICAS = 1024

# Context options that are another spelling of a pool's own setting.
_SIZES = {"n_ctx": "kv_cells", "n_seq_max": "parallel", "n_threads": "threads"}
_MODEL_OPTIONS = {"n_gpu_layers", "split_mode", "tensor_split", "n_cpu_moe"}


class SettingError(ValueError):
    """A fault in one setting, found by a validator of the section that holds it."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # YAML's yes and no would pass as 1 and 0
        raise ValueError("should be a number")
    return value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_not_boolean), Field(lt=2**31)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(_lowered)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class SamplingDefaults(Section):
    """What a request gets for the sampling fields that it leaves out."""

    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_k: Annotated[Integer, Field(ge=0)] | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    repeat_penalty: Annotated[Number, Field(gt=0)] | None = None
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None


class AliasConfig(Section):
    """Another name for a model's replicas. What it sets overrides the model's own settings."""

    name: Text
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    sampling: SamplingDefaults = SamplingDefaults()

    @model_validator(mode="before")
    @classmethod
    def _read_plain_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str | int | float) else value


class PoolConfig(Section):
    """Replicas of one GGUF. A size left as None is chosen from the machine and the model."""

    model: Text
    revision: Text | None = None
    replicas: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = None
    gpus: Annotated[Number, Field(ge=0, le=256)] | None = None
    n_gpu_layers: Annotated[Integer, Field(ge=-1)] | None = None
    split_mode: Annotated[SplitMode, AnyCase] | None = None
    tensor_split: list[Number] | None = None
    n_cpu_moe: Integer | None = None
    kv_cells: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    parallel: Annotated[Count, Field(le=MAX_SEQUENCES)] | None = None
    context: dict[str, Any] = {}

    @property
    def llama_model_options(self) -> dict[str, Any]:
        return self.model_dump(include=_MODEL_OPTIONS, exclude_none=True)

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, gpus: float | None) -> float | None:
        if gpus and (gpus < 0.001 or (gpus > 1 and not gpus.is_integer())):
            raise ValueError("should be a whole number, or a fraction from 0.001 to 1")
        return gpus

    @model_validator(mode="after")
    def _check_model_options(self) -> Self:
        for name, value in self.llama_model_options.items():
            _check_options(ModelOptions, {name: value}, name)
        if self.n_gpu_layers and self.gpus == 0:
            raise SettingError("needs a GPU, but gpus is 0", "n_gpu_layers")
        if self.n_gpu_layers == 0 and self.gpus is None:
            self.gpus = 0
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
        sizes = {"n_ctx": self.kv_cells or MAX_TOKENS, "n_seq_max": self.parallel or 1}
        _check_options(ContextOptions, self.context | sizes, "context")
        return self


class DraftConfig(PoolConfig):
    @model_validator(mode="after")
    def _check_generates(self) -> Self:
        if self.context.pop("embeddings", False):
            raise SettingError("cannot be true for a draft", "context", "embeddings")
        return self


class ModelConfig(PoolConfig):
    name: str = ""
    aliases: list[AliasConfig] = []
    task: Annotated[Literal["auto", Task], AnyCase] = "auto"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    sampling: SamplingDefaults = SamplingDefaults()
    ctx_size: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    speculation: Literal["auto", "off"] | int = "auto"
    drafter: str | None = None
    inter_token_ms: Annotated[Number, Field(gt=0)] | None = None
    ram_cache_mb: Annotated[Integer, Field(ge=0)] | None = None
    draft: DraftConfig | None = None

    @field_validator("speculation", mode="before")
    @classmethod
    def _read_speculation(cls, value: object) -> object:
        text = str(value).strip().lower()
        if text in ("off", "false", "0"):  # YAML reads a bare `off` as false
            return "off"
        if text == "auto":
            return text
        if text.isdecimal() and 1 <= int(text) <= MAX_GAMMA:
            return int(text)
        raise ValueError(f"should be auto, off or a number of tokens from 1 to {MAX_GAMMA}")

    @field_validator("drafter")
    @classmethod
    def _check_drafter(cls, drafter: str | None) -> str | None:
        if drafter is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", drafter):
            raise ValueError("should be written module:name")
        return drafter

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.name = self.name or _name_of(self.model)
        if self.ctx_size and self.kv_cells and self.ctx_size > self.kv_cells:
            raise SettingError(f"cannot exceed kv_cells ({self.kv_cells})", "ctx_size")
        if (embeddings := self.context.pop("embeddings", None)) is not None:
            if self.task == "auto":
                ranks = self.context.get("pooling_type") == "rank"
                self.task = "generate" if not embeddings else "rerank" if ranks else "embed"
            if embeddings == (self.task == "generate"):
                raise SettingError(f"contradicts task {self.task}", "context", "embeddings")
        for setting in ("draft", "drafter"):
            if getattr(self, setting) and self.task in ("embed", "rerank"):
                raise SettingError(f"is of no use to task {self.task}", setting)
        return self


class RouterConfig(Section):
    policy: Annotated[Policy, AnyCase] = RouterSpec.policy
    max_queued: Annotated[Integer, Field(ge=0)] = RouterSpec.max_queued
    queue_timeout_s: Annotated[Number, Field(gt=0)] = RouterSpec.queue_timeout_s


class AccessConfig(Section):
    """Keys are not settings: a config is shown, logged and committed in too many places."""

    api_key_file: Text | None = None
    requests_per_minute: Count | None = None
    concurrent_requests: Count | None = None
    share_cache: bool = False
    cors_origins: list[str] = []
    _digests: frozenset[bytes] = PrivateAttr(frozenset())

    @property
    def key_digests(self) -> frozenset[bytes]:
        return self._digests

    def add_keys(self, digests: frozenset[bytes]) -> None:
        self._digests |= digests

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, origins: object) -> object:
        return origins.split(",") if isinstance(origins, str) else origins

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: list[str]) -> list[str]:
        origins = [origin.strip().lower().removesuffix("/") for origin in given]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise SettingError(f"{origin!r} should be * or like https://example.com:8443")
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins]

    @model_validator(mode="after")
    def _read_keys(self) -> Self:
        """Here and not in the ingress, whose node may have neither the file nor the variable."""
        self.add_keys(keys_in_environment())
        if self.api_key_file:
            self.add_keys(keys_in_file(self.api_key_file))
        return self


class LogsConfig(Section):
    format: Annotated[Literal["text", "json"], AnyCase] = "text"
    requests: bool = True  # one line for each


class Config(Section):
    host: Text = "127.0.0.1"
    port: Annotated[Integer, Field(ge=1, le=65535)] = 8000
    offline: bool = False
    router: RouterConfig = RouterConfig()
    access: AccessConfig = Field(default_factory=AccessConfig)
    logs: LogsConfig = LogsConfig()
    models: Annotated[list[ModelConfig], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        seen: Counter[str] = Counter()
        for index, model in enumerate(self.models):
            seen.update((model.name, *(alias.name for alias in model.aliases)))
            name, uses = seen.most_common(1)[0]
            if uses > 1:
                raise SettingError(f"uses the name {name!r} a second time", "models", index)
        return self


def _check_options(
    options: type[ContextOptions | ModelOptions], values: dict[str, Any], *path: str
) -> object:
    try:
        return options.from_mapping(values)
    except OptionError as error:
        raise SettingError(str(error).removeprefix(f"{path[-1]} "), *path) from None


def _name_of(source: str) -> str:
    """A file or folder gives its own name; a hub repository is known by its whole id."""
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() == ".gguf":
        return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    is_folder = path.is_absolute() or os.path.isdir(path)
    return (is_folder and os.path.basename(os.path.abspath(path))) or source
