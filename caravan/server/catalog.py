"""The models that an ingress serves now, and the one that a request means."""

import asyncio
from pathlib import Path

from caravan.cluster.specs import Task
from caravan.config.changes import LoadModel, Registrar
from caravan.config.schema import AccessConfig, Config, name_of
from caravan.llama.gguf_file import shard_names
from caravan.server.errors import ApiError
from caravan.server.models import ServedModel
from caravan.store.cache import ADAPTER_LABEL, COPY_LABEL, list_cached
from caravan.store.gguf_names import is_sidecar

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
        """Once there have been two models, a name that is unknown may be the other's."""
        self.models, self.access, self.config = models, access, config
        self._takes_any_name = takes_any_name and len(models) == 1
        self.by_name: dict[str, ServedModel] = {}
        for model in models:
            self.by_name |= {model.name: model} | model.aliases

    async def offered(self) -> dict[str, Path]:
        """The files that are loaded when a request names them. No other name reaches the disk."""
        if not (self.config and (self.config.models_dir or self.config.cached_models)):
            return {}
        return await asyncio.to_thread(_offered_by, self.config)

    async def load_if_offered(self, name: str) -> None:
        if name in self.by_name or not (path := (await self.offered()).get(name)):
            return
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(self._load(name, path))
            self._loading[name].add_done_callback(lambda _: self._loading.pop(name))
        if cause := await asyncio.shield(self._loading[name]):
            raise ApiError(f"The model {name} cannot be loaded: {cause}", "model", status=503)

    def find(self, name: str, task: Task | None = None) -> ServedModel:
        model = self.by_name.get(name) or self._implied(name, task)
        if task and model.task != task:
            raise ApiError(
                f"The model {model.name} is for {_PURPOSES[model.task]}, not {_PURPOSES[task]}",
                "model",
            )
        return model

    async def _load(self, name: str, path: Path) -> str:
        assert self.registrar is not None
        change = LoadModel({"model": str(path), "name": name}, for_request=True)
        last = [word async for word in self.registrar.apply(change)][-1]
        return "" if last.kind == "done" else last.text

    def _implied(self, name: str, task: Task | None) -> ServedModel:
        if self._takes_any_name:
            return self.models[0]
        if self.models and not name:  # llama-server's clients send none
            return next((model for model in self.models if model.task == task), self.models[0])
        served = ", ".join(self.by_name) or "none yet; see `caravan load`"
        raise ApiError(
            f"The model {name[:200]!r} does not exist. Served here: {served}",
            "model",
            status=404,
            code="model_not_found",
        )


def _offered_by(config: Config) -> dict[str, Path]:
    found = {}
    for cached in list_cached() if config.cached_models else ():
        if not cached.name.rpartition(":")[2].startswith((ADAPTER_LABEL, COPY_LABEL)):
            found[name_of(cached.name)] = cached.path
    if config.models_dir:
        folder = Path(config.models_dir).expanduser().absolute()
        for path in sorted([*folder.glob("*/*"), *folder.glob("*")], key=lambda p: -len(p.parts)):
            name = path.relative_to(folder).as_posix()
            is_first = path.suffix.lower() == ".gguf" and shard_names(name)[0] == name
            if is_first and not is_sidecar(name) and path.is_file():
                found[name_of(str(path))] = path
    return dict(sorted(found.items()))
