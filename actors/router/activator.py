"""Wakes, scales and evicts models, and holds the calls that wait for a model's first replica."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from msgspec import msgpack

from caravan.actors.router.models import ModelTable
from caravan.actors.router.pending import PendingCalls
from caravan.actors.router.scalers import ModelScalers
from caravan.actors.worker import clock_ms
from caravan.cluster.routing.failures import StartFailures
from caravan.cluster.routing.messages import Refusal
from caravan.cluster.routing.router import Router
from caravan.cluster.routing.scaling import Backlog, Load

UNLOADED = Refusal("the model has been unloaded")

_START_POLL_S = 0.05


class Activator:
    def __init__(
        self,
        router: Router,
        pending: PendingCalls,
        models: ModelTable,
        scalers: ModelScalers,
        failures: StartFailures,
        on_evict: Callable[[str], None],
    ) -> None:
        self._router, self._pending, self._failures = router, pending, failures
        self._models, self._scalers = models, scalers
        self._on_evict = on_evict
        # By model: the calls that wait here, and the part of them that waits for an encoder.
        self._waiters: Counter[str] = Counter()
        self._encoder_waiters: Counter[str] = Counter()
        self._started: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def start(self, model: str, timeout_s: float) -> str:
        """Waits for a ready target. Returns why there is none, even after one failed start."""
        deadline_ms = clock_ms() + 1000 * timeout_s
        while not self._router.context_tokens(model) or self._scalers[model].asleep:
            for failure in self._failures.current():
                decodes = failure.role == "target" and not failure.prefills_only
                if failure.model == model and decodes:
                    return failure.cause
            if model not in self._models:
                return UNLOADED.reason
            if clock_ms() > deadline_ms:
                return f"no replica started within {timeout_s:g} s"
            with _counted(self._waiters, model):
                self.wake(model)
                await asyncio.sleep(_START_POLL_S)
        return ""

    async def await_target(self, model: str, timeout_s: float) -> None:
        """Until one is ready, or the model keeps failing or is unloaded. Raises TimeoutError."""
        with _counted(self._waiters, model):
            self.wake(model)
            await asyncio.wait_for(self._started[model].wait(), timeout_s)

    async def encoder_for(self, model: str, file: str | None, timeout_s: float) -> str | Refusal:
        """As `Router.encoder_for`, but it waits while the model has none."""
        deadline_ms = clock_ms() + 1000 * timeout_s
        while not (encoder := self._router.encoder_for(model, file)):
            if model not in self._models:
                return UNLOADED
            failures = self._failures.current()
            pools = [f.pool for f in failures if (f.model, f.role) == (model, "encoder")]
            if cause := self._failures.lasting_cause(pools):
                return Refusal(cause)
            if clock_ms() > deadline_ms:
                return Refusal(f"no encoder of {model} started within {timeout_s:g} s")
            with _counted(self._waiters, model), _counted(self._encoder_waiters, model):
                self.wake(model)
                if self._scalers[model].lacks_encoder:
                    self._scale(model)
                await asyncio.sleep(_START_POLL_S)
        return encoder

    def wake(self, model: str) -> None:
        """Spares the first request the wait for the next `tick`."""
        if self._models.is_evictable(model):
            if model not in self._models.residency.waiting and self._scalers[model].asleep:
                self.update_residency()
        elif self._scalers[model].asleep and not self._router.context_tokens(model):
            self._scale(model)

    def keep_alive(self, model: str, idle_s: float) -> None:
        if self._scalers[model].on_demand and not self._scalers[model].asleep:
            self._scalers[model].keep_alive(idle_s, clock_ms())
            self._scale(model)

    def on_target_ready(self, model: str) -> None:
        self._release(model)
        if model in self._models.loading:
            self._models.loading.remove(model)
            self.update_residency()  # its turn in memory counts from now

    def on_target_failed(self, model: str, cause: str) -> None:
        """Once a waking model keeps failing to start, new requests stop waiting for it."""
        is_waking = self._scalers[model].on_demand and not self._router.context_tokens(model)
        if is_waking and self.lasting_cause(model):
            self._release(model)
            self._pending.dismiss_if(
                lambda call: call.request.model == model and not call.request.admitted,
                msgpack.encode(Refusal(cause)),
            )

    def on_models_changed(self) -> None:
        """Refuses whoever waits for a model that has been unloaded."""
        unloaded = msgpack.encode(UNLOADED)
        self._pending.dismiss_if(lambda call: call.request.model not in self._models, unloaded)
        for model in [model for model in self._started if model not in self._models]:
            self._release(model)
        self.update_residency()

    def lasting_cause(self, model: str) -> str | None:
        """Why the model cannot start, if every pool that should have a target keeps failing."""
        pools = [p.name for p in self._scalers[model].status() if p.takes_requests and p.wanted]
        return self._failures.lasting_cause(pools)

    def tick(self) -> None:
        for model in self._scalers.models:
            # An evictable model wakes only when `update_residency` has found room for it.
            if not (self._models.is_evictable(model) and self._scalers[model].asleep):
                self._scale(model)
        self.update_residency()

    def update_residency(self) -> None:
        """Wakes the waiting models that fit in memory, and evicts others to make room."""
        status = self._router.status()
        status.failures = self._failures.current()
        wanted = {*self._waiters, *(model for model, count in status.queued.items() if count)}
        woken, evicted = self._models.decide(status, wanted)
        for model in evicted:
            self._on_evict(model)
            self._models.loading.discard(model)
            self._failures.drop(model)
            self._scalers.evict(model)
        for model in woken:
            self._scale(model)

    def _release(self, model: str) -> None:
        if started := self._started.pop(model, None):
            started.set()

    def _scale(self, model: str) -> None:
        loads = [
            Load(r.sequences, r.prompt_tokens + r.sequences * r.output_tokens, r.prompt_tokens)
            for r in (call.request for call in self._pending.of(model))
        ]
        backlog = Backlog(
            loads or [Load(1)] * self._waiters[model],
            self._pending.longest_wait_ms(model),
            self._encoder_waiters[model],
        )
        status = self._router.status()
        spare = self._models.spare_targets(model, status)
        self._scalers.decide(model, status.replicas, backlog, spare)


@contextlib.contextmanager
def _counted(counts: Counter[str], model: str) -> Iterator[None]:
    """A model is in `counts` only while some call waits for it."""
    counts[model] += 1
    try:
        yield
    finally:
        counts[model] -= 1
        if not counts[model]:
            del counts[model]
