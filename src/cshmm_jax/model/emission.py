"""The expression of a cell in a given state: pure functions, differentiable in the model and t."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Float, Int, Real

from _storm_common.compiling import jit_full_precision
from cshmm_jax.arrays import Array
from cshmm_jax.model.parameters import Model

GRID = np.linspace(0, 1, 51, dtype=np.float32)
"""The values of t over which likelihoods are summed."""


def compute_change_fraction(
    t: Real[Array, "..."], rate: Float[Array, "..."], onset: Float[Array, "..."], continuous: bool
) -> Float[jax.Array, "..."]:
    """Compute the fraction of its change that a gene has completed at t. Arguments broadcast."""
    fraction = -jnp.expm1(-rate * jnp.maximum(t - onset, 0))
    return fraction / -jnp.expm1(-rate * (1 - onset)) if continuous else fraction


@jit_full_precision
def mean(
    model: Model, path: Int[Array, "*#states"], t: Real[Array, "*#states"]
) -> Float[jax.Array, "*states genes"]:
    """Compute the expected expression of every gene in some states.

    Parameters
    ----------
    model
        The parameters.
    path, t
        The states. They broadcast against each other.
    """
    fraction = compute_change_fraction(
        jnp.expand_dims(t, -1), model.rate[path], model.onset[path], model.continuous
    )
    return model.start[path] + fraction * model.change[path]


def compute_grid_means(model: Model) -> Float[jax.Array, "paths grid genes"]:
    """Evaluate every path's curves on `GRID`."""
    return mean(model, np.arange(len(model.parent))[:, None], GRID)


@jit_full_precision
def compute_placement_errors(model: Model) -> Float[jax.Array, " paths"]:
    """Compute the standard error of one cell's t: the time in which the mean moves by one sigma."""
    means = mean(model, jnp.arange(len(model.parent))[:, None], GRID[::5]) / model.sigma
    length = jnp.linalg.norm(jnp.diff(means, axis=1), axis=-1).sum(axis=1)
    return (length**2 + 12) ** -0.5  # A uniform prior on [0, 1] has precision 12.


@jit_full_precision
def log_emission(
    model: Model,
    x: Float[Array, "*#cells genes"],
    path: Int[Array, "*#cells"],
    t: Real[Array, "*#cells"],
) -> Float[jax.Array, "*cells"]:
    """Compute the log density of each cell's expression, given its state.

    Parameters
    ----------
    model
        The parameters.
    x
        Log-scale expression of the modelled genes.
    path, t
        The states. They broadcast against the cells.
    """
    return norm.logpdf(x, mean(model, path, t), model.sigma).sum(axis=-1)
