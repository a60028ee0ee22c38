"""Read the order of cells from a column of times, stages or pseudotimes."""

import re
from collections import defaultdict
from itertools import pairwise

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from _storm_common.annotations import get_obs_column
from _storm_common.errors import InputError, format_values
from _storm_common.times import normalize_time_text, parse_times

# After a prefix, a point or a hyphen is a separator: "stage.3" and "stage-3" are both 3.
_NUMBERED_LABEL = re.compile(r"(?P<prefix>\D*?)(?P<number>(?:^-?\.?)?\d+(?:\.\d+)?)(?P<suffix>\D*)")


def read_order(adata: ad.AnnData, column: str, option: str) -> Float[np.ndarray, " cells"]:
    """Convert `obs[column]` to numbers that increase along its order.

    Numbers keep their values, times with a unit become hours, and an ordered categorical becomes
    its ranks. `option` is the parameter that named the column, for error messages.
    """
    values = get_obs_column(adata, column, option)
    expression = f"adata.obs[{column!r}]"
    if missing_count := values.isna().sum():
        raise InputError(
            f"Expected a value for every cell, but obs[{column!r}] lacks {missing_count}. "
            f"Drop those cells with adata = adata[{expression}.notna()].copy()"
        )
    labels = pd.Categorical(values).remove_unused_categories()
    if labels.categories.dtype.kind in "biufmM" and not labels.ordered:
        numbers = np.asarray(pd.to_numeric(labels.categories), dtype=float)
    else:
        numbers = _order_labels(list(map(str, labels.categories)), bool(labels.ordered), column)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"Expected finite values in obs[{column!r}]; it has inf. Drop those cells with "
            f"adata = adata[{expression}.astype(float).abs() < float('inf')].copy()"
        )
    return numbers[labels.codes]


def read_order_ranks(
    adata: ad.AnnData, column: str, option: str = "time"
) -> Int[np.ndarray, " cells"]:
    """Number the distinct values of `read_order` 0, 1, 2, ..."""
    return np.unique(read_order(adata, column, option), return_inverse=True)[1]


def _order_labels(labels: list[str], is_ordered: bool, column: str) -> Float[np.ndarray, " labels"]:
    """Assign a number to each label. `is_ordered` means that the user declared their order."""
    all_series = _group_into_series(labels)
    is_monotonic = all(
        earlier <= later for series in all_series for earlier, later in pairwise(series.values())
    )
    if is_ordered and is_monotonic:
        return np.arange(len(labels), dtype=float)
    # pandas and R declare an alphabetical order when the user specifies none.
    is_alphabetical = labels in (sorted(labels), sorted(labels, key=str.lower))
    is_single_series = [len(series) for series in all_series] == [len(labels)]
    if is_single_series and (is_alphabetical or not is_ordered):
        return np.array(list(all_series[0].values()))
    expression = f"adata.obs[{column!r}]"
    if is_ordered:
        raise InputError(
            f"The order of the categories of obs[{column!r}] contradicts their numbers: "
            f"{format_values(labels, 12)}. Reorder them or, if that order is right, use its ranks: "
            f"{expression} = {expression}.cat.codes"
        )
    raise InputError(
        f"The order of the values in obs[{column!r}] is ambiguous: {format_values(labels, 12)}. "
        "Use numbers, or an ordered categorical. Replace FIRST, SECOND and so on by the values, in "
        f"order: {expression} = "
        f"pd.Categorical({expression}, categories=[FIRST, SECOND], ordered=True)"
    )


def _group_into_series(labels: list[str]) -> list[dict[str, float]]:
    """Group the labels whose numbers are comparable: "E14" with "E16", but not with "P2"."""
    series: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    matches = [_NUMBERED_LABEL.fullmatch(normalize_time_text(label)) for label in labels]
    suffix_times = parse_times(match and match["number"] + match["suffix"] for match in matches)
    times = parse_times(labels)
    any_has_unit = any(time and time.unit for time in times)
    for label, time, match, suffix_time in zip(labels, times, matches, suffix_times, strict=True):
        if time:
            is_in_hours = time.unit or (time.number == 0 and any_has_unit)
            series["", "hours" if is_in_hours else ""][label] = time.to_hours()
        elif match and suffix_time and suffix_time.unit:  # Such as "LPS_2h", or R's "X30min".
            series[match["prefix"].strip(), "hours"][label] = suffix_time.to_hours()
        elif match:
            affixes = match["prefix"].strip(), match["suffix"].strip().removesuffix("s")
            series[affixes][label] = float(match["number"])
    return list(series.values())
