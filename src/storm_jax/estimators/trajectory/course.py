"""Fit each gene's decay and transcription along the timed tree, with the time-course model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from _storm_common.compiling import enable_x64, jit_full_precision
from _storm_common.forests import build_ancestor_matrix
from _storm_common.matrices import to_dense
from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Design, Labeling, Strata
from storm_jax.data.sums import Sums, compute_gene_sums
from storm_jax.estimators.regression import LOG_BOUNDS
from storm_jax.estimators.time_course.course import CourseFit, fit_course
from storm_jax.estimators.time_course.timeline import (
    STEADY_STATE_HOURS,
    Timeline,
    compute_count_basis,
)
from storm_jax.estimators.trajectory.clock import TimedTree
from storm_jax.models import Baseline

_MAX_SEGMENT_COUNT = 36
"""The minimum spacing of knots is the tree's hours over this, since each knot costs time."""
_MAX_DURATION_POOL_COUNT = 2
_TABLE_LOG_RATES = np.linspace(LOG_BOUNDS[0], LOG_BOUNDS[1], 96)


class Knots(NamedTuple):
    """The knots of a forest.

    Each tree has one initial knot, which is a steady state one labeling before its root, so that
    the root need not be one. The initial knots come first, and the others lie on stages.
    """

    timeline: Timeline
    """Its routes are those of the stages."""
    stage: Int[np.ndarray, " stage_knots"]
    weights: Float[np.ndarray, "stages knots"]
    """Interpolate the stages between the knots."""

    @classmethod
    def from_tree(cls, tree: TimedTree, max_duration: float) -> "Knots":
        hours, knot_stage = tree.hours, _select_knot_stages(tree)
        roots = np.flatnonzero(tree.stages.parent < 0)
        precedes = build_ancestor_matrix(tree.stages.parent)[:, np.append(roots, knot_stage)]
        stage_knot_parent = [np.flatnonzero(precedes[stage])[-2] for stage in knot_stage]
        parent = np.append(np.arange(len(roots)), stage_knot_parent)
        end = np.append(np.full(len(roots), -max_duration), hours[knot_stage])
        start = np.append(np.full(len(roots), -STEADY_STATE_HOURS), end[stage_knot_parent])

        next_knot = knot_stage.searchsorted(np.arange(len(hours)))
        segment, route = len(roots) + next_knot, precedes[knot_stage[next_knot]]
        fraction = ((hours - start[segment]) / (end - start)[segment])[:, None]
        identity = np.eye(len(end))
        weights = fraction * identity[segment] + (1 - fraction) * identity[parent[segment]]
        timeline = Timeline(start, end, parent, np.zeros(len(end), int), route)
        return cls(timeline, knot_stage, weights)

    @property
    def initial_count(self) -> int:
        return len(self.timeline.end) - len(self.stage)

    def tabulate(self, tree: TimedTree) -> dict[str, np.ndarray]:
        """Build the stored table of the knots that lie on stages."""
        parent = self.timeline.parent[self.initial_count :] - self.initial_count
        return {
            "parent": parent.clip(-1),
            "path": tree.stages.path[self.stage],
            "hours": tree.hours[self.stage],
            "hours_error": tree.compute_hours_error()[self.stage],
        }


def _select_knot_stages(tree: TimedTree) -> Int[np.ndarray, " stage_knots"]:
    """Select each root, the end of each path, and stages far enough from the previous knot."""
    path, gap = tree.stages.path, tree.clock.gap
    is_required = (tree.stages.parent < 0) | (path != np.append(path[1:], -1))
    stages, elapsed_hours = [], 0.0
    for stage in range(len(path)):
        elapsed_hours += float(gap[stage])
        if is_required[stage] or elapsed_hours >= gap.sum() / _MAX_SEGMENT_COUNT:
            stages.append(stage)
            elapsed_hours = 0.0
    return np.array(stages)


class _TabulatedSchedule(NamedTuple):
    """A `Schedule` whose basis is interpolated between `_TABLE_LOG_RATES`."""

    design: Design
    timeline: Timeline
    reported: Float[Any, "1 strata"]
    table: Float[Any, "rates strata 2 knots"]

    def compute_basis(
        self, kinetics: type, log_rates: Float[Array, " 1"]
    ) -> Float[Array, "strata 2 knots"]:
        offset = (log_rates[0] - _TABLE_LOG_RATES[0]) / (_TABLE_LOG_RATES[1] - _TABLE_LOG_RATES[0])
        row = offset.astype(int).clip(0, len(self.table) - 2)
        return self.table[row] + (offset - row) * (self.table[row + 1] - self.table[row])


class TreeModel(NamedTuple):
    """The time course's `compute_count_basis` at each stage and duration, tabulated over gamma.

    A tree has far more strata than a time course. But genes differ in this basis only through
    gamma, so it is computed once for all of them.
    """

    knots: Knots
    hours: Float[np.ndarray, " stages"]
    durations: Float[np.ndarray, " durations"]
    labeling: Labeling
    table: Float[np.ndarray, "rates stages durations 2 knots"]

    @classmethod
    def from_tree(
        cls, tree: TimedTree, duration: Float[np.ndarray, " cells"], labeling: Labeling
    ) -> "TreeModel":
        durations, hours = np.unique(duration), tree.hours.astype(float)
        knots = Knots.from_tree(tree, float(durations[-1]))
        design = _build_design(hours, np.tile(durations, (len(hours), 1)), labeling)
        route = np.repeat(knots.timeline.route, len(durations), axis=0)
        with enable_x64():
            table = np.asarray(_tabulate_basis(knots.timeline._replace(route=route), design))
        table = table.reshape(len(table), len(hours), len(durations), *table.shape[2:])
        return cls(knots, hours, durations, labeling, table)

    def fit_genes(
        self, experiment: Experiment, cell_stage: Int[np.ndarray, " cells"]
    ) -> tuple[CourseFit, Sums]:
        """Fit with a stage's durations pooled into short and long, whose summed means are exact."""
        stage_count, duration_count = self.table.shape[1:3]
        duration_index = self.durations.searchsorted(experiment.duration).clip(
            0, duration_count - 1
        )
        pool_count = min(_MAX_DURATION_POOL_COUNT, duration_count)
        pool_index = np.arange(duration_count) * pool_count // duration_count
        is_placed = cell_stage >= 0
        size = np.full((stage_count, duration_count), 1e-9)
        indices = (cell_stage[is_placed], duration_index[is_placed])
        np.add.at(size, indices, experiment.size_factor[is_placed])
        weights = size[:, None] * (pool_index == np.arange(pool_count)[:, None])
        weights /= weights.sum(axis=-1, keepdims=True)

        design = _build_design(self.hours, weights @ self.durations, self.labeling)
        stratum = np.where(is_placed, cell_stage * pool_count + pool_index[duration_index], -1)
        sums = compute_gene_sums(experiment, Strata(design, stratum))
        stratum_count = stage_count * pool_count
        table = weights @ self.table.reshape(*self.table.shape[:3], -1)
        table = table.reshape(len(table), stratum_count, 2, -1)
        reported = np.ones((1, stratum_count))
        schedule = _TabulatedSchedule(design, self.knots.timeline, reported, table)
        return fit_course(schedule, sums, kinetics=Baseline), sums

    def predict_means(self, course: CourseFit) -> Float[np.ndarray, "stages durations 2 genes"]:
        """Compute the mean labeled and unlabeled counts at size factor 1."""
        log_gamma = course.log_rates.value[:, -1]
        offset = np.interp(log_gamma, _TABLE_LOG_RATES, np.arange(len(_TABLE_LOG_RATES)))
        means = np.zeros((*self.table.shape[1:4], len(offset)), np.float32)
        for row, basis in enumerate(self.table):
            weight = 1 - np.abs(offset - row)
            genes = np.flatnonzero(weight > 0)
            means[..., genes] += to_dense(basis) @ to_dense(course.alpha[genes].T * weight[genes])
        return means


def _build_design(
    hours: Float[np.ndarray, " stages"],
    durations: Float[np.ndarray, "stages durations"],
    labeling: Labeling,
) -> Design:
    harvest = np.repeat(hours, durations.shape[1])
    return Design(durations.ravel(), np.zeros(durations.size), harvest, labeling)


@jit_full_precision
def _tabulate_basis(timeline: Timeline, design: Design) -> Float[Array, "rates strata 2 knots"]:
    def compute_basis(gamma: Array) -> Array:
        return compute_count_basis(Baseline, gamma.reshape(1, 1), timeline, design)

    return jax.vmap(compute_basis)(jnp.exp(_TABLE_LOG_RATES))
