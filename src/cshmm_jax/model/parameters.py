"""The parameters of a continuous-state hidden Markov model on a forest of paths."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.arrays import Array

EFFECT_RIDGE = 2.0
"""The prior of a covariate's effect, as a number of cells that show no effect."""
GENE_PARAMETERS = ("origin", "change", "rate", "onset", "sigma", "effect", "root_offset")
"""The fields of `Model` whose last axis is genes."""


def build_strict_ancestor_matrix(parent: Int[Array, " paths"]) -> Bool[jax.Array, "paths paths"]:
    """Mark in row p the ancestors of p, without p itself."""
    return build_ancestor_matrix(jnp.asarray(parent)) & ~np.eye(len(parent), dtype=bool)


def compute_log_path_prior(
    parent: Int[Array, " paths"], branch: Float[Array, " paths"]
) -> Float[jax.Array, " paths"]:
    """Multiply the branch probabilities from the root to each path, and normalize over paths."""
    log_branch = jnp.log(jnp.maximum(branch, 1e-30))
    return jax.nn.log_softmax(log_branch + build_strict_ancestor_matrix(parent) @ log_branch)


class Model(eqx.Module):
    """One or more trees of paths, with one curve for each gene along each path.

    A state is a path and a time t in [0, 1]. The model is a pytree, so `jax.grad` of
    `log_emission` gives a model of derivatives (use `equinox.filter_grad` to skip `parent`).

    Attributes
    ----------
    parent
        Each path's parent; -1 for a root.
    origin
        Mean expression at the start of the first root.
    change
        The mean at each path's end node minus that at its start node.
    rate
        K: how fast a gene approaches the end node's mean.
    onset
        The time on the path at which a gene starts to change.
    sigma
        Each gene's standard deviation in the emission. A fit sets it to the gene's deviation from
        its curve or to a floor that all genes share, whichever is larger. Most are on the floor.
    branch
        The probability of each path among its siblings. The roots are siblings.
    continuous
        Whether curves reach the end node at t = 1. If not, they have the paper's form, which
        stops short of it and is discontinuous at every node.
    effect
        What one unit of each covariate, such as a batch, adds to each gene in every state.
        The default has no rows.
    dwell
        How long cells stay on each path, as a factor on its prior. The default is 1, as in the
        paper, which expects as many cells on a path as on all its children together.
    root_offset
        In a root's row, the mean at its start minus `origin`. All other rows are 0, the default.
    """

    parent: Int[Array, " paths"]
    origin: Float[Array, " genes"]
    change: Float[Array, "paths genes"]
    rate: Float[Array, "paths genes"]
    onset: Float[Array, "paths genes"]
    sigma: Float[Array, " genes"]
    branch: Float[Array, " paths"]
    continuous: bool = eqx.field(static=True)
    effect: Float[Array, "covariates genes"]
    dwell: Float[Array, " paths"]
    root_offset: Float[Array, "paths genes"]

    def __init__(
        self,
        parent: Int[Array, " paths"],
        origin: Float[Array, " genes"],
        change: Float[Array, "paths genes"],
        rate: Float[Array, "paths genes"],
        onset: Float[Array, "paths genes"],
        sigma: Float[Array, " genes"],
        branch: Float[Array, " paths"],
        continuous: bool = True,
        effect: Float[Array, "covariates genes"] | None = None,
        dwell: Float[Array, " paths"] | None = None,
        root_offset: Float[Array, "paths genes"] | None = None,
    ) -> None:
        self.parent, self.origin, self.change, self.rate = parent, origin, change, rate
        self.onset, self.sigma, self.branch, self.continuous = onset, sigma, branch, continuous
        self.effect = np.zeros((0, len(origin)), np.float32) if effect is None else effect
        self.dwell = np.ones(len(parent), np.float32) if dwell is None else dwell
        self.root_offset = (
            np.zeros(change.shape, np.float32) if root_offset is None else root_offset
        )

    def select_genes(self, genes: Int[np.ndarray, " selected"]) -> Self:
        """Return the model of a subset of the genes."""
        arrays = {name: getattr(self, name)[..., genes] for name in GENE_PARAMETERS}
        return dataclasses.replace(self, **arrays)

    def subtract_effects(
        self, x: Float[Array, "*cells genes"], covariates: Float[Array, "*cells covariates"] | None
    ) -> Float[Array, "*cells genes"]:
        """Subtract the effects of the cells' `covariates` from their expression `x`."""
        return x if covariates is None else x - covariates @ self.effect

    @property
    def start(self) -> Float[jax.Array, "paths genes"]:
        """The mean at each path's start node."""
        ancestors = build_strict_ancestor_matrix(self.parent)
        inherited = jnp.matmul(ancestors, self.change + self.root_offset, precision="highest")
        return inherited + self.root_offset + self.origin

    @property
    def realised_change(self) -> Float[Array, "paths genes"]:
        """Each gene's change between t = 0 and t = 1."""
        if self.continuous:
            return self.change
        return self.change * -jnp.expm1(-self.rate * (1 - self.onset))

    @property
    def log_prior(self) -> Float[jax.Array, " paths"]:
        """The log probability that a cell is on each path."""
        return jax.nn.log_softmax(
            compute_log_path_prior(self.parent, self.branch) + jnp.log(self.dwell)
        )
