"""GRAND-SLAM 3's tables and directories, and entries without a MAP."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import io, sparse

import storm_jax as storm

VERSION_3 = (
    "Gene\tSymbol\tCategory\tctl Read count\ta Read count\tctl 4sU Binom NTR MAP\t"
    "a 4sU TbBinom NTR MAP\ta 4sU Binom NTR MAP\ta 4sU Binom alpha\n"
    "ENSG1\tFOS\tExonic\t10\t200\tNaN\t0.9\t0.25\t3\n"
    "ENSG2\tJUN\tExonic\t20\t40\tNaN\t0.9\tNaN\t3\n"
)


def test_version_3_table_with_a_missing_map(tmp_path, caplog):
    (tmp_path / "data.tsv").write_text(VERSION_3)
    adata = storm.read(tmp_path / "data.tsv")
    assert adata.obs["unlabeled_control"].to_dict() == {"ctl": True, "a": False}
    assert_allclose(adata.X, [[10, 20], [200, 40]])
    assert_allclose(adata.layers["total"], [[10, 20], [200, 0]])
    assert_allclose(adata.layers["new"], [[0, 0], [50, 0]])
    assert "1 entries have reads but no MAP" in caplog.text


def test_a_missing_map_biases_no_rate(tmp_path):
    hours, gamma = {"a": 1, "b": 2, "c": 2, "d": 4}, np.linspace(0.1, 0.5, 8)
    table = pd.DataFrame({"Gene": list("ABCDEFGH")})
    for sample, duration in hours.items():
        table[f"{sample} Readcount"], table[f"{sample} MAP"] = 5000, 1 - np.exp(-gamma * duration)
    table.loc[0, "d MAP"] = table.loc[5, "a MAP"] = np.nan
    table.to_csv(tmp_path / "data.tsv", sep="\t", index=False, na_rep="NaN")
    adata = storm.read(tmp_path / "data.tsv")
    adata.obs["duration"] = list(hours.values())
    storm.tl.fit(adata, duration="duration", efficiency=1, lag=0)
    assert_allclose(adata.var["storm_gamma"], gamma, rtol=0.02)
    assert_allclose(adata.var["storm_alpha"], 5000 * gamma, rtol=0.02)


def simulate_map_fractions(reads, fraction, rng, conversion, error=2e-4):
    """Draw each read's uridines and conversions, and maximise GRAND-SLAM's likelihood on a grid."""
    entry = np.repeat(np.arange(reads.size), reads.ravel())
    uridines = rng.poisson(22, len(entry))
    is_new = rng.random(len(entry)) < np.broadcast_to(fraction, reads.shape).ravel()[entry]
    conversions = rng.binomial(uridines, np.where(is_new, conversion, error))
    ratio = (conversion / error) ** conversions * ((1 - conversion) / (1 - error)) ** (
        uridines - conversions
    )
    grid = np.linspace(0, 1, 101)
    likelihood = [np.bincount(entry, np.log1p(p * (ratio - 1)), reads.size) for p in grid]
    return grid[np.argmax(likelihood, axis=0)].reshape(reads.shape)


def write_directory(directory, reads, fractions, cells):
    for name, values in {"matrix": reads, "4sU.Binom.ntr": fractions}.items():
        with gzip.open(directory / f"{name}.mtx.gz", "wb", compresslevel=1) as file:
            io.mmwrite(file, sparse.coo_array(values.T))
    genes = [f"ENSG{i}\tGENE{i}\tExonic" for i in range(reads.shape[1])]
    for name, lines in {"barcodes": cells, "features": genes}.items():
        (directory / f"{name}.tsv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))


@pytest.mark.parametrize("conversion", [0.025, 0.045, 0.08])
def test_single_cell_fractions_are_unbiased_at_any_depth(tmp_path, conversion):
    rng = np.random.default_rng(0)
    depth = np.repeat([0.1, 1, 8], [60, 20, 4])
    reads = rng.poisson(depth, (1500, 84))
    hours = np.repeat([0, 1, 4], 500)
    truth = 1 - np.exp(-np.outer(hours, rng.uniform(0.1, 0.4, 84)))
    fractions = simulate_map_fractions(reads, truth, rng, conversion) * (hours > 0)[:, None]
    write_directory(
        tmp_path, reads, fractions, [f"{duration}h.A.{i}" for i, duration in enumerate(hours)]
    )

    adata = storm.read(tmp_path)
    assert list(adata.obs["unlabeled_control"]) == list(hours == 0)
    assert list(adata.var["gene_name"][:2]) == ["GENE0", "GENE1"]
    new = adata.layers["new"].toarray()
    assert (new <= adata.layers["total"].toarray()).all()
    for block in [
        np.ix_(hours == duration, depth == d) for duration in (1, 4) for d in (0.1, 1, 8)
    ]:
        assert new[block].sum() == pytest.approx((reads * truth)[block].sum(), rel=0.1)


def test_single_reads_alone_are_refused(tmp_path):
    reads = np.ones((50, 4), dtype=int)
    fractions = simulate_map_fractions(reads, 0.5, np.random.default_rng(0), 0.04)
    write_directory(tmp_path, reads, fractions, [f"a.{i}" for i in range(50)])
    with pytest.raises(storm.InputError, match="pseudobulk"):
        storm.read(tmp_path)


@pytest.mark.parametrize("template", ["WT.{}.rep1", "WT_{}_rep1", "WT.{}"])
def test_sparse_bulk_output_marks_its_controls(tmp_path, template):
    reads, fractions = np.full((3, 2), 500), np.array([[0, 0], [1, 0.25], [0, 0.5]])
    write_directory(tmp_path, reads, fractions, list(map(template.format, ["no4sU", "1h", "2h"])))
    adata = storm.read(tmp_path)
    assert list(adata.obs["unlabeled_control"]) == [True, False, False]
    assert_allclose(adata.layers["new"], reads * fractions)
    assert_allclose(adata.layers["total"], reads)


def test_version_3_directory_of_a_table_with_a_null_symbol(tmp_path):
    (tmp_path / "data.tsv.gz").write_bytes(gzip.compress(VERSION_3.replace("JUN", "null").encode()))
    adata = storm.read(tmp_path)
    assert_allclose(adata.layers["new"], [[0, 0], [50, 0]])
    assert list(adata.var["gene_name"]) == ["FOS", "ENSG2"]


def test_version_2_stacks_counts_and_fractions_in_one_matrix(tmp_path):
    kinds = {"": "Gene Expression", ".NTR": "NTR", ".CI": "CI"}
    rows = [f"{gene}{suffix}\tnull\t{kind}" for suffix, kind in kinds.items() for gene in "AB"]
    (tmp_path / "features.tsv").write_text("\n".join(rows))
    (tmp_path / "barcodes.tsv").write_text("ACGTACGTAC\nTTGTACGTAC\n")
    stacked = np.array([[4, 8, 0.5, 0.25, 0.8, 0.7], [10, 0, 0.1, 0, 0.6, 0]])
    io.mmwrite(tmp_path / "matrix.mtx", sparse.coo_array(stacked.T))
    adata = storm.read(tmp_path)
    assert list(adata.var_names) == ["A", "B"]
    assert_allclose(adata.layers["total"].toarray(), [[4, 8], [10, 0]])
    assert_allclose(adata.layers["new"].toarray(), [[2, 2], [1, 0]])
