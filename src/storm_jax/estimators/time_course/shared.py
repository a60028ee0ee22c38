"""The parameters that all genes of a time course share, fitted jointly with a panel of genes.

Three effects change the counts of every gene at a harvest, and they differ in how:

- a change in label uptake moves the labeled fraction, and leaves total RNA as it was;
- a change in transcription moves total RNA too, sooner in genes of higher gamma;
- relative size factors hide a change in the amount of RNA, which scales all counts alike.

Each iteration eliminates the genes' own parameters from one linear system (a Schur complement).
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from _storm_common.blocks import pad_axis
from _storm_common.compiling import enable_x64, jit_full_precision
from _storm_common.solver import iterate_to_convergence
from storm_jax.data.strata import Labeling
from storm_jax.data.sums import Sums
from storm_jax.estimators.time_course.course import (
    GeneProblem,
    GeneState,
    LinearModel,
    RandomWalkPrior,
    SharedEffects,
    broadcast_shared,
    compute_uptake_by_lag,
)
from storm_jax.estimators.time_course.timeline import Schedule
from storm_jax.models.channels import Kinetics

_PANEL_SIZE, _MIN_PANEL_SIZE = 256, 20
_MIN_LABELED_COUNT = 30
_LOG_SIZE_SD = 0.3
_LOG_UPTAKE_SD = 0.1
_CONSTRAINT_PRECISION = 1e8
_MIN_EFFICIENCY = 0.05
_INITIAL_SAMPLE_NOISE = 0.05
_MAX_STEP = 0.5
_MAX_ITERATIONS, _TOLERANCE = 60, 3e-3


class Parameters(NamedTuple):
    """A value, or a flag, for each block of shared parameters."""

    log_alpha: Any
    """By knot."""
    log_size: Any
    """By stratum."""
    log_uptake: Any
    """By stratum, with a mean of 0 over the labeled strata."""
    labeling: Any
    """The efficiency and the lag."""


class SharedFit(NamedTuple):
    """The result of `fit_shared_parameters`."""

    values: Parameters
    sample_noise: Float[Any, ""]
    covariance: Float[Any, "shared shared"]
    """Of the concatenated `values`, from the variation between genes and from the prior."""
    gamma_slopes: Float[Any, " shared"]
    """The derivatives of the mean log decay rate in them."""
    trend_prior: RandomWalkPrior
    """The trend in log alpha is a walk like each gene's, so it stays flat without evidence."""
    converged: Bool[Any, ""]

    @property
    def effects(self) -> SharedEffects:
        return SharedEffects(self.values.log_alpha, self.values.log_size, self.sample_noise)

    def apply_labeling(self, schedule: Schedule) -> Schedule:
        uptake, labeling = np.exp(self.values.log_uptake), Labeling(*self.values.labeling)
        return schedule._replace(design=schedule.design._replace(uptake=uptake, labeling=labeling))


def select_panel(courses: Sequence[Sums]) -> Sums | None:
    """The best-covered genes of the `courses`, concatenated, or None if there are too few."""
    parts = []
    for sums in courses:
        new, total = (counts.sum(axis=(1, 2)) for counts in (sums.new, sums.total))
        genes = np.lexsort((-new, -total))
        genes = genes[new[genes] >= _MIN_LABELED_COUNT][: _PANEL_SIZE // len(courses)]
        parts.append(jax.tree.map(itemgetter(genes), sums))
    panel = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return panel if len(panel.values) >= _MIN_PANEL_SIZE else None


def fit_shared_parameters(
    kinetics: Kinetics, schedule: Schedule, panel: Sums, is_free: Parameters
) -> SharedFit:
    """Estimate the free blocks, starting from the labeling of `schedule`, and the sample noise."""
    schedule, effects = broadcast_shared(schedule, SharedEffects())
    design, has_cells = schedule.design, panel.exposure.any(axis=(0, 2))
    timeline = schedule.timeline
    free_mask = np.concatenate(
        [
            is_free.log_alpha & (timeline.parent != np.arange(len(timeline.parent))),
            is_free.log_size & has_cells,
            is_free.log_uptake & has_cells & (design.began > design.ended),
            is_free.labeling,
        ]
    )
    initial = Parameters(*effects[:2], np.log(design.uptake), np.array(design.labeling))
    # With two harvests, a difference between samples cannot be told from a response.
    noise = _INITIAL_SAMPLE_NOISE * (len(np.unique(design.harvest[has_cells])) > 2)
    gene_weight = np.ones(len(panel.values))  # Padding has weight 0.
    panel = jax.tree.map(lambda array: pad_axis(array, _PANEL_SIZE, mode="edge"), panel)
    arguments = (schedule, panel, pad_axis(gene_weight, _PANEL_SIZE), free_mask, initial, noise)
    with enable_x64():
        return jax.device_get(_fit_jointly(kinetics, *jax.tree.map(np.asarray, arguments)))


class _GeneEvidence(NamedTuple):
    """One gene's terms in the local parameters: the trend, and three for each stratum."""

    model: LinearModel
    stratum_jacobian: Float[Array, "*genes strata counts 3"]
    """Of the log means, in the stratum's log size, log efficiency and log uptake."""
    score: Float[Array, "*genes local"]
    """With the gene's own parameters at their optimum."""
    stratum_information: Float[Array, "*genes strata 3 3"]
    cross_information: Float[Array, "*genes local parameters"]


class _JointState(NamedTuple):
    genes: GeneState
    fit: SharedFit


@partial(jit_full_precision, static_argnums=0)
def _fit_jointly(
    kinetics: Kinetics,
    schedule: Schedule,
    panel: Sums,
    gene_weight: Float[Array, " genes"],
    is_free: Bool[Array, " shared"],
    initial: Parameters,
    sample_noise: Float[Array, ""],
) -> SharedFit:
    def build_problem(fit: SharedFit, sums: Sums) -> GeneProblem:
        uptake, labeling = jnp.exp(fit.values.log_uptake), Labeling(*fit.values.labeling)
        design = schedule.design._replace(uptake=uptake, labeling=labeling)
        return GeneProblem(kinetics, schedule._replace(design=design), fit.effects, sums)

    def update(state: _JointState) -> tuple[_JointState, Array]:
        genes, fit = state
        evidence = jax.vmap(lambda sums, gene: _compute_evidence(build_problem(fit, sums), gene))(
            panel, genes
        )
        to_local = _build_local_map(build_problem(fit, panel).schedule)
        following = _take_shared_step(schedule, fit, evidence, gene_weight, to_local, is_free)
        step = jnp.concatenate(following.values) - jnp.concatenate(fit.values)
        models = jax.vmap(_shift_residual, (0, None))(evidence, to_local @ step)
        genes = jax.vmap(lambda sums, *gene: build_problem(fit, sums).advance(*gene))(
            panel, genes, models
        )
        factor = _refit_sample_noise(genes, models, gene_weight)
        genes = genes._replace(sample_effects=genes.sample_effects / factor)
        following = following._replace(sample_noise=factor * fit.sample_noise)
        error = jnp.maximum(jnp.abs(step).max(), jnp.abs(factor - 1) * fit.sample_noise)
        return _JointState(genes, following), error

    zeros = jnp.zeros(len(is_free))
    trend_prior = RandomWalkPrior(jnp.ones(()), jnp.ones(len(initial.log_alpha)))
    fit = SharedFit(initial, sample_noise, jnp.diag(zeros), zeros, trend_prior, jnp.array(False))
    genes = jax.vmap(lambda sums: build_problem(fit, sums).initialize())(panel)
    result = iterate_to_convergence(
        update, _JointState(genes, fit), tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
    )
    return result.state.fit._replace(converged=result.converged)


def _compute_evidence(problem: GeneProblem, state: GeneState) -> _GeneEvidence:
    model, knots = problem.linearize(state), slice(problem.knot_count)
    by_label = problem.compute_label_jacobian(state.point)
    jacobian = jnp.concatenate([jnp.ones_like(by_label[..., :1]), by_label], axis=-1)
    weighted = model.apply_weights(model.jacobian)
    stratum_cross = (jacobian[..., None] * weighted[:, :, None]).sum(axis=1)
    trend_cross = jnp.tensordot(model.jacobian[..., knots], weighted, ((0, 1), (0, 1)))
    cross = jnp.vstack([trend_cross, stratum_cross.reshape(-1, len(state.point))])

    gradient = model.compute_gradient(state.sample_effects)
    stratum_score = (model.compute_net_residual(state.sample_effects)[..., None] * jacobian).sum(1)
    score = jnp.append((gradient - model.prior_gradient)[knots], stratum_score)
    information = (jacobian[..., None] * model.apply_weights(jacobian)[:, :, None]).sum(axis=1)
    return _GeneEvidence(
        model, jacobian, score - cross @ (model.covariance @ gradient), information, cross
    )


def _build_local_map(schedule: Schedule) -> Float[Array, "local shared"]:
    """The derivatives of the local parameters in the concatenated `Parameters`."""
    design = schedule.design
    identity, zeros = jnp.eye(len(design.harvest)), jnp.zeros((len(design.harvest), 1))
    by_efficiency = zeros + 1 / design.labeling.efficiency
    rows = [
        jnp.hstack([identity, 0 * identity, zeros, zeros]),
        jnp.hstack([0 * identity, 0 * identity, by_efficiency, zeros]),
        jnp.hstack([0 * identity, identity, zeros, compute_uptake_by_lag(design)[:, None]]),
    ]
    by_stratum = jnp.stack(rows, axis=1).reshape(3 * len(identity), -1)
    return jax.scipy.linalg.block_diag(jnp.eye(len(schedule.timeline.end)), by_stratum)


def _sum_information(evidence: _GeneEvidence, gene_weight: Array) -> Float[Array, "local local"]:
    """The information about the local parameters, net of every gene's own."""
    cross, (_, stratum_count, _, _) = evidence.cross_information, evidence.stratum_information.shape
    knot_count = cross.shape[1] - 3 * stratum_count
    # The trend moves the means exactly as the gene's own log alpha does.
    with_trend = jnp.tensordot(gene_weight, cross[..., :knot_count], 1)
    blocks = jnp.tensordot(gene_weight, evidence.stratum_information, 1)
    within_strata = blocks[:, :, None] * jnp.eye(stratum_count)[:, None, :, None]
    within_strata = within_strata.reshape(3 * stratum_count, -1)
    information = jnp.hstack([with_trend, jnp.vstack([with_trend[knot_count:].T, within_strata])])
    absorbed = gene_weight[:, None, None] * cross @ evidence.model.covariance
    return information - jnp.tensordot(absorbed, cross, ((0, 2), (0, 2)))


def _build_prior_precision(
    schedule: Schedule, trend_prior: RandomWalkPrior, is_free: Array
) -> Float[Array, "shared shared"]:
    timeline = schedule.timeline
    increments = timeline.compute_increments()
    # No labeled count observes a knot between harvests, so the trend is linear across it. The
    # first knot stays free, for a prompt response.
    slopes = jnp.sign(increments) / (timeline.end - timeline.start)[:, None]
    is_free_knot = (timeline.end[:, None] == schedule.design.harvest).any(axis=1)
    is_free_knot |= timeline.start <= 0
    kinks = (slopes - slopes[timeline.parent]) * ~is_free_knot[timeline.parent, None]
    identity = jnp.eye(len(schedule.design.harvest))
    # The mean uptake is the common scale, which a joint maximum would bias towards a short label.
    has_uptake = is_free[-2 - len(identity) : -2]
    mean_constraint = _CONSTRAINT_PRECISION * jnp.outer(has_uptake, has_uptake)
    return jax.scipy.linalg.block_diag(
        trend_prior.compute_precision(increments) + _CONSTRAINT_PRECISION * kinks.T @ kinks,
        identity / _LOG_SIZE_SD**2,
        identity / _LOG_UPTAKE_SD**2 + mean_constraint,
        jnp.eye(2),
    )


def _take_shared_step(
    schedule: Schedule,
    fit: SharedFit,
    evidence: _GeneEvidence,
    gene_weight: Array,
    to_local: Array,
    is_free: Array,
) -> SharedFit:
    """One step of Fisher scoring in the free parameters, within the bounds of the labeling."""
    point, design = jnp.concatenate(fit.values), schedule.design
    precision = _build_prior_precision(schedule, fit.trend_prior, is_free)
    scores = gene_weight[:, None] * evidence.score @ to_local
    gradient = scores.sum(axis=0) - precision @ point.at[-2:].set(0)
    information = to_local.T @ _sum_information(evidence, gene_weight) @ to_local + precision

    durations = design.began - design.ended
    max_lag = 0.98 * jnp.where(durations > 0, durations, jnp.inf).min()
    lower = jnp.full_like(point, -jnp.inf).at[-2:].set(jnp.array([_MIN_EFFICIENCY, 0]))
    upper = jnp.full_like(point, jnp.inf).at[-2:].set(jnp.array([1, max_lag]))
    lower, upper = jnp.where(is_free, lower, point), jnp.where(is_free, upper, point)

    def invert_free(is_moving: Array) -> Array:
        both = is_moving & is_moving[:, None]
        return both * jnp.linalg.inv(jnp.where(both, information, jnp.eye(len(point))))

    inverse = invert_free(is_free)
    is_blocked = jnp.where(inverse @ gradient < 0, point <= lower, point >= upper)
    step = invert_free(is_free & ~is_blocked) @ gradient
    # The likelihood is steep towards no label at all, so a step goes at most half of that way.
    lag_step = step[-1] / jnp.maximum(max_lag - point[-1], 1e-9)
    largest = jnp.maximum(jnp.abs(step[:-1]).max(), jnp.maximum(lag_step, -step[-2] / point[-2]))
    point = (point + step * _MAX_STEP / jnp.maximum(largest, _MAX_STEP)).clip(lower, upper)

    centered = scores - gene_weight[:, None] * scores.sum(axis=0) / gene_weight.sum()
    covariance = inverse @ (centered.T @ centered + precision) @ inverse
    decay_response = evidence.cross_information @ evidence.model.covariance[..., -1:]
    gamma_slopes = -jnp.average(decay_response[..., 0], axis=0, weights=gene_weight) @ to_local
    sizes = np.cumsum([len(block) for block in fit.values[:-1]])
    values = Parameters(*jnp.split(point, sizes))
    knots = slice(len(values.log_alpha))
    trend_prior = fit.trend_prior.refit(
        schedule.timeline.compute_increments(), values.log_alpha, inverse[knots, knots]
    )
    return SharedFit(values, fit.sample_noise, covariance, gamma_slopes, trend_prior, fit.converged)


def _shift_residual(evidence: _GeneEvidence, local_step: Float[Array, " local"]) -> LinearModel:
    """The gene's linear model after a step in the shared parameters."""
    model, jacobian = evidence.model, evidence.stratum_jacobian
    trend_step, stratum_step = jnp.split(local_step, [len(local_step) - 3 * len(jacobian)])
    log_change = model.jacobian[..., : len(trend_step)] @ trend_step
    log_change += (jacobian * stratum_step.reshape(-1, 1, 3)).sum(axis=-1)
    return model._replace(residual=model.residual - model.weight * log_change)


def _refit_sample_noise(genes: GeneState, models: LinearModel, gene_weight: Array) -> Array:
    """The factor by which MacKay's fixed point changes the sample noise."""
    coupling = jax.vmap(LinearModel.compute_effect_coupling)(models)
    variance = models.effect_variance + (coupling @ models.covariance * coupling).sum(axis=-1)
    squares = gene_weight @ (genes.sample_effects**2).sum(axis=1)
    dof = gene_weight @ (1 - variance).sum(axis=1)
    return jnp.sqrt((squares + 1e-9) / (dof + 1e-9))
