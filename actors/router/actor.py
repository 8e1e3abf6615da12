"""The router actor. It answers one question for each request, and no token passes through it."""

import asyncio
import logging
import time
from collections import defaultdict
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from caravan.actors.handle import OwnedActor
from caravan.actors.router.activator import UNLOADED, Activator
from caravan.actors.router.followers import Followers, FollowerStatus
from caravan.actors.router.models import ModelTable
from caravan.actors.router.pending import ASK_AGAIN, PendingCalls
from caravan.actors.router.scalers import ModelScalers
from caravan.actors.worker import clock_ms
from caravan.cluster.monitoring.messages import Event, EventKind, MonitorCall
from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.responses import ResponseStore, StoreAnswer, StoreCall
from caravan.cluster.routing.allowance import Allowance, AllowanceCall
from caravan.cluster.routing.contexts import ExpectedContexts
from caravan.cluster.routing.failures import StartFailures
from caravan.cluster.routing.messages import HEARTBEAT_MS, Refusal, Report, RouteRequest
from caravan.cluster.routing.router import QueueFullError, Router
from caravan.cluster.specs import RouterSpec
from caravan.cluster.status import ClusterStatus, ReplicaStatus, Role

_HOUSEKEEPING_S = 1.0
_SETTLING_MS = 2 * HEARTBEAT_MS  # by then every target has found a restarted router
# `queue_timeout_s` sheds new work. A request under way may have to wait for a model to load.
_ADMITTED_TIMEOUT_S = 600.0
_LONGEST_RETRY_AFTER_S = 60  # OpenAI's and Anthropic's clients ignore a longer one

logger = logging.getLogger(__name__)

_decode_request = msgpack.Decoder(RouteRequest).decode
_decode_call = msgpack.Decoder(MonitorCall).decode
_decode_report = msgpack.Decoder(Report).decode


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
        self._last_expected: dict[str, int] = {}  # `_expected_tokens` at the last housekeeping
        self._settled_ms = clock_ms() + _SETTLING_MS
        self._epoch_s = time.time() - time.monotonic()
        self._monitor = Monitor(self._time_s())
        self._followers = Followers(spec.registry)
        self._pending = PendingCalls(self._router)
        self._scalers = ModelScalers(spec.scaled, partial(self._note, "scaling"))
        self._models = ModelTable(spec, self._scalers)
        on_evict = partial(self._note, "scaling", detail="evicted, to make room")
        self._activator = Activator(
            self._router, self._pending, self._models, self._scalers, self._failures, on_evict
        )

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
        self._scalers.follow(spec.scaled)
        self._contexts.follow(spec.fixed, clock_ms())
        self._models.follow(spec)
        self._followers.announce(spec.registry)
        self._activator.on_models_changed()

    async def follow(self, status: FollowerStatus) -> bool:
        return await self._followers.follow(status)

    async def followers(self, version: int) -> list[FollowerStatus] | None:
        return self._followers.at(version)

    async def has_room(self) -> bool:
        """Whether there is room for the pinned models that have yet to start."""
        self._activator.update_residency()
        return not self._models.residency.crowded

    async def start(self, model: str) -> str:
        """Wakes a model, and waits for it. Returns why it cannot start, if it cannot."""
        return await self._activator.start(model, self._spec.queue_timeout_s)

    async def keep_alive(self, model: str, idle_s: float) -> None:
        self._activator.keep_alive(model, idle_s)

    async def loading(self, model: str, pool: str) -> None:
        """Notes that a target of the model has its device, and is loading the weights."""
        self._models.note_loading(model, pool)

    async def assign(self, payload: bytes, ingress: str) -> bytes:
        """Waits while no target has room. Returns an Assignment, a Refusal or ASK_AGAIN."""
        request = _decode_request(payload)
        if request.model not in self._models:
            return msgpack.encode(UNLOADED)
        now_ms = clock_ms()
        self._models.residency.use(request.model, now_ms)
        if request.output_tokens and request.prompt_tokens < self._expected_tokens(request.model):
            # A target that the prompt fills would end the reply, while a pool with a longer
            # context may only be asleep or restarting. So it asks for room for one more token.
            request.prompt_tokens += 1
            request.output_tokens -= 1
        timeout_s = max(self._spec.queue_timeout_s, _ADMITTED_TIMEOUT_S if request.admitted else 0)
        try:
            answer = self._pending.add(request, ingress, now_ms)
        except QueueFullError as error:
            if now_ms < self._settled_ms:  # there may be room that it has yet to hear of
                await asyncio.sleep((self._settled_ms - now_ms) / 1000)
                return ASK_AGAIN
            return msgpack.encode(Refusal(str(error), True, self._retry_after_s(request.model)))
        if not answer.done():
            self._activator.wake(request.model)
            await asyncio.wait([answer], timeout=timeout_s)
        if answer.done():
            return answer.result()
        await self.withdraw(request.model, request.id)
        reason = f"no replica of {request.model} had room within {timeout_s:g} s"
        return msgpack.encode(Refusal(reason, False, self._retry_after_s(request.model)))

    async def encoder_for(self, model: str, file: str | None) -> str | Refusal:
        """Waits while the model has none. `file` is as for `Router.encoder_for`."""
        timeout_s = max(self._spec.queue_timeout_s, _ADMITTED_TIMEOUT_S if file else 0)
        try:
            return await self._activator.encoder_for(model, file, timeout_s)
        except QueueFullError as error:
            return Refusal(str(error), True, _LONGEST_RETRY_AFTER_S)

    async def allowance(self, call: AllowanceCall) -> Refusal | None:
        return self._allowances[call.key].answer(call, time.monotonic())

    async def stored_responses(self, key: str, call: StoreCall) -> StoreAnswer:
        return self._responses.answer(key, call)

    async def warn(self, message: str) -> None:
        """Adds a warning to the dashboard's events."""
        self._note("warning", "", message)

    async def heartbeat(self, ingress: str) -> None:
        self._pending.heartbeat(ingress)

    async def withdraw(self, model: str, request_id: str) -> None:
        self._pending.dismiss(model, request_id)
        self._pending.dispatch(model)

    async def report(self, payload: bytes) -> bytes:
        report = _decode_report(payload)
        status, is_new = report.status, report.number == 1
        if is_new:
            self._failures.clear(status.pool)
        self._check_weights(status)
        self._contexts.observe(status, clock_ms(), is_new=is_new)
        instructions = self._router.report(report, clock_ms())
        self._monitor.observe(replace(status, model=self._models.name_of(status.model)))
        self._scalers.observe(report)
        if status.prefills_only:
            self._check_prefiller(report)
        if status.takes_requests:
            self._activator.on_target_ready(status.model)
        self._pending.dispatch(status.model)
        return msgpack.encode(instructions)

    async def lost(self, actor_id: str, planned: bool = False) -> None:
        """Someone cannot reach this actor. If it lives, its next report brings it back."""
        if planned:
            self._monitor.expect_stop(actor_id)
        self._router.forget(actor_id)
        self._activator.update_residency()

    async def failed_to_start(self, role: Role, model: str, pool: str, cause: str) -> float:
        """Returns the seconds that the replica should wait before another takes its place."""
        self._note("failed", model, cause)
        prefills_only = self._models.is_prefill_pool(pool)
        backoff_s = self._failures.add(role, model, pool, cause, clock_ms(), prefills_only)
        if role == "target":
            self._activator.on_target_failed(model, cause)
        return backoff_s

    async def context_tokens(self, model: str) -> int | Refusal:
        """0 while no target has reported. A model that is scaled to zero is woken first."""

        def known() -> int:
            return max(self._router.context_tokens(model), self._expected_tokens(model))

        if model not in self._models:
            return UNLOADED
        # A key other than the name came with a live change, and may be waiting for room.
        may_wait = self._scalers[model].on_demand or self._models.name_of(model) != model
        if known() or not may_wait:
            return known()
        timeout_s = self._spec.queue_timeout_s
        try:
            await self._activator.await_target(model, timeout_s)
        except TimeoutError:
            return Refusal(f"no replica of {model} started within {timeout_s:g} s")
        cause = self._activator.lasting_cause(model)
        return known() or (Refusal(cause) if cause else 0)

    async def replicas_wanted(self, pool: str, current: int) -> int | None:
        return await self._scalers.wanted(pool, current)

    async def status(self) -> bytes:
        return msgpack.encode(self._status())

    async def monitor(self, payload: bytes) -> bytes:
        snapshot = self._monitor.answer(_decode_call(payload), self._status(), self._time_s())
        return msgpack.encode(snapshot)

    def _time_s(self) -> float:
        """The time of day, on a clock that never jumps."""
        return self._epoch_s + time.monotonic()

    def _note(self, kind: EventKind, model: str, detail: str) -> None:
        self._monitor.note(Event(kind, self._models.name_of(model), detail=detail), self._time_s())

    def _expected_tokens(self, model: str) -> int:
        """The longest context of its pools, counting those that sleep or restart."""
        return max(self._scalers[model].context_tokens, self._contexts.longest(model, clock_ms()))

    def _retry_after_s(self, model: str) -> int:
        """The time in which the queue should turn over, by its work or by its oldest wait."""
        wait_ms = max(self._router.backlog_ms(model), self._pending.longest_wait_ms(model))
        return min(max(1, round(wait_ms / 1000)), _LONGEST_RETRY_AFTER_S)

    def _check_weights(self, status: ReplicaStatus) -> None:
        known = self._weights[status.model]
        if status.role == "target" and status.weights not in known:
            if known:
                message = f"{status.id} has loaded other weights than {status.model} had before"
                logger.warning("Warning: %s. A reply under way does not move to them", message)
                self._note("warning", status.model, message)
            known.add(status.weights)

    def _check_prefiller(self, report: Report) -> None:
        status = report.status
        if not self._router.matches_no_target(report):
            self._mismatched.discard(status.pool)
        elif status.pool not in self._mismatched:
            self._mismatched.add(status.pool)
            message = (
                f"{status.id} gets no prompts, as no target could restore its state: a prefill "
                "pool needs the same weights, KV cache settings, MTP head and stages"
            )
            logger.warning("Warning: %s", message)
            self._note("warning", status.model, message)

    def _requeue_long_prompts(self, model: str) -> None:
        """Whoever waits for a longer context that is no longer expected asks again."""
        tokens = self._expected_tokens(model)
        if tokens < self._last_expected.get(model, 0):
            self._pending.dismiss_if(
                lambda call: call.request.model == model and call.request.prompt_tokens > tokens
            )
        self._last_expected[model] = tokens

    def _status(self) -> ClusterStatus:
        status = self._router.status()
        status.failures = self._failures.current()
        status.scaling = self._scalers.status()
        models = {pool.model for pool in self._spec.fixed}.union(self._scalers.models)
        status.context_tokens = {model: self._expected_tokens(model) for model in sorted(models)}
        status.queue_wait_ms = {
            model: self._pending.longest_wait_ms(model) if count else 0.0
            for model, count in status.queued.items()
        }
        return replace(
            self._models.named(status), stored_responses_bytes=self._responses.size_bytes
        )

    async def _run_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_S)
            now_ms = clock_ms()
            self._router.expire(now_ms)
            self._failures.expire(now_ms)
            for model in {pool.model for pool in self._spec.fixed}:
                self._requeue_long_prompts(model)
            self._pending.expire(now_ms)
            self._activator.tick()
            self._monitor.tick(self._status(), self._time_s())
            for model in self._models.forget_departed(self._router.status().replicas):
                self._router.drop(model)
                self._failures.drop(model)
                self._weights.pop(model, None)
                self._last_expected.pop(model, None)
