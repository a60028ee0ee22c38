"""Forests of paths, stored as one array: each path's parent index, and -1 for each root."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Real

from _storm_common.forests import build_ancestor_matrix, compute_depths, compute_reachability  # noqa: F401

Parents = Int[np.ndarray, " paths"]
N_AGREEMENT_BINS = 4
_CELLS_PER_SEGMENT = 20
_MAX_SEGMENTS_PER_PATH = 10


def find_children(parent: Parents, path: int | np.integer) -> Int[np.ndarray, " children"]:
    """List the paths that start where `path` ends. The children of -1 are the roots."""
    return np.flatnonzero(parent == path)


def count_children(parent: Parents) -> Int[np.ndarray, " paths"]:
    """Count the children of each path."""
    return np.bincount(parent[parent >= 0], minlength=len(parent))


def find_leaves(parent: Parents) -> Int[np.ndarray, " leaves"]:
    """List the paths that have no children."""
    return np.flatnonzero(count_children(parent) == 0)


def find_route(parent: Parents, path: int | np.integer) -> Int[np.ndarray, " route"]:
    """List the paths from the root of `path` down to `path`."""
    ancestors = np.flatnonzero(build_ancestor_matrix(parent)[path])
    return ancestors[np.argsort(compute_depths(parent)[ancestors])]


def is_forest(parent: np.ndarray) -> bool:
    """Check that `parent` holds valid indices and that every path descends from a root."""
    if parent.ndim != 1 or not len(parent) or not np.isin(parent, range(-1, len(parent))).all():
        return False
    return bool(build_ancestor_matrix(parent)[:, parent < 0].any(axis=1).all())


def build_full_agreement(n_paths: int) -> Float[np.ndarray, "paths bins paths"]:
    """Return the table by which the cells of each path and bin of t belong on that path."""
    return np.eye(n_paths)[:, None].repeat(N_AGREEMENT_BINS, axis=1)


def rank_within_paths(
    path: Int[np.ndarray, " cells"], values: Real[np.ndarray, " cells"]
) -> Float[np.ndarray, " cells"]:
    """Spread each path's cells evenly over (0, 1), in the order of `values`; ties stay tied."""
    groups = pd.Series(values).groupby(path)
    return ((groups.rank() - 0.5) / groups.transform("size")).to_numpy(dtype=float)


class Trajectory(NamedTuple):
    """A forest, and each cell's position on it. A cell of path -1 is unassigned."""

    parent: Parents
    path: Int[np.ndarray, " cells"]
    t: Float[np.ndarray, " cells"]

    @property
    def sizes(self) -> Int[np.ndarray, " paths"]:
        """The number of cells on each path."""
        return np.bincount(self.path[self.path >= 0], minlength=len(self.parent))

    @property
    def membership(self) -> Bool[np.ndarray, "cells paths"]:
        """Each cell's path, one-hot."""
        return self.path[:, None] == np.arange(len(self.parent))

    @property
    def pseudotime(self) -> Float[np.ndarray, " cells"]:
        """The number of ancestors of each cell's path, plus its t."""
        return compute_depths(self.parent)[self.path] + self.t

    def assign_segments(self) -> Int[np.ndarray, " cells"]:
        """Index the short intervals of the paths, within which cells are alike. t is ranked."""
        n_segments = np.clip(self.sizes // _CELLS_PER_SEGMENT, 1, _MAX_SEGMENTS_PER_PATH)[self.path]
        segment = np.minimum(self.t * n_segments, n_segments - 1).astype(int)
        return self.path * _MAX_SEGMENTS_PER_PATH + segment

    def select_cells(self, rows: Int[np.ndarray, " rows"]) -> Self:
        """Return the same forest with only the cells in `rows`."""
        return self._replace(path=self.path[rows], t=self.t[rows])

    def rank_cells(self) -> Self:
        """Replace t by its rank within the path, which matches its uniform prior."""
        return self._replace(t=rank_within_paths(self.path, self.t))

    def select_paths(self, paths: Int[np.ndarray, " selected"]) -> Self:
        """Keep `paths`, indexed in that order, each below its nearest selected ancestor."""
        new_index = np.full(len(self.parent) + 1, -1)  # The extra entry maps -1 to -1.
        new_index[paths] = np.arange(len(paths))
        parent = self.parent[paths]
        while (is_orphan := (parent >= 0) & (new_index[parent] < 0)).any():
            parent = np.where(is_orphan, self.parent[parent], parent)
        return self._replace(parent=new_index[parent], path=new_index[self.path])

    def remove_path(self, path: int) -> Self:
        """Remove one path. Its cells become unassigned."""
        return self.select_paths(np.delete(np.arange(len(self.parent)), path))

    def find_breadth_first_order(self) -> Int[np.ndarray, " paths"]:
        """List the paths by depth, then by parent, then by descending size."""
        order, sizes = [-1], self.sizes
        for path in order:
            order.extend(sorted(find_children(self.parent, path), key=lambda child: -sizes[child]))
        return np.array(order[1:])
