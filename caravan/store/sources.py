"""The steps that models, adapters and projectors share on the way from a name to a file."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from caravan.errors import UserError
from caravan.store.cache import SourceCache
from caravan.store.hub_names import HubName

_SOURCE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


def check_name(source: str, what: str) -> None:
    if not source or re.search(r"[\0\r\n]", source):
        raise UserError(f"{source!r} does not name {what}")


def refuse_revision(revision: str | None, source: str | Path) -> None:
    if revision:
        raise UserError(f"a revision applies to a Hugging Face repository, not to {source}")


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


def cache_of_folder(folder: Path, names: list[str]) -> SourceCache:
    """Its entries go out of date when one of these files changes."""
    stamp, real = hashlib.sha256(), folder.resolve()  # the same by whichever link it is named
    for file in sorted(real / name for name in names):
        if file.suffix in _SOURCE_SUFFIXES:
            status = file.stat()
            stamp.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns}\n"))
    return SourceCache(str(real), stamp=stamp.hexdigest())


def has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)


def without_download(name: HubName, offline: bool, take: Callable[[Path], Path]) -> Path:
    """For what our cache lacks. Only `offline` lets `take` try Hugging Face's own snapshots."""
    if not offline:
        raise UserError(f"{name.repository} is not in the model cache")

    from caravan.store.hub_cache import from_hub_cache

    return from_hub_cache(name, take)
