"""The models that an ingress serves now, and the one that a request means."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from caravan.cluster.media import Modality
from caravan.cluster.specs import Task
from caravan.config.access import AccessConfig
from caravan.config.changes import Change, ChangeStatus, LoadModel, Registrar
from caravan.config.schema import Config, name_of
from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import shard_names
from caravan.llama.projector_file import read_projector
from caravan.server.errors import ApiError
from caravan.server.models import ServedModel
from caravan.store.cache import ADAPTER_LABEL, COPY_LABEL
from caravan.store.gguf_names import is_sidecar
from caravan.store.inventory import list_cached
from caravan.store.ollama.listing import list_ollama_models
from caravan.store.projectors import find_projector

_PURPOSES = {"generate": "text generation", "embed": "embeddings", "rerank": "reranking"}
_REMEMBERED_S = 60  # front ends poll the lists, and matching a projector reads its model's header


class Offer(NamedTuple):
    """A model that is loaded when a request names it."""

    name: str
    path: Path
    source: str  # what `model` is in its settings


class Catalog:
    def __init__(
        self,
        models: list[ServedModel],
        access: AccessConfig,
        config: Config | None = None,
        registrar: Registrar | None = None,
    ) -> None:
        self.registrar = registrar
        self._loading: dict[str, asyncio.Task[str]] = {}
        self.update(models, access, config, takes_any_name=len(models) == 1)

    def update(
        self,
        models: list[ServedModel],
        access: AccessConfig,
        config: Config | None,
        *,
        takes_any_name: bool,
    ) -> None:
        """Replaces the served models.

        Only a lone model answers to any name: once there have been two, it may be the other's.
        """
        self.models, self.access, self.config = models, access, config
        self._takes_any_name = takes_any_name and len(models) == 1
        self.by_name: dict[str, ServedModel] = {}
        for model in models:
            self.by_name |= {model.name: model} | model.aliases

    @property
    def stores_responses(self) -> bool:
        return self.config is None or self.config.router.stored_responses_mb > 0

    @property
    def media_hosts(self) -> list[str]:
        return self.config.media_hosts if self.config else []

    @property
    def may_take_files(self) -> bool:
        """Whether a request's model might, as far as is known before its body has been read."""
        return self._has_offers or any(model.modalities for model in self.models)

    @property
    def _has_offers(self) -> bool:
        return bool(self.config and (self.config.models_dir or self.config.cached_models))

    def served(self, name: str) -> str | None:
        """The name that it is served under, if it is."""
        return _match(name, self.by_name)

    def apply(self, change: Change) -> AsyncIterator[ChangeStatus]:
        if self.registrar is None:
            raise ApiError("This server's models cannot be changed", status=501)
        return self.registrar.apply(change)

    async def offered_as(self, name: str) -> Offer | None:
        """The model that could be loaded under this name, unless it is served already."""
        if (served := self.served(name)) and served in name:
            return None  # only a name in another case could be some file's
        offered = await self.offered()
        found = _match(name, [*self.by_name, *offered])
        return None if found is None or found in self.by_name else offered[found]

    async def offered(self) -> dict[str, Offer]:
        """The models that a request may load, by name. No other name reaches the disk."""
        if not (self.config and self._has_offers):
            return {}
        return await asyncio.to_thread(_offered_by, self.config)

    def modalities_of(self, offer: Offer) -> frozenset[Modality]:
        """What it would take, as far as the files that are here tell. This blocks."""
        if not (self.config and self.config.mmproj_auto):
            return frozenset()
        return _modalities_of(offer, monotonic() // _REMEMBERED_S)

    async def _load_if_offered(self, name: str) -> None:
        if not (offer := await self.offered_as(name)):
            return
        name = offer.name
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(self._load(offer))
            self._loading[name].add_done_callback(lambda _: self._loading.pop(name))
        if cause := await asyncio.shield(self._loading[name]):
            raise ApiError(f"The model {name} cannot be loaded: {cause}", "model", status=503)

    async def load_and_find(self, name: str, task: Task | None = None) -> ServedModel:
        await self._load_if_offered(name)
        return self.find(name, task)

    def find(self, name: str, task: Task | None = None) -> ServedModel:
        model = self.by_name.get(self.served(name) or name) or self._implied(name, task)
        if task:
            check_task(model, task)
        return model

    async def _load(self, offer: Offer) -> str:
        change = LoadModel({"model": offer.source, "name": offer.name}, for_request=True)
        last = await final_status(self.apply(change))
        return "" if last.kind == "done" else last.text

    def _implied(self, name: str, task: Task | None) -> ServedModel:
        if self._takes_any_name:
            return self.models[0]
        if self.models and not name:  # llama-server's clients send none
            return next((model for model in self.models if model.task == task), self.models[0])
        served = ", ".join(self.by_name) or "none yet; see `caravan load`"
        if self._has_offers:
            served = f"{', '.join(self.by_name) or 'none yet'}. GET /v1/models lists those on offer"
        raise ApiError(
            f"The model {name[:200]!r} does not exist. Served here: {served}",
            "model",
            status=404,
            code="model_not_found",
        )


async def final_status(updates: AsyncIterator[ChangeStatus]) -> ChangeStatus:
    """How a change has ended."""
    return [update async for update in updates][-1]


def check_task(model: ServedModel, task: Task) -> None:
    if model.task != task:
        purposes = f"for {_PURPOSES[model.task]}, not {_PURPOSES[task]}"
        raise ApiError(f"The model {model.name} is {purposes}", "model")


def _match(name: str, known: Collection[str]) -> str | None:
    """To Ollama's clients NAME:latest and hf.co/NAME are NAME, and letter case does not matter."""
    if name in known:
        return name
    plain = _plain(name)
    return next((other for other in known if _plain(other) == plain), None)


def _plain(name: str) -> str:
    return (
        name.lower().removeprefix("hf.co/").removeprefix("huggingface.co/").removesuffix(":latest")
    )


@lru_cache(1024)
def _modalities_of(offer: Offer, period: float) -> frozenset[Modality]:
    with suppress(UserError, LoadError, OSError):
        if path := find_projector(
            offer.source, offer.path, offline=True, download=False, required=True
        ):
            return read_projector(path).modalities
    return frozenset()


def _offered_by(config: Config) -> dict[str, Offer]:
    found = []
    if config.cached_models:
        for own in list_ollama_models():  # by name, so that its parameters come with it
            if not own.damaged:
                found.append(Offer(own.name.removesuffix(":latest"), own.path, own.name))
        for cached in list_cached():
            label = cached.name.rpartition(":")[2]
            is_model = not (cached.is_projector or cached.is_part)
            if is_model and not label.startswith((ADAPTER_LABEL, COPY_LABEL)):
                found.append(Offer(name_of(cached.name), cached.path, str(cached.path)))
    if config.models_dir:
        folder = Path(config.models_dir).expanduser().absolute()
        for path in sorted([*folder.glob("*/*"), *folder.glob("*")], key=lambda p: -len(p.parts)):
            name = path.relative_to(folder).as_posix()
            is_first = path.suffix.lower() == ".gguf" and shard_names(name)[0] == name
            if is_first and not is_sidecar(name) and path.is_file():
                found.append(Offer(name_of(str(path)), path, str(path)))
    return {offer.name: offer for offer in sorted(found, key=lambda offer: offer.name)}
