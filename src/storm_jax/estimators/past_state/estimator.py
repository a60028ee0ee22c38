"""The past-state estimator: a cell's old RNA is its total RNA of one duration ago, decayed.

Other cells of the sample are now in that earlier state, and all genes together identify it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int
from scipy.special import chdtrc

from _storm_common.compiling import jit_full_precision
from _storm_common.matrices import Block
from _storm_common.solver import Solution
from storm_jax.data.cell_space import LANDMARK_COUNT
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.states import CLUSTER_COUNT, Landmarks, ReferenceStates, build_reference_states
from storm_jax.data.strata import Design, Labeling, Strata
from storm_jax.data.sums import Sums, compute_gene_sums
from storm_jax.estimators.core.base import Estimator, GroupFit
from storm_jax.estimators.core.study import Group, Study
from storm_jax.estimators.past_state.rates import (
    TotalChange,
    compute_terms,
    fit_shrunken_rates,
    solve_steady_rates,
)
from storm_jax.estimators.past_state.tracing import (
    Batches,
    Totals,
    Trace,
    compute_total_ratio,
    trace_cells,
)
from storm_jax.estimators.regression import Regression
from storm_jax.estimators.uncertainty import PerGene
from storm_jax.models.channels import Kinetic
from storm_jax.models.poisson import clip_to_positive

WeightedSums: TypeAlias = Callable[[Any], tuple[Any, Any]]
"""From columns of weights over the sampled cells to the weighted total and new counts."""

_MIN_AUTO_CELL_COUNT, _MIN_AUTO_GENE_COUNT = 200, 50
_MIN_SPREAD = 0.2
"""The relative spread of gamma between clusters above which a gene counts as changing."""
_MAX_P_VALUE = 1e-3
_MIN_CHANGING_FRACTION = 0.1
_MIN_EXPLAINED_FRACTION = 0.6
"""Of the spread in changing genes, if the states are to count as their past."""
_MISSING_PAST_WARNING = (
    "The labels show changes whose start is not among the cells, so rates are biased and velocity "
    "can point backward. It is clearest in the genes of status 'no_past'. If the cells were "
    "harvested at known times, pass them as time=. If they come from separately labeled batches, "
    "name those with sample=."
)
_MIN_DEPARTED_FRACTION = 0.02
_STEADY_STATE_ASSUMPTION = (
    "The cells' past states change hardly any gene's rate, so the genes are assumed to be at "
    "steady state. If all cells were stimulated alike, add unstimulated cells and pass time=."
)
_MAX_SIZE_ERROR = 0.15
"""The typical relative error of gamma, due to the size factors, above which a warning is logged."""


class StateOccupancy(NamedTuple):
    """The summed size factors of the cells in each state, by half of the sample and by stratum."""

    then: Float[Any, "2 states strata"]
    """When labeling began."""
    now: Float[Any, "2 states strata"]


class PastStateModel(eqx.Module):
    """Cells and fixed reference states. Its methods are pure, and are what `tl.fit` runs."""

    regression: Regression = eqx.field(static=True)
    design: Design
    landmarks: Landmarks
    batches: Batches
    stratum: Int[Any, " sample"]
    """-1 for a cell that is not traced."""
    sums: Sums
    """Of the landmark genes in the sampled cells."""
    pools: Any
    """States by sampled cells."""
    dispersion: Float[Any, "genes channels"]

    @classmethod
    def from_states(
        cls, regression: Regression, states: ReferenceStates, strata: Strata
    ) -> "PastStateModel":
        """For the cells that are in `strata`."""
        design, stratum = strata.design, strata.level[states.cells]
        sums = compute_gene_sums(states.landmark_counts, Strata(design, stratum))
        stratum = np.where(states.sample.pulsed, stratum, -1)
        batches, dispersion = Batches.from_strata(stratum), states.dispersion[states.genes]
        return cls(
            regression, design, states.landmarks, batches, stratum, sums, states.pools, dispersion
        )

    def convert_to_jax(self) -> "PastStateModel":
        """With dense JAX arrays of the default precision, as `rates` and `trace` need."""

        def convert_array(array: Any) -> jax.Array:
            return jnp.asarray(array, int if jnp.result_type(array).kind == "i" else float)

        return jax.tree.map(convert_array, replace(self, pools=self.pools.toarray()))

    def rates(self, efficiency: ArrayLike = 1.0, lag: ArrayLike = 0.0) -> Kinetic:
        """The model that past states give, if the label had this efficiency and lag in hours."""
        return _evaluate_at_labeling(_fit_landmarks, self, jnp.array([efficiency, lag], float))

    def trace(self, efficiency: ArrayLike = 1.0, lag: ArrayLike = 0.0) -> StateOccupancy:
        """The states of the cells, if the label had this efficiency and lag in hours."""
        return _evaluate_at_labeling(_compute_occupancy, self, jnp.array([efficiency, lag], float))

    def solve_steady_state(self) -> Solution:
        return solve_steady_rates(self.regression, self.design, self.sums)

    def run_tracing(self, steady: Solution) -> Trace:
        gene_count = self.landmarks.total.shape[-1]

        def pad_genes(array: Any) -> Any:
            widths = [(0, gene_count - len(array))] + [(0, 0)] * (array.ndim - 1)
            return array.__array_namespace__().pad(array, widths)

        arrays = (
            self.landmarks,
            self.batches,
            pad_genes(self.sums.values),
            pad_genes(steady.parameters),
        )
        return trace_cells(self.regression, self.design, *arrays)

    def compute_change(
        self, trace: Trace, sum_weighted: WeightedSums, dispersion: Any
    ) -> TotalChange:
        """For any genes, given their weighted sums and their dispersion."""
        xp, stratum_count = trace.then.__array_namespace__(), trace.then.shape[-1]
        in_stratum = self.stratum[:, None] == xp.arange(stratum_count)
        is_included = trace.is_included[: len(self.stratum), None]
        then, now = (self.pools.T @ xp.concatenate(sizes) for sizes in (trace.then, trace.now))
        weights = [
            in_stratum & is_included,
            in_stratum & ~is_included,
            then,
            now,
            (then - now) ** 2,
        ]
        total, new = sum_weighted(xp.hstack(weights))
        included, excluded, past, present, variance = xp.split(total, 5, axis=1)
        old = total - new / self.design.labeling.efficiency
        included_old, excluded_old, *_ = xp.split(old, 5, axis=1)
        # The rates are solved on the sums of all cells, and must be those of the included ones.
        ratio = compute_total_ratio(past, present, trace.gain)
        ratio *= _compute_exclusion_factor(included_old, excluded_old)
        ratio /= _compute_exclusion_factor(included, excluded)
        log_variance = trace.gain**2 * dispersion[:, None] * variance / (present + 1) ** 2
        return TotalChange(ratio, log_variance, trace.gain)


def _compute_exclusion_factor(included: Totals, excluded: Totals) -> Totals:
    """The factor by which the excluded cells raise a sum."""
    return 1 + excluded.clip(0) / (included.clip(0) + 1)


@partial(jit_full_precision, static_argnums=(0, 3))
def _run_with_labeling(
    function: Callable, model: PastStateModel, labeling: Any, with_jacobian: bool
) -> Any:
    def run_function(labeling: Any) -> tuple[Any, Any]:
        design = model.design._replace(labeling=Labeling(*labeling))
        return (function(replace(model, design=design)),) * 2

    if with_jacobian:
        return jax.jacfwd(run_function, has_aux=True)(labeling)
    return run_function(labeling)


def _evaluate_at_labeling(function: Callable, model: PastStateModel, labeling: Any) -> Any:
    """`function` of the model at `labeling`, differentiable in that in either mode.

    The iterations allow forward mode only. With two inputs, that gives the whole Jacobian cheaply.
    """

    @jax.custom_jvp
    def evaluate_function(labeling: Any) -> Any:
        return _run_with_labeling(function, model, labeling, False)[1]

    @evaluate_function.defjvp
    def differentiate_function(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        jacobian, result = _run_with_labeling(function, model, primals[0], True)
        return result, jax.tree.map(lambda slopes: slopes @ tangents[0], jacobian)

    return evaluate_function(labeling)


def _compute_occupancy(model: PastStateModel) -> StateOccupancy:
    trace = model.run_tracing(model.solve_steady_state())
    return StateOccupancy(trace.then, trace.now)


def _fit_landmarks(model: PastStateModel) -> Kinetic:
    cell_count, gene_count = len(model.stratum), len(model.dispersion)

    def sum_weighted(weights: Any) -> Any:
        return tuple(
            jnp.einsum("icg,ik->gkc", counts[:cell_count, :, :gene_count], weights)
            for counts in (model.landmarks.total, model.landmarks.new)
        )

    steady = model.solve_steady_state()
    change = model.compute_change(model.run_tracing(steady), sum_weighted, model.dispersion)
    estimate, _ = fit_shrunken_rates(model.regression, model.design, model.sums, steady, change)
    kinetics = model.regression.kinetics
    return kinetics(**{name: jnp.exp(estimate.rates[name].value) for name in kinetics.bounds})


@dataclass(frozen=True)
class PastState(Estimator):
    states: ReferenceStates | None = None
    has_summed_sizes: bool = False
    """Whether each size factor is the sum of the genes in the data, which may be a subset."""

    name = "past_state"
    input_names = ("has_summed_sizes",)
    constant_alpha = True
    estimates_labeling = True
    excludes_outlier_cells = True
    min_cell_count = 40
    terms = staticmethod(compute_terms)

    def is_applicable(self, experiment: Experiment) -> bool:
        return (
            bool(experiment.layout.total)
            and bool(experiment.pulsed.sum() >= _MIN_AUTO_CELL_COUNT)
            and experiment.select_genes(None).n_genes >= _MIN_AUTO_GENE_COUNT
        )

    def prepare(self, study: Study) -> "PastState":
        states = build_reference_states(study.experiment, study.grouping.group, study.seed)
        return replace(self, states=states)

    def fit_group(self, study: Study, group: Group) -> GroupFit:
        assert self.states is not None
        states, genes = self.states, study.experiment.columns
        strata = study.strata.select_cells(group.cells)
        model = PastStateModel.from_states(self.regression, states, strata)
        trace = jax.device_get(model.run_tracing(model.solve_steady_state()))

        sum_weighted = partial(
            states.sample.sum_blocks, _sum_weighted, description="Pooling states"
        )
        change = model.compute_change(trace, sum_weighted, states.dispersion[genes])
        gene_count, landmarks = len(states.dispersion), states.genes
        has_no_past, spread = np.zeros(gene_count, bool), np.zeros(gene_count)
        has_no_past[landmarks], spread[landmarks] = _test_missing_past(trace, model.dispersion)
        # States that are not the past move even the genes whose labels show no change.
        induced_error = np.where(has_no_past, 0, spread)[genes]
        steady = solve_steady_rates(self.regression, study.design, group.sums)
        estimate, departure = fit_shrunken_rates(
            self.regression, study.design, group.sums, steady, change, induced_error
        )

        fit = self.build_fit(study, group, estimate)
        rates = {name: rate.add_variance(spread[genes] ** 2) for name, rate in fit.rates.items()}
        rates["alpha"] = fit.rates["alpha"]
        departed = np.abs(departure[:, -1]) > 2 * np.sqrt(rates["gamma"].variance)
        statuses = {"no_past": has_no_past[genes]}
        if not trace.converged and not has_no_past.any():
            statuses["not_converged"] = fit.statuses["not_converged"] | departed
        fit = fit._replace(
            rates=rates,
            statuses=fit.statuses | statuses,
            departed=departed | has_no_past[genes],
            stored={"past_missing": bool(has_no_past.any())},
            warnings=(_MISSING_PAST_WARNING,) if has_no_past.any() else (),
        )
        if not has_no_past.any() and departed.mean() < _MIN_DEPARTED_FRACTION:
            fit = fit._replace(assumptions=(_STEADY_STATE_ASSUMPTION,))
        if self.has_summed_sizes and gene_count <= LANDMARK_COUNT:
            fit = _add_size_error(fit, trace.growth_rates[:, : len(landmarks)])
        return fit


def _add_size_error(fit: GroupFit, growth_rates: Float[np.ndarray, "2 landmarks"]) -> GroupFit:
    """Widen the intervals by the error of size factors that come from a panel of genes.

    Gamma includes the growth of the panel's sum. Without a majority of constant genes, that may
    differ from the growth of the transcriptome by as much as a typical gene's.
    """
    # The product of both halves is free of the states' noise.
    typical_growth = np.sqrt(np.median(growth_rates.prod(axis=0)).clip(0))
    gamma = np.exp(fit.rates["gamma"].value)
    fit = fit._replace(shared_variance=(typical_growth / gamma / 2) ** 2)
    typical_error = typical_growth / np.median(gamma)
    if typical_error <= _MAX_SIZE_ERROR:
        return fit
    message = (
        "The size factors are sums of few genes, most of which are changing, so half-lives may be "
        f"off by about {typical_error:.0%}, which their intervals include. If you dropped genes, "
        "fit before you drop them, or pass each cell's original total as size_factor=."
    )
    return fit._replace(warnings=(*fit.warnings, message))


def _sum_weighted(cells: Cells, weights: Block) -> tuple[Totals, ...]:
    return tuple(
        np.stack([channel.T @ weights for channel in counts], axis=-1)
        for counts in (cells.total, cells.new)
    )


def _test_missing_past(
    trace: Trace, dispersion: Float[np.ndarray, "genes channels"]
) -> tuple[Bool[np.ndarray, " genes"], PerGene]:
    """The landmarks that change, and the relative spread of their gamma between clusters.

    If the past was found, every cluster implies the same gamma, and both results are 0. If harvests
    are far apart, the past lies between them, and a rising gene implies a higher gamma.
    """
    observed, explained, precision = (
        x[..., : len(dispersion)].astype(float) for x in trace.clusters
    )
    gamma = np.exp(trace.log_rates[: len(dispersion)].min(axis=1))
    observed, explained = observed.mean(axis=0), trace.gain * explained.mean(axis=0)
    precision /= dispersion.max(axis=1)
    weight, dof = precision / precision.sum(axis=0), CLUSTER_COUNT - 1
    chi_square = (precision * observed**2).sum(axis=0)
    # DerSimonian and Laird's variance between studies.
    information = clip_to_positive(precision.sum(axis=0) * (1 - (weight**2).sum(axis=0)))
    spread = np.sqrt((chi_square - dof).clip(0) / information) / gamma

    is_changing = (spread > _MIN_SPREAD) & (chdtrc(dof, chi_square) < _MAX_P_VALUE)
    is_testable = information * (_MIN_SPREAD * gamma) ** 2 > dof
    min_changing_count = max(2, _MIN_CHANGING_FRACTION * is_testable.sum())
    explained_fraction = (precision * observed * explained).sum(axis=0) / clip_to_positive(
        chi_square
    )
    if (is_changing & is_testable).sum() <= min_changing_count or (
        np.median(explained_fraction[is_changing]) >= _MIN_EXPLAINED_FRACTION
    ):
        return np.zeros_like(is_changing), np.zeros_like(spread)
    induced_spread = np.sqrt((weight * explained**2).sum(axis=0)) / gamma
    return is_changing, np.where(is_changing, spread, induced_spread)
