import asyncio
import os
import socket
import sys

import pytest

from caravan.actors import local_socket

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")


async def words(request):
    for word in request.split():
        if word == b"fail":
            raise RuntimeError
        yield word


async def connected(handler):
    connection = local_socket.connect(await local_socket.listen(handler))
    return await asyncio.open_unix_connection(sock=connection)


async def answer(streams, request):
    return [message async for message in local_socket.call(*streams, request)]


def test_one_connection_carries_calls_of_any_size_in_order():
    async def run():
        streams = await connected(words)
        large = b"x" * 3_000_000
        assert await answer(streams, b"a " + large + b" b") == [b"a", large, b"b"]
        assert await answer(streams, b"") == []
        assert await answer(streams, b"c") == [b"c"]
        streams[1].close()

    asyncio.run(run())


def test_a_handler_that_fails_ends_its_connection():
    async def run():
        streams = await connected(words)
        with pytest.raises(EOFError):
            await answer(streams, b"a fail")
        streams[1].close()

    asyncio.run(run())


def test_an_address_of_another_machine_gives_no_connection():
    assert local_socket.connect("\0caravan-elsewhere") is None
    assert local_socket.connect(None) is None


def test_each_end_refuses_another_user(monkeypatch):
    async def run():
        address = await local_socket.listen(words)
        connection = local_socket.connect(address)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert local_socket.connect(address) is None
        streams = await asyncio.open_unix_connection(sock=connection)
        with pytest.raises((EOFError, ConnectionError)):
            await answer(streams, b"a")
        streams[1].close()

    asyncio.run(run())


def test_a_blocking_call_outlasts_its_timeouts_wherever_the_answer_is_cut():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        call = local_socket.BlockingCall(ours, b"ask")
        assert theirs.recv(100) == (3).to_bytes(8) + b"ask"
        for byte in (5).to_bytes(8) + b"reply" + bytes(8):
            assert call.result(0) is None
            assert call.result(0.001) is None
            theirs.send(bytes([byte]))
        assert call.result(0) == b"reply"


def test_a_blocking_call_learns_that_the_actor_has_gone():
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            call = local_socket.BlockingCall(ours, b"ask")
        with pytest.raises((EOFError, ConnectionError)):
            call.result(10)


def test_the_largest_blocking_request_does_not_wait_for_a_reader():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        call = local_socket.BlockingCall(ours, bytes(local_socket.MAX_BLOCKING_REQUEST_BYTES))
        assert call.result(0) is None
