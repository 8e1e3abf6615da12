"""A row of logits that is read once, for the maximum of each block, and then only where needed."""

import math

import numpy as np

from caravan.cluster.backend import Floats, Ints, Logits
from caravan.cluster.messages import Logprob
from caravan.cluster.sampling.noise import BLOCK_BITS, NOISE_BLOCK_TOKENS, blocks_of


class Row:
    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self.maxima: Logits = np.maximum.reduceat(logits, blocks_of(len(logits))[0])
        start = int(self.maxima.argmax()) << BLOCK_BITS
        self.best = start + int(logits[start : start + NOISE_BLOCK_TOKENS].argmax())
        self.top = float(logits[self.best])
        self._whole = len(logits) >> BLOCK_BITS  # the last block may be short
        self._blocks = logits[: self._whole << BLOCK_BITS].reshape(-1, NOISE_BLOCK_TOKENS)

    def at_least(self, floor: float | Floats) -> Ints:
        """The tokens that reach one floor, or that of their block, in order."""
        floors = np.empty(len(self.maxima), np.float32)
        floors[:] = floor
        blocks = (self.maxima >= floors).nonzero()[0]
        short = len(blocks) and blocks[-1] == self._whole
        if short:
            blocks = blocks[:-1]
        places = (self._blocks.take(blocks, 0) >= floors[blocks, None]).ravel().nonzero()[0]
        tokens: Ints = blocks[places >> BLOCK_BITS] << BLOCK_BITS | places & NOISE_BLOCK_TOKENS - 1
        if short:
            rest = (self.logits[self._blocks.size :] >= floors[-1]).nonzero()[0]
            return np.concatenate((tokens, rest + self._blocks.size))
        return tokens

    def largest(self, count: int) -> Ints:
        """The ids of the `count` largest logits, largest first."""
        # Each block's maximum is another token, so the count-th of them is a safe floor.
        bounds = self.maxima if 2 * count <= len(self.maxima) else self.logits
        rank = min(max(count, 1), len(bounds))
        tokens = self.at_least(np.partition(bounds, -rank)[-rank])
        return tokens[(-self.logits[tokens]).argsort(kind="stable")[:count]]


def weights(logits: Logits, top: float, temperature: float) -> Logits:
    """Probabilities, scaled so that the logit `top` has 1."""
    scaled = logits - top
    if temperature != 1.0:
        scaled *= 1 / temperature
    np.exp(scaled, out=scaled)
    return scaled


_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_NEGLIGIBLE_NATS = 10.0


def logprob(logits: Logits, token: int, alternatives: int) -> Logprob:
    """Under the model's own distribution."""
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
