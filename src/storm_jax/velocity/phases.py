"""Integrate the velocity through the cells, and measure the time spent in each phase."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from _storm_common.errors import InputError
from storm_jax.data.experiment import PerCell
from storm_jax.velocity.metrics import fit_leading_components
from storm_jax.velocity.pooled import compute_duration_weight

_MAX_GAIN = 5.0  # Above this, too little old RNA remains, and the gain would amplify only noise.
_MAX_STEP_COUNT = 100_000
_STALL_TIMEOUT_HOURS = 24.0
"""The integration fails after this many hours without progress along the order."""


class PhaseDurations(NamedTuple):
    hours: Float[np.ndarray, " phases"]
    covered: Float[np.ndarray, " phases"]
    """The fraction of each phase's cells that lie between the start and the stop."""


def compute_labeling_gain(
    gamma: Float[np.ndarray, " genes"], duration: PerCell, size_factor: PerCell
) -> Float[np.ndarray, " genes"]:
    """Return the factor from a gene's pooled velocity to its mean rate of change during labeling.

    With new RNA l = r - r_past exp(-gamma t), the velocity l / F(gamma, t) - gamma r equals
    (r - r_past) exp(-gamma t) / F(gamma, t). That is the present rate under constant transcription,
    but it is less than the mean rate (r - r_past) / t.
    """
    is_labeled = duration > 0
    hours, level = np.unique(duration[is_labeled], return_inverse=True)
    weight = np.bincount(level, size_factor[is_labeled]) * compute_duration_weight(hours) * hours
    decay = np.outer(gamma, hours)
    mean_survival = (-np.expm1(-decay) / decay) @ weight
    final_survival = np.exp(-decay) @ weight
    return mean_survival / np.maximum(final_survival, mean_survival / _MAX_GAIN)


def integrate_phase_durations(
    expression: Float[np.ndarray, "cells genes"],
    velocity: Float[np.ndarray, "cells genes"],
    gain: Float[np.ndarray, " genes"],
    rank: Float[np.ndarray, " cells"],
    phase: Int[np.ndarray, " cells"],
    *,
    k: int,
    step: float,
    stop: float,
) -> PhaseDurations:
    """Move a point with the mean velocity of its `k` nearest cells. `rank` runs from 0 to 1."""
    components = fit_leading_components(expression)
    position = components.project(expression)
    drift = velocity @ (gain[:, None] * components.axes).astype(velocity.dtype)
    half_squared_norm = (position**2).sum(axis=1) / 2
    # In a cycle the last cells are adjacent to the first, so ranks are averaged as angles.
    phasor = np.exp(2j * np.pi * rank)

    first_cells = np.argsort(rank, kind="stable")[:k]
    point = position[first_cells].mean(axis=0, dtype=float)
    start_rank = current_rank = max_rank = rank[first_cells].mean()
    hours = np.zeros(phase.max() + 1)
    stalled_hours = 0.0
    for _ in range(_MAX_STEP_COUNT):
        distance = half_squared_norm - position @ point.astype(position.dtype)
        neighbors = np.argpartition(distance, k - 1)[:k]
        rank_change = np.angle(phasor[neighbors].sum() * np.exp(-2j * np.pi * current_rank))
        current_rank += rank_change / (2 * np.pi)
        if current_rank >= stop:
            is_covered = (rank >= start_rank) & (rank <= stop)
            return PhaseDurations(hours, np.bincount(phase, is_covered) / np.bincount(phase))
        stalled_hours = 0.0 if current_rank > max_rank else stalled_hours + step
        max_rank = max(max_rank, current_rank)
        if stalled_hours > _STALL_TIMEOUT_HOURS:
            break
        hours[np.bincount(phase[neighbors]).argmax()] += step
        rank_offset = np.angle(phasor[neighbors] * np.exp(-2j * np.pi * current_rank))
        point = _project_onto_trajectory(point, position[neighbors], rank_offset)
        point = point + step * drift[neighbors].mean(axis=0)
    raise InputError(
        f"Expected the velocity to lead along the order; in {hours.sum():.3g} h it advanced from "
        f"the {start_rank:.0%} to the {max_rank:.0%} quantile, short of stop={stop}. Check the "
        "direction of the order with storm.tl.correctness, or lower stop."
    )


def _project_onto_trajectory(
    point: Float[np.ndarray, " dims"],
    neighbors: Float[np.ndarray, "neighbors dims"],
    rank_offset: Float[np.ndarray, " neighbors"],
) -> Float[np.ndarray, " dims"]:
    """Project `point` onto the local regression line of position on rank.

    Without this, errors orthogonal to the line accumulate, and in a cycle the point spirals away
    from the cells.
    """
    center = neighbors.mean(axis=0)
    tangent = rank_offset @ (neighbors - center)
    squared_length = tangent @ tangent
    if not squared_length:
        return point
    return center + tangent * (tangent @ (point - center)) / squared_length
