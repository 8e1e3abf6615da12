"""Both ends of a hand-over on one event loop, with direct calls in place of Ray's."""

import asyncio
from types import SimpleNamespace

import pytest

from caravan.actors.target import prefill_client, prefill_service
from caravan.actors.target.prefill_client import PrefillClient
from caravan.actors.target.prefill_service import PrefillService
from caravan.cluster.handover.messages import PrefillOrder
from caravan.cluster.messages import Sequence
from tests.support.scripted import Harness

ORDER = PrefillOrder(Sequence("order", [1] * 1001), 0, 100, "script")
PIECE_BYTES = 800


class Ends:
    """The prefill replica's clock gains a minute whenever the decoder asks it for pieces."""

    def __init__(self, monkeypatch, disk=None, stalls=False):
        self.engine, self.asked, self.acknowledged = Harness().engine, 0, set()
        self._stalls = stalls
        worker = SimpleNamespace(post=self._post, wake=lambda: None)
        loop = asyncio.get_running_loop()
        self.service = PrefillService(self.engine, worker, loop, disk, self.acknowledged.add)
        self.source = PrefillClient(lambda: None).source("replica", "route")
        monkeypatch.setattr(prefill_client, "find", self._find)
        monkeypatch.setattr(prefill_service, "POLL_S", 0.001)
        monkeypatch.setattr(prefill_service, "clock_ms", lambda: 60_000.0 * self.asked)

    async def _find(self, name):
        return self

    def call(self, method, *arguments):
        self.asked += method is PrefillService.await_pieces
        return asyncio.ensure_future(method(self.service, *arguments))

    def _post(self, task):
        task()
        while self.engine.busy and not self._stalls:
            self.engine.step()
            self.service.step()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_an_order_is_given_up_on_both_sides_when_the_engine_stalls(monkeypatch):
    async def main():
        ends = Ends(monkeypatch, stalls=True)
        queue = ends.source.pull(ORDER)
        await until(lambda: queue.exhausted and ends.service.idle)
        assert (ends.engine.sequences, ends.acknowledged) == ({}, {"route"})

    asyncio.run(main())


def test_a_slow_disk_is_no_stall(monkeypatch):
    async def main():
        async def fetch(sequence, offered):
            await until(lambda: ends.asked > 3)

        ends = Ends(monkeypatch, SimpleNamespace(fetch=fetch))
        queue = ends.source.pull(ORDER)
        await until(lambda: queue.ended and ends.service.idle)
        assert queue.take(1 << 20)[-1].end == ORDER.end
        assert ends.engine.totals.handovers_sent == 1

    asyncio.run(main())


@pytest.mark.parametrize("room_pieces", [0, 3])
def test_a_decoder_fetches_only_what_it_has_room_for(monkeypatch, room_pieces):
    monkeypatch.setattr(prefill_client, "_HELD_BYTES", room_pieces * PIECE_BYTES)

    async def main():
        queue, reached = Ends(monkeypatch).source.pull(ORDER), 0
        while reached < ORDER.end:
            await until(lambda: queue)
            assert queue.held_bytes <= (room_pieces + 1) * PIECE_BYTES
            [piece] = queue.take()
            assert piece.start == reached
            reached = piece.end

    asyncio.run(main())


def test_a_request_that_orders_nothing_ends_its_reservation(monkeypatch):
    async def main():
        ends = Ends(monkeypatch)
        ends.source.close()
        await until(lambda: ends.acknowledged == {"route"})

    asyncio.run(main())
