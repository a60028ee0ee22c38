"""Iterative solves that stay on the device, pass through `vmap` and report convergence.

`iterate_to_convergence` is the one loop. `minimize` is a projected Newton method on top of it, for
a few bounded parameters, and `solve_argmin` adds implicit derivatives to that. This is the only
module that imports jaxopt.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
    from jaxopt import base, loop

State = TypeVar("State")
Vector: TypeAlias = Float[Array, " parameters"]
Scalar: TypeAlias = Float[Array, ""]
Hessian: TypeAlias = Float[Array, "parameters parameters"]
Bounds: TypeAlias = Float[ArrayLike, " parameters"]
Objective: TypeAlias = Callable[[Vector], Scalar]
Expansion: TypeAlias = Callable[[Vector], tuple[Scalar, Vector, Hessian]]
"""From a point to the objective's value, gradient and Hessian, or a Gauss-Newton matrix."""

_INITIAL_RADIUS = 0.5
_MAX_RADIUS = 2.0  # In any one parameter. Rates are solved in logs, so this is a factor of 7.


class Iteration(NamedTuple):
    """The result of `iterate_to_convergence`."""

    state: Any
    converged: Bool[Array, ""]
    iteration_count: Int[Array, ""]


class Solution(NamedTuple):
    """The result of a minimisation, with any leading axes that `vmap` added."""

    parameters: Float[Any, "*batch parameters"]
    value: Float[Any, " *batch"]
    converged: Bool[Any, " *batch"]


def iterate_to_convergence(
    update: Callable[[State], tuple[State, ArrayLike]],
    state: State,
    *,
    tolerance: ArrayLike,
    max_iterations: int,
) -> Iteration:
    """Repeat `state, error = update(state)` until `error` is at most `tolerance`.

    The update runs at least once. An error of NaN ends the loop without convergence. Derivatives
    pass through it in forward mode only.
    """

    def run_update(carry: tuple) -> tuple:
        state, _, _, iteration_count = carry
        state, error = update(state)
        error = jnp.asarray(error)
        return state, error > tolerance, error <= tolerance, iteration_count + 1

    initial = (state, jnp.array(True), jnp.array(False), jnp.array(0, jnp.int32))
    state, _, converged, iteration_count = loop.while_loop(
        lambda carry: carry[1], run_update, initial, max_iterations, jit=True
    )
    return Iteration(state, converged, iteration_count)


class _NewtonState(NamedTuple):
    value: Scalar
    step: Vector
    radius: Scalar
    decrement: Scalar
    """The decrease in value that a full Newton step predicts."""


@dataclass(eq=False)
class _ProjectedNewton(base.IterativeSolver):
    """Newton steps within a trust radius, in jaxopt's interface.

    Each update evaluates the objective once, at its trial point. There is no line search, so the
    program holds one copy of the Hessian, which is most of its compile time.
    """

    expansion: Expansion
    lower: Vector
    upper: Vector
    tol: float
    maxiter: int
    jit: bool = False  # It runs only inside compiled programs.

    def init_state(self, start: Vector) -> _NewtonState:
        infinity = jnp.full((), jnp.inf, start.dtype)
        radius = jnp.full((), _INITIAL_RADIUS, start.dtype)
        return _NewtonState(infinity, jnp.zeros_like(start), radius, infinity)

    def update(self, point: Vector, state: _NewtonState) -> base.OptStep:
        trial = _advance_point(point, state, self.lower, self.upper)
        value, gradient, hessian = self.expansion(trial)
        step = _compute_bounded_step(trial, gradient, hessian, self.lower, self.upper)
        is_better = (value <= state.value + _estimate_rounding(value)) & jnp.isfinite(step).all()
        larger_radius = jnp.minimum(2 * state.radius, _MAX_RADIUS)
        accepted = base.OptStep(
            trial, _NewtonState(value, step, larger_radius, -gradient @ step / 2)
        )
        rejected = base.OptStep(point, state._replace(radius=jnp.abs(trial - point).max() / 4))
        return jax.tree.map(partial(jnp.where, is_better), accepted, rejected)

    def run(self, start: Vector) -> base.OptStep:
        """The inherited loop unrolls its first update, which would compile everything twice."""

        def run_update(current: base.OptStep) -> tuple[base.OptStep, Scalar]:
            following = self.update(*current)
            return following, jnp.minimum(following.state.decrement, following.state.radius)

        initial = base.OptStep(start, self.init_state(start))
        return iterate_to_convergence(
            run_update, initial, tolerance=self.tol, max_iterations=self.maxiter
        ).state


def minimize(
    objective: Objective,
    start: Vector,
    lower: Bounds,
    upper: Bounds,
    *,
    expansion: Expansion | None = None,
    tolerance: float | None = None,
    max_iterations: int = 200,
) -> Solution:
    """Minimise a negative log-likelihood within bounds, which may be infinite.

    Where the objective flattens out towards a bound, the solution is that bound.

    Parameters
    ----------
    expansion
        Replaces automatic differentiation of `objective`.
    tolerance
        The predicted decrease at which the iteration stops; by default eps ** 0.75. A solution
        counts as converged if that decrease is below the square root of `tolerance`.
    """
    expansion = expansion or partial(_expand_objective, objective)
    tolerance = float(jnp.finfo(start.dtype).eps) ** 0.75 if tolerance is None else tolerance
    lower, upper = jnp.asarray(lower, start.dtype), jnp.asarray(upper, start.dtype)
    solver = _ProjectedNewton(expansion, lower, upper, tolerance, max_iterations)
    point, state = solver.run(start.clip(lower, upper))
    rounding = _estimate_rounding(state.value)
    converged = jnp.isfinite(state.value) & (state.decrement <= tolerance**0.5 + rounding)

    bound_point, bound_value = _find_best_bound(objective, point, lower, upper)
    is_flat = bound_value <= state.value + tolerance + rounding
    return Solution(
        jnp.where(is_flat, bound_point, point),
        jnp.where(is_flat, bound_value, state.value),
        converged,
    )


def _expand_objective(objective: Objective, point: Vector) -> tuple[Scalar, Vector, Hessian]:
    def compute_gradient(point: Vector) -> tuple[Vector, Any]:
        value, gradient = jax.value_and_grad(objective)(point)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(point)
    return value, gradient, hessian


def _advance_point(point: Vector, state: _NewtonState, lower: Vector, upper: Vector) -> Vector:
    """Follow the step as far as the radius allows, stopping exactly on the first bound."""
    step = state.step
    bound = jnp.where(step < 0, lower, upper)
    to_bound = jnp.where((step == 0) | (bound == point), jnp.inf, (bound - point) / step)
    fraction = jnp.minimum(jnp.minimum(1, state.radius / jnp.abs(step).max()), to_bound.min())
    return jnp.where(to_bound <= fraction, bound, (point + fraction * step).clip(lower, upper))


def _compute_bounded_step(
    point: Vector, gradient: Vector, hessian: Hessian, lower: Vector, upper: Vector
) -> Vector:
    def is_blocked(direction: Vector) -> Array:
        return jnp.where(direction < 0, point <= lower, point >= upper)

    is_active = is_blocked(-gradient)
    step = _compute_newton_step(gradient, hessian, ~is_active)
    if point.size == 1:
        return step
    # Through the other parameters, the step can still push one of them out of its bounds.
    return _compute_newton_step(gradient, hessian, ~(is_active | is_blocked(step)))


def _compute_newton_step(
    gradient: Vector, hessian: Hessian, is_free: Bool[Array, " parameters"]
) -> Vector:
    """Newton's step in the free parameters, with negative curvature reflected."""
    eps = jnp.finfo(gradient.dtype).eps
    scale = is_free / jnp.sqrt(jnp.abs(jnp.diag(hessian)) + eps * jnp.abs(gradient) + eps**2)
    if gradient.size == 1:
        return -gradient * scale**2
    curvature, axes = jnp.linalg.eigh(scale[:, None] * hessian * scale + jnp.diag(~is_free))
    coordinates = (axes * (scale * gradient)[:, None]).sum(axis=0) / (jnp.abs(curvature) + eps)
    return -scale * (axes * coordinates).sum(axis=1)


def _find_best_bound(
    objective: Objective, point: Vector, lower: Vector, upper: Vector
) -> tuple[Vector, Scalar]:
    """The best of the points that move one parameter to a finite bound, and its value."""
    is_moved = jnp.eye(point.size, dtype=bool)
    points = jnp.concatenate([jnp.where(is_moved, bound, point) for bound in (lower, upper)])
    values = jax.vmap(objective)(points)
    is_valid = jnp.isfinite(values) & jnp.isfinite(points).all(axis=1)
    values = jnp.where(is_valid & (points != point).any(axis=1), values, jnp.inf)
    return points[values.argmin()], values.min()


def _estimate_rounding(value: Scalar) -> Scalar:
    return 16 * jnp.finfo(value.dtype).eps * jnp.abs(value)


def solve_argmin(
    objective: Callable[[Vector, Any], Scalar],
    data: Any,
    starts: Float[Array, "starts parameters"],
    lower: Bounds,
    upper: Bounds,
) -> Solution:
    """`minimize` from the best of `starts`, with implicit derivatives in the arrays of `data`.

    A parameter that ends on a bound has derivative zero.
    """
    objective = jax.jit(objective, inline=True)  # Traced once for its three uses.
    constant_data, starts = jax.lax.stop_gradient((data, starts))

    def evaluate_objective(point: Vector) -> Scalar:
        return objective(point, constant_data)

    # Sequential, so that the terms of a batch of problems stay in the processor's cache.
    best = jax.lax.map(evaluate_objective, starts).argmin() if len(starts) > 1 else 0
    solution = minimize(evaluate_objective, starts[best], lower, upper)
    is_free = (solution.parameters > lower) & (solution.parameters < upper) & solution.converged
    return solution._replace(
        parameters=_attach_derivative(objective, solution.parameters, is_free, data)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_derivative(objective: Callable, minimum: Vector, is_free: Array, data: Any) -> Vector:
    return minimum


@_attach_derivative.defjvp
def _differentiate_minimum(
    objective: Callable, primals: tuple, tangents: tuple
) -> tuple[Vector, Vector]:
    """The gradient stays zero as the data move. Unlike `custom_root`, this is traced on demand."""
    _, is_free, data = primals
    minimum = _attach_derivative(objective, *primals)
    _, gradient_change = jax.jvp(partial(jax.grad(objective), minimum), (data,), (tangents[2],))
    hessian = jax.hessian(objective)(minimum, data)
    identity = jnp.eye(is_free.size, dtype=hessian.dtype)
    hessian = jnp.where(is_free[:, None] & is_free, hessian, identity)
    return minimum, -jnp.linalg.solve(hessian, jnp.where(is_free, gradient_change, 0))
