"""A gateway whose targets say what a test tells them to."""

import asyncio
import time
import zlib
from collections import defaultdict

import numpy as np

from caravan.cluster.gateway import Placement, UnavailableError
from caravan.cluster.messages import Logprob, Origin, Prefilled, Progress
from caravan.cluster.monitoring.monitor import Monitor
from caravan.cluster.responses import ResponseStore
from caravan.cluster.routing.allowance import Allowance
from caravan.cluster.status import ClusterStatus, ReplicaStatus
from tests.support.scripted_projector import ScriptedProjector

PREFILL_CHUNK = 16


class ScriptedGateway:
    """Every sequence gets `reply` and then the end token, within its `max_tokens`.

    Set the attributes before a request, and read `runs` after it.
    """

    def __init__(self, models):
        self.models = {model.name: model for model in models}
        self.reset()

    def reset(self):
        self.reply = "Hello there."  # text, token ids, or a function of the sequence giving either
        self.tokens_per_step = 1  # all but the last of a step count as accepted drafts
        self.rejected_per_step = 0
        self.cached_tokens = 0
        self.context = 2048  # None while no replica has said
        self.ready = True
        self.refusal = None  # raised in place of placing a request
        self.fail_after = None  # steps
        self.hold_after = None  # steps; -1 holds the request in the queue. `release` ends a hold
        self.runs = []
        self.projector = ScriptedProjector()
        self.laid_out = []
        self.allowances = defaultdict(Allowance)
        self.responses = ResponseStore(2**20)
        self.woken, self.kept_alive = [], []
        self.cluster = None  # a ClusterStatus, in place of one idle target for each model
        self.router_monitor = Monitor(time.time())  # None while there is no router

    def release(self):
        self.hold_after = None

    @property
    def sequence(self):
        """The first sequence of the latest request."""
        return self.runs[-1].sequences[0]

    def start(self, model, sequences, attachments=()):
        self.runs.append(ScriptedRun(self, self.models[model], sequences))
        self.runs[-1].attachments = list(attachments)
        return self.runs[-1]

    async def lay_out(self, model, file, tenant="", cache_salt=""):
        self.laid_out.append((file, tenant, cache_salt))
        return self.projector.lay_out(file)

    async def context_tokens(self, model):
        while self.context is None:
            await asyncio.sleep(0.005)
        return self.context

    async def wake(self, model):
        self.woken.append(model)

    def keep_alive(self, model, idle_s):
        self.kept_alive.append((model, idle_s))

    async def status(self):
        return self._status()

    async def monitor(self, call):
        self._check_router()
        return self.router_monitor.answer(call, self._status(), time.time())

    async def allowance(self, call):
        self._check_router()
        return self.allowances[call.key].answer(call, time.monotonic())

    async def stored_responses(self, key, call):
        self._check_router()
        return self.responses.answer(key, call)

    def _check_router(self):
        if self.router_monitor is None:
            raise UnavailableError("the router is not running")

    def _status(self):
        if self.cluster:
            return self.cluster
        replicas = [
            ReplicaStatus(f"{name}-0", "target", name, "node", 1, "CPU", ctx_size=self.context)
            for name in self.models
        ]
        return ClusterStatus(replicas if self.ready else [], dict.fromkeys(self.models, 0))


class ScriptedRun:
    def __init__(self, gateway, model, sequences):
        self.model = model
        self.sequences = sequences
        self.placements = []
        self.stopped = []
        self.closed = False
        self._gateway = gateway
        self._steps = 0
        self._running = {sequence.id: self._events(sequence) for sequence in sequences}

    async def placed(self):
        await self._hold(-1)
        if self._gateway.refusal:
            raise self._gateway.refusal
        if not self.placements:
            replica = f"{self.model.name}-0"
            self.placements.append(Placement(replica=replica, at_s=time.monotonic()))

    async def next(self):
        await self.placed()
        await self._hold(self._steps)
        if self._steps == self._gateway.fail_after:
            return [Progress(id, finish="error", error="the target broke") for id in self._running]
        self._steps += 1
        # Last first: nothing may rely on the order in which sequences finish.
        events = [next(events) for events in reversed(self._running.values())]
        for event in events:
            if event.finish:
                del self._running[event.id]
        return events

    def stop(self, sequence_id):
        self.stopped.append(sequence_id)
        self._running.pop(sequence_id, None)

    def close(self):
        self.closed = True

    async def _hold(self, step):
        await asyncio.sleep(0)
        while self._gateway.hold_after == step:
            await asyncio.sleep(0.005)

    def _events(self, sequence):
        if self.model.task != "generate":
            vector = vector_of(sequence.prompt, 1 if self.model.task == "rerank" else 8)
            yield Progress(sequence.id, finish="stop", embedding=vector.tobytes(), cached_tokens=0)
            return
        gateway, vocabulary = self._gateway, self.model.vocabulary
        for read in range(gateway.cached_tokens, len(sequence.prompt), PREFILL_CHUNK):
            if sequence.reports_prefill:
                yield Progress(sequence.id, prefilled=Prefilled(gateway.cached_tokens, read))
        reply = gateway.reply(sequence) if callable(gateway.reply) else gateway.reply
        if isinstance(reply, str):
            reply = vocabulary.tokenize(reply, parse_special=True)
        output = [*reply, vocabulary.eos][: sequence.max_tokens]
        for position in range(0, max(len(output), 1), gateway.tokens_per_step):
            tokens = output[position : position + gateway.tokens_per_step]
            event = Progress(sequence.id, position=position, tokens=tokens)
            event.origins = [*[Origin.DRAFT] * (len(tokens) - 1), Origin.TARGET][: len(tokens)]
            event.rejected_tokens = gateway.rejected_per_step
            if sequence.logprobs is not None:
                event.logprobs = [logprob_of(token, sequence.logprobs) for token in tokens]
            if position == 0:
                event.cached_tokens = gateway.cached_tokens
            if position == 0 and sequence.prompt_logprobs:
                prompt = sequence.prompt[1:]
                event.prompt_logprobs = [logprob_of(token, sequence.logprobs) for token in prompt]
            if position + len(tokens) == len(output):
                event.finish = "stop" if len(output) > len(reply) else "length"
            yield event


def logprob_of(token, alternatives):
    """The token is the likeliest, and every other is impossible."""
    value = -1 / (1 + token)
    others = [(other, -np.inf) for other in range(1000, 1030) if other != token]
    return Logprob(value, [(token, value), *others][:alternatives])


def vector_of(prompt, size):
    random = np.random.default_rng(zlib.crc32(repr(prompt).encode()))
    return (3 * random.standard_normal(size)).astype(np.float32)
