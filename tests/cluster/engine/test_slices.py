"""Sequences with different LoRA adapters on one engine."""

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from caravan.cluster.groups import RequestGroup, settings_of
from caravan.cluster.messages import Sequence, adapter_set
from caravan.cluster.status import ReplicaStatus
from tests.support.scripted import MEMORIES, Harness, ScriptedBackend

NAMES = {"f0": "sql", "f1": "terse", "f2": "poet", "f3": "legal"}
SETS = [adapter_set([(fingerprint, 1)]) for fingerprint in NAMES]
PROMPT = list(range(1, 60)) * 2


def harness_with(switch_ms=0.0, settings=None, **limits):
    backend = ScriptedBackend(adapters=NAMES, **limits)
    backend.switch_ms = switch_ms
    return Harness(backend, **{"speculation": "off"} if settings is None else settings)


def streams(sets, each, max_tokens):
    return [
        Sequence(f"{i}-{j}", [i + 1, j + 1], max_tokens, adapters=adapters, ignore_eos=True)
        for i, adapters in enumerate(sets)
        for j in range(each)
    ]


def longest_pause_ms(harness):
    return max(np.diff(times[len(times) // 2 :]).max() for times in harness.times_ms.values())


@pytest.mark.parametrize("memory", MEMORIES)
def test_mixed_traffic_equals_each_alone_through_speculation_and_preemption(memory):
    settings = {"speculation": 3, "ram_bytes": 1 << 20}
    harness = harness_with(2.0, settings, cells=700, memory=MEMORIES[memory])
    mixes = [(), *SETS[:2], adapter_set([("f0", 0.5)]), adapter_set([("f0", 1), ("f1", -1)])]
    requests = [Sequence(str(n), PROMPT, 150, adapters=mixes[n % 5]) for n in range(10)]
    expected = [harness.backend.script.continuation(request) for request in requests]
    requests = [replace(r, prediction=e[:40]) for r, e in zip(requests, expected, strict=True)]
    assert len(set(map(tuple, expected))) == 5
    assert harness.run(*requests) == expected
    assert harness.engine.scheduler.preemptions
    assert harness.engine.totals.accepted_prediction_tokens


def test_a_prefix_is_shared_only_under_the_same_adapters_and_scales():
    harness = harness_with()
    mixes = [SETS[0], (), SETS[1], adapter_set([("f0", 0.5)]), SETS[0], ()]
    for number, adapters in enumerate(mixes):
        harness.run(Sequence(str(number), PROMPT, 2, adapters=adapters))
    whole = len(PROMPT) - 1
    assert [harness.cached_tokens(str(n)) for n in range(6)] == [0, 0, 0, 0, whole, whole]


def test_no_salt_spells_another_key():
    def key(salt, adapters=()):
        return Sequence("s", [1], cache_salt=salt, adapters=adapters).cache_key

    salts = {"", "a", "|", "||"}
    for _ in range(2):
        salts |= {key(salt, adapters) for salt in salts for adapters in ((), *SETS[:2])}
    keys = [key(salt, adapters) for salt in salts for adapters in ((), *SETS[:2])]
    assert len(set(keys)) == len(keys)
    assert key("a", adapter_set([("f1", 1), ("f2", 0), ("f0", 0.5)])) == "|f0*0.5+f1*1.0|a"


def test_a_reply_goes_on_with_its_adapter_on_another_target_or_says_why_not():
    request = Sequence("s", PROMPT, 40, adapters=SETS[1])
    [whole] = harness_with().run(request)
    settings = msgpack.decode(msgpack.encode(settings_of(request)), type=Sequence)
    [resumed] = RequestGroup.of([replace(request, output=whole[:15])]).sequences(settings)
    assert harness_with().run(resumed) == [whole]
    without = Harness()
    without.run(resumed)
    assert "adapter was removed" in without.events["s"][0].error


@pytest.mark.parametrize("switch_ms", [1.0, 10.0, 60.0])
def test_slices_grow_with_the_measured_cost_of_a_switch(switch_ms):
    alone, mixed = (harness_with(switch_ms, cells=16_384) for _ in range(2))
    alone.run(*streams(SETS[:1], 4, 600))
    mixed.run(*streams(SETS, 4, 600))
    assert mixed.engine.costs.switch_ms == pytest.approx(switch_ms, abs=1.0)
    assert mixed.engine.costs.step_ms() < 20  # it does not take a switch for a slow step
    assert 4 * alone.clock() / mixed.clock() > 0.9
    assert longest_pause_ms(mixed) < 3 * (17 * switch_ms + 30) + switch_ms + 30


def test_an_inter_token_target_shortens_the_slices():
    harness = harness_with(10.0, {"speculation": "off", "inter_token_ms": 200})
    harness.run(*streams(SETS, 4, 200))
    assert longest_pause_ms(harness) < 260  # it is about 500 ms without one


def test_a_stream_is_not_starved_by_requests_that_each_bring_a_new_set():
    harness = harness_with(5.0)
    harness.add(Sequence("old", [1], 50, adapters=SETS[0], ignore_eos=True))
    for number in range(2000):
        if len(harness.engine.sequences) < 8:
            adapters = adapter_set([("f1", 1 + number)])
            harness.add(Sequence(str(number), [2], 3, adapters=adapters, priority=-100))
        harness.engine.step()
    assert harness.finished["old"] == "length"


def test_a_report_names_the_active_set():
    harness = harness_with()
    harness.run(*streams([SETS[2], adapter_set([("f1", 0.5), ("f0", 1)])], 1, 1))
    status = harness.engine.report(ReplicaStatus("t", "target", "m", "n", 1, "cpu")).status
    assert (status.adapter, status.adapter_switches) == ("sql + terse*0.5", 2)
