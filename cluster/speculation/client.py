"""A target's end of the calls to its drafter. A late or dead drafter means a plain step."""

from collections.abc import Callable
from typing import Protocol

from caravan.cluster.backend import Clock
from caravan.cluster.media import text_tokens
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.controller import DraftCosts
from caravan.cluster.speculation.messages import (
    MAX_INLINE_CATCH_UP_TOKENS,
    DraftItem,
    DraftReply,
    DraftRequest,
    SequenceDraft,
    SequenceStart,
)

_DEADLINE_FACTOR = 3.0
_DEADLINE_SLACK_MS = 100.0
_RETRY_MS = 1000.0
_REFUSAL_MS = 10_000.0
_MAX_BACKOFF_RATIO = 64  # after a late reply, as a multiple of the time spent waiting for it
_ROUND_TRIP_MS = 2.0
_LONGEST_TRUST_STEPS = 1000
_ASSUMED_COST_RATIO = 0.1  # a draft model's time over the target's, until it reports its own


class DrafterError(Exception):
    """The drafter is gone or has failed."""


# Waits up to so many milliseconds. Returns None if the reply is not in, or raises DrafterError.
PendingReply = Callable[[float], DraftReply | None]


class DrafterLink(Protocol):
    @property
    def shares_device(self) -> bool:
        """Whether drafting takes from the target's own arithmetic."""

    def send(self, request: DraftRequest) -> PendingReply: ...


class DraftClient:
    """At most one call is out at a time."""

    def __init__(self, target: str, link: DrafterLink, clock_ms: Clock) -> None:
        self.link = link
        self._target = target
        self._clock_ms = clock_ms
        self._known: dict[str, int] = {}  # how many of a sequence's own tokens the drafter has
        self._backlog: dict[str, int] = {}
        self._refused_ms: dict[str, float] = {}
        self._finished: list[str] = []
        self._call: PendingReply | None = None
        self._sent_ms = self._due_ms = self._retry_ms = 0.0
        self._measured = DraftCosts(_ROUND_TRIP_MS, 0.0, 0.0)
        self._replies = self._backoff = 0
        self._trust = 0.0  # the weight of measured costs, where they are worse than the assumed

    @property
    def free(self) -> bool:
        return self._call is None and self._clock_ms() >= self._retry_ms

    def costs(self, target_step_ms: float, target_token_ms: float) -> DraftCosts:
        guess = DraftCosts(
            _ROUND_TRIP_MS,
            _ASSUMED_COST_RATIO * target_step_ms,
            _ASSUMED_COST_RATIO * target_token_ms,
        )
        if not self._replies:
            return guess
        pairs = zip(self._measured, guess, strict=True)
        return DraftCosts(
            *(min(ms, assumed + self._trust * (ms - assumed)) for ms, assumed in pairs)
        )

    def tokens_read_in(self, time_ms: float) -> int:
        """How much of a backlog to ask for. Until the drafter has said how quick it is, little."""
        affordable = int(time_ms / max(self._measured.token_ms, 1e-3)) if self._replies else 0
        return max(2 * MAX_INLINE_CATCH_UP_TOKENS, affordable)

    def takes(self, sequence: SequenceState) -> bool:
        refused_ms = self._refused_ms.get(sequence.request.id)
        return refused_ms is None or self._clock_ms() > refused_ms + _REFUSAL_MS

    def backlog_tokens(self, sequence: SequenceState) -> int:
        """What the drafter has yet to read. It has probably cached what the target had."""
        key = sequence.request.id
        known = self._known.get(key, sequence.cached_tokens or 0)
        unread = len(sequence.tokens) - known - sequence.spans.cells_after(known)
        return unread + self._backlog.get(key, 0)

    def item(self, sequence: SequenceState, assumed: list[int]) -> DraftItem:
        """A drafter reads the text alone, without the cells of images and sounds."""
        key = sequence.request.id
        known, skipped = self._known.get(key, 0), sequence.spans.cells
        self._known[key] = len(sequence.tokens)
        if known:
            tokens = sequence.tokens[known:] + assumed
            return DraftItem(key, known - skipped, tokens, None, len(assumed))
        prompt_tokens = sequence.prompt_tokens - skipped
        start_info = SequenceStart(sequence.sampling, sequence.salt, prompt_tokens, skipped)
        tokens = text_tokens(sequence.tokens) if skipped else sequence.tokens
        return DraftItem(key, 0, tokens + assumed, start_info, len(assumed))

    def send(self, request: DraftRequest, expected_ms: float | None = None) -> None:
        """Without `expected_ms`, nobody will wait for the reply."""
        request.target, request.finished, self._finished = self._target, self._finished, []
        self._sent_ms = self._due_ms = self._clock_ms()
        if expected_ms is not None:
            self._due_ms += _DEADLINE_FACTOR * expected_ms + _DEADLINE_SLACK_MS
        self._call = self.link.send(request)

    def collect(self, at_once: bool = False) -> list[SequenceDraft]:
        """Wait for the reply until its deadline, and after that only look.

        `at_once` says that nothing has happened since `send`, so the wait is the drafter's doing.
        """
        if self._call is None:
            # Times measured at a bad moment must not put speculation off for good.
            self._trust *= 1 - 1 / min(_LONGEST_TRUST_STEPS, 10 * (1 + self._replies))
            return []
        try:
            reply = self._call(max(0.0, self._due_ms - self._clock_ms()))
        except DrafterError:
            self._call, self._retry_ms = None, self._clock_ms() + _RETRY_MS
            return []
        round_trip_ms = self._measured.round_trip_ms
        if at_once:
            idle_ms = self._clock_ms() - self._sent_ms - (reply.busy_ms if reply else 0.0)
            round_trip_ms += 0.1 * (idle_ms - round_trip_ms)
            self._measured = self._measured._replace(round_trip_ms=round_trip_ms)
            # One late reply may be a hiccup. Each further one in a row backs off for longer.
            waited_ms = self._clock_ms() - self._sent_ms
            self._retry_ms = self._clock_ms() + (0.0 if reply else self._backoff * waited_ms)
            self._backoff = 0 if reply else min(8 * (self._backoff + 1), _MAX_BACKOFF_RATIO)
        if reply is None:
            return []
        self._call = None
        if not all(drafted.lost for drafted in reply.drafts):
            self._measured = DraftCosts(round_trip_ms, reply.step_ms, reply.token_ms)
            self._replies, self._trust = self._replies + 1, 1.0
        drafts = [drafted for drafted in reply.drafts if drafted.id in self._known]
        for drafted in drafts:
            self._backlog[drafted.id] = drafted.backlog_tokens
            if drafted.refused:
                self._refused_ms[drafted.id] = self._clock_ms()
            if drafted.lost:
                del self._known[drafted.id], self._backlog[drafted.id]
        return drafts

    def forget(self, sequence_id: str) -> None:
        self._backlog.pop(sequence_id, None)
        self._refused_ms.pop(sequence_id, None)
        if self._known.pop(sequence_id, None) is not None:
            self._finished.append(sequence_id)

    def flush(self) -> None:
        """Tell the drafter what has finished, when no draft request will."""
        if self._finished and self.free:
            self.send(DraftRequest("", [], [], [], [], 0))
