"""Models that take turns and scale, in one host's memory."""

import pytest

from caravan.actors.router.models import ModelTable
from caravan.actors.router.scalers import ModelScalers
from caravan.cluster.routing.contexts import FixedPool
from caravan.cluster.routing.messages import Report
from caravan.cluster.routing.residency import UNLIMITED, Resources
from caravan.cluster.routing.scaling import Backlog, Load, ScaledPool
from caravan.cluster.specs import RoutedModel, RouterSpec
from caravan.cluster.status import ClusterStatus, ReplicaStatus

SIZES = {"ctx_size": 1000, "parallel": 1, "kv_total_cells": 1000}
LIMITS = {"min": 0, "max": 8, "up_delay_s": 0, "down_delay_s": 60}


def targets_under_load(host_bytes, can_grow=False):
    """Of two busy models, each with one target of 100 bytes so far."""
    models = tuple(
        RoutedModel(key=k, name=k, need=Resources(0, 100, 1), pinned=False) for k in "ab"
    )
    capacity = UNLIMITED._replace(host_bytes=host_bytes)
    spec = RouterSpec(name="router", models=models, capacity=capacity, can_grow=can_grow)
    pools = [ScaledPool(name=k, role="target", model=k, **LIMITS) for k in "ab"]
    scalers = ModelScalers(pools, lambda *_: None)
    table = ModelTable(spec, scalers)
    replicas = [ReplicaStatus(k, "target", k, "node", 1, "cpu", pool=k, **SIZES) for k in "ab"]
    status = ClusterStatus(replicas, {})
    for replica in replicas:
        scalers.observe(Report(replica))
    for key in "ab" * 5:
        backlog = Backlog([Load(20, 100, 5)], 2000)
        scalers.decide(key, replicas, backlog, table.spare_targets(key, status))
    return sum(pool.wanted for pool in scalers.status())


def test_awake_models_add_only_the_targets_that_the_host_has_memory_for():
    assert [targets_under_load(size) for size in (200, 399, 500, 10_000)] == [2, 3, 5, 16]


def test_a_cluster_that_can_grow_is_asked_for_them_all():
    assert targets_under_load(200, can_grow=True) == 16


class BesideAnIdleModel:
    """Model "a" has a pool of targets and a prefill pool. "b" is idle, and may be evicted."""

    def __init__(self, monkeypatch, *, fixed=(), host_bytes=1000):
        self._now_ms = 0.0
        monkeypatch.setattr("caravan.actors.router.models.clock_ms", lambda: self._now_ms)
        pools = {"target-a": "a", "prefill-a": "a", "target-b": "b"}
        spec = RouterSpec(
            name="router",
            models=(
                RoutedModel(key="a", name="a", need=Resources(0, 200, 1), pinned=bool(fixed)),
                RoutedModel(key="b", name="b", need=Resources(0, 100, 1), pinned=False),
            ),
            scaled=tuple(
                ScaledPool(name=p, role="target", model=m, prefills_only="prefill" in p, **LIMITS)
                for p, m in pools.items()
                if p not in fixed
            ),
            fixed=tuple(FixedPool(pool, "a", 0, "prefill" in pool) for pool in fixed),
            capacity=UNLIMITED._replace(host_bytes=host_bytes),
        )
        self._scalers = ModelScalers(spec.scaled, lambda *_: None)
        self.table, self.status = ModelTable(spec, self._scalers), ClusterStatus([], {})
        self.wake("b")
        self.start("target-b")

    def wake(self, model):
        self._scalers.decide(model, [], Backlog([Load(1)]), 0)

    def start(self, pool):
        fields = {"pool": pool, "prefills_only": "prefill" in pool, **SIZES}
        self.status.replicas.append(
            ReplicaStatus(pool, "target", pool[-1], "n", 1, "cpu", **fields)
        )

    def evicted_within_a_minute(self):
        self.table.decide(self.status, ())
        self._now_ms += 60_000
        return self.table.decide(self.status, ())[1]


@pytest.mark.parametrize(("host_bytes", "evictions"), [(300, 0), (299, 1)])
def test_a_prefill_replica_is_not_a_second_copy_of_its_model(monkeypatch, host_bytes, evictions):
    host = BesideAnIdleModel(monkeypatch, host_bytes=host_bytes)
    host.wake("a")
    host.start("target-a")
    host.start("prefill-a")
    assert len(host.evicted_within_a_minute()) == evictions


def test_a_model_that_only_its_prefill_pool_pins_sleeps_and_evicts_no_other(monkeypatch):
    host = BesideAnIdleModel(monkeypatch, fixed=["prefill-a"])
    host.start("prefill-a")
    assert host.evicted_within_a_minute() == []
    assert host.table.named(host.status).models[0].state == "asleep"


@pytest.mark.parametrize(("loading", "evicted"), [("prefill-a", ["b"]), ("target-a", [])])
def test_room_is_made_until_a_target_that_decodes_has_a_device(monkeypatch, loading, evicted):
    host = BesideAnIdleModel(monkeypatch, fixed=["target-a", "prefill-a"])
    host.table.note_loading("a", loading)
    assert host.evicted_within_a_minute() == evicted
