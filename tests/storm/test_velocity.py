"""Velocity against brute force, and arrows against known directions."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, spatial

import storm_jax as storm
from _storm_common import memory
from _storm_common.compiling import enable_x64
from storm_jax.data import cell_space
from storm_jax.tools.record import read_effective_experiment


def integrate_decay(rate, t):
    return -np.expm1(-rate * t) / rate


@pytest.fixture
def fitted(simulated):
    adata = simulated(depth=1000)
    storm.tl.fit(adata, duration="duration", method="steady_state")
    return adata


def build_pool_matrix(position, k, allowed=True):
    distance = np.where(allowed, spatial.distance.cdist(position, position), np.inf)
    return 1.0 * (distance <= np.sort(distance)[:, [k - 1]])


def read_dense_layer(adata, vel, name):
    return adata[:, vel.var_names].layers[name].toarray().astype(float)


def test_pooling_within_durations_matches_brute_force(fitted):
    fitted.obsm["custom"] = np.random.default_rng(0).normal(size=(fitted.n_obs, 3))
    vel = storm.tl.velocity(fitted, n_neighbors=30, within_duration=True, use_rep="custom")
    t, size = vel.obs[["storm_duration", "storm_size_factor"]].to_numpy().T[..., None]
    members, gamma = (
        build_pool_matrix(vel.obsm["custom"], 30, t == t.T),
        vel.var["storm_gamma"].to_numpy(),
    )
    alpha = (
        members
        @ read_dense_layer(fitted, vel, "new")
        / (members @ (size * integrate_decay(gamma, t)))
    )
    total = members @ read_dense_layer(fitted, vel, "total") / (members @ size)
    assert_allclose(vel.layers["alpha"], alpha, rtol=1e-5)
    assert_allclose(vel.layers["Ms"], total, rtol=1e-5)
    assert_allclose(vel.layers["velocity"], alpha - gamma * total, atol=1e-4)
    assert {vel.layers[name].dtype.name for name in ("velocity", "Ms", "alpha")} == {"float32"}


@pytest.mark.slow
def test_beta_matches_root_finding_and_gives_spliced_velocity(simulated):
    adata = simulated(splicing=True, depth=1000, durations=(1.0,))
    storm.tl.fit(adata, duration=1, model="splicing", method="steady_state")
    vel = storm.tl.velocity(adata, kind="spliced", n_neighbors=20, use_rep=None)
    members, size = (
        build_pool_matrix(vel.obsm["X_pca"], 20),
        vel.obs[["storm_size_factor"]].to_numpy(),
    )
    ul, sl, uu, su = (
        members @ read_dense_layer(adata, vel, name) for name in ("ul", "sl", "uu", "su")
    )
    beta, gamma = vel.var[["storm_beta", "storm_gamma_s"]].to_numpy().T

    def compute_ratio(beta, gamma):
        return (
            integrate_decay(gamma, 1) + (np.exp(-gamma) - np.exp(-beta)) / (gamma - beta)
        ) / integrate_decay(beta, 1)

    prior = 1 / (1 + compute_ratio(beta, gamma))
    target = (sl + 1 - prior) / (ul + prior)
    for cell, gene in np.random.default_rng(0).integers(vel.shape, size=(50, 2)):
        root = optimize.brentq(
            lambda b, g, x: compute_ratio(b, g) - x, 1e-3, 1e4, (gamma[gene], target[cell, gene])
        )
        assert vel.layers["beta"][cell, gene] == pytest.approx(min(root, 100), rel=1e-3)
    u, s = (ul + uu) / (members @ size), (sl + su) / (members @ size)
    assert_allclose(vel.layers["Ms"], s, rtol=1e-5)
    assert_allclose(vel.layers["velocity"], vel.layers["beta"] * u - gamma * s, atol=1e-3)
    shared = storm.tl.velocity(adata, cell_specific=False)
    for name in ("alpha", "beta"):
        assert_allclose(shared.layers[name] / shared.var[f"storm_{name}"].to_numpy(), 1, rtol=1e-6)


def test_user_graph_matches_nearest_neighbors(fitted):
    default = storm.tl.velocity(fitted, n_neighbors=30)
    fitted.obsp.update(default.obsp)
    fitted.uns["neighbors"] = default.uns["neighbors"]
    from_graph = storm.tl.velocity(fitted, neighbors_key="neighbors")
    assert_allclose(from_graph.layers["velocity"], default.layers["velocity"], atol=1e-4)


@pytest.mark.parametrize("sample_size", [cell_space.SAMPLE_SIZE, 200])
def test_reordering_after_the_fit_reorders_the_result(fitted, monkeypatch, sample_size):
    monkeypatch.setattr(sys.modules["storm_jax.tools.velocity"], "SAMPLE_SIZE", sample_size)
    expected = storm.tl.velocity(fitted)
    rng = np.random.default_rng(0)
    vel = storm.tl.velocity(fitted[rng.permutation(fitted.n_obs), rng.permutation(fitted.n_vars)])
    vel = vel[expected.obs_names, expected.var_names]
    assert_allclose(vel.layers["velocity"], expected.layers["velocity"], atol=1e-4)


@pytest.mark.slow
def test_sample_of_cells_without_new_rna_is_order_invariant(simulated):
    adata = simulated(n_cells=20_000, durations=(1.0,), depth=1000)
    storm.tl.fit(adata, duration="duration", method="steady_state")
    adata.layers["new"] = adata.layers["new"].toarray()
    adata.layers["new"][100:] = 0

    def list_sampled_cells(cells):
        profile = cell_space.compute_profile(read_effective_experiment(cells, "storm"))
        return list(cells.obs_names[profile.shuffle_cells(np.ones(cells.n_obs, bool), seed=0)])

    assert list_sampled_cells(adata[::-1, ::-1].copy()) == list_sampled_cells(adata)


def test_scvelo_inflow_layer_does_not_alias_alpha(fitted):
    vel = storm.tl.velocity(fitted)
    assert_allclose(vel.layers["Mu"], vel.layers["alpha"], atol=1e-5)
    assert not np.shares_memory(vel.layers["Mu"], vel.layers["alpha"])


def test_arrows_do_not_depend_on_the_scale_of_size_factors(fitted):
    expected = storm.tl.velocity(fitted)
    fitted.obs["library_size"] = 1000 * fitted.obs["storm_size_factor"]
    storm.tl.fit(fitted, duration="duration", size_factor="library_size", method="steady_state")
    arrows = storm.tl.velocity(fitted, genes=expected.var_names).obsm["velocity_pca"]
    difference = np.linalg.norm(arrows - expected.obsm["velocity_pca"])
    assert difference < 0.03 * np.linalg.norm(arrows)


def test_view_with_a_data_frame_in_obsm_matches_its_copy(fitted):
    fitted.obsm["fates"] = fitted.obs[["true_time", "duration"]].copy()
    view = fitted[::-1]
    vel = storm.tl.velocity(view)
    assert view.is_view
    assert_allclose(vel.layers["velocity"], storm.tl.velocity(view.copy()).layers["velocity"])
    assert vel.obsm["fates"].equals(fitted.obsm["fates"][::-1])


@pytest.mark.slow
def test_velocity_and_trajectory_run_in_float64_mode(fitted):
    expected = storm.tl.velocity(fitted)
    with enable_x64():
        vel = storm.tl.velocity(fitted)
        pooled = storm.tl.velocity(fitted, method="pooled")
        storm.tl.fit(fitted, duration="duration", trajectory="true_time")
    assert_allclose(vel.layers["velocity"], expected.layers["velocity"], atol=0.01)
    assert np.isfinite(pooled.layers["velocity"]).all()
    assert fitted.obs["storm_hours"].corr(fitted.obs["true_time"]) > 0.9


def test_input_is_not_modified(fitted):
    fitted.obsm["X_pca"] = np.random.default_rng(0).normal(size=(fitted.n_obs, 4))
    fitted.obsm["velocity_umap"] = np.ones((fitted.n_obs, 2))
    before = fitted.copy()
    vel = storm.tl.velocity(fitted)
    assert set(vel.obsm) == {"X_pca", "velocity_pca"}
    assert_allclose(vel.obsm["X_pca"], before.obsm["X_pca"])
    vel.obsm["X_pca"][:] = 0
    assert_allclose(fitted.obsm["X_pca"], before.obsm["X_pca"])
    assert fitted.var.equals(before.var)
    assert fitted.uns["storm"].keys() == before.uns["storm"].keys()


def test_arrows_on_components_are_per_hour(simulated):
    adata = simulated("cell_cycle", n_cells=1500, n_genes=300, depth=4500)
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor", method="steady_state")
    vel = storm.tl.velocity(adata)
    vel.layers["velocity"] = adata[:, vel.var_names].layers["true_velocity"].copy()
    storm.tl.project(vel)
    position, arrow = (vel.obsm[name][:, :2] @ [1, 1j] for name in ("X_pca", "velocity_pca"))
    assert 2 * np.pi / abs(np.median((arrow / position).imag)) == pytest.approx(21, rel=0.15)


def test_arrows_on_other_embeddings_match_transition_weights(fitted):
    vel = storm.tl.velocity(fitted)
    vel.obsm["X_umap"] = np.c_[
        vel.obs["true_time"], np.random.default_rng(0).normal(size=vel.n_obs)
    ]
    vel = vel[:300].copy()  # Cells now have different numbers of neighbours.
    storm.tl.project(vel, basis="umap")
    x, v, embedding = vel.layers["Ms"], vel.layers["velocity"], vel.obsm["X_umap"]
    for cell in range(5):
        others = vel.obsp["distances"][cell].indices
        weights = np.exp(10 * np.corrcoef(v[cell], x[others] - x[cell])[0, 1:])
        steps = embedding[others] - embedding[cell]
        steps /= np.linalg.norm(steps, axis=1, keepdims=True)
        expected = weights @ steps / weights.sum() - steps.mean(axis=0)
        assert_allclose(vel.obsm["velocity_umap"][cell], expected, atol=1e-3)
    assert (vel.obsm["velocity_umap"][:, 0] > 0).mean() > 0.8


def test_streamlines_point_along_the_arrows_and_keep_names_as_text(fitted):
    vel = storm.tl.velocity(fitted)
    vel.layers["velocity"] = fitted[:, vel.var_names].layers["true_velocity"].copy()
    vel.obsm["X_time"] = np.c_[
        vel.obs["true_time"], np.random.default_rng(0).normal(size=vel.n_obs)
    ]
    vel.obs["price"] = np.resize([r"$\oops$", "b"], vel.n_obs)
    ax = storm.pl.streamlines(vel, basis="time", color="price", max_q_value=1)
    ax.figure.canvas.draw()
    steps = np.concatenate([np.diff(line, axis=0) for line in ax.collections[-1].get_segments()])
    assert (steps[:, 0] > 0).mean() > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "spliced"}, "'total'"),
        ({"key": "other"}, "storm.tl.fit first"),
        ({"n_neighbors": 0}, "n_neighbors to be a whole number"),
        ({"use_rep": "X_scVI"}, "obsm"),
        ({"neighbors_key": "neighbors"}, "graph"),
        ({"genes": ["gene0"]}, "not fitted.*'gene0'"),
    ],
)
def test_invalid_options_raise(cells, options, message):
    storm.tl.fit(cells, duration="duration", genes=cells.var_names[1:], method="steady_state")
    with pytest.raises(storm.InputError, match=message):
        storm.tl.velocity(cells, **options)


def test_request_beyond_available_memory_raises(fitted, monkeypatch):
    low_memory = memory.psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: low_memory)
    with pytest.raises(storm.InputError, match=r"GB of memory.*genes="):
        storm.tl.velocity(fitted)
