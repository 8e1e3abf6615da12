"""The sampling kernel gives numpy's token or none, and nearly always gives one."""

import numpy as np
import pytest
from msgspec.structs import replace

from caravan.cluster.backend import Draw
from caravan.cluster.sampling.noise import Noise
from caravan.cluster.sampling.sampler import sample
from caravan.cluster.sampling.settings import Sampling
from caravan.kernels.loader import INSTRUCTION_SETS
from caravan.llama import batch_sampler
from caravan.llama.batch_sampler import KernelSampler, choose_sampler

SHAPES = {
    "normal": lambda rng, n: rng.normal(rng.uniform(-50, 50), rng.choice([0.01, 1, 4]), n),
    "language": lambda rng, n: 20 - rng.uniform(1, 3) * np.log(rng.permutation(n) + 1),
    "rising": lambda rng, n: np.linspace(-8, 0, n),
    "ties": lambda rng, n: rng.integers(-3, 1, n) * rng.choice([-1.0, 1.0], n),
    "equal": lambda rng, n: np.zeros(n),
    "masked": lambda rng, n: np.where(
        np.isin(np.arange(n), rng.integers(n, size=rng.choice([1, 3, 100]))),
        rng.normal(0, 2, n),
        -np.inf,
    ),
}


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def sampler(request, kernels):
    if request.param not in kernels.instruction_sets:
        pytest.skip(f"this CPU has no {request.param}")
    return KernelSampler(2, request.param)


def random_draws(shape, sizes, count, seed=0):
    rng = np.random.default_rng(seed)

    def one_of(*values):
        return values[rng.integers(len(values))]

    rows = [shape(rng, n).astype(np.float32) for n in sizes for _ in range(2)]
    return [
        Draw(
            row := one_of(*rows),
            Sampling(
                seed=int(rng.integers(2**64, dtype=np.uint64)),
                temperature=one_of(0, 0.01, 0.3, 0.7, 1.0, 1.0, 2.0, 100),
                top_k=one_of(0, 0, 0, 0, 1, 2, 40, 65, 100, 700, len(row) - 1, 2**31 - 1),
                top_p=one_of(1.0, 1.0, 0.999, 0.95, 0.9, 0.51, 0.11, 1e-9, 0),
                min_p=one_of(0, 0, 0, 1e-30, 0.05, 0.5, 1),
            ),
            int(rng.integers(1 << 20)),
        )
        for _ in range(count)
    ]


def decided_share(sampler, draws):
    pairs = zip(sampler.sample(draws), draws, strict=True)
    decided = [(token, draw) for token, draw in pairs if token is not None]
    assert [token for token, _ in decided] == [sample(*draw) for _, draw in decided]
    return len(decided) / len(draws)


@pytest.mark.parametrize("shape", SHAPES)
def test_its_tokens_are_the_references(sampler, shape):
    draws = random_draws(SHAPES[shape], (1, 2, 7, 255, 256, 257, 1025, 1300, 5000), 400)
    draws += random_draws(SHAPES[shape], (65_536, 70_001), 20)  # enough for a team of threads
    assert decided_share(sampler, draws) > 0.98


def test_huge_logits_give_the_references_token_or_none(sampler):
    def huge(rng, n):
        return rng.uniform(-1, 1, n) * rng.choice([1e7, 1e20, 3.4e38])

    with np.errstate(over="ignore"):
        assert decided_share(sampler, random_draws(huge, (3, 300, 3000), 200)) > 0.5


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("settings", [Sampling(temperature=0), Sampling(top_k=5), Sampling()])
def test_a_logit_that_is_not_finite_leaves_only_its_row_undecided(sampler, bad, settings):
    good = np.random.default_rng(0).standard_normal(1300, np.float32)
    rows = np.tile(good, (len(good), 1))
    np.fill_diagonal(rows, bad)
    banned = np.full_like(good, -np.inf)
    *others, last = sampler.sample([Draw(row, settings, 0) for row in (*rows, banned, good)])
    assert set(others) == {None}
    assert last == sample(good, settings, 0)


@pytest.mark.parametrize("top_k", [0, 3])
def test_a_winner_on_the_edge_of_the_nucleus_is_undecided(sampler, top_k):
    row = np.log(np.array([0.5, 0.3, 0.2, 1e-20], np.float32))
    seed = next(seed for seed in range(100) if sample(row, Sampling(seed=seed), 0) == 2)
    edges = [0.799, 0.8 - 1e-7, 0.8, 0.8 + 1e-7, 0.801]
    draws = [Draw(row, Sampling(seed=seed, top_k=top_k, top_p=top_p), 0) for top_p in edges]
    assert sampler.sample(draws) == [sample(*draws[0]), None, None, None, 2]


def test_a_near_tie_of_scores_is_undecided(sampler):
    row = np.array([0, 1], np.float32)
    noises = ((seed, Noise(seed, 0)) for seed in range(100))
    seed, gap = next((seed, gap) for seed, n in noises if (gap := n.at(0) - n.at(1)) > 0.1)
    tied = Sampling(seed=seed, temperature=1 / gap)
    draws = [Draw(row, replace(tied, temperature=f / gap), 0) for f in (1 - 1e-8, 1, 1 + 1e-8)]
    assert sampler.sample(draws) == [1, None, 0]


def test_rows_that_it_cannot_read_are_refused(sampler):
    row = np.zeros(10, np.float32)
    for wrong in row[::2], row.astype(np.float16), row.reshape(2, 5):
        with pytest.raises((TypeError, ValueError)):
            sampler.sample([Draw(wrong, Sampling(), 0)])


def test_stock_or_a_failed_self_check_means_numpy(kernels, monkeypatch):
    assert choose_sampler("auto", 1) is not None
    assert choose_sampler("stock", 1) is None
    monkeypatch.setattr(batch_sampler, "sample", lambda *_: 0)
    assert choose_sampler("auto", 1) is None
