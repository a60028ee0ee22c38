"""The conversion rates of each sample."""

from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy.special import ndtri

from _storm_common.annotations import load_frame
from _storm_common.errors import InputError
from storm_jax.data.conversion_mixture import ReadTotals, SampleFit, SampleReads
from storm_jax.io import conversions
from storm_jax.io.design import CellHours, read_cell_hours, read_samples
from storm_jax.io.options import Options, Setting


def fit_conversions(
    adata: ad.AnnData, *, duration: Setting, method: str = "auto", **options: Any
) -> pd.DataFrame:
    """Estimate how often thymines are converted in new and in old RNA, in each sample.

    `fit` does this by itself. Call this function to see the rates, and to check the model with
    `pl.conversions`.

    Parameters
    ----------
    adata
        From `read`, on SLAM-DUNK's files, a cB table or dynast's counts per read.
    duration, method, **options
        As in `fit`. They determine which rows are controls, and which cells form a sample.

    Returns
    -------
    A row per sample: `sample`, `is_control`, `n_cells`, and the conversions per thymine `new_rate`
    and `old_rate`, each with a 95% interval from `_low` to `_high`. `efficiency` and `background`
    are the probabilities that a new and an old read of the median gene show a conversion, and
    their `_error` is a standard error. A control has no `new_rate` and no `efficiency`.
    `attrs["cell_sd"]` is the standard deviation of the log new rate between cells.
    """
    if not conversions.has_conversions(adata):
        raise InputError(
            "Expected conversion counts in adata; it has none. storm.read stores them for "
            "SLAM-DUNK's files, cB tables and dynast's counts per read."
        )
    parsed = Options.from_keywords({"duration": duration, **options})
    hours, is_control = read_cell_hours(adata, parsed, method == "chase")
    sample_index = conversions.group_rows(
        adata, read_samples(adata, parsed.sample), is_control, *hours
    )
    _, first_rows, cell_counts = np.unique(sample_index, return_index=True, return_counts=True)
    fit = conversions.fit_conversions(adata, sample_index, is_control[first_rows])

    names = _name_samples(adata, parsed.sample, hours, first_rows)
    table = pd.DataFrame(
        {"sample": names, "is_control": is_control[first_rows], "n_cells": cell_counts}
    )
    for index, name in enumerate(("new_rate", "old_rate")):
        rate = np.exp([sample.parameters[index] for sample in fit.samples])
        factor = np.exp(ndtri(0.975) * np.sqrt([sample.variance[index] for sample in fit.samples]))
        table[name], table[f"{name}_low"], table[f"{name}_high"] = (
            rate,
            rate / factor,
            rate * factor,
        )
    for name in ("efficiency", "background"):
        table[name] = np.median(getattr(fit.label_rates, name), axis=1)
        table[f"{name}_error"] = table[name] * getattr(fit.label_rates, f"{name}_error")
    table.loc[table["is_control"], table.columns.str.startswith(("new_rate", "efficiency"))] = (
        np.nan
    )
    curves = map(_build_curve, fit.reads, fit.samples)
    table.attrs = {"cell_sd": fit.cell_sd, "curves": dict(zip(names, curves, strict=True))}
    return table


def _name_samples(
    adata: ad.AnnData, column: str | None, hours: CellHours, first_rows: np.ndarray
) -> list[str]:
    if len(first_rows) == adata.n_obs:
        names = pd.Index(adata.obs_names[first_rows])
    else:
        labels = load_frame(adata.obs).get(column or "sample", pd.Series("", adata.obs_names))
        durations = np.where(np.isinf(hours.duration), hours.chase, hours.duration)
        names = pd.Index(
            [f"{labels.iloc[row]}, {durations[row]:g} h".removeprefix(", ") for row in first_rows]
        )
    return list(ad.utils.make_index_unique(names))


def _build_curve(reads: SampleReads, fit: SampleFit) -> dict[str, list[float]]:
    """The observed and the expected values that `pl.conversions` draws."""
    counts = {"observed": fit.observed, "expected": fit.expected}
    if not isinstance(reads, ReadTotals):
        return {name: values.sum(axis=0).tolist() for name, values in counts.items()}
    converted_reads = reads.converted_reads.sum(axis=1)
    is_occupied = converted_reads > 0
    converted_reads = converted_reads[is_occupied]
    curve = {name: 1 + values[is_occupied, 0] / converted_reads for name, values in counts.items()}
    curve["converted_fraction"] = converted_reads / reads.reads.sum(axis=1)[is_occupied]
    return {name: values.tolist() for name, values in curve.items()}
