import numpy as np
import pytest
from msgspec.structs import replace

from caravan import BatchKind
from caravan.cluster.costs import warm_up
from caravan.cluster.messages import PRIORITY_STEP_MS, Sequence
from caravan.cluster.sampling.settings import LogitBias, Sampling
from tests.support.scripted import END, Harness, Script, ScriptedBackend


def request(name, length=10, max_tokens=20, **fields):
    seed = int.from_bytes(name.encode())
    prompt = np.random.default_rng(seed).integers(1, 64, length).tolist()
    return Sequence(name, prompt, max_tokens, Sampling(seed=seed, frequency_penalty=0.3), **fields)


def plain(inter_token_ms=None, **limits):
    return Harness(ScriptedBackend(**limits), speculation="off", inter_token_ms=inter_token_ms)


def order_of_first_tokens(harness):
    return sorted(harness.times_ms, key=lambda name: harness.times_ms[name][0])


def test_batched_equals_alone_and_shares_its_decodes():
    harness = plain()
    requests = [request(f"r{n}", 5 + n) for n in range(12)]
    assert harness.run(*requests) == [harness.backend.script.continuation(r) for r in requests]
    assert harness.engine.totals.steps == 20
    assert {entry.kind for entry in harness.backend.last_batch} == {BatchKind.DECODE_STEP}


@pytest.mark.parametrize("ram_bytes", [0, 1 << 20])
def test_four_times_more_than_the_cache_holds_all_completes(ram_bytes):
    harness = Harness(ScriptedBackend(cells=512), ram_bytes=ram_bytes)
    requests = [request(f"r{n}", 20, 110) for n in range(16)]
    assert harness.run(*requests) == [harness.backend.script.continuation(r) for r in requests]
    assert harness.engine.scheduler.preemptions > 0
    assert bool(harness.backend.restores) == bool(ram_bytes)
    # Being preempted costs time alone: no token is sent twice, and no event is empty.
    for events in harness.events.values():
        assert all(event.tokens for event in events)
        assert sum(len(event.tokens) for event in events) == 110
    # The newest waits while the oldest runs to its end.
    assert harness.times_ms["r15"][-1] > 2 * harness.times_ms["r0"][-1]
    assert max(np.diff(harness.times_ms["r0"])) < 400  # the oldest is never preempted


def test_resumed_equals_uninterrupted():
    whole = request("r", max_tokens=40)
    (expected,) = plain().run(whole)
    assert plain().run(replace(whole, output=expected[:17], attempt=1)) == [expected]


def test_priority_orders_admission_but_waiting_outweighs_it():
    harness = plain(parallel=1)
    harness.add(request("old", priority=2))
    harness.clock.now_ms += 4 * PRIORITY_STEP_MS
    harness.run(request("low", priority=1), request("usual"), request("high", priority=-1))
    assert order_of_first_tokens(harness) == ["old", "high", "usual", "low"]


def test_small_requests_do_not_starve_a_large_one():
    harness = plain(cells=512)
    harness.add(request("first"))
    harness.add(request("large", 480))
    for n in range(200):
        harness.add(request(f"s{n}"))
        harness.engine.step()
    assert harness.finished["large"] == "length"


def test_a_long_prompt_keeps_to_the_inter_token_target_and_is_overtaken():
    harness = plain(inter_token_ms=60)
    harness.run(request("warm", 100))
    harness.add(request("stream", max_tokens=150))
    harness.engine.step()
    harness.add(request("long", 3000))
    for _ in range(3):
        harness.engine.step()
    harness.run(request("short", 30))
    assert max(np.diff(harness.times_ms["stream"])) <= 60 * 1.1
    assert harness.times_ms["short"][0] < harness.times_ms["long"][0] / 4


@pytest.mark.parametrize(("decode_ms", "largest"), [(20, 16), (1000, 32), (4000, 64)])
def test_a_slow_device_stalls_streams_for_its_smallest_efficient_batch(decode_ms, largest):
    def cost(shape):
        sizes.append(shape.tokens)
        return decode_ms + 20 * shape.tokens

    sizes = []
    harness = plain(cost=cost)
    warm_up(harness.backend, harness.engine.costs, harness.clock)
    harness.add(Sequence("stream", [1] * 100, 500))
    for _ in range(5):
        harness.engine.step()
    sizes.clear()
    harness.add(Sequence("long", [2] * 600, 1))
    while "long" not in harness.finished:
        harness.engine.step()
    assert max(sizes) == largest


def test_a_burst_of_short_prompts_starts_together():
    harness = plain(cost=lambda shape: 20 + 20 * shape.tokens)
    warm_up(harness.backend, harness.engine.costs, harness.clock)
    harness.run(*(Sequence(str(n), [n + 1] * 40, 30) for n in range(16)))
    assert harness.engine.totals.steps <= 30 + 4


def test_a_suspect_runs_alone():
    harness = plain()
    harness.add(request("before"))
    harness.add(request("suspect", alone=True))
    harness.run(request("after"))
    times = harness.times_ms
    assert times["before"][-1] < times["suspect"][0] < times["after"][0]


def test_the_end_token_and_the_context_stop_a_sequence():
    harness = Harness(ScriptedBackend(Script(end_bias=5), ctx_size=60))
    ended, ignored = request("a", max_tokens=500), request("b", max_tokens=500, ignore_eos=True)
    first, second = harness.run(ended, ignored)
    assert (first.index(END), harness.finished["a"]) == (len(first) - 1, "stop")
    assert (END in second, len(second), harness.finished["b"]) == (False, 50, "length")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [-1]}, "vocabulary"),
        ({"prediction": [64]}, "vocabulary"),
        ({"prompt": [1] * 5000}, "5000 tokens do not fit in a context of 4096"),
        ({"sampling": Sampling(logit_bias=LogitBias.of({99: 1}))}, "vocabulary"),
        (
            {"sampling": Sampling(logit_bias=LogitBias.of(dict.fromkeys(range(64), -np.inf)))},
            "no token",
        ),
    ],
)
def test_a_bad_sequence_fails_alone(fields, cause):
    harness, good = Harness(), request("good")
    outputs = harness.run(good, replace(request("bad"), **fields))
    assert outputs == [harness.backend.script.continuation(good), []]
    assert cause in harness.events["bad"][0].error


def test_cancelling_frees_cells_at_once():
    harness = plain()
    harness.add(request("r", 2000))
    harness.engine.step()
    assert harness.engine.cache.ledger.pinned_cells > 0
    harness.engine.cancel("r")
    assert harness.engine.cache.ledger.pinned_cells == 0


def test_a_sequence_that_asks_hears_of_each_chunk_of_its_prompt():
    harness = plain(batch_tokens=64)
    whole = request("asks", 300, reports_prefill=True)
    harness.run(Sequence("earlier", whole.prompt[:100], 1))
    assert harness.run(whole) == [harness.backend.script.continuation(whole)]
    reports = [event.prefilled for event in harness.events["asks"] if event.prefilled]
    assert reports == [(100, read) for read in range(100, 300, 64)]
    assert not any(event.prefilled for event in harness.events["earlier"])
