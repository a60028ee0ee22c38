"""Expression on a wrong scale is refused, with advice that repairs it."""

from types import SimpleNamespace

import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import cshmm_jax as cshmm
from cshmm_jax.io.matrix import summarise_log_expression

rng = np.random.default_rng(0)
COUNTS = rng.poisson(rng.lognormal(0, 0.5, (150, 1)) * rng.lognormal(-1, 1.2, 600)).astype("f4")
NORMALISED = COUNTS / COUNTS.sum(axis=1, keepdims=True) * 300
LOG = np.log1p(NORMALISED)


def normalize_total(adata):
    x = sparse.csr_array(adata.X).toarray()
    adata.X = x / x.sum(axis=1, keepdims=True) * 300


def apply_log1p(adata):
    adata.X = np.log1p(adata.X)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (COUNTS, "raw counts"),
        (NORMALISED * 1000, "above 40"),
        (NORMALISED / 10, "no logarithm"),
        (np.log1p(COUNTS), "not normalised"),
        (np.log2(1 + COUNTS), "not normalised"),
        (np.log1p(LOG), "twice"),
    ],
)
def test_error_advice_produces_log_expression(x, message, form):
    adata = ad.AnnData(form(x))
    with pytest.raises(cshmm.InputError, match=message) as error:
        summarise_log_expression(adata.X, None)
    scanpy = SimpleNamespace(pp=SimpleNamespace(normalize_total=normalize_total, log1p=apply_log1p))
    exec(str(error.value).partition("First run: ")[2], {"adata": adata, "sc": scanpy})
    np.testing.assert_allclose(sparse.csr_array(adata.X).toarray(), LOG, atol=1e-4)


@pytest.mark.parametrize("total", [1e4, 1e6])
def test_centred_linear_values_are_refused(total):
    with pytest.raises(cshmm.InputError, match="centred"):
        summarise_log_expression((NORMALISED - NORMALISED.mean(axis=0)) * total / 300, None)


@pytest.mark.parametrize(
    "x",
    [
        LOG,
        np.log2(1 + NORMALISED * 3000),
        (LOG - LOG.mean(axis=0)) / LOG.std(axis=0).clip(1e-6),
        np.log1p(np.rint(NORMALISED)),  # Whole counts at one depth, as SCTransform gives.
    ],
)
def test_log_scales_are_accepted(x):
    np.testing.assert_allclose(summarise_log_expression(x, None).mean, x.mean(axis=0), atol=1e-4)


@pytest.mark.slow
def test_real_courses_are_accepted(real_data):
    paths = sorted(real_data.glob("timecourse/*.h5ad"))
    assert len(paths) >= 13
    for path in paths:
        adata = cshmm.read(path)
        assert summarise_log_expression(adata.X, None).n_cells == adata.n_obs


def test_fit_rejects_view_of_backed_file(tmp_path):
    cshmm.write(ad.AnnData(LOG), tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    with pytest.raises(cshmm.InputError, match="to_memory"):
        cshmm.tl.fit(backed[:100])
    backed.file.close()
