"""Tells a model that has lost replicas from one whose replicas have yet to start."""

from collections import Counter

from caravan.cluster.status import ClusterStatus


class Depletion:
    def __init__(self) -> None:
        self._most_ready: Counter[tuple[str, str]] = Counter()  # by model and pool
        self.models: list[str] = []  # those with a pool that has fewer ready than it had

    def follow(self, status: ClusterStatus) -> None:
        """A replica that was scaled away or unloaded is not missed."""
        ready = Counter((r.model, r.pool) for r in status.replicas if r.state == "ready")
        wanted = {(pool.model, pool.name): pool.wanted for pool in status.scaling}
        awake = {model.name for model in status.models if model.state in ("ready", "loading")}
        self._most_ready = Counter(
            {
                (model, pool): min(most, wanted.get((model, pool), most))
                for (model, pool), most in (self._most_ready | ready).items()
                if model in awake
            }
        )
        self.models = sorted({model for model, _ in self._most_ready - ready})
