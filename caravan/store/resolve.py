"""Turns what the user names into the path of a GGUF file.

Everything beyond the standard library is imported where it is needed: a cached model resolves
without it.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_paths
from caravan.store.cache import Shelf
from caravan.store.gguf_names import (
    canonical_quant,
    find_model,
    joined,
    models_by_label,
    only_sidecars,
)

_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_SOURCE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


def resolve_model(
    source: str, *, offline: bool = False, revision: str | None = None, resume: bool = False
) -> Path:
    """The GGUF file (its first shard) for a file, a `folder[:QUANT]` or an `org/repo[:QUANT]`.

    Downloads and converts as needed, unless the cache has the result. Raises UserError.
    With `resume`, a cached model whose MTP head failed to download gets another try at it.
    """
    source = source.strip()
    if not source or re.search(r"[\0\r\n]", source):
        raise UserError(f"{source!r} does not name a model")
    name, quant = source, None
    if ":" in source and not os.path.exists(os.path.expanduser(source)):
        name, _, quant = source.rpartition(":")
    path = Path(os.path.abspath(os.path.expanduser(name)))

    if name and os.path.exists(path):
        if revision:
            raise UserError(f"a revision applies to a Hugging Face repository, not to {path}")
        if path.is_dir():
            return _from_folder(path, quant or None)
        if quant:
            raise UserError(f"{path} is a file: `:{quant}` applies to a folder or a repository")
        return _from_file(path)
    if names_repository(name):
        return _from_hub(name, quant or None, revision, offline or hub_is_off(), resume)
    raise UserError(
        f"model not found: {source} (expected a GGUF file, a folder of safetensors "
        "or a Hugging Face org/repo[:QUANT])"
    )


def names_repository(name: str) -> bool:
    """Repositories named like `org/Model.GGUF` exist, but a mistyped path is far more common."""
    return bool(_REPOSITORY.fullmatch(name)) and not name.endswith(".gguf")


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
    inspect_model(path)
    return shard_paths(path)[0]


def _from_folder(folder: Path, quant: str | None) -> Path:
    files = [file for file in [*folder.glob("*"), *folder.glob("*/*")] if os.path.isfile(file)]
    names = [file.relative_to(folder).as_posix() for file in files]
    if not _has_safetensors(names):
        if not models_by_label(names):
            raise _no_weights(str(folder), names)
        _, name = find_model(names, quant, str(folder), lambda name: _head_of(folder / name))
        return _from_file(folder / name)
    shelf = shelf_of_folder(folder, names)
    if cached := shelf.find(quant and canonical_quant(quant)):
        return cached

    from caravan.store.prepare import convert_folder

    with shelf.locked():
        return convert_folder(shelf, folder, quant)


def _from_hub(
    name: str, quant: str | None, revision: str | None, offline: bool, resume: bool
) -> Path:
    shelf = Shelf(name, revision)
    if cached := shelf.find(quant and canonical_quant(quant)):
        if resume and not offline:
            from caravan.store.heads import resume_head

            resume_head(shelf, name, revision, cached)
        return cached
    if offline:
        wanted = f"{name}:{quant}" if quant else name
        raise UserError(f"{wanted} is not in the model cache, and downloads are off (offline)")

    from caravan.store.hub import Repository
    from caravan.store.prepare import convert_repository, download_gguf

    repository = Repository(name, revision)
    if models_by_label(repository.files):
        with shelf.locked():
            return download_gguf(shelf, repository, quant)
    if not _has_safetensors(repository.files):
        raise _no_weights(name, repository.files)
    with shelf.locked():
        return convert_repository(shelf, repository, quant)


def _has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)


def _head_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # reading it in earnest says what is wrong
        return file.read(1 << 16)
    return b""


def _no_weights(source: str, names: list[str]) -> UserError:
    if any(name.lower().endswith(".gguf") and "imatrix" not in name for name in names):
        return only_sidecars(source)
    return UserError(f"{source} has neither GGUF nor safetensors weights")
