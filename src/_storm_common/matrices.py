"""Read rows of a matrix, whether it is dense or sparse, in memory or on disk."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import h5py
import numpy as np
from scipy import sparse

Matrix: TypeAlias = Any
"""Cells by genes: NumPy, SciPy, HDF5, Zarr, one of anndata's sparse datasets, or Dask."""
Block: TypeAlias = Any
"""Some cells by genes in memory: a NumPy array or a CSR array. Treat it as read-only."""

_SLAB_ENTRY_COUNT = 1 << 24
_MAX_RANDOM_ACCESS_FRACTION = 0.03
_MAX_SPARSE_DENSITY = 0.25


def to_dense(block: Block, dtype: Any = np.float32) -> np.ndarray:
    return np.asarray(block.toarray() if sparse.issparse(block) else block, dtype=dtype)


def get_stored_values(block: Block) -> np.ndarray:
    """Return the nonzero values of a block, along with any zeros that it stores explicitly."""
    return block.data if sparse.issparse(block) else block


def replace_stored_values(block: Block, values: np.ndarray) -> Block:
    """Return a block with other stored values. The index arrays are shared, not copied."""
    if not sparse.issparse(block):
        return values
    result = copy.copy(block)
    result.data = values
    return result


def indicate_positive(block: Block) -> Block:
    return replace_stored_values(block, (get_stored_values(block) > 0).astype(float))


def apply_elementwise(operation: Callable, left: Block, right: Block) -> Block:
    """Apply a binary operation. At high density, dense arithmetic is faster than a sparse merge."""
    both_sparse = sparse.issparse(left) and sparse.issparse(right)
    if both_sparse and left.nnz + right.nnz <= _MAX_SPARSE_DENSITY * np.prod(left.shape):
        return operation(left, right)
    return operation(to_dense(left, left.dtype), to_dense(right, right.dtype))


def to_row_major(matrix: Matrix) -> Matrix:
    """Convert a matrix to a form with fast row access. Call it once, before all passes."""
    if sparse.issparse(matrix):
        if hasattr(matrix, "indptr") and matrix.indices.dtype not in (np.int32, np.int64):
            arrays = (matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64))
            matrix = type(matrix)(arrays, shape=matrix.shape)
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix
    if not hasattr(matrix, "group"):
        return matrix
    return _DiskCsrMatrix(matrix) if matrix.format == "csr" else _DiskCscMatrix(matrix)


def take_columns(block: Block, columns: np.ndarray) -> Block:
    """Select columns. Converting through CSC sorts the indices faster than an explicit sort."""
    return block.tocsc()[:, columns].tocsr() if sparse.issparse(block) else block[:, columns]


def count_entries_per_row(matrix: Matrix) -> float:
    row_count = max(1, matrix.shape[0])
    if hasattr(matrix, "nnz"):
        return matrix.nnz / row_count
    if hasattr(matrix, "group"):
        return matrix.group["data"].shape[0] / row_count
    return float(np.prod(matrix.shape[1:]))


def read_rows(matrix: Matrix, rows: slice) -> Block:
    """Read consecutive rows. A sparse matrix in memory is sliced without a copy."""
    if not hasattr(matrix, "indptr"):
        block = matrix[rows]
        return sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    block = _assemble_csr(
        matrix.data[entries], matrix.indices[entries], indptr - indptr[0], matrix.shape[1]
    )
    if sparse.issparse(matrix):
        block.has_canonical_format = matrix.has_canonical_format
    return block


def prefers_random_access(matrix: Matrix, row_count: int) -> bool:
    """Whether `matrix.take` is faster than a full pass, as for a few rows of an HDF5 file."""
    is_hdf5 = isinstance(matrix, _DiskCsrMatrix) and isinstance(matrix.data, h5py.Dataset)
    return is_hdf5 and 0 < row_count < _MAX_RANDOM_ACCESS_FRACTION * matrix.shape[0]


def _assemble_csr(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, column_count: int
) -> Block:
    """Build a CSR array without SciPy's constructor, which copies slices of larger arrays.

    SciPy's kernels need int32 or int64 indices, whereas files can store them as narrow as uint8.
    """
    is_wide = indices.dtype == np.int64 or max(len(data), column_count) > np.iinfo(np.int32).max
    index_dtype = np.int64 if is_wide else np.int32
    block = sparse.csr_array((len(indptr) - 1, column_count), dtype=data.dtype)
    block.data = data
    block.indices = indices.astype(index_dtype, copy=False)
    block.indptr = indptr.astype(index_dtype, copy=False)
    return block


class _DiskCsrMatrix:
    """The arrays of a CSR matrix on disk. Indexing anndata's dataset is slower than the read."""

    def __init__(self, matrix: Matrix) -> None:
        self.shape, self.dtype = matrix.shape, matrix.dtype
        self.data, self.indices = matrix.group["data"], matrix.group["indices"]
        self.indptr = matrix.group["indptr"][:].astype(np.int64)
        self.nnz = self.indptr[-1]

    def take(self, rows: np.ndarray) -> Block:
        starts, stops = self.indptr[rows], self.indptr[rows + 1]
        row_slices = list(map(slice, starts.tolist(), stops.tolist()))
        data = np.concatenate([self.data[entries] for entries in row_slices])
        indices = np.concatenate([self.indices[entries] for entries in row_slices])
        indptr = np.append(0, np.cumsum(stops - starts))
        return _assemble_csr(data, indices, indptr, self.shape[1])


class _DiskCscMatrix:
    """A CSC matrix on disk, copied once to temporary CSR slabs of columns.

    Reading rows from the original would scan the whole file for every block.
    """

    def __init__(self, matrix: Matrix) -> None:
        self.shape, self.dtype = matrix.shape, matrix.dtype
        row_count, column_count = self.shape
        # The arrays of a CSC matrix are those of its transpose in CSR format.
        transposed = _DiskCsrMatrix(matrix)
        transposed.shape = (column_count, row_count)
        self.nnz = transposed.nnz
        slab_width = max(1, int(_SLAB_ENTRY_COUNT * column_count / max(1, self.nnz)))
        self._slabs = []
        for start in range(0, column_count, slab_width):
            slab = to_row_major(read_rows(transposed, slice(start, start + slab_width)).T)
            slab.data, slab.indices = _spill_to_disk(slab.data), _spill_to_disk(slab.indices)
            self._slabs.append(slab)

    def __getitem__(self, rows: slice) -> Block:
        return sparse.hstack([read_rows(slab, rows) for slab in self._slabs], format="csr")


def _spill_to_disk(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return values
    with tempfile.TemporaryFile() as file:
        values.tofile(file)
        return np.memmap(file, dtype=values.dtype, mode="r")
