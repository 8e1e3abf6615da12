"""An ingress's end of its channel to one target: which sequences are there, and who listens."""

from collections.abc import Callable
from typing import Protocol

from caravan.cluster.failover.outbox import Key
from caravan.cluster.messages import Progress

Cancel = Callable[[list[Key]], object]


class Listener(Protocol):
    def receive(self, event: Progress) -> None: ...

    def lose(self, sequence_id: str, crashed: bool) -> None:
        """The sequence is no longer on this target."""


class Inbox:
    """Each sequence ends in one way: it finishes, its listener loses it, or it is cancelled."""

    def __init__(self, send_cancel: Cancel) -> None:
        self._send_cancel = send_cancel
        self._listeners: dict[Key, Listener] = {}
        self._in_transit: set[Key] = set()  # submitted, and the target has yet to answer

    @property
    def idle(self) -> bool:
        return not (self._listeners or self._in_transit)

    def submitted(self, keys: list[Key], listener: Listener) -> None:
        self._listeners.update(dict.fromkeys(keys, listener))
        self._in_transit.update(keys)

    def answered(self, keys: list[Key], taken: bool) -> None:
        self._in_transit.difference_update(keys)
        if not taken:
            self._lose(keys, crashed=False)
        elif unwanted := [key for key in keys if key not in self._listeners]:
            self._send_cancel(unwanted)

    def cancel(self, keys: list[Key]) -> None:
        # A cancellation could overtake its submission, so that one is sent by `answered`.
        live = [key for key in keys if self._listeners.pop(key, None)]
        if arrived := [key for key in live if key not in self._in_transit]:
            self._send_cancel(arrived)

    def dispatch(self, events: list[Progress]) -> None:
        """Events of a cancelled sequence, or of an attempt that was given up, are dropped."""
        for event in events:
            key = event.id, event.attempt
            find = self._listeners.pop if event.finish else self._listeners.get
            if event.finish == "moved":
                self._lose([key], crashed=False)
            elif listener := find(key, None):
                listener.receive(event)

    def close(self, crashed: bool) -> None:
        """A sequence can crash its target before that answers, so those in transit count too."""
        if keys := list(self._listeners):
            self._send_cancel(keys)  # in case the target was only slow
            self._lose(keys, crashed)

    def _lose(self, keys: list[Key], crashed: bool) -> None:
        for key in keys:
            if listener := self._listeners.pop(key, None):
                listener.lose(key[0], crashed)
