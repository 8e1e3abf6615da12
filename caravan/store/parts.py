"""What a machine keeps of a model that it does not run whole: a stage's slice, or the header.

A header's file has the model's own length, because llama.cpp checks that even when it reads no
weights. The rest of it is a hole, which takes no room on disk.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from caravan.llama.gguf_file import read_gguf, shard_paths
from caravan.store.cache import COPY_LABEL, HEADER_LABEL, SLICE_LABEL, SourceCache
from caravan.store.copies import CHUNK_BYTES, File, ReadFile, receive
from caravan.store.inventory import list_cached


class FileToSend(Protocol):
    """A file to be sent, which may be made as it is read."""

    @property
    def name(self) -> str: ...

    @property
    def size_bytes(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...


class FileStart:
    def __init__(self, path: Path, size_bytes: int) -> None:
        self._path, self.name, self.size_bytes = path, path.name, size_bytes

    def read(self, offset: int, size: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(max(0, min(size, self.size_bytes - offset)))


@dataclass(frozen=True)
class ModelPart:
    """As the machine that has the model describes it."""

    source: str
    revision: str | None
    quant: str  # empty for a file that is not from a cache
    model_name: str  # of the whole model's file
    layers: range | None  # None for the header
    files: tuple[File, ...]
    lengths: tuple[int, ...]  # of those files, with their holes

    @classmethod
    def of(cls, source: str, model: Path, layers: range | None, files: list[File]) -> "ModelPart":
        """It goes by the model's name in the cache, where that has one."""
        revision, quant = None, ""
        for cached in list_cached():
            name, _, label = cached.name.rpartition(":")
            if cached.path == model and label != COPY_LABEL:
                source, revision, quant = name, cached.revision, label
        lengths = [file.size_bytes for file in files]
        if layers is None:
            lengths = [shard.stat().st_size for shard in shard_paths(model)]
        return cls(source, revision, quant, model.name, layers, tuple(files), tuple(lengths))

    @property
    def label(self) -> str:
        layers = self.layers
        kind = HEADER_LABEL if layers is None else f"{SLICE_LABEL}-{layers[0]}-{layers[-1]}"
        return kind + self._suffix

    def find(self) -> Path | None:
        return self._cache.find(self.label)

    def obtain(
        self, read: ReadFile, hold: Callable[[Path], None], is_held: Callable[[Path], bool]
    ) -> Path:
        """This machine's copy, made if need be. What `read` gave before it raised is kept.

        The model's other slices go, unless they are held. `hold` is called before another process
        can look.
        """
        cache = self._cache
        with cache.locked():
            if (path := self.find()) is None:
                if self.layers is not None:
                    self._remove_other_slices(is_held)
                # One folder for all of a model's slices, so that unfinished ones do not pile up.
                unfinished = self.label if self.layers is None else SLICE_LABEL + self._suffix
                folder = cache.downloads(unfinished, self._stamp)
                paths = [receive(file, folder, read) for file in self.files]
                for received, length in zip(paths, self.lengths, strict=True):
                    os.truncate(received, length)
                path = cache.publish(self.label, paths, converted=False)
                cache.discard_downloads(unfinished)
            hold(path)
            return path

    def _remove_other_slices(self, is_held: Callable[[Path], bool]) -> None:
        slice_label = re.compile(rf"{SLICE_LABEL}-\d+-\d+{re.escape(self._suffix)}")
        for cached in self._cache.entries():
            if slice_label.fullmatch(cached.label) and not is_held(cached.path):
                shutil.rmtree(cached.path.parent)

    @property
    def _suffix(self) -> str:
        return self.quant and f"-{self.quant}"

    @property
    def _stamp(self) -> str:
        contents = [(file.size_bytes, file.sha256) for file in self.files], self.lengths
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    @property
    def _cache(self) -> SourceCache:
        revision = f"{self.revision}-part" if self.revision else "part"  # never the hub's own
        return SourceCache(self.source, revision, self._stamp)


def header_of(shard: Path) -> FileStart:
    """All that comes before the first tensor's data."""
    file = read_gguf(shard)
    return FileStart(shard, min((t.offset for t in file.tensors.values()), default=file.size_bytes))


def chunks_of(outgoing: FileToSend, start: int = 0) -> Iterator[bytes]:
    for offset in range(start, outgoing.size_bytes, CHUNK_BYTES):
        yield outgoing.read(offset, CHUNK_BYTES)


def sha256_of_file(outgoing: FileToSend) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(outgoing):
        digest.update(chunk)
    return digest.hexdigest()
