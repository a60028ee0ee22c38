"""A labeling experiment as arrays, and passes over its cells."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.blocks import map_blocks, stack_blocks, sum_blocks, take_rows
from _storm_common.matrices import (
    Block,
    Matrix,
    apply_elementwise,
    get_stored_values,
    indicate_positive,
    replace_stored_values,
    take_columns,
    to_dense,
)

T = TypeVar("T")
PerCell: TypeAlias = Float[np.ndarray, " cells"]
LayerGroups: TypeAlias = tuple[tuple[str, ...], ...]
"""For each channel, the layers that sum to it. Channels are total, or unspliced and spliced."""
_PER_CELL_FIELDS = ("duration", "size_factor", "background", "efficiency", "chase", "time")


class Layout(NamedTuple):
    """The layers that make up each kind of count."""

    new: LayerGroups
    total: LayerGroups
    """Empty if only new counts were measured."""
    estimated_new: LayerGroups = ()
    estimated_total: LayerGroups = ()
    """dynast's corrected counts. An entry that dynast skipped is 0 in both."""
    all_reads: LayerGroups = ()
    """The totals including entries of unknown labeled fraction, which `total` excludes."""

    @property
    def layers(self) -> list[str]:
        names = (name for groups in self for channel in groups for name in channel)
        return list(dict.fromkeys(names))

    def merge_channels(self) -> "Layout":
        """The same counts as one channel."""
        return Layout(*((sum(groups, ()),) if groups else () for groups in self))


class DynastCalibration(NamedTuple):
    """The correction of raw counts in the entries that dynast did not estimate."""

    background: float
    gain: Float[np.ndarray, " all_genes"]
    variance: Float[np.ndarray, " all_genes"]
    """Of the log of a gene's new count, due to the error of `gain`."""


class GeneFactors(NamedTuple):
    """How each gene's label differs from that of its cell's typical gene."""

    background: Float[np.ndarray, "rows all_genes"]
    """Multiplies the cell's background."""
    gain: Float[np.ndarray, "rows all_genes"]
    """Multiplies the cell's `efficiency - background`."""
    row: Int[np.ndarray, " cells"]
    """Each cell's row. There is one row, unless conversion counts give one for each sample."""

    def take_genes(self, genes: Int[np.ndarray, " taken"]) -> "GeneFactors":
        return GeneFactors(self.background[:, genes], self.gain[:, genes], self.row)

    def take_cells(self, cells: Int[np.ndarray, " taken"]) -> "GeneFactors":
        return self._replace(row=self.row[cells])


@dataclass(frozen=True)
class Cells:
    """A block of cells. Counts are assembled lazily, as float64."""

    layout: Layout
    genes: Int[np.ndarray, " genes"] | None
    calibration: DynastCalibration | None
    gene_factors: GeneFactors | None
    """Of the columns in `genes`."""
    dropout: float
    layers: Mapping[str, Block]
    duration: PerCell
    size_factor: PerCell
    background: PerCell
    efficiency: PerCell

    @cached_property
    def new(self) -> list[Block]:
        """Corrected by the measurement model. Entries may be negative, and sums are unbiased."""
        new, factors = self._labeled, self.gene_factors
        if self.background.any():
            background = self.background * (1 - self.dropout)
            spurious = [scale_rows(total, background) for total in self.total]
            if factors is not None:
                spurious = [_scale_genes(x, factors.background, factors.row) for x in spurious]
            new = list(map(operator.sub, new, spurious))
        gain = (self.efficiency - self.background) * (1 - self.dropout)
        if (gain != 1).any():
            new = [scale_rows(counts, 1 / gain) for counts in new]
        if factors is not None and (factors.gain != 1).any():
            new = [_scale_genes(counts, 1 / factors.gain, factors.row) for counts in new]
        return new

    @cached_property
    def total(self) -> list[Block]:
        """Including the labeled molecules that were lost to dropout."""
        return self._restore_dropout(self.raw_total)

    @cached_property
    def all_reads(self) -> list[Block]:
        return self._restore_dropout(self._assemble_channels(self.layout.all_reads))

    @cached_property
    def raw_new(self) -> list[Block]:
        return self._assemble_channels(self.layout.new)

    @cached_property
    def raw_total(self) -> list[Block]:
        return self._assemble_channels(self.layout.total)

    @cached_property
    def estimates(self) -> tuple[list[Block], list[Block]]:
        """dynast's new and total counts."""
        new = self._assemble_channels(self.layout.estimated_new)
        return new, self._assemble_channels(self.layout.estimated_total)

    def get_layer(self, name: str) -> Block:
        block = self.layers[name] if self.genes is None else self.layers[name][:, self.genes]
        if not all(map(sparse.issparse, self.layers.values())):
            return to_dense(block, np.float64)
        return replace_stored_values(block, block.data.astype(np.float64, copy=False))

    @cached_property
    def _labeled(self) -> list[Block]:
        """The raw new counts, or dynast's estimates with its skipped entries filled in."""
        if self.calibration is None:
            return self.raw_new
        background, gain, _ = self.calibration
        gain = gain if self.genes is None else gain[self.genes]
        channels = []
        for raw, total, estimate, estimated_total in zip(
            self.raw_new, self.raw_total, *self.estimates, strict=True
        ):
            imputed = (raw - background * total) * gain
            replaced = apply_elementwise(operator.mul, imputed, indicate_positive(estimated_total))
            labeled = imputed - replaced + estimate
            channels.append(sparse.csr_array(labeled) if sparse.issparse(raw) else labeled)
        return channels

    def _restore_dropout(self, totals: list[Block]) -> list[Block]:
        if not (self.dropout and totals):
            return totals
        odds = self.dropout / (1 - self.dropout)
        return [
            total + odds * labeled for total, labeled in zip(totals, self._labeled, strict=True)
        ]

    def _assemble_channels(self, groups: LayerGroups) -> list[Block]:
        return [reduce(operator.add, map(self.get_layer, names)) for names in groups]


def scale_rows(block: Block, factor: PerCell) -> Block:
    return replace_stored_values(block, get_stored_values(block) * _broadcast_rows(block, factor))


def _broadcast_rows(block: Block, values: np.ndarray) -> np.ndarray:
    """One value for each row, aligned with the block's stored values."""
    return np.repeat(values, np.diff(block.indptr)) if sparse.issparse(block) else values[:, None]


def _scale_genes(
    block: Block, factor: Float[np.ndarray, "rows genes"], row: Int[np.ndarray, " cells"]
) -> Block:
    if not sparse.issparse(block):
        return block * factor[row]
    rows = _broadcast_rows(block, row) if len(factor) > 1 else 0
    return replace_stored_values(block, block.data * factor[rows, block.indices])


@dataclass(frozen=True)
class Experiment:
    """Count matrices, in memory or on disk, with each cell's design and label."""

    layout: Layout
    matrices: Mapping[str, Matrix]
    duration: PerCell
    """The hours of labeling: 0 without any, and infinite if a chase does not state them."""
    size_factor: PerCell
    background: PerCell
    """The probability that an old molecule of the typical gene reads as labeled."""
    efficiency: PerCell
    """The same for a new molecule. It includes the background."""
    chase: PerCell
    """The hours from the end of labeling to the harvest."""
    time: PerCell
    """The hours from the stimulus to the harvest, or 0 without `time=`."""
    genes: Int[np.ndarray, " genes"] | None = None
    """The columns that passes read, in this order. None is all of them."""
    calibration: DynastCalibration | None = None
    gene_factors: GeneFactors | None = None
    dropout: float = 0.0
    """The fraction of labeled molecules that were lost before they were counted."""

    @property
    def columns(self) -> Int[np.ndarray, " genes"]:
        return np.arange(self.n_genes) if self.genes is None else self.genes

    @property
    def n_genes(self) -> int:
        return self._column_count if self.genes is None else len(self.genes)

    @property
    def n_channels(self) -> int:
        return len(self.layout.new)

    @property
    def labeled(self) -> Bool[np.ndarray, " cells"]:
        """The cells that are neither controls nor empty."""
        return (self.duration > 0) & (self.size_factor > 0)

    @property
    def pulsed(self) -> Bool[np.ndarray, " cells"]:
        """The cells that were labeled for a known time up to their harvest."""
        return self.labeled & (self.chase == 0) & np.isfinite(self.duration)

    def get_gene_factors(self) -> GeneFactors:
        """Over all columns of the matrix. They are 1 if the experiment has none."""
        ones = np.ones((1, self._column_count))
        return self.gene_factors or GeneFactors(ones, ones, np.zeros(len(self.duration), int))

    def select_genes(self, genes: Int[np.ndarray, " genes"] | None) -> "Experiment":
        """The experiment on these columns of the whole matrix. None selects all."""
        is_all = genes is None or np.array_equal(genes, np.arange(self._column_count))
        return replace(self, genes=None if is_all else genes)

    def take_cells(self, cells: Int[np.ndarray, " taken"]) -> "Experiment":
        """Some of the cells, in memory."""
        matrices = {name: take_rows(self.matrices[name], cells) for name in self.layout.layers}
        per_cell = {name: getattr(self, name)[cells] for name in _PER_CELL_FIELDS}
        factors = self.gene_factors and self.gene_factors.take_cells(cells)
        return replace(self, matrices=matrices, gene_factors=factors, **per_cell)

    def take_genes(self, genes: Int[np.ndarray, " taken"]) -> "Experiment":
        """Some columns of matrices that are in memory, copied once for several passes."""
        matrices = {name: take_columns(self.matrices[name], genes) for name in self.layout.layers}
        calibration = self.calibration and self.calibration._replace(
            gain=self.calibration.gain[genes], variance=self.calibration.variance[genes]
        )
        factors = self.gene_factors and self.gene_factors.take_genes(genes)
        return replace(
            self, matrices=matrices, genes=None, calibration=calibration, gene_factors=factors
        )

    def merge_channels(self) -> "Experiment":
        return replace(self, layout=self.layout.merge_channels())

    def sum_blocks(self, function: Callable[..., T], *per_cell: np.ndarray, **options: Any) -> T:
        """Add up `function(cells, *rows of per_cell)` over blocks. See `blocks.sum_blocks`."""
        return self._run_pass(sum_blocks, function, per_cell, options)

    def stack_blocks(self, function: Callable[..., T], *per_cell: np.ndarray, **options: Any) -> T:
        """Join `function(cells, *rows of per_cell)` over blocks. See `blocks.stack_blocks`."""
        return self._run_pass(stack_blocks, function, per_cell, options)

    def map_blocks(self, function: Callable[..., T], **options: Any) -> Iterable[T]:
        """Yield `function(cells)` for each block. See `blocks.map_blocks`."""
        return self._run_pass(map_blocks, function, (), options)

    @property
    def _column_count(self) -> int:
        return next(iter(self.matrices.values())).shape[1]

    def _run_pass(self, fold: Callable, function: Callable, per_cell: tuple, options: dict) -> Any:
        factors = self.gene_factors and self.gene_factors.take_genes(self.columns)
        row = np.zeros_like(self.duration) if factors is None else factors.row
        columns = [row, self.duration, self.size_factor, self.background, self.efficiency]
        # The task must not close over `self`, or Dask would send every worker the matrices.
        shared = _Shared(self.layout, self.genes, self.calibration, factors and factors[:2])
        task = partial(_call_on_cells, function, shared, self.dropout)
        matrices = [self.matrices[name] for name in self.layout.layers]
        return fold(task, np.stack(columns, axis=1), *matrices, *per_cell, **options)


class _Shared(NamedTuple):
    layout: Layout
    genes: np.ndarray | None
    calibration: DynastCalibration | None
    factor_tables: tuple[np.ndarray, np.ndarray] | None


def _call_on_cells(
    function: Callable, shared: _Shared, dropout: float, columns: np.ndarray, *blocks: Block
) -> Any:
    layout, genes, calibration, tables = shared
    row, *per_cell = columns.T
    factors = tables and GeneFactors(*tables, row.astype(int))
    layers = dict(zip(layout.layers, blocks, strict=False))
    cells = Cells(layout, genes, calibration, factors, dropout, layers, *per_cell)
    return function(cells, *blocks[len(layers) :])
