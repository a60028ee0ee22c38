"""Passes over the cells: a function maps each block of cells to a result, and results combine.

This is the only module that imports or detects Dask. Block functions run on threads or on Dask
workers, so `jax.enable_x64` does not apply to them.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int
from scipy import sparse

from _storm_common.matrices import (
    Block,
    Matrix,
    count_entries_per_row,
    prefers_random_access,
    read_rows,
    to_row_major,
)
from _storm_common.progress import track_progress
from _storm_common.resources import get_thread_count

T = TypeVar("T")
_ENTRIES_PER_BLOCK = 1 << 19
_PENDING_TASKS_PER_THREAD = 4
_DASK_FAN_IN = 8
_DASK_BATCH_SIZE = 32  # The number of chunks whose results are in memory at once.


def sum_blocks(
    function: Callable[..., T], *per_cell: Matrix, description: str, width: float = 0, rows: int = 0
) -> T:
    """Sum `function(*blocks)`, a pytree of arrays, over blocks of cells.

    Parameters
    ----------
    per_cell
        Arrays or matrices with one row per cell.
    width
        The number of values that `function` allocates per cell, if that exceeds the stored entries.
    rows
        A fixed row count per block, for a function compiled for one shape. The last block may be
        shorter.
    """
    apply = partial(_apply_to_blocks, function, description, width, rows)
    if any(map(is_distributed, per_cell)):
        return _sum_on_dask(_delay_chunks(lambda *chunks: _sum_trees(apply(*chunks)), per_cell))
    return _sum_trees(apply(*per_cell))


def map_blocks(
    function: Callable[..., T], *per_cell: Matrix, description: str, width: float = 0, rows: int = 0
) -> Iterable[T]:
    """Like `sum_blocks`, but yield the result of each block, in row order."""
    apply = partial(_apply_to_blocks, function, description, width, rows)
    if any(map(is_distributed, per_cell)):
        return _stream_from_dask(_delay_chunks(lambda *chunks: list(apply(*chunks)), per_cell))
    return apply(*per_cell)


def stack_blocks(function: Callable[..., T], *per_cell: Matrix, **options: Any) -> T:
    """Like `map_blocks`, but concatenate the results along their first axis."""
    return jax.tree.map(_concatenate_rows, *map_blocks(function, *per_cell, **options))


def take_rows(
    matrix: Matrix,
    rows: Int[np.ndarray, " rows"],
    columns: Int[np.ndarray, " columns"] | None = None,
) -> Block:
    """Load `rows`, and optionally only `columns`, into memory in the requested order."""
    if columns is None and is_in_memory(matrix):
        return read_rows(to_row_major(matrix)[rows], slice(0, len(rows)))
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    if columns is None and prefers_random_access(matrix, len(unique_rows)):
        return matrix.take(unique_rows)[inverse]
    row_mask = np.zeros(matrix.shape[0], dtype=bool)
    row_mask[unique_rows] = True
    select = partial(_select_entries, columns)
    return stack_blocks(select, matrix, row_mask, description="Reading cells")[inverse]


def _select_entries(columns: np.ndarray | None, block: Block, row_mask: np.ndarray) -> Block:
    return block[row_mask] if columns is None else block[row_mask][:, columns]


def is_in_memory(matrix: Matrix) -> bool:
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def is_distributed(matrix: Matrix) -> bool:
    """Whether `matrix` is a Dask array, whose blocks are processed by its workers."""
    return hasattr(matrix, "__dask_graph__")


def read_block(matrix: Matrix, rows: slice) -> Block:
    """Load consecutive rows of any supported matrix, including a Dask array."""
    if is_distributed(matrix):
        block = matrix[rows].compute()
        return sparse.csr_array(block) if sparse.issparse(block) else block
    return read_rows(matrix, rows)


def map_in_threads(function: Callable[..., T], tasks: Sequence, description: str) -> Iterator[T]:
    """Yield `function(task)` in task order. An exception cancels the pending tasks."""
    yield from track_progress(_run_ahead(function, tasks), description, len(tasks))


def round_up_size(size: int | np.integer, smallest: int = 8) -> int:
    """Round up to `smallest` times 1, 2, 3, 4, 6, 8, 12, ..., which adds at most 50%.

    Data sets of similar size then have equal array shapes, and share compiled programs.
    """
    unit_count = max(1, -(-int(size) // smallest))
    step = 1 << max(0, unit_count.bit_length() - 2)
    return smallest * step * -(-unit_count // step)


def pad_axis(array: np.ndarray, size: int, axis: int = 0, **options: Any) -> np.ndarray:
    """Extend one axis to `size`, with zeros unless the `options` of `np.pad` specify otherwise."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return np.pad(array, widths, **options)


def _run_ahead(function: Callable[..., T], tasks: Sequence) -> Iterator[T]:
    """Submit only a few tasks ahead, so that results cannot pile up behind a slow consumer."""
    thread_count = get_thread_count()
    pool, pending = ThreadPoolExecutor(thread_count), deque[Future]()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) >= _PENDING_TASKS_PER_THREAD * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _sum_trees(trees: Iterable[T]) -> T:
    return reduce(partial(jax.tree.map, operator.add), trees)


def _concatenate_rows(*parts: Any) -> Any:
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    return np.concatenate(parts)


def _apply_to_blocks(
    function: Callable[..., T], description: str, width: float, rows: int, *per_cell: Matrix
) -> Iterator[T]:
    arrays = [to_row_major(array) for array in per_cell]
    entries_per_row = max(1, width, *map(count_entries_per_row, arrays))
    row_count = rows or max(1, int(_ENTRIES_PER_BLOCK / entries_per_row))

    def process_block(start: int) -> T:
        return function(*(read_rows(array, slice(start, start + row_count)) for array in arrays))

    starts = range(0, max(1, arrays[0].shape[0]), row_count)
    return map_in_threads(process_block, starts, description)


def _delay_chunks(process_chunks: Callable, per_cell: Sequence[Matrix]) -> list[Any]:
    """Return one Dask task for each chunk of rows."""
    from dask import delayed

    arrays = [to_row_major(array) for array in per_cell]
    row_counts = next(filter(is_distributed, arrays)).chunks[0]
    boundaries = np.cumsum([0, *row_counts])

    def split_into_chunks(array: Matrix) -> list[Any]:
        if is_distributed(array):
            return list(array.rechunk((row_counts, *array.shape[1:])).to_delayed().ravel())
        return [read_rows(array, slice(start, stop)) for start, stop in pairwise(boundaries)]

    return list(map(delayed(process_chunks), *map(split_into_chunks, arrays)))


def _sum_on_dask(tasks: list[Any]) -> Any:
    """Sum on the workers, as a tree."""
    from dask import delayed

    while len(tasks) > 1:
        starts = range(0, len(tasks), _DASK_FAN_IN)
        tasks = [delayed(_sum_trees)(tasks[start : start + _DASK_FAN_IN]) for start in starts]
    return tasks[0].compute()


def _stream_from_dask(tasks: list[Any]) -> Iterator[Any]:
    from dask import compute

    for start in range(0, len(tasks), _DASK_BATCH_SIZE):
        for results in compute(*tasks[start : start + _DASK_BATCH_SIZE]):
            yield from results
