"""Cells that the model was not fitted to: their positions, their batches and their scale."""

import dataclasses
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.compiling import jit_full_precision
from cshmm_jax.arrays import Array
from cshmm_jax.em.cells import CellBlock, CellData
from cshmm_jax.em.e_step import Placement, build_scorer, compute_expected_sums, place_block
from cshmm_jax.em.loop import EmState
from cshmm_jax.em.m_step import update_effects
from cshmm_jax.model.emission import GRID, compute_grid_means
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import CovariateSums, StateSums

_N_BATCH_ITERATIONS = 5
_QUANTILE_LEVELS = np.linspace(0, 1, 41)
_OUTLIER_DEVIATIONS = 4


class ReferenceSummary(NamedTuple):
    """Summaries of the cells that a model was fitted to, with which new cells are compared.

    Attributes
    ----------
    t_quantiles
        The quantiles of t on each path before ranking.
    gene_misfit
        Each gene's contribution to the misfit of an average held-out cell.
    misfit_tolerance
        How far the log of a cell's misfit may exceed that of the average cell.
    """

    t_quantiles: Float[np.ndarray, "paths levels"]
    gene_misfit: Float[np.ndarray, " genes"]
    misfit_tolerance: float

    @classmethod
    def from_fit(cls, state: EmState, placement: Placement) -> Self:
        quantiles = np.tile(_QUANTILE_LEVELS, (len(state.model.parent), 1))
        for path in np.unique(placement.path):
            quantiles[path] = np.quantile(placement.t[placement.path == path], _QUANTILE_LEVELS)

        gene_misfit = np.maximum(state.residual / state.model.sigma**2, 1e-6)
        log_misfit = _compute_log_relative_misfit(placement.misfit, gene_misfit)
        median, one_deviation_up, extreme = np.quantile(log_misfit, [0.5, 0.84, 0.99])
        tolerance = max(extreme, median + _OUTLIER_DEVIATIONS * (one_deviation_up - median))
        # Each parameter lowers the residual of the fitted cells and raises that of new ones.
        n_parameters = 1 + 2 * (state.model.change != 0).sum(axis=0)
        leverage = np.minimum(n_parameters / len(log_misfit), 0.5)
        return cls(quantiles, gene_misfit * (1 + leverage) / (1 - leverage), float(tolerance))

    def compute_ranks(self, placement: Placement) -> Float[np.ndarray, " cells"]:
        """Compute the rank that each cell would have among the reference's cells on its path."""
        ranks = np.zeros(len(placement.t))
        for path, quantiles in enumerate(self.t_quantiles):
            on_path = placement.path == path
            ranks[on_path] = np.interp(placement.t[on_path], quantiles, _QUANTILE_LEVELS)
        return ranks

    def find_outliers(
        self, placement: Placement, genes: Int[np.ndarray, " shared"]
    ) -> Bool[np.ndarray, " cells"]:
        """Flag cells far from every state. The tolerance grows if only some `genes` are shared."""
        tolerance = self.misfit_tolerance * np.sqrt(len(self.gene_misfit) / len(genes))
        return _compute_log_relative_misfit(placement.misfit, self.gene_misfit[genes]) > tolerance


def place_cells(
    model: Model,
    centre: Float[np.ndarray, " genes"],
    agreement: Float[np.ndarray, "paths bins paths"],
    cells: CellData,
) -> Placement:
    """Compute the positions of `cells`, without their sampling times."""
    return cells.stack_results(partial(place_block, build_scorer(model, centre), agreement))


def fit_new_batches(
    model: Model,
    centre: Float[np.ndarray, " genes"],
    cells: CellData,
    is_new: Bool[np.ndarray, " covariates"],
) -> Model:
    """Run EM on the effects of the new covariates alone."""
    for _ in range(_N_BATCH_ITERATIONS):
        model = _update_selected_effects(
            model,
            cells.sum_results(partial(compute_expected_sums, build_scorer(model, centre)))[0],
            centre,
            np.flatnonzero(is_new),
        )
    return model


def compute_relative_magnitude(
    model: Model, deviation: Float[np.ndarray, " genes"], cells: CellData, placement: Placement
) -> float:
    """Divide the root mean square of the cells' values by its expectation at their positions.

    The ratio follows the scale of the data, and hardly their depth or their cell types.
    """
    squared_means = (np.asarray(compute_grid_means(model)) ** 2).sum(axis=-1)
    grid_index = np.rint(placement.t * (len(GRID) - 1)).astype(int)
    expected = squared_means[placement.path, grid_index].mean() + (deviation**2).sum()
    observed = cells.stack_results(partial(_compute_squared_norms, model)).mean()
    return float(np.sqrt(observed / expected))


@jit_full_precision
def _update_selected_effects(
    model: Model, sums: StateSums, centre: Float[Array, " genes"], rows: Int[Array, " selected"]
) -> Model:
    gram, terms, moments = sums.covariates
    sums = sums._replace(covariates=CovariateSums(gram[rows][:, rows], terms[rows], moments[rows]))
    selected = update_effects(dataclasses.replace(model, effect=model.effect[rows]), sums, centre)
    effect = jnp.asarray(model.effect).at[rows].set(selected.effect)
    return dataclasses.replace(model, effect=effect)


@jit_full_precision
def _compute_squared_norms(model: Model, block: CellBlock) -> Float[Array, " cells"]:
    return (model.subtract_effects(block.x, block.covariates) ** 2).sum(axis=1)


def _compute_log_relative_misfit(
    misfit: Float[Array, " cells"], gene_misfit: Float[np.ndarray, " genes"]
) -> Float[np.ndarray, " cells"]:
    return np.log(np.maximum(misfit / gene_misfit.sum(), 1e-6))
