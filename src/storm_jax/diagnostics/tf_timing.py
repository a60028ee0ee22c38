"""Detect and time coordinated transcription changes of TF targets along a root-to-leaf route."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse, special

_GRID_SIZE = 97
_MIN_HALF_WINDOW_KNOTS = 1.25
_MIN_HALF_WINDOW_FRACTION = 1 / 16  # Of the route's length in hours.
_ABUNDANCE_BIN_COUNT = 5
_PLATEAU_THRESHOLD = 0.8  # As a fraction of the peak score.
_BOOTSTRAP_COUNT = 200


class Route(NamedTuple):
    hours: Float[np.ndarray, " knots"]
    hours_error: Float[np.ndarray, " knots"]
    alpha: Float[np.ndarray, "genes knots"]

    def interpolate_alpha(
        self, hours: Float[np.ndarray, " times"]
    ) -> Float[np.ndarray, "genes times"]:
        weights = [np.interp(hours, self.hours, unit) for unit in np.eye(len(self.hours))]
        return self.alpha @ np.array(weights)

    @property
    def half_window(self) -> float:
        """Half the width, in hours, of the window over which a change is measured."""
        knot_spacing = np.median(np.diff(self.hours))
        return max(
            _MIN_HALF_WINDOW_KNOTS * knot_spacing, _MIN_HALF_WINDOW_FRACTION * np.ptp(self.hours)
        )


class TargetChanges(NamedTuple):
    """The strongest increase of each TF's targets, followed by the strongest decrease of each."""

    tf_index: np.ndarray
    direction: np.ndarray
    score: Float[np.ndarray, " changes"]
    p_value: Float[np.ndarray, " changes"]
    hours: Float[np.ndarray, " changes"]
    margin: Float[np.ndarray, " changes"]
    """The half-width of the 95% interval of `hours`."""


def find_target_changes(route: Route, signs: sparse.csr_array) -> TargetChanges:
    """`signs` is TFs by genes, with 1 for an activated target and -1 for a repressed target."""
    score, p_value, peak_hours = (values.ravel() for values in _scan_windows(route, signs))
    tf_count = signs.shape[0]
    tf_index, directions = np.tile(np.arange(tf_count), 2), np.repeat([1, -1], tf_count)
    estimates = []
    for tf, direction, peak in zip(tf_index, directions, peak_hours, strict=True):
        entries = slice(signs.indptr[tf], signs.indptr[tf + 1])
        targets = route._replace(alpha=route.alpha[signs.indices[entries]])
        estimates.append(_estimate_change_time(targets, direction * signs.data[entries], peak))
    hours, error = np.transpose(estimates)
    margin = 1.96 * np.hypot(error, np.interp(hours, route.hours, route.hours_error))
    return TargetChanges(tf_index, directions, score, p_value, hours, margin)


def _scan_windows(route: Route, signs: sparse.csr_array) -> tuple[Float[np.ndarray, "2 tfs"], ...]:
    """Run a rank-sum test of targets against genes of similar abundance in a sliding window.

    Returns the maximum score, its p-value and its approximate time, for increases and decreases.
    """
    from scipy.stats import rankdata

    grid = np.linspace(route.hours[0], route.hours[-1], _GRID_SIZE)
    before = route.interpolate_alpha(grid - route.half_window)
    log_change = np.log(route.interpolate_alpha(grid + route.half_window) / before)
    ranks = np.zeros_like(log_change)
    by_abundance = np.argsort(route.alpha.mean(axis=1), kind="stable")
    for genes in np.array_split(by_abundance, min(_ABUNDANCE_BIN_COUNT, len(log_change))):
        ranks[genes] = (rankdata(log_change[genes], axis=0) - 0.5) / len(genes) - 0.5
    target_count = abs(signs).sum(axis=1)[:, None]
    z_score = np.multiply.outer([1, -1], signs @ ranks / np.sqrt(target_count / 12))
    score = z_score.max(axis=-1)

    # Ranks saturate, so a strong change has a plateau, whose centre is less biased than its peak.
    peak = grid[z_score.argmax(axis=-1)][..., None]
    is_near_peak = np.abs(grid - peak) < 2 * route.half_window
    plateau = (z_score - _PLATEAU_THRESHOLD * score[..., None]).clip(0) * is_near_peak + 1e-9
    window_count = 1 + np.ptp(route.hours) / route.half_window
    p_value = np.minimum(1, window_count * special.ndtr(-score))
    return score, p_value, plateau @ grid / plateau.sum(axis=-1)


def _estimate_change_time(
    targets: Route, sign: Float[np.ndarray, " genes"], peak_hours: float
) -> tuple[float, float]:
    """Return the time at which the targets' summed transcription is half changed, and its error.

    Targets are weighted by `sign` over the square root of their mean transcription. The standard
    error comes from a bootstrap over targets.
    """
    grid = peak_hours + np.linspace(-2, 2, _GRID_SIZE) * targets.half_window
    grid = grid.clip(targets.hours[0], targets.hours[-1])
    alpha = targets.interpolate_alpha(grid)
    curves = sign[:, None] * alpha / np.sqrt(alpha.mean(axis=1, keepdims=True))
    # Sorting makes the bootstrap independent of the gene order.
    curves = curves[np.argsort(alpha.sum(axis=1), kind="stable")]

    target_count = len(sign)
    bootstrap_weights = np.random.default_rng(0).multinomial(
        target_count, np.full(target_count, 1 / target_count), _BOOTSTRAP_COUNT
    )
    summed = np.vstack([np.ones(target_count), bootstrap_weights]) @ curves
    midpoint = (summed[:, :1] + summed[:, -1:]) / 2
    fraction_below = np.average(summed < midpoint, axis=1, weights=np.gradient(grid))
    hours = grid[0] + np.ptp(grid) * fraction_below
    return hours[0], hours[1:].std()
