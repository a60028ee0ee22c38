"""Fit the field to labeled counts: regress each cell's mean velocity on the states that it passed.

The cells enter through sums by state, which are additive over blocks of cells.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from storm_jax.estimators.core.smoothing import (
    EPSILON,
    Programs,
    compute_modes,
    denoise_coefficients,
    orthonormalize_programs,
    shrink_columns,
    smooth_expression,
)
from storm_jax.models import Baseline, Splicing
from storm_jax.velocity.field import AnyArray, Field, States, regress_position

StateGeneMatrix: TypeAlias = Float[Array, "states genes"]
StateMatrix: TypeAlias = Float[Array, "states states"]

ROUND_COUNT = 3
"""Each round traces the cells back along the field of the previous round."""
_PRIOR_LENGTH_SCALE = 0.3  # Relative to the root mean square distance between states.
_DECAY_SMOOTHNESS = 2.0  # The power of the prior's spectrum. Decay rates have no kinks.
_EFFICIENCY_BOUNDS = (0.25, 4.0)
_HALF_WEIGHT_FRACTION = 0.3
_GENE_BLOCK_SIZE = 128
_SIMPSON_WEIGHTS = np.array([1, 4, 2, 4, 1], np.float32) / 12


class LabeledCells(NamedTuple):
    """Dense counts, corrected for imperfect labels. With splicing, each is a pair of arrays.

    `durations, level` are `np.unique(duration, return_inverse=True)`. A cell of duration 0 informs
    expression only, and a cell of size factor 0 is ignored.
    """

    new: Any
    total: Any
    size_factor: Float[AnyArray, " cells"]
    durations: Float[AnyArray, " durations"]
    level: Int[AnyArray, " cells"]


class ExpressionSums(NamedTuple):
    """Sums over cells, weighted by the states that they occupy at harvest.

    The counts enter as residuals from the previous round's field. Raw sums of squares would lose
    most of their precision when the fitted part is subtracted.
    """

    residual: StateGeneMatrix
    position: Float[Array, "states dims"]
    overlap: StateMatrix
    squares: Float[Array, " genes"]
    cell_count: Float[Array, ""]


class VelocitySums(NamedTuple):
    """Sums over cells, weighted by the states that they passed during labeling.

    A state's mean velocity is (synthesis - decay) / weight.
    """

    synthesis: StateGeneMatrix
    decay: StateGeneMatrix
    weight: StateGeneMatrix
    overlap: StateMatrix
    squares: Float[Array, " genes"]
    """Of the weighted residuals from the field that traced the cells back."""


class GeneRoles(NamedTuple):
    """Indicators, 1 or 0, of how each gene takes part in the field."""

    reference: Float[AnyArray, " genes"]
    """The genes that determine the motion. The others influence no gene but themselves."""
    varying_decay: Float[AnyArray, " genes"]
    """The genes whose velocity follows from the motion, and whose labels measure their decay."""


class _ExpressionFit(NamedTuple):
    level: StateGeneMatrix
    programs: Programs
    """In counts."""
    loadings: Float[Array, "genes dims"]
    """Map a change of expression to a change of position."""


def fit_field(
    states: States,
    model: Baseline | Splicing,
    cells: LabeledCells,
    position: Float[AnyArray, "cells dims"],
    *,
    varying_decay: Bool[AnyArray, " genes"] | None = None,
    ambient_fraction: float = 0.0,
) -> Field:
    """Fit the default velocity, as a pure function that is differentiable in rates and counts.

    Parameters
    ----------
    states
        From `place_states`. They stay fixed.
    model
        Each gene's rates. Its alpha does not matter, as long as it is positive.
    cells
        The counts.
    position
        Where each cell is, in the coordinates of the states.
    varying_decay
        The genes whose decay rate depends on the state. By default none.
    ambient_fraction
        Unlabeled ambient RNA, relative to the RNA of the cell.
    """
    gene_count = sum_channels(cells.total).shape[1]
    is_varying = jnp.zeros(gene_count, jnp.float32) + (
        0 if varying_decay is None else varying_decay
    )
    field, roles = create_resting_field(states, gene_count), GeneRoles(1 - is_varying, is_varying)
    for _ in range(ROUND_COUNT):
        sums = compute_state_sums(field, model, cells, position)
        field = solve_field(field, *sums, roles, ambient_fraction)
    return field


def pad_gene_count(gene_count: int) -> int:
    """Round up, so that data sets with similar gene counts share their compiled programs."""
    return -(-gene_count // _GENE_BLOCK_SIZE) * _GENE_BLOCK_SIZE


def create_resting_field(states: States, gene_count: int) -> Field:
    zeros = np.zeros((len(states.centres), gene_count), states.centres.dtype)
    return Field(states, np.zeros(states.centres.shape, zeros.dtype), zeros, zeros, zeros)


def sum_channels(channels: Any) -> Any:
    """Add unspliced and spliced RNA, for a model that distinguishes them."""
    return jax.tree.reduce(jnp.add, channels)


def compute_state_sums(
    field: Field,
    model: Baseline | Splicing,
    cells: LabeledCells,
    position: Float[AnyArray, "cells dims"],
) -> tuple[ExpressionSums, VelocitySums]:
    """Sum each cell's mean velocity over its labeling, which is (total - old exp(gamma t)) / t.

    That mean belongs to the path that `field` traces back, and not to its end. Its weight is its
    precision over sqrt(t), because a long labeling averages over more states.
    """
    new, total = sum_channels(cells.new), sum_channels(cells.total)
    size, durations = cells.size_factor[:, None], cells.durations[:, None]
    duration_indicator = jax.nn.one_hot(cells.level, len(durations), dtype=size.dtype)
    hours = duration_indicator @ durations
    harvest_weights, path_weights = _trace_state_weights(field, position, hours)
    total_residual = total - (size * harvest_weights) @ field.level
    expression_sums = ExpressionSums(
        residual=harvest_weights.T @ total_residual,
        position=harvest_weights.T @ (size * position),
        overlap=harvest_weights.T @ (size * harvest_weights),
        squares=(1 / (cells.size_factor + EPSILON)) @ total_residual**2,
        cell_count=jnp.sign(size).sum(),
    )

    new_mean = sum_channels(model.mean(jnp.where(durations > 0, durations, 1)))
    total_per_new = sum_channels(model.steady_state()) / new_mean
    precision = durations * jnp.maximum(total_per_new - 1, 1e-6)
    exposure = size * duration_indicator
    synthesis = new * (duration_indicator @ total_per_new)
    assert field.excess_decay is not None
    apparent_change = path_weights @ (field.change + field.excess_decay)
    residual = synthesis - total - exposure @ precision * apparent_change
    weights = jnp.sqrt(hours) * path_weights
    return expression_sums, VelocitySums(
        synthesis=weights.T @ synthesis,
        decay=weights.T @ total,
        weight=weights.T @ exposure @ precision,
        overlap=weights.T @ (size * path_weights),
        squares=hours[:, 0] @ residual**2,
    )


def _trace_state_weights(
    field: Field, position: Float[AnyArray, "cells dims"], hours: Float[Array, "cells 1"]
) -> tuple[Float[Array, "cells states"], Float[Array, "cells states"]]:
    """Return the state weights at harvest, and their mean over the labeling by Simpson's rule."""
    step_hours = hours / (len(_SIMPSON_WEIGHTS) - 1)

    def step_back(position: Array, _: None) -> tuple[Array, Array]:
        weights = field.states(position)
        return position - step_hours * (weights @ field.drift), weights

    start = jnp.asarray(position, jnp.result_type(position, hours, field.drift))
    weights = jax.lax.scan(step_back, start, length=len(_SIMPSON_WEIGHTS))[1]
    return weights[0], jnp.tensordot(_SIMPSON_WEIGHTS, weights, axes=1)


def solve_field(
    previous: Field,
    expression_sums: ExpressionSums,
    velocity_sums: VelocitySums,
    roles: GeneRoles,
    ambient_fraction: Float[AnyArray, ""] | float,
) -> Field:
    """Solve both regressions, from the sums that were computed with the `previous` field."""
    prior_factor = _factorize_prior(previous.states)
    expression = _fit_expression(expression_sums, previous.level, prior_factor, roles.reference)
    change, excess_decay = _fit_change(
        velocity_sums, prior_factor, expression, roles, ambient_fraction
    )
    drift = change @ expression.loadings
    return Field(previous.states, drift, expression.level, change, excess_decay)


def _factorize_prior(states: States) -> StateMatrix:
    """Compute the Cholesky factor of an exponential covariance, which allows kinks."""
    squared_distance = ((states.centres[:, None] - states.centres) ** 2).sum(axis=-1)
    distance = jnp.sqrt(squared_distance / (squared_distance.mean() + EPSILON))
    jitter = 1e-4 * jnp.eye(len(distance), dtype=distance.dtype)
    covariance = jnp.exp(-distance / _PRIOR_LENGTH_SCALE) + jitter
    return jnp.linalg.cholesky(covariance, symmetrize_input=False)


def _fit_expression(
    sums: ExpressionSums,
    previous_level: Float[AnyArray, "states genes"],
    prior_factor: StateMatrix,
    reference: Float[AnyArray, " genes"],
) -> _ExpressionFit:
    modes = compute_modes(sums.overlap, prior_factor)
    size = sums.overlap.sum(axis=1, keepdims=True)
    mean_residual = sums.residual.sum(axis=0) / size.sum()
    variation = modes.basis.T @ (sums.residual - size * mean_residual)
    scatter = sums.squares - size.sum() * mean_residual**2 - (variation**2).sum(axis=0)
    noise = jnp.sqrt(jnp.maximum(scatter, 1e-5 * sums.squares) / sums.cell_count + EPSILON)
    total = sums.residual + sums.overlap @ previous_level
    level, programs, coefficients = smooth_expression(total, size, noise, modes, reference)

    mean_position = sums.position.sum(axis=0) / size.sum()
    position = modes.basis.T @ (sums.position - size * mean_position)
    loadings = regress_position(coefficients * reference, position, reference.sum())
    return _ExpressionFit(level, programs * noise, loadings / noise[:, None])


def _fit_change(
    sums: VelocitySums,
    prior_factor: StateMatrix,
    expression: _ExpressionFit,
    roles: GeneRoles,
    ambient_fraction: Float[AnyArray, ""] | float,
) -> tuple[StateGeneMatrix, StateGeneMatrix]:
    """Return the velocity, and the excess decay of the genes whose decay varies."""
    reference, varying_decay = roles
    modes = compute_modes(sums.overlap, prior_factor)
    mass = sums.overlap.sum(axis=1, keepdims=True)
    noise = jnp.sqrt(sums.squares * mass.sum() + EPSILON) / sums.weight.sum(axis=0)
    programs = orthonormalize_programs(expression.programs / noise, reference)
    synthesis = sums.synthesis / (sums.weight + EPSILON) / noise
    # Ambient RNA has the mean composition and no label, which resembles motion away from the mean.
    ambient_effect = sums.decay - mass * sums.decay.sum(axis=0) / mass.sum()
    decay = (sums.decay + ambient_fraction * ambient_effect) / (sums.weight + EPSILON) / noise
    synthesis /= _estimate_relative_efficiency(
        *(
            jnp.multiply(reference, values)
            for values in (synthesis, decay, expression.level / noise, programs)
        )
    )
    noisy = modes.basis.T @ (mass * (synthesis - decay))
    shared, specific = denoise_coefficients(noisy, modes, programs, reference)
    excess_decay = shrink_columns(noisy - shared, modes.prior_variance**_DECAY_SMOOTHNESS)
    coefficients = (shared + (1 - varying_decay) * specific, varying_decay * excess_decay)
    return modes.basis @ coefficients[0] * noise, modes.basis @ coefficients[1] * noise


def _estimate_relative_efficiency(
    synthesis: StateGeneMatrix, decay: StateGeneMatrix, level: StateGeneMatrix, programs: Programs
) -> Float[Array, "states 1"]:
    """Estimate each state's labeling efficiency relative to the fit's. Inputs are in noise units.

    True velocity lies along the `programs`, or along `level` where the whole cell grows. An
    efficiency of e adds (e - 1) times `decay` in every gene, so orthogonally to those directions
    the slope of velocity on decay is e - 1. The slope is applied where much of the decay is
    orthogonal, and where it explains much of the orthogonal velocity.
    """
    vectors = jnp.stack([synthesis - decay, decay, level], axis=1)
    vectors -= vectors @ programs.T @ programs
    gram = vectors @ vectors.mT
    orthogonal_fraction = gram[:, 1, 1] / ((decay**2).sum(axis=1) + EPSILON)
    growth = gram[:, 2:]
    gram -= growth.mT * growth / (gram[:, 2:, 2:] + EPSILON)
    slope = gram[:, 0, 1] / (gram[:, 1, 1] + EPSILON)
    explained_fraction = (slope * gram[:, 0, 1] / (gram[:, 0, 0] + EPSILON)).clip(0, 1)
    weight = _compute_correction_weight(orthogonal_fraction)
    weight *= _compute_correction_weight(explained_fraction)
    return (1 + weight * slope).clip(*_EFFICIENCY_BOUNDS)[:, None]


def _compute_correction_weight(fraction: Float[Array, " states"]) -> Float[Array, " states"]:
    return fraction**4 / (fraction**4 + _HALF_WEIGHT_FRACTION**4)
