"""A target of an embedding or reranking model: whole inputs, batched across requests."""

from functools import partial

from msgspec.structs import asdict, replace

from caravan.cluster.backend import Backend, Clock
from caravan.cluster.engine.protocol import Emit, TargetEngine, failure, refusal
from caravan.cluster.messages import PRIORITY_STEP_MS, Progress, Sequence
from caravan.cluster.routing.messages import Report
from caravan.cluster.status import ReplicaStatus, Totals

# An encoder attends over its whole batch, masked, so a large one costs more for each token.
_BATCH_TOKENS = 512


class EmbeddingEngine(TargetEngine):
    def __init__(self, encoder: Backend, emit: Emit, clock_ms: Clock) -> None:
        self.limits = encoder.limits
        self._encoder = encoder
        self._emit = emit
        self._clock_ms = clock_ms
        self._token_ms = 0.1
        self.totals = Totals()
        self.sequences: dict[str, tuple[float, Sequence]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.sequences)

    def add_group(
        self, requests: list[Sequence], grammar: object = None, offered: object = None
    ) -> None:
        for request in requests:
            if cause := refusal(request, self.limits):
                self._emit([failure(request, cause)])
            else:
                rank = self._clock_ms() + request.shared_priority * PRIORITY_STEP_MS
                self.sequences[request.id] = rank, request

    def cancel(self, sequence_id: str) -> None:
        self.sequences.pop(sequence_id, None)

    def step(self) -> None:
        if not self.sequences:
            return
        batch: list[Sequence] = []
        tokens, budget = 0, min(_BATCH_TOKENS, self.limits.ctx_size)
        for _, request in sorted(self.sequences.values(), key=lambda ranked: ranked[0]):
            full = len(batch) == self.limits.parallel or tokens + len(request.prompt) > budget
            if batch and (full or request.alone or batch[0].alone):
                break
            batch.append(request)
            tokens += len(request.prompt)
        started_ms = self._clock_ms()
        vectors = self._encoder.embed([request.prompt for request in batch])
        self._token_ms += 0.2 * ((self._clock_ms() - started_ms) / tokens - self._token_ms)
        self.totals.steps += 1
        self.totals.served += len(batch)
        self.totals.prompt_tokens += tokens
        for request in batch:
            self.cancel(request.id)
        whole = partial(Progress, finish="stop", cached_tokens=0, weights=self.limits.weights)
        self._emit(
            [
                whole(r.id, r.attempt, embedding=v.tobytes())
                for r, v in zip(batch, vectors, strict=True)
            ]
        )

    def report(self, identity: ReplicaStatus, snapshot: bool = False) -> Report:
        status = replace(identity, **asdict(self.totals), waiting=len(self.sequences))
        queued = sum(len(request.prompt) for _, request in self.sequences.values())
        return Report(
            status, snapshot=snapshot, queued_prefill_tokens=queued, token_ms=self._token_ms
        )
