"""The variance model of every comparison: counting noise, and variation between replicates.

Any estimator's result is, to first order, a weighted mean of one pseudo-value for each sample.
A linear model of these pseudo-values removes covariates and pairing, and its residuals give each
gene a cluster-robust variance. That variance is moderated towards a trend across genes.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from _storm_common.statistics import moderate_variances
from storm_jax.data.sums import NEW, TOTAL, Sums
from storm_jax.estimators.core.study import Group
from storm_jax.estimators.uncertainty import PerGene, compute_sandwich_variance
from storm_jax.models.poisson import clip_to_positive

Influence: TypeAlias = Float[np.ndarray, "genes strata kinds channels"]
GeneMask: TypeAlias = Bool[np.ndarray, " genes"]

MIN_GENE_COUNT = 30
"""The minimum number of genes from which a parameter that genes share is estimated."""
PSEUDOCOUNT = 0.5
_MIN_COUNT_FOR_LOGS = 5.0
_MAX_VARIANCE_RATIO = 12.0  # Limits the influence of an outlying gene on the variance trend.
_TREND_ITERATION_COUNT = 4
_MEDIAN_CHI_SQUARE = 0.455  # With one degree of freedom.


class ConfoundedDesignError(ValueError):
    """The covariates determine the group, so their effects cannot be separated."""


class Samples(NamedTuple):
    """The annotations of the samples, indexed by the keys of `Group.replicates`.

    A sample is the part of a replicate that has one group and one value of every covariate.
    """

    replicate: Int[np.ndarray, " samples"] | None
    """Equal indices in two groups are paired. None if cells are the independent units."""
    covariates: Float[np.ndarray, "samples columns"]
    is_bulk: bool


class LinearStatistic(NamedTuple):
    """A difference between a group and the reference, and its derivatives in the groups' sums."""

    value: PerGene
    influence: Mapping[int, Influence]
    model_variance: PerGene | float = 0.0
    """The variance that does not come from sampling, such as that of an estimator's prior."""


class _Deviations(NamedTuple):
    """The samples of one group, each scaled up to the group's exposure."""

    counts: Float[np.ndarray, "samples genes strata 2 channels"]
    """The new and the old counts in excess of the sample's share of the group's."""
    shares: Float[np.ndarray, "samples genes strata"]


class SampleModel(NamedTuple):
    """The linear model of the pseudo-values of the samples, in the order of `groups`."""

    groups: Mapping[int, Group]
    deviations: Mapping[int, _Deviations]
    """Empty if every group is one sample."""
    reference: int
    is_bulk: bool
    contrast: Float[np.ndarray, " samples"]
    """Maps pseudo-values to the difference between the groups, adjusted for covariates."""
    residuals: Float[np.ndarray, "replicates samples"]
    """Maps pseudo-values to residuals whose sum of squares estimates the contrast's variance."""
    degrees_of_freedom: float
    """Of that sum of squares; 0 without replicates."""
    counting_factors: Mapping[int, float]
    """The factor by which the adjustment increases each group's counting variance."""

    def compute_adjustment(self, influence: Mapping[int, Influence]) -> PerGene | float:
        """Return the change of a statistic when covariates and pairing are accounted for."""
        if not self.deviations:
            return 0.0
        return self.contrast @ self.compute_pseudo_values(influence)

    def compute_pseudo_values(
        self, influence: Mapping[int, Influence]
    ) -> Float[np.ndarray, "samples genes"]:
        """Return the deviation from its group's estimate that each sample implies on its own."""
        parts = []
        for index, group in self.groups.items():
            counts, shares = self.deviations[index]
            values = influence.get(index, np.zeros_like(group.sums.values))
            slopes = _split_new_and_old(values, group.sums)[0]
            lack_of_fit = (values * group.sums.values).sum(axis=(2, 3))
            shifts = np.einsum("sgkic,gkic->sg", counts, slopes)
            shifts += np.einsum("sgk,gk->sg", shares, lack_of_fit)
            parts.append(-shifts if index == self.reference else shifts)
        return np.vstack(parts)


class SamplingError(NamedTuple):
    variance: PerGene
    degrees_of_freedom: float
    counting_variances: Mapping[int, PerGene]
    """The part of `variance` that the counting noise of each group contributes."""
    shared_covariance: Float[np.ndarray, "effects effects"]
    """Of the effects that all genes of a replicate share. `variance` excludes them."""


def build_sample_model(
    groups: Mapping[int, Group], reference: int, samples: Samples
) -> SampleModel:
    """`groups` are all those that the statistic depends on."""
    sample_index = np.concatenate([list(group.replicates) for group in groups.values()])
    group_index = np.repeat(list(groups), [len(group.replicates) for group in groups.values()])
    exposure = np.array(
        [
            sums.exposure.sum(axis=(0, 2))
            for group in groups.values()
            for sums in group.replicates.values()
        ]
    )
    weights = exposure.sum(axis=1)
    weights /= np.bincount(group_index, weights)[group_index]

    # Comparing samples only with others of the same strata keeps lack of fit out of the residuals.
    is_in_group = _encode_one_hot(group_index)
    blocks = _encode_one_hot(np.column_stack([group_index, exposure > 0]))
    if len(weights) - blocks.shape[1] < (len(weights) - len(groups)) / 2:
        blocks = is_in_group
    replicate = sample_index if samples.replicate is None else samples.replicate[sample_index]
    pairs = _encode_one_hot(replicate)
    is_paired = ((is_in_group.T @ pairs > 0).sum(axis=0) > 1) & (samples.replicate is not None)
    design = np.hstack([blocks, pairs[:, is_paired], samples.covariates[sample_index]])

    target = np.zeros(design.shape[1])
    target[: blocks.shape[1]] = (np.where(group_index == reference, -1, 1) * weights) @ blocks
    solver = np.linalg.pinv(design * np.sqrt(weights)[:, None], rcond=1e-9) * np.sqrt(weights)
    contrast = target @ solver
    if not np.allclose(contrast @ design, target, atol=1e-6):
        raise ConfoundedDesignError
    counting_factors = {
        index: float((contrast**2 / weights)[group_index == index].sum()) for index in groups
    }

    residuals, degrees_of_freedom = np.zeros((0, len(weights))), 0.0
    if samples.replicate is not None:
        residuals, degrees_of_freedom = _scale_residuals(pairs.T * contrast, design @ solver)
    deviations = {}
    if len(weights) > len(groups):
        deviations = {index: _compute_deviations(group) for index, group in groups.items()}
    return SampleModel(
        groups,
        deviations,
        reference,
        samples.is_bulk,
        contrast,
        residuals,
        degrees_of_freedom,
        counting_factors,
    )


def _encode_one_hot(keys: np.ndarray) -> Float[np.ndarray, "samples levels"]:
    levels, codes = np.unique(keys, axis=0, return_inverse=True)
    return np.eye(len(levels))[codes.ravel()]


def _scale_residuals(
    clusters: Float[np.ndarray, "replicates samples"], hat: Float[np.ndarray, "samples samples"]
) -> tuple[Float[np.ndarray, "rows samples"], float]:
    """Correct each replicate's residual for its leverage (Bell and McCaffrey 2002)."""
    residuals = clusters - clusters @ hat
    expected_squares, target_squares = (residuals**2).sum(axis=1), (clusters**2).sum(axis=1)
    has_residual = expected_squares > 1e-10 * target_squares.sum()
    if not has_residual.any():
        return residuals[:0], 0.0
    target_squares *= target_squares.sum() / target_squares[has_residual].sum()
    scale = np.sqrt(target_squares[has_residual] / expected_squares[has_residual])
    residuals = residuals[has_residual] * scale[:, None]
    gram = residuals @ residuals.T
    return residuals, float(np.trace(gram) ** 2 / (gram**2).sum())


def estimate_sampling_error(
    statistic: LinearStatistic,
    model: SampleModel,
    is_testable: GeneMask,
    shared_effects: Float[np.ndarray, "genes effects"],
) -> SamplingError:
    """Estimate each gene's variance. Only the testable genes inform the others.

    `shared_effects` are the directions in which a replicate can move all genes together, such as
    its labeling efficiency. Thousands of genes show only one draw of those for each replicate, so
    their covariance is returned separately instead of being moderated.
    """
    counting_variances = _compute_counting_variances(statistic, model)
    counting = np.sum(list(counting_variances.values()), axis=0)
    value, variance = statistic.value, counting
    degrees_of_freedom = sum(group.dof for group in model.groups.values())
    shared_covariance = np.zeros((shared_effects.shape[1],) * 2)
    has_many_genes = is_testable.sum() >= MIN_GENE_COUNT

    if model.degrees_of_freedom > 0:
        residuals = model.residuals @ model.compute_pseudo_values(statistic.influence)
        degrees_of_freedom = model.degrees_of_freedom
        if has_many_genes:
            squares = (residuals[:, is_testable] ** 2).sum(axis=0)
            root_weights = (counting[is_testable] + np.median(squares))[:, None] ** -0.5
            coefficients = np.linalg.lstsq(
                shared_effects[is_testable] * root_weights,
                residuals.T[is_testable] * root_weights,
                rcond=1e-4,
            )[0]
            residuals = residuals - (shared_effects @ coefficients).T
            shared_covariance = coefficients @ coefficients.T
            shared_covariance *= (stdtrit(degrees_of_freedom, 0.975) / 1.96) ** 2
        variance = (residuals**2).sum(axis=0)
    elif model.is_bulk and has_many_genes:
        # Without replicates, the scatter of the genes bounds the noise, if most are unchanged.
        variance, degrees_of_freedom = (value - np.median(value[is_testable])) ** 2, 1.0

    if variance is not counting and has_many_genes:
        noise_variances = [
            compute_noise_variances(statistic.influence[index], group.sums)
            for index, group in model.groups.items()
        ]
        terms = np.column_stack(
            [counting, *np.sum(noise_variances, axis=0), np.ones_like(counting)]
        )
        trend = _fit_variance_trend(variance, terms, is_testable)
        ratios = np.ones_like(trend)
        if model.degrees_of_freedom > 0:
            ratios[is_testable], degrees_of_freedom = moderate_variances(
                (variance / trend)[is_testable], degrees_of_freedom
            )
        else:
            ratios *= np.median((variance / trend)[is_testable]) / _MEDIAN_CHI_SQUARE
            degrees_of_freedom = float(MIN_GENE_COUNT)
        variance = trend * ratios
    variance = np.maximum(variance, counting) + statistic.model_variance
    return SamplingError(variance, degrees_of_freedom, counting_variances, shared_covariance)


def compute_poisson_variance(influence: Influence, sums: Sums) -> PerGene:
    """Return the variance under independent Poisson noise in the new and the old counts."""
    slopes, counts = _split_new_and_old(influence, sums)
    exposure = sums.exposure[:, :, None]
    pseudocounts = PSEUDOCOUNT * exposure / clip_to_positive(exposure.sum(axis=1, keepdims=True))
    return np.einsum("gkic,gkic->g", slopes**2, np.maximum(counts, pseudocounts))


def _split_new_and_old(
    influence: Influence, sums: Sums
) -> tuple[Float[np.ndarray, "genes strata 2 channels"], ...]:
    """Return the derivatives in the new and the old counts, and those counts."""
    by_total = influence[:, :, TOTAL]
    return np.stack([influence[:, :, NEW] + by_total, by_total], axis=2), _get_new_and_old(sums)


def _get_new_and_old(sums: Sums) -> Float[np.ndarray, "genes strata 2 channels"]:
    return np.stack([sums.new, sums.total - sums.new], axis=2)


def _compute_counting_variances(
    statistic: LinearStatistic, model: SampleModel
) -> dict[int, PerGene]:
    """Return each group's Poisson variance for bulk samples, or its variance between cells."""
    variances = {
        index: clip_to_positive(compute_poisson_variance(statistic.influence[index], group.sums))
        for index, group in model.groups.items()
    }
    if not model.is_bulk:
        poisson = np.array(list(variances.values()))
        dispersions = [
            compute_sandwich_variance(statistic.influence[index], group.sums) / variances[index]
            for index, group in model.groups.items()
        ]
        # A group with few counts cannot show its overdispersion, so the pooled value is its floor.
        pooled = np.average(dispersions, weights=1 / poisson, axis=0).clip(1)
        variances = dict(zip(variances, poisson * np.maximum(dispersions, pooled), strict=True))
    return {index: model.counting_factors[index] * variances[index] for index in variances}


def _compute_deviations(group: Group) -> _Deviations:
    samples, pooled_counts = list(group.replicates.values()), _get_new_and_old(group.sums)
    exposure = clip_to_positive(group.sums.exposure[..., 0])
    shares = np.array([sums.exposure[..., 0] / exposure for sums in samples])
    min_share = shares.min(axis=0, where=shares > 0, initial=1)
    # Batch effects are multiplicative, but the log of a small count is biased.
    use_logs = min_share[..., None, None] * pooled_counts >= _MIN_COUNT_FOR_LOGS

    deviations = np.zeros((len(samples), *pooled_counts.shape))
    for index, sums in enumerate(samples):
        strata = np.flatnonzero(shares[index].any(axis=0))
        counts = _get_new_and_old(sums)[:, strata]
        expected = (shares[index][..., None, None] * pooled_counts)[:, strata]
        log_ratio = np.log((counts.clip(0) + PSEUDOCOUNT) / clip_to_positive(expected))
        excess = np.where(use_logs[:, strata], expected * log_ratio, counts - expected)
        scale = exposure.sum() / sums.exposure[..., 0].sum()
        deviations[index][:, strata] = scale * excess
        shares[index] *= scale
    return _Deviations(deviations, shares)


def compute_noise_variances(influence: Influence, sums: Sums) -> Float[np.ndarray, "2 genes"]:
    """Return the variance per unit of multiplicative noise in each count, and in the level."""
    slopes, counts = _split_new_and_old(influence, sums)
    elasticities = (slopes * counts).sum(axis=3)
    by_level = elasticities.sum(axis=2)
    return np.array([(elasticities**2).sum(axis=(1, 2)), (by_level**2).sum(axis=1)])


def _fit_variance_trend(
    variance: PerGene, terms: Float[np.ndarray, "genes terms"], is_testable: GeneMask
) -> PerGene:
    """Fit a non-negative combination of `terms` by gamma regression. The first term is a floor."""
    from scipy.optimize import nnls

    observed, predictors = variance[is_testable], terms[is_testable]
    floor = predictors[:, 0]
    fitted = floor + np.median(observed)
    for _ in range(_TREND_ITERATION_COUNT):
        excess = np.minimum(observed, _MAX_VARIANCE_RATIO * fitted) - floor
        coefficients = nnls(predictors / fitted[:, None], excess / fitted, maxiter=100)[0]
        fitted = floor + predictors @ coefficients
    return terms[:, 0] + terms @ coefficients
