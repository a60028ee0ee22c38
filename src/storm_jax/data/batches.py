"""Sums of corrected counts by sample, and the search for a batch with a lower efficiency."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from jaxtyping import Float, Int

from storm_jax.data.experiment import Cells, Experiment, PerCell
from storm_jax.data.strata import find_unique_columns
from storm_jax.data.sums import sum_rows_by_index

MAX_EFFICIENCY_RATIO = 0.8
"""A sample whose efficiency is below this ratio to the others' is reported."""

_MIN_BATCH_FRACTION = 0.05
_MIN_GENE_COUNT = 20
_MIN_GENE_LABELED_COUNT = 50


def sum_counts_by_index(
    experiment: Experiment, index: Int[np.ndarray, " cells"], index_count: int
) -> tuple[Float[np.ndarray, "indices genes"], Float[np.ndarray, "indices genes"]]:
    """The new and the total counts of all genes of the matrix. Cells of index -1 are left out."""
    all_genes = experiment.merge_channels().select_genes(None)
    sum_block = partial(_sum_block, index_count=index_count)
    return all_genes.sum_blocks(sum_block, index, description="Summing samples")  # type: ignore[return-value]


def _sum_block(cells: Cells, index: Int[np.ndarray, " cells"], index_count: int) -> tuple:
    return tuple(sum_rows_by_index(x, index, index_count) for x in cells.new + cells.total)


def find_efficiency_difference(
    experiment: Experiment,
    labeled: PerCell,
    total: PerCell,
    group: Int[np.ndarray, " cells"],
    partitions: Mapping[str, Int[np.ndarray, " cells"]],
) -> tuple[str, int, float] | None:
    """The partition and the code of the cells with the lowest label, and its ratio to the others'.

    None unless all genes share that ratio, as they do an efficiency and not a change of state.
    """
    cells = np.flatnonzero(group >= 0)
    if not (len(cells) and partitions):
        return None
    keys = np.stack([group, experiment.duration, experiment.chase, experiment.time])
    _, stratum = find_unique_columns(keys[:, cells])
    stratum_fraction = np.bincount(stratum, labeled[cells]) / np.bincount(stratum, total[cells])
    expected = (stratum_fraction[stratum] * total[cells]).clip(1e-12)

    candidates = []
    for name, codes in partitions.items():
        observed_sum, expected_sum = (
            np.bincount(codes[cells], x) for x in (labeled[cells], expected)
        )
        is_large = np.bincount(codes[cells]) >= max(_MIN_BATCH_FRACTION * len(cells), 1)
        ratio = np.where(is_large, observed_sum / expected_sum.clip(1e-12), np.nan)
        if is_large.sum() > 1 and np.nanmax(ratio) > 0:
            candidates.append((np.nanmin(ratio) / np.nanmax(ratio), name, int(np.nanargmin(ratio))))
    if not candidates or min(candidates)[0] > MAX_EFFICIENCY_RATIO:
        return None
    _, name, code = min(candidates)

    # The genes are compared in the stratum that has the most cells on both sides.
    in_batch = partitions[name][cells] == code
    best = np.minimum(np.bincount(stratum, in_batch), np.bincount(stratum, ~in_batch)).argmax()
    side = np.full(len(group), -1)
    side[cells] = np.where(stratum == best, in_batch, -1)
    new, gene_total = sum_counts_by_index(experiment, side, 2)
    genes = (new >= _MIN_GENE_LABELED_COUNT).all(axis=0)
    if genes.sum() < _MIN_GENE_COUNT:
        return None
    log_ratio = np.diff(np.log(new[:, genes] / gene_total[:, genes]), axis=0)[0]
    median, upper = np.quantile(log_ratio, [0.5, 0.9])
    is_shared = median < np.log(MAX_EFFICIENCY_RATIO) and upper < median / 3
    return (name, code, float(np.exp(median))) if is_shared else None
