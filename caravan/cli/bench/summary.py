"""From the replies of a run to its figures. Failed requests cost time and earn nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.workloads import Objective


@dataclass(frozen=True)
class Summary:
    """A figure is None where the run gives nothing to work it out from."""

    requests: int
    failures: int
    duration_s: float
    prompt_tokens: int
    completion_tokens: int
    tokens_per_s: float
    # Tokens after each reply's first, over the time in which any reply was past its first.
    decode_tokens_per_s: float | None
    requests_per_s: float
    goodput_per_s: float
    first_token_median_ms: float | None
    first_token_p99_ms: float | None
    inter_token_median_ms: float | None
    inter_token_p99_ms: float | None
    cached_share: float | None
    # Of the tokens that the previous turn of the same conversation had computed.
    reusable_cached_share: float | None
    drafted_tokens: int
    accepted_tokens: int
    errors: dict[str, int]


def summarize(replies: Sequence[TimedReply], objective: Objective) -> Summary:
    duration_s = max(r.ended_s for r in replies) - min(r.sent_s for r in replies)
    served = [r for r in replies if r.error is None]
    spoken = [r for r in served if r.arrivals_s]
    counted = [r for r in served if r.cached_tokens is not None]
    completion_tokens = sum(r.completion_tokens for r in served)
    first_tokens_s = [r.arrivals_s[0] - r.sent_s for r in spoken]
    gaps_s = [gap_s for r in spoken for gap_s in _gaps_s(r)]
    return Summary(
        requests=len(replies),
        failures=len(replies) - len(served),
        duration_s=duration_s,
        prompt_tokens=sum(r.prompt_tokens for r in served),
        completion_tokens=completion_tokens,
        tokens_per_s=completion_tokens / duration_s,
        decode_tokens_per_s=_ratio(
            sum(max(0, r.completion_tokens - 1) for r in spoken),
            _covered_s((r.arrivals_s[0], r.ended_s) for r in spoken),
        ),
        requests_per_s=len(served) / duration_s,
        goodput_per_s=sum(_meets(r, objective) for r in served) / duration_s,
        first_token_median_ms=_percentile_ms(first_tokens_s, 50),
        first_token_p99_ms=_percentile_ms(first_tokens_s, 99),
        inter_token_median_ms=_percentile_ms(gaps_s, 50),
        inter_token_p99_ms=_percentile_ms(gaps_s, 99),
        cached_share=_ratio(
            sum(r.cached_tokens or 0 for r in counted), sum(r.prompt_tokens for r in counted)
        ),
        reusable_cached_share=_ratio(
            sum(min(r.cached_tokens or 0, r.reusable_tokens) for r in counted),
            sum(r.reusable_tokens for r in counted),
        ),
        drafted_tokens=sum(r.drafted_tokens for r in served),
        accepted_tokens=sum(r.accepted_tokens for r in served),
        errors=dict(Counter(r.error for r in replies if r.error is not None)),
    )


def _gaps_s(reply: TimedReply) -> list[float]:
    # Tokens that share a chunk arrive with no gap. Counting them keeps the percentiles the same
    # whether a server sends a burst as one chunk or as several.
    together = [0.0] * (reply.completion_tokens - len(reply.arrivals_s))
    return [later - earlier for earlier, later in pairwise(reply.arrivals_s)] + together


def _meets(reply: TimedReply, objective: Objective) -> bool:
    first_s = reply.arrivals_s[0] if reply.arrivals_s else reply.ended_s
    later_tokens = reply.completion_tokens - 1
    inter_token_s = (reply.ended_s - first_s) / later_tokens if later_tokens > 0 else 0.0
    return (
        1000 * (first_s - reply.sent_s) <= objective.first_token_ms
        and 1000 * inter_token_s <= objective.inter_token_ms
    )


def _covered_s(spans: Iterable[tuple[float, float]]) -> float:
    total_s, reached_s = 0.0, float("-inf")
    for start_s, end_s in sorted(spans):
        total_s += max(0.0, end_s - max(start_s, reached_s))
        reached_s = max(reached_s, end_s)
    return total_s


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _percentile_ms(times_s: Sequence[float], percent: int) -> float | None:
    return 1000 * float(np.percentile(times_s, percent)) if times_s else None
