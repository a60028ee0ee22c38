from functools import partial

import jax
import numpy as np
import pytest
from sklearn.linear_model import Lasso

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.em.cells import CellData
from cshmm_jax.em.loop import EmProblem
from cshmm_jax.em.m_step import update_parameters
from cshmm_jax.fit import sample_rows
from cshmm_jax.model.basis import RATES
from cshmm_jax.model.emission import GRID, compute_change_fraction
from cshmm_jax.model.genes import GeneScale
from cshmm_jax.model.tree import Trajectory


@pytest.fixture
def optimum(course):
    """The M-step repeated to convergence, with cells at their true positions on the grid."""
    x = course.X
    t = GRID[np.round(course.obs["true_t"].to_numpy() * (len(GRID) - 1)).astype(int)]
    trajectory = Trajectory(
        course.uns["true_parent"], course.obs["true_path"].to_numpy(dtype=int), t
    )
    scale = GeneScale(float(len(x)), x.mean(axis=0), x.var(axis=0), floor=0.1, strength=1.0)
    problem = EmProblem(CellData.from_expression(x), scale)
    discount = np.random.default_rng(0).random((3, course.n_vars), dtype=np.float32)
    model = problem.initialize_state(trajectory, continuous=True, effect=x[:0]).model
    step = partial(
        update_parameters,
        sums=problem.compute_sums(trajectory, model),
        scale=scale,
        discount=discount,
    )
    for _ in range(40):
        model = step(model)[0]
    return x, trajectory, jax.device_get(model), scale.compute_penalty(discount)


def test_node_means_match_scikit_learn_lasso(optimum):
    x, trajectory, model, penalty = optimum
    assert 0.2 < np.mean(model.change != 0) < 0.8
    for gene in range(40):
        share = compute_change_fraction(
            trajectory.t[:, None], model.rate[:, gene], model.onset[:, gene], True
        )
        design = np.where(
            trajectory.membership, share, build_ancestor_matrix(trajectory.parent)[trajectory.path]
        )
        weights = penalty[:, gene] * float(model.sigma[gene]) ** 2
        lasso = Lasso(alpha=1 / len(x), tol=1e-8).fit(
            design.astype(float) / weights, x[:, gene].astype(float)
        )
        np.testing.assert_allclose(model.change[:, gene], lasso.coef_ / weights, atol=0.01)
        assert model.origin[gene] == pytest.approx(lasso.intercept_, abs=0.01)


def test_sigma_is_the_root_mean_square_residual(optimum):
    x, trajectory, model, _ = optimum
    residual = x - cshmm.mean(model, trajectory.path, trajectory.t)
    np.testing.assert_allclose(model.sigma, np.sqrt((residual**2).mean(axis=0)), rtol=2e-3)


def test_selected_rate_minimizes_squared_error(optimum):
    x, trajectory, model, _ = optimum
    cells = trajectory.path == 1
    share = compute_change_fraction(
        trajectory.t[cells, None, None], RATES[:, None], model.onset[1], True
    )
    errors = ((x[cells, None] - model.start[1] - share * model.change[1]) ** 2).sum(axis=0)
    fitted_error = ((x[cells] - cshmm.mean(model, 1, trajectory.t[cells])) ** 2).sum(axis=0)
    np.testing.assert_allclose(fitted_error, errors.min(axis=0), rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"continuous": False}, {"use_time": False}])
def test_objective_increases_with_fixed_tree_and_tfs(course, options):
    scrambled = cshmm.Tree([-1, 0, 0], np.arange(course.n_obs) % 3)
    cshmm.tl.fit(course, init=scrambled, search=False, **options)
    objective = course.uns["cshmm"]["objective"]
    assert len(objective) > 4
    assert (np.diff(objective) > 0).all()


def test_sample_includes_rare_strata():
    sampling_key, strata = (
        np.arange(1000, dtype=np.uint64),
        np.r_[np.zeros(995, int), np.ones(5, int)],
    )
    np.testing.assert_array_equal(sample_rows(sampling_key, strata, 100), np.r_[:95, 995:1000])


def test_sigma_is_the_deviation_from_the_curve_or_the_median_deviation(fitted):
    fit, obs = fitted.uns["cshmm"], fitted.obs
    position = obs["cshmm_path"].to_numpy(dtype=int), obs["cshmm_t"].to_numpy()
    residual = np.asarray(fitted.X - cshmm.mean(cshmm.tl.fitted_model(fitted), *position))
    np.testing.assert_allclose(fit["deviation"], np.sqrt((residual**2).mean(axis=0)), rtol=0.02)
    floor = np.median(fitted.X.std(axis=0))
    np.testing.assert_allclose(fit["sigma"], np.maximum(fit["deviation"], floor), rtol=1e-4)


def test_resident_and_streamed_blocks_give_equal_results():
    x = np.random.default_rng(0).random((2500, 7), dtype=np.float32)
    weight = np.arange(2500, dtype=np.float32)
    streamed = CellData.from_expression(x, np.array([4, 1]))
    resident = streamed.upload_blocks()
    assert len(resident.resident) == 3
    for cells in (streamed, resident._replace(matrix=np.zeros_like(x))):
        total = cells.sum_results(lambda block, weight: weight @ block.x, weight)
        np.testing.assert_allclose(total, weight @ x[:, [4, 1]], rtol=1e-4)
        np.testing.assert_array_equal(cells.stack_results(lambda block: block.x), x[:, [4, 1]])


def test_em_copies_only_the_objective_between_host_and_device(course, monkeypatch):
    """Implicit uploads raise under the guard, so no parameter or sum makes a round trip."""
    x = np.tile(course.X, (3, 1))[:1100]
    scale = GeneScale(float(len(x)), x.mean(axis=0), x.var(axis=0), floor=1.0, strength=1.0)
    problem = EmProblem(CellData.from_expression(x).upload_blocks(), scale)
    trajectory = Trajectory(np.array([-1, 0, 0]), np.arange(len(x)) % 3, np.linspace(0, 1, len(x)))
    state = problem.run_em(problem.initialize_state(trajectory, True, x[:0]), 1)[0]
    assert len(problem.cells.resident) == 2

    downloaded_sizes, device_get = [], jax.device_get

    def count_downloads(tree):
        downloaded_sizes.extend(np.size(leaf) for leaf in jax.tree.leaves(tree))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", count_downloads)
    # The guard is thread-local, so the blocks must be scored on this thread.
    monkeypatch.setattr("cshmm_jax.em.cells.map_in_threads", lambda run, tasks, _: map(run, tasks))
    with jax.transfer_guard("disallow"):
        state, objective = problem.run_em(state, 4)
    assert len(objective) == 4
    assert downloaded_sizes == [1] * 8
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))


def test_each_tree_of_a_forest_is_fitted_as_if_alone(course):
    """With no penalty, the joint M-step is the least-squares fit of each tree's own cells."""
    path, t = course.obs["true_path"].to_numpy(dtype=int), course.obs["true_t"].to_numpy()
    t = GRID[np.round(t * (len(GRID) - 1)).astype(int)]
    x = course.X + np.float32(5) * (path == 2)[:, None]
    scale = GeneScale(float(len(x)), x.mean(axis=0), x.var(axis=0), floor=0.1, strength=0.0)
    trajectory = Trajectory(np.array([-1, 0, -1]), path, t)
    state = EmProblem(CellData.from_expression(x), scale).initialize_state(trajectory, True, x[:0])
    model, residual = jax.device_get((state.model, state.residual))
    fitted = np.asarray(cshmm.mean(model, path, t))
    for gene in range(10):
        fraction = compute_change_fraction(t[path == 2], model.rate[2:, gene], np.zeros(1), True)
        expected = np.polyval(np.polyfit(fraction, x[path == 2, gene], 1), fraction)
        np.testing.assert_allclose(fitted[path == 2, gene], expected, atol=0.01)
    np.testing.assert_allclose(residual, ((x - fitted) ** 2).mean(axis=0), rtol=5e-3)
