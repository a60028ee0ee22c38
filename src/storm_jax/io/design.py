"""Each cell's labeling window, harvest time and sample, as the user states them."""

import logging
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from _storm_common.annotations import load_frame, read_group_labels
from _storm_common.errors import InputError, format_values
from storm_jax.data.experiment import PerCell
from storm_jax.io.durations import (
    MAX_DURATION_COUNT,
    UNLABELED_PATTERN,
    read_durations,
    read_harvest_times,
)
from storm_jax.io.layouts import CONTROL_COLUMN, get_control_mask
from storm_jax.io.options import Options, Setting

MAX_SAMPLE_COUNT = 500

logger = logging.getLogger(__name__)


class CellHours(NamedTuple):
    """The fields of `Experiment` with these names."""

    duration: PerCell
    chase: PerCell
    time: PerCell


def read_cell_hours(
    adata: ad.AnnData, options: Options, chase_only: bool
) -> tuple[CellHours, Bool[np.ndarray, " cells"]]:
    """Each cell's hours, and whether it is an unlabeled control.

    With `chase_only`, pulse cells get duration 0, which excludes them without making them controls.
    """
    hours = read_durations(adata, options.duration, options.unit)
    in_chase = _read_chase_mask(adata, chase_only)
    is_control = _read_marked_controls(adata, hours, options.duration) | (~in_chase & (hours == 0))
    in_chase = in_chase & ~is_control
    in_pulse = ~(in_chase | is_control | chase_only)

    duration = np.where(in_chase, np.inf, hours * in_pulse)
    if options.pulse_duration is not None:
        if not in_chase.any():
            raise InputError(
                "Expected cells marked as 'chase' in obs['exp_type'], since pulse_duration= is "
                "given. If all cells were chased, use method='chase'."
            )
        duration[in_chase] = read_durations(adata[in_chase], options.pulse_duration, options.unit)
    elif in_chase.any() and in_pulse.any():
        raise InputError(
            "Expected pulse_duration=, the labeling time before the chase, since obs['exp_type'] "
            "mixes pulse and chase cells. Or fit the pulse alone, on "
            "adata[adata.obs['exp_type'].str.lower() != 'chase'].copy()"
        )
    return CellHours(duration, hours * in_chase, _read_times(adata, options)), is_control


def _read_chase_mask(adata: ad.AnnData, chase_only: bool) -> Bool[np.ndarray, " cells"]:
    """Dynamo's files state in `exp_type` whether each cell is from a pulse or a chase."""
    obs = load_frame(adata.obs)
    kind = obs["exp_type"].astype(str).str.strip().str.lower() if "exp_type" in obs else None
    if kind is None or not kind.isin(["pulse", "chase"]).any():
        return np.full(adata.n_obs, chase_only)
    if chase_only and not (kind == "chase").any():
        raise InputError("obs['exp_type'] says that this is a pulse. Use method='auto'.")
    return (kind == "chase").to_numpy(dtype=bool)


def _read_marked_controls(
    adata: ad.AnnData, hours: PerCell, duration: Setting
) -> Bool[np.ndarray, " cells"]:
    """The cells marked in `obs`, and those whose duration is a text such as "no4sU"."""
    is_control = get_control_mask(adata)
    if (is_conflicting := is_control & (hours > 0)).any():
        stated_hours = format_values(f"{x:g}" for x in np.unique(hours[is_conflicting]))
        logger.warning(
            f"{format_values(adata.obs_names[is_conflicting])}: left out as unlabeled controls, "
            f"although duration={duration!r} gives them {stated_hours} h. obs[{CONTROL_COLUMN!r}] "
            "marks them, as it does samples that GRAND-SLAM gave no MAP."
        )
    if isinstance(duration, str) and duration in adata.obs:
        codes, values = pd.factorize(load_frame(adata.obs)[duration], use_na_sentinel=False)
        is_unlabeled = [bool(UNLABELED_PATTERN.fullmatch(str(value).strip())) for value in values]
        is_control = is_control | np.array(is_unlabeled)[codes]
    return is_control


def _read_times(adata: ad.AnnData, options: Options) -> PerCell:
    if options.time is None:
        return np.zeros(adata.n_obs)
    time = read_harvest_times(adata, options.time, options.unit)
    harvest_count = len(np.unique(time[time > 0]))
    if not 0 < harvest_count <= MAX_DURATION_COUNT:
        raise InputError(
            f"Expected 1 to {MAX_DURATION_COUNT} harvests after the stimulus in "
            f"obs[{options.time!r}]; it has {harvest_count}. For a pseudotime, use trajectory=."
        )
    return time


def read_samples(adata: ad.AnnData, sample: str | None) -> Int[np.ndarray, " cells"]:
    """Each cell's index among the values of `obs[sample]`, or 0 without that option."""
    if sample is None:
        return np.zeros(adata.n_obs, int)
    labels = read_group_labels(adata, sample, "sample")
    if missing_count := np.count_nonzero(labels.codes < 0):
        raise InputError(
            f"Expected a value in obs[{sample!r}] for every cell, since it is sample=; "
            f"{missing_count} have none."
        )
    if len(labels.categories) > MAX_SAMPLE_COUNT:
        raise InputError(
            f"Expected at most {MAX_SAMPLE_COUNT} independently labeled samples in sample=; "
            f"obs[{sample!r}] has {len(labels.categories)} values."
        )
    return labels.codes.astype(int)
