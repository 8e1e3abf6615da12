"""What a target actor needs of its engine, whether that generates or embeds."""

from collections.abc import Callable
from typing import Protocol

from caravan.cluster.backend import Grammar, Limits
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.messages import Progress, Sequence
from caravan.cluster.routing.messages import Report
from caravan.cluster.speculation.client import DraftClient
from caravan.cluster.status import ReplicaStatus

Emit = Callable[[list[Progress]], None]  # must not block


class TargetEngine(Protocol):
    @property
    def busy(self) -> bool: ...

    def add_group(
        self, requests: list[Sequence], grammar: Grammar | None, offered: SavedState | None
    ) -> None:
        """Sequences of one request, whose settings have passed `settings_refusal`.

        Each gets a copy of `grammar`. `offered` is KV state from another target.
        """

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
    if request.weights not in ("", limits.weights):
        return "the model's weights were replaced during this reply"
    return _outside(limits, request.prompt, request.output)


def settings_refusal(settings: Sequence, limits: Limits) -> str | None:
    """The same for what a request's sequences share."""
    if limits.vocabulary and settings.vocabulary not in ("", limits.vocabulary):
        return "the model's file was replaced by one with another vocabulary; restart Caravan"
    if any(adapter.fingerprint not in limits.adapters for adapter in settings.adapters):
        return "this request's adapter was removed, or its file was replaced"
    return _outside(limits, settings.prediction, settings.sampling.logit_bias.tokens.tolist())


def _outside(limits: Limits, *texts: list[int]) -> str | None:
    if any(min(ids) < 0 or max(ids) >= limits.vocabulary_size for ids in texts if ids):
        return f"a token id is outside the vocabulary of {limits.vocabulary_size}"
    return None


def failure(request: Sequence, cause: str, *, bad_request: bool = False) -> Progress:
    return Progress(
        request.id, request.attempt, finish="error", error=cause, bad_request=bad_request
    )
