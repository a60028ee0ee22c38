"""The default method and its intervals, against simulated truth."""

import logging

import anndata as ad
import jax
import numpy as np
import pytest

import storm_jax as storm
from storm_jax.estimators.past_state import estimator as past_state

PERFECT_LABEL = {"efficiency": 1, "lag": 0, "dropout": 0}
TRUE_OPTIONS = {"duration": "duration", "size_factor": "true_size_factor", **PERFECT_LABEL}
SIZE = {"n_cells": 2000, "n_genes": 500, "seed": 11}
"""One number of genes, so that the tests share their compiled programs."""


def compute_errors(var, rate="gamma"):
    return (var[f"storm_{rate}"] / var[f"true_{rate}"] - 1).abs()


def compute_coverage(var, rate="gamma"):
    return var[f"true_{rate}"].between(var[f"storm_{rate}_low"], var[f"storm_{rate}_high"]).mean()


def compute_velocity_cosine(adata):
    velocity = storm.tl.velocity(adata)
    fitted, truth = (
        velocity.layers["velocity"],
        adata[:, velocity.var_names].layers["true_velocity"],
    )
    norms = np.linalg.norm(fitted, axis=1) * np.linalg.norm(truth, axis=1)
    return np.mean((fitted * truth).sum(axis=1) / norms.clip(1e-9))


@pytest.mark.parametrize("durations", [None, (1.0,)])
def test_rates_of_two_branches(simulated, durations):
    adata = simulated(durations=durations, **SIZE)
    storm.tl.fit(adata, **TRUE_OPTIONS)
    changing = adata.var["true_changing"]
    assert adata.uns["storm"]["method"] == "past_state"
    assert (adata.var["storm_status"] == "ok").all()
    assert not adata.uns["storm"]["assumptions"]
    assert compute_errors(adata.var)[changing].median() < 0.06
    assert compute_errors(adata.var)[~changing].median() < 0.04
    assert 0.9 <= compute_coverage(adata.var[changing]) <= 0.995


@pytest.mark.parametrize("depth", [None, 300])
@pytest.mark.parametrize(
    "options", [TRUE_OPTIONS, {"duration": "duration"}], ids=["true", "default"]
)
def test_intervals_cover_on_the_papers_bifurcation(simulated, depth, options):
    adata = simulated("bifurcation", depth=depth, **SIZE)
    storm.tl.fit(adata, **options)
    changing = adata.var[adata.var["true_changing"]]
    assert 0.88 <= compute_coverage(changing) <= 0.99
    if options is TRUE_OPTIONS:  # Otherwise gamma includes the growth of the transcriptome.
        assert compute_errors(changing).median() < (0.04 if depth is None else 0.08)


def test_rates_of_the_papers_pulse(simulated):
    adata = simulated("pulse", **SIZE)
    storm.tl.fit(adata, **TRUE_OPTIONS)
    assert (adata.var["storm_gamma"] - adata.var["true_gamma"]).abs().mean() < 0.075


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "min_cosine"), [("two_branches", 0.8), ("pulse", 0.88)])
def test_default_velocity_follows_the_truth(simulated, scenario, min_cosine):
    adata = simulated(scenario, **SIZE)
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor")
    assert compute_velocity_cosine(adata) > min_cosine


def test_cells_without_a_past_in_the_sample_do_not_bias_the_rates(simulated):
    adata = simulated("on_off", durations=(1.0,), **SIZE)
    storm.tl.fit(adata, **TRUE_OPTIONS)
    assert compute_errors(adata.var).median() < 0.03
    assert compute_coverage(adata.var) > 0.9


def test_harvests_without_times_get_the_status_no_past(simulated, caplog):
    adata = simulated("time_course", depth=1200, **SIZE)
    storm.tl.fit(adata, **TRUE_OPTIONS)
    flagged = adata.var[adata.var["storm_status"] == "no_past"]
    assert len(flagged) > 60
    assert flagged["true_changing"].mean() > 0.95
    assert compute_coverage(flagged) > 0.88
    assert "time=" in caplog.text


def test_size_factors_from_variable_genes_widen_the_intervals(simulated, caplog):
    adata = simulated("stimulus", n_cells=900, n_genes=1000, depth=5000)
    total = adata.layers["total"].toarray()
    adata.obs["library_size"] = total.sum(axis=1)
    later = (adata.obs["hours_stimulated"] > 2).to_numpy()
    rising_genes = np.argsort(total[~later].mean(axis=0) / total[later].mean(axis=0))
    subset = adata[:, np.append(rising_genes[:90], rising_genes[-30:])].copy()
    storm.tl.fit(subset, duration="duration", size_factor="library_size", **PERFECT_LABEL)
    assert not subset.uns["storm"]["warnings"]
    storm.tl.fit(subset, duration="duration", **PERFECT_LABEL)
    assert "size factors are sums of few genes" in caplog.text
    assert compute_coverage(subset.var) > 0.88


@pytest.mark.slow
def test_past_states_give_splicing_rates(simulated):
    adata = simulated(n_cells=3000, n_genes=500, depth=2300, splicing=True, seed=11)
    storm.tl.fit(adata, model="splicing", **TRUE_OPTIONS)
    changing = adata.var[adata.var["true_changing"]]
    assert compute_errors(changing, "gamma_s").median() < 0.05
    assert compute_errors(changing, "beta").median() < 0.06


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("baseline", "past_state"),
        ("baseline", "steady_state"),
        ("baseline", "transient"),
        pytest.param("splicing", "past_state", marks=pytest.mark.slow),
        pytest.param("splicing", "steady_state", marks=pytest.mark.slow),
        pytest.param("splicing", "transient", marks=pytest.mark.slow),
        pytest.param("switching", "transient", marks=pytest.mark.slow),
    ],
)
def test_intervals_cover_under_overdispersion(simulated, model, method):
    options = {"splicing": model == "splicing", "dispersion": 0.5, "depth": 2700}
    adata = simulated("stationary", n_cells=1000, n_genes=500, **options)
    storm.tl.fit(adata, model=model, method=method, **TRUE_OPTIONS)
    rates = ["gamma"]
    if model == "splicing":
        rates += ["beta", "gamma_s"]
        adata.var["true_gamma"] = 1 / (1 / adata.var["true_beta"] + 1 / adata.var["true_gamma_s"])
    for rate in rates:
        assert 0.91 <= compute_coverage(adata.var, rate) <= 0.99


def test_past_states_lose_no_accuracy_at_steady_state(simulated):
    options = {"splicing": False, "dispersion": 0.5, "depth": 2700}
    adata = simulated("stationary", n_cells=1000, n_genes=500, **options)
    median_errors = {}
    for method in ("past_state", "steady_state"):
        storm.tl.fit(adata, method=method, **TRUE_OPTIONS)
        median_errors[method] = compute_errors(adata.var).median()
        if method == "past_state":
            assert "assumed to be at steady state" in adata.uns["storm"]["assumptions"][0]
    assert median_errors["past_state"] < 1.1 * median_errors["steady_state"]


@pytest.mark.slow
def test_fast_splicing_without_old_introns_gives_beta(simulated):
    options = {"splicing": True, "durations": (3.0,), "depth": 12_500}
    adata = simulated("stationary", n_cells=1000, n_genes=500, **options)
    storm.tl.fit(adata, model="splicing", **TRUE_OPTIONS)
    assert compute_errors(adata.var, "beta").quantile(0.95) < 0.25
    assert adata.var["storm_selected"].all()


def test_size_factors_that_ignore_depth_cause_no_bias(simulated):
    options = {"size_spread": 0.5, "depth": 3750, "durations": (0.5,)}
    adata = simulated("stationary", n_cells=1000, n_genes=500, **options)
    storm.tl.fit(adata, duration="duration", size_factor=1, **PERFECT_LABEL)
    ratio = adata.var["storm_gamma"] / adata.var["true_gamma"]
    assert ratio.median() == pytest.approx(1, abs=0.01)


def test_intervals_cover_in_deep_cells_with_variable_totals():
    rng = np.random.default_rng(0)
    gamma = rng.uniform(0.05, 0.8, 500)
    total = rng.poisson(rng.gamma(1, 100, (400, 500)))
    adata = ad.AnnData(layers={"new": rng.binomial(total, -np.expm1(-gamma)), "total": total})
    adata.var["true_gamma"] = gamma
    storm.tl.fit(adata, duration=1, **PERFECT_LABEL)
    assert 0.91 <= compute_coverage(adata.var) <= 0.99


def test_small_data_use_the_steady_state_with_a_warning(cells, caplog):
    few_cells = cells[:30].copy()
    with caplog.at_level(logging.WARNING):
        storm.tl.fit(few_cells, duration="duration")
    assert few_cells.uns["storm"]["method"] == "steady_state"
    assert "steady_state" in caplog.text
    with pytest.raises(storm.InputError, match="steady_state"):
        storm.tl.fit(few_cells, duration="duration", method="past_state")


def test_tracing_is_one_program_without_callbacks(cells, monkeypatch):
    """All of its iterations therefore run on the device."""
    programs, trace_cells = [], past_state.trace_cells

    def record_program(*arguments):
        programs.append(trace_cells.lower(*arguments).as_text())
        with jax.transfer_guard_device_to_host("disallow_explicit"):
            return trace_cells(*arguments)

    monkeypatch.setattr(past_state, "trace_cells", record_program)
    storm.tl.fit(cells, duration="duration")
    (program,) = programs
    assert "stablehlo.while" in program
    assert "callback" not in program
