"""Factorial moments of new and old counts, summed over the cells of each stratum.

A factorial moment such as E[n (n - 1)] removes counting noise exactly. Missed labels, background
and dropout thin or mix the counts, which transforms those moments linearly, so the sums here are
unbiased for the molecules that really are new and old.
"""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.errors import InputError
from _storm_common.memory import require_memory
from storm_jax.data.experiment import Cells, Experiment

NEW, OLD, NEW_NEW, NEW_OLD, SIZE, OLD_OLD, NEW_NEW_OLD, NEW_OLD_OLD = range(8)
"""The axis `statistics`. A moment of order k is divided by the size factor to the power k - 1, so
that the expectation of every statistic is proportional to the size factor, SIZE."""
_STATISTIC_COUNT = 8
_FITTED_COUNT = SIZE + 1
_PAIRS = list(combinations_with_replacement(range(_FITTED_COUNT), 2))


class BurstSums(NamedTuple):
    values: Float[Any, "*genes strata statistics"]
    products: Float[Any, "*genes strata fitted fitted"]
    """The sums of the products of the statistics up to SIZE, which give their covariance."""

    def take_strata(self, strata: Int[np.ndarray, " taken"]) -> "BurstSums":
        """Pad the result with empty strata, so that most designs share one compiled program."""
        size = round_up_size(len(strata))
        return BurstSums(*(pad_axis(array[:, strata], size, axis=1) for array in self))

    def scale_new(self, factor: Float[np.ndarray, " genes"]) -> "BurstSums":
        """Return the fitted statistics if `factor` times as many of the molecules were new."""
        matrix = np.tile(np.eye(_FITTED_COUNT), (len(factor), 1, 1, 1))
        factor = factor[:, None]
        matrix[..., NEW, NEW], matrix[..., OLD, NEW] = factor, 1 - factor
        matrix[..., NEW_NEW, NEW_NEW], matrix[..., NEW_OLD, NEW_OLD] = factor**2, factor
        matrix[..., NEW_OLD, NEW_NEW] = factor * (1 - factor)
        values = self.values.copy()
        values[..., :_FITTED_COUNT] = (matrix @ self.values[..., :_FITTED_COUNT, None])[..., 0]
        return BurstSums(values, matrix @ self.products @ matrix.mT)


def compute_burst_sums(experiment: Experiment, stratum: Int[np.ndarray, " cells"]) -> BurstSums:
    """Sum by gene and stratum in one pass. Cells of stratum -1 are left out."""
    stratum_count = int(stratum.max()) + 1
    require_memory(
        2000 * experiment.n_genes * stratum_count,
        "Summing moments by gene, group, replicate and duration",
        "Fit fewer genes with genes=, or fewer groups.",
    )
    task = partial(_sum_block, stratum_count=stratum_count)
    sums = experiment.merge_channels().sum_blocks(task, stratum, description="Summing moments")
    values = sums[:_STATISTIC_COUNT].T.copy()
    products = np.zeros((*values.shape[:2], _FITTED_COUNT, _FITTED_COUNT))
    for (row, column), product in zip(_PAIRS, sums[_STATISTIC_COUNT:], strict=True):
        products[..., row, column] = products[..., column, row] = product.T
    # The pass saw only the cells in which a gene has counts. These two sums include the zeros.
    size_factor, included = experiment.size_factor[stratum >= 0], stratum[stratum >= 0]
    values[..., SIZE] = np.bincount(included, size_factor)
    products[..., SIZE, SIZE] = np.bincount(included, size_factor**2)
    return BurstSums(values, products)


def require_whole_counts(counts: np.ndarray) -> None:
    fractional = counts[counts != counts.round()]
    if len(fractional):
        raise InputError(
            f"Expected whole counts; got {fractional[0]:g}. This analysis uses the variation of "
            "counts between cells, which correcting or normalising them changes. Name the raw "
            "layers with layers=."
        )


def _sum_block(
    cells: Cells, stratum: Int[np.ndarray, " cells"], stratum_count: int
) -> Float[np.ndarray, "sums strata genes"]:
    labeled = cells.raw_new[0]
    total = cells.raw_total[0] if cells.layout.total else labeled
    # As the two parts of one complex matrix, both counts share one sparsity pattern.
    entries = sparse.coo_array(total + 1j * labeled)
    is_included = stratum[entries.row] >= 0
    rows, genes, counts = (x[is_included] for x in (entries.row, entries.col, entries.data))
    require_whole_counts(counts.view(float))
    labeled, unlabeled = counts.imag.copy(), counts.real - counts.imag

    # The unbiased new and old counts are linear in the labeled and unlabeled ones.
    old_rate, new_rate = _compute_label_rates(cells, rows, genes)
    retention = 1 - cells.dropout
    new = np.stack([(1 - old_rate) / retention, -old_rate]) / (new_rate - old_rate)
    old = np.array([[1 / retention], [1]]) - new if cells.layout.total else np.zeros_like(new)
    statistics = _compute_statistics(labeled, unlabeled, new, old, cells.size_factor[rows])

    shape = (stratum_count, entries.shape[1])
    index = np.ravel_multi_index((stratum[rows], genes), shape)
    sums = [np.bincount(index, values, np.prod(shape)) for values in statistics]
    sums += [np.bincount(index, statistics[i] * statistics[j], np.prod(shape)) for i, j in _PAIRS]
    return np.array(sums, dtype=float).reshape(-1, *shape)


def _compute_label_rates(
    cells: Cells, rows: Int[np.ndarray, " entries"], genes: Int[np.ndarray, " entries"]
) -> tuple[Float[np.ndarray, " entries"], Float[np.ndarray, " entries"]]:
    """Return the probabilities that an old and a new molecule of each entry read as labeled."""
    background, gain = cells.background[rows], (cells.efficiency - cells.background)[rows]
    if (factors := cells.gene_factors) is not None:
        background = background * factors.background[factors.row[rows], genes]
        gain = gain * factors.gain[factors.row[rows], genes]
    return background, background + gain


def _compute_statistics(
    labeled: Float[np.ndarray, " entries"],
    unlabeled: Float[np.ndarray, " entries"],
    new_weights: Float[np.ndarray, "2 entries"],
    old_weights: Float[np.ndarray, "2 entries"],
    size: Float[np.ndarray, " entries"],
) -> list[np.ndarray]:
    """Sum products of weights over distinct molecules: all tuples, less those with a repeat."""

    def sum_molecules(weights: np.ndarray) -> np.ndarray:
        return weights[0] * labeled + weights[1] * unlabeled

    new, old = sum_molecules(new_weights), sum_molecules(old_weights)
    mixed_weights = new_weights * old_weights
    repeat_new_new, repeat_old_old = sum_molecules(new_weights**2), sum_molecules(old_weights**2)
    repeat_new_old = sum_molecules(mixed_weights)
    new_new, old_old = new * new - repeat_new_new, old * old - repeat_old_old
    new_old = new * old - repeat_new_old
    new_new_old = new_new * old - 2 * (
        new * repeat_new_old - sum_molecules(mixed_weights * new_weights)
    )
    new_old_old = old_old * new - 2 * (
        old * repeat_new_old - sum_molecules(mixed_weights * old_weights)
    )
    second_order = [moment / size for moment in (new_new, new_old)]
    third_order = [moment / size**2 for moment in (new_new_old, new_old_old)]
    return [new, old, *second_order, size, old_old / size, *third_order]
