"""The draft actor: a small model that proposes tokens for any number of targets."""

import asyncio
from collections.abc import AsyncIterator

from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.engine_actor import EngineActor
from caravan.actors.worker import clock_ms
from caravan.cluster.backend import Limits
from caravan.cluster.costs import warm_up
from caravan.cluster.routing.messages import Report
from caravan.cluster.specs import EngineSpec
from caravan.cluster.speculation.draft_engine import DraftEngine
from caravan.cluster.speculation.messages import DraftRequest

_CHECKPOINTS = 32  # a draft has a RAM tier only for these

_decode = msgpack.Decoder(DraftRequest).decode


class DraftActor(EngineActor[EngineSpec]):
    role = "draft"

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._waiting: list[tuple[DraftRequest, asyncio.Future[bytes]]] = []

    async def draft(self, payload: bytes) -> bytes:
        """Calls that arrive during a turn are drafted together in the next."""
        reply: asyncio.Future[bytes] = self._loop.create_future()
        request = _decode(payload)
        self._worker.post(lambda: self._waiting.append((request, reply)))
        return await reply

    async def drain(self, timeout_s: float) -> None:
        """There is nothing to finish: targets go on without a drafter."""
        self._announce_drain()

    async def _answer_locally(self, request: bytes) -> AsyncIterator[bytes]:
        yield await self.draft(request)

    def _load(self) -> Limits:
        # Here and not at the top: whoever creates or calls this actor need not load llama.cpp.
        from caravan.llama.sizing import ram_tier_bytes

        backend = self._open_backend()
        memory = backend.limits.memory
        ram_bytes = min(_CHECKPOINTS * memory.checkpoint_bytes, ram_tier_bytes(self._spec))
        self._engine = DraftEngine(backend, clock_ms, ram_bytes)
        warm_up(backend, self._engine.costs, clock_ms)
        return backend.limits

    def _turn(self) -> bool:
        calls, self._waiting = self._waiting, []
        replies = self._engine.draft([request for request, _ in calls])
        for (_, future), reply in zip(calls, replies, strict=True):
            self._loop.call_soon_threadsafe(future.set_result, msgpack.encode(reply))
        if self._report_is_stale():
            self._publish()
        return False

    def _report(self, snapshot: bool) -> Report:
        engine = self._engine
        status = replace(
            self._identity,
            **engine.cache.usage(),
            running=len(engine.sequences),
            served=engine.served,
            generated_tokens=engine.drafted_tokens,
            steps=engine.steps,
        )
        engine.cache.block_index.changes()  # nobody routes by a drafter's cache
        return Report(status, step_ms=engine.costs.step_ms())
