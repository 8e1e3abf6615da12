"""A target's side of the talk with its drafter. A late or dead drafter means a plain step."""

from collections.abc import Callable
from typing import Protocol

from caravan.cluster.sequence import Live
from caravan.cluster.speculation.controller import DraftCosts
from caravan.cluster.speculation.messages import (
    RIDING_TOKENS,
    Drafted,
    DraftItem,
    DraftReply,
    DraftRequest,
    Opening,
)

_DEADLINE_FACTOR = 3.0
_DEADLINE_SLACK_MS = 100.0
_RETRY_MS = 1000.0
_REFUSAL_MS = 10_000.0
_LONGEST_REST = 64  # times the wait that was lost
_ROUND_TRIP_MS = 2.0
_LONGEST_TRUST_STEPS = 1000
_FIRST_GUESS = 0.1  # a draft model's time as a part of the target's, until it reports its own


class DrafterError(Exception):
    """The drafter is gone or has failed."""


# Waits up to so many milliseconds. Returns None if the reply is not in, or raises DrafterError.
Call = Callable[[float], DraftReply | None]


class Link(Protocol):
    @property
    def shares_device(self) -> bool:
        """Whether drafting takes from the target's own arithmetic."""

    def send(self, request: DraftRequest) -> Call: ...


class DraftClient:
    """At most one call is out at a time."""

    def __init__(self, target: str, link: Link, clock_ms: Callable[[], float]) -> None:
        self.link = link
        self._target = target
        self._clock_ms = clock_ms
        self._known: dict[str, int] = {}  # how many of a sequence's own tokens the drafter has
        self._backlog: dict[str, int] = {}
        self._refused_ms: dict[str, float] = {}
        self._finished: list[str] = []
        self._call: Call | None = None
        self._sent_ms = self._due_ms = self._retry_ms = 0.0
        self._measured = DraftCosts(_ROUND_TRIP_MS, 0.0, 0.0)
        self._replies = self._rest = 0
        self._trust = 0.0  # in what was measured, where it is worse than our first guess

    @property
    def free(self) -> bool:
        return self._call is None and self._clock_ms() >= self._retry_ms

    def costs(self, target_step_ms: float, target_token_ms: float) -> DraftCosts:
        guess = DraftCosts(
            _ROUND_TRIP_MS, _FIRST_GUESS * target_step_ms, _FIRST_GUESS * target_token_ms
        )
        if not self._replies:
            return guess
        pairs = zip(self._measured, guess, strict=True)
        return DraftCosts(*(min(ms, hope + self._trust * (ms - hope)) for ms, hope in pairs))

    def tokens_read_in(self, time_ms: float) -> int:
        """How much of a backlog to ask for. Until the drafter has said how quick it is, little."""
        if not self._replies:
            return 2 * RIDING_TOKENS
        return max(2 * RIDING_TOKENS, int(time_ms / max(self._measured.token_ms, 1e-3)))

    def takes(self, sequence: Live) -> bool:
        refused_ms = self._refused_ms.get(sequence.request.id)
        return refused_ms is None or self._clock_ms() > refused_ms + _REFUSAL_MS

    def backlog_tokens(self, sequence: Live) -> int:
        """What the drafter has yet to read. It has probably cached what the target had."""
        key = sequence.request.id
        known = self._known.get(key, sequence.cached_tokens or 0)
        return len(sequence.tokens) - known + self._backlog.get(key, 0)

    def item(self, sequence: Live, assumed: list[int]) -> DraftItem:
        key = sequence.request.id
        start = self._known.get(key, 0)
        self._known[key] = len(sequence.tokens)
        opening = None
        if not start:
            opening = Opening(sequence.sampling, sequence.salt, sequence.prompt_tokens)
        return DraftItem(key, start, sequence.tokens[start:] + assumed, opening)

    def send(
        self,
        items: list[DraftItem],
        floors: list[float],
        chances: list[float],
        prefill_tokens: int,
        runners_up: bool,
        expected_ms: float | None,
    ) -> None:
        """Without `expected_ms`, nobody will wait for the reply."""
        finished, self._finished = self._finished, []
        self._sent_ms = self._due_ms = self._clock_ms()
        if expected_ms is not None:
            self._due_ms += _DEADLINE_FACTOR * expected_ms + _DEADLINE_SLACK_MS
        self._call = self.link.send(
            DraftRequest(self._target, items, finished, floors, chances, prefill_tokens, runners_up)
        )

    def collect(self, at_once: bool = False) -> list[Drafted]:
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
            # One late reply may be a hiccup. Each further one in a row earns a longer rest.
            waited_ms = self._clock_ms() - self._sent_ms
            self._retry_ms = self._clock_ms() + (0.0 if reply else self._rest * waited_ms)
            self._rest = 0 if reply else min(8 * (self._rest + 1), _LONGEST_REST)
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
            self.send([], [], [], 0, False, None)
