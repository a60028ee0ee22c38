"""The coordinates in which a tree is sought, and small clusters of similar cells in them."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import fcluster, ward
from scipy.optimize import nnls
from scipy.spatial.distance import cdist

from _storm_common.neighbors import assign_clusters, compute_cluster_means
from _storm_common.pca import compute_principal_components

Points = Float[np.ndarray, "cells components"]
Labels = Int[np.ndarray, " cells"]

MAX_WARD_POINTS = 500  # Ward's method is quadratic, so it only initializes the centers.
_MIN_COMPONENTS, _MAX_COMPONENTS = 5, 24
_NOISE_COMPONENT = 30  # The variance of this component estimates that of the noise.
_MIN_VARIANCE_RATIO = 1.4  # Of a retained component, relative to the noise.
_MIN_DUPLICATE_CORRELATION = 0.3
_CLUSTER_COUNT_RANGE = (0.7, 1.3)  # Relative to the square root of the number of cells.
_MIN_BASE_CLUSTERS, _MIN_CELLS_PER_CLUSTER = 16, 8  # Coarser clusters hide the fates of small data.
_WARD_SHARE = 0.6  # Of the cells, so that the clusterings of a small sample also differ.
_N_REFINEMENTS = 8
_DENSITY_BANDWIDTH = 1.0  # In units of the noise.
_COVARIANCE_SHRINKAGE = 0.3  # Towards isotropic noise, so that one bimodal gene makes no fate.


class Embedding(NamedTuple):
    """The coordinates of some cells, and their effective number of independent cells."""

    points: Points
    n_distinct: float

    @classmethod
    def from_expression(cls, x: Float[np.ndarray, "cells genes"]) -> Self:
        """Take the principal components of expression, standardized within each cell.

        Standardization removes most of the effect of depth, which scales all genes of a cell.
        """
        if x.shape[1] < _NOISE_COMPONENT:  # Too few genes to tell depth from a change of state.
            return cls(_compute_leading_components(x)[0], float(len(x)))
        x = x - x.min(axis=0)  # Restores the zeros of genes that have been centered.
        points, noise = _compute_leading_components(normalize_rows(x - x.mean(axis=1)[:, None]))
        return cls(points, _count_distinct_cells(noise))

    @classmethod
    def from_coordinates(cls, coordinates: Float[np.ndarray, "cells dimensions"]) -> Self:
        """Rotate the user's embedding to its principal axes."""
        points = compute_principal_components(coordinates, _MAX_COMPONENTS).project(coordinates)
        return cls(points.astype(float), float(len(points)))

    def select_cells(self, rows: Int[np.ndarray, " rows"]) -> Self:
        """Return the embedding of the cells in `rows`."""
        n_distinct = self.n_distinct * len(rows) / len(self.points)
        return self._replace(points=self.points[rows], n_distinct=n_distinct)


class Clustering(NamedTuple):
    """Each cell's cluster, indexed without gaps, and its coordinates in units of the noise."""

    labels: Labels
    whitened: Points

    @property
    def centers(self) -> Float[np.ndarray, "clusters components"]:
        """The clusters' means, in the units of `whitened`."""
        return compute_cluster_means(self.whitened, self.labels)

    def compute_density_dips(self) -> Float[np.ndarray, "clusters clusters"]:
        """Compute how far the log density of cells falls at the midpoint of each pair of clusters.

        The reference is the sparser of the two centers. The density is a Gaussian kernel estimate,
        which at a midpoint factors into the square roots of the kernels of the two centers.
        """
        centers = self.centers / _DENSITY_BANDWIDTH
        log_roots = -cdist(self.whitened / _DENSITY_BANDWIDTH, centers, "sqeuclidean") / 4
        offset = log_roots.max(axis=0)
        roots = np.exp((log_roots - offset).clip(-300))
        log_density = np.log(roots.T @ roots) + offset[:, None] + offset
        log_density += cdist(centers, centers, "sqeuclidean") / 8
        at_centers = log_density.diagonal()
        return np.minimum(at_centers[:, None], at_centers) - log_density


def build_clusterings(embedding: Embedding, n_clusterings: int) -> list[Clustering]:
    """Cluster the cells repeatedly, from different subsets and with rising resolution."""
    rng, points = np.random.default_rng(0), embedding.points
    n_seeds = min(MAX_WARD_POINTS, int(_WARD_SHARE * len(points)))
    floor = min(_MIN_BASE_CLUSTERS, embedding.n_distinct / _MIN_CELLS_PER_CLUSTER)
    base_count, clusterings = max(floor, embedding.n_distinct**0.5), []
    for resolution in np.linspace(*_CLUSTER_COUNT_RANGE, n_clusterings):
        n_clusters = max(2, int(resolution * base_count))
        labels = cluster_by_ward(points, rng.choice(points, n_seeds, replace=False), n_clusters)
        clusterings.append(refine_clusters(points, labels))
    return clusterings


def cluster_by_ward(
    points: Points, seeds: Float[np.ndarray, "seeds components"], n_clusters: int
) -> Labels:
    """Cluster the `seeds` by Ward's method, and assign each point to the nearest center."""
    if len(seeds) < 2:
        return np.zeros(len(points), dtype=int)
    centers = compute_cluster_means(seeds, fcluster(ward(seeds), n_clusters, "maxclust") - 1)
    return reindex_labels(assign_clusters(points, centers))


def refine_clusters(points: Points, labels: Labels) -> Clustering:
    """Fit Gaussians with one shared covariance, by EM with hard assignments.

    Variation that all clusters share, such as the cell cycle, thereby gets little weight.
    """
    for _ in range(_N_REFINEMENTS):
        means, sizes = compute_cluster_means(points, labels), np.bincount(labels)
        whitening = _compute_whitening(points - means[labels], len(means))
        whitened, means = points @ whitening, means @ whitening
        log_joint = whitened @ means.T + (np.log(sizes) - (means**2).sum(axis=1) / 2)
        labels = reindex_labels(log_joint.argmax(axis=1))
    return Clustering(labels, whitened)


def reindex_labels(labels: Labels) -> Labels:
    """Index the labels 0, 1, 2, ... without gaps, in their order."""
    return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def count_label_pairs(
    row_labels: Labels, column_labels: Labels, min_rows: int = 0
) -> Float[np.ndarray, "rows columns"]:
    """Count the cells that have each pair of labels."""
    counts = np.zeros((max(row_labels.max() + 1, min_rows), column_labels.max() + 1))
    np.add.at(counts, (row_labels, column_labels), 1)
    return counts


def normalize_rows(vectors: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Scale each row to length 1. A row of zeros is unchanged."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


def compute_squared_hull_distance(
    point: Float[np.ndarray, " components"], vertices: Float[np.ndarray, "vertices components"]
) -> float:
    """Compute the squared distance of `point` from the convex hull of `vertices`."""
    offsets = (vertices - point).T
    # One heavily weighted equation constrains the non-negative weights to sum to 1.
    weight = 100 * (1 + np.abs(offsets).max())
    equations = np.vstack([offsets, np.full(len(vertices), weight)])
    return nnls(equations, np.append(np.zeros(len(point)), weight))[1] ** 2


def _compute_leading_components(
    x: Float[np.ndarray, "cells genes"],
) -> tuple[Points, Float[np.ndarray, "cells genes"]]:
    """Return the scores of the components that exceed the noise, and the residuals of all."""
    components = compute_principal_components(x, _NOISE_COMPONENT)
    scores, variance = components.project(x), components.variance
    n_significant = np.count_nonzero(variance > _MIN_VARIANCE_RATIO * variance[-1])
    points = scores[:, : np.clip(n_significant, _MIN_COMPONENTS, _MAX_COMPONENTS)]
    return points.astype(float), x - components.mean - scores @ components.axes.T


def _count_distinct_cells(noise: Float[np.ndarray, "cells genes"]) -> float:
    """Count cells with correlated noise, such as duplicates or imputed neighbors, as one.

    Otherwise each group of them would be taken for a fate.
    """
    chance_correlation = 6 / np.sqrt(max(1, min(noise.shape) - _NOISE_COMPONENT))
    directions = normalize_rows(noise)
    is_duplicate = directions @ directions.T > max(_MIN_DUPLICATE_CORRELATION, chance_correlation)
    return float((1 / is_duplicate.sum(axis=1).clip(1)).sum())


def _compute_whitening(
    residuals: Points, n_clusters: int
) -> Float[np.ndarray, "components components"]:
    covariance = residuals.T @ residuals / max(1, len(residuals) - n_clusters)
    isotropic = (covariance.trace() / len(covariance) + 1e-12) * np.eye(len(covariance))
    shrunken = covariance + _COVARIANCE_SHRINKAGE * (isotropic - covariance)
    return np.linalg.inv(np.linalg.cholesky(shrunken)).T
