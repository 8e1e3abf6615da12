"""Turns what the user names into the path of a GGUF file.

Everything beyond the standard library is imported where it is needed: a cached model resolves
without it.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path

from caravan.errors import UnknownSourceError, UserError
from caravan.llama.gguf_file import shard_paths
from caravan.store.cache import SourceCache, is_cached_part
from caravan.store.gguf_names import (
    canonical_quant,
    find_model,
    joined,
    models_by_label,
    only_sidecars,
)
from caravan.store.hub_names import HubName, read_hub_name
from caravan.store.ollama.manifests import absence, find_manifest
from caravan.store.projector_names import PROJECTOR_LABEL, is_projector_name
from caravan.store.sources import (
    as_local_path,
    cache_of_folder,
    check_name,
    has_safetensors,
    hub_is_off,
    names_in,
    refuse_revision,
    without_download,
)


def resolve_model(
    source: str,
    *,
    offline: bool = False,
    download: bool = True,
    revision: str | None = None,
    resume: bool = False,
) -> Path:
    """The GGUF file (its first shard) for a path, a model of Ollama's or a hub repository.

    Downloads and converts as needed, unless the cache has the result. Raises UserError.
    `offline` makes do with Hugging Face's own cache, whereas `download=False` only looks in ours.
    With `resume`, a cached model whose MTP head failed to download gets another try at it.
    """
    source = source.strip()
    check_name(source, "a model")
    if local := as_local_path(source):
        path, quant = local
        refuse_revision(revision, path)
        if path.is_dir():
            _refuse_projector(source, quant)
            return _from_folder(path, quant)
        if quant:
            raise UserError(f"{path} is a file: `:{quant}` applies to a folder or a repository")
        return _from_file(path)
    name = read_hub_name(source, revision)
    if not (name and revision) and (manifest := find_manifest(source)):
        from caravan.store.ollama.stock import check_stock

        refuse_revision(revision, source)
        check_stock(blob := manifest.weights(), manifest.name)
        return blob
    if name is None:
        raise UserError(
            f"model not found: {source} (expected a GGUF file, a folder of safetensors "
            f"or a Hugging Face org/repo[:QUANT]){absence(source)}"
        )
    _refuse_projector(source, name.quant)
    try:
        return _from_hub(name, offline or hub_is_off(), download, resume)
    except UnknownSourceError as error:
        raise UnknownSourceError(f"{error}{'' if revision else absence(source)}") from None


def _refuse_projector(source: str, quant: str | None) -> None:
    if quant and (is_projector_name(quant) or quant.upper().startswith(PROJECTOR_LABEL)):
        raise UserError(f"{source} is a projector; serve its model, and give this with --mmproj")


def _from_file(path: Path) -> Path:
    from caravan.store.inspect import inspect_model

    if path.suffix == ".safetensors":
        raise UserError(f"{path} is only part of a model; name its folder instead")
    if (whole := joined(path.name)[0]) != path.name:
        raise UserError(f"{path} is a piece of a model; join them: cat {whole}.part* > {whole}")
    if not path.is_file():
        raise UserError(f"{path} is not a GGUF file")
    if is_cached_part(path):
        raise UserError(f"{path} is only a slice or the header of a model; name the model instead")
    inspect_model(path)
    return shard_paths(path)[0]


def _from_folder(folder: Path, quant: str | None) -> Path:
    names = names_in(folder)
    if has_safetensors(names):
        return _converted(cache_of_folder(folder, names), folder, str(folder), quant)
    return _gguf_among(names, folder, quant)


def _from_snapshot(cache: SourceCache, name: HubName, folder: Path) -> Path:
    """As in a repository, a GGUF file goes before safetensors."""
    names = names_in(folder)
    if has_safetensors(names) and not models_by_label(names):
        return _converted(cache, folder, name.repository, name.quant)
    return _gguf_among(names, folder, name.quant)


def _gguf_among(names: list[str], folder: Path, quant: str | None) -> Path:
    if not models_by_label(names):
        raise _no_weights(str(folder), names)
    _, name = find_model(names, quant, str(folder), lambda name: _first_bytes(folder / name))
    return _from_file(folder / name)


def _converted(cache: SourceCache, folder: Path, source: str, quant: str | None) -> Path:
    if cached := cache.find(quant and canonical_quant(quant)):
        return cached

    from caravan.store.prepare import convert_folder

    with cache.locked():
        return convert_folder(cache, folder, source, quant)


def _from_hub(wanted: HubName, offline: bool, download: bool, resume: bool) -> Path:
    name, quant, revision = wanted
    cache = SourceCache(name, revision)
    if cached := cache.find(quant and canonical_quant(quant)):
        if resume and not offline:
            from caravan.store.heads import resume_head

            resume_head(cache, name, revision, cached)
        return cached
    if offline or not download:
        return without_download(wanted, offline, partial(_from_snapshot, cache, wanted))

    from caravan.store.hub import Repository
    from caravan.store.prepare import convert_repository, download_gguf

    repository = Repository(name, revision)
    if models_by_label(repository.files):
        with cache.locked():
            return download_gguf(cache, repository, quant)
    if not has_safetensors(repository.files):
        raise _no_weights(name, repository.files)
    with cache.locked():
        return convert_repository(cache, repository, quant)


def _first_bytes(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # `_from_file` reports any error
        return file.read(1 << 16)
    return b""


def _no_weights(source: str, names: list[str]) -> UserError:
    if any(name.lower().endswith(".gguf") and "imatrix" not in name for name in names):
        return only_sidecars(source)
    return UserError(f"{source} has neither GGUF nor safetensors weights")
