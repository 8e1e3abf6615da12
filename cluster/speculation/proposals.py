"""What speculation keeps for one sequence: each drafter's proposal, and which is the better."""

from typing import NamedTuple

from caravan.cluster.backend import Branch
from caravan.cluster.messages import Origin
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.acceptance import Acceptance, Proposal, Rate, probability_bin
from caravan.cluster.speculation.lookup import Lookup, OutputStore
from caravan.cluster.speculation.messages import SequenceDraft

# After a shorter match, the later tokens of a copy are too unlikely to be worth weighing.
_LONG_MATCH_TOKENS = 3
_SHORT_COPY_TOKENS = 7
_OWN_MEMORY_TRIES = 24.0


class Draft(NamedTuple):
    """The guesses that one step verifies for one sequence."""

    tokens: list[int]
    origin: Origin = Origin.TARGET
    branches: tuple[Branch, ...] = ()


NO_DRAFT = Draft([])


class Proposals:
    def __init__(self, sequence: SequenceState, acceptance: Acceptance, store: OutputStore) -> None:
        self.sequence = sequence
        self.acceptance = acceptance
        self.lookup = Lookup(sequence.salt, sequence.request.prediction, store)
        self.own = Rate(acceptance.model.chance, _OWN_MEMORY_TRIES)
        self.copied = self.drafted = Proposal(Origin.LOOKUP, 0, [], [])
        self.asked_at = 0
        self.assumed: list[int] = []

    def refresh(self, depth: int) -> None:
        tokens = self.sequence.tokens
        self.copied.catch_up(tokens)
        self.drafted.catch_up(tokens)
        found = self.lookup.find(tokens)
        if found and found.matched_tokens < _LONG_MATCH_TOKENS and not found.resumed:
            depth = min(depth, _SHORT_COPY_TOKENS)
        copied = found.continuation(depth) if found else []
        rates = self.acceptance.copied(found, len(copied)) if found else []
        self.copied = Proposal(Origin.LOOKUP, len(tokens), copied, rates)

    def receive(self, drafted: SequenceDraft, vocabulary_size: int) -> None:
        tokens, rates = self.sequence.tokens, self.acceptance
        start = self.asked_at + len(self.assumed)
        if len(tokens) < start or tokens[self.asked_at : start] != self.assumed:
            return
        if drafted.answered and not drafted.guesses:
            rates.model.record(False)
        last = vocabulary_size - 1  # a draft model's vocabulary may be padded further
        self.drafted = Proposal(
            Origin.DRAFT,
            start,
            [min(token, last) for token, _ in drafted.guesses],
            [rates.drafted[probability_bin(p)] for _, p in drafted.guesses],
            [(min(t, last), rates.runner_up[probability_bin(p)]) for t, p in drafted.runners_up],
            totals=(rates.model, self.own),
        )
        self.drafted.catch_up(tokens)

    def expectation(self) -> float:
        """An optimistic estimate of the chance that the next drafted token is accepted."""
        shared = self.acceptance.model
        self.own.prior = shared.chance
        self.own.fade(0.98)
        return min(0.98, (self.own.chance + shared.chance) / 2 + shared.standard_error)

    def best(self, depth: int) -> tuple[Proposal, list[float]]:
        """The better drafter's guesses and their chances, as far as they can be of use."""
        depth = min(depth, self.sequence.room - 1)
        copied = self._chances(self.copied, depth)
        if self.drafted.tokens:
            drafted = self._chances(self.drafted, depth)
            if sum(drafted) >= sum(copied):
                return self.drafted, drafted
        return self.copied, copied

    def _chances(self, proposal: Proposal, depth: int) -> list[float]:
        if self.sequence.grammar is not None and proposal.tokens:
            depth = self.sequence.grammar.accepts(proposal.tokens[:depth])
        return proposal.chances(depth)
