"""The router actor. It answers one question for each request, and no token passes through it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from caravan.actors.router.demand import Demand
from caravan.actors.router.monitor import Monitor
from caravan.actors.router.reporter import HEARTBEAT_S
from caravan.actors.worker import clock_ms
from caravan.cluster.routing.failures import StartFailures
from caravan.cluster.routing.messages import Ask, Assignment, Refusal, Report
from caravan.cluster.routing.router import SILENCE_MS, QueueFullError, Router
from caravan.cluster.routing.scaling import Backlog, Load
from caravan.cluster.specs import RouterSpec
from caravan.cluster.status import ClusterStatus, Role

ASK_AGAIN = b""
ATTEND_S = 2.0  # how often an ingress that has asks in the queue says that it is alive

_TIDY_S = 1.0
_SETTLING_MS = 2000 * HEARTBEAT_S  # by then every target has found a restarted router
# `queue_timeout_s` sheds new work. A request under way may have to wait for a model to load.
_BEGUN_TIMEOUT_S = 600.0

_decode_ask = msgpack.Decoder(Ask).decode
_decode_report = msgpack.Decoder(Report).decode


class _Waiting(NamedTuple):
    ask: Ask
    ingress: str
    since_ms: float
    answer: asyncio.Future[bytes]


class RouterActor:
    def __init__(self, spec: RouterSpec) -> None:
        self._spec = spec
        self._router = Router(spec.policy, spec.max_queued)
        self._failures = StartFailures()
        self._waiting: dict[str, _Waiting] = {}
        self._attended_ms: dict[str, float] = {}  # by ingress
        self._settled_ms = clock_ms() + _SETTLING_MS
        self._monitor = Monitor(self._status)
        self._demand = Demand(spec.scaled, partial(self._monitor.note, "scaling"))
        # Calls that wait for a model's first target, and the news that ends their wait.
        self._wakers: Counter[str] = Counter()
        self._started: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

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
        if ask.output_tokens and ask.prompt_tokens < self._demand.context_tokens(ask.model):
            # A target that it fills would end the reply, while a longer pool may only be asleep.
            ask.prompt_tokens += 1
            ask.output_tokens -= 1
        if ask.id in self._waiting:  # the call was repeated over a broken connection
            self._dismiss(ask.model, ask.id)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        now_ms = self._attended_ms[ingress] = clock_ms()
        self._waiting[ask.id] = _Waiting(ask, ingress, now_ms, answer)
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
            self._wake(ask.model)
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
        self._monitor.hear(report.status)
        self._demand.hear(report)
        if report.status.role == "target" and report.status.state == "ready":
            self._release_wakers(report.status.model)
        self._answer(self._router.dispatch(report.status.model, clock_ms()))
        return msgpack.encode(instructions)

    async def lost(self, actor_id: str, planned: bool = False) -> None:
        """Someone cannot reach this actor. If it lives, its next report brings it back."""
        if planned:
            self._monitor.expect_stop(actor_id)
        self._router.forget(actor_id)

    async def failed_to_start(self, role: Role, model: str, cause: str) -> float:
        """Returns the seconds that the replica should wait before another takes its place."""
        self._monitor.note("failed", model, cause)
        backoff_s = self._failures.add(role, model, cause, clock_ms())
        waking = self._demand.on_demand(model) and not self._router.context_tokens(model)
        if role == "target" and waking and self._failures.lasting_cause(role, model):
            self._release_wakers(model)
            for ask in [w.ask for w in self._waiting.values() if w.ask.model == model]:
                if not ask.begun:
                    self._dismiss(model, ask.id, msgpack.encode(Refusal(cause)))
        return backoff_s

    async def context_tokens(self, model: str) -> int | str:
        """0 while no target has said. A model that sleeps is woken: text says why it was not."""

        def known() -> int:
            return max(self._router.context_tokens(model), self._demand.context_tokens(model))

        if known() or not self._demand.on_demand(model):
            return known()
        timeout_s = self._spec.queue_timeout_s
        self._wakers[model] += 1
        try:
            self._wake(model)
            await asyncio.wait_for(self._started[model].wait(), timeout_s)
        except TimeoutError:
            return f"no replica of {model} started within {timeout_s:g} s"
        finally:
            self._wakers[model] -= 1
        return known() or self._failures.lasting_cause("target", model) or 0

    async def replicas_wanted(self, pool: str, current: int) -> int | None:
        return await self._demand.wanted(pool, current)

    async def status(self) -> bytes:
        return msgpack.encode(self._status())

    async def monitor(self, payload: bytes) -> bytes:
        return self._monitor.answer(payload)

    def _status(self) -> ClusterStatus:
        status, now_ms = self._router.status(), clock_ms()
        status.failures = self._failures.current()
        status.scaling = self._demand.status()
        status.queue_wait_ms = dict.fromkeys(status.queued, 0.0)
        for waiting in reversed(self._waiting.values()):  # the oldest comes last
            status.queue_wait_ms[waiting.ask.model] = now_ms - waiting.since_ms
        return status

    def _wake(self, model: str) -> None:
        """Spares the first request the wait for the next round of decisions."""
        if self._demand.asleep(model) and not self._router.context_tokens(model):
            self._scale(model)

    def _release_wakers(self, model: str) -> None:
        if started := self._started.pop(model, None):
            started.set()

    def _scale(self, model: str) -> None:
        waiting = [w for w in self._waiting.values() if w.ask.model == model]
        loads = [
            Load(a.sequences, a.prompt_tokens + a.sequences * a.output_tokens, a.prompt_tokens)
            for a in (w.ask for w in waiting)
        ]
        wait_ms = clock_ms() - waiting[0].since_ms if waiting else 0.0
        backlog = Backlog(loads or [Load(1)] * self._wakers[model], wait_ms)
        self._demand.decide(model, self._router.status().replicas, backlog)

    def _answer(self, answers: Iterable[tuple[str, Assignment]]) -> None:
        for ask_id, answer in answers:
            self._waiting.pop(ask_id).answer.set_result(msgpack.encode(answer))

    def _dismiss(self, model: str, ask_id: str, answer: bytes = ASK_AGAIN) -> None:
        self._router.withdraw(model, ask_id)
        if waiting := self._waiting.pop(ask_id, None):
            waiting.answer.set_result(answer)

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
                        self._dismiss(waiting.ask.model, ask_id)
            for model in self._demand.models:
                self._scale(model)
            self._monitor.tick()
