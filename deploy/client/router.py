"""Calls to the router that outlast its restarts."""

import asyncio
from typing import Any

from caravan.actors.directory import UNREACHABLE, find
from caravan.deploy.gateway import UnavailableError

_RETRY_S = 0.1
RESTART_S = 120.0


class RouterClient:
    def __init__(self, name: str) -> None:
        self._name = name
        self._actor: Any = None

    async def call(self, method: str, *arguments: object, patience_s: float = RESTART_S) -> Any:
        """Raises UnavailableError when there has been no router for `patience_s`."""
        loop = asyncio.get_running_loop()
        gone_since_s = None
        while True:
            actor = self._actor
            try:
                if actor is None:
                    actor = self._actor = await find(self._name)
                return await getattr(actor, method).remote(*arguments)
            except UNREACHABLE as error:
                if self._actor is actor:
                    self._actor = None
                gone_since_s = gone_since_s or loop.time()
                if loop.time() - gone_since_s >= patience_s:
                    raise UnavailableError("the router is not running") from error
                await asyncio.sleep(_RETRY_S)

    def tell(self, method: str, *arguments: object) -> None:
        """For what only this router needs to know."""
        if self._actor is not None:
            getattr(self._actor, method).remote(*arguments)
