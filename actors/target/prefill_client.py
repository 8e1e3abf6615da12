"""A decoding target's end of a hand-over. Its event loop fetches pieces while its engine steps."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from caravan.actors.handle import UNREACHABLE, Handle, find
from caravan.actors.target.prefill_service import POLL_S, PrefillService
from caravan.actors.worker import clock_ms
from caravan.cluster.handover.messages import PieceQueue, PrefillOrder
from caravan.cluster.handover.receiver import Source

_SILENCE_S = POLL_S + 3.0  # a prefill replica answers on time, however long its step is
_SLOWEST_BYTES_PER_S = 5e6
_FETCH_BYTES = 32 << 20  # in one call
_HELD_BYTES = 128 << 20  # fetched and not yet restored. Beyond it, each order may have one piece.
_ROOM_POLL_S = 0.01
_LEAST_TIMED_BYTES = 1 << 20  # a smaller fetch measures the call, not the network
# Only a hand-over can correct the speed, so a slow spell must not end them for good.
_SPEED_LASTS_MS = 60_000.0


class PrefillClient:
    def __init__(self, wake_engine: Callable[[], None]) -> None:
        self._wake_engine = wake_engine
        self._queues: set[PieceQueue] = set()
        self._bytes_per_ms = self._timed_ms = 0.0

    @property
    def bytes_per_ms(self) -> float:
        """0 while it is not known."""
        return self._bytes_per_ms if clock_ms() - self._timed_ms < _SPEED_LASTS_MS else 0.0

    def source(self, replica: str, route_id: str) -> Source:
        return _RemoteSource(self, replica, route_id)

    async def fill(self, queue: PieceQueue, actor: Handle, order: PrefillOrder) -> None:
        """Until the order is complete, or the replica has no more for it."""
        self._queues.add(queue)
        try:
            while (ready_bytes := await self._await_pieces(actor, order)) is not None:
                if not ready_bytes or (room_bytes := await self._room(queue)) is None:
                    continue
                if await self._take(queue, actor, order, ready_bytes, room_bytes):
                    return
        finally:
            self._queues.remove(queue)

    def end(self, queue: PieceQueue) -> None:
        queue.ended = True
        self._wake_engine()

    async def _await_pieces(self, actor: Handle, order: PrefillOrder) -> int | None:
        async with asyncio.timeout(_SILENCE_S):
            return await actor.call(PrefillService.await_pieces, order.sequence.id)

    async def _room(self, queue: PieceQueue) -> int | None:
        """None after `POLL_S` without any, for the order has to be kept alive."""
        for _ in range(round(POLL_S / _ROOM_POLL_S)):
            room_bytes = _HELD_BYTES - sum(each.held_bytes for each in self._queues)
            if room_bytes > 0 or not queue:
                return min(room_bytes, _FETCH_BYTES)
            await asyncio.sleep(_ROOM_POLL_S)
        return None

    async def _take(
        self,
        queue: PieceQueue,
        actor: Handle,
        order: PrefillOrder,
        ready_bytes: int,
        room_bytes: int,
    ) -> bool:
        """Returns whether that was the last."""
        started_ms = clock_ms()
        async with asyncio.timeout(_SILENCE_S + ready_bytes / _SLOWEST_BYTES_PER_S):
            pieces = await actor.call(PrefillService.take_pieces, order.sequence.id, room_bytes)
        self._time(sum(piece.state.nbytes for piece in pieces), clock_ms() - started_ms)
        for piece in pieces:
            queue.put(piece)
        self._wake_engine()
        return not pieces or pieces[-1].end == order.end

    def _time(self, size_bytes: int, elapsed_ms: float) -> None:
        if size_bytes >= _LEAST_TIMED_BYTES:
            speed = size_bytes / elapsed_ms
            known = self.bytes_per_ms or speed
            self._bytes_per_ms, self._timed_ms = known + 0.3 * (speed - known), clock_ms()


class _RemoteSource:
    """`pull` and `close` are called on the engine's thread."""

    def __init__(self, client: PrefillClient, replica: str, route_id: str) -> None:
        self._client, self._replica, self._route_id = client, replica, route_id
        self._loop = asyncio.get_running_loop()
        self._pulling: Future[None] | None = None

    def pull(self, order: PrefillOrder) -> PieceQueue:
        queue = PieceQueue()
        self._start(self._pull(order, queue))
        return queue

    def close(self) -> None:
        if self._pulling:
            self._pulling.cancel()
        else:
            self._start(self._decline())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._pulling:
            self._pulling.cancel()
        self._pulling = asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _pull(self, order: PrefillOrder, queue: PieceQueue) -> None:
        actor = None
        try:
            with contextlib.suppress(*UNREACHABLE):
                async with asyncio.timeout(_SILENCE_S):
                    actor = await find(self._replica)
                    await actor.call(PrefillService.order_prefill, self._route_id, order)
                await self._client.fill(queue, actor, order)
        finally:
            self._client.end(queue)
            if actor:
                actor.call(PrefillService.end_prefill, self._route_id, order.sequence.id)

    async def _decline(self) -> None:
        with contextlib.suppress(*UNREACHABLE):
            (await find(self._replica)).call(PrefillService.end_prefill, self._route_id, None)
