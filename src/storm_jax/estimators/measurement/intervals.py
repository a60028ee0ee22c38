"""The measurement model's uncertainty in the interval of any rate.

A `LogRate` carries its derivatives in the sums and in the labeling. Every parameter of the
measurement model acts on one of those, so no estimator needs to know the model.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri, stdtrit

from storm_jax.data.sums import NEW, TOTAL, Sums
from storm_jax.estimators.core.base import GroupFit
from storm_jax.estimators.core.study import Study
from storm_jax.estimators.measurement.model import MeasurementModel, SharedParameters
from storm_jax.estimators.uncertainty import LogRate, PerGene

Shifts: TypeAlias = Float[np.ndarray, "genes draws"]
Margins: TypeAlias = Float[np.ndarray, "2 genes"]
"""The distances in logs from an estimate to its lower and its upper limit."""

_PRIOR_DEGREES_OF_FREEDOM = 4
_EXPONENTS = np.geomspace(1e-3, 20, 200)


class _Sensitivity(NamedTuple):
    """The derivatives of a log rate in the corrections of the counts."""

    elasticity: PerGene
    """In the log of all new counts."""
    by_stratum: Float[np.ndarray, "genes strata"]
    """In the log of one stratum's new counts."""
    by_background: PerGene
    by_dropout: PerGene

    @classmethod
    def from_rate(cls, study: Study, sums: Sums, rate: LogRate) -> "_Sensitivity":
        elasticity = -rate.by_labeling[:, 0] * study.design.labeling.efficiency
        if rate.influence.shape != sums.values.shape:  # A trajectory has strata of its own.
            zeros = np.zeros_like(elasticity)
            return cls(elasticity, np.zeros(sums.new.shape[:2]), zeros, zeros)
        by_new, by_total = rate.influence[:, :, NEW], rate.influence[:, :, TOTAL]
        by_stratum = (by_new * sums.new).sum(axis=2)
        by_background = -(by_new * (sums.total - sums.new)).sum(axis=(1, 2))
        by_dropout = by_stratum.sum(axis=1) + (by_total * sums.new).sum(axis=(1, 2))
        return cls(elasticity, by_stratum, by_background, by_dropout)


def compute_shared_shifts(
    measurement: MeasurementModel,
    study: Study,
    fit: GroupFit,
    rate: LogRate,
    genes: Int[np.ndarray, " genes"] | slice = slice(None),
) -> Shifts:
    """The change of each gene's log `rate` under each posterior draw of the shared parameters."""
    sensitivity = _Sensitivity(
        *(x[genes] for x in _Sensitivity.from_rate(study, fit.group.sums, rate))
    )
    change = SharedParameters(*map(np.subtract, measurement.draws, measurement.estimate))
    weights = _compute_sample_weights(measurement, study, fit)
    stratum_loss = weights @ change.loss.T
    is_labeled = weights.any(axis=1) & (study.design.began > study.design.ended)
    mean_loss = stratum_loss[is_labeled].mean(axis=0) if is_labeled.any() else 0 * change.lag

    loss = np.tile(mean_loss, (len(sensitivity.elasticity), 1))
    if (slope := measurement.genes.efficiency_slope) is not None:
        loss -= slope[study.experiment.columns[genes]] @ np.column_stack(change).T
    shifts = sensitivity.elasticity[:, None] * loss
    shifts += sensitivity.by_stratum @ ((stratum_loss - mean_loss) * is_labeled[:, None])
    shifts += np.outer(sensitivity.by_background, change.background)
    shifts += np.outer(sensitivity.by_dropout, change.dropout)
    shifts = _saturate(shifts, sensitivity.elasticity[:, None])

    # A rate is inversely proportional to the duration less the lag.
    by_lag = rate.by_labeling[genes, 1:]
    shifts -= np.sign(by_lag) * np.log1p(-(np.abs(by_lag) * change.lag).clip(max=0.9))
    if change.washout_delay.any():
        chase = (weights @ measurement.counts.chase)[:, None]
        delay = np.minimum(chase, measurement.draws.washout_delay)
        delay -= np.minimum(chase, measurement.estimate.washout_delay)
        shifts -= np.exp(fit.rates["gamma"].value[genes, None]) * (sensitivity.by_stratum @ delay)
    return shifts


def compute_shared_margins(shifts: Shifts) -> Margins:
    lower, upper = np.quantile(shifts, [0.025, 0.975], axis=1)
    return np.stack([-lower, upper]).clip(0)


def compute_gene_margins(
    measurement: MeasurementModel, study: Study, fit: GroupFit, rate: LogRate
) -> Margins:
    """From the errors of each gene's own background and efficiency."""
    sensitivity = _Sensitivity.from_rate(study, fit.group.sums, rate)
    genes, columns = measurement.genes, study.experiment.columns
    efficiency_variance = genes.efficiency_variance[columns]
    if calibration := study.experiment.calibration:
        efficiency_variance = efficiency_variance + calibration.variance[columns]
    variance = sensitivity.elasticity**2 * efficiency_variance
    variance += sensitivity.by_background**2 * genes.background_variance[columns]
    margin = ndtri(0.975) * np.sqrt(variance)
    return np.abs(_saturate(np.stack([-margin, margin]), sensitivity.elasticity))


def compute_sampling_variance(
    measurement: MeasurementModel, study: Study, fit: GroupFit, rate: LogRate
) -> PerGene:
    """The rate's variance, raised to that of binomial counts with the noise between samples.

    The sandwich misses that noise in cells, and estimates it poorly from a few bulk samples. All
    genes measure it together, so the result is scaled to give a normal interval.
    """
    sums = fit.group.sums
    if rate.influence.shape != sums.values.shape or not measurement.sample_noise:
        return rate.variance
    by_new = rate.influence[:, :, NEW]
    binomial = (sums.new * (1 - sums.new / sums.total.clip(1e-9))).clip(0)
    inverse_sample_count = (_compute_sample_weights(measurement, study, fit) ** 2).sum(axis=1)
    noise = measurement.sample_noise**2 * (by_new * binomial).sum(axis=2) ** 2
    variance = (by_new**2 * binomial).sum(axis=(1, 2)) + noise @ inverse_sample_count
    dof, excess = fit.group.dof, (rate.variance - variance).clip(0)
    if not study.experiment.time.any():  # The variance of a time course is more than the sandwich.
        excess *= dof / (dof + _PRIOR_DEGREES_OF_FREEDOM)
    return (variance + excess) * (ndtri(0.975) / stdtrit(dof, 0.975)) ** 2


def _compute_sample_weights(
    measurement: MeasurementModel, study: Study, fit: GroupFit
) -> Float[np.ndarray, "strata samples"]:
    """Each sample's fraction of each stratum of the group."""
    sample, level = measurement.counts.sample_index, study.strata.level
    cells = fit.group.cells & (sample >= 0)
    weights = np.zeros((len(study.design.began), len(measurement.counts.pulse)))
    np.add.at(weights, (level[cells], sample[cells]), study.experiment.size_factor[cells])
    if not cells.any():  # The group is in no population, and has the mean efficiency.
        weights[np.unique(level[fit.group.cells])] = measurement.sample_weights
    return weights / weights.sum(axis=1, keepdims=True).clip(1e-300)


def _saturate(shift: np.ndarray, elasticity: np.ndarray) -> np.ndarray:
    """Turn a first-order shift into that of `-log(1 - fraction)` at the same elasticity.

    A labeled fraction that approaches the efficiency has a decay rate that grows without bound.
    """
    exponent = np.interp(elasticity, np.expm1(_EXPONENTS) / _EXPONENTS, _EXPONENTS)
    log_change = (shift / np.maximum(elasticity, 1)).clip(-20, 20)
    survival = np.exp(-exponent) + np.expm1(-exponent) * np.expm1(log_change)
    return np.log(-np.log(survival.clip(1e-300, 1 - 1e-15)) / exponent)
