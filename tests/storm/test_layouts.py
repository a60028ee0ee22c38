"""Each pipeline's names for the same counts give the same rates."""

import gzip

import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm

LAYOUTS = [
    {"new": "ul sl", "old": "uu su"},
    {"new": "ul sl", "total": "ul sl uu su"},
    {"labeled_TC": "ul sl", "unlabeled_TC": "uu su", "total": "ul sl uu su"},
    {"X_l_TC": "ul sl", "X_n_TC": "uu su"},
    {"ul_TC": "ul", "sl_TC": "sl", "un_TC": "uu", "sn_TC": "su"},
    {"labeled_TC_est": "ul sl", "unlabeled_TC_est": "uu su"},
]
TABLE = """Gene\tSymbol\tctl Readcount\ta Readcount\ta MAP\tb Readcount\tb MAP
ENSG1\tNA\t10\t200.5\t0.25\t100\t0.5
ENSG2\t=SUM\t30\t0\tNaN\t80\t0.1
"""


def rename_layers(adata, layout):
    layers = {name: sum(adata.layers[x] for x in parts.split()) for name, parts in layout.items()}
    return ad.AnnData(obs=adata.obs.copy(), var=adata.var[[]], layers=layers)


@pytest.mark.parametrize("layout", LAYOUTS, ids="+".join)
def test_layouts_agree(simulated, rates, layout):
    adata = simulated(splicing=True)
    other = rename_layers(adata, layout)
    # Corrected layers have a known efficiency and background, which narrows their intervals.
    options = {"method": "steady_state", "efficiency": 1, "background": 0}
    assert_allclose(rates(other, **options), rates(adata, **options), rtol=1e-6)
    assert set(other.uns["storm"]["layers"].values()) <= set(layout)


@pytest.mark.slow
def test_dynasts_n_means_not_labeled(simulated, rates):
    options = {"model": "splicing", "method": "steady_state"}
    adata = simulated(splicing=True)
    assert_allclose(rates(rename_layers(adata, LAYOUTS[4]), **options), rates(adata, **options))


@pytest.mark.slow
def test_the_layers_option_overrides_detection(cells, rates):
    expected = rates(cells.copy())
    cells.layers["4sU"], cells.layers["new"] = cells.layers["new"], cells.layers["total"]
    assert_allclose(rates(cells, layers={"new": "4sU", "total": "X"}), expected)
    assert np.isfinite(storm.tl.velocity(cells).layers["velocity"]).all()


@pytest.mark.slow
def test_new_counts_alone_give_the_transient_fit(cells, rates):
    expected = rates(cells.copy(), method="transient", size_factor="true_size_factor")
    del cells.layers["total"]
    # Only the totals inform the measurement model, so the intervals differ.
    columns = ["storm_alpha", "storm_gamma"]
    assert_allclose(rates(cells, size_factor="true_size_factor")[columns], expected[columns])
    with pytest.raises(storm.InputError, match="total counts"):
        storm.tl.velocity(cells)


@pytest.mark.slow
def test_dynasts_detection_rates_correct_the_raw_layers(simulated, rates):
    adata, rng = simulated("stationary", n_cells=1000, durations=(2.0,)), np.random.default_rng(0)
    new, total = (adata.layers.pop(name).toarray().astype(int) for name in ("new", "total"))
    rate = rng.uniform(0.4, 0.7, (adata.n_obs, 1))
    new = rng.binomial(new, rate)
    estimated = np.minimum(new / rate, total)
    adata.layers.update(labeled_TC=new, unlabeled_TC=total - new)
    adata.layers.update(labeled_TC_est=estimated, unlabeled_TC_est=total - estimated)
    adata.obs["total_TC_alpha"] = np.where(np.arange(adata.n_obs) < 5, np.nan, rate[:, 0])
    actual, truth = rates(adata), adata.var["true_gamma"]
    assert (actual["storm_gamma"] / truth).median() == pytest.approx(1, abs=0.03)
    assert truth.between(actual["storm_gamma_low"], actual["storm_gamma_high"]).mean() > 0.88


@pytest.mark.slow
def test_entries_that_dynast_skipped_are_filled_in_from_the_raw_layers(simulated, rates):
    adata, rng = simulated(n_cells=1000, n_genes=120, depth=1200), np.random.default_rng(0)
    new, total = (adata.layers.pop(name).toarray().astype(int) for name in ("new", "total"))
    raw = rng.binomial(new, rng.uniform(0.55, 0.75, adata.n_vars)) + rng.binomial(total - new, 0.02)
    is_estimated = total >= 16
    adata.layers.update(labeled_TC=raw, unlabeled_TC=total - raw, total=total)
    adata.layers.update(
        labeled_TC_est=new * is_estimated, unlabeled_TC_est=(total - new) * is_estimated
    )
    actual, truth = rates(adata, size_factor="true_size_factor"), adata.var["true_gamma"]
    assert (actual["storm_gamma"] / truth).median() == pytest.approx(1, abs=0.04)
    assert truth.between(actual["storm_gamma_low"], actual["storm_gamma_high"]).mean() > 0.85
    assert np.isfinite(storm.tl.velocity(adata).layers["velocity"]).all()
    with pytest.raises(storm.InputError, match="read as unlabeled"):
        rates(adata, layers={"new": "labeled_TC_est", "total": "total"})


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("Gene", "GENE").replace("Readcount", "readcount").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\t", ",").replace("\n", "\n,,\n\n").encode(),
        lambda text: text.replace("\t", ";").replace("ENSG1", '"ENSG1"').encode(),
    ],
)
@pytest.mark.parametrize("name", ["slam.tsv", "slam.tsv.gz"])
def test_grandslam_table_dialects(tmp_path, encode, name):
    (tmp_path / name).write_bytes(gzip.compress(encode(TABLE)) if "gz" in name else encode(TABLE))
    adata = storm.read(tmp_path / name)
    assert adata.obs["unlabeled_control"].to_dict() == {"ctl": True, "a": False, "b": False}
    assert adata.var["gene_name"].to_dict() == {"ENSG1": "NA", "ENSG2": "=SUM"}
    assert_allclose(adata.layers["new"], [[0, 0], [50.125, 0], [50, 8]])
    storm.tl.fit(adata, duration=2)
    assert list(adata.obs["storm_duration"]) == [0, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace(".", ",").encode(), "point for decimals"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE.replace("0.5\n", "50\n").encode(), "ENSG1.*50"),
        (TABLE[:-8].encode(), "row 3"),
        (b"gene,cell1\nActb,3\n", "GRAND-SLAM"),
        (b"", "empty"),
    ],
)
def test_invalid_tables(tmp_path, content, message):
    (tmp_path / "slam.tsv").write_bytes(content)
    with pytest.raises(storm.InputError, match=message):
        storm.read(tmp_path / "slam.tsv")
