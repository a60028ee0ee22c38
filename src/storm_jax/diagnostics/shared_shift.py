"""Separate a difference in labeling from a change of decay that many genes share.

Both shift the apparent decay rates. A lower labeling efficiency shifts fast genes more than slow
genes, in a known pattern, and leaves total RNA unchanged. A real change has another pattern, or
changes total RNA. Each combination of these causes is a Gaussian linear model of the genes' log
ratios, and the labeling difference is averaged over the models by their posterior probabilities.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from storm_jax.diagnostics.replicates import MIN_GENE_COUNT, GeneMask
from storm_jax.estimators.uncertainty import PerGene

EFFICIENCY, UPTAKE = range(2)
"""The labeling effects: the log ratios of the efficiency and of the effective duration."""

_LABELING, _CONSTANT, _SHAPES, _LEVEL, _LOG_BIAS = slice(0, 2), 2, slice(3, 6), 6, 7
"""The predictors: the labeling effects, a constant, smooth functions of the labeled fraction, the
trend of total RNA, and the variance, to which the bias of the log of a count is proportional."""
_PREDICTOR_COUNT = 8

_LABELING_PRIOR_SD = np.array([0.35, 0.07])
_SHARED_CHANGE_PRIOR_SD = 1.0
_RELATIVE_SHAPE_PRIOR_SD = 0.1
"""How much a real change varies with half-life for unmodeled reasons, relative to its size."""
_CAUSE_PRIOR_PROBABILITY = 0.25
_MAX_STANDARD_ERROR = 0.35
_MAX_GENE_COUNT = 1000
_BIWEIGHT_THRESHOLD = 4.0
_MAD_TO_SD = 1.4826
_ROBUST_ITERATION_COUNT = 4


class LabelingDifference(NamedTuple):
    """The posterior of the labeling effects of a group, relative to the reference."""

    mean: Float[np.ndarray, "2"]
    covariance: Float[np.ndarray, "2 2"]

    def compute_variance(self, effects: Float[np.ndarray, "genes 2"]) -> PerGene:
        return np.vecdot(effects @ self.covariance, effects)


class GeneEvidence(NamedTuple):
    """What each gene shows of the changes that genes share."""

    log_ratio: PerGene
    """Of gamma."""
    variance: PerGene
    labeling_effects: Float[np.ndarray, "genes 2"]
    """The derivatives of `log_ratio` in the labeling effects."""
    labeled_fraction: PerGene
    log_level_ratio: PerGene
    level_variance: PerGene


def estimate_labeling_difference(
    evidence: GeneEvidence,
    is_testable: GeneMask,
    replicate_covariance: Float[np.ndarray, "2 2"],
    is_labeling_given: bool,
) -> LabelingDifference:
    """`replicate_covariance` is that of the labeling effects, as the replicates' scatter implies.

    If the user has given the labeling, the mean is zero, and what the replicates' scatter could
    explain remains as uncertainty.
    """
    indices = select_precise_genes(evidence.variance, is_testable)
    if len(indices) == 0:
        return LabelingDifference(np.zeros(2), replicate_covariance)
    # Large changes of single genes also move their labeled fractions, and would pass for a trend.
    center = fit_robust_regression(
        np.ones((len(indices), 1)), evidence.log_ratio[indices], evidence.variance[indices]
    )
    genes = GeneEvidence(*(values[indices[center.weights > 0]] for values in evidence))
    basis, weights = _build_predictors(genes)
    priors, log_priors = _build_hypotheses(
        replicate_covariance,
        shared_change=abs(float(np.median(genes.log_ratio))),
        level_change=float(basis[:, _LEVEL].std()),
        spurious_trend=_compute_spurious_trend(genes),
        is_labeling_given=is_labeling_given,
    )

    information, score = (basis.T * weights) @ basis, (weights * genes.log_ratio) @ basis
    system = np.eye(len(score)) + priors @ information
    covariances = np.linalg.solve(system, priors)
    means = covariances @ score
    probability = softmax(log_priors + (means @ score - np.linalg.slogdet(system)[1]) / 2)
    means, covariances = means[:, _LABELING], covariances[:, _LABELING, _LABELING]
    mean = np.zeros(2) if is_labeling_given else probability @ means
    errors = means - mean
    covariance = np.tensordot(probability, covariances + errors[:, :, None] * errors[:, None], 1)
    return LabelingDifference(mean, covariance)


def _build_predictors(genes: GeneEvidence) -> tuple[Float[np.ndarray, "genes 8"], PerGene]:
    """Return the predictors of the log ratios, and weights that exclude genes changing alone."""
    fraction = genes.labeled_fraction
    shapes = np.column_stack([fraction, fraction**2, genes.labeling_effects[:, EFFICIENCY]])
    shapes = (shapes - shapes.mean(axis=0)) / shapes.std(axis=0).clip(1e-3)
    basis = np.ones((len(fraction), _PREDICTOR_COUNT))
    basis[:, _LABELING], basis[:, _SHAPES] = genes.labeling_effects, shapes
    basis[:, _LOG_BIAS] = genes.variance

    # Level and gamma ratios share noise, so only the levels' trend across genes is a predictor.
    gamma_weights, level_weights = (
        fit_robust_regression(basis, values, variance).weights
        for values, variance in [
            (genes.log_ratio, genes.variance),
            (genes.log_level_ratio, genes.level_variance),
        ]
    )
    weights = (
        gamma_weights * level_weights / np.maximum(level_weights, np.median(level_weights) / 2)
    )
    roots = np.sqrt(weights)
    level_fit = np.linalg.lstsq(basis * roots[:, None], genes.log_level_ratio * roots, rcond=1e-6)
    basis[:, _LEVEL] = basis @ level_fit[0]
    return basis, weights


def _compute_spurious_trend(genes: GeneEvidence) -> float:
    """Return the trend that gene-specific changes induce, as half of each is in the pooled rate."""
    excess_variance = max(0.0, genes.log_ratio.var() - genes.variance.mean())
    log_gamma_sd = np.log(-np.log1p(-genes.labeled_fraction.clip(1e-6, 0.999))).std()
    return float(excess_variance / 2 / max(log_gamma_sd, 0.1))


def _build_hypotheses(
    replicate_covariance: Float[np.ndarray, "2 2"],
    shared_change: float,
    level_change: float,
    spurious_trend: float,
    is_labeling_given: bool,
) -> tuple[Float[np.ndarray, "hypotheses 8 8"], Float[np.ndarray, " hypotheses"]]:
    """Return the prior covariance of the coefficients, and the log prior, of each set of causes."""
    efficiency, uptake, uniform_decay, decay_with_level = cause_sds = np.zeros(
        (4, _PREDICTOR_COUNT)
    )
    if not is_labeling_given:
        efficiency[EFFICIENCY], uptake[UPTAKE] = _LABELING_PRIOR_SD
    uniform_decay[_CONSTANT] = _SHARED_CHANGE_PRIOR_SD
    uniform_decay[_SHAPES] = _RELATIVE_SHAPE_PRIOR_SD * shared_change
    decay_with_level[_LEVEL] = 1.0
    decay_with_level[_SHAPES] = _RELATIVE_SHAPE_PRIOR_SD * level_change
    decay_with_level[_CONSTANT] = level_change / 2  # The error of the levels' scale.

    is_active = np.array(list(product([0, 1], repeat=len(cause_sds))))
    priors = np.eye(_PREDICTOR_COUNT) * (is_active @ cause_sds**2)[:, None]
    priors[:, _LABELING, _LABELING] += replicate_covariance
    priors[:, _SHAPES, _SHAPES] += spurious_trend**2 * np.eye(3)
    priors[:, _LOG_BIAS, _LOG_BIAS] = 0.5**2
    log_odds = np.log(_CAUSE_PRIOR_PROBABILITY / (1 - _CAUSE_PRIOR_PROBABILITY))
    return priors, log_odds * is_active.sum(axis=1)


def compute_shared_error(shift: float, replicate_variance: float) -> float:
    """Return the expected square of the part of a shared `shift` that is replicate noise."""
    variances = replicate_variance + np.array([1e-12, _SHARED_CHANGE_PRIOR_SD**2])
    prior = np.array([1 - _CAUSE_PRIOR_PROBABILITY, _CAUSE_PRIOR_PROBABILITY])
    probability = softmax(np.log(prior) - (shift**2 / variances + np.log(variances)) / 2)
    return float(probability @ [shift**2, replicate_variance])


def select_precise_genes(variance: PerGene, is_usable: GeneMask) -> np.ndarray:
    """Return the indices of the genes that inform a shared parameter; none if they are too few."""
    indices = np.flatnonzero(is_usable & (variance <= _MAX_STANDARD_ERROR**2))
    if len(indices) < MIN_GENE_COUNT:
        return indices[:0]
    if len(indices) > _MAX_GENE_COUNT:
        indices = indices[np.argpartition(variance[indices], _MAX_GENE_COUNT)[:_MAX_GENE_COUNT]]
    return indices


class RobustFit(NamedTuple):
    coefficients: Float[np.ndarray, " predictors"]
    covariance: Float[np.ndarray, "predictors predictors"]
    weights: PerGene
    """The inverse variances, reduced for outliers."""


def fit_robust_regression(
    basis: Float[np.ndarray, "genes predictors"], response: PerGene, variance: PerGene
) -> RobustFit:
    """Fit by Tukey's biweight. Scatter beyond `variance` is added to every gene's variance."""
    residuals, median_variance = response - np.median(response), np.median(variance)
    ridge = 1e-9 * np.eye(basis.shape[1])
    for _ in range(_ROBUST_ITERATION_COUNT):
        scatter = (_MAD_TO_SD * np.median(np.abs(residuals))) ** 2
        total_variance = variance + max(0.0, scatter - median_variance)
        biweight = (1 - residuals**2 / (_BIWEIGHT_THRESHOLD**2 * total_variance)).clip(0) ** 2
        weights = biweight / total_variance
        information = (basis.T * weights) @ basis
        covariance = np.linalg.inv(information + information.trace() * ridge)
        coefficients = covariance @ ((weights * response) @ basis)
        residuals = response - basis @ coefficients
    return RobustFit(coefficients, covariance, weights)
