"""An ingress's calls to encoders. A call outlasts the loss of one."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayTaskError

from caravan.actors.encoder.actor import EncoderActor
from caravan.actors.handle import UNREACHABLE, Handle, MissingActorError, find
from caravan.actors.router.actor import RouterActor
from caravan.actors.router.client import RouterClient
from caravan.cluster.encoding import FileKey
from caravan.cluster.gateway import UnavailableError, refused
from caravan.cluster.media import BadMediaError, ChunkEmbedding, MediaFile, MediaLayout
from caravan.cluster.routing.messages import Refusal

T = TypeVar("T")

_REMEMBERED_LAYOUTS = 4096
_REMEMBERED_ENCODERS = 256  # a bound, since nothing says when one is scaled away
_CRASHES_ALONE = 2
_RETRY_S = 0.1


class EncoderClient:
    def __init__(self, router: RouterClient) -> None:
        self._router = router
        self._handles: dict[str, Handle] = {}  # by encoder, the oldest first
        # Every turn of a chat brings its pictures again. The least recently used comes first.
        self._layouts: dict[tuple[str, str], MediaLayout] = {}
        self._suspects: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by model

    async def lay_out(
        self, model: str, tenant: str, cache_salt: str, file: MediaFile
    ) -> MediaLayout:
        key = model, _name_of(FileKey.of(tenant, cache_salt, file))
        layout = self._layouts.pop(key, None)
        if layout is None:
            layout, _ = await self._call(model, None, lambda e: e.call(EncoderActor.lay_out, file))
        self._layouts[key] = layout
        if len(self._layouts) > _REMEMBERED_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout

    async def encode(
        self, model: str, tenant: str, cache_salt: str, file: MediaFile, layout: MediaLayout
    ) -> "ray.ObjectRef[list[ChunkEmbedding]]":
        """Raises BadMediaError, RefusedError, or RuntimeError for the encoder's own failure."""
        key = FileKey.of(tenant, cache_salt, file)
        chunks, reference = await self._call(
            model, _name_of(key), lambda encoder: encoder.call(EncoderActor.encode, key, file)
        )
        if [chunk.id for chunk in chunks] != [chunk.id for chunk in layout.chunks]:
            self.forget(model)
            raise UnavailableError("the model's projector was replaced during this request")
        return cast("ray.ObjectRef[list[ChunkEmbedding]]", reference)

    def forget(self, model: str) -> None:
        self._layouts = {key: one for key, one in self._layouts.items() if key[0] != model}
        self._suspects.pop(model, None)

    async def _call(
        self, model: str, file: str | None, call: Callable[[Handle], Awaitable[T | Exception]]
    ) -> tuple[T, Any]:
        """Any of a dead encoder's files may have crashed it, so they are retried one at a time."""
        with contextlib.suppress(*UNREACHABLE):
            return await self._call_once(model, file, call)
        async with self._suspects[model]:
            for _ in range(_CRASHES_ALONE):
                with contextlib.suppress(*UNREACHABLE):
                    return await self._call_once(model, file, call)
        raise BadMediaError("it crashed every encoder that read it")

    async def _call_once(
        self, model: str, file: str | None, call: Callable[[Handle], Awaitable[T | Exception]]
    ) -> tuple[T, Any]:
        encoder, handle = await self._choose(model, file)
        reference: Any = call(handle)
        try:
            answer = await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except RayTaskError as error:
            raise RuntimeError(f"the encoder failed: {error.cause}") from None
        except UNREACHABLE:
            self._handles.pop(encoder, None)
            await self._router.call(RouterActor.lost, encoder)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer, reference

    async def _choose(self, model: str, file: str | None) -> tuple[str, Handle]:
        while True:
            encoder = await self._router.call(RouterActor.encoder_for, model, file)
            if isinstance(encoder, Refusal):
                raise refused(encoder)
            try:
                handle = self._handles.get(encoder) or await find(encoder)
            except MissingActorError:
                await self._router.call(RouterActor.lost, encoder)
                await asyncio.sleep(_RETRY_S)
            else:
                self._handles[encoder] = handle
                if len(self._handles) > _REMEMBERED_ENCODERS:
                    del self._handles[next(iter(self._handles))]
                return encoder, handle


def _name_of(key: FileKey) -> str:
    """Short, however long a salt the client chose."""
    return sha256(ascii(key).encode()).hexdigest()
