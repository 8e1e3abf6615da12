"""The router actor. It answers one question for each request, and no token passes through it."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import msgpack

from caravan.actors.reporter import HEARTBEAT_S
from caravan.actors.specs import RouterSpec
from caravan.actors.worker import clock_ms
from caravan.cluster.routing.failures import StartFailures
from caravan.cluster.routing.messages import Ask, Assignment, Refusal, Report
from caravan.cluster.routing.router import SILENCE_MS, QueueFullError, Router
from caravan.cluster.status import Role

ASK_AGAIN = b""
ATTEND_S = 2.0  # how often an ingress that has asks in the queue says that it is alive

_TIDY_S = 1.0
_SETTLING_MS = 2000 * HEARTBEAT_S  # by then every target has found a restarted router
# `queue_timeout_s` sheds new work. A request under way may have to wait for a model to load.
_BEGUN_TIMEOUT_S = 600.0

_decode_ask = msgpack.Decoder(Ask).decode
_decode_report = msgpack.Decoder(Report).decode


class _Waiting(NamedTuple):
    model: str
    ingress: str
    answer: asyncio.Future[bytes]


class RouterActor:
    def __init__(self, spec: RouterSpec) -> None:
        self._spec = spec
        self._router = Router(spec.policy, spec.max_queued)
        self._failures = StartFailures()
        self._waiting: dict[str, _Waiting] = {}
        self._attended_ms: dict[str, float] = {}  # by ingress
        self._settled_ms = clock_ms() + _SETTLING_MS

    async def ready(self) -> None:
        self._tidying = asyncio.create_task(self._tidy())

    async def check(self) -> None:
        if self._tidying.done():
            self._tidying.result()

    async def drain(self, timeout_s: float) -> None:
        """Whoever waits here asks the next router."""

    async def assign(self, payload: bytes, ingress: str) -> bytes:
        """Waits while no target has room. Returns an Assignment, a Refusal or ASK_AGAIN."""
        ask = _decode_ask(payload)
        if ask.id in self._waiting:  # the call was repeated over a broken connection
            self._dismiss(ask.model, ask.id)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[ask.id] = _Waiting(ask.model, ingress, answer)
        now_ms = self._attended_ms[ingress] = clock_ms()
        timeout_s = max(self._spec.queue_timeout_s, _BEGUN_TIMEOUT_S if ask.begun else 0)
        try:
            self._answer(self._router.ask(ask, now_ms))
        except QueueFullError as error:
            del self._waiting[ask.id]
            if now_ms < self._settled_ms:  # there may be room that it has yet to hear of
                await asyncio.sleep((self._settled_ms - now_ms) / 1000)
                return ASK_AGAIN
            return msgpack.encode(Refusal(str(error), queue_full=True))
        if not answer.done():
            await asyncio.wait([answer], timeout=timeout_s)
        if answer.done():
            return answer.result()
        await self.withdraw(ask.model, ask.id)
        return msgpack.encode(Refusal(f"no replica of {ask.model} had room within {timeout_s:g} s"))

    async def attend(self, ingress: str) -> None:
        self._attended_ms[ingress] = clock_ms()

    async def withdraw(self, model: str, ask_id: str) -> None:
        self._dismiss(model, ask_id)
        self._answer(self._router.dispatch(model, clock_ms()))

    async def report(self, payload: bytes) -> bytes:
        report = _decode_report(payload)
        if report.number == 1:
            self._failures.clear(report.status.role, report.status.model)
        instructions = self._router.report(report, clock_ms())
        self._answer(self._router.dispatch(report.status.model, clock_ms()))
        return msgpack.encode(instructions)

    async def lost(self, actor_id: str) -> None:
        """Someone cannot reach this actor. If it lives, its next report brings it back."""
        self._router.forget(actor_id)

    async def failed_to_start(self, role: Role, model: str, cause: str) -> float:
        """Returns the seconds that the replica should wait before another takes its place."""
        return self._failures.add(role, model, cause, clock_ms())

    async def context_tokens(self, model: str) -> int:
        return self._router.context_tokens(model)

    async def status(self) -> bytes:
        status = self._router.status()
        status.failures = self._failures.current()
        return msgpack.encode(status)

    def _answer(self, answers: Iterable[tuple[str, Assignment]]) -> None:
        for ask_id, answer in answers:
            self._waiting.pop(ask_id).answer.set_result(msgpack.encode(answer))

    def _dismiss(self, model: str, ask_id: str) -> None:
        self._router.withdraw(model, ask_id)
        if waiting := self._waiting.pop(ask_id, None):
            waiting.answer.set_result(ASK_AGAIN)

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_S)
            now_ms = clock_ms()
            self._router.expire(now_ms)
            self._failures.expire(now_ms)
            # Each ask of a dead ingress would reserve a place that nobody comes to take.
            for ingress in [i for i, ms in self._attended_ms.items() if now_ms - ms > SILENCE_MS]:
                del self._attended_ms[ingress]
                for ask_id, waiting in list(self._waiting.items()):
                    if waiting.ingress == ingress:
                        self._dismiss(waiting.model, ask_id)
