"""Gets a file from the other nodes of a Ray cluster.

The bytes travel through Ray, so they need no port of their own and the cluster's token guards
them. Ray's key-value store lists who has what.
"""

import contextlib
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from caravan.deploy.ray_private.classes import remote_class
from caravan.deploy.ray_private.driver import HEAD_RESOURCE, kv_get, kv_put
from caravan.errors import UserError
from caravan.llama.gguf_file import shard_paths
from caravan.llama.sidecars import find_head
from caravan.store.copies import Contents, Copy, File, sha256_of

_CHUNK_BYTES = 16 << 20
_CHUNKS_IN_FLIGHT = 3
_START_TIMEOUT_S = 60
_CHUNK_TIMEOUT_S = 120

# Finds a file on the node that calls it, downloading nothing. Raises UserError if it is not there.
Locate = Callable[[], Path]

logger = logging.getLogger(__name__)


class _Holder:
    """Runs on the node that is asked, for as long as it is being asked."""

    def ready(self) -> None:
        pass

    def describe(self, locate: Locate) -> Contents | None:
        with contextlib.suppress(UserError, FileNotFoundError):
            path = locate()
            contents = Contents.of(path, _digest)
            self._paths = dict(zip(contents.files, shard_paths(path), strict=True))
            if contents.head and (head := find_head(path)):
                self._paths[contents.head] = head
            return contents
        return None

    def read(self, wanted: File, offset: int) -> bytes:
        with self._paths[wanted].open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)


def claim(source: str) -> None:
    """From now on `source` means this node's file, whatever another node has at that path."""
    kv_put(["origin", source, None], _this_node())


class Peers:
    """The nodes that may have `source`."""

    def __init__(self, source: str, revision: str | None, locate: Locate) -> None:
        self._source, self._locate = source, locate
        self._key = [source, revision]
        self._contents: Contents | None = None
        self.failure: str | None = None  # what went wrong with the last node that failed

    def find(self) -> Path | None:
        """The file on this node, copied here if need be."""
        origin = kv_get(["origin", *self._key])
        if origin in (None, _this_node()) and (path := self._own()):
            return path
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        for node, locate in self._candidates(origin, nodes):
            if path := self._ask(node, nodes[node]["NodeManagerAddress"], locate):
                assert self._contents
                self._note([str(path), self._contents.files])
                return path
        # Otherwise this node's file of that name differs from the cluster's, or may.
        return None if self._contents or self.failure else self._own()

    def note_original(self) -> None:
        self._note([])

    def _note(self, copy: list[Any]) -> None:
        kv_put(["holder", *self._key, _this_node()], copy)

    def _own(self) -> Path | None:
        try:
            path = self._locate()
        except UserError:
            return None
        self.note_original()
        return path

    def _candidates(self, origin: str | None, nodes: dict[str, Any]) -> list[tuple[str, Locate]]:
        """The first to answer says what the file is, so originals come before their copies."""
        head = next((id for id, node in nodes.items() if HEAD_RESOURCE in node["Resources"]), None)
        first = origin if origin in nodes else head
        notes = {
            id: kv_get(["holder", *self._key, id]) for id in random.sample([*nodes], len(nodes))
        }
        originals = dict.fromkeys([first, *(id for id, note in notes.items() if note == [])])
        return [
            *((id, self._locate) for id in originals if id and id != _this_node()),
            *((id, partial(_unchanged, *note)) for id, note in notes.items() if note),
        ]

    def _ask(self, node: str, address: str, locate: Locate) -> Path | None:
        try:
            with _holder_on(node) as holder:
                ray.get(holder.ready.remote(), timeout=_START_TIMEOUT_S)
                contents: Contents | None = ray.get(holder.describe.remote(locate))
                self._contents = wanted = self._contents or contents
                if not (contents and wanted and contents.files == wanted.files):
                    return None
                copy = Copy(self._source, replace(wanted, head=contents.head), _digest)
                return copy.obtain(partial(_read, holder, address))
        except (RayError, UserError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            reason = str(cause).strip().partition("\n")[0]
            self.failure = f"cannot copy {self._source} from {address}: {reason}"
            return None


def _unchanged(path: str, files: list[list[Any]]) -> Path:
    if not Contents(tuple(File(*file) for file in files), None).are_at(Path(path), _digest):
        raise FileNotFoundError(path)
    return Path(path)


@contextlib.contextmanager
def _holder_on(node: str) -> Iterator[Any]:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    holder = remote_class(_Holder).options(num_cpus=0, scheduling_strategy=there).remote()
    try:
        yield holder
    finally:
        ray.kill(holder)


def _read(holder: Any, address: str, file: File, start: int) -> Iterator[bytes]:
    logger.info("Copying %s (%s MB) from %s", file.name, f"{file.size_bytes / 1e6:,.0f}", address)
    asked: deque[Any] = deque()
    for offset in range(start, file.size_bytes, _CHUNK_BYTES):
        asked.append(holder.read.remote(file, offset))
        if len(asked) == _CHUNKS_IN_FLIGHT:
            yield ray.get(asked.popleft(), timeout=_CHUNK_TIMEOUT_S)
    while asked:
        yield ray.get(asked.popleft(), timeout=_CHUNK_TIMEOUT_S)


def _digest(path: Path) -> str:
    """Reading a large model takes a minute, so a node does it once for each version of it."""
    status = path.stat()
    key = ["digest", _this_node(), str(path), status.st_size, status.st_mtime_ns]
    if (digest := kv_get(key)) is None:
        kv_put(key, digest := sha256_of(path))
    return str(digest)


def _this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())
