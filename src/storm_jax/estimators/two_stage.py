"""The paper's two-stage method, for four layers and no steady state.

The first stage gives beta / gamma_s, and the cells in which each gene is on. The second stage fits
beta, in hours, to the labeled counts of those cells.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from _storm_common.blocks import pad_axis
from _storm_common.matrices import Block, get_stored_values, replace_stored_values, to_dense
from _storm_common.neighbors import assign_clusters
from storm_jax.data.cell_space import (
    SAMPLE_SIZE,
    STATE_COMPONENT_COUNT,
    STATE_COUNT,
    StatePools,
    build_state_pools,
    compute_principal_coordinates,
    compute_profile,
)
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.strata import Design
from storm_jax.data.sums import TOTAL, CellGeneMask
from storm_jax.estimators.core.base import Estimator, GroupFit, select_best_fitting
from storm_jax.estimators.core.study import Group, Study, sum_groups
from storm_jax.estimators.dynamical import Dynamics, compute_r2_at_times, fit_dynamics
from storm_jax.estimators.regression import (
    LOG_BOUNDS,
    Regression,
    Terms,
    Values,
    fit_regression,
    is_on_bound,
)
from storm_jax.estimators.steady_state import Transient
from storm_jax.models import Splicing
from storm_jax.models.channels import Kinetic

_POOL_SIZE_FACTOR = 1.5
"""A state pools this many times the square root of the number of cells."""
_SMOOTHING_ERROR = 0.04
"""The standard error that pooling adds to log kappa, in simulations."""
_SCVELO_ERROR = 0.2
"""The standard error of scVelo's log kappa in simulations. scVelo reports none."""


class FirstStage(NamedTuple):
    dynamics: Dynamics
    """Its points are states."""
    state: Int[np.ndarray, " cells"]


FirstStageFitter: TypeAlias = Callable[[Bool[np.ndarray, " cells"]], FirstStage]
"""Fits the cells of one group."""


class ScveloFit(NamedTuple):
    """The results of `scvelo.tl.recover_dynamics`."""

    alpha: Float[np.ndarray, " genes"]
    beta: Float[np.ndarray, " genes"]
    gamma: Float[np.ndarray, " genes"]
    switch_time: Float[np.ndarray, " genes"]
    scaling: Float[np.ndarray, " genes"]
    time: Float[np.ndarray, "genes cells"]
    unspliced: Float[np.ndarray, "genes cells"]
    spliced: Float[np.ndarray, "genes cells"]


@dataclass(frozen=True)
class TwoStage(Estimator):
    first_stage: FirstStage | None = None
    """An external first stage that replaces the built-in one."""

    name = "two_stage"
    input_names = ("first_stage",)
    supported_kinetics = (Splicing,)
    min_cell_count = 40
    select_genes = staticmethod(select_best_fitting)

    @staticmethod
    def terms(model: Kinetic, design: Design, values: Values, log_kappa: Float[Array, ""]) -> Terms:
        """Only beta is free. With one duration this solves sum sl / sum ul = c / b."""
        # Kappa follows the ratio of spliced to unspliced RNA, so that replicates can differ in it.
        log_ratio = jnp.diff(jnp.log(values[:, TOTAL].sum(axis=0).clip(0.5)))[0]
        log_kappa += log_ratio - jax.lax.stop_gradient(log_ratio)
        assert isinstance(model, Splicing)
        constrained = Splicing(model.alpha, model.beta, model.beta * jnp.exp(-log_kappa))
        return Transient.terms(constrained, design, values)

    @property
    def regression(self) -> Regression:
        return Regression(self.terms, Splicing, ("beta",))

    def fit(self, study: Study) -> dict[int, GroupFit]:
        if self.first_stage is None:
            fit_first_stage = prepare_first_stage(study.experiment, study.seed)
        return {
            index: self._fit_second_stage(
                study, group, self.first_stage or fit_first_stage(group.cells)
            )
            for index, group in study.groups.items()
        }

    def _fit_second_stage(self, study: Study, group: Group, stage: FirstStage) -> GroupFit:
        """Fit each gene to the sums of the cells in which it is on."""
        dynamics, grouping = stage.dynamics, study.grouping.select_cells(group.cells)
        mask = CellGeneMask(np.ascontiguousarray(dynamics.on.T), stage.state)
        (on_group,) = sum_groups(study.experiment, study.strata, grouping, where=mask).values()
        estimate = fit_regression(
            self.regression, study.design, on_group.sums, dynamics.log_kappa, dynamics.variance
        )
        log_gamma_s = estimate.rates["gamma_s"].value.clip(*LOG_BOUNDS)
        # The spliced fraction is that of all cells. Its small error is that of the cells in `mask`.
        unspliced, spliced = group.sums.total.sum(axis=1).T
        spliced_fraction = 1 / (1 + np.exp(-dynamics.log_kappa))
        np.divide(spliced, unspliced + spliced, out=spliced_fraction, where=spliced > 0)
        log_gamma = log_gamma_s + np.log(spliced_fraction)
        rates = estimate.rates | {
            "gamma_s": estimate.rates["gamma_s"]._replace(value=log_gamma_s),
            "gamma": estimate.rates["gamma"]._replace(value=log_gamma),
        }
        estimate = estimate._replace(
            rates=rates,
            at_bound=estimate.at_bound | is_on_bound(log_gamma_s),
            converged=estimate.converged & (dynamics.converged | estimate.at_bound),
        )
        return self.build_fit(study, group, estimate)._replace(group=on_group, r2=dynamics.r2)


def prepare_first_stage(experiment: Experiment, seed: int) -> FirstStageFitter:
    """Return a function that fits the dynamical model to states pooled around random cells.

    Neighbouring cells have nearly equal smoothed counts, so a few hundred states carry the
    information of all cells, and the cost of the fit is independent of the number of cells.
    """
    profile = compute_profile(experiment)
    shuffled_cells = profile.shuffle_cells(experiment.size_factor > 0, seed)
    landmarks = experiment.select_genes(profile.landmarks)
    # One changed neighbour changes the fit, so even the rounding must not depend on cell order.
    position = compute_principal_coordinates(
        landmarks, STATE_COMPONENT_COUNT, landmarks.take_cells(shuffled_cells[:SAMPLE_SIZE])
    )

    def fit_group(cells: Bool[np.ndarray, " cells"]) -> FirstStage:
        sample = shuffled_cells[cells[shuffled_cells]][:SAMPLE_SIZE]
        pool_size = int(_POOL_SIZE_FACTOR * len(sample) ** 0.5)
        pools = build_state_pools(position[sample], experiment.size_factor[sample], pool_size)
        dynamics = _fit_states(experiment.take_cells(sample), pools, landmarks.n_genes)
        return FirstStage(dynamics, assign_clusters(position, position[sample[:STATE_COUNT]]))

    return fit_group


def convert_scvelo_fit(fit: ScveloFit) -> FirstStage:
    """Return scVelo's fit as a first stage in which every cell is a state."""
    switch_time = fit.switch_time[:, None]
    points = np.stack([fit.unspliced, fit.spliced], axis=-1)
    time_on, time_off = np.minimum(fit.time, switch_time), np.maximum(fit.time - switch_time, 0)
    # scVelo divides unspliced RNA by `scaling`, and stores beta divided by `scaling` too.
    rates = np.stack([fit.beta * fit.scaling, fit.gamma], axis=-1)
    scale = np.stack([fit.alpha * fit.scaling, fit.alpha], axis=-1)
    gene_count, cell_count = fit.time.shape
    dynamics = Dynamics(
        log_kappa=np.log(fit.beta / fit.gamma),
        variance=np.full(gene_count, _SCVELO_ERROR**2),
        on=fit.time < switch_time,
        r2=compute_r2_at_times(None, (points, np.stack([time_on, time_off], -1), rates, scale)),
        converged=np.ones(gene_count, dtype=bool),
    )
    return FirstStage(dynamics, np.arange(cell_count))


def _fit_states(sample: Experiment, pools: StatePools, landmark_count: int) -> Dynamics:
    state_count, pool_size = pools.members.shape
    points, squares, counts = sample.sum_blocks(
        _pool_block, pools.matrix.T, description="Pooling states", rows=1024
    )
    within_variance = (squares - points**2).clip(0)
    fit = fit_dynamics(
        pad_axis(np.ones(state_count), STATE_COUNT),
        (
            pad_axis(points, STATE_COUNT, axis=1, mode="edge"),
            pad_axis(within_variance / pool_size, STATE_COUNT, axis=1, mode="edge"),
        ),
    )
    # Pools overlap, so the number of independent ones is limited by the size of the sample.
    overlap = 1 + state_count * pool_size / len(sample.size_factor)
    variance = fit.variance * overlap + _SMOOTHING_ERROR**2
    # The steady-state kappa is precise but may be biased, so the curve's is shrunk towards it.
    steady_log_kappa = np.diff(np.log(counts + 0.5))[:, 0]
    departure = fit.log_kappa - steady_log_kappa
    log_kappa = steady_log_kappa + departure * departure**2 / (departure**2 + variance)

    # Any curve fits a constant gene. Its states differ by sampling noise, and by selection bias,
    # because that noise contributed to the choice of their cells.
    selection_bias = STATE_COMPONENT_COUNT / max(landmark_count, 10 * STATE_COMPONENT_COUNT)
    null_variance = within_variance.mean(axis=1) * (2 / pool_size + selection_bias)
    is_constant = (points.var(axis=1) <= null_variance).all(axis=1)
    return Dynamics(
        log_kappa=np.where(is_constant, steady_log_kappa, log_kappa),
        variance=np.where(is_constant, 0.0, variance),
        on=is_constant[:, None] | fit.on[:, :state_count],
        r2=np.where(is_constant, 0.0, fit.r2),
        converged=is_constant | fit.converged,
    )


def _pool_block(cells: Cells, pools: Block) -> tuple[np.ndarray, ...]:
    """Return each state's mean and mean square at size factor 1, and the counts of all cells.

    Genes are on the first axis, and the two channels on the last.
    """
    weights = pools.T.tocsr()
    square_weights = replace_stored_values(
        weights, weights.data / cells.size_factor[weights.indices]
    )
    means, squares, counts = [], [], []
    for total in cells.total:
        squared_total = replace_stored_values(total, np.square(get_stored_values(total)))
        means.append(to_dense(weights @ total, float))
        squares.append(to_dense(square_weights @ squared_total, float))
        counts.append(total.sum(axis=0))
    return np.transpose(means), np.transpose(squares), np.transpose(counts)
