"""What a fit reads of each cell besides its expression: covariates, an embedding and the root."""

from collections.abc import Sequence
from typing import TypeAlias

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.annotations import get_obs_column, read_group_labels
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import to_dense

CellMask: TypeAlias = str | Sequence[bool] | np.ndarray | pd.Series
_MAX_LEVEL_COUNT = 300


def validate_name(name: str | None, option: str) -> str:
    """Validate an option that names a column or an entry. None becomes "", as in `Config`."""
    if name is not None and not isinstance(name, str):
        raise InputError(f"Expected {option} to be a name; got a {type(name).__name__}.")
    return name or ""


def read_covariates(adata: ad.AnnData, batch: str, covariates: Sequence[str]) -> pd.DataFrame:
    """Read each numeric column, and an indicator named "column=value" for each category."""
    columns: dict[str, np.ndarray] = {}
    for name in covariates:
        values = read_complete_column(adata, name, "covariates")
        if pd.api.types.is_numeric_dtype(values):
            columns[name] = values.to_numpy(dtype=float)
        else:
            columns |= _encode_groups(adata, name, "covariates")
    if batch:
        columns |= _encode_groups(adata, batch, "batch")
    return pd.DataFrame(columns, index=adata.obs_names)


def read_complete_column(adata: ad.AnnData, name: str, option: str) -> pd.Series:
    values = get_obs_column(adata, name, option)
    _require_complete(int((values.isna() | values.isin([np.inf, -np.inf])).sum()), name, option)
    return values


def read_complete_labels(adata: ad.AnnData, name: str, option: str) -> pd.Categorical:
    labels = read_group_labels(adata, name, option)
    _require_complete(int(labels.isna().sum()), name, option)
    return labels


def _require_complete(missing_count: int, name: str, option: str) -> None:
    if missing_count:
        raise InputError(
            f"Expected {option} to have a value for every cell; {missing_count} values of "
            f"obs[{name!r}] are missing or infinite. Fill them in, or drop those cells."
        )


def read_embedding(adata: ad.AnnData, key: str) -> Float[np.ndarray, "cells dimensions"]:
    if key not in adata.obsm:
        raise InputError(
            f"Expected use_rep to name an entry of obsm; got {key!r}. "
            f"The entries are {format_values(adata.obsm, 20)}."
        )
    try:
        points = to_dense(adata.obsm[key], float).reshape(adata.n_obs, -1)
    except (TypeError, ValueError):
        raise InputError(f"Expected numbers in obsm[{key!r}].") from None
    if not np.isfinite(points).all() or not np.ptp(points, axis=0).any():
        raise InputError(f"Expected obsm[{key!r}] to be finite, and to differ between cells.")
    return points


def read_root_mask(adata: ad.AnnData, root: CellMask) -> Bool[np.ndarray, " cells"]:
    """Read a mask of cells, or the `obs` column that holds one."""
    mask = get_obs_column(adata, root, "root") if isinstance(root, str) else root
    values = align_to_cells(mask, adata.obs_names, "root")
    if pd.api.types.infer_dtype(values, skipna=False) != "boolean":
        raise InputError(
            "Expected root to be True or False for every cell, such as "
            f"adata.obs['cell_type'] == 'stem'; it holds {format_values(pd.unique(values), 4)}."
        )
    if values.all() or not values.any():
        raise InputError(f"Expected root to mark some cells, not all; it marks {values.sum()}.")
    return values.astype(bool)


def align_to_cells(
    values: Sequence | np.ndarray | pd.Series, cells: pd.Index, option: str
) -> np.ndarray:
    """Align a Series by cell name, with NaN for missing cells, and other values by index."""
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex):
        if not values.index.equals(cells):
            if not values.index.is_unique:
                repeated = format_values(values.index[values.index.duplicated()])
                raise InputError(f"Expected each cell once in {option}; {repeated} are repeated.")
            if not cells.isin(values.index).any():
                raise InputError(
                    f"{option} has cells such as {format_values(values.index, 3)}, but none of the "
                    f"data's, such as {format_values(cells, 3)}."
                )
            values = values.astype(object).reindex(cells)
    elif np.shape(values) != cells.shape:
        raise InputError(
            f"Expected {option} to have a value for each of {len(cells)} cells; "
            f"got {np.size(values)}."
        )
    return np.asarray(values, dtype=object)


def _encode_groups(adata: ad.AnnData, name: str, option: str) -> dict[str, np.ndarray]:
    values = read_complete_labels(adata, name, option)
    codes, levels = pd.factorize(np.asarray(values.astype(str), dtype=object), sort=True)
    if len(levels) > min(_MAX_LEVEL_COUNT, max(2, len(values) // 2)):
        raise InputError(
            f"Expected obs[{name!r}] to put the cells in a few groups; it has {len(levels)} "
            "different values. A measurement belongs in covariates, as a column of numbers."
        )
    return {f"{name}={level}": (codes == code).astype(float) for code, level in enumerate(levels)}


def merge_times(rank: Int[np.ndarray, " cells"], max_count: int) -> Int[np.ndarray, " cells"]:
    """Merge adjacent times into groups of similar size, if there are more than `max_count`."""
    sizes = np.bincount(rank)
    if len(sizes) <= max_count:
        return rank
    group = (np.cumsum(sizes) - sizes) * max_count // len(rank)
    return np.unique(group, return_inverse=True)[1][rank]
