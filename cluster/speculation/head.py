"""A model's own MTP head as a target's drafter. It runs on the engine's thread."""

from collections.abc import Mapping

import numpy as np

from caravan.cluster.backend import Clock, Head, Limits
from caravan.cluster.costs import BatchShape, CostCurve
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.client import DraftClient, PendingReply
from caravan.cluster.speculation.guessing import goes_on, guess
from caravan.cluster.speculation.messages import (
    DraftReply,
    DraftRequest,
    SequenceDraft,
    SequenceStart,
)

_PRICED_SEQUENCES = np.array([1, 9])


class HeadClient(DraftClient):
    def __init__(
        self, head: Head, sequences: Mapping[str, SequenceState], limits: Limits, clock_ms: Clock
    ) -> None:
        super().__init__("", _HeadLink(head, sequences, limits, clock_ms), clock_ms)

    def takes(self, sequence: SequenceState) -> bool:
        """It needs the hidden state of the token before the last."""
        return sequence.pending == 1

    def backlog_tokens(self, sequence: SequenceState) -> int:
        """It reads whatever the model reads."""
        return 0


class _HeadLink:
    shares_device = True

    def __init__(
        self, head: Head, sequences: Mapping[str, SequenceState], limits: Limits, clock_ms: Clock
    ) -> None:
        self._head, self._sequences, self._clock_ms = head, sequences, clock_ms
        self._end_tokens = limits.end_tokens
        self._costs = CostCurve()

    def send(self, request: DraftRequest) -> PendingReply:
        started_ms = self._clock_ms()
        drafts = active = [SequenceDraft(item.id, []) for item in request.items]
        depth = 0
        while depth < self._head.most_tokens and goes_on(request, active, depth):
            active = self._step(active)
            depth += 1
        self._head.reset()
        for drafted in drafts:
            sequence = self._sequences[drafted.id]
            del sequence.tokens[len(sequence.tokens) - len(drafted.guesses) :]
            sequence.mirror.rewind(len(sequence.tokens))
        one, many = self._costs.predict_ms(BatchShape(_PRICED_SEQUENCES, _PRICED_SEQUENCES))
        token_ms = max(0.0, (many - one) / np.ptp(_PRICED_SEQUENCES))
        reply = DraftReply(drafts, self._clock_ms() - started_ms, float(one), float(token_ms))
        return lambda _timeout_ms: reply

    def _step(self, drafts: list[SequenceDraft]) -> list[SequenceDraft]:
        """Adds a guess to each sequence's own tokens. Returns those for which more can follow."""
        started_ms, going = self._clock_ms(), []
        sequences = [self._sequences[drafted.id] for drafted in drafts]
        rows = self._head.decode({s.slot.seq_id: s.tokens[-1] for s in sequences if s.slot})
        for sequence, drafted, row in zip(sequences, drafts, rows, strict=True):
            start = SequenceStart(sequence.sampling, sequence.salt, sequence.prompt_tokens)
            guessed = guess(row, start, sequence.tokens, sequence.mirror, drafted, runner_up=False)
            if guessed and sequence.tokens[-1] not in self._end_tokens:
                going.append(drafted)
        self._costs.observe(BatchShape(len(drafts), len(drafts)), self._clock_ms() - started_ms)
        return going
