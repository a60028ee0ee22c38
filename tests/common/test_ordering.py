"""The order of times, stages and pseudotimes."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from _storm_common.errors import InputError
from _storm_common.ordering import read_order, read_order_ranks


def build_cells(values):
    return ad.AnnData(np.ones((len(values), 1)), pd.DataFrame({"x": values}).rename(index=str))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.5, 0.1, 7], [0.5, 0.1, 7]),
        (["0.5", "1e-1", "7"], [0.5, 0.1, 7]),
        (["D2", "30min", "D10"], [48, 0.5, 240]),
        (pd.Categorical(["mid", "early", "late"], ["early", "mid", "late"], True), [1, 0, 2]),
    ],
)
def test_read_order(values, expected):
    assert list(read_order(build_cells(values), "x", "order")) == expected


@pytest.mark.parametrize("invalid", [np.nan, np.inf])
def test_the_advice_of_read_order_drops_invalid_cells(invalid):
    scope = {"adata": build_cells([2, invalid, 1])}
    with pytest.raises(InputError) as error:
        read_order(scope["adata"], "x", "order")
    exec(str(error.value).partition("cells with ")[2], scope)
    assert list(read_order(scope["adata"], "x", "order")) == [2, 1]


@pytest.mark.parametrize(
    "times",
    [
        [10, 9.5, 100],
        ["10", "9.5", "100"],
        ["E14.5", "E9.5", "E18"],
        ["day 3", "Day 0", "day 10"],
        ["day-3", "day-1", "day-10"],
        ["2 days", "1 day", "10 days"],
        ["0h", "-2h", "24h"],
        ["day.14", "day.3", "day.21"],
        ["stage.14", "stage.3", "stage.21"],
        ["8h", "0", "2d"],
        ["X2h", "X30min", "X1d"],
        ["0.5", ".25", "1"],
        pd.Categorical(["D2", "D0", "D10"], ordered=True),
        pd.Categorical(["8h", "30min", "2d"], ordered=True),
        pd.Categorical([10, 9.5, 100], [100, 10, 9.5]),
        pd.Categorical(["P0", "E18.5", "Adult"], ["E16", "E18.5", "P0", "Adult"], ordered=True),
    ],
)
def test_times_are_ranked_in_order(times):
    adata = ad.AnnData(obs=pd.DataFrame({"time": times}, index=list("abc")))
    assert list(read_order_ranks(adata, "time")) == [1, 0, 2]


@pytest.mark.parametrize(
    "times",
    [
        ["mid", "early", "late"],
        ["1m", "2w", "3m"],
        ["8", "4h", "2d"],
        pd.Categorical(["D2", "control", "D10"], ordered=True),
    ],
)
def test_ambiguous_times_are_refused(times):
    adata = ad.AnnData(obs=pd.DataFrame({"time": times}, index=list("abc")))
    with pytest.raises(InputError, match="order of the"):
        read_order_ranks(adata, "time")


def test_the_advice_on_times_cannot_be_pasted_into_a_wrong_order():
    adata = ad.AnnData(obs=pd.DataFrame({"time": ["pre", "post"]}, index=list("ab")))
    with pytest.raises(InputError) as error:
        read_order_ranks(adata, "time")
    code, scope = str(error.value).partition("in order: ")[2], {"adata": adata, "pd": pd}
    with pytest.raises(NameError):
        exec(code, scope)
    exec(code, scope | {"FIRST": "pre", "SECOND": "post"})
    assert list(read_order_ranks(adata, "time")) == [0, 1]
