"""Whether each sample was labeled as its duration says."""

import logging
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int

from _storm_common.annotations import read_group_labels
from _storm_common.errors import InputError, require_choice
from storm_jax.data.label_validation import find_unlabeled_cells
from storm_jax.diagnostics.samples import check_samples
from storm_jax.estimators.measurement.fitting import fit_measurement_model
from storm_jax.io.corrections import LabeledControlsError
from storm_jax.io.loading import LoadedExperiment, load_experiment
from storm_jax.io.options import Options, Setting

logger = logging.getLogger(__name__)


def check_labels(
    adata: ad.AnnData,
    *,
    duration: Setting,
    sample: str | None = None,
    method: str = "auto",
    **options: Any,
) -> pd.DataFrame:
    """Each sample's labeled fraction and efficiency, and the half-life that it implies alone.

    Well-labeled samples of the same cells imply the same half-life at any duration. Unlike `fit`,
    this accepts labels that contradict the durations, so it also shows why those were refused.

    Parameters
    ----------
    duration, **options
        As in `fit`. The options are `unit`, `layers`, `pulse_duration`, `background`,
        `efficiency`, `lag`, `washout_delay` and `dropout`.
    sample
        A column of `obs` that tells samples apart. By default, cells are told apart by duration.
    method
        "chase" if the durations are times since the label was washed out.

    Returns
    -------
    A row for each labeled sample and duration: `sample`, `duration` in hours, `n_cells`,
    `labeled_share` as read, `half_life_uncorrected` and `half_life` (of the median gene, before
    and after the corrections), the sample's own `efficiency`, and
    `disagrees`. That is true if the efficiency is under 0.8 times the typical one, or if a pulse's
    half-life differs from the typical one by a factor of over 1.5. The start of a chase has no
    half-life. `attrs` has the `background`, `efficiency`, `lag`, `washout_delay` and `dropout`.
    """
    require_choice("method", method, ("auto", "chase"))
    parsed = Options.from_keywords({"duration": duration, "sample": sample, **options})
    if parsed.time is not None:
        raise InputError("Expected no time=: each sample is checked alone, as if at steady state.")
    try:
        loaded = load_experiment(adata, parsed, chased=method == "chase")
    except LabeledControlsError as error:
        logger.warning(f"{error} Here they are left out, with no background.")
        loaded = load_experiment(adata, parsed._replace(background=0), chased=method == "chase")
    experiment, total = loaded.experiment, loaded.total
    if total is None or not experiment.labeled.any():
        raise InputError(
            "Expected labeled cells with total counts, which a labeled fraction needs."
        )

    # A sample without label would pass for a lag, or lower the efficiency of the others.
    signal = loaded.labeled - experiment.background * total
    group = -find_unlabeled_cells(experiment, signal, total).astype(int)
    measurement = fit_measurement_model(experiment, group, loaded.corrections.request)

    table, row = _tabulate_samples(adata, loaded, sample)
    table = table.assign(**check_samples(experiment, measurement, row)._asdict())
    corrected, estimate = measurement.apply(experiment), measurement.estimate
    weights = experiment.size_factor * experiment.labeled * (group == 0)
    table.attrs = {
        "background": float(np.average(corrected.background, weights=weights)),
        "efficiency": float(np.average(corrected.efficiency, weights=weights)),
        **{name: float(getattr(estimate, name)) for name in ("lag", "washout_delay", "dropout")},
    }
    return table


def _tabulate_samples(
    adata: ad.AnnData, loaded: LoadedExperiment, sample: str | None
) -> tuple[pd.DataFrame, Int[np.ndarray, " cells"]]:
    """A row for each sample and labeling window, and each cell's row or -1."""
    experiment = loaded.experiment
    chased_pulses = experiment.duration[experiment.labeled & ~experiment.pulsed]
    in_chase = np.isin(experiment.duration, chased_pulses)
    hours = pd.Series(np.where(in_chase, experiment.chase, experiment.duration))
    names = hours.map("{:.3g} h".format) + np.where(in_chase, " chase", "")
    cells = pd.DataFrame(
        {
            "sample": names if sample is None else read_group_labels(adata, sample, "sample"),
            "pulse": np.where(in_chase, experiment.duration, 0),
            "duration": hours,
            "n_cells": 1,
            "labeled": loaded.labeled,
            "total": loaded.total,
        }
    )
    keys = ["pulse", "duration", "sample"] if sample is None else ["sample", "pulse", "duration"]
    rows = cells[experiment.labeled].groupby(keys, observed=True)
    table = rows.sum().reset_index()
    table["labeled_share"] = table["labeled"] / table["total"]
    row = rows.ngroup().reindex(cells.index, fill_value=-1).to_numpy(int)
    return table[["sample", "duration", "n_cells", "labeled_share"]], row
