"""No prefix is computed twice."""

import pytest

from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.messages import Sequence
from caravan.cluster.sampling.settings import Sampling
from tests.support.scripted import Harness, ScriptedBackend

SYSTEM = [1 + n * n % 61 for n in range(203)]


def request(name, prompt, max_tokens=6, **fields):
    return Sequence(name, prompt, max_tokens, Sampling(seed=sum(name.encode())), **fields)


def plain(ram_bytes=0, **limits):
    return Harness(ScriptedBackend(**limits), speculation="off", ram_bytes=ram_bytes)


def run_checked(harness, *requests):
    outputs = harness.run(*requests)
    assert outputs == [harness.backend.script.continuation(r) for r in requests]
    return outputs


def test_a_finished_prefix_is_reused_to_the_token():
    harness = plain()
    run_checked(harness, request("a", [*SYSTEM, 7, 7]))
    before = harness.backend.decoded_tokens
    run_checked(harness, request("b", [*SYSTEM, 7, 8, 9]))
    assert (harness.cached_tokens("a"), harness.cached_tokens("b")) == (0, 204)
    assert harness.backend.decoded_tokens - before == 2 + 5


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = plain(batch_tokens=64)
    run_checked(harness, *(request(f"r{n}", [*SYSTEM, n + 1, 5]) for n in range(8)))
    assert harness.backend.decoded_tokens == len(SYSTEM) + 8 * (2 + 5)
    assert [harness.cached_tokens(f"r{n}") for n in range(8)] == [0] + [len(SYSTEM)] * 7


@pytest.mark.parametrize("length", [3, 33, 203])
def test_choices_decode_only_the_last_prompt_token_again(length):
    harness = plain()
    outputs = run_checked(harness, *(request(f"c{n}", SYSTEM[:length]) for n in range(4)))
    assert harness.backend.decoded_tokens == length + 3 + 4 * 5
    assert len({tuple(output) for output in outputs}) > 1


def test_sharing_lets_more_run_than_the_cache_could_hold_apart():
    harness = plain(cells=400)
    run_checked(harness, *(request(f"r{n}", [*SYSTEM, n + 1], 10) for n in range(8)))
    assert max(t[0] for t in harness.times_ms.values()) < harness.times_ms["r0"][-1]
    assert harness.engine.scheduler.preemptions == 0


def test_salts_share_nothing():
    harness = plain(ram_bytes=1 << 20)
    run_checked(harness, request("a", SYSTEM, cache_salt="x"), request("b", SYSTEM, cache_salt="y"))
    run_checked(harness, request("c", SYSTEM), request("d", SYSTEM, cache_salt="y"))
    assert [harness.cached_tokens(name) for name in "abcd"] == [0, 0, 0, 202]


@pytest.mark.parametrize(("ram_bytes", "cached"), [(1 << 20, 202), (5000, 0), (0, 0)])
def test_an_evicted_prefix_comes_back_from_ram_if_it_fitted(ram_bytes, cached):
    harness = plain(ram_bytes, cells=256)
    for name, prompt in (("a", SYSTEM), ("b", [62] * 220), ("c", SYSTEM)):
        run_checked(harness, request(name, prompt))
    assert harness.cached_tokens("c") == cached


def test_nothing_is_saved_that_is_quicker_to_compute_than_to_copy():
    harness = plain(1 << 40, cells=256, bytes_per_cell=1 << 24)
    for name, prompt in (("a", SYSTEM), ("b", [62] * 220)):
        run_checked(harness, request(name, prompt))
    assert harness.engine.cache.ram.used_bytes == 0


@pytest.mark.parametrize(("fingerprint", "cached"), [("script", 203), ("other weights", 0)])
def test_kv_from_another_replica_needs_the_same_fingerprint(fingerprint, cached):
    donor, taker = plain(fingerprint=fingerprint), plain()
    donor.run(request("a", [*SYSTEM, 1]))
    moved = request("b", [*SYSTEM, 2, 3])
    taker.add(moved, offered=donor.engine.cache.export(Prefix("", moved.prompt)))
    taker.run()
    assert taker.outputs["b"] == taker.backend.script.continuation(moved)
    assert taker.cached_tokens("b") == cached


def test_prompt_logprobs_are_whole_whatever_is_cached():
    harness = plain(output_rows=20)
    for name in "ab":
        harness.run(request(name, SYSTEM, 0, prompt_logprobs=True, logprobs=2))
    first, second = (harness.events[name][0] for name in "ab")
    assert len(first.prompt_logprobs) == len(SYSTEM) - 1
    assert first.prompt_logprobs == second.prompt_logprobs
    assert (first.tokens, first.finish) == ([], "length")
    harness.run(request("c", SYSTEM[:50], 1, logprobs=2))
    assert harness.events["c"][0].logprobs[0].top == first.prompt_logprobs[49].top
