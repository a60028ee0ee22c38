"""Principal components, neighbours and k-means against exact results."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import spatial
from scipy.cluster.vq import kmeans2

from _storm_common import neighbors, pca
from _storm_common.pca import compute_principal_components


@pytest.fixture(params=["host", "device"])
def _select_backend(request, monkeypatch):
    """Also run the accelerator's programs, on whichever device JAX has."""
    for module in (neighbors, pca):
        monkeypatch.setattr(module, "has_accelerator", lambda: request.param == "device")


@pytest.mark.usefixtures("_select_backend")
def test_components_match_the_svd():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(500, 4)) * [5, 4, 3, 2] @ rng.normal(size=(4, 200))
    values = (7 + signal + rng.normal(size=signal.shape)).astype(np.float32)
    components = compute_principal_components(values, 4)
    left, singular, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    assert_allclose(components.variance, singular[:4] ** 2 / 500, rtol=1e-4)
    assert_allclose(np.abs(components.project(values)), np.abs(left * singular)[:, :4], atol=0.02)


def test_exact_and_indexed_search_match_a_kd_tree(monkeypatch):
    monkeypatch.setattr(neighbors, "has_accelerator", lambda: False)
    points = 1000 + np.random.default_rng(0).normal(size=(17_000, 5))
    _, expected = spatial.KDTree(points).query(points, 10)

    def compute_recall():
        indices, _ = neighbors.find_neighbors(points, 10)
        return (indices[:, :, None] == expected[:, None]).any(axis=2).mean()

    assert compute_recall() > 0.9999
    monkeypatch.setattr(neighbors, "_MAX_EXACT_PAIR_COUNT", 0)
    assert compute_recall() > 0.98


@pytest.mark.usefixtures("_select_backend")
@pytest.mark.parametrize(("point_count", "k"), [(1, 3), (7, 7), (50, 1), (1001, 3), (1001, 150)])
def test_distances_match_brute_force(point_count, k):
    points, queries = np.random.default_rng(0).normal(size=(2, point_count, 8))
    all_distances = spatial.distance.cdist(queries, points)
    indices, distances = neighbors.find_nearest(points, queries, k)
    assert_allclose(distances, np.sort(all_distances)[:, :k], rtol=1e-4)
    assert_allclose(distances, np.take_along_axis(all_distances, indices, axis=1), rtol=1e-4)


def test_k_means_matches_scipy_and_keeps_an_empty_cluster():
    points = np.random.default_rng(0).normal(size=(300, 4))
    expected, _ = kmeans2(points, points[:6].copy(), iter=5, minit="matrix")
    outlier = np.full((1, 4), 30.0)
    centers = neighbors.refine_centers(points, np.vstack([points[:6], outlier]), 5)
    assert_allclose(centers, np.vstack([expected, outlier]))


@pytest.mark.slow
def test_search_loads_no_openmp():
    program = """
import numpy, threadpoolctl
from _storm_common.neighbors import find_neighbors
find_neighbors(numpy.random.rand(100, 3), 5)
assert "openmp" not in [pool["user_api"] for pool in threadpoolctl.threadpool_info()]
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_duplicate_points_are_their_own_first_neighbor():
    indices, _ = neighbors.find_neighbors(np.zeros((20, 2)), 5)
    assert list(indices[:, 0]) == list(range(20))
    assert all(len(set(row)) == 5 for row in indices)
