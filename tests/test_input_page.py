"""The tables and calls on the pages about input and installing work as printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cshmm_jax as cshmm
import storm_jax as storm
from _storm_common.ordering import read_order_ranks
from storm_jax.io.durations import read_durations
from storm_jax.io.sample_sheet import add_sample_sheet

ROOT = Path(__file__).parents[1]


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def test_example_tables_are_read(tmp_path):
    sheet, expression, targets = (tmp_path / f"{number}.csv" for number in range(3))
    for path, text in zip(
        (sheet, expression, targets), read_code_blocks("input.md", "text"), strict=True
    ):
        path.write_text(text)
    samples = ad.AnnData(obs=pd.DataFrame(index=["SARS.1h.A", "Mock.no4sU.A"]))
    add_sample_sheet(samples, sheet)
    assert list(read_durations(samples, "duration", None)) == [1, 0]
    assert list(read_order_ranks(cshmm.read(expression), "time")) == [0, 1]
    assert list(cshmm.read_targets(targets)["weight"]) == [1, -1]


def test_the_ordered_categorical_example():
    adata = ad.AnnData(obs=pd.DataFrame({"time": ["late", "early"]}, ["a", "b"]))
    exec(read_code_blocks("input.md", "python")[1], {"adata": adata, "pd": pd})
    assert list(read_order_ranks(adata, "time")) == [1, 0]


@pytest.mark.slow
def test_another_conversion_in_dynasts_own_file(real_data):
    adata = storm.read(real_data / "layouts/dynast_SRR11683995_count.h5ad")
    storm.tl.fit(adata, duration=2, key_added="tc")
    for kind in ("labeled", "unlabeled"):
        adata.layers[f"{kind}_GA"] = adata.layers.pop(f"{kind}_TC")
    exec(read_code_blocks("input.md", "python")[0], {"adata": adata, "storm": storm})
    np.testing.assert_allclose(adata.var["storm_gamma"], adata.var["tc_gamma"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only on Linux")
def test_a_script_caches_its_compiled_programs(tmp_path):
    program = read_code_blocks("install.md", "python")[0] + "jax.jit(lambda x: x + 1)(1)"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert list((tmp_path / "storm-jax/compiled").iterdir())


def test_the_notebooks_install_as_the_manual_says():
    (line,) = read_code_blocks("install.md", "text")
    for notebook in ROOT.glob("examples/*.ipynb"):
        assert line.strip() in notebook.read_text(encoding="utf-8")
