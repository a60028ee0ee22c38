"""Published half-lives, known directions, and the files of real pipelines."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from storm_real_data import read_chase, read_k562_half_lives, read_mouse_half_lives

import storm_jax as storm
from storm_jax.cli import main

pytestmark = pytest.mark.slow


def test_command_ranks_t_cell_half_lives_and_points_forward(real_data, tmp_path):
    path = real_data / "labeling/noteseq_tcell_oneshot.h5ad"
    assert main(["run", str(path), "--duration", "time", "--out", str(tmp_path)]) == 0
    is_deep = np.asarray(storm.read(path).layers["total"].sum(axis=0)).ravel() >= 300
    half_life = pd.read_csv(tmp_path / "rates.csv", index_col="gene")["storm_half_life"][is_deep]
    published = read_mouse_half_lives(real_data / "labeling")
    assert half_life.corr(published, method="spearman") > 0.75

    vel = storm.read(tmp_path / "velocity.h5ad")
    resting, early = (vel[(vel.obs["stim_time_h"] == hours).to_numpy(bool)] for hours in (0, 2))
    displacement = early.obsm["X_pca"].mean(axis=0) - resting.obsm["X_pca"].mean(axis=0)
    assert (early.obsm["velocity_pca"] @ displacement > 0).mean() > 0.9


def test_k562_half_lives_agree_with_published_ones(real_data):
    adata = storm.read(real_data / "labeling/nascseq2_k562_oneshot.h5ad")
    storm.tl.fit(adata, duration="time")
    published = read_k562_half_lives(real_data / "labeling", "gene_id")
    assert adata.var["storm_half_life"].corr(published, method="spearman") > 0.88


@pytest.fixture(scope="module")
def mcf7(real_data):
    adata = storm.read(real_data / "labeling/bulk_slamseq_mcf7_timecourse.h5ad")
    storm.tl.fit(adata, duration="time")
    return adata


def test_mcf7_half_lives_agree_with_published_ones(real_data, mcf7):
    record, var = mcf7.uns["storm"], mcf7.var
    assert (record["method"], record["bulk"]) == ("steady_state", True)
    assert record["background"] == pytest.approx(0.019, abs=0.001)
    k562 = (
        var["gene_name"].astype(str).map(read_k562_half_lives(real_data / "labeling", "gene_name"))
    )
    assert var["storm_half_life"].corr(k562, method="spearman") > 0.8
    # The authors' fit has one efficiency for all genes, so the two are not expected to be equal.
    assert (
        var["storm_gamma"].corr(var["published pulseR SLAM 0,1,2,4,8h d"], method="spearman") > 0.9
    )


def test_mcf7_gene_with_a_high_background_is_stable(mcf7):
    gene = mcf7.var.set_index("gene_name").loc["RPS17"]
    assert gene["storm_background"] > 0.1
    assert gene["storm_half_life"] > 2 * mcf7.var["storm_half_life"].median()


def test_mcf7_durations_agree(mcf7):
    table = storm.tl.check_labels(mcf7, duration="time")
    assert table["half_life"].max() < 1.5 * table["half_life"].min()
    assert not table["disagrees"].any()
    subset = mcf7[mcf7.obs["time"].isin([0, 4])].copy()
    storm.tl.fit(subset, duration="time")
    assert 1 / 1.5 < (subset.var["storm_half_life"] / mcf7.var["storm_half_life"]).median() < 1.5


@pytest.mark.parametrize(
    "durations",
    [
        *combinations((1, 2, 4, 8), 3),
        *[(1, 2), (1, 4), (1, 8), (2, 4), (2, 8)],
        pytest.param(
            (4, 8),
            marks=pytest.mark.xfail(
                strict=False,
                reason="The lag is 1.5 h, not 0.75 h. Gamma is 1.16-1.46 times the full fit's, "
                "whose common scale is 0.91-1.06.",
            ),
        ),
    ],
    ids=str,
)
def test_mcf7_subset_of_durations_agrees_with_the_full_fit(mcf7, durations):
    subset = mcf7[mcf7.obs["time"].isin([0, *durations])].copy()
    storm.tl.fit(subset, duration="time")
    record, full_record = subset.uns["storm"], mcf7.uns["storm"]
    ratio = (subset.var["storm_gamma"] / mcf7.var["storm_gamma"]).dropna()
    var, full_var = subset.var.loc[ratio.index], mcf7.var.loc[ratio.index]
    is_overlapping = (var["storm_gamma_low"] <= full_var["storm_gamma_high"]) & (
        var["storm_gamma_high"] >= full_var["storm_gamma_low"]
    )
    low, high = ratio.median() * np.array(record["common_scale"])
    full_low, full_high = full_record["common_scale"]
    assert record["efficiency"] == pytest.approx(full_record["efficiency"], rel=0.25)
    assert low < full_high
    assert high > full_low
    assert is_overlapping.mean() > 0.9


def test_chase_agrees_with_the_authors_half_lives(real_data):
    adata, published = read_chase(real_data / "labeling")
    storm.tl.fit(adata, duration="chase", method="chase")
    assert adata.var["storm_half_life"].corr(published, method="spearman") > 0.88


def test_mock_samples_agree_on_half_lives(real_data):
    adata = storm.read(real_data / "layouts/grandslam_calu3.tsv.gz")[:6].copy()
    adata.obs["hours"] = [name.split(".")[1] for name in adata.obs_names]
    half_life = storm.tl.check_labels(adata, duration="hours")["half_life"]
    assert half_life.max() < 1.5 * half_life.min()


def test_t_cells_without_times_warn_with_any_seed(real_data, caplog):
    adata, half_lives = storm.read(real_data / "labeling/noteseq_tcell_oneshot.h5ad"), []
    for seed in (0, 1):
        storm.tl.fit(adata, duration=1, seed=seed, genes=["Malat1", "Ccl4"])
        half_lives.append(adata.var.loc["Malat1", "storm_half_life"])
    assert half_lives[0] == pytest.approx(half_lives[1], rel=0.1)
    assert "time=" in caplog.text
    storm.tl.fit(adata, duration=1)
    assert "no_past" in set(adata.var["storm_status"])


def test_t_cells_as_a_time_course(real_data):
    adata = storm.read(real_data / "labeling/noteseq_tcell_oneshot.h5ad")
    is_deep = np.ravel(adata.layers["total"].sum(axis=0)) >= 300
    storm.tl.fit(adata, duration=1, time="stim_time_h", genes=is_deep)
    published = read_mouse_half_lives(real_data / "labeling")
    half_life = adata.var["storm_half_life"]
    assert half_life.corr(published, method="spearman") > 0.77
    table = storm.tl.compare(adata, groupby="stim_time_h", duration=1, method="steady_state")
    induced = table.query("group == 2 and q_alpha < 0.05 and 1 < log2_alpha_ratio < 12")["gene"]
    assert {"Ccl4", "Xcl1", "Egr2", "Tnf", "Il2ra", "Myc"} <= set(induced)


def test_fit_reads_dynasts_files(real_data):
    paths = sorted(real_data.glob("layouts/dynast_*.h5ad"))
    assert paths
    for path in paths:
        adata = storm.read(path)
        storm.tl.fit(adata, duration=2)
        estimated = "labeled_TC_est" in adata.layers
        assert adata.uns["storm"]["layers"]["new"].endswith("_est") == estimated
        assert (adata.var["storm_gamma"].isna() == (adata.var["storm_status"] == "no_counts")).all()


def test_commands_read_grandslam_with_a_sample_sheet(real_data, tmp_path):
    path = real_data / "layouts/grandslam_calu3.tsv.gz"
    adata = storm.read(path)
    adata.obs[["condition", "time"]] = [
        name.replace("no4sU", "0h").split(".")[:2] for name in adata.obs_names
    ]
    adata.obs[::-1].to_csv(tmp_path / "samples.csv")
    options = [
        "--samples",
        str(tmp_path / "samples.csv"),
        "--duration",
        "time",
        "--out",
        str(tmp_path),
    ]
    assert main(["run", str(path), *options]) == 0
    storm.tl.fit(adata, duration="time")
    assert np.allclose(pd.read_csv(tmp_path / "rates.csv")["storm_gamma"], adata.var["storm_gamma"])
    assert not (tmp_path / "velocity.h5ad").exists()
    assert main(["compare", str(path), "--groupby", "condition", "--overwrite", *options]) == 0
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert {"gene_name", "half_life", "reference_half_life"} <= set(table)
    assert pd.read_csv(tmp_path / "shared_shift.csv")["log2_gamma_ratio"].item() > 0.5
    assert table["p_gamma"].notna().mean() > 0.95
    adata.layers.update({name: np.log1p(adata.layers[name]) for name in ("new", "total")})
    with pytest.raises(storm.InputError, match="log-transformed"):
        storm.tl.fit(adata, duration="time")


def test_splicing_without_labels_is_refused(real_data):
    adata = storm.read(real_data / "labeling/scvelo_dentategyrus_100obs.h5ad")
    with pytest.raises(storm.InputError, match=r"metabolic-labeling.*'unspliced'"):
        storm.tl.fit(adata, duration=1)
