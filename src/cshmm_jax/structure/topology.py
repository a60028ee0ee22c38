"""Tests of what a tree assumes: a trajectory exists, it is connected, and it has no cycle."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial.distance import cdist
from scipy.special import chdtrc, ndtr

from _storm_common.forests import build_ancestor_matrix, find_node_roots
from _storm_common.neighbors import compute_cluster_means
from _storm_common.pca import compute_principal_components
from cshmm_jax.structure.clustering import Clustering, Labels, normalize_rows, reindex_labels
from cshmm_jax.structure.rough_tree import (
    Annotations,
    Tuning,
    compute_time_penalty,
    find_minimum_arborescence,
    find_root_clusters,
)

MAX_STRUCTURE_P_VALUE = 1e-3
MAX_DIRECTION_P_VALUE = 0.01
MIN_LOOP_DEPTH = 8.0

_N_TEST_COMPONENTS = 8
_DEPTH_DEGREE = 3
_MIN_DEPTH_GENES = 200  # In a smaller panel, the number of detected genes reflects the state.
_MIN_TESTED_CELLS = 30  # In the data, and on each side of the comparison with the first cells.
_MIN_LINEAGE_GAP = 7.0  # Between two lineages that both have first cells.
_MIN_ISOLATED_GAP = 20.0  # Between a lineage without first cells and all others.
_MIN_LINEAGE_CELLS = 15
_MAX_JOINT_DIP = 0.7  # In log density, where two routes meet again.


class TreeTest(NamedTuple):
    """The evidence that the cells form a tree. A test that was not run gives NaN.

    Attributes
    ----------
    structure_p_value
        Of the hypothesis that the genes vary independently, once depth is accounted for.
    direction_p_value
        Of the hypothesis that the genes' shared variation is unrelated to the sampling times, or to
        the root cells.
    loop_depth
        How far the log density of cells falls between two routes from the root that meet again.
    """

    structure_p_value: float = np.nan
    direction_p_value: float = np.nan
    loop_depth: float = np.nan

    @property
    def verdict(self) -> str:
        """One of "none", "cycle", "tree" and "untested"."""
        if (
            self.structure_p_value > MAX_STRUCTURE_P_VALUE
            or self.direction_p_value > MAX_DIRECTION_P_VALUE
        ):
            return "none"
        if self.loop_depth > MIN_LOOP_DEPTH:
            return "cycle"
        return "untested" if np.isnan(self.structure_p_value) else "tree"


def run_trajectory_test(x: Float[np.ndarray, "cells genes"], order: Labels) -> TreeTest:
    """Test whether the genes of `x` vary together, and whether that variation follows `order`.

    Each half of the genes gives its own principal components. Under independent noise of any
    distribution, the components of the two halves are uncorrelated.
    """
    if len(x) < _MIN_TESTED_CELLS or x.shape[1] < 2:
        return TreeTest()
    residuals = _remove_depth(x)
    halves = [np.ascontiguousarray(residuals[:, start::2]) for start in (0, 1)]
    scores = [
        compute_principal_components(half, _N_TEST_COMPONENTS).project(half) for half in halves
    ]
    first, second = (normalize_rows(_center_ranks(score).T) for score in scores)
    z_scores = np.abs(first @ second.T) * np.sqrt(len(x) - 1)
    structure_p_value = min(1.0, 2 * z_scores.size * float(ndtr(-z_scores.max())))

    sizes = np.bincount(order)
    if min(sizes[0], len(x) - sizes[0]) < _MIN_TESTED_CELLS and len(sizes) <= 2:
        return TreeTest(structure_p_value)
    # The Kruskal-Wallis statistic, summed over the orthogonalized components.
    basis = np.linalg.qr(np.vstack([first, second]).T).Q * np.sqrt(len(x) - 1)
    statistic = sizes @ (compute_cluster_means(basis, order) ** 2).sum(axis=1)
    return TreeTest(structure_p_value, float(chdtrc((len(sizes) - 1) * basis.shape[1], statistic)))


def compute_loop_depth(clusterings: Sequence[Clustering], order: Labels, tuning: Tuning) -> float:
    """Compute `TreeTest.loop_depth`, as the median over `clusterings`."""
    depths = []
    for clustering in clusterings:
        distance, dips = cdist(*[clustering.centers] * 2), clustering.compute_density_dips()
        root, index = find_root_clusters(clustering.labels, order)[0], np.arange(len(distance))
        # With squared costs, routes follow the cells instead of crossing empty space.
        parent = dijkstra(distance**2, indices=root, return_predecessors=True)[1].clip(-1)
        on_route = build_ancestor_matrix(parent)
        position = on_route @ np.where(parent >= 0, distance[parent, index], 0)
        # For each route and each cluster off it: the dip towards the route at the same position.
        offsets = np.abs(position[:, None] - position)
        opposite = np.where(on_route[:, None], offsets, np.inf).argmin(axis=2)
        dip_to_route = dips[index, opposite] * ~on_route
        dip_between_routes = np.where(on_route[:, None], dip_to_route, 0).max(axis=2)
        is_joined = (distance < tuning.adjacency_distance) & (dips < _MAX_JOINT_DIP)
        depths.append(
            np.minimum(dip_between_routes, dip_between_routes.T)[is_joined].max(initial=0)
        )
    return float(np.median(depths))


def split_lineages(clusterings: Sequence[Clustering], annotations: Annotations) -> Labels:
    """Index the groups of cells that share no ancestor, from the largest down.

    The result is that of the clustering with the median number of groups.
    """
    splits = [_split_clusters(clustering, annotations) for clustering in clusterings]
    lineage = sorted(splits, key=np.max)[(len(splits) - 1) // 2]
    return np.argsort(np.argsort(-np.bincount(lineage), kind="stable"))[lineage]


def _remove_depth(x: Float[np.ndarray, "cells genes"]) -> Float[np.ndarray, "cells genes"]:
    """Regress a polynomial of the number of detected genes out of `x`, and equalize the cells."""
    if x.shape[1] < _MIN_DEPTH_GENES:
        return x
    depth = np.log1p(np.count_nonzero(x > x.min(axis=0), axis=1))
    polynomial = np.vander((depth - depth.mean()) / max(depth.std(), 1e-9), _DEPTH_DEGREE + 1)
    basis, singular_values, _ = np.linalg.svd(polynomial, full_matrices=False)
    basis = basis[:, singular_values > 1e-6].astype(x.dtype)
    return normalize_rows(x - basis @ (basis.T @ x))


def _center_ranks(
    scores: Float[np.ndarray, "cells components"],
) -> Float[np.ndarray, "cells components"]:
    return pd.DataFrame(scores).rank().to_numpy(dtype=float) - (len(scores) + 1) / 2


def _split_clusters(clustering: Clustering, annotations: Annotations) -> Labels:
    labels, centers = clustering.labels, clustering.centers
    distance, sizes = cdist(centers, centers), np.bincount(labels)
    gap = np.minimum(distance, _compute_separations(clustering))
    root, is_source = find_root_clusters(labels, annotations.order)
    later_sizes = np.bincount(labels, annotations.order > 0)
    is_source = is_source | _find_isolated_clusters(gap, distance, is_source, later_sizes, sizes)

    # Each cluster belongs to the source that it descends from. Adjacent families are one lineage.
    cost = distance * compute_time_penalty(labels, annotations.stage, Tuning().time_weight, lag=1)
    cost[root, is_source] = 0
    source = find_node_roots(np.where(is_source, -1, find_minimum_arborescence(cost, root)))
    is_linked = (source[:, None] == source) | (gap < _MIN_LINEAGE_GAP)
    lineage = connected_components(is_linked)[1]

    # A group without enough descendants is a part of the nearest lineage.
    min_size = max(annotations.min_fate_size, _MIN_LINEAGE_CELLS)
    is_valid = (np.bincount(lineage, later_sizes) >= min_size)[lineage]
    for group in np.unique(lineage[~is_valid]):
        is_member = lineage == group
        nearest = np.where(is_valid, distance[is_member].min(axis=0), np.inf).argmin()
        lineage[is_member] = lineage[nearest]
    return reindex_labels(lineage[labels])


def _compute_separations(clustering: Clustering) -> Float[np.ndarray, "clusters clusters"]:
    """Divide the distance of two clusters by their standard deviation along the line between them.

    Adjacent parts of a continuum give about 3.5, however small the noise is.
    """
    labels, whitened = clustering
    centers = clustering.centers
    differences = centers[:, None] - centers
    residuals = whitened - centers[labels]
    projections = residuals @ centers.T
    projections -= projections[np.arange(len(labels)), labels][:, None]
    sizes = np.bincount(labels)
    squares = compute_cluster_means(projections**2, labels) * sizes[:, None]
    pooled_variance = (squares + squares.T) / (sizes[:, None] + sizes - 2).clip(1)
    return (differences**2).sum(axis=2) / np.sqrt(pooled_variance).clip(1e-9)


def _find_isolated_clusters(
    gap: Float[np.ndarray, "clusters clusters"],
    distance: Float[np.ndarray, "clusters clusters"],
    at_root: Bool[np.ndarray, " clusters"],
    later_sizes: Float[np.ndarray, " clusters"],
    sizes: Int[np.ndarray, " clusters"],
) -> Bool[np.ndarray, " clusters"]:
    """Mark the clusters that are farther from every rooted trajectory than it is long.

    First cells with no descendants nearby are not a trajectory: the gap may be one of sampling.
    """
    component = connected_components(gap < _MIN_ISOLATED_GAP)[1]
    is_isolated = ~np.isin(component, component[at_root])
    for rooted in np.unique(component[at_root]):
        is_member = component == rooted
        is_distant = distance[is_member].min(axis=0) > distance[is_member][:, is_member].max()
        has_descendants = later_sizes[is_member].sum() > sizes[is_member].sum() / 2
        is_isolated &= has_descendants & ~np.isin(component, component[~is_distant])
    return is_isolated
