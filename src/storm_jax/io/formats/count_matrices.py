"""Matrices of genes by cells: text tables, MatrixMarket files and R's rds files."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from _storm_common.annotations import allow_duplicate_names
from _storm_common.errors import InputError, format_values
from _storm_common.paths import R_EXPORT_ADVICE, PathLike, resolve_path
from _storm_common.tables import Header, open_text, read_fields, read_header
from storm_jax.io.formats.columns import read_fields_by_index, require_names, require_rows

_SCNT_ROW = re.compile(r"(?P<gene>.+)--(?P<base>[CT])")
_SUMMARY_OR_COUNT = r"total|sum|mean|average|\d+\.\d+"
_ANNOTATION_FILES = {
    "genes": ("features.tsv", "genes.tsv", "gene_annotate.txt", "genes.csv", "genes.txt"),
    "cells": ("barcodes.tsv", "cell_annotate.txt", "cells.tsv", "cells.csv", "cells.txt"),
}
_MATRIX_FILE_SUFFIX = re.compile(r"(matrix|gene_count).*")


def read_counts(
    new: PathLike,
    old: PathLike | None = None,
    total: PathLike | None = None,
    *,
    genes: PathLike | None = None,
    cells: PathLike | None = None,
) -> ad.AnnData:
    """Read a matrix of new counts, and one of old or of total counts.

    Parameters
    ----------
    new, old, total
        Matrices with a row per gene and a column per cell or sample: text tables with gene names in
        the first column, MatrixMarket files, or rds files. Give either `old` or `total`. The two
        matrices are aligned by their names, and must have the same genes and cells.
    genes, cells
        For MatrixMarket files, tables with a row per gene and per cell, and the name in the first
        column. By default they are the files next to each matrix, such as `features.tsv` and
        `barcodes.tsv`. If a table has a header, its other columns are added to `var` or `obs`.

    Returns
    -------
    Cells by genes, with the layers `new` and `total`. `X` holds the total counts. Given `new`
    alone, there is no layer `total`, and `X` holds the new counts.
    """
    if old is not None and total is not None:
        raise InputError(f"Expected either old or total; got both, {old!r} and {total!r}.")
    new_path = resolve_path(new)
    adata = _read_matrix(new_path, genes, cells)
    adata.layers["new"] = adata.X.copy()
    if (other := total if old is None else old) is None:
        return adata
    other_path = resolve_path(other)
    if other_path.samefile(new_path):
        raise InputError(f"Expected two different matrices; both are {new_path}.")
    other_adata = _read_matrix(other_path, genes, cells)
    rows = _align_names(adata.obs_names, other_adata.obs_names, "cells", new_path, other_path)
    columns = _align_names(adata.var_names, other_adata.var_names, "genes", new_path, other_path)
    other_counts = other_adata.X[rows][:, columns].sorted_indices()
    adata.X = other_counts if old is None else adata.X + other_counts
    adata.layers["total"] = adata.X.copy()
    excess_rows, excess_columns = (adata.layers["new"] > adata.X * (1 + 1e-4)).nonzero()
    if len(excess_rows):
        raise InputError(
            f"Expected the counts in {new_path} to be at most the totals in {other_path}; gene "
            f"{adata.var_names[excess_columns[0]]!r} has more in column "
            f"{adata.obs_names[excess_rows[0]]!r}. The files may be swapped, or the second may "
            "hold old counts."
        )
    return adata


def is_scnt_table(header: Header) -> bool:
    return bool(header.first_row and _SCNT_ROW.fullmatch(header.first_row[0]))


def read_scnt_matrix(path: Path) -> ad.AnnData:
    """The row "<gene>--C" has the new counts, and "<gene>--T" the old. Either may be absent."""
    stacked = _read_matrix(path, None, None)
    matches = [_SCNT_ROW.fullmatch(name) for name in stacked.var_names]
    is_invalid = np.array([match is None for match in matches]) | stacked.var_names.duplicated()
    if is_invalid.any():
        row = is_invalid.argmax()
        raise InputError(
            f"Expected scNT-seq's rows gene--C and gene--T, each once, in {path}; row {row + 1} "
            f"is {stacked.var_names[row]!r}. Read two matrices of counts with storm.read_counts."
        )
    labels = pd.DataFrame([match.groupdict() for match in matches if match])
    gene_index, genes = pd.factorize(labels["gene"])

    def sum_rows(weights: np.ndarray) -> sparse.csr_matrix:
        indices = (np.arange(len(gene_index)), gene_index)
        counts = stacked.X @ sparse.csr_matrix((weights, indices), dtype=np.float32)
        return counts.sorted_indices()

    new, total = sum_rows(labels["base"] == "C"), sum_rows(np.ones(len(labels)))
    var = pd.DataFrame(index=pd.Index(genes, dtype=object))
    with allow_duplicate_names():
        return ad.AnnData(total, stacked.obs, var, layers={"new": new, "total": total.copy()})


def find_file(directory: Path, names: Iterable[str]) -> Path | None:
    """Find the first of `names` that is in `directory`, gzipped or not."""
    paths = (directory / f"{name}{suffix}" for name in names for suffix in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)


def read_matrix_market(path: Path) -> sparse.csr_matrix:
    """Read a file of genes by cells, and return cells by genes."""
    from scipy.io import mmread

    try:
        matrix = sparse.csr_matrix(mmread(path, spmatrix=True).T, dtype=np.float32)
    except (OSError, EOFError, ValueError, OverflowError) as error:
        raise InputError(f"Expected a matrix in {path}, but reading failed: {error}") from error
    matrix.eliminate_zeros()
    return matrix


def _read_matrix(path: Path, genes: PathLike | None, cells: PathLike | None) -> ad.AnnData:
    """Read any of the three formats into `X`, as cells by genes."""
    if path.is_dir():
        path = find_file(path, ["matrix.mtx"]) or path
    if path.suffix.lower() == ".rds":
        matrix, obs, var = _read_rds(path)
    elif _is_matrix_market(path):
        matrix = read_matrix_market(path)
        obs = _read_annotations(path, cells, "cells", matrix.shape[0])
        var = _read_annotations(path, genes, "genes", matrix.shape[1])
    else:
        matrix, obs, var = _read_text_matrix(path)
    if not (is_count := (matrix.data >= 0) & (matrix.data < np.inf)).all():
        entry = is_count.argmin()
        cell = matrix.indptr.searchsorted(entry, side="right") - 1
        raise InputError(
            f"Expected counts in {path}; gene {var.index[matrix.indices[entry]]!r} has "
            f"{matrix.data[entry]:g} in column {obs.index[cell]!r}."
        )
    with allow_duplicate_names():
        return ad.AnnData(matrix, obs, var)


def _is_matrix_market(path: Path) -> bool:
    with open_text(path) as file:
        return file.readline().startswith("%%MatrixMarket")


def _read_text_matrix(path: Path) -> tuple[sparse.csr_matrix, pd.DataFrame, pd.DataFrame]:
    header = read_header(path)
    names = header.get_field_names()
    cells = {index: name for index, name in enumerate(names) if index and name}
    if not cells or len(set(cells.values())) < len(cells):
        raise InputError(
            f"Expected a header with each cell or sample once in {path}, after the column of "
            f"genes; it has {format_values(names)}."
        )
    gene_column = names[0] or "gene"
    table = read_fields_by_index(path, header, {0: gene_column} | cells, text_count=1)
    require_names(table.iloc[:, :1], [gene_column], path)
    is_gene = ~table.iloc[:, 0].str.fullmatch(_SUMMARY_OR_COUNT, case=False)
    require_rows(table.iloc[:, :1], gene_column, is_gene, "a gene name", path)
    counts = table.iloc[:, 1:]
    matrix = sparse.csr_matrix(counts.to_numpy(np.float32).T)
    if np.isnan(matrix.data).any():
        column = counts.columns[counts.isna().any().argmax()]
        require_rows(counts, column, counts[column].notna(), "a count", path)
    return matrix, _build_frame(cells.values()), _build_frame(table.iloc[:, 0])


def _read_rds(path: Path) -> tuple[sparse.csr_matrix, pd.DataFrame, pd.DataFrame]:
    from rdata import read_rds

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About R classes that rdata lacks.
            matrix, (genes, cells) = _convert_r_matrix(read_rds(path))
        return (
            sparse.csr_matrix(matrix.T, dtype=np.float32),
            _build_frame(cells),
            _build_frame(genes),
        )
    except MemoryError:
        raise
    except Exception as error:  # rdata's errors have no common class.
        raise InputError(
            f"Expected a matrix of genes by cells, with their names, in {path}; reading it failed "
            f"({error}). {R_EXPORT_ADVICE}"
        ) from error


def _convert_r_matrix(value: Any) -> tuple[Any, Any]:
    """Return the values and the dimnames of a data.frame, a matrix or a Matrix object."""
    if isinstance(value, pd.DataFrame):
        return value.to_numpy(np.float32), (value.index, value.columns)
    if hasattr(value, "coords"):
        return value.to_numpy(), [value.coords[axis].to_numpy() for axis in value.dims]
    if not hasattr(value, "Dimnames"):
        raise TypeError("it is another kind of R object")
    names = list(value.Dimnames.values()) if isinstance(value.Dimnames, dict) else value.Dimnames
    if not hasattr(value, "p"):
        return sparse.coo_matrix((value.x, (value.i, value.j)), tuple(value.Dim)), names
    matrix = sparse.csc_matrix((value.x, value.i, value.p), tuple(value.Dim))
    matrix.check_format()
    return matrix, names


def _read_annotations(
    matrix_path: Path, path: PathLike | None, axis: str, row_count: int
) -> pd.DataFrame:
    """Read the table of "genes" or "cells". It has a header if it has one row too many."""
    if path is None:
        prefix = _MATRIX_FILE_SUFFIX.sub("", matrix_path.name.partition(".")[0])
        prefixes = (prefix, f"{prefix}_", f"{prefix}.", "")
        names = [start + name for start in prefixes for name in _ANNOTATION_FILES[axis]]
        path = find_file(matrix_path.parent, names)
    if path is None:
        return _build_frame(range(row_count))
    table = pd.DataFrame(read_fields(path), dtype=object).fillna("")
    if len(table) == row_count + 1:
        table = table[1:].set_axis(table.iloc[0].tolist(), axis=1)
    elif len(table) == row_count:
        table = table.iloc[:, : 2 if axis == "genes" else 1].rename(columns={1: "gene_name"})
    else:
        raise InputError(
            f"Expected {row_count} {axis} in {path}, as in {matrix_path}, whose rows must be "
            f"genes; it has {len(table)} rows."
        )
    return table.iloc[:, 1:].set_axis(_build_frame(table.iloc[:, 0]).index)


def _build_frame(names: Iterable[object]) -> pd.DataFrame:
    return pd.DataFrame(index=pd.Index([str(name) for name in names], dtype=object))


def _align_names(
    names: pd.Index, other_names: pd.Index, axis: str, path: Path, other_path: Path
) -> np.ndarray | slice:
    """Return the indexer that reorders `other_names` into `names`."""
    if names.equals(other_names):
        return slice(None)
    expected = f"Expected the same {axis} in {path} and {other_path}"
    if len(unmatched := names.symmetric_difference(other_names)):
        raise InputError(
            f"{expected}; {len(unmatched)} are in only one, such as {format_values(unmatched, 3)}."
        )
    for index in (names, other_names):
        if index.has_duplicates:
            repeated = format_values(index[index.duplicated()], 3)
            raise InputError(f"{expected}, in the same order, since {repeated} is repeated.")
    return other_names.get_indexer(names)
