from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import cshmm_jax as cshmm


def assert_refused(adata, message, **options):
    columns, keys = list(adata.obs), list(adata.uns)
    with pytest.raises(cshmm.InputError, match=message):
        cshmm.tl.fit(adata, **options)
    assert (list(adata.obs), list(adata.uns), list(adata.obsm)) == (columns, keys, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "day"}, "'day'.*'time'"),
        ({"time": None}, "two sampling times"),
        ({"layer": "log"}, "layers\\['log'\\]"),
        ({"n_genes": 0}, "n_genes"),
        ({"genes": ["Gene1", "Nope"]}, "'Nope'"),
        ({"log_base": 1}, "log_base"),
        ({"penalty": -1}, "penalty"),
        ({"seed": -1}, "seed"),
        ({"n_clusters": [2, 2]}, "each of the 1 sampling times"),
        ({"n_clusters": 1000}, "at most 64 paths"),
        ({"changed_genes": "wilcoxon"}, "'scored', 't-test'"),
        ({"key_added": "a/b"}, "key_added"),
        ({"targets": "targets.tsv"}, "read_targets"),
        ({"targets": pd.DataFrame({"a": ["x"], "b": ["y"]})}, "'source' and 'target'"),
        ({"targets": pd.DataFrame({"source": ["x"], "target": [None]})}, "edge 1"),
        ({"targets": pd.DataFrame({"source": ["x"], "target": ["ENSG1"]})}, "'ENSG1'.*'Gene0'"),
        ({"init": [-1, 0]}, "read_tree"),
        ({"init": cshmm.Tree([-1, 2, 1], np.zeros(500))}, "-1 for each root"),
        ({"init": cshmm.Tree([-1, 0], np.full(500, 2))}, "from 0 to 1"),
        ({"init": cshmm.Tree([-1, 0], np.zeros(7))}, "each of 500 cells"),
        ({"init": cshmm.Tree([-1, 0], pd.Series({"other": 0}))}, "'other'.*'Cell0'"),
    ],
)
def test_fit_rejects_invalid_options(course, options, message):
    assert_refused(course, message, **options)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: np.exp2(x / 2).astype(int), "raw counts.*normalize_total.*log1p"),
        (np.exp2, "above 40.*normalize_total.*log1p"),
        (lambda x: np.where(x > 9, np.nan, x), "NaN"),
        (lambda x: np.where(x > 9, np.inf, x), "infinite"),
        (np.zeros_like, "genes that vary"),
    ],
)
def test_fit_rejects_invalid_values(course, corrupt, message):
    course.layers["bad"] = corrupt(course.X)
    assert_refused(course, message, layer="bad")


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["E18.5", "P0", "Adult", "P0"], "pd.Categorical.*ordered=True"),
        (["12", "2d"], "ambiguous"),
        ([1, np.nan], "lacks 250"),
        ([3], "two sampling times"),
    ],
)
def test_fit_rejects_invalid_times(course, times, message):
    course.obs["time"] = np.resize(times, course.n_obs)
    assert_refused(course, message)


def test_fit_rejects_too_few_cells(course):
    assert_refused(course[:5].copy(), "number of cells")


def test_fit_rejects_insufficient_memory(course, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e6))
    assert_refused(course, "GB.*n_genes")


def test_tools_reject_missing_or_newer_fit(course, fitted):
    with pytest.raises(cshmm.InputError, match=r"tl\.fit first"):
        cshmm.pl.tree(course)
    fitted.uns["cshmm"]["format"] = 99
    with pytest.raises(cshmm.InputError, match="format 99"):
        cshmm.tl.predict(course, reference=fitted)
