import numpy as np
import pytest

from caravan.cluster.costs import BatchShape, CostCurve

SIZES = np.array([1, 2, 3, 4, 5, 8, 16, 32])
TIMES_MS = np.array([33, 59, 82, 57, 81, 110, 171, 310])


def trained(rng):
    costs = CostCurve()
    for index in rng.integers(0, len(SIZES), 150):
        hiccup = 8 if rng.random() < 0.05 else 1
        size = SIZES[index]
        costs.observe(BatchShape(size, size), TIMES_MS[index] * rng.normal(1, 0.04) * hiccup)
    return costs


@pytest.mark.parametrize("seed", range(5))
def test_learns_a_staircase_through_noise_and_hiccups(seed):
    costs = trained(np.random.default_rng(seed))
    assert costs.predict_ms(BatchShape(SIZES, SIZES)) == pytest.approx(TIMES_MS, rel=0.1)


@pytest.mark.parametrize("factor", [0.2, 2.0])
def test_a_change_of_speed_seen_at_one_size_moves_the_whole_curve(factor):
    costs = trained(np.random.default_rng(0))
    for _ in range(100):
        costs.observe(BatchShape(4, 4), 57 * factor)
    assert costs.predict_ms(BatchShape(SIZES, SIZES)) == pytest.approx(TIMES_MS * factor, rel=0.2)


def test_learns_what_context_costs():
    costs, rng = CostCurve(), np.random.default_rng(0)
    for cells in rng.integers(0, 4000, 60):
        costs.observe(BatchShape(1, 1, cells, cells), 30 + 0.01 * cells)
    assert costs.predict_ms(BatchShape(1, 1, 8000, 8000)) == pytest.approx(110, rel=0.05)


def test_doubt_about_a_large_batch_stays_small_where_attention_is_cheap():
    cells = 40_000
    plain = BatchShape(64, 64, cells, cells)
    ragged = BatchShape(68, 68, cells, 68 * cells // 64, 67 * cells)
    costs = CostCurve()
    for shape in [BatchShape(1, 1), *[plain, ragged] * 10, *[plain] * 50]:
        costs.observe(shape, 8 + 0.04 * shape.tokens)
    assert costs.predict_ms(ragged, optimism=0.5) > 0.97 * costs.predict_ms(plain)
