"""Calls to the router that outlast its restarts."""

import asyncio
import contextlib
import uuid
from typing import Any

from msgspec import msgpack
from ray.exceptions import RayTaskError

from caravan.actors.directory import UNREACHABLE, find
from caravan.actors.router.actor import ASK_AGAIN, ATTEND_S
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.routing.messages import Ask, Assignment, Refusal

_RETRY_S = 0.1
_ABSENT = "the router is not running"
RESTART_S = 120.0

_decode = msgpack.Decoder(Assignment | Refusal).decode


class RouterClient:
    def __init__(self, name: str) -> None:
        self._name = name
        self._id = uuid.uuid4().hex
        self._actor: Any = None
        self._open_asks = 0
        self._search: asyncio.Task[None] | None = None
        self._attendance: asyncio.Task[None] | None = None

    async def assign(self, ask: Ask) -> Assignment | Refusal:
        """Waits in the router's queue, and leaves it when cancelled."""
        self._open_asks += 1
        if self._attendance is None or self._attendance.done():
            self._attendance = asyncio.create_task(self._attend())
        try:
            payload = msgpack.encode(ask)
            while (answer := await self.call("assign", payload, self._id)) == ASK_AGAIN:
                pass
        except asyncio.CancelledError:
            self.withdraw(ask)
            raise
        finally:
            self._open_asks -= 1
        decoded: Assignment | Refusal = _decode(answer)
        return decoded

    def withdraw(self, ask: Ask) -> None:
        self.tell("withdraw", ask.model, ask.id)

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises UnavailableError when there has been no router for `RESTART_S`."""
        while True:
            with contextlib.suppress(UnavailableError):
                if self._actor is not None or self._search is None:
                    return await self.call_once(method, *arguments)
            # One search for all: a full queue of requests that each looked would slow the restart.
            if self._search is None or self._search.done():
                self._search = asyncio.create_task(self._find_again())
            if not (await asyncio.wait([self._search], timeout=RESTART_S))[0]:
                raise UnavailableError(_ABSENT)

    async def call_once(self, method: str, *arguments: object) -> Any:
        """Raises UnavailableError when there is no router now."""
        actor = self._actor
        try:
            if actor is None:
                actor = self._actor = await find(self._name)
            return await getattr(actor, method).remote(*arguments)
        except RayTaskError:
            raise  # it answered, and would answer the same again
        except UNREACHABLE as error:
            if self._actor is actor:
                self._actor = None
            raise UnavailableError(_ABSENT) from error

    def tell(self, method: str, *arguments: object) -> None:
        """For what only this router needs to know."""
        if self._actor is not None:
            getattr(self._actor, method).remote(*arguments)

    async def _find_again(self) -> None:
        while self._actor is None:
            await asyncio.sleep(_RETRY_S)
            with contextlib.suppress(*UNREACHABLE):
                self._actor = await find(self._name)

    async def _attend(self) -> None:
        while True:
            await asyncio.sleep(ATTEND_S)
            if not self._open_asks:
                return
            self.tell("attend", self._id)
