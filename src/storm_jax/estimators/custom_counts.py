"""Maximum likelihood over single cells, for any count model with `log_prob` and `bounds`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import sparse

from _storm_common.blocks import map_in_threads
from _storm_common.compiling import enable_x64
from _storm_common.errors import InputError
from _storm_common.memory import require_memory
from _storm_common.solver import Vector, solve_argmin
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.strata import Design
from storm_jax.estimators.core.base import Estimator, GroupFit
from storm_jax.estimators.core.study import Study
from storm_jax.estimators.count_models import CountModel, require_no_background
from storm_jax.estimators.regression import compute_labeled_mean
from storm_jax.estimators.steady_state import compute_unlabeled_mean
from storm_jax.estimators.uncertainty import invert_information
from storm_jax.models import Baseline, Bursting, Splicing
from storm_jax.models.channels import (
    Kinetics,
    compute_steady_total,
    stack_channels,
    unstack_channels,
)
from storm_jax.models.poisson import clip_to_positive, compute_poisson_log_prob

_GENES_PER_CHUNK = 16


class GeneCounts(NamedTuple):
    new: Any
    """In the form that `log_prob` takes."""
    old: Any = None
    past: Any = 1.0
    """The ratio of the old RNA to its steady-state value."""


class LikelihoodMaximum(NamedTuple):
    """Parameters are in the order of the model's `bounds`."""

    values: Float[Any, "*genes parameters"]
    standard_error: Float[Any, "*genes parameters"]
    converged: Bool[Any, " *genes"]
    at_bound: Bool[Any, " *genes"]
    determined: Bool[Any, " *genes"]


@dataclass(frozen=True)
class CustomCounts(CountModel):
    """A user's model, fitted from the rates of an estimator."""

    start: Any

    reads_raw_counts = True

    @classmethod
    def from_model(cls, start: Any) -> "CustomCounts":
        require_likelihood(start)
        kinetics = infer_kinetics(start)
        if not kinetics.bounds.keys() <= start.bounds.keys():
            raise InputError(
                f"Expected model.bounds for each of {list(kinetics.bounds)}; "
                f"got {list(start.bounds)}."
            )
        return cls(kinetics, start)

    def accepts(self, estimator: type[Estimator]) -> bool:
        return super().accepts(estimator) and estimator.constant_alpha

    def prepare(self, experiment: Experiment) -> Experiment:
        if experiment.chase.any():
            raise InputError(
                f"Expected a pulse for model={type(self.start).__name__}; log_prob does not "
                "describe a chase. Use model='baseline'."
            )
        require_no_background(experiment)
        return experiment

    def refine(self, study: Study, estimator: Estimator, fit: GroupFit) -> GroupFit:
        departed = False if fit.departed is None else fit.departed
        maximum = self._maximize_genes(study, fit, estimator.reads_old, departed)
        values = dict(zip(self.start.bounds, maximum.values.T, strict=True))
        errors = dict(zip(self.start.bounds, maximum.standard_error.T, strict=True))
        rates = {}
        for name, rate in fit.rates.items():
            field = name if name in values else "gamma_s"  # Total gamma is proportional to it.
            value = clip_to_positive(values[field])
            shift = np.log(value) - fit.rates[field].value
            variance = (errors[field] / value) ** 2
            # The likelihood treats the past as known, so the estimator's variance is a minimum.
            min_variance = np.where(departed | np.isnan(variance), rate.variance, 0)
            if fit.departed is not None:  # It also ignores departures that are not significant.
                min_variance = np.where(departed, min_variance, rate.variance + shift**2)
            rates[name] = rate._replace(
                value=rate.value + shift, variance=np.fmax(variance, min_variance)
            )
        statuses = {
            "undetermined": ~maximum.determined & ~maximum.at_bound,
            "not_converged": ~maximum.converged,
            "at_bound": maximum.at_bound,
        }
        extra_columns = {name: value for name, value in values.items() if name not in rates}
        return fit._replace(
            rates=rates, statuses=fit.statuses | statuses, columns={**fit.columns, **extra_columns}
        )

    def _maximize_genes(
        self, study: Study, fit: GroupFit, reads_old: bool, departed: Any
    ) -> LikelihoodMaximum:
        cells, gene_count = np.flatnonzero(fit.group.cells), study.experiment.n_genes
        molecule_counts = (fit.group.sums.new + fit.group.sums.total).sum(axis=(1, 2))
        require_memory(
            24 * np.minimum(molecule_counts, len(cells)).sum(),
            "Fitting a custom model, which needs every count,",
            "Fit fewer genes with genes=.",
        )
        group = study.experiment.take_cells(cells)
        uncorrected = replace(group, efficiency=np.ones(len(cells)))
        counts = uncorrected.stack_blocks(_read_sparse_counts, description="Reading counts")
        new_counts, total_counts = jax.tree.map(sparse.csc_array, counts)
        design = study.design.take_strata(study.strata.level[cells])
        efficiency = design.labeling.efficiency * group.efficiency[:, None]
        design = design._replace(labeling=design.labeling._replace(efficiency=efficiency))
        starts = np.empty((gene_count, len(self.start.bounds)))
        for column, name in enumerate(self.start.bounds):
            is_rate = name in self.kinetics.bounds
            starts[:, column] = (
                np.exp(fit.rates[name].value) if is_rate else getattr(self.start, name)
            )
        past = np.where(departed, _compute_past_ratio(fit), 1)

        def maximize_chunk(first_gene: int) -> LikelihoodMaximum:
            genes = np.arange(first_gene, first_gene + _GENES_PER_CHUNK).clip(max=gene_count - 1)
            new = _densify_genes(new_counts, genes)
            old = _densify_genes(total_counts, genes) - new if reads_old else None
            chunk = (starts[genes], new, old, past[genes])
            with enable_x64():
                return jax.device_get(_maximize_chunk(self.start, chunk, design, group.size_factor))

        first_genes = range(0, gene_count, _GENES_PER_CHUNK)
        chunks = map_in_threads(maximize_chunk, first_genes, "Fitting genes")
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:gene_count], *chunks)


def require_likelihood(model: Any) -> None:
    bounds = getattr(model, "bounds", None)
    if isinstance(model, type) or not (hasattr(model, "log_prob") and isinstance(bounds, Mapping)):
        raise InputError(
            "Expected a model with starting values, log_prob, and bounds such as "
            f"{{'gamma': (0.001, 100)}} for the fields to fit; got {model!r}."
        )


def infer_kinetics(model: Any) -> Kinetics:
    """Return the rate equations that the model's fields belong to, which old RNA follows."""
    for kinetics in (Splicing, Baseline):
        if all(hasattr(model, name) for name in kinetics.bounds):
            return kinetics
    raise InputError(
        "Expected a model with the fields alpha and gamma, or alpha, beta and gamma_s; "
        f"{type(model).__name__} has neither set."
    )


def replace_parameters(model: Any, values: Any) -> Any:
    """Return `model` with `values` in the fields that its `bounds` name."""
    return eqx.tree_at(
        lambda module: [getattr(module, name) for name in model.bounds], model, list(values)
    )


def compute_cell_log_probs(
    model: Any, counts: GeneCounts, design: Design, size_factor: Array
) -> Float[Array, " cells"]:
    """`design` has one stratum per cell."""
    efficiency, hours = design.labeling.efficiency, design.since_label
    log_prob = model.log_prob(counts.new, hours, jnp.ravel(efficiency) * size_factor)
    if counts.old is None:
        return log_prob
    kinetics = infer_kinetics(model)
    rates = kinetics(**{name: getattr(model, name) for name in kinetics.bounds})
    past_total = counts.past * compute_steady_total(rates)
    old_mean = size_factor[:, None] * compute_unlabeled_mean(rates, design, past_total, past_total)
    if old_mean.shape[1] > 1:
        return log_prob + compute_poisson_log_prob(stack_channels(counts.old), old_mean).sum(axis=1)
    if isinstance(model, Bursting):
        return log_prob + model.compute_old_log_prob(counts.old, old_mean[:, 0], hours, size_factor)
    # Old counts are scored as new counts at the size factor that gives them their mean. That needs
    # a positive duration, so cells without label are assigned one more hour.
    design = design._replace(began=jnp.where(hours > 0, design.began, design.began + 1))
    old_size = efficiency * old_mean / clip_to_positive(compute_labeled_mean(rates, design))
    old_size = clip_to_positive(old_size[:, 0])
    return log_prob + model.log_prob(counts.old, design.since_label, old_size)


def maximize_likelihood(
    start: Any, counts: GeneCounts, design: Design, size_factor: Array
) -> LikelihoodMaximum:
    """Fit one gene. Standard errors are sandwich estimates, which tolerate a misspecified model."""
    transform = _ParameterTransform(*np.array(list(start.bounds.values()), dtype=float).T)
    arrays, static = eqx.partition(start, eqx.is_array)
    data = (arrays, counts, design, size_factor)

    def compute_log_probs(point: Vector, data: tuple) -> Float[Array, " cells"]:
        model = replace_parameters(eqx.combine(data[0], static), transform.from_solver(point))
        return compute_cell_log_probs(model, *data[1:])

    def compute_objective(point: Vector, data: tuple) -> Array:
        return -compute_log_probs(point, data).sum()

    initial = transform.to_solver(jnp.stack([getattr(start, name) for name in start.bounds]))
    lower = transform.to_solver(jnp.asarray(transform.lower, initial.dtype))
    upper = transform.to_solver(jnp.asarray(transform.upper, initial.dtype))
    solution = solve_argmin(compute_objective, data, initial[None], lower, upper)
    point = solution.parameters

    is_free = (point > lower) & (point < upper)
    hessian = jax.hessian(compute_objective)(point, data)
    information = jnp.where(is_free[:, None] & is_free, hessian, 0) + jnp.diag(~is_free)
    covariance = invert_information(information)
    scores = jax.jacfwd(compute_log_probs)(point, data) * is_free
    variance = jnp.maximum(((scores @ covariance) ** 2).sum(axis=0), jnp.diag(covariance))
    values, slope = jax.jvp(transform.from_solver, (point,), (jnp.ones_like(point),))
    error = jnp.where(is_free, slope * jnp.sqrt(variance), jnp.nan)
    # On a ridge the scores of the cells are collinear, and the variance inflation is unbounded.
    score_products = scores.T @ scores
    inflation = jnp.diag(invert_information(score_products)) * jnp.diag(score_products)
    max_inflation = jnp.finfo(point.dtype).eps ** -0.5
    determined = ((inflation < max_inflation) & (jnp.diag(information) > 0)).all()
    return LikelihoodMaximum(values, error, solution.converged, ~is_free.all(), determined)


class _ParameterTransform(NamedTuple):
    """Parameters with a positive lower bound, or the bounds (0, inf), are solved in logs."""

    lower: Float[np.ndarray, " parameters"]
    upper: Float[np.ndarray, " parameters"]

    @property
    def is_log(self) -> Bool[np.ndarray, " parameters"]:
        return (self.lower > 0) | ((self.lower == 0) & (self.upper == np.inf))

    def to_solver(self, values: Vector) -> Vector:
        return jnp.where(self.is_log, jnp.log(jnp.where(self.is_log, values, 1)), values)

    def from_solver(self, point: Vector) -> Vector:
        return jnp.where(self.is_log, jnp.exp(jnp.where(self.is_log, point, 0)), point)


@eqx.filter_jit
def _maximize_chunk(start: Any, genes: tuple, design: Any, size_factor: Any) -> LikelihoodMaximum:
    def maximize_gene(values: Any, new: Any, old: Any, past: Any) -> LikelihoodMaximum:
        new, old = jax.tree.map(unstack_channels, (new, old))
        model = replace_parameters(start, values)
        return maximize_likelihood(model, GeneCounts(new, old, past), design, size_factor)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(maximize_gene)(*genes)


def _read_sparse_counts(cells: Cells) -> list[list[sparse.csr_array]]:
    return [list(map(sparse.csr_array, channels)) for channels in (cells.new, cells.total)]


def _densify_genes(
    channels: list[sparse.csc_array], genes: np.ndarray
) -> Float[np.ndarray, "genes cells channels"]:
    return np.stack([counts[:, genes].T.toarray() for counts in channels], axis=-1)


def _compute_past_ratio(fit: GroupFit) -> Float[np.ndarray, " genes"]:
    """Return the observed old RNA over that expected at the steady state."""
    sums = fit.group.sums
    steady_total = np.exp(fit.rates["alpha"].value - fit.rates["gamma"].value)
    expected = steady_total * sums.exposure[..., 0].sum(axis=1) - sums.new.sum(axis=(1, 2))
    return (sums.total - sums.new).sum(axis=(1, 2)) / clip_to_positive(expected)
