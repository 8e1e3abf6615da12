"""A target's end of its channels: events wait here, and each ingress takes a step's at once."""

from collections.abc import Callable
from typing import NamedTuple

from caravan.cluster.messages import Progress

# An ingress reads its channel for this long at a time, and one that does not come back has died.
LEASE_S = 3.0
ABANDONED_S = 10.0

Key = tuple[str, int]  # a sequence's id and attempt


class ExpiredError(Exception):
    """The channel was given up for dead, with its sequences."""


class _Queue:
    def __init__(self) -> None:
        self.events: list[Progress] = []
        self.wake: Callable[[], object] = lambda: None
        self.expires_s = 0.0


class _Owner(NamedTuple):
    queue: _Queue
    context_tokens: int  # that the sequence may come to need


class Outbox:
    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self.owners: dict[Key, _Owner] = {}  # of the sequences that have yet to finish

    @property
    def flushed(self) -> bool:
        return not self.owners and not any(queue.events for queue in self._queues.values())

    def open(self, channel: str, now_s: float) -> None:
        self._queues[channel] = _Queue()
        self.renew(channel, now_s, lambda: None)

    def renew(self, channel: str, now_s: float, wake: Callable[[], object]) -> None:
        """Begin a lease. `wake` is called whenever there are events to take."""
        queue = self._queue(channel)
        queue.expires_s, queue.wake = now_s + ABANDONED_S, wake

    def expect(self, channel: str, keys: list[Key], now_s: float, context_tokens: int = 0) -> None:
        """An ingress that submits is alive, so this renews its channel too."""
        self.renew(channel, now_s, self._queue(channel).wake)
        self.owners.update(dict.fromkeys(keys, _Owner(self._queue(channel), context_tokens)))

    def fitting(self, context_tokens: int) -> list[Key]:
        """The sequences that a target with such a context could finish."""
        return [key for key, owner in self.owners.items() if owner.context_tokens <= context_tokens]

    def forget(self, keys: list[Key]) -> None:
        for key in keys:
            self.owners.pop(key, None)

    def deliver(self, events: list[Progress]) -> None:
        for event in events:
            key = event.id, event.attempt
            if owner := self.owners.pop(key, None) if event.finish else self.owners.get(key):
                owner.queue.events.append(event)
                owner.queue.wake()

    def take(self, channel: str) -> list[Progress]:
        queue = self._queue(channel)
        events, queue.events = queue.events, []
        return events

    def expire(self, now_s: float) -> list[Key]:
        """Close the channels that nobody reads, and return their sequences to be cancelled."""
        dead = [channel for channel, queue in self._queues.items() if queue.expires_s <= now_s]
        queues = [self._queues.pop(channel) for channel in dead]
        return [key for key, owner in self.owners.items() if owner.queue in queues]

    def _queue(self, channel: str) -> _Queue:
        if channel not in self._queues:
            raise ExpiredError(channel)
        return self._queues[channel]
