from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import cshmm_jax as cshmm


def get_true_tfs(adata):
    """Get the simulated TFs, with the fit's path numbers."""
    path = (
        adata.obs["cshmm_path"].astype(int).groupby(adata.obs["true_path"], observed=True).median()
    )
    return adata.uns["true_tfs"].assign(path=lambda tfs: tfs["path"].map(path).astype(int))


def test_tf_activity_follows_simulated_tfs(fitted):
    activity, obs = cshmm.tl.tf_activity(fitted), fitted.obs
    assert activity.index.equals(fitted.obs_names)
    for tf in get_true_tfs(fitted).itertuples():
        late = (obs["cshmm_path"] == tf.path) & (obs["true_t"] > 0.8)
        baseline = activity.loc[obs["true_path"] == 0, tf.tf]
        assert tf.direction * (activity.loc[late, tf.tf].mean() - baseline.mean()) > 4
        assert baseline.std() == pytest.approx(1, abs=0.3)


def test_tf_activity_is_independent_of_other_cells_and_depth(fitted):
    expected = cshmm.tl.tf_activity(fitted).iloc[:7][["TF5", "TF1"]]
    subset = fitted[:7, ::-1].copy()
    depth_shift = np.outer(np.arange(7), fitted.uns["cshmm"]["deviation"][::-1])
    subset.X = sparse.csr_matrix((subset.X + depth_shift).astype(np.float32))
    np.testing.assert_allclose(cshmm.tl.tf_activity(subset, ["tf5", "TF1"]), expected, atol=1e-3)


def test_branch_tfs_separates_siblings(fitted):
    table, tfs = cshmm.tl.branch_tfs(fitted, 1).set_index("tf"), get_true_tfs(fitted)
    assert table["score"].is_monotonic_decreasing
    earliest = tfs.sort_values("onset").groupby("path")["tf"].first()
    assert list(table.index[[0, -1]]) == list(earliest)
    assert table["q_value"][earliest].max() < 0.001
    expected = tfs["direction"] * np.where(tfs["path"] == 1, 1, -1)
    np.testing.assert_array_equal(np.sign(table["score"][tfs["tf"]]), expected)
    mirrored = cshmm.tl.branch_tfs(fitted, 2, other=1).set_index("tf")
    np.testing.assert_allclose(-mirrored["score"][table.index], table["score"], atol=1e-6)


@pytest.mark.slow
def test_batch_shift_of_targets_is_not_activity(course, targets):
    inactive = np.setdiff1d(targets["source"], course.uns["true_tfs"]["tf"])[0]
    edges = targets[targets["source"] == inactive]
    share = np.where(course.obs["true_path"] == 1, 0.8, 0.2)
    course.obs["batch"] = second = np.random.default_rng(0).random(course.n_obs) < share
    shift = edges.set_index("target")["weight"].reindex(course.var_names, fill_value=0)
    course.X[second] += 2 * shift.to_numpy()
    cshmm.tl.fit(course, targets=targets, batch="batch")
    activity = cshmm.tl.tf_activity(course)[inactive]
    assert abs(activity[second].mean() - activity[~second].mean()) < 1
    assert inactive not in set(course.uns["cshmm"]["tfs"]["tf"])
    assert cshmm.tl.branch_tfs(course, 1).set_index("tf").loc[inactive, "q_value"] > 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: cshmm.tl.branch_tfs(fit, 0), "no sibling"),
        (lambda fit: cshmm.tl.branch_tfs(fit, 1, 0), "share a route"),
        (lambda fit: cshmm.tl.branch_tfs(fit, 7), "path number from 0 to 2"),
        (lambda fit: cshmm.tl.branch_tfs(fit, "1"), "not as text"),
        (lambda fit: cshmm.pl.onsets(fit, "1"), "not as text"),
        (lambda fit: cshmm.tl.branch_tfs(fit[fit.obs["cshmm_path"] != 2], 1), "2 cells or more"),
        (lambda fit: cshmm.tl.tf_activity(fit, "MYC"), "got '?MYC"),
        (lambda fit: cshmm.pl.tf_heatmap(fit, 0), "it has none"),
    ],
)
def test_tf_tools_reject_invalid_arguments(fitted, call, message):
    with pytest.raises(cshmm.InputError, match=message):
        call(fitted)


def test_tf_figures_draw_activity_and_mark_unmeasured_tfs(fitted):
    tf = fitted.uns["cshmm"]["tfs"].iloc[0]
    (ax,) = cshmm.pl.tf_activity(fitted, tf["tf"])
    assert ax.get_title() == tf["tf"] + "*"
    assert tf["direction"] * np.diff(ax.lines[tf["path"]].get_ydata()[[0, -1]]) > 3
    assert ax.collections[-1].get_offsets()[0, 0] == tf["pseudotime"]

    fitted.uns["cshmm"]["tfs"].loc[0, "measured"] = True
    ax = cshmm.pl.tf_heatmap(fitted, tf["path"])
    assert [label.get_text().endswith("*") for label in ax.get_yticklabels()] == [False, True]
    assert tf["direction"] * np.diff(ax.images[0].get_array()[0, [0, -1]]) > 0.7


def test_tf_tools_accept_format_1():
    stored = ad.read_h5ad(Path(__file__).parents[1] / "stored/cshmm_fit_1.h5ad")
    tfs = stored.uns["cshmm"]["tfs"]
    assert cshmm.tl.branch_tfs(stored, 1)["tf"][0] in set(tfs["tf"])
    assert len(cshmm.pl.tf_activity(stored)) == len(tfs)
    assert len(cshmm.pl.onsets(stored).get_yticks()) == len(tfs)
    assert len(cshmm.pl.tf_heatmap(stored, 1).get_yticks()) == (tfs["path"] == 1).sum()
