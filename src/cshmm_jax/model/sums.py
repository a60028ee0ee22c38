"""The sufficient statistics of the M-step. They are additive over cells."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from cshmm_jax.arrays import Array
from cshmm_jax.model.basis import get_basis, get_constant_coefficients


class CovariateSums(NamedTuple):
    """The products of each covariate with the covariates, the basis functions and expression."""

    gram: Float[Array, "covariates covariates"]
    terms: Float[Array, "covariates paths terms"]
    moments: Float[Array, "covariates genes"]


class StateSums(NamedTuple):
    """Sums over the cells at each state.

    Expression has the covariates' effects and each gene's centre subtracted.

    Attributes
    ----------
    counts
        The number of cells.
    moments
        Expression times each basis function.
    stages, detected
        The number of cells from each sampling time, and of those that express each TF.
    squares
        The square of expression.
    """

    counts: Float[Array, "paths grid"]
    moments: Float[Array, "genes paths terms"]
    stages: Float[Array, "paths stages"]
    detected: Float[Array, "paths tfs"]
    squares: Float[Array, " genes"]
    covariates: CovariateSums

    @property
    def sizes(self) -> Float[Array, " paths"]:
        """The number of cells on each path."""
        return self.counts.sum(axis=1)

    @property
    def gram(self) -> Float[jax.Array, "paths terms terms"]:
        """The products of the basis functions, summed over each path's cells."""
        return jnp.einsum("pt,tr,ts->prs", self.counts, get_basis(), get_basis())

    def compute_moments_about(
        self, level: Float[Array, "paths genes"]
    ) -> Float[Array, "genes paths terms"]:
        """Compute the moments of expression minus a constant `level` on each path."""
        return self.moments - level.T[..., None] * (self.gram @ get_constant_coefficients())
