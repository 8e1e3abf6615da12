"""Verification by coupling: a drafted token is kept exactly when the target samples it too.

Drafts only decide how many rows of logits a step has. They never enter the choice of a token, so
the output is the same whatever the drafter does.
"""

from collections.abc import Generator
from typing import NamedTuple

from caravan.cluster.backend import BatchSampler, Branch, Draw, Logits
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
    decoded: list[tuple[SequenceState, Logits, Draft]],
    end_tokens: frozenset[int],
    sampler: BatchSampler | None,
) -> dict[SequenceState, Verdict]:
    """Extend each sequence from its rows: one, one for each drafted token, one for each branch.

    A row is needed only if the guess before it was right. So all first rows are sampled together,
    then the second rows that are needed, and so on. A sequence that cannot go on fails alone.
    """
    verdicts = {}
    unfinished = [(s, _verify_one(s, rows, draft, end_tokens)) for s, rows, draft in decoded]
    tokens: list[int | None] = [None] * len(unfinished)
    while unfinished:
        waiting, draws = [], []
        for (sequence, verifying), token in zip(unfinished, tokens, strict=True):
            try:
                draws.append(verifying.send(token))
                waiting.append((sequence, verifying))
            except StopIteration as end:
                verdicts[sequence] = end.value
            except ValueError as error:
                sequence.fail(str(error))
                verdicts[sequence] = NOTHING_KEPT
        unfinished = waiting
        tokens = sampler.sample(draws) if sampler and draws else [None] * len(draws)
    return verdicts


def _verify_one(
    sequence: SequenceState, rows: Logits, draft: Draft, end_tokens: frozenset[int]
) -> Generator[Draw, int | None, Verdict]:
    if not (draft.tokens or draft.branches or sequence.grammar or sequence.finish):
        token = yield from choose_token(sequence, rows[0])
        append_token(sequence, token, Origin.TARGET, end_tokens)
        return NOTHING_KEPT
    accepted, branch = 0, None
    forced: list[int] = []
    row: int | None = 0
    while row is not None and not sequence.finish:
        origin = Origin.GRAMMAR if forced else Origin.TARGET
        token = forced.pop(0) if forced else (yield from choose_token(sequence, rows[row]))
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
