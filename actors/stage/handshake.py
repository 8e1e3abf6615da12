"""Opens a link between two stages, each of which proves that it knows the link's secret.

The secret is new for each link and travels through Ray, so only holders of the cluster's token
can learn it. Nothing else that a caller sends is read before its proof.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_NONCE_BYTES = 32
_TIMEOUT_S = 15
_MOST_CALLERS = 128  # at once. The oldest gives way, so silent ones cannot keep the real one out


class LinkAddress(NamedTuple):
    host: str
    port: int
    secret: bytes


class LinkListener:
    """Listens on the first free one of `ports` until the stage before has called, and no longer."""

    def __init__(self, host: str, ports: Sequence[int]) -> None:
        self._socket = _listen(host, ports)
        self._socket.setblocking(False)
        self.address = LinkAddress(host, self._socket.getsockname()[1], secrets.token_bytes(32))
        self._admitted: asyncio.Future[socket.socket] = asyncio.Future()
        self._accepting = asyncio.create_task(self._accept_all())

    async def accept(self) -> socket.socket:
        try:
            return await asyncio.wait_for(self._admitted, 2 * _TIMEOUT_S)
        except TimeoutError:
            raise ConnectionError("the stage before has not called") from None
        finally:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])

    async def _accept_all(self) -> None:
        callers: deque[asyncio.Task[None]] = deque()
        with self._socket:
            try:
                while True:
                    with contextlib.suppress(ConnectionError):  # it has hung up already
                        caller, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                        callers.append(asyncio.create_task(self._admit(caller)))
                    await asyncio.sleep(0)  # a task that has not begun would close no socket
                    if len(callers) > _MOST_CALLERS:
                        callers.popleft().cancel()
            finally:
                for task in callers:
                    task.cancel()

    async def _admit(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            await _prove(caller, self.address.secret, b"listener", b"caller")
            if not self._admitted.done():
                self._admitted.set_result(caller.dup())


async def call_stage(address: LinkAddress) -> socket.socket:
    with socket.socket(_family(address.host)) as connection:
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await asyncio.get_running_loop().sock_connect(connection, address[:2])
                await _prove(connection, address.secret, b"caller", b"listener")
        except OSError as error:
            place = f"{address.host} port {address.port}"
            cause = str(error) or "no answer"
            raise ConnectionError(f"cannot reach the next stage at {place}: {cause}") from None
        return connection.dup()


async def _prove(connection: socket.socket, secret: bytes, own: bytes, other: bytes) -> None:
    """A proof names its side, so it cannot be sent back to the side that made it."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    theirs = await _swap(connection, ours)
    proof = await _swap(connection, hmac.digest(secret, own + ours + theirs, "sha256"))
    if not hmac.compare_digest(proof, hmac.digest(secret, other + theirs + ours, "sha256")):
        raise ConnectionError("it does not know the link's secret")


async def _swap(connection: socket.socket, ours: bytes) -> bytes:
    loop, theirs = asyncio.get_running_loop(), b""
    await loop.sock_sendall(connection, ours)
    while len(theirs) < len(ours):
        if not (more := await loop.sock_recv(connection, len(ours) - len(theirs))):
            raise ConnectionError("it hung up")
        theirs += more
    return theirs


def _listen(host: str, ports: Sequence[int]) -> socket.socket:
    for port in ports:
        try:
            return socket.create_server((host, port), family=_family(host))
        except OSError as error:
            cause = error.strerror
    raise OSError(f"cannot listen for a stage on {host}, ports {ports[0]}-{ports[-1]}: {cause}")


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
