"""A gene's rates, given how its total changed during labeling."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from _storm_common.solver import Solution
from storm_jax.data.strata import Design
from storm_jax.data.sums import Sums
from storm_jax.estimators.past_state.tracing import Totals
from storm_jax.estimators.regression import (
    Estimate,
    LogRates,
    Regression,
    Terms,
    Values,
    compute_labeled_mean,
    linearise_rates,
    solve_rates,
)
from storm_jax.estimators.steady_state import Transient, compute_unlabeled_mean
from storm_jax.models.channels import Kinetic, build_model, compute_steady_total
from storm_jax.models.poisson import clip_to_positive

_DEPARTURE_ERROR = 0.15
"""The error that simulations leave in the departure from the steady state, as a fraction of it."""
_NOISE_FACTOR = 2.0
"""The noise of a departure over that of the states' counts, since the posteriors are noisy too."""


class TotalChange(NamedTuple):
    """How each gene's total changed during labeling."""

    ratio: Totals
    """The past total over the present one."""
    log_variance: Totals
    """Of the ratio, from the noise in the states' counts."""
    gain: Float[Any, ""]


def compute_terms(
    model: Kinetic,
    design: Design,
    values: Values,
    inputs: tuple[Float[Any, "strata channels"], LogRates],
) -> Terms:
    """`inputs` holds the past totals over the present ones, and the log rates at steady state."""
    (new, total, _), (change, log_steady) = jnp.unstack(values, axis=1), inputs
    steady = build_model(type(model), jnp.exp(log_steady))
    observed, expected = total - new, compute_unlabeled_mean(model, design, change * total, total)
    # Given the total, an old count is binomial: its variance is Poisson's times the new fraction.
    weight = 1 / (compute_labeled_mean(steady, design) / compute_steady_total(steady)).clip(1e-6)
    if new.shape[1] > 1:
        # Fast splicing leaves no old unspliced RNA, but shows in how the new RNA divides.
        new_means = clip_to_positive(compute_labeled_mean(model, design))
        new_means *= new.sum(axis=1, keepdims=True).clip(0) / new_means.sum(axis=1, keepdims=True)
        observed, expected = jnp.hstack([observed, new]), jnp.hstack([expected, new_means])
        weight = jnp.hstack([weight, jnp.ones_like(new)])
    return Terms(observed, expected, Transient.terms(model, design, values).model, weight)


def solve_steady_rates(regression: Regression, design: Design, sums: Sums) -> Solution:
    """The solve for no change, repeated once with the weights that its first result implies."""
    no_change, log_rates = 1 + 0 * sums.total, 0 * sums.total[:, 0]
    for _ in range(2):
        solution = solve_rates(design, (sums.values, (no_change, log_rates)), regression=regression)
        log_rates = solution.parameters
    return solution


def fit_shrunken_rates(
    regression: Regression,
    design: Design,
    sums: Sums,
    steady: Solution,
    change: TotalChange,
    error: Any = 0.0,
) -> tuple[Estimate, Float[Any, "genes rates"]]:
    """The rates, and their log departure from the steady state, shrunk by the states' noise.

    `error` is any further relative error that the states are known to cause in each gene's rates.
    """
    xp, names = change.ratio.__array_namespace__(), regression.free

    def linearize(ratio: Totals, log_variance: Totals, solution: Solution) -> Estimate:
        inputs = (ratio, steady.parameters)
        variance = (ratio**2 * log_variance, 0 * steady.parameters)
        return linearise_rates(design, (sums, inputs, variance, solution), regression=regression)

    # The gene's own counts enter both rates alike, so the departure has only the states' noise.
    with_noise, without_noise = (
        linearize(1 + 0 * change.ratio, log_variance, steady).rates
        for log_variance in (_NOISE_FACTOR * change.log_variance, 0 * change.log_variance)
    )
    noise = [with_noise[name].variance - without_noise[name].variance + error**2 for name in names]
    noise_variance = xp.stack(noise, axis=1)
    inputs = (change.ratio, steady.parameters)
    solution = solve_rates(design, (sums.values, inputs), regression=regression)
    departure = solution.parameters - steady.parameters
    # Shrinking in logs would retain a steady rate near zero, as a gene that is off has.
    relative = xp.expm1(departure)
    shrinkage = noise_variance.clip(0) / xp.maximum(relative**2, clip_to_positive(noise_variance))
    shrunken = xp.log1p(relative * (1 - shrinkage))
    solution = solution._replace(parameters=steady.parameters + shrunken)
    estimate = linearize(change.ratio, change.log_variance, solution)

    # The gain is measured between clusters, and may not hold for the change that they share.
    variance = (_DEPARTURE_ERROR**2 + (change.gain - 1) ** 2) * departure.T**2
    variances = {"alpha": 0, "gamma": variance[-1]} | dict(zip(names, variance, strict=True))
    rates = {name: rate.add_variance(variances[name]) for name, rate in estimate.rates.items()}
    return estimate._replace(rates=rates), shrunken
