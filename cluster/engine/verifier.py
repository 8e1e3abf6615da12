"""Verification by coupling: a drafted token is kept exactly when the target samples it too.

Drafts only decide how many rows of logits a step has. They never enter the choice of a token, so
the output is the same whatever the drafter does.
"""

import math
from itertools import takewhile
from typing import NamedTuple

from caravan.cluster.arrays import Logits
from caravan.cluster.batch import Branch
from caravan.cluster.messages import Origin
from caravan.cluster.sampling.logprobs import logprob
from caravan.cluster.sampling.penalties import adjust
from caravan.cluster.sampling.sampler import sample
from caravan.cluster.sequence import Live


class Draft(NamedTuple):
    """The guesses that one step verifies for one sequence."""

    tokens: list[int]
    origin: Origin = Origin.TARGET
    branches: tuple[Branch, ...] = ()


NO_DRAFT = Draft([])


class Verdict(NamedTuple):
    accepted: int  # of the draft's tokens
    branch: int | None  # the branch that came after them, if any


NOTHING_KEPT = Verdict(0, None)


def verify(sequence: Live, rows: Logits, draft: Draft, end_tokens: frozenset[int]) -> Verdict:
    """Extend the sequence from its rows: one, one for each drafted token, one for each branch."""
    if not (draft.tokens or draft.branches or sequence.grammar or sequence.finish):
        _append(sequence, _choose(sequence, rows[0]), Origin.TARGET, end_tokens)
        return NOTHING_KEPT
    accepted, branch = 0, None
    forced: list[int] = []
    row: int | None = 0
    while row is not None and not sequence.finish:
        origin = Origin.GRAMMAR if forced else Origin.TARGET
        token = forced.pop(0) if forced else _choose(sequence, rows[row])
        row = None
        if branch is None:
            if draft.tokens[accepted : accepted + 1] == [token]:
                row = accepted = accepted + 1
            elif (guess := Branch(len(sequence.tokens), token)) in draft.branches:
                branch = draft.branches.index(guess)
                row = len(draft.tokens) + 1 + branch
        if row is not None and origin is Origin.TARGET:
            origin = draft.origin
        _append(sequence, token, origin, end_tokens)
        forced = forced or _forced(sequence)
    _append_forced(sequence, forced, end_tokens)
    guesses = len(draft.tokens) + len(draft.branches)
    sequence.rejected_tokens += max(0, guesses - accepted - (branch is not None))
    return Verdict(accepted, branch)


def take_forced(sequence: Live, end_tokens: frozenset[int]) -> None:
    """Append what the grammar forces before anything has been sampled."""
    if sequence.grammar is not None and sequence.grammar.done:
        sequence.finish = "stop"
    elif sequence.room > 0:
        _append_forced(sequence, _forced(sequence), end_tokens)


def _choose(sequence: Live, logits: Logits) -> int:
    alternatives = sequence.request.logprobs
    shaped = logits if alternatives is None else logits.copy()
    adjust(shaped, sequence.sampling, sequence.tokens, sequence.prompt_tokens)
    if sequence.grammar is not None:
        sequence.grammar.mask(shaped)
    token = sample(shaped, sequence.sampling, len(sequence.tokens))
    if alternatives is not None:
        sequence.logprobs.append(logprob(logits, token, alternatives))
    return token


def _forced(sequence: Live) -> list[int]:
    request = sequence.request
    needs_every_row = request.logprobs is not None or request.prompt_logprobs
    if sequence.grammar is None or sequence.finish or needs_every_row:
        return []
    bias = sequence.sampling.logit_bias
    return list(takewhile(lambda token: bias.get(token) != -math.inf, sequence.grammar.forced()))


def _append_forced(sequence: Live, forced: list[int], end_tokens: frozenset[int]) -> None:
    while forced and not sequence.finish:
        _append(sequence, forced.pop(0), Origin.GRAMMAR, end_tokens)
        forced = forced or _forced(sequence)


def _append(sequence: Live, token: int, origin: Origin, end_tokens: frozenset[int]) -> None:
    sequence.tokens.append(token)
    sequence.origins.append(origin)
    if token in end_tokens:
        sequence.finish = "stop"
        return
    if sequence.grammar is not None:
        sequence.grammar.advance(token)
        if sequence.grammar.done:
            sequence.finish = "stop"
            return
    if sequence.room <= 0:
        sequence.finish = "length"
