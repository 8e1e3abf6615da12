"""The encoder actor: a projector that turns images and sounds into embeddings."""

import asyncio
import contextlib
import os
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from caravan.actors.engine_actor import EngineActor
from caravan.actors.worker import clock_ms
from caravan.cluster.backend import Projector
from caravan.cluster.encoding import EncodeQueue, FileKey
from caravan.cluster.media import BadMediaError, ChunkEmbedding, MediaFile, MediaLayout
from caravan.cluster.routing.messages import Report
from caravan.cluster.specs import EncoderSpec

_LONGEST_CHUNK_S = 900.0  # a large picture is one chunk, and on a CPU that can take minutes
_DECODERS = 2  # each may hold hundreds of megabytes of pixels
_NICENESS = 10  # where it shares cores with a target, the streams go first
_DRAIN_POLL_S = 0.05


class EncoderActor(EngineActor[EncoderSpec]):
    """Its queue belongs to the event loop, so a cached result never waits for a chunk.

    An error in a file is returned and not raised, so that a caller can tell it from a failed call.
    """

    role = "encoder"

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self._decoders = ThreadPoolExecutor(_DECODERS, "decoder", _lower_priority)
        self._encoding: asyncio.Task[None] | None = None
        self._open_layouts = self._served = self._chunks = 0
        self._encode_ms = 0.0
        self._worker.expect_turns_of(_LONGEST_CHUNK_S)
        self._worker.post(_lower_priority)

    async def lay_out(self, file: MediaFile) -> MediaLayout | BadMediaError:
        self._open_layouts += 1
        try:
            self._tell_router()
            return await self._loop.run_in_executor(self._decoders, self._projector.lay_out, file)
        except BadMediaError as error:
            return error
        finally:
            self._open_layouts -= 1
            self._served += 1
            self._tell_router()

    async def encode(self, key: FileKey, file: MediaFile) -> list[ChunkEmbedding] | Exception:
        result: asyncio.Future[list[ChunkEmbedding] | Exception] = self._loop.create_future()

        def listener(outcome: list[ChunkEmbedding] | Exception) -> None:
            if not result.cancelled():
                result.set_result(outcome)

        self._queue.add(key, file, listener)
        if self._encoding is None or self._encoding.done():
            self._encoding = asyncio.create_task(self._encode_all())
        try:
            self._tell_router()
            return await result
        finally:
            self._queue.cancel(key, listener)
            self._served += 1
            self._tell_router()

    async def drain(self, timeout_s: float) -> None:
        """Whatever is left goes to another encoder."""
        self._announce_drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._queue or self._open_layouts:
                    await asyncio.sleep(_DRAIN_POLL_S)

    async def _encode_all(self) -> None:
        while job := self._queue.next_job():
            started_ms = clock_ms()
            outcome: ChunkEmbedding | Exception | None
            try:
                outcome = await self._worker.call(partial(next, job.chunks, None))
            except Exception as error:
                outcome = error if isinstance(error, BadMediaError) else RuntimeError(str(error))
            self._encode_ms += clock_ms() - started_ms
            self._chunks += isinstance(outcome, ChunkEmbedding)
            self._queue.record(job, outcome)
            self._tell_router()

    def _load(self) -> None:
        self._projector: Projector = pkgutil.resolve_name(self._spec.runtime.projector)(self._spec)
        self._queue = EncodeQueue(self._projector.encode, self._spec.cache_mb << 20)

    def _turn(self) -> bool:
        return False

    def _tell_router(self) -> None:
        self._post(self._report(snapshot=False))

    def _report(self, snapshot: bool) -> Report:
        queue = self._queue
        status = replace(
            self._identity,
            running=min(1, len(queue)),
            waiting=max(0, len(queue) - 1) + max(0, self._open_layouts - _DECODERS),
            served=self._served,
            steps=self._chunks,
            encoded_files=queue.encoded_files,
            cached_files=queue.cached_files,
            encode_ms=self._encode_ms,
            ram_cache_bytes=queue.cache_bytes,
        )
        return Report(status)


def _lower_priority() -> None:
    """On Linux this holds for the calling thread, and for those that it starts."""
    os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
