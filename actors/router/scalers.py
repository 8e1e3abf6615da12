"""A scaler for each autoscaled model. Serve's controller long-polls them for its pools' sizes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from caravan.actors.worker import clock_ms
from caravan.cluster.routing.messages import Report
from caravan.cluster.routing.scaling import Backlog, ScaledPool, Scaler
from caravan.cluster.status import PoolStatus, ReplicaStatus

_POLL_S = 60.0  # bounds a long poll whose caller has gone
_UNKNOWN_POOL_S = 1.0


class ModelScalers:
    def __init__(self, pools: Iterable[ScaledPool], on_change: Callable[[str, str], None]) -> None:
        """`on_change` takes a model, and what has changed in words."""
        self._scalers: dict[str, Scaler] = {}
        self._changed: dict[str, asyncio.Event] = {}
        self._adopted: set[str] = set()
        self._on_change = on_change
        self.follow(pools)

    def follow(self, pools: Iterable[ScaledPool]) -> None:
        """Models may come and go, but one that stays keeps its pools."""
        self._pools = {pool.name: pool for pool in pools}
        self._scalers = {
            model: self._scalers.get(model)
            or Scaler([pool for pool in self._pools.values() if pool.model == model])
            for model in dict.fromkeys(pool.model for pool in self._pools.values())
        }
        self._changed = {name: self._changed.get(name) or asyncio.Event() for name in self._pools}
        self._adopted &= self._pools.keys()

    @property
    def models(self) -> Iterable[str]:
        return self._scalers

    def __getitem__(self, model: str) -> Scaler:
        """The model's scaler. A model of fixed size gets an empty one."""
        return self._scalers.get(model) or Scaler([])

    def status(self) -> list[PoolStatus]:
        return [pool for scaler in self._scalers.values() for pool in scaler.status()]

    def observe(self, report: Report) -> None:
        if scaler := self._scalers.get(report.status.model):
            scaler.observe(report, clock_ms())

    def decide(
        self, model: str, replicas: list[ReplicaStatus], backlog: Backlog, spare: float
    ) -> None:
        own = [replica for replica in replicas if replica.model == model]
        self._change(model, lambda scaler: scaler.decide(own, backlog, clock_ms(), spare))

    def evict(self, model: str) -> None:
        self._change(model, Scaler.sleep)

    def _change(self, model: str, change: Callable[[Scaler], None]) -> None:
        scaler = self._scalers[model]
        before = scaler.status()
        change(scaler)
        for old, new in zip(before, scaler.status(), strict=True):
            if new.wanted != old.wanted:
                self._changed[new.name].set()
                kind = "prefill replica" if new.prefills_only else new.role
                self._on_change(model, f"{kind}s {old.wanted} to {new.wanted}")

    async def wanted(self, pool: str, current: int) -> int | None:
        """The replicas that a pool wants, once that differs from `current` or a minute has passed.

        None means that the pool is not in this config.
        """
        if pool not in self._pools:
            await asyncio.sleep(_UNKNOWN_POOL_S)
            return None
        scaler = self._scalers[self._pools[pool].model]
        if pool not in self._adopted:
            self._adopted.add(pool)
            scaler.adopt(pool, current, clock_ms())
        if scaler.wanted(pool) == current:
            self._changed[pool].clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed[pool].wait(), _POLL_S)
        return scaler.wanted(pool)
