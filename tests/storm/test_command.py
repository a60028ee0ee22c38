"""The `storm-jax` command."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm
from storm_jax.cli import main

OUTPUTS = {"report.html", "rates.csv", "half_lives.png", "velocity.h5ad", "streamlines.png"}


@pytest.fixture
def run_command(cells, tmp_path):
    def run_command(*options, out="out", name="cells.h5ad"):
        cells.write_h5ad(tmp_path / name)
        return main(["run", str(tmp_path / name), "--out", str(tmp_path / out), *options])

    return run_command


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.slow
def test_demo(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert set(read_files(tmp_path)) == OUTPUTS


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], ["--lazy", "--color", "cell_type", "--layer", "new=new", "--layer", "total=X"]]
)
def test_run_writes_the_results_of_the_library(cells, run_command, rates, tmp_path, options):
    cells.var_names = ["=cmd()", "-1", "$a$", "Kdm5c", *cells.var_names[4:]]
    cells.obsm["X_umap"] = np.random.default_rng(0).normal(size=(cells.n_obs, 2))
    assert run_command("--duration", "duration", *options) == 0
    table, expected = pd.read_csv(tmp_path / "out/rates.csv"), rates(cells)
    assert list(table["gene"][:4]) == ["'=cmd()", "'-1", "$a$", "Kdm5c"]
    assert_allclose(table[expected.columns], expected)
    vel = storm.read(tmp_path / "out/velocity.h5ad")
    assert_allclose(vel.layers["velocity"], storm.tl.velocity(cells).layers["velocity"])
    assert "velocity_umap" in vel.obsm


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--duration", "time"], "column of obs"),
        (["--duration", "60"], "Pass --unit 'min'"),
        (["--duration", "cell_type"], "Progenitor"),
        (["--duration", "1", "--method", "transient"], "steady_state"),
        (["--duration", "duration", "--method", "chase"], "rises"),
        (["--duration", "1", "--layer", "new=total", "--layer", "total=new"], "swapped"),
        (["--duration", "1", "--layer", "new=true_velocity", "--layer", "old=total"], "negative"),
        (["--duration", "1", "--basis", "tsne"], "X_tsne"),
        (["--duration", "1", "--color", "batch"], "--color"),
        (["--duration", "1", "--kind", "spliced"], "--model splicing"),
        (["--duration", "1", "--targets", "targets.csv"], "--trajectory"),
        (["--duration", "1", "--features", "GF"], "--features 'GF' applies"),
    ],
)
def test_invalid_input_gives_one_message_and_no_output(
    run_command, tmp_path, capsys, options, message
):
    assert run_command(*options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_earlier_results_are_replaced_only_with_overwrite(run_command, tmp_path, capsys):
    assert run_command("--duration", "duration", "--rates-only") == 0
    (tmp_path / "out/velocity.h5ad").touch()
    first = read_files(tmp_path / "out")
    assert run_command("--duration", "2") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run_command("--duration", "200", "--overwrite") == 2
    assert read_files(tmp_path / "out") == first
    assert run_command("--duration", "120", "--unit", "min", "--overwrite", "--rates-only") == 0
    assert set(read_files(tmp_path / "out")) == {"report.html", "rates.csv", "half_lives.png"}


def test_the_input_is_never_overwritten(run_command, capsys):
    assert run_command("--duration", "1", "--overwrite", out=".", name="velocity.h5ad") == 2
    assert "overwrite the input" in capsys.readouterr().err


def test_a_damaged_file(tmp_path, capsys):
    (tmp_path / "cells.h5ad").write_text("not HDF5")
    assert (
        main(
            ["run", str(tmp_path / "cells.h5ad"), "--duration", "1", "--out", str(tmp_path / "out")]
        )
        == 2
    )
    assert "reading failed" in capsys.readouterr().err


def test_two_matrices_and_a_sheet_give_half_lives_with_intervals(cells, rates, tmp_path):
    for name in ("new", "total"):
        cells.to_df(name).T.to_csv(tmp_path / f"{name}.csv")
    cells.obs[["duration"]].to_csv(tmp_path / "sheet.csv", index_label="cell")
    arguments = ["run", tmp_path / "new.csv", "--total", tmp_path / "total.csv", "--rates-only"]
    arguments += ["--samples", tmp_path / "sheet.csv", "--duration", "duration"]
    assert main([*map(str, arguments), "--out", str(tmp_path / "out")]) == 0
    table, expected = pd.read_csv(tmp_path / "out/rates.csv"), rates(cells)
    assert_allclose(table["storm_half_life"], expected["storm_half_life"], rtol=1e-5)
    assert_allclose(table["storm_half_life_low"], np.log(2) / expected["storm_gamma_high"], 1e-5)
    assert_allclose(table["storm_half_life_high"], np.log(2) / expected["storm_gamma_low"], 1e-5)


@pytest.mark.slow
def test_a_bulk_time_course_gives_transcription_curves(real_data, tmp_path):
    adata = storm.read(real_data / "layouts/grandslam_calu3.tsv.gz")[:6, :200].copy()
    adata.obs["hours"] = [0, 1, 2, 2, 3, 4]
    storm.write(adata, tmp_path / "bulk.h5ad")
    arguments = ["run", str(tmp_path / "bulk.h5ad"), "--duration", "hours", "--time", "hours"]
    assert main([*arguments, "--out", str(tmp_path / "out")]) == 0
    storm.tl.fit(adata, duration="hours", time="hours")
    table = pd.read_csv(tmp_path / "out/transcription.csv")
    curves = table.pivot(index="gene", columns="hours", values="transcription")
    assert_allclose(curves.columns, adata.uns["storm"]["course"]["knots"])
    assert_allclose(curves.loc[adata.var_names], adata.varm["storm_transcription"], rtol=1e-5)


@pytest.mark.slow
def test_a_trajectory_is_measured_in_hours(cells, run_command, tmp_path):
    targets = pd.DataFrame(
        {"source": np.resize(["A", "B"], cells.n_vars), "target": cells.var_names}
    )
    targets.to_csv(tmp_path / "targets.csv", index=False)
    options = ["--trajectory", "true_time", "--targets", str(tmp_path / "targets.csv")]
    assert run_command("--duration", "duration", "--rates-only", *options) == 0
    storm.tl.fit(cells, duration="duration", trajectory="true_time")
    output = {path.stem: pd.read_csv(path) for path in tmp_path.glob("out/*.csv")}
    assert_allclose(output["cell_hours"]["storm_hours"], cells.obs["storm_hours"], rtol=1e-5)
    assert_allclose(output["path_hours"]["hours"], storm.tl.path_hours(cells)["hours"], rtol=1e-5)
    assert set(output["tf_timing"]["tf"]) == {"A", "B"}
    assert set(output["transcription"]["gene"]) == set(cells.var_names)
    assert (tmp_path / "out/tree_in_hours.png").exists()


@pytest.mark.slow
def test_one_command_takes_slamdunks_files_to_half_lives(real_data, tmp_path):
    directory = real_data / "labeling/herzog_chase"
    names = pd.Series([path.name for path in directory.iterdir()])
    chase = names.str.extract(r"24h-([\d.]+h)-R")[0].fillna("no4sU")
    pd.DataFrame({"file": names, "chase": chase}).to_csv(tmp_path / "sheet.csv", index=False)
    arguments = ["run", str(directory), "--samples", str(tmp_path / "sheet.csv")]
    arguments += ["--duration", "chase", "--method", "chase", "--features", "windows"]
    assert main([*arguments, "--out", str(tmp_path / "out")]) == 0
    actual = pd.read_csv(tmp_path / "out/rates.csv", index_col="gene")["storm_half_life"]
    published = pd.read_csv(real_data / "labeling/herzog_chase_published.csv.gz", index_col=0)
    assert actual.corr(published["herzog_half_life_h"], method="spearman") > 0.86


@pytest.mark.slow
def test_one_command_takes_a_cb_table_to_a_comparison(real_data, tmp_path):
    rows = [
        f"{group}{name},{group},{duration}"
        for group in ("WT", "KO")
        for name, duration in (("1", "2h"), ("2", "2h"), ("ctl", "no4sU"))
    ]
    (tmp_path / "sheet.csv").write_text("\n".join(["sample,condition,duration", *rows]))
    arguments = ["compare", str(real_data / "layouts/cb_dcp2_chr21.csv.gz"), "--reference", "WT"]
    arguments += ["--samples", str(tmp_path / "sheet.csv"), "--groupby", "condition"]
    assert main([*arguments, "--duration", "duration", "--out", str(tmp_path / "out")]) == 0
    table = pd.read_csv(tmp_path / "out/comparison.csv").query("status == 'ok'")
    assert table["half_life"].corr(table["reference_half_life"], method="spearman") > 0.6
    rates = pd.read_csv(tmp_path / "out/conversions.csv")
    assert rates["new_rate"].dropna().between(0.055, 0.085).all()
    control_rates = rates.loc[rates["is_control"], "old_rate"]
    assert control_rates.between(0.002, 0.003).all()
    assert_allclose(rates["old_rate"], control_rates.mean(), rtol=0.4)


@pytest.mark.slow
def test_a_blank_condition_is_not_a_group(real_data, tmp_path):
    path = real_data / "layouts/grandslam_calu3.tsv.gz"
    names = storm.read(path).obs_names
    sheet = pd.DataFrame([name.split(".")[:2] for name in names], names, ["condition", "duration"])
    sheet.loc["SARS.4h.A", "condition"] = ""
    sheet.to_csv(tmp_path / "sheet.csv")
    arguments = ["compare", str(path), "--samples", str(tmp_path / "sheet.csv")]
    arguments += ["--groupby", "condition", "--duration", "duration"]
    assert main([*arguments, "--out", str(tmp_path / "out")]) == 0
    table = pd.read_csv(tmp_path / "out/comparison.csv")
    assert set(zip(table["group"], table["reference"], strict=True)) == {("SARS", "Mock")}
