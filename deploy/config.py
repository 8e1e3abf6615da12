"""Every setting of a cluster. The config file, the command's flags and `build_app` all fill this."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from caravan.actors.specs import Policy, RouterSpec, Task

MAX_PARALLEL = 256  # llama.cpp has no more sequence ids
MAX_GAMMA = 64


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


class PoolConfig(Section):
    """Replicas of one GGUF. A size left as None is chosen from the machine and the model."""

    model: Text
    revision: Text | None = None
    replicas: Count | None = None
    threads: Count | None = None
    gpus: Annotated[Number, Field(ge=0)] | None = None
    kv_cells: Count | None = None
    parallel: Annotated[Count, Field(le=MAX_PARALLEL)] | None = None
    context: dict[str, Any] = {}


class DraftConfig(PoolConfig):
    pass


class ModelConfig(PoolConfig):
    name: str = ""
    aliases: list[Text] = []
    task: Annotated[Literal["auto", Task], AnyCase] = "auto"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    sampling: SamplingDefaults = SamplingDefaults()
    ctx_size: Count | None = None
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

    @model_validator(mode="after")
    def _fill_name(self) -> Self:
        self.name = self.name or _name_of(self.model)
        return self


class RouterConfig(Section):
    policy: Annotated[Policy, AnyCase] = RouterSpec.policy
    max_queued: Annotated[Integer, Field(ge=0)] = RouterSpec.max_queued
    queue_timeout_s: Annotated[Number, Field(gt=0)] = RouterSpec.queue_timeout_s


class Config(Section):
    host: Text = "127.0.0.1"
    port: Annotated[Integer, Field(ge=1, le=65535)] = 8000
    offline: bool = False
    router: RouterConfig = RouterConfig()
    models: Annotated[list[ModelConfig], Field(min_length=1)]


def _name_of(source: str) -> str:
    """A file or folder gives its own name; a hub repository is known by its whole id."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".gguf":
        return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    return path.resolve().name if path.is_absolute() or path.exists() else source
