"""How many replicas each pool should have, from its model's load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from caravan.cluster.routing.messages import Report
from caravan.cluster.status import PoolStatus, ReplicaStatus, Role

_KV_TARGET = 0.8  # sequences grow, and a full cache preempts
_BUSY_TARGET = 0.7  # targets wait for a draft actor that is at work for another
_FILES_PER_ENCODER = 2  # one that it encodes, and one that waits
_PROMPTS_PER_PREFILLER = 2  # likewise
_LONG_WAIT_MS = 1000.0
_BUSY_WINDOW_MS = 3000.0  # several reports long, since they come unevenly
_NEVER_S = 1e8  # three years: a longer delay stands for "never"


@dataclass(frozen=True, kw_only=True)
class ScaledPool:
    name: str
    role: Role
    model: str
    min: int
    max: int
    up_delay_s: float
    down_delay_s: float
    ctx_size: int = 0  # as configured; 0 leaves it to a replica to say
    prefills_only: bool = False


class Load(NamedTuple):
    """Sequences that wait, or that one target has."""

    sequences: int
    cells: int = 0
    prompt_tokens: int = 0  # the context that a target needs for one of them


class Backlog(NamedTuple):
    """What waits for one model in the router."""

    loads: Sequence[Load] = ()
    wait_ms: float = 0.0  # of the oldest
    files: int = 0  # that wait for a first encoder


class _Pool:
    def __init__(self, spec: ScaledPool) -> None:
        self.spec = spec
        self.wanted = spec.min
        self.example: ReplicaStatus | None = None  # the last to report, kept while it is empty
        self._needed_ms: dict[int, float] = {}  # when each number was last the need

    @property
    def ctx_size(self) -> int:
        return self.example.ctx_size if self.example else self.spec.ctx_size

    def status(self) -> PoolStatus:
        s = self.spec
        sizes = s.min, s.max, self.wanted, self.ctx_size
        return PoolStatus(s.name, s.role, s.model, *sizes, s.prefills_only)

    def may_take(self, prompt_tokens: int) -> bool:
        return not 0 < self.ctx_size < prompt_tokens

    def reset(self) -> None:
        self.wanted = self.spec.min
        self._needed_ms.clear()

    def hold(self, replicas: int, now_ms: float) -> None:
        self.wanted = max(self.wanted, min(replicas, self.spec.max))
        self._needed_ms[self.wanted] = now_ms

    def wake(self, now_ms: float) -> None:
        """An empty pool gets its first replica without waiting for `up_delay_s`."""
        if not self.wanted:
            self.hold(1, now_ms)

    def follow(self, need: int, now_ms: float) -> None:
        """Rises to the least need within `up_delay_s`; falls to the most within `down_delay_s`."""

        def within(delay_s: float) -> list[int]:
            return [n for n, ms in self._needed_ms.items() if now_ms - ms <= 1000 * delay_s]

        if not self._needed_ms:
            self.hold(self.wanted, now_ms)
        self._needed_ms[max(self.spec.min, min(need, self.spec.max))] = now_ms
        risen = max(self.wanted, min(within(self.spec.up_delay_s)))
        self.wanted = min(risen, max(within(self.spec.down_delay_s)))

    def follow_within(self, need: int, spare: float, now_ms: float) -> float:
        """Adds at most `spare` replicas besides its first, and returns how many are left."""
        held = max(1, self.wanted)
        self.follow(int(min(need, held + spare)), now_ms)
        return spare - max(0, self.wanted - held)


class _Meter(NamedTuple):
    """`busy` is the share of its time that a draft actor spent in steps, up to `since_ms`."""

    since_ms: float
    steps: int
    busy: float


class Scaler:
    """Sizes one model's pools. Earlier pools of targets grow first; fixed ones count as room."""

    def __init__(self, pools: list[ScaledPool]) -> None:
        self._pools = {spec.name: _Pool(spec) for spec in pools}
        self._targets = [pool for pool in self._pools.values() if pool.status().takes_requests]
        self._prefillers = [pool for pool in self._pools.values() if pool.spec.prefills_only]
        self._drafts = [pool for pool in self._pools.values() if pool.spec.role == "draft"]
        self._encoders = [pool for pool in self._pools.values() if pool.spec.role == "encoder"]
        self._work: dict[str, int] = {}  # requests served plus steps taken, by replica
        self._meters: dict[str, _Meter] = {}  # by draft
        self._keep_alive_s: float | None = None  # a client's, in place of `down_delay_s`
        self._active_ms = 0.0

    @property
    def on_demand(self) -> bool:
        """Whether it may have no target until a request comes."""
        return any(not pool.spec.min for pool in self._targets)

    @property
    def asleep(self) -> bool:
        return self.on_demand and not any(pool.wanted for pool in self._targets)

    @property
    def lacks_encoder(self) -> bool:
        """Whether it is awake, and its pool of encoders is not."""
        return not self.asleep and any(not pool.wanted for pool in self._encoders)

    @property
    def context_tokens(self) -> int:
        """The longest sequence that a pool is known to take, even one that is empty now."""
        return max((pool.ctx_size for pool in self._targets), default=0)

    def wanted(self, pool: str) -> int:
        return self._pools[pool].wanted

    def adopt(self, pool: str, replicas: int, now_ms: float) -> None:
        """A new router starts from what runs, so its restart stops no replica."""
        self._pools[pool].hold(replicas, now_ms)
        self._active_ms = now_ms

    def keep_alive(self, idle_s: float, now_ms: float) -> None:
        """Its last target goes after this long without work. That holds until it sleeps."""
        self._keep_alive_s, self._active_ms = idle_s, now_ms

    def sleeps_in_s(self, now_ms: float) -> float | None:
        if not self._targets or any(pool.spec.min for pool in self._targets):
            return None
        idle_s = self._keep_alive_s
        if idle_s is None:
            idle_s = max(pool.spec.down_delay_s for pool in self._targets)
        left_s = max(0.0, idle_s - (now_ms - self._active_ms) / 1000)
        return left_s if left_s < _NEVER_S else None

    def sleep(self) -> None:
        """Takes every pool to its minimum at once, whatever the delays."""
        self._keep_alive_s = None
        for pool in self._pools.values():
            pool.reset()

    def status(self) -> list[PoolStatus]:
        return [pool.status() for pool in self._pools.values()]

    def observe(self, report: Report, now_ms: float) -> None:
        status = report.status
        if pool := self._pools.get(status.pool):
            pool.example = status
        if status.role == "draft":
            meter = self._meters.setdefault(status.id, _Meter(now_ms, status.steps, 0.0))
            if (elapsed_ms := now_ms - meter.since_ms) >= _BUSY_WINDOW_MS:
                busy = min(1.0, (status.steps - meter.steps) * report.step_ms / elapsed_ms)
                self._meters[status.id] = _Meter(now_ms, status.steps, busy)

    def decide(
        self,
        replicas: list[ReplicaStatus],
        backlog: Backlog,
        now_ms: float,
        spare: float = math.inf,
    ) -> None:
        """There is room for `spare` more targets, besides the first of each pool."""
        targets = [r for r in replicas if r.role == "target" and not r.prefills_only]
        encoders = [replica for replica in replicas if replica.role == "encoder"]
        drafts = [replica for replica in replicas if replica.role == "draft"]
        self._meters = {d.id: self._meters[d.id] for d in drafts if d.id in self._meters}
        at_work = self._pools_at_work([*targets, *encoders])
        if active := bool(at_work or backlog.loads):
            self._active_ms = now_ms
        elif self._keep_alive_s is not None and self.sleeps_in_s(now_ms) == 0:
            self.sleep()
            return

        for pool, need in self._targets_needed(targets, backlog, now_ms).items():
            spare = pool.follow_within(max(need, pool.spec.name in at_work), spare, now_ms)
        self._size_prefillers([r for r in replicas if r.prefills_only], active, spare, now_ms)
        self._size_drafts(drafts, sum(t.state == "ready" for t in targets), active, now_ms)
        self._size_encoders(encoders, backlog.files, at_work, now_ms)

    def _pools_at_work(self, replicas: list[ReplicaStatus]) -> set[str]:
        """A short request comes and goes between two decisions, so the counters are read too."""
        before, self._work = self._work, {r.id: r.served + r.steps for r in replicas}
        return {r.pool for r in replicas if r.busy or self._work[r.id] > before.get(r.id, 0)}

    def _targets_needed(
        self, targets: list[ReplicaStatus], backlog: Backlog, now_ms: float
    ) -> dict[_Pool, int]:
        """If no ready target could take the longest waiting prompt, it also wakes a pool."""
        ready = [target for target in targets if target.state == "ready"]
        needs = self._room_needed([*backlog.loads, *map(_load_of, targets)], ready)
        awake = [pool for pool in self._targets if pool.wanted]
        if self._keep_alive_s is not None and awake and not any(needs.values()):
            needs[awake[0]] = 1
        longest_tokens = max((load.prompt_tokens for load in backlog.loads), default=0)
        eligible = [pool for pool in self._targets if pool.may_take(longest_tokens)]
        if backlog.wait_ms >= _LONG_WAIT_MS:  # whatever the sums say, there is no room
            for pool in eligible:
                if (count := sum(t.pool == pool.spec.name for t in ready)) < pool.spec.max:
                    needs[pool] = max(needs[pool], count + 1)
                    break
        servable = any(target.ctx_size >= longest_tokens for target in ready)
        if backlog.loads and eligible and not servable:
            woken = max(eligible, key=lambda pool: pool.wanted > 0)
            needs[woken] = max(needs[woken], 1)
            woken.wake(now_ms)
        return needs

    def _size_prefillers(
        self, prefillers: list[ReplicaStatus], active: bool, spare: float, now_ms: float
    ) -> None:
        prompts = sum(r.running + r.waiting for r in prefillers)
        prompts -= _PROMPTS_PER_PREFILLER * sum(r.pool not in self._pools for r in prefillers)
        for pool in self._prefillers:
            if active:  # with no replica there is no queue to measure
                pool.wake(now_ms)
            need = math.ceil(prompts / _PROMPTS_PER_PREFILLER)
            spare = pool.follow_within(max(need, active), spare, now_ms)
            prompts -= pool.wanted * _PROMPTS_PER_PREFILLER

    def _size_drafts(
        self, drafts: list[ReplicaStatus], ready_targets: int, active: bool, now_ms: float
    ) -> None:
        for pool in self._drafts:
            if active:  # with no draft there is no load to measure
                pool.wake(now_ms)
            # A target drafts with one actor, so more drafts than targets would stand idle.
            need = min(self._drafts_needed(drafts), ready_targets)
            pool.follow(max(1, need) if active else 0, now_ms)

    def _size_encoders(
        self, encoders: list[ReplicaStatus], waiting_files: int, at_work: set[str], now_ms: float
    ) -> None:
        """Text needs no encoder, so a pool that may be empty waits for a file."""
        files = waiting_files + sum(encoder.running + encoder.waiting for encoder in encoders)
        for pool in self._encoders:
            if files:
                pool.wake(now_ms)
            need = math.ceil(files / _FILES_PER_ENCODER)
            pool.follow(max(need, int(pool.spec.name in at_work)), now_ms)

    def _room_needed(self, loads: list[Load], ready: list[ReplicaStatus]) -> dict[_Pool, int]:
        """Long sequences first, since fewer pools can take them. The rest fill what they leave."""
        needs = {pool: pool.spec.min for pool in self._targets}
        fixed = [target for target in ready if target.pool not in self._pools]
        contexts = {pool.ctx_size for pool in self._targets} | {t.ctx_size for t in fixed}
        for least_tokens in sorted({0, *(tokens + 1 for tokens in contexts)}, reverse=True):
            longer = [load for load in loads if load.prompt_tokens >= least_tokens]
            total = Load(sum(load.sequences for load in longer), sum(load.cells for load in longer))
            if not total.sequences:
                continue
            shares = {p: _share(p.example, total) for p in needs if p.may_take(least_tokens)}
            left = 1.0 - sum(_share(t, total) for t in fixed if t.ctx_size >= least_tokens)
            left -= sum(needs[pool] * share for pool, share in shares.items())
            for pool, share in shares.items():
                more = min(max(0, math.ceil(left / share - 1e-6)), pool.spec.max - needs[pool])
                needs[pool] += more
                left -= more * share
        return needs

    def _drafts_needed(self, drafts: list[ReplicaStatus]) -> int:
        sequences = sum(d.running / max(1, d.parallel) for d in drafts) / _KV_TARGET
        cells = sum(d.kv_used_cells / max(1, d.kv_total_cells) for d in drafts) / _KV_TARGET
        busy = sum(meter.busy for meter in self._meters.values()) / _BUSY_TARGET
        return math.ceil(max(sequences, cells, busy) - 1e-6)


def _load_of(target: ReplicaStatus) -> Load:
    """A target reports no lengths, so its sequences count as long as their mean."""
    mean_tokens = min(target.ctx_size, target.kv_used_cells // max(1, target.running))
    return Load(target.running + target.waiting, target.kv_used_cells, mean_tokens)


def _share(replica: ReplicaStatus | None, load: Load) -> float:
    """How much of the load one replica holds: at least a sequence, which cannot split."""
    if replica is None:
        return 1.0
    by_cells = _KV_TARGET * (replica.kv_total_cells or math.inf) / max(1, load.cells)
    return max(1 / load.sequences, min(1.0, replica.parallel / load.sequences, by_cells))
