import numpy as np
import pandas as pd
import pytest

import cshmm_jax as cshmm
from cshmm_jax.cli import main


@pytest.mark.slow
def test_demo_writes_results(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert len(pd.read_csv(tmp_path / "paths.csv")) == 7
    assert (tmp_path / "tree.png").stat().st_size > 10_000


@pytest.mark.slow
def test_run_reads_text_tables(course, targets, tmp_path):
    table = course.obs[["time", "true_path"]].join(course.to_df())
    table.rename(index={"Cell0": "=1+1"}).to_csv(tmp_path / "cells.csv.gz")
    targets.to_csv(tmp_path / "targets.csv", index=False, sep=";")
    out = tmp_path / "out"
    arguments = [
        "run",
        tmp_path / "cells.csv.gz",
        "--targets",
        tmp_path / "targets.csv",
        "--test-genes",
        "--out",
        out,
    ]
    assert main(list(map(str, arguments))) == 0
    assert list(pd.read_csv(out / "cells.csv")["cell"][:2]) == ["'=1+1", "Cell1"]
    assert set(pd.read_csv(out / "tfs.csv")["tf"]) == set(course.uns["true_tfs"]["tf"])
    for name in ("route_genes.csv", "branch_genes.csv"):
        assert pd.read_csv(out / name)["path"].value_counts().to_dict() == {1: 600, 2: 600}
    assert cshmm.read(out / "fit.h5ad").obs_names[0] == "=1+1"
    assert main(list(map(str, arguments))) == 2  # Earlier results require --overwrite.


@pytest.mark.slow
def test_run_streams_and_bootstraps(course, tmp_path):
    course.write_h5ad(tmp_path / "course.h5ad")
    options = ["--lazy", "--bootstrap", "1", "--out", str(tmp_path)]
    assert main(["run", str(tmp_path / "course.h5ad"), *options]) == 0
    assert list(pd.read_csv(tmp_path / "paths.csv")["branch_support"]) == [1, 1, 1]
    cshmm.tl.predict(course, reference=cshmm.read(tmp_path / "fit.h5ad"))
    assert course.obs["cshmm_path"].nunique() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--time", "day"], "'day'"),
        (["--color", "type"], "--color"),
        (["--no-time"], "--root"),
        (["--root", "true_path=7"], "--root"),
        (["--labels", "true_path"], "--edges"),
        (["--replicate", "true_path"], "--groupby"),
        (["--orthologs", "fish.tsv"], "--targets"),
        (["--terminal", "fate"], "'fate'"),
        (["--layer", "counts"], "raw counts"),
        (["--targets", "missing.tsv"], "missing.tsv"),
    ],
)
def test_run_reports_bad_input_and_writes_nothing(course, tmp_path, capsys, options, message):
    course.layers["counts"] = abs(course.X).round()
    course.write_h5ad(tmp_path / "course.h5ad")
    assert (
        main(["run", str(tmp_path / "course.h5ad"), "--out", str(tmp_path / "out"), *options]) == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_run_refuses_to_overwrite_input(course, tmp_path, capsys):
    course.write_h5ad(tmp_path / "fit.h5ad")
    assert main(["run", str(tmp_path / "fit.h5ad"), "--out", str(tmp_path), "--overwrite"]) == 2
    assert "overwrite the input" in capsys.readouterr().err


@pytest.mark.slow
def test_run_and_refit_with_labels_batches_and_conditions(course, tmp_path):
    course.obs["type"] = course.obs.pop("true_path").cat.rename_categories(["stem", "a", "b"])
    course.obs["sample"] = np.arange(course.n_obs) % 4
    course.obs["treated"] = course.obs["sample"] > 1
    course.write_h5ad(tmp_path / "course.h5ad")
    (tmp_path / "edges.csv").write_text("Child,Parent\na,stem\nb,stem\n")
    options = "--labels type --hold-labels --batch sample --groupby treated --replicate sample"
    options += " --reference True"
    files = [tmp_path / "course.h5ad", "--edges", tmp_path / "edges.csv", "--out", tmp_path / "1"]
    assert main(["run", *map(str, files), *options.split()]) == 0
    assert list(pd.read_csv(tmp_path / "1/paths.csv")["name"]) == ["stem", "a", "b"]
    cells = pd.read_csv(tmp_path / "1/cells.csv")
    np.testing.assert_array_equal(cells["path"], course.obs["type"].cat.codes)
    np.testing.assert_allclose(cells["fate_1"] + cells["fate_2"], 1)
    assert set(pd.read_csv(tmp_path / "1/comparison.csv")["test"]) == {"fate", "progress", "gene"}

    files = [tmp_path / "1/fit.h5ad", "--out", tmp_path / "2"]
    assert main(["refit", *map(str, files), "--prune", "1"]) == 0
    assert list(pd.read_csv(tmp_path / "2/paths.csv")["name"]) == ["stem", "b"]


@pytest.mark.slow
def test_run_accepts_root_without_times(course, tmp_path):
    course.obs["first"] = 1.0 * (course.obs["true_pseudotime"] < 0.2)
    course.obs["fate"] = course.obs["true_path"].where(course.obs["true_pseudotime"] > 1.8)
    del course.obs["time"]
    course.write_h5ad(tmp_path / "course.h5ad")
    files = [tmp_path / "course.h5ad", "--out", tmp_path]
    options = ["--root", "first=1", "--terminal", "fate", "--no-depth-correction"]
    assert main(["run", *map(str, files), *options]) == 0
    assert set(pd.read_csv(tmp_path / "paths.csv")["name"].dropna()) == {1, 2}
    pseudotime = pd.read_csv(tmp_path / "cells.csv", index_col="cell")["pseudotime"]
    assert pseudotime.corr(course.obs["true_pseudotime"], method="spearman") > 0.95
