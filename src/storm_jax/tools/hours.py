"""Read the tables and curves that a fit with `time=` or `trajectory=` stored."""

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float

from _storm_common.errors import InputError
from storm_jax.tools.record import read_fit


def path_hours(adata: ad.AnnData, *, key: str = "storm") -> pd.DataFrame:
    """How long each path of a trajectory takes.

    Parameters
    ----------
    adata
        After `fit` with `trajectory=`.
    key
        The fit to use.

    Returns
    -------
    A row per path: its `parent`, the hours at which it starts (`start`), and its length in `hours`,
    with a 95% interval from `hours_low` to `hours_high`. An interval from 0 to infinity means that
    expression is constant on part of the path, so that its hours cannot be measured. A root has
    the parent -1, and each tree of a forest starts at 0 h.
    """
    return get_stored_table(adata, key, "paths").rename_axis("path")


def get_stored_table(adata: ad.AnnData, key: str, name: str) -> pd.DataFrame:
    record = read_fit(adata, key)
    if record.trajectory is None:
        raise InputError(
            f"Expected a fit with hours in uns[{key!r}]; its method is {record.method!r}. "
            "Run storm.tl.fit with trajectory=."
        )
    return pd.DataFrame(dict(getattr(record.trajectory, name)))


def get_fitted_curve(adata: ad.AnnData, key: str, name: str) -> Float[np.ndarray, "genes knots"]:
    if f"{key}_{name}" not in adata.varm:
        raise InputError(f"Expected the fit's varm['{key}_{name}']. Run storm.tl.fit again.")
    return np.asarray(adata.varm[f"{key}_{name}"])
