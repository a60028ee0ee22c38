"""Default fits of real data, judged by the published labels and by markers."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix

pytestmark = pytest.mark.slow


def test_lung_fit_recovers_cell_types_order_and_regulator(real_data):
    """With `use_time=False`, the cells' positions come from expression alone."""
    lung = cshmm.read(real_data / "timecourse/lung.tsv")
    targets = cshmm.read_targets(real_data / "regulators/collectri_human.tsv.gz")
    cshmm.tl.fit(lung, targets=targets, n_genes=None, use_time=False)
    labeled = lung.obs[lung.obs["label"] != "NA"]
    assert adjusted_rand_score(labeled["label"], labeled["cshmm_path"]) >= 0.6
    assert spearmanr(lung.obs["time"], lung.obs["cshmm_pseudotime"]).statistic >= 0.8
    pseudotime = labeled.groupby("label", observed=True)["cshmm_pseudotime"].median()
    assert pseudotime["BP"] < pseudotime[["AT1", "AT2"]].min()
    rising = lung.uns["cshmm"]["tfs"].query("direction == 1")["tf"]
    assert {"NKX2-1", "CEBPA", "FOXA2"} & set(rising)


@pytest.mark.parametrize(
    ("name", "fates"),
    [
        ("neuron_treutlein2016", ["Neuron", "Myocyte"]),
        ("embryo_guo2010_qpcr", ["64 TE", "64 PE", "64 EPI"]),
    ],
)
def test_known_fates_end_on_separate_leaves(real_data, name, fates):
    adata = cshmm.read(real_data / f"timecourse/{name}.h5ad")
    cshmm.tl.fit(adata)
    paths = {adata.obs["cshmm_path"][adata.obs["label"] == fate].mode()[0] for fate in fates}
    assert len(paths) == len(fates) == adata.obsm["cshmm_fates"].shape[1]
    assert paths.isdisjoint(adata.uns["cshmm"]["parent"])


def test_endocrine_progenitors_precede_the_hormone_cells(real_data):
    adata = cshmm.read(real_data / "timecourse/pancreas_bastidas2019.h5ad")
    cshmm.tl.fit(adata, time=None, root="root")
    path, label = adata.obs["cshmm_path"].to_numpy(dtype=int), adata.obs["label"]
    alpha, beta = (np.bincount(path[label == fate]).argmax() for fate in ("Alpha", "Beta"))
    ancestors = build_ancestor_matrix(adata.uns["cshmm"]["parent"])
    is_shared = ancestors[alpha] & ancestors[beta]
    assert not is_shared[[alpha, beta]].any()
    assert is_shared[path[label == "Ngn3 high EP"]].mean() > 0.9


def test_myeloid_markers_peak_on_separate_leaves(real_data):
    adata = cshmm.read(real_data / "timecourse/myeloid_paul2015.h5ad")
    cshmm.tl.fit(adata, time=None, root="root")
    path = adata.obs["cshmm_path"].to_numpy(dtype=int)
    peaks = adata[:, ["Csf1r", "Cebpe", "Klf1"]].to_df().groupby(path).mean().idxmax()
    assert peaks.is_unique
    assert not peaks.isin(adata.uns["cshmm"]["parent"]).any()


def test_embryo_from_the_32_cell_stage_has_two_roots(real_data):
    adata = cshmm.read(real_data / "timecourse/embryo_guo2010_qpcr.h5ad")
    adata = adata[adata.obs["time"] >= 5].copy()
    cshmm.tl.fit(adata)
    paths = adata.obs.groupby("label", observed=True)["cshmm_path"].agg(lambda x: x.mode()[0])
    assert {paths["32 TE"], paths["32 ICM"]} == set(
        np.flatnonzero(adata.uns["cshmm"]["parent"] < 0)
    )
