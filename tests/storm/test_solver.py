"""The solver module against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from _storm_common.compiling import enable_x64, jit_full_precision
from _storm_common.solver import iterate_to_convergence, minimize


@pytest.mark.parametrize("has_expansion", [False, True])
def test_minimize_solves_bounded_least_squares(has_expansion):
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(100, 6, 3)), 3 * rng.normal(size=(100, 6))
    matrices[..., 1] += 3 * matrices[..., 0]  # Correlated columns make steps cross the bounds.
    lower, upper = np.array([-1, 0, -np.inf]), np.array([1, np.inf, 0.5])

    def solve_problem(matrix, target):
        def compute_loss(point):
            return ((matrix @ point - target) ** 2).sum()

        def expand_loss(point):
            gradient = 2 * matrix.T @ (matrix @ point - target)
            return compute_loss(point), gradient, 2 * matrix.T @ matrix

        expansion = expand_loss if has_expansion else None
        return minimize(compute_loss, jnp.zeros(3), lower, upper, expansion=expansion)

    with enable_x64():
        solution = jax.device_get(jax.jit(jax.vmap(solve_problem))(matrices, targets))
    expected = [
        optimize.lsq_linear(matrix, target, (lower, upper), "bvls").x
        for matrix, target in zip(matrices, targets, strict=True)
    ]
    assert solution.converged.all()
    assert_allclose(solution.parameters, expected, atol=1e-5)


def test_minimize_handles_rosenbrock_a_flat_objective_and_nan():
    objectives = [
        lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2,
        lambda x: jnp.exp(-x[0]) + x[1] ** 2,
        lambda x: jnp.log(x[0]),
    ]

    @jax.jit
    def solve_problem(index):
        start, bound = jnp.array([-1.2, 1.0]), jnp.full(2, 50.0)
        return minimize(lambda x: jax.lax.switch(index, objectives, x), start, -bound, bound)

    with enable_x64():
        rosenbrock, flat, invalid = jax.device_get([solve_problem(index) for index in range(3)])
    assert_allclose(rosenbrock.parameters, 1, atol=1e-5)
    assert flat.parameters[0] == 50
    assert not invalid.converged


def compute_square_root(value, **options):
    def update_root(root):
        following = (root + value / root) / 2
        return following, jnp.abs(following - root)

    return iterate_to_convergence(update_root, value, tolerance=1e-5, **options)


def test_iteration_reports_convergence_for_each_problem():
    values = jnp.array([1.0, 2.0, 1e12, jnp.nan])
    result = jax.vmap(lambda value: compute_square_root(value, max_iterations=8))(values)
    assert_allclose(result.state[:2], np.sqrt([1, 2]), rtol=1e-6)
    assert result.converged.tolist() == [True, True, False, False]
    assert result.iteration_count.tolist() == [1, 4, 8, 1]


def test_compiled_products_request_the_highest_precision():
    program = jit_full_precision(jnp.matmul).lower(jnp.eye(2), jnp.eye(2))
    assert "HIGHEST" in program.as_text()
