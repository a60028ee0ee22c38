"""The likelihood of cells whose states are unknown, from one matrix product with the cells."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Float

from _storm_common.compiling import jit_full_precision
from cshmm_jax.arrays import Array
from cshmm_jax.model.emission import GRID, compute_grid_means
from cshmm_jax.model.parameters import Model

_MIN_LOG_WEIGHT = -40.0  # Smaller weights would produce denormal numbers, which are slow.


class Expansion(NamedTuple):
    """The Gaussian's square, expanded: a term of the cell, one of the state, and their product.

    The curves are written in a `basis` of orthonormal functions of t; fewer functions make the
    product smaller. Expression is measured from `centre`, so that float32 is accurate enough.
    """

    centre: Float[Array, " genes"]
    sigma: Float[Array, " genes"]
    basis: Float[Array, "grid terms"]
    weights: Float[Array, "genes paths terms"]
    offset: Float[Array, "paths grid"]
    log_prior: Float[Array, " paths"]

    @classmethod
    def from_model(
        cls, model: Model, centre: Float[Array, " genes"], basis: Float[Array, "grid terms"]
    ) -> Self:
        terms = basis.T @ (compute_grid_means(model) - centre)
        weights = terms / model.sigma**2
        squares = jnp.einsum("tr,prs,ts->pt", basis, terms @ weights.mT, basis)
        return cls(
            centre=centre,
            sigma=model.sigma,
            basis=basis,
            weights=jnp.moveaxis(weights, -1, 0),
            offset=-squares / 2,
            log_prior=model.log_prior - jnp.log(len(GRID)),
        )

    @property
    def means(self) -> Float[Array, "genes paths terms"]:
        """The coefficients of the curves, measured from `centre`."""
        return self.weights * self.sigma[:, None, None] ** 2

    def compute_log_density_at_centre(
        self, x: Float[Array, "*cells genes"]
    ) -> Float[jax.Array, "*cells"]:
        """Compute the log emission of a state whose mean is `centre`."""
        return jax.scipy.stats.norm.logpdf(x, self.centre, self.sigma).sum(axis=-1)

    def compute_log_ratios(
        self, x: Float[Array, "*cells genes"]
    ) -> Float[jax.Array, "*cells paths grid"]:
        """Compute the log emission of every state, minus that at `centre`."""
        return jnp.tensordot(x - self.centre, self.weights, 1) @ self.basis.T + self.offset


@jit_full_precision
def log_likelihood(
    model: Model,
    x: Float[Array, "*cells genes"],
    covariates: Float[Array, "*cells covariates"] | None = None,
) -> Float[jax.Array, "*cells"]:
    """Compute each cell's log density, summed over the paths and over 51 values of t.

    Parameters
    ----------
    model
        The parameters.
    x
        Log-scale expression of the modelled genes.
    covariates
        The cells' rows of `obsm["cshmm_covariates"]`, if the fit wrote it.
    """
    x = model.subtract_effects(x, covariates)
    identity = jnp.eye(len(GRID), dtype=model.origin.dtype)
    expansion = Expansion.from_model(model, model.origin, identity)
    log_joint = expansion.compute_log_ratios(x) + expansion.log_prior[:, None]
    return expansion.compute_log_density_at_centre(x) + jax.nn.logsumexp(log_joint, axis=(-2, -1))


def normalize_log_joint(
    log_joint: Float[jax.Array, "cells ..."],
) -> tuple[Float[jax.Array, "cells ..."], Float[jax.Array, " cells"]]:
    """Return each cell's posterior over the states, and its log-likelihood."""
    state_axes = tuple(range(1, log_joint.ndim))
    maximum = log_joint.max(axis=state_axes, keepdims=True)
    weight = jnp.exp(jnp.maximum(log_joint - maximum, _MIN_LOG_WEIGHT))
    total = weight.sum(axis=state_axes, keepdims=True)
    return weight / total, (maximum + jnp.log(total)).ravel()
