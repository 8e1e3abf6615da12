"""Every setting of a cluster. The config file, the command's flags and `build_app` fill this."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from caravan.cluster.routing.messages import Policy
from caravan.cluster.specs import RouterSpec, Task
from caravan.config.access import AccessConfig
from caravan.config.fields import AnyCase, Count, Integer, Number, Section, SettingError, Text
from caravan.config.hosts import read_host
from caravan.config.pools import (
    MAX_REPLICAS,
    DraftConfig,
    EncoderConfig,
    ExtraPoolConfig,
    PoolConfig,
    Stages,
)
from caravan.config.sampling import SamplingDefaults
from caravan.llama.options import MAX_TOKENS

MAX_GAMMA = 64
# What `mmproj` may say in place of a source. YAML reads a bare `off` as false.
MMPROJ_WORDS = {"auto": "auto", "true": "auto", "off": "off", "false": "off"}
_HUB_URL = re.compile(r"(?i)^https?://(www\.)?(huggingface\.co|hf\.co)/([^?#]*?)/?([?#].*)?$")
StopStrings = Annotated[
    list[Text],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(max_length=64),
]


class AliasConfig(Section):
    """Another name for a model's replicas. What it sets overrides the model's own settings."""

    name: Text
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    sampling: SamplingDefaults = SamplingDefaults()
    system_prompt: str | None = None
    stop: StopStrings | None = None
    max_tokens: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_plain_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str | int | float) else value


class AdapterConfig(Section):
    """A LoRA adapter on a model's replicas. Requests ask for it as a model, by its name."""

    name: Text
    model: Text  # a GGUF adapter, a PEFT folder or a Hugging Face repository
    revision: Text | None = None
    scale: Annotated[Number, Field(ge=-16, le=16)] = 1.0


class ModelConfig(PoolConfig):
    name: str = ""
    aliases: list[AliasConfig] = []
    adapters: list[AdapterConfig] = []
    task: Annotated[Literal["auto", Task], AnyCase] = "auto"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    sampling: SamplingDefaults = SamplingDefaults()
    system_prompt: str | None = None  # for a conversation that begins with none of its own
    stop: StopStrings | None = None  # beside a request's own
    max_tokens: Count | None = None  # no reply is longer, whatever a request asks for
    image_note: Text | None = None  # stands in the place of an image that the model cannot see
    ctx_size: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    stages: Stages | None = None  # None: whole, unless only several machines together hold it
    speculation: Literal["auto", "off"] | int = "auto"
    drafter: str | None = None
    inter_token_ms: Annotated[Number, Field(gt=0)] | None = None
    ram_cache_mb: Annotated[Integer, Field(ge=0)] | None = None
    draft: DraftConfig | None = None
    mmproj: Text = "auto"  # or "off", or the source of a projector
    encoder: EncoderConfig | None = None
    extra_pools: list[ExtraPoolConfig] = []
    _expected_pool: EncoderConfig | None = PrivateAttr(None)
    _prefills_only: bool = PrivateAttr(False)

    @property
    def prefills_only(self) -> bool:
        """Whether this member of `target_pools` only reads prompts for the others."""
        return self._prefills_only

    @property
    def is_staged(self) -> bool:
        return (self.stages or 1) > 1

    @property
    def projector(self) -> str | None:
        """The projector's source, if `mmproj` names one."""
        return None if self.mmproj in MMPROJ_WORDS else self.mmproj

    @property
    def encoder_pool(self) -> EncoderConfig | None:
        """The settings of its encoders, if it has a projector or expects one."""
        if self.mmproj == "off":
            return None
        return self.encoder or self._expected_pool or (EncoderConfig() if self.projector else None)

    def expecting_projector(self, pool: EncoderConfig) -> Self:
        """A copy with an encoder pool for the projector that `mmproj: auto` has yet to fetch."""
        model = self.model_copy()
        model._expected_pool = pool
        return model

    def without_projector(self) -> Self:
        return self.model_copy(update={"mmproj": "off", "encoder": None})

    @property
    def names(self) -> list[str]:
        """All that a request may call it."""
        return [
            self.name,
            *(alias.name for alias in self.aliases),
            *(a.name for a in self.adapters),
        ]

    @property
    def sleeps(self) -> bool:
        """Whether it may have no target at all. Any other model is pinned."""
        return all(pool.scaling and not pool.scaling.min for pool in self.target_pools())

    def target_pools(self) -> list[Self]:
        """The model as each of its pools of targets runs it, its own pool first."""
        pools = [self]
        for extra in self.extra_pools:
            inherited = self.ctx_size and min(self.ctx_size, extra.kv_cells or MAX_TOKENS)
            context = self.context | extra.context
            own = dict(extra) | {"ctx_size": extra.ctx_size or inherited, "context": context}
            if (role := own.pop("role")) == "prefill":  # a line hands over only to a line
                own["stages"] = extra.stages or self.stages
            pools.append(pool := self.model_copy(update=own))
            pool._prefills_only = role == "prefill"
        return pools

    def unused_setting(self) -> tuple[str | int, ...] | None:
        """The path of a setting that only generation has a use for, if this model has none."""
        if self.task not in ("embed", "rerank"):
            return None
        for name in (
            "draft",
            "drafter",
            "inter_token_ms",
            "ram_cache_mb",
            "adapters",
            "image_note",
            "encoder",
        ):
            if getattr(self, name):
                return (name,)
        if self.projector:
            return ("mmproj",)
        for index, pool in enumerate(self.target_pools()):
            if pool.is_staged or pool.prefills_only:
                return _pool_path(index, "role" if pool.prefills_only else "stages")
        if isinstance(self.speculation, int):
            return ("speculation",)
        plain = AliasConfig(name=self.name)
        for index, section in enumerate((self, *self.aliases), -1):
            for name in [name for name in AliasConfig.model_fields if name != "name"]:
                if getattr(section, name) != getattr(plain, name):
                    return (name,) if section is self else ("aliases", index, name)
        return None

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

    @field_validator("mmproj", mode="before")
    @classmethod
    def _read_mmproj(cls, value: object) -> object:
        if isinstance(value, str | bool):
            return MMPROJ_WORDS.get(str(value).strip().lower(), str(value).strip())
        return value

    @field_validator("drafter")
    @classmethod
    def _check_drafter(cls, drafter: str | None) -> str | None:
        if drafter is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", drafter):
            raise ValueError("should be written module:name")
        return drafter

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.name = self.name or name_of(self.model)
        if self.ctx_size and self.kv_cells and self.ctx_size > self.kv_cells:
            raise SettingError(f"cannot exceed kv_cells ({self.kv_cells})", "ctx_size")
        if (embeddings := self.context.pop("embeddings", None)) is not None:
            if self.task == "auto":
                ranks = self.context.get("pooling_type") == "rank"
                self.task = "generate" if not embeddings else "rerank" if ranks else "embed"
            if embeddings == (self.task == "generate"):
                raise SettingError(f"contradicts task {self.task}", "context", "embeddings")
        if path := self.unused_setting():
            raise SettingError(f"is of no use to task {self.task}", *path)
        if self.encoder and self.mmproj == "off":
            raise SettingError("is of no use with mmproj off", "encoder")
        if self.draft and self.drafter:
            raise SettingError("takes the place of draft: give one of them", "drafter")
        for other in filter(None, (self.draft, *self.extra_pools)):
            other.kernels = other.kernels or self.kernels
        for index, pool in enumerate(self.target_pools()[1:]):
            pool.check_context_options("extra_pools", index, "context")
        self._check_stages()
        self._check_prefill_pools()
        return self

    def unfit_for_stages(self) -> str | None:
        """A setting of this pool that a line cannot honour."""
        # A number of layers would mean something else in each slice.
        counts_layers = {"n_gpu_layers": (self.n_gpu_layers or 0) > 0, "n_cpu_moe": self.n_cpu_moe}
        given = {"adapters": self.adapters, **counts_layers}
        return next((name for name, value in given.items() if value), None)

    def _check_stages(self) -> None:
        for index, pool in enumerate(self.target_pools()):
            if pool.is_staged and (setting := pool.unfit_for_stages()):
                raise SettingError(f"does not go with {setting}", *_pool_path(index, "stages"))

    def _check_prefill_pools(self) -> None:
        """A cache moves only between targets that lay it out alike."""

        def layout(pool: ModelConfig) -> tuple[object, ...]:
            return pool.stages or 1, *(pool.context.get(n, "f16") for n in ("type_k", "type_v"))

        pools = self.target_pools()
        decoding = [layout(pool) for pool in pools if not pool.prefills_only]
        for index, pool in enumerate(pools):
            if pool.prefills_only and layout(pool) not in decoding:
                raise SettingError(
                    "prefill needs the stages, type_k and type_v of a pool that decodes",
                    *_pool_path(index, "role"),
                )


def _pool_path(index: int, setting: str) -> tuple[str | int, ...]:
    """The path in the config to a setting of `target_pools()[index]`."""
    return ("extra_pools", index - 1, setting) if index else (setting,)


class RouterConfig(Section):
    policy: Annotated[Policy, AnyCase] = RouterSpec.policy
    max_queued: Annotated[Integer, Field(ge=0)] = RouterSpec.max_queued
    queue_timeout_s: Annotated[Number, Field(gt=0)] = RouterSpec.queue_timeout_s
    stored_responses_mb: Annotated[Integer, Field(ge=0)] = RouterSpec.stored_responses_mb


class LogsConfig(Section):
    format: Annotated[Literal["text", "json"], AnyCase] = "text"
    requests: bool = True  # one line for each


class DiskCacheConfig(Section):
    """Each machine has its own, which all of its replicas share."""

    path: Text
    size_mb: Count = 10_240


@dataclass
class ConfigOrigin:
    """The file that a config was read from, and what that said then, for `caravan reload`."""

    file: Path | None = field(default=None, compare=False)
    as_read: "Config | None" = field(default=None, compare=False)


class Config(Section):
    host: Text = "127.0.0.1"
    port: Annotated[Integer, Field(ge=1, le=65535)] = 8000
    offline: bool = False
    ingresses: Annotated[Count, Field(le=MAX_REPLICAS)] = 1
    router: RouterConfig = RouterConfig()
    access: AccessConfig = Field(default_factory=AccessConfig)
    logs: LogsConfig = LogsConfig()
    disk_cache: DiskCacheConfig | None = None
    models_dir: Text | None = None  # its models are loaded when a request names one
    cached_models: bool = False  # and so are those in the model cache
    max_loaded_models: Count | None = None
    mmproj_auto: bool = True  # without it, only a model that names a projector has one
    media_hosts: list[str] = []  # a request's image or sound may be a URL on one of these
    models: list[ModelConfig]
    _origin: ConfigOrigin = PrivateAttr(default_factory=ConfigOrigin)

    @property
    def origin(self) -> ConfigOrigin:
        return self._origin

    @model_validator(mode="before")
    @classmethod
    def _allow_no_models(cls, value: object) -> object:
        offers = isinstance(value, dict) and value.keys() & {"models_dir", "cached_models"}
        return {"models": []} | value if offers and isinstance(value, dict) else value

    @field_validator("media_hosts", mode="before")
    @classmethod
    def _list_hosts(cls, hosts: object) -> object:
        return [hosts] if isinstance(hosts, str) else hosts

    @field_validator("media_hosts")
    @classmethod
    def _read_hosts(cls, given: list[str]) -> list[str]:
        try:
            return list(dict.fromkeys(read_host(h) for hosts in given for h in hosts.split(",")))
        except ValueError as error:
            raise SettingError(str(error)) from None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        seen: Counter[str] = Counter()
        for index, model in enumerate(self.models):
            seen.update(model.names)
            name, uses = seen.most_common(1)[0]
            if uses > 1:
                raise SettingError(f"uses the name {name!r} a second time", "models", index)
        return self


def name_of(source: str) -> str:
    """A file or folder gives its own name. A repository or a model of Ollama's has its id."""
    source = _HUB_URL.sub(r"\3", source)
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() == ".gguf":
        return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    is_folder = path.is_absolute() or os.path.isdir(path)
    return (is_folder and os.path.basename(os.path.abspath(path))) or source.removesuffix(":latest")
