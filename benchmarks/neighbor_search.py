"""The CPU time and the recall of the neighbour search, on simulated cells in 30 dimensions."""

import time

import numpy as np
from measuring import print_table
from scipy.spatial.distance import cdist

from _storm_common.neighbors import find_nearest

CHECKED_CELL_COUNT = 100


def simulate_positions(cell_count, rng):
    """Eight clusters on a curved manifold of five dimensions, with noise in all thirty."""
    centers = rng.choice(4 * rng.normal(size=(8, 5)), cell_count)
    latent = centers + rng.normal(size=(cell_count, 5))
    signal = 3 * np.tanh(latent @ rng.normal(size=(5, 30)) / 4)
    return (signal + 0.7 * rng.normal(size=signal.shape)).astype(np.float32)


def measure_search(cell_count, k, rng):
    points = simulate_positions(cell_count, rng)
    expected = np.argsort(cdist(points[:CHECKED_CELL_COUNT], points))[:, :k]
    start = time.process_time()
    indices, _ = find_nearest(points, points, k)
    cpu_seconds = time.process_time() - start
    recall = np.mean(list(map(np.isin, indices[:CHECKED_CELL_COUNT], expected)))
    return {"cells": cell_count, "k": k, "CPU s": cpu_seconds, "recall": recall}


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    sizes = [(3000, 30), (15_000, 150), (60_000, 30), (200_000, 150)]
    print_table("Neighbours", [measure_search(*size, rng) for size in sizes])
