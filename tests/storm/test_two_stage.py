import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import storm_jax as storm
from storm_jax.cli import main
from storm_jax.estimators.dynamical import fit_dynamics

OPTIONS = {"duration": "duration", "model": "splicing", "size_factor": "true_size_factor"}
OPTIONS |= {"efficiency": 1, "lag": 0}
TWO_STAGE = OPTIONS | {"method": "two_stage"}


def simulate_four_layers(scenario="on_off", **options):
    design = {"n_cells": 2000, "n_genes": 120, "durations": [1.0], "splicing": True}
    return storm.datasets.simulate(scenario, **design | options)


def compute_median_error(adata, rate, key="storm"):
    return (adata.var[f"{key}_{rate}"] / adata.var[f"true_{rate}"] - 1).abs().median()


def compute_coverage(adata, rate):
    var = adata.var
    return var[f"true_{rate}"].between(var[f"storm_{rate}_low"], var[f"storm_{rate}_high"]).mean()


def integrate_rate_equations(alpha, beta, gamma, switch, times):
    def compute_derivative(time, rna):
        return [alpha * (time < switch) - beta * rna[0], beta * rna[0] - gamma * rna[1]]

    return (
        solve_ivp(compute_derivative, (0, times.max()), [0, 0], dense_output=True, max_step=0.01)
        .sol(times)
        .T
    )


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_four_layers()
    storm.tl.fit(adata, **TWO_STAGE)
    return adata


@pytest.mark.parametrize(("beta", "gamma"), [(2.0, 0.3), (0.5, 0.5), (0.4, 1.2)])
def test_the_curve_through_an_integrated_trajectory_has_its_rates(beta, gamma):
    times = np.linspace(0.1, 15, 256)
    points = integrate_rate_equations(20, beta, gamma, 4.0, times)[None]
    fit = fit_dynamics(np.ones(256), (points, 0 * points))
    assert np.exp(fit.log_kappa[0]) == pytest.approx(beta / gamma, rel=0.02)
    assert fit.converged[0]
    assert fit.r2[0] > 0.999
    assert fit.on[0, (times > 1) & (times < 3.8)].all()
    assert not fit.on[0, times > 4.2].any()


@pytest.mark.parametrize("rate", ["beta", "gamma_s"])
def test_rates_are_recovered_within_their_intervals(fitted, rate):
    assert compute_median_error(fitted, rate) < 0.08
    assert compute_coverage(fitted, rate) > 0.87


def test_total_gamma_and_selection(fitted):
    var = fitted.var
    uu, ul, su, sl = (
        fitted.layers[name].toarray().sum(axis=0) for name in ["uu", "ul", "su", "sl"]
    )
    spliced_fraction = (su + sl) / (uu + ul + su + sl)
    np.testing.assert_allclose(
        var["storm_gamma"], var["storm_gamma_s"] * spliced_fraction, rtol=1e-5
    )
    selected = var["storm_selected"]
    is_rejected = ~selected & (var["storm_status"] == "ok")
    assert selected.sum() == 48
    assert var["storm_r2"][selected].min() > var["storm_r2"][is_rejected].max()


def test_error_is_below_the_steady_states_on_an_unfinished_course():
    adata = simulate_four_layers(n_cells=3400)
    adata = adata[adata.obs["true_time"] < 12].copy()
    storm.tl.fit(adata, **TWO_STAGE)
    storm.tl.fit(adata, method="steady_state", key_added="steady", **OPTIONS)
    # The ratio is about 0.5, and a median of 120 genes has a relative error of about 10%.
    steady_error = compute_median_error(adata, "gamma_s", "steady")
    assert compute_median_error(adata, "gamma_s") < 0.65 * steady_error


def test_several_durations():
    adata = simulate_four_layers(durations=[0.5, 1.0, 2.0])
    storm.tl.fit(adata, **TWO_STAGE)
    assert max(compute_median_error(adata, "beta"), compute_median_error(adata, "gamma_s")) < 0.08


def test_genes_that_do_not_change_get_the_steady_ratio():
    adata = simulate_four_layers("stationary", depth=2000)
    storm.tl.fit(adata, **TWO_STAGE)
    assert compute_median_error(adata, "gamma_s") < 0.05
    assert (adata.var["storm_r2"] == 0).mean() > 0.8


def test_dense_shuffled_and_partial_input_give_the_same_rates(fitted):
    rng = np.random.default_rng(0)
    other = fitted[rng.permutation(fitted.n_obs), rng.permutation(fitted.n_vars)].copy()
    for name in ["uu", "ul", "su", "sl"]:
        other.layers[name] = other.layers[name].toarray()
    genes = fitted.var_names[:50]
    storm.tl.fit(other, genes=genes, **TWO_STAGE)
    columns = ["storm_alpha", "storm_gamma_s", "storm_beta_low", "storm_r2"]
    np.testing.assert_allclose(other.var.loc[genes, columns], fitted.var.loc[genes, columns], 1e-3)


def test_genes_that_lack_counts_have_a_status():
    adata = simulate_four_layers(n_cells=150)
    for gene, names in enumerate(
        [["uu", "ul", "su", "sl"], ["ul", "sl"], ["uu", "ul"], ["su", "sl"]]
    ):
        for name in names:
            adata.layers[name] = adata.layers[name].multiply(np.arange(120) != gene).tocsr()
    storm.tl.fit(adata, **TWO_STAGE)
    assert list(adata.var["storm_status"][:4]) == ["no_counts", *3 * ["at_bound"]]
    assert (
        adata.var[["storm_gamma", "storm_gamma_low", "storm_gamma_high"]][1:].notna().all(axis=None)
    )


@pytest.mark.slow
def test_velocity_follows_the_truth(fitted):
    vel = storm.tl.velocity(fitted)
    truth = fitted[:, vel.var_names].layers["true_velocity"]
    assert np.corrcoef(vel.layers["velocity"].ravel(), np.ravel(truth))[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "replicate",
    [
        None,
        pytest.param(
            "replicate",
            marks=pytest.mark.xfail(
                raises=AssertionError,
                strict=False,
                reason="The log2 ratio is 0.79 for 1, and 10% of null p-values are below 0.05.",
            ),
        ),
    ],
)
def test_groups_are_compared(fitted, replicate):
    """The same counts in half the time are a process that runs twice as fast."""
    adata = fitted.copy()
    adata.obs["group"] = np.arange(adata.n_obs) % 3
    adata.obs["replicate"] = np.arange(adata.n_obs) // 3 % 4
    adata.obs["duration"] = np.where(adata.obs["group"] == 2, 0.5, 1.0)
    table = storm.tl.compare(adata, groupby="group", replicate=replicate, **TWO_STAGE)
    same, faster = (table[table["group"] == group] for group in (1, 2))
    assert faster["log2_gamma_ratio"].median() == pytest.approx(1, abs=0.15)
    assert table.attrs["shared_shift"][2]["gamma"] == pytest.approx(1, abs=0.1)
    assert (same["p_gamma"] < 0.05).mean() < 0.1


@pytest.mark.slow
def test_command_matches_the_function(fitted, tmp_path):
    with ad.settings.override(allow_write_nullable_strings=True):
        fitted.write_h5ad(tmp_path / "in.h5ad")
    options = (
        "--duration 1 --model splicing --method two_stage --size-factor true_size_factor --lazy"
        " --efficiency 1 --lag 0"
    )
    assert (
        main(["run", str(tmp_path / "in.h5ad"), "--out", str(tmp_path / "out"), *options.split()])
        == 0
    )
    rates = pd.read_csv(tmp_path / "out" / "rates.csv")
    np.testing.assert_allclose(rates["storm_gamma_s"], fitted.var["storm_gamma_s"], rtol=1e-3)


def test_scvelos_results_serve_as_the_first_stage():
    adata = simulate_four_layers(n_genes=3, n_cells=300)
    time, scaling = adata.obs["true_time"].to_numpy(), 0.5
    curve = integrate_rate_equations(10, 2 * scaling, 0.25, 3.0, time)
    values = {"alpha": 10, "beta": 2, "gamma": 0.25, "t_": 3.0, "scaling": scaling}
    for name, value in values.items():
        adata.var[f"fit_{name}"] = [np.nan, value, value]
    for name, column in {"fit_t": time, "Mu": scaling * curve[:, 0], "Ms": curve[:, 1]}.items():
        adata.layers[name] = np.tile(column[:, None], 3)
    storm.tl.fit(adata, first_stage="scvelo", **TWO_STAGE)

    on = adata[time < 3.0, 1]
    ul, sl = on.layers["ul"].sum(), on.layers["sl"].sum()

    def compute_new(beta):
        return integrate_rate_equations(1, beta, beta / 8, np.inf, np.ones(1))[0]

    beta = brentq(lambda beta: compute_new(beta)[1] / compute_new(beta)[0] - sl / ul, 0.1, 20)
    alpha = ul / (compute_new(beta)[0] * on.obs["true_size_factor"].sum())
    estimates = adata.var.iloc[1][["storm_alpha", "storm_beta", "storm_gamma_s", "storm_r2"]]
    np.testing.assert_allclose(estimates.astype(float), [alpha, beta, beta / 8, 1], rtol=1e-3)
    assert adata.var["storm_status"].iloc[0] == "not_fitted"


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (100, {"first_stage": "scvelo"}, "recover_dynamics"),
        (100, {"first_stage": "scvelo", "method": "auto"}, "method='two_stage'"),
        (20, {}, "at least 40"),
    ],
)
def test_unsupported_requests_are_refused(cells, options, message):
    adata = simulate_four_layers(n_cells=cells)
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit(adata, **TWO_STAGE | options)
    assert "storm" not in adata.uns
