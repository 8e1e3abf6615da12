"""Turns what the user names into the path of a GGUF file.

Everything beyond the standard library is imported where it is needed: a cached model resolves
without it.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from caravan.errors import UnknownSourceError, UserError
from caravan.llama.gguf_file import shard_paths
from caravan.store.cache import Shelf, is_cached_part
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

_SOURCE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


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
    if not source or re.search(r"[\0\r\n]", source):
        raise UserError(f"{source!r} does not name a model")
    if local := as_local_path(source):
        path, quant = local
        if revision:
            raise UserError(f"a revision applies to a Hugging Face repository, not to {path}")
        if path.is_dir():
            _refuse_projector(source, quant)
            return _from_folder(path, quant)
        if quant:
            raise UserError(f"{path} is a file: `:{quant}` applies to a folder or a repository")
        return _from_file(path)
    name = read_hub_name(source, revision)
    if not (name and revision) and (manifest := find_manifest(source)):
        from caravan.store.ollama.stock import check_stock

        if revision:
            raise UserError(f"a revision applies to a Hugging Face repository, not to {source}")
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


def as_local_path(source: str) -> tuple[Path, str | None] | None:
    """The file or folder that `source` names, if there is one, and its `:QUANT`."""
    name, quant = source, None
    if ":" in source and not os.path.exists(os.path.expanduser(source)):
        name, _, quant = source.rpartition(":")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return (path, quant or None) if name and os.path.exists(path) else None


def names_in(folder: Path) -> list[str]:
    """Its files and those of its subfolders, as a repository lists them."""
    files = [file for file in [*folder.glob("*"), *folder.glob("*/*")] if os.path.isfile(file)]
    return [file.relative_to(folder).as_posix() for file in files]


def hub_is_off() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def shelf_of_folder(folder: Path, names: list[str]) -> Shelf:
    """Its entries go out of date when one of these files changes."""
    stamp, real = hashlib.sha256(), folder.resolve()  # the same by whichever link it is named
    for file in sorted(real / name for name in names):
        if file.suffix in _SOURCE_SUFFIXES:
            status = file.stat()
            stamp.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns}\n"))
    return Shelf(str(real), stamp=stamp.hexdigest())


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
        return _converted(shelf_of_folder(folder, names), folder, str(folder), quant)
    return _gguf_among(names, folder, quant)


def _from_snapshot(shelf: Shelf, name: HubName, folder: Path) -> Path:
    """As in a repository, a GGUF file goes before safetensors."""
    names = names_in(folder)
    if has_safetensors(names) and not models_by_label(names):
        return _converted(shelf, folder, name.repository, name.quant)
    return _gguf_among(names, folder, name.quant)


def _gguf_among(names: list[str], folder: Path, quant: str | None) -> Path:
    if not models_by_label(names):
        raise _no_weights(str(folder), names)
    _, name = find_model(names, quant, str(folder), lambda name: _head_of(folder / name))
    return _from_file(folder / name)


def _converted(shelf: Shelf, folder: Path, source: str, quant: str | None) -> Path:
    if cached := shelf.find(quant and canonical_quant(quant)):
        return cached

    from caravan.store.prepare import convert_folder

    with shelf.locked():
        return convert_folder(shelf, folder, source, quant)


def _from_hub(wanted: HubName, offline: bool, download: bool, resume: bool) -> Path:
    name, quant, revision = wanted
    shelf = Shelf(name, revision)
    if cached := shelf.find(quant and canonical_quant(quant)):
        if resume and not offline:
            from caravan.store.heads import resume_head

            resume_head(shelf, name, revision, cached)
        return cached
    if offline:
        from caravan.store.hub_cache import from_hub_cache

        return from_hub_cache(wanted, partial(_from_snapshot, shelf, wanted))
    if not download:
        raise UserError(f"{name} is not in the model cache")

    from caravan.store.hub import Repository
    from caravan.store.prepare import convert_repository, download_gguf

    repository = Repository(name, revision)
    if models_by_label(repository.files):
        with shelf.locked():
            return download_gguf(shelf, repository, quant)
    if not has_safetensors(repository.files):
        raise _no_weights(name, repository.files)
    with shelf.locked():
        return convert_repository(shelf, repository, quant)


def has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)


def _head_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # reading it in earnest says what is wrong
        return file.read(1 << 16)
    return b""


def _no_weights(source: str, names: list[str]) -> UserError:
    if any(name.lower().endswith(".gguf") and "imatrix" not in name for name in names):
        return only_sidecars(source)
    return UserError(f"{source} has neither GGUF nor safetensors weights")
