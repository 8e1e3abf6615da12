"""How often guesses come true, measured against what the drafters claim."""

import math
from bisect import bisect
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from caravan.cluster.messages import Origin
from caravan.cluster.speculation.lookup import LONGEST_MATCH_TOKENS, LookupMatch

PROBABILITY_BINS = 10
_MATCH_EDGES = 2, 3, 4, 6, 9, 16, LONGEST_MATCH_TOKENS
_PRIOR_TRIES = 4.0
_MEMORY_TRIES = 200.0


def probability_bin(probability: float) -> int:
    return min(int(probability * PROBABILITY_BINS), PROBABILITY_BINS - 1)


class Rate:
    """A chance of success: a prior that recent tries outweigh."""

    def __init__(
        self, prior: float, memory_tries: float = _MEMORY_TRIES, credit_tries: float = 0.0
    ) -> None:
        """`credit_tries` agree with the prior, and unlike it are forgotten."""
        self.prior = self.chance = prior
        self._memory_tries = memory_tries
        self._hits, self._tries = prior * credit_tries, credit_tries

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.chance * (1 - self.chance) / (self._tries + _PRIOR_TRIES))

    def record(self, hit: bool) -> None:
        self._hits += hit
        self._tries += 1
        self.fade(min(1.0, self._memory_tries / self._tries))

    def fade(self, kept: float) -> None:
        self._hits *= kept
        self._tries *= kept
        self.chance = (self._hits + _PRIOR_TRIES * self.prior) / (self._tries + _PRIOR_TRIES)


def _by_length(*priors: float) -> list[Rate]:
    rates = [Rate(prior) for prior in priors]
    return [rates[bisect(_MATCH_EDGES, length)] for length in range(LONGEST_MATCH_TOKENS + 1)]


class Acceptance:
    """The rates for one way of sampling: greedy or not."""

    def __init__(self) -> None:
        middles = [(index + 0.5) / PROBABILITY_BINS for index in range(PROBABILITY_BINS)]
        self.drafted = [Rate(0.1 + 0.88 * middle) for middle in middles]
        self.runner_up = [Rate(min(middle + 0.03, 0.35)) for middle in middles]
        # Of any drafted token, before its probability is known. A few early misses prove nothing.
        self.model = Rate(0.7, credit_tries=8)
        self._fresh = _by_length(0.15, 0.35, 0.5, 0.6, 0.75, 0.85, 0.92, 0.96)
        self._resumed = _by_length(0.6, 0.8, 0.85, 0.9, 0.9, 0.92, 0.94, 0.96)

    def copied(self, found: LookupMatch, n_tokens: int) -> list[Rate]:
        """For each token of a lookup: those before it will have made the match longer."""
        by_length = self._resumed if found.resumed else self._fresh
        rates = by_length[found.matched_tokens : found.matched_tokens + n_tokens]
        return rates + [by_length[-1]] * (n_tokens - len(rates))


@dataclass(slots=True)
class Proposal:
    """A drafter's guesses from position `start` on. It learns from every one that the sequence
    reaches, verified or not, so an unused drafter is judged for free."""

    origin: Origin
    start: int
    tokens: list[int]
    rates: list[Rate]
    runners_up: list[tuple[int, Rate]] = field(default_factory=list)
    totals: tuple[Rate, ...] = ()  # these count every guess, whatever its own rate

    def chances(self, n_tokens: int) -> list[float]:
        """For each of the first tokens, the chance that it and all before it are accepted."""
        return list(accumulate((rate.chance for rate in self.rates[:n_tokens]), mul))

    def catch_up(self, tokens: list[int]) -> None:
        """Drop what the sequence has passed, and everything once it has gone another way."""
        for actual in tokens[self.start : self.start + len(self.tokens)]:
            hit = self.tokens.pop(0) == actual
            for rate in (self.rates.pop(0), *self.totals):
                rate.record(hit)
            if self.runners_up:
                token, rate = self.runners_up.pop(0)
                rate.record(token == actual)
            self.start += 1
            if not hit:
                self.tokens, self.rates, self.runners_up = [], [], []
                return
