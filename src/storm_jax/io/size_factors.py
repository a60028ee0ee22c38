"""Compute each cell's or bulk sample's size factor."""

from dataclasses import replace
from typing import NamedTuple

import anndata as ad
import numpy as np
from jaxtyping import Float

from _storm_common.annotations import convert_to_floats, load_frame
from _storm_common.errors import InputError
from _storm_common.matrices import to_dense
from storm_jax.data.experiment import Experiment, PerCell
from storm_jax.io.layouts import BULK_KEY
from storm_jax.io.options import Setting, read_per_cell

MAX_BULK_SAMPLE_COUNT = 200
_MIN_SHARED_GENE_COUNT = 20
_MIN_BULK_MEDIAN_COUNT = 20
_MIN_SHARED_READ_FRACTION = 0.97
_LIBRARY_SIZE_COLUMNS = ("total_counts", "n_counts", "nCount_RNA", "initial_size", "nCounts")
"""Where scanpy, Seurat, scVelo and Dynamo record a cell's total before genes are filtered."""


class SizeFactors(NamedTuple):
    values: PerCell
    source: str
    bulk: bool
    is_row_sum: bool = False
    """Whether they are proportional to each cell's counts in the genes at hand."""


def compute_size_factors(
    adata: ad.AnnData, experiment: Experiment, setting: Setting | None, counts: PerCell
) -> SizeFactors:
    """`counts` are each cell's totals, or its new counts if the layers have no totals."""
    bulk_counts = _read_bulk_counts(experiment, counts)
    is_declared_bulk = adata.uns.get(BULK_KEY, False) and adata.n_obs <= MAX_BULK_SAMPLE_COUNT
    bulk = bool(is_declared_bulk) or bulk_counts is not None
    if setting is not None:
        sizes = read_per_cell(adata, setting, "size_factor")
        if invalid_count := np.count_nonzero((sizes == 0) & (counts > 0)):
            raise InputError(
                f"Expected positive size factors; size_factor={setting!r} is 0 for "
                f"{invalid_count} cells that have counts."
            )
        return SizeFactors(sizes, f"size_factor={setting!r}", bulk)
    if not experiment.layout.total:
        raise InputError(
            "Expected total counts to take size factors from; the layers hold only new counts, "
            "whose sum grows with duration. Name the totals with layers=, or pass size_factor=."
        )
    sizes, source = counts.copy(), "total counts"
    if bulk_counts is not None:
        sizes[counts > 0], source = compute_median_of_ratios(bulk_counts), "the median of ratios"
    if column := _find_library_size_column(adata, counts):
        library_sizes = convert_to_floats(load_frame(adata.obs)[column])
        # In bulk, the median over the remaining genes is better, unless few remain.
        if bulk_counts is None or counts.sum() < 0.5 * library_sizes.sum():
            sizes, source = library_sizes * (counts > 0), f"obs[{column!r}], as genes were dropped"
    is_row_sum = np.array_equal(sizes, counts)
    return SizeFactors(sizes / np.median(sizes[sizes > 0]), source, bulk, is_row_sum)


def is_bulk(total: Float[np.ndarray, "samples genes"]) -> bool:
    """Bulk samples are deep, and have nearly all their reads in genes that every sample detects."""
    shared = total[:, (total > 0).all(axis=0)]
    if shared.shape[1] < _MIN_SHARED_GENE_COUNT:
        return False
    shared_fraction = shared.sum(axis=1) / total.sum(axis=1)
    is_deep = np.median(shared) >= _MIN_BULK_MEDIAN_COUNT
    return bool(is_deep and shared_fraction.max() > _MIN_SHARED_READ_FRACTION)


def compute_median_of_ratios(
    total: Float[np.ndarray, "samples genes"],
) -> Float[np.ndarray, " samples"]:
    """Anders and Huber's size factor, which a few dominant genes do not distort."""
    log_counts = np.log(total[:, (total > 0).all(axis=0)])
    return np.exp(np.median(log_counts - log_counts.mean(axis=0), axis=1))


def _read_bulk_counts(experiment: Experiment, counts: PerCell) -> np.ndarray | None:
    """Return the totals of the non-empty rows, or None if the rows are cells."""
    if len(counts) > MAX_BULK_SAMPLE_COUNT or not experiment.layout.total:
        return None
    layout = experiment.layout.merge_channels()
    layout = layout._replace(total=layout.all_reads or layout.total)
    total = replace(experiment, layout=layout).stack_blocks(
        lambda cells: to_dense(cells.total[0], float), description="Reading"
    )
    return total[counts > 0] if is_bulk(total[counts > 0]) else None


def _find_library_size_column(adata: ad.AnnData, counts: PerCell) -> str | None:
    """Find a column that is at least `counts` in every cell, larger overall, and correlated."""
    obs = load_frame(adata.obs)
    for column in (name for name in _LIBRARY_SIZE_COLUMNS if name in obs):
        sizes = convert_to_floats(obs[column])
        if not (sizes >= 0.999 * counts).all() or min(np.ptp(sizes), np.ptp(counts)) == 0:
            continue
        if sizes.sum() > 1.05 * counts.sum() and np.corrcoef(sizes, counts)[0, 1] > 0.1:
            return column
    return None
