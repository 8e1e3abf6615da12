"""The router: who is alive, who drafts for whom, and the requests that wait for a target."""

from collections import Counter, defaultdict
from typing import get_args

from caravan.cluster.routing.encoders import EncoderChoice
from caravan.cluster.routing.messages import Assignment, Instructions, Policy, Report, RouteRequest
from caravan.cluster.routing.pool import Pool
from caravan.cluster.routing.prefill import PrefillPool
from caravan.cluster.routing.queue import FairQueue
from caravan.cluster.status import ClusterStatus, ReplicaStatus, Role

SILENCE_MS = 6_000.0  # an actor that is silent for this long counts as dead until it reports again


class QueueFullError(Exception):
    pass


class Router:
    """All of its state comes back from the actors' reports."""

    def __init__(self, policy: Policy = "kv", max_queued: int = 1024) -> None:
        self._max_queued = max_queued
        self.pools: defaultdict[str, Pool] = defaultdict(lambda: Pool(policy))
        self._prefill_pools: dict[str, PrefillPool] = {}
        self._queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        self._heard: dict[str, tuple[float, ReplicaStatus]] = {}  # longest silent first
        self._ready: defaultdict[tuple[str, str], dict[str, ReplicaStatus]] = defaultdict(dict)
        self._drafters: dict[str, str] = {}  # by target
        self._encoders = EncoderChoice()

    def report(self, report: Report, now_ms: float) -> Instructions:
        status = report.status
        self._heard.pop(status.id, None)
        self._heard[status.id] = now_ms, status
        if status.prefills_only:
            if status.model not in self._prefill_pools:
                self._prefill_pools[status.model] = PrefillPool()
            return Instructions(not self._prefill_pools[status.model].update(report))
        ready = self._ready[status.model, status.role]
        ready.pop(status.id, None)
        if status.state == "ready":
            ready[status.id] = status
        if status.role != "target":
            self._encoders.forget_sent(status.id)
            return Instructions()
        pool = self.pools[status.model]
        in_sync = pool.update(report)
        peer_tokens = pool.peer_context_tokens(status) if status.state == "draining" else 0
        return Instructions(not in_sync, self._drafter_for(status), peer_tokens)

    def forget(self, actor_id: str) -> None:
        if actor_id in self._heard:
            _, status = self._heard.pop(actor_id)
            self._ready[status.model, status.role].pop(actor_id, None)
            self._drafters.pop(actor_id, None)
            self._encoders.forget_sent(actor_id)
            for pool in self._pools_of(status.model):
                pool.remove(actor_id)

    def drop(self, model: str) -> None:
        """Forgets a model that has neither replicas nor requests any more."""
        self.pools.pop(model, None)
        self._prefill_pools.pop(model, None)
        self._queues.pop(model, None)
        for role in get_args(Role):
            self._ready.pop((model, role), None)

    def expire(self, now_ms: float) -> None:
        for actor_id, (heard_ms, _) in list(self._heard.items()):
            if now_ms - heard_ms < SILENCE_MS:
                break
            self.forget(actor_id)
        for pool in (*self.pools.values(), *self._prefill_pools.values()):
            pool.expire(now_ms)

    def route(self, request: RouteRequest, now_ms: float) -> list[tuple[str, Assignment]]:
        """Queue a request, and return whatever can be assigned now."""
        queue = self._queues[request.model]
        for pool in self._pools_of(request.model):
            pool.release(request.id)  # asked again, if the answer was lost
        queue.add(request, now_ms)
        assigned = self.dispatch(request.model, now_ms)
        if queue.is_over(self._max_queued, request.tenant) and not (request.admitted or assigned):
            self.withdraw(request.model, request.id)
            raise QueueFullError(f"{len(queue)} requests already wait for {request.model}")
        return assigned

    def withdraw(self, model: str, request_id: str) -> None:
        self._queues[model].remove(request_id)
        for pool in self._pools_of(model):
            pool.release(request_id)

    def dispatch(self, model: str, now_ms: float) -> list[tuple[str, Assignment]]:
        """A request that finds no room holds one target against later ones, or it could starve."""
        pool, queue = self.pools[model], self._queues[model]
        assigned, prefill = [], self._prefill_pools.get(model)
        open_, suspect_waits = pool.open(), False
        for request in queue.in_turn():
            if not open_.any():
                break
            eligible = pool.candidates(request) & open_
            if assignment := pool.assign(
                request, eligible, now_ms, prefill.choose if prefill else None
            ):
                assigned.append((request.id, assignment))
                queue.take(request)
                open_ &= pool.open()
            elif eligible.any() and not (request.alone and suspect_waits):
                open_[pool.emptiest(eligible)] = False
                suspect_waits |= request.alone  # all that must run alone wait for that one target
        return assigned

    def encoder_for(self, model: str, file: str | None) -> str | None:
        """A ready encoder for the file with this key. Without a key, one to lay out a file."""
        if not (ready := self._ready.get((model, "encoder"))):
            return None
        queued = sum(encoder.waiting for encoder in ready.values())
        if file is None and queued > self._max_queued:
            raise QueueFullError(f"{queued} files already wait for the encoders of {model}")
        return self._encoders.choose(ready, file)

    def backlog_ms(self, model: str) -> float:
        """How long the targets should need for all that waits."""
        prompt_tokens, output_tokens = self._queues[model].tokens()
        return self.pools[model].time_for_ms(prompt_tokens, output_tokens)

    def context_tokens(self, model: str) -> int:
        return max((status.ctx_size for status in self._ready[model, "target"].values()), default=0)

    def status(self) -> ClusterStatus:
        replicas = [status for _, status in self._heard.values()]
        replicas.sort(key=lambda status: (status.model, status.role != "target", status.id))
        return ClusterStatus(replicas, {model: len(queue) for model, queue in self._queues.items()})

    def matches_no_target(self, prefiller: Report) -> bool:
        """Whether its model has targets, and none of them could restore its states."""
        fingerprints = self.pools[prefiller.status.model].fingerprints()
        is_ready = prefiller.status.state == "ready"
        return is_ready and bool(fingerprints) and prefiller.fingerprint not in fingerprints

    def _pools_of(self, model: str) -> list[Pool]:
        prefill = self._prefill_pools.get(model)
        return [self.pools[model], prefill] if prefill else [self.pools[model]]

    def _drafter_for(self, target: ReplicaStatus) -> ReplicaStatus | None:
        """A target keeps its drafter, which has its KV, unless another has two targets fewer."""
        drafters = self._ready[target.model, "draft"]
        current = self._drafters.pop(target.id, None)
        if not drafters:
            return None
        load = Counter(self._drafters.values())
        chosen = min(
            drafters.values(), key=lambda d: (load[d.id], d.id != current, d.node != target.node)
        )
        self._drafters[target.id] = chosen.id
        return chosen
