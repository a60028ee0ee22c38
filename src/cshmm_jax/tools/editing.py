"""Change a fitted tree by hand, and fit it again."""

import anndata as ad
import numpy as np
from jaxtyping import Int

from _storm_common.errors import InputError
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.tree import Trajectory, find_children
from cshmm_jax.tools import record
from cshmm_jax.tools.fitting import fit_and_write
from cshmm_jax.tools.inputs import read_stored_inputs


def prune(
    adata: ad.AnnData, path: int, *, key: str = "cshmm", key_added: str | None = None
) -> None:
    """Remove a path and all below it, and fit again. Its cells go where they then fit best.

    Parameters
    ----------
    adata
        Fitted data. The fit's genes, targets and options are used again, with the search off.
        If it had `hold_labels=True`, all cells outside the branch keep their paths.
    path
        The first path of the branch.
    key, key_added
        The fit, and where the result goes; by default it replaces the fit.

    Returns
    -------
    Nothing. It writes what `fit` writes. The remaining paths are renumbered in their order.
    """
    trajectory = record.read_trajectory(adata, key)
    record.require_path(path, trajectory.parent)
    if np.array_equal(find_children(trajectory.parent, -1), [path]):
        raise InputError(f"Expected a branch to prune; path {path} is the root of the only tree.")
    remaining = np.flatnonzero(~build_ancestor_matrix(trajectory.parent)[:, path])
    _refit_paths(adata, trajectory, remaining, key, key_added or key)


def merge(
    adata: ad.AnnData, path: int, into: int, *, key: str = "cshmm", key_added: str | None = None
) -> None:
    """Give a path's cells and children to another path, and fit again.

    Parameters
    ----------
    adata
        Fitted data. The fit's genes, targets and options are used again, with the search off.
        If it had `hold_labels=True`, all other cells keep their paths.
    path, into
        The path that disappears, and the one that takes it in: often its parent or a sibling.
    key, key_added
        The fit, and where the result goes; by default it replaces the fit.

    Returns
    -------
    Nothing. It writes what `fit` writes. The remaining paths are renumbered in their order.
    """
    parent, cell_path, t = record.read_trajectory(adata, key)
    record.require_path(path, parent)
    record.require_path(into, parent)
    if build_ancestor_matrix(parent)[into, path]:
        raise InputError(
            f"Expected into to be another path, and not one below path {path}; got {into}. "
            "To join a path with its child, merge the child into it."
        )
    merged = Trajectory(
        np.where(parent == path, into, parent), np.where(cell_path == path, into, cell_path), t
    )
    _refit_paths(adata, merged, np.delete(np.arange(len(parent)), path), key, key_added or key)


def _refit_paths(
    adata: ad.AnnData,
    trajectory: Trajectory,
    paths: Int[np.ndarray, " remaining"],
    key: str,
    key_added: str,
) -> None:
    record.require_free_key(adata, key_added)
    fit = record.read_record(adata, key)
    config = fit.config._replace(search=False, n_clusters=(), terminal="")
    inputs, columns = read_stored_inputs(adata, key, config)
    path_names = () if fit.path_names is None else fit.path_names[paths]
    # The earlier pseudotime orients a tree of which only one path remains.
    init = trajectory.select_paths(paths)._replace(t=record.read_trajectory(adata, key).pseudotime)
    fit_and_write(adata, key_added, inputs, columns, fit.targets, config, init, path_names)
