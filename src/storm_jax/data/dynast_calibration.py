"""Impute the entries that dynast skipped, from their raw counts.

dynast estimates only entries with many reads. Those are a gene's most active cells, so alone they
would bias any gene that changes. They do measure the ratio of estimated to raw labeled counts.
"""

import operator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from _storm_common.matrices import apply_elementwise, indicate_positive
from storm_jax.data.experiment import Cells, DynastCalibration, Experiment

_MIN_GENE_COUNT = 20
_MIN_FRACTION_RANGE = 0.1
"""Of the genes' new fractions, for their regression to determine an intercept."""
_GAIN_VARIANCE_GUESS = 0.01
"""Weights the genes in the estimate of the variance of the log gain between genes."""


def calibrate_raw_counts(experiment: Experiment) -> Experiment:
    estimated_new, raw_new, estimated_total, total = experiment.merge_channels().sum_blocks(
        _sum_estimated_entries, description="Calibrating raw labels"
    )
    background = _estimate_background(estimated_new, raw_new, estimated_total)
    signal = raw_new - background * estimated_total
    pooled_gain = estimated_new.sum() / signal.sum() if signal.sum() > 0 else 1.0

    # Each gene's log gain is shrunk to the pooled one, by empirical Bayes.
    is_measured = (estimated_new > 0) & (signal > 0)
    deviation, noise = np.zeros_like(raw_new), np.full_like(raw_new, 1e12)
    deviation[is_measured] = np.log(estimated_new[is_measured] / signal[is_measured] / pooled_gain)
    noise[is_measured] = max(pooled_gain - 1, 1e-6) / estimated_new[is_measured]
    excess = np.average(deviation**2 - noise, weights=(noise + _GAIN_VARIANCE_GUESS) ** -2)
    prior_variance = max(0.0, excess)
    shrinkage = prior_variance / (prior_variance + noise)

    skipped_fraction = 1 - estimated_total / total.clip(1e-9)
    variance = skipped_fraction**2 * (shrinkage * noise + 1 / (1 / noise).sum().clip(1))
    gain = pooled_gain * np.exp(shrinkage * deviation)
    return replace(experiment, calibration=DynastCalibration(background, gain, variance))


def _estimate_background(
    estimated_new: Float[np.ndarray, " genes"],
    raw_new: Float[np.ndarray, " genes"],
    total: Float[np.ndarray, " genes"],
) -> float:
    """The intercept of the raw labeled fractions on the estimated ones."""
    genes = estimated_new > 0
    estimated_fraction, raw_fraction = (x[genes] / total[genes] for x in (estimated_new, raw_new))
    if genes.sum() < _MIN_GENE_COUNT or np.ptp(estimated_fraction) <= _MIN_FRACTION_RANGE:
        return 0.0
    _, intercept = np.polyfit(estimated_fraction, raw_fraction, 1, w=np.sqrt(total[genes]))
    return max(0.0, float(intercept))


def _sum_estimated_entries(cells: Cells) -> Float[np.ndarray, "4 genes"]:
    """Estimated new, raw new and total counts of the estimated entries, and all total counts."""
    (new,), (total,) = cells.raw_new, cells.raw_total
    (estimated_new,), (estimated_total,) = cells.estimates
    is_estimated = indicate_positive(estimated_total)
    masked = [apply_elementwise(operator.mul, block, is_estimated) for block in (new, total)]
    return np.array([block.sum(axis=0) for block in (estimated_new, *masked, total)])
