"""The estimators and count models that `method=` and `model=` name."""

from typing import Any

from _storm_common.errors import InputError, require_choice
from storm_jax.data.experiment import Experiment
from storm_jax.estimators.core.base import Estimator
from storm_jax.estimators.count_models import CountModel, SwitchingCounts
from storm_jax.estimators.custom_counts import CustomCounts
from storm_jax.estimators.past_state.estimator import PastState
from storm_jax.estimators.steady_state import Chase, SteadyState, Transient
from storm_jax.estimators.time_course.estimator import TimeCourseEstimator
from storm_jax.estimators.trajectory.estimator import TrajectoryEstimator
from storm_jax.estimators.two_stage import TwoStage
from storm_jax.models import Baseline, Splicing

_BY_PREFERENCE: list[type[Estimator]] = [
    TrajectoryEstimator,
    Chase,
    TimeCourseEstimator,
    PastState,
    SteadyState,
    Transient,
    TwoStage,
]
ESTIMATORS = {estimator.name: estimator for estimator in _BY_PREFERENCE}
MODELS = {
    "baseline": CountModel(Baseline),
    "splicing": CountModel(Splicing),
    "switching": SwitchingCounts(),
}


def get_count_model(model: Any) -> CountModel:
    """A built-in model by name, or a wrapper of the user's module."""
    if not isinstance(model, str):
        return CustomCounts.from_model(model)
    require_choice("model", model, MODELS)
    return MODELS[model]


def get_model_name(model: Any) -> str:
    return model if isinstance(model, str) else type(model).__name__


def get_candidate_estimators(model: Any, method: str, ordering: Any = None) -> list[Estimator]:
    """The estimator that `method` names, or for "auto" all that fit `model`, by preference.

    With an `ordering` of the cells, only the estimators that read one are candidates.
    """
    count_model = get_count_model(model)
    inputs = {} if ordering is None else {"ordering": ordering}
    classes = {
        name: estimator
        for name, estimator in ESTIMATORS.items()
        if count_model.accepts(estimator) and ("ordering" in estimator.input_names) == bool(inputs)
    }
    model_name = get_model_name(model)
    if not classes:
        raise InputError(f"Expected model='baseline' with trajectory=; got {model_name!r}.")
    context = "with trajectory=" if inputs else f"for model={model_name!r}"
    require_choice(f"the method {context}", method, ("auto", *classes))
    return [
        estimator(count_model.kinetics, **inputs)
        for name, estimator in classes.items()
        if method in ("auto", name)
    ]


def choose_estimator(experiment: Experiment, candidates: list[Estimator]) -> Estimator:
    """The first applicable candidate, or else the first, which reports what the data lack."""
    applicable = (candidate for candidate in candidates if candidate.is_applicable(experiment))
    return next(applicable, candidates[0])
