"""Summarise a velocity: against a known order, against neighbours, and by group of cells."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.blocks import map_in_threads
from _storm_common.neighbors import find_nearest
from _storm_common.pca import Components, compute_principal_components
from storm_jax.data.cell_space import SAMPLE_SIZE
from storm_jax.velocity.projection import (
    CellGeneMatrix,
    compute_correlation,
    get_padded_neighbors,
    split_into_batches,
)

_COMPONENT_COUNT = 30
_CANDIDATE_COUNT = 32


class GroupMotion(NamedTuple):
    score: Float[np.ndarray, "groups genes"]
    velocity: Float[np.ndarray, "groups genes"]
    expression: Float[np.ndarray, "groups genes"]
    rising: Float[np.ndarray, "groups genes"]


class DecaySummary(NamedTuple):
    gamma_low: Float[np.ndarray, " genes"]
    gamma_high: Float[np.ndarray, " genes"]
    gamma_fold_change: Float[np.ndarray, " genes"]
    alpha_fold_change: Float[np.ndarray, " genes"]
    decay_share: Float[np.ndarray, " genes"]


def summarize_decay(alpha: CellGeneMatrix, gamma: CellGeneMatrix) -> DecaySummary:
    """Compare the variation of gamma over the cells with that of alpha."""
    alpha = alpha.clip(0.05 * alpha.mean(axis=0) + 1e-12)  # Its log would diverge at 0.
    gamma_low, gamma_high = np.quantile(gamma, [0.05, 0.95], axis=0)
    alpha_low, alpha_high = np.quantile(alpha, [0.05, 0.95], axis=0)
    alpha_sd, gamma_sd = np.log(alpha).std(axis=0), np.log(gamma).std(axis=0)
    share = gamma_sd / (alpha_sd + gamma_sd + 1e-12)
    return DecaySummary(
        gamma_low, gamma_high, gamma_high / gamma_low, alpha_high / alpha_low, share
    )


def fit_leading_components(position: Float[np.ndarray, "cells dims"]) -> Components:
    """Fit components that preserve nearly all distances between smoothed cells."""
    stride = 1 + len(position) // SAMPLE_SIZE
    return compute_principal_components(position[::stride], _COMPONENT_COUNT)


def check_forward_motion(
    position: Float[np.ndarray, "cells dims"],
    step: Float[np.ndarray, "cells dims"],
    order: Float[np.ndarray, " cells"],
    period: float | None,
) -> Bool[np.ndarray, " cells"]:
    """Check whether the other cell nearest to `position + step` is later in `order`.

    With a `period`, later means ahead by less than half of it.
    """
    advance = order[_find_destination_cells(position, step)] - order
    if period is None:
        return advance > 0
    return (advance % period > 0) & (advance % period < period / 2)


def _find_destination_cells(
    position: Float[np.ndarray, "cells dims"], step: Float[np.ndarray, "cells dims"]
) -> Int[np.ndarray, " cells"]:
    """Find candidates in the leading components, and the nearest of them in all dimensions."""
    components = fit_leading_components(position)
    scores = components.project(position)
    candidates = find_nearest(scores, scores + step @ components.axes, _CANDIDATE_COUNT)[0]

    def select_nearest(rows: np.ndarray) -> np.ndarray:
        others = candidates[rows]
        offset = position[others] - (position[rows] + step[rows])[:, None]
        distance = np.where(others == rows[:, None], np.inf, np.vecdot(offset, offset))
        return others[np.arange(len(rows)), distance.argmin(axis=1)]

    batches = split_into_batches(np.arange(len(position)))
    return np.concatenate(list(map_in_threads(select_nearest, batches, "Following velocities")))


def compute_neighbor_correlation(
    graph: sparse.csr_array, velocity: Float[np.ndarray, "cells dims"]
) -> Float[np.ndarray, " cells"]:
    """Average the correlation of a cell's velocity with its neighbours'. NaN if it has none."""
    if not graph.nnz:
        return np.full(len(velocity), np.nan)

    def average_correlation(rows: np.ndarray) -> np.ndarray:
        neighbors, is_present = get_padded_neighbors(graph, rows)
        correlation = compute_correlation(velocity[neighbors], velocity[rows])
        neighbor_count = np.where(is_present.any(axis=1), is_present.sum(axis=1), np.nan)
        return (is_present * correlation).sum(axis=1) / neighbor_count

    batches = split_into_batches(np.arange(len(velocity)))
    means = map_in_threads(average_correlation, batches, "Comparing neighbours")
    return np.concatenate(list(means))


def compute_group_motion(
    expression: CellGeneMatrix,
    velocity: CellGeneMatrix,
    group_index: Int[np.ndarray, " cells"],
    subtract_rest: bool,
) -> GroupMotion:
    """Compute each group's means, and its velocity in units of the gene's counting noise.

    Velocities are smooth over cells, so dividing by their spread would favour static genes.
    """
    cell_count, group_size = len(group_index), np.bincount(group_index)[:, None]
    ones = np.ones(cell_count, np.float32)
    membership = sparse.csr_array((ones, (group_index, np.arange(cell_count))))
    velocity_sum = membership @ velocity
    mean_velocity = velocity_sum / group_size
    rest_velocity = (velocity_sum.sum(axis=0) - velocity_sum) / (cell_count - group_size).clip(1)
    noise = np.sqrt(expression.mean(axis=0).clip(1e-6))
    return GroupMotion(
        score=(mean_velocity - subtract_rest * rest_velocity) / noise,
        velocity=mean_velocity,
        expression=membership @ expression / group_size,
        rising=membership @ (velocity > 0) / group_size,
    )
