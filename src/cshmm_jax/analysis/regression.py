"""Ridge regression of many genes on one design, with F tests that allow for sparse counts."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import linalg

from _storm_common.blocks import map_in_threads, pad_axis, round_up_size
from _storm_common.compiling import jit_full_precision
from _storm_common.matrices import Block, to_dense
from cshmm_jax.analysis.cross_fitting import CellSample

Contrast: TypeAlias = Float[np.ndarray, "_combinations _terms"]
"""Linear combinations of the coefficients, all of which are 0 under the null hypothesis."""

GENE_BATCH_SIZE = 256
_RESIDUAL_RIDGE = 1e-6  # Keeps collinear covariates solvable.
_MIN_TOTAL_LEVERAGE = 0.01  # Below this, a contrast is confounded with the covariates.
_SHIFT_ITERATIONS = 20
_SHIFT_RIDGE = 0.01  # As a fraction of the information of all genes.
_SMOOTHING_FACTORS = np.geomspace(1, 1e4, 9)


class FTest(NamedTuple):
    """One test of each gene. Both values are NaN where the data allow no test."""

    statistic: Float[np.ndarray, " genes"]
    p_value: Float[np.ndarray, " genes"]


class RegressionFit(NamedTuple):
    coefficients: Float[np.ndarray, "terms genes"]
    variance: Float[np.ndarray, " genes"]
    tests: list[FTest]


class Regression(NamedTuple):
    """A design for some cells of a sample. Its first term is the intercept.

    Attributes
    ----------
    is_increment
        The spline terms, whose penalty equals the information of one cell.
    """

    cells: Int[np.ndarray, " cells"]
    design: Float[np.ndarray, "cells terms"]
    is_increment: Bool[np.ndarray, " terms"]

    @property
    def precision(self) -> Float[np.ndarray, "terms terms"]:
        return self.design.T @ self.design + np.diag(self.is_increment + _RESIDUAL_RIDGE)

    def fit_genes(
        self, sample: CellSample, genes: Int[np.ndarray, " genes"], contrasts: Sequence[Contrast]
    ) -> RegressionFit:
        """Fit some genes of `sample`, and test each of `contrasts`."""
        covariance = np.linalg.inv(self.precision)
        projector = covariance @ self.design.T
        # The variance of each cell's residual, as a fraction of the variance of its noise.
        leverage = (self.design * projector.T).sum(axis=1)
        fitted_variance = (self.design @ (projector @ projector.T) * self.design).sum(axis=1)
        residual_fraction = np.maximum(1 - 2 * leverage + fitted_variance, 1e-3)

        whitened = [_whiten_contrast(contrast, covariance) for contrast in contrasts]
        influences = [contrast @ projector for contrast in whitened]
        weights = [np.full(len(self.cells), 1 / len(self.cells))]
        weights += [(influence**2).sum(axis=0) for influence in influences]
        coefficients, squares, fourth_powers = self._compute_moments(
            sample.expression, genes, projector, np.array(weights) / residual_fraction
        )
        # The derivative of log(1 + counts) with respect to the log of a factor on the counts.
        sensitivity = 1 - sample.log_base ** -(self.design.mean(axis=0) @ coefficients).clip(0)
        tests = [
            _run_f_test(
                contrast @ coefficients, influence, squares[row], fourth_powers[row], sensitivity
            )
            for row, (contrast, influence) in enumerate(zip(whitened, influences, strict=True), 1)
        ]
        return RegressionFit(coefficients, squares[0], tests)

    def smooth_coefficients(self, fit: RegressionFit) -> Float[np.ndarray, "terms genes"]:
        """Give each gene the penalty with the highest marginal likelihood, for display."""
        precision = self.precision
        penalty_fraction, axes = linalg.eigh(np.diag(1.0 * self.is_increment), precision)
        rotated = axes.T @ precision @ fit.coefficients
        shrinkage = 1 / (1 + np.outer(_SMOOTHING_FACTORS - 1, penalty_fraction.clip(0)))
        complexity = -np.log(shrinkage).sum(axis=1)
        complexity -= self.is_increment.sum() * np.log(_SMOOTHING_FACTORS)
        explained = shrinkage @ rotated**2 / np.maximum(fit.variance, 1e-12)
        best = (explained - complexity[:, None]).argmax(axis=0)
        return axes @ (shrinkage[best].T * rotated)

    def _compute_moments(
        self,
        expression: Block,
        genes: Int[np.ndarray, " genes"],
        projector: Float[np.ndarray, "terms cells"],
        weights: Float[np.ndarray, "weightings cells"],
    ) -> list[np.ndarray]:
        cell_count, term_count = self.design.shape
        padded_cells, padded_terms = round_up_size(cell_count, 256), round_up_size(term_count, 32)
        operators = [
            to_dense(pad_axis(pad_axis(array, row_count), padded_cells, axis=1))
            for array, row_count in (
                (self.design.T, padded_terms),
                (projector, padded_terms),
                (weights, round_up_size(len(weights), 4)),
            )
        ]

        def fit_batch(start: int) -> list[np.ndarray]:
            values = to_dense(expression[genes[start : start + GENE_BATCH_SIZE]])
            values = values.take(self.cells, axis=1)
            batch = np.zeros((GENE_BATCH_SIZE, padded_cells), dtype=np.float32)
            batch[: len(values), :cell_count] = values - values[:, :1]  # Exactly 0 if constant.
            moments = [np.array(array, float) for array in _fit_batch(batch, *operators)]
            moments = [array[: len(values)].T for array in moments]
            moments[0][0] += values[:, 0]
            return moments

        batches = map_in_threads(fit_batch, range(0, len(genes), GENE_BATCH_SIZE), "Fitting curves")
        coefficients, *powers = (np.hstack(arrays) for arrays in zip(*batches, strict=True))
        return [coefficients[:term_count], *powers]


@jit_full_precision
def _fit_batch(
    expression: Float[Array, "genes cells"],
    design: Float[Array, "terms cells"],
    projector: Float[Array, "terms cells"],
    weights: Float[Array, "weightings cells"],
) -> tuple[
    Float[Array, "genes terms"], Float[Array, "genes weightings"], Float[Array, "genes weightings"]
]:
    """Compute the coefficients, and weighted sums of the residuals' second and fourth powers."""
    coefficients = expression @ projector.T
    squares = (expression - coefficients @ design) ** 2
    return coefficients, squares @ weights.T, squares**2 @ weights.T**2


def _whiten_contrast(contrast: Contrast, covariance: Float[np.ndarray, "terms terms"]) -> Contrast:
    variance, axes = np.linalg.eigh(contrast @ covariance @ contrast.T)
    is_distinct = variance > 1e-9
    return (axes[:, is_distinct] / np.sqrt(variance[is_distinct])).T @ contrast


def _run_f_test(
    estimates: Float[np.ndarray, "combinations genes"],
    influence: Float[np.ndarray, "combinations cells"],
    squares: Float[np.ndarray, " genes"],
    fourth_powers: Float[np.ndarray, " genes"],
    sensitivity: Float[np.ndarray, " genes"],
) -> FTest:
    """Compare the estimates with the residuals of the cells that determine them.

    Both degrees of freedom are Satterthwaite's. A gene that is detected in a few cells has few
    degrees of freedom for its variance, so those cells cannot make it significant.
    """
    from scipy.special import fdtrc

    covariance = influence @ influence.T
    if np.trace(covariance) < _MIN_TOTAL_LEVERAGE:
        return FTest(*np.full((2, len(squares)), np.nan))
    squares = np.where(fourth_powers > 0, squares, np.nan)
    z_scores = _remove_composition_shift(
        estimates / np.sqrt(squares), sensitivity / np.sqrt(squares)
    )
    statistic = (z_scores**2).sum(axis=0)
    numerator_freedom = np.trace(covariance) ** 2 / (covariance**2).sum()
    denominator_freedom = 3 * squares**2 / np.maximum(fourth_powers, 1e-300)
    return FTest(statistic, fdtrc(numerator_freedom, denominator_freedom, statistic))


def _remove_composition_shift(
    z_scores: Float[np.ndarray, "combinations genes"], sensitivity: Float[np.ndarray, " genes"]
) -> Float[np.ndarray, "combinations genes"]:
    """Subtract from each gene as much of the shift common to all genes as explains its estimates.

    When some genes rise, normalisation lowers all others. The null hypothesis is therefore that a
    gene is constant relative to the total, or to the typical gene, or to anything in between. The
    shift is the mode that is nearest to 0, which the genes that change do not affect.
    """
    scores, slope = np.nan_to_num(z_scores), np.nan_to_num(sensitivity)
    shift = np.zeros_like(scores)
    for _ in range(_SHIFT_ITERATIONS):
        weight = np.exp(-((scores - shift) ** 2).sum(axis=0) / 2)
        information = (weight + _SHIFT_RIDGE) @ slope**2 + 1e-6
        shift = np.outer(scores @ (weight * slope) / information, slope)
    fraction = (scores * shift).sum(axis=0) / ((shift**2).sum(axis=0) + 1e-12)
    return z_scores - fraction.clip(0, 1) * shift
