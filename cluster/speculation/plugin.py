"""Drafters of your own: the interface, and what answers a target from one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle, islice
from operator import index

from caravan.cluster.backend import Clock
from caravan.cluster.speculation.messages import DraftReply, DraftRequest, SequenceDraft


class DraftModel(ABC):
    """Guesses how a sequence goes on. A wrong guess costs time, and has no say in the sample."""

    @abstractmethod
    def draft_tokens(self, prefix: Sequence[int], gamma: int) -> list[tuple[int, float]]:
        """Up to `gamma` tokens to follow `prefix`, each with the drafter's probability for it."""


class SimpleDraftModel(DraftModel):
    """Always proposes the same tokens, cycling through them when gamma is larger."""

    def __init__(self, tokens: Sequence[int], probability: float) -> None:
        if not 0.0 <= probability <= 1.0:
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        self.tokens = list(tokens)
        self.probability = probability

    def draft_tokens(self, prefix: Sequence[int], gamma: int) -> list[tuple[int, float]]:
        if gamma < 0:
            raise ValueError(f"gamma must not be negative, not {gamma}")
        return [(token, self.probability) for token in islice(cycle(self.tokens), gamma)]

    def __repr__(self) -> str:
        return f"SimpleDraftModel({self.tokens}, {self.probability})"


class PluginDrafter:
    """Answers one target's draft requests from a user's DraftModel, trusting nothing it returns."""

    def __init__(self, model: DraftModel, clock_ms: Clock) -> None:
        self._model = model
        self._clock_ms = clock_ms
        self._tokens: dict[str, list[int]] = {}
        self._token_ms = 0.0

    def draft(self, request: DraftRequest) -> DraftReply:
        started_ms = self._clock_ms()
        for sequence_id in request.finished:
            self._tokens.pop(sequence_id, None)
        for item in request.items:
            self._tokens.setdefault(item.id, [])[item.start :] = item.tokens
        gamma = sum(floor < 1.0 for floor in request.min_acceptance_by_depth)
        drafts = []
        for item in request.items:
            guesses = self._model.draft_tokens(self._tokens[item.id].copy(), gamma)[:gamma]
            # max() takes its first argument over a NaN.
            checked = [(max(0, index(t)), min(1.0, max(0.0, float(p)))) for t, p in guesses]
            drafts.append(SequenceDraft(item.id, checked))
        busy_ms = self._clock_ms() - started_ms
        if not (guessed := sum(len(drafted.guesses) for drafted in drafts)):
            return DraftReply(drafts, 0.0, self._token_ms, 0.0)  # its time goes to the round trip
        self._token_ms += 0.2 * (busy_ms / guessed - self._token_ms)
        return DraftReply(drafts, busy_ms, self._token_ms, 0.0)
