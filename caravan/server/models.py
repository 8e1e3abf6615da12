"""The models as the ingress knows them: names, vocabulary, template and defaults. No weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from caravan.chat.model import ChatModel
from caravan.cluster.media import Modality, text_tokens
from caravan.cluster.messages import AdapterSet, adapter_set
from caravan.cluster.specs import Task
from caravan.config.sampling import SamplingDefaults
from caravan.config.schema import AliasConfig, ModelConfig
from caravan.errors import UserError
from caravan.llama.gguf_file import file_fingerprint
from caravan.llama.model import Model
from caravan.llama.projector_file import read_projector
from caravan.llama.vocabulary import Vocabulary
from caravan.server.pairs import PairEncoder
from caravan.store.inspect import inspect_model


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    # The model as each alias or adapter presents it. Its `name` stays, for the replicas go by that.
    aliases: "dict[str, ServedModel]" = field(default_factory=dict)
    generation: str = ""  # what its replicas go by, if that is not its name
    task: Task = "generate"
    path: Path = Path()  # of its GGUF file, or of the first shard
    metadata: Mapping[str, str] = field(default_factory=dict)  # the GGUF's scalar keys
    vocabulary: Vocabulary
    expected_context_tokens: int  # until a replica says what it has
    chat: ChatModel | None = None  # every model that generates has one
    chat_template: str = ""  # the source that `chat` renders, if there is one
    sampling: dict[str, Any]  # fields of `Sampling`, for requests that leave them out
    system_prompt: str | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    modalities: frozenset[Modality] = frozenset()  # what its projector takes
    image_note: str | None = None
    pairs: PairEncoder | None = None  # every reranker has one
    adapter_fingerprints: tuple[str, ...] = ()  # of all that the model has, by their ids in `lora`
    adapter_name: str = ""  # the one that it was asked for by, if any
    adapters: AdapterSet = ()  # for requests that leave `lora` out

    @property
    def reply_name(self) -> str:
        return self.adapter_name or self.name

    @property
    def key(self) -> str:
        return self.generation or self.name

    @cached_property
    def piece(self) -> Callable[..., bytes]:
        """`Vocabulary.piece` without a native call for each token of each stream."""
        return cache(self.vocabulary.piece)

    def text_of(self, tokens: list[int]) -> str:
        """A prompt's images and sounds have no text."""
        pieces = (self.piece(token, special=True) for token in text_tokens(tokens))
        return b"".join(pieces).decode(errors="replace")

    @classmethod
    def load(cls, config: ModelConfig, path: Path) -> Self:
        model = Model(path, vocab_only=True)
        task = inspect_model(path) if config.task == "auto" else config.task
        chat, template = _load_chat(config, model) if task == "generate" else (None, "")
        projector = config.projector if task == "generate" else None
        served = cls(
            name=config.name,
            task=task,
            path=path,
            metadata=model.metadata,
            vocabulary=model.vocabulary,
            expected_context_tokens=config.ctx_size or model.n_ctx_train,
            chat=chat,
            chat_template=template,
            sampling=sampling_defaults(config.sampling, model.metadata),
            system_prompt=config.system_prompt,
            stop=tuple(config.stop or ()),
            max_tokens=config.max_tokens,
            modalities=read_projector(Path(projector)).modalities if projector else frozenset(),
            image_note=config.image_note,
            pairs=PairEncoder(model.vocabulary, model.metadata) if task == "rerank" else None,
            adapter_fingerprints=tuple(file_fingerprint(Path(a.model)) for a in config.adapters),
        )
        _ = model.vocabulary.fingerprint  # now, and not on the first request
        aliases = {alias.name: _as_alias(served, alias, config, model) for alias in config.aliases}
        for adapter, fingerprint in zip(config.adapters, served.adapter_fingerprints, strict=True):
            active = adapter_set([(fingerprint, adapter.scale)])
            aliases[adapter.name] = replace(served, adapter_name=adapter.name, adapters=active)
        return replace(served, aliases=aliases)


def sampling_defaults(configured: SamplingDefaults, metadata: dict[str, str]) -> dict[str, Any]:
    return SamplingDefaults.recommended(metadata) | dict(configured.model_dump(exclude_none=True))


def _as_alias(
    served: ServedModel, alias: AliasConfig, config: ModelConfig, model: Model
) -> ServedModel:
    chat, template = served.chat, served.chat_template
    if chat and (alias.chat_template or alias.chat_template_kwargs):
        own = {
            "name": alias.name,
            "chat_template": alias.chat_template or config.chat_template,
            "chat_template_kwargs": config.chat_template_kwargs | alias.chat_template_kwargs,
        }
        chat, template = _load_chat(config.model_copy(update=own), model)
    return replace(
        served,
        chat=chat,
        chat_template=template,
        sampling=served.sampling | alias.sampling.model_dump(exclude_none=True),
        system_prompt=served.system_prompt if alias.system_prompt is None else alias.system_prompt,
        stop=served.stop if alias.stop is None else tuple(alias.stop),
        max_tokens=alias.max_tokens or served.max_tokens,
    )


def _load_chat(config: ModelConfig, model: Model) -> tuple[ChatModel, str]:
    """With the source of its template."""
    template, tool_template = model.chat_template(), model.chat_template("tool_use")
    if config.chat_template:
        try:
            template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read chat_template {config.chat_template}: {error}") from None
        tool_template = None
    kwargs = config.chat_template_kwargs
    return ChatModel(model.vocabulary, template, tool_template, kwargs, config.name), template or ""
