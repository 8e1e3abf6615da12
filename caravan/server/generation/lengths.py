"""Refuses what cannot fit the context without tokenising all of it, which can take seconds."""

import statistics
from collections.abc import Callable, Sequence, Sized
from random import Random
from typing import TypeVar

from caravan.llama.vocabulary import Vocabulary
from caravan.server.errors import TooLongError

S = TypeVar("S", bound=Sized)

_ALWAYS_COUNTED_CHARS = 65_536
_SAMPLE_CHARS = 128
_LEAD_CHARS = 64
_FEW_SAMPLES, _MANY_SAMPLES = 16, 256
# A text that fits must never be refused. So the estimate is lowered by this many standard errors,
# and at least to this share of itself, for kinds of text that no sample has met.
_STANDARD_ERRORS = 5
_SAFE_SHARE = 0.9


def refuse_huge(vocabulary: Vocabulary, text: str, context_tokens: int, field: str) -> None:
    """Raises if samples show that the text is plainly too long, at one cost for any length."""
    if len(text) <= _ALWAYS_COUNTED_CHARS or 4 * len(text) <= context_tokens:
        return
    if statistics.fmean(_estimates(vocabulary, text, _FEW_SAMPLES)) < context_tokens / 2:
        return
    estimates = _estimates(vocabulary, text, _MANY_SAMPLES)
    tokens, error = statistics.fmean(estimates), statistics.stdev(estimates) / _MANY_SAMPLES**0.5
    if min(_SAFE_SHARE * tokens, tokens - _STANDARD_ERRORS * error) > context_tokens:
        raise TooLongError(round(tokens), context_tokens, field, exact=False)


def longest_first(items: Sequence[S], encode: Callable[[int, S], list[int]]) -> list[list[int]]:
    """Each item's tokens, in the items' order. One that `encode` refuses waits for few others."""
    order = sorted(range(len(items)), key=lambda i: -len(items[i]))
    encoded = {i: encode(i, items[i]) for i in order}
    return [encoded[i] for i in range(len(items))]


def _estimates(vocabulary: Vocabulary, text: str, count: int) -> list[float]:
    """The text's length in tokens, as judged from a place in each of `count` equal parts."""
    random = Random(len(text))  # the same text gets the same answer
    estimates = []
    for part in range(count):
        start = int((part + random.random()) * (len(text) - _SAMPLE_CHARS) / count)
        # Cutting a word adds tokens. It does so to both of these, so the difference has none.
        lead = max(0, start - random.randrange(_LEAD_CHARS))
        without, with_sample = (
            len(vocabulary.tokenize(text[lead:end], parse_special=True))
            for end in (start, start + _SAMPLE_CHARS)
        )
        estimates.append((with_sample - without) * len(text) / _SAMPLE_CHARS)
    return estimates
