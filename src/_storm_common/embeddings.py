"""Access to the embeddings in `obsm`, and to the two columns of each that figures show."""

import anndata as ad
import numpy as np
from jaxtyping import Float

from _storm_common.errors import InputError, format_values

_AXIS_NAMES = {"pca": "PC", "diffmap": "DC"}


def get_basis_name(basis: str) -> str:
    return basis.removeprefix("X_")


def get_coordinates(adata: ad.AnnData, basis: str) -> Float[np.ndarray, "cells dims"]:
    """Return `obsm["X_<basis>"]` if it exists, and otherwise `obsm[basis]`."""
    key = f"X_{basis}" if f"X_{basis}" in adata.obsm else basis
    if key not in adata.obsm:
        raise InputError(
            f"Expected an embedding 'X_{get_basis_name(basis)}' in obsm; it has "
            f"{format_values(adata.obsm)}. Compute it first, for example with scanpy, or pass "
            "another basis=."
        )
    coordinates = np.asarray(adata.obsm[key], dtype=float)
    if coordinates.ndim != 2 or not np.isfinite(coordinates).all():
        raise InputError(f"Expected finite coordinates for every cell in obsm[{key!r}].")
    return coordinates


def get_plot_coordinates(adata: ad.AnnData, basis: str) -> Float[np.ndarray, "cells 2"]:
    coordinates = get_coordinates(adata, basis)[:, get_plot_columns(basis)]
    if coordinates.shape[1] < 2:
        raise InputError(
            f"Expected two or more dimensions in basis={basis!r}; it has {coordinates.shape[1]}."
        )
    return coordinates


def get_plot_columns(basis: str) -> slice:
    """Skip the first column of a diffusion map, its stationary vector, as scanpy and scVelo do."""
    return slice(1, 3) if get_basis_name(basis) == "diffmap" else slice(0, 2)


def get_axis_name(basis: str) -> str:
    name = get_basis_name(basis)
    return _AXIS_NAMES.get(name, name.upper())
