"""Test whether two groups differ in burst size, in burst frequency or in both."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri, stdtr, stdtrit

from _storm_common.statistics import compute_q_values, moderate_variances
from storm_jax.estimators.bursts import (
    SIGNIFICANCE_LEVEL,
    Assumptions,
    BurstData,
    BurstEstimate,
    estimate_bursts,
    estimate_group_gamma,
)
from storm_jax.estimators.uncertainty import PerGene

_QUANTITIES = ("size", "frequency", "alpha")
_MIN_SHIFT_GENE_COUNT = 20
_MODAL_FRACTION = 0.25

PerQuantity = Float[np.ndarray, "quantities genes"]


class BurstGroup(NamedTuple):
    pooled: BurstData
    replicates: list[BurstData]
    """Empty if the cells count as independent."""


class _Contrast(NamedTuple):
    log_ratio: PerGene
    variance: PerGene
    degrees_of_freedom: float = np.inf


def compare_burst_groups(
    groups: tuple[BurstGroup, BurstGroup],
    all_cells: BurstData,
    assumptions: Assumptions,
    removes_shift: bool,
) -> tuple[dict[str, np.ndarray], float]:
    """Return the columns of the first group against the second, and the log shift removed.

    Size factors from total counts move with the genes that change. That shifts the size and alpha
    of all genes alike, but not their frequency; `removes_shift` takes the shift out.
    """
    estimates = [estimate_bursts(group.pooled, assumptions) for group in groups]
    has_counts = (estimates[0].alpha > 0) & (estimates[1].alpha > 0)
    is_bursty = np.fmin(estimates[0].q_value, estimates[1].q_value) < SIGNIFICANCE_LEVEL
    is_tested = np.stack([has_counts & is_bursty, has_counts & is_bursty, has_counts])
    variances = [_get_log_variances(estimate) for estimate in estimates]
    log_ratios = _get_log_values(estimates[0]) - _get_log_values(estimates[1])
    decay_effects = _compute_decay_effects(groups, all_cells, assumptions, log_ratios)
    if groups[0].replicates:
        contrasts = _contrast_replicates(groups, assumptions, variances, is_tested)
    else:
        contrasts = list(map(_Contrast, log_ratios, variances[0] + variances[1]))
    shift = _estimate_mode(contrasts[-1].log_ratio[has_counts]) if removes_shift else 0.0

    columns: dict[str, np.ndarray] = {}
    for index, (name, contrast) in enumerate(zip(_QUANTITIES, contrasts, strict=True)):
        log_ratio = contrast.log_ratio - (0 if name == "frequency" else shift)
        log_ratio = np.where(is_tested[index], log_ratio, np.nan)
        error = np.sqrt(contrast.variance + decay_effects[index] ** 2)
        half_width = error * stdtrit(contrast.degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)
        p_value = 2 * stdtr(contrast.degrees_of_freedom, -np.abs(log_ratio) / error)
        columns |= {
            f"log2_{name}_ratio": log_ratio / np.log(2),
            f"log2_{name}_ratio_low": (log_ratio - half_width) / np.log(2),
            f"log2_{name}_ratio_high": (log_ratio + half_width) / np.log(2),
            f"p_{name}": p_value,
            f"q_{name}": compute_q_values(p_value),
        }
    size, frequency, alpha = (columns[f"q_{name}"] < SIGNIFICANCE_LEVEL for name in _QUANTITIES)
    columns["change"] = np.select(
        [size & frequency, size, frequency, alpha],
        ["both", "size", "frequency", "undetermined"],
        "none",
    )
    columns["status"] = np.select([~has_counts, is_bursty], ["no_counts", "ok"], "poisson")
    return columns, shift


def _get_log_values(estimate: BurstEstimate) -> PerQuantity:
    alpha = np.where(estimate.alpha > 0, estimate.alpha, np.nan)
    return np.log([estimate.size, alpha / estimate.size, alpha])


def _get_log_variances(estimate: BurstEstimate) -> PerQuantity:
    errors = np.array([estimate.size_error, estimate.frequency_error]) / estimate.size
    return np.vstack([errors, estimate.log_alpha_error]) ** 2


def _compute_decay_effects(
    groups: tuple[BurstGroup, BurstGroup],
    all_cells: BurstData,
    assumptions: Assumptions,
    log_ratios: PerQuantity,
) -> PerQuantity:
    """Return how far the log ratios move if the groups' new fractions differ because of decay."""
    if not assumptions.has_old:
        return np.zeros_like(log_ratios)
    log_values = []
    for group in groups:
        gamma = estimate_group_gamma(group.pooled, all_cells, assumptions.gamma)
        estimate = estimate_bursts(group.pooled, assumptions._replace(gamma=gamma))
        log_values.append(_get_log_values(estimate))
    return log_values[0] - log_values[1] - log_ratios


def _contrast_replicates(
    groups: tuple[BurstGroup, BurstGroup],
    assumptions: Assumptions,
    pooled_variances: list[PerQuantity],
    is_tested: np.ndarray,
) -> list[_Contrast]:
    log_values, sampling_variances = [], []
    for group, variance in zip(groups, pooled_variances, strict=True):
        estimates = [estimate_bursts(replicate, assumptions) for replicate in group.replicates]
        log_values.append(np.stack(list(map(_get_log_values, estimates)), axis=-1))
        cell_counts = np.array([replicate.cell_count.sum() for replicate in group.replicates])
        sampling_variances.append(variance[..., None] * cell_counts.sum() / cell_counts)
    return [
        _fit_random_effects(
            [values[index] for values in log_values],
            [variance[index] + 1e-12 for variance in sampling_variances],
            is_tested[index],
        )
        for index in range(len(_QUANTITIES))
    ]


def _fit_random_effects(
    values: list[np.ndarray], sampling_variances: list[np.ndarray], is_tested: np.ndarray
) -> _Contrast:
    """Contrast two arrays of genes by replicates, with a moderated between-replicate variance."""
    degrees = sum(group.shape[1] - 1 for group in values)

    def fit_means(between_variance: float) -> tuple[PerGene, PerGene, PerGene]:
        means = []
        variance, chi_square = np.zeros((2, len(is_tested)))
        for group, sampling_variance in zip(values, sampling_variances, strict=True):
            weight = 1 / (sampling_variance + between_variance)
            means.append((weight * group).sum(axis=1) / weight.sum(axis=1))
            variance += 1 / weight.sum(axis=1)
            chi_square += (weight * (group - means[-1][:, None]) ** 2).sum(axis=1)
        return means[0] - means[1], variance, np.where(is_tested, chi_square, np.nan)

    # The shared variance is the least that brings the median chi-square down to its expectation.
    for between_variance in (0.0, *np.geomspace(1e-5, 10, 60)):
        log_ratio, variance, chi_square = fit_means(between_variance)
        finite = chi_square[np.isfinite(chi_square)]
        if not len(finite) or np.median(finite) <= chdtri(degrees, 0.5):
            break
    dispersion, total_degrees = moderate_variances(chi_square / degrees, float(degrees))
    return _Contrast(log_ratio, variance * dispersion.clip(1), total_degrees)


def _estimate_mode(values: np.ndarray) -> float:
    """Find the densest quarter of the values, and return the median of those around it."""
    values = np.sort(values[np.isfinite(values)])
    if len(values) < _MIN_SHIFT_GENE_COUNT:
        return 0.0
    span = int(_MODAL_FRACTION * len(values))
    start = np.argmin(values[span:] - values[:-span])
    low, high = values[start], values[start + span]
    margin = high - low
    return float(np.median(values[(values >= low - margin) & (values <= high + margin)]))
