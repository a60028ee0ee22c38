"""Estimate the hours between stages, together with each gene's gamma.

A cell's old RNA, corrected for decay, equals its total RNA one labeling duration earlier on the
tree. The curve of expression is noisy, and regressing on it would overestimate every gap. So one
half of the cells gives the residuals, and the other the curve's direction, as an instrumental
variable.
"""

from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from _storm_common.compiling import jit_full_precision
from _storm_common.errors import InputError, format_values
from _storm_common.forests import build_ancestor_matrix, find_node_roots
from _storm_common.matrices import get_stored_values, replace_stored_values, to_dense
from _storm_common.solver import iterate_to_convergence
from storm_jax.data.decay_screen import find_decay_driven_genes
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.ordering import PathParents
from storm_jax.data.strata import Labeling
from storm_jax.estimators.core.smoothing import EPSILON, compute_modes, smooth_expression
from storm_jax.estimators.trajectory.tree import Stages, sort_topologically

ByStratum: TypeAlias = Float[Array, "halves durations stages genes"]
ByStage: TypeAlias = Float[Array, "halves stages genes"]
PerStage: TypeAlias = Float[Array, " stages"]
PerGene: TypeAlias = Float[Array, " genes"]

_MAX_ITERATIONS = 40
_LOG_GAP_TOLERANCE = 2e-3
_MAX_LOG_GAP_STEP = 0.5
_LOG_GAMMA_BOUNDS = (-7, 2.5)
_TANGENT_HALF_WIDTH = 2.0  # In stages.
_PRIOR_TREE_HOURS, _PRIOR_LOG_HOURS_SD = 10.0, 2.0
_PRIOR_STEP_SD, _PRIOR_STAGE_SD = 0.15, 0.1  # Of the log hours per cell.
_MAX_RELATIVE_GAP = 2.5
"""Where expression is constant any long gap fits, so gaps stop at this multiple of the typical."""
_RESTING_DURATIONS = 100.0
"""The placeholder length of a tree at rest, in labeling durations. It gives steady-state rates."""
_SYSTEMATIC_ERROR = 0.05
"""The relative error that an imprecise order leaves in a length, at any number of cells."""
_MAX_LOG_ERROR = 0.5
"""A path whose log length has a larger standard error counts as not measured."""
_MIN_Z_SCORE = 5.0
_HALF_WEIGHT_AUTOCORRELATION = 0.4
_SCREEN_GROUP_COUNT = 8  # Consecutive stages are pooled to screen for genes whose decay varies.


class StageSums(NamedTuple):
    old: ByStratum
    total: ByStratum
    size: Float[Array, "halves durations stages 1"]
    gene_weight: PerGene
    """0 for the genes whose decay varies, and 1 for the others."""
    noise: PerGene
    """The standard deviation of the total count in one cell of size factor 1."""
    durations: Float[Array, " durations"]
    ancestors: Float[Array, "stages stages"]
    parent: Int[Array, " stages"]
    is_robust: Bool[Array, ""]
    """Whether genes whose decay seems to vary lose their weight."""


class Clock(NamedTuple):
    gap: PerStage
    """The hours since the parent stage, and 0 for a root."""
    covariance: Float[Array, "stages stages"]
    """Of the log gaps."""
    information: Float[Array, "stages stages"]
    """The data's contribution to the inverse of `covariance`."""
    is_capped: Bool[Array, " stages"]
    forward_z_score: PerStage
    """The speed along the order in the subtree of each stage, in standard errors."""
    is_moving: Bool[Array, ""]
    """Whether these gaps fit better than cells at rest."""
    converged: Bool[Array, ""]


class _Curves(NamedTuple):
    mean: Float[Array, "stages genes"]
    level: ByStage
    """Smoothed, in the other half of the cells."""
    steps: ByStage
    """Differences of `level` from the parent stage."""
    raw_steps: ByStage
    """Unsmoothed differences, in the same half."""


class _Linearization(NamedTuple):
    """The Gauss-Newton system in the log gaps, with log gamma profiled out."""

    score: PerStage
    information: Float[Array, "stages stages"]
    chi_square_gain: Float[Array, ""]
    """Over cells at rest."""
    gamma_step: PerGene
    """The step in log gamma at fixed gaps."""
    gamma_coupling: Float[Array, "stages genes"]
    """The decrease of `gamma_step` per unit step in each log gap."""


class _ClockState(NamedTuple):
    log_gap: PerStage
    log_gamma: PerGene
    is_capped: Bool[Array, " stages"]
    system: _Linearization
    step: PerStage
    step_size: Float[Array, ""]
    """Halved whenever a step reverses the previous one, since the residuals have kinks."""


class TimedTree(NamedTuple):
    """Stages with their hours, which start from 0 at each root."""

    stages: Stages
    clock: Clock
    noise: Float[np.ndarray, " genes"]

    @property
    def hours(self) -> Float[np.ndarray, " stages"]:
        """The hours at the midpoint of each stage."""
        return self._build_midpoint_matrix() @ self.clock.gap

    def compute_hours_error(self) -> Float[np.ndarray, " stages"]:
        terms = self._build_midpoint_matrix() * self.clock.gap
        variance = np.vecdot(terms @ self.clock.covariance, terms)
        return np.sqrt(variance + (_SYSTEMATIC_ERROR * self.hours) ** 2)

    def tabulate_paths(self, parent: PathParents) -> dict[str, np.ndarray]:
        """Tabulate each path's `start` and its length in `hours`, with a 95% interval."""
        clock, midpoints = self.clock, self._build_midpoint_matrix()
        ends = np.zeros((len(parent) + 1, len(clock.gap)))  # The last row is a root's parent.
        for path in sort_topologically(parent):
            ends[path] = ends[parent[path]]
            if len(stages := np.flatnonzero(self.stages.path == path)):
                ends[path] = midpoints[stages[-1]] + self._get_second_half(stages[-1])
        terms = (ends[:-1] - ends[parent]) * clock.gap
        hours = terms.sum(axis=1)
        fractions = terms / hours.clip(1e-9)[:, None]
        log_variance = np.vecdot(fractions @ clock.covariance, fractions) + _SYSTEMATIC_ERROR**2
        margin = np.exp(1.96 * np.sqrt(log_variance))

        membership = (self.stages.path == np.arange(len(parent))[:, None]).astype(float)
        information = np.vecdot(membership @ clock.information, membership)
        is_capped = membership @ clock.is_capped > 0
        is_measured = (information >= _MAX_LOG_ERROR**-2) & ~is_capped & clock.is_moving
        return {
            "parent": parent,
            "start": ends[parent] @ clock.gap,
            "hours": hours,
            "hours_low": np.where(is_measured, hours / margin, 0),
            "hours_high": np.where(is_measured, hours * margin, np.inf),
        }

    def _build_midpoint_matrix(self) -> Float[np.ndarray, "stages stages"]:
        """Express hours as sums of gaps. In a continuous order, a root stage has a first half."""
        ancestors = build_ancestor_matrix(self.stages.parent).astype(float)
        if self.stages.is_discrete:
            return ancestors
        roots = find_node_roots(self.stages.parent)
        return ancestors + np.array([self._get_second_half(root) for root in roots])

    def _get_second_half(self, stage: int | np.integer) -> Float[np.ndarray, " stages"]:
        """Express the time from a stage's midpoint to its end as half of its shortest next gap."""
        gap, children = self.clock.gap, np.flatnonzero(self.stages.parent == stage)
        if len(children):
            return 0.5 * (np.arange(len(gap)) == children[gap[children].argmin()])
        return 0.5 * (np.arange(len(gap)) == stage) * (not self.stages.is_discrete)


def time_stages(
    experiment: Experiment,
    labeling: Labeling,
    stages: Stages,
    is_second_half: Bool[np.ndarray, " cells"],
) -> TimedTree:
    """Estimate the hours of `stages`. The new counts of `experiment` are subject to `labeling`."""
    sums = _sum_stages(experiment, labeling, stages, is_second_half)
    clock = jax.device_get(fit_clock(sums))
    is_root, z_score = stages.parent < 0, clock.forward_z_score
    is_doubtful = is_root & (z_score < _MIN_Z_SCORE)
    if is_doubtful.any():
        # In a reversed order every changing gene resembles one whose decay varies.
        unweighted_clock = fit_clock(sums._replace(is_robust=jnp.array(False)))
        z_score = jax.device_get(unweighted_clock.forward_z_score)
    is_reversed = is_doubtful & (z_score < -_MIN_Z_SCORE)
    if is_reversed.any():
        raise InputError(
            "Expected cells to move along the trajectory; their labels show the opposite direction "
            f"from the root path {format_values(stages.path[is_reversed])}. Choose the root at the "
            "other end, or reverse the pseudotime."
        )
    return TimedTree(stages, clock, np.asarray(sums.noise))


def _sum_stages(
    experiment: Experiment,
    labeling: Labeling,
    stages: Stages,
    is_second_half: Bool[np.ndarray, " cells"],
) -> StageSums:
    effective_duration = (experiment.duration - labeling.lag).clip(0)
    durations, duration_index = np.unique(effective_duration, return_inverse=True)
    shape, is_placed = (2, len(durations), len(stages.parent)), stages.cell_stage >= 0
    indices = (is_second_half.astype(int), duration_index, stages.cell_stage.clip(0))
    *sums, squares = experiment.sum_blocks(
        partial(_sum_block, stratum_count=int(np.prod(shape))),
        np.ravel_multi_index(indices, shape),
        is_placed,
        description="Summing stages",
    )
    new, total, size = (values.reshape(*shape, -1) for values in sums)
    stage_total, stage_size = total.sum(axis=(0, 1)), size.sum(axis=(0, 1))
    variance = (squares - (stage_total**2 / stage_size).sum(axis=0)) / is_placed.sum()
    noise = np.sqrt(np.maximum(variance, stage_total.sum(axis=0) / size.sum()) + 1e-9)
    old = np.where(durations[:, None, None] > 0, total - new / labeling.efficiency, total)
    ancestors = build_ancestor_matrix(stages.parent)
    group_starts = np.unique(np.arange(_SCREEN_GROUP_COUNT) * shape[2] // _SCREEN_GROUP_COUNT)
    by_stage = ((total - old).sum(axis=(0, 1)), old.sum(axis=(0, 1)), stage_size[:, 0])
    is_excluded = find_decay_driven_genes(
        *(np.add.reduceat(values, group_starts) for values in by_stage)
    )
    floats = map(to_dense, (old, total, size, ~is_excluded, noise, durations, ancestors))
    return StageSums._make([*floats, stages.parent, np.array(True)])


def _sum_block(
    cells: Cells,
    stratum: Int[np.ndarray, " cells"],
    is_placed: Bool[np.ndarray, " cells"],
    stratum_count: int,
) -> tuple[np.ndarray, ...]:
    (new,), (total,), size = cells.new, cells.total, cells.size_factor
    arrays = (is_placed.astype(np.float32), stratum, np.arange(len(stratum) + 1))
    membership = sparse.csc_array(arrays, shape=(stratum_count, len(stratum)))
    squared = replace_stored_values(total, get_stored_values(total) ** 2)
    squares = (is_placed / size.clip(1e-9)) @ squared
    return membership @ to_dense(new), membership @ to_dense(total), membership @ size, squares


@jit_full_precision
def fit_clock(sums: StageSums) -> Clock:
    """Take Gauss-Newton steps from cells that are uniform in time and genes at steady state."""
    curves, has_parent, ancestors = _smooth_curves(sums), sums.parent >= 0, sums.ancestors
    stage_size = sums.size.sum(axis=(0, 1, 3))
    gap_size = (stage_size + stage_size[sums.parent]) / 2
    prior_mean = jnp.log(_PRIOR_TREE_HOURS * gap_size / (ancestors @ gap_size).max())
    prior_covariance = _PRIOR_LOG_HOURS_SD**2 + _PRIOR_STEP_SD**2 * ancestors @ ancestors.T
    prior_covariance += _PRIOR_STAGE_SD**2 * jnp.eye(len(ancestors), dtype=ancestors.dtype)
    prior_precision = jnp.linalg.inv(prior_covariance)

    # A gap across which expression changes more per cell than is typical may be longer too.
    distance = jnp.sqrt((curves.steps.prod(axis=0) / curves.mean).sum(axis=1).clip(EPSILON))
    relative_distance = distance / gap_size / jnp.median(distance / gap_size)
    relative_cap = prior_mean + jnp.log(_MAX_RELATIVE_GAP * jnp.maximum(1, relative_distance))

    def update_state(state: _ClockState) -> tuple[_ClockState, Array]:
        system = _linearize_residuals(sums, curves, state.log_gap, state.log_gamma)
        deviation = state.log_gap - prior_mean
        gradient = system.score - prior_precision @ deviation
        step = jnp.linalg.solve(system.information + prior_precision, gradient)
        step /= jnp.maximum(1, jnp.abs(step).max() / _MAX_LOG_GAP_STEP)
        weights = jnp.diag(system.information).clip(EPSILON)
        max_step = relative_cap + jnp.average(deviation, weights=weights) - state.log_gap
        is_capped, step = step > max_step, jnp.minimum(step, max_step)
        is_reversed = state.step_size * step @ state.step < -state.step @ state.step / 2
        step_size = jnp.where(is_reversed, state.step_size / 2, state.step_size)
        step *= step_size
        gamma_step = (system.gamma_step - step @ system.gamma_coupling).clip(-1, 1)
        log_gamma = (state.log_gamma + gamma_step).clip(*_LOG_GAMMA_BOUNDS)
        updated = _ClockState(state.log_gap + step, log_gamma, is_capped, system, step, step_size)
        updated = jax.tree.map(lambda new, old: new.astype(old.dtype), updated, state)
        return updated, jnp.abs(step).max()

    old, total = (counts.sum(axis=(0, 1, 2)) + 1 for counts in (sums.old, sums.total))
    mean_duration = sums.durations @ sums.size.sum(axis=(0, 2, 3)) / stage_size.sum()
    log_gamma = jnp.log(jnp.log(total / old.clip(1)).clip(1e-3) / mean_duration)
    shapes = jax.eval_shape(_linearize_residuals, sums, curves, prior_mean, log_gamma)
    empty_system = jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), shapes)
    state, converged, _ = iterate_to_convergence(
        update_state,
        _ClockState(
            prior_mean,
            log_gamma,
            jnp.zeros_like(has_parent),
            empty_system,
            0 * prior_mean,
            jnp.ones((), prior_mean.dtype),
        ),
        tolerance=_LOG_GAP_TOLERANCE,
        max_iterations=_MAX_ITERATIONS,
    )

    score, information = state.system.score, state.system.information
    expected_z_score = jnp.sqrt((ancestors * (information @ ancestors)).sum(axis=0).clip(EPSILON))
    is_moving = state.system.chi_square_gain > 0
    resting_gap = jnp.exp(prior_mean) / _PRIOR_TREE_HOURS * _RESTING_DURATIONS * mean_duration
    return Clock(
        gap=has_parent * jnp.where(is_moving, jnp.exp(state.log_gap), resting_gap),
        covariance=jnp.linalg.inv(information + prior_precision),
        information=information,
        is_capped=has_parent & state.is_capped,
        forward_z_score=expected_z_score - score @ ancestors / expected_z_score,
        is_moving=is_moving,
        converged=converged,
    )


def _smooth_curves(sums: StageSums) -> _Curves:
    def smooth_half(half: tuple[Array, Array]) -> Array:
        total, size = half
        modes = compute_modes(jnp.diag(size[:, 0]), sums.ancestors)
        level = smooth_expression(total, size, sums.noise, modes, jnp.ones_like(sums.noise)).level
        return jnp.maximum(level, 0.05 * level.mean(axis=0) + EPSILON)

    def subtract_parent(level: Array) -> Array:
        return (level - level[:, sums.parent]) * (sums.parent >= 0)[:, None]

    total, size = sums.total.sum(axis=1), sums.size.sum(axis=1)
    level = jax.lax.map(smooth_half, (total, size))
    raw_level = (total + 0.1 * level) / (size + 0.1)
    return _Curves(
        level.mean(axis=0), level[::-1], subtract_parent(level[::-1]), subtract_parent(raw_level)
    )


def _linearize_residuals(
    sums: StageSums, curves: _Curves, log_gap: PerStage, log_gamma: PerGene
) -> _Linearization:
    def count_crossed_gaps(log_gap: Array) -> Array:
        return _compute_gap_fractions(sums, log_gap).sum(axis=-1).ravel()

    def sum_steps(weights: Array, steps: Array) -> Array:
        return jnp.einsum("dst,htg->hdsg", weights, steps)

    fractions = _compute_gap_fractions(sums, log_gap)
    crossed_jacobian = jax.jacfwd(count_crossed_gaps)(log_gap)
    tangent_weights = _compute_tangent_weights(sums, fractions.sum(axis=-1))

    decay = jnp.exp(log_gamma) * sums.durations[:, None, None]
    survival, size = jnp.exp(-decay), sums.size
    residual = sums.old - survival * (sums.total - size * sum_steps(fractions, curves.raw_steps))
    weight = (size > 0) / (size * curves.mean * survival * (1 - survival) + 0.01)
    weight /= jnp.maximum(1, (weight * residual**2).sum(axis=(0, 1, 2)) / (size > 0).sum())
    # A gene whose decay varies leaves residuals that persist from stage to stage.
    by_stage = (jnp.sqrt(weight) * residual).sum(axis=(0, 1)) / jnp.sqrt(
        (size > 0).sum(axis=(0, 1))
    )
    by_stage -= by_stage.mean(axis=0)
    autocorrelation = ((sums.parent >= 0) @ (by_stage * by_stage[sums.parent])) / (
        (by_stage**2).sum(axis=0) + EPSILON
    )
    persistence = (autocorrelation.clip(0) / _HALF_WEIGHT_AUTOCORRELATION) ** 4
    weight *= jnp.where(sums.is_robust, sums.gene_weight / (1 + persistence), 1)

    def regress_over_genes(response: Array, predictor: Array) -> Array:
        covariance = (weight * predictor * response).sum(axis=-1, keepdims=True)
        return covariance / ((weight * predictor**2).sum(axis=-1, keepdims=True) + EPSILON)

    displacement = sum_steps(fractions, curves.steps)
    gamma_slope = -decay * survival * size * (curves.level[:, None] - displacement).clip(0)
    tangent = -survival * size * sum_steps(tangent_weights, curves.steps)
    raw_tangent = -survival * size * sum_steps(tangent_weights, curves.raw_steps)
    # A lower labeling efficiency in a stage resembles slower decay of all genes, and is no motion.
    tangent -= regress_over_genes(tangent, gamma_slope) * gamma_slope
    # Where this half does not confirm the other half's direction, that direction is noise.
    tangent *= regress_over_genes(raw_tangent, tangent).clip(0, 1)

    def project_on_gaps(values: Array) -> Array:
        by_stratum = (weight * tangent * values).sum(axis=0)
        return crossed_jacobian.T @ by_stratum.reshape(len(crossed_jacobian), -1)

    def project_on_gamma(values: Array) -> Array:
        return (weight * gamma_slope * values).sum(axis=(0, 1, 2))

    gamma_precision = project_on_gamma(gamma_slope) + 1

    def compute_chi_square(residual: Array) -> Array:
        absorbed = project_on_gamma(residual) ** 2 / gamma_precision
        return (weight * residual**2).sum() - absorbed.sum()

    gamma_step = project_on_gamma(residual) / gamma_precision
    coupling = project_on_gaps(gamma_slope)
    tangent_precision = (weight * tangent**2).sum(axis=(0, 3)).reshape(-1, 1)
    gap_information = crossed_jacobian.T @ (crossed_jacobian * tangent_precision)
    resting_residual = sums.old - survival * sums.total
    moving_residual = resting_residual + survival * size * displacement
    return _Linearization(
        score=project_on_gaps(residual).sum(axis=1) - coupling @ gamma_step,
        information=gap_information - coupling / gamma_precision @ coupling.T,
        chi_square_gain=compute_chi_square(resting_residual) - compute_chi_square(moving_residual),
        gamma_step=gamma_step,
        gamma_coupling=coupling / gamma_precision,
    )


def _compute_gap_fractions(
    sums: StageSums, log_gap: PerStage
) -> Float[Array, "durations stages stages"]:
    """Compute the fraction of each gap that a stage's cells crossed during their labeling."""
    gap, preceding_gaps = jnp.exp(log_gap), sums.ancestors * (sums.parent >= 0)
    hours = preceding_gaps @ gap
    label_start = hours - sums.durations[:, None]
    return ((hours - label_start[..., None]) / gap).clip(0, 1) * preceding_gaps


def _compute_tangent_weights(
    sums: StageSums, crossed_count: Float[Array, "durations stages"]
) -> Float[Array, "durations stages stages"]:
    """Weight the gaps around the start of each stratum's labeling with a triangular kernel."""
    depth = sums.ancestors.sum(axis=1)
    offset = (depth - crossed_count)[..., None] - (depth - 0.5)
    weights = (_TANGENT_HALF_WIDTH - jnp.abs(offset)).clip(0) * sums.ancestors * (sums.parent >= 0)
    return weights / (weights.sum(axis=-1, keepdims=True) + EPSILON)
