"""Rates for each condition or cell type."""

from dataclasses import replace
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from _storm_common.annotations import get_gene_symbols, read_group_labels
from _storm_common.errors import InputError, format_values
from _storm_common.memory import require_memory
from _storm_common.times import parse_times
from storm_jax.diagnostics.comparison import Assumptions, Past
from storm_jax.diagnostics.recent_change import rescale_size_factors, widen_rate_intervals
from storm_jax.diagnostics.report import (
    STATUSES,
    build_gene_columns,
    validate_selected_share,
)
from storm_jax.estimators.core.base import GroupFit
from storm_jax.estimators.core.study import Grouping
from storm_jax.estimators.fitting import ExperimentFit
from storm_jax.estimators.past_state.estimator import PastState
from storm_jax.estimators.steady_state import SteadyState
from storm_jax.io.options import ESTIMATE, Setting
from storm_jax.tools.fitting import FitRequest, prepare_fit, run_fit
from storm_jax.tools.summary import log_summary

_MIN_CELL_COUNT = 20
_MAX_CATEGORY_COUNT = 20_000
_MAX_PAST_STATE_GROUP_COUNT = 30
_BYTES_PER_ROW = 500  # Of the sums, the fit and the table, for each gene and group.


class GroupedRequest(NamedTuple):
    """A validated request to fit each group."""

    names: pd.Index
    request: FitRequest
    assumptions: Assumptions


class FittedGroups(NamedTuple):
    fits: ExperimentFit
    status_codes: Int[np.ndarray, "groups genes"]
    """Indices into `STATUSES`."""

    def get_status(self, index: int) -> Shaped[np.ndarray, " genes"]:
        return np.array(STATUSES)[self.status_codes[index]]


def rates_by_group(
    adata: ad.AnnData,
    *,
    groupby: str,
    duration: Setting,
    time: str | None = None,
    reference: Any = None,
    steady: bool = False,
    selected_share: float = 0.4,
    **options: Any,
) -> pd.DataFrame:
    """Fit each group of cells separately, with shared size factors.

    Parameters
    ----------
    groupby
        A column of `obs`. Cells that have no value in it are excluded.
    time
        As in `fit`. Each group then starts from the reference's state, and has its own gamma
        after the stimulus. If `time` is the `groupby` column, the groups are successive harvests
        of one time course; otherwise they are separate conditions.
    reference
        The untreated group. By default the first category, or the first in sorted order.
    steady
        Without `time`, a gene that differs from the reference may have changed just before it
        was labeled, and its intervals are widened to allow for that. Pass True for groups at
        steady state, such as cell types or cell lines.
    duration, selected_share, **options
        As in `fit`.

    Returns
    -------
    A row per gene and group: `gene`, its symbol `gene_name` if `var` has one, `group`, `n_cells`,
    the columns of `fit` without their prefix, the 95% interval `half_life_low` to
    `half_life_high`, and `past`, which is "steady", "timed" or "unknown". The status is
    "few_cells" for a group of under 20 cells if others are larger, and for a group without the
    durations that the method needs. `attrs["method"]` is the method used.
    """
    validate_selected_share(selected_share)
    grouped = prepare_groups(
        adata, groupby, reference, steady, duration=duration, time=time, **options
    )
    groups = fit_each_group(grouped, grouped.request.grouping)
    fits, assumptions = groups.fits, grouped.assumptions
    reference_fit = fits.by_group.get(fits.study.grouping.reference)
    gene_labels, tables = get_gene_labels(adata, fits.study.experiment.columns), []
    for index, name in enumerate(grouped.names):
        fit, status = fits.by_group.get(index), groups.get_status(index)
        columns: dict[str, Any] = {"selected": False}
        if fit is not None:
            columns = build_gene_columns(fits, fit, selected_share)
            columns["selected"] &= status != "few_cells"
            if (
                assumptions.past == "unknown"
                and reference_fit is not None
                and fit is not reference_fit
            ):
                columns |= widen_rate_intervals(
                    columns, fits.study.design, fit, reference_fit, assumptions.has_absolute_scale
                )
            columns["half_life_low"] = np.log(2) / columns["gamma_high"]
            columns["half_life_high"] = np.log(2) / columns["gamma_low"]
        columns |= {"status": pd.Categorical(status, STATUSES), "past": assumptions.past}
        labels = gene_labels | {"group": name, "n_cells": fit.group.n_cells if fit else 0}
        tables.append(pd.DataFrame(labels | columns))
    table = pd.concat(tables, ignore_index=True)
    table.attrs["method"] = fits.estimator.name
    return table


def prepare_groups(
    adata: ad.AnnData, groupby: str, reference: Any, steady: bool, /, **options: Any
) -> GroupedRequest:
    """Read and validate the input of a fit by group. `options` are those of `fit`."""
    groups = get_categories(adata, groupby, "groupby")
    names, group_index = groups.categories, groups.codes.astype(int)
    reference_index = find_category_index(names, reference, "reference")
    successive = options.get("time") == groupby
    request = prepare_fit(
        adata,
        Grouping(group_index, np.zeros_like(group_index), reference_index, successive),
        **options,
    )
    experiment, estimator = request.loaded.experiment, request.estimator
    require_memory(
        len(names) * (_BYTES_PER_ROW * experiment.n_genes + adata.n_obs),
        f"Fitting {experiment.n_genes} genes in the {len(names)} groups of obs[{groupby!r}]",
        "Split the groups over several calls, each with the reference, or remove genes.",
    )
    is_screen = len(names) > _MAX_PAST_STATE_GROUP_COUNT
    if is_screen and isinstance(estimator, PastState) and options.get("method", "auto") == "auto":
        request = request._replace(estimator=SteadyState(estimator.kinetics))

    past: Past = "steady"
    if estimator.reads_time:
        past = "timed"
    elif estimator.reads_old and estimator.constant_alpha and not steady:
        past = "unknown"
    is_measured = bool(request.loaded.corrections.request.efficiency_error.any())
    assumptions = Assumptions(
        past,
        is_labeling_given=is_measured or options.get("efficiency") not in (None, ESTIMATE),
        has_absolute_scale=options.get("size_factor") is not None,
    )
    if past == "timed" and not (assumptions.has_absolute_scale or successive):
        size_factor = rescale_size_factors(experiment.select_genes(None), request.grouping)
        loaded = request.loaded._replace(experiment=replace(experiment, size_factor=size_factor))
        request = request._replace(loaded=loaded)
    return GroupedRequest(names, request, assumptions)


def fit_each_group(grouped: GroupedRequest, grouping: Grouping) -> FittedGroups:
    loaded, fits = run_fit(grouped.request._replace(grouping=grouping))
    few_cells, no_counts = STATUSES.index("few_cells"), STATUSES.index("no_counts")
    codes = np.full((len(grouped.names), loaded.experiment.n_genes), few_cells, np.int8)
    # Every group of bulk samples is small, so a group is too small only relative to large ones.
    has_large_group = max(fit.group.n_cells for fit in fits.by_group.values()) >= _MIN_CELL_COUNT
    for index, fit in fits.by_group.items():
        codes[index] = get_status_codes(fit)
        if has_large_group and fit.group.n_cells < _MIN_CELL_COUNT:
            codes[index, codes[index] != no_counts] = few_cells
    log_summary(loaded, fits, np.array(STATUSES, object)[codes[list(fits.by_group)].ravel()])
    return FittedGroups(fits, codes)


def get_status_codes(fit: GroupFit) -> Int[np.ndarray, " genes"]:
    """Return the index in `STATUSES` of each gene's most severe status."""
    return np.max([STATUSES.index(name) * mask for name, mask in fit.statuses.items()], axis=0)


def get_gene_labels(adata: ad.AnnData, genes: Int[np.ndarray, " rows"]) -> dict[str, Any]:
    """Return the table columns that name the genes with the indices `genes`."""
    labels, symbols = {"gene": adata.var_names[genes]}, get_gene_symbols(adata)
    return labels if symbols.equals(adata.var_names) else labels | {"gene_name": symbols[genes]}


def get_categories(adata: ad.AnnData, column: str, option: str) -> pd.Categorical:
    """Return an `obs` column as categories. Times that are written as text are sorted by time."""
    values = read_group_labels(adata, column, option).remove_unused_categories()
    if not 0 < len(values.categories) <= _MAX_CATEGORY_COUNT:
        raise InputError(
            f"Expected 1 to {_MAX_CATEGORY_COUNT} distinct values for {option}; "
            f"obs[{column!r}] has {len(values.categories)}."
        )
    times = parse_times(values.categories)
    if all(times) and values.categories.is_monotonic_increasing:
        order = np.argsort([time.to_hours("h") for time in times if time], kind="stable")
        return values.reorder_categories(values.categories[order])
    return values


def find_category_index(names: pd.Index, value: Any, option: str) -> int:
    """Also match `value` as text, which is how the command line passes it. None selects 0."""
    if value is None:
        return 0
    for index, name in enumerate(names):
        if value in (name, str(name), f"{name:g}" if isinstance(name, float) else name):
            return index
    raise InputError(f"Expected {option} to be one of {format_values(names)}; got {value!r}.")
