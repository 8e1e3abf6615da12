"""Bias and penalties, then the sample: argmax(logits / T + noise) over what the filters leave."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from caravan.cluster.backend import Ints, Logits
from caravan.cluster.messages import Logprob
from caravan.cluster.sampling.candidates import FILTERS, Candidates
from caravan.cluster.sampling.history import TokenHistory
from caravan.cluster.sampling.noise import Noise
from caravan.cluster.sampling.penalties import PENALTIES
from caravan.cluster.sampling.row import Row, logprob, weights
from caravan.cluster.sampling.settings import DEFAULT_ORDER, GREEDY_BELOW, Sampling

NOT_FINITE = "the logits are not finite"
# The penalties that `samplers` puts after a filter or the temperature, by their stage.
LatePenalties = Mapping[str, Callable[[Logits], None]]

NONE_LATE: LatePenalties = {}
_LOWEST = float(np.finfo(np.float32).min)
_ROUNDING = 1e-6  # of a logit: float32's must never shut the winner out
_FEW_CANDIDATES = 4096  # are quicker to give noise each than to search by blocks
_CHANGING_NO_LOGIT = (
    *("seed", "temperature", "top_k", "top_p", "min_p"),
    *("repeat_last_n", "dry_sequence_breakers", "breakers", "end_tokens"),  # not by themselves
)


class NoTokenError(ValueError):
    """Every token is banned."""


def is_greedy(settings: Sampling) -> bool:
    """Whether some stage leaves one token, so that the noise has no say."""
    is_cold = settings.temperature + settings.dynatemp_range < GREEDY_BELOW
    return is_cold or settings.top_k == 1 or (settings.top_p <= 0 and settings.min_keep <= 1)


def is_plain(settings: Sampling) -> bool:
    """Whether it is temperature, top-k, top-p and min-p in that order, which list no candidates."""
    return settings.samplers == DEFAULT_ORDER and not (
        settings.typical_p < 1.0
        or settings.top_n_sigma > 0.0
        or settings.xtc_probability
        or settings.dynatemp_range
        or settings.min_keep > 1
    )


def only_filters(settings: Sampling) -> bool:
    """Whether it is plain, and neither `adjust` nor `hold_back_end` has anything to do."""
    return settings == Sampling(**{name: getattr(settings, name) for name in _CHANGING_NO_LOGIT})


def adjust(
    logits: Logits, settings: Sampling, tokens: TokenHistory, prompt_tokens: int
) -> LatePenalties:
    """Apply bias, then penalties, in place, and return those that `sample` must apply later.

    `tokens` is the prompt and the output so far. All follows from them alone, so any replica can
    continue a sequence.
    """
    if settings.logit_bias:
        logits[settings.logit_bias.tokens] += settings.logit_bias.values
    for place, stage in enumerate(settings.samplers):
        if stage in PENALTIES:
            PENALTIES[stage](settings, tokens, prompt_tokens, logits)
        elif place == len(PENALTIES):
            break
        else:
            late = PENALTIES.keys() & settings.samplers[place:]
            return {s: partial(PENALTIES[s], settings, tokens, prompt_tokens) for s in late}
    return NONE_LATE


def hold_back_end(logits: Logits, settings: Sampling, generated_tokens: int) -> None:
    """Ban the end tokens before `min_tokens`, unless a grammar or a bias has left nothing else."""
    if generated_tokens < settings.min_tokens:
        # A drafter's vocabulary may be padded less than the target's.
        ends = [token for token in settings.end_tokens if token < len(logits)]
        before = logits[ends]
        logits[ends] = -np.inf
        if logits.max() == -np.inf:
            logits[ends] = before


def sample(
    logits: Logits, settings: Sampling, position: int, late: LatePenalties = NONE_LATE
) -> int:
    """Choose the token that follows `position` others. The logits are only read."""
    if not is_plain(settings):
        noise = Noise(settings.seed, position)
        return _draw_among(candidates(logits, settings, noise, late), noise)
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


def candidates(logits: Logits, settings: Sampling, noise: Noise, late: LatePenalties) -> Candidates:
    """What the stages of `samplers` leave, one after another."""
    _check(float(logits.max()))
    left = Candidates(logits, settings, noise)
    for stage in settings.samplers:
        if stage in late:
            left.penalise(late[stage])
        elif stage in FILTERS and len(left.tokens) > 1:
            FILTERS[stage](left)
    return left


def sampled_logprob(
    logits: Logits,
    settings: Sampling,
    position: int,
    late: LatePenalties,
    token: int,
    alternatives: int,
) -> Logprob:
    """Under the distribution that `sample` draws from. Only tokens that could come are listed."""
    left = candidates(logits, settings, Noise(settings.seed, position), late)
    row = left.row()
    found = logprob((row - row.max()) / left.temperature, token, alternatives)
    return Logprob(found.value, [(t, value) for t, value in found.top if math.exp(value) > 0])


def _check(top: float) -> None:
    if top == -math.inf:
        raise NoTokenError("the settings leave no token to choose")
    if not math.isfinite(top):
        raise ValueError(NOT_FINITE)


def _draw_among(left: Candidates, noise: Noise) -> int:
    if len(left.tokens) > _FEW_CANDIDATES:
        return _draw(Row(left.row()), Sampling(temperature=left.temperature), _LOWEST, noise)
    scores = left.temperature * noise.of(left.tokens) + left.logits
    return int(left.tokens[scores.argmax()])


def _winner(row: Row, tokens: Ints, temperature: float, noise: Noise) -> int:
    if len(tokens) == 1:
        return int(tokens[0])
    scores = temperature * noise.of(tokens) + row.logits[tokens]
    return int(tokens[scores.argmax()])


def _top_k(row: Row, settings: Sampling, floor: float) -> Ints:
    """What top-k, top-p and min-p leave, in that order."""
    tokens = row.largest(settings.top_k)
    if settings.top_p < 1.0:
        mass = weights(row.logits[tokens], row.top, settings.temperature).cumsum(dtype=np.float64)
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
        above = float(weights(row.logits[row.at_least(floor)], row.top, temperature).sum())
        if not total:
            seen = weights(row.maxima[row.maxima < floor], row.top, temperature).sum()
            if above < settings.top_p * (above + float(seen)):
                return token
            total = float(weights(row.logits, row.top, temperature).sum())
        if above < settings.top_p * total:
            return token
