"""The router actor's list of models: their names, and which of them are in memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import TypeVar

from msgspec.structs import replace

from caravan.actors.router.scalers import ModelScalers
from caravan.actors.worker import clock_ms
from caravan.cluster.routing.residency import Claim, Residency, Resources, total
from caravan.cluster.specs import RoutedModel, RouterSpec
from caravan.cluster.status import ClusterStatus, ModelStatus, ReplicaStatus

Size = TypeVar("Size", int, float)


class ModelTable:
    """Replicas and requests go by a model's key, which is one version of it. Clients see names."""

    def __init__(self, spec: RouterSpec, scalers: ModelScalers) -> None:
        self.residency = Residency()
        self.loading: set[str] = set()  # a target has its device, and has yet to report
        self._scalers = scalers
        self._models: dict[str, RoutedModel] = {}
        self.follow(spec)

    def follow(self, spec: RouterSpec) -> None:
        """A model that has left the spec is kept until its replicas have gone."""
        self._spec = spec
        self._listed = {model.key for model in spec.models}
        self._models |= {model.key: model for model in spec.models}

    def __contains__(self, key: str) -> bool:
        """A router that follows no registry takes any model."""
        return key in self._listed or not self._spec.registry[1]

    def name_of(self, key: str) -> str:
        return self._models[key].name if key in self._models else key

    def is_evictable(self, key: str) -> bool:
        return key in self._models and not self._models[key].pinned

    def is_prefill_pool(self, pool: str) -> bool:
        spec = self._spec
        return any(p.prefills_only and p.name == pool for p in spec.scaled) or any(
            p.prefills_only and p.name == pool for p in spec.fixed
        )

    def note_loading(self, key: str, pool: str) -> None:
        """A prefill replica's device does not show that there is one for a target."""
        if not self.is_prefill_pool(pool):
            self.loading.add(key)

    def forget_departed(self, replicas: list[ReplicaStatus]) -> list[str]:
        """Returns the models that have left the spec and have no replica any more."""
        gone = self._models.keys() - self._listed - {replica.model for replica in replicas}
        for key in gone:
            del self._models[key]
        self.loading &= self._listed
        return list(gone)

    def decide(self, status: ClusterStatus, wanted: Collection[str]) -> tuple[list[str], list[str]]:
        """The models to wake, and those to evict."""
        claims = self._claims(status, wanted)
        return self.residency.decide(claims, self._spec.capacity, self._spec.can_grow, clock_ms())

    def spare_targets(self, key: str, status: ClusterStatus) -> float:
        """How many more fit in the host's free memory. Ray itself hands out no GPU twice."""
        each = self._models[key].need.host_bytes if self.is_evictable(key) else 0
        if self._spec.can_grow or not each:
            return math.inf
        claims = self._claims(status, ()).items()
        held = total(claim.need for k, claim in claims if k == key or claim.awake or claim.present)
        return self._spec.capacity.less(held).host_bytes / each

    def _claims(self, status: ClusterStatus, wanted: Collection[str]) -> dict[str, Claim]:
        replicas: defaultdict[str, list[ReplicaStatus]] = defaultdict(list)
        for replica in status.replicas:
            replicas[replica.model].append(replica)
        failing = {failure.model for failure in status.failures if not failure.prefills_only}

        def claim(model: RoutedModel) -> Claim:
            key, own = model.key, replicas[model.key]
            loaded = key in failing or any(replica.takes_requests for replica in own)
            awake = not (model.retired if model.pinned else self._scalers[key].asleep)
            # Its need has a replica of every pool, so only the largest pool multiplies it.
            planned = [p.wanted for p in self._scalers[key].status() if p.role == "target"]
            copies = max(Counter(r.pool for r in own if r.role == "target").values(), default=1)
            gpus, host_bytes, models = model.need
            return Claim(
                model.need
                if model.pinned
                else Resources(gpus * copies, host_bytes * max([copies, *planned]), models),
                model.pinned,
                awake=awake and key in self._listed,
                present=bool(own) or (model.pinned and key in self._listed),
                placed=loaded or key in self.loading or self._wants_no_target(key),
                loaded=loaded,
                busy=key in wanted or any(r.busy for r in own if r.role != "draft"),
                wanted=key in wanted and key in self._listed,
            )

        return {key: claim(model) for key, model in self._models.items()}

    def _wants_no_target(self, key: str) -> bool:
        """This holds for a pinned model too, if only its prefill pool pins it."""
        return self._scalers[key].asleep and all(
            pool.prefills_only for pool in self._spec.fixed if pool.model == key
        )

    def named(self, status: ClusterStatus) -> ClusterStatus:
        """The status as clients see it, with each model's name in place of its key."""
        name, ready = self.name_of, {r.model for r in status.replicas if r.takes_requests}
        queued: defaultdict[str, int] = defaultdict(int)
        for key, count in status.queued.items():
            queued[name(key)] += count

        def largest(by_key: dict[str, Size]) -> dict[str, Size]:
            return {name(key): by_key[key] for key in sorted(by_key, key=by_key.__getitem__)}

        return ClusterStatus(
            [replace(replica, model=name(replica.model)) for replica in status.replicas],
            dict(queued),
            [replace(failure, model=name(failure.model)) for failure in status.failures],
            largest(status.queue_wait_ms),
            [replace(pool, model=name(pool.model)) for pool in status.scaling],
            largest(status.context_tokens),
            [self._status_of(model, model.key in ready) for model in self._spec.models],
        )

    def _status_of(self, model: RoutedModel, is_ready: bool) -> ModelStatus:
        status, key = ModelStatus(model.name, "loading", model.pinned, [*model.adapters]), model.key
        if model.retired:
            status.state = "unloading"
        elif key in self.residency.waiting:
            status.state = "waiting"
        elif self._wants_no_target(key):
            status.state = "evicted" if key in self.residency.evicted else "asleep"
        elif is_ready:
            status.state = "ready"
            status.sleeps_in_s = self._scalers[key].sleeps_in_s(clock_ms())
        return status
