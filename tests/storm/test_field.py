"""The default velocity against simulated truth, and its pure functions against differences."""

from pathlib import Path

import anndata as ad
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.spatial import KDTree

import storm_jax as storm
from _storm_common.compiling import enable_x64
from storm_jax.models import Baseline
from storm_jax.velocity import LabeledCells, Pool, fit_field, place_states, pooled_velocity

STORED = Path(__file__).parents[1] / "stored"
SIZE = {"n_cells": 1500, "n_genes": 300, "depth": 2300}


def fit_rates(adata, **options):
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor", **options)
    return adata


def score_velocity(adata, vel, cells=slice(None)):
    """Return the relative error, and the slope against the truth."""
    truth = adata[:, vel.var_names].layers["true_velocity"][cells]
    estimate = vel.layers["velocity"][cells]
    error = np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
    return error, np.vdot(estimate, truth) / np.vdot(truth, truth)


@pytest.fixture(scope="module")
def cycle(simulated):
    adata = fit_rates(simulated("cell_cycle", **SIZE), method="steady_state")
    return adata, storm.tl.velocity(adata)


def test_field_recovers_cycle_speed_and_pooling_underestimates_it(cycle):
    adata, vel = cycle
    error, slope = score_velocity(adata, vel)
    assert error < 0.2
    assert slope == pytest.approx(1, abs=0.07)
    assert score_velocity(adata, storm.tl.velocity(adata, method="pooled"))[1] < 0.75


def test_velocity_equals_transcription_less_decay(cycle):
    layers, gamma = cycle[1].layers, cycle[1].var["storm_gamma"].to_numpy()
    assert_allclose(layers["velocity"], layers["alpha"] - gamma * layers["Ms"], atol=1e-4)
    assert min(layers["alpha"].min(), layers["Ms"].min()) >= 0


def test_single_requested_gene_has_the_same_velocity(cycle):
    adata, vel = cycle
    single = storm.tl.velocity(adata, genes=vel.var_names[1])
    assert_allclose(single.layers["velocity"][:, 0], vel.layers["velocity"][:, 1], atol=1e-4)


@pytest.mark.slow
def test_field_corrects_low_efficiency_of_one_cell_type(simulated):
    adata = simulated(**SIZE)
    fate = (adata.obs["cell_type"] == "Fate A").to_numpy()
    uniform_error = score_velocity(fit_rates(adata), storm.tl.velocity(adata), fate)[0]
    new = adata.layers["new"].toarray().astype(int)
    new[fate] = np.random.default_rng(0).binomial(new[fate], 0.6)
    adata.layers["new"] = new
    assert (
        score_velocity(fit_rates(adata), storm.tl.velocity(adata), fate)[0] < uniform_error + 0.15
    )
    assert score_velocity(adata, storm.tl.velocity(adata, method="pooled"), fate)[0] > 1


def test_no_past_genes_are_used_when_none_is_selected(cells):
    storm.tl.fit(cells, duration="duration", method="steady_state")
    cells.var["storm_selected"] = False
    with pytest.raises(storm.InputError, match="genes="):
        storm.tl.velocity(cells)
    cells.var["storm_status"] = "no_past"
    assert storm.tl.velocity(cells).n_vars == cells.n_vars


@pytest.mark.slow
def test_field_supports_the_splicing_model(simulated):
    adata = fit_rates(
        simulated("cell_cycle", splicing=True, **SIZE), model="splicing", method="steady_state"
    )
    vel = storm.tl.velocity(adata)
    assert score_velocity(adata, vel)[0] < 0.25
    assert set(vel.layers) >= {"alpha", "beta", "Ms"}


def test_velocity_field_matches_layers_and_integrates_the_cycle(cycle):
    vel = cycle[1]
    field, position = storm.tl.velocity_field(vel), vel.obsm["X_pca"]
    residual = np.asarray(field.velocity(position)) - vel.layers["velocity"]
    assert np.linalg.norm(residual) < 0.02 * np.linalg.norm(vel.layers["velocity"])
    start, end = (np.asarray(x)[:, :2] @ [1, 1j] for x in (position, field.follow(position, 10.5)))
    assert np.median(np.abs(np.angle(-end / start))) < 0.2  # Half of 21 h is half a turn.
    drift = jax.jit(lambda _, point: field(point))
    exact = solve_ivp(drift, (0, 5), position[0], rtol=1e-5).y[:, -1]
    assert_allclose(field.follow(position[0], 5), exact, atol=0.02)


def test_velocity_field_is_the_fitted_field_until_the_layers_change(cycle, tmp_path):
    storm.write(cycle[1], tmp_path / "velocity.h5ad")
    vel = storm.read(tmp_path / "velocity.h5ad")[:, :50].copy()
    field = storm.tl.velocity_field(vel)
    assert_allclose(field.drift, cycle[1].uns["velocity_field"]["drift"])
    assert_allclose(field.expression(vel.obsm["X_pca"]), vel.layers["Ms"], rtol=1e-3, atol=1e-3)
    vel.layers["velocity"] *= -1
    reversed_drift = storm.tl.velocity_field(vel)(vel.obsm["X_pca"])
    assert np.corrcoef(reversed_drift[:, 0], field(vel.obsm["X_pca"])[:, 0])[0, 1] < -0.9


@pytest.mark.slow
def test_outcomes_reach_both_branches_and_leaving_cells_are_marked(simulated, caplog):
    vel = storm.tl.velocity(fit_rates(simulated(**SIZE)))
    field, position, time = storm.tl.velocity_field(vel), vel.obsm["X_pca"], vel.obs["true_time"]
    forecast = field.follow(position[time.between(3, 4)][:20], 6.0, n_samples=50)
    nearest = KDTree(position[:, :5]).query(forecast.outcomes[..., :5])[1]
    fates = vel.obs["cell_type"].to_numpy()[nearest]
    assert (
        np.median(np.minimum(*((fates == fate).mean(axis=0) for fate in ("Fate A", "Fate B"))))
        > 0.1
    )
    assert np.median(time.to_numpy()[nearest]) == pytest.approx(9.5, abs=1.5)
    assert_allclose(forecast.centre, field.follow(position[time.between(3, 4)][:20], 6.0))

    caplog.clear()
    early = field.follow(position[time.between(3, 4)][:20], 1.0, n_samples=50)
    assert not early.has_left.any()
    assert early.spread.mean() < forecast.spread.mean()
    assert not caplog.text
    assert field.follow(position[time > 11][:20], 8.0, n_samples=50).has_left.all()
    assert "20 of 20 cells leave the sampled states" in caplog.text


@pytest.mark.slow
def test_fit_field_matches_tl_velocity(cycle):
    adata, vel = cycle
    counts = (adata[:, vel.var_names].layers[name].toarray() for name in ("new", "total"))
    hours, size = vel.obs[["storm_duration", "storm_size_factor"]].to_numpy().T
    cells = LabeledCells(*counts, size, *np.unique(hours, return_inverse=True))
    position = vel.obsm["X_pca"][:, :3]
    adata = adata.copy()
    adata.obsm["X_three"] = position
    model = Baseline(1.0, vel.var["storm_gamma"].to_numpy())
    field = jax.jit(fit_field)(place_states(position), model, cells, position)
    expected = storm.tl.velocity(adata, use_rep="three").layers["velocity"]
    assert np.linalg.norm(field.velocity(position) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("method", [pytest.param("field", marks=pytest.mark.slow), "pooled"])
def test_gradients_match_finite_differences(simulated, method):
    adata = simulated("cell_cycle", depth=2000)
    new, total = (adata.layers[name].toarray().astype(float) for name in ("new", "total"))
    hours, size, turn = adata.obs[["duration", "true_size_factor", "cycle_position"]].to_numpy().T
    position = np.c_[np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)]
    states, graph = place_states(position), 1.0 * (position @ position.T > 0.95)

    @jax.jit
    def compute_speed(scale):
        model = Baseline(1.0, scale * adata.var["true_gamma"].to_numpy())
        cells = LabeledCells(new, total, size, *np.unique(hours, return_inverse=True))
        if method == "field":
            return jnp.sum(fit_field(states, model, cells, position).change ** 2)
        return jnp.sum(pooled_velocity(model, cells, Pool((graph,)))["velocity"] ** 2)

    with enable_x64():
        difference = float(compute_speed(1.001) - compute_speed(0.999)) / 0.002
        assert float(jax.grad(compute_speed)(1.0)) == pytest.approx(difference, rel=0.01)


def test_pooling_options_raise_with_the_field(cycle):
    with pytest.raises(storm.InputError, match="method='pooled' with n_neighbors="):
        storm.tl.velocity(cycle[0], method="field", n_neighbors=30)


@pytest.mark.slow
def test_format_1_fit_reproduces_its_velocity():
    stored = ad.read_h5ad(STORED / "storm_velocity_1.h5ad")
    adata = ad.read_h5ad(STORED / "storm_fit_1.h5ad")
    pooled = storm.tl.velocity(adata, method="pooled", genes=stored.var_names)
    for name in ("velocity", "Ms", "alpha"):
        assert_allclose(pooled.layers[name], stored.layers[name], rtol=1e-4, atol=1e-4)
    field = storm.tl.velocity(adata, genes=stored.var_names).layers["velocity"]
    assert np.corrcoef(field.ravel(), stored.layers["velocity"].ravel())[0, 1] > 0.6


def test_format_1_velocity_object_supports_analysis():
    vel = ad.read_h5ad(STORED / "storm_velocity_1.h5ad")
    arrows = vel.obsm["velocity_pca"].copy()
    storm.tl.project(vel)
    assert_allclose(vel.obsm["velocity_pca"], arrows, atol=1e-4)
    assert storm.tl.correctness(vel, order="true_time").mean() > 0.6
    assert storm.tl.consistency(vel).mean() > 0.6
    drift = np.asarray(storm.tl.velocity_field(vel)(vel.obsm["X_pca"]))
    assert np.corrcoef(drift[:, 0], arrows[:, 0])[0, 1] > 0.6
    storm.pl.phase_portrait(vel, vel.var_names[0])


@pytest.mark.slow
def test_time_course_shifts_the_field_but_not_pooled_velocity(simulated):
    adata = fit_rates(simulated("uneven_time_course", **SIZE), time="time", efficiency=1, lag=0)
    vel = storm.tl.velocity(adata)
    assert score_velocity(adata, vel)[0] < 0.5
    harvest = (adata.obs["time"] == 2).to_numpy()
    layers = vel.layers["velocity"], adata[:, vel.var_names].layers["true_velocity"]
    within = [np.ravel(x[harvest] - x[harvest].mean(axis=0)) for x in layers]
    assert np.corrcoef(within)[0, 1] > 0.6

    pooled = storm.tl.velocity(adata, n_neighbors=30)
    members = (pooled.obsp["distances"] > 0) + sparse.eye(adata.n_obs)
    size = members @ pooled.obs[["storm_size_factor"]].to_numpy()
    new = members @ adata[:, pooled.var_names].layers["new"].toarray()
    gamma = pooled.var["storm_gamma"].to_numpy()
    assert_allclose(pooled.layers["alpha"], new / size * gamma / -np.expm1(-0.5 * gamma), rtol=1e-3)
