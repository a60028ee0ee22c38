"""What the user, the controls and the input's pipeline state about the label."""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
from jaxtyping import Bool, Int

from _storm_common.annotations import convert_to_floats, get_obs_column
from _storm_common.errors import InputError, format_values
from _storm_common.times import parse_times
from storm_jax.data.experiment import Experiment, GeneFactors, PerCell
from storm_jax.data.labeling import LabelingRequest, MeasuredLabelRates
from storm_jax.io.conversions import fit_conversions, group_rows, has_usable_conversions
from storm_jax.io.layouts import Roles, find_detection_column, is_corrected
from storm_jax.io.options import ESTIMATE, Options, Setting, read_per_cell

_MIN_SIGNAL_FRACTION = 0.2
"""Of a cell's labeled reads, below which their excess over the background is mostly noise."""


class LabeledControlsError(InputError):
    """The cells of duration 0 have too much label to be controls."""


class CellTotals(NamedTuple):
    """Each cell's uncorrected labeled and total count."""

    labeled: PerCell
    total: PerCell | None


class Corrections(NamedTuple):
    background: Setting
    efficiency: Setting
    request: LabelingRequest
    """What is left to the fit."""


def validate_options(adata: ad.AnnData, options: Options, roles: Roles) -> None:
    """Check the options of the label before any counts are read."""
    for name in ("background", "efficiency"):
        if not _is_unspecified(setting := getattr(options, name)):
            _read_probabilities(adata, setting, name)
    for name in ("lag", "washout_delay"):
        _parse_hours(getattr(options, name), name)
    dropout = options.dropout
    if not (_is_unspecified(dropout) or (isinstance(dropout, Real) and 0 <= float(dropout) < 1)):
        raise InputError(f"Expected dropout to be at least 0 and below 1; got {dropout!r}.")
    if is_corrected(adata, roles) and (
        options.background not in (None, 0) or options.efficiency not in (None, 1)
    ):
        raise InputError(
            f"The layers {format_values(roles.values())} are corrected already. Leave out "
            "background= and efficiency=, or choose raw layers with layers=."
        )


def resolve_corrections(
    adata: ad.AnnData,
    experiment: Experiment,
    options: Options,
    roles: Roles,
    totals: CellTotals,
    request: LabelingRequest,
) -> tuple[Experiment, Corrections]:
    """The experiment with its stated label, and `request` completed with what is unspecified."""
    background, efficiency = options.background, options.efficiency
    detection_column = None
    if is_corrected(adata, roles):
        background, efficiency = 0.0, 1.0
    elif efficiency is None:
        efficiency = detection_column = find_detection_column(adata, roles)

    forced = (efficiency == ESTIMATE, options.lag == ESTIMATE)
    if any(forced) and (totals.total is None or not experiment.pulsed.any()):
        raise InputError("Expected a pulse with total counts, to estimate the efficiency or lag.")
    if totals.total is None and not _is_unspecified(options.dropout) and options.dropout:
        raise InputError(f"Expected total counts, to restore them by dropout={options.dropout}.")
    request = request._replace(
        allowed=(_is_unspecified(efficiency), _is_unspecified(options.lag)),
        forced=forced,
        lag=_parse_hours(options.lag, "lag") or 0.0,
        washout_delay=_parse_hours(options.washout_delay, "washout_delay"),
        dropout=_replace_unspecified(options.dropout, None),
        estimates_background=_is_unspecified(background),
        by_gene=True,
        unspliced_layers=(roles["ul"], roles["uu"]) if {"ul", "uu"} <= roles.keys() else (),
    )
    if request.allowed[0] and has_usable_conversions(adata, roles) and experiment.labeled.any():
        return _measure_from_conversions(adata, experiment, options, totals, request)
    if request.estimates_background:
        is_control = request.is_control & (experiment.size_factor > 0)
        background = _estimate_background(experiment, is_control, totals, background == ESTIMATE)
    corrections = Corrections(background, _replace_unspecified(efficiency, 1.0), request)  # type: ignore[arg-type]
    experiment = apply_corrections(experiment, adata, *corrections[:2])
    if detection_column and totals.total is not None:
        experiment = _remove_background_from_detection(experiment, totals.labeled, totals.total)
    return experiment, corrections


def _measure_from_conversions(
    adata: ad.AnnData,
    experiment: Experiment,
    options: Options,
    totals: CellTotals,
    request: LabelingRequest,
) -> tuple[Experiment, Corrections]:
    """State each gene's and sample's label from the mixture of conversions, with its errors."""
    hours = (experiment.duration, experiment.chase, experiment.time)
    sample = group_rows(adata, request.sample, request.is_control, *hours)
    is_control = np.bincount(sample, request.is_control) > 0
    if request.estimates_background:  # Refuses controls that have a label.
        _estimate_background(experiment, request.is_control, totals, is_required=False)
    rates = fit_conversions(adata, sample, is_control).label_rates
    if options.background is not None and not request.estimates_background:
        stated = _read_probabilities(adata, options.background, "background")
        sample_means = np.bincount(sample, stated) / np.bincount(sample)
        rates = rates._replace(
            background=np.broadcast_to(sample_means[:, None], rates.efficiency.shape),
            background_error=np.zeros_like(sample_means),
        )
    request = request._replace(
        estimates_background=request.estimates_background and bool(is_control.any()),
        background_error=rates.background_error[sample],
    )
    if experiment.chase.any():
        rates = _reduce_to_sample_differences(rates, is_control)
    else:
        request = request._replace(
            allowed=(False, request.allowed[1]),
            forced=(False, request.forced[1]),
            efficiency_error=rates.efficiency_error[sample],
        )
    experiment = apply_measured_rates(experiment, rates, sample)
    background, efficiency = (
        float(values[experiment.labeled].mean())
        for values in (experiment.background, experiment.efficiency)
    )
    return experiment, Corrections(background, efficiency, request)


def _reduce_to_sample_differences(
    rates: MeasuredLabelRates, is_control: Bool[np.ndarray, " samples"]
) -> MeasuredLabelRates:
    """Keep only how the efficiency differs between samples, relative to the best of them.

    The start of a chase measures each gene's efficiency directly, and its controls the background.
    """
    gain = np.median(rates.efficiency - rates.background, axis=1, keepdims=True)
    background = rates.background
    if is_control.any():
        background = np.broadcast_to(background[is_control].mean(axis=0), background.shape)
    gain *= (1 - np.median(background)) / gain[~is_control].max()
    return rates._replace(background=background, efficiency=background + gain)


def apply_corrections(
    experiment: Experiment, adata: ad.AnnData, background: Setting, efficiency: Setting
) -> Experiment:
    old_rate = _read_probabilities(adata, background, "background")
    new_rate = _read_probabilities(adata, efficiency, "efficiency")
    if not ((old_rate < new_rate) & (new_rate <= 1)).all():
        raise InputError(
            "Expected 0 <= background < efficiency <= 1; the background is up to "
            f"{old_rate.max():.3g}, and the efficiency from {new_rate.min():.3g} to "
            f"{new_rate.max():.3g}."
        )
    if old_rate.any() and not experiment.layout.total:
        raise InputError("Expected total counts, since the background is a fraction of them.")
    return replace(experiment, background=old_rate, efficiency=new_rate)


def apply_measured_rates(
    experiment: Experiment, rates: MeasuredLabelRates, sample: Int[np.ndarray, " cells"]
) -> Experiment:
    """Factor each sample's rates into those of its median gene, and a row of `GeneFactors`."""
    gain = (rates.efficiency - rates.background).clip(1e-3)
    typical_background = np.median(rates.background, axis=1, keepdims=True)
    typical_gain = np.median(gain, axis=1, keepdims=True)
    background = typical_background[sample, 0]
    relative = 1 if rates.relative_efficiency is None else rates.relative_efficiency
    return replace(
        experiment,
        background=background,
        efficiency=(background + relative * typical_gain[sample, 0]).clip(max=1),
        gene_factors=GeneFactors(
            rates.background / typical_background.clip(1e-12), gain / typical_gain, sample
        ),
    )


def _remove_background_from_detection(
    experiment: Experiment, labeled: PerCell, total: PerCell
) -> Experiment:
    """dynast's rate is all labeled reads over the new ones, so it counts the background as new."""
    background = experiment.background
    signal_fraction = (1 - background * total / labeled.clip(1)).clip(_MIN_SIGNAL_FRACTION)
    efficiency = background + experiment.efficiency * signal_fraction
    return replace(experiment, efficiency=efficiency.clip(max=1))


def _read_probabilities(adata: ad.AnnData, setting: Setting, option: str) -> PerCell:
    if not (isinstance(setting, str) and setting.endswith("_TC_alpha")):
        return read_per_cell(adata, setting, option)
    # dynast's rates are noisy enough to exceed 1, and are missing in cells with few reads.
    rate = convert_to_floats(get_obs_column(adata, setting, option))
    is_known = rate > 0
    return np.where(is_known, rate, np.median(rate[is_known]) if is_known.any() else 1).clip(max=1)


def _parse_hours(setting: Setting | None, option: str) -> float | None:
    if _is_unspecified(setting):
        return None
    (time,) = parse_times([setting])
    if time is None or time.number < 0:
        raise InputError(
            f"Expected {option} to be hours, a time such as '45 min', or {ESTIMATE!r}; got "
            f"{setting!r}."
        )
    return time.to_hours()


def _is_unspecified(setting: object) -> bool:
    return setting is None or (isinstance(setting, str) and setting == ESTIMATE)


def _replace_unspecified(setting: Any, default: float | None) -> Any:
    return default if _is_unspecified(setting) else setting


def _estimate_background(
    experiment: Experiment,
    is_control: Bool[np.ndarray, " cells"],
    totals: CellTotals,
    is_required: bool,
) -> float:
    """The labeled fraction of all counts of the controls."""
    labeled, total = totals
    if is_required and not is_control.any():
        raise InputError(
            "Expected unlabeled controls to estimate the background; there are none. Give them "
            "the duration 'no4sU', or give background= as a number."
        )
    if not (experiment.labeled.any() and labeled[is_control].any()):
        return 0.0
    if total is None:
        raise InputError(
            "The unlabeled controls have labeled counts, and correcting for that background "
            "needs total counts. Name them with layers=, or ignore it with background=0."
        )
    background = float(labeled[is_control].sum() / total[is_control].sum())
    # Late in a chase little label is left, so the comparison is with its start.
    cells = experiment.labeled & (experiment.chase == experiment.chase[experiment.labeled].min())
    labeled_fraction = labeled[cells].sum() / max(total[cells].sum(), 1)
    if 2 * background > labeled_fraction:
        raise LabeledControlsError(
            f"Expected cells of duration 0 to be unlabeled controls, but {background:.1%} of their "
            f"counts are labeled, against {labeled_fraction:.1%} in the others. Check that "
            "duration= is the labeling time; the sampling time goes in time=. If the label was "
            "washed out, use method='chase'. If that is the background, pass "
            f"background={background:.4f}."
        )
    return background
