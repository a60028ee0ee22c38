import dataclasses

import jax
import numpy as np
import pytest
from cshmm_snapshots import simulate_fork
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm
from cshmm_jax.preprocessing import (
    estimate_effects_within_groups,
    group_by_root,
    select_estimable_contrasts,
)

SHIFTS = np.random.default_rng(0).normal(0, 0.6, (4, 600)).astype(np.float32)


def add_batch_shifts(adata, batch):
    adata = adata.copy()
    adata.obs["batch"] = batch
    adata.X = adata.X + SHIFTS[batch]
    return adata


def assert_true_tree(adata):
    assert list(adata.uns["cshmm"]["parent"]) == [-1, 0, 0]
    assert adjusted_rand_score(adata.obs["true_path"], adata.obs["cshmm_path"]) > 0.8
    assert spearmanr(adata.obs["true_pseudotime"], adata.obs["cshmm_pseudotime"]).statistic > 0.97


@pytest.fixture(scope="module")
def _batched(_simulated):
    adata = add_batch_shifts(_simulated[0], np.arange(500) % 3)
    cshmm.tl.fit(adata, batch="batch", targets=_simulated[1])
    return adata


@pytest.fixture
def batched(_batched):
    return _batched.copy()


def test_batch_correction_recovers_tree_tfs_and_effects(batched):
    assert_true_tree(batched)
    assert set(batched.uns["cshmm"]["tfs"]["tf"]) == set(batched.uns["true_tfs"]["tf"])
    error = batched.varm["cshmm_effects"].T - (SHIFTS[:3] - SHIFTS[:3].mean(axis=0))
    assert error.std() < 0.08


def test_batch_correction_preserves_fate_imbalance(course):
    rng, on_first = np.random.default_rng(1), (course.obs["true_path"] == 1).to_numpy(dtype=int)
    adata = add_batch_shifts(
        course, np.where(rng.random(500) < 0.6, on_first, rng.integers(3, size=500))
    )
    adata.X = sparse.csr_matrix(adata.X)
    cshmm.tl.fit(adata, batch="batch")
    assert_true_tree(adata)
    assert (np.diff(adata.uns["cshmm"]["objective"]) > 0).all()


def test_batches_confounded_with_time_are_not_removed(course, fitted, caplog):
    cshmm.tl.fit(course, batch="time")
    assert "cannot be told" in caplog.text
    assert not course.varm["cshmm_effects"].any()
    assert np.mean(course.obs["cshmm_path"] == fitted.obs["cshmm_path"]) > 0.95


def test_effects_are_estimated_within_times():
    rng, batch = np.random.default_rng(0), np.arange(4000) % 4
    time, design = batch // 2, np.eye(4)[batch] - 0.25
    x = 5.0 * time[:, None] + SHIFTS[batch, :5] + rng.normal(0, 0.1, (4000, 5))
    design, n_confounded = select_estimable_contrasts(design, time)
    effect, removed = estimate_effects_within_groups(x, design, time)
    corrected = x - design @ effect
    assert n_confounded == 1
    for value in range(4):
        expected = x[time == value // 2].mean(axis=0)
        np.testing.assert_allclose(corrected[batch == value].mean(axis=0), expected, atol=0.01)
    np.testing.assert_allclose(removed, 4000 * (x.var(axis=0) - corrected.var(axis=0)))


@pytest.mark.slow
def test_covariates_remove_cell_cycle_from_pseudotime():
    adata, _ = cshmm.datasets.simulate(500, 600, parent=[-1, 0, 0], n_tfs=20, cell_cycle=3)
    adata.obs["S_score"] = 1000 * adata.obs["S_score"] + 7
    adata.obs["sex"] = np.where(np.arange(500) % 2, "f", "m")
    cshmm.tl.fit(adata, covariates=["S_score", "G2M_score", "sex"], n_genes=None)
    assert_true_tree(adata)


@pytest.mark.slow
def test_analyses_use_corrected_values_of_all_genes(course, tmp_path):
    on_first = (course.obs["true_path"] == 1).to_numpy()
    course.obs["batch"] = on_first ^ (np.arange(500) % 5 == 0)
    course.X[:, 0] = 3 * course.obs["batch"] + np.random.default_rng(0).normal(0, 0.3, 500)
    tree = cshmm.Tree([-1, 0, 0], course.obs["true_path"].astype(int))
    cshmm.tl.fit(course, batch="batch", genes=course.var_names[1:], init=tree, search=False)
    cshmm.write(course[::-1, ::-1].copy(), tmp_path / "fit.h5ad")
    genes = cshmm.tl.branch_genes(cshmm.read(tmp_path / "fit.h5ad"), 1, 2).set_index("gene")
    assert abs(genes.loc["Gene0", "difference"]) < 0.2  # It is 1.8 before the correction.


@pytest.mark.parametrize("case", ["known", "new", "unnamed"])
def test_predict_handles_known_and_new_batches(batched, course, case):
    query = add_batch_shifts(course, np.arange(500) % 3 if case == "known" else np.full(500, 3))
    query = query[query.obs["true_path"] != 2].copy()
    if case == "unnamed":
        del query.obs["batch"]
    cshmm.tl.predict(query, reference=batched)
    expected = batched.obs.loc[query.obs_names, "cshmm_pseudotime"]
    assert (query.obs["cshmm_pseudotime"] - expected).abs().mean() < 0.03
    assert query.obs["cshmm_outlier"].mean() < 0.02


def test_em_step_estimates_effects(batched):
    fitted, design = cshmm.tl.fitted_model(batched), batched.obsm["cshmm_covariates"]
    model = dataclasses.replace(fitted, effect=0 * fitted.effect)
    for _ in range(3):
        model = cshmm.em_step(model, batched.X, design)
    assert np.std(model.effect - fitted.effect) < 0.03
    gain = cshmm.log_likelihood(model, batched.X, design) - cshmm.log_likelihood(model, batched.X)
    assert gain.min() > 0


def test_search_uses_the_given_embedding(course):
    adata = add_batch_shifts(course, np.arange(500) % 3)
    left, values, _ = np.linalg.svd(course.X - course.X.mean(axis=0), full_matrices=False)
    adata.obsm["integrated"] = (left * values)[:, :10]
    cshmm.tl.fit(adata, use_rep="integrated")
    assert list(adata.uns["cshmm"]["parent"]) == [-1, 0, 0]
    assert spearmanr(adata.obs["true_pseudotime"], adata.obs["cshmm_pseudotime"]).statistic > 0.95


def test_refit_without_batches_removes_stored_effects(batched, course):
    batched.X = course.X
    cshmm.tl.fit(batched)
    assert "cshmm_effects" not in batched.varm
    assert "cshmm_covariates" not in batched.obsm


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": "plate"}, "batch to name a column"),
        ({"batch": np.zeros(500)}, "batch to be a name"),
        ({"batch": "true_t"}, "belongs in covariates"),
        ({"covariates": "score"}, "1 values of obs"),
        ({"use_rep": "X_scvi"}, "entry of obsm"),
        ({"root": "true_path"}, "True or False"),
        ({"root": np.zeros(500, dtype=bool)}, "marks 0"),
        ({"root": [True, False]}, "each of 500 cells"),
        ({"hold_labels": True}, "init="),
    ],
)
def test_fit_rejects_invalid_columns(course, options, message):
    course.obs["score"] = np.r_[np.nan, np.ones(499)]
    with pytest.raises(cshmm.InputError, match=message):
        cshmm.tl.fit(course, **options)
    assert "cshmm" not in course.uns


@pytest.mark.parametrize("kind", ["disk", "dask"])
@pytest.mark.slow
def test_batch_correction_matches_on_streamed_data(batched, tmp_path, kind):
    import dask.array

    batched.X = sparse.csr_matrix(batched.X)
    cshmm.write(batched, tmp_path / "course.h5ad")
    lazy = cshmm.read(tmp_path / "course.h5ad", lazy=kind == "disk")
    if kind == "dask":
        lazy.X = dask.array.from_array(lazy.X, chunks=(250, 600), asarray=False)
    cshmm.tl.fit(lazy, batch="batch")
    assert_true_tree(lazy)
    actual, expected = (
        cshmm.tl.branch_genes(value, 1, 2).set_index("gene")["difference"]
        for value in (lazy, batched)
    )
    assert actual.corr(expected) > 0.99
    assert "gene" in set(cshmm.tl.compare(lazy, "batch")["test"])


@pytest.mark.slow
def test_batch_correction_runs_in_float64_mode(batched):
    with jax.enable_x64():
        cshmm.tl.fit(batched, batch="batch")
    assert_true_tree(batched)


def test_batches_that_are_stages_are_not_removed_without_times(course):
    course.obs["sample"] = np.digitize(course.obs["true_pseudotime"], [0.5, 1, 1.5])
    cshmm.tl.fit(course, time=None, root=course.obs["true_pseudotime"] < 0.2, batch="sample")
    assert_true_tree(course)
    assert "similar shares of root cells" in course.uns["cshmm"]["warnings"][0]


def test_batches_that_all_have_root_cells_are_compared_without_times():
    root, batch = np.arange(600) % 10 == 0, np.arange(600) // 200
    np.testing.assert_array_equal(group_by_root(root, batch), root)
    root &= (batch < 2) | (np.arange(600) == 590)
    np.testing.assert_array_equal(group_by_root(root, batch) > 1, (batch == 2) & ~root)


@pytest.mark.slow
def test_depth_is_a_default_covariate():
    adata = simulate_fork(0, 500, 600)
    query, depth = adata.copy(), np.log((adata.X > 0).sum(axis=1))
    cshmm.tl.fit(adata)
    design = adata.obsm["cshmm_covariates"]
    corrected = adata.X - design @ adata.varm["cshmm_effects"].T
    assert np.corrcoef(adata.X.mean(axis=1), depth)[0, 1] > 0.8
    assert (
        abs(np.polyfit(depth, corrected.mean(axis=1), 1)[0])
        < 0.2 * np.polyfit(depth, adata.X.mean(axis=1), 1)[0]
    )
    cshmm.tl.predict(query, reference=adata)
    np.testing.assert_allclose(query.obsm["cshmm_covariates"], design, atol=1e-5)
