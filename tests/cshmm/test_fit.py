import subprocess
import sys

import anndata as ad
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm

ignore_zarr_notices = pytest.mark.filterwarnings("ignore:.*([Zz]arr|Consolidated metadata)")


def test_fit_recovers_paths_and_pseudotime(fitted):
    obs = fitted.obs
    np.testing.assert_array_equal(fitted.uns["cshmm"]["parent"], [-1, 0, 0])
    assert adjusted_rand_score(obs["true_path"], obs["cshmm_path"]) > 0.8
    assert spearmanr(obs["true_pseudotime"], obs["cshmm_pseudotime"]).statistic > 0.98


def test_confidence_is_low_for_misassigned_cells(fitted):
    posterior, path = fitted.obsm["cshmm_posterior"], fitted.obs["cshmm_path"].astype(int)
    np.testing.assert_allclose(posterior.sum(axis=1), 1, atol=1e-5)
    confidence = fitted.obs["cshmm_confidence"]
    np.testing.assert_allclose(confidence, posterior[np.arange(len(path)), path], atol=1e-5)
    truth = fitted.obs["true_path"].astype(int)
    is_correct = truth == truth.groupby(path).transform(lambda paths: paths.mode()[0])
    assert confidence[~is_correct].mean() < 0.9 < confidence[is_correct].mean()


@pytest.mark.parametrize(
    "convert", [sparse.csr_matrix, sparse.csc_array, np.asfortranarray, np.float64]
)
def test_fit_is_invariant_to_matrix_type(course, targets, assert_same_fit, convert):
    course.layers["log"], course.X = convert(course.X), None
    cshmm.tl.fit(course, targets=targets, layer="log")
    assert_same_fit(course)


def test_fit_is_invariant_to_order_of_a_view(course, targets, assert_same_fit):
    rng = np.random.default_rng(0)
    view = course[rng.permutation(course.n_obs), rng.permutation(course.n_vars)]
    cshmm.tl.fit(view, targets=targets.sample(frac=1, random_state=0))
    assert_same_fit(view)
    assert "cshmm" not in course.uns


def test_fit_is_invariant_to_log_base_time_unit_and_case(course, targets, assert_same_fit):
    course.X, course.uns["log1p"] = course.X * np.float32(np.log(2)), {"base": None}
    course.obs["time"] = course.obs["time"].map({0: "9 h", 1: "10 h"})
    lower = {name: targets[name].str.lower() for name in ("source", "target")}
    cshmm.tl.fit(course, targets=targets.assign(**lower))
    assert_same_fit(course)


def test_fit_is_invariant_to_float64_mode(course, targets, assert_same_fit):
    with jax.enable_x64():
        cshmm.tl.fit(course, targets=targets)
    assert_same_fit(course)


def test_fit_is_nearly_invariant_to_centering(course, targets, fitted):
    """They hide each gene's abundance, which only the test of TFs uses."""
    course.X -= course.X.mean(axis=0)
    cshmm.tl.fit(course, targets=targets)
    assert (course.obs["cshmm_path"] == fitted.obs["cshmm_path"]).mean() > 0.99
    tfs, expected = course.uns["cshmm"]["tfs"], fitted.uns["cshmm"]["tfs"]
    assert list(tfs["tf"]) == list(expected["tf"])
    np.testing.assert_allclose(tfs["onset"], expected["onset"], atol=0.05)


@ignore_zarr_notices
@pytest.mark.parametrize(
    ("suffix", "convert"),
    [("h5ad", np.asarray), ("h5ad", sparse.csc_matrix), ("zarr", sparse.csr_matrix)],
)
def test_fit_is_invariant_to_streaming_from_disk(
    course, targets, assert_same_fit, tmp_path, suffix, convert
):
    padded = ad.concat([ad.AnnData(np.zeros((500, 5), np.float32), course.obs[[]]), course], axis=1)
    stored = ad.AnnData(convert(padded.X), course.obs, padded.var, uns=course.uns)
    getattr(stored, f"write_{suffix}")(tmp_path / f"course.{suffix}")
    lazy = cshmm.read(tmp_path / f"course.{suffix}", lazy=True)
    cshmm.tl.fit(lazy, targets=targets)
    assert_same_fit(lazy)
    assert not isinstance(lazy.X, np.ndarray)
    assert not sparse.issparse(lazy.X)


@pytest.mark.slow
def test_fit_is_invariant_to_a_dask_cluster(course, targets, assert_same_fit, tmp_path):
    # A subprocess has no shape checks, whose wrappers of compiled functions cannot be pickled.
    program = """
import dask.array, pandas as pd, cshmm_jax as cshmm
from dask.distributed import Client
course = cshmm.read("course.h5ad")
matrix, course.X = course.X, dask.array.from_array(course.X, chunks=(250, 300))
with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
    cshmm.tl.fit(course, targets=pd.read_pickle("targets.pickle"))
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
course.X = matrix
cshmm.write(course, "fit.h5ad")
"""
    cshmm.write(course, tmp_path / "course.h5ad")
    targets.to_pickle(tmp_path / "targets.pickle")
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same_fit(cshmm.read(tmp_path / "fit.h5ad"))


@ignore_zarr_notices
@pytest.mark.parametrize(("suffix", "with_tfs"), [("h5ad", True), ("zarr", False)])
def test_saved_fit_supports_plotting_and_prediction(course, targets, tmp_path, suffix, with_tfs):
    query = course.copy()
    cshmm.tl.fit(course, targets=targets if with_tfs else None)
    getattr(course, f"write_{suffix}")(tmp_path / f"fit.{suffix}")
    saved = cshmm.read(tmp_path / f"fit.{suffix}")
    assert saved.uns["cshmm"]["tfs"].to_dict() == course.uns["cshmm"]["tfs"].to_dict()
    assert len(cshmm.pl.tree(saved).texts) == 3 + 4 * with_tfs
    cshmm.tl.predict(query, reference=saved)
    query.write_h5ad(tmp_path / "query.h5ad")
    assert np.mean(query.obs["cshmm_path"] == course.obs["cshmm_path"]) > 0.9


def test_refit_replaces_only_entries_of_its_key(fitted):
    cshmm.tl.predict(fitted, reference=fitted)
    fitted.obs["cshmm_notes"] = "user text"
    cshmm.tl.fit(fitted, key_added="plain")
    assert len(fitted.uns["cshmm"]["tfs"]) == 4
    cshmm.tl.fit(fitted)
    assert "cshmm_outlier" not in fitted.obs
    assert "targets" not in fitted.uns["cshmm"]
    assert {"cshmm_notes", "plain_path"} <= set(fitted.obs)


@pytest.mark.slow
def test_fit_selects_variable_or_named_genes(course):
    variance = pd.Series(course.X.var(axis=0), course.var_names)
    cshmm.tl.fit(course, n_genes=100)
    assert set(course.uns["cshmm"]["genes"]) == set(variance.nlargest(100).index)
    cshmm.tl.fit(course, n_genes=10, genes=course.var_names[:100])
    assert list(course.uns["cshmm"]["genes"]) == list(course.var_names[:100])


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_fit_handles_empty_cells_and_duplicates(course, targets):
    course.X[:3], course.X[3:8] = 0, course.X[8]
    course.obs_names = ["same"] * 20 + list(course.obs_names[20:])
    course.var_names = ["same"] * 20 + list(course.var_names[20:])
    cshmm.tl.fit(course, targets=targets)
    assert np.isfinite(course.obs["cshmm_pseudotime"]).all()
    assert course.obs["cshmm_pseudotime"].iloc[3:8].nunique() <= 2  # One for each sampling time.
    assert adjusted_rand_score(course.obs["true_path"], course.obs["cshmm_path"]) > 0.7


@pytest.mark.slow
def test_fit_handles_13_cells_with_distinct_times(course):
    tiny = course[:13, :3].copy()
    tiny.obs["time"] = tiny.obs["true_pseudotime"]
    cshmm.tl.fit(tiny)
    assert np.isfinite(tiny.obs[["cshmm_pseudotime", "cshmm_confidence"]]).all(axis=None)


@pytest.mark.parametrize("key", ["neighbors", "true"])
def test_fit_rejects_occupied_key(fitted, key):
    fitted.uns["neighbors"] = {"params": {"n_neighbors": 15}}
    with pytest.raises(cshmm.InputError, match="other than a fit"):
        cshmm.tl.fit(fitted, key_added=key)
    with pytest.raises(cshmm.InputError, match="other than a fit"):
        cshmm.tl.predict(fitted, reference=fitted, key_added=key)


def test_fit_logs_a_summary(course, caplog):
    with caplog.at_level("INFO", logger="cshmm_jax"):
        cshmm.tl.fit(course)
    assert "Verdict: tree; roots: 1; paths: 3; fates: 2" in caplog.text
    assert course.uns["cshmm"]["warnings"] == []


def test_posterior_and_fates_include_the_doubt_about_the_tree(fitted):
    """Two in five rough trees are made to put the cells of leaf 2 on leaf 1."""
    certain, doubtful = fitted.copy(), fitted.copy()
    cshmm.tl.predict(certain, reference=fitted)
    fitted.uns["cshmm"]["agreement"][2] = [0, 0.4, 0.6]
    cshmm.tl.predict(doubtful, reference=fitted)
    on_leaf = certain.obsm["cshmm_posterior"][:, 2] > 0.999
    assert on_leaf.sum() > 100
    np.testing.assert_allclose(doubtful.obs["cshmm_confidence"][on_leaf], 0.6, atol=0.01)
    np.testing.assert_allclose(doubtful.obsm["cshmm_fates"]["1"][on_leaf], 0.4, atol=0.01)
