"""Durations and sampling times, as people write them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from storm_jax import InputError
from storm_jax.io.durations import read_durations, read_harvest_times


def build_cells(values, **columns):
    return ad.AnnData(obs=pd.DataFrame({"t": values, **columns}).rename(index=str))


@pytest.mark.parametrize(
    ("values", "unit", "hours"),
    [
        ([0, 24, 48], None, [0, 24, 48]),
        ([-30, 0, 240], "min", [-0.5, 0, 4]),
        ([1, 2], "d", [24, 48]),
        (["-2h", "0", "30 min", "2d", "1 week"], None, [-2, 0, 0.5, 48, 168]),
        (["day.3", "Day 0.5", "D10", "24hpi"], None, [72, 12, 240, 24]),
        (["0", "day-1", "day-3"], None, [0, 24, 72]),
        (["day-1", "day0", "day1"], None, [-24, 0, 24]),
        (pd.to_timedelta(["-1h", "90min"]), None, [-1, 1.5]),
    ],
)
def test_times(values, unit, hours):
    assert list(read_harvest_times(build_cells(values), "t", unit)) == hours


@pytest.mark.parametrize(("values", "unit"), [([0, 2, 8], "min"), ([0, 120, 480], None)])
def test_unitless_times_that_could_be_in_another_unit_are_refused(values, unit):
    with pytest.raises(InputError, match="hours or minutes"):
        read_harvest_times(build_cells(values), "t", unit)


def test_a_unitless_time_beside_days_needs_a_unit():
    with pytest.raises(InputError, match="unit for the times '8'"):
        read_harvest_times(build_cells(["8", "2d"]), "t", None)


def test_controls_need_no_duration():
    assert list(read_durations(build_cells(["no4sU", "2h"]), "t", None)) == [0, 2]
    marked = build_cells(["", None, "30min"], unlabeled_control=[True, True, False])
    assert list(read_durations(marked, "t", None)) == [0, 0, 0.5]
    with pytest.raises(InputError, match="found ''"):
        read_durations(build_cells(["", "2h"]), "t", None)


@pytest.mark.parametrize("read", [read_durations, read_harvest_times])
@pytest.mark.parametrize(
    "values", [["1", "dmso", None, *"abcefghijk", "2"], [1, np.nan, 2], [1, np.inf, 2]]
)
def test_the_advice_to_drop_cells_works_when_pasted(read, values):
    scope = {"adata": build_cells(values)}
    with pytest.raises(InputError) as error:
        read(scope["adata"], "t", None)
    exec(str(error.value).partition("cells with ")[2], scope)
    assert list(read(scope["adata"], "t", None)) == [1, 2]
