"""Replicas that cannot start: why, and how long each waits before it tries again."""

from caravan.cluster.status import Role, StartFailure

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_LASTING_ATTEMPTS = 3
_FORGET_AFTER_MS = 600_000.0  # nobody tries any more, or a long download is under way


class StartFailures:
    def __init__(self) -> None:
        self._last: dict[tuple[str, Role], tuple[float, StartFailure]] = {}

    def add(self, role: Role, model: str, cause: str, now_ms: float) -> float:
        """Returns the seconds to wait."""
        failure = StartFailure(role, model, cause, backoff_s=_FIRST_BACKOFF_S)
        if known := self._last.get((model, role)):
            failure.attempts = known[1].attempts + 1
            failure.backoff_s = min(2 * known[1].backoff_s, _LONGEST_BACKOFF_S)
        self._last[model, role] = now_ms, failure
        return failure.backoff_s

    def lasting_cause(self, role: Role, model: str) -> str | None:
        """Once it has failed so often that the next attempt is not worth waiting for."""
        known = self._last.get((model, role))
        return known[1].cause if known and known[1].attempts >= _LASTING_ATTEMPTS else None

    def clear(self, role: Role, model: str) -> None:
        self._last.pop((model, role), None)

    def expire(self, now_ms: float) -> None:
        self._last = {k: v for k, v in self._last.items() if now_ms - v[0] < _FORGET_AFTER_MS}

    def current(self) -> list[StartFailure]:
        return [self._last[key][1] for key in sorted(self._last)]
