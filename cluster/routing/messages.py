"""What passes between the router and everyone else."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.messages import AdapterSet, Sequence
from caravan.cluster.status import ReplicaStatus

Policy = Literal["kv", "least-loaded", "round-robin"]

# Most replies are far shorter than their `max_tokens`, and preemption covers the others.
USUAL_OUTPUT_TOKENS = 128
HEARTBEAT_MS = 1000.0  # an actor reports at least this often


class AdapterReport(Struct):
    """What a target reports of its LoRA adapters. A set of them is named by its `adapter_key`."""

    loaded: frozenset[str]  # fingerprints
    active: str
    in_use: frozenset[str]  # the sets of its sequences, which take turns
    switch_ms: float


class Report(Struct):
    """An actor's state, and what changed in its cache since the report before."""

    status: ReplicaStatus
    number: int = 0  # consecutive for one actor
    snapshot: bool = False  # `added` is everything
    added: list[int] = []
    removed: list[int] = []
    received: list[str] = []  # requests whose load is in this report, so their reservations end
    queued_prefill_tokens: int = 0  # prefill ahead of a newcomer
    incoming_tokens: int = 0  # the part of that which prefill replicas read
    step_ms: float = 0.0
    token_ms: float = 0.0
    bytes_per_cell: int = 0
    checkpoint_bytes: int = 0
    copy_bytes_per_ms: float = 1e6  # of a state, between its cache and host memory
    pull_bytes_per_ms: float = 0.0  # from prefill replicas; 0 unless it was measured lately
    fingerprint: str = ""
    isolating: bool = False  # runs a sequence alone, so nothing else may come
    adapters: AdapterReport | None = None


class ReportQueue:
    """Reports that come faster than the router answers are merged into one."""

    def __init__(self, first: Report) -> None:
        self.latest = first
        self._number = 0

    def post(self, report: Report) -> None:
        unsent, self.latest = self.latest, report
        report.received = unsent.received + report.received
        if not report.snapshot and (unsent.snapshot or unsent.added or unsent.removed):
            added, removed = set(report.added), set(report.removed)
            report.added = list(added | (set(unsent.added) - removed))
            report.removed = list(removed | (set(unsent.removed) - added))
            report.snapshot = unsent.snapshot

    def take(self) -> Report:
        """Each is sent once. If it is lost, the router sees the gap and asks for a snapshot."""
        self._number += 1
        report = replace(self.latest, number=self._number)
        self.latest = replace(report, snapshot=False, added=[], removed=[], received=[])
        return report


class Instructions(Struct):
    """The router's answer to a report."""

    snapshot: bool = False  # it has missed something
    drafter: ReplicaStatus | None = None
    peer_context_tokens: int = 0  # the longest of the other targets that have its weights


class RouteRequest(Struct):
    """Asks for one target: for sequences that share a prompt, or that generate nothing."""

    id: str
    model: str
    hashes: list[int]
    prompt_tokens: int
    output_tokens: int  # expected, for each sequence
    sequences: int = 1
    priority: int = 0
    tenant: str = ""
    admitted: bool = False  # part of a request that was let in, so a full queue does not refuse it
    resumed: bool = False  # has lost its target
    alone: bool = False
    weights: str = ""
    adapters: AdapterSet = ()
    may_hand_over: bool = False  # a prefill replica could read its prompt

    @classmethod
    def of(
        cls, request_id: str, model: str, sequences: list[Sequence], admitted: bool = False
    ) -> "RouteRequest":
        first = max(sequences, key=lambda sequence: len(sequence.prompt))
        prefix = Prefix(first.cache_key, first.prompt + first.output)
        return cls(
            id=request_id,
            model=model,
            hashes=prefix.hashes[1:],
            prompt_tokens=len(prefix.tokens),
            output_tokens=min(first.max_tokens - len(first.output), USUAL_OUTPUT_TOKENS),
            sequences=len(sequences),
            priority=first.priority,
            tenant=first.tenant,
            admitted=admitted,
            resumed=first.attempt > 0,
            alone=first.alone,
            weights=first.weights,
            adapters=first.adapters,
            may_hand_over=first.max_tokens > 0
            and not (first.media or first.alone or any(s.prompt_logprobs for s in sequences)),
        )


class Refusal(Struct, tag=True):
    reason: str
    queue_full: bool = False
    retry_after_s: int = 1


class Assignment(Struct, tag=True):
    target: str
    donor: str | None = None  # has KV that is quicker to fetch than to compute
    cached_tokens: int = 0  # of the prompt, that the router believes the target to hold
    candidates: int = 1  # targets that had room
    prefiller: str | None = None  # a prefill replica, which is to read what the target lacks
