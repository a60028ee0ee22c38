"""A whole fit on arrays: search for the tree on a sample of cells, then run EM on all of them."""

from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from _storm_common.blocks import take_rows
from _storm_common.matrices import Block, to_dense
from cshmm_jax.config import Config
from cshmm_jax.em.cells import CellData
from cshmm_jax.em.e_step import Placement
from cshmm_jax.em.loop import EmProblem, EmState
from cshmm_jax.model.genes import GeneScale, GeneSummary, rank_variable_genes
from cshmm_jax.model.tree import Trajectory
from cshmm_jax.preprocessing import estimate_effects_within_groups
from cshmm_jax.regulators.assignment import (
    AssignmentRules,
    Regulation,
    add_expression_evidence,
    assign_tfs,
)
from cshmm_jax.structure.clustering import Embedding, reindex_labels
from cshmm_jax.structure.rough_tree import Annotations, Tuning
from cshmm_jax.structure.search import (
    SAMPLE_SIZE,
    SearchResult,
    build_tree_from_stages,
    find_earliest_cells,
    order_initial_tree,
    search_forest,
)
from cshmm_jax.structure.topology import TreeTest, run_trajectory_test

_MAX_SEARCH_GENES = 3000
_MIN_STRATUM_CELLS = 30
_MIN_PATH_CELLS = 3
_N_RANKINGS = 4
_MAX_RESTARTS, _RESTART_ITERATIONS = 2, 10


class Dataset(NamedTuple):
    """The arrays of a fit.

    Attributes
    ----------
    stage
        The rank of each cell's sampling time.
    sampling_key
        A random number for each cell. Samples take the lowest.
    genes
        The names of the modelled genes.
    effect
        A first estimate of the covariates' effects.
    has_depth
        Whether the last covariate is the cells' depth. The search allows for depth by itself, so
        that effect is estimated only afterwards.
    embedding
        The user's coordinates, in which the tree is sought. It has no columns if there are none.
    root
        The cells that are known to lie at the start, if any.
    terminal
        The index of each cell's known fate, or -1.
    tf_expression, tf_covariates
        The uncorrected expression of the measured TFs, and the covariates that affect it.
    """

    cells: CellData
    scale: GeneScale
    stage: Int[np.ndarray, " cells"]
    sampling_key: UInt64[np.ndarray, " cells"]
    genes: np.ndarray
    effect: Float[np.ndarray, "covariates genes"]
    has_depth: bool
    embedding: Float[np.ndarray, "cells dimensions"]
    root: Bool[np.ndarray, " cells"]
    terminal: Int[np.ndarray, " cells"]
    tf_expression: Block
    tf_covariates: Float[np.ndarray, "cells tf_covariates"]

    @property
    def n_user_covariates(self) -> int:
        """The number of covariates other than depth."""
        return len(self.effect) - self.has_depth

    @property
    def strata(self) -> Int[np.ndarray, " cells"]:
        """The groups of cells that every sample must include: root, known fates and times."""
        return np.select([self.terminal >= 0, self.root], [-2 - self.terminal, -1], self.stage)

    def select_cells(self, rows: Int[np.ndarray, " rows"]) -> Self:
        """Read the cells in `rows` into a dense matrix."""
        x = to_dense(take_rows(self.cells.matrix, rows, self.cells.columns))
        cells = CellData.from_expression(x)._replace(
            stage=self.cells.stage[rows],
            detected=self.cells.detected[rows],
            covariates=self.cells.covariates[rows],
        )
        return self._replace(
            cells=cells,
            scale=self.scale._replace(n_cells=float(len(rows))),
            stage=reindex_labels(self.stage[rows]),
            sampling_key=self.sampling_key[rows],
            embedding=self.embedding[rows],
            root=self.root[rows],
            terminal=self.terminal[rows],
            tf_expression=self.tf_expression[rows],
            tf_covariates=self.tf_covariates[rows],
        )

    def subtract_effects(self, n_covariates: int) -> Float[np.ndarray, "cells genes"]:
        """Subtract the effects of the first `n_covariates` from a dense matrix."""
        x, design = self.cells.matrix, self.cells.covariates
        return x - design[:, :n_covariates] @ self.effect[:n_covariates] if n_covariates else x

    def drop_covariates(self) -> Self:
        """Subtract all effects from a dense matrix, and measure the genes' scale again."""
        x = self.subtract_effects(len(self.effect))
        summary = GeneSummary.from_matrix(x)
        variance = np.maximum(summary.variance, 1e-6 * self.scale.variance)
        return self._replace(
            cells=self.cells._replace(matrix=x, covariates=self.cells.covariates[:, :0]),
            scale=self.scale._replace(centre=to_dense(summary.mean), variance=to_dense(variance)),
            effect=self.effect[:0],
            has_depth=False,
        )


class TreeFit(NamedTuple):
    """The result of a fit, on the host.

    Attributes
    ----------
    trajectory
        The positions of all cells, with ranked t.
    search
        The tree of the searched sample, with the paths of `trajectory`.
    """

    state: EmState
    placement: Placement
    trajectory: Trajectory
    objective: Float[np.ndarray, " iterations"]
    search: SearchResult
    test: TreeTest

    @property
    def deviation(self) -> Float[np.ndarray, " genes"]:
        """Each gene's residual standard deviation."""
        return np.sqrt(self.state.residual)


def fit_dataset(
    dataset: Dataset,
    config: Config,
    rules: AssignmentRules | None = None,
    init: Trajectory | None = None,
) -> TreeFit:
    """Fit the model. Without `rules` it is plain CSHMM. `init` may leave cells unassigned."""
    cells = dataset.cells.upload_blocks()
    for n_restarts in range(_MAX_RESTARTS + 1):
        state, search, test = _initialize_fit(dataset, config, init)
        problem = EmProblem(
            cells.fix_paths(_get_known_paths(dataset, config, init, search)), dataset.scale
        )
        if n_restarts == _MAX_RESTARTS or not dataset.n_user_covariates or not search.is_ordered:
            break
        # If batches differ in their share of each fate, the first estimate of their effects
        # includes a part of that difference. Even a poor tree removes much of it again.
        state = problem.run_em(state, _RESTART_ITERATIONS)[0]
        effect = np.asarray(state.model.effect)
        if not _has_effect_changed(dataset, effect):
            break
        dataset = dataset._replace(effect=effect)

    if search.is_ordered:
        if rules is not None:
            tf_step = partial(assign_tfs, scale=dataset.scale, rules=rules)
            problem = problem._replace(assign_tfs=tf_step)
        state, objective, search, placement = _fit_curves(problem, state, search, config)
    else:
        state, objective = problem.run_em(state, 1)
        placement = problem.place_cells(state).remove_order()
    regulation = state.regulation or Regulation.create_empty(*state.model.change.shape)
    trajectory = _build_trajectory(search, placement).rank_cells()
    if rules is not None and search.is_ordered:
        regulation = add_expression_evidence(
            regulation,
            rules,
            dataset.tf_expression,
            dataset.tf_covariates,
            trajectory,
            dataset.sampling_key,
        )
    state = jax.device_get(state._replace(regulation=None))._replace(regulation=regulation)
    return TreeFit(state, placement, trajectory, np.array(objective), search, test)


def find_sample_tree(
    sample: Dataset, config: Config, init: Trajectory | None, tuning: Tuning | None = None
) -> tuple[SearchResult, TreeTest]:
    """Test for a trajectory among the dense cells of `sample`, and find their tree.

    The cells must come in a random order, which is all that varies with the seed.
    """
    x = sample.subtract_effects(sample.n_user_covariates)
    variable_genes = rank_variable_genes(x.var(axis=0, dtype=float), sample.genes)
    x = x.take(variable_genes[:_MAX_SEARCH_GENES], axis=1)
    if sample.embedding.shape[1]:
        embedding = Embedding.from_coordinates(sample.embedding)
    else:
        embedding = Embedding.from_expression(x)

    order = reindex_labels((~sample.root).astype(int)) if sample.root.any() else sample.stage
    if config.n_clusters:
        stage = sample.stage if sample.stage.any() else order
        init = build_tree_from_stages(embedding.points, stage, config.n_clusters)
    if init is not None:
        init = order_initial_tree(embedding.points, init, order)
        if not config.search:
            return SearchResult.from_fixed_tree(init), TreeTest()
        if not order.any():
            order = (~find_earliest_cells(init.pseudotime)).astype(int)

    test = TreeTest() if config.use_rep else run_trajectory_test(x, order)
    if test.verdict == "none" and init is None and (sample.terminal < 0).all():
        return SearchResult.from_unordered_cells(len(x)), test
    annotations = Annotations(sample.stage, order, sample.terminal, embedding.n_distinct)
    search = search_forest(embedding, annotations, tuning or Tuning(), init)
    return search, test._replace(loop_depth=search.loop_depth)


def sample_rows(
    sampling_key: UInt64[np.ndarray, " cells"], strata: Int[np.ndarray, " cells"], size: int
) -> Int[np.ndarray, " rows"]:
    """Select the cells with the lowest keys, in that order, including some of each stratum."""
    order = np.argsort(sampling_key, kind="stable")
    is_selected = np.zeros(len(sampling_key), dtype=bool)
    for stratum in np.unique(strata):
        is_selected[np.flatnonzero(strata[order] == stratum)[:_MIN_STRATUM_CELLS]] = True
    is_selected[np.flatnonzero(~is_selected)[: max(0, size - is_selected.sum())]] = True
    return order[is_selected]


def _initialize_fit(
    dataset: Dataset, config: Config, init: Trajectory | None
) -> tuple[EmState, SearchResult, TreeTest]:
    """Find the tree on a sample of the cells, and fit curves to their positions on it."""
    rows = sample_rows(
        dataset.sampling_key, dataset.strata if init is None else init.path, SAMPLE_SIZE
    )
    sample = dataset.select_cells(rows)
    search, test = find_sample_tree(
        sample, config, None if init is None else init.select_cells(rows)
    )
    effect = sample.effect
    if sample.has_depth:
        x, depth = (
            sample.subtract_effects(sample.n_user_covariates),
            sample.cells.covariates[:, -1:],
        )
        segments = search.trajectory.assign_segments()
        depth_effect = estimate_effects_within_groups(x, depth, segments)[0]
        effect = np.vstack([effect[:-1], to_dense(depth_effect)])
    problem = EmProblem(sample.cells, sample.scale)
    state = problem.initialize_state(search.trajectory, config.continuous, effect)
    return state, search, test


def _get_known_paths(
    dataset: Dataset, config: Config, init: Trajectory | None, search: SearchResult
) -> Int[np.ndarray, " cells"]:
    """Return the path to which the user's labels fix each cell, or -1."""
    if init is not None and config.hold_labels:
        return init.path
    leaf = np.full(dataset.terminal.max() + 2, -1)  # The extra entry maps -1 to -1.
    if len(leaf) > 1:
        is_named = search.name_index >= 0
        leaf[search.name_index[is_named]] = np.flatnonzero(is_named)
    return leaf[dataset.terminal]


def _fit_curves(
    problem: EmProblem, state: EmState, search: SearchResult, config: Config
) -> tuple[EmState, list[float], SearchResult, Placement]:
    """Run EM and rank t. If the search is on, paths that lose their cells are removed."""
    # More iterations would reintroduce what the user's embedding leaves out, such as batches.
    n_iterations, n_rankings = (1, 1) if config.use_rep else (config.max_iterations, _N_RANKINGS)
    while True:
        state, objective = problem.run_em(state, n_iterations)
        placement = problem.place_cells(state)
        trajectory, known_path = _build_trajectory(search, placement), problem.cells.fixed_path
        is_kept = (trajectory.sizes >= _MIN_PATH_CELLS) | (trajectory.parent < 0)
        is_kept[known_path[known_path >= 0]] = True
        if not config.search or is_kept.all():
            break
        paths = np.flatnonzero(is_kept)
        search = search.select_paths(paths)
        known_path = trajectory._replace(path=known_path).select_paths(paths).path
        problem = problem._replace(cells=problem.cells.fix_paths(known_path))
        path = np.asarray(placement.posterior)[:, paths].argmax(axis=1)
        trajectory = Trajectory(search.trajectory.parent, path, trajectory.t)
        state = problem.initialize_state(trajectory, config.continuous, state.model.effect)
    state = problem.refit_on_ranks(state, trajectory, n_rankings)
    return state, objective, search, problem.place_cells(state, search.agreement)


def _build_trajectory(search: SearchResult, placement: Placement) -> Trajectory:
    return Trajectory(search.trajectory.parent, np.asarray(placement.path), np.asarray(placement.t))


def _has_effect_changed(dataset: Dataset, effect: Float[np.ndarray, "covariates genes"]) -> bool:
    """Check whether the user's covariates' effects changed by more than their standard error."""
    n_covariates = dataset.n_user_covariates
    design = dataset.cells.covariates[:, :n_covariates]
    difference = (effect - dataset.effect)[:n_covariates]
    squares = (difference * (design.T @ design @ difference)).sum(axis=0)
    return bool(np.mean(squares / dataset.scale.variance) > n_covariates)
