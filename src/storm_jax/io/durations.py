"""Read labeling durations and harvest times from `obs`, in hours."""

import re

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float

from _storm_common.annotations import get_obs_column
from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.times import HOURS_PER_UNIT, Time, parse_times
from storm_jax.io.layouts import get_control_mask

UNLABELED_PATTERN = re.compile(r"no[\s_.-]?(4su|s4u|5?eu|label)|unlabell?ed", re.IGNORECASE)
MAX_DURATION_COUNT = 100
_MAX_UNITLESS_DURATION = 12
_MAX_UNITLESS_HARVEST_TIME = 96


def read_durations(
    adata: ad.AnnData, duration: str | float, unit: str | None
) -> Float[np.ndarray, " cells"]:
    """Read each cell's labeling time, from a column of `obs` or from one value for all cells."""
    column = _get_duration_column(adata, duration)
    codes, values = pd.factorize(column, use_na_sentinel=False)
    parsed = [
        Time(0.0) if UNLABELED_PATTERN.fullmatch(str(value).strip()) else time
        for value, time in zip(values, parse_times(values), strict=True)
    ]
    parsed = [time if time and time.number >= 0 else None for time in parsed]
    # A sample that its file marks as unlabeled needs no duration.
    is_invalid = np.array([time is None for time in parsed])[codes] & ~get_control_mask(adata)
    if is_invalid.any():
        raise InputError(
            f"Expected durations such as 2, '15min' or '2 h' in obs[{column.name!r}]; found "
            f"{format_values(column[is_invalid].unique())}. Give unlabeled controls the duration "
            f"0, or drop those cells with {_format_filter_code(column[is_invalid])}"
        )
    times = [time or Time(0.0) for time in parsed]
    hours = _convert_to_hours(times, unit, "durations", _MAX_UNITLESS_DURATION)
    if (duration_count := len(np.unique(hours))) > MAX_DURATION_COUNT:
        raise InputError(
            f"Expected at most {MAX_DURATION_COUNT} distinct labeling durations; {column.name!r} "
            f"has {duration_count}. If it is the labeling time, round it."
        )
    return hours[codes]


def has_unit(adata: ad.AnnData, duration: str | float) -> bool:
    times = parse_times(_get_duration_column(adata, duration).unique())
    return any(time is not None and time.unit is not None for time in times)


def read_harvest_times(
    adata: ad.AnnData, time: str, unit: str | None
) -> Float[np.ndarray, " cells"]:
    """Read the time from the stimulus to each cell's harvest, negative before the stimulus."""
    column = get_obs_column(adata, time, "time")
    codes, values = pd.factorize(column, use_na_sentinel=False)
    parsed = parse_times(values)
    is_invalid = np.array([value is None for value in parsed], dtype=bool)[codes]
    if is_invalid.any():
        raise InputError(
            f"Expected times such as 2, '30min' or '1 day' in obs[{time!r}]; found "
            f"{format_values(column[is_invalid].unique())}. Give cells that had no stimulus the "
            f"time 0, or drop those cells with {_format_filter_code(column[is_invalid])}"
        )
    times = [value for value in parsed if value]
    latest = max((value.number for value in times if value.unit is None), default=0)
    # One unit= applies to durations and times, which are often written in different units.
    may_be_hours = unit in ("min", "s") and 0 < latest <= _MAX_UNITLESS_HARVEST_TIME
    may_be_minutes = unit is None and latest > _MAX_UNITLESS_HARVEST_TIME
    if may_be_hours or may_be_minutes:
        expression = f"adata.obs[{time!r}]"
        raise InputError(
            f"Expected a unit in the times of obs[{time!r}], which go up to {latest:g} and so "
            "may be hours or minutes. Write them as '2 h' or '30 min'. If they are hours: "
            f"{expression} = {expression}.map(lambda time: f'{{time}} h')"
        )
    return _convert_to_hours(times, unit, "times", np.inf)[codes]


def _get_duration_column(adata: ad.AnnData, duration: str | float) -> pd.Series:
    (time,) = parse_times([duration])
    if isinstance(duration, str) and (duration in adata.obs or time is None):
        return get_obs_column(adata, duration, "duration")
    if time is None or time.number < 0:
        raise InputError(
            f"Expected duration to be a column of obs or one positive number; got {duration!r}."
        )
    return pd.Series(duration, index=range(adata.n_obs))


def _convert_to_hours(
    times: list[Time], unit: str | None, description: str, max_unitless: float
) -> Float[np.ndarray, " times"]:
    """A number without a unit is in `unit`, or else in hours unless that is ambiguous."""
    if unit is not None:
        require_choice("unit", unit, HOURS_PER_UNIT)
    unitless = sorted(time.number for time in times if time.unit is None and time.number != 0)
    has_other_units = any(time.unit not in (None, "h") for time in times)
    if unit is None and unitless and (has_other_units or unitless[-1] > max_unitless):
        reason = f"values above {max_unitless} are usually minutes"
        raise InputError(
            f"Expected a unit for the {description} "
            f"{format_values(f'{number:g}' for number in unitless)}, since "
            f"{'other values have one' if has_other_units else reason}. "
            "Pass unit='min', 'h', 's' or 'd'."
        )
    return np.array([time.to_hours(unit or "h") for time in times])


def _format_filter_code(invalid_values: pd.Series) -> str:
    """Write the Python statement that drops the cells with these values."""
    expression = f"adata.obs[{invalid_values.name!r}]"
    conditions = []
    if invalid_values.isna().any():
        conditions.append(f"{expression}.notna()")
    if labels := list(invalid_values.dropna().astype(str).unique()):
        conditions.append(f"~{expression}.astype(str).isin({labels[:MAX_DURATION_COUNT]!r})")
    return f"adata = adata[{' & '.join(conditions)}].copy()"
