"""Events on their way from a target to the ingresses: one message a step to each."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from msgspec import msgpack

from caravan.cluster.messages import Progress

# An ingress reads for this long at a time, and one that does not come back has died.
LEASE_S = 3.0
_ABANDONED_S = 10.0

Key = tuple[str, int]  # a sequence's id and attempt


class ExpiredError(Exception):
    """The channel was given up for dead, with its sequences."""


class _Channel:
    def __init__(self) -> None:
        self.events: list[Progress] = []
        self.arrived = asyncio.Event()
        self.expiry: asyncio.TimerHandle | None = None


class Outbox:
    """Lives on the actor's event loop."""

    def __init__(self, abandon: Callable[[list[Key]], None]) -> None:
        self._abandon = abandon
        self._channels: dict[str, _Channel] = {}
        self._expired: deque[str] = deque(maxlen=1024)
        self.owners: dict[Key, _Channel] = {}

    @property
    def flushed(self) -> bool:
        return not self.owners and not any(c.events for c in self._channels.values())

    def expect(self, channel_id: str, keys: list[Key]) -> None:
        self.owners.update(dict.fromkeys(keys, self.renew(channel_id)))

    def deliver(self, events: list[Progress]) -> None:
        for event in events:
            key = event.id, event.attempt
            channel = self.owners.pop(key, None) if event.finish else self.owners.get(key)
            if channel is not None:
                channel.events.append(event)
                channel.arrived.set()

    async def read(self, channel_id: str) -> AsyncIterator[bytes]:
        channel, loop = self.renew(channel_id), asyncio.get_running_loop()
        ends = loop.time() + LEASE_S
        alarm = loop.call_at(ends, channel.arrived.set)
        while loop.time() < ends - 0.01:
            if channel.events:
                events, channel.events = channel.events, []
                yield msgpack.encode(events)
            else:
                channel.arrived.clear()
                await channel.arrived.wait()
        alarm.cancel()

    def renew(self, channel_id: str) -> _Channel:
        if channel_id not in self._channels and channel_id in self._expired:
            raise ExpiredError(channel_id)
        channel = self._channels.setdefault(channel_id, _Channel())
        if channel.expiry:
            channel.expiry.cancel()
        loop = asyncio.get_running_loop()
        channel.expiry = loop.call_later(_ABANDONED_S, self._expire, channel_id)
        return channel

    def _expire(self, channel_id: str) -> None:
        channel = self._channels.pop(channel_id)
        self._expired.append(channel_id)
        self._abandon([key for key, owner in self.owners.items() if owner is channel])
