"""Read an AnnData from h5ad or Zarr, in memory or with its matrices left on disk."""

import warnings
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd

from _storm_common.annotations import allow_duplicate_names
from _storm_common.errors import InputError
from _storm_common.paths import PathLike, validate_path

_ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")
_ZARR_METADATA_FILES = (".zgroup", "zarr.json")


def is_anndata_file(path: PathLike) -> bool:
    path = validate_path(path)
    is_zarr_store = any((path / name).exists() for name in _ZARR_METADATA_FILES)
    return is_zarr_store or path.suffix.lower() in {".h5ad", ".h5", ".zarr"}


def read_anndata(path: PathLike, lazy: bool = False) -> ad.AnnData:
    path = validate_path(path)
    try:
        with allow_duplicate_names():
            warnings.simplefilter("ignore", ad.OldFormatWarning)
            warnings.filterwarnings("ignore", "Moving element from")  # Graphs in old files.
            if lazy:
                adata = _read_lazy_anndata(path)
            else:
                adata = ad.read_zarr(path) if path.is_dir() else ad.read_h5ad(path)
            if not path.is_dir():
                _decode_seuratdisk_factors(adata, path)
    except MemoryError:
        raise
    except Exception as error:  # anndata's errors have no public class.
        is_newer_format = "No read method registered" in str(error)
        advice = " A newer anndata wrote it: pip install --upgrade anndata"
        raise InputError(
            f"Expected an AnnData in {path}, but reading failed: {error}"
            f"{advice if is_newer_format else ''}"
        ) from error
    return adata


def _read_lazy_anndata(path: Path) -> ad.AnnData:
    import zarr

    store = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, "r")
    return ad.AnnData(
        X=_open_matrix(store["X"]) if "X" in store else None,
        layers={name: _open_matrix(store["layers"][name]) for name in store.get("layers", ())},
        **{name: ad.io.read_elem(store[name]) for name in _ANNOTATIONS if name in store},
    )


def _open_matrix(element: Any) -> Any:
    return element if hasattr(element, "shape") else ad.io.sparse_dataset(element)


def _decode_seuratdisk_factors(adata: ad.AnnData, path: Path) -> None:
    """SeuratDisk does not link a factor's codes to its levels, so anndata reads them as numbers."""
    with h5py.File(path, "r") as file:
        for axis, frame in (("obs", adata.obs), ("var", adata.var)):
            for name, dataset in file.get(f"{axis}/__categories", {}).items():
                if name not in frame or isinstance(frame[name].dtype, pd.CategoricalDtype):
                    continue
                levels = dataset.asstr()[:] if dataset.dtype.kind in "OS" else dataset[:]
                codes = frame[name].to_numpy()
                is_valid = (codes >= 0) & (codes < len(levels))  # R's NA is an extreme integer.
                codes = np.where(is_valid, codes, -1).astype(int)
                frame[name] = pd.Categorical.from_codes(codes, levels)
