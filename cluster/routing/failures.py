"""Replicas that cannot start: why, and how long each waits before it tries again."""

from caravan.cluster.status import Role, StartFailure

_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
_LASTING_ATTEMPTS = 3
_FORGET_AFTER_MS = 600_000.0  # with no new failure, it has stopped trying or is downloading


class StartFailures:
    def __init__(self) -> None:
        self._last: dict[str, tuple[float, StartFailure]] = {}  # by pool

    def add(
        self,
        role: Role,
        model: str,
        pool: str,
        cause: str,
        now_ms: float,
        prefills_only: bool = False,
    ) -> float:
        """Returns the seconds to wait."""
        failure = StartFailure(role, model, cause, backoff_s=_FIRST_BACKOFF_S, pool=pool)
        failure.prefills_only = prefills_only
        if known := self._last.get(pool):
            failure.attempts = known[1].attempts + 1
            failure.backoff_s = min(2 * known[1].backoff_s, _LONGEST_BACKOFF_S)
        self._last[pool] = now_ms, failure
        return failure.backoff_s

    def lasting_cause(self, pools: list[str]) -> str | None:
        """Why these pools fail, once each has failed so often that it is not worth waiting for."""
        known = [self._last[pool][1] for pool in pools if pool in self._last]
        lasting = [failure for failure in known if failure.attempts >= _LASTING_ATTEMPTS]
        return lasting[0].cause if lasting and len(lasting) == len(pools) else None

    def clear(self, pool: str) -> None:
        self._last.pop(pool, None)

    def drop(self, model: str) -> None:
        self._last = {pool: last for pool, last in self._last.items() if last[1].model != model}

    def expire(self, now_ms: float) -> None:
        self._last = {k: v for k, v in self._last.items() if now_ms - v[0] < _FORGET_AFTER_MS}

    def current(self) -> list[StartFailure]:
        return sorted((f for _, f in self._last.values()), key=lambda f: (f.model, f.role, f.pool))
