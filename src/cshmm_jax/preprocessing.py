"""Corrections of expression: its scale, and the effects of batches and other covariates."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import bdtr

from _storm_common.blocks import read_block, stack_blocks, sum_blocks, take_rows
from _storm_common.log_scale import find_normalization
from _storm_common.matrices import Block, Matrix, to_dense
from cshmm_jax.model.genes import GeneSummary
from cshmm_jax.model.parameters import EFFECT_RIDGE

Design = Float[np.ndarray, "cells covariates"]
Groups = Int[np.ndarray, " cells"] | Bool[np.ndarray, " cells"]

DEPTH = "(depth)"
"""The name of the covariate that holds the log of a cell's fraction of detected genes."""

_N_SCALE_CELLS = 100
_MIN_DEPTH_GENES = 200  # In a smaller panel, the number of detected genes reflects the state.
_MIN_ZERO_FRACTION = 0.1
_MIN_RELATIVE_ROOT_SHARE = 0.5
_MIN_WITHIN_GROUP_VARIANCE = 0.02  # As a share of a contrast's total variance.


@dataclass(frozen=True)
class MappedRows:
    """A lazy view of `function(values, rows)`, computed as blocks of `matrix` are read."""

    matrix: Matrix
    function: Callable[[np.ndarray, slice], np.ndarray]

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.function(to_dense(read_block(self.matrix, rows)), rows)


class Normalisation(NamedTuple):
    """The scale of expression, as the values themselves show it.

    Attributes
    ----------
    base, total
        If the values are log(1 + counts), with the counts of every cell scaled to one total, then
        the base of that logarithm and the total. Otherwise the base as stated, and 0.
    """

    base: float
    total: float

    @classmethod
    def from_matrix(cls, matrix: Matrix, summary: GeneSummary, stated_base: float) -> Self:
        if summary.negative:
            return cls(stated_base, 0.0)
        return cls(*find_normalization(take_spaced_rows(matrix, _N_SCALE_CELLS), stated_base))


class Covariates(NamedTuple):
    """The covariates of a fit, and a first estimate of their effects.

    Attributes
    ----------
    scaling
        The `mean` and `scale` by which each column was standardized.
    design
        The standardized columns, projected on their estimable contrasts.
    effect, removed_squares
        The effects within groups, and the sum of squares that each gene loses without them.
    n_confounded
        The number of contrasts that are not estimable.
    """

    scaling: pd.DataFrame
    design: Design
    effect: Float[np.ndarray, "covariates measured"]
    removed_squares: Float[np.ndarray, " measured"]
    n_confounded: int

    @classmethod
    def from_table(
        cls, matrix: Matrix, table: pd.DataFrame, numeric: Collection[str], groups: Groups
    ) -> Self:
        """Center all columns of `table`, scale the `numeric` ones, and regress within `groups`."""
        is_scaled = table.columns.isin(numeric) & (table.std() > 0)
        scaling = pd.DataFrame({"mean": table.mean(), "scale": table.std().where(is_scaled, 1.0)})
        design, n_confounded = select_estimable_contrasts(standardize_table(table, scaling), groups)
        effect, removed_squares = estimate_effects_within_groups(matrix, design, groups)
        return cls(scaling, design, effect, removed_squares, n_confounded)

    @property
    def has_depth(self) -> bool:
        return DEPTH in self.scaling.index

    def add_depth(self, matrix: Matrix, summary: GeneSummary) -> Self:
        """Append the cells' depth, with no effect yet, if the matrix's zeros measure it."""
        zero_fraction = 1 - summary.nonzero / np.prod(matrix.shape)
        if (
            summary.negative
            or matrix.shape[1] < _MIN_DEPTH_GENES
            or zero_fraction < _MIN_ZERO_FRACTION
        ):
            return self
        depth = measure_depth(matrix)
        if not np.ptp(depth):
            return self
        scaling = self.scaling.copy()
        scaling.loc[DEPTH] = depth.mean(), depth.std()
        return self._replace(
            scaling=scaling,
            design=np.column_stack([self.design, (depth - depth.mean()) / depth.std()]),
            effect=np.pad(self.effect, [(0, 1), (0, 0)]),
        )

    def correct_summary(self, summary: GeneSummary) -> GeneSummary:
        """Return the summary that expression would have with `effect` subtracted."""
        return summary._replace(squares=summary.squares - self.removed_squares)

    def correct_embedding(
        self, points: Float[np.ndarray, "cells dimensions"], groups: Groups
    ) -> Float[np.ndarray, "cells dimensions"]:
        """Subtract from `points` the covariates' effects on them."""
        return points - self.design @ estimate_effects_within_groups(points, self.design, groups)[0]


def measure_depth(matrix: Matrix) -> Float[np.ndarray, " cells"]:
    """Compute the log of each cell's fraction of detected genes.

    Cells far below the median are clipped, so that a few empty ones do not determine the effect.
    """
    counts = stack_blocks(_count_detected_genes, matrix, description="Measuring depth")
    return np.log(counts.clip(max(1.0, np.median(counts) / 8)) / matrix.shape[1])


def group_by_root(
    root: Bool[np.ndarray, " cells"], batch: Int[np.ndarray, " cells"]
) -> Int[np.ndarray, " cells"]:
    """Group the cells that may be compared to estimate batch effects, if there are no times.

    A batch that has no root cells, or significantly fewer than another, may be a later stage. Its
    cells are therefore compared only with each other.
    """
    n_roots, sizes = np.bincount(batch, root), np.bincount(batch)
    min_share = _MIN_RELATIVE_ROOT_SHARE * np.max(n_roots / sizes)
    is_later = (n_roots == 0) | (bdtr(n_roots, sizes, min_share) < 0.01)
    return np.where(is_later[batch] & ~root, 2 + batch, root)


def take_spaced_rows(matrix: Matrix, max_rows: int) -> Float[np.ndarray, "cells genes"]:
    """Read at most `max_rows` evenly spaced rows."""
    rows = np.unique(np.linspace(0, matrix.shape[0] - 1, max_rows).astype(int))
    return to_dense(take_rows(matrix, rows), float)


def rescale_counts(matrix: Matrix, base: float, factor: float) -> Matrix:
    """View a matrix of log(1 + counts) as if the counts had been multiplied by `factor`."""
    if factor == 1:
        return matrix
    unit = math.log(base)
    return MappedRows(matrix, lambda x, _: np.log1p(factor * np.expm1(x * unit)) / unit)


def subtract_effects(
    matrix: Matrix, design: Design, effect: Float[np.ndarray, "covariates genes"]
) -> Matrix:
    """View `matrix` with the effects of its cells' covariates subtracted."""
    return MappedRows(matrix, lambda x, rows: x - to_dense(design[rows] @ effect))


def standardize_table(table: pd.DataFrame, scaling: pd.DataFrame) -> Design:
    """Standardize the columns that `scaling` lists. Those that `table` lacks are taken as 0."""
    table = table.reindex(columns=scaling.index, fill_value=0.0)
    return ((table - scaling["mean"]) / scaling["scale"]).to_numpy(dtype=float)


def select_estimable_contrasts(design: Design, groups: Groups) -> tuple[Design, int]:
    """Keep the contrasts of a centered `design` that vary within `groups`, and count the others.

    A batch that is alone at its sampling time is confounded with that time. Removing it would
    remove the trajectory.
    """
    variance, axes = np.linalg.eigh(design.T @ design / len(design))
    whitening = axes[:, variance > 1e-9] / np.sqrt(variance[variance > 1e-9])
    within = _subtract_group_means(design, groups) @ whitening
    within_share, contrasts = np.linalg.eigh(within.T @ within / len(design))
    estimable = np.linalg.qr(whitening @ contrasts[:, within_share > _MIN_WITHIN_GROUP_VARIANCE]).Q
    return design @ estimable @ estimable.T, len(within_share) - estimable.shape[1]


def estimate_effects_within_groups(
    matrix: Matrix, design: Design, groups: Groups
) -> tuple[Float[np.ndarray, "covariates genes"], Float[np.ndarray, " genes"]]:
    """Regress each gene on `design`, with an intercept for each of `groups`.

    Also returns the sum of squares that each gene loses when these effects are subtracted.
    """
    if not design.shape[1]:
        return np.zeros((0, matrix.shape[1])), np.zeros(matrix.shape[1])
    within = _subtract_group_means(design, groups)
    products = sum_blocks(
        _multiply_by_design, matrix, np.hstack([within, design]), description="Measuring covariates"
    )
    within_products, total_products = np.split(products, 2)
    gram = within.T @ within + EFFECT_RIDGE * np.eye(design.shape[1])
    effect = np.linalg.solve(gram, within_products)
    return effect, (effect * (2 * total_products - design.T @ design @ effect)).sum(axis=0)


def _subtract_group_means(design: Design, groups: Groups) -> Design:
    return design - pd.DataFrame(design).groupby(groups).transform("mean").to_numpy(dtype=float)


def _count_detected_genes(block: Block) -> Int[np.ndarray, " cells"]:
    return np.ravel((block > 0).sum(axis=1))


def _multiply_by_design(block: Block, design: Design) -> Float[np.ndarray, "covariates genes"]:
    return design.T @ block
