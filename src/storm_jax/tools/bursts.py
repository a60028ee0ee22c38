"""Burst size and frequency of every gene, and their comparison between conditions."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from _storm_common.annotations import (
    Genes,
    build_gene_mask,
    convert_to_floats,
    load_frame,
    replace_columns,
    require_key,
)
from _storm_common.errors import InputError, format_values
from storm_jax.data.burst_sums import compute_burst_sums
from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Strata
from storm_jax.diagnostics.burst_comparison import BurstGroup, compare_burst_groups
from storm_jax.estimators.bursts import (
    Z_SCORE,
    Assumptions,
    BurstData,
    build_burst_columns,
    estimate_group_gamma,
    estimate_size_share,
)
from storm_jax.io.layouts import Roles
from storm_jax.io.loading import load_experiment, validate_labels
from storm_jax.io.options import Options, Setting
from storm_jax.tools.groups import find_category_index, get_categories, get_gene_labels
from storm_jax.tools.record import read_effective_experiment, read_fit, read_rates

_STATUSES = ["ok", "poisson", "no_counts", "few_cells", "not_fitted"]
_MIN_UNIT_CELL_COUNT = 50
_MIN_STRATUM_CELL_COUNT = 5

logger = logging.getLogger(__name__)


class _BurstInput(NamedTuple):
    experiment: Experiment
    """Restricted to the genes that have a gamma."""
    assumptions: Assumptions
    has_relative_size_factors: bool


def fit_bursts(
    adata: ad.AnnData,
    *,
    groupby: str | None = None,
    genes: Genes = None,
    key: str = "storm",
    gamma: str | ArrayLike | None = None,
    duration: Setting | None = None,
    unit: str | None = None,
    size_factor: Setting | None = None,
    layers: Roles | None = None,
    efficiency: Setting | None = None,
) -> pd.DataFrame | None:
    """Estimate each gene's burst size, its bursts per hour and its extrinsic variance.

    The extrinsic variance is the squared coefficient of variation of slow differences between
    cells, which make new and old counts covary. It is measured and removed. Without old counts it
    cannot be measured, and it then inflates the size and lowers the frequency.

    Parameters
    ----------
    adata
        Single cells with whole, uncorrected counts from a pulse, usually after `fit`, which
        provides the durations, size factors, gamma and the model of the label.
    groupby
        A column of `obs`. Each group is fitted separately, and the result is a table.
    genes
        Names or a mask. By default, all genes that have a gamma.
    key
        The key of the fit, and the prefix of the columns that are written.
    gamma
        Degradation per hour, in place of the fit's: one number, a column of `var`, a Series indexed
        by gene, or one value for each gene. It is treated as exact.
    duration, unit, size_factor, layers, efficiency
        As in `fit`. Give `duration` and `gamma` to work without a fit, and `size_factor` too if
        there are only new counts.

    Returns
    -------
    None, after writing these columns to `var`, each with the prefix `key`:

    - `burst_size`, in detected molecules at size factor 1, and `burst_frequency`, per hour, each
      with the limits `_low` and `_high` of a 95% interval;
    - `extrinsic_variance`, which is NaN without old counts;
    - `burst_q_value`, against Poisson counts, and `burst_status`: "ok" if it is below 0.05,
      "poisson" if not, "no_counts" or "not_fitted". For a "poisson" gene, use only the upper limit
      of the size and the lower limit of the frequency.

    With `groupby`, nothing is written, and a table has a row per gene and group: `gene`, `group`,
    `n_cells` and the same columns. A group of under 50 labeled cells has the status "few_cells".
    """
    require_key(key)
    options = {"unit": unit, "size_factor": size_factor, "layers": layers, "efficiency": efficiency}
    experiment, assumptions, _ = _read_input(adata, key, genes, gamma, duration, options)
    groups = None if groupby is None else get_categories(adata, groupby, "groupby")
    group_index = np.zeros(adata.n_obs, int) if groups is None else groups.codes.astype(int)
    data, stratum_group, assumptions = _sum_units(experiment, group_index, assumptions)
    if groups is None:
        columns = build_burst_columns(data.select_strata(stratum_group == 0), assumptions)
        _write_columns(adata, key, experiment.columns, columns)
        _log_summary(columns, assumptions)
        return None

    tables = []
    for index, name in enumerate(groups.categories):
        group = data.select_strata(stratum_group == index)
        columns = {"burst_status": np.full(experiment.n_genes, "few_cells")}
        if group.cell_count.any():
            columns = build_burst_columns(group, _cover_group_gamma(group, data, assumptions))
        labels = get_gene_labels(adata, experiment.columns)
        labels |= {"group": name, "n_cells": np.sum(experiment.pulsed & (group_index == index))}
        tables.append(pd.DataFrame(labels | columns))
    table = pd.concat(tables, ignore_index=True)
    table["burst_status"] = pd.Categorical(table.pop("burst_status"), _STATUSES)
    return table


def compare_bursts(
    adata: ad.AnnData,
    *,
    groupby: str,
    reference: Any = None,
    replicate: str | None = None,
    genes: Genes = None,
    key: str = "storm",
    gamma: str | ArrayLike | None = None,
    duration: Setting | None = None,
    unit: str | None = None,
    size_factor: Setting | None = None,
    layers: Roles | None = None,
    efficiency: Setting | None = None,
) -> pd.DataFrame:
    """Test whether each gene's burst size or its burst frequency differs from a reference group's.

    Parameters
    ----------
    adata
        As in `fit_bursts`. Run `fit` on the cells of all groups together.
    groupby
        A column of `obs`. Cells that have no value in it are left out.
    reference
        One of its values. By default the first category, or the first in sorted order.
    replicate
        A column of `obs` that identifies biological replicates. Each group needs two or more, of
        at least 50 labeled cells each. Without it, the p-values are about these samples only.
    genes
        The genes to report. The shift that genes share is still measured on all.
    key, gamma, duration, unit, size_factor, layers, efficiency
        As in `fit_bursts`.

    Returns
    -------
    A row per gene and other group: `gene`, `group` and `reference`; `log2_size_ratio`, its 95%
    limits `_low` and `_high`, `p_size` and `q_size`; the same for `frequency` and for `alpha`,
    their product; `change`; and `status`, which is "ok" if the gene is bursty in either group.

    `change` names what differs at q < 0.05: "size", "frequency", "both" or "none". It is
    "undetermined" if alpha differs but the data do not show through which of the two.

    With the default size factors, size and alpha are relative to the typical gene. The log2 shift
    that was removed from both is in `attrs["shared_shift"][group]`.
    """
    groups, is_reported = get_categories(adata, groupby, "groupby"), build_gene_mask(adata, genes)
    names = groups.categories
    if len(names) < 2:
        raise InputError(
            f"Expected two or more groups in obs[{groupby!r}]; got {format_values(names)}."
        )
    reference_index = find_category_index(names, reference, "reference")
    unit_index, replicate_count = _index_replicates(adata, groups, replicate)
    options = {"unit": unit, "size_factor": size_factor, "layers": layers, "efficiency": efficiency}
    experiment, assumptions, is_relative = _read_input(adata, key, None, gamma, duration, options)
    data, stratum_unit, assumptions = _sum_units(experiment, unit_index, assumptions)

    def build_group(index: int) -> BurstGroup:
        is_in_group = stratum_unit // replicate_count == index
        units = np.unique(stratum_unit[is_in_group])
        if len(units) < (2 if replicate else 1):
            expected = "two or more replicates" if replicate else "a sample"
            raise InputError(
                f"Expected {expected} of at least {_MIN_UNIT_CELL_COUNT} labeled cells in each "
                f"group; {names[index]!r} has {len(units)}. Leave that group out."
            )
        replicates = [data.select_strata(stratum_unit == x) for x in units] if replicate else []
        return BurstGroup(data.select_strata(is_in_group), replicates)

    reference_group, tables, shifts = build_group(reference_index), [], {}
    for index, name in enumerate(names.tolist()):
        if index == reference_index:
            continue
        pair = (build_group(index), reference_group)
        columns, shift = compare_burst_groups(pair, data, assumptions, is_relative)
        labels = get_gene_labels(adata, experiment.columns)
        labels |= {"group": name, "reference": names[reference_index]}
        tables.append(pd.DataFrame(labels | columns)[is_reported[experiment.columns]])
        shifts[name] = shift / np.log(2)
    table = pd.concat(tables, ignore_index=True)
    table["status"] = pd.Categorical(table["status"], _STATUSES)
    table.attrs["shared_shift"] = shifts
    return table


def _read_input(
    adata: ad.AnnData,
    key: str,
    genes: Genes,
    gamma: str | ArrayLike | None,
    duration: Setting | None,
    options: dict[str, Any],
) -> _BurstInput:
    """Take the experiment from the stored fit, or from `duration` and the other `options`."""
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"Expected an AnnData; got {type(adata).__name__}.")
    if gamma is None and key not in adata.uns:
        raise InputError(
            f"Expected a fit in uns[{key!r}]; there is none. Run storm.tl.fit first, or pass "
            "duration= and gamma=, and size_factor= if there are only new counts."
        )
    gamma_range = _read_fitted_gamma(adata, key) if gamma is None else _read_gamma(adata, gamma)
    columns = np.flatnonzero(build_gene_mask(adata, genes) & np.isfinite(gamma_range[0]))
    if not len(columns):
        raise InputError("Expected genes that have a gamma; it is missing for all of genes=.")
    if duration is None:
        if unused := [name for name, value in options.items() if value is not None]:
            raise InputError(
                f"Expected duration= with {format_values(unused)}; without it, the fit in "
                f"uns[{key!r}] provides them."
            )
        experiment, record = read_effective_experiment(adata, key), read_fit(adata, key)
        is_bulk, size_factor = record.is_bulk, record.size_factor
        gene_error = _read_gene_efficiency_error(adata, key)[columns]
        shared_error, lag_error = record.efficiency_error, record.lag_error
    else:
        fit_options = Options(duration, **options)
        loaded = load_experiment(adata, fit_options)
        experiment = validate_labels(adata, loaded, fit_options, np.zeros(adata.n_obs, int))
        is_bulk, size_factor = loaded.size_factors.bulk, fit_options.size_factor
        gene_error, shared_error, lag_error = np.zeros(len(columns)), 0.0, 0.0
    _validate_experiment(experiment, is_bulk)

    efficiency = np.median(experiment.efficiency[experiment.pulsed])
    log_error = np.hypot(gene_error, shared_error / efficiency)
    assumptions = Assumptions(
        gamma=gamma_range[0, columns],
        gamma_low=gamma_range[1, columns],
        gamma_high=gamma_range[2, columns],
        new_factor_low=np.exp(-Z_SCORE * log_error).clip(efficiency),
        new_factor_high=np.exp(Z_SCORE * log_error),
        log_duration_error=lag_error / experiment.duration[experiment.pulsed].mean(),
        has_old=bool(experiment.layout.total),
    )
    return _BurstInput(experiment.select_genes(columns), assumptions, size_factor is None)


def _read_fitted_gamma(adata: ad.AnnData, key: str) -> np.ndarray:
    """Return gamma and its limits, as three rows."""
    gamma, *limits = read_rates(adata, key)[["gamma", "gamma_low", "gamma_high"]].to_numpy(float).T
    return np.array([gamma, *(np.where(np.isfinite(limit), limit, gamma) for limit in limits)])


def _read_gamma(adata: ad.AnnData, gamma: str | ArrayLike) -> np.ndarray:
    """Return the user's gamma as its own limits. NaN marks a gene that has none."""
    if isinstance(gamma, str):
        if gamma not in adata.var:
            raise InputError(f"Expected gamma to name a column of var; got {gamma!r}.")
        values = load_frame(adata.var)[gamma]
    elif isinstance(gamma, pd.Series) and not isinstance(gamma.index, pd.RangeIndex):
        values = gamma.groupby(level=0).first().reindex(adata.var_names)
    elif np.ndim(gamma) == 0 or np.shape(gamma) == (adata.n_vars,):
        values = pd.Series(np.broadcast_to(gamma, adata.n_vars))
    else:
        raise InputError(
            f"Expected one gamma, or one for each of the {adata.n_vars} genes; "
            f"got the shape {np.shape(gamma)}."
        )
    rates = convert_to_floats(values)
    if len(invalid := rates[(rates <= 0) | np.isinf(rates)]):
        raise InputError(f"Expected gamma to be positive and finite, or NaN; got {invalid[0]:g}.")
    return np.tile(rates, (3, 1))


def _read_gene_efficiency_error(adata: ad.AnnData, key: str) -> np.ndarray:
    """Return the standard error of each gene's log efficiency, relative to the typical gene's."""
    rates = read_rates(adata, key)
    if "efficiency_error" not in rates:
        return np.zeros(adata.n_vars)
    return (rates["efficiency_error"] / rates["efficiency"]).fillna(0).to_numpy(float)


def _validate_experiment(experiment: Experiment, is_bulk: bool) -> None:
    if is_bulk:
        raise InputError("Expected single cells; got bulk samples, which average bursts away.")
    if experiment.layout.estimated_new or experiment.layout.all_reads:
        raise InputError(
            "Expected whole counts; the layers hold estimated new counts, whose variation between "
            "cells includes the estimation's. Name the raw layers with layers=."
        )
    if (cell_count := experiment.pulsed.sum()) < _MIN_UNIT_CELL_COUNT:
        raise InputError(
            f"Expected at least {_MIN_UNIT_CELL_COUNT} cells from a labeling pulse; "
            f"got {cell_count}. Controls and the cells of a chase do not count."
        )


def _index_replicates(
    adata: ad.AnnData, groups: pd.Categorical, replicate: str | None
) -> tuple[Int[np.ndarray, " cells"], int]:
    """Return group x replicate count + replicate for each cell, or -1, and the replicate count."""
    group_index = groups.codes.astype(int)
    if replicate is None:
        return group_index, 1
    replicates = get_categories(adata, replicate, "replicate")
    if missing_count := np.count_nonzero(replicates.isna() & (group_index >= 0)):
        raise InputError(
            f"Expected a replicate for each cell; {missing_count} have none in obs[{replicate!r}]."
        )
    count = len(replicates.categories)
    return np.where(group_index < 0, -1, group_index * count + replicates.codes), count


def _sum_units(
    experiment: Experiment, unit: Int[np.ndarray, " cells"], assumptions: Assumptions
) -> tuple[BurstData, Int[np.ndarray, " strata"], Assumptions]:
    """Sum the cells by unit, harvest and duration, and estimate the size share from all of them.

    A unit is a group or a replicate. Also returns the unit of each stratum.
    """
    level = Strata.from_experiment(experiment, experiment.pulsed).level
    cells = pd.DataFrame({"unit": unit, "level": level, "duration": experiment.duration})
    cells = cells[(unit >= 0) & (level >= 0)]
    cells = cells[cells.groupby(["unit", "level"]).transform("size") >= _MIN_STRATUM_CELL_COUNT]
    cells = cells[cells.groupby("unit").transform("size") >= _MIN_UNIT_CELL_COUNT]
    if cells.empty:
        raise InputError(
            f"Expected a group or replicate with at least {_MIN_UNIT_CELL_COUNT} labeled cells, "
            f"and at least {_MIN_STRATUM_CELL_COUNT} for each duration; there is none."
        )
    strata = cells.groupby(["unit", "level"])
    stratum = strata.ngroup().reindex(range(len(unit)), fill_value=-1).to_numpy()
    sums = compute_burst_sums(experiment, stratum)
    data = BurstData(sums, strata["duration"].first().to_numpy(), strata.size().to_numpy(float))
    if assumptions.has_old:
        share, variance = estimate_size_share(sums)
        assumptions = assumptions._replace(size_share=share, size_share_variance=variance)
    return data, strata["unit"].first().to_numpy(), assumptions


def _cover_group_gamma(
    group: BurstData, all_cells: BurstData, assumptions: Assumptions
) -> Assumptions:
    if not assumptions.has_old:
        return assumptions
    gamma = estimate_group_gamma(group, all_cells, assumptions.gamma)
    return assumptions._replace(
        gamma_low=np.minimum(assumptions.gamma_low, gamma),
        gamma_high=np.maximum(assumptions.gamma_high, gamma),
    )


def _write_columns(
    adata: ad.AnnData, key: str, genes: Int[np.ndarray, " genes"], columns: dict[str, np.ndarray]
) -> None:
    """Write to `var`. The columns are recorded with the fit, so that a new fit removes them."""
    record = read_fit(adata, key) if key in adata.uns else None
    table = pd.DataFrame(columns, genes).reindex(range(adata.n_vars))
    table["burst_status"] = pd.Categorical(table["burst_status"].fillna("not_fitted"), _STATUSES)
    replace_columns(adata, "var", {f"{key}_{name}": table[name].values for name in table})
    if record is not None:
        names = tuple(dict.fromkeys([*record.columns, *columns]))
        adata.uns[key] = replace(record, columns=names).to_mapping()


def _log_summary(columns: dict[str, np.ndarray], assumptions: Assumptions) -> None:
    is_bursty = columns["burst_status"] == "ok"
    fitted_count = np.count_nonzero(columns["burst_status"] != "no_counts")
    message = f"{is_bursty.sum()} of {fitted_count} genes with new counts are bursty"
    if is_bursty.any():
        size, frequency = (columns[name][is_bursty] for name in ("burst_size", "burst_frequency"))
        message += (
            f", with a median of {np.median(frequency):.2g} bursts per hour and "
            f"{np.median(size):.2g} detected molecules per burst"
        )
    logger.info(f"{message}.")
    if not assumptions.has_old:
        logger.warning(
            "There are no old counts, so slow differences between cells count as bursts. Sizes are "
            "upper bounds, and frequencies are lower bounds."
        )
