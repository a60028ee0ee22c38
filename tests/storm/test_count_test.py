import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import storm_jax as storm
from storm_jax.data.strata import Strata
from storm_jax.diagnostics.count_distributions import fit_distributions
from storm_jax.io.loading import load_experiment
from storm_jax.io.options import Options

OPTIONS = {"duration": "duration", "size_factor": "true_size_factor"}
SIMULATION_OPTIONS = {"baseline": {}, "switching": {"p_off": 0.3}, "splicing": {"splicing": True}}


def simulate_stationary(counts_per_gene=10, **options):
    design = {
        "n_cells": 1200,
        "n_genes": 500,
        "durations": [0.5, 1.0, 2.0],
        "depth": 500 * counts_per_gene,
    }
    return storm.datasets.simulate("stationary", **design | options)


def build_single_gene(new, size=1.0, duration=1.0, total=None):
    layers = {"new": new[:, None], "total": (new + 1 if total is None else total)[:, None]}
    obs = pd.DataFrame({"true_size_factor": size, "duration": duration}, range(len(new)))
    return ad.AnnData(obs=obs.rename(str), layers=layers)


def compute_rejection_rate(table):
    return (table["p_value"].dropna() < 0.05).mean()


@pytest.mark.parametrize("counts_per_gene", [3, 300])
@pytest.mark.parametrize("model", SIMULATION_OPTIONS)
def test_true_model_is_rejected_at_the_nominal_level(model, counts_per_gene):
    table = storm.tl.count_test(
        simulate_stationary(counts_per_gene, **SIMULATION_OPTIONS[model]), model=model, **OPTIONS
    )
    assert list(table) == ["gene", "duration", "statistic", "dof", "p_value"]
    assert table["p_value"].notna().mean() > 0.7
    assert 0.025 < compute_rejection_rate(table) < 0.08


def test_zero_inflation_is_detected():
    assert (
        compute_rejection_rate(storm.tl.count_test(simulate_stationary(p_off=0.3), **OPTIONS))
        > 0.75
    )


def test_the_statistic_is_that_of_a_sum_over_cells():
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 0.4, 500)
    new = rng.poisson(1.5 * size)
    (row,) = storm.tl.count_test(build_single_gene(new, size), **OPTIONS).itertuples()
    classes = np.arange(row.dof + 1)
    q = stats.poisson.pmf(classes, size[:, None] * new.sum() / size.sum())
    assert min(*q.sum(axis=0), len(new) - q.sum()) >= 0.25
    d = ((new[:, None] == classes) - q).sum(axis=0)
    statistic = d @ np.linalg.solve(np.diag(q.sum(axis=0)) - q.T @ q, d)
    assert row.statistic == pytest.approx(statistic, rel=2e-3)
    assert row.p_value == pytest.approx(stats.chi2.sf(row.statistic, row.dof))


def test_zero_inflated_fit_matches_scipy():
    rng = np.random.default_rng(1)
    size = rng.lognormal(0, 0.5, 400)
    new = rng.poisson(2 * size * (rng.random(400) > 0.3))
    experiment = load_experiment(build_single_gene(new, size), Options(**OPTIONS)).experiment
    (fit,) = fit_distributions(
        experiment, Strata.from_experiment(experiment, new >= 0), "switching"
    )

    def compute_loss(x):
        return -np.log(x[1] * (new == 0) + (1 - x[1]) * stats.poisson.pmf(new, x[0] * size)).sum()

    expected = optimize.minimize(compute_loss, [1, 0.5], bounds=[(0.1, 10), (0.01, 0.9)]).x
    np.testing.assert_allclose([fit.mean.item(), fit.p_off.item()], expected, rtol=1e-3)


@pytest.mark.parametrize("model", ["baseline", "switching", "bursting"])
def test_genes_with_at_most_one_count_are_undetermined(model):
    new = np.zeros((200, 3))
    new[0, 1], new[:, 2] = 1, np.arange(200) % 5
    adata = ad.AnnData(layers={"new": new, "total": new + 1}, shape=new.shape)
    table = storm.tl.count_test(adata, duration=1, model=model)
    assert list(table["p_value"].isna()) == [True, True, False]


@pytest.mark.parametrize("model", SIMULATION_OPTIONS)
def test_dense_shuffled_input_with_controls_gives_the_same_table(model):
    adata = simulate_stationary(n_genes=40, **SIMULATION_OPTIONS[model])
    expected = storm.tl.count_test(adata, model=model, **OPTIONS)
    controls = adata[:50].copy()
    controls.obs["duration"] = 0.0
    for name in {"new", "ul", "sl"} & set(controls.layers):
        controls.layers[name] = 0 * controls.layers[name]
    other = ad.concat([adata, controls], index_unique="-")[::-1].copy()
    for name in set(other.layers) - {"true_velocity", None}:
        other.layers[name] = other.layers[name].toarray()
    pd.testing.assert_frame_equal(
        storm.tl.count_test(other, model=model, **OPTIONS), expected, rtol=1e-4
    )


def test_ten_cells_are_undetermined():
    assert (
        storm.tl.count_test(build_single_gene(np.arange(10) % 5), **OPTIONS)["p_value"].isna().all()
    )


def test_corrected_counts_are_refused():
    adata = simulate_stationary(n_genes=40)
    adata.layers["new"] *= 0.7
    with pytest.raises(storm.InputError, match="whole counts"):
        storm.tl.count_test(adata, **OPTIONS)


def test_dynasts_detection_rates_scale_the_means_and_not_the_counts():
    adata, rng = simulate_stationary(n_genes=200), np.random.default_rng(0)
    new, total = (adata.layers.pop(name).toarray().astype(int) for name in ("new", "total"))
    adata.obs["total_TC_alpha"] = rate = rng.uniform(0.3, 0.9, adata.n_obs)
    detected = rng.binomial(new, rate[:, None])
    adata.layers.update(labeled_TC=detected, unlabeled_TC=total - detected)
    assert 0.025 < compute_rejection_rate(storm.tl.count_test(adata, **OPTIONS)) < 0.08


def test_totals_test_matches_scipy():
    rng = np.random.default_rng(0)
    total, duration = rng.binomial(3, 0.5, 600), np.repeat([1.0, 2.0, 3.0], 200)
    adata = build_single_gene(rng.binomial(total, duration / 4), duration=duration, total=total + 1)
    (row,) = storm.tl.totals_test(adata, duration="duration").itertuples()
    expected = stats.chi2_contingency(pd.crosstab(total, duration))
    assert (row.statistic, row.dof, row.p_value) == pytest.approx(
        (expected[0], expected[2], expected[1])
    )


def test_totals_test_keeps_its_level_and_detects_a_shift():
    adata = simulate_stationary(size_spread=0)
    assert 0.025 < compute_rejection_rate(storm.tl.totals_test(adata, duration="duration")) < 0.08
    longest = (adata.obs["duration"] == 2).to_numpy()[:, None]
    adata.layers["total"] = adata.layers["total"].toarray() + longest
    assert compute_rejection_rate(storm.tl.totals_test(adata, duration="duration")) > 0.7
    with pytest.raises(storm.InputError, match="two or more durations"):
        storm.tl.totals_test(adata, duration=1)


def test_summary_counts_outcomes():
    table = pd.DataFrame({"duration": [1, 1, 1, 1, 2], "p_value": [0.01, 0.5, 0.7, np.nan, 0.04]})
    summary = storm.tl.count_summary({"a": table, "b": table.drop(columns="duration")})
    np.testing.assert_allclose(summary, [[4, 0.5, 0.25, 0.25], [1, 0, 1, 0], [5, 0.4, 0.4, 0.2]])


@pytest.mark.slow
def test_k562_counts_fit_bursting_best(real_data):
    adata = storm.read(real_data / "labeling" / "nascseq2_k562_oneshot.h5ad")
    poisson, inflated, bursting = (
        compute_rejection_rate(storm.tl.count_test(adata, duration="time", model=model))
        for model in ["baseline", "switching", "bursting"]
    )
    assert 0 < bursting < inflated < poisson - 0.2
