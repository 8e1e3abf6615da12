"""Logit bias and penalties. They follow from a sequence's tokens, so any replica can redo them."""

import numpy as np

from caravan.cluster.arrays import Logits
from caravan.cluster.messages import Sampling


def adjust(logits: Logits, settings: Sampling, tokens: list[int], prompt_tokens: int) -> None:
    """Apply bias, then penalties, in place. `tokens` is the prompt and the output so far."""
    if settings.logit_bias:
        logits[list(settings.logit_bias)] += np.fromiter(settings.logit_bias.values(), np.float32)
    if settings.repeat_penalty != 1.0 and settings.repeat_last_n != 0:
        recent = tokens if settings.repeat_last_n < 0 else tokens[-settings.repeat_last_n :]
        seen = np.array(recent, np.int64)
        values = logits[seen]
        penalty = np.float32(settings.repeat_penalty)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (settings.presence_penalty or settings.frequency_penalty) and len(tokens) > prompt_tokens:
        used, counts = np.unique(tokens[prompt_tokens:], return_counts=True)
        logits[used] -= settings.presence_penalty + settings.frequency_penalty * counts
