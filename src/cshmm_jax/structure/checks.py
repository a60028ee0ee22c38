"""Checks for fitted paths that are probably artifacts."""

import numpy as np
from jaxtyping import Bool, Float

from _storm_common.forests import build_ancestor_matrix, compute_depths
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.tree import Parents, Trajectory, count_children, find_leaves
from cshmm_jax.structure.clustering import Labels, count_label_pairs, normalize_rows

Flags = Bool[np.ndarray, " paths"]

_MAX_PARENT_COSINE = -0.6  # Sampling times that differ only by noise give -0.5.
_MAX_ROOT_COSINE = -0.4  # With the whole displacement from the root.
_MIN_STAGE_LEAD = 0.5  # In sampling times.
_MAX_FINAL_SHARE = 0.05  # Relative to the branch's largest share of any sampling time.
_MIN_SINGLE_BATCH_SHARE = 0.9
_MAX_EXPECTED_BATCH_SHARE = 0.7


def find_reversing_paths(model: Model) -> Flags:
    """Flag paths whose change opposes both their parent's and the displacement from the root.

    The root's children are exempt: within the first sampling time, the order may be only noise.
    """
    parent, change = np.asarray(model.parent), np.asarray(model.change) / np.asarray(model.sigma)
    direction = normalize_rows(change)
    displacement = normalize_rows(build_ancestor_matrix(parent) @ change - change)
    opposes_parent = np.sum(direction[parent] * direction, axis=1) < _MAX_PARENT_COSINE
    approaches_root = np.sum(displacement * direction, axis=1) < _MAX_ROOT_COSINE
    return (compute_depths(parent) > 1) & opposes_parent & approaches_root


def find_disputed_leaves(
    parent: Parents, agreement: Float[np.ndarray, "paths bins paths"], min_agreement: float
) -> Flags:
    """Flag leaves whose last cells stay on them in less than `min_agreement` of the rough trees."""
    return (count_children(parent) == 0) & (agreement[:, -1].diagonal() < min_agreement)


def find_paths_before_parent(tree: Trajectory, stage: Labels) -> Flags:
    """Flag paths whose cells were sampled clearly earlier than those of their parent."""
    mean_stage = stage @ tree.membership / tree.sizes.clip(1)
    is_earlier = mean_stage < mean_stage[tree.parent] - _MIN_STAGE_LEAD
    return (tree.parent >= 0) & (tree.sizes > 0) & is_earlier


def find_early_leaves(tree: Trajectory, stage: Labels) -> Flags:
    """Flag leaves whose branch has almost no cells at the last sampling time."""
    leaves = find_leaves(tree.parent)
    routes = build_ancestor_matrix(tree.parent)[leaves]
    exclusive_paths = routes & (routes.sum(axis=0) == 1)
    shares = exclusive_paths @ _count_cells(tree, stage) / np.bincount(stage)
    ends_early = shares[:, -1] < _MAX_FINAL_SHARE * shares.max(axis=1)
    return np.isin(np.arange(len(tree.parent)), leaves[ends_early])


def find_single_batch_paths(tree: Trajectory, stage: Labels, batch: Labels) -> Flags:
    """Flag paths whose cells come from one batch, although their sampling times had others."""
    sizes = tree.sizes.clip(1)[:, None]
    stage_batches = count_label_pairs(stage, batch)
    batch_shares = stage_batches / stage_batches.sum(axis=1, keepdims=True)
    expected = _count_cells(tree, stage) @ batch_shares / sizes
    observed = _count_cells(tree, batch) / sizes
    return ((observed >= _MIN_SINGLE_BATCH_SHARE) & (expected < _MAX_EXPECTED_BATCH_SHARE)).any(
        axis=1
    )


def _count_cells(tree: Trajectory, group: Labels) -> Float[np.ndarray, "paths groups"]:
    return count_label_pairs(tree.path, group, len(tree.parent))
