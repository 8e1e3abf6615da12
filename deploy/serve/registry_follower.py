"""An ingress's end of the registry: it keeps the catalog current, and passes changes on."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from caravan.actors.handle import find
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import RouterClient
from caravan.actors.router.followers import FollowerStatus
from caravan.cluster.gateway import UnavailableError
from caravan.config.changes import Change, ChangeStatus
from caravan.config.schema import Config
from caravan.deploy.in_use import mark_in_use
from caravan.deploy.registry.entries import Entry, Registry
from caravan.deploy.serve.preflight import on_this_node, with_templates
from caravan.deploy.serve.replicas import cause_of, router_name
from caravan.errors import HubOutageError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from caravan.actors.gateway import RayGateway
    from caravan.server.models import ServedModel

_HUB_RETRY_S = 5
_ALIVE_S = 2.0
_SILENT_ROUTER_S = 10.0

logger = logging.getLogger(__name__)


class _Opened(NamedTuple):
    model: "ServedModel"
    marks: list[BinaryIO]


class RegistryFollower:
    def __init__(self, first: Registry, keeper: "DeploymentHandle[Any]") -> None:
        self._registry, self._keeper = first, keeper
        self._router = RouterClient(partial(find, router_name()))
        self._id = uuid.uuid4().hex
        self._opened: dict[str, _Opened] = {}
        self._missing: set[str] = set()  # listed, and tried again until they can be opened
        self._fault = ""

    @property
    def config(self) -> Config:
        models = [entry.config for entry in self._registry.listed.values()]
        return self._registry.config.model_copy(update={"models": models})

    async def open(self) -> "list[ServedModel]":
        """The listed models of the latest version, which may change while files are copied."""
        registry = await asyncio.to_thread(self._registry.latest)
        while True:
            await self._open_entries(registry)
            if (latest := await asyncio.to_thread(registry.latest)).version == registry.version:
                break
            registry = latest
        registry.config.access.add_keys_in_environment()  # a pod's secret may be set only here
        self._registry = registry
        return [
            self._opened[e.key].model for e in registry.listed.values() if e.key in self._opened
        ]

    async def _open_entries(self, registry: Registry) -> None:
        """After a change, a model whose file has gone must not keep the others from serving."""
        warned, self._missing, self._fault = self._missing, set(), ""
        for entry in registry.entries:
            if entry.key not in self._opened and entry.stage != "retired":
                try:
                    self._opened[entry.key] = await asyncio.to_thread(_open, entry, registry.config)
                except Exception as error:
                    if not registry.version:
                        raise
                    if entry.stage == "staged":
                        self._fault = cause_of(error)
                        continue
                    self._missing.add(entry.key)
                    if entry.key not in warned:
                        name = entry.config.name
                        logger.warning("Warning: %s is not served: %s", name, cause_of(error))

    def follow(self, app: "FastAPI", gateway: "RayGateway") -> None:
        self._show(app, app.state.catalog.models)
        self._following = asyncio.create_task(self._follow(app, gateway))

    async def apply(self, change: Change) -> AsyncIterator[ChangeStatus]:
        try:
            updates: Any = self._keeper.options(stream=True).apply.remote(change)
            async for update in updates:
                yield update
        except RayError as error:
            yield ChangeStatus("refused", f"the change was interrupted: {cause_of(error)}")

    async def _follow(self, app: "FastAPI", gateway: "RayGateway") -> None:
        while True:
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(_SILENT_ROUTER_S):
                    has_changed = await self._router.call(RouterActor.follow, self._position(app))
                if has_changed or self._missing:
                    await self._update(app)
            for key in self._opened.keys() - {entry.key for entry in self._registry.entries}:
                for mark in self._opened.pop(key).marks:
                    mark.close()
                gateway.forget(key)

    async def _update(self, app: "FastAPI") -> None:
        async def update() -> None:
            self._show(app, await self.open())

        updating = asyncio.create_task(update())
        while not (await asyncio.wait([updating], timeout=_ALIVE_S))[0]:  # it may be downloading
            self._router.tell(RouterActor.follow, self._position(app, updating=True))
        if error := updating.exception():
            logger.warning("Warning: the API cannot follow a change: %s", cause_of(error))
            await asyncio.sleep(_HUB_RETRY_S)

    def _show(self, app: "FastAPI", models: "list[ServedModel]") -> None:
        config, takes_any_name = self.config, self._registry.takes_any_name
        app.state.catalog.update(models, config.access, config, takes_any_name=takes_any_name)

    def _position(self, app: "FastAPI", updating: bool = False) -> FollowerStatus:
        registry = self._registry
        finishing = app.state.recorder.models_in_use - {e.key for e in registry.listed.values()}
        return FollowerStatus(
            self._id, (registry.id, registry.version), [*finishing], self._fault, updating
        )


def _open(entry: Entry, config: Config) -> _Opened:
    from caravan.deploy.serve.slice_files import without_weights
    from caravan.server.models import ServedModel

    # A model that runs in stages may be too large for this machine's disk.
    is_staged = all(pool.stages > 1 for pool in entry.placement.targets)
    while True:
        try:
            alone = with_templates(entry.config).model_copy(update={"draft": None})
            local = (without_weights if is_staged else on_this_node)(alone, config.offline)
            model = ServedModel.load(local, path := Path(local.model))
            break
        except HubOutageError as error:  # Serve would give the whole application up
            logger.warning("The API waits for the hub: %s", error)
            time.sleep(_HUB_RETRY_S)
    aliases = {name: replace(alias, generation=entry.key) for name, alias in model.aliases.items()}
    paths = [path, *(Path(adapter.model) for adapter in local.adapters)]
    paths += [Path(local.projector)] if local.projector else []
    paths += [Path(entry.config.draft.model)] if entry.config.draft else []
    marks = [mark_in_use(path) for path in paths if path.is_file()]  # a draft may be elsewhere
    return _Opened(replace(model, generation=entry.key, aliases=aliases), marks)
