"""One pass over the matrix: each gene's mean and variance, and what kind of values it holds."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.blocks import sum_blocks
from _storm_common.matrices import Block, Matrix, get_stored_values, replace_stored_values
from cshmm_jax.arrays import Array

MAX_LOG_EXPRESSION = 40.0


class GeneSummary(NamedTuple):
    """Sums over cells, then the number of matrix entries of each kind."""

    n_cells: int
    total: Float[np.ndarray, " genes"]
    squares: Float[np.ndarray, " genes"]
    nonzero: int
    negative: int
    fractional: int
    large: int

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> Self:
        return sum_blocks(cls.from_block, matrix, description="Measuring genes")

    @classmethod
    def from_block(cls, block: Block) -> Self:
        values = np.asarray(get_stored_values(block), dtype=float)
        with np.errstate(invalid="ignore", over="ignore"):  # Callers report non-finite sums.
            total, squares = (
                replace_stored_values(block, x).sum(axis=0) for x in (values, values**2)
            )
        kinds = (values != 0, values < 0, values != np.rint(values), values > MAX_LOG_EXPRESSION)
        counts = (int(np.count_nonzero(kind)) for kind in kinds)
        return cls(block.shape[0], np.ravel(total), np.ravel(squares), *counts)

    @property
    def mean(self) -> Float[np.ndarray, " genes"]:
        return self.total / self.n_cells

    @property
    def variance(self) -> Float[np.ndarray, " genes"]:
        """Exactly 0 for a gene that varies only by rounding."""
        variance = self.squares / self.n_cells - self.mean**2
        return np.where(variance > 1e-10 * self.mean**2, variance, 0)


def rank_variable_genes(
    variance: Float[np.ndarray, " genes"],
    names: np.ndarray,
    allowed: Bool[np.ndarray, " genes"] | bool = True,
) -> Int[np.ndarray, " varying"]:
    """Sort the varying `allowed` genes by descending variance; `names` break ties."""
    order = np.lexsort((names, -variance.astype(np.float32)))
    return order[(allowed & (variance > 0))[order]]


class GeneScale(NamedTuple):
    """Each gene's mean and variance over the cells, which set the penalty and the floor.

    Attributes
    ----------
    floor
        The minimum sigma. Without it, genes that are nearly always zero would dominate.
    strength
        A factor on the lasso's penalty.
    """

    n_cells: float | Float[Array, ""]
    centre: Float[Array, " genes"]
    variance: Float[Array, " genes"]
    floor: float | Float[Array, ""]
    strength: float | Float[Array, ""]

    @classmethod
    def from_summary(
        cls, summary: GeneSummary, columns: Int[np.ndarray, " genes"], strength: float
    ) -> Self:
        """Select the genes in `columns`. The floor is their median standard deviation."""
        variance = summary.variance[columns].astype(np.float32)
        return cls(
            n_cells=float(summary.n_cells),
            centre=summary.mean[columns].astype(np.float32),
            variance=variance,
            floor=float(np.median(np.sqrt(variance))),
            strength=strength,
        )

    def compute_penalty(self, discount: Float[Array, "paths genes"]) -> Float[Array, "paths genes"]:
        """Compute lambda / (1 + alpha), which is about one standard error of a change."""
        per_gene = (self.n_cells / (12 * len(discount) * self.variance)) ** 0.5
        return self.strength * per_gene / (1 + discount)
