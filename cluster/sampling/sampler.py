"""Temperature, filters and noise: the sample is argmax(logits / T + noise) over the survivors."""

import math

import numpy as np

from caravan.cluster.arrays import Ints, Logits
from caravan.cluster.messages import Sampling
from caravan.cluster.sampling.noise import BLOCK_TOKENS, Noise

# Below this, dividing float32 logits by the temperature only magnifies their rounding.
_GREEDY_BELOW = 1e-5


def is_greedy(settings: Sampling) -> bool:
    return settings.temperature < _GREEDY_BELOW or settings.top_k == 1


def sample(logits: Logits, settings: Sampling, position: int) -> int:
    """Choose the token that follows `position` others. The logits are only read."""
    best = int(logits.argmax())
    top = float(logits[best])
    if not math.isfinite(top):
        raise ValueError(
            "the settings leave no token to choose" if top < 0 else "the logits are not finite"
        )
    if is_greedy(settings):
        return best
    noise = Noise(settings.seed, position)
    tokens = _survivors(logits, top, settings)
    if tokens is None:
        tokens = _contenders(logits, best, settings.temperature, noise)
    if len(tokens) == 1:
        return int(tokens[0])
    scores = (logits[tokens].astype(np.float64) - top) / settings.temperature + noise.of(tokens)
    return int(tokens[scores.argmax()])


def largest(logits: Logits, count: int) -> Ints:
    """The ids of the `count` largest logits, largest first, without sorting the vocabulary."""
    groups = max(4 * count, 256)
    if count > 0 and 2 * groups <= len(logits):
        # Each group's maximum is another token, so the count-th of them is a safe threshold.
        maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
        tokens = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    else:
        tokens = np.arange(len(logits) if count else 0)
    return _by_logit(logits, tokens)[:count]


def _by_logit(logits: Logits, tokens: Ints) -> Ints:
    return tokens[np.argsort(-logits[tokens], kind="stable")]


def _weights(logits: Logits, top: float, temperature: float) -> Logits:
    weights = logits - np.float32(top)
    if temperature != 1.0:
        weights *= np.float32(1 / temperature)
    np.exp(weights, out=weights)
    return weights


def _survivors(logits: Logits, top: float, settings: Sampling) -> Ints | None:
    """Apply top-k, top-p and min-p in that order. None means every token."""
    tokens = None
    if 0 < settings.top_k < len(logits):
        tokens = largest(logits, settings.top_k)
        if settings.top_p < 1.0:
            mass = np.cumsum(_weights(logits[tokens], top, settings.temperature), dtype=np.float64)
            tokens = tokens[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
    elif settings.top_p < 1.0:
        tokens = _nucleus(logits, _weights(logits, top, settings.temperature), settings.top_p)
    if settings.min_p > 0.0:
        floor = np.float32(top + settings.temperature * math.log(settings.min_p))
        if tokens is None:
            return np.flatnonzero(logits >= floor)
        return tokens[logits[tokens] >= floor]
    return tokens


def _nucleus(logits: Logits, weights: Logits, top_p: float) -> Ints:
    wanted = top_p * float(weights.sum())
    for floor in (1e-3, 1e-5, 1e-8, 0.0):
        tokens = np.flatnonzero(weights > floor)
        if weights[tokens].sum() >= wanted:
            break
    tokens = _by_logit(logits, tokens)
    return tokens[: np.searchsorted(np.cumsum(weights[tokens], dtype=np.float64), wanted) + 1]


def _contenders(logits: Logits, best: int, temperature: float, noise: Noise) -> Ints:
    """The tokens that could still win if they had the most noise of their block."""
    blocks = len(logits) // BLOCK_TOKENS
    whole = blocks * BLOCK_TOKENS
    luckiest, peaks = noise.peaks(np.arange(blocks))
    peaks *= temperature
    reached = float(logits[best]) + temperature * float(noise.of(np.array([best]))[0])
    reached = float(np.max(logits[luckiest] + peaks, initial=reached))
    # One step down, so that rounding to float32 never shuts the winner out.
    floors = np.nextafter((reached - peaks).astype(np.float32), np.float32(-np.inf))
    within = np.flatnonzero(logits[:whole].reshape(blocks, BLOCK_TOKENS) >= floors[:, None])
    return np.concatenate((within, np.arange(whole, len(logits))))
