"""Write h5ad files and Zarr stores, whole or in blocks, that anndata 0.10 can read as well."""

import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from _storm_common.annotations import load_frame
from _storm_common.errors import InputError
from _storm_common.paths import PathLike, stage_file

_ELEMENTS = ("X", "obsm", "varm", "obsp", "varp", "layers", "uns")
_CHUNK_ENTRY_COUNT = 1 << 17


def write(adata: ad.AnnData, path: PathLike) -> None:
    """Write an h5ad file that older versions of anndata can open too.

    Use it instead of `adata.write_h5ad` to pass results to a tool in another environment.

    Parameters
    ----------
    adata
        It is not changed. In the file, a "/" in a name becomes "_", and entries of `uns` that are
        None are omitted.
    path
        The file. It appears, or replaces an earlier one, only once it is complete.
    """
    with _stage_h5ad(Path(path).expanduser()) as file:
        write_elements(file, adata)


@contextmanager
def stage_store(path: Path) -> Iterator[Any]:
    """Yield the root of a new Zarr store or h5ad file, which appears at `path` once complete."""
    if path.suffix != ".zarr":
        with _stage_h5ad(path) as file:
            yield file
        return
    import zarr

    with stage_file(path) as staged_path:
        yield zarr.open_group(staged_path, mode="w", zarr_format=2)
        zarr.consolidate_metadata(staged_path)


def validate_new_store(path: PathLike, option: str) -> Path:
    """Check, before any work, that `stage_store` can create `path`."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in (".h5ad", ".zarr"):
        raise InputError(f"Expected {option} to be a path ending in .h5ad or .zarr; got {path!r}.")
    path = Path(path).expanduser()
    if os.path.lexists(path) or not path.parent.is_dir():
        raise InputError(
            f"Expected {option} to be a new name in an existing directory; got {str(path)!r}."
        )
    return path


def write_elements(store: Any, adata: ad.AnnData) -> None:
    """Write all parts of `adata` to the root of an empty store."""
    elements = {name: getattr(adata, name) for name in _ELEMENTS}
    elements |= {"obs": load_frame(adata.obs), "var": load_frame(adata.var)}
    if adata.raw is not None:
        elements["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": adata.raw.varm}
    for name, element in _convert_element(elements).items():
        try:
            ad.io.write_elem(store, name, element)
        except Exception as error:  # anndata's errors have no public class.
            raise InputError(f"An h5ad file cannot store this {name}: {error}") from error
    store.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
    if "raw" in store:
        store["raw"].attrs["encoding-type"] = "raw"


def write_sparse_blocks(group: Any, name: str, blocks: Iterable[Any]) -> Any:
    """Write the concatenation of CSR `blocks` of rows, and return it as a matrix on disk."""
    options = {"indptr_dtype": np.int64, "chunks": (_CHUNK_ENTRY_COUNT,)}
    for index, block in enumerate(map(sparse.csr_matrix, blocks)):
        if index == 0:
            ad.io.write_elem(group, name, block, dataset_kwargs=options)
        else:
            ad.io.sparse_dataset(group[name]).append(block)
    return ad.io.sparse_dataset(group[name])


def write_dense_blocks(
    group: Any, blocks: Iterable[Mapping[str, np.ndarray]], row_count: int
) -> dict[str, Any]:
    """Write one array for each name in `blocks` of consecutive rows, and return those on disk."""
    arrays: dict[str, Any] = {}
    start = 0
    for block in blocks:
        for name, values in block.items():
            if name not in arrays:
                options = {"shape": (row_count, values.shape[1]), "dtype": np.float32}
                if isinstance(group, h5py.Group):
                    arrays[name] = group.create_dataset(name, **options)
                else:
                    arrays[name] = group.create_array(name, chunks=values.shape, **options)
                arrays[name].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
            arrays[name][start : start + len(values)] = values
        start += len(values)
    return arrays


@contextmanager
def _stage_h5ad(path: Path) -> Iterator[h5py.File]:
    with (
        stage_file(path) as staged_path,
        _DeferredErrorFile(staged_path, "w+") as target,
        h5py.File(target, "w") as file,
    ):
        yield file


def convert_strings_to_objects(table: pd.DataFrame) -> pd.DataFrame:
    """Replace pandas' string types, whose encoding anndata 0.10 cannot read."""
    table = table.set_axis(_convert_index(table.index))
    for index, (_, column) in enumerate(table.items()):
        if isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
            table.isetitem(index, _convert_column(column))
    return table


def _convert_element(element: Any) -> Any:
    if isinstance(element, pd.DataFrame):
        return _convert_table(element)
    if isinstance(element, Mapping):
        entries: dict[str, Any] = {}
        for name, value in element.items():
            if name is not None and value is not None:  # The layer None is X.
                entries[_sanitize_name(name, entries)] = _convert_element(value)
        return entries
    if isinstance(element, pd.Categorical | pd.arrays.StringArray | pd.arrays.ArrowStringArray):
        return _convert_column(pd.Series(element)).values
    return element


def _convert_table(table: pd.DataFrame) -> pd.DataFrame:
    columns: dict[str, pd.Series] = {}
    for name, column in table.reset_index(drop=True).items():
        columns[_sanitize_name(name, columns)] = _convert_column(column)
    index = _convert_index(table.index)
    if index.name is not None and index.name != _sanitize_name(index.name, columns):
        index = index.rename(None)
    return pd.DataFrame(columns, pd.RangeIndex(len(index))).set_axis(index)


def _convert_column(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = _convert_index(column.cat.categories)
        values = pd.Categorical.from_codes(column.cat.codes, categories, column.cat.ordered)
        return pd.Series(values, column.index)
    if column.dtype.kind in "biuc":
        return column
    if column.dtype.kind == "f":
        return column.astype(getattr(column.dtype, "numpy_dtype", column.dtype))
    text = column.astype(object).map(str, na_action="ignore").astype(object)
    if text.is_unique and text.notna().all():
        return text
    return _convert_column(text.astype("category"))  # Only a categorical stores missing text.


def _convert_index(index: pd.Index) -> pd.Index:
    if index.dtype.kind in "biuf":
        return index
    return pd.Index([str(label) for label in index], dtype=object, name=index.name)


def _sanitize_name(name: object, existing_names: Collection[str]) -> str:
    """Return a name that HDF5 and anndata allow, and that is not among `existing_names`."""
    sanitized = str(name).replace("/", "_")
    while sanitized in existing_names or sanitized in ("", ".", "_index"):
        sanitized += "_"
    return sanitized


class _DeferredErrorFile(io.FileIO):
    """Raises a write error only on closing.

    If HDF5 sees a full disk, it crashes the process. `write_h5ad` accepts only a path, so it
    cannot be protected in this way.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.error:
            raise self.error
