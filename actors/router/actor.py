"""The router actor. It answers one question for each request, and no token passes through it."""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.handle import OwnedActor
from caravan.actors.router.demand import Demand
from caravan.actors.router.followers import Followers, Following
from caravan.actors.router.roster import Roster
from caravan.actors.worker import clock_ms
from caravan.cluster.monitoring.messages import Event, EventKind, MonitorCall
from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.responses import ResponseStore, StoreAnswer, StoreCall
from caravan.cluster.routing.allowance import Allowance, AllowanceCall
from caravan.cluster.routing.contexts import ExpectedContexts
from caravan.cluster.routing.failures import StartFailures
from caravan.cluster.routing.messages import HEARTBEAT_MS, Assignment, Refusal, Report, RouteRequest
from caravan.cluster.routing.router import SILENCE_MS, QueueFullError, Router
from caravan.cluster.routing.scaling import Backlog, Load
from caravan.cluster.specs import RouterSpec
from caravan.cluster.status import ClusterStatus, ReplicaStatus, Role

ASK_AGAIN = b""
INGRESS_HEARTBEAT_S = 2.0  # an ingress with requests in the queue says this often that it is alive

_HOUSEKEEPING_S = 1.0
_SETTLING_MS = 2 * HEARTBEAT_MS  # by then every target has found a restarted router
# `queue_timeout_s` sheds new work. A request under way may have to wait for a model to load.
_ADMITTED_TIMEOUT_S = 600.0
_LONGEST_RETRY_AFTER_S = 60  # OpenAI's and Anthropic's clients ignore a longer one
_START_POLL_S = 0.05
_UNLOADED = Refusal("the model has been unloaded")

logger = logging.getLogger(__name__)

_decode_request = msgpack.Decoder(RouteRequest).decode
_decode_call = msgpack.Decoder(MonitorCall).decode
_decode_report = msgpack.Decoder(Report).decode


class _Waiting(NamedTuple):
    request: RouteRequest
    ingress: str
    since_ms: float
    answer: asyncio.Future[bytes]


class RouterActor(OwnedActor):
    def __init__(self, spec: RouterSpec) -> None:
        self._spec = spec
        self._router = Router(spec.policy, spec.max_queued)
        self._failures = StartFailures()
        self._contexts = ExpectedContexts(spec.fixed, clock_ms())
        self._allowances: defaultdict[str, Allowance] = defaultdict(Allowance)  # by key
        self._responses = ResponseStore(spec.stored_responses_mb * 2**20)
        self._weights: defaultdict[str, set[str]] = defaultdict(set)  # all that each model has had
        self._mismatched: set[str] = set()  # prefill pools that have been warned of
        self._last_expected: dict[str, int] = {}
        self._waiting: dict[str, _Waiting] = {}
        self._heard_ms: dict[str, float] = {}  # by ingress
        self._settled_ms = clock_ms() + _SETTLING_MS
        self._epoch_s = time.time() - time.monotonic()
        self._monitor = Monitor(self._time_s())
        self._demand = Demand(spec.scaled, partial(self._note, "scaling"))
        self._roster = Roster(spec, self._demand)
        self._followers = Followers(spec.registry)
        # Calls that wait for a model's first target, and the news that ends their wait.
        self._wakers: Counter[str] = Counter()
        self._unencoded: Counter[str] = Counter()  # calls that wait for a model's first encoder
        self._started: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def ready(self) -> None:
        self._housekeeping = asyncio.create_task(self._run_housekeeping())

    async def check(self) -> None:
        if self._housekeeping.done():
            self._housekeeping.result()

    async def drain(self, timeout_s: float) -> None:
        """There is nothing to finish: a call that waits here is repeated to the next router."""

    async def reconfigure(self, spec: RouterSpec) -> None:
        """Follows a change to the set of models."""
        if spec.registry[0] != self._spec.registry[0]:
            raise RuntimeError("the application has been deployed anew")
        self._spec = spec
        self._demand.follow(spec.scaled)
        self._contexts.follow(spec.fixed, clock_ms())
        self._roster.follow(spec)
        self._followers.announce(spec.registry)
        for request in [w.request for w in self._waiting.values()]:
            if request.model not in self._roster:
                self._dismiss(request.model, request.id, msgpack.encode(_UNLOADED))
        for model in [model for model in self._started if model not in self._roster]:
            self._release_wakers(model)
        self._take_turns()

    async def follow(self, following: Following) -> bool:
        return await self._followers.follow(following)

    async def followers(self, version: int) -> list[Following] | None:
        return self._followers.at(version)

    async def has_room(self) -> bool:
        """Whether there is room for the pinned models that have yet to start."""
        self._take_turns()
        return not self._roster.residency.crowded

    async def start(self, model: str) -> str:
        """Wakes a model, and waits for it. Returns why it cannot start, if it cannot."""
        deadline_ms = clock_ms() + 1000 * self._spec.queue_timeout_s
        self._wakers[model] += 1
        try:
            while not self._router.context_tokens(model) or self._demand[model].asleep:
                for failure in self._failures.current():
                    decodes = failure.role == "target" and not failure.prefills_only
                    if failure.model == model and decodes:
                        return failure.cause
                if model not in self._roster:
                    return _UNLOADED.reason
                if clock_ms() > deadline_ms:
                    return f"no replica started within {self._spec.queue_timeout_s:g} s"
                self._wake(model)
                await asyncio.sleep(_START_POLL_S)
        finally:
            self._wakers[model] -= 1
        return ""

    async def keep_alive(self, model: str, idle_s: float) -> None:
        if self._demand[model].on_demand and not self._demand[model].asleep:
            self._demand[model].keep_alive(idle_s, clock_ms())
            self._scale(model)

    async def loading(self, model: str) -> None:
        """Notes that a target of the model has its device, and is loading the weights."""
        self._roster.loading.add(model)

    async def assign(self, payload: bytes, ingress: str) -> bytes:
        """Waits while no target has room. Returns an Assignment, a Refusal or ASK_AGAIN."""
        request = _decode_request(payload)
        if request.model not in self._roster:
            return msgpack.encode(_UNLOADED)
        self._roster.residency.use(request.model, clock_ms())
        if request.output_tokens and request.prompt_tokens < self._expected_tokens(request.model):
            # A target that it fills would end the reply, while a longer pool may only be away.
            request.prompt_tokens += 1
            request.output_tokens -= 1
        if request.id in self._waiting:  # the call was repeated over a broken connection
            self._dismiss(request.model, request.id)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        now_ms = self._heard_ms[ingress] = clock_ms()
        self._waiting[request.id] = _Waiting(request, ingress, now_ms, answer)
        timeout_s = max(self._spec.queue_timeout_s, _ADMITTED_TIMEOUT_S if request.admitted else 0)
        try:
            self._answer(self._router.route(request, now_ms))
        except QueueFullError as error:
            del self._waiting[request.id]
            if now_ms < self._settled_ms:  # there may be room that it has yet to hear of
                await asyncio.sleep((self._settled_ms - now_ms) / 1000)
                return ASK_AGAIN
            return msgpack.encode(Refusal(str(error), True, self._retry_after_s(request.model)))
        if not answer.done():
            self._wake(request.model)
            await asyncio.wait([answer], timeout=timeout_s)
        if answer.done():
            return answer.result()
        await self.withdraw(request.model, request.id)
        reason = f"no replica of {request.model} had room within {timeout_s:g} s"
        return msgpack.encode(Refusal(reason, False, self._retry_after_s(request.model)))

    async def encoder_for(self, model: str, file: str | None) -> str | Refusal:
        """Waits while the model has none. `file` is as for `Router.encoder_for`."""
        timeout_s = max(self._spec.queue_timeout_s, _ADMITTED_TIMEOUT_S if file else 0)
        deadline_ms = clock_ms() + 1000 * timeout_s
        self._wakers[model] += 1
        self._unencoded[model] += 1
        try:
            while not (encoder := self._router.encoder_for(model, file)):
                if model not in self._roster:
                    return _UNLOADED
                failures = self._failures.current()
                pools = [f.pool for f in failures if (f.model, f.role) == (model, "encoder")]
                if cause := self._failures.lasting_cause(pools):
                    return Refusal(cause)
                if clock_ms() > deadline_ms:
                    return Refusal(f"no encoder of {model} started within {timeout_s:g} s")
                self._wake(model)
                if self._demand[model].lacks_encoder:
                    self._scale(model)
                await asyncio.sleep(_START_POLL_S)
        except QueueFullError as error:
            return Refusal(str(error), True, _LONGEST_RETRY_AFTER_S)
        finally:
            self._wakers[model] -= 1
            self._unencoded[model] -= 1
        return encoder

    async def allowance(self, call: AllowanceCall) -> Refusal | None:
        return self._allowances[call.key].answer(call, time.monotonic())

    async def stored_responses(self, key: str, call: StoreCall) -> StoreAnswer:
        return self._responses.answer(key, call)

    async def warn(self, message: str) -> None:
        """Adds a warning to the dashboard's events."""
        self._note("warning", "", message)

    async def heartbeat(self, ingress: str) -> None:
        self._heard_ms[ingress] = clock_ms()

    async def withdraw(self, model: str, request_id: str) -> None:
        self._dismiss(model, request_id)
        self._answer(self._router.dispatch(model, clock_ms()))

    async def report(self, payload: bytes) -> bytes:
        report = _decode_report(payload)
        if report.number == 1:
            self._failures.clear(report.status.pool)
        self._note_weights(report.status)
        self._contexts.observe(report.status, clock_ms(), is_new=report.number == 1)
        instructions = self._router.report(report, clock_ms())
        self._monitor.observe(
            replace(report.status, model=self._roster.name_of(report.status.model))
        )
        self._demand.observe(report)
        if report.status.prefills_only:
            self._note_mismatch(report)
        if report.status.takes_requests:
            self._release_wakers(report.status.model)
            if report.status.model in self._roster.loading:
                self._roster.loading.remove(report.status.model)
                self._take_turns()  # its turn counts from now
        self._answer(self._router.dispatch(report.status.model, clock_ms()))
        return msgpack.encode(instructions)

    async def lost(self, actor_id: str, planned: bool = False) -> None:
        """Someone cannot reach this actor. If it lives, its next report brings it back."""
        if planned:
            self._monitor.expect_stop(actor_id)
        self._router.forget(actor_id)
        self._take_turns()

    async def failed_to_start(self, role: Role, model: str, pool: str, cause: str) -> float:
        """Returns the seconds that the replica should wait before another takes its place."""
        self._note("failed", model, cause)
        prefills_only = any(p.prefills_only and p.name == pool for p in self._spec.scaled)
        prefills_only |= any(p.prefills_only and p.name == pool for p in self._spec.fixed)
        backoff_s = self._failures.add(role, model, pool, cause, clock_ms(), prefills_only)
        waking = self._demand[model].on_demand and not self._router.context_tokens(model)
        if role == "target" and waking and self._lasting_cause(model):
            self._release_wakers(model)
            for request in [w.request for w in self._waiting.values() if w.request.model == model]:
                if not request.admitted:
                    self._dismiss(model, request.id, msgpack.encode(Refusal(cause)))
        return backoff_s

    async def context_tokens(self, model: str) -> int | Refusal:
        """0 while no target has reported. A model that is scaled to zero is woken first."""

        def known() -> int:
            return max(self._router.context_tokens(model), self._expected_tokens(model))

        if model not in self._roster:
            return _UNLOADED
        # One that came with a change may be waiting for its predecessor's room.
        may_wait = self._demand[model].on_demand or self._roster.name_of(model) != model
        if known() or not may_wait:
            return known()
        timeout_s = self._spec.queue_timeout_s
        self._wakers[model] += 1
        try:
            self._wake(model)
            await asyncio.wait_for(self._started[model].wait(), timeout_s)
        except TimeoutError:
            return Refusal(f"no replica of {model} started within {timeout_s:g} s")
        finally:
            self._wakers[model] -= 1
        cause = self._lasting_cause(model)
        return known() or (Refusal(cause) if cause else 0)

    async def replicas_wanted(self, pool: str, current: int) -> int | None:
        return await self._demand.wanted(pool, current)

    async def status(self) -> bytes:
        return msgpack.encode(self._status())

    async def monitor(self, payload: bytes) -> bytes:
        snapshot = self._monitor.answer(_decode_call(payload), self._status(), self._time_s())
        return msgpack.encode(snapshot)

    def _time_s(self) -> float:
        """The time of day, on a clock that never jumps."""
        return self._epoch_s + time.monotonic()

    def _note(self, kind: EventKind, model: str, detail: str) -> None:
        self._monitor.note(Event(kind, self._roster.name_of(model), detail=detail), self._time_s())

    def _expected_tokens(self, model: str) -> int:
        """The longest context of its pools, counting those that sleep or restart."""
        return max(self._demand[model].context_tokens, self._contexts.longest(model, clock_ms()))

    def _lasting_cause(self, model: str) -> str | None:
        scaled = self._demand[model].status()
        return self._failures.lasting_cause(
            [p.name for p in scaled if p.takes_requests and p.wanted]
        )

    def _retry_after_s(self, model: str) -> int:
        """The time in which the queue should turn over, by its work or by its oldest wait."""
        waits = (w.since_ms for w in self._waiting.values() if w.request.model == model)
        wait_ms = max(self._router.backlog_ms(model), clock_ms() - next(waits, math.inf))
        return min(max(1, round(wait_ms / 1000)), _LONGEST_RETRY_AFTER_S)

    def _note_weights(self, status: ReplicaStatus) -> None:
        known = self._weights[status.model]
        if status.role == "target" and status.weights not in known:
            if known:
                message = f"{status.id} has loaded other weights than {status.model} had before"
                logger.warning("Warning: %s. A reply under way does not move to them", message)
                self._note("warning", status.model, message)
            known.add(status.weights)

    def _note_mismatch(self, report: Report) -> None:
        status = report.status
        if not self._router.is_of_no_use(report):
            self._mismatched.discard(status.pool)
        elif status.pool not in self._mismatched:
            self._mismatched.add(status.pool)
            message = (
                f"{status.id} gets no prompts, as no target could restore its state: a prefill "
                "pool needs the same weights, KV cache settings, MTP head and stages"
            )
            logger.warning("Warning: %s", message)
            self._note("warning", status.model, message)

    def _reconsider_lengths(self) -> None:
        """Whoever waits for a longer context that is no longer expected asks again."""
        for model in {pool.model for pool in self._spec.fixed}:
            tokens = self._expected_tokens(model)
            if tokens < self._last_expected.get(model, 0):
                for waiting in list(self._waiting.values()):
                    if waiting.request.model == model and waiting.request.prompt_tokens > tokens:
                        self._dismiss(model, waiting.request.id)
            self._last_expected[model] = tokens

    def _status(self) -> ClusterStatus:
        status, now_ms = self._router.status(), clock_ms()
        status.failures = self._failures.current()
        status.scaling = self._demand.status()
        models = {pool.model for pool in self._spec.fixed}.union(self._demand.models)
        status.context_tokens = {model: self._expected_tokens(model) for model in sorted(models)}
        status.queue_wait_ms = dict.fromkeys(status.queued, 0.0)
        for waiting in reversed(self._waiting.values()):  # the oldest comes last
            status.queue_wait_ms[waiting.request.model] = now_ms - waiting.since_ms
        return replace(
            self._roster.named(status), stored_responses_bytes=self._responses.size_bytes
        )

    def _wake(self, model: str) -> None:
        """Spares the first request the wait for the next round of decisions."""
        if self._roster.takes_turns(model):
            if model not in self._roster.residency.waiting and self._demand[model].asleep:
                self._take_turns()
        elif self._demand[model].asleep and not self._router.context_tokens(model):
            self._scale(model)

    def _take_turns(self) -> None:
        status = self._router.status()
        status.failures = self._failures.current()
        wanted = {
            model for model, count in (self._wakers + Counter(status.queued)).items() if count
        }
        woken, evicted = self._roster.decide(status, wanted)
        for model in evicted:
            self._note("scaling", model, "evicted, to make room")
            self._roster.loading.discard(model)
            self._failures.drop(model)
            self._demand.evict(model)
        for model in woken:
            self._scale(model)

    def _release_wakers(self, model: str) -> None:
        if started := self._started.pop(model, None):
            started.set()

    def _scale(self, model: str) -> None:
        waiting = [w for w in self._waiting.values() if w.request.model == model]
        loads = [
            Load(a.sequences, a.prompt_tokens + a.sequences * a.output_tokens, a.prompt_tokens)
            for a in (w.request for w in waiting)
        ]
        wait_ms = clock_ms() - waiting[0].since_ms if waiting else 0.0
        backlog = Backlog(loads or [Load(1)] * self._wakers[model], wait_ms, self._unencoded[model])
        status = self._router.status()
        spare = self._roster.spare_targets(model, status)
        self._demand.decide(model, status.replicas, backlog, spare)

    def _answer(self, answers: Iterable[tuple[str, Assignment]]) -> None:
        for request_id, answer in answers:
            self._waiting.pop(request_id).answer.set_result(msgpack.encode(answer))

    def _dismiss(self, model: str, request_id: str, answer: bytes = ASK_AGAIN) -> None:
        self._router.withdraw(model, request_id)
        if waiting := self._waiting.pop(request_id, None):
            waiting.answer.set_result(answer)

    async def _run_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_S)
            now_ms = clock_ms()
            self._router.expire(now_ms)
            self._failures.expire(now_ms)
            self._reconsider_lengths()
            # Each request of a dead ingress would reserve a place that nobody comes to take.
            for ingress in [i for i, ms in self._heard_ms.items() if now_ms - ms > SILENCE_MS]:
                del self._heard_ms[ingress]
                for request_id, waiting in list(self._waiting.items()):
                    if waiting.ingress == ingress:
                        self._dismiss(waiting.request.model, request_id)
            for model in self._demand.models:
                if not (self._roster.takes_turns(model) and self._demand[model].asleep):
                    self._scale(model)
            self._take_turns()
            self._monitor.tick(self._status(), self._time_s())
            for model in self._roster.forget_departed(self._router.status().replicas):
                self._router.drop(model)
                self._failures.drop(model)
                for by_model in (self._weights, self._last_expected, self._wakers, self._unencoded):
                    by_model.pop(model, None)
