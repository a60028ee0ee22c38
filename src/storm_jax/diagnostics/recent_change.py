"""The decay rate of a group whose transcription may have changed shortly before labeling.

Without harvest times, a gene's RNA level at the start of labeling is unknown. After a step in
transcription it lies between the group's own level, which a steady-state fit assumes, and the
reference's level. These two extremes bound the decay rate.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from storm_jax.data.experiment import Experiment, PerCell
from storm_jax.data.strata import Design, Strata
from storm_jax.data.sums import EXPOSURE, TOTAL, Sums, compute_sample_sums, pool_sums
from storm_jax.diagnostics.replicates import PSEUDOCOUNT, Influence
from storm_jax.diagnostics.shared_shift import fit_robust_regression, select_precise_genes
from storm_jax.estimators.core.base import GroupFit
from storm_jax.estimators.core.study import Grouping
from storm_jax.estimators.uncertainty import PerGene, compute_sandwich_variance
from storm_jax.models.kinetics import RATE_BOUNDS
from storm_jax.models.poisson import clip_to_positive

_MIN_Z_SCORE = 2.0


class LevelRatio(NamedTuple):
    """The log ratio of a group's total RNA to the reference's."""

    value: PerGene
    variance: PerGene
    """From Poisson noise alone."""
    scale: float
    """The log ratio of the groups' size factor errors, which is subtracted from `value`."""
    scale_variance: float
    ambiguous_gain: float
    """The median of `value` if it is positive and rests on `scale`; otherwise 0.

    Extra decay that is the same for all genes depletes the stable genes most, and so mimics a gain
    of RNA. Nothing but a fall of transcription mimics a loss.
    """


def estimate_level_ratio(
    sums: Sums, reference: Sums, has_absolute_scale: bool, adjustment: PerGene | float = 0.0
) -> LevelRatio:
    """Unless the size factors are absolute, they are corrected by the most stable genes.

    RNA that never decays is unaffected by any recent change. Its log ratio is extrapolated from
    the third of the genes with the lowest labeled fraction.
    """
    total = np.array([part.total.sum(axis=(1, 2)) for part in (sums, reference)]) + PSEUDOCOUNT
    exposure = np.array([part.exposure[..., 0].sum(axis=1) for part in (sums, reference)])
    exposure = clip_to_positive(exposure)
    value = np.subtract(*np.log(total / exposure)) + adjustment
    variance = (exposure.sum(axis=0) / total.sum(axis=0) / exposure).sum(axis=0)
    genes = select_precise_genes(variance, total.min(axis=0) > PSEUDOCOUNT)
    if has_absolute_scale or len(genes) == 0:
        return LevelRatio(value, variance, 0.0, 0.0, 0.0)

    new = sums.new[genes].sum(axis=(1, 2)) + reference.new[genes].sum(axis=(1, 2))
    fraction = new / total[:, genes].sum(axis=0)
    is_stable = fraction <= np.quantile(fraction, 1 / 3)
    basis = np.vander(fraction[is_stable], 2, increasing=True)
    fit = fit_robust_regression(basis, value[genes[is_stable]], variance[genes[is_stable]])
    scale, scale_variance = float(fit.coefficients[0]), float(fit.covariance[0, 0])
    gain = max(0.0, float(np.median(value[genes])) - scale)
    return LevelRatio(value - scale, variance, scale, scale_variance, gain)


def rescale_size_factors(experiment: Experiment, grouping: Grouping) -> PerCell:
    """Put each harvest of each group on the reference's scale, as its most stable genes show.

    A time course reads decay from the loss of old RNA, which relative size factors distort if a
    treatment changes the amount of RNA in a cell.
    """
    cells = (grouping.group >= 0) & (experiment.size_factor > 0)
    sample = np.full(len(cells), -1)
    keys, sample[cells] = np.unique(
        np.column_stack([grouping.group, experiment.time])[cells], axis=0, return_inverse=True
    )
    # One stratum suffices, because only sums over durations are needed.
    strata = Strata(Design(*np.zeros((3, 1))), np.where(cells, 0, -1))
    sums = compute_sample_sums(experiment, strata, sample)
    is_reference, factors = keys[:, 0] == grouping.reference, np.ones(len(keys) + 1)
    for index in np.flatnonzero(~is_reference & is_reference.any()):
        is_match = is_reference & (keys[:, 1] == keys[index, 1])
        matches = np.flatnonzero(is_match if is_match.any() else is_reference)
        level = estimate_level_ratio(sums[index], pool_sums(sums[x] for x in matches), False)
        if level.scale**2 > _MIN_Z_SCORE**2 * level.scale_variance:
            factors[index] = np.exp(level.scale)
    return experiment.size_factor * factors[sample]


def compute_level_influence(sums: Sums) -> Influence:
    """Return the derivatives of the log of total RNA per unit of exposure."""
    total = sums.total.sum(axis=(1, 2))
    exposure = clip_to_positive(sums.exposure[..., 0].sum(axis=1))
    influence = np.zeros_like(sums.values)
    influence[:, :, TOTAL] = 1 / (total + PSEUDOCOUNT)[:, None, None]
    influence[:, :, EXPOSURE, 0] = -(total / (total + PSEUDOCOUNT) / exposure)[:, None]
    return influence


def compute_gamma_sensitivity(design: Design, sums: Sums, gamma: PerGene) -> PerGene:
    """Return the derivative of gamma in the log of the level at the start of labeling."""
    hours = design.since_label
    weight = sums.exposure[..., 0] * hours / np.expm1((gamma[:, None] * hours).clip(1e-9, 30))
    return weight.sum(axis=1) / clip_to_positive((weight * hours).sum(axis=1))


def widen_rate_intervals(
    columns: dict[str, np.ndarray],
    design: Design,
    fit: GroupFit,
    reference: GroupFit,
    has_absolute_scale: bool,
) -> dict[str, Float[np.ndarray, " genes"]]:
    """Return the interval ends in `columns`, extended to allow for a recent change.

    Genes whose level and gamma both agree with the reference's keep their intervals.
    """
    sums, reference_sums = fit.group.sums, reference.group.sums
    level = estimate_level_ratio(sums, reference_sums, has_absolute_scale)
    cell_variance = sum(
        compute_sandwich_variance(compute_level_influence(part), part)
        for part in (sums, reference_sums)
    )
    level_error = np.sqrt(np.maximum(level.variance, cell_variance) + level.scale_variance)
    rate, reference_rate = fit.rates["gamma"], reference.rates["gamma"]
    gamma_error = np.sqrt(rate.variance + reference_rate.variance)
    has_changed = np.abs(level.value) > _MIN_Z_SCORE * level_error
    has_changed |= np.abs(rate.value - reference_rate.value) > _MIN_Z_SCORE * gamma_error

    gamma = np.exp(rate.value)
    relative_slope = has_changed * compute_gamma_sensitivity(design, sums, gamma) / gamma
    decrease = relative_slope * (-level.value - 1.96 * level_error).clip(max=0)
    increase = relative_slope * (level.ambiguous_gain - level.value + 1.96 * level_error).clip(0)
    widened = {}
    for name in columns.keys() & {"gamma", "gamma_s"}:
        low, high = columns[f"{name}_low"], columns[f"{name}_high"]
        widened[f"{name}_low"] = (low + decrease * columns[name]).clip(low.clip(max=RATE_BOUNDS[0]))
        widened[f"{name}_high"] = (high + increase * columns[name]).clip(max=RATE_BOUNDS[1])
    return widened
