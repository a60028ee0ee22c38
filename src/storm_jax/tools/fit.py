"""`tl.fit`, which estimates the rates of every gene, and its default estimator as a module."""

import logging
from typing import Any

import anndata as ad
import pandas as pd

from _storm_common.annotations import Genes, require_key
from _storm_common.errors import InputError, format_values, require_choice
from storm_jax.data.states import build_reference_states
from storm_jax.data.strata import Strata
from storm_jax.diagnostics.report import (
    build_gene_columns,
    build_label_columns,
    validate_selected_share,
)
from storm_jax.estimators.past_state.estimator import PastStateModel
from storm_jax.estimators.registry import get_model_name
from storm_jax.io.layouts import Roles
from storm_jax.io.options import Setting
from storm_jax.io.trajectory import read_ordering
from storm_jax.tools.fitting import fit_adata, prepare_fit
from storm_jax.tools.record import (
    UNITS,
    FitRecord,
    get_stated_durations,
    validate_key_available,
    write_fit,
)
from storm_jax.tools.summary import build_fit_settings, collect_warnings, list_warnings, log_summary

logger = logging.getLogger(__name__)


def fit(
    adata: ad.AnnData,
    *,
    duration: Setting,
    time: str | None = None,
    trajectory: str | None = None,
    sample: str | None = None,
    pulse_duration: Setting | None = None,
    unit: str | None = None,
    model: Any = "baseline",
    method: str = "auto",
    size_factor: Setting | None = None,
    genes: Genes = None,
    layers: Roles | None = None,
    background: Setting | None = None,
    efficiency: Setting | None = None,
    lag: Setting | None = None,
    washout_delay: Setting | None = None,
    dropout: float | None = None,
    selected_share: float = 0.4,
    first_stage: str = "own",
    key_added: str = "storm",
    seed: int | None = 0,
) -> None:
    """Fit transcription, degradation and splicing rates, per hour.

    Parameters
    ----------
    adata
        Cells by genes, with raw labeling counts in its layers.
    duration
        The labeling time: a column of `obs` or one number. In a chase it is the time since the
        label was washed out. Controls have the duration "no4sU", or 0 in a pulse.
    time
        A column of `obs` with the time from the stimulus to each cell's harvest. Give it whenever
        cells were perturbed and harvested at known times.
    trajectory
        The key of a CSHMM fit, or a column of `obs` with the pseudotime of one lineage. Its hours
        are learnt from the labels, and written to `obs` as `hours` and `path`. See `path_hours`.
    sample
        The column of `obs` that names the independently labeled samples or batches. Each gets its
        own efficiency. By default a bulk row is a sample, and so are the cells of one duration
        and harvest.
    pulse_duration
        How long the cells of a chase had been labeled. With it, the pulse and chase cells that
        `obs["exp_type"]` tells apart are fitted together.
    unit
        "h", "min", "s" or "d", for durations and times that carry none. Required if any duration
        is above 12.
    model
        "baseline", "splicing" (needs four layers), "switching" (zero-inflated), or an equinox
        module of your own with `log_prob` and `bounds`, as in `storm.estimate`.
    method
        "time_course", "past_state", "steady_state", "transient", "two_stage" or "chase". "auto"
        takes the most accurate one that the data allow.
    size_factor
        A column of `obs` or one number, used as it is. By default each cell's total count over
        the median, so alpha is relative to the transcriptome and gamma includes dilution by growth.
        Bulk samples get the median of ratios.
    genes
        Names or a mask. The other genes get the status "not_fitted".
    layers
        Which layer holds which count, such as `{"new": "labeled", "total": "X"}`. The keys are
        `new` with `total` or `old`, or `ul`, `sl`, `uu` and `su`. By default, found by name.
    background
        The probability that an old molecule reads as labeled: a number, a column of `obs` or
        "estimate". By default each gene's is measured in the controls.
    efficiency
        The probability that a new molecule reads as labeled: a number, a column of `obs` or
        "estimate". By default it is estimated by gene and by sample, and is 1 unless the data
        show less.
    lag, washout_delay
        How long the label takes to reach new RNA, and in a chase to leave it: hours, a time such
        as "45 min", or "estimate". By default they are estimated, and 0 unless the data show more.
    dropout
        The fraction of labeled RNA that is lost before it is counted. By default it is estimated
        from the total counts, and 0 unless the data show more.
    selected_share
        The share of genes that "transient" and "two_stage" select, by goodness of fit.
    first_stage
        For "two_stage": "own" fits the dynamical model here. "scvelo" takes it from the `fit_*`
        results of `scvelo.tl.recover_dynamics`, and fits only the genes that have them.
    key_added
        The prefix of what is written.
    seed
        For the states of "past_state" and "two_stage". None draws one, and `uns` records it.

    Returns
    -------
    None. Writes `alpha` (detected counts per hour at size factor 1), `gamma`, `half_life`,
    `gamma_low`, `gamma_high`, `r2`, `robustness`, `selected` and `status` to `var`, with `beta`,
    `gamma_s` and their intervals, or `p_off`, by model, and `departed` (from the steady state) by
    method; `size_factor` and `duration` to `obs`; and the settings to `uns[key_added]`.

    The measurement model is in `background` and `efficiency` of `var` and of `obs`, and in `uns`.
    The intervals include its uncertainty. `uns[key_added]["common_scale"]` is the part that all
    genes share, and `gamma_relative_low` and `gamma_relative_high` are the intervals without it.
    """
    require_key(key_added)
    validate_selected_share(selected_share)
    validate_key_available(adata, key_added)
    options: dict[str, Any] = {
        "duration": duration,
        "time": time,
        "sample": sample,
        "pulse_duration": pulse_duration,
        "unit": unit,
        "size_factor": size_factor,
    }
    with collect_warnings() as input_warnings:
        loaded, fits = fit_adata(
            adata,
            None,
            model=model,
            method=method,
            first_stage=first_stage,
            ordering=None if trajectory is None else read_ordering(adata, trajectory),
            seed=seed,
            layers=layers,
            genes=genes,
            background=background,
            efficiency=efficiency,
            lag=lag,
            washout_delay=washout_delay,
            dropout=dropout,
            **options,
        )
    (group_fit,) = fits.by_group.values()
    columns = build_gene_columns(fits, group_fit, selected_share)
    experiment = fits.measurement.apply(loaded.experiment)
    columns |= build_label_columns(fits, experiment)

    if not isinstance(duration, str):
        options |= {"duration": get_stated_durations(loaded.experiment).max(), "unit": "h"}
    options |= {
        "model": get_model_name(model),
        "trajectory": trajectory,
        "selected_share": selected_share,
        "first_stage": first_stage if "first_stage" in fits.estimator.input_names else None,
        "seed": fits.study.seed,
        "units": UNITS,
        "assumptions": list(group_fit.assumptions),
        "warnings": input_warnings + list_warnings(fits),
    }
    record = FitRecord.from_mapping(
        options | build_fit_settings(loaded, fits) | {**group_fit.stored}
    )
    write_fit(adata, key_added, record, experiment, group_fit, columns)
    log_summary(loaded, fits, columns["status"])
    for assumption in group_fit.assumptions:
        logger.info(assumption)


def past_states(
    adata: ad.AnnData,
    *,
    duration: Setting,
    model: str = "baseline",
    seed: int | None = 0,
    **options: Any,
) -> tuple[PastStateModel, pd.Index]:
    """Fix the cells and reference states of `method="past_state"`, so that JAX can take over.

    Parameters
    ----------
    duration, model, seed, **options
        As in `fit`. The options are `unit`, `size_factor`, `layers` and `background`.

    Returns
    -------
    A module, and the names of its genes: the 2,000 most variable, in up to 8,000 cells.
    `module.rates(efficiency, lag)` gives the fitted model and `module.trace(efficiency, lag)` the
    states that the cells were in. Both pass through `jit`, and through `grad` in their arguments.
    """
    require_choice("model", model, ("baseline", "splicing"))
    if unsupported := options.keys() & {"time", "lag", "efficiency", "genes"}:
        raise InputError(
            f"Expected no {format_values(sorted(unsupported))} in past_states. Pass efficiency and "
            "lag to the module's rates()."
        )
    loaded, grouping, _, estimator, seed = prepare_fit(
        adata,
        None,
        model=model,
        method="past_state",
        seed=seed,
        duration=duration,
        efficiency=1.0,
        **options,
    )
    experiment = loaded.experiment
    group = estimator.select_groups(experiment, grouping).group
    states = build_reference_states(experiment, group, seed)
    strata = Strata.from_experiment(experiment, group >= 0)
    module = PastStateModel.from_states(estimator.regression, states, strata)
    return module.convert_to_jax(), adata.var_names[states.genes]
