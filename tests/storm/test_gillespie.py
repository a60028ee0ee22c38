"""The closed forms, against molecules that are simulated one at a time."""

import numpy as np
import pytest
from scipy import stats

import storm_jax as storm
from storm_jax.models import Baseline, Bursting, Splicing, Switching

CELL_COUNT, HOURS = 20_000, 1.5


def get_counts(adata, *names):
    return [adata.layers[name].toarray()[:, 0].astype(int) for name in names]


def simulate_gene(*rates, **options):
    design = {"durations": [HOURS], "n_cells": CELL_COUNT, "hours_before": 0}
    return storm.datasets.gillespie(*rates, **design | options)


def compute_p_value(model, *samples):
    """Pearson's test against the model's probabilities, with the rare counts in one class."""
    grid = np.meshgrid(*[np.arange(40)] * len(samples), indexing="ij")
    log_prob = model.log_prob(tuple(grid) if len(samples) > 1 else grid[0], HOURS)
    expected = CELL_COUNT * np.exp(np.asarray(log_prob, float))
    observed = np.histogramdd(np.transpose(samples), [np.arange(41)] * len(samples))[0]
    is_common = expected >= 5
    observed, expected = observed[is_common], expected[is_common]
    return stats.chisquare(
        [*observed, CELL_COUNT - observed.sum()], [*expected, CELL_COUNT - expected.sum()]
    ).pvalue


def test_baseline_matches_the_simulation():
    (new,) = get_counts(simulate_gene(5, 0.6), "new")
    assert compute_p_value(Baseline(5, 0.6), new) > 0.01
    assert compute_p_value(Baseline(5, 0.7), new) < 1e-6


@pytest.mark.parametrize("beta", [2.0, 0.6])
def test_splicing_matches_the_simulation(beta):
    pair = get_counts(simulate_gene(5, 0.6, beta=beta), "ul", "sl")
    assert compute_p_value(Splicing(5, beta, 0.6), *pair) > 0.01
    assert compute_p_value(Splicing(5, 1.2 * beta, 0.6), *pair) < 1e-6


@pytest.mark.slow
def test_switching_holds_when_it_is_slow_and_averages_out_when_it_is_fast():
    (slow,) = get_counts(simulate_gene(5, 0.6, k_on=7e-4, k_off=3e-4), "new")
    assert compute_p_value(Switching(5, 0.6, 0.3), slow) > 0.01
    (fast,) = get_counts(simulate_gene(5, 0.6, k_on=140, k_off=60), "new")
    assert compute_p_value(Switching(5, 0.6, 0.3), fast) < 1e-6
    assert compute_p_value(Baseline(3.5, 0.6), fast) > 0.01


def test_bursting_matches_a_gene_that_is_briefly_on():
    (new,) = get_counts(simulate_gene(3000, 0.6, k_on=0.8, k_off=1000), "new")
    assert compute_p_value(Bursting(2.4, 0.6, 3.0), new) > 0.01
    assert compute_p_value(Bursting(2.4, 0.6, 2.5), new) < 1e-6


@pytest.mark.slow
def test_totals_have_the_telegraph_models_moments():
    (total,) = get_counts(simulate_gene(20, 1.0, k_on=0.5, k_off=1.5, hours_before=10), "total")
    assert total.mean() == pytest.approx(5, rel=0.04)
    assert total.var() / total.mean() == pytest.approx(1 + 20 * 1.5 / (2 * 3), rel=0.06)


def test_a_fit_recovers_each_genes_rates():
    adata = storm.datasets.gillespie([4, 10], [0.5, 1.0], durations=[0.5, 2], hours_before=15)
    storm.tl.fit(
        adata, duration="duration", method="steady_state", size_factor=1, efficiency=1, lag=0
    )
    np.testing.assert_allclose(adata.var[["storm_alpha", "storm_gamma"]], [[4, 0.5], [10, 1]], 0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "none negative"),
        ({"alpha": [1, 2, 3], "gamma": [1, 2]}, "one for each gene"),
        ({"k_on": 0}, "above 0"),
        ({"durations": []}, "durations"),
        ({"n_cells": 0}, "n_cells"),
        ({"alpha": 1e9}, "events"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(storm.InputError, match=message):
        storm.datasets.gillespie(**{"alpha": 1, "gamma": 1} | options)
