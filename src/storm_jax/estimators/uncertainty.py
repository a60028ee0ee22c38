"""Variances and 95% intervals that stay valid when counts are overdispersed.

An estimate's dependence on the data is the derivative of one step of Fisher scoring. Unlike the
derivative of the solve itself, that step also moves off a bound.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from scipy.special import stdtrit

from storm_jax.data.sums import Sums
from storm_jax.models.kinetics import RATE_BOUNDS
from storm_jax.models.poisson import clip_to_positive

PerGene: TypeAlias = Float[np.ndarray, " genes"]


class LogRate(NamedTuple):
    """The log of one parameter, and how it depends on the data to first order."""

    value: Float[Any, " *genes"]
    variance: Float[Any, " *genes"]
    """Conditional on the measurement model."""
    influence: Float[Any, "*genes strata kinds channels"]
    """Its derivatives in the sums."""
    by_labeling: Float[Any, "*genes 2"]
    """Its derivatives in the efficiency and the lag."""

    def add_variance(self, variance: Any) -> "LogRate":
        return self._replace(variance=self.variance + variance)

    def clip_variance(self, variance: Any) -> "LogRate":
        return self._replace(variance=self.variance.clip(variance))


def compute_sandwich_variance(
    influence: Float[Any, "*rates strata kinds channels"], sums: Sums
) -> Any:
    """The summed squares of every cell's influence, on the rates of one gene or one rate of all."""
    flat = influence.reshape(*influence.shape[:-2], -1)
    products = sums.products.reshape(*sums.products.shape[:-4], *flat.shape[-1:] * 2)
    squares = (flat[..., None] * products * flat[..., None, :]).sum(axis=(-3, -2, -1))
    return squares * sums.n_cells / compute_degrees_of_freedom(sums.n_cells)


def compute_degrees_of_freedom(cell_count: Any) -> Any:
    return (cell_count - 2).clip(1)


def compute_wald_interval(
    rate: PerGene, variance: PerGene, dof: float, horizon: PerGene | float | None = None
) -> tuple[PerGene, PerGene]:
    """A Wald interval, from the variance of the log rate, within the bounds of the rates.

    A rate that is read from the shape of a curve is nearly normal not in logs but as
    exp(-rate horizon), where `horizon` is a typical duration.
    """
    margin = stdtrit(dof, 0.975) * np.sqrt(variance)
    with np.errstate(divide="ignore", over="ignore"):
        if horizon is None:
            low, high = rate * np.exp(-margin), rate * np.exp(margin)
        else:
            survival_margin = margin * rate * horizon
            low = rate - np.log1p(survival_margin) / horizon
            high = rate - np.log1p(-np.minimum(survival_margin, 1)) / horizon
    return np.minimum(low.clip(*RATE_BOUNDS), rate), np.maximum(high.clip(*RATE_BOUNDS), rate)


class Outcome(NamedTuple):
    observed: Float[Array, "strata counts"]
    expected: Float[Array, "strata counts"]
    weight: ArrayLike
    logs: Float[Array, " reported"]
    """The logs of the quantities to report with their uncertainty."""
    extra: Any
    """Auxiliary output, which `propagate_errors` returns unchanged."""


def propagate_errors(
    compute_outcome: Callable[[Array, Array, Array, Any], Outcome],
    point: Float[Array, " parameters"],
    labels: Float[Array, " labels"],
    sums: Sums,
    auxiliary: tuple[Any, Any] = (None, None),
) -> tuple[LogRate, Any]:
    """The uncertainty of `compute_outcome(point, labels, sums.values, inputs)`, for one gene.

    `auxiliary` is the pair of `inputs` and their variance. The result has a first axis over the
    reported quantities, and comes with the outcome's `extra`.
    """
    inputs, input_variance = auxiliary
    fitted, fixed = slice(len(point)), slice(len(point), None)
    parameters = jnp.append(point, labels)

    @partial(jax.jit, inline=True)  # Traced once for both derivatives.
    def evaluate(parameters: Array, values: Array, inputs: Any) -> tuple[tuple, Outcome]:
        outcome = compute_outcome(parameters[fitted], parameters[fixed], values, inputs)
        return ((outcome.observed - outcome.expected).ravel(), outcome.logs), outcome

    slopes, outcome = jax.jacfwd(evaluate, has_aux=True)(parameters, sums.values, inputs)
    residual_slope, log_slope = slopes
    precision = (outcome.weight / clip_to_positive(outcome.expected)).ravel()
    score = -precision[:, None] * residual_slope[:, fitted]
    information = -score.T @ residual_slope
    response = log_slope[:, fitted] @ invert_information(information[:, fitted])

    def take_scoring_step(values: Array, inputs: Any) -> Float[Array, " reported"]:
        (residual, logs), _ = evaluate(parameters, values, inputs)
        return logs + response @ (residual @ score)

    influence, by_inputs = jax.jacrev(take_scoring_step, (0, 1))(sums.values, inputs)
    # With few counts or cells the sandwich is noisy and too small, so Poisson's is its minimum.
    poisson_variance = (response * log_slope[:, fitted]).sum(axis=1)
    variance = compute_sandwich_variance(influence, sums).clip(poisson_variance)
    input_leaves = map(jax.tree.leaves, (by_inputs, input_variance))
    for derivative, leaf_variance in zip(*input_leaves, strict=True):
        variance += (derivative**2 * leaf_variance).reshape(len(variance), -1).sum(axis=1)
    by_labeling = log_slope[:, fixed] - response @ information[:, fixed]
    return LogRate(outcome.logs, variance, influence, by_labeling), outcome.extra


def invert_information(information: Float[Array, "rates rates"]) -> Float[Array, "rates rates"]:
    return invert_with_log_determinant(information)[0]


def invert_with_log_determinant(information: Float[Array, "rates rates"]) -> tuple[Array, Array]:
    """A ridge gives an unidentified parameter a huge variance, without affecting the others."""
    epsilon, size = jnp.finfo(information.dtype).eps, len(information)
    ridged = information + jnp.diag(clip_to_positive(epsilon**0.75 * jnp.diag(information)))
    if size == 1:
        return 1 / ridged, jnp.log(ridged).sum()

    # Gauss-Jordan elimination: batches of LAPACK calls from two threads can deadlock XLA's pool.
    def eliminate_column(matrix: Array, index: Array) -> tuple[Array, Array]:
        is_pivot, pivot = jnp.arange(size) == index, matrix[index, index]
        row = jnp.where(is_pivot, 1, matrix[index]) / pivot
        other_rows = matrix * ~is_pivot - jnp.outer(matrix[:, index], row)
        return jnp.where(is_pivot[:, None], row, other_rows), pivot

    inverse, pivots = jax.lax.scan(eliminate_column, ridged, jnp.arange(size))
    return inverse, jnp.log(pivots).sum()
