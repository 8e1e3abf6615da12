"""The model cache.

An entry is built under `partial/` while its source's lock is held, and reaches `models/` by one
rename. Readers therefore need no lock, and never see half an entry. An MTP head lies beside its
model and is not in the record, so an entry is whole without it. A projector is an entry of its own,
which a model's quantisations share. A note beside each says which projector it has, if any; a model
without the note was cached before anything looked.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from caravan.errors import UserError
from caravan.llama.sidecars import head_beside
from caravan.store.gguf_names import is_sidecar
from caravan.store.projector_names import PROJECTOR_LABEL

# Raise this when a fix changes what the converter writes: older conversions are then redone.
CONVERTER_VERSION = 1

# Labels in the place of a quantisation's name.
ADAPTER_LABEL = "LORA"  # begins that of an adapter
COPY_LABEL = "COPY"  # another machine's file, which the hub has no name for
SLICE_LABEL = "SLICE"  # begins that of a stage's layers
HEADER_LABEL = "HEADER"  # begins that of a model without its weights
PART_LABEL = re.compile(rf"(?:{SLICE_LABEL}-\d+-\d+|{HEADER_LABEL})(?:-(?P<quant>.+))?")

_RECORD = "entry.json"
DOWNLOAD_ORIGIN = "origin.json"  # beside an unfinished download
_PROJECTOR_NOTE = "projector.json"
_NOTE_VERSION = 1
_BLOCK_BYTES = 512


@dataclass(frozen=True)
class CachedModel:
    name: str  # SOURCE:QUANT, or SOURCE while it is unfinished
    revision: str | None
    path: Path
    size_bytes: int
    damaged: bool = False  # a file of it is missing, or has not the size that it should

    @property
    def label(self) -> str:
        """A finished entry's quantisation, or what stands in its place."""
        return self.name.rpartition(":")[2]

    @property
    def is_projector(self) -> bool:
        return self.label.startswith(PROJECTOR_LABEL)

    @property
    def is_part(self) -> bool:
        """A slice or a header, which cannot be served by itself."""
        return bool(PART_LABEL.fullmatch(self.label))


class EntryOrigin(NamedTuple):
    """What an entry was made from."""

    source: str  # a repository, or a folder's absolute path
    revision: str | None
    stamp: str


def cache_dir() -> Path:
    if chosen := os.environ.get("CARAVAN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "caravan"


class SourceCache:
    """The cached quantisations of one repository revision or one folder.

    `stamp` identifies a folder's contents: entries made under another stamp are out of date.
    """

    def __init__(self, source: str, revision: str | None = None, stamp: str = "") -> None:
        self._source, self._revision, self._stamp = source, revision, stamp
        # The hub ignores the case of names; file systems may not.
        identity = source if os.path.isabs(source) else source.lower()
        self._key = _folder_name(identity + (f"@{revision}" if revision else ""))
        self._folder = cache_dir() / "models" / self._key
        self._partial = cache_dir() / "partial" / self._key

    def find(self, label: str | None) -> Path | None:
        """The intact entry of that label, or the one that was chosen when asked for so before."""
        try:
            alias = self._alias(label)
            entry = self._folder / alias.stem
            if not entry.exists():
                entry = self._folder / alias.read_text()
            record = json.loads((entry / _RECORD).read_bytes())
            sizes: dict[str, int] = record["files"]
            # A cache from an older Caravan may hold a sidecar in a model's place.
            is_mistaken = is_sidecar(min(sizes)) and not record["label"].startswith(
                (PROJECTOR_LABEL, COPY_LABEL, SLICE_LABEL, HEADER_LABEL)
            )
            if (
                record["stamp"] == self._stamp
                and record["converter"] in (None, CONVERTER_VERSION)
                and not (record["converter"] is None and is_mistaken)
                and _sizes_in(entry, sizes) == sizes
            ):
                return entry / min(sizes)
        except (OSError, ValueError, KeyError):
            pass
        return None

    def entries(self) -> list[CachedModel]:
        return [model for _, model in read_entries(self._key)]

    def projectors(self) -> dict[str, Path]:
        """The intact projectors, by the name of their file."""
        entries = (model for model in self.entries() if model.is_projector)
        paths = (self.find(model.label) for model in entries)
        return {path.name: path for path in paths if path}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the right to change these entries, and explain any failure of the disk meanwhile."""
        from filelock import FileLock, Timeout

        with _explained_disk_errors():
            (cache_dir() / "locks").mkdir(parents=True, exist_ok=True)
            lock = FileLock(cache_dir() / "locks" / f"{self._key}.lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                print(f"Waiting for another process to prepare {self._source}", file=sys.stderr)
                lock.acquire()
            try:
                yield
            finally:
                lock.release()

    def downloads(self, label: str, commit: str) -> Path:
        """A folder that outlives an interrupted run, so that the next one can resume."""
        parent = self._partial / "downloads" / _folder_name(label)
        folder = parent / _folder_name(commit)
        folder.mkdir(parents=True, exist_ok=True)
        for other in parent.iterdir():
            if other != folder and other.is_dir():
                shutil.rmtree(other)
        (parent / DOWNLOAD_ORIGIN).write_text(json.dumps([self._source, self._revision]))
        return folder

    def has_downloads(self, label: str) -> bool:
        return (self._partial / "downloads" / _folder_name(label)).exists()

    def discard_downloads(self, label: str) -> None:
        shutil.rmtree(self._partial / "downloads" / _folder_name(label), ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, cleared of what a killed run left."""
        shutil.rmtree(self._partial / "scratch", ignore_errors=True)
        folder = self._partial / "scratch" / os.urandom(8).hex()
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(self._partial / "scratch", ignore_errors=True)

    def publish(
        self, label: str, files: list[Path], *, converted: bool, head: Path | None = None
    ) -> Path:
        """Move finished files into the cache, and return the first."""
        staged, entry = self._partial / "staged", self._folder / _folder_name(label)
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        record = {
            "source": self._source,
            "label": label,
            "revision": self._revision,
            "stamp": self._stamp,
            "converter": CONVERTER_VERSION if converted else None,
            "files": {file.name: file.stat().st_size for file in files},
        }
        (staged / _RECORD).write_text(json.dumps(record))
        for file in [staged / _RECORD, *files]:
            _flush(file)
        for file in files:
            file.rename(staged / file.name)
        if head:
            self.add_head(staged / files[0].name, head)
        self._folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(entry, ignore_errors=True)
        staged.rename(entry)
        return entry / files[0].name

    def add_head(self, model: Path, head: Path) -> None:
        """Move a finished MTP head into the entry of `model`."""
        _flush(head)
        head.replace(head_beside(model))

    def remember(self, asked: str | None, label: str) -> None:
        """Note which entry answers a request for the default (None), or by another name."""
        if asked != label:
            draft = self._folder / "alias.new"
            draft.write_text(_folder_name(label))
            draft.replace(self._alias(asked))

    def _alias(self, label: str | None) -> Path:
        return self._folder / f"{_folder_name(label) if label else 'default'}.alias"

    def remove(self, entry: Path | None) -> None:
        """Delete one entry, if given, and everything unfinished."""
        with self.locked():
            shutil.rmtree(self._partial, ignore_errors=True)
            if entry is not None:
                with suppress(FileNotFoundError):
                    shutil.rmtree(entry)
            if not any(self._folder.glob(f"*/{_RECORD}")):
                shutil.rmtree(self._folder, ignore_errors=True)

    def has_unfinished_work(self) -> bool:
        return any(path.is_file() for path in self._partial.rglob("*"))


def origin_of(model: Path) -> EntryOrigin | None:
    """None for a file outside the cache, a copy of another machine's own file, and a part."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(model.with_name(_RECORD).read_bytes())
        label = record["label"]
        is_copy_or_part = label == COPY_LABEL or PART_LABEL.fullmatch(label)
        if model.name in record["files"] and not is_copy_or_part:
            return EntryOrigin(record["source"], record["revision"], record["stamp"])
    return None


def is_cached_part(file: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(file.resolve().with_name(_RECORD).read_bytes())
        return bool(PART_LABEL.fullmatch(record["label"]))
    return False


def noted_projector(model: Path) -> str | None:
    """The label of a cached model's projector: empty if it has none, and None if nobody knows."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(model.with_name(_PROJECTOR_NOTE).read_bytes())
        if note["version"] == _NOTE_VERSION:
            return str(note["label"])
    return None


def note_projector(model: Path, label: str) -> None:
    """Where the cache cannot be written, the next start has to ask the hub again."""
    with suppress(OSError):
        draft = model.with_name(f"{_PROJECTOR_NOTE}.{os.urandom(8).hex()}")
        draft.write_text(json.dumps({"version": _NOTE_VERSION, "label": label}))
        draft.replace(model.with_name(_PROJECTOR_NOTE))


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes:
        raise _disk_full(f": {needed_bytes / 1e6:,.0f} MB needed, {free_bytes / 1e6:,.0f} MB free")


def read_entries(source_key: str = "*") -> Iterator[tuple[str, CachedModel]]:
    """Each entry whose record can be read, with its source."""
    for path in cache_dir().glob(f"models/{source_key}/*/{_RECORD}"):
        try:
            record = json.loads(path.read_bytes())
            source, sizes = record["source"], record["files"]
            name, first = f"{source}:{record['label']}", path.parent / min(sizes)
            head = head_beside(first)
            found = _sizes_in(path.parent, sizes)
            size_bytes = sum(found.values()) + (head.stat().st_size if head.exists() else 0)
            if record["label"].startswith(HEADER_LABEL):  # most of it is a hole
                size_bytes = sum((path.parent / n).stat().st_blocks * _BLOCK_BYTES for n in found)
            model = CachedModel(name, record["revision"], first, size_bytes, found != sizes)
        except (OSError, ValueError, KeyError):
            continue
        yield source, model


def _sizes_in(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """The size of each of these files that exists."""
    return {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}


def _flush(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def _folder_name(text: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", text)[-60:].strip("-")
    return f"{readable}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}"


def _disk_full(detail: str = "") -> UserError:
    return UserError(
        f"not enough disk space for the model cache at {cache_dir()}{detail}; "
        "free some, or set CARAVAN_CACHE to another folder"
    )


@contextmanager
def _explained_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_full() from None
        raise UserError(
            f"cannot write to the model cache at {cache_dir()} ({error.strerror or error}); "
            "set CARAVAN_CACHE to another folder"
        ) from None
