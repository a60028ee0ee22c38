"""The E-step: each cell's log density at every state, from one matrix product."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.compiling import jit_full_precision
from cshmm_jax.arrays import Array
from cshmm_jax.em.cells import CellBlock
from cshmm_jax.model.basis import get_basis
from cshmm_jax.model.emission import GRID
from cshmm_jax.model.likelihood import Expansion, normalize_log_joint
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import CovariateSums, StateSums


class Scorer(NamedTuple):
    """A model in the form in which blocks are scored.

    `end_products` is the product of each curve with the end of each path, in units of sigma.
    """

    expansion: Expansion
    log_stage_probability: Float[Array, "paths stages"]
    effect: Float[Array, "covariates genes"]
    end_products: Float[Array, "paths terms paths"]


class Placement(NamedTuple):
    """The position of each cell.

    Attributes
    ----------
    path, t
        The most probable path, and the posterior mean of t on it.
    confidence
        The probability of that path, including the probability that no path is right.
    misfit
        The squared distance from the nearest state, in units of sigma.
    bias
        The cell's residual times the mean at the end of each path, in units of sigma.
    """

    posterior: Float[Array, "cells paths"]
    path: Int[Array, " cells"]
    t: Float[Array, " cells"]
    confidence: Float[Array, " cells"]
    misfit: Float[Array, " cells"]
    bias: Float[Array, "cells paths"]

    def remove_order(self) -> Self:
        """Put all cells at the middle of their path, with no confidence."""
        return self._replace(t=np.full_like(self.t, 0.5), confidence=np.zeros_like(self.t))


@jit_full_precision
def build_scorer(
    model: Model,
    centre: Float[Array, " genes"],
    stage_probability: Float[Array, "paths stages"] | None = None,
) -> Scorer:
    """Precompute what all blocks share. Without `stage_probability`, times are not evidence."""
    if stage_probability is None:
        stage_probability = jnp.ones((len(model.parent), 0))
    expansion = Expansion.from_model(model, centre, get_basis())
    end_products = jnp.einsum("gpr,gq->prq", expansion.weights, expansion.means @ get_basis()[-1])
    scorer = Scorer(expansion, jnp.log(stage_probability), model.effect, end_products)
    # Blocks are scored on threads, which do not inherit a caller's `jax.enable_x64`.
    return jax.tree.map(lambda array: array.astype(centre.dtype), scorer)


@jit_full_precision
def compute_expected_sums(scorer: Scorer, block: CellBlock) -> tuple[StateSums, Float[Array, ""]]:
    """Compute the sums under the posterior, and the log-likelihood minus that at the centre."""
    block = _subtract_effects(block, scorer.effect)
    log_ratios = scorer.expansion.compute_log_ratios(block.x)
    posterior, evidence = normalize_log_joint(log_ratios + _compute_log_prior(scorer, block))
    return _compute_weighted_sums(block, scorer.expansion.centre, posterior), evidence @ block.valid


@jit_full_precision
def compute_assigned_sums(
    centre: Float[Array, " genes"],
    effect: Float[Array, "covariates genes"],
    block: CellBlock,
    membership: Bool[Array, "cells paths"],
    t: Float[Array, " cells"],
) -> StateSums:
    """Compute the sums of cells with known positions, each at its nearest grid point."""
    grid_index = jnp.round(t * (len(GRID) - 1))
    at_grid_point = (grid_index[:, None] == jnp.arange(len(GRID))).astype(t.dtype)
    weight = membership[:, :, None] * at_grid_point[:, None, :]
    return _compute_weighted_sums(_subtract_effects(block, effect), centre, weight)


@jit_full_precision
def place_block(
    scorer: Scorer, agreement: Float[Array, "paths bins paths"], block: CellBlock
) -> Placement:
    """Assign each cell to its most probable path, or to its `fixed_path`.

    `agreement` is the probability that a cell which the model puts on a path, in each of some equal
    bins of t, belongs on each path, given the uncertainty of the tree.
    """
    expansion, block = scorer.expansion, _subtract_effects(block, scorer.effect)
    log_ratios = expansion.compute_log_ratios(block.x)
    states = normalize_log_joint(log_ratios + _compute_log_prior(scorer, block))[0]
    bins = np.arange(len(GRID)) * agreement.shape[1] // len(GRID)
    probability = jnp.einsum("cpt,ptq->cq", states, agreement[:, bins].astype(states.dtype))
    probability = jnp.where(block.fixed_path[:, None] < 0, probability, states.sum(axis=2))
    path = probability.argmax(axis=1)
    t_posterior = jax.nn.softmax(log_ratios[jnp.arange(len(path)), path])
    squares = (((block.x - expansion.centre) / expansion.sigma) ** 2).sum(axis=1)
    misfit = squares - 2 * log_ratios.max(axis=(1, 2))
    observed = (log_ratios - expansion.offset)[..., -1]
    expected = jnp.einsum("cr,crp->cp", t_posterior @ get_basis(), scorer.end_products[path])
    return Placement(
        posterior=probability / probability.sum(axis=1, keepdims=True),
        path=path,
        t=t_posterior @ GRID,
        confidence=probability.max(axis=1),
        misfit=misfit,
        bias=observed - expected,
    )


def _subtract_effects(block: CellBlock, effect: Float[Array, "covariates genes"]) -> CellBlock:
    if not block.covariates.shape[1]:
        return block
    return block._replace(x=block.x - block.covariates @ effect)


def _compute_log_prior(scorer: Scorer, block: CellBlock) -> Float[Array, "cells paths 1"]:
    log_prior = scorer.expansion.log_prior + block.stage @ scorer.log_stage_probability.T
    fixed_path = block.fixed_path[:, None]
    allowed = (fixed_path < 0) | (fixed_path == jnp.arange(log_prior.shape[1]))
    return jnp.where(allowed, log_prior, -jnp.inf)[..., None]


def _compute_weighted_sums(
    block: CellBlock, centre: Float[Array, " genes"], weight: Float[Array, "cells paths grid"]
) -> StateSums:
    x, design = block.x - centre, block.covariates
    weight = weight * block.valid[:, None, None]
    terms, path_weight = weight @ get_basis(), weight.sum(axis=2).T
    moments = terms.reshape(len(x), -1).T @ x
    return StateSums(
        counts=weight.sum(axis=0),
        moments=moments.T.reshape(len(centre), len(path_weight), -1),
        stages=path_weight @ block.stage,
        detected=path_weight @ block.detected,
        squares=block.valid @ x**2,
        covariates=CovariateSums(
            design.T @ design, jnp.tensordot(design.T, terms, 1), design.T @ x
        ),
    )
