"""The iterations of EM. Sums and parameters stay on the device; the host reads the objective."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from _storm_common.compiling import jit_full_precision
from _storm_common.progress import track_progress
from cshmm_jax.arrays import Array
from cshmm_jax.em.cells import CellBlock, CellData
from cshmm_jax.em.e_step import (
    Placement,
    build_scorer,
    compute_assigned_sums,
    compute_expected_sums,
    place_block,
)
from cshmm_jax.em.m_step import (
    PSEUDOCOUNT,
    compute_penalized_squares,
    compute_stage_probabilities,
    update_effects,
    update_parameters,
)
from cshmm_jax.model.basis import RATES
from cshmm_jax.model.genes import GeneScale
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import StateSums
from cshmm_jax.model.tree import Trajectory, build_full_agreement

_TOLERANCE = 1e-5  # The gain of one iteration, in nats per cell and gene.
_N_INITIAL_UPDATES = 3
_N_TF_ITERATIONS = 5  # More would let TFs at the significance threshold prevent convergence.


class EmState(NamedTuple):
    """Everything that an iteration updates.

    Attributes
    ----------
    residual
        Each gene's residual variance.
    discount
        The reduction of the lasso's penalty for the targets of TFs.
    regulation
        The last result of the TF step, or None.
    """

    model: Model
    stage_probability: Float[Array, "paths stages"]
    residual: Float[Array, " genes"]
    discount: Float[Array, "paths genes"]
    regulation: Any = None


class EmProblem(NamedTuple):
    """Everything that stays fixed.

    `assign_tfs` is the TF step, which runs on the host. EM reads the `onset` and the `discount` of
    its result.
    """

    cells: CellData
    scale: GeneScale
    assign_tfs: Callable[[Model, StateSums], Any] | None = None

    def initialize_state(
        self, trajectory: Trajectory, continuous: bool, effect: Float[Array, "covariates genes"]
    ) -> EmState:
        """Fit the curves to the positions in `trajectory`, with the covariates' `effect` fixed."""
        zeros = np.zeros((len(trajectory.parent), len(self.scale.centre)), dtype=np.float32)
        n_siblings = (trajectory.parent[:, None] == trajectory.parent).sum(axis=1, dtype=np.float32)
        constant_model = Model(
            parent=trajectory.parent.astype(np.int32),
            origin=self.scale.centre,
            change=zeros,
            rate=zeros + RATES[len(RATES) // 2],
            onset=zeros,
            sigma=np.maximum(np.sqrt(self.scale.variance), self.scale.floor),
            branch=1 / n_siblings,
            continuous=continuous,
            effect=effect,
        )
        sums = self.compute_sums(trajectory, constant_model)
        stage_probability = np.ones(sums.stages.shape, dtype=np.float32)
        state = EmState(constant_model, stage_probability, constant_model.sigma, zeros)
        state, scale = jax.device_put((state, self.scale))
        for _ in range(_N_INITIAL_UPDATES):
            state = _run_m_step(state, sums, scale)[0]
        return state

    def run_em(self, state: EmState, max_iterations: int) -> tuple[EmState, list[float]]:
        """Iterate to convergence, and return the objective at the start of each iteration."""
        objective: list[float] = []
        min_gain = _TOLERANCE * self.scale.n_cells * len(self.scale.centre)
        scale = jax.device_put(self.scale)
        for iteration in track_progress(range(max_iterations), "EM"):
            scorer = build_scorer(state.model, scale.centre, state.stage_probability)
            sums, evidence = self.cells.sum_results(partial(compute_expected_sums, scorer))
            state, other_terms = _run_m_step(state, sums, scale)
            if iteration < _N_TF_ITERATIONS:
                state = self._run_tf_step(state, sums)
            if self.cells.covariates.shape[1]:
                state = state._replace(model=update_effects(state.model, sums, scale.centre))
            objective.append(sum(map(float, jax.device_get((evidence, other_terms)))))
            if iteration and abs(objective[-1] - objective[-2]) < min_gain:
                break
        return state, objective

    def refit_on_ranks(self, state: EmState, trajectory: Trajectory, n_iterations: int) -> EmState:
        """Fix the scale of t, which the likelihood leaves free, by ranking it within each path.

        The cells keep their paths: otherwise children would absorb their parent's cells.
        """
        fixed = self._replace(cells=self.cells.fix_paths(trajectory.path))
        scale = jax.device_put(self.scale)
        for iteration in track_progress(range(n_iterations), "Ranking"):
            if iteration:
                trajectory = trajectory._replace(t=np.asarray(fixed.place_cells(state).t))
            sums = self.compute_sums(trajectory.rank_cells(), state.model)
            state = self._run_tf_step(_run_m_step(state, sums, scale)[0], sums)
            state = _run_m_step(state, sums, scale)[0]
        return state

    def place_cells(
        self, state: EmState, agreement: Float[np.ndarray, "paths bins paths"] | None = None
    ) -> Placement:
        """Compute every cell's position on the host. By default the tree is taken as certain."""
        if agreement is None:
            agreement = build_full_agreement(len(state.model.parent))
        scorer = build_scorer(state.model, self.scale.centre, state.stage_probability)
        return self.cells.stack_results(partial(place_block, scorer, agreement))

    def compute_sums(self, trajectory: Trajectory, model: Model) -> StateSums:
        """Compute the sums of the cells at their positions in `trajectory`."""
        compute = partial(compute_assigned_sums, self.scale.centre, model.effect)
        return self.cells.sum_results(
            compute, trajectory.membership, trajectory.t.astype(np.float32)
        )

    def _run_tf_step(self, state: EmState, sums: StateSums) -> EmState:
        if self.assign_tfs is None:
            return state
        regulation = self.assign_tfs(*jax.device_get((state.model, sums)))
        onset, discount = jax.device_put((regulation.onset, regulation.discount))
        model = dataclasses.replace(state.model, onset=onset)
        return state._replace(model=model, discount=discount, regulation=regulation)


def _run_m_step(state: EmState, sums: StateSums, scale: GeneScale) -> tuple[EmState, jax.Array]:
    """Return the state after an M-step, and the objective before it minus the E-step's evidence."""
    # `regulation` holds tables, which cannot enter a compiled function.
    other_terms, stage_probability = _evaluate_state(state._replace(regulation=None), sums, scale)
    model, residual = update_parameters(state.model, sums, scale, state.discount)
    updated = state._replace(model=model, stage_probability=stage_probability, residual=residual)
    return updated, other_terms


@jit_full_precision
def _evaluate_state(
    state: EmState, sums: StateSums, scale: GeneScale
) -> tuple[Float[Array, ""], Float[Array, "paths stages"]]:
    """Compute the objective minus the E-step's evidence, and the new probabilities of the times.

    The objective is the log-likelihood, minus the lasso's penalty, plus the pseudocounts' prior.
    """
    variance = state.model.sigma**2
    squares = compute_penalized_squares(state.model.effect, sums.squares) / variance
    log_density_at_centre = -(squares + scale.n_cells * jnp.log(2 * jnp.pi * variance)).sum() / 2
    penalty = (scale.compute_penalty(state.discount) * jnp.abs(state.model.change)).sum()
    log_prior = PSEUDOCOUNT * jnp.log(state.stage_probability).sum()
    return log_density_at_centre - penalty + log_prior, compute_stage_probabilities(sums.stages)


@jit_full_precision
def em_step(
    model: Model,
    x: Float[Array, "cells genes"],
    covariates: Float[Array, "cells covariates"] | None = None,
    *,
    penalty: float | Array = 1.0,
) -> Model:
    """Run one iteration of EM. It is pure, and differentiable in all of its arguments.

    The tree and the onsets are fixed. Rates are chosen from a grid, so their derivative is 0.

    Parameters
    ----------
    model
        The parameters to start from.
    x
        Log-scale expression of the modelled genes.
    covariates
        The cells' rows of `obsm["cshmm_covariates"]`, if the fit wrote it.
    penalty
        A factor on the lasso's penalty. With 0, the step raises `log_likelihood`.
    """
    corrected = model.subtract_effects(x, covariates)
    centre, variance = corrected.mean(axis=0), jnp.maximum(corrected.var(axis=0), 1e-12)
    scale = GeneScale(len(x), centre, variance, jnp.median(jnp.sqrt(variance)), penalty)
    no_columns = jnp.zeros((len(x), 0), dtype=x.dtype)
    block = CellBlock(
        x=x,
        valid=jnp.ones(len(x), dtype=bool),
        stage=no_columns,
        detected=no_columns,
        covariates=no_columns if covariates is None else covariates,
        fixed_path=jnp.full(len(x), -1),
    )
    sums, _ = compute_expected_sums(build_scorer(model, centre), block)
    model, _ = update_parameters(model, sums, scale, jnp.zeros_like(model.change))
    return model if covariates is None else update_effects(model, sums, centre)
