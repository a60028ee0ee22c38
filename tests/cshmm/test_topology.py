"""Data that are not one tree: noise, cycles and unrelated lineages."""

import numpy as np
import pytest
from cshmm_snapshots import simulate_cycle, simulate_fork, simulate_noise, simulate_two_trees
from scipy.stats import spearmanr

import cshmm_jax as cshmm
from _storm_common.forests import find_node_roots
from cshmm_jax.structure.topology import MIN_LOOP_DEPTH, run_trajectory_test


def get_verdict(adata):
    return run_trajectory_test(adata.X, adata.obs["time"].to_numpy()).verdict


@pytest.mark.parametrize("seed", range(5))
def test_noise_with_falling_depth_has_no_trajectory(seed):
    assert get_verdict(simulate_noise(seed, 500, 600)) == "none"


def test_trajectory_is_detected_only_if_it_follows_the_times():
    adata = simulate_fork(0, 500, 600)
    assert get_verdict(adata) == "tree"
    adata.obs["time"] = np.random.default_rng(0).permutation(adata.obs["time"])
    assert get_verdict(adata) == "none"


def test_fit_gives_noise_no_order_and_says_so(caplog):
    adata = simulate_noise(0, 500, 600)
    query = adata.copy()
    cshmm.tl.fit(adata)
    cshmm.tl.predict(query, reference=adata)
    assert adata.uns["cshmm"]["verdict"] == "none"
    assert "no trajectory" in caplog.text
    for obs in (adata.obs, query.obs):
        assert (obs["cshmm_pseudotime"] == 0.5).all()
        assert (obs["cshmm_confidence"] == 0).all()


def test_loop_depth_tells_a_cycle_from_a_fork(run_search):
    cycle, fork = simulate_cycle(0, 500, 600), simulate_fork(0, 500, 600)
    assert run_search(cycle, root=cycle.obs["root"]).loop_depth > MIN_LOOP_DEPTH
    assert run_search(fork, root=fork.obs["root"]).loop_depth < MIN_LOOP_DEPTH / 2


@pytest.mark.slow
def test_fit_reports_a_cycle_and_its_advice_gives_one_line():
    adata = simulate_cycle(1)
    cshmm.tl.fit(adata, time=None, root="root")
    assert adata.uns["cshmm"]["verdict"] == "cycle"
    assert "remove the cells of one short arc" in adata.uns["cshmm"]["warnings"][0]
    opened = adata[adata.obs["progress"] < 0.8].copy()
    cshmm.tl.fit(opened, time=None, root="root")
    assert opened.uns["cshmm"]["verdict"] == "tree"
    assert spearmanr(opened.obs["progress"], opened.obs["cshmm_pseudotime"]).statistic > 0.95


@pytest.mark.parametrize("uses_root", [False, True])
def test_unrelated_lineages_get_their_own_roots(run_search, uses_root):
    adata = simulate_two_trees(0)
    tree = run_search(adata, root=adata.obs["root"] if uses_root else None).trajectory
    in_second_tree = adata.obs["label"].str.endswith("2").to_numpy()
    np.testing.assert_array_equal(find_node_roots(tree.parent)[tree.path], in_second_tree)


def test_lineage_without_root_cells_is_separate_and_flagged(course, run_search):
    other = cshmm.datasets.simulate(250, 600, parent=[-1], seed=5)[0]
    course.X[250:] = other.X
    result = run_search(course, root=(course.obs["true_pseudotime"] < 0.2) & (np.arange(500) < 250))
    cell_roots = find_node_roots(result.trajectory.parent)[result.trajectory.path]
    np.testing.assert_array_equal(result.is_unrooted[cell_roots], np.arange(500) >= 250)


@pytest.mark.slow
def test_every_tool_and_figure_supports_a_forest(tmp_path):
    adata, targets = cshmm.datasets.simulate(900, 600, parent=[-1, -1, 0, 0, 1], n_tfs=20, seed=3)
    cshmm.tl.fit(adata, targets=targets)
    cshmm.tl.bootstrap(adata, n_resamples=2)
    cshmm.write(adata, tmp_path / "forest.h5ad")
    adata = cshmm.read(tmp_path / "forest.h5ad")
    parent, fates = adata.uns["cshmm"]["parent"], adata.obsm["cshmm_fates"]
    leaves, roots = fates.columns.astype(int), find_node_roots(parent)
    cell_roots = roots[adata.obs["cshmm_path"].to_numpy(dtype=int)]
    np.testing.assert_array_equal(cell_roots, adata.obs["true_path"].isin([1, 4]))
    np.testing.assert_allclose(fates.to_numpy()[cell_roots[:, None] != roots[leaves]], 0, atol=1e-6)
    assert adata.uns["cshmm"]["support"]["branch_support"].min() == 1
    assert adata.obs.groupby(cell_roots)["cshmm_distance"].min().max() < 1
    assert len(set(adata.uns["cshmm"]["tfs"]["tf"]) & set(adata.uns["true_tfs"]["tf"])) >= 7

    query = adata[::3].copy()
    cshmm.tl.predict(query, reference=adata)
    assert np.mean(query.obs["cshmm_path"] == adata.obs["cshmm_path"][::3]) > 0.9
    first, second = (int(leaves[roots[leaves] == root][0]) for root in (0, 1))
    adata.obs["condition"], adata.obsm["X_umap"] = np.arange(900) % 2, np.asarray(adata.X[:, :2])
    for table in (
        cshmm.tl.route_genes(adata, second),
        cshmm.tl.branch_genes(adata, first, second),
        cshmm.tl.branch_tfs(adata, first, second),
        cshmm.tl.compare(adata, "condition"),
    ):
        assert table["p_value"].between(0, 1).all()
        assert len(table)
    for ax in (cshmm.pl.tree(adata), cshmm.pl.onsets(adata), cshmm.pl.heatmap(adata, second)):
        assert ax.has_data()
    cshmm.tl.prune(adata, 1, key_added="pruned")
    assert np.sum(adata.uns["pruned"]["parent"] < 0) == 1
