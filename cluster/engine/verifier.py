"""Verification by coupling: a drafted token is kept exactly when the target samples it too.

Drafts only decide how many rows of logits a step has. They never enter the choice of a token, so
the output is the same whatever the drafter does.
"""

from typing import NamedTuple

from caravan.cluster.backend import Branch, Logits
from caravan.cluster.engine.next_token import (
    append_forced,
    append_token,
    choose_token,
    forced_tokens,
)
from caravan.cluster.messages import Origin
from caravan.cluster.sequence import SequenceState
from caravan.cluster.speculation.proposals import Draft


class Verdict(NamedTuple):
    accepted: int  # of the draft's tokens
    branch: int | None  # the branch that came after them, if any


NOTHING_KEPT = Verdict(0, None)


def verify(
    sequence: SequenceState, rows: Logits, draft: Draft, end_tokens: frozenset[int]
) -> Verdict:
    """Extend the sequence from its rows: one, one for each drafted token, one for each branch."""
    if not (draft.tokens or draft.branches or sequence.grammar or sequence.finish):
        append_token(sequence, choose_token(sequence, rows[0]), Origin.TARGET, end_tokens)
        return NOTHING_KEPT
    accepted, branch = 0, None
    forced: list[int] = []
    row: int | None = 0
    while row is not None and not sequence.finish:
        origin = Origin.GRAMMAR if forced else Origin.TARGET
        token = forced.pop(0) if forced else choose_token(sequence, rows[row])
        row = None
        if branch is None:
            if draft.tokens[accepted : accepted + 1] == [token]:
                row = accepted = accepted + 1
            elif (guess := Branch(len(sequence.tokens), token)) in draft.branches:
                branch = draft.branches.index(guess)
                row = len(draft.tokens) + 1 + branch
        if row is not None and origin is Origin.TARGET:
            origin = draft.origin
        append_token(sequence, token, origin, end_tokens)
        forced = forced or forced_tokens(sequence)
    append_forced(sequence, forced, end_tokens)
    guesses = len(draft.tokens) + len(draft.branches)
    sequence.rejected_tokens += max(0, guesses - accepted - (branch is not None))
    return Verdict(accepted, branch)
