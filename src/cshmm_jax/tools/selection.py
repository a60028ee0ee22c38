"""Select the cells of a route or a branch, and read their expression."""

import anndata as ad
import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.blocks import take_rows
from _storm_common.errors import InputError
from _storm_common.forests import build_ancestor_matrix
from _storm_common.matrices import to_dense
from cshmm_jax.fit import sample_rows
from cshmm_jax.model.tree import Parents, Trajectory, find_children, find_route
from cshmm_jax.tools import record
from cshmm_jax.tools.inputs import compute_sampling_keys


def read_expression(
    adata: ad.AnnData,
    key: str,
    cells: Int[np.ndarray, " cells"],
    columns: Int[np.ndarray, " genes"],
) -> Float[np.ndarray, "cells genes"]:
    return to_dense(take_rows(record.read_corrected_matrix(adata, key), cells, columns))


def select_route_cells(
    adata: ad.AnnData, key: str, path: int, max_cells: int
) -> Int[np.ndarray, " cells"]:
    """Select the cells from the root to the end of `path`, in order of pseudotime."""
    trajectory = record.read_trajectory(adata, key)
    record.require_path(path, trajectory.parent)
    cells = sample_cells(adata, trajectory, find_route(trajectory.parent, path), max_cells)
    if len(cells) < 3:
        raise InputError(f"Expected 3 cells or more on the route to path {path}; got {len(cells)}.")
    return cells[np.argsort(trajectory.pseudotime[cells], kind="stable")]


def sample_cells(
    adata: ad.AnnData, trajectory: Trajectory, paths: Int[np.ndarray, " paths"], max_cells: int
) -> Int[np.ndarray, " cells"]:
    """Sample the cells of `paths` by their names, so that the order of rows does not matter."""
    cells = np.flatnonzero(np.isin(trajectory.path, paths))
    sampling_keys = compute_sampling_keys(adata, 0)[cells]
    return cells[sample_rows(sampling_keys, trajectory.path[cells], max_cells)]


def find_branch_paths(parent: Parents, path: int, other: int | None) -> Bool[np.ndarray, "paths 2"]:
    """Mark the paths of the branch from `path`, and those of `other` or else of its siblings."""
    record.require_path(path, parent)
    if other is None:
        others = find_siblings(parent, path)
    else:
        record.require_path(other, parent)
        others = np.array([other])
    if not len(others):
        raise InputError(
            f"Path {path} has no sibling. Choose a path that starts at a fork, or name a branch to "
            "compare with in other=."
        )
    is_below = build_ancestor_matrix(parent)
    membership = np.column_stack([is_below[:, path], is_below[:, others].any(axis=1)])
    if membership.all(axis=1).any():
        raise InputError(f"Expected two separate branches; paths {path} and {other} share a route.")
    return membership


def find_siblings(parent: Parents, path: int) -> Int[np.ndarray, " siblings"]:
    """Find the other paths with the same parent. The siblings of a root are the other roots."""
    return np.setdiff1d(find_children(parent, parent[path]), path)


def select_branch_cells(
    trajectory: Trajectory, path: int, other: int | None
) -> Bool[np.ndarray, "cells 2"]:
    """Mark the cells on the two sides of `find_branch_paths`."""
    membership = find_branch_paths(trajectory.parent, path, other)[trajectory.path]
    cell_counts = membership.sum(axis=0)
    if cell_counts.min() < 2:
        raise InputError(
            f"Expected 2 cells or more on each branch; got {cell_counts[0]} and {cell_counts[1]}."
        )
    return membership
