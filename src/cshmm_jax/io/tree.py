"""Initial trees: given by path numbers, by cell types and their lineage, or in a file."""

from collections.abc import Hashable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from _storm_common.errors import InputError, format_values
from _storm_common.paths import PathLike
from _storm_common.tables import read_fields
from cshmm_jax.io.cell_columns import align_to_cells
from cshmm_jax.model.tree import Trajectory, find_leaves, is_forest

_MAX_PATHS = 64  # The cost of the search grows with the cube of this.
_MIN_TYPO_RATIO = 0.8


class Tree(NamedTuple):
    """One or more trees with cells on them, for a fit to start from.

    Attributes
    ----------
    parent
        Each path's parent, and -1 for each root. Paths are numbered from 0.
    path
        Each cell's path: a Series indexed by cell name, or an array in the order of the cells.
        Cells that are left out, or have path -1, are placed by the fit.
    names
        Optionally, a name for each path.
    """

    parent: Sequence[int] | np.ndarray
    path: pd.Series | np.ndarray
    names: Sequence[str] = ()

    @classmethod
    def from_labels(
        cls, labels: pd.Series | Sequence[Hashable], edges: Iterable[Sequence[Hashable]]
    ) -> Self:
        """Make a tree with one path for each cell type.

        Parameters
        ----------
        labels
            Each cell's type, such as a column of `obs`. Cells with no type, or with one that is in
            no edge, are placed by the fit.
        edges
            Pairs of a type and one that it becomes. An ancestor may have no cells.

        Returns
        -------
        The tree. The roots come first, and `names` has each path's type.
        """
        if isinstance(labels, str):
            raise InputError(f"Expected labels to be a column, such as adata.obs[{labels!r}].")
        pairs, labels = _parse_edges(edges), pd.Series(labels)
        types = labels.astype(str).where(labels.notna())
        roots = pairs["parent"][~pairs["parent"].isin(pairs["child"])].unique()
        names = pd.Index([*roots, *pairs["child"]])
        parent = np.r_[np.full(len(roots), -1), names.get_indexer(pairs["parent"])]
        _require_consistent_spelling(names, pd.Index(types.dropna().unique()))
        if not is_forest(parent):
            raise InputError("Expected edges with no cycle; some types descend from themselves.")
        path = pd.Series(names.get_indexer(types), labels.index)
        if len(absent := np.setdiff1d(find_leaves(parent), path)):
            raise InputError(
                f"Expected cells of every final type; none has {format_values(names[absent])}. "
                f"The labels are {format_values(types.dropna().unique(), 20)}."
            )
        if len(roots) > 1 and len(absent := np.setdiff1d(range(len(roots)), path)):
            raise InputError(
                f"edges has several types with no parent ({format_values(roots)}), and labels has "
                f"no cells of {format_values(names[absent])}. Check the spelling."
            )
        return cls(parent, path, tuple(names))


def convert_to_trajectory(tree: Tree, cells: pd.Index) -> Trajectory:
    """Check a tree, and align its cells with the data's."""
    if not isinstance(tree, Tree):
        raise InputError(
            f"Expected init to be a Tree, as read_tree returns; got {type(tree).__name__}."
        )
    parent = np.asarray(tree.parent)
    validate_path_count(parent.size, "init")
    if parent.dtype.kind != "i" or not is_forest(parent):
        raise InputError(f"Expected init.parent to be a tree, with -1 for each root; got {parent}.")
    if len(tree.names) not in (0, len(parent)):
        raise InputError(f"Expected {len(parent)} names in init; got {len(tree.names)}.")
    path = pd.Series(align_to_cells(tree.path, cells, "the initial tree"), dtype=object)
    path = path.where(path.notna(), -1)
    if not path.isin(range(-1, len(parent))).all() or (path == -1).all():
        raise InputError(
            f"Expected init.path to hold path numbers from 0 to {len(parent) - 1}; "
            f"got {format_values(path.unique())}."
        )
    return Trajectory(parent, path.to_numpy(dtype=int), np.zeros(len(cells)))


def validate_path_count(n_paths: int, option: str) -> None:
    if n_paths > _MAX_PATHS:
        raise InputError(f"Expected at most {_MAX_PATHS} paths; {option} gives {n_paths}.")


def _parse_edges(edges: Iterable[Sequence[Hashable]]) -> pd.DataFrame:
    rows = np.array(edges if isinstance(edges, pd.DataFrame) else list(edges), dtype=object)
    if rows.ndim != 2 or rows.shape[1] != 2:
        raise InputError("Expected edges to be pairs, such as [('stem', 'neuron'), ...].")
    if isinstance(edges, pd.DataFrame) and {"parent", "child"} == set(edges):
        rows = edges[["parent", "child"]].to_numpy()
    pairs = pd.DataFrame(rows.astype(str), columns=["parent", "child"]).drop_duplicates()
    if len(duplicates := pairs["child"][pairs["child"].duplicated()]):
        raise InputError(
            f"Expected one parent for each type; {format_values(duplicates)} has more."
        )
    return pairs


def _require_consistent_spelling(names: pd.Index, labels: pd.Index) -> None:
    """Refuse a type without cells that resembles another type or a label that no edge names."""
    for name in names.difference(labels):
        same_letters = names[(names.str.casefold() == name.casefold()) & (names != name)]
        matches = [*same_letters] + [
            label
            for label in labels.difference(names)
            if SequenceMatcher(None, name.casefold(), label.casefold()).ratio() >= _MIN_TYPO_RATIO
        ]
        if matches:
            raise InputError(
                f"edges names the type {name!r}, but no cell has that label, "
                f"and {matches[0]!r} is similar. Use one spelling, or rename the type."
            )


def read_tree(path: PathLike) -> Tree:
    """Read an initial tree in the format of the original program.

    Parameters
    ----------
    path
        Two lines of tab-separated items: first "parent child" path numbers, then "cell path".

    Returns
    -------
    The tree, with its paths renumbered from 0 in their order.
    """
    expected = (
        f"Expected {path} to have a line of 'parent child' items, then one of 'cell path' items"
    )
    lines = [[item.rsplit(maxsplit=1) for item in line if item] for line in read_fields(path)]
    if len(lines) != 2:
        raise InputError(f"{expected}; it has {len(lines)} lines.")
    try:
        edges = np.array([(int(parent), int(child)) for parent, child in lines[0]])
        cells = pd.Series([int(p) for _, p in lines[1]], [cell for cell, _ in lines[1]])
    except ValueError as error:
        raise InputError(f"{expected}, separated by tabs; {error}.") from None
    paths = np.unique(edges)
    if not cells.isin(paths).all():
        unknown = format_values(np.setdiff1d(cells, paths))
        raise InputError(f"{path} puts cells on paths that are not in its tree: {unknown}.")
    parent = np.full(len(paths), -1)
    parent[np.searchsorted(paths, edges[:, 1])] = np.searchsorted(paths, edges[:, 0])
    if len(np.unique(edges, axis=0)) != (parent >= 0).sum() or not is_forest(parent):
        raise InputError(f"Expected the first line of {path} to form a tree with no cycle.")
    return Tree(parent, pd.Series(np.searchsorted(paths, cells), cells.index))
