"""Counts and histograms that add up, so that ingresses need send only what is new."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct, field

K = TypeVar("K")

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6),
    *(1.0, 1.5, 2.5, 4.0, 6.0, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0),
)
_TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))

# Each histogram's upper bounds. Its name here is its name in /metrics.
BOUNDS: dict[str, tuple[float, ...]] = {
    "time_to_first_token_seconds": _SECONDS,
    "inter_token_latency_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_decode_time_seconds": _SECONDS,
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
}


class Histogram(Struct, array_like=True):
    counts: list[int]  # one for each bound, then one for what is above them all
    total: float = 0.0

    def add(self, other: "Histogram") -> None:
        self.counts = [
            ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.total += other.total


class Tally(Struct, omit_defaults=True):
    """One model's counters and histograms."""

    counts: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)

    def count(self, name: str, amount: float = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    def histogram(self, name: str) -> Histogram:
        if name not in self.histograms:
            self.histograms[name] = Histogram([0] * (len(BOUNDS[name]) + 1))
        return self.histograms[name]

    def observe(self, name: str, *values: float) -> None:
        histogram, bounds = self.histogram(name), BOUNDS[name]
        for value in values:
            histogram.counts[bisect_left(bounds, value)] += 1
        histogram.total += sum(values)

    def add(self, other: "Tally") -> None:
        add_counts(self.counts, other.counts)
        for name, histogram in other.histograms.items():
            # During an update, an ingress of another version may have other histograms.
            if name in BOUNDS and len(histogram.counts) == len(BOUNDS[name]) + 1:
                self.histogram(name).add(histogram)

    def quantile(self, name: str, share: float) -> float | None:
        """Interpolated within a bucket, as Prometheus does. None without observations."""
        counts, bounds = self.histogram(name).counts, BOUNDS[name]
        if not (rank := share * sum(counts)):
            return None
        for low, high, count in zip((0.0, *bounds), bounds, counts, strict=False):
            if rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return bounds[-1]


def add_counts(totals: dict[K, float], more: Mapping[K, float]) -> None:
    for key, amount in more.items():
        totals[key] = totals.get(key, 0) + amount
