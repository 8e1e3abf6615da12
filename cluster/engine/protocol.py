"""What a target actor needs of its engine, whether that generates or embeds."""

from collections.abc import Callable
from typing import Protocol

from caravan.cluster.backend import Grammar, Limits
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.media import ChunkEmbedding, MediaSpans, text_tokens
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

    def supply(self, sequence_id: str, embeddings: list[ChunkEmbedding]) -> None:
        """What a sequence has asked for with `Progress.wants_media`."""
        return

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
    if request.media:
        return _media_refusal(request) or _outside(
            limits, text_tokens(request.prompt), request.output
        )
    return _outside(limits, request.prompt, request.output)


def _media_refusal(request: Sequence) -> str | None:
    if request.prompt_logprobs:
        return "a prompt with an image or a sound has no logprobs"
    try:
        MediaSpans(request.prompt, request.media)
    except ValueError as error:
        return str(error)
    return None


def chunk_refusal(settings: Sequence, limits: Limits) -> str | None:
    """Why this target cannot read one of the request's images or sounds, as no other could."""
    if settings.media and not limits.embedding_width:
        return "this model takes no images or sounds"
    cells = max((chunk.cells for chunk in settings.media if not chunk.causal), default=0)
    if cells > limits.noncausal_tokens:
        return (
            f"Could not process image: it has {cells} tokens that this model reads at once, "
            f"and n_ubatch is {limits.noncausal_tokens}: raise that, or lower image_max_tokens"
        )
    return None


def settings_refusal(settings: Sequence, limits: Limits) -> str | None:
    """The same for what a request's sequences share."""
    if limits.vocabulary and settings.vocabulary not in ("", limits.vocabulary):
        return "the model's file was replaced by one with another vocabulary; restart Caravan"
    if any(adapter.fingerprint not in limits.adapters for adapter in settings.adapters):
        return "this request's adapter was removed, or its file was replaced"
    biased = settings.sampling.logit_bias.tokens.tolist()
    return chunk_refusal(settings, limits) or _outside(limits, settings.prediction, biased)


def _outside(limits: Limits, *texts: list[int]) -> str | None:
    if any(min(ids) < 0 or max(ids) >= limits.vocabulary_size for ids in texts if ids):
        return f"a token id is outside the vocabulary of {limits.vocabulary_size}"
    return None


def failure(request: Sequence, cause: str, *, bad_request: bool = False) -> Progress:
    return Progress(
        request.id, request.attempt, finish="error", error=cause, bad_request=bad_request
    )
