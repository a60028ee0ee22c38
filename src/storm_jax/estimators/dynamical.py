"""The dynamical model of Bergen et al. 2020: a gene starts without RNA, and later switches off.

It is fitted to points in the plane of unspliced and spliced RNA, by projecting each point onto the
curve. The time scale is then arbitrary, so the curve has three parameters: its height,
kappa = beta / gamma, and the time of the switch.
"""

from itertools import product
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from _storm_common.solver import minimize
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.models import Splicing
from storm_jax.models.channels import Kinetic, build_model, compute_old_mean, compute_steady_total

Points: TypeAlias = Float[Array, "points 2"]
"""Unspliced and spliced RNA."""
Vertices: TypeAlias = Float[Array, "vertices 2"]
CurveParameters: TypeAlias = Float[Array, " 3"]
"""The logs of unspliced RNA at the switch, of kappa, and of the time until the switch."""

_SEGMENTS_PER_BRANCH = 20
_MAX_LIFETIMES = 7.0  # Of the slower reaction. The curve is stationary after that.
_LOWER, _UPPER = np.log([[0.2, 1e-3, 0.05], [5.0, 1e3, _MAX_LIFETIMES]])
_STARTS = np.log(list(product([1.0], [0.5, 0.8, 1.25, 2.0, 4.0], [0.4, 1.0, 2.0, 5.0])))
_TOLERANCE = 1e-3  # Of the log residual sum of squares.
_MAX_ITERATIONS = 30
_ORIGIN_RADIUS = 0.2  # As a fraction of the maximum on each axis.
_EPSILON = 1e-12


class Dynamics(NamedTuple):
    log_kappa: Float[Any, " *genes"]
    variance: Float[Any, " *genes"]
    """The variance of `log_kappa` if the points were independent."""
    on: Bool[Any, "*genes points"]
    """Whether the gene is transcribed at each point."""
    r2: Float[Any, " *genes"]
    converged: Bool[Any, " *genes"]


def compute_trajectory(
    model: Kinetic, time_on: Float[Array, " points"], time_off: Float[Array, " points"]
) -> Points:
    """Return the RNA of a gene that was on for `time_on`, and has since been off for `time_off`."""
    elapsed = jnp.stack([time_off, time_off + time_on])
    since_switch, since_start = compute_old_mean(model, compute_steady_total(model), elapsed)
    return since_switch - since_start


def is_near_origin(points: Points) -> Bool[Array, " points"]:
    """Near the origin the two branches meet, and dropouts accumulate."""
    return (points < _ORIGIN_RADIUS * points.max(axis=0)).all(axis=1)


def compute_curve_r2(points: Points, fitted: Points, weight: Any = 1.0) -> Float[Array, ""]:
    """Return the fraction of variance that the curve explains, excluding points near the origin."""
    weight = (weight * ~is_near_origin(points))[:, None]
    center = (weight * points).sum(axis=0) / (weight.sum() + _EPSILON)
    residual_sum = (weight * (points - fitted) ** 2).sum()
    total_sum = (weight * (points - center) ** 2).sum()
    return 1 - (residual_sum + _EPSILON) / (total_sum + _EPSILON)


@vectorize_genes
def compute_r2_at_times(_: None, gene: tuple[Points, Points, Array, Array]) -> Float[Array, ""]:
    """Score an external fit, from its points, their times on and off, its rates and axis scales."""
    points, times, rates, scale = gene
    fitted = scale * compute_trajectory(build_model(Splicing, rates), *times.T)
    return compute_curve_r2(points, fitted)


@vectorize_genes
def fit_dynamics(weight: Float[Array, " points"], gene: tuple[Points, Points]) -> Dynamics:
    """Fit one gene's points, given with their sampling variances. Padding has weight 0.

    The fit is least squares in square roots, which stabilise the variance of counts.
    """
    points, sampling_variance = gene
    mean = jnp.average(points, axis=0, weights=weight) + _EPSILON
    peak, offset = points[:, 0].max() + _EPSILON, 0.05 * mean
    roots = jnp.sqrt(points + offset)

    def project_points(parameters: CurveParameters) -> tuple[Points, Array]:
        return _project_onto_polyline(roots, jnp.sqrt(_build_curve(parameters) * peak + offset))

    def sum_squares(projected: Points) -> Array:
        return weight @ ((projected - roots) ** 2).sum(axis=1) + _EPSILON

    def compute_objective(parameters: CurveParameters) -> Array:
        return jnp.log(sum_squares(project_points(parameters)[0]))

    def compute_expansion(parameters: CurveParameters) -> tuple[Array, Array, Array]:
        """The Gauss-Newton expansion, which needs only first derivatives of the projection."""
        projected, differentiate = jax.linearize(lambda x: project_points(x)[0], parameters)
        jacobian = jax.vmap(differentiate)(jnp.eye(3, dtype=parameters.dtype))
        residual_sum = sum_squares(projected)
        weighted = 2 / residual_sum * weight[:, None] * jacobian
        gradient = jnp.einsum("ipc,pc->i", weighted, projected - roots)
        information = jnp.einsum("ipc,jpc->ij", weighted, jacobian)
        return jnp.log(residual_sum), gradient, information

    # Over a complete cycle of the curve, the means are in the ratio of the steady state.
    starts = (jnp.array([0, jnp.log(mean[1] / mean[0]), 0]) + _STARTS).clip(_LOWER, _UPPER)
    solution = minimize(
        compute_objective,
        starts[jax.lax.map(compute_objective, starts).argmin()],
        jnp.asarray(_LOWER),
        jnp.asarray(_UPPER),
        expansion=compute_expansion,
        tolerance=_TOLERANCE,
        max_iterations=_MAX_ITERATIONS,
    )
    projected, segment = project_points(solution.parameters)
    _, _, information = compute_expansion(solution.parameters)
    sampling_sum = weight @ (sampling_variance / (2 * roots) ** 2).mean(axis=1)
    residual_sum = sum_squares(projected)
    information *= weight.sum() / 2 * residual_sum / jnp.maximum(residual_sum, sampling_sum)
    # The identity is a weak prior, for the switch time of a curve that has reached steady state.
    variance = jnp.linalg.inv(information + jnp.eye(3))[1, 1]
    is_rising = (segment < _SEGMENTS_PER_BRANCH) & ~is_near_origin(points)
    on = is_rising | (points[:, 0] == points[:, 0].max())
    r2 = compute_curve_r2(points, projected**2 - offset, weight)
    return Dynamics(solution.parameters[1], variance, on, r2, solution.converged)


def _build_curve(parameters: CurveParameters) -> Vertices:
    """Return the polyline to the switch and back. Time is in lifetimes of the slower reaction."""
    height, kappa, switch_time = jnp.exp(parameters)
    rates = jnp.stack([1 + kappa, 1 + 1 / kappa])
    fast_rate, steps = rates.sum(), jnp.linspace(0, 1, _SEGMENTS_PER_BRANCH + 1)

    def build_times(end_time: Array | float) -> Array:
        """Evenly spaced in log time, after the first lifetime of the faster reaction."""
        return jnp.expm1(steps * jnp.log1p(fast_rate * end_time)) / fast_rate

    after_switch = jnp.full(_SEGMENTS_PER_BRANCH, switch_time)
    time_on = jnp.concatenate([build_times(switch_time), after_switch])
    time_off = jnp.concatenate([jnp.zeros(_SEGMENTS_PER_BRANCH), build_times(_MAX_LIFETIMES)])
    vertices = compute_trajectory(build_model(Splicing, rates), time_on, time_off)
    return vertices * (height / vertices[_SEGMENTS_PER_BRANCH, 0])


def _project_onto_polyline(
    points: Points, vertices: Vertices
) -> tuple[Points, Int[Array, " points"]]:
    """Return each point's projection, and the index of the segment that contains it."""
    # The search has no derivative and needs only float32. The chosen segment is differentiated.
    polyline = vertices.astype(jnp.float32)[:, None]
    x, y = _compute_offset_to_segment(points.astype(jnp.float32), polyline[:-1], polyline[1:])
    segment = jnp.argmin(x**2 + y**2, axis=0)
    offset = _compute_offset_to_segment(points, vertices[segment], vertices[segment + 1])
    return points + jnp.stack(offset, axis=1), segment


def _compute_offset_to_segment(point: Array, start: Array, end: Array) -> tuple[Array, Array]:
    """Return the two coordinates separately, so that XLA vectorises over the points."""
    x, y = point[..., 0] - start[..., 0], point[..., 1] - start[..., 1]
    dx, dy = end[..., 0] - start[..., 0], end[..., 1] - start[..., 1]
    fraction = ((x * dx + y * dy) * (1 / (dx**2 + dy**2 + _EPSILON))).clip(0, 1)
    return fraction * dx - x, fraction * dy - y
