"""The router actor. It answers one question for each request, and no token passes through it."""

import asyncio
from collections.abc import Iterable

from msgspec import msgpack

from caravan.actors.specs import RouterSpec
from caravan.actors.worker import clock_ms
from caravan.cluster.routing.messages import Ask, Assignment, Refusal, Report
from caravan.cluster.routing.router import QueueFullError, Router

_TIDY_S = 1.0

_decode_ask = msgpack.Decoder(Ask).decode
_decode_report = msgpack.Decoder(Report).decode


class RouterActor:
    def __init__(self, spec: RouterSpec) -> None:
        self._spec = spec
        self._router = Router(spec.policy, spec.max_queued)
        self._asking: dict[str, asyncio.Future[Assignment | Refusal]] = {}

    async def ready(self) -> None:
        self._tidying = asyncio.create_task(self._tidy())

    async def check(self) -> None:
        if self._tidying.done():
            self._tidying.result()

    async def drain(self, timeout_s: float) -> None:
        """Whoever waits here asks the next router."""

    async def assign(self, payload: bytes) -> bytes:
        """Waits while no target has room."""
        ask = _decode_ask(payload)
        answer = self._asking[ask.id] = asyncio.get_running_loop().create_future()
        try:
            self._answer(self._router.ask(ask, clock_ms()))
            async with asyncio.timeout(self._spec.queue_timeout_s):
                return msgpack.encode(await answer)
        except QueueFullError as error:
            return msgpack.encode(Refusal(str(error), queue_full=True))
        except TimeoutError:
            self._router.withdraw(ask.model, ask.id)
            waited = f"{self._spec.queue_timeout_s:g} s"
            return msgpack.encode(Refusal(f"no replica of {ask.model} had room within {waited}"))
        finally:
            del self._asking[ask.id]

    async def withdraw(self, model: str, ask_id: str) -> None:
        self._router.withdraw(model, ask_id)
        self._answer([(ask_id, Refusal("withdrawn")), *self._router.dispatch(model, clock_ms())])

    async def report(self, payload: bytes) -> bytes:
        report = _decode_report(payload)
        instructions = self._router.report(report, clock_ms())
        self._answer(self._router.dispatch(report.status.model, clock_ms()))
        return msgpack.encode(instructions)

    async def lost(self, target_id: str) -> None:
        """An ingress cannot reach this target. If it lives, its next report brings it back."""
        self._router.forget(target_id)

    async def context_tokens(self, model: str) -> int:
        return self._router.context_tokens(model)

    async def status(self) -> bytes:
        return msgpack.encode(self._router.status())

    def _answer(self, answers: Iterable[tuple[str, Assignment | Refusal]]) -> None:
        for ask_id, answer in answers:
            if (future := self._asking.get(ask_id)) and not future.done():
                future.set_result(answer)

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_S)
            self._router.expire(clock_ms())
