"""The M-step: the parameters that best explain the sums. No update lowers the objective."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from _storm_common.compiling import jit_full_precision
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.arrays import Array
from cshmm_jax.model.basis import (
    RATES,
    get_basis,
    get_constant_coefficients,
    get_onset_index,
    get_shape_coefficients,
)
from cshmm_jax.model.genes import GeneScale
from cshmm_jax.model.likelihood import Expansion
from cshmm_jax.model.parameters import (
    EFFECT_RIDGE,
    Model,
    build_strict_ancestor_matrix,
    compute_log_path_prior,
)
from cshmm_jax.model.sums import StateSums

PSEUDOCOUNT = 0.1
_N_LASSO_SWEEPS = 20


def update_parameters(
    model: Model, sums: StateSums, scale: GeneScale, discount: Float[Array, "paths genes"]
) -> tuple[Model, Float[Array, " genes"]]:
    """Update K, the node means, sigma and the branches; also return the residual variances."""
    # This program is the costliest to compile, so it gets none of the arrays whose shapes depend on
    # the numbers of sampling times, TFs and covariates.
    squares = compute_penalized_squares(model.effect, sums.squares)
    curve_sums = StateSums(sums.counts, sums.moments, None, None, squares, None)  # type: ignore[arg-type]
    curve_model = eqx.tree_at(lambda model: model.effect, model, None)
    updated, residual = _update_curves(curve_model, curve_sums, scale, discount)
    return dataclasses.replace(updated, effect=model.effect), residual


@jit_full_precision
def _update_curves(
    model: Model, sums: StateSums, scale: GeneScale, discount: Float[Array, "paths genes"]
) -> tuple[Model, Float[Array, " genes"]]:
    shapes = jnp.asarray(get_shape_coefficients(model.continuous))
    onset_index = get_onset_index(model.onset)
    rate_index = _select_rates(model, sums, scale.centre, shapes, onset_index)
    threshold = scale.compute_penalty(discount) * model.sigma**2
    solve_genes = jax.vmap(
        partial(_solve_node_means, model.parent, sums.gram),
        in_axes=(0, 0, 1, 1),
        out_axes=(1, 1, 0),
    )
    root_level, change, explained = solve_genes(
        sums.moments, shapes[onset_index.T, rate_index.T], threshold, model.change
    )
    is_root = model.parent < 0
    origin = root_level[is_root.argmax()]
    residual = jnp.maximum(sums.squares - explained, 0) / scale.n_cells
    branch = _estimate_branch_probabilities(model.parent, sums.sizes)
    # Each path's prior becomes its share of the cells. Any other prior would shift the nodes.
    cell_share = (sums.sizes + PSEUDOCOUNT) / scale.n_cells
    updated = dataclasses.replace(
        model,
        origin=origin + scale.centre,
        root_offset=is_root[:, None] * (root_level - origin),
        change=change,
        rate=jnp.asarray(RATES)[rate_index],
        sigma=jnp.sqrt(jnp.maximum(residual, scale.floor**2)),
        branch=branch,
        dwell=cell_share / jnp.exp(compute_log_path_prior(model.parent, branch)),
    )
    return updated, residual


@jit_full_precision
def update_effects(model: Model, sums: StateSums, centre: Float[Array, " genes"]) -> Model:
    """Regress the residuals on the covariates. This invalidates `sums`."""
    gram, terms, moments = sums.covariates
    means = Expansion.from_model(model, centre, get_basis()).means
    residual_moments = moments - jnp.einsum("kpr,gpr->kg", terms, means)
    ridge = EFFECT_RIDGE * jnp.eye(len(gram), dtype=gram.dtype)
    step = jnp.linalg.solve(gram + ridge, residual_moments - EFFECT_RIDGE * model.effect)
    return dataclasses.replace(model, effect=model.effect + step)


@jax.jit
def compute_penalized_squares(
    effect: Float[Array, "covariates genes"], squares: Float[Array, " genes"]
) -> Float[Array, " genes"]:
    """Compute each gene's sum of squares about its centre, plus the ridge term of its effects."""
    return squares + EFFECT_RIDGE * (effect**2).sum(axis=0)


def compute_stage_probabilities(
    stage_counts: Float[Array, "paths stages"],
) -> Float[Array, "paths stages"]:
    """Estimate the probability of each sampling time, given the path."""
    smoothed = stage_counts + PSEUDOCOUNT
    return smoothed / smoothed.sum(axis=1, keepdims=True)


def solve_lasso(
    gram: Float[Array, "unknowns unknowns"],
    target: Float[Array, " unknowns"],
    penalty: Float[Array, " unknowns"],
    initial: Float[Array, " unknowns"],
) -> Float[Array, " unknowns"]:
    """Minimize b'Gb / 2 - target'b + penalty'|b| by coordinate descent, which is monotone.

    The number of sweeps is fixed, so that the result is differentiable in reverse mode.
    """
    curvature = jnp.diag(gram)

    def update_coordinate(step: jax.Array, solution: jax.Array) -> jax.Array:
        index = step % len(solution)
        gradient = (gram[index] * solution).sum() - target[index]
        correlation = curvature[index] * solution[index] - gradient
        shrunken = correlation - correlation.clip(-penalty[index], penalty[index])
        value = shrunken / jnp.maximum(curvature[index], 1e-3)
        return jnp.where(jnp.arange(len(solution)) == index, value, solution)

    initial = initial.astype(jnp.result_type(gram, target, penalty))
    return jax.lax.fori_loop(0, _N_LASSO_SWEEPS * len(initial), update_coordinate, initial)


def _select_rates(
    model: Model,
    sums: StateSums,
    centre: Float[Array, " genes"],
    shapes: Float[Array, "onsets rates terms"],
    onset_index: Int[Array, "paths genes"],
) -> Int[Array, "paths genes"]:
    """Index the best of `RATES` with the nodes fixed. A gene with no change keeps its rate."""
    moments = sums.compute_moments_about(model.start - centre).swapaxes(0, 1)
    squares = jnp.einsum("ukr,prs,uks->puk", shapes, sums.gram, shapes)
    squares = squares[jnp.arange(len(onset_index))[:, None], onset_index]
    products = (shapes[onset_index] * moments[:, :, None]).sum(axis=-1)
    change = model.change[..., None]
    best = (change * (change * squares - 2 * products)).argmin(axis=-1)
    current = jnp.abs(model.rate[..., None] - RATES).argmin(axis=-1)
    return jnp.where(model.change == 0, current, best)


def _solve_node_means(
    parent: Int[Array, " paths"],
    gram: Float[Array, "paths terms terms"],
    moments: Float[Array, "paths terms"],
    shape: Float[Array, "paths terms"],
    threshold: Float[Array, " paths"],
    initial_change: Float[Array, " paths"],
) -> tuple[Float[Array, " paths"], Float[Array, " paths"], Float[Array, ""]]:
    """Solve one gene's lasso.

    A path's change applies in full to the cells below the path, and times `shape` to those on it.
    Returns the mean at the start of each path's root, the changes, and the explained squares.
    """
    ancestors, constant = build_strict_ancestor_matrix(parent), get_constant_coefficients()
    sizes, totals = gram @ constant @ constant, moments @ constant
    weighted_shape = jnp.einsum("prs,ps->pr", gram, shape)
    column_sums = sizes @ ancestors + weighted_shape @ constant
    column_squares = sizes @ ancestors + (weighted_shape * shape).sum(axis=1)
    nested_products = column_sums[:, None] * ancestors
    products = nested_products + nested_products.T + jnp.diag(column_squares)
    target = totals @ ancestors + (moments * shape).sum(axis=1)

    # Each tree has an unpenalized intercept, which centering within the tree eliminates.
    lineage = build_ancestor_matrix(jnp.asarray(parent))
    same_tree = lineage @ lineage.T
    tree_size = jnp.maximum(same_tree @ sizes, PSEUDOCOUNT)
    tree_mean = same_tree @ totals / tree_size
    products -= same_tree * column_sums[:, None] * column_sums / tree_size
    target -= column_sums * tree_mean

    change = solve_lasso(products, target, threshold, initial_change)
    explained = (change * (2 * target - (products * change).sum(axis=1)) + totals * tree_mean).sum()
    return tree_mean - same_tree @ (column_sums * change) / tree_size, change, explained


def _estimate_branch_probabilities(
    parent: Int[Array, " paths"], sizes: Float[Array, " paths"]
) -> Float[Array, " paths"]:
    """Divide each node among its children in proportion to the cells of their subtrees."""
    subtree_sizes = sizes + sizes @ build_strict_ancestor_matrix(parent) + 1
    return subtree_sizes / ((parent[:, None] == parent) @ subtree_sizes)
