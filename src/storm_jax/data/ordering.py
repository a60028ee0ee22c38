"""The order that another tool assigned to the cells."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

PathParents: TypeAlias = Int[np.ndarray, " paths"]
"""Each path's parent, and -1 for each root."""


class Ordering(NamedTuple):
    """A forest of paths, and each cell's position on it."""

    parent: PathParents
    path: Int[np.ndarray, " cells"]
    """-1 for a cell that is not on a path."""
    pseudotime: Float[np.ndarray, " cells"]
    """Only its order within a path matters."""

    def select_cells(self, mask: Bool[np.ndarray, " cells"]) -> "Ordering":
        return self._replace(path=np.where(mask, self.path, -1))
