"""Probabilities under the model's own distribution."""

import math

import numpy as np

from caravan.cluster.arrays import Logits
from caravan.cluster.messages import Logprob
from caravan.cluster.sampling.row import Row

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_NEGLIGIBLE_NATS = 10.0


def logprob(logits: Logits, token: int, alternatives: int) -> Logprob:
    row = Row(logits)
    total = row.top + math.log(np.exp(logits - row.top).sum(dtype=np.float64))

    def of(candidate: int) -> float:
        return max(_IMPOSSIBLE, float(logits[candidate]) - total)

    return Logprob(of(token), [(t, of(t)) for t in row.largest(alternatives).tolist()])


def confidence(logits: Logits, token: int) -> float:
    """The token's probability, leaving out the far tail: enough for a drafter, and cheap."""
    top = logits.max()
    near = logits[logits >= top - _NEGLIGIBLE_NATS]
    return float(np.exp(logits[token] - top) / np.exp(near - top).sum())
