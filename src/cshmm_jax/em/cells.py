"""The cells of a fit, passed to compiled functions in blocks of one shape."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.blocks import (
    is_distributed,
    map_blocks,
    map_in_threads,
    pad_axis,
    round_up_size,
    sum_blocks,
)
from _storm_common.matrices import Block, Matrix, to_dense
from _storm_common.memory import get_available_memory
from cshmm_jax.arrays import Array

T = TypeVar("T")
_BLOCK_ENTRIES = 1 << 21  # The temporaries of larger blocks are mapped anew at every call.
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 256, 1024
_MAX_RESIDENT_BYTES = 1 << 30


class CellBlock(NamedTuple):
    """Some cells, padded with rows that are not `valid`."""

    x: Float[Array, "cells genes"]
    valid: Bool[Array, " cells"]
    stage: Bool[Array, "cells stages"]
    detected: Bool[Array, "cells tfs"]
    covariates: Float[Array, "cells covariates"]
    fixed_path: Int[Array, " cells"]


class CellData(NamedTuple):
    """Expression in any kind of matrix, and the annotations of each cell.

    Attributes
    ----------
    columns
        The modelled genes among the matrix's columns, or None for all.
    stage
        Each cell's sampling time, one-hot. It has no columns if times are not evidence.
    detected
        Whether the cell expresses each TF.
    fixed_path
        The path that the cell must stay on, or -1.
    resident
        The blocks, if they stay on the device between passes.
    """

    matrix: Matrix
    columns: Int[np.ndarray, " genes"] | None
    stage: Bool[np.ndarray, "cells stages"]
    detected: Bool[np.ndarray, "cells tfs"]
    covariates: Float[np.ndarray, "cells covariates"]
    fixed_path: Int[np.ndarray, " cells"]
    resident: tuple[CellBlock, ...] = ()

    @classmethod
    def from_expression(
        cls, matrix: Matrix, columns: Int[np.ndarray, " genes"] | None = None
    ) -> Self:
        """Create cells with no annotations."""
        no_columns = np.zeros((matrix.shape[0], 0), dtype=bool)
        fixed_path = np.full(len(no_columns), -1, dtype=np.int32)
        return cls(matrix, columns, no_columns, no_columns, to_dense(no_columns), fixed_path)

    def upload_blocks(self) -> Self:
        """Upload the blocks once, if they fit. Those of a Dask array stay with its workers."""
        max_bytes = min(_MAX_RESIDENT_BYTES, get_available_memory() // 4)
        if is_distributed(self.matrix) or 4 * self.matrix.shape[0] * self._n_genes > max_bytes:
            return self
        return self._replace(resident=tuple(self._stream_blocks(map_blocks, jax.device_put)))

    def fix_paths(self, path: Int[np.ndarray, " cells"]) -> Self:
        """Replace `fixed_path`, without uploading the expression again."""
        path = path.astype(np.int32)
        parts = jax.device_put(self._split_rows(path)) if self.resident else []
        blocks = zip(self.resident, parts, strict=True)
        resident = tuple(block._replace(fixed_path=part) for block, part in blocks)
        return self._replace(fixed_path=path, resident=resident)

    def sum_results(self, function: Callable[..., T], *per_cell: np.ndarray) -> T:
        """Add up `function(block, *per_cell)` over the blocks, on the device."""
        if is_distributed(self.matrix):
            sums = self._stream_blocks(sum_blocks, partial(_run_to_host, function), *per_cell)
            return jax.device_put(sums)
        return reduce(_add_pytrees, self._map_blocks(function, per_cell))

    def stack_results(self, function: Callable[..., T], *per_cell: np.ndarray) -> T:
        """Concatenate on the host the results of `function(block, *per_cell)`, a row per cell."""
        parts = self._map_blocks(partial(_run_on_valid_rows, function), per_cell)
        return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)

    @property
    def _n_genes(self) -> int:
        return self.matrix.shape[1] if self.columns is None else len(self.columns)

    @property
    def _block_rows(self) -> int:
        n_rows = int(np.clip(_BLOCK_ENTRIES // self._n_genes, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS))
        return round_up_size(min(n_rows, self.matrix.shape[0]), _MIN_BLOCK_ROWS)

    def _split_rows(self, array: np.ndarray) -> list[np.ndarray]:
        n_blocks = len(self.resident)
        return np.split(pad_axis(array, n_blocks * self._block_rows), n_blocks)

    def _map_blocks(self, function: Callable[..., T], per_cell: tuple) -> Iterable[T]:
        if not self.resident:
            return self._stream_blocks(map_blocks, function, *per_cell)
        tasks = list(zip(self.resident, *map(self._split_rows, per_cell), strict=True))
        return map_in_threads(lambda task: function(*task), tasks, "Scoring cells")

    def _stream_blocks(self, traverse: Callable, function: Callable, *per_cell: np.ndarray) -> Any:
        run = partial(_run_on_padded_block, function, self.columns, self._block_rows)
        arrays = (self.matrix, self.stage, self.detected, self.covariates, self.fixed_path)
        return traverse(run, *arrays, *per_cell, description="Reading cells", rows=self._block_rows)


@jax.jit
def _add_pytrees(first: T, second: T) -> T:
    return jax.tree.map(operator.add, first, second)


def _run_on_padded_block(
    function: Callable, columns: np.ndarray | None, n_rows: int, x: Block, *per_cell: np.ndarray
) -> Any:
    x = to_dense(x if columns is None else x[:, columns])
    arrays = [x, np.ones(len(x), dtype=bool), *per_cell]
    if len(x) < n_rows:
        arrays = [pad_axis(array, n_rows) for array in arrays]
    n_fields = len(CellBlock._fields)
    return function(CellBlock(*arrays[:n_fields]), *arrays[n_fields:])


def _run_to_host(function: Callable[..., T], *arguments: Any) -> T:
    return jax.device_get(function(*arguments))


def _run_on_valid_rows(function: Callable, block: CellBlock, *per_cell: np.ndarray) -> Any:
    valid, result = jax.device_get((block.valid, function(block, *per_cell)))
    return jax.tree.map(lambda rows: rows[valid], result)
