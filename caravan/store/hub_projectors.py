"""A Hugging Face repository's projectors: from our cache, from the hub, or from its own cache."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from caravan.errors import UserError
from caravan.store.cache import SourceCache, note_projector, noted_projector
from caravan.store.gguf_names import canonical_quant, choose_model, joined, models_by_label
from caravan.store.hub_names import HubName
from caravan.store.projector_names import (
    CONVERTED_LABEL,
    PROJECTOR_LABEL,
    choose_projector,
    is_projector_name,
    label_of,
    projectors_for,
)
from caravan.store.sources import has_safetensors, names_in

if TYPE_CHECKING:
    from caravan.store.hub import Repository

logger = logging.getLogger(__name__)


class HubProjectors:
    """`offline` and `download` are as in `resolve_model`."""

    def __init__(
        self, repository: str, revision: str | None, offline: bool, download: bool = True
    ) -> None:
        self._name, self._revision = repository, revision
        self._offline, self._may_ask = offline, download and not offline
        self._cache = SourceCache(repository, revision)

    def of_cached(self, model: Path, required: bool) -> Path | None:
        """Raises UserError if the model is known to have one, which cannot be had."""
        label = noted_projector(model)
        if label == "":
            return None
        if label and (cached := self._cache.find(label)):
            return cached
        if self._offline and (held := self._held_for(model) or self.in_hub_cache(model)):
            return held
        if not self._may_ask:
            if label:
                raise self._not_cached()
            return None
        try:
            repository = self._list(quick=not (label or required))
            name = _listed_for(repository, model.name)
        except UserError as error:
            if label or required:
                raise
            if (held := self._held_for(model)) is None:
                logger.info("%s takes text only until the hub can be asked: %s", self._name, error)
            return held
        note_projector(model, label_of(name) if name else "")
        return self._obtain(repository, name) if name else None

    def named(self, wanted: str | None) -> Path:
        """`wanted` is a precision or a file's name."""
        asked = f"{PROJECTOR_LABEL}:{canonical_quant(wanted or '')}"
        if cached := self._cache.find(asked):
            return cached
        if not self._may_ask:
            with suppress(UserError):
                held = self._cache.projectors()
                return held[choose_projector(held, wanted, self._name)]
            if not self._offline:
                raise self._not_cached()
            from caravan.store.hub_cache import from_hub_cache

            return from_hub_cache(
                HubName(self._name, wanted, self._revision),
                lambda folder: folder / choose_projector(names_in(folder), wanted, self._name),
            )
        repository = self._list(quick=False)
        files = repository.files
        if not wanted and has_safetensors(files) and not any(map(is_projector_name, files)):
            name = CONVERTED_LABEL
        else:
            name = choose_projector(files, wanted, self._name)
        path = self._obtain(repository, name)
        with suppress(UserError), self._cache.locked():  # the cache may be read-only
            self._cache.remember(asked, label_of(name))
        return path

    def expects(self, model: Path | None, quant: str | None) -> bool | None:
        """Whether a cached `model`, or else that `quant`, has a projector. None if unknown."""
        label = noted_projector(model) if model else None
        if label is not None:
            return bool(label)
        if not self._may_ask:
            return True if self._cache.projectors() or self.in_hub_cache(model) else None
        repository = self._list(quick=True)
        models = models_by_label(repository.files)
        if model:
            return bool(_listed_for(repository, model.name))
        name = models[choose_model(models, quant, self._name)] if models else ""
        return bool(_listed_for(repository, name))

    def in_hub_cache(self, model: Path | None) -> Path | None:
        from caravan.store.hub_cache import from_hub_cache

        def take(folder: Path) -> Path:
            names = names_in(folder)
            for name in projectors_for(_listed_as(model.name if model else "", names), names):
                return folder / name
            raise UserError("no projector")

        with suppress(UserError):
            return from_hub_cache(HubName(self._name, None, self._revision), take)
        return None

    def _held_for(self, model: Path) -> Path | None:
        """A cached projector that came with another quantisation, or from another machine."""
        held = self._cache.projectors()
        return next((held[name] for name in projectors_for(model.name, held)), None)

    def _list(self, *, quick: bool) -> "Repository":
        from caravan.store.hub import Repository

        return Repository(self._name, self._revision, quick=quick)

    def _obtain(self, repository: "Repository", name: str) -> Path:
        """`name` is a file's, or CONVERTED_LABEL."""
        if cached := self._cache.find(label_of(name)):
            return cached

        from caravan.store.prepare import convert_projector, download_projector

        with self._cache.locked():
            if name == CONVERTED_LABEL:
                return convert_projector(self._cache, repository)
            return download_projector(self._cache, repository, name)

    def _not_cached(self) -> UserError:
        detail = ", and downloads are off (offline)" if self._offline else ""
        return UserError(f"the projector of {self._name} is not in the model cache{detail}")


def _listed_for(repository: "Repository", model_name: str) -> str | None:
    """The file of the model's projector, or CONVERTED_LABEL if its safetensors hold one."""
    files = repository.files
    if models_by_label(files):
        return next(iter(projectors_for(_listed_as(model_name, files), files)), None)

    from caravan.store.convert.converter import converts_a_projector

    has_one = "config.json" in files and converts_a_projector(repository.first_bytes("config.json"))
    return CONVERTED_LABEL if has_one else None


def _listed_as(model_name: str, files: list[str]) -> str:
    """The cache keeps a file's name, but not its folder."""
    return next((f for f in files if Path(joined(f)[0]).name == model_name), model_name)
