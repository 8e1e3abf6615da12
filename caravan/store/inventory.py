"""Lists and deletes what the model cache holds, across all of its sources."""

import json
import os
from contextlib import suppress

from caravan.errors import UnknownSourceError, did_you_mean
from caravan.store.cache import (
    DOWNLOAD_ORIGIN,
    PART_LABEL,
    CachedModel,
    SourceCache,
    cache_dir,
    noted_projector,
    read_entries,
)
from caravan.store.hub_names import read_hub_name


def list_cached() -> list[CachedModel]:
    return sorted((model for _, model in read_entries()), key=lambda m: (m.name, m.revision or ""))


def list_unfinished() -> list[CachedModel]:
    """Downloads that were interrupted, or are under way."""
    found = []
    for path in sorted(cache_dir().glob(f"partial/*/downloads/*/{DOWNLOAD_ORIGIN}")):
        with suppress(OSError, ValueError):
            source, revision = json.loads(path.read_bytes())
            sizes = (file.stat().st_size for file in path.parent.glob("*/**/*") if file.is_file())
            found.append(CachedModel(source, revision, path.parent, sum(sizes)))
    return found


def remove_cached(name: str) -> list[CachedModel]:
    """Delete `SOURCE:QUANT`, or every quantisation of `SOURCE`, with its unfinished downloads.

    A model's slices and header go with it, and a projector with the last model that may use it.
    """
    name = _as_cached(name)
    removed = []
    for source, model in list(read_entries()):
        fold = str if os.path.isabs(source) else str.lower
        label = model.name.removeprefix(source)
        part = PART_LABEL.fullmatch(label[1:])
        labels = ("", label, f":{part['quant']}" if part and part["quant"] else label)
        if fold(name[: len(source)]) == fold(source) and name[len(source) :].upper() in labels:
            for entry in [model, *_projectors_only_of(model)]:
                if entry not in removed:
                    SourceCache(source, model.revision).remove(entry.path.parent)
                    removed.append(entry)
    caches = [
        SourceCache(name, revision) for revision in {None, *(m.revision for m in list_unfinished())}
    ]
    unfinished = [cache for cache in caches if cache.has_unfinished_work()]
    for cache in unfinished:
        cache.remove(None)
    if not (removed or unfinished):
        hint = did_you_mean(name, [model.name for model in list_cached()])
        raise UnknownSourceError(f"{name} is not in the model cache at {cache_dir()}{hint}")
    return removed


def _projectors_only_of(model: CachedModel) -> list[CachedModel]:
    entries = [entry for _, entry in read_entries(model.path.parent.parent.name) if entry != model]
    wanted = {noted_projector(entry.path) for entry in entries if not entry.is_projector}
    if model.is_projector or None in wanted:
        return []
    projectors = {entry.label: entry for entry in entries if entry.is_projector}
    unused = {noted_projector(model.path)} - wanted if wanted else set(projectors)
    return [entry for label, entry in projectors.items() if label in unused]


def _as_cached(name: str) -> str:
    """A folder is cached under its real path and a repository under its id, however named.

    A file's slices are under its absolute path.
    """
    for source in filter(None, (name, name.rpartition(":")[0])):
        if os.path.isdir(path := os.path.expanduser(source)):
            return os.path.realpath(path) + name[len(source) :]
        if os.path.isfile(path):
            return os.path.abspath(path) + name[len(source) :]
    if hub := read_hub_name(name):
        return f"{hub.repository}:{hub.quant}" if hub.quant else hub.repository
    return name
