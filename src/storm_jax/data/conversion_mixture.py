"""The binomial mixture of conversions, and its fit to each sample's reads.

A read with n thymines shows Binomial(n, new_rate) conversions if its molecule is new, and
Binomial(n, old_rate) otherwise. Reads are grouped by classes of genes and by n. In each group the
number of converted reads gives the new fraction, so nothing is assumed about how it varies. The
rates are fitted to how many conversions those reads have.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, ArrayLike, Bool, Float

from _storm_common.compiling import enable_x64, jit_full_precision
from _storm_common.solver import Iteration, iterate_to_convergence

READ_DISPERSION = 0.75
"""Variance over mean of a gene's thymines per read, if unknown: binomial, with 25% thymine."""

_TYPICAL_LOG_RATES = np.log([0.035, 0.001])
_TYPICAL_LOG_RATE_SDS = np.array([0.7, 1.5])
"""The prior of a sample on its own: new rates of 1-14%, and old rates of 0.005-2%."""
_MIN_SAMPLE_SD = 0.15
"""The minimum standard deviation of either log rate between the samples of an experiment."""
_HETEROGENEITY_SDS = np.array([0.03, 0.05])
"""The prior of the overdispersion and of the trend. Either would otherwise inflate the old rate."""
_MAX_STEP = 1.0
_TOLERANCE = 1e-3
"""The squared length of the last step, in standard errors."""
_FLOOR_SHARPNESS = 4.0
_OUTLIER_COUNT = 0.01
_MIN_EXPECTED_COUNT = 5
_MIN_Z_SCORE = 3

Parameters: TypeAlias = Float[Array, " 4"]
"""The log new rate, the log old rate, the overdispersion, and the trend of the log new rate over
the classes."""


class ConversionMixture(eqx.Module):
    """The conversions per thymine of new and of old RNA. Methods are pure, and broadcast.

    Attributes
    ----------
    new_rate, old_rate
        The probability that a thymine reads as converted, in new and in old molecules.
    overdispersion
        The squared coefficient of variation of the new rate between molecules, which makes their
        conversions beta-binomial. Values down to -0.03 are valid, so that an estimate near 0 is
        not biased by a bound.
    """

    new_rate: Float[ArrayLike, "..."]
    old_rate: Float[ArrayLike, "..."]
    overdispersion: Float[ArrayLike, "..."] = 0.0

    def log_prob(
        self, conversions: ArrayLike, thymines: ArrayLike, new_fraction: ArrayLike
    ) -> Float[Array, "..."]:
        """The log probability that a read with this many thymines has this many conversions."""
        conversions, thymines = jnp.asarray(conversions), jnp.asarray(thymines)
        unconverted = jnp.maximum(thymines - conversions, 0)
        log_old = conversions * jnp.log(self.old_rate) + unconverted * jnp.log1p(
            jnp.negative(self.old_rate)
        )
        log_new = conversions * jnp.log(self.new_rate) + unconverted * jnp.log1p(
            jnp.negative(self.new_rate)
        )
        increment = self.overdispersion * self.new_rate
        log_new += (
            _sum_log_increments(conversions, self.overdispersion)
            + _sum_log_increments(unconverted, increment / (1 - self.new_rate))
            - _sum_log_increments(thymines, increment)
        )
        shift = jax.lax.stop_gradient(jnp.maximum(log_new, log_old))
        new, old = jnp.exp(log_new - shift), jnp.exp(log_old - shift)
        mixed = new_fraction * new + (1 - new_fraction) * old
        log_choices = gammaln(thymines + 1) - gammaln(conversions + 1) - gammaln(unconverted + 1)
        return jnp.where(conversions <= thymines, log_choices + shift + jnp.log(mixed), -jnp.inf)

    def compute_label_rates(
        self, mean_thymines: ArrayLike, thymine_dispersion: ArrayLike = READ_DISPERSION
    ) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """The efficiency and the background: how often a new and an old read shows a conversion.

        The reads' thymine counts have the mean `mean_thymines`, and `thymine_dispersion` times
        that as their variance. Their product with the rate is taken as gamma distributed.
        """

        def compute_probability(rate: ArrayLike, overdispersion: ArrayLike) -> Array:
            hazard = -jnp.log1p(jnp.negative(rate)) * mean_thymines
            squared_variation = (1 + overdispersion) * (1 + thymine_dispersion / mean_thymines) - 1
            return -jnp.expm1(-hazard * _compute_log1p_ratio(hazard * squared_variation))

        efficiency = compute_probability(self.new_rate, self.overdispersion)
        return efficiency, compute_probability(self.old_rate, 0.0)


def _sum_log_increments(count: Array, increment: ArrayLike) -> Array:
    """The sum of log(1 + i * increment) over i < count, by the Euler-Maclaurin formula.

    Unlike a difference of `gammaln`, this is smooth through an increment of 0.
    """

    def compute_antiderivative(index: ArrayLike) -> Array:
        value = jnp.maximum(index * increment, -0.99)
        integral = index * ((1 + value) * _compute_log1p_ratio(value) - 1)
        return integral - increment / (24 * (1 + value))

    return compute_antiderivative(count - 0.5) - compute_antiderivative(-0.5)


def _compute_log1p_ratio(value: Array) -> Array:
    """log(1 + value) / value, by its series near 0."""
    is_small = jnp.abs(value) < 1e-3
    safe_value = jnp.where(is_small, 1, jnp.maximum(value, -0.99))
    return jnp.where(is_small, 1 - value / 2 + value**2 / 3, jnp.log1p(safe_value) / safe_value)


class ReadHistogram(NamedTuple):
    """One sample's reads, by their numbers of thymines and of conversions."""

    counts: Float[Any, "classes lengths conversions"]
    thymines: Float[Any, " lengths"]
    """The mean thymine count of the reads in each bin of similar counts."""

    def sum_conversions_and_thymines(self) -> tuple[float, float]:
        by_conversions, by_length = np.sum(self.counts, (0, 1)), np.sum(self.counts, (0, 2))
        return by_conversions @ np.arange(len(by_conversions)), by_length @ self.thymines

    def get_observed(self) -> Float[Any, "classes conversions"]:
        return self.counts.sum(axis=1)

    def compute_expected(self, parameters: Parameters) -> Float[Array, "classes conversions"]:
        reads, old, difference, excess = self.compute_components(parameters)
        return (reads * old - excess * difference / difference[..., :1]).sum(axis=1)

    def compute_components(self, parameters: Parameters) -> tuple[Array, ...]:
        """Return the reads, the old distribution, the new one minus it, and the excess.

        The excess is the number of converted reads beyond those that old RNA would give.
        """
        class_count, _, conversion_count = self.counts.shape
        mixture = _build_mixture(parameters, np.linspace(-1, 1, class_count)[:, None, None])
        conversions = np.arange(float(conversion_count))
        thymines = jnp.maximum(self.thymines, 1e-3)[:, None]
        fractions = np.arange(2.0).reshape(2, 1, 1, 1)
        old, new = jnp.exp(mixture.log_prob(conversions, thymines, fractions))
        reads = jnp.sum(self.counts, axis=2, keepdims=True)
        return reads, old, new - old, reads * old[..., :1] - self.counts[..., :1]


class ReadTotals(NamedTuple):
    """One sample's sums over reads, by the mean number of thymines in the reads of a window."""

    reads: Float[Any, "classes lengths"]
    converted_reads: Float[Any, "classes lengths"]
    thymines: Float[Any, "classes lengths"]
    conversions: Float[Any, "classes lengths"]

    def sum_conversions_and_thymines(self) -> tuple[float, float]:
        return np.sum(self.conversions), np.sum(self.thymines)

    def get_observed(self) -> Float[Any, "classes 1"]:
        """The conversions beyond the first of each read."""
        return (self.conversions - self.converted_reads).sum(axis=1, keepdims=True)

    def compute_expected(self, parameters: Parameters) -> Float[Array, "classes 1"]:
        mean_thymines = jnp.maximum(self.thymines / jnp.maximum(self.reads, 1), 1)
        mixture = _build_mixture(parameters, np.linspace(-1, 1, len(self.reads))[:, None])
        efficiency, background = mixture.compute_label_rates(mean_thymines)
        extra_if_new = mean_thymines * mixture.new_rate - efficiency
        extra_if_old = mean_thymines * mixture.old_rate - background
        new_reads = (self.converted_reads - self.reads * background) / (efficiency - background)
        expected = self.reads * extra_if_old + new_reads * (extra_if_new - extra_if_old)
        return expected.sum(axis=1, keepdims=True)


def _build_mixture(parameters: Parameters, class_position: ArrayLike = 0.0) -> ConversionMixture:
    """`class_position` is -1 for the class with the fewest conversions, and 1 for the most."""
    log_new_rate, log_old_rate, overdispersion, trend = parameters
    new_rate = jnp.exp(log_new_rate + trend * class_position)
    return ConversionMixture(new_rate, jnp.exp(log_old_rate), overdispersion)


SampleReads: TypeAlias = ReadHistogram | ReadTotals


class SampleFit(NamedTuple):
    parameters: Float[Any, " 4"]
    covariance: Float[ArrayLike, "4 4"]
    converged: Bool[ArrayLike, ""]
    observed: Float[Any, "classes conversions"]
    expected: Float[Any, "classes conversions"]

    @property
    def variance(self) -> Float[np.ndarray, " 2"]:
        """Of the two log rates."""
        return np.diag(self.covariance)[:2]


class _Prior(NamedTuple):
    mean: Float[Any, " 2"]
    sd: Float[Any, " 2"]


def fit_samples(
    samples: Sequence[SampleReads],
    is_control: Bool[np.ndarray, " samples"],
    cell_variance: float = 0.0,
) -> list[SampleFit]:
    """Fit each sample alone, then again with a prior from the other samples.

    A control informs only the old rate: fitted freely, its sequencing errors would split into two
    components. Where a sample departs from the mixture, its likelihood is tempered accordingly.
    `cell_variance`, that of the log new rate between cells, centres the overdispersion's prior.
    """
    sample_count = len(is_control)
    typical = _Prior(_TYPICAL_LOG_RATES, _TYPICAL_LOG_RATE_SDS)
    log_rates, variances = np.zeros((sample_count, 2)), np.full((sample_count, 2), np.inf)
    dispersions, starts = np.ones(sample_count), {}
    for index, reads in enumerate(samples):
        if is_control[index]:
            conversions, thymines = reads.sum_conversions_and_thymines()
            log_rates[index, 1] = np.log((conversions + 0.5) / (thymines + 500))
            variances[index, 1] = 1 / (conversions + 0.5)
            continue
        start = np.append(typical.mean, [0, 0])
        fit = _fit_sample(reads, start, typical, 1.0, cell_variance)
        starts[index], dispersions[index] = fit.parameters, _compute_dispersion(fit)
        log_rates[index] = fit.parameters[:2]
        variances[index] = fit.variance * dispersions[index]
    if is_control.any():
        variances[~is_control, 1] = np.inf

    fits = []
    for index, reads in enumerate(samples):
        is_other = np.arange(sample_count) != index
        prior = _estimate_prior(log_rates[is_other], variances[is_other])
        if is_control[index]:
            measured = _Prior(log_rates[index], np.sqrt(variances[index]))
            fits.append(_describe_control(reads, prior, measured))
        else:
            fits.append(_fit_sample(reads, starts[index], prior, dispersions[index], cell_variance))
    return fits


def compute_cell_scores(
    reads: ReadHistogram, fit: SampleFit
) -> tuple[Float[np.ndarray, "classes lengths conversions"], float]:
    """Return a score for each kind of read, and its variance over the sample's reads.

    To first order, the mean score of a cell's reads is the cell's log new rate minus the sample's,
    whatever the cell's new fraction is.
    """
    with enable_x64():
        scores, variance = _compute_cell_scores(reads, fit.parameters)
        return np.asarray(scores), float(variance)


def shrink_cell_offsets(
    offsets: Float[np.ndarray, " cells"], variances: Float[np.ndarray, " cells"]
) -> tuple[Float[np.ndarray, " cells"], float]:
    """Return the offsets' posterior means, and their variance between cells if significant."""
    between_variance, error = _estimate_between_variance(offsets, variances)
    between_variance *= between_variance > _MIN_Z_SCORE * error
    return offsets * between_variance / (between_variance + variances), between_variance


def compute_label_rates(
    fit: SampleFit,
    read_counts: Float[np.ndarray, " genes"],
    mean_thymines: Float[np.ndarray, " genes"],
    dispersion: Float[np.ndarray, " genes"],
) -> tuple[Float[np.ndarray, "2 genes"], Float[np.ndarray, "2 4"]]:
    """Return the efficiency and the background, and the Jacobian of the logs of their means."""
    with enable_x64():
        jacobian, rates = _compute_label_rates(
            fit.parameters, read_counts, mean_thymines, dispersion
        )
        return np.asarray(rates), np.asarray(jacobian)


@jit_full_precision
def _compute_label_rates(
    parameters: Parameters, read_counts: Array, mean_thymines: Array, dispersion: Array
) -> tuple[Array, Array]:
    def compute_log_means(parameters: Parameters) -> tuple[Array, Array]:
        rates = jnp.stack(_build_mixture(parameters).compute_label_rates(mean_thymines, dispersion))
        return jnp.log(rates @ (read_counts + 1)), rates

    return jax.jacfwd(compute_log_means, has_aux=True)(parameters)


def _fit_sample(
    reads: SampleReads,
    start: np.ndarray,
    prior: _Prior,
    dispersion: float = 1.0,
    cell_variance: float = 0.0,
    tolerance: float = _TOLERANCE,
) -> SampleFit:
    """An infinite `tolerance` only evaluates the model at `start`."""
    mean, sd = np.append(prior.mean, [cell_variance, 0]), np.append(prior.sd, _HETEROGENEITY_SDS)
    with enable_x64():
        iteration = _maximize_posterior(reads, start, mean, sd**-2, float(dispersion), tolerance)
        state, converged, _ = jax.tree.map(np.array, iteration)
    covariance = np.linalg.inv(state.information)
    return SampleFit(state.parameters, covariance, converged, reads.get_observed(), state.expected)


class _ScoringState(NamedTuple):
    parameters: Array
    loss: Array
    step: Array
    information: Array
    expected: Array


@jit_full_precision
def _maximize_posterior(
    reads: SampleReads,
    start: Parameters,
    prior_mean: Parameters,
    prior_precision: Parameters,
    dispersion: ArrayLike,
    tolerance: ArrayLike,
) -> Iteration:
    """Fisher scoring of the Poisson likelihood of the counts, divided by `dispersion`.

    The priors make bounds unnecessary, so this compiles one copy of the model; `minimize` would
    compile three.
    """
    observed = reads.get_observed()

    def compute_expected(parameters: Parameters) -> tuple[Array, Array]:
        # Where there is little new RNA, noise can make a small expected count negative.
        expected = jax.nn.softplus(_FLOOR_SHARPNESS * reads.compute_expected(parameters))
        expected = expected / _FLOOR_SHARPNESS + _OUTLIER_COUNT
        return expected, expected

    def evaluate(parameters: Parameters) -> _ScoringState:
        jacobian, expected = jax.jacfwd(compute_expected, has_aux=True)(parameters)
        deviance = (expected - observed + xlogy(observed, observed / expected)).sum()
        gradient = jnp.einsum("ck,cki->i", 1 - observed / expected, jacobian) / dispersion
        information = jnp.einsum("cki,ckj->ij", jacobian / expected[..., None], jacobian)
        information = information / dispersion + jnp.diag(prior_precision)
        offset = parameters - prior_mean
        loss = deviance / dispersion + prior_precision @ offset**2 / 2
        step = -jnp.linalg.solve(information, gradient + prior_precision * offset)
        step /= jnp.maximum(jnp.abs(step).max() / _MAX_STEP, 1)
        return _ScoringState(parameters, loss, step, information, expected)

    def update(state: _ScoringState) -> tuple[_ScoringState, Array]:
        trial = evaluate(state.parameters + state.step)
        shortened = state._replace(step=state.step / 4)
        state = jax.tree.map(partial(jnp.where, trial.loss <= state.loss), trial, shortened)
        return state, state.step @ state.information @ state.step

    infinity = jnp.full((), jnp.inf, start.dtype)
    initial = _ScoringState(start, infinity, 0 * start, jnp.diag(prior_precision), observed)
    return iterate_to_convergence(update, initial, tolerance=tolerance, max_iterations=200)


def _describe_control(reads: SampleReads, prior: _Prior, measured: _Prior) -> SampleFit:
    """A control has no new RNA. Its new rate is that of the other samples."""
    log_new_rate, log_old_rate = prior.mean[0], measured.mean[1]
    # With nearly equal rates, all RNA reads as old.
    unlabeled = np.array([log_old_rate + 0.01, log_old_rate, 0, 0])
    return _fit_sample(reads, unlabeled, prior, tolerance=np.inf)._replace(
        parameters=np.array([log_new_rate, log_old_rate, 0, 0]),
        covariance=np.diag([prior.sd[0] ** 2, measured.sd[1] ** 2, 0, 0]),
    )


@jit_full_precision
def _compute_cell_scores(reads: ReadHistogram, parameters: Parameters) -> tuple[Array, Array]:
    rate_direction = jnp.zeros_like(parameters).at[0].set(1)
    (counts, old, difference, excess), (_, _, new_change, _) = jax.jvp(
        reads.compute_components, (parameters,), (rate_direction,)
    )
    by_class = partial(jnp.sum, axis=1, keepdims=True)
    new_fraction = by_class(excess) / (1e-9 - by_class(counts * difference[..., :1]))
    new_fraction = new_fraction.clip(1e-3, 1)
    probability = old + new_fraction * difference + 1e-7
    rate_score = new_fraction * new_change / probability
    fraction_score = new_fraction * difference / probability
    expected = counts * probability
    overlap = (expected * rate_score * fraction_score).sum() / (expected * fraction_score**2).sum()
    score = rate_score - overlap * fraction_score
    information = (expected * score**2).sum() / expected.sum()
    return score / information, 1 / information


def _compute_dispersion(fit: SampleFit) -> float:
    """Pearson's statistic over its degrees of freedom, and at least 1."""
    is_tested = fit.expected > _MIN_EXPECTED_COUNT
    statistic = ((fit.observed - fit.expected) ** 2 / fit.expected)[is_tested].sum()
    # In each class of a histogram, the reads with and without conversions are matched exactly.
    matched_count = np.minimum(is_tested.sum(axis=1), 2).sum() * (is_tested.shape[1] > 1)
    return max(1.0, float(statistic / max(is_tested.sum() - matched_count - 2, 5)))


def _estimate_prior(
    log_rates: Float[np.ndarray, "samples 2"], variances: Float[np.ndarray, "samples 2"]
) -> _Prior:
    """Predict a further sample's log rates from the estimates of other samples."""
    means, sds = _TYPICAL_LOG_RATES.copy(), _TYPICAL_LOG_RATE_SDS.copy()
    for rate in np.flatnonzero(np.isfinite(variances).any(axis=0)):
        is_known = np.isfinite(variances[:, rate])
        values, variance = log_rates[is_known, rate], variances[is_known, rate]
        residuals = values - np.average(values, weights=1 / (variance + _MIN_SAMPLE_SD**2))
        between = max(_estimate_between_variance(residuals, variance)[0], _MIN_SAMPLE_SD**2)
        weights = 1 / (variance + between)
        means[rate] = np.average(values, weights=weights)
        sds[rate] = min(np.sqrt(between + 1 / weights.sum()), sds[rate])
    return _Prior(means, sds)


def _estimate_between_variance(
    residuals: Float[np.ndarray, " units"], variances: Float[np.ndarray, " units"]
) -> tuple[float, float]:
    """The variance of `residuals` beyond their errors, by weighted moments, and its error."""
    weights, excess = (variances + _MIN_SAMPLE_SD**2) ** -2, residuals**2 - variances
    estimate = np.average(excess, weights=weights)
    error = np.linalg.norm(weights * (excess - estimate)) / weights.sum()
    return max(0.0, float(estimate)), float(error)
