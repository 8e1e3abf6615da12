from msgspec.structs import replace

from caravan.cluster.routing.messages import Report
from caravan.cluster.routing.scaling import Backlog, Load, ScaledPool, Scaler
from caravan.cluster.status import ReplicaStatus

NOTHING = Backlog()
ONE_WAITS = Backlog([Load(sequences=1, cells=100, prompt_tokens=50)])


def pool(name="gpu", role="target", **settings):
    limits = {"min": 0, "max": 8, "up_delay_s": 5, "down_delay_s": 30} | settings
    return ScaledPool(name=name, role=role, model="m", **limits)


def replica(name="a", pool="gpu", role="target", **load):
    sizes = {"ctx_size": 1000, "parallel": 10, "kv_total_cells": 1000} | load
    return ReplicaStatus(name, role, "m", "node", 1, "cpu", pool=pool, **sizes)


class Clock:
    def __init__(self, *pools):
        self.scaler, self.now_ms = Scaler(list(pools)), 0.0

    def run(self, seconds, replicas=(), backlog=NOTHING, step_ms=0.0):
        """Returns what each pool wants at the end."""
        for _ in range(seconds):
            self.now_ms += 1000
            for status in replicas:
                self.scaler.observe(Report(status, step_ms=step_ms), self.now_ms)
            self.scaler.decide(list(replicas), backlog, self.now_ms)
        return [pool.wanted for pool in self.scaler.status()]


def test_the_first_request_wakes_one_replica_at_once_however_long_it_loads():
    clock = Clock(pool())
    assert clock.run(100) == [0]
    assert clock.run(1, backlog=ONE_WAITS) == [1]
    assert clock.run(100, backlog=Backlog([Load(500, 50_000, 50)], 100_000)) == [1]


def test_kv_pressure_adds_replicas_after_the_delay():
    clock = Clock(pool(min=1))
    assert clock.run(60, [replica(running=4, kv_used_cells=790, kv_cached_cells=210)]) == [1]
    assert clock.run(4, [replica(running=4, kv_used_cells=900)]) == [1]
    assert clock.run(2, [replica(running=4, kv_used_cells=900)]) == [2]
    assert clock.run(100, [replica(running=4, kv_used_cells=900)]) == [2]  # while it loads


def test_a_spike_shorter_than_the_delay_adds_none():
    clock = Clock(pool(min=1))
    for _ in range(5):
        assert clock.run(4, [replica(running=10)], Backlog([Load(30, 0, 5)], 2000)) == [1]
        assert clock.run(1, [replica(running=1)]) == [1]


def test_one_long_sequence_cannot_be_split():
    assert Clock(pool(min=1)).run(60, [replica(running=1, kv_used_cells=990)]) == [1]


def test_a_queue_is_sized_by_its_seats_up_to_max():
    assert Clock(pool(min=1)).run(9, [replica(running=10)], Backlog([Load(25, 0, 5)])) == [4]
    assert Clock(pool(min=1)).run(9, [replica(running=10)], Backlog([Load(900, 0, 5)])) == [8]


def test_a_long_wait_adds_one_even_when_the_sums_say_that_there_is_room():
    busy = [replica(running=1)]
    assert Clock(pool(min=1)).run(9, busy, ONE_WAITS._replace(wait_ms=500)) == [1]
    assert Clock(pool(min=1)).run(9, busy, ONE_WAITS._replace(wait_ms=1500)) == [2]


def test_it_falls_to_the_recent_peak_and_then_to_nothing():
    clock = Clock(pool())
    three = [replica(name, running=10) for name in "abc"]
    assert clock.run(9, three) == [3]
    lighter = [replace(status, running=5) for status in three]
    assert (clock.run(30, lighter), clock.run(1, lighter)) == ([3], [2])
    idle = [replica("a"), replica("b")]
    assert (clock.run(30, idle), clock.run(1, idle)) == ([2], [0])
    assert clock.scaler.context_tokens == 1000


def test_requests_too_short_to_be_seen_running_keep_it_awake():
    clock = Clock(pool())
    clock.run(1, backlog=ONE_WAITS)
    assert [clock.run(20, [replica(served=n)]) for n in range(1, 6)] == [[1]] * 5
    assert clock.run(20, [replica(served=5)]) == [0]


def test_a_new_router_stops_nothing_before_the_delay():
    clock = Clock(pool())
    clock.scaler.adopt("gpu", 3, clock.now_ms)
    assert (clock.run(30), clock.run(1)) == ([3], [0])


def test_fixed_pools_count_as_room_and_earlier_pools_grow_first():
    clock = Clock(pool(max=2), pool("cpu"))
    fixed = replica("f", pool="fixed", running=10)
    assert clock.run(60, [fixed]) == [0, 0]
    replicas = [fixed, replica("a", running=10), replica("b", running=10)]
    assert clock.run(9, replicas) == [2, 0]
    assert clock.run(9, replicas, Backlog([Load(5, 0, 5)], 2000)) == [2, 1]


def test_a_long_prompt_wakes_the_pool_that_can_take_it():
    clock = Clock(pool("short", ctx_size=1000), pool("long", ctx_size=9000))
    waiting = Backlog([Load(1, 100, 5000)])
    assert clock.run(1, [replica(pool="fixed")], waiting) == [0, 1]


def test_a_pool_grows_only_for_sequences_that_it_can_take():
    def wanted(replicas, *loads):
        clock = Clock(pool("short", min=1, ctx_size=1000), pool("long", ctx_size=9000))
        return clock.run(60, [replica("s", "short"), *replicas], Backlog(loads))

    def long(name, sequences):
        sizes = {"ctx_size": 9000, "kv_total_cells": 25_000}
        return replica(name, "long", **sizes, running=sequences, kv_used_cells=5000 * sequences)

    assert wanted([long("a", 4)], *[Load(1, 5000, 5000)] * 8) == [1, 3]
    assert wanted([long(name, 4) for name in "abc"]) == [1, 3]
    assert wanted([long("a", 0)], Load(1, 5000, 5000), *[Load(1, 10, 5)] * 79) == [7, 1]


def test_drafts_wake_with_their_targets_and_grow_on_their_own_load():
    clock = Clock(pool(min=3, max=3), pool("draft", "draft"))
    targets = [replica(name, running=1) for name in "abc"]
    assert clock.run(1, targets) == [3, 1]

    def drafting(seconds, steps_each_s):
        for _ in range(seconds):
            steps[0] += steps_each_s
            draft = replica("d", "draft", "draft", running=3, steps=steps[0])
            wanted = clock.run(1, [*targets, draft], step_ms=10)
        return wanted[1]

    steps = [0]
    assert (drafting(20, 60), drafting(20, 90)) == (1, 2)
    crowded = replica("d", "draft", "draft", running=100)
    assert clock.run(9, [*targets, crowded]) == [3, 3]  # no more than there are targets
    assert clock.run(31, [replica("a"), crowded]) == [3, 0]


def test_keep_alive_takes_the_place_of_the_delay_until_the_model_sleeps():
    clock, idle = Clock(pool(), pool("draft", "draft")), [replica()]
    for keep_alive_s in (5, 100):
        assert clock.run(1, backlog=ONE_WAITS) == [1, 1]
        clock.scaler.keep_alive(keep_alive_s, clock.now_ms)
        assert clock.run(200, [replica(running=1)])[0] == 1
        assert clock.run(keep_alive_s - 1, idle)[0] == 1
        assert clock.scaler.sleeps_in_s(clock.now_ms) == 1
        assert clock.run(1, idle) == [0, 0]
    clock.run(1, backlog=ONE_WAITS)
    assert (clock.run(29, idle)[0], clock.run(2, idle)[0]) == (1, 0)


def test_keep_alive_can_be_for_ever_and_never_stops_a_pinned_pool():
    clock = Clock(pool())
    clock.run(1, backlog=ONE_WAITS)
    clock.scaler.keep_alive(float("inf"), clock.now_ms)
    assert (clock.run(500, [replica()]), clock.scaler.sleeps_in_s(clock.now_ms)) == ([1], None)
    clock = Clock(pool(min=1), pool("extra"))
    clock.scaler.keep_alive(0, clock.now_ms)
    assert (clock.run(5, [replica()]), clock.scaler.sleeps_in_s(clock.now_ms)) == ([1, 0], None)
