"""The effective efficiency and lag of a time course, measured against its harvest times.

Totals change between harvests at a speed in true hours, which new and old RNA must account for.
That determines the scale of the label only if the harvests resolve the change. Otherwise the prior
supplies the speed, and a short label absorbs its error. So every estimate is made under two
different choices of knots and prior, and is kept only if both support it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.interpolate import Akima1DInterpolator

from storm_jax.data.labeling import LabelingRequest
from storm_jax.data.strata import Design, Labeling
from storm_jax.data.sums import Sums
from storm_jax.estimators.core.base import LabelingEstimate
from storm_jax.estimators.time_course.course import fit_course
from storm_jax.estimators.time_course.shared import (
    Parameters,
    SharedFit,
    fit_shared_parameters,
    select_panel,
)
from storm_jax.estimators.time_course.timeline import Schedule, build_single_schedule
from storm_jax.models.channels import Kinetics

_EFFICIENCY, _LAG = range(2)
_ALTERNATIVE_KNOT_POSITION, _ALTERNATIVE_RESPONSE_FRACTION = 0.8, 0.25
"""In the alternative, alpha responds promptly, and says little of the time between harvests."""
_LOG_SCALES = -0.36 * np.arange(9)
_MAX_GENE_LOG_LIKELIHOOD = 5.0
"""The most that one gene contributes to the difference between two neighbouring scales."""
_MIN_GAIN = 0.5
"""In log marginal likelihood per gene. Unresolved changes give a perfect label up to 0.3."""
_MIN_EFFICIENCY_GAIN = 0.1
_EFFECTIVE_GENE_COUNT = 6
"""The prior's error is shared by all genes, so their evidence counts as that of this many."""
_MIN_Z_SCORE = 3.0
_SYSTEMATIC_ERRORS = np.array([0.01, 0.025])
"""Of the efficiency and of the lag in hours, from changing genes, however many there are."""


class _Problem(NamedTuple):
    """A panel of genes under one choice of knots and prior."""

    kinetics: Kinetics
    schedule: Schedule
    panel: Sums
    is_free: Parameters

    def fit_shared(self, labeling: Labeling, is_free: ArrayLike = (False, False)) -> SharedFit:
        schedule = self.schedule._replace(design=self.schedule.design._replace(labeling=labeling))
        flags = self.is_free._replace(labeling=np.array(is_free))
        return fit_shared_parameters(self.kinetics, schedule, self.panel, flags)

    def compute_marginals(self, labeling: Labeling) -> Float[np.ndarray, " genes"]:
        shared = self.fit_shared(labeling)
        schedule = shared.apply_labeling(self.schedule)
        fit = fit_course(schedule, self.panel, kinetics=self.kinetics, effects=shared.effects)
        return fit.marginal


def estimate_effective_labeling(
    kinetics: Kinetics,
    design: Design,
    courses: Sequence[Sums],
    request: LabelingRequest,
    is_free: Parameters,
) -> LabelingEstimate | None:
    """Estimate what `request` allows. The result is None if the harvests show no correction."""
    panel = select_panel(courses)
    if panel is None or not any(request.allowed):
        return None
    has_cells = panel.exposure.any(axis=(0, 2))
    harvests, durations = np.unique(design.harvest[has_cells]), design.began - design.ended
    durations = np.unique(durations[has_cells & (durations > 0)])
    response_hours = _ALTERNATIVE_RESPONSE_FRACTION * np.min(
        harvests, where=harvests > 0, initial=1e9
    )
    problems = [
        _Problem(kinetics, schedule, panel, is_free)
        for schedule in (
            build_single_schedule(design, harvests),
            build_single_schedule(design, harvests, _ALTERNATIVE_KNOT_POSITION, response_hours),
        )
    ]
    if len(durations) > 1:
        return _estimate_from_durations(problems, design.labeling, request)
    if len(harvests) > 2:
        return _estimate_from_harvests(problems, design.labeling, request, durations[0])
    return None


def _estimate_from_durations(
    problems: list[_Problem], assumed: Labeling, request: LabelingRequest
) -> LabelingEstimate | None:
    """Fit both parameters, and fix those that are not significant, the least significant first."""
    is_free, is_forced = np.array(request.allowed), np.array(request.forced)
    # Under a long label, rough transcription can mimic a low efficiency, and a search that starts
    # from a perfect label stays there. So it starts from the efficiency's lower bound.
    lower_bound = np.array([_get_highest_fraction(problems[0].panel), assumed.lag])
    while is_free.any():
        start = Labeling(*np.where(is_free, np.minimum(lower_bound, assumed), assumed))
        # A free uptake would let the joint maximum drift towards a short label. So it is fixed
        # for the estimate, and free for the covariance.
        default, alternative = (
            problem._replace(is_free=problem.is_free._replace(log_uptake=False)).fit_shared(
                start, is_free
            )
            for problem in problems
        )
        estimate = default.values.labeling
        disagreement = estimate - alternative.values.labeling
        covariance = problems[0].fit_shared(Labeling(*estimate), is_free).covariance[-2:, -2:]
        covariance = covariance + np.outer(disagreement, disagreement)
        covariance += np.diag(is_free * _SYSTEMATIC_ERRORS**2)
        z_scores = np.abs(estimate - assumed) / np.sqrt(np.diag(covariance) + ~is_free)
        z_scores = np.where(is_free & ~is_forced, z_scores, np.inf)
        if z_scores.min() >= _MIN_Z_SCORE:
            return LabelingEstimate(Labeling(*estimate), covariance)
        is_free[z_scores.argmin()] = False
    return None


class _ScaleProfile(NamedTuple):
    """The marginal likelihood along the first few of `_LOG_SCALES`."""

    gains: Float[np.ndarray, " scales"]
    """Per gene, relative to a scale of 1."""
    best_marginals: Float[np.ndarray, " genes"]


def _estimate_from_harvests(
    problems: list[_Problem], assumed: Labeling, request: LabelingRequest, duration: float
) -> LabelingEstimate | None:
    """With one duration, a lag and a low efficiency differ only in how the fastest genes saturate.

    The scale is attributed to the lag unless the efficiency fits better. This needs the marginal
    likelihood: the joint maximum favours a short label, under which alpha need not be as rough.
    """

    def rescale(parameter: int, log_scale: float) -> Labeling:
        if parameter == _EFFICIENCY:
            return assumed._replace(efficiency=assumed.efficiency * np.exp(log_scale))
        return assumed._replace(lag=duration - (duration - assumed.lag) * np.exp(log_scale))

    def compute_profile(problem: _Problem, parameter: int) -> _ScaleProfile:
        """Descend the scales until the likelihood has clearly passed its peak."""
        best = previous = problem.compute_marginals(assumed)
        gains = [0.0]
        for log_scale in _LOG_SCALES[1:]:
            marginals = problem.compute_marginals(rescale(parameter, log_scale))
            gains.append(gains[-1] + _compute_gain(marginals, previous))
            best, previous = marginals if gains[-1] == max(gains) else best, marginals
            if gains[-1] < max(gains) - (_MIN_GAIN if max(gains) > _MIN_GAIN else 0):
                break
        return _ScaleProfile(np.array(gains), best)

    is_forced = any(request.forced)
    is_candidate = request.forced if is_forced else request.allowed
    parameter = _LAG if is_candidate[_LAG] else _EFFICIENCY
    default = compute_profile(problems[0], parameter)
    if default.gains.max() < _MIN_GAIN and not is_forced:
        return None
    lowest_efficiency = _get_highest_fraction(problems[0].panel) / 2
    peak_efficiency = rescale(_EFFICIENCY, _LOG_SCALES[default.gains.argmax()]).efficiency
    if all(is_candidate) and peak_efficiency > lowest_efficiency:
        by_efficiency = compute_profile(problems[0], _EFFICIENCY)
        gain = _compute_gain(by_efficiency.best_marginals, default.best_marginals)
        if gain > _MIN_EFFICIENCY_GAIN:
            parameter, default = _EFFICIENCY, by_efficiency
    alternative = compute_profile(problems[1], parameter)
    if alternative.gains.max() < _MIN_GAIN and not is_forced:
        return None

    log_scale, error = _summarize_profiles([default, alternative])
    labeling = rescale(parameter, log_scale)
    slope = labeling.efficiency if parameter == _EFFICIENCY else duration - labeling.lag
    covariance = np.diag(np.arange(2) == parameter) * (slope * error) ** 2
    return LabelingEstimate(labeling, covariance)


def _summarize_profiles(profiles: list[_ScaleProfile]) -> tuple[float, float]:
    """The posterior mean and standard deviation of the log scale, over both choices of prior."""
    grid = np.linspace(_LOG_SCALES[-1], 0, 300)
    posterior = np.zeros_like(grid)
    for gains, _ in profiles:
        curve = Akima1DInterpolator(-_LOG_SCALES[: len(gains)], gains, method="makima")(-grid)
        # The prior of the log scale is a standard normal, truncated at a perfect label.
        log_density = _EFFECTIVE_GENE_COUNT * (curve - gains.max()) - grid**2 / 2
        density = np.nan_to_num(np.exp(log_density))
        posterior += density / density.sum()
    mean = np.average(grid, weights=posterior)
    return float(mean), float(np.sqrt(np.average((grid - mean) ** 2, weights=posterior)))


def _compute_gain(marginals: np.ndarray, baseline: np.ndarray) -> float:
    limit = _MAX_GENE_LOG_LIKELIHOOD
    return float((marginals - baseline).clip(-limit, limit).mean())


def _get_highest_fraction(panel: Sums) -> float:
    """The labeled fraction that 2% of the genes exceed, in the stratum where that is highest."""
    fractions = panel.new.sum(axis=2) / (panel.total.sum(axis=2) + 1)
    return float(np.quantile(fractions, 0.98, axis=0).max())
