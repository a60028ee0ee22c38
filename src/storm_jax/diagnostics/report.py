"""A fit as columns: rates, intervals, statuses, robustness and the selection for velocity."""

from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from _storm_common.errors import InputError
from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Design
from storm_jax.estimators.core.base import GroupFit
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.estimators.fitting import ExperimentFit
from storm_jax.estimators.measurement.intervals import (
    Margins,
    compute_gene_margins,
    compute_sampling_variance,
    compute_shared_margins,
    compute_shared_shifts,
)
from storm_jax.estimators.regression import LOG_BOUNDS, Values, get_reported_names
from storm_jax.estimators.steady_state import Transient
from storm_jax.estimators.uncertainty import PerGene
from storm_jax.models import Baseline
from storm_jax.models.kinetics import RATE_BOUNDS

STATUSES = (
    "ok",
    "no_past",
    "at_bound",
    "not_converged",
    "undetermined",
    "few_cells",
    "no_counts",
    "not_fitted",
)
"""In order of increasing severity."""
_USABLE_STATUSES = ("ok", "no_past", "at_bound")
_SCALE_GENE_COUNT = 1000
_NORMAL_QUANTILE = 1.96
_ROBUSTNESS_MAX_GAMMA = 1.5
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(64)


def build_gene_columns(
    fits: ExperimentFit, fit: GroupFit, selected_share: float
) -> dict[str, np.ndarray]:
    """The columns of `var` for one group, without their prefix."""
    kinetics, status = fits.estimator.kinetics, get_gene_status(fit)
    rates = {name: _exponentiate_rate(rate.value) for name, rate in fit.rates.items()}
    columns = {"alpha": rates["alpha"], "half_life": np.log(2) / rates["gamma"]}
    for name in get_reported_names(kinetics)[1:]:
        gene_specific, shared = _compute_margins(fits, fit, name)
        low, high = _build_interval(fit, name, np.hypot(gene_specific, shared))
        columns |= {name: rates[name], f"{name}_low": low, f"{name}_high": high}
        if name == "gamma":
            low, high = _build_interval(fit, name, gene_specific)
            columns |= {"gamma_relative_low": low, "gamma_relative_high": high}
    if fit.departed is not None:
        columns["departed"] = fit.departed
    columns |= {**fit.columns, "r2": fit.r2, "robustness": _compute_group_robustness(fits, fit)}
    for name, values in columns.items():
        columns[name] = np.where(status == "no_counts", get_missing_value(values), values)

    on_bound = [np.isin(rates[name], RATE_BOUNDS) for name in kinetics.rate_names]
    usable = np.isin(status, _USABLE_STATUSES) & ~np.any(on_bound, axis=0)
    selected = fits.estimator.select_genes(fit, usable, selected_share)
    return columns | {"selected": selected, "status": status}


def build_label_columns(fits: ExperimentFit, experiment: Experiment) -> dict[str, np.ndarray]:
    """Each fitted gene's background and efficiency, averaged over the labeled cells."""
    factors = experiment.get_gene_factors().take_genes(experiment.columns)
    weights = experiment.size_factor * experiment.labeled

    def average(values: np.ndarray, table: np.ndarray) -> PerGene:
        return np.bincount(factors.row, weights * values, len(table)) @ table / weights.sum()

    background = average(experiment.background, factors.background)
    gain = average(experiment.efficiency - experiment.background, factors.gain)
    log_error = np.sqrt(fits.measurement.genes.efficiency_variance[experiment.columns])
    return {
        "background": background,
        "efficiency": (background + gain).clip(max=1),
        "efficiency_error": gain * log_error,
    }


def get_missing_value(column: np.ndarray) -> float | bool:
    return False if column.dtype == bool else np.nan


def validate_selected_share(selected_share: float) -> None:
    if not (isinstance(selected_share, Real) and 0 < selected_share <= 1):
        raise InputError(f"Expected selected_share above 0 and at most 1; got {selected_share!r}.")


def get_gene_status(fit: GroupFit) -> Shaped[np.ndarray, " genes"]:
    """The most severe status of each gene."""
    names = [name for name in STATUSES[::-1] if name in fit.statuses]
    return np.select([fit.statuses[name] for name in names], names, "ok")


def _exponentiate_rate(log_rate: PerGene) -> PerGene:
    """The rate, equal to `RATE_BOUNDS` exactly where it is on a bound."""
    on_bounds = [np.abs(log_rate - bound) <= 1e-9 for bound in LOG_BOUNDS]
    return np.select(on_bounds, RATE_BOUNDS, np.exp(log_rate))


def _compute_margins(fits: ExperimentFit, fit: GroupFit, name: str) -> tuple[Margins, Margins]:
    """The gene's own margins, and those that it shares with all genes."""
    rate = (fit.interval_rates or fit.rates)[name]
    arguments = (fits.measurement, fits.study, fit, rate)
    variance = compute_sampling_variance(*arguments)
    center = _exponentiate_rate(rate.value)
    low, high = fits.estimator.compute_interval(fits.study, fit.group, center, variance)
    sampling = np.log([center / low, high / center])
    gene_specific = np.hypot(sampling, compute_gene_margins(*arguments))
    shared = compute_shared_margins(compute_shared_shifts(*arguments))
    return gene_specific, np.hypot(shared, _NORMAL_QUANTILE * np.sqrt(fit.shared_variance))


def _build_interval(fit: GroupFit, name: str, margins: Margins) -> tuple[PerGene, PerGene]:
    """Within the bounds of the rates, and extended to hold the reported rate."""
    center = _exponentiate_rate((fit.interval_rates or fit.rates)[name].value)
    low, high = (center * np.exp(margins.clip(max=np.ptp(LOG_BOUNDS)) * [[-1], [1]])).clip(
        *RATE_BOUNDS
    )
    rate = _exponentiate_rate(fit.rates[name].value)
    return np.minimum(low, rate), np.maximum(high, rate)


def compute_common_scale(fits: ExperimentFit) -> tuple[float, float]:
    """The 95% interval of the factor on the median gene's gamma, due to shared errors alone."""
    fit = max(fits.by_group.values(), key=lambda fit: fit.group.cells.sum())
    rate = fit.rates["gamma"]
    usable = np.flatnonzero(np.isin(get_gene_status(fit), ("ok", "no_past")))
    if not len(usable):
        return 1.0, 1.0
    shifts = compute_shared_shifts(
        fits.measurement, fits.study, fit, rate, usable[:_SCALE_GENE_COUNT]
    )
    lower, upper = compute_shared_margins(np.median(shifts, axis=0, keepdims=True))[:, 0]
    variance = np.median(np.broadcast_to(fit.shared_variance, len(rate.value))[usable])
    lower, upper = np.hypot([lower, upper], _NORMAL_QUANTILE * np.sqrt(variance))
    return float(np.exp(-lower)), float(np.exp(upper))


def _compute_group_robustness(fits: ExperimentFit, fit: GroupFit) -> PerGene:
    """NaN unless the group is a pulse of several durations."""
    experiment, cells = fits.study.experiment, fit.group.cells
    if not (experiment.pulsed[cells].all() and np.ptp(experiment.duration[cells])):
        return np.full(len(fit.r2), np.nan)
    # Adding the channels multiplies the exposure by a constant, which alpha absorbs.
    values = fit.group.sums.values.sum(axis=-1, keepdims=True)
    return compute_robustness(fits.study.design, values)


@vectorize_genes
def compute_robustness(design: Design, values: Values) -> Float[Array, ""]:
    """The L1 norm of the slope of Baseline's log-likelihood along the alpha-stationary line."""

    def compute_profile_likelihood(gamma: Array) -> Array:
        model = Baseline(jnp.ones(()), gamma)
        return Transient.terms(model, design, values).compute_log_likelihood()

    half_width = _ROBUSTNESS_MAX_GAMMA / 2
    gammas = half_width * (_QUADRATURE_NODES + 1)
    slopes = jax.vmap(jax.jacfwd(compute_profile_likelihood))(gammas)
    return half_width * jnp.abs(slopes) @ _QUADRATURE_WEIGHTS
