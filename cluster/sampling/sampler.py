"""Bias and penalties, then the sample: argmax(logits / T + noise) over what the filters leave."""

import math

import numpy as np

from caravan.cluster.backend import Ints, Logits
from caravan.cluster.sampling.noise import Noise
from caravan.cluster.sampling.row import Row
from caravan.cluster.sampling.settings import Sampling

# Below this, dividing float32 logits by the temperature only magnifies their rounding.
_GREEDY_BELOW = 1e-5
_LOWEST = float(np.finfo(np.float32).min)
_ROUNDING = 1e-6  # of a logit: float32's must never shut the winner out


def is_greedy(settings: Sampling) -> bool:
    return settings.temperature < _GREEDY_BELOW or settings.top_k == 1 or settings.top_p <= 0


def sample(logits: Logits, settings: Sampling, position: int) -> int:
    """Choose the token that follows `position` others. The logits are only read."""
    if is_greedy(settings):
        best = int(logits.argmax())
        _check(float(logits[best]))
        return best
    row, noise = Row(logits), Noise(settings.seed, position)
    _check(row.top)
    floor = _LOWEST
    if settings.min_p > 0.0:
        floor = max(floor, row.top + settings.temperature * math.log(settings.min_p))
    if 0 < settings.top_k < len(logits):
        return _winner(row, _top_k(row, settings, floor), settings.temperature, noise)
    return _draw(row, settings, floor, noise)


def _check(top: float) -> None:
    if not math.isfinite(top):
        raise ValueError(
            "the settings leave no token to choose" if top < 0 else "the logits are not finite"
        )


def _weights(logits: Logits, top: float, temperature: float) -> Logits:
    weights = logits - top
    if temperature != 1.0:
        weights *= 1 / temperature
    np.exp(weights, out=weights)
    return weights


def _winner(row: Row, tokens: Ints, temperature: float, noise: Noise) -> int:
    if len(tokens) == 1:
        return int(tokens[0])
    scores = temperature * noise.of(tokens) + row.logits[tokens]
    return int(tokens[scores.argmax()])


def _top_k(row: Row, settings: Sampling, floor: float) -> Ints:
    """What top-k, top-p and min-p leave, in that order."""
    tokens = row.largest(settings.top_k)
    if settings.top_p < 1.0:
        mass = _weights(row.logits[tokens], row.top, settings.temperature).cumsum(dtype=np.float64)
        tokens = tokens[: mass.searchsorted(settings.top_p * mass[-1]) + 1]
    return tokens[row.logits[tokens] >= floor]


def _draw(row: Row, settings: Sampling, floor: float, noise: Noise) -> int:
    """A winner of a wider set that lies in the nucleus is the nucleus's winner too, so the nucleus
    is never listed. After one that lies outside, only likelier tokens are left."""
    temperature, total = settings.temperature, 0.0
    luckiest, peaks = noise.peaks(len(row.logits))
    peaks *= temperature
    lucky = row.logits.take(luckiest, mode="clip")
    lucky[-1] = _LOWEST  # a short block may lack its luckiest token
    best_score = row.top + temperature * noise.at(row.best)
    while True:
        if floor > _LOWEST:
            lucky[lucky < floor] = _LOWEST
        reached = max(float((lucky + peaks).max()), best_score)
        reached -= _ROUNDING * (abs(reached) + 32 * temperature)
        # Those that could still win, if they had the most noise of their block.
        token = _winner(row, row.at_least(np.maximum(reached - peaks, floor)), temperature, noise)
        logit = row.logits[token]
        if settings.top_p >= 1.0 or logit == row.top:
            return token
        floor = float(np.nextafter(logit, np.float32(np.inf)))
        above = float(_weights(row.logits[row.at_least(floor)], row.top, temperature).sum())
        if not total:
            seen = _weights(row.maxima[row.maxima < floor], row.top, temperature).sum()
            if above < settings.top_p * (above + float(seen)):
                return token
            total = float(_weights(row.logits, row.top, temperature).sum())
        if above < settings.top_p * total:
            return token


def adjust(logits: Logits, settings: Sampling, tokens: list[int], prompt_tokens: int) -> None:
    """Apply bias, then penalties, in place. `tokens` is the prompt and the output so far.

    They follow from those tokens alone, so any replica can continue a sequence.
    """
    if settings.logit_bias:
        logits[settings.logit_bias.tokens] += settings.logit_bias.values
    if settings.repeat_penalty != 1.0 and settings.repeat_last_n != 0:
        recent = tokens if settings.repeat_last_n < 0 else tokens[-settings.repeat_last_n :]
        seen = np.array(recent, np.int64)
        values = logits[seen]
        penalty = np.float32(settings.repeat_penalty)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (settings.presence_penalty or settings.frequency_penalty) and len(tokens) > prompt_tokens:
        used, counts = np.unique(tokens[prompt_tokens:], return_counts=True)
        logits[used] -= settings.presence_penalty + settings.frequency_penalty * counts
