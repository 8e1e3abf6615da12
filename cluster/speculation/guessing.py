"""What every drafter that has logits does with them."""

import math

import numpy as np

from caravan.cluster.backend import Logits
from caravan.cluster.sampling.history import TokenMirror
from caravan.cluster.sampling.row import confidence
from caravan.cluster.sampling.sampler import adjust, hold_back_end, sample
from caravan.cluster.speculation.acceptance import probability_bin
from caravan.cluster.speculation.messages import DraftRequest, SequenceDraft, SequenceStart


def goes_on(request: DraftRequest, drafts: list[SequenceDraft], depth: int) -> bool:
    """Whether the guesses so far are likely enough for one more to be wanted."""
    if depth >= len(request.min_acceptance_by_depth) or not drafts:
        return False
    total = sum(
        math.prod(request.chances[probability_bin(p)] for _, p in drafted.guesses)
        for drafted in drafts
    )
    return total >= request.min_acceptance_by_depth[depth] * len(drafts)


def guess(
    row: Logits,
    start: SequenceStart,
    tokens: list[int],
    mirror: TokenMirror,
    drafted: SequenceDraft,
    runner_up: bool,
) -> bool:
    """Sample as the target will, noise and all, and add the token to `tokens` and `drafted`."""
    settings, position = start.sampling, len(tokens) + start.skipped_tokens
    if settings.logit_bias.tokens.max(initial=0) >= len(row):
        return False
    late = adjust(row, settings, mirror.history(tokens, settings), start.prompt_tokens)
    hold_back_end(row, settings, len(tokens) - start.prompt_tokens)
    try:
        token = sample(row, settings, position, late)
        probability = confidence(row, token)
        if runner_up:
            row[token] = -np.inf
            second = sample(row, settings, position, late)
            drafted.runners_up.append((second, (1 - probability) * confidence(row, second)))
    except ValueError:
        return False
    drafted.guesses.append((token, probability))
    tokens.append(token)
    return True
