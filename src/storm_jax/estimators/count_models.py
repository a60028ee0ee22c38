"""Count models take their means from kinetics, and may refine a fit with their own likelihood.

The Switching model's likelihood is computed from sums. Cells with a positive count reduce to sums
as in Baseline. A zero adds a term that is smooth in the size factor, so it is interpolated, and the
zeros become weights on a few nodes.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.errors import InputError
from _storm_common.matrices import Block, indicate_positive, to_dense
from _storm_common.solver import Solution, minimize
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.strata import Strata
from storm_jax.data.sums import EXPOSURE, NEW, Sums
from storm_jax.estimators.core.base import Estimator, GroupFit
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.estimators.core.study import Study
from storm_jax.estimators.regression import LOG_BOUNDS, compute_r2, is_on_bound
from storm_jax.estimators.steady_state import Transient
from storm_jax.estimators.uncertainty import PerGene
from storm_jax.models import Baseline, Switching
from storm_jax.models.channels import Kinetics
from storm_jax.models.kinetics import integrate_decay
from storm_jax.models.poisson import clip_to_positive, compute_poisson_term
from storm_jax.models.switching import compute_zero_log_prob

_NODE_SPACING = 0.2  # In log size factor.
_CUBIC_STENCIL = np.arange(-1, 3)
_MAX_P_OFF = Switching.bounds["p_off"][1]
_MAX_OFF_HAZARD = -np.log1p(-_MAX_P_OFF)

Nodes: TypeAlias = Float[Any, "nodes strata"]
"""Each node's size factor, in the column of its stratum."""


@dataclass(frozen=True)
class CountModel:
    """Poisson counts, for which an estimator's fit is final."""

    kinetics: Kinetics

    reads_raw_counts: ClassVar[bool] = False
    """Whether its likelihood is of whole counts, which no correction by gene may change."""

    def accepts(self, estimator: type[Estimator]) -> bool:
        return self.kinetics in estimator.supported_kinetics

    def prepare(self, experiment: Experiment) -> Experiment:
        return experiment

    def refine(self, study: Study, estimator: Estimator, fit: GroupFit) -> GroupFit:
        return fit


@dataclass(frozen=True)
class SwitchingCounts(CountModel):
    """Zero-inflated Poisson counts, fitted from the transient estimate."""

    kinetics: Kinetics = Baseline

    reads_raw_counts = True

    def accepts(self, estimator: type[Estimator]) -> bool:
        return estimator is Transient

    def prepare(self, experiment: Experiment) -> Experiment:
        return remove_corrections(experiment)

    def refine(self, study: Study, estimator: Estimator, fit: GroupFit) -> GroupFit:
        """Switching's mean is proportional to Baseline's, so Baseline's variances are kept."""
        cells, sums, hours = fit.group.cells, fit.group.sums, study.design.since_label
        nodes, counts = sum_zero_weights(study.experiment, study.strata.select_cells(cells), sums)
        # Baseline's likelihood may be flat where this one is not, so the start avoids extremes.
        start_bounds = np.log([0.1 / hours.max(), 3 / hours.clip(1e-3).min()])
        log_gamma = fit.rates["gamma"].value.clip(*start_bounds)
        mean = counts.new.sum(axis=1) / clip_to_positive(sums.exposure.sum(axis=(1, 2)))
        log_mean = np.log(clip_to_positive(mean))
        start = np.stack([log_mean, log_gamma, _estimate_off_hazard(sums)], axis=1)
        size_factor = study.experiment.size_factor[cells]
        mean_hours = np.average(hours[study.strata.level[cells]], weights=size_factor)
        solution, alpha = fit_zero_inflated((hours, nodes, mean_hours, LOG_BOUNDS), (counts, start))
        # With one duration for all cells and gamma fixed, the same program fits the null model.
        null_design = (np.full_like(hours, mean_hours), nodes, mean_hours, np.zeros(2))
        null_solution, _ = fit_zero_inflated(null_design, (counts, solution.parameters))

        log_rates = {
            "alpha": np.log(clip_to_positive(alpha / study.design.labeling.efficiency)),
            "gamma": solution.parameters[:, 1],
        }
        p_off = extract_p_off(solution)
        at_bound = is_on_bound(log_rates["gamma"]) | np.isin(p_off, Switching.bounds["p_off"])
        return fit._replace(
            rates={name: fit.rates[name]._replace(value=x) for name, x in log_rates.items()},
            statuses=fit.statuses | {"not_converged": ~solution.converged, "at_bound": at_bound},
            r2=compute_r2(sums, -solution.value, -null_solution.value),
            columns={"p_off": p_off},
            interval_rates=fit.rates,
        )


class ZeroInflatedSums(NamedTuple):
    """The sufficient statistics of the zero-inflated likelihood."""

    new: Float[Any, "*genes strata"]
    exposure: Float[Any, "*genes strata"]
    """The sum of the size factors of the cells with a positive count."""
    n_positive: Float[Any, " *genes"]
    zeros: Float[Any, "*genes nodes"]


def require_no_background(experiment: Experiment) -> None:
    if experiment.background.any():
        raise InputError(
            "Expected no background for this model, which cannot distinguish it from "
            f"transcription; it is {experiment.background.mean():.3g} of the total counts. Use "
            "model='baseline', or background=0 to ignore it."
        )


def remove_corrections(experiment: Experiment) -> Experiment:
    """Return raw counts, which a distribution needs, with the efficiency in the size factors."""
    require_no_background(experiment)
    size_factor = experiment.size_factor * experiment.efficiency
    if experiment.calibration is not None:
        size_factor /= np.median(experiment.calibration.gain)
    efficiency = np.ones_like(size_factor)
    return replace(experiment, size_factor=size_factor, efficiency=efficiency, calibration=None)


def compute_zero_inflated_log_likelihood(
    mean: Float[Array, " strata"], p_off: Float[Array, ""], nodes: Any, counts: ZeroInflatedSums
) -> Float[Array, ""]:
    """Compute one gene's log-likelihood, up to a constant, from its mean while it is on."""
    positive = compute_poisson_term(counts.new, clip_to_positive(mean), counts.exposure).sum()
    zeros = counts.zeros @ compute_zero_log_prob(nodes @ mean, p_off)
    return positive + counts.n_positive * jnp.log1p(-p_off) + zeros


@vectorize_genes
def fit_zero_inflated(
    design: tuple, gene: tuple[ZeroInflatedSums, Float[Array, " 3"]]
) -> tuple[Solution, Float[Array, ""]]:
    """Solve for the log mean at the reference duration, log gamma and -log(1 - p_off).

    The counts determine the first independently of the others, which conditions the problem well.
    Returns the solution and alpha.
    """
    duration, nodes, reference_duration, log_gamma_bounds = design
    counts, start = gene

    def build_on_model(parameters: Array) -> Baseline:
        log_mean, log_gamma, off_hazard = parameters
        gamma = jnp.exp(log_gamma)
        alpha = jnp.exp(log_mean + off_hazard) / integrate_decay(gamma, reference_duration)
        return Baseline(alpha, gamma)

    def compute_objective(parameters: Array) -> Array:
        mean, p_off = build_on_model(parameters).mean(duration), -jnp.expm1(-parameters[2])
        return -compute_zero_inflated_log_likelihood(mean, p_off, nodes, counts)

    lower = jnp.array([-jnp.inf, log_gamma_bounds[0], 0])
    upper = jnp.array([jnp.inf, log_gamma_bounds[1], _MAX_OFF_HAZARD])
    solution = minimize(compute_objective, start, lower, upper)
    return solution, build_on_model(solution.parameters).alpha


def extract_p_off(solution: Solution) -> PerGene:
    off_hazard = np.asarray(solution.parameters)[:, 2]
    return np.where(off_hazard < _MAX_OFF_HAZARD, -np.expm1(-off_hazard), _MAX_P_OFF)


def sum_zero_weights(
    experiment: Experiment, strata: Strata, sums: Sums
) -> tuple[Nodes, ZeroInflatedSums]:
    """Return the interpolation nodes, and each gene's statistics, from one pass."""
    nodes, weights = _build_interpolation(experiment.size_factor, strata)
    positive = experiment.sum_blocks(_sum_positive_weights, weights, description="Counting zeros")
    positive = to_dense(positive, float).T
    zeros = weights.sum(axis=0) - positive
    zeros[np.abs(zeros) < 1e-9] = 0  # Rounding error, where a gene has no zeros.
    # Cubic interpolation is exact for a constant and for the size factor itself.
    return nodes, ZeroInflatedSums(sums.new[..., 0], positive @ nodes, positive.sum(axis=1), zeros)


def _sum_positive_weights(cells: Cells, weights: Block) -> Block:
    return weights.T.tocsr() @ indicate_positive(cells.new[0])


def _build_interpolation(
    size_factor: Float[np.ndarray, " cells"], strata: Strata
) -> tuple[Nodes, sparse.csr_array]:
    """Return the nodes in use, and each cell's Lagrange weights on them."""
    rows = np.flatnonzero(strata.level >= 0)
    lower_node, offset = np.divmod(np.log(size_factor[rows]) / _NODE_SPACING, 1)
    relative_size, knots = np.exp(offset * _NODE_SPACING), np.exp(_CUBIC_STENCIL * _NODE_SPACING)
    weights = np.ones((len(knots), len(rows)))
    for weight, knot in zip(weights, knots, strict=True):
        for other in knots[knots != knot]:
            weight *= (relative_size - other) / (knot - other)

    level_count = len(strata.design.began)
    keys = (lower_node.astype(int) + _CUBIC_STENCIL[:, None]) * level_count + strata.level[rows]
    unique_keys, columns = np.unique(keys.ravel(), return_inverse=True)
    unique_keys = pad_axis(unique_keys, round_up_size(len(unique_keys), 32), mode="edge")
    node_index, node_level = np.divmod(unique_keys, level_count)
    nodes = np.exp(node_index * _NODE_SPACING)[:, None] * np.eye(level_count)[node_level]
    entries = (weights.ravel(), (np.tile(rows, len(knots)), columns))
    return nodes, sparse.csr_array(entries, shape=(len(size_factor), len(nodes)))


def _estimate_off_hazard(sums: Sums) -> PerGene:
    """Estimate -log(1 - p_off) from the ratio of the second factorial moment to Poisson's."""
    new, exposure = sums.new[..., 0], sums.exposure[..., 0]
    products = sums.products[..., 0, :, 0]
    observed = (products[..., NEW, NEW] - new).sum(axis=1)
    expected = (new / clip_to_positive(exposure)) ** 2 * products[..., EXPOSURE, EXPOSURE]
    return np.log(np.maximum(observed / clip_to_positive(expected.sum(axis=1)), 1.01))
