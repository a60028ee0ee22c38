"""Detect whether values are counts or their logarithms, and how they were normalised.

Counts that were scaled by a size factor remain integer multiples of one step within each row. A
transformation is detected by inverting it and testing for such multiples.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

Rows: TypeAlias = Float[np.ndarray, "rows genes"]

_BASES = (math.e, 2.0, 10.0)
_TESTED_VALUE_COUNT = 20
_RELATIVE_TOLERANCE = 6e-4  # The error of a logarithm that was rounded to three decimals.
_MAX_TOLERANCE = 0.05
_MAX_TESTED_VALUE = 1e5  # Above this, float32 rounding alone gives integers.
_MAX_LOG_VALUE = 25
_ABUNDANT_GENE_COUNT = 20
_TOTAL_TOLERANCE = 0.01
_MIN_NORMALIZED_ROW_COUNT = 5


class Scale(NamedTuple):
    kind: Literal[
        "counts", "scaled_counts", "log_counts", "log_scaled_counts", "double_log", "unknown"
    ]
    base: float | None = None
    """The base of the logarithm, or of the inner one for "double_log"."""


def detect_scale(values: Rows) -> Scale:
    """Classify non-negative values by a majority of their rows."""
    rows = [row for row in _get_smallest_values(values) if (row % 1).any()]
    if not rows:
        return Scale("counts")
    with np.errstate(all="ignore"):
        if scale := _detect_logarithm(rows):
            return scale
        # Rounding also gives multiples of one step, but of a step below the smallest value.
        has_step = [len(row) > 1 and _are_integers(row / row[0]) for row in rows]
        if _is_majority(np.array(has_step), rows):
            return Scale("scaled_counts")
        if scale := _detect_logarithm([np.expm1(row) for row in rows]):
            return Scale("double_log", scale.base)
    return Scale("unknown")


def find_count_steps(values: Rows) -> Float[np.ndarray, " rows"]:
    """Find the value that a count of 1 has in each row, or NaN if the row has no such step."""
    if np.array_equal(values, values.round()):
        return np.ones(len(values))
    return np.array([_find_step(row) for row in _get_smallest_values(values)])


def has_log_dispersion(values: Rows) -> bool:
    """Whether abundant genes vary far less than counts can, as logarithms of any values do."""
    abundant = values[:, np.argsort(values.sum(axis=0))[-_ABUNDANT_GENE_COUNT:]]
    if len(abundant) < 4 or abundant.max() > _MAX_LOG_VALUE or abundant.mean(axis=0).min() < 1.5:
        return False

    def compute_dispersion(counts: Rows) -> float:
        # The lower quartile, since some abundant genes differ a thousandfold between samples.
        return float(np.quantile(counts.var(axis=0) / counts.mean(axis=0), 0.25))

    return compute_dispersion(abundant) < 0.25 and compute_dispersion(np.expm1(abundant)) > 1


def find_normalization(values: Rows, stated_base: float) -> tuple[float, float]:
    """Find the base and total if `values` are log(1 + counts) with one total for every row.

    Otherwise return `stated_base` and a total of 0.
    """
    values = values[values.any(axis=1)]
    if len(values) >= _MIN_NORMALIZED_ROW_COUNT:
        for base in (stated_base, *_BASES):
            totals = np.expm1(values * math.log(base)).sum(axis=1)
            if np.ptp(totals) < _TOTAL_TOLERANCE * totals.mean():
                return base, float(np.median(totals))
    return stated_base, 0.0


def _get_smallest_values(values: Rows) -> list[np.ndarray]:
    """Return each row's smallest distinct positive values, which rounding affects least."""
    return [np.unique(row[row > 0])[:_TESTED_VALUE_COUNT] for row in values]


def _detect_logarithm(rows: list[np.ndarray]) -> Scale | None:
    has_no_step = np.isnan([_find_step(row) for row in rows])
    for base in _BASES:
        counts = [np.expm1(row * math.log(base)) for row in rows]
        are_integers = np.array([_are_integers(row) for row in counts])
        if _is_majority(are_integers, rows):
            return Scale("log_counts", base)
        are_multiples = np.isfinite([_find_step(row) for row in counts]) & has_no_step
        if _is_majority(are_integers | are_multiples, rows):
            return Scale("log_scaled_counts", base)
    return None


def _is_majority(is_match: Bool[np.ndarray, " rows"], rows: list[np.ndarray]) -> bool:
    """A row with one value cannot contradict a step, but can match an integer by chance."""
    informative_count = np.count_nonzero(is_match | [len(row) > 1 for row in rows])
    return bool(2 * is_match.sum() > max(informative_count, len(rows) // 2))


def _find_step(sorted_values: np.ndarray) -> float:
    if not len(sorted_values):
        return math.nan
    step = np.diff(sorted_values, prepend=0).min()
    return step if _are_integers(sorted_values / step) else math.nan


def _are_integers(values: np.ndarray) -> bool:
    tolerance = np.minimum(_RELATIVE_TOLERANCE * (1 + values), _MAX_TOLERANCE)
    is_integer = np.abs(values - values.round()) < tolerance
    return bool((is_integer & (values > 0.5) & (values < _MAX_TESTED_VALUE)).all())
