"""Comparisons of trees on the same cells: their consensus, and their agreement with one tree."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.cluster.hierarchy import average

from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.tree import N_AGREEMENT_BINS, Trajectory, find_leaves
from cshmm_jax.structure.clustering import Labels

Tips = Float[np.ndarray, "cells fates"]  # The cells at the end of each fate; columns sum to 1.
Clades = Bool[np.ndarray, "clades fates"]
RouteShares = Float[np.ndarray, "cells fates"]

_MIN_INNER_SIZE = 0.25  # Relative to the average path. With fewer cells, two forks become one.
_MIN_DOMINANCE = 2  # The ratio of sizes at which a merged branch still represents the larger fate.


def build_consensus(
    trees: Sequence[Trajectory],
    weights: Float[np.ndarray, " trees"],
    min_fate_size: float,
    terminal: Labels | None = None,
) -> Trajectory:
    """Combine trees into one with a path between consecutive forks. `weights` sum to 1.

    The leaves are the first paths. They are the fates that `terminal` labels, in their order, or
    else those that most trees separate. t is averaged.
    """
    if terminal is None:
        tips = _select_fates(trees, weights)
    else:
        tips = _normalize_columns(terminal[:, None] == np.arange(terminal.max() + 1))
    shares = np.average(
        [_compute_route_shares(tree, tips)[tree.path] for tree in trees], 0, weights
    )
    shares /= shares.max(axis=1, keepdims=True).clip(1e-6)
    t = np.average([tree.t for tree in trees], 0, weights)
    tree = _assign_to_clades(shares, t, min_fate_size)
    if terminal is not None:
        return tree._replace(path=np.where(terminal < 0, tree.path, terminal))
    # A selected fate can still lose its cells to a neighbor.
    while (sizes := tree.sizes[: shares.shape[1]]).min() < min_fate_size and len(sizes) > 1:
        shares = np.delete(shares, sizes.argmin(), axis=1)
        tree = _assign_to_clades(shares, t, min_fate_size)
    return tree


def find_recurring_branches(original: Trajectory, other: Trajectory) -> Bool[np.ndarray, " paths"]:
    """Check for each path of `original` whether a path of `other` leads to the same fates.

    A fate is identified by the later half of its leaf's cells, so the positions of cuts and forks
    do not matter. Fates that `other` does not resolve are ignored in the other branches.
    """
    return _match_branches(_get_clades(original), _find_tip_cells(original), other)[0]


def compute_agreement(
    tree: Trajectory, rough_trees: Sequence[Trajectory]
) -> Float[np.ndarray, "paths bins paths"]:
    """Tabulate on which paths of `tree` the rough trees put the cells of each path and bin of t.

    A rough tree agrees if it has the cell's branch, and has the cell on a route through it; the
    position along that route is left to the model. A vote for a branch that `tree` lacks is
    divided among the other paths; if there are none, the shares sum to less than 1.
    """
    clades, tips, n_paths = _get_clades(tree), _find_tip_cells(tree), len(tree.parent)
    bins = np.minimum(tree.rank_cells().t * N_AGREEMENT_BINS, N_AGREEMENT_BINS - 1).astype(int)
    votes = np.zeros((n_paths, N_AGREEMENT_BINS, n_paths + 1))
    for rough_tree in rough_trees:
        vote = _translate_paths(tree, clades, tips, rough_tree)[tree.path, rough_tree.path]
        np.add.at(votes, (tree.path, bins, vote), 1)
    votes[np.arange(n_paths), :, np.arange(n_paths)] += votes.sum(axis=2) == 0
    other_paths = (1 - np.eye(n_paths))[:, None] / max(1, n_paths - 1)
    return (votes[..., :-1] + votes[..., -1:] * other_paths) / votes.sum(axis=2, keepdims=True)


def _translate_paths(
    tree: Trajectory, clades: Clades, tips: Bool[np.ndarray, "cells fates"], other: Trajectory
) -> Int[np.ndarray, "clades other_paths"]:
    """Find the path of `tree` that `other` implies for a cell on each pair of paths, or -1."""
    recurs, is_resolved, reached = _match_branches(clades, tips, other)
    reached = np.where((reached & is_resolved).any(axis=1)[:, None], reached & is_resolved, reached)
    is_superset = (clades[:, None] >= reached).all(axis=2)
    is_subset = ((clades & is_resolved)[:, None] <= reached).all(axis=2)
    agrees = recurs[:, None] & (is_superset | is_subset)

    # Otherwise the cell goes to the smallest clade that holds all its fates, on the nearest path.
    ancestors = build_ancestor_matrix(tree.parent)
    n_steps = (ancestors[:, None] != ancestors).sum(axis=2)
    rank = len(clades) * clades.sum(axis=1) + n_steps
    nearest = np.where(is_superset, rank[..., None], np.inf).argmin(axis=1)
    path = np.where(agrees, np.arange(len(clades))[:, None], nearest)
    return np.where(reached.any(axis=1), path, -1)


def _match_branches(
    clades: Clades, tips: Bool[np.ndarray, "cells fates"], other: Trajectory
) -> tuple[
    Bool[np.ndarray, " clades"], Bool[np.ndarray, " fates"], Bool[np.ndarray, "paths fates"]
]:
    """Find the `clades` that recur in `other`, the fates it resolves, and those each path reaches.

    A fate is unresolved if its cells precede a fork that leads to another fate, or if they share a
    branch with another fate and do not dominate it.
    """
    weights, sizes = _normalize_columns(tips), tips.sum(axis=0)
    reached = _compute_route_shares(other, weights) > 0.5
    other_clades, distribution = _get_clades(other), other.membership.T @ weights
    leads_to = (other_clades[:, None] >= other_clades).all(axis=2)
    precedes = distribution.T @ (leads_to & ~leads_to.T) @ distribution > 0.5
    overlaps = distribution.T @ leads_to @ distribution > 0.5
    is_absorbed = precedes | (overlaps & (sizes[:, None] < _MIN_DOMINANCE * sizes))
    np.fill_diagonal(is_absorbed, False)
    is_resolved = ~is_absorbed.any(axis=1) & (sizes > 0)

    is_equal = clades[:, None] == reached
    matches_all = is_equal.all(axis=2).any(axis=1)
    matches_resolved = is_equal[..., is_resolved].all(axis=2).any(axis=1)
    return (
        matches_all | (matches_resolved & clades[:, is_resolved].any(axis=1)),
        is_resolved,
        reached,
    )


def _get_clades(tree: Trajectory) -> Bool[np.ndarray, "paths leaves"]:
    """Mark the leaves that each path leads to."""
    return build_ancestor_matrix(tree.parent)[find_leaves(tree.parent)].T


def _find_tip_cells(tree: Trajectory) -> Bool[np.ndarray, "cells leaves"]:
    return tree.membership[:, find_leaves(tree.parent)] & (tree.rank_cells().t >= 0.5)[:, None]


def _normalize_columns(mask: Bool[np.ndarray, "cells fates"]) -> Tips:
    return mask / mask.sum(axis=0).clip(1).astype(np.float32)


def _compute_route_shares(tree: Trajectory, tips: Tips) -> Float[np.ndarray, "paths fates"]:
    """Compute the share of each fate's cells that lie before, on or after each path."""
    ancestors = build_ancestor_matrix(tree.parent)
    return (ancestors | ancestors.T) @ (tree.membership.T @ tips)


def _select_fates(trees: Sequence[Trajectory], weights: Float[np.ndarray, " trees"]) -> Tips:
    """Select among all trees' leaves a set that the majority puts on separate branches."""
    tips = _normalize_columns(
        np.column_stack([tree.membership[:, find_leaves(tree.parent)] for tree in trees])
    )
    separation, leaf_share = np.zeros((tips.shape[1],) * 2), np.zeros(tips.shape[1])
    for tree, weight in zip(trees, weights, strict=True):
        ancestors, distribution = build_ancestor_matrix(tree.parent), tree.membership.T @ tips
        separation += weight * distribution.T @ ~(ancestors | ancestors.T) @ distribution
        leaf_share += weight * distribution[find_leaves(tree.parent)].sum(axis=0)
    selected: list[int] = []
    # Leaves that the other trees also end in, and do not divide, take precedence.
    for tip in np.argsort(separation.diagonal() - leaf_share, kind="stable"):
        if (separation[tip, selected] > 0.5).all():
            selected.append(tip)
    return tips[:, selected]


def _assign_to_clades(
    shares: RouteShares, t: Float[np.ndarray, " cells"], min_size: float
) -> Trajectory:
    """Put each cell on the clade that best matches the fates on its routes."""
    n_cells, n_fates = shares.shape
    clades = _agglomerate_fates(shares)
    while True:
        path = ((shares - 0.5) @ clades.T).argmax(axis=1)
        inner_sizes = np.bincount(path, minlength=len(clades))[n_fates:-1]
        if (inner_sizes >= max(min_size, _MIN_INNER_SIZE * n_cells / len(clades))).all():
            break
        clades = np.delete(clades, n_fates + inner_sizes.argmin(), axis=0)
    # A clade is created after its parts, so its parent is the first later clade that contains it.
    is_contained = np.triu((clades[:, None] <= clades).all(axis=2), k=1)
    return Trajectory(np.where(is_contained.any(axis=1), is_contained.argmax(axis=1), -1), path, t)


def _agglomerate_fates(shares: RouteShares) -> Clades:
    """Cluster the fates hierarchically by the number of ancestral cells that they share."""
    clades = list(np.eye(shares.shape[1], dtype=bool))
    if len(clades) > 1:
        n_shared = (shares.T @ shares)[np.triu_indices(len(clades), k=1)]
        for first, second in average(n_shared.max() - n_shared)[:, :2].astype(int):
            clades.append(clades[first] | clades[second])
    return np.array(clades)
