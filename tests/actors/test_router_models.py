"""Models that take turns and scale, in one host's memory."""

from caravan.actors.router.models import ModelTable
from caravan.actors.router.scalers import ModelScalers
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
