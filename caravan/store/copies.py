"""Copies another machine's files into this one's cache: resumed, verified, and whole or not at all.

How the bytes travel is the caller's business.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_paths
from caravan.llama.sidecars import find_head, head_beside
from caravan.store.cache import ADAPTER_LABEL, COPY_LABEL, SourceCache, require_space
from caravan.store.gguf_names import canonical_quant
from caravan.store.hub_names import read_hub_name
from caravan.store.inventory import list_cached
from caravan.store.projector_names import PROJECTOR_LABEL

CHUNK_BYTES = 16 << 20  # a file is sent in pieces of this size

Digest = Callable[[Path], str]

logger = logging.getLogger(__name__)


class File(NamedTuple):
    name: str
    size_bytes: int
    sha256: str


ReadFile = Callable[[File, int], Iterator[bytes]]


class HubEntry(NamedTuple):
    repository: str
    revision: str | None
    label: str


@dataclass(frozen=True)
class Contents:
    """A file, or a model's shards, as some machine has them."""

    files: tuple[File, ...]
    entry: HubEntry | None
    head: File | None = None  # its MTP head, which has no part in what the model is

    @classmethod
    def of(cls, path: Path, digest: Digest) -> Self:
        files, head = tuple(_describe(file, digest) for file in shard_paths(path)), find_head(path)
        return cls(files, _hub_entry(path), _describe(head, digest) if head else None)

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
        self._own_cache = SourceCache(source, revision, self._stamp)  # never the hub's own
        self._repository_cache = entry and SourceCache(entry.repository, entry.revision)

    def find(self) -> Path | None:
        """Writes nothing. A file of the same name counts only if it has the same bytes."""
        if copied := self._own_cache.find(COPY_LABEL):
            return copied
        for path in (Path(os.path.expanduser(self._source)).absolute(), self._from_hub()):
            if path and self._contents.are_at(path, self._digest):
                return path
        return None

    def obtain(self, read: ReadFile) -> Path:
        """Copies only what this machine lacks: the model, its head, both or neither."""
        if (path := self.find()) is None:
            return self.make(read)
        try:
            self._match_head(path, read)
        except (UserError, OSError) as error:
            self._do_without_head(error)
        return path

    def make(self, read: ReadFile) -> Path:
        """`read` gives a file's bytes from an offset on. What it gave before it raised is kept."""
        with self._own_cache.locked():
            if found := self.find():  # another replica was first
                return found
            folder = self._own_cache.downloads(COPY_LABEL, self._stamp)
            files = [receive(file, folder, read) for file in self._contents.files]
            path = self._publish(files, self._receive_head(folder, read))
            self._own_cache.discard_downloads(COPY_LABEL)
            return path

    def _match_head(self, path: Path, read: ReadFile) -> None:
        """Our own copy follows its original. The hub's entry only gains a head that it lacks."""
        if self._has_right_head(path):
            return
        if path not in (self._own_cache.find(COPY_LABEL), self._from_hub()):
            raise UserError(f"there is none beside {path}, which is not in the cache")
        with self._own_cache.locked():
            if self._has_right_head(path):  # another replica was first
                return
            head_beside(path).unlink(missing_ok=True)
            if head := self._receive_head(self._own_cache.downloads(COPY_LABEL, self._stamp), read):
                self._own_cache.add_head(path, head)
            self._own_cache.discard_downloads(COPY_LABEL)

    def _has_right_head(self, path: Path) -> bool:
        ours, theirs = find_head(path), self._contents.head
        if path != self._own_cache.find(COPY_LABEL):
            return bool(ours or not theirs)
        return (ours and self._digest(ours)) == (theirs and theirs.sha256)

    def _receive_head(self, folder: Path, read: ReadFile) -> Path | None:
        if self._contents.head is None:
            return None
        try:
            # A head that was published in `MTP/` may have the same name as its model.
            subfolder = folder / self._contents.head.sha256
            subfolder.mkdir(exist_ok=True)
            return receive(self._contents.head, subfolder, read)
        except Exception as error:  # `read` fails in the caller's own ways
            self._do_without_head(error)
            return None

    def _do_without_head(self, error: Exception) -> None:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        logger.warning("%s runs without its MTP head on this machine: %s", self._source, reason)

    def _from_hub(self) -> Path | None:
        entry, cache = self._contents.entry, self._repository_cache
        return cache.find(entry.label) if cache and entry else None

    def _publish(self, files: list[Path], head: Path | None) -> Path:
        """Under the hub's name, so that it is never downloaded too, unless that name is taken."""
        entry, cache = self._contents.entry, self._repository_cache
        if entry is None or cache is None or self._from_hub():
            return self._own_cache.publish(COPY_LABEL, files, converted=False, head=head)
        with cache.locked():
            path = cache.publish(entry.label, files, converted=True, head=head)
            name = read_hub_name(self._source)
            is_model = not entry.label.startswith((ADAPTER_LABEL, PROJECTOR_LABEL))
            if is_model and name and name.repository.lower() == entry.repository.lower():
                cache.remember(name.quant and canonical_quant(name.quant), entry.label)
            return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe(path: Path, digest: Digest) -> File:
    return File(path.name, path.stat().st_size, digest(path))


def _hub_entry(path: Path) -> HubEntry | None:
    for model in list_cached():
        source, _, label = model.name.rpartition(":")
        if model.path == path and label != COPY_LABEL and not os.path.isabs(source):
            return HubEntry(source, model.revision, label)
    return None


def receive(file: File, folder: Path, read: ReadFile) -> Path:
    """Copies a file into `folder`, resuming an earlier attempt."""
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
