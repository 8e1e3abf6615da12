"""Copies another machine's files into this one's cache: resumed, verified, and whole or not at all.

How the bytes travel is the caller's business.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_paths
from caravan.store.cache import Shelf, list_cached, require_space
from caravan.store.gguf_names import canonical_quant

_COPY = "COPY"  # the label of an entry that the hub has no name for

Digest = Callable[[Path], str]


class File(NamedTuple):
    name: str
    size_bytes: int
    sha256: str


class HubEntry(NamedTuple):
    repository: str
    revision: str | None
    label: str


@dataclass(frozen=True)
class Contents:
    """A file, or a model's shards, as some machine has them."""

    files: tuple[File, ...]
    entry: HubEntry | None

    @classmethod
    def of(cls, path: Path, digest: Digest) -> Self:
        files = (File(file.name, file.stat().st_size, digest(file)) for file in shard_paths(path))
        return cls(tuple(files), _hub_entry(path))

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def are_at(self, path: Path, digest: Digest) -> bool:
        try:
            pairs = list(zip(shard_paths(path), self.files, strict=True))
            sized = all(ours.stat().st_size == file.size_bytes for ours, file in pairs)
            return sized and all(digest(ours) == file.sha256 for ours, file in pairs)
        except (OSError, ValueError):
            return False


class Copy:
    """This machine's copy of what `source` names on another."""

    def __init__(self, source: str, contents: Contents, digest: Digest) -> None:
        self._source, self._contents, self._digest = source, contents, digest
        self._stamp = hashlib.sha256(repr(contents.files).encode()).hexdigest()
        entry = contents.entry
        revision = f"{entry.revision}-copy" if entry and entry.revision else "copy"
        self._own_shelf = Shelf(source, revision, self._stamp)  # never the hub's own
        self._hub_shelf = entry and Shelf(entry.repository, entry.revision)

    def find(self) -> Path | None:
        """Writes nothing. A file of the same name counts only if it has the same bytes."""
        if copied := self._own_shelf.find(_COPY):
            return copied
        for path in (Path(os.path.expanduser(self._source)).absolute(), self._from_hub()):
            if path and self._contents.are_at(path, self._digest):
                return path
        return None

    def make(self, read: Callable[[File, int], Iterator[bytes]]) -> Path:
        """`read` gives a file's bytes from an offset on. What it gave before it raised is kept."""
        with self._own_shelf.locked():
            if found := self.find():  # another replica was first
                return found
            folder = self._own_shelf.downloads(_COPY, self._stamp)
            files = [_receive(file, folder, read) for file in self._contents.files]
            path = self._publish(files)
            self._own_shelf.discard_downloads(_COPY)
            return path

    def _from_hub(self) -> Path | None:
        entry = self._contents.entry
        return self._hub_shelf.find(entry.label) if self._hub_shelf and entry else None

    def _publish(self, files: list[Path]) -> Path:
        """Under the hub's name, so that it is never downloaded too, unless that name is taken."""
        entry, shelf = self._contents.entry, self._hub_shelf
        if entry is None or shelf is None or self._from_hub():
            return self._own_shelf.publish(_COPY, files, converted=False)
        with shelf.locked():
            path = shelf.publish(entry.label, files, converted=True)
            name, _, quant = self._source.partition(":")
            if name.lower() == entry.repository.lower():
                shelf.remember(canonical_quant(quant) or None, entry.label)
            return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_entry(path: Path) -> HubEntry | None:
    for model in list_cached():
        source, _, label = model.name.rpartition(":")
        if model.path == path and label != _COPY and not os.path.isabs(source):
            return HubEntry(source, model.revision, label)
    return None


def _receive(file: File, folder: Path, read: Callable[[File, int], Iterator[bytes]]) -> Path:
    path = folder / file.name
    if path.exists():
        return path
    part = folder / f"{file.name}.part"
    with part.open("ab") as output:
        require_space(folder, file.size_bytes - output.tell())
        output.writelines(read(file, output.tell()))
    if sha256_of(part) != file.sha256:
        part.unlink()
        raise UserError(f"{file.name} arrived damaged")
    return part.rename(path)
