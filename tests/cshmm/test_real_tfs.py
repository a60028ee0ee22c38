import numpy as np
import pytest
from scipy import sparse

import cshmm_jax as cshmm
from cshmm_jax.model.tree import find_route

pytestmark = pytest.mark.slow
NFKB, AP1 = {"NFKB", "NFKB1", "RELA", "REL"}, {"AP1", "JUN", "JUNB", "JUND", "FOS"}


@pytest.fixture
def collectri(real_data):
    return cshmm.read_targets(real_data / "regulators/collectri_human.tsv.gz")


def find_modal_path(adata, label):
    return adata.obs["cshmm_path"][adata.obs["label"] == label].mode()[0]


def test_t_cells_give_known_order_and_permuted_table_none(real_data, collectri):
    cells = cshmm.read(real_data / "labeling/noteseq_tcell_oneshot.h5ad")
    counts = sparse.csr_matrix(cells.layers["total"], dtype=np.float32)
    totals = np.ravel(counts.sum(axis=1))
    cells.X = (sparse.diags(np.median(totals) / totals) @ counts).log1p()
    cshmm.tl.fit(cells, time="stim_time_h", targets=collectri)
    rising = set(cells.uns["cshmm"]["tfs"].query("direction == 1")["tf"])
    assert all(rising & family for family in (NFKB, AP1, {"EGR1", "EGR2", "EGR3"}, {"MYC"}))
    pairs = cshmm.tl.tf_pairs(cells).query("ordered and first_direction == second_direction == 1")
    assert NFKB & set(pairs["first"][pairs["second"] == "MYC"])

    collectri["target"] = np.random.default_rng(0).permutation(collectri["target"])
    cshmm.tl.fit(cells, time="stim_time_h", targets=collectri)
    assert set(cells.uns["cshmm"]["tfs"]["evidence"]) == {"expression"}


def test_myogenic_factors_rise_towards_muscle(real_data, collectri):
    cells = cshmm.read(real_data / "timecourse/myoblast_trapnell2014.h5ad")
    cshmm.tl.fit(cells, targets=collectri)
    fit, myosin = cells.uns["cshmm"], cells.to_df()["MYH3"]
    muscle = myosin.groupby(cells.obs["cshmm_path"], observed=True).mean().idxmax()
    tfs = fit["tfs"][fit["tfs"]["path"].isin(find_route(fit["parent"], muscle))]
    assert set(tfs["direction"][tfs["tf"].isin(["MYOG", "MYOD1"])]) == {1}


def test_branch_tfs_ranks_gata2_for_mast_cells(real_data, collectri):
    cells = cshmm.read(real_data / "timecourse/blood_weinreb2020.h5ad")
    cshmm.tl.fit(cells, targets=collectri)
    parent = cells.uns["cshmm"]["parent"]
    route = find_route(parent, find_modal_path(cells, "Mast"))
    branch = next(path for path in route[::-1] if np.sum(parent == parent[path]) > 1)
    assert "GATA2" in set(cshmm.tl.branch_tfs(cells, branch)["tf"].head(5))


def test_gata1_and_klf1_are_called_for_red_cells(real_data, collectri):
    cells = cshmm.read(real_data / "timecourse/myeloid_paul2015.h5ad")
    cshmm.tl.fit(cells, root="root", targets=collectri)
    fit = cells.uns["cshmm"]
    route = find_route(fit["parent"], find_modal_path(cells, "Erythrocyte"))
    rising = fit["tfs"][fit["tfs"]["path"].isin(route) & (fit["tfs"]["direction"] == 1)]
    assert "KLF1" in set(rising["tf"])
    # Progenitors already express GATA1, so it marks the branch without rising along it.
    branch = cshmm.tl.branch_tfs(cells, route[1]).query("q_value < 0.05")
    assert {"GATA1", "KLF1"} <= set(branch["tf"].head(5))
