"""The contexts of pools that do not autoscale, remembered while their replicas restart."""

from collections.abc import Iterable
from dataclasses import dataclass

from caravan.cluster.status import ReplicaStatus

_RESTART_MS = 600_000.0  # a replica that is away for longer is no longer expected back


@dataclass(frozen=True)
class FixedPool:
    name: str
    model: str
    ctx_size: int = 0  # as configured; 0 leaves it to a replica to say
    prefills_only: bool = False


class ExpectedContexts:
    def __init__(self, pools: Iterable[FixedPool], now_ms: float) -> None:
        self._seen_ms: dict[str, dict[int, float]] = {}  # by pool, and then by size
        self.follow(pools, now_ms)

    def follow(self, pools: Iterable[FixedPool], now_ms: float) -> None:
        self._pools = {pool.name: pool for pool in pools if not pool.prefills_only}
        self._seen_ms = {
            name: self._seen_ms.get(name, {pool.ctx_size: now_ms} if pool.ctx_size else {})
            for name, pool in self._pools.items()
        }

    def observe(self, status: ReplicaStatus, now_ms: float, *, is_new: bool) -> None:
        pool = self._pools.get(status.pool)
        if pool is None or 0 < pool.ctx_size < status.ctx_size:  # it is of an earlier config
            return
        sizes = self._seen_ms[pool.name]
        if is_new:  # it replaces the lost one, even if its context is shorter
            sizes.clear()
        sizes[status.ctx_size] = now_ms
        if status.state == "draining" and len(sizes) > 1:  # only the other sizes will remain
            del sizes[status.ctx_size]

    def longest(self, model: str, now_ms: float) -> int:
        seen = (self._seen_ms[name] for name, pool in self._pools.items() if pool.model == model)
        recent = (n for sizes in seen for n, ms in sizes.items() if now_ms - ms < _RESTART_MS)
        return max(recent, default=0)
