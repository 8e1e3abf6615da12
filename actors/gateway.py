"""The gateway to a cluster on Ray."""

import asyncio
import contextlib
import time

from msgspec import msgpack

from caravan.actors.router.client import RESTART_S, RouterClient
from caravan.actors.run import RayRun
from caravan.actors.target.channel import Channel
from caravan.cluster.gateway import UnavailableError
from caravan.cluster.messages import Sequence
from caravan.cluster.status import ClusterStatus

_CONTEXT_FRESH_S = 10.0
_STATUS_TIMEOUT_S = 3.0
_POLL_S = 0.1

_decode_status = msgpack.Decoder(ClusterStatus).decode


class RayGateway:
    def __init__(self, router_name: str) -> None:
        self._router = RouterClient(router_name)
        self._channels: dict[str, Channel] = {}
        self._contexts: dict[str, int] = {}
        self._refreshes: dict[str, tuple[float, asyncio.Task[str]]] = {}

    def start(self, model: str, sequences: list[Sequence]) -> RayRun:
        return RayRun(model, sequences, self._router, self._channel_to)

    async def context_tokens(self, model: str) -> int:
        """Only the first request waits for the answer; later ones have the last that was heard."""
        asked_s, task = self._refreshes.get(model, (0.0, None))
        stale = model not in self._contexts or time.monotonic() - asked_s > _CONTEXT_FRESH_S
        if task is None or (stale and task.done()):
            task = asyncio.create_task(self._refresh(model))
            self._refreshes[model] = time.monotonic(), task
        if model not in self._contexts and (cause := await asyncio.shield(task)):
            raise UnavailableError(cause)
        return self._contexts[model]

    async def status(self) -> ClusterStatus:
        return _decode_status(await self._ask_once("status"))

    async def monitor(self, payload: bytes) -> bytes:
        return await self._ask_once("monitor", payload)

    async def _ask_once(self, method: str, *arguments: object) -> bytes:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_S):
                answer: bytes = await self._router.call_once(method, *arguments)
                return answer
        except TimeoutError:
            raise UnavailableError("the router does not answer") from None

    async def _refresh(self, model: str) -> str:
        """Returns what went wrong, if anything. The router holds the call while a model wakes."""
        deadline_s = time.monotonic() + RESTART_S
        with contextlib.suppress(UnavailableError):
            while time.monotonic() < deadline_s:
                answer = await self._router.call("context_tokens", model)
                if isinstance(answer, str):
                    return answer
                if answer:
                    self._contexts[model] = answer
                    return ""
                await asyncio.sleep(_POLL_S)
        return f"no replica of {model} is running"

    def _channel_to(self, target: str) -> Channel:
        if target not in self._channels:
            self._channels[target] = Channel(target, self._closed)
        return self._channels[target]

    def _closed(self, channel: Channel, lost: bool) -> None:
        del self._channels[channel.target]
        if lost:
            self._router.tell("lost", channel.target)
