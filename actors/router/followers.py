"""The ingresses that follow the registry of models, and how far each has got."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from msgspec import Struct

_POLL_S, _SHORT_POLL_S = 5.0, 0.2
_SILENCE_S = 3 * _POLL_S
_SETTLING_S = 1.0  # by then every ingress has found a restarted router


class FollowerStatus(Struct):
    ingress: str
    registry: tuple[str, int]  # the id and version of the registry that it has applied
    finishing: list[str] = []  # the keys of retired models that its requests still use
    fault: str = ""  # why it cannot serve a model that is about to be listed
    updating: bool = False  # it is applying a change, and this is only its heartbeat


class _Heard(NamedTuple):
    status: FollowerStatus
    at_s: float


class Followers:
    def __init__(self, registry: tuple[str, int]) -> None:
        self._registry = registry
        self._heard: dict[str, _Heard] = {}
        self._changed = asyncio.Event()
        self._settled_s = time.monotonic() + _SETTLING_S

    def announce(self, registry: tuple[str, int]) -> None:
        self._registry = registry
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, status: FollowerStatus) -> bool:
        """A long poll. Returns True when there is a newer version, or False after a while."""
        name, version = status.registry
        if name == self._registry[0]:  # any other is of the application before an update
            self._heard[status.ingress] = _Heard(status, time.monotonic())
        if status.updating:
            return True
        if name != self._registry[0] or version >= self._registry[1]:
            with contextlib.suppress(TimeoutError):
                timeout_s = _SHORT_POLL_S if status.finishing else _POLL_S
                await asyncio.wait_for(self._changed.wait(), timeout_s)
        return name == self._registry[0] and version < self._registry[1]

    def at(self, version: int) -> list[FollowerStatus] | None:
        """Each ingress's last report, or None until all of them have that version."""
        now_s = time.monotonic()
        self._heard = {i: h for i, h in self._heard.items() if now_s - h.at_s < _SILENCE_S}
        statuses = [heard.status for heard in self._heard.values()]
        is_known = now_s > self._settled_s and all(one.registry[1] >= version for one in statuses)
        return statuses if is_known else None
