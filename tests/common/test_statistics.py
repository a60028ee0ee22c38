"""Variance moderation, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from _storm_common.statistics import moderate_variances


def simulate_variances(prior_degrees, degrees, gene_count=20_000):
    rng = np.random.default_rng(0)
    true_variances = 3 * prior_degrees / rng.chisquare(prior_degrees, gene_count)
    return true_variances, true_variances * rng.chisquare(degrees, gene_count) / degrees


@pytest.mark.parametrize("degrees", [1, 2, 10])
@pytest.mark.parametrize("prior_degrees", [3, 12, 10_000])
def test_moderated_t_statistics_have_uniform_p_values(prior_degrees, degrees):
    true_variances, observed = simulate_variances(prior_degrees, degrees)
    effects = np.random.default_rng(1).normal(0, np.sqrt(true_variances))
    variances, total_degrees = moderate_variances(observed, degrees)
    p_values = 2 * stats.t.sf(np.abs(effects) / np.sqrt(variances), total_degrees)
    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.008)
    assert np.mean(p_values < 0.001) < 0.002


def test_posterior_matches_scipy_maximum_likelihood():
    _, observed = simulate_variances(5, 4, gene_count=5000)
    _, prior_degrees, _, scale = stats.f.fit(observed, fdfn=4, floc=0)
    expected = (prior_degrees * scale + 4 * observed) / (prior_degrees + 4)
    np.testing.assert_allclose(moderate_variances(observed, 4).variances, expected, rtol=0.1)


def test_nan_is_preserved_and_zero_is_shrunk():
    _, observed = simulate_variances(5, 2, gene_count=100)
    observed[:2] = np.nan, 0
    variances, _ = moderate_variances(observed, 2)
    assert np.isnan(variances[0])
    assert (variances[1:] > 0).all()


def test_few_variances_are_returned_unchanged():
    variances, degrees = moderate_variances(np.array([1.0, 2.0, 9.0]), 2)
    assert (variances.tolist(), degrees) == ([1, 2, 9], 2)
