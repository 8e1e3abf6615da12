"""A prefill replica's end of a hand-over: the calls by which decoders order and fetch pieces."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from caravan.actors.target.disk_tier import DiskTier
from caravan.actors.worker import Worker, clock_ms
from caravan.cluster.engine.engine import Engine
from caravan.cluster.failover.outbox import ABANDONED_S
from caravan.cluster.handover.messages import Piece, PieceQueue, PrefillOrder
from caravan.cluster.handover.sender import Sender
from caravan.cluster.kv.ram_tier import SavedState

POLL_S = 1.0
# An engine has stalled when it takes no step for this long, and for the time of so many tokens.
_STALL_MS, _STALL_TOKENS = 3000.0, 1024


class _Order:
    def __init__(self, patience_ms: float) -> None:
        self.queue = PieceQueue()
        self.news = asyncio.Event()
        self.lease: asyncio.TimerHandle | None = None
        self.beginning: asyncio.Task[None] | None = None  # the decoder does not wait for a disk
        self.patience_ms = patience_ms
        self.steps, self.stepped_ms = 0, clock_ms()  # the engine's count, and when it last rose


class PrefillService:
    """`TargetActor` has its coroutines under the same names."""

    def __init__(
        self,
        engine: Engine,
        worker: Worker,
        loop: asyncio.AbstractEventLoop,
        disk: DiskTier | None,
        on_received: Callable[[str], None],
    ) -> None:
        """`on_received` is told, on the worker's thread, whose reservation the router may end."""
        self._engine, self._worker, self._loop, self._disk = engine, worker, loop, disk
        self._sender = Sender(engine)
        self._orders: dict[str, _Order] = {}
        self._on_received = on_received

    @property
    def idle(self) -> bool:
        return not self._orders

    async def order_prefill(self, route_id: str, order: PrefillOrder) -> None:
        engine, order_id = self._engine, order.sequence.id
        copy_ms = order.end * engine.limits.bytes_per_cell / engine.cache.copy_bytes_per_ms
        read_ms = _STALL_TOKENS * engine.costs.prefill_token_ms(order.end)
        held = self._orders[order_id] = _Order(_STALL_MS + read_ms + 2 * copy_ms)
        self._renew(order_id)

        async def begin() -> None:
            offered = await self._disk.fetch(order.sequence, None) if self._disk else None
            if order_id in self._orders:
                self._worker.post(partial(self._add, route_id, order, held.queue, offered))

        held.beginning = asyncio.create_task(begin())

    async def await_pieces(self, order_id: str) -> int | None:
        """How many bytes are ready, within `POLL_S`. None means that no more will come."""
        if (held := self._renew(order_id)) is None:
            return None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                while not (held.queue or held.queue.ended):
                    held.news.clear()
                    await held.news.wait()
        awaits_disk = held.beginning and not held.beginning.done()  # which has its own deadline
        if held.queue or awaits_disk or held.steps != self._engine.totals.steps:
            held.steps, held.stepped_ms = self._engine.totals.steps, clock_ms()
        has_stalled = clock_ms() - held.stepped_ms > held.patience_ms
        return None if held.queue.exhausted or has_stalled else held.queue.held_bytes

    async def take_pieces(self, order_id: str, most_bytes: int) -> list[Piece]:
        if (held := self._renew(order_id)) is None:
            return []
        pieces = held.queue.take(most_bytes)
        self._worker.wake()
        return pieces

    async def end_prefill(self, route_id: str, order_id: str | None) -> None:
        """Also for a request that needed no order after all, to end the router's reservation."""
        if order_id:
            self._drop(order_id)
        self._worker.post(partial(self._on_received, route_id))  # last, as it prompts a report

    def _renew(self, order_id: str) -> _Order | None:
        """A decoder that stops calling has died."""
        if held := self._orders.get(order_id):
            if held.lease:
                held.lease.cancel()
            held.lease = self._loop.call_later(ABANDONED_S, self._drop, order_id)
        return held

    def _drop(self, order_id: str) -> None:
        if (held := self._orders.pop(order_id, None)) and held.lease:
            held.lease.cancel()
            self._worker.post(partial(self._sender.cancel, order_id))

    def _wake_callers(self) -> None:
        for held in self._orders.values():
            held.news.set()

    # The rest runs on the worker's thread.

    def step(self) -> bool:
        """Returns whether anything has changed."""
        if changed := self._sender.step():
            self._loop.call_soon_threadsafe(self._wake_callers)
        return changed

    def _add(
        self, route_id: str, order: PrefillOrder, queue: PieceQueue, offered: SavedState | None
    ) -> None:
        self._on_received(route_id)
        self._sender.add(order, queue, offered)
        self._loop.call_soon_threadsafe(self._wake_callers)
