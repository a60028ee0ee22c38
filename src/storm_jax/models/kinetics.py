"""Solutions of first-order kinetics, smooth through their removable singularities."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

RATE_BOUNDS = (1e-3, 100.0)
"""Per hour. Fixed and wide, so that no estimate depends on where its solve started."""

_SERIES_TERM_COUNT = 6


def declare_parameter() -> Any:
    """A model's field, held as a floating-point array so that it can be differentiated."""
    return eqx.field(converter=lambda value: jnp.asarray(value) * 1.0)


def integrate_decay(rate: ArrayLike, time: ArrayLike) -> Float[Array, "..."]:
    """(1 - exp(-rate time)) / rate: the amount that accumulates from a unit inflow."""
    return _compute_mean_survival(jnp.multiply(rate, time)) * time


def compute_transferred_fraction(
    first: ArrayLike, second: ArrayLike, time: ArrayLike
) -> Float[Array, "..."]:
    """The fraction of a pool that has left it at rate `first`, and not yet decayed at `second`."""
    slow, fast = _sort_pair(first, second)
    return first * jnp.exp(-slow * time) * integrate_decay(fast - slow, time)


@jax.jit  # So that its long series is traced and differentiated once in a program.
def integrate_transferred_fraction(
    first: ArrayLike, second: ArrayLike, time: ArrayLike
) -> Float[Array, "..."]:
    """The amount in the second pool after `time` hours of unit inflow into the first."""
    slow, fast = (rate * time for rate in _sort_pair(first, second))
    use_series = _needs_series(fast)
    difference = _compute_mean_survival(slow) - jnp.exp(-slow) * _compute_mean_survival(fast - slow)
    series = _compute_second_difference(
        jnp.where(use_series, slow, 0), jnp.where(use_series, fast, 0)
    )
    return (
        first
        * jnp.square(time)
        * jnp.where(use_series, series, difference / jnp.where(use_series, 1, fast))
    )


def _sort_pair(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    # At a tie, `minimum` and `maximum` would average the two branches and lose the curvature.
    is_sorted = jnp.less_equal(a, b)
    return jnp.where(is_sorted, a, b), jnp.where(is_sorted, b, a)


def _needs_series(x: Array) -> Array:
    """Whether the second derivatives of a closed form lose more digits than those of its series."""
    return jnp.abs(x) < 1.5 * float(jnp.finfo(jnp.result_type(x, float)).eps) ** 0.125


@jax.jit
def _compute_mean_survival(x: Array) -> Array:
    """(1 - exp(-x)) / x."""
    use_series = _needs_series(x)
    series_input, closed_form_input = jnp.where(use_series, x, 0), jnp.where(use_series, 1, x)
    series = jnp.zeros_like(series_input)
    for n in range(_SERIES_TERM_COUNT, 0, -1):
        series = 1 / math.factorial(n) - series_input * series
    return jnp.where(use_series, series, -jnp.expm1(-closed_form_input) / closed_form_input)


def _compute_second_difference(x: Array, y: Array) -> Array:
    """The divided difference of exp(-z) at 0, x and y, by Horner's rule in each of x and y."""
    inner = outer = jnp.zeros_like(x)
    for n in range(_SERIES_TERM_COUNT + 1, 1, -1):
        inner = 1 / math.factorial(n) - x * inner
        outer = inner - y * outer
    return outer
