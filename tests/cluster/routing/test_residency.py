"""Models that take turns, on a simulated clock."""

import random
from dataclasses import replace

import pytest

from caravan.cluster.routing.residency import UNLIMITED, Claim, Residency, Resources, total

GB = 1e9
ROOM = UNLIMITED._replace(host_bytes=10 * GB)
READY = {"awake": True, "present": True, "placed": True, "loaded": True}


def claim(gb=4, **state):
    return Claim(Resources(0, gb * GB, 1), **state)


def settled(claims, room=ROOM):
    residency = Residency()
    residency.decide(claims, room, False, 0)
    return residency


def test_the_least_recently_used_idle_model_gives_way_and_its_room_is_awaited():
    claims = {"old": claim(**READY), "new": claim(**READY), "third": claim()}
    residency = settled(claims)
    residency.use("old", 100)
    residency.use("new", 200)
    claims["third"] = claim(wanted=True)
    assert residency.decide(claims, ROOM, False, 1000) == ([], ["old"])
    claims["old"] = claim(present=True)  # it drains
    assert residency.decide(claims, ROOM, False, 1100) == ([], [])
    claims["old"] = claim()
    assert residency.decide(claims, ROOM, False, 1200) == (["third"], [])
    assert residency.evicted == {"old"}


def test_a_model_that_has_just_woken_is_not_spared_at_the_cost_of_one_used_since():
    claims = {"favourite": claim(**READY), "third": claim()}
    residency = settled(claims)
    claims["fresh"] = claim(**READY)
    residency.decide(claims, ROOM, False, 5000)
    residency.use("favourite", 5100)
    claims["third"] = claim(wanted=True)
    assert residency.decide(claims, ROOM, False, 5200) == ([], [])
    assert residency.decide(claims, ROOM, False, 5600) == ([], ["fresh"])


def test_a_pinned_model_stays_and_a_busy_one_has_its_turn():
    claims = {"pinned": claim(pinned=True, **READY), "busy": claim(busy=True, **READY)}
    residency = settled(claims)
    claims["next"] = claim(wanted=True)
    assert residency.decide(claims, ROOM, False, 1500) == ([], [])
    assert residency.decide(claims, ROOM, False, 2500) == ([], ["busy"])


def test_a_cluster_that_can_grow_is_asked_for_a_node_at_once():
    claims = {"busy": claim(8, busy=True, **READY), "next": claim(8, wanted=True)}
    assert Residency().decide(claims, ROOM, True, 0) == (["next"], [])


def test_a_model_that_finds_no_device_though_the_sums_fit_evicts_another():
    claims = {"idle": claim(**READY), "unplaced": claim(awake=True, busy=True)}
    residency = settled(claims)
    assert residency.decide(claims, ROOM, False, 9000) == ([], [])
    assert residency.decide(claims, ROOM, False, 11_000) == ([], ["idle"])


def test_a_crash_evicts_nobody():
    claims = {"other": claim(**READY), "crashes": claim(**READY)}
    residency = settled(claims)
    claims["crashes"] = claim(awake=True, busy=True)
    assert residency.decide(claims, ROOM, False, 60_000) == ([], [])


def test_a_model_that_waits_for_a_gpu_evicts_none_from_the_cpu():
    claims = {"idle": claim(**READY), "gpu": Claim(Resources(1, 0, 1), pinned=True, awake=True)}
    assert settled(claims).decide(claims, ROOM, False, 60_000) == ([], [])


def test_only_a_model_that_holds_what_is_short_gives_way():
    room, on_gpu = ROOM._replace(gpus=1), Resources(1, GB, 1)
    claims = {"cpu": claim(**READY), "gpu": Claim(on_gpu, **READY)}
    residency = settled(claims, room)
    residency.use("gpu", 100)
    claims["next"] = Claim(on_gpu, wanted=True)
    assert residency.decide(claims, room, False, 1000) == ([], ["gpu"])


def test_models_on_the_cpu_take_turns_while_a_pinned_one_waits_for_a_node_with_a_gpu():
    room = ROOM._replace(gpus=0)
    claims = {"idle": claim(**READY), "gpu": Claim(Resources(1, 0, 1), pinned=True, awake=True)}
    residency = settled(claims, room)
    claims["next"] = claim(wanted=True)
    assert residency.decide(claims, room, False, 1000) == (["next"], [])


def test_a_model_gives_way_only_once_to_a_pinned_one_that_never_finds_a_place():
    claims = {"busy": claim(busy=True, **READY), "pinned": claim(pinned=True, awake=True)}
    residency = settled(claims)
    evictions = [residency.decide(claims, ROOM, False, 11_000 * n)[1] for n in range(1, 4)]
    assert evictions == [["busy"], [], []]


def test_a_model_that_finds_no_device_gives_up_its_room_once_nobody_waits_for_it():
    claims = {"stuck": claim(8, awake=True, busy=True), "next": claim(wanted=True)}
    residency = settled(claims)
    assert residency.decide(claims, ROOM, False, 60_000) == ([], [])
    claims["stuck"] = claim(8, awake=True)
    assert residency.decide(claims, ROOM, False, 61_000) == (["next"], ["stuck"])


def test_a_new_pinned_model_waits_for_the_room_that_it_clears():
    claims = {"idle": claim(8, **READY)}
    residency = settled(claims)
    claims["new"] = claim(pinned=True, awake=True, present=True)
    assert residency.decide(claims, ROOM, False, 1000) == ([], ["idle"])
    assert residency.crowded
    claims["idle"] = claim(8)
    residency.decide(claims, ROOM, False, 1100)
    assert not residency.crowded


@pytest.mark.parametrize("seed", range(10))
def test_memory_is_never_overcommitted_and_no_model_starves(seed):
    """Two models are asked for without a pause, and the others now and then."""
    rng, residency = random.Random(seed), Residency()
    claims = {f"m{n}": claim(rng.uniform(1, 7)) for n in range(5)} | {
        "p": claim(2, pinned=True, **READY)
    }
    asked_ms, due_ms, served = {}, {}, set()
    for now_ms in range(0, 300_000, 100):
        for n in range(5):
            if n < 2 or rng.random() < 0.005:
                asked_ms.setdefault(f"m{n}", now_ms)
        for name, one in claims.items():
            if due_ms.get(name) == now_ms:  # it has loaded, or drained
                one = replace(one, present=one.awake, placed=one.awake, loaded=one.awake)
            claims[name] = replace(one, busy=name in asked_ms, wanted=name in asked_ms)
            if one.awake and one.loaded and asked_ms.pop(name, None) is not None:
                served.add(name)
        woken, evicted = residency.decide(claims, ROOM, False, now_ms)
        for name in (*woken, *evicted):
            wakes = name in woken
            claims[name] = replace(
                claims[name], awake=wakes, present=True, placed=wakes, loaded=False
            )
            due_ms[name] = now_ms + 100 * rng.randint(1, 20)
        assert total(one.need for one in claims.values() if one.present).fits_in(ROOM)
        assert now_ms - min(asked_ms.values(), default=now_ms) < 45_000
    assert len(served) == 5
