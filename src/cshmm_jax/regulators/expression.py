"""The evidence for a TF from the expression of its gene: how much it changes, and when."""

from itertools import pairwise

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.forests import build_ancestor_matrix
from _storm_common.statistics import compute_q_values
from cshmm_jax.model.splines import SplineBasis, find_crossing
from cshmm_jax.model.tree import Trajectory, find_leaves, find_route
from cshmm_jax.regulators.evidence import SIGNIFICANCE_LEVEL
from cshmm_jax.regulators.network import Network

# With enough cells, almost any gene differs significantly between two states. A change is
# therefore tested against its standard error plus this fraction of the SD between cells.
_SYSTEMATIC_ERROR = 0.15
# That error has heavy tails, so that the size of a change cannot outweigh all other evidence.
_ERROR_DEGREES_OF_FREEDOM = 8
_DIRECTION_WEIGHTS = {1: 1.5, -1: 0.5}  # The regulators of a fate more often rise than fall.
_ONSET_FRACTION = 0.5
_MIN_ROUTE_CELLS = 10
_GRID_SIZE = 101
_RESAMPLE_COUNT = 200
_COLUMNS = {
    "path": int,
    "tf": int,
    "direction": int,
    "p_value": float,
    "q_value": float,
    "onset": float,
    "onset_low": float,
    "onset_high": float,
}


def compute_expression_z(
    change: Float[np.ndarray, " tfs"],
    sampling_variance: Float[np.ndarray, " tfs"],
    cell_variance: Float[np.ndarray, " tfs"],
) -> Float[np.ndarray, " tfs"]:
    return change / np.sqrt(sampling_variance + _SYSTEMATIC_ERROR**2 * cell_variance + 1e-12)


def compute_upper_tail(z_scores: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Convert results of `compute_expression_z` to one-sided p-values."""
    from scipy.special import stdtr

    return stdtr(_ERROR_DEGREES_OF_FREEDOM, -z_scores)


def compute_expression_weights(network: Network) -> Float[np.ndarray, " measured"]:
    """Weight the tests of measured TFs by their number of known targets, with a mean of 1."""
    weight = network.target_counts[network.column >= 0] + 1.0
    return weight / weight.mean()


def find_expression_changes(
    expression: Float[np.ndarray, "cells measured"],
    covariates: Float[np.ndarray, "cells covariates"],
    trajectory: Trajectory,
    is_tested: Bool[np.ndarray, " paths"],
    network: Network,
) -> pd.DataFrame:
    """Test each measured TF's largest rise and largest fall on the route to each leaf.

    Returns
    -------
    A row per significant change, by p-value, on the path where it is half complete. `tf` is an
    index into the network.
    """
    routes = [find_route(trajectory.parent, leaf) for leaf in find_leaves(trajectory.parent)]
    fits = [
        _RouteCurves(expression, covariates, trajectory, route, is_tested[route[0]])
        for route in routes
        if trajectory.sizes[route].sum() >= _MIN_ROUTE_CELLS and is_tested[route].any()
    ]
    tfs = np.flatnonzero(network.column >= 0)
    if not fits or not len(tfs):
        return pd.DataFrame(columns=list(_COLUMNS)).astype(_COLUMNS)

    changes = [(fit, direction) for fit in fits for direction in (1, -1)]
    p_values = np.array(
        [
            fit.compute_p_values(direction) / _DIRECTION_WEIGHTS[direction]
            for fit, direction in changes
        ]
    )
    p_values = np.minimum(p_values / compute_expression_weights(network), 1)
    p_values[:, network.is_complex[tfs]] = np.nan
    q_values = compute_q_values(p_values.ravel()).reshape(p_values.shape)
    tables = []
    for (fit, direction), p_value, q_value in zip(changes, p_values, q_values, strict=True):
        called = np.flatnonzero(q_value <= SIGNIFICANCE_LEVEL)
        tests = {"tf": tfs[called], "p_value": p_value[called], "q_value": q_value[called]}
        tables.append(fit.estimate_onsets(called, direction).assign(direction=direction, **tests))
    table = pd.concat(tables).sort_values(["p_value", "tf"], kind="stable")
    return table.drop_duplicates(["path", "tf", "direction"], ignore_index=True).astype(_COLUMNS)


class _RouteCurves:
    """Penalised splines of every TF's expression along one route."""

    def __init__(
        self,
        expression: Float[np.ndarray, "cells measured"],
        covariates: Float[np.ndarray, "cells covariates"],
        trajectory: Trajectory,
        route: Int[np.ndarray, " route"],
        is_root_tested: bool | np.bool_,
    ) -> None:
        cells = np.flatnonzero(np.isin(trajectory.path, route))
        # The cells of a root that is not tested are the baseline, and count as one state.
        pseudotime = np.maximum(trajectory.pseudotime[cells], 0 if is_root_tested else 1)
        basis = SplineBasis.from_pseudotime(pseudotime)
        design = np.hstack([basis.evaluate(pseudotime), covariates[cells]])
        projector, coefficients, self.residuals = _fit_ridge_regression(design, expression[cells])

        self.route = route
        self.fork_scores = _compare_with_siblings(expression, covariates, trajectory, route)
        self.grid = np.linspace(basis.start, basis.stop, _GRID_SIZE)
        self.terms = basis.evaluate(self.grid)
        self.projector = projector[: basis.term_count]
        self.curves = self.terms @ coefficients[: basis.term_count]

    def compute_p_values(self, direction: int) -> Float[np.ndarray, " measured"]:
        """Test the largest change in `direction`. The p-value is infinite if noise explains it.

        Otherwise it measures the size of the change. A small one also counts if it sets the route
        apart at a fork, as for a regulator that progenitors express and the other fate turns off.
        """
        from scipy.special import ndtr

        rise, trough, peak = _find_largest_rise(direction * self.curves)
        influence = (self.terms[peak] - self.terms[trough]) @ self.projector
        sampling_variance = ((influence * self.residuals.T) ** 2).sum(axis=1)
        z_scores = compute_expression_z(rise, sampling_variance, self.residuals.var(0))
        z_scores = np.vstack([z_scores, direction * self.fork_scores])
        size_p_values = len(z_scores) * compute_upper_tail(z_scores.max(axis=0))
        # The position of the change was selected, which needs a Bonferroni factor.
        noise_p_values = len(self.projector) * ndtr(-rise / np.sqrt(sampling_variance + 1e-12))
        return np.where(noise_p_values <= SIGNIFICANCE_LEVEL, size_p_values, np.inf)

    def estimate_onsets(self, tfs: Int[np.ndarray, " tfs"], direction: int) -> pd.DataFrame:
        """Time the largest change in `direction`, with a 95% interval from a wild bootstrap."""
        curves = direction * self.curves[:, tfs]
        multipliers = np.random.default_rng(0).choice(
            [-1, 1], (len(self.residuals), _RESAMPLE_COUNT)
        )
        errors = np.array(
            [(row * self.residuals[:, tfs].T) @ multipliers for row in self.projector]
        )
        resampled = curves[..., None] + np.tensordot(self.terms, errors, 1)
        # The interval is for this change, even if a resample has a larger one elsewhere.
        _, trough, peak = _find_largest_rise(curves)
        window = np.arange(_GRID_SIZE)[:, None].clip(trough, peak)
        resampled = resampled[window, np.arange(len(tfs))]
        pseudotime = find_crossing(self.grid, curves, _ONSET_FRACTION)
        crossings = find_crossing(self.grid, resampled, _ONSET_FRACTION)
        low, high = np.quantile(crossings, [0.025, 0.975], axis=1).reshape(2, -1)
        depth = np.minimum(pseudotime.astype(int), len(self.route) - 1)
        onsets = {
            "onset": pseudotime - depth,
            "onset_low": np.minimum(low, pseudotime) - depth,
            "onset_high": np.maximum(high, pseudotime) - depth,
        }
        return pd.DataFrame({"path": self.route[depth]} | onsets).round(3)


def _compare_with_siblings(
    expression: Float[np.ndarray, "cells measured"],
    covariates: Float[np.ndarray, "cells covariates"],
    trajectory: Trajectory,
    route: Int[np.ndarray, " route"],
) -> Float[np.ndarray, "forks measured"]:
    """Compute z-scores of the route's cells after each fork, against the other branches."""
    is_below, on_route = build_ancestor_matrix(trajectory.parent), np.isin(trajectory.path, route)
    z_scores = []
    for trunk, branch in pairwise(route):
        after_fork = is_below[trajectory.path, trunk] & (trajectory.path != trunk)
        cells = after_fork & (on_route | ~is_below[trajectory.path, branch])
        if min(on_route[cells].sum(), (~on_route[cells]).sum()) >= _MIN_ROUTE_CELLS:
            design = np.column_stack([on_route, covariates])[cells]
            projector, coefficients, residuals = _fit_ridge_regression(design, expression[cells])
            sampling_variance = projector[0] ** 2 @ residuals**2
            z_scores.append(
                compute_expression_z(coefficients[0], sampling_variance, residuals.var(0))
            )
    return np.reshape(z_scores, (-1, expression.shape[1]))


def _fit_ridge_regression(
    design: Float[np.ndarray, "cells terms"], expression: Float[np.ndarray, "cells measured"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit with a free intercept. Return the projector, the coefficients and the residuals."""
    design = design - design.mean(axis=0, dtype=float)
    centred = expression - expression.mean(axis=0, dtype=float)
    projector = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T)
    coefficients = projector @ centred
    return projector, coefficients, centred - design @ coefficients


def _find_largest_rise(
    curves: Float[np.ndarray, "grid tfs"],
) -> tuple[Float[np.ndarray, " tfs"], Int[np.ndarray, " tfs"], Int[np.ndarray, " tfs"]]:
    """Find the size of each curve's largest rise, and the indices of its start and its end."""
    rise = curves - np.minimum.accumulate(curves, axis=0)
    peak = rise.argmax(axis=0)
    trough = np.where(np.arange(len(curves))[:, None] <= peak, curves, np.inf).argmin(axis=0)
    return rise.max(axis=0), trough, peak
