"""Sums over cells by gene and stratum: the estimators' only input."""

import operator
from collections.abc import Iterable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.blocks import is_in_memory
from _storm_common.matrices import (
    Block,
    apply_elementwise,
    get_stored_values,
    replace_stored_values,
)
from _storm_common.memory import require_memory
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.strata import Strata

NEW, TOTAL, EXPOSURE = range(3)
"""The axis `kinds`. Exposure is the size factor times the fraction of reads of known label."""

_MAX_BATCH_SIZE = 1 << 17  # Strata times genes.
_MIN_BATCH_SAMPLE_COUNT = 8


class Sums(NamedTuple):
    """Sufficient statistics of a set of cells. They are additive over disjoint sets."""

    values: Float[Any, "*genes strata kinds channels"]
    products: Float[Any, "*genes strata kinds channels kinds channels"]
    saturated: Float[Any, " *genes"]
    """The Poisson term of the new counts under the saturated model."""
    n_cells: Float[Any, " *genes"]

    @property
    def new(self) -> Float[Any, "*genes strata channels"]:
        return self.values[..., NEW, :]

    @property
    def total(self) -> Float[Any, "*genes strata channels"]:
        return self.values[..., TOTAL, :]

    @property
    def exposure(self) -> Float[Any, "*genes strata channels"]:
        return self.values[..., EXPOSURE, :]

    def take_strata(self, strata: Int[np.ndarray, " taken"]) -> "Sums":
        return self._replace(values=self.values[:, strata], products=self.products[:, strata])


class CellGeneMask(NamedTuple):
    """Count each gene only in the cells of some states."""

    counted: Bool[np.ndarray, "states genes"]
    state: Int[np.ndarray, " cells"]


def pool_sums(sums: Iterable[Sums]) -> Sums:
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *sums)


def compute_gene_sums(experiment: Experiment, strata: Strata, totals: bool = True) -> Sums:
    return compute_sample_sums(experiment, strata, np.zeros_like(strata.level), totals)[0]


def compute_sample_sums(
    experiment: Experiment,
    strata: Strata,
    sample: Int[np.ndarray, " cells"],
    totals: bool = True,
    where: CellGeneMask | None = None,
) -> list[Sums]:
    """Each sample's sums, from one pass.

    Without `totals`, total counts enter no products, and are summed only if the ratio of the
    channels or the exposure needs them.
    """
    sample = np.where(strata.level < 0, -1, sample)
    sample_count, variable_count = int(sample.max(initial=0)) + 1, 3 * experiment.n_channels
    sample_size = experiment.n_genes * len(strata.design.began)
    # Every block of cells yields sums for all samples, so many samples are summed in batches.
    batch_size = sample_count
    if where is None and all(map(is_in_memory, experiment.matrices.values())):
        batch_size = min(sample_count, max(_MIN_BATCH_SAMPLE_COUNT, _MAX_BATCH_SIZE // sample_size))
    require_memory(
        sample_size * variable_count**2 * (12 * sample_count + 24 * batch_size),
        "Summing counts by gene, group, replicate and duration",
        "Fit fewer genes with genes=, or fewer groups.",
    )
    if batch_size == sample_count:
        return _sum_samples(experiment, strata, sample, sample_count, totals, where)
    sums = []
    for start in range(0, sample_count, batch_size):
        count = min(batch_size, sample_count - start)
        cells = np.flatnonzero((start <= sample) & (sample < start + count))
        batch, batch_strata = (
            experiment.take_cells(cells),
            strata._replace(level=strata.level[cells]),
        )
        sums += _sum_samples(batch, batch_strata, sample[cells] - start, count, totals, None)
    return sums


def _sum_samples(
    experiment: Experiment,
    strata: Strata,
    sample: Int[np.ndarray, " cells"],
    sample_count: int,
    totals: bool,
    where: CellGeneMask | None,
) -> list[Sums]:
    level_count, channel_count = len(strata.design.began), experiment.n_channels
    stratum_count = sample_count * level_count
    stratum = np.where(strata.level < 0, stratum_count, sample * level_count + strata.level)
    counted, state = where or CellGeneMask(np.ones((1, 1), bool), np.zeros_like(stratum))
    # Every block allocates its sums, so the pass omits the strata that have no cells.
    occupied = np.unique(stratum[stratum < stratum_count])
    task = partial(
        _sum_block, stratum_count=len(occupied), totals=totals, counted=where and counted
    )
    parts = experiment.sum_blocks(
        task, occupied.searchsorted(stratum), state, description="Summing counts"
    )

    def restore_strata(values: np.ndarray) -> Float[np.ndarray, "strata genes"]:
        restored = np.zeros((stratum_count, values.shape[1]))
        restored[occupied] = values
        return restored

    parts = jax.tree.map(restore_strata, parts)

    def sum_counted(values: np.ndarray) -> Float[np.ndarray, "strata genes"]:
        by_state = sparse.csr_array((values, (stratum, state)), (stratum_count + 1, len(counted)))
        return by_state[:-1] @ counted

    size = sum_counted(experiment.size_factor)
    size_squared = sum_counted(experiment.size_factor**2)
    for reads in parts.all_reads:
        known_fraction = np.divide(parts.counts[1], reads, out=np.ones_like(reads), where=reads > 0)
        size, size_squared = size * known_fraction, size_squared * known_fraction**2
        parts = parts._replace(counts_by_size=[x * known_fraction for x in parts.counts_by_size])
    values, products = _arrange_sums(parts, size.T, size_squared.T, channel_count)
    shape = (-1, sample_count, level_count)
    values = values.reshape(*shape, 3, channel_count)
    products = products.reshape(*shape, 3, channel_count, 3, channel_count)
    saturated = parts.saturated.T.reshape(shape).sum(axis=2)
    cell_count = np.bincount(sample[sample >= 0], minlength=sample_count) + np.zeros_like(saturated)
    return [
        Sums(*(part[:, index].copy() for part in (values, products, saturated, cell_count)))
        for index in range(sample_count)
    ]


def sum_rows_by_index(
    block: Block, index: Int[np.ndarray, " cells"], index_count: int
) -> Float[np.ndarray, "indices genes"]:
    """Rows of index -1 are left out."""
    return _StratifiedBlock(block, np.where(index < 0, index_count, index), index_count).sum()


class _StratifiedBlock:
    """Sums a block's columns within strata. Stratum `stratum_count` holds the excluded cells."""

    def __init__(
        self, block: Block, stratum: Int[np.ndarray, " cells"], stratum_count: int
    ) -> None:
        cell_count, gene_count = block.shape
        self.entries, self.shape = get_stored_values(block), (stratum_count + 1, gene_count)
        if sparse.issparse(block):
            # Indexed by stratum and gene, the entries are summed by one product with a vector.
            row_count = np.prod(self.shape)
            index_type = sparse.get_index_dtype(maxval=max(block.nnz, row_count))
            index = np.repeat((stratum * gene_count).astype(index_type), np.diff(block.indptr))
            index += block.indices
            arrays = (self.entries, index, block.indptr)
        else:
            row_count = stratum_count + 1
            arrays = (np.ones(cell_count), stratum, np.arange(cell_count + 1))
        self.matrix = sparse.csc_array(arrays, shape=(row_count, cell_count))

    def sum(
        self, entries: np.ndarray | None = None, weight: np.ndarray | None = None
    ) -> Float[np.ndarray, "strata genes"]:
        """Sum the stored values, or `entries` of the same layout, with a `weight` for each cell."""
        entries = self.entries if entries is None else entries
        weight = np.ones(self.matrix.shape[1]) if weight is None else weight
        data, operand = (entries, weight) if entries.ndim == 1 else (weight, entries)
        return (replace_stored_values(self.matrix, data) @ operand).reshape(self.shape)[:-1]


class _BlockSums(NamedTuple):
    """Each array is strata by genes. Counts are the new channels, then any total channels."""

    counts: list[np.ndarray]
    squares: list[np.ndarray]
    cross_products: list[np.ndarray]
    counts_by_size: list[np.ndarray]
    all_reads: list[np.ndarray]
    saturated: np.ndarray


def _sum_block(
    cells: Cells,
    stratum: np.ndarray,
    state: np.ndarray,
    stratum_count: int,
    totals: bool,
    counted: np.ndarray | None,
) -> _BlockSums:
    stratify = partial(_StratifiedBlock, stratum=stratum, stratum_count=stratum_count)
    blocks = cells.new + (cells.total if totals else [])
    if counted is not None:
        blocks = [_mask_block(block, counted, state) for block in blocks]
    channels, size = list(map(stratify, blocks)), cells.size_factor
    counts = [channel.sum() for channel in channels]
    if not totals and (len(cells.new) > 1 or cells.layout.all_reads):
        counts += [stratify(total).sum() for total in cells.total]

    log_size = np.log(np.where(size > 0, size, 1))
    saturated = sum(
        new.sum(new.entries * _compute_log(new.entries)) - new.sum(weight=log_size + 1)
        for new in channels[: len(cells.new)]
    )
    products = (apply_elementwise(operator.mul, *pair) for pair in combinations(blocks, 2))
    return _BlockSums(
        counts=counts,
        squares=[channel.sum(np.square(channel.entries)) for channel in channels],
        cross_products=[stratify(product).sum() for product in products],
        counts_by_size=[channel.sum(weight=size) for channel in channels],
        all_reads=[stratify(reads).sum() for reads in cells.all_reads],
        saturated=np.asarray(saturated),
    )


def _mask_block(block: Block, counted: np.ndarray, state: np.ndarray) -> Block:
    if not sparse.issparse(block):
        return block * counted[state]
    is_counted = counted[np.repeat(state, np.diff(block.indptr)), block.indices]
    return replace_stored_values(block, get_stored_values(block) * is_counted)


def _compute_log(counts: np.ndarray) -> np.ndarray:
    # Single precision is three times as fast, and this term only enters r2.
    positive = np.maximum(counts, 1e-30, dtype=np.float32)
    return np.log(positive, out=positive)


def _arrange_sums(
    parts: _BlockSums, size: np.ndarray, size_squared: np.ndarray, channel_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Index the sums by gene, stratum and variable, with one exposure for each channel."""
    counts, exposure = range(len(parts.squares)), slice(EXPOSURE * channel_count, None)
    values = np.zeros((*parts.saturated.T.shape, 3 * channel_count))
    products = np.zeros((*values.shape, 3 * channel_count))
    values[..., : len(parts.counts)] = np.transpose(parts.counts)
    values[..., exposure] = size[..., None]
    products[..., counts, counts] = np.transpose(parts.squares)
    for (row, column), product in zip(combinations(counts, 2), parts.cross_products, strict=True):
        products[..., row, column] = products[..., column, row] = product.T
    by_size = np.transpose(parts.counts_by_size)[..., None]
    products[..., : len(counts), exposure] = by_size
    products[..., exposure, : len(counts)] = by_size.swapaxes(-1, -2)
    products[..., exposure, exposure] = size_squared[..., None, None]
    return values, products
