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
from caravan.store.copies import CHUNK_BYTES, Contents, Copy, File, sha256_of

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
            return file.read(CHUNK_BYTES)


def claim(source: str) -> None:
    """From now on `source` means this node's file, whatever another node has at that path."""
    kv_put(["origin", source, None], this_node_id())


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
        if origin in (None, this_node_id()) and (path := self._own()):
            return path
        for node, locate in self._candidates(origin, living_nodes()):
            if path := self._ask(node, locate):
                assert self._contents
                self._note([str(path), self._contents.files])
                return path
        # Otherwise this node's file of that name differs from the cluster's, or may.
        return None if self._contents or self.failure else self._own()

    def holders(self) -> list[tuple[str, Locate]]:
        """The nodes that may have it, in the order in which `find` would believe them."""
        origin = kv_get(["origin", *self._key])
        is_here = origin in (None, this_node_id()) and self._own()
        own = [(this_node_id(), self._locate)] if is_here else []
        return [*own, *self._candidates(origin, living_nodes())]

    def fetcher(self) -> str:
        """The node that gets it from the hub for those that need only a part: the first to ask."""
        if (node := kv_get(["fetcher", *self._key])) not in living_nodes():
            kv_put(["fetcher", *self._key], node := this_node_id())
        return str(node)

    def note_original(self) -> None:
        self._note([])

    def _note(self, copy: list[Any]) -> None:
        kv_put(["holder", *self._key, this_node_id()], copy)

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
            *((id, self._locate) for id in originals if id and id != this_node_id()),
            *((id, partial(_unchanged, *note)) for id, note in notes.items() if note),
        ]

    def _ask(self, node: str, locate: Locate) -> Path | None:
        try:
            with actor_on(node, _Holder) as holder:
                contents: Contents | None = ray.get(holder.describe.remote(locate))
                self._contents = wanted = self._contents or contents
                if not (contents and wanted and contents.files == wanted.files):
                    return None
                copy = Copy(self._source, replace(wanted, head=contents.head), _digest)
                return copy.obtain(partial(read_from, holder, address_of(node)))
        except (RayError, UserError) as error:
            self.failure = failure_at(node, self._source, error)
            return None


def failure_at(node: str, source: str, error: Exception) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    reason = str(cause).strip().partition("\n")[0]
    return f"cannot copy {source} from {address_of(node)}: {reason}"


def _unchanged(path: str, files: list[list[Any]]) -> Path:
    if not Contents(tuple(File(*file) for file in files), None).are_at(Path(path), _digest):
        raise FileNotFoundError(path)
    return Path(path)


@contextlib.contextmanager
def actor_on(node: str, actor_class: type) -> Iterator[Any]:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    holder = remote_class(actor_class).options(num_cpus=0, scheduling_strategy=there).remote()
    try:
        ray.get(holder.ready.remote(), timeout=_START_TIMEOUT_S)
        yield holder
    finally:
        ray.kill(holder)


def read_from(holder: Any, address: str, file: File, start: int) -> Iterator[bytes]:
    logger.info("Copying %s (%s MB) from %s", file.name, f"{file.size_bytes / 1e6:,.0f}", address)
    asked: deque[Any] = deque()
    for offset in range(start, file.size_bytes, CHUNK_BYTES):
        asked.append(holder.read.remote(file, offset))
        if len(asked) == _CHUNKS_IN_FLIGHT:
            yield _chunk(asked.popleft())
    while asked:
        yield _chunk(asked.popleft())


def _chunk(asked: Any) -> bytes:
    try:
        chunk: bytes = ray.get(asked, timeout=_CHUNK_TIMEOUT_S)
        return chunk
    except OSError as error:  # a timeout or the holder's disk, which would pass for our own
        raise RayError(str(error.cause if isinstance(error, RayTaskError) else error)) from None


def _digest(path: Path) -> str:
    return remembered([path], [], partial(sha256_of, path))


def remembered(paths: list[Path], what: list[Any], compute: Callable[[], str]) -> str:
    """A digest. Reading a large model takes a minute, so a node does it once for each version."""
    versions = [[str(path), (status := path.stat()).st_size, status.st_mtime_ns] for path in paths]
    key = ["digest", this_node_id(), versions, *what]
    if (digest := kv_get(key)) is None:
        kv_put(key, digest := compute())
    return str(digest)


def living_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def address_of(node: str) -> str:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return next((n["NodeManagerAddress"] for n in nodes if n["NodeID"] == node), node)


def this_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())
