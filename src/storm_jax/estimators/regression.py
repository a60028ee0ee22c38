"""The one fit from sums: a Poisson regression of a gene's summed counts on its rates.

An estimator defines only its observed and expected counts. The solve, the profiled alpha and the
uncertainty of the rates follow from those by automatic differentiation.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from _storm_common.solver import Solution, solve_argmin
from storm_jax.data.strata import Design, Labeling
from storm_jax.data.sums import TOTAL, Sums
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.estimators.uncertainty import (
    LogRate,
    Outcome,
    PerGene,
    propagate_errors,
)
from storm_jax.models.channels import (
    Kinetic,
    Kinetics,
    compute_new_mean,
    compute_old_mean,
    unstack_channels,
)
from storm_jax.models.kinetics import RATE_BOUNDS
from storm_jax.models.poisson import clip_to_positive, compute_poisson_term

Values: TypeAlias = Float[Array, "strata kinds channels"]
LogRates: TypeAlias = Float[Array, " rates"]

LOG_BOUNDS = np.log(RATE_BOUNDS)
_GRID = np.linspace(LOG_BOUNDS[0], LOG_BOUNDS[1], 13)


class Terms(NamedTuple):
    observed: Float[Array, "strata counts"]
    expected: Float[Array, "strata counts"]
    model: Kinetic
    """With alpha profiled at its rates."""
    weight: ArrayLike = 1.0
    labeled: Float[Array, "strata channels"] | None = None
    """The mean labeled count at size factor 1, if it is not the model's own."""

    def compute_log_likelihood(self) -> Float[Array, ""]:
        terms = compute_poisson_term(self.observed, clip_to_positive(self.expected))
        return (self.weight * terms).sum()


class Regression(NamedTuple):
    """A regression problem. It is a static argument, so each one is compiled separately."""

    terms: Callable[[Kinetic, Design, Values, Any], Terms]
    """From the model at alpha = 1, a gene's sums, and the estimator's other inputs."""
    kinetics: Kinetics
    free: tuple[str, ...]
    """The rates to solve for. `terms` sets any other."""

    def compute_terms(
        self, log_rates: LogRates, design: Design, values: Values, inputs: Any
    ) -> Terms:
        ones = dict.fromkeys(self.kinetics.bounds, jnp.ones_like(log_rates[0]))
        rates = dict(zip(self.free, jnp.exp(log_rates), strict=True))
        return self.terms(self.kinetics(**ones | rates), design, values, inputs)


class Estimate(NamedTuple):
    rates: dict[str, LogRate]
    """Every parameter of the model, and `gamma`, the rate of total RNA."""
    converged: Bool[Any, " *genes"]
    at_bound: Bool[Any, " *genes"]
    labeled: Float[Any, "*genes strata channels"]
    """The labeled counts that the rates predict at size factor 1."""


def compute_labeled_mean(model: Kinetic, design: Design) -> Float[Array, "strata channels"]:
    """The RNA that was made during labeling, remains at the harvest and reads as labeled."""
    transcribed = compute_new_mean(model, design.since_label - design.ended)
    return design.labeling.efficiency * compute_old_mean(model, transcribed, design.ended)


def profile_alpha(model: Kinetic, observed: Array, expected_per_alpha: Array) -> Terms:
    """The terms on the alpha-stationary line, where expected and observed totals agree."""
    alpha = clip_to_positive(observed.sum()) / clip_to_positive(expected_per_alpha.sum())
    return Terms(observed, alpha * expected_per_alpha, replace_alpha(model, alpha))


def replace_alpha(model: Kinetic, alpha: Array) -> Kinetic:
    return eqx.tree_at(lambda module: module.alpha, model, alpha)


def solve_rates(
    design: Design,
    genes: tuple[Float[Any, "genes strata kinds channels"], Any],
    *,
    regression: Regression,
) -> Solution:
    """The optimal log rates. The search starts on a grid, because optima can be local."""
    return _solve(design, genes, regression=regression)


@vectorize_genes
def _solve(design: Design, gene: tuple[Values, Any], *, regression: Regression) -> Solution:
    def compute_loss(log_rates: LogRates, data: tuple) -> Array:
        return -regression.compute_terms(log_rates, *data).compute_log_likelihood()

    rate_count, dtype = len(regression.free), gene[0].dtype
    grid = jnp.asarray(list(product(_GRID, repeat=rate_count)), dtype)
    lower, upper = (jnp.full(rate_count, bound, dtype) for bound in LOG_BOUNDS)
    return solve_argmin(compute_loss, (design, *gene), grid, lower, upper)


@vectorize_genes
def linearise_rates(
    design: Design, gene: tuple[Sums, Any, Any, Solution], *, regression: Regression
) -> Estimate:
    """`gene` is its sums, the estimator's other inputs, their variance, and its solution."""
    sums, inputs, input_variance, (log_rates, _, converged) = gene
    names = get_reported_names(regression.kinetics)

    def compute_outcome(log_rates: LogRates, labels: Array, values: Values, inputs: Any) -> Outcome:
        relabeled = design._replace(labeling=Labeling(*labels))
        terms = regression.compute_terms(log_rates, relabeled, values, inputs)
        gamma = terms.model.total_gamma(unstack_channels(values[:, TOTAL].sum(axis=0)))
        logs = jnp.log(clip_to_positive(jnp.stack([getattr(terms.model, x, gamma) for x in names])))
        return Outcome(terms.observed, terms.expected, terms.weight, logs, terms)

    labels = jnp.array(design.labeling, log_rates.dtype)
    logs, terms = propagate_errors(
        compute_outcome, log_rates, labels, sums, (inputs, input_variance)
    )
    rates = dict(zip(names, map(LogRate, *logs), strict=True))
    rates["alpha"] = rates["alpha"].clip_variance(1 / sums.new.sum().clip(1))
    labeled = compute_labeled_mean(terms.model, design) if terms.labeled is None else terms.labeled
    return Estimate(rates, converged, is_on_bound(log_rates).any(), labeled)


def get_reported_names(kinetics: Kinetics) -> list[str]:
    return list(dict.fromkeys([*kinetics.bounds, "gamma"]))


def fit_regression(
    regression: Regression, design: Design, sums: Sums, inputs: Any = None, variance: Any = None
) -> Estimate:
    """Fit all genes, from their sums and the estimator's other `inputs` with their `variance`."""
    solution = solve_rates(design, (sums.values, inputs), regression=regression)
    return linearise_rates(design, (sums, inputs, variance, solution), regression=regression)


def is_on_bound(log_rates: Any) -> Any:
    return (log_rates <= LOG_BOUNDS[0] + 1e-6) | (log_rates >= LOG_BOUNDS[1] - 1e-6)


def compute_poisson_r2(sums: Sums, labeled: Float[np.ndarray, "genes strata channels"]) -> PerGene:
    """Of the fitted means, against a mean that ignores duration."""
    new, exposure = (x.sum(axis=1, keepdims=True) for x in (sums.new, sums.exposure))
    fitted, null = (
        (sums.new * np.log(clip_to_positive(mean)) - sums.exposure * mean).sum(axis=(1, 2))
        for mean in (labeled, new.clip(0) / clip_to_positive(exposure))
    )
    return compute_r2(sums, fitted, null)


def compute_r2(sums: Sums, fitted: PerGene, null: PerGene) -> PerGene:
    """From log-likelihoods, adjusted for degrees of freedom. NaN if the null deviance is 0."""
    null_dof = sums.values.shape[-1] * (sums.n_cells[0] - 1)
    if null_dof <= 1:
        return np.full_like(fitted, np.nan)
    # Single precision in the saturated term can leave a perfect fit a little below zero.
    deviance, null_deviance = np.maximum(sums.saturated - fitted, 0), sums.saturated - null
    null_deviance = np.where(null_deviance > 1e-6 * np.abs(sums.saturated), null_deviance, np.nan)
    return 1 - (deviance / (null_dof - 1)) / (null_deviance / null_dof)
