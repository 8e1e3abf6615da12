"""The links between stages, on loopback and without Ray."""

import asyncio
import queue
import socket
import struct
import time

import numpy as np
import pytest
from msgspec import to_builtins

from caravan.actors.stage import handshake, links
from caravan.actors.stage.handshake import LinkListener, call_stage
from caravan.actors.stage.links import StageLinks
from caravan.cluster.backend import BatchEntry, BatchKind
from caravan.cluster.media import ChunkEmbedding, MediaChunk, MediaPiece
from caravan.cluster.stages.messages import (
    Decode,
    EndBookmark,
    Restore,
    Save,
    Share,
    StageMessage,
    Survey,
    Truncate,
)
from tests.support.scripted import ScriptedBackend

HOST, ANY_PORT = "127.0.0.1", [0]


async def connected(listener=None):
    """The reading end of a link, and the writing end."""
    listener = listener or LinkListener(HOST, ANY_PORT)
    return await asyncio.gather(listener.accept(), call_stage(listener.address))


class End:
    def __init__(self, before, after, echoes=False):
        self.arrivals, self.breaks, self._echoes = queue.Queue(), queue.Queue(), echoes
        self.links = StageLinks(before, after, self._take, self.breaks.put)

    def _take(self, message, _):
        (self.links.send if self._echoes else self.arrivals.put)(message)


@pytest.fixture
def sockets():
    return [asyncio.run(connected()) for _ in range(2)]


@pytest.fixture
def engine(sockets):
    (stage_reads, engine_writes), (engine_reads, stage_writes) = sockets
    stage = End(stage_reads, stage_writes, echoes=True)
    engine = End(engine_reads, engine_writes)
    yield engine
    engine.links._break(ConnectionError())
    assert isinstance(stage.breaks.get(timeout=10), ConnectionError)


def plain(message):
    return to_builtins(message, enc_hook=lambda a: (a.dtype.str, a.shape, a.tobytes()))


def test_every_kind_of_message_comes_round_as_it_left(engine):
    rng = np.random.default_rng(0)
    grid = rng.integers(9, size=(3, 4), dtype=np.int32).T  # not contiguous
    bare = ChunkEmbedding("c", np.empty((0, 0), np.float32), grid, grid % 2)
    piece = MediaPiece(MediaChunk("c", 3, 2), bare, 1)
    entries = [BatchEntry(1, BatchKind.PREFILL_CHUNK, [-5, -6], 7, 0, media=piece)]
    parts = [rng.integers(256, size=size, dtype=np.uint8) for size in (3, 0, 17, *range(70))]
    works = [
        Decode(entries, rng.random((2, 5), np.float32)),
        Save("tail", 2, 9, parts),
        Restore("whole", 2, 0, parts, "damaged"),
        Survey([ScriptedBackend().limits]),
    ]
    for work in works:
        edits = [Share(0, 1, 2), Truncate(3, 4), EndBookmark(5, True)]
        engine.links.send(message := StageMessage(edits, work, [1.5], 2.0))
        arrived = engine.arrivals.get(timeout=10)
        if isinstance(work, Survey):
            assert arrived == message
        else:
            assert plain(arrived) == plain(message)


def test_a_ring_takes_far_more_than_its_buffers_hold_in_order(engine):
    states = [np.full(size, n, np.uint8) for n, size in enumerate([12 << 20, 5, 1 << 20] * 3)]
    for state in states:
        engine.links.send(StageMessage([], Save("whole", 0, 0, [state])))
    for state in states:
        assert np.array_equal(engine.arrivals.get(timeout=30).work.parts[0], state)


def test_heartbeats_keep_an_idle_link_and_silence_breaks_it(monkeypatch, sockets):
    monkeypatch.setattr(links, "_HEARTBEAT_S", 0.02)
    monkeypatch.setattr(links, "_SILENCE_S", 1.0)
    (own_reads, own_writes), (unheard_reads, silent) = sockets
    with silent:
        idle = End(own_reads, own_writes)
        reads, writes = asyncio.run(connected())
        with reads:
            unheard = End(unheard_reads, writes)
            assert "silent for 1 s" in str(unheard.breaks.get(timeout=10))
            reads.setblocking(True)
            while reads.recv(4096):  # it ends, because the other link is closed too
                pass
        time.sleep(0.3)
        assert idle.breaks.empty()
        idle.links._break(ConnectionError())


@pytest.mark.parametrize(
    "frame",
    [
        struct.pack("<QQ", 1 << 62, 1),
        struct.pack("<QQ", 0, 4) + b"junk",
        struct.pack("<QQ", 0, 64) + b"cut short",
    ],
    ids=["too large", "no message", "cut short"],
)
def test_a_damaged_frame_breaks_both_links_and_reaches_no_slice(sockets, frame):
    (reads, sender), (next_reads, writes) = sockets
    with sender, next_reads:
        stage = End(reads, writes)
        sender.sendall(frame)
        sender.shutdown(socket.SHUT_WR)
        stage.breaks.get(timeout=10)
        next_reads.settimeout(10)
        while next_reads.recv(4096):
            pass
    assert stage.arrivals.empty()
    assert stage.breaks.empty()


def test_strangers_neither_get_in_nor_hold_up_the_stage(monkeypatch):
    monkeypatch.setattr(handshake, "_MOST_CALLERS", 4)

    async def run():
        listener = LinkListener(HOST, ANY_PORT)
        place = listener.address[:2]
        silent = [await asyncio.open_connection(*place) for _ in range(10)]
        with pytest.raises(ConnectionError, match="does not know the link's secret"):
            await call_stage(listener.address._replace(secret=b"guess"))
        reader, mirror = await asyncio.open_connection(*place)
        for _ in range(2):  # its own nonce, and then its own proof
            mirror.write(await reader.readexactly(32))
        assert await reader.read() == b""

        reading, writing = await connected(listener)
        with reading, writing:
            assert reading.getpeername() == writing.getsockname()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(*place)
        for stranger, writer in [*silent, (reader, mirror)]:
            assert len(await stranger.read()) <= 32
            writer.close()

    asyncio.run(asyncio.wait_for(run(), 10))


def test_a_listener_takes_the_first_free_port_or_says_that_there_is_none():
    async def run():
        first = LinkListener(HOST, ANY_PORT)
        taken = first.address.port
        with pytest.raises(OSError, match=f"cannot listen for a stage on {HOST}, ports {taken}"):
            LinkListener(HOST, [taken])
        second = LinkListener(HOST, [taken, 0])
        for listener in (first, second):
            for end in await connected(listener):
                end.close()

    asyncio.run(run())
