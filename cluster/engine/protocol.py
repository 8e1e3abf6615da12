"""What a target actor needs of its engine, whether that generates or embeds."""

from collections.abc import Callable
from typing import Any, Protocol

from caravan.cluster.backend import Grammar, Limits
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Report
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.status import ReplicaStatus

Emit = Callable[[list[Progress]], None]  # must not block


class TargetEngine(Protocol):
    sequences: dict[str, Any]  # those that have yet to finish, by id

    def add(self, request: Sequence, grammar: Grammar | None, offered: SavedState | None) -> None:
        """`offered` is KV state from another target."""

    def cancel(self, sequence_id: str) -> None: ...

    def step(self) -> None: ...

    def report(self, identity: ReplicaStatus, snapshot: bool) -> Report: ...

    def export(self, prompt: Prefix) -> SavedState | None:
        """KV state for another target. An engine without a cache has none."""
        return None

    def use_drafter(self, client: DraftClient) -> None:
        """An engine that does not speculate ignores it."""
        return


def refusal(request: Sequence, limits: Limits) -> str | None:
    """Why this sequence must not reach llama.cpp, if so: a guard behind the ingress's checks."""
    length = len(request.prompt) + len(request.output)
    if not request.prompt:
        return "the prompt is empty"
    if length > limits.ctx_size:
        return f"{length} tokens do not fit in a context of {limits.ctx_size}"
    ids = [*request.prompt, *request.output, *request.prediction, *request.sampling.logit_bias]
    if min(ids) < 0 or max(ids) >= limits.vocabulary_size:
        return f"a token id is outside the vocabulary of {limits.vocabulary_size}"
    return None
