"""One gene's decay rates and its transcription over time, by Fisher scoring.

Log alpha is a random walk along the timeline, around a trend that all genes share. The walk's
variance maximises the gene's own marginal likelihood, by MacKay's fixed point. Each stratum is a
sample with a random factor on the gene's counts. Those factors are eliminated from the linear
system one by one, so the cost is linear in the number of strata.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from _storm_common.solver import iterate_to_convergence
from storm_jax.data.strata import Design, Labeling
from storm_jax.data.sums import EXPOSURE, TOTAL, Sums
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.estimators.regression import (
    LOG_BOUNDS,
    Values,
    compute_labeled_mean,
    get_reported_names,
)
from storm_jax.estimators.time_course.timeline import compute_level_basis
from storm_jax.estimators.uncertainty import (
    LogRate,
    compute_sandwich_variance,
    invert_with_log_determinant,
)
from storm_jax.models.channels import Kinetics, build_model, unstack_channels
from storm_jax.models.poisson import clip_to_positive, compute_poisson_term

_MAX_ITERATIONS = 16
_TOLERANCE = 0.01
_MAX_STEP = 1.5
_MAX_DECREMENT = 1.0
"""The Newton decrement of a converged gene: its last step was within one standard error."""
_PRIOR_STEP_SD = 0.03
"""The walk's standard deviation, per square root of an hour, in a gene that shows no change."""
_PRIOR_STEP_DOF = 0.3
_STEP_DOF = 3.0
"""Steps have a t distribution, because genes switch and then stay constant."""
_INITIAL_LEVEL_PRECISION = 1e-6
_PRIOR_LOG_RATE, _PRIOR_LOG_RATE_SD = np.log(0.3), 3.0
"""A prior so wide that it matters only for a gene with no labeled or no old counts."""
_MIN_CHANGE_Z_SCORE, _MIN_LOG_CHANGE = 3.0, np.log(1.2)


class SharedEffects(NamedTuple):
    """The effects that all genes of a time course share, beyond the labeling."""

    log_alpha: Any = 0.0
    """The trend of log alpha, by knot."""
    log_size: Any = 0.0
    """The log of a factor on each stratum's size factors."""
    sample_noise: Any = 0.0
    """The standard deviation of a gene's log level between strata, due to sampling alone."""


class CourseFit(NamedTuple):
    """The time course of one gene, or of all along a leading axis."""

    log_rates: LogRate
    """With an axis over the `get_reported_names` of each epoch, after that of the genes."""
    converged: Bool[Any, " *genes"]
    means: Float[Any, "*genes strata counts"]
    """Labeled and then unlabeled, at size factor 1, with the samples' factors."""
    alpha: Float[Any, "*genes knots"]
    alpha_error: Float[Any, "*genes knots"]
    """The standard error of log alpha."""
    level: Float[Any, "*genes knots channels"]
    changed: Bool[Any, " *genes"]
    """Whether alpha differs significantly from its initial value at any knot."""
    marginal: Float[Any, " *genes"]
    """Laplace's approximation to the log marginal likelihood, up to a constant."""


class RandomWalkPrior(NamedTuple):
    """The hyperparameters of one gene's walk."""

    variance: Float[Array, " *genes"]
    weight: Float[Array, "*genes knots"]
    """The relative precision of each step: low for a jump."""

    def compute_precision(self, increments: Float[Array, "knots knots"]) -> Array:
        precision = increments.T * (self.weight / self.variance) @ increments
        return precision + _INITIAL_LEVEL_PRECISION * jnp.eye(len(precision))

    def compute_log_density(self, increments: Float[Array, "knots knots"]) -> Array:
        """Of a constant walk, including the priors of `variance` and `weight`."""
        log_weight, log_variance = jnp.log(self.weight), jnp.log(self.variance)
        steps = log_weight - log_variance + _STEP_DOF * (log_weight - self.weight)
        hyperprior = _PRIOR_STEP_DOF * (log_variance + _PRIOR_STEP_SD**2 / self.variance)
        return (increments.any(axis=1) @ steps - hyperprior) / 2

    def refit(self, increments: Array, walk: Array, covariance: Array) -> "RandomWalkPrior":
        """One fixed-point update, from the posterior mean and covariance of the `walk`."""
        squares = (increments @ walk) ** 2
        uncertainty = (increments @ covariance * increments).sum(axis=1)
        weight = (_STEP_DOF + 1) / (_STEP_DOF + (squares + uncertainty) / self.variance)
        dof = increments.any(axis=1) @ (1 - self.weight / self.variance * uncertainty)
        variance = (weight @ squares + _PRIOR_STEP_DOF * _PRIOR_STEP_SD**2) / (
            dof + _PRIOR_STEP_DOF
        )
        return RandomWalkPrior(variance, weight)


class GeneState(NamedTuple):
    """The iterate of one gene."""

    point: Float[Array, "*genes parameters"]
    """Each knot's log alpha less the trend, followed by each epoch's log rates."""
    sample_effects: Float[Array, "*genes strata"]
    """In units of the sample noise."""
    prior: RandomWalkPrior
    last_step: Float[Array, "*genes parameters"]
    damping: Float[Array, " *genes"]
    """Halved when a step reverses most of the last, as it can where a knot is barely observed."""


class LinearModel(NamedTuple):
    """One gene's log means to first order in its parameters, with the sample effects eliminated."""

    means: Float[Array, "*genes strata counts"]
    jacobian: Float[Array, "*genes strata counts parameters"]
    """Of the log means."""
    weight: Float[Array, "*genes strata counts"]
    """The information about each log mean, if the sample effects were known."""
    residual: Float[Array, "*genes strata counts"]
    """The derivative of the log-likelihood in each log mean."""
    effect_variance: Float[Array, "*genes strata"]
    """The posterior variance of each sample effect, given the parameters."""
    sample_noise: Float[Array, " *genes"]
    prior_precision: Float[Array, "*genes parameters parameters"]
    prior_gradient: Float[Array, "*genes parameters"]
    covariance: Float[Array, "*genes parameters parameters"]
    log_determinant: Float[Array, " *genes"]
    """Of the posterior precision of the parameters and the sample effects."""

    def apply_weights(self, log_changes: Float[Array, "strata counts columns"]) -> Array:
        """Multiply changes of the log means by their precision, net of the sample effects."""
        weighted = self.weight[..., None] * log_changes
        absorbed = self.sample_noise**2 * self.effect_variance[:, None] * weighted.sum(axis=1)
        return weighted - self.weight[..., None] * absorbed[:, None]

    def compute_effect_gradient(self, sample_effects: Array) -> Float[Array, " strata"]:
        return self.sample_noise * self.residual.sum(axis=1) - sample_effects

    def compute_net_residual(self, sample_effects: Array) -> Float[Array, "strata counts"]:
        """The residual once the sample effects have moved to their optimum."""
        effect_step = self.effect_variance * self.compute_effect_gradient(sample_effects)
        return self.residual - self.weight * self.sample_noise * effect_step[:, None]

    def compute_gradient(self, sample_effects: Array) -> Float[Array, " parameters"]:
        net_residual = self.compute_net_residual(sample_effects)
        return jnp.tensordot(net_residual, self.jacobian, 2) + self.prior_gradient

    def compute_effect_coupling(self) -> Float[Array, "strata parameters"]:
        """The decrease of each sample effect's optimum for a unit of each parameter."""
        coupling = (self.weight[..., None] * self.jacobian).sum(axis=1)
        return self.sample_noise * self.effect_variance[:, None] * coupling


class GeneProblem(eqx.Module):
    """One gene's counts, with the model to fit to them."""

    kinetics: Kinetics = eqx.field(static=True)
    schedule: Any
    """A `Schedule`, or another named tuple with its fields and its `compute_basis`."""
    effects: SharedEffects
    sums: Sums

    @property
    def knot_count(self) -> int:
        return len(self.schedule.timeline.end)

    @property
    def observed(self) -> Float[Array, "strata counts"]:
        # A count that a correction took below zero would draw its mean to zero without end.
        return jnp.hstack([self.sums.new, self.sums.total - self.sums.new]).clip(0)

    @property
    def exposure(self) -> Float[Array, "strata counts"]:
        return jnp.tile(self.sums.exposure, 2) * jnp.exp(self.effects.log_size)[:, None]

    @property
    def count_weight(self) -> Float[Array, "strata counts"]:
        """The inverse dispersion, or 0 for the labeled counts of a stratum without label."""
        design, channel_count = self.schedule.design, self.sums.new.shape[1]
        has_label = (design.since_label > design.ended)[:, None]
        is_counted = has_label | (jnp.arange(2 * channel_count) >= channel_count)
        return is_counted / _estimate_dispersion(self.sums)

    def compute_alpha(self, point: Array) -> Float[Array, " knots"]:
        return jnp.exp(point[: self.knot_count] + self.effects.log_alpha)

    def initialize(self) -> GeneState:
        point = _estimate_steady_point(self.sums, self.schedule)
        one = jnp.ones((), point.dtype)
        prior = RandomWalkPrior(one, jnp.ones(self.knot_count, point.dtype))
        return GeneState(point, jnp.zeros_like(self.observed[:, 0]), prior, 0 * point, one)

    def linearize(self, state: GeneState) -> LinearModel:
        alpha, noise = self.compute_alpha(state.point), self.effects.sample_noise
        basis_slopes, basis = jax.jacfwd(
            lambda log_rates: (self.schedule.compute_basis(self.kinetics, log_rates),) * 2,
            has_aux=True,
        )(state.point[self.knot_count :])
        means = clip_to_positive(basis @ alpha)
        rate_slopes = (alpha[:, None] * basis_slopes).sum(axis=-2)
        jacobian = jnp.concatenate([basis * alpha, rate_slopes], axis=-1) / means[..., None]
        means *= jnp.exp(noise * state.sample_effects)[:, None]

        weight = self.count_weight * self.exposure * means
        residual = self.count_weight * self.observed - weight
        effect_variance = 1 / (1 + noise**2 * weight.sum(axis=1))
        precision, gradient = self._compute_prior(state)
        # The precision stands in for the covariance, which is computed from the rest of the model.
        model = LinearModel(
            means, jacobian, weight, residual, effect_variance, noise, precision, gradient,
            precision, -jnp.log(effect_variance).sum(),
        )  # fmt: skip
        information = jnp.tensordot(jacobian, model.apply_weights(jacobian), ((0, 1), (0, 1)))
        covariance, log_determinant = invert_with_log_determinant(information + precision)
        return model._replace(
            covariance=covariance, log_determinant=model.log_determinant + log_determinant
        )

    def _compute_prior_deviation(self, point: Array) -> Float[Array, " parameters"]:
        initial_log_alpha = _estimate_steady_point(self.sums, self.schedule)[0]
        is_knot = jnp.arange(len(point)) < self.knot_count
        return point - jnp.where(is_knot, initial_log_alpha, _PRIOR_LOG_RATE)

    def _compute_prior(self, state: GeneState) -> tuple[Array, Array]:
        """The prior's precision, and the gradient of its log density."""
        walk_precision = state.prior.compute_precision(self.schedule.timeline.compute_increments())
        rate_precision = jnp.eye(len(state.point) - self.knot_count) / _PRIOR_LOG_RATE_SD**2
        precision = jax.scipy.linalg.block_diag(walk_precision, rate_precision)
        return precision, -precision @ self._compute_prior_deviation(state.point)

    def advance(self, state: GeneState, model: LinearModel) -> GeneState:
        """One damped step of Fisher scoring, followed by an update of the walk's prior."""
        step = model.covariance @ model.compute_gradient(state.sample_effects)
        effect_step = model.effect_variance * model.compute_effect_gradient(state.sample_effects)
        effect_step -= model.compute_effect_coupling() @ step
        largest = jnp.maximum(jnp.abs(step).max(), model.sample_noise * jnp.abs(effect_step).max())
        fraction = state.damping * jnp.minimum(1, _MAX_STEP / clip_to_positive(largest))
        reverses = fraction * step @ state.last_step < -state.last_step @ state.last_step / 2
        slowdown = jnp.where(reverses, 0.5, 1)
        fraction *= slowdown

        walk, log_rates = jnp.split(state.point + fraction * step, [self.knot_count])
        walk_covariance = model.covariance[: self.knot_count, : self.knot_count]
        return GeneState(
            jnp.append(walk, log_rates.clip(*LOG_BOUNDS.tolist())),
            state.sample_effects + fraction * effect_step,
            state.prior.refit(self.schedule.timeline.compute_increments(), walk, walk_covariance),
            fraction * step,
            state.damping * slowdown,
        )

    def compute_marginal(self, state: GeneState, model: LinearModel) -> Float[Array, ""]:
        """At the optimum that the linear model predicts."""
        expected = clip_to_positive(self.exposure * model.means)
        log_likelihood = (self.count_weight * compute_poisson_term(self.observed, expected)).sum()
        log_prior = state.prior.compute_log_density(self.schedule.timeline.compute_increments())
        log_prior += model.prior_gradient @ self._compute_prior_deviation(state.point) / 2
        log_prior -= state.sample_effects @ state.sample_effects / 2
        return (
            log_likelihood
            + log_prior
            + (compute_decrement(state, model) - model.log_determinant) / 2
        )

    def compute_label_jacobian(self, point: Array) -> Float[Array, "strata counts 2"]:
        """Each stratum's log means, differentiated in its own log efficiency and log uptake."""
        design, alpha = self.schedule.design, self.compute_alpha(point)

        def compute_means(uptake: Array) -> Array:
            schedule = self.schedule._replace(design=design._replace(uptake=uptake))
            return schedule.compute_basis(self.kinetics, point[self.knot_count :]) @ alpha

        means, by_uptake = jax.jvp(compute_means, (design.uptake,), (design.uptake,))
        labeled, _ = jnp.split(means, 2, axis=1)
        by_efficiency = jnp.hstack([labeled, -labeled])
        return jnp.stack([by_efficiency, by_uptake], axis=-1) / clip_to_positive(means)[..., None]


def compute_decrement(state: GeneState, model: LinearModel) -> Float[Array, ""]:
    """Newton's decrement: twice the gain in log density that a full step predicts."""
    gradient = model.compute_gradient(state.sample_effects)
    effect_gradient = model.compute_effect_gradient(state.sample_effects)
    return gradient @ model.covariance @ gradient + model.effect_variance @ effect_gradient**2


def compute_uptake_by_lag(design: Design) -> Float[Array, " strata"]:
    """The derivative of each stratum's log effective labeling time in the lag."""
    hours = design.began - design.ended - design.labeling.lag
    return jnp.where(hours > 0, -1 / hours, 0)


def fit_course(
    schedule: Any, sums: Sums, *, kinetics: Kinetics, effects: SharedEffects | None = None
) -> CourseFit:
    """Fit every gene of `sums`, given a `Schedule` and the effects that genes share."""
    shared = broadcast_shared(schedule, effects or SharedEffects())
    return _fit_genes(shared, sums, kinetics=kinetics)


def broadcast_shared(schedule: Any, effects: SharedEffects) -> tuple[Any, SharedEffects]:
    """Give the uptake and the effects their full shapes, so that one program serves all values."""
    by_stratum, by_knot = np.zeros_like(schedule.design.harvest), 0 * schedule.timeline.end
    design = schedule.design._replace(
        uptake=schedule.design.uptake + by_stratum,
        labeling=Labeling(*map(float, schedule.design.labeling)),
    )
    effects = SharedEffects(
        effects.log_alpha + by_knot, effects.log_size + by_stratum, float(effects.sample_noise)
    )
    return schedule._replace(design=design), effects


@vectorize_genes
def _fit_genes(shared: tuple[Any, SharedEffects], sums: Sums, *, kinetics: Kinetics) -> CourseFit:
    problem = GeneProblem(kinetics, *shared, sums)

    def update(carry: tuple) -> tuple[tuple, Array]:
        state = carry[-1]
        model = problem.linearize(state)
        following = problem.advance(state, model)
        prior_change = jnp.abs(jnp.log(following.prior.variance / state.prior.variance))
        return (state, model, following), jnp.maximum(compute_decrement(state, model), prior_change)

    # The last linear model leaves the loop with its state, so that it is compiled only once.
    initial = problem.initialize()
    empty_model = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.linearize, initial))
    state, model, _ = iterate_to_convergence(
        update,
        (initial, empty_model, initial),
        tolerance=_TOLERANCE,
        max_iterations=_MAX_ITERATIONS,
    ).state

    alpha, log_rates = problem.compute_alpha(state.point), state.point[problem.knot_count :]
    alpha_error = jnp.sqrt(jnp.diag(model.covariance)[: problem.knot_count])
    log_change = jnp.abs(jnp.log(alpha / alpha[0]))
    rates = jnp.exp(log_rates).reshape(len(problem.schedule.reported), -1)
    return CourseFit(
        _compute_log_rates(problem, state, model),
        compute_decrement(state, model) < _MAX_DECREMENT,
        model.means,
        alpha,
        alpha_error,
        compute_level_basis(kinetics, rates, problem.schedule.timeline) @ alpha,
        (log_change > jnp.maximum(_MIN_CHANGE_Z_SCORE * alpha_error, _MIN_LOG_CHANGE)).any(),
        problem.compute_marginal(state, model),
    )


def _compute_log_rates(problem: GeneProblem, state: GeneState, model: LinearModel) -> LogRate:
    """The reported rates, with their derivatives in the sums and in the labeling."""
    design, sums = problem.schedule.design, problem.sums

    def report_rates(log_rates: Array, values: Values, labeling: Array) -> tuple[Array, Array]:
        values = values.at[:, EXPOSURE].mul(jnp.exp(problem.effects.log_size)[:, None])
        relabeled = design._replace(labeling=Labeling(*labeling))
        rates = jnp.exp(log_rates).reshape(len(problem.schedule.reported), -1)
        logs = jax.vmap(lambda *epoch: _report_epoch(problem.kinetics, relabeled, values, *epoch))(
            rates, problem.schedule.reported
        )
        return logs.ravel(), logs.ravel()

    arguments = (state.point[problem.knot_count :], sums.values, jnp.array(design.labeling))
    (by_rates, by_values, by_labeling), logs = jax.jacrev(report_rates, (0, 1, 2), has_aux=True)(
        *arguments
    )
    response = by_rates @ model.covariance[problem.knot_count :]
    by_log_count = jnp.moveaxis(model.apply_weights(model.jacobian) @ response.T, -1, 0)

    by_new, by_old = jnp.split(
        by_log_count / clip_to_positive(problem.exposure * model.means), 2, -1
    )
    by_exposure = -sum(jnp.split(by_log_count, 2, -1)) / clip_to_positive(sums.exposure)
    influence = by_values + jnp.stack([by_new - by_old, by_old, by_exposure], axis=-2)

    by_stratum_label = -(by_log_count[..., None] * problem.compute_label_jacobian(state.point)).sum(
        2
    )
    by_efficiency = by_stratum_label[..., 0].sum(axis=1) / design.labeling.efficiency
    by_lag = by_stratum_label[..., 1] @ compute_uptake_by_lag(design)
    by_labeling += jnp.stack([by_efficiency, by_lag], axis=1)

    prior_variance = (response @ model.prior_precision * response).sum(axis=1)
    prior_variance += ((model.sample_noise * by_log_count.sum(axis=2)) ** 2).sum(axis=1)
    variance = compute_sandwich_variance(influence, sums) + prior_variance
    # With few counts or cells the sandwich is noisy and too small, so Poisson's is its floor.
    posterior_variance = (response[:, problem.knot_count :] * by_rates).sum(axis=1)
    variance = variance.clip(posterior_variance / _estimate_dispersion(sums))
    return LogRate(logs, variance, influence, by_labeling)


def _report_epoch(
    kinetics: Kinetics, design: Design, values: Values, rates: Array, strata: Array
) -> Float[Array, " names"]:
    """The logs of the rates, and of the constant alpha that gives the new RNA of `strata`."""
    model, (new, total, exposure) = build_model(kinetics, rates), jnp.unstack(values, axis=1)
    new_per_alpha = (strata @ (exposure * compute_labeled_mean(model, design))).sum()
    reported = {
        "alpha": clip_to_positive((strata @ new).sum()) / clip_to_positive(new_per_alpha),
        "gamma": model.total_gamma(unstack_channels(strata @ total)),
    }
    reported |= dict(zip(kinetics.rate_names, rates, strict=True))
    stacked = jnp.stack([reported[name] for name in get_reported_names(kinetics)])
    return jnp.log(clip_to_positive(stacked))


def _estimate_dispersion(sums: Sums) -> Float[Array, ""]:
    """The variance of total counts between the cells of a stratum, relative to Poisson's."""
    products, total = sums.products.sum(axis=(2, 4)), sums.total.sum(axis=1)
    exposure = clip_to_positive(sums.exposure.sum(axis=1))
    mean, exposure_squares = total / exposure, products[:, EXPOSURE, EXPOSURE]
    squared_residuals = products[:, TOTAL, TOTAL] - 2 * mean * products[:, TOTAL, EXPOSURE]
    squared_residuals += mean**2 * exposure_squares
    poisson_expectation = total * (1 - exposure_squares / exposure**2)
    return (squared_residuals.sum() / (poisson_expectation.sum() + 1)).clip(1)


def _estimate_steady_point(sums: Sums, schedule: Any) -> Float[Array, " parameters"]:
    """A constant alpha, and rates that roughly give the gene's labeled and unspliced fractions."""
    design, exposure, total = schedule.design, sums.exposure[:, 0], sums.total.sum(axis=0) + 0.5
    labeled_fraction = (sums.new.sum().clip(0) + 0.5) / total.sum() / design.labeling.efficiency
    hours = jnp.average(design.since_label - design.ended, weights=exposure)
    gamma = -jnp.log1p(-labeled_fraction.clip(max=0.95)) / hours
    log_rates = jnp.log(gamma * total.sum() / total).clip(*LOG_BOUNDS.tolist())
    log_alpha = jnp.full_like(schedule.timeline.end, jnp.log(gamma * total.sum() / exposure.sum()))
    return jnp.append(log_alpha, jnp.tile(log_rates, len(schedule.reported)))
