"""Reading rows of matrices, reusing passes, and reporting progress."""

import io
import itertools
import sys
from types import SimpleNamespace

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pytest
from scipy import sparse

from _storm_common import progress
from _storm_common.blocks import read_block, take_rows
from _storm_common.matrices import to_row_major
from _storm_common.reuse import reuse_last_result


def test_take_rows_from_a_file_matches_the_matrix(tmp_path):
    matrix = sparse.random_array((1000, 20), density=0.05, format="csr", rng=0)
    rows = np.array([999, 3, 0, 3, 512])
    with h5py.File(tmp_path / "matrix.h5", "w") as file:
        ad.io.write_elem(file, "X", matrix)
        selected = take_rows(to_row_major(ad.io.sparse_dataset(file["X"])), rows)
    np.testing.assert_array_equal(selected.toarray(), matrix.toarray()[rows])


def test_read_block_computes_a_dask_slice():
    matrix = np.arange(40.0).reshape(10, 4)
    block = read_block(da.from_array(matrix, chunks=(3, 4)), slice(2, 7))
    assert isinstance(block, np.ndarray)
    np.testing.assert_array_equal(block, matrix[2:7])


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sparse.csr_array])
def test_a_result_is_reused_until_the_data_change(convert):
    calls = []

    @reuse_last_result
    def sum_rows(layers):
        calls.append(1)
        return layers["counts"].sum(axis=1)

    matrix = convert(np.array([[1.0, 2.0], [3.0, 4.0]]))
    sum_rows({"counts": matrix})
    assert list(sum_rows({"counts": convert(matrix)})) == [3, 7]
    assert len(calls) == 1
    matrix[0, 0], matrix[1, 0] = 3.0, 1.0
    assert list(sum_rows({"counts": matrix})) == [5, 5]


def test_a_rewritten_file_is_read_again(tmp_path):
    sum_rows = reuse_last_result(lambda matrix: matrix[:].sum(axis=1))
    for value in (1.0, 2.0):
        with h5py.File(tmp_path / "matrix.h5", "w") as file:
            file["X"] = np.full((1, 3), value)
        with h5py.File(tmp_path / "matrix.h5") as file:
            assert sum_rows(file["X"]) is sum_rows(file["X"])
            assert sum_rows(file["X"]) == 3 * value


def test_progress_writes_periodic_lines_to_a_log_file(monkeypatch, capsys):
    seconds = itertools.count(0, 10)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert list(progress.track_progress(range(7), "Summing")) == list(range(7))
    expected = "Summing: 3 of 7 steps in 30 s\nSumming: 6 of 7 steps in 60 s\n"
    assert capsys.readouterr().err == expected


def test_progress_draws_a_bar_in_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    assert list(progress.track_progress(range(7), "Summing")) == list(range(7))
    assert "\rSumming:" in terminal.getvalue()
