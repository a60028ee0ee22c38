"""The time-course estimator: which groups are fitted together, and their results.

The harvest times show how fast totals change, and therefore what the decay rates must be.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.errors import InputError
from storm_jax.data.experiment import Experiment
from storm_jax.data.labeling import LabelingRequest
from storm_jax.data.sums import Sums, pool_sums
from storm_jax.estimators.core.base import Estimator, GroupFit, LabelingEstimate, VelocityStrategy
from storm_jax.estimators.core.study import Group, Grouping, Study
from storm_jax.estimators.regression import compute_poisson_r2, get_reported_names, is_on_bound
from storm_jax.estimators.time_course.course import CourseFit, SharedEffects, fit_course
from storm_jax.estimators.time_course.effective_labeling import estimate_effective_labeling
from storm_jax.estimators.time_course.shared import Parameters, fit_shared_parameters, select_panel
from storm_jax.estimators.time_course.timeline import (
    Schedule,
    Timeline,
    build_single_schedule,
    choose_knots,
)
from storm_jax.estimators.uncertainty import LogRate
from storm_jax.models.poisson import clip_to_positive

_NOT_CONVERGED_WARNING = (
    "The effects that all genes of the time course share did not converge, so the curves of all "
    "genes may share an error. If you know the labeling, pass lag= and efficiency=."
)


class _Member(NamedTuple):
    """One group in a joint fit of several."""

    group: int
    lineage: int = 0
    epoch_start: float = -np.inf
    """The time from which the group has decay rates of its own."""


class _CourseEffects(NamedTuple):
    """What the genes of one course share, by stratum of the study."""

    effects: SharedEffects
    uptake: Float[np.ndarray, " strata"]
    log_gamma_variance: float = 0.0
    """The variance that their errors add to every log decay rate."""
    converged: bool = True


@dataclass(frozen=True)
class TimeCourseEstimator(Estimator):
    has_relative_sizes: bool = False
    """Whether the size factors come from the counts, and so hide changes in the amount of RNA."""
    estimates_uptake: bool = False

    name = "time_course"
    input_names = ("has_relative_sizes", "estimates_uptake")
    estimates_labeling = True
    reads_time = True
    velocity_strategy = VelocityStrategy.TIME_COURSE

    def is_applicable(self, experiment: Experiment) -> bool:
        return bool(experiment.time.any())

    def select_groups(self, experiment: Experiment, grouping: Grouping) -> Grouping:
        """Unlabeled cells are included for their totals: at time 0, only those of the reference."""
        if not experiment.time.any() or np.isinf(experiment.duration).any():
            raise InputError(
                "Expected time=, the column of harvest times, and a known labeling time for "
                "method='time_course'. A chase alone needs method='chase', without time=."
            )
        labeled = super().select_groups(experiment, grouping)
        is_control = (experiment.size_factor > 0) & (experiment.duration == 0)
        is_control &= (grouping.group == grouping.reference) | (experiment.time > 0)
        is_control &= np.isin(grouping.group, labeled.group) | (experiment.time == 0)
        grouping = grouping.select_cells(is_control | (labeled.group >= 0))
        cells = grouping.group >= 0
        if not (np.ptp(experiment.time[cells]) or np.ptp(grouping.group[cells])):
            raise InputError(
                "Expected two or more harvests for time=, since one cannot show how genes were "
                "changing. Add unstimulated cells at time 0, or use compare with their group."
            )
        return grouping

    def estimate_labeling(self, study: Study, request: LabelingRequest) -> LabelingEstimate | None:
        all_genes = study.include_all_genes()
        courses = [_pool_groups(all_genes, groups) for groups in _list_courses(study)]
        # Conditions differ in their trends, so those are left to each gene.
        is_single = len(courses) == 1
        is_free = Parameters(is_single, is_single and self.has_relative_sizes, True, None)
        return estimate_effective_labeling(self.kinetics, study.design, courses, request, is_free)

    def fit(self, study: Study) -> dict[int, GroupFit]:
        courses, all_genes = _list_courses(study), study.include_all_genes()
        shared: dict[int, _CourseEffects] = {}
        for groups in courses:
            effects = self._fit_course_effects(study, _pool_groups(all_genes, groups))
            if len(courses) > 1:  # A difference between conditions is for `compare` to resolve.
                effects = effects._replace(
                    effects=effects.effects._replace(log_alpha=0, log_size=0)
                )
            shared |= dict.fromkeys(groups, effects)

        fits: dict[int, GroupFit] = {}
        for members in _build_fit_groups(study):
            fits = self._fit_members(study, members, shared) | fits
        is_labeled = study.experiment.labeled
        return {i: fits[i] for i, group in study.groups.items() if is_labeled[group.cells].any()}

    def _fit_course_effects(self, study: Study, sums: Sums) -> _CourseEffects:
        design, has_cells = study.design, sums.exposure.any(axis=(0, 2))
        harvests, durations = np.unique(design.harvest[has_cells]), design.began - design.ended
        is_labeled, panel = has_cells & (durations > 0), select_panel([sums])
        if panel is None or len(harvests) < 2:
            return _CourseEffects(SharedEffects(), np.ones(len(has_cells)))

        # Where durations differ, their differences are attributed to the lag.
        estimates_uptake = self.estimates_uptake and np.ptp(durations[is_labeled]) == 0
        is_free = Parameters(True, self.has_relative_sizes, estimates_uptake, (False, False))
        schedule = build_single_schedule(design, harvests)
        fit = fit_shared_parameters(self.kinetics, schedule, panel, is_free)
        log_uptake, log_size = fit.values.log_uptake, fit.values.log_size
        # The median harvest has the nominal label, and the first has the stated size factors.
        log_uptake = np.where(is_labeled, log_uptake - np.median(log_uptake[is_labeled]), 0)
        log_size = log_size - log_size[has_cells & (design.harvest == harvests[0])].mean()
        variance = float(fit.gamma_slopes @ fit.covariance @ fit.gamma_slopes)
        effects = fit.effects._replace(log_size=log_size)
        return _CourseEffects(effects, np.exp(log_uptake), variance, bool(fit.converged))

    def _fit_members(
        self, study: Study, members: list[_Member], shared: Mapping[int, _CourseEffects]
    ) -> dict[int, GroupFit]:
        layout = _JointLayout.from_members(study, members)
        last = shared[members[-1].group]
        uptake = layout.gather({index: course.uptake for index, course in shared.items()})
        schedule = layout.build_schedule(study, uptake)
        log_size = np.broadcast_to(last.effects.log_size, last.uptake.shape)[layout.level]
        effects = last.effects._replace(log_size=log_size)
        course = fit_course(
            schedule, layout.stack_sums(study), kinetics=self.kinetics, effects=effects
        )
        return {
            member.group: self._build_member_fit(
                study, layout, index, schedule.timeline, course, shared[member.group]
            )
            for index, member in enumerate(members)
        }

    def _build_member_fit(
        self,
        study: Study,
        layout: "_JointLayout",
        index: int,
        timeline: Timeline,
        course: CourseFit,
        shared: _CourseEffects,
    ) -> GroupFit:
        group, names = study.groups[layout.members[index].group], get_reported_names(self.kinetics)
        joint_rates = {
            name: jax.tree.map(itemgetter(np.s_[:, column]), course.log_rates)
            for column, name in enumerate(names, start=layout.get_epoch(index) * len(names))
        }
        influences = {
            member.group: {
                name: layout.scatter(rate.influence, other) for name, rate in joint_rates.items()
            }
            for other, member in enumerate(layout.members)
        }
        influence = influences.pop(layout.members[index].group)
        rates = {
            name: rate._replace(influence=influence[name]) for name, rate in joint_rates.items()
        }

        size_ratio = np.exp(shared.effects.log_size + 0 * shared.uptake)
        labeled_means = layout.scatter(np.split(course.means, 2, axis=-1)[0], index)
        is_member = layout.member == index
        knots = np.flatnonzero(timeline.route[is_member][0])
        fit = build_course_fit(group, course, rates, labeled_means * size_ratio[:, None], knots)
        curves = _include_sample_effects(
            fit.curves,
            timeline.end[knots],
            course.means[:, is_member].sum(axis=-1),
            study.design.harvest[layout.level[is_member]],
        )
        return fit._replace(
            curves=curves,
            shared_variance=shared.log_gamma_variance,
            warnings=() if shared.converged else (_NOT_CONVERGED_WARNING,),
            cross_influence=influences,
            cells={"size_factor": _rescale_size_factors(study, size_ratio)},
            stored={"course": _build_record(study, group, timeline.end[knots], shared)},
        )


class _JointLayout(NamedTuple):
    """The strata of several groups, concatenated and padded."""

    members: list[_Member]
    member: Int[np.ndarray, " strata"]
    """The index into `members` of each stratum, or -1 for padding."""
    level: Int[np.ndarray, " strata"]
    """Each stratum's index in the study."""
    study_stratum_count: int

    @classmethod
    def from_members(cls, study: Study, members: list[_Member]) -> "_JointLayout":
        levels = [np.unique(study.strata.level[study.groups[x.group].cells]) for x in members]
        member = np.repeat(np.arange(len(members)), list(map(len, levels)))
        size = round_up_size(len(member))
        member = pad_axis(member, size, constant_values=-1)
        level = pad_axis(np.concatenate(levels), size, mode="edge")
        return cls(members, member, level, len(study.design.harvest))

    def get_epoch(self, index: int) -> int:
        return self._list_epoch_starts().index(self.members[index].epoch_start)

    def _list_epoch_starts(self) -> list[float]:
        return sorted({member.epoch_start for member in self.members} | {-np.inf})

    def gather(self, by_group: Mapping[int, np.ndarray]) -> Float[np.ndarray, " strata"]:
        """Each stratum's value, from arrays over the strata of the study."""
        return np.stack([by_group[member.group] for member in self.members])[
            self.member, self.level
        ]

    def scatter(self, values: np.ndarray, index: int) -> np.ndarray:
        """One member's part of genes by strata, laid out as the strata of the study."""
        scattered = np.zeros((len(values), self.study_stratum_count, *values.shape[2:]))
        scattered[:, self.level[self.member == index]] = values[:, self.member == index]
        return scattered

    def stack_sums(self, study: Study) -> Sums:
        parts = [
            study.groups[member.group].sums.take_strata(self.level[self.member == index])
            for index, member in enumerate(self.members)
        ]
        values, products, saturated, n_cells = zip(*parts, strict=True)
        padded_values, padded_products = (
            pad_axis(np.concatenate(arrays, axis=1), len(self.level), axis=1)
            for arrays in (values, products)
        )
        return Sums(padded_values, padded_products, sum(saturated), sum(n_cells))

    def build_schedule(self, study: Study, uptake: Float[np.ndarray, " strata"]) -> Schedule:
        design = study.design.take_strata(self.level)._replace(uptake=uptake)
        lineage = np.array([member.lineage for member in self.members])[self.member]
        knots = [choose_knots(design.harvest[lineage == x]) for x in range(lineage.max() + 1)]
        timeline = Timeline.from_lineages(knots, lineage)
        epochs = np.array([self.get_epoch(index) for index in range(len(self.members))])
        for index in np.argsort(epochs):
            route = timeline.route[self.member == index][0]
            timeline.epoch[route & (timeline.end > self.members[index].epoch_start)] = epochs[index]
        epoch_count = len(self._list_epoch_starts())
        reported = (epochs[self.member] == np.arange(epoch_count)[:, None]).astype(float)
        return Schedule(design, timeline, reported)


def _list_courses(study: Study) -> list[list[int]]:
    """The indices of the groups in each series of harvests."""
    indices = list(study.groups)
    return [indices] if study.grouping.successive else [[index] for index in indices]


def _pool_groups(study: Study, indices: list[int]) -> Sums:
    return pool_sums(study.groups[index].sums for index in indices)


def _build_fit_groups(study: Study) -> list[list[_Member]]:
    """The groups to fit together. A group's result is that of the first fit that includes it."""
    reference, time = study.grouping.reference, study.experiment.time
    labeled_times = {
        index: time[study.experiment.labeled & group.cells] for index, group in study.groups.items()
    }
    if study.grouping.successive:
        first_times = {index: time[group.cells].min() for index, group in study.groups.items()}
        members, epoch_start = [], -np.inf
        for index in sorted(first_times, key=first_times.__getitem__):
            members.append(_Member(index, epoch_start=epoch_start))
            if len(labeled_times[index]):
                epoch_start = max(0, first_times[index])
        return [members]

    fit_groups = [[_Member(reference)]] if len(labeled_times.get(reference, ())) else []
    for index, times in labeled_times.items():
        if index == reference:
            continue
        if times.max() <= 0 or reference not in study.groups:
            fit_groups.append([_Member(index)])
        elif times.min() <= 0:  # The group has unstimulated cells of its own.
            fit_groups.append([_Member(index, epoch_start=0)])
        else:
            fit_groups.append([_Member(reference), _Member(index, lineage=1, epoch_start=0)])
    return fit_groups


def build_course_fit(
    group: Group, course: CourseFit, rates: dict[str, LogRate], labeled: np.ndarray, knots: Any
) -> GroupFit:
    """With the curves at the indices `knots`. `labeled` are the mean labeled counts by stratum."""
    new, total = (counts.sum(axis=(1, 2)) for counts in (group.sums.new, group.sums.total))
    on_bound = [is_on_bound(rate.value) for name, rate in rates.items() if name != "alpha"]
    statuses = {
        "no_counts": total <= 0,
        "not_converged": ~course.converged,
        "at_bound": np.any([*on_bound, new <= 0, new >= total], axis=0),
    }
    curves = {
        "transcription": course.alpha,
        "transcription_error": course.alpha_error,
        "expression": course.level.sum(axis=-1),
        "decaying": course.level[..., -1],
    }
    return GroupFit(
        group,
        rates | {"alpha": rates["alpha"].clip_variance(1 / new.clip(1))},
        statuses,
        compute_poisson_r2(group.sums, labeled),
        departed=course.changed,
        curves={name: values[:, knots] for name, values in curves.items()},
    )


def _include_sample_effects(
    curves: Mapping[str, np.ndarray],
    knots: Float[np.ndarray, " knots"],
    totals: Float[np.ndarray, "genes strata"],
    stratum_harvest: Float[np.ndarray, " strata"],
) -> dict[str, np.ndarray]:
    """Scale the curves so that they pass through the fitted `totals`, as the cells do."""
    harvests, harvest_index = np.unique(stratum_harvest.clip(0), return_inverse=True)
    level = curves["expression"] @ _build_interpolation(harvests, knots)
    sample_level = totals @ (np.eye(len(harvests))[harvest_index] / np.bincount(harvest_index))
    log_factor = np.log(clip_to_positive(sample_level) / clip_to_positive(level))
    factor = np.exp(log_factor @ _build_interpolation(knots, harvests))
    scaled = {name: curves[name] * factor for name in ("transcription", "expression", "decaying")}
    return {**curves, **scaled}


def _build_interpolation(
    queries: Float[np.ndarray, " queries"], grid: Float[np.ndarray, " grid"]
) -> Float[np.ndarray, "grid queries"]:
    return np.array([np.interp(queries, grid, unit) for unit in np.eye(len(grid))])


def _rescale_size_factors(study: Study, ratio: Float[np.ndarray, " strata"]) -> np.ndarray:
    """Cells that were not fitted have a ratio of 1."""
    return study.experiment.size_factor * np.append(ratio, 1)[study.strata.level]


def _build_record(
    study: Study, group: Group, knots: np.ndarray, shared: _CourseEffects
) -> dict[str, Any]:
    """The fields of `TimeCourseRecord`."""
    design = study.design
    # A harvest's uptake is that of its longest duration, and not that of its controls.
    order = np.argsort(design.ended - design.began, kind="stable")
    harvests, first = np.unique(design.harvest[order], return_index=True)
    return {
        "knots": knots,
        "harvests": harvests,
        "n_cells": (study.experiment.time[group.cells, None] == harvests).sum(axis=0),
        "uptake": shared.uptake[order[first]],
        "sample_noise": float(shared.effects.sample_noise),
    }
