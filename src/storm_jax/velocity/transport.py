"""Explain the old RNA of each cell state by the states that its cells came from.

At rest, a gene's new count is a fixed fraction of its total. The excess over that, as a rate, is
modelled for state s and gene g as

    sum over s' of inflow[s, s'] (level[s, g] - level[s', g]) + gamma_offset[g] past_level[s, g]

plus the effects of each state's labeling efficiency, background and ambient RNA. The inflow is
shared by all genes, and is non-negative except between adjacent states, so cells can only come
from sampled states or from just beyond them. What remains in a gene is variation of its decay.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from _storm_common.solver import iterate_to_convergence
from storm_jax.estimators.core.smoothing import EPSILON, shrink_columns
from storm_jax.velocity.field import AnyArray

ByState: TypeAlias = Float[AnyArray, "states genes"]
PerGene: TypeAlias = Float[AnyArray, " genes"]

PATTERN_COUNT = 6
"""Decay is tested along this many leading patterns of expression over the states."""
_REMAINING_NOISE = 0.3  # The fraction of a level's variance that remains after smoothing.
_MAX_EXTRAPOLATION = 2.0  # In distances to an adjacent state, over one labeling.
_INFLOW_PRIOR_SD = 0.3  # As a fraction of a state's cells, over one labeling.
_AMBIENT_PRIOR_SD = 0.1
_GAMMA_PRIOR_SD = 0.1  # Relative to the gamma of the stored fit.
_STATE_ERROR = 0.1  # Relative error of the predicted velocity, independent between states.
_PATTERN_ERROR = 0.08  # The same along a pattern, also relative to the change of transcription.
_MIN_DECAY_VARIATION = 0.03  # Relative variation of gamma that counts as none.
_HALF_WEIGHT_CHI_SQUARE = 3.0  # Per degree of freedom.
_MAX_MEDIAN_SQUARED_RESIDUAL = 0.7  # 1.5 times the median of chi-square with one degree of freedom.
_MAX_REWEIGHTINGS, _WEIGHT_TOLERANCE = 8, 0.05
_MAX_GRADIENT_STEPS, _STEP_TOLERANCE = 40, 0.01


class StateRates(NamedTuple):
    """The labels of each state as rates, in counts per hour at size factor 1."""

    excess: ByState
    """New RNA beyond the gene's pooled labeled fraction: the velocity, if gamma is the pooled."""
    variance: ByState
    level: ByState
    level_variance: ByState
    nuisance: Float[AnyArray, "states 3 genes"]
    """The derivatives of `excess` by the efficiency, the background and the ambient fraction."""
    size_fraction: Float[AnyArray, " states"]
    """0 for an empty state."""
    is_adjacent: Bool[AnyArray, "states states"]
    pooled_gamma: PerGene
    duration: PerGene
    """The mean duration, with the weights that `excess` gives to the cells."""
    fitted_gamma: PerGene
    """NaN for a gene that was not fitted."""
    initial_weight: PerGene
    reference: PerGene
    """1 for the genes that determine the inflow, and 0 for the others."""


class Transport(NamedTuple):
    coefficients: Float[AnyArray, "states predictors"]
    """The inflow from each state per hour, followed by the three nuisance coefficients."""
    gamma_offset: PerGene
    """Gamma less the pooled gamma, to first order."""
    past_level: ByState
    variance: ByState
    """Of the residuals, including the error of the model."""
    decay_chi_square: PerGene
    gene_weight: PerGene


def fit_transport(rates: StateRates) -> tuple[Transport, Bool[Array, ""]]:
    """Fit by iteratively reweighted least squares, and report convergence.

    Each iteration reduces the weight of the genes whose decay varies, so the others fix the motion.
    """
    state_count, gene_count = rates.level.shape
    patterns, smooth_level = _smooth_expression(rates)
    mean_level = rates.size_fraction @ rates.level
    new_per_level = rates.size_fraction @ rates.nuisance[:, 0] / (mean_level + EPSILON)
    rates = rates._replace(
        level=smooth_level,
        level_variance=_REMAINING_NOISE * rates.level_variance,
        nuisance=jnp.asarray(rates.nuisance)
        .at[:, 2]
        .set(new_per_level * (smooth_level - mean_level)),
    )
    pattern_count = jnp.clip(jnp.count_nonzero(rates.size_fraction) - 1, 1, PATTERN_COUNT)
    gamma_difference = rates.fitted_gamma - rates.pooled_gamma
    prior_offset = -jnp.expm1(-(gamma_difference * rates.duration).clip(-2)) / rates.duration
    prior_precision = jnp.nan_to_num((_GAMMA_PRIOR_SD * rates.fitted_gamma) ** -2)
    prior = (jnp.nan_to_num(prior_offset), prior_precision)

    def reweight_genes(previous: Transport) -> tuple[Transport, Array]:
        coefficients, gamma_offset = _solve_coefficients(rates, previous, *prior)
        inflow = coefficients[:, :state_count]
        velocity = _predict_velocity(inflow, rates.level)
        past_level = jnp.maximum(rates.level - rates.duration * velocity, 0.1 * rates.level)
        residual = rates.excess - _predict_excess(coefficients, rates)

        level_noise = inflow.sum(axis=1, keepdims=True) ** 2 * rates.level_variance
        level_noise += inflow**2 @ rates.level_variance
        motion = (rates.size_fraction @ (velocity**2 - level_noise)).clip(0)
        variance = rates.variance + level_noise + _STATE_ERROR**2 * (motion + velocity**2)
        residual -= _regress_over_states(residual, past_level, 1 / variance) * past_level
        # A state that most genes fit poorly lacks its past, and says little about decay.
        squares = jnp.where(rates.reference > 0, residual**2 / variance, jnp.nan)
        misfit = jnp.nanmedian(squares, axis=1, keepdims=True) / _MAX_MEDIAN_SQUARED_RESIDUAL
        variance *= jnp.fmax(1, misfit)

        chi_square = _score_decay(rates, residual, variance, past_level, patterns, motion)
        weight = 1 / (1 + (chi_square / pattern_count / _HALF_WEIGHT_CHI_SQUARE) ** 4)
        current = Transport(coefficients, gamma_offset, past_level, variance, chi_square, weight)
        change = (rates.reference @ (weight - previous.gene_weight) ** 2) / rates.reference.sum()
        return current, jnp.sqrt(change)

    zeros = jnp.zeros(gene_count, rates.level.dtype)
    coefficients = jnp.zeros((state_count, state_count + 3), zeros.dtype)
    start = Transport(coefficients, zeros, rates.level, rates.variance, zeros, rates.initial_weight)
    transport, converged, _ = iterate_to_convergence(
        reweight_genes, start, tolerance=_WEIGHT_TOLERANCE, max_iterations=_MAX_REWEIGHTINGS
    )
    return transport, converged


def _predict_velocity(inflow: Float[Array, "states states"], level: ByState) -> ByState:
    return inflow.sum(axis=1, keepdims=True) * level - inflow @ level


def _predict_excess(coefficients: Float[Array, "states predictors"], rates: StateRates) -> ByState:
    inflow, nuisance = jnp.split(coefficients, [len(coefficients)], axis=1)
    effects = sum(nuisance[:, index, None] * rates.nuisance[:, index] for index in range(3))
    return _predict_velocity(inflow, rates.level) + effects


def _regress_over_states(response: ByState, predictor: ByState, weight: ByState) -> PerGene:
    precision = (weight * predictor**2).sum(axis=0)
    return (weight * predictor * response).sum(axis=0) / (precision + EPSILON)


def _solve_coefficients(
    rates: StateRates, previous: Transport, prior_offset: PerGene, prior_precision: PerGene
) -> tuple[Float[Array, "states predictors"], PerGene]:
    """Minimise the weighted squares by accelerated projected gradient steps (FISTA).

    Each gene's gamma offset is profiled out. The step sizes are Gershgorin's bounds on the Hessian.
    """
    past_level = previous.past_level
    offset_precision = (past_level**2 / previous.variance).sum(axis=0) + prior_precision + EPSILON
    offset_gain = past_level / previous.variance / offset_precision
    shrunken_prior = prior_precision * prior_offset / offset_precision
    weight = rates.reference * previous.gene_weight / previous.variance

    def compute_offset(coefficients: Array) -> tuple[Array, Array]:
        residual = rates.excess - _predict_excess(coefficients, rates)
        offset = (offset_gain * residual).sum(axis=0) + shrunken_prior
        return offset, residual - offset * past_level

    design = jnp.concatenate([rates.level[:, None] - rates.level, rates.nuisance], axis=1)
    hessian = (design * weight[:, None]) @ design.mT
    scale = jnp.sqrt(jnp.diagonal(hessian, axis1=1, axis2=2) + 1)
    curvature = scale * (jnp.abs(hessian) / scale[:, None]).sum(axis=-1) + 1
    lower, upper = _bound_coefficients(rates)
    inflow_precision = (
        jnp.average(rates.duration, weights=rates.reference) / _INFLOW_PRIOR_SD
    ) ** 2
    ridge = (
        jnp.zeros_like(lower).at[:, :-3].set(inflow_precision).at[:, -1].set(_AMBIENT_PRIOR_SD**-2)
    )
    curvature += ridge
    transpose = jax.linear_transpose(lambda x: _predict_excess(x, rates), previous.coefficients)

    def take_step(state: tuple) -> tuple[tuple, Array]:
        point, extrapolated, step_count = state
        (descent,) = transpose(weight * compute_offset(extrapolated)[1])
        updated = (extrapolated + (descent - ridge * extrapolated) / curvature).clip(lower, upper)
        extrapolated = updated + step_count / (step_count + 3) * (updated - point)
        error = (jnp.sqrt(curvature) * jnp.abs(updated - point)).max()
        return (updated, extrapolated, step_count + 1), error

    start = (previous.coefficients, previous.coefficients, jnp.zeros((), weight.dtype))
    (coefficients, *_), *_ = iterate_to_convergence(
        take_step, start, tolerance=_STEP_TOLERANCE, max_iterations=_MAX_GRADIENT_STEPS
    )
    return coefficients, compute_offset(coefficients)[0]


def _bound_coefficients(rates: StateRates) -> tuple[Array, Array]:
    """Limit the inflow over one labeling to all of a state's cells, and the extrapolation."""
    is_occupied = rates.size_fraction > 0
    max_inflow = (
        is_occupied * is_occupied[:, None] / jnp.average(rates.duration, weights=rates.reference)
    )
    min_inflow = -_MAX_EXTRAPOLATION * rates.is_adjacent * max_inflow
    unbounded = jnp.full((len(max_inflow), 3), jnp.inf, max_inflow.dtype)
    return jnp.hstack([min_inflow, -unbounded.at[:, -1].set(0)]), jnp.hstack(
        [max_inflow, unbounded]
    )


def _smooth_expression(rates: StateRates) -> tuple[Float[Array, "states patterns"], ByState]:
    """Return the principal patterns of expression, each with unit variance, and denoised levels.

    Noise in the levels would bias the inflow to distant states, and towards zero.
    """
    root_size, mean = jnp.sqrt(rates.size_fraction)[:, None], rates.size_fraction @ rates.level
    state_count = jnp.count_nonzero(root_size)
    noise = jnp.sqrt(rates.size_fraction @ rates.level_variance / state_count + EPSILON)
    standardized = root_size * (rates.level - mean) / noise
    gram = standardized * rates.reference @ standardized.T / rates.reference.sum()
    variance, axes = (values[..., ::-1] for values in jnp.linalg.eigh(gram))
    signal = (variance - variance[2 * (state_count - 1) // 3 + 1]).clip(0)
    patterns = axes * root_size / (root_size**2 + EPSILON)
    level = (
        mean
        + patterns @ shrink_columns(axes.T @ standardized, signal / (signal[0] + EPSILON)) * noise
    )
    is_defined = jnp.arange(PATTERN_COUNT) < state_count - 1
    return is_defined * patterns[:, :PATTERN_COUNT], level.clip(0)


def _score_decay(
    rates: StateRates,
    residual: ByState,
    variance: ByState,
    past_level: ByState,
    patterns: Float[Array, "states patterns"],
    motion: PerGene,
) -> PerGene:
    """Compute the score statistic for a gamma that follows `patterns`.

    Errors in the motion leave residuals in proportion to a gene's mean squared velocity `motion`
    and to the variance of its transcription. Both enter the covariance of the score.
    """
    transcription = rates.excess + rates.pooled_gamma * rates.level
    deviation = transcription - rates.size_fraction @ transcription
    noise = rates.variance + rates.pooled_gamma**2 * rates.level_variance
    transcription_variance = (rates.size_fraction @ (deviation**2 - noise)).clip(0)

    precision = past_level**2 / variance
    mean_pattern = precision.T @ patterns / (precision.sum(axis=0)[:, None] + EPSILON)
    contrasts = (past_level / variance).T[..., None] * (patterns - mean_pattern[:, None])
    score = jnp.einsum("gsp,sg->gp", contrasts, residual)
    information = (contrasts * variance.T[..., None]).mT @ contrasts
    response = contrasts.mT @ jnp.pad(patterns, [(0, 0), (1, 0)], constant_values=1)
    gamma_variance = (_MIN_DECAY_VARIATION * rates.pooled_gamma) ** 2
    error_variance = _PATTERN_ERROR**2 * (motion + transcription_variance)
    covariance = information + gamma_variance[:, None, None] * information @ information
    covariance += error_variance[:, None, None] * response @ response.mT
    jitter = 1e-5 * jnp.trace(covariance, axis1=1, axis2=2)[:, None, None] + 1e-6
    covariance += jitter * jnp.eye(PATTERN_COUNT, dtype=covariance.dtype)
    return jnp.vecdot(score, jnp.linalg.solve(covariance, score[..., None])[..., 0])
