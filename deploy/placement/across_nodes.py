"""Places a config on a cluster, as rules and shares that hold on whichever nodes join."""

import math
from dataclasses import replace

from caravan.config.schema import Config
from caravan.deploy.placement.gpu_shares import ALONE_ON_A_CARD, gpus_kept_back, share_out
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.one_machine import count_replicas, divide_machine
from caravan.deploy.placement.per_node import PerNodeReplicas
from caravan.deploy.placement.placement import C, ModelPlacement, PoolPlacement, TargetPool


def place_on_cluster(config: Config, machine: Machine) -> list[ModelPlacement]:
    """Nodes may differ, and come and go. `machine` has the GPUs that are there so far."""
    here = divide_machine(config, machine)
    cluster = _ClusterShares(config, machine, here)
    placements = []
    for model in here:
        targets = [found for pool in model.targets for found in cluster.target_pools(pool)]
        draft = model.draft and cluster.helper_pool(model.draft, targets[0].node_share)
        encoder = model.encoder and cluster.helper_pool(model.encoder, targets[0].node_share)
        placements.append(ModelPlacement(model.config, targets, draft, encoder=encoder))
    return placements


class _ClusterShares:
    """Turns pools that were placed on one machine into pools that follow a cluster's nodes."""

    def __init__(self, config: Config, machine: Machine, here: list[ModelPlacement]) -> None:
        self._machine = machine
        targets, helpers = count_replicas(config, machine.gpus)
        self._reserved_gpus = gpus_kept_back(
            [(pool, n) for pool, n in targets if pool.replicas], helpers
        )
        if not machine.gpus:
            helpers = [(pool, n) for pool, n in helpers if pool.needs_gpu]
        self._shares = share_out(machine.gpus or self._reserved_gpus + 1, targets, helpers)
        # What the only pool of targets has of a card, however few cards have joined so far.
        is_lone = len(targets) == 1
        self._lone_share = share_out(1, [(targets[0][0], 1)], helpers).target if is_lone else 0.0
        per_node = [pool for model in here for pool in model.targets if not pool.config.replicas]
        self._pools_on_gpus = sum(map(self._may_use_gpu, per_node))
        alone = self._pools_on_gpus == 1 and not self._reserved_gpus
        beside = sum(model.helper_gpus for model in here)
        self._own_card = ALONE_ON_A_CARD if alone and beside + ALONE_ON_A_CARD <= 1 else 0.0
        lines = [pool for model in here for pool in model.targets if pool.stages > 1]
        following = per_node + [pool for pool in lines if pool.config.replicas]
        self._pools_on_cpus = sum(not pool.config.needs_gpu for pool in following)

    def target_pools(self, pool: TargetPool) -> list[TargetPool]:
        """Without a number of replicas it may become two: one for GPUs, and one for CPUs."""
        own = pool.config
        if pool.stages > 1:
            return [self._lines(pool)]
        if own.replicas:
            return [_on_gpu(pool, self._shares.target) if pool.gpus or own.needs_gpu else pool]
        rule = PerNodeReplicas(
            labels=own.label_selector,
            has_cpu_fallback=self._may_use_gpu(pool) and not own.needs_gpu,
            counts_unlabelled_gpus=self._machine.gpu_build or own.needs_gpu,
        )
        found = [self._one_per_gpu(pool, rule)] if self._may_use_gpu(pool) else []
        if not own.needs_gpu:
            on_cpu = replace(pool, gpus=0, cpus=0, node_share=1 / self._pools_on_cpus)
            found.append(replace(on_cpu, replicas=0 if pool.gpus else 1, per_node=rule))
        return sorted(found, key=lambda pool: not pool.replicas)

    def _lines(self, pool: TargetPool) -> TargetPool:
        """One pool, whose stages take GPUs and CPUs as they come."""
        own, rule = pool.config, PerNodeReplicas.for_lines(pool.config, self._machine.gpu_build)
        if not self._may_use_gpu(pool):
            rule = replace(rule, gpus=0)
        elif not own.replicas:
            per_gpu = (1 if own.gpus else self._shares.targets_per_gpu) / self._pools_on_gpus
            rule = replace(rule, reserved_gpus=self._reserved_gpus, per_gpu=per_gpu)
        gpu_share = own.gpus or self._lone_share or pool.gpus or self._shares.target or 1.0
        cpu_share = 1 / max(1, self._pools_on_cpus)
        gpus = gpu_share if pool.gpus or own.needs_gpu else 0.0
        lines = replace(
            pool,
            cpus=0,
            gpus=gpus,
            spread_gpus=ALONE_ON_A_CARD if gpus and self._lone_share > 0.5 else 0.0,
            per_node=rule,
            node_share=gpus or cpu_share,
            gpu_share=gpu_share,
            cpu_share=cpu_share,
            cpu_stages=0 if own.needs_gpu else max(0, pool.stages - self._machine.gpus),
        )
        return lines.on_node(self._machine)

    def helper_pool(self, pool: PoolPlacement[C], targets_share: float | None) -> PoolPlacement[C]:
        if pool.gpus or pool.config.needs_gpu:
            return _on_gpu(pool, self._shares.of_helper(pool.config), targets_share)
        return replace(pool, node_share=min(1.0, targets_share)) if targets_share else pool

    def _may_use_gpu(self, pool: TargetPool) -> bool:
        """False if other pools take every GPU: it would wait for one, though it asked for none."""
        undecided = pool.config.gpus is None and not self._machine.gpus
        return bool(pool.gpus or pool.config.needs_gpu or undecided)

    def _one_per_gpu(self, pool: TargetPool, rule: PerNodeReplicas) -> TargetPool:
        own = pool.config
        per_gpu = (1 if own.gpus else self._shares.targets_per_gpu) / self._pools_on_gpus
        gpus = math.ceil(own.gpus or 1)
        rule = replace(rule, gpus=gpus, reserved_gpus=self._reserved_gpus, per_gpu=per_gpu)
        count = pool.replicas if pool.gpus or own.needs_gpu else 0
        spread_gpus = self._own_card if own.gpus else 0.0
        pool = _on_gpu(pool, self._shares.target)
        return replace(pool, replicas=count, per_node=rule, spread_gpus=spread_gpus)


def _on_gpu(pool: PoolPlacement[C], default: float, share: float | None = None) -> PoolPlacement[C]:
    gpus = pool.gpus or default or 1.0
    cpus = pool.cpus if pool.config.threads else 0
    return replace(pool, gpus=gpus, cpus=cpus, node_share=share or gpus)
