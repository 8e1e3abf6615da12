"""The stages that lower logits for what the sequence already holds. They work in place."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from caravan.cluster.backend import Ints, Logits
from caravan.cluster.sampling.history import TokenHistory, last_tokens
from caravan.cluster.sampling.settings import (
    MAX_BREAKER_TAIL_TOKENS,
    MAX_REPEAT_TOKENS,
    Breakers,
    Sampling,
)

_Tokens = NDArray[np.int32]

# As good as a ban, but finite, so that a grammar can still have the token.
_MAX_DRY_PENALTY = 1e9
_FEW_COMPARISONS = 16_384


def _token_penalties(
    settings: Sampling, tokens: TokenHistory, prompt_tokens: int, logits: Logits
) -> None:
    if settings.repeat_penalty != 1.0 and settings.repeat_last_n != 0:
        seen = last_tokens(tokens, settings.repeat_last_n).astype(np.intp)
        values = logits[seen]
        penalty = np.float32(settings.repeat_penalty)
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if (settings.presence_penalty or settings.frequency_penalty) and len(tokens) > prompt_tokens:
        used, counts = np.unique(tokens[prompt_tokens:], return_counts=True)
        logits[used] -= settings.presence_penalty + settings.frequency_penalty * counts


def _dry(settings: Sampling, tokens: TokenHistory, _prompt_tokens: int, logits: Logits) -> None:
    """A token that would extend a repeat of n tokens loses multiplier * base^(n - allowed)."""
    multiplier, base = settings.dry_multiplier, settings.dry_base
    if not multiplier:
        return
    window, allowed = last_tokens(tokens, settings.dry_penalty_last_n), settings.dry_allowed_length
    if len(window) <= allowed:
        return
    # Repeats need measuring only up to the length at which the penalty stops growing.
    growth_nats = math.log(_MAX_DRY_PENALTY) - math.log(multiplier)
    steps = math.ceil(growth_nats / math.log(base)) if base > 1 else 0
    longest = _unbroken_tokens(window, settings.breakers, min(allowed + steps, MAX_REPEAT_TOKENS))
    if longest < allowed:
        return
    backwards = window[::-1]
    lengths = _repeat_lengths(backwards, longest)
    repeats = (lengths >= allowed).nonzero()[0]
    if not len(repeats):
        return
    # One more than the longest repeat that each token would extend, so that 0 is none.
    by_token = np.zeros(len(logits), np.uint16)
    np.maximum.at(by_token, backwards[repeats], lengths[repeats].astype(np.uint16) + 1)
    extending = (by_token > 0).nonzero()[0]
    extending = extending[~_holds_breaker(extending, settings.breakers)]
    nats = np.minimum((by_token[extending] - (allowed + 1.0)) * math.log(base), growth_nats)
    logits[extending] -= np.exp(nats + math.log(multiplier))


def _holds_breaker(tokens: Ints | _Tokens, breakers: Breakers) -> NDArray[np.bool_]:
    bits = np.frombuffer(breakers.whole or b"\0", np.uint8)
    # A drafter's vocabulary may be padded further than the one that the bits are for.
    known = tokens < 8 * len(bits)
    found: NDArray[np.bool_] = known & (bits.take(tokens >> 3, mode="clip") >> (tokens & 7) & 1 > 0)
    return found


def _unbroken_tokens(window: _Tokens, breakers: Breakers, most: int) -> int:
    """How many tokens have come since the breaker that began last, up to `most`."""
    recent = window[-(most + MAX_BREAKER_TAIL_TOKENS) :]
    is_whole = _holds_breaker(recent, breakers)
    heads = np.frombuffer(breakers.heads, np.int32)
    beginnings = np.frombuffer(breakers.beginnings, np.int32)
    firsts, ends = heads.searchsorted(recent), heads.searchsorted(recent, "right")
    for place in (is_whole | (firsts < ends)).nonzero()[0][::-1].tolist():
        after = recent[place + 1 :].tobytes()
        tail_bytes = [0] if is_whole[place] else []
        for beginning in beginnings[firsts[place] : ends[place]].tolist():
            if after.startswith(tails := breakers.tails[beginning]):
                tail_bytes += [len(tail) for tail in tails if after.startswith(tail)]
        if tail_bytes:
            return min(most, (len(after) - max(tail_bytes)) // recent.itemsize)
    return most


def _repeat_lengths(backwards: _Tokens, longest: int) -> NDArray[np.uint8]:
    """For each place i, how many of backwards[i + 1:] match `backwards` itself, up to `longest`.

    backwards[i] is then the token that followed that earlier occurrence of the sequence's end.
    """
    n_places = len(backwards) - 1
    padded = np.concatenate((backwards, np.full(longest, -1, np.int32)))
    lengths, matching = np.zeros(n_places, np.uint8), np.ones(n_places, np.bool_)
    for depth in range(longest):
        # One token at every place is quicker until few still match, as in most text after two.
        if np.count_nonzero(matching) * (longest - depth) <= max(n_places, _FEW_COMPARISONS):
            places = matching.nonzero()[0]
            rests = sliding_window_view(padded, longest - depth)[places + 1 + depth]
            same = np.logical_and.accumulate(rests == padded[depth:longest], axis=1)
            lengths[places] += same.sum(axis=1, dtype=np.uint8)
            break
        matching &= padded[1 + depth : 1 + depth + n_places] == padded[depth]
        lengths += matching.view(np.uint8)
    return lengths


PENALTIES: dict[str, Callable[[Sampling, TokenHistory, int, Logits], None]] = {
    "penalties": _token_penalties,
    "dry": _dry,
}
