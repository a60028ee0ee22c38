"""Time courses drawn from the model, with the tree, the TFs and their onsets known."""

import dataclasses
from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.errors import InputError
from _storm_common.forests import compute_depths
from _storm_common.memory import require_memory
from cshmm_jax.datasets.noise import draw_batches, draw_cell_cycle, draw_expression, draw_stress
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.tree import is_forest

_CHANGING_GENE_COUNT = 120  # On each path, besides the targets of its TFs.
_TARGETS_PER_TF = 40
_RESPONDING_FRACTION = 0.8
_ORIGIN_RANGE = (3.0, 7.0)
_CHANGE_RANGE = (1.0, 3.0)
_RATE_RANGE = (0.5, 5.0)
_SAMPLING_TIME_SD = 0.3  # In paths, so that each sampling time overlaps the next.


def simulate(
    n_cells: int = 3000,
    n_genes: int = 2000,
    *,
    parent: Sequence[int] = (-1, 0, 0, 1, 1, 2, 2),
    share: Sequence[float] | None = None,
    n_tfs: int = 60,
    tfs_per_path: int = 3,
    onsets: tuple[float, float] = (0.0, 0.5),
    noise: float = 1.0,
    dropout: float = 0.0,
    depth: float | None = None,
    lag: float = 0.0,
    gap: float = 0.0,
    stress: float = 0.0,
    cell_cycle: float = 0.0,
    n_batches: int = 1,
    batch_effect: float = 0.5,
    seed: int = 0,
) -> tuple[ad.AnnData, pd.DataFrame]:
    """Simulate a branching time course and its TF-target table.

    Parameters
    ----------
    n_cells, n_genes
        The size of the data.
    parent
        The tree: each path's parent, and -1 for a root. Several roots give unrelated lineages.
    share
        The relative number of cells on each path. By default they are equal.
    n_tfs, tfs_per_path
        How many TFs the table lists, and how many of them act on each path but the roots.
    onsets
        The range of t in which TFs start to act.
    noise
        The standard deviation around each gene's curve, in log2 units.
    dropout
        The share of values that are set to zero.
    depth
        If given, draw this many UMIs a cell on average, and return them as a sparse matrix of
        log2(normalised counts + 1). The counts themselves are in `layers["counts"]`.
    lag
        The mean delay of a cell, in sampling times. Cells then progress at different speeds, and
        progenitors are still found at the last time.
    gap
        The share of each path, from its start, that falls between sampling times and has no cells.
    stress
        The rise, in log2 units, of about 80 genes in some cells of the middle sampling time.
    cell_cycle
        The amplitude, in log2 units, of about 80 genes that follow the cell cycle. `obs` gains
        `S_score` and `G2M_score`.
    n_batches, batch_effect
        With several batches, each shifts every gene with this standard deviation, in log2 units.
        `obs` gains `batch`.
    seed
        Fixes the draw.

    Returns
    -------
    adata
        Expression in log2 units, with `obs["time"]`. The truth is in the columns `true_path`,
        `true_t` and `true_pseudotime` of `obs`, and in `uns["true_parent"]` and `uns["true_tfs"]`.
    targets
        The table, with `source`, `target` and `weight`.
    """
    tree = np.asarray(parent)
    if not is_forest(tree):
        raise InputError(f"Expected parent to be a forest, with -1 for each root; got {parent}.")
    active_tf_count = tfs_per_path * np.count_nonzero(tree >= 0)
    if n_tfs < active_tf_count:
        raise InputError(f"Expected n_tfs to be at least {active_tf_count}; got {n_tfs}.")
    if not 0 <= onsets[0] <= onsets[1] < 1:
        raise InputError(f"Expected onsets to be a range from 0 to less than 1; got {onsets}.")
    if not 0 <= gap < 1 or lag < 0:
        raise InputError(f"Expected gap in [0, 1) and lag of 0 or more; got {gap} and {lag}.")
    values_per_cell = n_genes if depth is None else min(n_genes, 4 * depth)
    require_memory(4.0 * n_cells * values_per_cell, "The simulation", "Lower n_cells or n_genes.")

    rng = np.random.default_rng(seed)
    n_targets = min(_TARGETS_PER_TF, max(1, n_genes // 20))
    targets = np.array([rng.choice(n_genes, n_targets, replace=False) for _ in range(n_tfs)])
    signs = rng.choice([-1.0, 1.0], targets.shape, p=[0.2, 0.8])
    tfs = _draw_active_tfs(rng, tree, n_tfs, tfs_per_path, onsets)
    model = _draw_model(rng, tree, n_genes, tfs, targets, signs, noise)

    weights = np.ones(len(tree)) if share is None else np.asarray(share, dtype=float)
    path, t = rng.choice(len(tree), n_cells, p=weights / weights.sum()), rng.random(n_cells)
    t = gap + (1 - gap) * t
    pseudotime = compute_depths(tree)[path] + t
    # A separate stream, so that a seed gives the same cells with and without each nuisance.
    nuisance_rng = rng.spawn(1)[0]
    noisy_time = rng.normal(pseudotime - gap / 2, _SAMPLING_TIME_SD * (1 - gap))
    time = np.floor(noisy_time + nuisance_rng.exponential(lag, n_cells)).clip(
        0, compute_depths(tree).max()
    )
    truth = {"true_path": pd.Categorical(path), "true_t": t, "true_pseudotime": pseudotime}

    shifts = []
    if n_batches > 1:
        shifts.append(draw_batches(nuisance_rng, n_cells, n_genes, n_batches, batch_effect))
    if cell_cycle:
        shifts.append(draw_cell_cycle(nuisance_rng, n_cells, n_genes, cell_cycle))
    if stress:
        shifts.append(draw_stress(nuisance_rng, time, n_genes, stress))
    for shift in shifts:
        truth |= shift.columns
    x, layers = draw_expression(rng, model, path, t, shifts, dropout, depth)

    gene_names, tf_names = _build_names("Gene", n_genes), _build_names("TF", n_tfs)
    adata = ad.AnnData(
        x,
        layers=layers,
        obs=pd.DataFrame({"time": time} | truth, index=_build_names("Cell", n_cells)),
        var=pd.DataFrame(index=gene_names),
        uns={
            "log1p": {"base": 2},
            "true_parent": tree,
            "true_tfs": tfs.assign(tf=tf_names[tfs["tf"]]),
        },
    )
    edges = {"source": tf_names.repeat(n_targets), "target": gene_names[targets.ravel()]}
    return adata, pd.DataFrame(edges | {"weight": signs.ravel()})


def _build_names(prefix: str, count: int) -> np.ndarray:
    return np.array([f"{prefix}{number}" for number in range(count)], dtype=object)


def _draw_active_tfs(
    rng: np.random.Generator,
    parent: np.ndarray,
    n_tfs: int,
    per_path: int,
    onsets: tuple[float, float],
) -> pd.DataFrame:
    path = np.flatnonzero(parent >= 0).repeat(per_path)
    return pd.DataFrame(
        {
            "path": path,
            "tf": rng.choice(n_tfs, len(path), replace=False),
            "onset": rng.uniform(*onsets, len(path)),
            "direction": rng.choice([-1, 1], len(path)),
        }
    )


def _draw_model(
    rng: np.random.Generator,
    parent: np.ndarray,
    n_genes: int,
    tfs: pd.DataFrame,
    targets: np.ndarray,
    signs: np.ndarray,
    noise: float,
) -> Model:
    shape = (len(parent), n_genes)
    changing = rng.random(shape) < min(_CHANGING_GENE_COUNT / n_genes, 0.15)
    sign, onset = changing * rng.choice([-1.0, 1.0], shape), np.zeros(shape)
    # Latest first, so that a shared target ends up with the earliest onset.
    for path, tf, start, direction in tfs.sort_values("onset")[::-1].itertuples(index=False):
        responding = rng.random(targets.shape[1]) < _RESPONDING_FRACTION
        sign[path, targets[tf]] = direction * signs[tf] * responding
        onset[path, targets[tf]] = start
    model = Model(
        parent=parent,
        origin=rng.uniform(*_ORIGIN_RANGE, n_genes),
        change=sign * rng.uniform(*_CHANGE_RANGE, shape),
        rate=np.exp(rng.uniform(np.log(_RATE_RANGE[0]), np.log(_RATE_RANGE[1]), shape)),
        onset=onset,
        sigma=np.full(n_genes, noise),
        branch=np.ones(len(parent)),
    )
    root_offset = np.zeros(shape)
    for root in np.flatnonzero(parent < 0)[1:]:
        root_offset[root] = rng.uniform(*_ORIGIN_RANGE, n_genes) - model.origin
    return dataclasses.replace(model, root_offset=root_offset)
