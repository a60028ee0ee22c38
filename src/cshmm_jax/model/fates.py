"""Each cell's fate probabilities, and its distance from the root."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Real

from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.emission import GRID, compute_grid_means
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.tree import Parents, Trajectory, find_leaves

_LOG_ODDS_PER_DEVIATION = 0.7  # It best predicted the fates of sister cells in barcoded blood.
_MAX_LOG_ODDS = 20


class Fates(NamedTuple):
    """The regression of a cell's fate on its path and on its bias towards each leaf.

    The bias is the cell's residual, projected on the mean at the end of the leaf.

    Attributes
    ----------
    prior
        The probability that a cell on each path ends on each leaf.
    average, gain
        The mean bias of the path's cells, and the slope of the log odds in the bias.
    """

    prior: Float[np.ndarray, "paths leaves"]
    average: Float[np.ndarray, "paths leaves"]
    gain: Float[np.ndarray, "paths leaves"]

    @classmethod
    def from_placement(
        cls,
        trajectory: Trajectory,
        bias: Float[np.ndarray, "cells paths"],
        model: Model,
        deviation: Float[np.ndarray, " genes"],
    ) -> Self:
        """Standardize the bias on each path. `deviation` is each gene's residual deviation."""
        leaves = find_leaves(trajectory.parent)
        prior = compute_fate_prior(trajectory.parent, trajectory.sizes)
        # Contrasts are taken within one tree, so they do not depend on the start of its root.
        leaf_ends = build_ancestor_matrix(trajectory.parent)[leaves] @ np.asarray(model.change)
        noise_loadings = leaf_ends * deviation / np.asarray(model.sigma) ** 2
        average, gain = np.zeros((2, *prior.shape))
        for path in np.flatnonzero((trajectory.sizes > 2) & ((prior > 0).sum(axis=1) > 1)):
            contrasts = _compute_contrasts(bias[trajectory.path == path][:, leaves], prior[path])
            noise_variance = (_compute_contrasts(noise_loadings.T, prior[path]) ** 2).sum(axis=0)
            variance = contrasts.var(axis=0).clip(1e-12)
            # Only variance beyond that of independent noise carries information about fate.
            signal_share = (1 - noise_variance / variance).clip(0)
            average[path], gain[path] = contrasts.mean(axis=0), signal_share / np.sqrt(variance)
        return cls(prior, average, _LOG_ODDS_PER_DEVIATION * gain)

    def predict_probabilities(
        self, posterior: Float[np.ndarray, "cells paths"], bias: Float[np.ndarray, "cells leaves"]
    ) -> Float[np.ndarray, "cells leaves"]:
        """Average each path's prediction over the cell's `posterior`."""
        fates = np.zeros(bias.shape)
        for weight, prior, average, gain in zip(posterior.T, *self, strict=True):
            log_odds = gain * (_compute_contrasts(bias, prior) - average)
            odds = prior * np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
            fates += weight[:, None] * odds / odds.sum(axis=1, keepdims=True)
        return fates / fates.sum(axis=1, keepdims=True)


def _compute_contrasts(
    values: Float[np.ndarray, "rows leaves"], prior: Float[np.ndarray, " leaves"]
) -> Float[np.ndarray, "rows leaves"]:
    return values - (values @ prior)[:, None]


def compute_fate_prior(
    parent: Parents, sizes: Real[np.ndarray, " paths"]
) -> Float[np.ndarray, "paths leaves"]:
    """Let a cell at a fork take each branch in proportion to the branch's number of cells."""
    ancestors, leaves = build_ancestor_matrix(parent), find_leaves(parent)
    branch_sizes = sizes @ ancestors + 1e-3
    sibling_totals = (parent[:, None] == parent) @ branch_sizes
    log_probability = ancestors @ np.log(branch_sizes / sibling_totals)
    return ancestors[leaves].T * np.exp(log_probability[leaves] - log_probability[:, None])


def compute_distances(model: Model, trajectory: Trajectory) -> Float[np.ndarray, " cells"]:
    """Compute the arc length of the mean curve from the start of each cell's root to the cell."""
    curves = np.asarray(compute_grid_means(model))
    step_lengths = np.linalg.norm(np.diff(curves, axis=1, prepend=curves[:, :1]), axis=-1)
    arc_length = step_lengths.cumsum(axis=1, dtype=float)
    path_lengths = arc_length[:, -1]
    start_distance = build_ancestor_matrix(trajectory.parent) @ path_lengths - path_lengths
    distance = start_distance[trajectory.path]
    for path, on_path in enumerate(trajectory.membership.T):
        distance[on_path] += np.interp(trajectory.t[on_path], GRID, arc_length[path])
    return distance
