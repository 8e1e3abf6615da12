"""Gets a node what it needs of a model without the whole file: a slice, the header or the layers.

Each is cut at a node that has the model, as it is read, and travels as `peers.py`'s copies do.
All calls block, and raise UserError.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from caravan.cluster.stages.division import LayerTable
from caravan.config.pools import PoolConfig
from caravan.config.schema import ModelConfig
from caravan.deploy.in_use import is_in_use, mark_in_use
from caravan.deploy.ray_private.driver import kv_get, kv_put
from caravan.deploy.serve import peers
from caravan.deploy.serve.preflight import fetch, locator, on_this_node, with_other_files
from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import shard_paths
from caravan.llama.slicing import ModelSlice, layer_table
from caravan.store.copies import CHUNK_BYTES, File, ReadFile
from caravan.store.inventory import list_cached
from caravan.store.parts import (
    FileStart,
    FileToSend,
    ModelPart,
    chunks_of,
    header_of,
    sha256_of_file,
)

T = TypeVar("T")

# The slices that this process has fetched, by model and layers. No other process removes them.
_held: dict[tuple[str, range], BinaryIO] = {}


def remote_layer_table(pool: PoolConfig, offline: bool) -> LayerTable:
    return _with_whole_model(pool, offline, lambda source: source.ask(_Cutter.layer_table))


def fetch_slice(pool: PoolConfig, offline: bool, layers: range) -> Path:
    """The slice's file on this node, which counts as in use for as long as this process lives."""
    name = pool.model.strip()
    key = ["slice", name, pool.revision, layers.start, layers.stop]
    for held_name, held in list(_held):
        if held_name == name and max(held.start, layers.start) < min(held.stop, layers.stop):
            _held.pop((name, held)).close()

    def obtain(part: ModelPart, read: ReadFile) -> Path:
        def hold(path: Path) -> None:
            _held[name, layers] = mark_in_use(path)

        path = part.obtain(read, hold, is_in_use)
        described = [part.source, part.revision, part.quant, part.model_name, *part.files]
        kv_put([*key, peers.this_node_id()], described)
        return path

    def cut(source: _Source) -> Path:
        part = source.ask(_Cutter.cut, name, layers)
        own = None if source.is_here or part.find() else _own_original(pool, offline, part)
        return obtain(part, own.chunks if own else source.chunks)

    def copy() -> Path | None:
        """Copies the slice from a node that has had it, now that none has the model."""
        nodes = peers.living_nodes()
        for node in dict.fromkeys([peers.this_node_id(), *random.sample([*nodes], len(nodes))]):
            if note := kv_get([*key, node]):
                file = File(*note[-1])
                part = ModelPart(
                    note[0], note[1], note[2], note[3], layers, (file,), (file.size_bytes,)
                )
                with contextlib.suppress(RayError), _source_on(node) as source:
                    if source.ask(_Cutter.open_stored, part):
                        return obtain(part, source.chunks)
        return None

    return _with_whole_model(pool, offline, cut, copy)


def without_weights(model: ModelConfig, offline: bool) -> ModelConfig:
    """As `on_this_node`, but the result may name a file that has only the model's header."""

    def settle(source: _Source) -> ModelConfig:
        if source.is_here:
            return on_this_node(model, offline)
        # That node looks for the model's own projector, which may lie beside the model.
        alone = model.model_copy(update={"draft": None, "adapters": []})
        there = source.ask(
            _Cutter.settle, alone.without_projector() if model.projector else alone, offline
        )
        part = source.ask(_Cutter.cut, model.model.strip(), None)
        header = part.find() or part.obtain(source.chunks, lambda _: None, is_in_use)
        own = {name: getattr(model, name) for name in ("draft", "adapters", "encoder")}
        own |= {"model": str(header), "mmproj": model.projector or there.mmproj}
        found = there.model_copy(update=own).model_copy(deep=True)
        return with_other_files(found, found, offline)

    return _with_whole_model(model, offline, settle)


class _Cutter:
    """Runs on a node that has the model, for as long as it is being asked."""

    def ready(self) -> None:
        pass

    def open(self, locate: peers.Locate) -> bool:
        with contextlib.suppress(UserError, FileNotFoundError):
            self._model = locate()
            return True
        return False

    def fetch(self, pool: PoolConfig, offline: bool) -> None:
        self._model = fetch(pool, offline)

    def open_stored(self, part: ModelPart) -> bool:
        if path := part.find():
            self._to_send: dict[str, FileToSend] = {path.name: FileStart(path, path.stat().st_size)}
        return path is not None

    def layer_table(self) -> LayerTable:
        return layer_table(self._model)

    def settle(self, model: ModelConfig, offline: bool) -> ModelConfig:
        found = on_this_node(model, offline)
        if found.projector:
            peers.Peers(found.projector, None, partial(Path, found.projector)).note_original()
        return found

    def cut(self, source: str, layers: range | None) -> ModelPart:
        """Describes those layers' slice, or else the header, which `read` then gives."""
        shards = shard_paths(self._model)
        to_send: list[FileToSend] = (
            [*map(header_of, shards)] if layers is None else [ModelSlice(self._model, layers)]
        )
        self._to_send = {outgoing.name: outgoing for outgoing in to_send}
        files = []
        for outgoing in to_send:
            what = [outgoing.name, outgoing.size_bytes, str(layers)]
            digest = peers.remembered(shards, what, partial(sha256_of_file, outgoing))
            files.append(File(outgoing.name, outgoing.size_bytes, digest))
        return ModelPart.of(source, self._model, layers, files)

    def read(self, file: File, offset: int) -> bytes:
        return self._to_send[file.name].read(offset, CHUNK_BYTES)

    def chunks(self, file: File, start: int) -> Iterator[bytes]:
        return chunks_of(self._to_send[file.name], start)


class _Source:
    """A `_Cutter` in this process, or its actor on another node."""

    def __init__(self, actor: Any = None, address: str = "") -> None:
        self._actor, self._address, self._own = actor, address, _Cutter()
        self.is_here = actor is None

    def ask(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            if self.is_here:
                return method(self._own, *arguments)
            answer: T = ray.get(getattr(self._actor, method.__name__).remote(*arguments))
            return answer
        except (RayTaskError, LoadError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, UserError | LoadError):
                raise (cause if isinstance(cause, UserError) else UserError(str(cause))) from None
            raise

    def chunks(self, file: File, start: int) -> Iterator[bytes]:
        if self.is_here:
            return self._own.chunks(file, start)
        return peers.read_from(self._actor, self._address, file, start)


@contextlib.contextmanager
def _source_on(node: str) -> Iterator[_Source]:
    if node == peers.this_node_id():
        yield _Source()
        return
    with peers.actor_on(node, _Cutter) as actor:
        yield _Source(actor, peers.address_of(node))


def _with_whole_model(
    pool: PoolConfig,
    offline: bool,
    use: Callable[[_Source], T],
    otherwise: Callable[[], T | None] = lambda: None,
) -> T:
    """If no node has the model and `otherwise` gives nothing, one node fetches it."""
    name, failure = pool.model.strip(), ""
    known = peers.Peers(name, pool.revision, locator(pool, offline))
    for node, locate in known.holders():
        try:
            with _source_on(node) as source:
                if source.ask(_Cutter.open, locate):
                    return use(source)
        except RayError as error:
            failure = f"{peers.failure_at(node, name, error)}; "
    if (found := otherwise()) is not None:
        return found
    node = known.fetcher()
    try:
        with _source_on(node) as source:
            source.ask(_Cutter.fetch, pool, offline)
            return use(source)
    except RayError as error:
        raise UserError(peers.failure_at(node, name, error)) from None
    except UserError as error:
        raise type(error)(f"{failure}{error}") from None


def _own_original(pool: PoolConfig, offline: bool, part: ModelPart) -> _Cutter | None:
    """A whole model on this node, if it gives the very bytes of `part`."""
    cached = [m.path for m in list_cached() if m.path.name == part.model_name and not m.is_part]
    copies: list[peers.Locate] = [partial(Path, path) for path in cached]
    for locate in (locator(pool, offline), *copies):
        cutter = _Cutter()
        with contextlib.suppress(LoadError, ValueError, OSError):
            if cutter.open(locate) and cutter.cut(part.source, part.layers).files == part.files:
                return cutter
    return None
