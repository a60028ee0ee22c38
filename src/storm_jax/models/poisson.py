"""The Poisson term that every likelihood here is built on, for one cell or for sums of cells."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from jaxtyping import Array, Float


def compute_poisson_term(
    count: ArrayLike, mean: Array, exposure: ArrayLike = 1.0
) -> Float[Array, "..."]:
    """The part of log Poisson(count | exposure * mean) that depends on `mean`.

    It is linear in `count` and `exposure`, so cells that share a mean can be summed first.
    """
    is_zero_term = jnp.equal(count, 0) & (mean < jnp.finfo(mean.dtype).tiny ** 0.25)
    return count * jnp.log(jnp.where(is_zero_term, 1, mean)) - exposure * mean


def compute_poisson_log_prob(count: ArrayLike, mean: Array) -> Float[Array, "..."]:
    """Extends to fractional counts, which corrected data have."""
    count = jnp.asarray(count, jnp.result_type(count, mean))
    return compute_poisson_term(count, mean) - gammaln(count + 1)


def clip_to_positive(value: Any) -> Any:
    """Clip at 0 and add an epsilon, so that logs and their second derivatives stay finite."""
    epsilon = float(jnp.finfo(value.dtype).tiny) ** 0.2
    return value * (value > 0) + epsilon
