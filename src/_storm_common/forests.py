"""Forests stored as one array: each node's parent index, and -1 for each root."""

from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)


def compute_reachability(adjacency: ArrayT) -> ArrayT:
    """Mark in row i the nodes that zero or more edges of a boolean `adjacency` lead to from i."""
    reachable = adjacency | np.eye(len(adjacency), dtype=bool)
    for _ in range(len(adjacency).bit_length()):
        reachable = reachable @ reachable
    return reachable


def build_ancestor_matrix(parent: ArrayT) -> ArrayT:
    """Mark in row i node i and all its ancestors.

    The nodes may come in any order. `parent` may be a NumPy array, a JAX array or a tracer, and
    the result is of the same kind.
    """
    return compute_reachability(parent[:, None] == np.arange(len(parent)))


def compute_depths(parent: Int[np.ndarray, " nodes"]) -> Int[np.ndarray, " nodes"]:
    """Count the strict ancestors of each node."""
    return build_ancestor_matrix(parent).sum(axis=1) - 1


def find_node_roots(parent: Int[np.ndarray, " nodes"]) -> Int[np.ndarray, " nodes"]:
    """Return the index of the root of each node's tree."""
    return (build_ancestor_matrix(parent) & (parent < 0)).argmax(axis=1)
