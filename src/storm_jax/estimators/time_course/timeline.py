"""Transcription that is linear between knots, and the RNA that it leaves at each harvest.

Given the rates, every mean is linear in the knots' values, so it is described by a basis: the mean
for a unit of alpha at each knot. Segments may form a forest, so that conditions, or the branches of
a trajectory, share their start.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from _storm_common.blocks import round_up_size
from _storm_common.forests import build_ancestor_matrix
from storm_jax.data.strata import Design
from storm_jax.models.channels import (
    Kinetics,
    build_model,
    compute_new_mean,
    compute_old_mean,
    compute_steady_total,
)

STEADY_STATE_HOURS = 1e5
"""A duration in which even the most stable RNA reaches its steady state."""
_MAX_KNOT_COUNT = 23
"""In one lineage. With this bound, the cost of a fit is linear in the number of harvests."""


class Timeline(NamedTuple):
    """Segment k ends in knot k. A knot that is its own parent is an initial steady state."""

    start: Float[Any, " knots"]
    end: Float[Any, " knots"]
    parent: Int[Any, " knots"]
    """The knot in which each segment starts."""
    epoch: Int[Any, " knots"]
    """The index of the decay rates that hold in each segment. It never decreases along a route."""
    route: Bool[Any, "strata knots"]
    """The segments that each stratum's cells passed through."""
    response_hours: Any = np.inf
    """The time after the stimulus at which the prior expects alpha to change half as fast."""

    @classmethod
    def from_lineages(
        cls, knots_by_lineage: Sequence[np.ndarray], lineage: Int[np.ndarray, " strata"]
    ) -> "Timeline":
        """Chains of knots that all start from one steady state at time 0, in one epoch.

        The knots are padded with steady states on no route, so that few shapes are compiled.
        """
        segments = [(-STEADY_STATE_HOURS, 0.0, 0, -1)]
        for lineage_index, knots in enumerate(knots_by_lineage):
            for index, (start, end) in enumerate(pairwise([0.0, *knots])):
                segments.append((start, end, len(segments) - 1 if index else 0, lineage_index))
        for index in range(len(segments), round_up_size(len(segments), 4)):
            segments.append((-STEADY_STATE_HOURS, 0.0, index, len(knots_by_lineage)))
        starts, ends, parent, knot_lineage = map(np.array, zip(*segments, strict=True))
        route = (knot_lineage == lineage[:, None]) | (knot_lineage < 0)
        return cls(starts, ends, parent, np.zeros(len(ends), int), route)

    def compute_increments(self) -> Float[Array, "knots knots"]:
        """The matrix from the knots' values to each segment's change, scaled to equal variance.

        The row of an initial steady state is zero.
        """
        slowdown = (1 + self.start.clip(0) / self.response_hours) * (
            1 + self.end.clip(0) / self.response_hours
        )
        identity = jnp.eye(len(self.end), dtype=self.end.dtype)
        scale = jnp.sqrt(slowdown / (self.end - self.start))
        return (identity - identity[self.parent]) * scale[:, None]


def choose_knots(
    harvests: Float[np.ndarray, " harvests"], position: float = 0.5
) -> Float[np.ndarray, " knots"]:
    """A knot at each harvest, one at `position` between harvests, and one for a prompt response.

    Many harvests have no knots between them, and then only an evenly spaced subset has knots.
    """
    edges = np.unique(np.append(harvests.clip(0), 0))
    if 2 * len(edges) - 1 <= _MAX_KNOT_COUNT:
        knots = np.append(edges[1:], edges[:-1] + position * np.diff(edges))
    else:
        knots = edges[np.linspace(1, len(edges) - 1, _MAX_KNOT_COUNT - 1).round().astype(int)]
    return np.unique(np.append(knots, edges[1:2] / 8))


class Schedule(NamedTuple):
    """The strata and the timeline that all genes of a fit share."""

    design: Design
    timeline: Timeline
    reported: Float[Any, "epochs strata"]
    """1 for the strata over which each epoch's mean alpha is taken."""

    def compute_basis(
        self, kinetics: Kinetics, log_rates: Float[Array, " rates"]
    ) -> Float[Array, "strata counts knots"]:
        """`compute_count_basis`, at the concatenated log rates of all epochs."""
        rates = jnp.exp(log_rates).reshape(len(self.reported), -1)
        return compute_count_basis(kinetics, rates, self.timeline, self.design)


def build_single_schedule(
    design: Design,
    harvests: Float[np.ndarray, " harvests"],
    knot_position: float = 0.5,
    response_hours: float = np.inf,
) -> Schedule:
    """The schedule of one lineage through `harvests`, with one epoch."""
    lineage = np.zeros(len(design.harvest), int)
    timeline = Timeline.from_lineages([choose_knots(harvests, knot_position)], lineage)
    timeline = timeline._replace(response_hours=response_hours)
    return Schedule(design, timeline, np.ones((1, len(lineage))))


def compute_count_basis(
    kinetics: Kinetics, rates: Float[Array, "epochs rates"], timeline: Timeline, design: Design
) -> Float[Array, "strata counts knots"]:
    """The basis of the channels that read as labeled, followed by those that do not."""
    harvest = design.harvest
    starts = jnp.stack([harvest - design.since_label, harvest - STEADY_STATE_HOURS])
    ends = jnp.stack([harvest - design.ended, harvest])
    new, total = jax.vmap(
        lambda start, end: compute_synthesis_basis(kinetics, rates, timeline, start, end, harvest)
    )(starts, ends)
    labeled = design.labeling.efficiency * new
    # Where no old RNA remains, rounding must not give a mean of zero or less.
    return jnp.concatenate([labeled, jnp.maximum(total - labeled, 1e-9 * total)], axis=1)


def compute_level_basis(
    kinetics: Kinetics, rates: Float[Array, "epochs rates"], timeline: Timeline
) -> Float[Array, "knots channels knots"]:
    """The basis of the total RNA at each knot."""
    end = timeline.end
    timeline = timeline._replace(route=build_ancestor_matrix(timeline.parent))
    return compute_synthesis_basis(kinetics, rates, timeline, end - STEADY_STATE_HOURS, end, end)


def compute_synthesis_basis(
    kinetics: Kinetics,
    rates: Float[Array, "epochs rates"],
    timeline: Timeline,
    window_start: Float[Array, " strata"],
    window_end: Float[Array, " strata"],
    harvest: Float[Array, " strata"],
) -> Float[Array, "strata channels knots"]:
    """The basis of the RNA that was transcribed within the window and remains at `harvest`."""
    start, end, route = timeline.start, timeline.end, timeline.route
    first, last = (jnp.clip(hours[:, None], start, end) for hours in (window_start, window_end))
    model, length = build_model(kinetics, rates[timeline.epoch]), last - first
    step_response = compute_new_mean(model, length)
    # The response to a ramp is the integral of that to a step. For each channel, that is the RNA
    # that has left it by then, times a molecule's mean residence time in it.
    ramp_response = (length[..., None] - step_response.cumsum(axis=-1)) * compute_steady_total(
        model
    )
    of_end_knot = (first - start)[..., None] * step_response + ramp_response
    of_end_knot /= (end - start)[:, None]

    # The RNA of each segment then decays in every later segment of the route, up to the harvest.
    overlap = jnp.minimum(end, harvest[:, None, None]) - jnp.maximum(start, last[..., None])
    in_epoch = jax.nn.one_hot(timeline.epoch, len(rates), dtype=rates.dtype)
    decay_hours = (overlap.clip(0) * route[:, None]) @ in_epoch
    parts = [step_response - of_end_knot, of_end_knot]  # XLA is slow to stack such small arrays.
    for epoch, epoch_rates in enumerate(rates):
        epoch_model = build_model(kinetics, epoch_rates)
        parts = [compute_old_mean(epoch_model, part, decay_hours[..., epoch]) for part in parts]
    of_start_knot, of_end_knot = ((part * route[..., None]).swapaxes(-1, -2) for part in parts)
    return of_end_knot + of_start_knot @ jax.nn.one_hot(
        timeline.parent, len(end), dtype=rates.dtype
    )
