"""One ingress's line to one target, which carries the events of all their sequences."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Protocol

from msgspec import msgpack

from caravan.actors import local_socket
from caravan.actors.directory import UNREACHABLE, find
from caravan.actors.target.outbox import LEASE_S, Key
from caravan.cluster.messages import Progress, Sequence

_SILENCE_S = LEASE_S + 3.0  # a target ends each lease on time, however long its step is
_IDLE_LEASES = 20

_decode = msgpack.Decoder(list[Progress]).decode


class Listener(Protocol):
    def receive(self, event: Progress) -> None: ...

    def lose(self, sequence_id: str, crashed: bool) -> None:
        """The sequence is no longer on this target."""


class Channel:
    def __init__(self, target: str, on_close: Callable[["Channel", bool], None]) -> None:
        """`on_close` is told whether the target was lost, or only not needed."""
        self.target = target
        self._id = uuid.uuid4().hex
        self._on_close = on_close
        self._actor: Any = None
        self._local: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._listeners: dict[Key, Listener] = {}
        self._in_transit: set[Key] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()  # the target has answered, so it was alive
        self._closed = False
        self._spawn(self._read())

    def submit(
        self, listener: Listener, ask_id: str, sequences: list[Sequence], donor: str | None
    ) -> None:
        keys = [(sequence.id, sequence.attempt) for sequence in sequences]
        self._listeners.update(dict.fromkeys(keys, listener))
        self._in_transit.update(keys)
        self._spawn(self._submit(keys, ask_id, msgpack.encode(sequences), donor))

    def cancel(self, keys: list[Key]) -> None:
        # A cancellation could overtake its submission, so that one waits for `_submit`.
        live = [key for key in keys if self._listeners.pop(key, None)]
        if arrived := [key for key in live if key not in self._in_transit]:
            self._actor.cancel.remote(arrived)

    async def _submit(
        self, keys: list[Key], ask_id: str, payload: bytes, donor: str | None
    ) -> None:
        await self._open.wait()
        try:
            taken = await self._actor.submit.remote(self._id, ask_id, payload, donor)
        except UNREACHABLE:
            self._close(lost=True)
            return
        self._in_transit.difference_update(keys)
        if not taken:
            for key in keys:
                if listener := self._listeners.pop(key, None):
                    listener.lose(key[0], crashed=False)
        elif unwanted := [key for key in keys if key not in self._listeners]:
            self._actor.cancel.remote(unwanted)

    async def _read(self) -> None:
        idle_leases = 0
        now_s = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_SILENCE_S):
                self._actor = await find(self.target)
                address = await self._actor.open.remote(self._id)
            if connection := local_socket.connect(address):
                self._local = await asyncio.open_unix_connection(sock=connection)
            self._open.set()
            while self._listeners or self._in_transit or idle_leases < _IDLE_LEASES:
                idle_leases += 1
                async with asyncio.timeout(_SILENCE_S) as silence:
                    async for message in self._lease():
                        idle_leases = 0
                        silence.reschedule(now_s() + _SILENCE_S)
                        self._dispatch(_decode(message))
        except (*UNREACHABLE, EOFError, ConnectionError):
            self._close(lost=True)
        finally:
            self._close(lost=False)
            if self._local:
                self._local[1].close()

    async def _lease(self) -> AsyncIterator[bytes]:
        if self._local:
            async for message in local_socket.call(*self._local, self._id.encode()):
                yield message
        else:
            async for reference in self._actor.events.remote(self._id):
                yield await reference

    def _dispatch(self, events: list[Progress]) -> None:
        for event in events:
            key = event.id, event.attempt
            listener = self._listeners.pop(key, None) if event.finish else self._listeners.get(key)
            if listener is None:
                continue  # cancelled, or from an attempt that was given up
            if event.finish == "moved":
                listener.lose(event.id, crashed=False)
            else:
                listener.receive(event)

    def _close(self, lost: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self._on_close(self, lost)
        listeners, self._listeners = self._listeners, {}
        if listeners and self._actor is not None:
            self._actor.cancel.remote(list(listeners))  # in case it was only slow
        for key, listener in listeners.items():
            # A sequence can crash its target before the receipt is out, so all sent ones count.
            listener.lose(key[0], crashed=self._open.is_set())
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
