"""From a validated experiment to rates: the measurement model, sums, then each group's fit."""

from typing import NamedTuple

import numpy as np

from _storm_common.errors import InputError
from storm_jax.data.experiment import Experiment
from storm_jax.data.labeling import LabelingRequest
from storm_jax.estimators.core.base import Estimator, GroupFit
from storm_jax.estimators.core.study import Grouping, Study
from storm_jax.estimators.count_models import CountModel
from storm_jax.estimators.measurement.fitting import MIN_GENE_COUNT, fit_measurement_model
from storm_jax.estimators.measurement.model import MeasurementModel

_MAX_LABELED_REPLICATE_COUNT = 32
"""Up to this many replicates each have their own efficiency. Those of more average out."""


class ExperimentFit(NamedTuple):
    """The fit of one model, by one estimator, to every group of an experiment."""

    study: Study
    estimator: Estimator
    measurement: MeasurementModel
    by_group: dict[int, GroupFit]
    """Of the groups that have enough cells and durations."""


def fit_groups(
    experiment: Experiment,
    model: CountModel,
    estimator: Estimator,
    grouping: Grouping,
    request: LabelingRequest,
    seed: int,
) -> ExperimentFit:
    experiment = model.prepare(experiment)
    if not estimator.estimates_labeling:
        request = request.restrict_to_forced()
    if model.reads_raw_counts:
        request = request.restrict_to_shared()
    if grouping.replicate.max() < _MAX_LABELED_REPLICATE_COUNT:
        sample = request.sample + (request.sample.max() + 1) * grouping.replicate
        request = request._replace(sample=sample)
    request = request._replace(excludes_outlier_cells=estimator.excludes_outlier_cells)
    stated_group = grouping.group
    grouping = _select_groups(experiment, estimator, grouping, request.lag)
    group = np.where(request.is_control, stated_group, grouping.group)
    measurement = fit_measurement_model(experiment, group, request)

    estimate = measurement.estimate
    needs_totals = estimator.reads_old or estimator.is_chase
    study = Study.from_experiment(
        measurement.apply(experiment), grouping, float(estimate.lag), needs_totals, seed
    )
    ended = (study.design.ended - estimate.washout_delay).clip(0)
    study = study.replace_labeling(study.design.labeling, ended=ended)
    estimator = estimator.prepare(study)
    study, measurement = _refine_measurement(study, estimator, measurement, request)
    _require_estimates(measurement, request)

    fits = estimator.fit(study)
    refined = {index: model.refine(study, estimator, fit) for index, fit in fits.items()}
    return ExperimentFit(study, estimator, measurement, refined)


def _select_groups(
    experiment: Experiment, estimator: Estimator, grouping: Grouping, lag: float
) -> Grouping:
    if experiment.time.any() and not estimator.reads_time:
        raise InputError(
            f"Expected no time= with method={estimator.name!r}, which cannot use it. It needs "
            "method='time_course', with model='baseline' or 'splicing'."
        )
    max_duration = experiment.duration.max()
    if 0 < max_duration <= lag:
        raise InputError(
            f"Expected a lag below the longest duration, {max_duration:g} h; got {lag:g} h."
        )
    grouping = grouping.select_cells(~experiment.labeled | (experiment.duration > lag))
    return estimator.select_groups(experiment, grouping)


def _refine_measurement(
    study: Study, estimator: Estimator, measurement: MeasurementModel, request: LabelingRequest
) -> tuple[Study, MeasurementModel]:
    """A time course can measure the common scale of the label against its harvest times."""
    estimate = estimator.estimate_labeling(study, request)
    if estimate is None:
        return study, measurement
    measurement = measurement.replace_scale(study.design.labeling, *estimate)
    return study.replace_labeling(estimate.labeling), measurement


def _require_estimates(measurement: MeasurementModel, request: LabelingRequest) -> None:
    tested = measurement.tested
    is_measured = (tested.efficiency or measurement.is_bounded, tested.lag)
    if (np.array(request.forced) > is_measured).any():
        raise InputError(
            f"Expected two or more durations above 0, and {MIN_GENE_COUNT} well-covered genes, to "
            "estimate the efficiency or the lag. Give it as a number."
        )
