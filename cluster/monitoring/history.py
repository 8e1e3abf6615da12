"""A model's last minutes, so that a dashboard opens with its charts drawn."""

from collections import deque

from caravan.cluster.monitoring.messages import Point
from caravan.cluster.monitoring.roles import shown_role
from caravan.cluster.monitoring.tally import Tally
from caravan.cluster.status import ClusterStatus

_POINTS = 150
# Replicas and ingresses send at their own pace, so each point averages several periods.
_WINDOW_PERIODS = 3


class History:
    def __init__(self, model: str) -> None:
        self._model = model
        self._periods: deque[tuple[float, Tally]] = deque(maxlen=_WINDOW_PERIODS)
        self.points: deque[Point] = deque(maxlen=_POINTS)

    def add(self, period: Tally, from_s: float, now_s: float, status: ClusterStatus) -> None:
        self._periods.append((from_s, period))
        window = Tally()
        for _, tally in self._periods:
            window.add(tally)

        def total(name: str) -> float:
            return window.counts.get(name, 0)

        def ms(name: str, share: float) -> float | None:
            seconds = window.quantile(name, share)
            return None if seconds is None else round(1000 * seconds, 1)

        targets = [
            r for r in status.replicas if (r.model, shown_role(r)) == (self._model, "target")
        ]
        accepted = total("accepted_prediction_tokens")
        drafted = accepted + total("rejected_prediction_tokens")
        point = Point(
            time_s=round(now_s, 1),
            tokens_per_s=round(total("generated_tokens") / (now_s - self._periods[0][0]), 1),
            first_token_ms=ms("time_to_first_token_seconds", 0.5),
            inter_token_ms=ms("inter_token_latency_seconds", 0.5),
            first_token_p95_ms=ms("time_to_first_token_seconds", 0.95),
            inter_token_p95_ms=ms("inter_token_latency_seconds", 0.95),
            cache_hit_rate=_ratio(total("cached_tokens"), total("prompt_tokens")),
            acceptance=_ratio(accepted, drafted),
            gamma=_ratio(
                sum(t.gamma * t.running for t in targets), sum(t.running for t in targets)
            ),
            # With nothing drafted, the ratio is only the error of the estimate.
            speedup=_ratio(total("plain_decode_ms"), total("decode_ms")) if drafted else None,
            waiting=status.queued.get(self._model, 0) + sum(t.waiting for t in targets),
        )
        self.points.append(point)


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole else None
