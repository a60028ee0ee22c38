"""Group summaries, Welch's test and rank statistics."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.blocks import sum_blocks
from _storm_common.errors import InputError
from _storm_common.matrices import Block, Matrix
from cshmm_jax.model.genes import GeneSummary


def summarise_groups(
    matrix: Matrix, membership: Bool[np.ndarray, "cells groups"]
) -> list[GeneSummary]:
    """Compute the genes' means and variances within each group of cells, in one pass."""
    return sum_blocks(_summarise_block, matrix, membership, description="Comparing cells")


def _summarise_block(block: Block, membership: np.ndarray) -> list[GeneSummary]:
    return [GeneSummary.from_block(block[cells]) for cells in membership.T]


def run_welch_test(
    first: GeneSummary, second: GeneSummary
) -> tuple[Float[np.ndarray, " genes"], Float[np.ndarray, " genes"]]:
    """Compute the first mean minus the second, and its p-value; NaN where neither group varies."""
    from scipy.stats import ttest_ind_from_stats

    def get_moments(group: GeneSummary) -> tuple[np.ndarray, np.ndarray, int]:
        unbiased_variance = group.variance * group.n_cells / (group.n_cells - 1)
        return group.mean, np.sqrt(unbiased_variance), group.n_cells

    if min(first.n_cells, second.n_cells) < 2:
        raise InputError(
            f"Expected 2 cells or more in each group; got {first.n_cells} and {second.n_cells}."
        )
    with np.errstate(invalid="ignore", divide="ignore"):
        test = ttest_ind_from_stats(*get_moments(first), *get_moments(second), equal_var=False)
    varies = first.variance + second.variance > 0
    return first.mean - second.mean, np.where(varies, test.pvalue, np.nan)


def compute_rank_correlation(
    rows: Block, references: Float[np.ndarray, "references cells"]
) -> Float[np.ndarray, "rows references"]:
    """Compute Spearman's correlation of each row with each reference; NaN for a constant."""
    (ranks, norms), (reference_ranks, reference_norms) = map(_rank_rows, (rows, references))
    centred = reference_ranks.toarray()
    centred -= centred.mean(axis=1, keepdims=True)
    return (ranks @ centred.T / np.outer(norms, reference_norms)).clip(-1, 1)


def _rank_rows(block: Block) -> tuple[sparse.csr_array, Float[np.ndarray, " rows"]]:
    """Rank each row relative to the rank of its zeros, so that only nonzero values are sorted.

    Also compute the norm of each row's centred ranks, which is NaN for a constant row.
    """
    ranks = sparse.csr_array(block, dtype=float, copy=True)
    ranks.eliminate_zeros()
    values, nonzero_counts, column_count = ranks.data, np.diff(ranks.indptr), block.shape[1]
    row = np.repeat(np.arange(block.shape[0]), nonzero_counts)
    # One sort ranks all rows, whose values are shifted into disjoint ranges.
    keys = values + row * 4 * np.abs(values).max(initial=0)
    _, level, tie_counts = np.unique(keys, return_inverse=True, return_counts=True)
    among_nonzero = (tie_counts.cumsum() - tie_counts / 2)[level] - ranks.indptr[row]
    negative_counts = np.bincount(row, values < 0, block.shape[0])
    half_zero_counts = (column_count - nonzero_counts) / 2
    ranks.data = among_nonzero - negative_counts[row] + np.sign(values) * half_zero_counts[row]
    squares = ranks.power(2).sum(axis=1) - ranks.sum(axis=1) ** 2 / column_count
    return ranks, np.sqrt(np.where(squares > 0.1, squares, np.nan))


def compute_concordance(
    values: Float[np.ndarray, " cells"],
    group: Int[np.ndarray, " cells"],
    precedes: Bool[np.ndarray, "groups groups"],
) -> float:
    """Of the cell pairs whose groups are ordered, compute the fraction that `values` orders alike.

    A tie counts as half a pair.
    """
    concordant_count = pair_count = 0.0
    for later_group in np.flatnonzero(precedes.any(axis=0)):
        earlier, later = np.sort(values[precedes[group, later_group]]), values[group == later_group]
        concordant_count += np.searchsorted(earlier, later, "left").sum() / 2
        concordant_count += np.searchsorted(earlier, later, "right").sum() / 2
        pair_count += len(earlier) * len(later)
    if not pair_count:
        raise InputError("Expected cells of at least two stages whose order is known; got none.")
    return float(concordant_count / pair_count)
