"""Nearest neighbours and k-means by matrix products.

The search is exact on an accelerator. On a CPU it is exact for small sets, and uses an inverted
index of clusters for large ones. Search libraries load their own OpenMP runtime, which crashes a
process that has PyTorch's on macOS.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse
from threadpoolctl import threadpool_limits

from _storm_common.blocks import map_in_threads, pad_axis, round_up_size
from _storm_common.compiling import jit_full_precision
from _storm_common.resources import has_accelerator

_MAX_EXACT_PAIR_COUNT = 20_000**2
_PAIRS_PER_BLOCK = 1 << 21
_PAIRS_PER_DEVICE_BLOCK = 1 << 26
_POINTS_PER_CLUSTER = 128
_MIN_CANDIDATE_COUNT = 8192
_CANDIDATES_PER_NEIGHBOR = 32
_PROBED_CLUSTER_COUNT = 12
_INDEX_ITERATION_COUNT = 4
_TRAINING_POINTS_PER_CLUSTER = 24

Points = Float[np.ndarray, "points dims"]
Queries = Float[np.ndarray, "queries dims"]
Centers = Float[np.ndarray, "clusters dims"]
Labels = Int[np.ndarray, " points"]
Neighbors = tuple[Int[np.ndarray, "queries neighbors"], Float[np.ndarray, "queries neighbors"]]


def find_nearest(points: Points, queries: Queries, k: int) -> Neighbors:
    """Return the indices of, and distances to, each query's `k` nearest points, nearest first."""
    # Row order breaks ties and seeds the clusters, so the rows are sorted first.
    point_order = np.argsort(points[:, 0], kind="stable")
    query_order = np.argsort(queries[:, 0], kind="stable")
    origin = points.mean(axis=0, dtype=np.float64)  # Distances lose precision far from the origin.
    points = np.asarray(points[point_order] - origin, np.float32, order="C")
    queries = np.asarray(queries[query_order] - origin, np.float32, order="C")
    k = min(k, len(points))
    candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_NEIGHBOR * k)
    if has_accelerator():
        indices, squared_distances = _search_on_device(points, queries, k)
    elif len(points) * len(queries) <= _MAX_EXACT_PAIR_COUNT or len(points) < 2 * candidate_count:
        indices, squared_distances = _search_exhaustively(points, queries, k)
    else:
        with threadpool_limits(1):  # The products are small, and already run on our threads.
            indices, squared_distances = _search_clusters(points, queries, k, candidate_count)
    inverse_order = np.argsort(query_order)
    distances = np.sqrt(np.maximum(squared_distances, 0))
    return point_order.astype(np.int32)[indices][inverse_order], distances[inverse_order]


def find_neighbors(points: Points, k: int) -> Neighbors:
    """Like `find_nearest`, with each point as its own first neighbour, even among duplicates."""
    indices, distances = find_nearest(points, points, k)
    rows = np.arange(len(points))
    self_column = (indices == rows[:, None]).argmax(axis=1)
    indices[rows, self_column] = indices[:, 0]
    indices[:, 0], distances[:, 0] = rows, 0
    return indices, distances


def assign_clusters(points: Points, centers: Centers) -> Labels:
    """Return the index of each point's nearest center."""
    return find_nearest(centers, points, 1)[0][:, 0]


def compute_cluster_means(points: Points, labels: Labels, n_clusters: int | None = None) -> Centers:
    """Average the points of each label. An empty cluster has the mean 0."""
    sizes = np.bincount(labels, minlength=n_clusters or 0)
    entries = (np.ones(len(points)), (labels, np.arange(len(points))))
    membership = sparse.csr_array(entries, shape=(len(sizes), len(points)))
    return membership @ points / sizes.clip(1)[:, None]


def refine_centers(points: Points, centers: Centers, n_iterations: int) -> Centers:
    """Run `n_iterations` of Lloyd's k-means algorithm. An empty cluster keeps its center."""
    for _ in range(n_iterations):
        labels = assign_clusters(points, centers)
        is_occupied = np.bincount(labels, minlength=len(centers)) > 0
        means = compute_cluster_means(points, labels, len(centers))
        centers = np.where(is_occupied[:, None], means, centers)
    return centers


def _search_on_device(points: Points, queries: Queries, k: int) -> Neighbors:
    """Return indices and squared distances from one program, with one transfer each way."""
    augmented = pad_axis(_augment_points(points), round_up_size(len(points), 256))
    augmented[len(points) :, -1] = np.finfo(np.float32).max
    padded_queries = pad_axis(queries, round_up_size(len(queries), 256))
    indices, squared_distances = jax.device_get(_search_compiled(augmented, padded_queries, k))
    return indices[: len(queries)], squared_distances[: len(queries)]


@partial(jit_full_precision, static_argnums=2)
def _search_compiled(augmented: Array, queries: Array, k: int) -> tuple[Array, Array]:
    def search_query(query: Array) -> tuple[Array, Array]:
        negated_scores, indices = jax.lax.top_k(-(augmented @ jnp.append(query, 1)), k)
        return indices, query @ query - negated_scores

    batch_size = min(len(queries), max(1, _PAIRS_PER_DEVICE_BLOCK // len(augmented)))
    return jax.lax.map(search_query, queries, batch_size=batch_size)


def _search_exhaustively(points: Points, queries: Queries, k: int) -> Neighbors:
    """Return indices and squared distances."""
    augmented = _augment_points(points)
    results = map_in_threads(
        lambda rows: _search_block(augmented, queries[rows], k),
        _split_into_blocks(np.arange(len(queries)), len(points)),
        "Finding neighbours",
    )
    indices, squared_distances = map(np.concatenate, zip(*results, strict=True))
    return indices, squared_distances


def _search_clusters(points: Points, queries: Queries, k: int, candidate_count: int) -> Neighbors:
    """Search the queries of each cluster together, in the clusters nearest to them."""
    training_points = points[:: _POINTS_PER_CLUSTER // _TRAINING_POINTS_PER_CLUSTER]
    centers = refine_centers(training_points, points[::_POINTS_PER_CLUSTER], _INDEX_ITERATION_COUNT)
    centers = centers.astype(np.float32)
    members = _group_by_label(assign_clusters(points, centers), len(centers))
    sizes = np.array([len(rows) for rows in members])
    nearest_clusters, _ = _search_exhaustively(centers, queries, _PROBED_CLUSTER_COUNT)
    augmented = _augment_points(points)
    indices = np.empty((len(queries), k), np.int32)
    squared_distances = np.empty((len(queries), k), np.float32)

    def search_group(rows: Int[np.ndarray, " rows"]) -> None:
        rank_weights = np.tile(1 / np.arange(1, _PROBED_CLUSTER_COUNT + 1), len(rows))
        scores = np.bincount(nearest_clusters[rows].ravel(), rank_weights, len(centers))
        distance = np.linalg.norm(centers - queries[rows].mean(axis=0), axis=1)
        ranking = np.lexsort((distance, -scores))
        cluster_count = 1 + np.searchsorted(np.cumsum(sizes[ranking]), candidate_count)
        candidates = np.concatenate([members[cluster] for cluster in ranking[:cluster_count]])
        candidate_points = augmented[candidates]
        for block in _split_into_blocks(rows, len(candidates)):
            columns, squared_distances[block] = _search_block(candidate_points, queries[block], k)
            indices[block] = candidates[columns]

    groups = [rows for rows in _group_by_label(nearest_clusters[:, 0], len(centers)) if len(rows)]
    list(map_in_threads(search_group, groups, "Finding neighbours"))
    return indices, squared_distances


def _augment_points(points: Points) -> Float[np.ndarray, "points augmented_dims"]:
    """Return rows whose product with (query, 1) is the squared distance minus |query|^2."""
    return np.column_stack([-2 * points, np.einsum("pd,pd->p", points, points)])


def _search_block(
    augmented: Float[np.ndarray, "points augmented_dims"], queries: Queries, k: int
) -> Neighbors:
    scores = np.column_stack([queries, np.ones(len(queries), np.float32)]) @ augmented.T
    columns = scores.argmin(axis=1)[:, None] if k == 1 else _select_smallest(scores, k)
    squared_norm = np.einsum("qd,qd->q", queries, queries)[:, None]
    return columns.astype(np.int32), _gather_columns(scores, columns) + squared_norm


def _select_smallest(
    scores: Float[np.ndarray, "queries points"], k: int
) -> Int[np.ndarray, "queries neighbors"]:
    """Return the columns of each row's `k` smallest scores, in ascending order of score.

    Partitioning is slower than taking minima, so the columns are split into groups. The k smallest
    scores lie in the k groups with the smallest minima, and only those are partitioned.
    """
    row_count, column_count = scores.shape
    group_size = int((column_count / k) ** 0.5 / 1.5)
    if group_size < 2:
        columns = np.argpartition(scores, k - 1, axis=1)[:, :k]
    else:
        group_count = column_count // group_size
        grouped_count = group_size * group_count
        minima = scores[:, :grouped_count].reshape(row_count, group_size, group_count).min(axis=1)
        groups = np.argpartition(minima, k - 1, axis=1)[:, None, :k]
        members = (groups + group_count * np.arange(group_size)[:, None]).reshape(row_count, -1)
        remainder = np.tile(np.arange(grouped_count, column_count), (row_count, 1))
        candidates = np.concatenate([members, remainder], axis=1)
        smallest = np.argpartition(_gather_columns(scores, candidates), k - 1, axis=1)[:, :k]
        columns = _gather_columns(candidates, smallest)
    return _gather_columns(columns, np.argsort(_gather_columns(scores, columns), axis=1))


def _gather_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Equivalent to `np.take_along_axis(values, columns, 1)`, but faster."""
    return values.ravel().take(columns + values.shape[1] * np.arange(len(values))[:, None])


def _group_by_label(labels: Int[np.ndarray, " rows"], group_count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(labels, minlength=group_count))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def _split_into_blocks(rows: Int[np.ndarray, " rows"], column_count: int) -> list[np.ndarray]:
    block_count = min(len(rows), len(rows) * column_count // _PAIRS_PER_BLOCK)
    return np.array_split(rows, max(1, block_count))
