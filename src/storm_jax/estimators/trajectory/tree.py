"""Divide an ordering of the cells into stages."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from _storm_common.forests import compute_depths
from storm_jax.data.ordering import Ordering

_MAX_STAGE_COUNT = 48
_MIN_CELLS_PER_STAGE = 30


class Stages(NamedTuple):
    """Segments of the paths with similar cell counts. They form a forest too.

    A stage comes after its parent, and the stages of a path are consecutive.
    """

    parent: Int[np.ndarray, " stages"]
    path: Int[np.ndarray, " stages"]
    cell_stage: Int[np.ndarray, " cells"]
    """-1 for a cell that is not on a path."""
    is_discrete: bool
    """Whether each stage is a single pseudotime, such as a harvest."""


def cut_into_stages(ordering: Ordering) -> Stages:
    """Divide the paths. Cells of equal pseudotime stay together, and an empty path has no stage."""
    is_placed = ordering.path >= 0
    cells_per_stage = max(_MIN_CELLS_PER_STAGE, is_placed.sum() / _MAX_STAGE_COUNT)
    stage_parent: list[int] = []
    stage_path: list[int] = []
    cell_stage, last_stage = np.full(len(is_placed), -1), {-1: -1}
    for path in sort_topologically(ordering.parent):
        cells = np.flatnonzero(ordering.path == path)
        pseudotime = ordering.pseudotime[cells]
        ordered = np.sort(pseudotime)
        midrank = (ordered.searchsorted(pseudotime) + ordered.searchsorted(pseudotime, "right")) / 2
        bin_count = max(2, round(len(cells) / cells_per_stage))
        bins, offset = np.unique(midrank * bin_count // max(1, len(cells)), return_inverse=True)

        first_stage = len(stage_parent)
        cell_stage[cells] = first_stage + offset
        chain = [last_stage[ordering.parent[path]], *range(first_stage, first_stage + len(bins))]
        stage_parent += chain[:-1]
        stage_path += [path] * len(bins)
        last_stage[path] = chain[-1]
    is_discrete = len(np.unique(ordering.pseudotime[is_placed])) <= len(stage_parent)
    return Stages(np.array(stage_parent, int), np.array(stage_path, int), cell_stage, is_discrete)


def subdivide_edges(parent: Int[np.ndarray, " nodes"]) -> Float[np.ndarray, "points nodes"]:
    """Return the nodes and the points at thirds of each edge, as weights of the nodes."""
    nodes = np.eye(len(parent))
    children, parents = nodes[parent >= 0], nodes[parent[parent >= 0]]
    return np.concatenate([nodes, (2 * children + parents) / 3, (children + 2 * parents) / 3])


def sort_topologically(parent: Int[np.ndarray, " nodes"]) -> Int[np.ndarray, " nodes"]:
    """Order the node indices so that each comes after its parent."""
    return np.argsort(compute_depths(parent), kind="stable")
