"""Hours estimated from the labels, and the results that use them, against simulated truth."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm

pytestmark = pytest.mark.slow  # Each tree compiles its own programs.
FIT = {"duration": "duration", "size_factor": "true_size_factor"}


@pytest.fixture(scope="module")
def planted():
    """A tree as CSHMM stores it. The order is noisy, and its scale is nonlinear."""
    adata, targets = storm.datasets.simulate_tfs(n_cells=1500, n_genes=300, depth=2000, seed=5)
    noise = np.random.default_rng(0).normal(0, 0.2, adata.n_obs)
    path = adata.obs["cell_type"].map({"Progenitor": 0, "Fate A": 1, "Fate B": 2})
    adata.obs["tree_path"], adata.obs["tree_t"] = path, np.exp((adata.obs["true_time"] + noise) / 4)
    adata.uns["tree"] = {"parent": np.array([-1, 0, 0]), "format": 2}
    storm.tl.fit(adata, trajectory="tree", **FIT)
    return adata, targets


def simulate_lineage(simulated, scenario="two_branches"):
    adata = simulated(scenario, n_cells=900, n_genes=200, depth=2000, durations=(1.0,))
    is_other_fate = adata.obs.get("cell_type", "") == "Fate B"
    adata.obs["order"] = np.where(is_other_fate, np.nan, adata.obs["true_time"] ** 2)
    return adata


def test_hours_of_cells_and_paths_match_truth(planted):
    adata = planted[0]
    error = adata.obs["storm_hours"] - adata.obs["true_time"]
    assert abs(error.median()) < 0.5
    assert (error - error.median()).abs().mean() < 0.35
    assert (adata.obs["storm_path"] == adata.obs["tree_path"].astype(int)).mean() > 0.95
    paths = storm.tl.path_hours(adata)
    assert_allclose(paths["hours"], 8, rtol=0.08)
    assert_allclose(paths["start"], [0, 8, 8], rtol=0.08)
    assert paths["hours_low"].between(6, 8).all()
    assert paths["hours_high"].between(8, 10.5).all()


def test_rates_and_velocity_on_the_tree_match_truth(planted):
    adata = planted[0]
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"] - 1).abs().median() < 0.04
    vel = storm.tl.velocity(adata)
    layers, truth = vel.layers, adata[:, vel.var_names].layers["true_velocity"]
    assert np.linalg.norm(layers["velocity"] - truth) < 0.4 * np.linalg.norm(truth)
    decay = layers["gamma"] * layers["Ms"]
    assert_allclose(layers["velocity"], layers["alpha"] - decay, atol=1e-3)


def test_planted_tfs_are_detected_and_timed(planted):
    adata, targets = planted
    timing, truth = storm.tl.tf_timing(adata, targets), adata.uns["true_tfs"].set_index("tf")
    detected = timing[timing["q_value"] < 0.01].drop_duplicates("tf").set_index("tf")
    assert set(detected.index) == set(truth.index)
    detected = detected.loc[truth.index]
    assert list(detected["path"]) == [0, 0, 1, 1, 2, 2]
    assert list(detected["direction"]) == list(truth["direction"])
    assert (detected["hours"] - truth["hours"]).abs().mean() < 0.4
    assert truth["hours"].between(detected["hours_low"], detected["hours_high"]).all()


def test_repression_inverts_direction_and_names_ignore_case(planted):
    adata, targets = planted
    original = storm.tl.tf_timing(adata, targets).iloc[0]
    inverted = storm.tl.tf_timing(
        adata, targets.assign(weight=-1, target=targets["target"].str.upper())
    )
    assert inverted.iloc[0]["direction"] == -original["direction"]
    assert inverted.iloc[0]["hours"] == pytest.approx(original["hours"])
    with pytest.raises(storm.InputError, match="5 targets"):
        storm.tl.tf_timing(adata, targets.assign(target="other"))


def test_a_saved_fit_gives_the_same_timing_and_its_figure(planted, tmp_path):
    adata, targets = planted
    adata.write_h5ad(tmp_path / "fit.h5ad")
    restored = ad.read_h5ad(tmp_path / "fit.h5ad")[::-1, ::-1]
    timing = storm.tl.tf_timing(restored, targets)
    pd.testing.assert_frame_equal(timing[:6], storm.tl.tf_timing(adata, targets)[:6])
    ax = storm.pl.tree_in_hours(restored, timing, color="cell_type")
    marked = {text.get_text(): text.xy[0] for text in ax.texts}
    assert marked[timing["tf"][0]] == timing["hours"][0]


def test_partial_pseudotime_works_and_a_refit_removes_its_entries(simulated):
    adata = simulate_lineage(simulated)
    storm.tl.fit(adata, trajectory="order", **FIT)
    is_placed = adata.obs["order"].notna()
    assert (adata.obs["storm_hours"].notna() == is_placed).all()
    slope = np.polyfit(*adata.obs.loc[is_placed, ["true_time", "storm_hours"]].to_numpy().T, 1)[0]
    assert slope == pytest.approx(1, abs=0.1)
    vel = storm.tl.velocity(adata)[~is_placed]
    truth = adata[~is_placed, vel.var_names].layers["true_velocity"]
    assert np.corrcoef(np.ravel(vel.layers["velocity"]), np.ravel(truth))[0, 1] > 0.6

    storm.tl.fit(adata, method="steady_state", **FIT)
    assert not {"storm_hours", "storm_knots", "storm_expression"} & {
        *adata.obs,
        *adata.obsm,
        *adata.varm,
    }
    with pytest.raises(storm.InputError, match="trajectory="):
        storm.tl.path_hours(adata)


def test_constant_expression_gives_undetermined_hours(simulated, caplog):
    adata = simulate_lineage(simulated, "stationary")
    adata.obs["order"] = (
        adata.layers["total"].toarray()[:, :20].sum(axis=1) / adata.obs["true_size_factor"]
    )
    storm.tl.fit(adata, trajectory="order", **FIT)
    assert list(storm.tl.path_hours(adata).loc[0, ["hours_low", "hours_high"]]) == [0, np.inf]
    assert "cannot be measured" in caplog.text
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"] - 1).abs().median() < 0.05


def test_each_tree_of_a_forest_gets_its_own_hours(simulated):
    adata = simulate_lineage(simulated)
    is_fate_b = adata.obs["cell_type"] == "Fate B"
    first, second = adata[~is_fate_b], adata[is_fate_b & (adata.obs["true_time"] > 7)]
    adata = ad.concat([first, second], label="forest_path", merge="same")
    adata.obs["forest_t"] = adata.obs["true_time"]
    adata.uns["forest"] = {"parent": np.array([-1, -1])}
    storm.tl.fit(adata, trajectory="forest", **FIT)
    paths = storm.tl.path_hours(adata)
    assert list(paths["start"]) == [0, 0]
    assert_allclose(paths["hours"], [12, 5], rtol=0.2)
    assert (adata.obs["storm_path"] == adata.obs["forest_path"].astype(int)).mean() > 0.95
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"] - 1).abs().median() < 0.06
    vel = storm.tl.velocity(adata)
    truth = adata[:, vel.var_names].layers["true_velocity"]
    assert np.linalg.norm(vel.layers["velocity"] - truth) < 0.6 * np.linalg.norm(truth)
    assert len(storm.pl.tree_in_hours(adata).collections)


def test_reversed_order_raises(simulated):
    adata = simulate_lineage(simulated)
    adata.obs["order"] *= -1
    with pytest.raises(storm.InputError, match="other end"):
        storm.tl.fit(adata, trajectory="order", **FIT)
    assert "storm" not in adata.uns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trajectory": "cshmm"}, "key of a CSHMM fit"),
        ({"trajectory": "cell_type"}, "ordered categorical"),
        ({"trajectory": "tree_t"}, "trajectory='tree'"),
        ({"trajectory": "tree", "method": "transient"}, "with trajectory="),
        ({"trajectory": "tree", "time": "duration"}, "time="),
    ],
)
def test_invalid_options_raise(planted, options, message):
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit(planted[0], **FIT, **options)
