"""One rough tree: clusters joined by shortest paths, minus the branches that are not fates."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from _storm_common.forests import build_ancestor_matrix
from _storm_common.neighbors import compute_cluster_means
from cshmm_jax.model.tree import Parents, Trajectory, count_children
from cshmm_jax.structure.clustering import (
    Clustering,
    Labels,
    Points,
    compute_squared_hull_distance,
    count_label_pairs,
    normalize_rows,
    reindex_labels,
)

ClusterMask = Bool[np.ndarray, " clusters"]
EdgeCosts = Float[np.ndarray, "clusters clusters"]

_MIN_FATE_CELLS, _MIN_FATE_SHARE = 5, 0.01
_MIN_ROOT_PURITY = 0.6  # The first time's share of a root cluster, with all times weighted equally.
_STAGE_MISMATCH_COST = 1.3  # In nats, for each sampling time by which two cells miss their lag.


class Tuning(NamedTuple):
    """The constants that decide a tree's branches. `benchmarks/cshmm_tuning.py` selects them.

    Distances are in standard deviations of the scatter within clusters.

    Attributes
    ----------
    fate_distance
        The minimum distance of a fate from every mixture of the other clusters.
    dead_end_factor
        The factor on `fate_distance` for a branch with no cells at the last sampling time.
    merge_distance
        Clusters at a fork that are closer than this are merged.
    adjacency_distance
        Clusters that are closer than this are parts of one continuum, and can be joined directly.
    time_weight
        The log of the factor by which an edge lengthens for each sampling time by which its
        parent misses the time just before its child.
    """

    fate_distance: float = 4.75
    dead_end_factor: float = 2.0
    merge_distance: float = 4.5
    adjacency_distance: float = 7.0
    time_weight: float = 0.35


class Annotations(NamedTuple):
    """What is known of the searched cells besides their expression.

    Attributes
    ----------
    stage
        The rank of each cell's sampling time, without gaps; all 0 if there are no times.
    order
        The same, or else 0 for the cells that are known to be the root and 1 for the others.
    terminal
        The index of each cell's known fate, without gaps, or -1.
    n_distinct
        The effective number of independent cells.
    """

    stage: Labels
    order: Labels
    terminal: Labels
    n_distinct: float

    @property
    def min_fate_size(self) -> float:
        """The minimum number of cells of a fate."""
        return len(self.stage) * max(_MIN_FATE_CELLS / self.n_distinct, _MIN_FATE_SHARE)

    def select_cells(self, rows: Int[np.ndarray, " rows"]) -> Self:
        """Return the annotations of the cells in `rows`, with all labels indexed anew."""
        return self._replace(
            stage=reindex_labels(self.stage[rows]),
            order=reindex_labels(self.order[rows]),
            terminal=reindex_labels(np.append(0, self.terminal[rows] + 1))[1:] - 1,
            n_distinct=self.n_distinct * len(rows) / len(self.stage),
        )


def build_rough_tree(
    points: Points, clustering: Clustering, annotations: Annotations, tuning: Tuning
) -> Trajectory:
    """Build a tree with one path for each remaining cluster. Its t is the distance from the root.

    If fates are known, the cells of each form one cluster, and these clusters are the leaves.
    """
    labels, whitened = clustering
    is_known = annotations.terminal >= 0
    labels = reindex_labels(np.where(is_known, labels.max() + 1 + annotations.terminal, labels))
    is_terminal = np.bincount(labels, is_known) > 0
    root, at_root = find_root_clusters(labels, annotations.order, is_terminal)

    centers, positions = (compute_cluster_means(x, labels) for x in (whitened, points))
    distance = cdist(centers, centers)
    # Whitening shortens the directions in which cells develop, so both metrics contribute.
    cost = np.sqrt(distance * cdist(positions, positions))
    cost *= compute_time_penalty(labels, annotations.stage, tuning.time_weight, lag=1)
    cost[root, at_root], cost[is_terminal] = 0, np.inf
    parent = _find_shortest_paths(cost, root, distance < tuning.adjacency_distance)

    tree = Trajectory(parent, labels, np.zeros(len(labels)))
    path = _prune_branches(tree, whitened, annotations, tuning, is_terminal)
    path = np.where(at_root[path], root, path)
    tree = tree._replace(path=path).select_paths(np.unique(path))
    tree = _merge_at_forks(tree, whitened, tuning.merge_distance)
    return tree._replace(t=_compute_root_distances(tree, whitened))


def find_root_clusters(
    labels: Labels, order: Labels, is_excluded: ClusterMask | bool = False
) -> tuple[int, ClusterMask]:
    """Return the main root cluster, and a mask of all that hold mostly the first cells."""
    shares = _compute_stage_shares(labels, order)
    purity = np.where(is_excluded, -1, shares[:, 0] / shares.sum(axis=1))
    root = int(np.argmax(np.where(is_excluded, -1, purity * shares[:, 0])))
    return root, (purity > _MIN_ROOT_PURITY) | (np.arange(len(purity)) == root)


def compute_time_penalty(labels: Labels, stage: Labels, weight: float, lag: int) -> EdgeCosts:
    """Compute a factor that grows as two clusters miss being sampled `lag` times apart.

    The mismatch is a soft minimum over pairs of cells, so it is small for clusters that span many
    sampling times.
    """
    shares = _compute_stage_shares(labels, stage)
    distribution, stages = shares / shares.sum(axis=1, keepdims=True), np.arange(shares.shape[1])
    kernel = np.exp(-_STAGE_MISMATCH_COST * np.abs(stages - stages[:, None] - lag))
    return (distribution @ kernel @ distribution.T) ** (-weight / _STAGE_MISMATCH_COST)


def find_minimum_arborescence(cost: EdgeCosts, root: int) -> Int[np.ndarray, " clusters"]:
    """Give every node but `root` a parent, at the minimum total `cost[parent, child]`.

    This is the algorithm of Chu, Liu and Edmonds.
    """
    cost = np.where(np.eye(len(cost), dtype=bool), np.inf, cost)
    parent = cost.argmin(axis=0)
    parent[root] = -1
    cycle = _find_cycle(parent.tolist())
    if not cycle:
        return parent

    # Contract the cycle to one last node. The edge that enters it replaces one of its edges.
    inside, outside = np.array(cycle), np.delete(np.arange(len(cost)), cycle)
    entering = cost[np.ix_(outside, inside)] - cost[parent[inside], inside]
    leaving = cost[np.ix_(inside, outside)]
    contracted = np.pad(cost[np.ix_(outside, outside)], (0, 1))
    contracted[:-1, -1], contracted[-1, :-1] = entering.min(axis=1), leaving.min(axis=0)
    solution = find_minimum_arborescence(contracted, int(np.searchsorted(outside, root)))

    outside_parent, cycle_parent = solution[:-1], solution[-1]
    parent[outside] = np.where(
        outside_parent == len(outside),
        inside[leaving.argmin(axis=0)],
        np.append(outside, -1)[outside_parent],
    )
    parent[inside[entering[cycle_parent].argmin()]] = outside[cycle_parent]
    return parent


def _find_cycle(parent: list[int]) -> list[int]:
    for node in range(len(parent)):
        visited = []
        while node >= 0 and node not in visited:
            visited.append(node)
            node = parent[node]
        if node >= 0:
            return visited[visited.index(node) :]
    return []


def _compute_stage_shares(labels: Labels, stage: Labels) -> Float[np.ndarray, "clusters stages"]:
    """Compute the share of each sampling time's cells that each cluster holds."""
    return count_label_pairs(labels, stage) / np.bincount(stage)


def _find_shortest_paths(
    cost: EdgeCosts, root: int, is_adjacent: Bool[np.ndarray, "clusters clusters"]
) -> Int[np.ndarray, " clusters"]:
    """Give each cluster its parent on the shortest path from `root`.

    A path may join adjacent clusters, and crosses gaps only by edges of the minimum arborescence.
    That arborescence alone would run sideways through a continuum between two fates, and make one
    of them the ancestor of the other.
    """
    is_spanning = np.arange(len(cost))[:, None] == find_minimum_arborescence(cost, root)
    is_edge = (is_adjacent | is_spanning) & np.isfinite(cost)
    graph = sparse.csr_array((cost[is_edge], np.nonzero(is_edge)), shape=cost.shape)
    return dijkstra(graph, indices=root, return_predecessors=True)[1].clip(-1).astype(int)


def _prune_branches(
    tree: Trajectory,
    whitened: Points,
    annotations: Annotations,
    tuning: Tuning,
    is_terminal: ClusterMask,
) -> Labels:
    """Empty the weakest branch until all are fates, and return each cell's new cluster.

    Each path of `tree` is a cluster. The cells of an emptied one move to the nearest remaining
    cluster of about their sampling time.
    """
    means, sizes = compute_cluster_means(whitened, tree.path), tree.sizes
    distance = cdist(means, means)
    dissimilarity = distance * compute_time_penalty(
        tree.path, annotations.stage, tuning.time_weight, lag=0
    )

    def find_destinations(remaining: ClusterMask) -> Int[np.ndarray, " clusters"]:
        nearest = np.where(remaining, dissimilarity, np.inf).argmin(axis=1)
        return np.where(remaining, np.arange(len(means)), nearest)

    if is_terminal.any():
        leads_to_fate = build_ancestor_matrix(tree.parent)[is_terminal].any(axis=0)
        return find_destinations(leads_to_fate)[tree.path]

    stage_shares = _compute_stage_shares(tree.path, annotations.stage)
    squared_error = means.shape[1] * len(whitened) / (annotations.n_distinct * sizes)
    remaining, destination = np.ones(len(means), dtype=bool), np.arange(len(means))

    def is_fate(branch: ClusterMask, min_distance: float) -> bool:
        if sizes[branch].sum() < annotations.min_fate_size:
            return False
        others = np.flatnonzero(remaining & ~branch)
        # Only the nearest are mixed: in few dimensions, distant clusters would enclose any tip.
        nearest = others[distance[branch][:, others].argsort(axis=1)[:, : means.shape[1] + 1]]
        return any(
            compute_squared_hull_distance(means[cluster], means[neighbors])
            > min_distance**2 + squared_error[cluster]
            for cluster, neighbors in zip(np.flatnonzero(branch), nearest, strict=True)
        )

    while len(branches := _find_terminal_branches(tree.parent, remaining)) > 1:
        shares = branches[:, destination] @ stage_shares
        decline = (1 - 2 * shares[:, -1] / shares.max(axis=1)).clip(0)
        min_distance = tuning.fate_distance * (1 + decline * (tuning.dead_end_factor - 1))
        gaps = np.where((remaining & ~branches)[:, None], distance, np.inf).min(axis=2)
        for index in np.argsort((gaps * branches).max(axis=1) / min_distance, kind="stable"):
            if not is_fate(branches[index], min_distance[index]):
                remaining &= ~branches[index]
                break
        else:
            break
        destination = find_destinations(remaining)
    return destination[tree.path]


def _find_terminal_branches(
    parent: Parents, remaining: ClusterMask
) -> Bool[np.ndarray, "leaves clusters"]:
    """Mark, for each leaf among the `remaining` clusters, those that lead to it alone."""
    n_children = count_children(np.where(remaining, parent, -1))
    leaves = np.flatnonzero(remaining & (n_children == 0))
    branches = np.zeros((len(leaves), len(parent)), dtype=bool)
    for branch, cluster in zip(branches, leaves, strict=True):
        while cluster >= 0 and n_children[cluster] <= 1:
            branch[cluster], cluster = True, parent[cluster]
    return branches


def _merge_at_forks(tree: Trajectory, whitened: Points, max_distance: float) -> Trajectory:
    """Merge a fork's inner children into it, or into each other, while they are close."""
    while True:
        parent, means = tree.parent, compute_cluster_means(whitened, tree.path)
        n_children, index = count_children(parent), np.arange(len(parent))
        is_inner = n_children > 0
        is_sibling = (parent[:, None] == parent) & (index[:, None] != index) & is_inner[:, None]
        is_fork_child = (index[:, None] == parent) & (n_children > 1)[:, None]
        gaps = np.where((is_sibling | is_fork_child) & is_inner, cdist(means, means), np.inf)
        if gaps.min() > max_distance:
            return tree
        target, source = np.unravel_index(gaps.argmin(), gaps.shape)
        parent, path = (np.where(x == source, target, x) for x in (parent, tree.path))
        tree = Trajectory(parent, path, tree.t).remove_path(int(source))


def _compute_root_distances(tree: Trajectory, whitened: Points) -> Float[np.ndarray, " cells"]:
    """Sum the edges up to each cell's cluster, and add its offset along the tree's direction."""
    means = compute_cluster_means(whitened, tree.path)
    ancestors = build_ancestor_matrix(tree.parent)
    incoming = np.where(tree.parent[:, None] >= 0, means - means[tree.parent], 0)
    is_child = np.arange(len(means))[:, None] == tree.parent
    outgoing = is_child * (tree.sizes @ ancestors) @ normalize_rows(incoming)
    direction = normalize_rows(normalize_rows(incoming) + normalize_rows(outgoing))
    offset = np.sum((whitened - means[tree.path]) * direction[tree.path], axis=1)
    return (ancestors @ np.linalg.norm(incoming, axis=1))[tree.path] + offset
