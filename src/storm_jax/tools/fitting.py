"""From an AnnData to fitted groups: the steps that `fit`, `rates_by_group` and `compare` share."""

import logging
from numbers import Integral
from typing import Any, NamedTuple

import anndata as ad
import numpy as np

from _storm_common.errors import InputError, require_choice
from storm_jax.data.ordering import Ordering
from storm_jax.estimators.core.base import Estimator
from storm_jax.estimators.core.study import Grouping
from storm_jax.estimators.count_models import CountModel
from storm_jax.estimators.fitting import ExperimentFit, fit_groups
from storm_jax.estimators.registry import (
    choose_estimator,
    get_candidate_estimators,
    get_count_model,
)
from storm_jax.estimators.two_stage import ScveloFit, convert_scvelo_fit
from storm_jax.io.loading import LoadedExperiment, load_experiment, validate_labels
from storm_jax.io.options import Options
from storm_jax.io.scvelo import read_scvelo_fit

logger = logging.getLogger(__name__)


class FitRequest(NamedTuple):
    """A validated experiment, and the model and estimator to fit to it."""

    loaded: LoadedExperiment
    grouping: Grouping
    count_model: CountModel
    estimator: Estimator
    seed: int


def fit_adata(
    adata: ad.AnnData, grouping: Grouping | None, **options: Any
) -> tuple[LoadedExperiment, ExperimentFit]:
    """`prepare_fit`, then `run_fit`."""
    return run_fit(prepare_fit(adata, grouping, **options))


def prepare_fit(
    adata: ad.AnnData,
    grouping: Grouping | None,
    *,
    model: Any = "baseline",
    method: str = "auto",
    first_stage: str = "own",
    ordering: Ordering | None = None,
    seed: int | None = 0,
    **keywords: Any,
) -> FitRequest:
    """Validate the input and choose the estimator. The default `grouping` is one group."""
    options, count_model = Options.from_keywords(keywords), get_count_model(model)
    candidates = get_candidate_estimators(model, method, ordering)
    _validate_first_stage(first_stage, method, candidates, is_grouped=grouping is not None)
    if ordering is not None and options.time is not None:
        raise InputError("Expected time= or trajectory=, not both. Prefer time= if it is known.")
    seed = resolve_seed(seed)

    is_chase = all(candidate.is_chase for candidate in candidates)
    loaded = load_experiment(adata, options, count_model.kinetics, is_chase)
    grouping = grouping or Grouping.create_single_group(adata.n_obs)
    experiment = validate_labels(adata, loaded, options, grouping.group)
    estimator = choose_estimator(experiment, candidates)
    if method == "auto" and estimator.fallback_warning:
        logger.warning(f"Using method={estimator.name!r}: {estimator.fallback_warning}")
    inputs = {
        "has_relative_sizes": options.size_factor is None,
        "has_summed_sizes": loaded.size_factors.is_row_sum,
        "estimates_uptake": loaded.corrections.request.allowed[1],
    }
    estimator = estimator.configure(
        **{name: value for name, value in inputs.items() if name in estimator.input_names}
    )
    if first_stage == "scvelo":
        genes, arrays = read_scvelo_fit(adata, experiment.columns)
        experiment = experiment.select_genes(genes)
        estimator = estimator.configure(first_stage=convert_scvelo_fit(ScveloFit(*arrays)))
    return FitRequest(
        loaded._replace(experiment=experiment), grouping, count_model, estimator, seed
    )


def run_fit(request: FitRequest) -> tuple[LoadedExperiment, ExperimentFit]:
    loaded, grouping, count_model, estimator, seed = request
    labeling_request = loaded.corrections.request
    fits = fit_groups(loaded.experiment, count_model, estimator, grouping, labeling_request, seed)
    return loaded, fits


def resolve_seed(seed: int | None) -> int:
    """The user's `seed`, or for None a random one, which the record keeps."""
    if seed is None:
        return int(np.random.default_rng().integers(2**31))
    if not isinstance(seed, Integral):
        raise InputError(f"Expected seed to be an integer or None; got {seed!r}.")
    return int(seed)


def _validate_first_stage(
    first_stage: str, method: str, candidates: list[Estimator], is_grouped: bool
) -> None:
    if is_grouped:
        require_choice("first_stage, which is fitted for each group,", first_stage, ("own",))
    require_choice("first_stage", first_stage, ("own", "scvelo"))
    if first_stage != "own" and any("first_stage" not in x.input_names for x in candidates):
        raise InputError(f"Expected method='two_stage' with first_stage=; got {method!r}.")
