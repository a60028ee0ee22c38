"""Smooth curves of pseudotime, with no assumption about their shape."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

_DEGREE = 3
_INTERVALS_PER_PATH = 6
_MIN_INTERVALS, _MAX_INTERVALS = 8, 24
_MIN_CELLS_PER_INTERVAL = 15


class SplineBasis(NamedTuple):
    """Cubic splines that each rise from 0 to 1, at evenly spaced positions from `start` to `stop`.

    A coefficient is the curve's increment near one knot. A ridge penalty on the coefficients
    therefore shrinks a curve towards a constant, and interpolates it where there are no cells.
    """

    start: float
    stop: float
    interval_count: int

    @classmethod
    def from_pseudotime(cls, pseudotime: Float[np.ndarray, " cells"]) -> Self:
        """Span the cells, with more knots for more paths as far as the cell count allows."""
        start, stop = float(pseudotime.min()), float(pseudotime.max())
        for_paths = np.clip(_INTERVALS_PER_PATH * (stop - start), _MIN_INTERVALS, _MAX_INTERVALS)
        for_cells = max(len(pseudotime) // _MIN_CELLS_PER_INTERVAL, 1)
        return cls(start, max(stop, start + 1e-6), min(round(for_paths), for_cells))

    @property
    def term_count(self) -> int:
        return self.interval_count + _DEGREE - 1

    def evaluate(
        self, pseudotime: Float[np.ndarray, " points"]
    ) -> Float[np.ndarray, "points terms"]:
        """Evaluate every term. Curves are constant outside the range from `start` to `stop`."""
        from scipy.interpolate import BSpline

        knots = np.arange(-_DEGREE, self.interval_count + _DEGREE + 1.0)
        fraction = np.clip((pseudotime - self.start) / (self.stop - self.start), 0, 1)
        steps = np.tri(self.term_count + 1, self.term_count, k=-1)
        return BSpline(knots, steps, _DEGREE)(fraction * self.interval_count)


def find_crossing(
    grid: Float[np.ndarray, " grid"], curves: Float[np.ndarray, "grid ..."], fraction: float
) -> Float[np.ndarray, "..."]:
    """Find where each curve has made `fraction` of its largest rise, interpolating on `grid`."""
    baseline = np.minimum.accumulate(curves, axis=0)
    rise = curves - baseline
    peak = rise.argmax(axis=0, keepdims=True)
    level = np.take_along_axis(baseline + fraction * rise, peak, axis=0)
    index = np.arange(len(grid)).reshape(-1, *(1,) * (curves.ndim - 1))
    below = np.where((index < peak) & (curves <= level), index, 0).max(axis=0, keepdims=True)
    lower, upper = (np.take_along_axis(curves, below + step, axis=0) for step in (0, 1))
    offset = ((level - lower) / np.maximum(upper - lower, 1e-12)).clip(0, 1)
    return np.interp(below + offset, np.arange(len(grid)), grid)[0]
