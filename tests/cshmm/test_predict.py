import anndata as ad
import numpy as np
import pytest
from scipy.stats import spearmanr

import cshmm_jax as cshmm


@pytest.fixture(scope="module")
def _split():
    """A reference of one fork; the query has unseen cells of it, and of a third branch."""
    adata, _ = cshmm.datasets.simulate(1000, 600, parent=[-1, 0, 0, 0], n_tfs=20, seed=2)
    reference_rows = np.flatnonzero(adata.obs["true_path"] != 3)[:500]
    reference, query = (
        adata[reference_rows].copy(),
        adata[np.delete(np.arange(1000), reference_rows)].copy(),
    )
    cshmm.tl.fit(reference)
    del query.obs["time"]
    return reference, query


@pytest.fixture
def reference(_split):
    return _split[0]


@pytest.fixture
def query(_split):
    return _split[1].copy()


@pytest.mark.parametrize("n_genes", [600, 400])
def test_predict_places_cells_and_flags_unseen_lineage(reference, query, n_genes):
    query = query[:, np.random.default_rng(0).permutation(600)[:n_genes]].copy()
    cshmm.tl.predict(query, reference=reference)
    known = query.obs[query.obs["true_path"] != 3]
    assert spearmanr(known["true_pseudotime"], known["cshmm_pseudotime"]).statistic > 0.97
    assert known["cshmm_outlier"].mean() < 0.02
    assert query.obs.query("true_path == 3 and true_t > 0.6")["cshmm_outlier"].mean() > 0.9


def test_predict_reproduces_reference_positions(reference):
    query = reference.copy()
    cshmm.tl.predict(query, reference=reference)
    assert (query.obs["cshmm_pseudotime"] - reference.obs["cshmm_pseudotime"]).abs().mean() < 0.02


def test_predict_converts_log_base(reference, query):
    natural = query.copy()
    natural.X, natural.uns["log1p"] = query.X * np.float32(np.log(2)), {"base": None}
    for adata in (query, natural):
        cshmm.tl.predict(adata, reference=reference)
    np.testing.assert_allclose(natural.obs["cshmm_t"], query.obs["cshmm_t"], atol=1e-3)
    assert reference.uns["cshmm"]["settings"]["log_base"] == 2


def test_predict_rejects_few_genes_and_raw_counts(reference, query):
    with pytest.raises(cshmm.InputError, match="half of the 600"):
        cshmm.tl.predict(query[:, :200], reference=reference)
    query.X = np.exp2(query.X / 2).round()
    with pytest.raises(cshmm.InputError, match="raw counts"):
        cshmm.tl.predict(query, reference=reference)
    assert "cshmm_path" not in query.obs


@pytest.fixture(scope="module")
def umis():
    adata, _ = cshmm.datasets.simulate(500, 600, parent=[-1, 0, 0], n_tfs=20, depth=3000)
    adata.X = adata.X.toarray()
    cshmm.tl.fit(adata)
    cshmm.tl.predict(adata, reference=adata)
    return adata


@pytest.mark.parametrize(("factor", "base"), [(0.3, 2), (1, np.e), (10, 10)])
def test_predict_converts_total_and_unstated_base(umis, factor, base):
    query = ad.AnnData(np.log1p(factor * (2**umis.X - 1)) / np.log(base), var=umis.var)
    cshmm.tl.predict(query, reference=umis)
    for name in ("cshmm_pseudotime", "cshmm_distance"):
        np.testing.assert_allclose(query.obs[name], umis.obs[name], rtol=0.01, atol=0.01)

    # Without all of its genes the totals do not show the scale, so the query is refused.
    part = ad.AnnData(query.X[:, :500], var=umis.var.iloc[:500])
    with pytest.raises(cshmm.InputError, match="reference's scale"):
        cshmm.tl.predict(part, reference=umis)
    assert "cshmm" not in part.uns


def test_predict_accepts_shallow_query_of_one_type(umis):
    query = umis[(umis.obs["true_path"] == 1) & (umis.obs["true_t"] > 0.7)].copy()
    counts = np.random.default_rng(0).binomial(query.layers["counts"].toarray(), 0.3)
    query.X = np.log2(1 + 3000 * counts / counts.sum(axis=1, keepdims=True))
    before = query.obs["cshmm_path"].to_numpy(dtype=int)
    query = query[:, :500].copy()
    cshmm.tl.predict(query, reference=umis)
    assert np.mean(query.obs["cshmm_path"] == before) > 0.95
