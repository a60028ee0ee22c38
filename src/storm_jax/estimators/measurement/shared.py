"""The parameters that all genes share, and their posterior.

The full model is fitted by Fisher scoring, with variance components by REML. The estimate is that
of the simplest model that fits about as well, so that clean data get no correction. The posterior
draws come from the full model whichever is selected, so a parameter that the design cannot
determine widens the intervals.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import block_diag
from scipy.optimize import nnls
from scipy.special import chdtri

from storm_jax.estimators.measurement.bound import (
    DRAW_COUNT,
    LAG_PRIOR_SD,
    THYMINE_SD,
    LossPrior,
    compute_thymine_slope,
)
from storm_jax.estimators.measurement.likelihood import COMMON_COLUMNS
from storm_jax.estimators.measurement.population import Population, Variances

Vector: TypeAlias = Float[np.ndarray, " parameters"]
"""Each sample's loss, then the `COMMON_COLUMNS`, then each sample's timing."""
Matrix: TypeAlias = Float[np.ndarray, "parameters parameters"]

BOUNDED_COMMON_COUNT = 4
"""The lag, the washout delay, the background and the dropout. The others are nuisances."""

_SAMPLE_SD = 0.1
"""The prior spread of the log efficiency between samples, unless replicates show a smaller one.

A larger one would let the samples of a short pulse stand in for the lag.
"""
_TIMING_SD = 0.02
"""No sample follows the model exactly, however many genes measure it. This error is the minimum."""
_WASHOUT_PRIOR_SD = 1.0
_BACKGROUND_PRIOR_SD = 0.005
_CURVATURE_PRIOR_SD = 0.1
_MAX_CURVATURE_SD = 0.3
"""The likelihood is linear in a gene's curvature, which holds up to about this value."""
_NEGLIGIBLE_LAG, _NEGLIGIBLE_LOSS = 0.03, 0.01
"""Genes that change transcription mimic a lag of these hours, or a loss of this size."""
_MAX_HETEROGENEITY = 0.45
"""Where cells differ more than this, most genes are switching on or off. The population's curves
then mimic any fault of the label, so a correction needs far stronger evidence."""
_SIGNIFICANCE = 0.01
_FIXED_SD = 1e-5
_FIXED_LOSS_SD = 1e-3
_MAX_LOSS_STEP = 0.3
_MAX_ITERATIONS = 50
_TOLERANCE = 0.1
"""Of the last step, in posterior standard deviations."""


class Terms(NamedTuple):
    """Which parameters are free. `samples` are their differences in efficiency."""

    efficiency: bool = False
    samples: bool = False
    lag: bool = False
    washout_delay: bool = False
    background: bool = False
    dropout: bool = False


class Problem(NamedTuple):
    populations: Sequence[Population]
    """Those with several samples."""
    window: Int[np.ndarray, " samples"]
    """Equal for replicates: samples of one population, pulse and chase."""
    terms: Terms
    forced: Terms
    stated: Float[np.ndarray, " bounded_common"]
    """The values of parameters that are not free, which are also the lower bounds."""
    max_lag: float
    max_washout_delay: float
    loss_prior: LossPrior
    loss_weights: Float[np.ndarray, " samples"]
    """Of the mean loss that `loss_prior` is about."""
    dropout_prior: tuple[float, float]
    """The mean and the standard deviation of the dropout that remains after its correction."""
    applied_dropout: float
    initial_loss: float
    noise_prior_sd: float
    composition_error: Float[np.ndarray, " samples"]
    """The standard error of each sample's log labeled fraction, from the draw of its cells."""
    heterogeneity: float
    """The coefficient of variation of the labeled fraction between cells, beyond Poisson's."""
    has_discrepancy: bool = True
    """Whether there may be a mean curvature, and more than the minimum error in the hours."""
    is_loss_fixed: bool = False
    """Whether the mean loss is that of `loss_prior`, with at most the typical spread of genes."""

    @property
    def sample_count(self) -> int:
        return len(self.window)

    @property
    def has_several_windows(self) -> bool:
        return any(population.has_several_windows for population in self.populations)

    @property
    def bounded_count(self) -> int:
        return self.sample_count + BOUNDED_COMMON_COUNT

    @property
    def lower_bounds(self) -> Float[np.ndarray, " bounded"]:
        return np.append(np.zeros(self.sample_count), self.stated)

    def build_basis(self, terms: Terms) -> Float[np.ndarray, "bounded free"]:
        """Non-negative combinations of its columns are the feasible deviations from the bounds."""
        identity = np.eye(self.sample_count)
        by_loss = identity if terms.samples else np.ones((self.sample_count, int(terms.efficiency)))
        return block_diag(by_loss, np.eye(BOUNDED_COMMON_COUNT)[:, np.array(terms[2:])])


class Quadratic(NamedTuple):
    """A normal approximation to the posterior, without its bounds."""

    mean: Vector
    covariance: Matrix

    def compute_whitening(self, size: int) -> Matrix:
        """Of the first `size` parameters, with the others marginalised."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance[:size, :size]))


class State(NamedTuple):
    point: Vector
    variances: Variances
    sample_variance: float
    timing_variance: float
    populations: Sequence[Population]
    quadratic: Quadratic | None = None
    converged: bool = False


class SharedFit(NamedTuple):
    point: Vector
    draws: Float[np.ndarray, "draws bounded"]
    selected: Terms
    variances: Variances
    converged: bool


def fit_shared_parameters(problem: Problem) -> SharedFit:
    sample_count = problem.sample_count
    point = np.append(problem.lower_bounds, np.zeros(1 + sample_count))
    point[:sample_count] = problem.initial_loss * problem.terms.efficiency
    variances = Variances(0.15**2, _CURVATURE_PRIOR_SD**2, 0.05**2)
    state = State(point, variances, _SAMPLE_SD**2, _TIMING_SD**2, problem.populations)

    full_terms = problem.terms._replace(dropout=False)
    full = _maximise(problem, state, full_terms)
    if _contradicts_bound(problem, full):
        problem = problem._replace(is_loss_fixed=True)
        full = _maximise(problem, state, full_terms)
    assert full.quadratic is not None
    selected = _select_terms(problem, full.quadratic)
    best = full._replace(point=_solve_bounded(problem, full.quadratic, selected)[0])
    if any(selected):
        # The estimators assume the model, so the estimate must fit without a discrepancy.
        best = _maximise(problem._replace(has_discrepancy=False), best, selected)
    if problem.terms.lag and selected.efficiency and not problem.has_several_windows:
        best.point[sample_count] = min(problem.loss_prior.lag, problem.max_lag)
    draws = _draw_posterior(problem, full.quadratic)
    return SharedFit(best.point, draws, selected, best.variances, full.converged and best.converged)


def _contradicts_bound(problem: Problem, state: State) -> bool:
    """Whether the mean loss exceeds its bound, and genes differ more than thymines explain.

    If slow genes have curves that bend early, the likelihood prefers a mode in which all genes are
    fast and differ in efficiency instead. The curves then do not measure the efficiency.
    """
    if problem.loss_prior.draws is None or not problem.has_several_windows:
        return False
    mean_loss = state.point[: problem.sample_count] @ problem.loss_weights
    max_loss = np.quantile(problem.loss_prior.draws[0], 0.975)
    return bool(mean_loss > max_loss and state.variances.efficiency > THYMINE_SD**2)


def _maximise(problem: Problem, state: State, terms: Terms) -> State:
    step_size, last_step = 1.0, np.zeros_like(state.point)
    for _ in range(_MAX_ITERATIONS):
        previous, state = state, _expand_posterior(problem, state)
        assert state.quadratic is not None
        step = _solve_bounded(problem, state.quadratic, terms)[0] - state.point
        error = np.sqrt(np.diag(state.quadratic.covariance))
        # The likelihood has kinks in the washout delay, across which full steps would oscillate.
        is_reversed = (step / error) @ (last_step / error) < 0
        step_size = step_size / 2 if is_reversed else min(1, 1.2 * step_size)
        loss_step = np.abs(step[: problem.sample_count]).max()
        last_step = step * step_size / max(1, loss_step / _MAX_LOSS_STEP)
        state = state._replace(point=state.point + last_step)
        sd_change = np.abs(np.sqrt(state.variances) - np.sqrt(previous.variances)).max()
        if np.abs(last_step / error).max() < _TOLERANCE and sd_change < 0.002:
            return state._replace(converged=True)
    return state._replace(converged=False)


def _expand_posterior(problem: Problem, state: State) -> State:
    """Update the latent values and the variance components, and expand around `state.point`."""
    sample_count = problem.sample_count
    prior_mean, information = _build_prior(problem, state)
    score = information @ (prior_mean - state.point)
    squares, degrees_of_freedom, populations = np.zeros(3), np.zeros(3), []
    for population in state.populations:
        population, expansion = population.expand(state.point, state.variances)
        indices = population.index_parameters(sample_count)
        score[indices] += expansion.score
        information[np.ix_(indices, indices)] += expansion.information
        squares += expansion.squares
        degrees_of_freedom += expansion.degrees_of_freedom
        populations.append(population)
    covariance = np.linalg.inv(information)
    quadratic = Quadratic(state.point + covariance @ score, (covariance + covariance.T) / 2)

    # Each variance component has a prior with the weight of one degree of freedom.
    loss = state.point[:sample_count]
    efficiency_sd = THYMINE_SD * compute_thymine_slope(np.exp(-loss.mean()))
    prior_variances = np.square([efficiency_sd, _CURVATURE_PRIOR_SD, problem.noise_prior_sd])
    variances = Variances(*(squares + prior_variances) / (degrees_of_freedom.clip(0) + 1))
    variances = variances._replace(curvature=min(variances.curvature, _MAX_CURVATURE_SD**2))
    if problem.is_loss_fixed:
        variances = variances._replace(efficiency=min(variances.efficiency, THYMINE_SD**2))
    centring = np.eye(sample_count) - 1 / sample_count
    unexplained = np.sum(centring * covariance[:sample_count, :sample_count])
    measured_count = sample_count - 1 - unexplained / state.sample_variance
    sample_variance = (loss @ centring @ loss + _SAMPLE_SD**2) / (max(measured_count, 0) + 1)
    sample_variance = min(sample_variance, _SAMPLE_SD**2)
    excess = np.mean(state.point[-sample_count:] ** 2 - problem.composition_error**2)
    timing_variance = max(excess, _TIMING_SD**2)
    return State(state.point, variances, sample_variance, timing_variance, populations, quadratic)


def _build_prior(problem: Problem, state: State) -> tuple[Vector, Matrix]:
    """The mean and the precision. A parameter that is not free is held by a narrow prior."""
    sample_count, terms = problem.sample_count, problem.terms
    dropout_mean, dropout_sd = problem.dropout_prior
    common_mean = np.append(problem.stated, 0) + np.eye(len(COMMON_COLUMNS))[3] * dropout_mean
    common_sd = [LAG_PRIOR_SD, _WASHOUT_PRIOR_SD, _BACKGROUND_PRIOR_SD, dropout_sd]
    # Genes that all change alike have a mean curvature, of the order of its spread.
    # In a chase it is confounded with the samples' efficiencies, which then stand in for it.
    has_curvature = problem.has_discrepancy and not problem.max_washout_delay
    common_sd.append(state.variances.curvature**0.5 / 3)
    sd = np.where([*terms[2:], has_curvature], common_sd, _FIXED_SD)

    loss_sd = _FIXED_LOSS_SD if problem.is_loss_fixed else problem.loss_prior.sd
    by_loss = np.outer(problem.loss_weights, problem.loss_weights) / loss_sd**2
    weight = 1 / (state.sample_variance + _measure_failures(problem, state.point) ** 2)
    by_loss += np.diag(weight) - np.outer(weight, weight) / weight.sum()
    if not terms.efficiency:
        by_loss = np.eye(sample_count) / _FIXED_SD**2
    timing_variance = state.timing_variance if problem.has_discrepancy else _TIMING_SD**2
    timing_variance = timing_variance + problem.composition_error**2
    precision = block_diag(by_loss, np.diag(sd**-2), np.diag(1 / timing_variance))
    loss_mean = np.full(sample_count, problem.loss_prior.mean * terms.efficiency)
    return np.concatenate([loss_mean, common_mean, np.zeros(sample_count)]), precision


def _measure_failures(problem: Problem, point: Vector) -> Float[np.ndarray, " samples"]:
    """How far each sample's loss exceeds its replicates', beyond what the prior spread explains.

    Such a sample gets a wider prior, so that it does not move its replicates or the lag.
    """
    loss = point[: problem.sample_count]
    best = np.full(problem.window.max() + 1, np.inf)
    np.minimum.at(best, problem.window, loss)
    return (loss - best[problem.window] - 3 * _SAMPLE_SD).clip(0)


def _solve_bounded(problem: Problem, quadratic: Quadratic, terms: Terms) -> tuple[Vector, float]:
    """The mode with only `terms` free, and its squared distance from the unconstrained mode."""
    size, lag_index = problem.bounded_count, problem.sample_count
    whitening, mean = quadratic.compute_whitening(size), quadratic.mean[:size]
    origin = problem.lower_bounds
    bounded = _project(whitening, problem.build_basis(terms), origin, mean)
    for index, name in enumerate(("lag", "washout_delay"), start=lag_index):
        if getattr(terms, name) and bounded[index] > getattr(problem, f"max_{name}"):
            origin[index], terms = getattr(problem, f"max_{name}"), terms._replace(**{name: False})
            bounded = _project(whitening, problem.build_basis(terms), origin, mean)
    residual = whitening @ (bounded - mean)
    nuisances = quadratic.mean[size:] + quadratic.covariance[size:, :size] @ whitening.T @ residual
    return np.append(bounded, nuisances), residual @ residual


def _project(whitening: Matrix, basis: np.ndarray, origin: Vector, target: Vector) -> Vector:
    if not basis.size:
        return origin.copy()
    coefficients, _ = nnls(
        whitening @ basis, whitening @ (target - origin), maxiter=100 * len(basis)
    )
    return origin + basis @ coefficients


def _select_terms(problem: Problem, quadratic: Quadratic) -> Terms:
    sample_dof = max(1, problem.sample_count - 1)
    penalties = chdtri(
        [sample_dof if name == "samples" else 1 for name in Terms._fields], _SIGNIFICANCE
    )
    inflation = (problem.heterogeneity / _MAX_HETEROGENEITY) ** 8
    # An efficiency that the fastest genes have shown needs no further evidence.
    is_shown = (np.array(Terms._fields) == "efficiency") & (problem.loss_prior.mean > 0)
    penalties *= ~is_shown + inflation
    covariance, lag_index = quadratic.covariance.copy(), problem.sample_count
    covariance[lag_index, lag_index] += _NEGLIGIBLE_LAG**2
    by_sample = np.diag(_NEGLIGIBLE_LOSS**2 + problem.composition_error**2)
    covariance[:lag_index, :lag_index] += _NEGLIGIBLE_LOSS**2 + by_sample
    quadratic = quadratic._replace(covariance=covariance)

    def compute_cost(terms: Terms) -> float:
        return _solve_bounded(problem, quadratic, terms)[1] + penalties @ terms

    return min(_list_submodels(problem), key=compute_cost)


def _list_submodels(problem: Problem) -> Iterator[Terms]:
    allowed = problem.terms._replace(dropout=False)
    choices = [
        range(forced, free + 1) for forced, free in zip(problem.forced, allowed, strict=True)
    ]
    for choice in product(*choices):
        terms = Terms(*map(bool, choice))
        if terms.efficiency or not terms.samples:
            yield terms


def _draw_posterior(problem: Problem, quadratic: Quadratic) -> Float[np.ndarray, "draws bounded"]:
    """Normal draws projected onto the bounds, which leaves mass on a perfect label."""
    size, sample_count = problem.bounded_count, problem.sample_count
    covariance = quadratic.covariance[:size, :size]
    root = np.linalg.cholesky(covariance)
    normal = draw_standard_normal(size + 1)
    targets = quadratic.mean[:size] + normal[:, :size] @ root.T

    if problem.is_loss_fixed and problem.loss_prior.draws is not None:
        # The mean loss has the error of its prior, and the other parameters covary with it.
        by_loss = problem.loss_weights @ covariance[:sample_count]
        change = problem.loss_prior.draws[0] - targets[:, :sample_count] @ problem.loss_weights
        targets += np.outer(change, by_loss / (by_loss[:sample_count] @ problem.loss_weights))

    # A gradual uptake bends the curves as dropout does, so only the totals may inform that.
    mean, sd = problem.dropout_prior
    dropout = (mean + sd * normal[:, size]).clip(-problem.applied_dropout) * problem.terms.dropout
    targets += np.outer(dropout - targets[:, -1], covariance[-1] / covariance[-1, -1])
    origins = problem.lower_bounds + np.outer(dropout, np.arange(size) == size - 1)

    whitening = np.linalg.inv(root)
    basis = problem.build_basis(problem.terms._replace(dropout=False))
    draws = np.array(list(map(partial(_project, whitening, basis), origins, targets)))
    if not problem.has_several_windows and problem.loss_prior.draws is not None:
        # The likelihood adds nothing to the prior, whose own draws keep its skew.
        mean_loss, draws[:, sample_count] = problem.loss_prior.draws
        draws[:, :sample_count] += (mean_loss - draws[:, :sample_count] @ problem.loss_weights)[
            :, None
        ]
    upper = np.maximum([problem.max_lag, problem.max_washout_delay], problem.stated[:2])
    draws[:, sample_count : sample_count + 2] = draws[:, sample_count : sample_count + 2].clip(
        0, upper
    )
    return draws


def draw_standard_normal(size: int, seed: int = 0) -> Float[np.ndarray, "draws size"]:
    """Antithetic pairs with unit variance, which make quantiles of few draws more accurate."""
    half = np.random.default_rng(seed).standard_normal((DRAW_COUNT // 2, size))
    return np.vstack([half, -half]) / np.sqrt(np.mean(half**2, axis=0))
