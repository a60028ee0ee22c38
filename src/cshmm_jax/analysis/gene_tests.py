"""Tests of every gene along a route, between two branches, and before a fork.

Each test regresses a gene on splines of pseudotime and on the covariates, with the cell positions
of the gene's fold (see `cross_fitting`).
"""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from _storm_common.blocks import map_in_threads
from _storm_common.errors import InputError
from _storm_common.matrices import to_dense
from cshmm_jax.analysis.cross_fitting import CellSample
from cshmm_jax.analysis.regression import GENE_BATCH_SIZE, Contrast, Regression, RegressionFit
from cshmm_jax.analysis.statistics import compute_rank_correlation
from cshmm_jax.model.splines import SplineBasis, find_crossing
from cshmm_jax.model.tree import Trajectory

logger = logging.getLogger(__name__)

_MIN_CELL_COUNT = 5
_ONSET_FRACTION = 0.2  # Of a gene's largest change.
_QUANTILES = np.linspace(0.02, 0.98, 49)
_END_POINT_COUNT = 5  # Of `_QUANTILES`: the first or the last tenth of the cells.
_BIN_COUNT, _EARLY_BIN_COUNT, _POINTS_PER_BIN = 6, 2, 8
_MIN_Z_SCORE = 3.0
_SHARED_PROGRAMME_LEVEL = 0.01
_ALIGNMENT_ITERATIONS = 10
_MIN_OVERLAP = 0.05  # Of the cells of each branch.
_BASE_AXIS_WEIGHT = 0.05
_MAX_PRIMED_T = 0.8  # Cells nearer to a fork than this may already have passed it.


class CurveModel(NamedTuple):
    """A regression with one curve for each of some groups of cells."""

    regression: Regression
    bases: list[SplineBasis]

    def evaluate(self, group: int, pseudotime: Float[np.ndarray, " points"]) -> Contrast:
        """Give the rows that turn coefficients into one group's curve, at average covariates."""
        terms = _build_curve_terms(self.bases, np.full(len(pseudotime), group), pseudotime)
        return np.pad(terms, ((0, 0), (0, self.regression.design.shape[1] - terms.shape[1])))


def fit_route_curves(
    sample: CellSample, route: Int[np.ndarray, " route"], point_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Test whether each gene varies along a route, and whether its ends differ.

    Returns
    -------
    A row of statistics for each gene, and the curves, with a row for each pseudotime.
    """
    pseudotime = sample.trajectory.pseudotime[np.isin(sample.trajectory.path, route)]
    grid = np.linspace(pseudotime.min(), pseudotime.max(), point_count)
    quantiles = np.quantile(pseudotime, _QUANTILES)
    tables, curve_tables = [], []
    for fold in sample.folds:
        model = _build_curve_model(fold.trajectory, [route], sample.covariates)
        regression, along_route = model.regression, model.evaluate(0, quantiles)
        increments = np.eye(len(regression.is_increment))[regression.is_increment]
        end_contrast = _average_end(along_route) - _average_end(along_route[::-1])
        fit = regression.fit_genes(sample, fold.columns, [increments, end_contrast])
        curves = model.evaluate(0, grid) @ regression.smooth_coefficients(fit)
        statistics = {
            "statistic": fit.tests[0].statistic,
            "p_value": fit.tests[0].p_value,
            "amplitude": np.ptp(curves, axis=0),
            "onset": _find_onsets(grid, curves - curves[0]),
            "peak": grid[curves.argmax(axis=0)],
            "end_difference": (end_contrast @ fit.coefficients)[0],
            "end_p_value": fit.tests[1].p_value,
        }
        tables.append(pd.DataFrame(statistics, index=fold.columns))
        curve_tables.append(pd.DataFrame(curves.T, index=fold.columns, columns=grid))
    return _join_folds(tables), _join_folds(curve_tables).T


def correlate_with_pseudotime(
    sample: CellSample, route: Int[np.ndarray, " route"], effects: Float[np.ndarray, "genes _"]
) -> Float[np.ndarray, " genes"]:
    """Compute each gene's rank correlation with a route's fitted pseudotime, minus `effects`."""
    cells = np.flatnonzero(np.isin(sample.trajectory.path, route))
    pseudotime = sample.trajectory.pseudotime[cells]

    def correlate_batch(start: int) -> np.ndarray:
        genes = slice(start, start + GENE_BATCH_SIZE)
        values = sample.expression[genes][:, cells]
        if effects.any():
            values = to_dense(values) - effects[genes] @ sample.covariates[cells].T
        return compute_rank_correlation(values, pseudotime[None])[:, 0]

    starts = range(0, len(effects), GENE_BATCH_SIZE)
    return np.concatenate(list(map_in_threads(correlate_batch, starts, "Ranking genes")))


def compare_branches(
    sample: CellSample, branches: Sequence[Int[np.ndarray, " _paths"]]
) -> pd.DataFrame:
    """Test whether each gene differs between two sets of paths, at equal maturity."""
    models = [
        _build_curve_model(fold.trajectory, branches, sample.covariates) for fold in sample.folds
    ]
    quantiles = [
        np.quantile(
            sample.trajectory.pseudotime[np.isin(sample.trajectory.path, paths)], _QUANTILES
        )
        for paths in branches
    ]
    matched = _match_positions(_estimate_maturity(sample, models, quantiles), quantiles)
    tables = []
    for fold, model in zip(sample.folds, models, strict=True):
        pointwise = model.evaluate(0, matched[0]) - model.evaluate(1, matched[1])
        binned = pointwise.reshape(_BIN_COUNT, _POINTS_PER_BIN, -1).mean(axis=1)
        early = binned[:_EARLY_BIN_COUNT].mean(axis=0, keepdims=True)
        end = _average_end(model.evaluate(0, quantiles[0]) - model.evaluate(1, quantiles[1]))
        fit = model.regression.fit_genes(sample, fold.columns, [binned, early, end])
        differences = pointwise @ model.regression.smooth_coefficients(fit)
        peak = np.abs(differences).argmax(axis=0)
        statistics = {
            "statistic": fit.tests[0].statistic,
            "p_value": fit.tests[0].p_value,
            "peak_difference": differences[peak, np.arange(len(peak))],
            "onset": _find_onsets(matched[0], differences),
            "peak": matched[0][peak],
            "early_difference": (early @ fit.coefficients)[0],
            "early_p_value": fit.tests[1].p_value,
            "end_difference": (end @ fit.coefficients)[0],
            "end_p_value": fit.tests[2].p_value,
        }
        tables.append(pd.DataFrame(statistics, index=fold.columns))
    return _join_folds(tables)


def correlate_with_fate_bias(
    sample: CellSample, trunk: Int[np.ndarray, " trunk"], branch: int, siblings: np.ndarray
) -> pd.DataFrame:
    """Test whether each gene follows the fate bias of the cells on the paths `trunk`.

    A cell's bias is its projection on the difference between `branch` and its `siblings`, less
    the part that its pseudotime and covariates explain.
    """
    tables = []
    for fold in sample.folds:
        path, t = fold.trajectory.path, fold.trajectory.t
        near_fork = (path == trunk[-1]) & (t > _MAX_PRIMED_T)
        before_fork = fold.trajectory._replace(path=np.where(near_fork, -1, path))
        cells, design, is_increment = _build_curve_model(
            before_fork, [trunk], sample.covariates
        ).regression
        components = fold.components[cells]
        residuals = components - design @ np.linalg.lstsq(design, components, rcond=1e-8)[0]
        ends = [fold.components[select_cells(fold.trajectory, x)] for x in ([branch], siblings)]
        design = np.column_stack([design, _estimate_fate_bias(residuals, *ends)])
        regression = Regression(cells, design, np.append(is_increment, False))
        fit = regression.fit_genes(sample, fold.columns, [np.eye(design.shape[1])[-1:]])
        effect, (test,) = fit.coefficients[-1], fit.tests
        statistics = {
            "score": np.sign(effect) * np.sqrt(test.statistic),
            "effect": effect,
            "correlation": effect / np.sqrt(effect**2 + fit.variance + 1e-30),
            "p_value": test.p_value,
        }
        tables.append(pd.DataFrame(statistics, index=fold.columns))
    return _join_folds(tables)


def _estimate_fate_bias(
    residuals: Float[np.ndarray, "cells components"],
    branch: Float[np.ndarray, "branch_cells components"],
    siblings: Float[np.ndarray, "sibling_cells components"],
) -> Float[np.ndarray, " cells"]:
    """Project the residuals on the difference between the branches, and scale to unit variance.

    An axis gains weight as far as the cells vary along it beyond noise, but only if the branches
    differ significantly on it. Otherwise any strong programme, such as the cell cycle, would count.
    """
    variance, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    branch, siblings = branch @ axes, siblings @ axes
    difference = branch.mean(axis=0) - siblings.mean(axis=0)
    noise_variance = np.median(variance)
    signal_variance = np.maximum(variance - noise_variance, 1e-9)
    error_variance = branch.var(axis=0) / len(branch) + siblings.var(axis=0) / len(siblings)
    # An estimated axis is rotated by sampling noise, and so picks up part of the whole difference.
    angle_variance = variance * noise_variance / (len(residuals) * signal_variance**2)
    error_variance += angle_variance * (difference @ difference)
    is_significant = difference**2 > _MIN_Z_SCORE**2 * error_variance
    weight = _BASE_AXIS_WEIGHT + is_significant * signal_variance / (
        signal_variance + noise_variance
    )
    bias = residuals @ axes @ (weight * difference)
    return bias / max(bias.std(), 1e-9)


def _build_curve_model(
    trajectory: Trajectory,
    path_groups: Sequence[Int[np.ndarray, " _paths"]],
    covariates: Float[np.ndarray, "cells covariates"],
) -> CurveModel:
    group_cells = [select_cells(trajectory, paths) for paths in path_groups]
    bases = [SplineBasis.from_pseudotime(trajectory.pseudotime[cells]) for cells in group_cells]
    cells = np.concatenate(group_cells)
    group = np.repeat(np.arange(len(bases)), [len(cells) for cells in group_cells])
    terms = _build_curve_terms(bases, group, trajectory.pseudotime[cells])
    design = np.hstack([terms, covariates[cells] - covariates[cells].mean(axis=0)])
    is_increment = np.zeros(design.shape[1], dtype=bool)
    is_increment[len(bases) : terms.shape[1]] = True
    return CurveModel(Regression(cells, design, is_increment), bases)


def _build_curve_terms(
    bases: list[SplineBasis],
    group: Int[np.ndarray, " points"],
    pseudotime: Float[np.ndarray, " points"],
) -> Float[np.ndarray, "points terms"]:
    """Build the intercept, an offset for each later group, and the splines of every group."""
    membership = group[:, None] == np.arange(len(bases))
    splines = [basis.evaluate(pseudotime) * membership[:, [k]] for k, basis in enumerate(bases)]
    return np.column_stack([np.ones(len(group)), membership[:, 1:], *splines])


def select_cells(trajectory: Trajectory, paths: Iterable[int]) -> Int[np.ndarray, " selected"]:
    """Select the cells on `paths`, of which a test needs `_MIN_CELL_COUNT`."""
    paths = [int(path) for path in paths]
    cells = np.flatnonzero(np.isin(trajectory.path, paths))
    if len(cells) < _MIN_CELL_COUNT:
        raise InputError(
            f"Expected {_MIN_CELL_COUNT} cells or more on the paths {paths}, also when they are "
            f"placed without the tested genes; got {len(cells)}. Choose a path with more cells."
        )
    return cells


def _estimate_maturity(
    sample: CellSample, models: list[CurveModel], quantiles: list[np.ndarray]
) -> Float[np.ndarray, "2 quantiles"]:
    """Score the positions on both branches by the genes that change alike on both.

    If genes change in the same direction no more often than in opposite ones, the branches share
    no programme, and a position's maturity is its rank.
    """
    from scipy.special import bdtrc

    fold_curves, fold_scores = [], []
    for fold, model in zip(sample.folds, models, strict=True):
        rows = np.array([model.evaluate(group, points) for group, points in enumerate(quantiles)])
        trend = (_QUANTILES - 0.5) @ rows
        fit = model.regression.fit_genes(sample, fold.variable_columns, [trend[:1], trend[1:]])
        fold_curves.append(rows @ fit.coefficients / np.sqrt(fit.variance + 1e-12))
        fold_scores.append(_compute_z_scores(fit, trend))
    curves, z_scores = np.concatenate(fold_curves, axis=2), np.hstack(fold_scores)
    is_changing = (np.abs(z_scores) > _MIN_Z_SCORE).all(axis=0)
    is_shared = is_changing & (z_scores.prod(axis=0) > 0)
    if not bdtrc(is_shared.sum() - 1, is_changing.sum(), 0.5) < _SHARED_PROGRAMME_LEVEL:
        return np.array([_QUANTILES, _QUANTILES])
    return _fit_maturity(curves[..., is_shared] * np.sign(z_scores[0, is_shared]))


def _compute_z_scores(fit: RegressionFit, contrasts: Contrast) -> Float[np.ndarray, "tests genes"]:
    magnitude = np.sqrt(np.nan_to_num([test.statistic for test in fit.tests]))
    return np.sign(contrasts @ fit.coefficients) * magnitude


def _fit_maturity(
    curves: Float[np.ndarray, "2 quantiles genes"],
) -> Float[np.ndarray, "2 quantiles"]:
    """Average rising curves, with Cauchy weights against those that differ once aligned."""
    amplitude = np.ptp(curves, axis=1).min(axis=0)
    weight, indices = amplitude, [np.arange(len(_QUANTILES))] * 2
    for _ in range(_ALIGNMENT_ITERATIONS):
        maturity = np.sort(curves @ weight, axis=1)
        first, second = np.rint(_interpolate_overlap(maturity, indices)).astype(int)
        misfit = ((curves[0, first] - curves[1, second]) ** 2).mean(axis=0) + 1e-12
        weight = amplitude / (1 + misfit / np.median(misfit)) ** 2
    return maturity


def _match_positions(
    maturity: Float[np.ndarray, "2 quantiles"], quantiles: list[np.ndarray]
) -> Float[np.ndarray, "2 points"]:
    """Pair pseudotimes of equal maturity, or the nearest ones if the branches hardly overlap."""
    ranks = _interpolate_overlap(maturity, [_QUANTILES] * 2)
    if np.ptp(ranks, axis=1).min() < _MIN_OVERLAP:
        logger.warning(
            "The two branches have almost no cells of equal maturity, so the most similar cells "
            "are compared. Some of the differences may be due to maturity, not to fate."
        )
    return np.array(
        [np.interp(rank, _QUANTILES, points) for rank, points in zip(ranks, quantiles, strict=True)]
    )


def _interpolate_overlap(
    maturity: Float[np.ndarray, "2 quantiles"], values: list[np.ndarray]
) -> Float[np.ndarray, "2 points"]:
    """Interpolate each branch's `values` at levels that divide the overlapping cells evenly."""
    low, high = np.sort([maturity[:, 0].max(), maturity[:, -1].min()])
    overlap = np.unique(maturity.clip(low, high))
    levels = np.quantile(overlap, np.linspace(0, 1, _BIN_COUNT * _POINTS_PER_BIN))
    return np.array([np.interp(levels, *pair) for pair in zip(maturity, values, strict=True)])


def _average_end(rows: Contrast) -> Contrast:
    return rows[-_END_POINT_COUNT:].mean(axis=0, keepdims=True)


def _find_onsets(
    grid: Float[np.ndarray, " grid"], departure: Float[np.ndarray, "grid genes"]
) -> Float[np.ndarray, " genes"]:
    """Find where each curve reaches `_ONSET_FRACTION` of its largest departure from 0."""
    extreme = np.take_along_axis(departure, np.abs(departure).argmax(axis=0)[None], axis=0)
    rising = np.maximum(departure * np.sign(extreme), 0)
    return find_crossing(np.r_[grid[0], grid], np.pad(rising, ((1, 0), (0, 0))), _ONSET_FRACTION)


def _join_folds(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).sort_index()
