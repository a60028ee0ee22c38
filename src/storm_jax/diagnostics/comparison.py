"""Estimate and test the differences in decay and transcription between a group and a reference.

The estimator's log ratios are adjusted for covariates (`replicates`), corrected for a difference
in labeling (`shared_shift`), and bounded over the possible pasts of the group (`recent_change`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, stdtr, stdtrit

from storm_jax.data.sums import EXPOSURE, NEW, TOTAL
from storm_jax.diagnostics.recent_change import (
    LevelRatio,
    compute_gamma_sensitivity,
    compute_level_influence,
    estimate_level_ratio,
)
from storm_jax.diagnostics.replicates import (
    PSEUDOCOUNT,
    GeneMask,
    Influence,
    LinearStatistic,
    SampleModel,
    Samples,
    SamplingError,
    build_sample_model,
    compute_noise_variances,
    compute_poisson_variance,
    estimate_sampling_error,
)
from storm_jax.diagnostics.shared_shift import (
    EFFICIENCY,
    UPTAKE,
    GeneEvidence,
    LabelingDifference,
    compute_shared_error,
    estimate_labeling_difference,
    fit_robust_regression,
    select_precise_genes,
)
from storm_jax.estimators.core.base import GroupFit
from storm_jax.estimators.fitting import ExperimentFit
from storm_jax.estimators.uncertainty import PerGene, compute_sandwich_variance
from storm_jax.models.kinetics import RATE_BOUNDS
from storm_jax.models.poisson import clip_to_positive

Past: TypeAlias = Literal["steady", "timed", "unknown"]
"""What is assumed of a group before its labeling."""

_SIGNS = np.array([1.0, -1.0])  # Of the group and of the reference.
_MAX_ELASTICITY = 20.0  # Of gamma to the efficiency; it diverges as a gene becomes fully labeled.
_HARVEST_UPTAKE_SD = 0.1  # Of the log uptake, which a time course removes from gamma only.
_MAX_BOX_COX_EXPONENT = 0.65  # Below 1, because the prior of a time course damps additive noise.
_MIN_NORMAL_DEGREES = 200
_MAX_LOG_RATIO = float(np.log(RATE_BOUNDS[1] / RATE_BOUNDS[0]))


class Contrast(NamedTuple):
    """The natural log of the ratio of one rate, with its 95% interval and its p-value."""

    log_ratio: PerGene
    low: PerGene
    high: PerGene
    p_value: PerGene
    degrees_of_freedom: float


class GroupDifference(NamedTuple):
    gamma: Contrast
    alpha: Contrast
    log_efficiency_ratio: float
    """The difference in labeling efficiency that was removed from the ratios."""


class Assumptions(NamedTuple):
    past: Past
    is_labeling_given: bool
    has_absolute_scale: bool
    """Whether the size factors came from the user, and so are not rescaled."""


class _AlphaStatistic(NamedTuple):
    statistic: LinearStatistic
    information_ratios: Float[np.ndarray, "2 genes"]
    labeling_effects: Float[np.ndarray, "genes 2"]
    has_counts: GeneMask


@dataclass(frozen=True)
class Comparison:
    """The comparison of the group with index `index` against the reference of `fits`."""

    fits: ExperimentFit
    index: int
    samples: Samples
    assumptions: Assumptions
    is_testable: GeneMask
    """The genes whose gamma is determined in both groups."""

    def estimate_differences(self) -> GroupDifference:
        statistic = self._linearize_gamma()
        error = estimate_sampling_error(
            statistic, self._sample_model, self.is_testable, self._labeling_effects
        )
        labeling = self._estimate_labeling(statistic, error)
        log_ratio = statistic.value - self._labeling_effects @ labeling.mean
        log_ratio = log_ratio.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        shared_variance = labeling.compute_variance(self._labeling_effects)
        gamma = self._test(log_ratio, error, self._gamma_information_ratios, shared_variance)
        if self.assumptions.past == "timed":
            gamma = self._allow_for_additive_noise(gamma)
        elif self.assumptions.past == "unknown":
            gamma = self._bound_over_pasts(gamma, shared_variance)
        alpha = self._estimate_alpha(gamma.log_ratio, error.variance, labeling)
        return GroupDifference(gamma, alpha, float(labeling.mean[EFFICIENCY]))

    @cached_property
    def _indices(self) -> tuple[int, int]:
        return self.index, self.fits.study.grouping.reference

    @cached_property
    def _pair(self) -> list[GroupFit]:
        return [self.fits.by_group[index] for index in self._indices]

    @cached_property
    def _gamma_influence(self) -> dict[int, Influence]:
        """In a time course, a group's gamma also depends on the groups that precede it."""
        influence: dict[int, Influence] = {}
        for index, fit, sign in zip(self._indices, self._pair, _SIGNS, strict=True):
            for other, values in _get_gamma_influence(index, fit).items():
                influence[other] = influence.get(other, 0) + sign * values
        return influence

    @cached_property
    def _sample_model(self) -> SampleModel:
        groups = {index: self.fits.study.groups[index] for index in self._gamma_influence}
        return build_sample_model(groups, self._indices[1], self.samples)

    @cached_property
    def _level(self) -> LevelRatio:
        sums, reference_sums = (fit.group.sums for fit in self._pair)
        adjustment = self._sample_model.compute_adjustment(self._level_influence)
        return estimate_level_ratio(
            sums, reference_sums, self.assumptions.has_absolute_scale, adjustment
        )

    @cached_property
    def _level_influence(self) -> dict[int, Influence]:
        return {
            index: sign * compute_level_influence(fit.group.sums)
            for index, fit, sign in zip(self._indices, self._pair, _SIGNS, strict=True)
        }

    @cached_property
    def _log_gammas(self) -> Float[np.ndarray, "2 genes"]:
        return np.array([fit.rates["gamma"].value for fit in self._pair])

    @cached_property
    def _pooling_weights(self) -> Float[np.ndarray, "2 genes"]:
        """The groups' shares of the total counts, with which pooled values ignore the contrast."""
        totals = np.array([fit.group.sums.total.sum(axis=(1, 2)) for fit in self._pair])
        totals += PSEUDOCOUNT
        return totals / totals.sum(axis=0)

    @cached_property
    def _pooled_gamma(self) -> PerGene:
        fractions = -np.expm1(-np.exp(self._log_gammas) * self._duration)
        pooled = (self._pooling_weights * fractions).sum(axis=0)
        return -np.log1p(-pooled.clip(max=1 - 1e-9)) / self._duration

    @cached_property
    def _duration(self) -> float:
        """The mean time, in hours, over which the group's decay is observed."""
        design, exposure = self.fits.study.design, self._pair[0].group.sums.exposure
        hours = design.ended if self.fits.estimator.is_chase else design.since_label
        return float(np.average(hours, weights=exposure.sum(axis=(0, 2))))

    @cached_property
    def _labeling_effects(self) -> Float[np.ndarray, "genes 2"]:
        """The derivatives of the log ratio of gamma in `EFFICIENCY` and `UPTAKE`."""
        elasticities = np.array(
            [
                (fit.rates["gamma"].influence[:, :, NEW] * fit.group.sums.new).sum(axis=(1, 2))
                for fit in self._pair
            ]
        )
        # The reciprocal is nearly linear in the labeled fraction, so its mean is that of the path.
        reciprocals = 1 / elasticities.clip(1e-6, _MAX_ELASTICITY)
        by_efficiency = 1 / (self._pooling_weights * reciprocals).sum(axis=0)
        return np.column_stack([by_efficiency, np.ones_like(by_efficiency)])

    @cached_property
    def _gamma_information_ratios(self) -> Float[np.ndarray, "2 genes"]:
        """Each group's binomial information on log gamma, over that at the pooled gamma."""
        if not self.fits.estimator.reads_old:
            return np.ones_like(self._log_gammas)
        gammas = np.vstack([np.exp(self._log_gammas), self._pooled_gamma])
        decay = (gammas * self._duration).clip(1e-9, 10)
        information = decay**2 / np.expm1(decay)
        return information[:2] / information[2]

    def _estimate_labeling(
        self, statistic: LinearStatistic, error: SamplingError
    ) -> LabelingDifference:
        if self.fits.study.grouping.successive:  # The time course has fitted each harvest's label.
            return LabelingDifference(np.zeros(2), np.zeros((2, 2)))
        effects = self._labeling_effects
        fraction = -np.expm1(-self._pooled_gamma * self._duration)
        if self.assumptions.past == "timed":
            # A time course's gammas share the noise of the levels, which would pass for a trend.
            statistic, effects, fraction = self._linearize_steady_gamma()
            error = estimate_sampling_error(
                statistic, self._sample_model, self.is_testable, effects
            )
            variance = error.variance
        else:
            variance = self._move_variance(error, self._gamma_information_ratios, 1)
        evidence = GeneEvidence(
            statistic.value, variance, effects, fraction, self._level.value, self._level.variance
        )
        return estimate_labeling_difference(
            evidence, self.is_testable, error.shared_covariance, self.assumptions.is_labeling_given
        )

    def _linearize_steady_gamma(
        self,
    ) -> tuple[LinearStatistic, Float[np.ndarray, "genes 2"], PerGene]:
        """Return the log gamma ratio at steady state, its labeling effects and pooled fraction."""
        design, fractions, log_gammas = self.fits.study.design, [], []
        influence = {}
        for index, fit, sign in zip(self._indices, self._pair, _SIGNS, strict=True):
            sums = fit.group.sums
            is_labeled = (design.since_label > design.ended)[:, None]
            new, total = ((x * is_labeled).sum(axis=(1, 2)).clip(0) for x in (sums.new, sums.total))
            new, total = new + PSEUDOCOUNT, total + 2 * PSEUDOCOUNT
            fractions.append((new / total / design.labeling.efficiency).clip(max=0.99))
            hours = np.average(
                design.since_label, weights=(sums.exposure * is_labeled).sum(axis=(0, 2))
            )
            log_gammas.append(np.log(-np.log1p(-fractions[-1]) / hours))
            slopes = np.zeros_like(sums.values)
            slopes[:, :, NEW] = is_labeled / new[:, None, None]
            slopes[:, :, TOTAL] = is_labeled / -total[:, None, None]
            influence[index] = _scale_genes(sign * _compute_elasticity(fractions[-1]), slopes)
        value = _SIGNS @ log_gammas + self._sample_model.compute_adjustment(influence)
        pooled = (self._pooling_weights * fractions).sum(axis=0)
        effects = np.column_stack([_compute_elasticity(pooled), np.ones_like(pooled)])
        return LinearStatistic(value, influence), effects, pooled

    def _linearize_gamma(self) -> LinearStatistic:
        groups, model_variance = self.fits.study.groups, 0.0
        for index, fit in zip(self._indices, self._pair, strict=True):
            influence = _get_gamma_influence(index, fit)
            cell_count = sum(groups[other].sums.n_cells for other in influence)
            sandwich = poisson = 0.0
            for other, values in influence.items():
                sums = groups[other].sums._replace(n_cells=cell_count)
                sandwich += compute_sandwich_variance(values, sums)
                poisson += compute_poisson_variance(values, sums)
            model_variance += (fit.rates["gamma"].variance - np.maximum(sandwich, poisson)).clip(0)
        adjustment = self._sample_model.compute_adjustment(self._gamma_influence)
        value = _SIGNS @ self._log_gammas + adjustment
        return LinearStatistic(value, self._gamma_influence, model_variance)

    def _move_variance(
        self, error: SamplingError, information_ratios: Float[np.ndarray, "2 genes"], step: float
    ) -> PerGene:
        """Return the variance at the fraction `step` of the way from the estimate to the null."""
        counting = np.array([error.counting_variances[index] for index in self._indices])
        other = (error.variance - counting.sum(axis=0)).clip(0)
        return other + (counting * information_ratios**step).sum(axis=0)

    def _test(
        self,
        log_ratio: PerGene,
        error: SamplingError,
        information_ratios: Float[np.ndarray, "2 genes"],
        shared_variance: PerGene,
    ) -> Contrast:
        """With its variance a third of the way to the null, a Wald test matches the likelihood
        ratio test to second order, which keeps it calibrated at low counts."""
        degrees = error.degrees_of_freedom
        margin = stdtrit(degrees, 0.975) * np.sqrt(error.variance + shared_variance)
        test_variance = self._move_variance(error, information_ratios, 1 / 3) + shared_variance
        p_value = _compute_p_value(log_ratio, test_variance, degrees)
        return Contrast(log_ratio, log_ratio - margin, log_ratio + margin, p_value, degrees)

    def _allow_for_additive_noise(self, contrast: Contrast) -> Contrast:
        """Test a time course's increases of gamma on a Box-Cox scale instead of the log scale.

        A gamma that is read from the loss of old RNA has additive noise from the levels. The
        variance of its log then falls as the estimate rises, which overstates an increase.
        """
        fit = self._pair[0]
        count_noise, level_noise = compute_noise_variances(
            fit.rates["gamma"].influence, fit.group.sums
        )
        additive_fraction = (level_noise / clip_to_positive(count_noise)).clip(1e-3, 1)
        exponent = _MAX_BOX_COX_EXPONENT * additive_fraction
        log_ratio, degrees = contrast.log_ratio, contrast.degrees_of_freedom
        margin = contrast.high - log_ratio
        lower_end = (1 - exponent * margin).clip(np.exp(-exponent * _MAX_LOG_RATIO))
        low = np.minimum(contrast.low, log_ratio + np.log(lower_end) / exponent)
        difference = np.expm1(-exponent * log_ratio) / exponent
        p_value = _compute_p_value(difference, (margin / stdtrit(degrees, 0.975)) ** 2, degrees)
        return contrast._replace(low=low, p_value=np.maximum(contrast.p_value, p_value))

    def _bound_over_pasts(self, steady: Contrast, shared_variance: PerGene) -> Contrast:
        """Enclose the steady-state contrast and that after a step at the start of labeling.

        An ambiguous gain of RNA counts for the interval and the test, but not for the ratio.
        """
        with_gain, without_gain = self._estimate_recent_change(steady.log_ratio, shared_variance)
        log_ratio = enclose_contrasts([steady, without_gain]).log_ratio
        return enclose_contrasts([steady, with_gain, without_gain])._replace(log_ratio=log_ratio)

    def _estimate_recent_change(
        self, log_ratio: PerGene, shared_variance: PerGene
    ) -> list[Contrast]:
        """Return the contrast with and without the ambiguous gain of RNA.

        The statistic is the difference of the gammas, which is linear in the log level ratio.
        """
        reference_gamma = np.exp(self._log_gammas[1])
        slope = compute_gamma_sensitivity(
            self.fits.study.design, self._pair[0].group.sums, self._pooled_gamma
        )
        # Dividing by the pooled gamma keeps the variance finite where one group is at a bound.
        slope, unit = slope / self._pooled_gamma, self._pooled_gamma / reference_gamma
        scales = np.array([np.exp(log_ratio), np.ones_like(unit)]) / unit
        influence = {
            index: _scale_genes(scale, self._gamma_influence[index])
            - _scale_genes(slope, self._level_influence[index])
            for index, scale in zip(self._indices, scales, strict=True)
        }
        difference = _SIGNS @ scales - slope * self._level.value
        effects = np.column_stack([self._labeling_effects, slope])
        error = estimate_sampling_error(
            LinearStatistic(difference, influence), self._sample_model, self.is_testable, effects
        )
        scale_variance = self._level.scale_variance
        if self.assumptions.has_absolute_scale:
            scale_variance = compute_shared_error(
                float(np.median(self._level.value)), error.shared_covariance[2, 2]
            )
        variance = error.variance + scales.max(axis=0) ** 2 * shared_variance
        variance += slope**2 * scale_variance

        degrees = error.degrees_of_freedom
        margin = stdtrit(degrees, 0.975) * np.sqrt(variance)
        contrasts = []
        for value in (difference, difference + slope * self._level.ambiguous_gain):
            ratios = 1 + unit * np.array([value, value - margin, value + margin])
            estimate, low, high = np.log(ratios.clip(RATE_BOUNDS[0] / reference_gamma))
            p_value = _compute_p_value(value, variance, degrees)
            contrasts.append(Contrast(estimate, low, high, p_value, degrees))
        return contrasts

    def _estimate_alpha(
        self, log_gamma_ratio: PerGene, gamma_variance: PerGene, labeling: LabelingDifference
    ) -> Contrast:
        # An imprecise gamma ratio is shrunk, so that it does not spoil a precise count ratio.
        reliability = self.is_testable / (1 + gamma_variance)
        statistic, information_ratios, effects, has_counts = self._linearize_alpha(
            log_gamma_ratio, reliability, labeling
        )
        shared_effects = np.column_stack([np.ones(len(effects)), effects[:, EFFICIENCY]])
        error = estimate_sampling_error(statistic, self._sample_model, has_counts, shared_effects)

        log_ratio, null_variance = (
            statistic.value,
            self._move_variance(error, information_ratios, 1),
        )
        genes = select_precise_genes(null_variance, has_counts)
        scale_variance = 0.0
        if len(genes):
            constant = np.ones((len(genes), 1))
            fit = fit_robust_regression(constant, log_ratio[genes], null_variance[genes])
            typical = float(fit.coefficients[0])
            shift = self._resolve_alpha_shift(typical, log_gamma_ratio)
            log_ratio = log_ratio - typical + shift
            if shift == 0:  # Centring removes what the labeling effects have in common.
                effects = effects - effects[genes].mean(axis=0)
            else:
                direction = shared_effects[genes].mean(axis=0)
                replicate_variance = direction @ error.shared_covariance @ direction
                if self.fits.study.grouping.successive and not self.assumptions.is_labeling_given:
                    replicate_variance += _HARVEST_UPTAKE_SD**2
                scale_variance = compute_shared_error(shift, replicate_variance)
                scale_variance += self._level.scale_variance
        shared_variance = labeling.compute_variance(effects) + scale_variance
        contrast = self._test(log_ratio, error, information_ratios, shared_variance)
        return mask_contrast(contrast, has_counts)

    def _resolve_alpha_shift(self, typical: float, log_gamma_ratio: PerGene) -> float:
        """Return the part of the typical gene's log alpha ratio that size factors cannot explain.

        Relative size factors hide a change of all levels, so a shared change of gamma appears in
        alpha too. Only a recent change of transcription is measurable, against the stable genes.
        """
        if self.assumptions.has_absolute_scale:
            return typical
        rescaled = typical - self._level.scale
        gamma_shift = np.median(log_gamma_ratio[self.is_testable]) if self.is_testable.any() else 0
        is_ambiguous = self.assumptions.past == "unknown" and self._level.ambiguous_gain > 0
        if self.assumptions.past == "steady" or is_ambiguous or rescaled * typical <= 0:
            return 0.0
        return float(rescaled - np.median([0, rescaled, gamma_shift]))

    def _linearize_alpha(
        self, log_gamma_ratio: PerGene, reliability: PerGene, labeling: LabelingDifference
    ) -> _AlphaStatistic:
        """Compare the new counts, given the groups' gammas. This works down to a count of zero."""
        offsets = _SIGNS[:, None] * self._pooling_weights[::-1]
        gammas = self._pooled_gamma * np.exp(offsets * reliability * log_gamma_ratio)
        terms = [self._compute_alpha_terms(*pair) for pair in zip(self._pair, gammas, strict=True)]
        counts, per_alpha, gamma_slopes = map(np.array, zip(*terms, strict=True))
        exposure = clip_to_positive(per_alpha.sum(axis=-1))
        # Pseudocounts in proportion to exposure keep the ratio finite, and never change its sign.
        padded = counts + PSEUDOCOUNT * exposure / exposure.min(axis=0)
        alphas = padded / exposure

        count_kind = TOTAL if self.fits.estimator.is_chase else NEW
        count_influence = {}
        for side, (index, sign) in enumerate(zip(self._indices, _SIGNS, strict=True)):
            sums = self._pair[side].group.sums
            expected = (counts / exposure)[side, :, None] * per_alpha[side]
            influence = np.zeros_like(sums.values)
            influence[:, :, count_kind] = 1
            influence[:, :, EXPOSURE, 0] = -expected / clip_to_positive(sums.exposure[..., 0])
            count_influence[index] = _scale_genes(sign / padded[side], influence)
        effects = np.zeros_like(self._labeling_effects)
        if not self.fits.estimator.is_chase:
            effects[:, EFFICIENCY], effects[:, UPTAKE] = 1, 1 - gamma_slopes[0]
        # The gamma ratio is already adjusted and corrected, so only the counts are.
        value = _SIGNS @ np.log(alphas) - effects @ labeling.mean
        value += self._sample_model.compute_adjustment(count_influence)

        by_gamma = reliability * (gamma_slopes * self._pooling_weights[::-1]).sum(axis=0)
        total_influence = {
            index: _scale_genes(by_gamma, influence) + count_influence.get(index, 0)
            for index, influence in self._gamma_influence.items()
        }
        return _AlphaStatistic(
            LinearStatistic(value, total_influence),
            information_ratios=alphas * exposure.sum(axis=0) / padded.sum(axis=0),
            labeling_effects=effects + by_gamma[:, None] * self._labeling_effects,
            has_counts=(counts.sum(axis=0) > 0) & (exposure.min(axis=0) > 1e-12),
        )

    def _compute_alpha_terms(
        self, fit: GroupFit, gamma: PerGene
    ) -> tuple[PerGene, Float[np.ndarray, "genes strata"], PerGene]:
        """Return the count that measures alpha, its mean per alpha, and dlog(alpha)/dlog(gamma)."""
        design, sums = self.fits.study.design, fit.group.sums
        steady_total = sums.exposure[..., 0] / gamma[:, None]
        if self.fits.estimator.is_chase:
            return sums.total.sum(axis=(1, 2)), steady_total, np.ones_like(gamma)
        decay = gamma[:, None] * np.array([design.ended, design.since_label])[:, None]
        survival = np.exp(-decay)
        per_alpha = steady_total * (survival[0] - survival[1])
        derivative = steady_total * (decay[1] * survival[1] - decay[0] * survival[0])
        slope = 1 - derivative.sum(axis=1) / clip_to_positive(per_alpha.sum(axis=1))
        return sums.new.sum(axis=(1, 2)).clip(0), per_alpha, slope


def enclose_contrasts(contrasts: Sequence[Contrast]) -> Contrast:
    """Combine the contrasts under alternative assumptions, any of which may be true.

    The interval covers all of them, and a change is significant only if it is under all. The ratio
    is the smallest change in their range.
    """
    log_ratios, lows, highs, p_values = np.stack([contrast[:4] for contrast in contrasts], axis=1)
    log_ratio = np.clip(0, log_ratios.min(axis=0), log_ratios.max(axis=0))
    p_value = np.where(log_ratio == 0, 1, p_values.max(axis=0))
    degrees = min(contrast.degrees_of_freedom for contrast in contrasts)
    return Contrast(log_ratio, lows.min(axis=0), highs.max(axis=0), p_value, degrees)


def subtract_contrasts(first: Contrast, second: Contrast) -> Contrast:
    """Return the difference of two independent contrasts.

    Their asymmetric intervals are combined by the method of variance estimates recovery (Zou and
    Donner 2008).
    """
    degrees = np.array([first.degrees_of_freedom, second.degrees_of_freedom])
    quantiles = stdtrit(degrees, 0.975)[:, None]
    below = np.array([first.log_ratio - first.low, second.high - second.log_ratio]) / quantiles
    above = np.array([first.high - first.log_ratio, second.log_ratio - second.low]) / quantiles
    variance_below, variance_above = (below**2).sum(axis=0), (above**2).sum(axis=0)
    log_ratio, min_degrees = first.log_ratio - second.log_ratio, float(degrees.min())
    quantile = stdtrit(min_degrees, 0.975)
    variance = np.where(log_ratio > 0, variance_below, variance_above)
    return Contrast(
        log_ratio,
        log_ratio - quantile * np.sqrt(variance_below),
        log_ratio + quantile * np.sqrt(variance_above),
        _compute_p_value(log_ratio, variance, min_degrees),
        min_degrees,
    )


def compute_half_life_interval(
    gamma: Contrast, reference: Mapping[str, np.ndarray]
) -> dict[str, PerGene]:
    """Return a group's half-life and its 95% interval, from the reference's columns of `var`."""
    log_gamma = np.log(reference["gamma"]) + gamma.log_ratio
    below = np.hypot(
        gamma.log_ratio - gamma.low, np.log(reference["gamma"] / reference["gamma_low"])
    )
    above = np.hypot(
        gamma.high - gamma.log_ratio, np.log(reference["gamma_high"] / reference["gamma"])
    )
    log_gammas = {
        "half_life": log_gamma,
        "half_life_low": log_gamma + above,
        "half_life_high": log_gamma - below,
    }
    bounds = np.log(RATE_BOUNDS)
    return {name: np.log(2) * np.exp(-value.clip(*bounds)) for name, value in log_gammas.items()}


def mask_contrast(contrast: Contrast, is_tested: GeneMask) -> Contrast:
    """Return `contrast` with NaN for the genes that are not tested."""
    log_ratio, low, high, p_value = np.where(is_tested, contrast[:4], np.nan)
    return Contrast(log_ratio, low, high, p_value, contrast.degrees_of_freedom)


def _get_gamma_influence(index: int, fit: GroupFit) -> Mapping[int, Influence]:
    others = {other: rates["gamma"] for other, rates in fit.cross_influence.items()}
    return {index: fit.rates["gamma"].influence} | others


def _compute_elasticity(fraction: PerGene) -> PerGene:
    """Return dlog(gamma)/dlog(fraction) at steady state."""
    return fraction / ((fraction - 1) * np.log1p(-fraction))


def _scale_genes(factor: PerGene, influence: Influence) -> Influence:
    return factor[:, None, None, None] * influence


def _compute_p_value(difference: PerGene, variance: PerGene, degrees: float) -> PerGene:
    t_squared = difference**2 / variance
    if degrees < _MIN_NORMAL_DEGREES:
        return 2 * stdtr(degrees, -np.sqrt(t_squared))
    # Wallace's transformation to a normal deviate is far faster, and within 1% down to p = 1e-20.
    return 2 * ndtr(-np.sqrt((degrees - 0.5) * np.log1p(t_squared / degrees)))
