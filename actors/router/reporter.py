"""Keeps the router informed, and finds it again when it has restarted."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.directory import UNREACHABLE, find
from caravan.cluster.routing.messages import Instructions, Report

HEARTBEAT_S = 1.0
_RETRY_S = 0.1
_TIMEOUT_S = 5.0

_decode = msgpack.Decoder(Instructions).decode


class Reporter:
    """Lives on an actor's event loop, so that it beats on through a long step."""

    def __init__(
        self, router: str, first: Report, obey: Callable[[Instructions], None] | None = None
    ) -> None:
        self._router_name = router
        self._obey = obey
        self._unsent = first
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def latest(self) -> Report:
        return self._unsent

    def check(self) -> None:
        """An actor that has stopped reporting would never get work again."""
        if self._task.done():
            self._task.result()

    def post(self, report: Report) -> None:
        """Reports that come faster than the router answers are merged."""
        unsent = self._unsent
        report.received = unsent.received + report.received
        if not report.snapshot and (unsent.snapshot or unsent.added or unsent.removed):
            added, removed = set(report.added), set(report.removed)
            report.added = list(added | (set(unsent.added) - removed))
            report.removed = list(removed | (set(unsent.removed) - added))
            report.snapshot = unsent.snapshot
        self._unsent = report
        self._news.set()

    async def _run(self) -> None:
        router: Any = None
        number = 0
        while True:
            self._news.clear()
            number += 1
            report = replace(self._unsent, number=number)
            self._unsent = replace(report, snapshot=False, added=[], removed=[], received=[])
            try:
                router = router or await find(self._router_name)
                async with asyncio.timeout(_TIMEOUT_S):
                    instructions = _decode(await router.report.remote(msgpack.encode(report)))
            except UNREACHABLE:
                router = None
                await asyncio.sleep(_RETRY_S)
                continue
            if self._obey:
                self._obey(instructions)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), HEARTBEAT_S)
