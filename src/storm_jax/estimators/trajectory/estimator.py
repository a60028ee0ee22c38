"""Estimate the hours of a specified order, fit a time course on them, and place each cell on it."""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

from _storm_common.errors import InputError
from _storm_common.matrices import to_dense
from storm_jax.data.cell_space import compute_profile
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.ordering import Ordering
from storm_jax.data.sums import Sums
from storm_jax.estimators.core.base import Estimator, GroupFit, VelocityStrategy
from storm_jax.estimators.core.study import Group, Grouping, Study
from storm_jax.estimators.time_course.course import CourseFit
from storm_jax.estimators.time_course.estimator import build_course_fit
from storm_jax.estimators.trajectory.clock import TimedTree, time_stages
from storm_jax.estimators.trajectory.course import Knots, TreeModel
from storm_jax.estimators.trajectory.tree import cut_into_stages, subdivide_edges
from storm_jax.models import Baseline

_MAX_LANDMARK_COUNT = 1000
_MIN_RELATIVE_MEAN = 0.02  # Of a gene's mean over all points, so that one count excludes no point.
_PRIOR_UPDATE_COUNT = 4


@dataclass(frozen=True)
class TrajectoryEstimator(Estimator):
    ordering: Ordering

    name = "trajectory"
    input_names = ("ordering",)
    velocity_strategy = VelocityStrategy.TRAJECTORY
    supported_kinetics = (Baseline,)
    estimates_labeling = True
    min_cell_count = 120

    def select_groups(self, experiment: Experiment, grouping: Grouping) -> Grouping:
        if chased_count := np.count_nonzero(experiment.labeled & ~experiment.pulsed):
            raise InputError(f"Expected a pulse with trajectory=; {chased_count} cells are chased.")
        return super().select_groups(experiment, grouping.select_cells(self.ordering.path >= 0))

    def fit_group(self, study: Study, group: Group) -> GroupFit:
        experiment, labeling = study.experiment, study.design.labeling
        is_placed = (self.ordering.path >= 0) & (experiment.size_factor > 0)
        stages = cut_into_stages(self.ordering.select_cells(is_placed))
        profile, is_second_half = compute_profile(experiment), np.zeros_like(is_placed)
        is_second_half[profile.shuffle_cells(is_placed, study.seed)[::2]] = True
        landmarks = np.sort(profile.landmarks[:_MAX_LANDMARK_COUNT])
        landmark_counts = experiment.select_genes(landmarks)
        tree = time_stages(landmark_counts, labeling, stages, is_second_half)

        # The landmarks are fitted too, so that no cell's position depends on genes=.
        genes = np.union1d(landmarks, experiment.columns)
        model = TreeModel.from_tree(tree, experiment.duration[is_placed], labeling)
        cell_stage = np.where(group.cells, stages.cell_stage, -1)
        fitted = model.fit_genes(experiment.select_genes(genes), cell_stage)

        def select_genes(columns: np.ndarray) -> tuple[CourseFit, Sums]:
            return jax.tree.map(itemgetter(genes.searchsorted(columns)), fitted)

        points = subdivide_edges(stages.parent)
        means = np.tensordot(points, model.predict_means(select_genes(landmarks)[0]), axes=1)
        likelihood = _compute_log_likelihood(landmark_counts, model.durations, means, tree.noise)
        posterior = np.zeros((len(is_placed), len(stages.parent)))
        point_posterior = _compute_posterior(likelihood[is_placed], stages.cell_stage[is_placed])
        posterior[is_placed] = point_posterior @ points

        paths = tree.tabulate_paths(self.ordering.parent)
        return _build_group_fit(group, *select_genes(experiment.columns), model.knots)._replace(
            cells=_summarize_posterior(posterior, tree, model.knots),
            stored={"paths": paths, "knots": model.knots.tabulate(tree)},
            warnings=_describe_undetermined_hours(paths, bool(tree.clock.converged)),
        )


def _describe_undetermined_hours(paths: dict[str, np.ndarray], converged: bool) -> tuple[str, ...]:
    is_undetermined, warnings = np.isinf(paths["hours_high"]), []
    if is_undetermined.any():
        indices = ", ".join(map(str, np.flatnonzero(is_undetermined)))
        warnings.append(
            f"The hours of path {indices} cannot be measured: the labels show little motion along "
            "part of it. Its length, and hours that are counted across it, are placeholders."
        )
    if not converged and not is_undetermined.all():
        warnings.append("The hours of the trajectory did not converge, and are approximate.")
    return tuple(warnings)


def _build_group_fit(group: Group, course: CourseFit, sums: Sums, knots: Knots) -> GroupFit:
    rates = {
        name: jax.tree.map(itemgetter(np.s_[:, index]), course.log_rates)
        for index, name in enumerate(("alpha", "gamma"))
    }
    labeled_means, stage_knots = course.means[..., :1], slice(knots.initial_count, None)
    fit = build_course_fit(group._replace(sums=sums), course, rates, labeled_means, stage_knots)
    return fit._replace(group=group)


def _compute_log_likelihood(
    experiment: Experiment,
    durations: Float[np.ndarray, " durations"],
    means: Float[np.ndarray, "points durations 2 genes"],
    noise: Float[np.ndarray, " genes"],
) -> Float[np.ndarray, "cells points"]:
    """Compute the Poisson log-likelihood of new and old counts, over each gene's dispersion."""
    total = means[:, 0].sum(axis=1)
    gene_weight = (total.mean(axis=0) / noise**2).clip(max=1)
    overall_mean = means.mean(axis=0)
    log_means = to_dense(gene_weight * np.log(means.clip(_MIN_RELATIVE_MEAN * overall_mean + 1e-9)))
    # In unlabeled cells, what reads as labeled is background, and has the mean of old RNA.
    log_means[:, :, 0] = np.where(overall_mean[:, 0] > 0, log_means[:, :, 0], log_means[:, :, 1])
    score_block = partial(_score_block, durations, log_means, total @ gene_weight)
    return experiment.stack_blocks(
        score_block, description="Placing cells", width=experiment.n_genes
    )


def _score_block(
    durations: np.ndarray, log_means: np.ndarray, depth: np.ndarray, cells: Cells
) -> Float[np.ndarray, "cells points"]:
    new, total = to_dense(cells.new[0]), to_dense(cells.total[0])
    log_likelihood = -np.outer(cells.size_factor, depth)
    for duration_index, duration in enumerate(durations):
        rows = cells.duration == duration
        log_new, log_old = log_means[:, duration_index].transpose(1, 2, 0)
        log_likelihood[rows] += new[rows] @ log_new + (total[rows] - new[rows]) @ log_old
    return log_likelihood


def _compute_posterior(
    log_likelihood: Float[np.ndarray, "cells points"], cell_stage: Int[np.ndarray, " cells"]
) -> Float[np.ndarray, "cells points"]:
    """Combine the likelihood with a prior per stage, which a fixed number of EM steps estimates.

    An exact order is thus preserved, and an imprecise order has little weight.
    """
    cell_count = len(cell_stage)
    membership = sparse.csc_array((np.ones(cell_count), cell_stage, np.arange(cell_count + 1)))
    posterior = special.softmax(log_likelihood, axis=1)
    for _ in range(_PRIOR_UPDATE_COUNT):
        log_prior = np.log(membership @ posterior + 0.01)
        posterior = special.softmax(log_likelihood + log_prior[cell_stage], axis=1)
    return posterior


def _summarize_posterior(
    posterior: Float[np.ndarray, "cells stages"], tree: TimedTree, knots: Knots
) -> dict[str, np.ndarray]:
    is_placed, stage_path = posterior.any(axis=1), tree.stages.path
    path_posterior = posterior @ (stage_path[:, None] == np.arange(stage_path.max() + 1))
    return {
        "hours": np.where(is_placed, posterior @ tree.hours, np.nan),
        "path": np.where(is_placed, path_posterior.argmax(axis=1), -1),
        "knots": (posterior @ knots.weights[:, knots.initial_count :]).astype(np.float32),
    }
