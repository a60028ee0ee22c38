"""Each sample's efficiency, and the half-life that it implies on its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from storm_jax.data.batches import MAX_EFFICIENCY_RATIO, sum_counts_by_index
from storm_jax.data.experiment import Experiment
from storm_jax.data.label_validation import compute_implied_half_life
from storm_jax.estimators.measurement.counts import BySample, sum_raw_counts
from storm_jax.estimators.measurement.model import MeasurementModel

_MIN_MEDIAN_TOTAL = 100
_MIN_GENE_COUNT = 20
_MAX_HALF_LIFE_RATIO = 1.5
_MIN_Z_SCORE = 2.0
_MIN_CHASE_FRACTION = 0.05
"""Below this new fraction, the samples of a chase time differ mostly in their background."""


class SampleCheck(NamedTuple):
    half_life_uncorrected: BySample
    half_life: BySample
    efficiency: BySample
    disagrees: Bool[np.ndarray, " samples"]


def check_samples(
    experiment: Experiment, measurement: MeasurementModel, sample: Int[np.ndarray, " cells"]
) -> SampleCheck:
    """Each `sample` has one labeling window, and -1 is left out. `experiment` is as stated."""
    cells, sample_count = sample >= 0, sample.max() + 1
    _, first_cell = np.unique(sample[cells], return_index=True)
    pulse, chase = (x[cells][first_cell] for x in (experiment.duration, experiment.chase))
    loss, loss_draws = _average_losses(experiment, measurement, sample)
    is_measured = np.isfinite(loss)
    # Labeling can fail but not exceed itself, so of two samples the better is the reference.
    reference = np.flatnonzero(is_measured)[np.argsort(loss[is_measured])][
        (is_measured.sum() - 1) // 2
    ]

    estimate = measurement.estimate
    # An efficiency far from the typical one is left uncorrected, so that it shows in the half-life.
    is_typical = np.abs(estimate.loss - loss[reference]) < -np.log(MAX_EFFICIENCY_RATIO)
    typical = estimate._replace(loss=np.where(is_typical, estimate.loss, loss[reference]))
    corrected = replace(measurement, estimate=typical).apply(experiment)
    raw_fraction = _compute_fractions(*sum_raw_counts(experiment, sample))
    fraction = _compute_fractions(*sum_counts_by_index(corrected, sample, sample_count))
    half_life = _compute_half_lives(fraction, pulse - estimate.lag, chase, estimate.washout_delay)

    # Late in a chase, RNA that decays in two phases would look like a sample that disagrees.
    in_pulse = np.isfinite(pulse) & (chase == 0) & ~np.isnan(half_life)
    disagrees = ~is_measured | (in_pulse & np.isinf(half_life))
    if (compared := in_pulse & ~disagrees).any():
        log_ratio = np.log(
            half_life[compared] / np.quantile(half_life[compared], 0.5, method="lower")
        )
        disagrees[compared] = np.abs(log_ratio) > np.log(_MAX_HALF_LIFE_RATIO)
    is_labeled = np.ma.median(fraction, axis=1).filled(0) > _MIN_CHASE_FRACTION
    has_label = (chase == 0) | np.isin(chase, chase[is_labeled])
    disagrees |= has_label & _find_low_efficiencies(loss, loss_draws, chase)

    efficiency = np.bincount(sample[cells], measurement.apply(experiment).efficiency[cells])
    efficiency = np.where(is_measured, efficiency / np.bincount(sample[cells]), np.nan)
    uncorrected = _compute_half_lives(raw_fraction, pulse, chase, 0)
    return SampleCheck(uncorrected, half_life, efficiency, disagrees)


def _average_losses(
    experiment: Experiment, measurement: MeasurementModel, sample: Int[np.ndarray, " cells"]
) -> tuple[BySample, Float[np.ndarray, "samples draws"]]:
    """The estimate and its draws. NaN for a sample with no cell in the measurement model."""
    index = measurement.counts.sample_index
    cells = (sample >= 0) & (index >= 0)
    weights = np.zeros((sample.max() + 1, len(measurement.counts.pulse)))
    np.add.at(weights, (sample[cells], index[cells]), experiment.size_factor[cells])
    total = weights.sum(axis=1, keepdims=True)
    weights /= np.where(total > 0, total, np.nan)
    return weights @ measurement.estimate.loss, weights @ measurement.draws.loss.T


def _find_low_efficiencies(
    loss: BySample, draws: Float[np.ndarray, "samples draws"], chase: BySample
) -> Bool[np.ndarray, " samples"]:
    """The samples that label significantly less than the median one of their chase time."""
    is_low = np.zeros(len(loss), bool)
    for hours in np.unique(chase[np.isfinite(loss)]):
        samples = np.flatnonzero((chase == hours) & np.isfinite(loss))
        reference = samples[np.argsort(loss[samples])][(len(samples) - 1) // 2]
        min_difference = _MIN_Z_SCORE * (draws[samples] - draws[reference]).std(axis=1)
        min_difference = min_difference.clip(-np.log(MAX_EFFICIENCY_RATIO))
        is_low[samples] = loss[samples] - loss[reference] > min_difference
    return is_low


def _compute_fractions(
    new: Float[np.ndarray, "samples genes"], total: Float[np.ndarray, "samples genes"]
) -> np.ma.MaskedArray:
    """Of the well-covered genes, and masked where a sample has no counts."""
    median_total = np.median(total, axis=0)
    genes = median_total >= min(_MIN_MEDIAN_TOTAL, np.sort(median_total)[-_MIN_GENE_COUNT:][0])
    return np.ma.masked_invalid(new[:, genes] / np.where(total > 0, total, np.nan)[:, genes])


def _compute_half_lives(
    fraction: np.ma.MaskedArray, pulse: BySample, chase: BySample, washout_delay: float
) -> BySample:
    """Of the median gene. Infinite without label, and NaN where a sample cannot tell."""
    median = np.ma.median(fraction, axis=1).filled(np.nan)
    half_life = compute_implied_half_life(median, np.where(pulse > 0, pulse, np.nan))
    half_life = np.where(median > 0, half_life, np.inf)
    # The samples of a chase are compared with those at its start.
    for samples in (pulse == hours for hours in np.unique(pulse[(chase > 0) | np.isinf(pulse)])):
        start = chase[samples].min()
        initial = fraction[samples & (chase == start)].mean(axis=0)
        survival = np.ma.median(fraction[samples] / initial, axis=1).filled(np.nan)
        hours = chase[samples] - max(start, washout_delay)
        is_decayed = (hours > 0) & (survival > 0) & (survival < 1)
        half_life[samples] = compute_implied_half_life(
            1 - survival, np.where(is_decayed, hours, np.nan)
        )
    return half_life
