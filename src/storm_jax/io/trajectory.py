"""Read the order of cells from a CSHMM fit in the AnnData, or from any tool's pseudotime."""

from collections.abc import Mapping

import anndata as ad
import numpy as np
from jaxtyping import Float

from _storm_common.annotations import convert_to_floats, get_obs_column
from _storm_common.errors import InputError, format_values
from _storm_common.ordering import read_order
from storm_jax.data.ordering import Ordering


def read_ordering(adata: ad.AnnData, trajectory: str) -> Ordering:
    tree_keys = [
        key for key, entry in adata.uns.items() if isinstance(entry, Mapping) and "parent" in entry
    ]
    if not isinstance(trajectory, str) or trajectory not in [*tree_keys, *adata.obs]:
        raise InputError(
            f"Expected trajectory to be the key of a CSHMM fit ({format_values(tree_keys)} here) "
            f"or a column of obs ({format_values(adata.obs, 20)}); got {trajectory!r}."
        )
    if trajectory in tree_keys:
        return _read_tree(adata, trajectory)
    key = trajectory.rpartition("_")[0]
    if key in tree_keys and trajectory in (f"{key}_t", f"{key}_pseudotime", f"{key}_distance"):
        raise InputError(
            f"Expected the pseudotime of one lineage; obs[{trajectory!r}] superimposes the paths "
            f"of a tree. Use trajectory={key!r}."
        )
    pseudotime = _read_pseudotime(adata, trajectory)
    return Ordering(np.array([-1]), np.where(np.isfinite(pseudotime), 0, -1), pseudotime)


def _read_tree(adata: ad.AnnData, key: str) -> Ordering:
    if adata.uns[key].get("verdict") == "none":
        raise InputError(
            f"Expected an order of the cells in uns[{key!r}]; that fit found no trajectory. "
            "Omit trajectory=."
        )
    parent = np.asarray(adata.uns[key]["parent"], int)
    path = convert_to_floats(get_obs_column(adata, f"{key}_path", "the fit's paths"))
    pseudotime = _read_pseudotime(adata, f"{key}_t")
    if not np.isin(path, np.arange(len(parent))).all():
        raise InputError(
            f"obs['{key}_path'] does not belong to the tree in uns[{key!r}]. Fit the tree again."
        )
    return Ordering(parent, np.where(np.isfinite(pseudotime), path, -1).astype(int), pseudotime)


def _read_pseudotime(adata: ad.AnnData, name: str) -> Float[np.ndarray, " cells"]:
    """Read a column in which the cells of other lineages are missing or infinite."""
    column = get_obs_column(adata, name, "trajectory")
    is_ordered = (column.notna() & ~column.isin([np.inf, -np.inf])).to_numpy()
    values = np.full(len(column), np.nan)
    ordered_cells = column[is_ordered].reset_index(drop=True).rename(str).to_frame(name)
    values[is_ordered] = read_order(ad.AnnData(obs=ordered_cells), name, "trajectory")
    if len(np.unique(values[np.isfinite(values)])) < 2:
        raise InputError(f"Expected an order in obs[{name!r}]; it has fewer than two values.")
    return values
