"""The search for a forest: lineages, the consensus of each one's rough trees, and its paths."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.spatial.distance import cdist

from _storm_common.forests import build_ancestor_matrix, find_node_roots
from _storm_common.neighbors import assign_clusters, compute_cluster_means
from cshmm_jax.model.tree import (
    N_AGREEMENT_BINS,
    Trajectory,
    build_full_agreement,
    find_children,
    find_leaves,
    rank_within_paths,
)
from cshmm_jax.structure.clustering import (
    MAX_WARD_POINTS,
    Clustering,
    Embedding,
    Labels,
    Points,
    build_clusterings,
    cluster_by_ward,
    compute_squared_hull_distance,
    count_label_pairs,
    reindex_labels,
)
from cshmm_jax.structure.consensus import (
    build_consensus,
    compute_agreement,
    find_recurring_branches,
)
from cshmm_jax.structure.rough_tree import Annotations, Tuning, build_rough_tree
from cshmm_jax.structure.topology import compute_loop_depth, split_lineages

CellMask = Bool[np.ndarray, " cells"]

SAMPLE_SIZE = 2048
MAX_STAGES = 12
MAX_PATHS = 36

_N_TREES = 40
_TOPOLOGY_STRIDE = 6  # The tests of topology use every sixth clustering.
# Every fifth rough tree has a lower fate distance. It does not vote on the tree, and only reveals
# the weak forks that make the tree doubtful.
_LENIENT_STRIDE, _LENIENT_FACTOR = 5, 0.65
_INITIAL_TREE_WEIGHT = 0.4  # Five in six rough trees are needed to overrule an initial tree.
_EARLIEST_SHARE = 0.05
_SKIPPED_STAGE_PENALTY = 1.5  # On the distance of a parent that is not from the previous time.
_MIN_CUT_CELLS = 8
_MIN_CUT_SHARE = 0.25
_MIN_CONCORDANCE = 0.75  # The share of pairs across a cut that expression orders as the times do.
_N_BEND_BINS = 6
# Deviations relative to the chord. Monotone curves with extreme rates reach the first. With times,
# which already cut most paths, only acute angles are cut.
_MAX_BEND, _MAX_BEND_WITH_TIMES = 0.42, 0.65


class SearchResult(NamedTuple):
    """A forest with ranked t.

    Attributes
    ----------
    name_index
        For each path, the index of the initial path or of the known fate that it is, or -1.
    agreement
        See `compute_agreement`.
    loop_depth
        The largest `TreeTest.loop_depth` of the lineages.
    is_unrooted
        Whether the path is the root of a lineage that has none of the first cells.
    is_ordered
        Whether the cells have different positions at all.
    """

    trajectory: Trajectory
    name_index: Int[np.ndarray, " paths"]
    agreement: Float[np.ndarray, "paths bins paths"]
    is_unrooted: Bool[np.ndarray, " paths"]
    loop_depth: float = np.nan
    is_ordered: bool = True

    @classmethod
    def from_fixed_tree(cls, tree: Trajectory) -> Self:
        """Take `tree` as certain."""
        n_paths = len(tree.parent)
        return cls(tree, np.arange(n_paths), build_full_agreement(n_paths), np.zeros(n_paths, bool))

    @classmethod
    def from_unordered_cells(cls, n_cells: int) -> Self:
        """Put all cells at the middle of one path."""
        tree = Trajectory(np.array([-1]), np.zeros(n_cells, dtype=int), np.full(n_cells, 0.5))
        return cls.from_fixed_tree(tree)._replace(is_ordered=False)

    def select_paths(self, paths: Int[np.ndarray, " selected"]) -> Self:
        """Keep `paths`, in that order. Votes for the other paths no longer count as doubt."""
        agreement = self.agreement[paths][..., paths]
        removed = self.agreement[paths].sum(axis=2) - agreement.sum(axis=2)
        return self._replace(
            trajectory=self.trajectory.select_paths(paths),
            name_index=self.name_index[paths],
            agreement=agreement + removed[..., None] * build_full_agreement(len(paths)),
            is_unrooted=self.is_unrooted[paths],
        )


def search_forest(
    embedding: Embedding, annotations: Annotations, tuning: Tuning, init: Trajectory | None = None
) -> SearchResult:
    """Find a tree for each lineage. The cells must come in a random order.

    With `init`, whose cells must all be assigned, its trees are the lineages.
    """
    clusterings = build_clusterings(embedding, _N_TREES)
    if init is None:
        lineage = split_lineages(clusterings[::_TOPOLOGY_STRIDE], annotations)
        for fate in range(annotations.terminal.max() + 1):
            is_fate = annotations.terminal == fate
            lineage[is_fate] = np.bincount(lineage[is_fate]).argmax()
    else:
        lineage = find_node_roots(init.parent)[init.path]
    lineage = reindex_labels(lineage)

    results, lineage_rows = [], [np.flatnonzero(lineage == index) for index in np.unique(lineage)]
    for rows in lineage_rows:
        part, known = embedding.select_cells(rows), annotations.select_cells(rows)
        is_unrooted = bool(annotations.order[rows].min() > 0 and not known.stage.any())
        if is_unrooted:
            first_cells = embedding.points[annotations.order == 0].mean(axis=0)
            distance = np.linalg.norm(part.points - first_cells, axis=1)
            known = known._replace(order=(~find_earliest_cells(distance)).astype(int))
        elif annotations.order[rows].min() > 0:
            known = known._replace(order=known.stage)
        result = _search_tree(
            part,
            clusterings if len(lineage_rows) == 1 else build_clusterings(part, _N_TREES),
            known,
            tuning,
            None if init is None else init.select_cells(rows),
        )
        if known.terminal.max() >= 0:
            fates = np.unique(np.append(annotations.terminal[rows], -1))
            result = result._replace(name_index=fates[result.name_index + 1])
        results.append(result._replace(is_unrooted=is_unrooted & (result.trajectory.parent < 0)))
    forest = _concatenate_results(results, np.argsort(np.concatenate(lineage_rows)))
    return forest.select_paths(forest.trajectory.find_breadth_first_order())


def find_earliest_cells(pseudotime: Float[np.ndarray, " cells"]) -> CellMask:
    """Select the cells that replace the root if neither it nor the sampling times are known."""
    return pseudotime <= np.quantile(pseudotime, _EARLIEST_SHARE)


def build_tree_from_stages(points: Points, stage: Labels, n_clusters: Sequence[int]) -> Trajectory:
    """Make the first stage the root, and every cluster of a later stage a path.

    `n_clusters` has an entry for each stage after the first.
    """
    path, parent, path_stages = np.zeros(len(points), int), [-1], [0]
    for index, count in enumerate(n_clusters, start=1):
        is_earlier, is_current = stage < index, stage == index
        labels = cluster_by_ward(points[is_current], points[is_current][:MAX_WARD_POINTS], count)
        path[is_current] = len(parent) + labels
        distance = cdist(
            compute_cluster_means(points[is_current], labels),
            compute_cluster_means(points[is_earlier], path[is_earlier]),
        )
        penalty = np.where(np.array(path_stages) == index - 1, 1, _SKIPPED_STAGE_PENALTY)
        parent.extend((distance * penalty).argmin(axis=1))
        path_stages.extend([index] * len(distance))
    return Trajectory(np.array(parent), path, stage.astype(float))


def order_initial_tree(points: Points, tree: Trajectory, order: Labels) -> Trajectory:
    """Assign all cells, and order each path's along the line from its parent to its children.

    An unassigned cell joins the path with the nearest center. A path with neither parent nor
    children follows the t of `tree` or, if that is constant, `order`.
    """
    membership = tree.membership
    # An empty path takes the center of its descendants.
    membership |= (membership @ build_ancestor_matrix(tree.parent)) & (tree.sizes == 0)
    occupied = np.flatnonzero(membership.any(axis=0))
    centers = membership.T @ points / membership.sum(axis=0).clip(1)[:, None]
    path = np.where(tree.path < 0, occupied[assign_clusters(points, centers[occupied])], tree.path)
    direction = np.zeros_like(centers)
    for index, parent in enumerate(tree.parent):
        children = find_children(tree.parent, index)
        if parent >= 0 or len(children):
            end = centers[children].mean(axis=0) if len(children) else centers[index]
            direction[index] = end - centers[parent if parent >= 0 else index]
        elif (on_path := path == index).any():
            guide = tree.t[on_path] if np.ptp(tree.t[on_path]) else order[on_path]
            direction[index] = _find_direction(points[on_path], guide)
    return Trajectory(tree.parent, path, np.sum(points * direction[path], axis=1)).rank_cells()


def _find_direction(
    points: Points, guide: Shaped[np.ndarray, " cells"]
) -> Float[np.ndarray, " components"]:
    """Return the covariance of `points` with `guide` or, if it is constant, their first axis."""
    if np.ptp(guide):
        return (guide - guide.mean()) @ points
    return np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh[0]


def _search_tree(
    embedding: Embedding,
    clusterings: Sequence[Clustering],
    annotations: Annotations,
    tuning: Tuning,
    init: Trajectory | None,
) -> SearchResult:
    """Take the consensus of one lineage's rough trees. `init` is kept if it has the same forks."""
    lenient = tuning._replace(fate_distance=_LENIENT_FACTOR * tuning.fate_distance)
    trees, lenient_trees = [], []
    for index, clustering in enumerate(clusterings):
        if index % _LENIENT_STRIDE == _LENIENT_STRIDE // 2:
            lenient_trees.append(
                build_rough_tree(embedding.points, clustering, annotations, lenient)
            )
        else:
            trees.append(build_rough_tree(embedding.points, clustering, annotations, tuning))
    rough_trees, weights = trees + lenient_trees, np.full(len(trees), 1 / len(trees))
    if init is not None:
        initial_paths = np.flatnonzero(init.sizes @ build_ancestor_matrix(init.parent))
        init = init.select_paths(initial_paths)
        trees = [*trees, init._replace(t=np.mean([tree.t for tree in trees], axis=0))]
        weights = np.append(weights * (1 - _INITIAL_TREE_WEIGHT), _INITIAL_TREE_WEIGHT)
    n_known_fates = annotations.terminal.max() + 1
    terminal = annotations.terminal if n_known_fates else None
    tree = build_consensus(trees, weights, annotations.min_fate_size, terminal)

    if init is not None and _has_same_branches(init, tree):
        tree, name_index = init, initial_paths
    else:
        whitened = clusterings[len(clusterings) // 2].whitened
        tree = _cut_into_paths(tree, whitened, annotations, tuning.fate_distance).rank_cells()
        paths = np.arange(len(tree.parent))
        name_index = np.where(paths < n_known_fates, paths, -1)
    return SearchResult(
        trajectory=tree,
        name_index=name_index,
        agreement=compute_agreement(tree, rough_trees),
        is_unrooted=np.zeros(len(tree.parent), dtype=bool),
        loop_depth=compute_loop_depth(clusterings[::_TOPOLOGY_STRIDE], annotations.order, tuning),
    )


def _has_same_branches(initial: Trajectory, consensus: Trajectory) -> bool:
    same_count = len(find_leaves(initial.parent)) == len(find_leaves(consensus.parent))
    return same_count and bool(find_recurring_branches(initial, consensus).all())


def _concatenate_results(results: Sequence[SearchResult], rows: Labels) -> SearchResult:
    """Join the trees of disjoint cells into one forest, and reorder the cells by `rows`."""
    offsets = np.cumsum([0, *(len(result.name_index) for result in results)])
    agreement = np.zeros((offsets[-1], N_AGREEMENT_BINS, offsets[-1]))
    trees = []
    for result, start, stop in zip(results, offsets[:-1], offsets[1:], strict=True):
        parent, path, t = result.trajectory
        trees.append((np.where(parent < 0, -1, parent + start), path + start, t))
        agreement[start:stop, :, start:stop] = result.agreement
    return SearchResult(
        trajectory=Trajectory(*map(np.concatenate, zip(*trees, strict=True))).select_cells(rows),
        name_index=np.concatenate([result.name_index for result in results]),
        agreement=agreement,
        is_unrooted=np.concatenate([result.is_unrooted for result in results]),
        loop_depth=max(result.loop_depth for result in results),
    )


def _cut_into_paths(
    tree: Trajectory, whitened: Points, annotations: Annotations, min_deviation: float
) -> Trajectory:
    """Cut paths between sampling times that expression separates, and at sharp bends.

    A gene can only rise or fall on one path. Without a cut at a transient state, EM would bend
    another branch to fit its cells. The later part of a cut path keeps the path's index.
    """
    parent, path, queue = list(tree.parent), tree.path.copy(), list(range(len(tree.parent)))
    lineage_counts = _count_lineage_cells(tree, annotations.stage)
    max_bend = _MAX_BEND_WITH_TIMES if annotations.stage.any() else _MAX_BEND
    while queue and len(parent) < MAX_PATHS:
        current = queue.pop(0)
        cells = np.flatnonzero(path == current)
        if len(cells) < 2 * _MIN_CUT_CELLS:
            continue
        t, stage = tree.t[cells], annotations.stage[cells]
        is_early = _find_time_cut(t, stage, lineage_counts[tree.path[cells[0]]])
        if not is_early.any():
            is_early = _find_bend_cut(t, whitened[cells], min_deviation, max_bend)
        is_known = annotations.terminal[cells] >= 0
        if is_known[is_early].sum() > _MIN_CUT_SHARE * is_early.sum():
            continue
        if (is_early := is_early & ~is_known).any():
            path[cells[is_early]] = len(parent)
            queue += [current, len(parent)]
            parent.append(parent[current])
            parent[current] = len(parent) - 1
    return Trajectory(np.array(parent), path, tree.t)


def _count_lineage_cells(tree: Trajectory, stage: Labels) -> Float[np.ndarray, "paths stages"]:
    """Count at each time the cells on and below each path, plus its share of its ancestors'."""
    counts = count_label_pairs(tree.path, stage, len(tree.parent))
    ancestors = build_ancestor_matrix(tree.parent)
    subtree_sizes = (tree.sizes @ ancestors).clip(1)
    return np.where(ancestors, subtree_sizes[:, None] / subtree_sizes, ancestors.T) @ counts


def _find_time_cut(
    t: Float[np.ndarray, " cells"], stage: Labels, lineage_counts: Float[np.ndarray, " stages"]
) -> CellMask:
    """Mark the cells up to the sampling time after which the best cut lies, if there is one."""
    counts, rank = (
        np.bincount(stage, minlength=len(lineage_counts)),
        rank_within_paths(0 * stage, t),
    )
    # At other times the path holds only a minority of its lineage, misassigned from its neighbors.
    stages = np.flatnonzero((counts > lineage_counts / 2) & (counts >= _MIN_CUT_CELLS))
    best_cut, best_concordance = np.zeros(len(t), dtype=bool), _MIN_CONCORDANCE
    for last_stage in stages[:-1]:
        is_early = stage <= last_stage
        concordance = 0.5 + rank[~is_early].mean() - rank[is_early].mean()  # Mann-Whitney.
        is_balanced = _MIN_CUT_SHARE <= is_early.mean() <= 1 - _MIN_CUT_SHARE
        if concordance > best_concordance and is_balanced:
            best_cut, best_concordance = is_early, concordance
    return best_cut


def _find_bend_cut(
    t: Float[np.ndarray, " cells"], whitened: Points, min_deviation: float, max_bend: float
) -> CellMask:
    """Mark the cells before the point that deviates most from the chord, if it deviates enough."""
    start, stop = np.quantile(t, [0.02, 0.98]).tolist()
    edges = np.linspace(start, stop, _N_BEND_BINS + 1)
    bins = np.digitize(t, edges[1:-1])
    sizes = np.bincount(bins, minlength=_N_BEND_BINS)
    occupied = np.flatnonzero(sizes >= _MIN_CUT_CELLS / 2)
    if len(occupied) < 3:
        return np.zeros(len(t), dtype=bool)
    curve = compute_cluster_means(whitened, bins)[occupied]
    chord = curve[[0, -1]]
    squared_deviations = [compute_squared_hull_distance(point, chord) for point in curve]
    excess = squared_deviations - whitened.shape[1] / sizes[occupied]
    apex = occupied[excess.argmax()]
    threshold = max(min_deviation, max_bend * np.linalg.norm(chord[1] - chord[0]))
    is_early = t < np.median(t[bins == apex])
    is_large = _MIN_CUT_CELLS <= is_early.sum() <= len(t) - _MIN_CUT_CELLS
    return is_early & is_large & (excess.max() > threshold**2)
