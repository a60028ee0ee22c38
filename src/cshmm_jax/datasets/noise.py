"""The noise of simulated cells: batches, cell cycle, stress, dropouts and UMI sampling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from cshmm_jax.model.emission import mean
from cshmm_jax.model.parameters import Model

_BLOCK_ROWS = 500
_LOG_DEPTH_SD = 0.3
_PROGRAMME_GENE_COUNT = 80
_STRESSED_FRACTION = 0.4  # Of one sampling time's cells.


class Nuisance(NamedTuple):
    """A shift of log expression, `scores @ loadings`, and the columns of `obs` that describe it."""

    scores: Float[np.ndarray, "cells factors"]
    loadings: Float[np.ndarray, "factors genes"]
    columns: dict[str, np.ndarray]


def draw_batches(
    rng: np.random.Generator, n_cells: int, n_genes: int, n_batches: int, effect: float
) -> Nuisance:
    """Draw a normal shift for each batch and gene."""
    batch = rng.integers(n_batches, size=n_cells)
    shifts = rng.normal(0, effect, (n_batches, n_genes))
    return Nuisance(
        np.eye(n_batches)[batch], shifts, {"batch": np.char.add("b", batch.astype(str))}
    )


def draw_cell_cycle(
    rng: np.random.Generator, n_cells: int, n_genes: int, amplitude: float
) -> Nuisance:
    """Draw a phase of the cell cycle for each cell, and a peak phase for some genes."""
    phase, peak = rng.uniform(0, 2 * np.pi, n_cells), rng.uniform(0, 2 * np.pi, n_genes)
    scores = np.column_stack([np.cos(phase), np.sin(phase)])
    loadings = amplitude * np.stack([np.cos(peak), np.sin(peak)]) * _draw_programme(rng, n_genes)
    return Nuisance(scores, loadings, {"S_score": scores[:, 0], "G2M_score": scores[:, 1]})


def draw_stress(
    rng: np.random.Generator, time: Float[np.ndarray, " cells"], n_genes: int, effect: float
) -> Nuisance:
    """Draw a rise of some genes, to a varying degree, in some cells of the middle time."""
    stressed = (time == time.max() // 2) & (rng.random(len(time)) < _STRESSED_FRACTION)
    level = stressed * rng.uniform(0.5, 1.5, len(time))
    return Nuisance(
        level[:, None], effect * _draw_programme(rng, n_genes)[None], {"true_stress": level}
    )


def _draw_programme(rng: np.random.Generator, n_genes: int) -> Float[np.ndarray, " genes"]:
    return (rng.random(n_genes) < min(_PROGRAMME_GENE_COUNT / n_genes, 0.1)).astype(float)


def draw_expression(
    rng: np.random.Generator,
    model: Model,
    path: Int[np.ndarray, " cells"],
    t: Float[np.ndarray, " cells"],
    shifts: Sequence[Nuisance],
    dropout: float,
    depth: float | None,
) -> tuple[np.ndarray | sparse.csr_matrix, dict[str, sparse.csr_matrix]]:
    """Draw log2 expression, and the layers that go with it: the counts, if `depth` is given."""

    def draw_block(cells: slice) -> Float[np.ndarray, "block genes"]:
        level = np.asarray(mean(model, path[cells], t[cells]), dtype=np.float32)
        x = level + np.float32(model.sigma) * rng.standard_normal(level.shape, dtype=np.float32)
        for shift in shifts:
            x += shift.scores[cells] @ shift.loadings
        return x

    def apply_dropout(x: np.ndarray) -> np.ndarray:
        return x * (rng.random(x.shape, dtype=np.float32) >= dropout) if dropout else x

    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(path), _BLOCK_ROWS)]
    if depth is None:
        x = np.empty((len(path), len(model.origin)), dtype=np.float32)
        for cells in blocks:
            x[cells] = apply_dropout(draw_block(cells))
        return x, {}
    count_blocks = [
        sparse.csr_matrix(apply_dropout(_draw_umis(rng, draw_block(cells), depth)))
        for cells in blocks
    ]
    counts = sparse.vstack(count_blocks, format="csr")
    log_counts = sparse.diags(depth / np.ravel(counts.sum(axis=1)).clip(1)) @ counts
    log_counts.data = np.log2(1 + log_counts.data)
    return log_counts.astype(np.float32).sorted_indices(), {"counts": counts}


def _draw_umis(
    rng: np.random.Generator, x: Float[np.ndarray, "cells genes"], depth: float
) -> Int[np.ndarray, "cells genes"]:
    abundance = np.exp2(x)
    library_size = depth * rng.lognormal(0, _LOG_DEPTH_SD, (len(x), 1))
    return rng.poisson(abundance * (library_size / abundance.sum(axis=1, keepdims=True))).astype(
        np.int32
    )
