"""Project velocity in gene space to arrows on an embedding."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.blocks import map_in_threads, stack_blocks, sum_blocks
from _storm_common.matrices import Block, Matrix, get_stored_values, replace_stored_values, to_dense

CellGeneMatrix: TypeAlias = Float[np.ndarray, "cells genes"]

_INVERSE_TEMPERATURE = 10.0
_BATCH_SIZE = 128


def project_linearly(
    expression: Matrix,
    smoothed: Matrix,
    velocity: Matrix,
    components: Float[np.ndarray, "cells dims"],
    cell_indices: Int[np.ndarray, " arrows"],
    typical_size: float,
) -> Float[np.ndarray, "arrows dims"]:
    """Project onto principal components, in their units per hour.

    The loadings are recovered by regressing log expression on each component, so the components
    may come from any tool. Expression is taken at the size factor `typical_size`, as it is for
    the components.
    """

    def compute_covariance(block: Block, centred: np.ndarray) -> np.ndarray:
        logs = np.log1p(typical_size * get_stored_values(block), dtype=float)
        return replace_stored_values(block, logs).T @ centred

    centred = components - components.mean(axis=0)
    covariance = sum_blocks(compute_covariance, expression, centred, description="Finding loadings")
    squared_norm = (covariance**2).sum(axis=0) + np.finfo(np.float32).tiny
    axes = (covariance * (centred**2).sum(axis=0) / squared_norm).astype(np.float32)

    def project_block(level: Block, change: Block, is_requested: np.ndarray) -> np.ndarray:
        rows = slice(None) if is_requested.all() else is_requested
        return to_dense(change[rows]) / (1 / typical_size + to_dense(level[rows])) @ axes

    cells, inverse = np.unique(cell_indices, return_inverse=True)
    is_requested = np.isin(np.arange(len(components)), cells)
    arrows = stack_blocks(project_block, smoothed, velocity, is_requested, description="Projecting")
    return arrows[inverse]


def project_by_neighbors(
    graph: sparse.csr_array,
    smoothed: CellGeneMatrix,
    velocity: CellGeneMatrix,
    embedding: Float[np.ndarray, "cells dims"],
    cell_indices: Int[np.ndarray, " arrows"],
    per_hour: bool,
) -> Float[np.ndarray, "arrows dims"]:
    """Point each cell to the neighbours whose difference from it correlates with its velocity.

    The weighted step to the neighbours is a step in expression too. With `per_hour`, the step on
    the embedding is divided by the hours that the velocity needs for that one.
    """

    def project_batch(rows: np.ndarray) -> np.ndarray:
        neighbors, is_present = get_padded_neighbors(graph, rows)
        differences = smoothed[neighbors]
        differences -= smoothed[rows, None]
        correlation = compute_correlation(differences, velocity[rows])
        weights = _normalize_vectors(is_present * np.exp(_INVERSE_TEMPERATURE * correlation), 1)
        weights -= _normalize_vectors(is_present.astype(float), 1)
        steps = embedding[neighbors] - embedding[rows, None]
        if not per_hour:
            return np.einsum("cn,cnd->cd", weights, _normalize_vectors(steps, 2))
        expression_step = (weights[:, None].astype(differences.dtype) @ differences)[:, 0]
        squared_length = np.vecdot(expression_step, expression_step).clip(1e-30)
        rate = np.vecdot(velocity[rows], expression_step).clip(0) / squared_length
        return rate[:, None] * np.einsum("cn,cnd->cd", weights, steps)

    batches = split_into_batches(cell_indices)
    return np.concatenate(list(map_in_threads(project_batch, batches, "Projecting")))


def get_padded_neighbors(
    graph: sparse.csr_array, rows: Int[np.ndarray, " cells"]
) -> tuple[Int[np.ndarray, "cells slots"], Bool[np.ndarray, "cells slots"]]:
    """Return each cell's neighbour indices, and a mask of the slots that hold one."""
    start, count = graph.indptr[rows], graph.indptr[rows + 1] - graph.indptr[rows]
    slots = np.arange(count.max())
    return graph.indices.take(start[:, None] + slots, mode="clip"), slots < count[:, None]


def compute_correlation(
    vectors: Float[np.ndarray, "cells slots genes"], reference: CellGeneMatrix
) -> Float[np.ndarray, "cells slots"]:
    """Compute Pearson's correlation over genes, or 0 where either vector is constant."""
    reference = _normalize_vectors(reference - reference.mean(axis=1, keepdims=True), 2)
    scatter = np.vecdot(vectors, vectors) - vectors.sum(axis=2) ** 2 / vectors.shape[2]
    return (np.vecdot(vectors, reference[:, None]) / np.sqrt(scatter.clip(1e-30))).clip(-1, 1)


def _normalize_vectors(vectors: np.ndarray, norm_order: int) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, norm_order, axis=-1, keepdims=True).clip(1e-30)


def split_into_batches(cell_indices: Int[np.ndarray, " cells"]) -> list[np.ndarray]:
    return np.split(cell_indices, range(_BATCH_SIZE, len(cell_indices), _BATCH_SIZE))
