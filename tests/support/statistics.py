"""A plain statement of what sampling settings mean, and a chi-squared test against it."""

import numpy as np

_Z_ONE_IN_A_THOUSAND = 3.09


def distribution(logits, settings):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / settings.temperature)
    order = np.argsort(-weights, kind="stable")
    if settings.top_k:
        weights[order[settings.top_k :]] = 0
    if settings.top_p < 1:
        before = np.cumsum(weights[order]) - weights[order]
        weights[order[before >= settings.top_p * weights.sum()]] = 0
    weights[weights < settings.min_p] = 0
    return weights / weights.sum()


def assert_follows(draws, probabilities):
    counts = np.bincount(draws, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(draws)
    common = expected >= 5
    observed = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum())
    observed, expected = observed[expected > 0], expected[expected > 0]
    freedom = len(expected) - 1
    assert freedom >= 2
    # Wilson and Hilferty's approximation of the critical value.
    spread = 2 / (9 * freedom)
    critical = freedom * (1 - spread + _Z_ONE_IN_A_THOUSAND * spread**0.5) ** 3
    assert ((observed - expected) ** 2 / expected).sum() < critical
