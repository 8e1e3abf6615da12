"""The stages beyond temperature, top-k, top-p and min-p, alone and in the engine."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.messages import Origin, Sequence
from caravan.cluster.sampling.history import TokenMirror
from caravan.cluster.sampling.sampler import adjust, hold_back_end, is_plain, only_filters, sample
from caravan.cluster.sampling.settings import LLAMA_ORDER, TUNABLES, LogitBias, Sampling
from tests.cluster.speculation.test_exactness import Pattern, origins, speculating
from tests.support.drafting import draft_engine, link_engine
from tests.support.scripted import END, Harness, Script, ScriptedBackend
from tests.support.statistics import assert_follows

SETTINGS = [
    Sampling(temperature=0, dry_multiplier=2, dry_allowed_length=1, dry_penalty_last_n=-1),
    Sampling(xtc_probability=0.5, min_p=0.02),
    Sampling(typical_p=0.7, top_n_sigma=2, min_keep=2),
    Sampling(dynatemp_range=0.8, top_p=0.9, samplers=LLAMA_ORDER),
    Sampling(top_k=4, dry_multiplier=3, presence_penalty=1, samplers=LLAMA_ORDER[::-1]),
    Sampling(min_tokens=30, logit_bias=LogitBias.of({END: 40})),
]
REQUESTS = [Sequence(str(n), [n + 1, 2], 60, replace(s, seed=n)) for n, s in enumerate(SETTINGS)]


@pytest.fixture(scope="module")
def plain():
    return Harness(speculation="off").run(*REQUESTS)


@pytest.mark.parametrize("drafter", ["lookup", "good", "overlapped", "unpadded", "padded"])
def test_speculated_equals_plain(plain, drafter):
    assert speculating(drafter, 4).run(*REQUESTS) == plain


def test_resumed_equals_uninterrupted(plain):
    for cut in (1, 17):
        resumed = [replace(r, output=whole[:cut]) for r, whole in zip(REQUESTS, plain, strict=True)]
        assert Harness().run(*resumed) == plain


@pytest.mark.parametrize("request_", REQUESTS)
def test_a_drafter_with_the_targets_logits_is_never_wrong(request_):
    harness = speculating("lookup", 4)
    link_engine(harness, *draft_engine(Script()))
    [output] = harness.run(request_)
    assert origins(harness).count(Origin.TARGET) <= len(output) // 4 + 2


def test_xtc_tosses_a_coin_that_is_independent_of_the_noise():
    chances = np.array([0.5, 0.3, 0.15, 0.05])
    settings = Sampling(xtc_probability=0.3, xtc_threshold=0.1)
    logits = np.log(chances, dtype=np.float32)
    draws = [sample(logits, replace(settings, seed=n % 50), n // 50) for n in range(3000)]
    assert_follows(draws, 0.7 * chances + 0.3 * np.array([0, 0, 0.75, 0.25]))


@pytest.mark.filterwarnings("error")
def test_settings_at_their_limits_choose_a_token_that_is_allowed():
    for case in range(600):
        rng = random.Random(case)
        values = {
            name: kind(rng.choice([t.low, t.high, max(t.low, 1e-5), max(t.low, 1e-300)]))
            for name, (kind, t) in TUNABLES.items()
            if rng.random() < 0.3
        }
        settings = Sampling(**values, samplers=tuple(rng.sample(LLAMA_ORDER, 9)))
        size = rng.choice([1, 2, 40, 5000])
        logits = rng.choice([0, 4]) * np.random.default_rng(case).standard_normal(size, np.float32)
        logits[1 : rng.choice([1, size // 2, size])] = -np.inf
        late = adjust(logits, settings, [0, size - 1] * rng.choice([0, 200]), 0)
        before = logits.copy()
        assert logits[sample(logits, settings, case, late)] > -np.inf, (case, settings)
        assert (logits == before).all()


def test_the_mirror_follows_a_list_that_grows_and_is_cut():
    rng, tokens, mirror = random.Random(0), [], TokenMirror()
    for _ in range(200):
        if rng.random() < 0.3:
            del tokens[max(0, len(tokens) - rng.randrange(5)) :]
            mirror.rewind(len(tokens))
        tokens += rng.choices(range(99), k=rng.randrange(4))
        assert mirror.history(tokens, Sampling(dry_multiplier=1)).tolist() == tokens


def test_min_tokens_holds_back_end_and_stop_tokens_and_no_longer():
    bias = LogitBias.of({END: 90, 5: 50})
    settings = Sampling(temperature=0, logit_bias=bias, min_tokens=6, end_tokens=(5,))
    [output] = Harness().run(Sequence("r", [1], 20, settings))
    assert output[6:] == [END]
    assert 5 not in output


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_grammar_has_its_way_before_min_tokens(logprobs):
    harness, settings = Harness(), Sampling(min_tokens=9, end_tokens=(4,))
    harness.add(Sequence("r", [1], 20, settings, logprobs=logprobs), grammar=Pattern([2, 4, 6]))
    harness.run()
    assert (harness.outputs, harness.finished) == ({"r": [2, 4, 6]}, {"r": "stop"})


@pytest.mark.parametrize(
    ("banned", "pattern", "end_bias", "cause"),
    [
        ([4], [2, 4], 0, "logit_bias bans every token that the grammar"),
        (range(64), None, 0, "logit_bias leaves no token"),
        ([], [99, None], 0, "allows no token"),
        ([4], None, np.nan, "not finite"),
    ],
)
def test_only_a_requests_own_settings_make_it_a_bad_request(banned, pattern, end_bias, cause):
    harness = Harness(ScriptedBackend(Script(end_bias=end_bias)))
    settings = Sampling(logit_bias=LogitBias.of(dict.fromkeys(banned, -np.inf)))
    request = Sequence("r", [1], 9, settings, logprobs=0)
    harness.add(request, grammar=pattern and Pattern(pattern))
    harness.run()
    event = harness.events["r"][-1]
    assert cause in event.error
    assert event.bad_request == (cause != "not finite")


def test_post_sampling_probs_are_those_of_the_draw():
    script = Script(habit=1.0)
    settings = Sampling(temperature=2, top_k=3, post_sampling_probs=True)
    harness = Harness(ScriptedBackend(script))
    [[token]] = harness.run(Sequence("r", [7], 1, settings, logprobs=5))
    row = script.logits([7])[0]
    best = np.argsort(-row)[:3]
    expected = dict(zip(best, row[best] / 2 - np.log(np.exp(row[best] / 2).sum()), strict=True))
    [found] = harness.events["r"][0].logprobs
    assert dict(found.top) == pytest.approx(expected, abs=1e-5)
    assert found.value == dict(found.top)[token]


@pytest.mark.parametrize("name", TUNABLES)
def test_settings_that_only_filter_change_no_logit(name):
    low, high, *_ = TUNABLES[name][1]
    kind, row = TUNABLES[name][0], np.arange(8, dtype=np.float32)
    for value in low, (low + high) / 2, high:
        settings, shaped = Sampling(end_tokens=(7,), **{name: kind(value)}), row.copy()
        adjust(shaped, settings, [1, 2, 3] * 4, 3)
        hold_back_end(shaped, settings, 9)
        assert not only_filters(settings) or (is_plain(settings) and (shaped == row).all())
    assert only_filters(Sampling(seed=1, temperature=0.5, top_p=0.9))
