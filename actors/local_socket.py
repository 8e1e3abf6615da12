"""A short cut past Ray, for the messages of every step between processes on one machine.

A Ray message takes milliseconds of CPU time, which on a CPU is taken from the decode. So an actor
also answers on a Unix socket. Its name is in Linux's abstract namespace, which leaves no file
behind, and which other machines and pods cannot see: they fail to connect, and call through Ray.

A request is one frame. Its answer is any number of frames and then an empty one.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable

_LENGTH = struct.Struct("!Q")
_CREDENTIALS = struct.Struct("iII")  # process, user and group
# This much fits in an idle socket, so that sending it never waits for the other side.
MAX_BLOCKING_REQUEST_BYTES = 32 << 10

Handler = Callable[[bytes], AsyncIterator[bytes]]


async def listen(handler: Handler) -> str | None:
    """Answers until the event loop ends. Returns the address, or None where there can be none.

    A handler that fails ends its connection.
    """

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while _is_same_user(writer.get_extra_info("socket")):
                async for message in handler(await _read_frame(reader)):
                    writer.write(_frame(message))
                    await writer.drain()
                writer.write(_frame(b""))

    if sys.platform == "linux":
        address = f"\0caravan-{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):
            await asyncio.start_unix_server(answer, address)
            return address
    return None


def connect(address: str | None) -> socket.socket | None:
    """None if the actor is not on this machine. It never waits."""
    if address and sys.platform == "linux":
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if not connection.connect_ex(address) and _is_same_user(connection):
            return connection
        connection.close()
    return None


async def call(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> AsyncIterator[bytes]:
    """Raises EOFError or ConnectionError if the actor has gone."""
    writer.write(_frame(request))
    while message := await _read_frame(reader):
        yield message


class BlockingCall:
    """A call from a thread with no event loop, whose answer is one message."""

    def __init__(self, connection: socket.socket, request: bytes) -> None:
        self._connection = connection
        self._received = b""
        connection.sendall(_frame(request))

    def result(self, timeout_s: float) -> bytes | None:
        """None if it is yet to come. Raises EOFError or ConnectionError if the actor has gone."""
        deadline_s = time.monotonic() + timeout_s
        while not self._is_whole():
            self._connection.settimeout(max(0.0, deadline_s - time.monotonic()))
            try:
                more = self._connection.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                return None
            if not more:
                raise EOFError
            self._received += more
        return self._received[_LENGTH.size : -_LENGTH.size]

    def _is_whole(self) -> bool:
        beyond_lengths = len(self._received) - 2 * _LENGTH.size
        return beyond_lengths >= 0 and (beyond_lengths,) == _LENGTH.unpack_from(self._received)


def _is_same_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so each end checks the other."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(length)
