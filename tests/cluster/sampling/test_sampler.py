import math

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.sampling.noise import Noise
from caravan.cluster.sampling.row import Row, logprob
from caravan.cluster.sampling.sampler import adjust, sample
from caravan.cluster.sampling.settings import LogitBias, Sampling
from tests.support.statistics import assert_follows, distribution

FILTERS = [
    Sampling(),
    Sampling(temperature=0.6),
    Sampling(temperature=1.7, top_k=12),
    Sampling(top_p=0.8),
    Sampling(temperature=2, top_p=0.3, min_p=0.01),
    Sampling(temperature=0.7, min_p=0.002),
    Sampling(temperature=1.3, top_k=40, top_p=0.9, min_p=0.02),
]


def random_logits(size, spread=2.5, seed=0):
    return spread * np.random.default_rng(seed).standard_normal(size, np.float32)


@pytest.mark.parametrize("settings", FILTERS)
def test_samples_follow_the_filtered_distribution(settings):
    logits = random_logits(700)
    draws = [sample(logits, replace(settings, seed=n % 50), n // 50) for n in range(3000)]
    assert_follows(draws, distribution(logits, settings))


@pytest.mark.parametrize("settings", FILTERS)
@pytest.mark.parametrize(("size", "spread"), [(100, 3), (5000, 0.5), (5120, 4), (5000, 30)])
def test_shortcuts_pick_what_noise_on_every_survivor_would(settings, size, spread):
    for position in range(15):
        logits = random_logits(size, spread, position)
        logits[::7] = -np.inf
        with np.errstate(divide="ignore"):
            scores = np.log(distribution(logits, settings))
        expected = (scores + Noise(settings.seed, position).of(np.arange(size))).argmax()
        assert sample(logits, settings, position) == expected


@pytest.mark.parametrize(
    "settings",
    [Sampling(temperature=0), Sampling(top_k=1), Sampling(top_p=0), Sampling(min_p=1)],
)
def test_the_narrowest_settings_are_greedy(settings):
    logits = random_logits(1000)
    assert {sample(logits, settings, position) for position in range(20)} == {logits.argmax()}


@pytest.mark.parametrize("value", [-np.inf, np.nan, np.inf])
def test_logits_that_choose_nothing_are_an_error(value):
    with pytest.raises(ValueError, match=r"no token|not finite"):
        sample(np.full(10, value, np.float32), Sampling(), 0)


@pytest.mark.parametrize("settings", [Sampling(temperature=0), *FILTERS])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_logit_in_any_block_is_an_error(settings, value):
    for token in (0, 300, 699):
        logits = random_logits(700)
        logits[token] = value
        with pytest.raises(ValueError, match="not finite"):
            sample(logits, settings, 0)


@pytest.mark.parametrize("temperature", [1e-5, 1, 1e6])
@pytest.mark.parametrize("size", [1, 2, 256, 257, 700])
def test_among_ties_the_noise_alone_decides(temperature, size):
    logits = np.full(size, 7, np.float32)
    for position in range(10):
        expected = Noise(0, position).of(np.arange(size)).argmax()
        assert sample(logits, Sampling(temperature=temperature), position) == expected


@pytest.mark.parametrize("count", [0, 1, 5, 20, 400, 3000])
def test_largest_agrees_with_a_sort(count):
    logits = random_logits(2999)
    assert Row(logits).largest(count).tolist() == np.argsort(-logits)[:count].tolist()


def test_bias_and_penalties():
    logits = np.array([2, 2, -2, 2, 2], np.float32)
    settings = Sampling(
        logit_bias=LogitBias.of({4: 1.5}),
        repeat_penalty=2,
        repeat_last_n=4,
        presence_penalty=0.25,
        frequency_penalty=0.125,
    )
    adjust(logits, settings, [0, 1, 2, 3, 3], prompt_tokens=2)
    assert logits.tolist() == [2, 1, -4.375, 0.5, 3.5]


def test_logprobs_are_normalised_and_finite():
    logits = np.array([math.log(3), 0, -np.inf], np.float32)
    result = logprob(logits, 1, 3)
    assert result.value == pytest.approx(math.log(0.25))
    assert result.top == [(0, pytest.approx(math.log(0.75))), (1, result.value), (2, -9999)]
