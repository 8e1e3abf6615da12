"""Finds the projector (`mmproj`) with which a model takes images or audio."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from caravan.errors import UnknownSourceError, UserError
from caravan.llama.errors import LoadError
from caravan.llama.projector_file import check_pair
from caravan.store.cache import SourceCache, noted_projector, origin_of
from caravan.store.gguf_names import canonical_quant, models_by_label, quant_in
from caravan.store.hub_names import read_hub_name
from caravan.store.hub_projectors import HubProjectors
from caravan.store.inspect import read_whole
from caravan.store.ollama.manifests import find_manifest, is_blob
from caravan.store.projector_names import (
    CONVERTED_LABEL,
    begins,
    choose_projector,
    is_projector_name,
    projectors_for,
    stem_of,
)
from caravan.store.resolve import resolve_model
from caravan.store.sources import (
    as_local_path,
    cache_of_folder,
    check_name,
    has_safetensors,
    hub_is_off,
    names_in,
)

logger = logging.getLogger(__name__)


class UnfitProjectorError(UserError):
    """The file is here, but it is damaged or cannot work with the model."""


def find_projector(
    source: str,
    model_path: Path,
    mmproj: str = "auto",
    *,
    offline: bool = False,
    download: bool = True,
    revision: str | None = None,
    required: bool = False,
) -> Path | None:
    """A projector that fits `model_path`, which `resolve_model` made of `source` and `revision`.

    `mmproj` is "off", "auto" or a source. A named projector that cannot be had, or does not fit,
    raises UserError. With "auto" that costs only a warning, unless the projector is `required`.
    """
    if (mmproj := mmproj.strip()) == "off":
        return None
    offline = offline or hub_is_off()
    try:
        if mmproj == "auto":
            path = _own(source.strip(), model_path, offline, download, revision, required)
        else:
            path = resolve_projector(mmproj, offline=offline, download=download)
        if path:
            check_projector(path, model_path)
        return path
    except UserError as error:
        if required or mmproj != "auto":
            raise
        warn_of_text_only(source, error)
        return None


def has_projector(
    source: str, mmproj: str = "auto", *, offline: bool = False, revision: str | None = None
) -> bool | None:
    """Whether to expect one, without fetching any weights. None if this machine cannot tell."""
    source, mmproj = source.strip(), mmproj.strip()
    if mmproj != "auto":
        return mmproj != "off"
    offline = offline or hub_is_off()
    with suppress(UserError, OSError, ValueError):
        if local := as_local_path(source):
            if local[0].is_dir() and has_safetensors(names_in(local[0])):
                from caravan.store.convert.converter import converts_a_projector

                return converts_a_projector((local[0] / "config.json").read_bytes())
            return _expected_for(source, resolve_model(source), offline)
        name = read_hub_name(source, revision)
        if not (name and revision) and (manifest := find_manifest(source)):
            return _expected_for(source, manifest.weights(), offline)
        if name:
            cache = SourceCache(name.repository, name.revision)
            if model := cache.find(name.quant and canonical_quant(name.quant)):
                return _expected_for(source, model, offline)
            return HubProjectors(name.repository, name.revision, offline).expects(None, name.quant)
    return None


def check_projector(path: Path, model_path: Path) -> None:
    """Raises unless it is a whole projector that can work with the model."""
    try:
        read_whole(path)
        check_pair(path, model_path)
    except (LoadError, UserError) as error:
        raise UnfitProjectorError(str(error)) from None


def warn_of_text_only(source: str, cause: object) -> None:
    logger.warning("Warning: %s takes text only, for want of its projector: %s", source, cause)


def _expected_for(source: str, model: Path, offline: bool) -> bool | None:
    origin = origin_of(model)
    is_from_hub = origin and not os.path.isabs(origin.source)
    try:
        if find_projector(source, model, offline=offline, download=False, required=True):
            return True
    except UserError as error:
        if isinstance(error, UnfitProjectorError) or not is_from_hub:
            return False
    if origin and is_from_hub:
        return HubProjectors(origin.source, origin.revision, offline).expects(model, None)
    return False


def _own(
    source: str, model: Path, offline: bool, download: bool, revision: str | None, required: bool
) -> Path | None:
    if origin := origin_of(model):
        if os.path.isabs(origin.source):
            is_noted = noted_projector(model)
            return _converted(SourceCache(*origin), Path(origin.source)) if is_noted else None
        hub = HubProjectors(origin.source, origin.revision, offline, download)
        return hub.of_cached(model, required)
    if local := as_local_path(source):
        return _beside(model, local[0] if local[0] in model.parents else None)
    if is_blob(model):
        manifest = find_manifest(source)
        return manifest.projector() if manifest else None
    if offline and (name := read_hub_name(source, revision)):
        return HubProjectors(name.repository, name.revision, offline).in_hub_cache(model)
    return None


def _beside(model: Path, folder: Path | None) -> Path | None:
    """Unlike a repository, a folder may hold files that have nothing to do with each other."""
    if folder is None:
        named, quant = stem_of(model.parent.name), quant_in(model.parent.name)
        is_nested = quant and named in ("", stem_of(model.name))  # a folder for each quantisation
        folder = model.parent.parent if is_nested else model.parent
    own, stem = model.relative_to(folder).as_posix(), stem_of(model.name)
    files = {*folder.glob("*"), *model.parent.glob("*"), *folder.glob("[Mm][Mm][Pp][Rr][Oo][Jj]/*")}
    names = sorted(file.relative_to(folder).as_posix() for file in files if os.path.isfile(file))
    candidates = [
        name for name in projectors_for(own, names) if not stem or begins(stem, stem_of(name))
    ]
    fitting = [name for name in candidates if _fits(folder / name, model)]
    if fitting and stem and stem_of(fitting[0]) == stem:
        return folder / fitting[0]
    others = [name for name in models_by_label(names).values() if stem_of(name) != stem]
    if not fitting:  # the caller's check says why, unless it may well be another model's
        is_ours = candidates and (stem_of(candidates[0]) == stem or not others)
        return folder / candidates[0] if is_ours else None
    best = folder / fitting[0]
    rivals = [name for name in fitting if stem_of(name) != stem_of(best.name)]
    if rival := next(iter(rivals), None):
        raise UserError(f"both {best} and {rival} fit it; name one with --mmproj")
    if rival := next((name for name in others if _fits(best, folder / name)), None):
        raise UserError(f"{best} may be {rival}'s; if it is this model's, name it with --mmproj")
    return best


def _fits(path: Path, model: Path) -> bool:
    with suppress(UserError):
        check_projector(path, model)
        return True
    return False


def resolve_projector(source: str, *, offline: bool = False, download: bool = True) -> Path:
    """The file for a path, a `folder[:QUANT]`, a name of Ollama's or an `org/repo[:FILE]`."""
    offline = offline or hub_is_off()
    check_name(source, "a projector")
    if local := as_local_path(source):
        path, wanted = local
        if not path.is_dir():
            if wanted:
                raise UserError(
                    f"{path} is a file: `:{wanted}` applies to a folder or a repository"
                )
            if not path.is_file():
                raise UserError(f"{path} is not a GGUF file")
            return path
        names = names_in(path)
        if has_safetensors(names) and not wanted and not any(map(is_projector_name, names)):
            return _converted(cache_of_folder(path, names), path)
        return path / choose_projector(names, wanted, str(path))
    if manifest := find_manifest(source):
        if blob := manifest.projector():
            return blob
        raise UserError(f"Ollama's {manifest.name} has no projector layer")
    if name := read_hub_name(source):
        return HubProjectors(name.repository, name.revision, offline, download).named(name.quant)
    raise UnknownSourceError(
        f"projector not found: {source} (expected a GGUF file, a folder or a Hugging Face "
        "org/repo[:FILE])"
    )


def _converted(cache: SourceCache, folder: Path) -> Path:
    if cached := cache.find(CONVERTED_LABEL):
        return cached

    from caravan.store.prepare import convert_projector

    with cache.locked():
        return convert_projector(cache, folder)
