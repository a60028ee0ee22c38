import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import cshmm_jax as cshmm


@pytest.fixture
def reordered(fitted):
    """A fit whose cells and genes were subset and shuffled afterwards."""
    rng = np.random.default_rng(0)
    return fitted[rng.permutation(500)[:400], rng.permutation(600)[:500]].copy()


def select_paths(adata, *paths):
    return adata[adata.obs["cshmm_path"].isin(paths)]


def test_interaction_p_value_matches_table_1():
    assert cshmm.tl.interaction_p_value(32896, 960, 315, 30) == pytest.approx(1.71e-8, rel=5e-3)
    assert cshmm.tl.interaction_p_value(32896, 960, 315, 31) == pytest.approx(4.56e-9, rel=5e-3)


def test_interaction_test_counts_pairs_once_by_timing(fitted):
    tfs = fitted.uns["cshmm"]["tfs"]
    tfs["onset"] = [0, 0.2, 0.1, 0.3]
    a, b, c, _ = tfs["tf"]
    pairs = pd.DataFrame([(a, b), (b.lower(), a), (a, c), (a, a), (a, "Unknown")])
    result = cshmm.tl.interaction_test(fitted, pairs)
    assert result.iloc[:, :4].to_numpy().tolist() == [
        [190, 2, 2, 1],
        [190, 2, 0, 0],
        [190, 2, 1, 0],
        [190, 2, 1, 1],
    ]
    assert result.loc["early-late", "p_value"] == pytest.approx(2 / 190)


def test_tf_pairs_orders_only_disjoint_intervals(fitted):
    tfs = fitted.uns["cshmm"]["tfs"]
    tfs["onset"] = [0, 0.3, 0.1, 0.2]
    tfs["pseudotime"] = 1 + tfs["onset"]
    tfs["pseudotime_low"], tfs["pseudotime_high"] = tfs["pseudotime"] - 0.1, tfs["pseudotime"] + 0.1
    fitted.var_names = [*tfs["tf"][:3], *fitted.var_names[3:]]
    pairs = cshmm.tl.tf_pairs(fitted)
    assert list(pairs["ordered"]) == [True, False]
    expected = stats.spearmanr(select_paths(fitted, 1).X[:, :2]).statistic
    np.testing.assert_allclose(pairs["correlation"], [expected, np.nan], atol=1e-6)


def test_differential_tfs_matches_welch_test(fitted):
    table = pd.DataFrame({"source": ["GENE3", "Absent"], "target": "Gene0"})
    result = cshmm.tl.differential_tfs(fitted, targets=table)
    assert list(result["tf"]) == ["Gene3", "Gene3"]
    x = [select_paths(fitted, path).X[:, 3].astype(float) for path in (2, 0)]
    assert result["p_value"][1] == pytest.approx(stats.ttest_ind(*x, equal_var=False).pvalue)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_correlation_and_difference_match_scipy(reordered, convert):
    reordered.X = np.where(abs(reordered.X - 5) < 1, 0, (reordered.X - 5).round(1))
    route, names = select_paths(reordered, 0, 2).copy(), reordered.var_names
    rho = [stats.spearmanr(x, route.obs["cshmm_pseudotime"]).statistic for x in route.X.T[:30]]
    groups = [np.array(select_paths(reordered, path).X, dtype=float) for path in (1, 2)]
    reordered.X = convert(reordered.X)

    along = cshmm.tl.route_genes(reordered, 2).set_index("gene").loc[names[:30]]
    np.testing.assert_allclose(along["correlation"], rho, atol=1e-6)
    between = cshmm.tl.branch_genes(reordered, 1, 2).set_index("gene").loc[names]
    expected = groups[0].mean(axis=0) - groups[1].mean(axis=0)
    np.testing.assert_allclose(between["difference"], expected, atol=1e-5)


def test_gene_tests_reject_invalid_paths(fitted):
    with pytest.raises(cshmm.InputError, match="share a route"):
        cshmm.tl.branch_genes(fitted, 0, 1)
    with pytest.raises(cshmm.InputError, match="path number"):
        cshmm.tl.route_genes(fitted, 3)


def test_enrich_matches_fisher_test(fitted):
    top = cshmm.tl.branch_genes(fitted, 1, 2)["gene"][:100]
    sets = {"near": [*top[80:], "Gene1", "Absent"], "far": ["Gene2", "Gene3"]}
    best = cshmm.tl.enrich(fitted, top, sets).iloc[0]
    table = pd.crosstab(fitted.var_names.isin(top), fitted.var_names.isin(sets["near"]))
    assert best["gene_set"] == "near"
    assert best.equals(cshmm.tl.enrich(fitted, set(top), sets).iloc[0])
    assert best["p_value"] == pytest.approx(
        stats.fisher_exact(table, "greater").pvalue, rel=1e-6, abs=0
    )


def test_ordering_accuracy_matches_brute_force(fitted):
    fitted.obs["cshmm_pseudotime"] = fitted.obs["cshmm_pseudotime"].round(1)
    time, pseudotime = (fitted.obs[name].to_numpy() for name in ("time", "cshmm_pseudotime"))
    agrees = (np.sign(pseudotime - pseudotime[:, None]) + 1) / 2
    assert cshmm.tl.ordering_accuracy(fitted, "time") == pytest.approx(
        agrees[time > time[:, None]].mean()
    )
    path = fitted.obs["true_path"].to_numpy(dtype=int)
    actual = cshmm.tl.ordering_accuracy(fitted, "true_path", edges=[(0, "unseen"), ("unseen", 2)])
    assert actual == pytest.approx(agrees[path == 0][:, path == 2].mean())


@pytest.mark.slow
def test_bootstrap_supports_true_branches_only(course, targets, tmp_path):
    path = course.obs["true_path"].to_numpy(dtype=int)
    halved = np.where((path == 2) & (np.arange(500) % 2 == 1), 3, path)
    cshmm.tl.fit(course, targets=targets, init=cshmm.Tree([-1, 0, 0, 0], halved), search=False)
    course.write_h5ad(tmp_path / "fit.h5ad")
    saved = cshmm.read(tmp_path / "fit.h5ad")
    cshmm.tl.bootstrap(saved, n_resamples=4)
    support, tfs = saved.uns["cshmm"]["support"], saved.uns["cshmm"]["tfs"]
    assert (support.loc[1, ["branch_support", "path_support"]] == 1).all()
    assert support["branch_support"][2:].min() == 0
    assert (tfs["support"][tfs["path"] == 1] == 1).all()
    labels = [text.get_text() for text in cshmm.pl.tree(saved).texts]
    assert any(label.startswith("P1,") and "support 100%" in label for label in labels)
