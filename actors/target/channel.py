"""An ingress's end of a target's protocol. One channel carries all their sequences' events."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, cast

import ray
from msgspec import msgpack

from caravan.actors import local_socket
from caravan.actors.handle import UNREACHABLE, Handle, find
from caravan.actors.target.actor import TargetActor
from caravan.cluster.failover.inbox import Inbox, Listener
from caravan.cluster.failover.outbox import LEASE_S, Key
from caravan.cluster.groups import RequestGroup, settings_of
from caravan.cluster.media import ChunkEmbedding
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Assignment

_SILENCE_S = LEASE_S + 3.0  # a target ends each lease on time, however long its step is
_IDLE_LEASES = 20

_decode = msgpack.Decoder(list[Progress]).decode


class PackedSettings:
    """What one request's sequences share, encoded once, and sent once to each target."""

    def __init__(self, sequence: Sequence) -> None:
        self.request = uuid.uuid4().hex
        self.payload = msgpack.encode(settings_of(sequence))
        self.sent_on: set[str] = set()  # channels


class Channel:
    _actor: Handle  # once `_open` is set

    def __init__(self, target: str, on_close: Callable[["Channel", bool], None]) -> None:
        """`on_close` is told whether the target was lost, or only not needed."""
        self.target = target
        self._id = uuid.uuid4().hex
        self._on_close = on_close
        self._inbox = Inbox(self._send_cancel)
        self.cancel = self._inbox.cancel
        self._local: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()  # the target has answered, so it was alive
        self._closed = False
        self._spawn(self._read())

    def submit(
        self,
        listener: Listener,
        route_id: str,
        settings: PackedSettings,
        sequences: list[Sequence],
        assignment: Assignment,
    ) -> None:
        keys = [(sequence.id, sequence.attempt) for sequence in sequences]
        payload = msgpack.encode(RequestGroup.of(sequences))

        def offer(with_settings: bool) -> Awaitable[bool | None]:
            shared = settings.payload if with_settings else None
            arguments = self._id, route_id, settings.request, shared, payload
            helpers = assignment.donor, assignment.prefiller
            return self._actor.call(TargetActor.submit, *arguments, *helpers)

        async def send() -> None:
            await self._open.wait()
            first = self._id not in settings.sent_on
            settings.sent_on.add(self._id)
            try:
                if (taken := await offer(first)) is None:
                    taken = await offer(True)
                self._inbox.answered(keys, bool(taken))
            except UNREACHABLE:
                self._close(lost=True)

        self._inbox.submitted(keys, listener)
        self._spawn(send())

    async def supply(self, keys: list[Key], encoded: "ray.ObjectRef[list[ChunkEmbedding]]") -> None:
        """Ray gives the target what the reference names, straight from the object store."""
        await self._actor.call(TargetActor.supply, keys, cast(list[ChunkEmbedding], encoded))

    def _send_cancel(self, keys: list[Key]) -> None:
        if self._open.is_set():
            self._actor.call(TargetActor.cancel, keys)

    async def _read(self) -> None:
        idle_leases = 0
        now_s = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_SILENCE_S):
                self._actor = await find(self.target)
                address = await self._actor.call(TargetActor.open, self._id)
            if connection := local_socket.connect(address):
                self._local = await asyncio.open_unix_connection(sock=connection)
            self._open.set()
            while not self._inbox.idle or idle_leases < _IDLE_LEASES:
                idle_leases += 1
                async with asyncio.timeout(_SILENCE_S) as silence:
                    async for message in self._lease():
                        idle_leases = 0
                        silence.reschedule(now_s() + _SILENCE_S)
                        self._inbox.dispatch(_decode(message))
        except (*UNREACHABLE, EOFError, ConnectionError):
            self._close(lost=True)
        finally:
            self._close(lost=False)
            if self._local:
                self._local[1].close()

    def _lease(self) -> AsyncIterator[bytes]:
        if self._local:
            return local_socket.call(*self._local, self._id.encode())
        return self._actor.stream(TargetActor.events, self._id)

    def _close(self, lost: bool) -> None:
        if not self._closed:
            self._closed = True
            self._on_close(self, lost)
            self._inbox.close(crashed=self._open.is_set())
            for task in self._tasks:
                task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
