"""The models that an ingress serves now, and the one that a request means."""

import asyncio
from collections.abc import AsyncIterator, Collection

from caravan.cluster.media import Modality
from caravan.cluster.specs import Task
from caravan.config.access import AccessConfig
from caravan.config.changes import Change, ChangeStatus, LoadModel, Registrar
from caravan.config.schema import Config
from caravan.server.errors import ApiError
from caravan.server.models import ServedModel
from caravan.server.offers import Offer, find_offers, offered_modalities

_PURPOSES = {"generate": "text generation", "embed": "embeddings", "rerank": "reranking"}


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
            return None  # only a name that differs in letter case could mean another file
        offered = await self.offered()
        found = _match(name, [*self.by_name, *offered])
        return None if found is None or found in self.by_name else offered[found]

    async def offered(self) -> dict[str, Offer]:
        """The models that a request may load, by name. No other name reaches the disk."""
        if not (self.config and self._has_offers):
            return {}
        return await asyncio.to_thread(find_offers, self.config)

    def modalities_of(self, offer: Offer) -> frozenset[Modality]:
        """What it would take, as far as the files that are here tell. This blocks."""
        if not (self.config and self.config.mmproj_auto):
            return frozenset()
        return offered_modalities(offer)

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
