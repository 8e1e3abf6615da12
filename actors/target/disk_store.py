"""The disk tier's folder, which every replica on a machine shares. All of its calls may block.

A file never changes once it has its name, so readers need no lock. A writer locks the folder, which
the kernel undoes if the writer dies. A file's modification time is the time of its last use.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Collection, Iterator
from hashlib import sha256
from io import BufferedReader
from pathlib import Path

from caravan.actors.target.disk_format import (
    DamagedEntryError,
    ForeignEntryError,
    encode_entry,
    read_entry,
    read_part,
)
from caravan.cluster.backend import Bytes
from caravan.cluster.kv.disk_index import (
    DiskEntry,
    DiskHit,
    DiskIndex,
    FileUse,
    Turn,
    choose_evictions,
)
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.specs import DiskCacheSpec

_SUFFIX, _PARTIAL = ".caravan-kv", ".partial"
_OUR_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.caravan-kv(\.partial)?")
# Two changes this close together may leave the folder with one modification time.
_TIMESTAMP_STEP_NS = 50_000_000

logger = logging.getLogger(__name__)


class DiskStore:
    """A fault of the disk or of a file is logged once, and is otherwise a miss."""

    def __init__(self, spec: DiskCacheSpec, fingerprint: str, keeps_history: bool) -> None:
        self._folder = Path(spec.path)
        self._capacity_bytes = spec.size_bytes
        self._fingerprint = fingerprint
        self._keeps_history = keeps_history
        self._stem = sha256(fingerprint.encode()).hexdigest()[:16]
        self.index = DiskIndex([], keeps_history)
        self.used_bytes = 0  # This counts every model's entries.
        self._warned: set[str] = set()
        self._refreshing = threading.Lock()  # It guards the fields below.
        self._sizes: dict[str, int] = {}
        self._entries: dict[str, DiskEntry] = {}
        self._listed_at_ns: int | None = None

    def refresh(self) -> None:
        """Catch up with other replicas. It costs one `stat` if none has changed the folder."""
        with self._refreshing, self._surviving("read"):
            try:
                changed_ns = self._folder.stat().st_mtime_ns
                if changed_ns == self._listed_at_ns:
                    return
                is_settled = time.time_ns() - changed_ns > _TIMESTAMP_STEP_NS
                names = set(os.listdir(self._folder))
                self._listed_at_ns = changed_ns if is_settled else None
            except FileNotFoundError:
                names = set()
            gone = self._sizes.keys() - names
            new = [name for name in names - self._sizes.keys() if name.endswith(_SUFFIX)]
            for name in new:
                self._learn(name)
            for name in gone:
                del self._sizes[name]
                self._entries.pop(name, None)
            if new or gone:
                self._publish()

    def read(self, hit: DiskHit) -> list[Bytes] | None:
        """The state, and then the checkpoint if the hit has one."""
        name = hit.entry.name
        with self._surviving("read"), self._opened(name) as file:
            parts = [read_part(file, hit.entry, n) for n in sorted({0, hit.checkpoint})]
            self.touch(name)
            return parts
        with self._refreshing:  # A file that cannot be removed must not be read again and again.
            self._entries.pop(name, None)
            self._publish()
        return None

    def touch(self, name: str) -> None:
        now_ns = time.time_ns()  # The kernel's own stamps are too coarse to order uses by.
        with contextlib.suppress(OSError):
            os.utime(self._folder / name, ns=(now_ns, now_ns), follow_symlinks=False)

    def tidy(self) -> None:
        """Create the folder, and remove what a crash left or a smaller limit has no room for."""
        with self._surviving("write to"), self._locked():
            self._make_room(0)
        self.refresh()

    def write(self, turn: Turn, states: list[SavedState]) -> bool:
        """Returns False if the disk refused it."""
        pieces = encode_entry(self._fingerprint, turn, states)
        size_bytes = sum(piece.nbytes for piece in pieces)
        if size_bytes > self._capacity_bytes:
            return True
        is_written = False
        with self._surviving("write to"), self._locked():
            self.refresh()
            superseded = set(self.index.superseded_by(turn))
            self._make_room(size_bytes, superseded)
            self._create(f"{self._stem}-{secrets.token_hex(16)}{_SUFFIX}", pieces)
            is_written = True
            for name in superseded:
                (self._folder / name).unlink(missing_ok=True)
        self.refresh()
        return is_written

    def warn_once(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(
                "Warning: the disk cache %s. Prompts that it lacks are recomputed", problem
            )

    def _learn(self, name: str) -> None:
        if use := self._use_of(name):
            self._sizes[name] = use.size_bytes
            if name.startswith(self._stem):
                with self._surviving("read"), self._opened(name) as file:
                    self._entries[name] = read_entry(file, name, self._fingerprint)

    def _publish(self) -> None:
        self.index = DiskIndex(self._entries.values(), self._keeps_history)
        self.used_bytes = sum(self._sizes.values())

    def _use_of(self, name: str) -> FileUse | None:
        """None unless the file is ours: a plain one, with our kind of name and our owner."""
        if _OUR_NAME.fullmatch(name):
            with contextlib.suppress(OSError):
                found = os.lstat(self._folder / name)
                if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid():
                    return FileUse(found.st_mtime_ns, found.st_size)
        return None

    def _make_room(self, size_bytes: int, superseded: Collection[str] = ()) -> None:
        """The caller has the lock, so any partial file is from a writer that died."""
        files = {name: use for name in os.listdir(self._folder) if (use := self._use_of(name))}
        whole = {name: use for name, use in files.items() if name.endswith(_SUFFIX)}
        evicted = choose_evictions(whole, self._capacity_bytes - size_bytes, superseded)
        for name in (*files.keys() - whole.keys(), *evicted):
            (self._folder / name).unlink(missing_ok=True)

    def _create(self, name: str, pieces: list[memoryview]) -> None:
        """There is no `fsync`, since the checksums show what a power cut has torn."""
        partial = self._folder / (name + _PARTIAL)
        try:
            with open(partial, "xb", opener=_open_privately) as file:
                file.writelines(pieces)
            partial.rename(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)
        self.touch(name)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[BufferedReader]:
        """A file that turns out to be damaged is removed."""
        with open(self._folder / name, "rb", opener=_open_privately) as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise ForeignEntryError("it belongs to another user")
            try:
                yield file
            except DamagedEntryError:
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
                raise

    @contextlib.contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        try:
            yield
        except (DamagedEntryError, ForeignEntryError) as error:
            self.warn_once(type(error).__name__, f"in {self._folder} skips an entry: {error}")
        except (OSError, MemoryError) as error:
            # Another replica may evict a file at any moment.
            if not (action == "read" and isinstance(error, FileNotFoundError)):
                cause = error.strerror if isinstance(error, OSError) else "out of memory"
                self.warn_once("folder", f"cannot {action} {self._folder}: {cause}")


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
