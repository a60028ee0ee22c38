"""Velocity as a smooth function of position, which can be evaluated anywhere and differentiated."""

import logging
from functools import partial
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import special

from _storm_common.compiling import jit_full_precision
from _storm_common.errors import require_integer
from _storm_common.neighbors import find_nearest, refine_centers
from storm_jax.data.cell_space import SAMPLE_SIZE
from storm_jax.estimators.core.smoothing import EPSILON, Coefficients

AnyArray: TypeAlias = Array | np.ndarray
Position: TypeAlias = Float[AnyArray, "*cells dims"]

_MAX_STATE_COUNT = 128
_CELLS_PER_STATE = 20
_LLOYD_ITERATIONS = 5
_RELATIVE_WIDTH = 0.6  # Of the distance from a state to its fourth nearest state.
_MIN_VARIANCE_RATIO = 1.5  # Of an informative principal component to the last one.
_INTERPOLATION_RIDGE = 1e-3  # Shrinks an undetermined state to the mean of the cells around it.
_RADIUS_QUANTILE, _RADIUS_MARGIN = 0.99, 1.5  # Of the cells' distances from their nearest state.
_DIFFUSION_LENGTH = 1.0  # Variance per distance travelled, in state widths.

logger = logging.getLogger(__name__)


class Forecast(NamedTuple):
    """The outcomes of following cells along a field."""

    centre: Float[Array, "*cells dims"]
    """The end of the path without noise."""
    outcomes: Float[Array, "samples *cells dims"]
    """The ends of the random paths. At a branch point they divide among the branches."""
    spread: Float[Array, " *cells"]
    """The root mean square distance of the outcomes from their mean."""
    has_left: Bool[Array, " *cells"]
    """Whether the path without noise left the sampled states, so that its end is extrapolated."""


class States(eqx.Module):
    """Typical positions of cells. A smooth function is a weighted mean of its values at them."""

    centres: Float[AnyArray, "states dims"]
    width: Float[AnyArray, ""]
    radius: Float[AnyArray, ""] | float = np.inf
    """The distance from the nearest state beyond which no cells were sampled."""

    def __call__(self, position: Position) -> Float[Array, "*cells states"]:
        """Compute the weight of each state at a position. The weights sum to 1."""
        return jax.nn.softmax(self._compute_logits(position))

    def compute_host_weights(self, position: np.ndarray) -> np.ndarray:
        """Compute the same weights with NumPy, for shapes that are not worth compiling."""
        return special.softmax(self._compute_logits(position), axis=-1)

    @property
    def is_informative(self) -> Bool[AnyArray, " dims"]:
        """The coordinates in which the states differ."""
        return (self.centres != self.centres[0]).any(axis=0)

    def is_outside(self, position: Position) -> Bool[Array, " *cells"]:
        """Check whether a position is farther than `radius` from every state."""
        nearest = jnp.asarray(self.centres)[self._compute_logits(position).argmax(axis=-1)]
        return jnp.linalg.norm((position - nearest) * self.is_informative, axis=-1) > self.radius

    def _compute_logits(self, position: Position) -> Float[AnyArray, "*cells states"]:
        origin = self.centres.mean(axis=0)  # Far from the origin, products would lose precision.
        centres = (self.centres - origin) / self.width
        return (position - origin) / self.width @ centres.T - (centres**2).sum(axis=1) / 2


class Field(eqx.Module):
    """The motion of cells. Calling it gives the velocity of a position, in its units per hour.

    Each method takes one position or any array of them.
    """

    states: States
    drift: Float[AnyArray, "states dims"]
    level: Float[AnyArray, "states genes"]
    change: Float[AnyArray, "states genes"]
    excess_decay: Float[AnyArray, "states genes"] | None = None
    """The RNA per hour that decays beyond what the gene's constant gamma predicts."""

    def __call__(self, position: Position) -> Float[Array, "*cells dims"]:
        return self.states(position) @ self.drift

    def expression(self, position: Position) -> Float[Array, "*cells genes"]:
        """Evaluate each gene's total RNA, in counts at size factor 1."""
        return (self.states(position) @ self.level).clip(0)

    def velocity(self, position: Position) -> Float[Array, "*cells genes"]:
        """Evaluate the change of each gene's total RNA per hour."""
        return self.states(position) @ self.change

    def follow(
        self,
        position: Position,
        hours: jax.typing.ArrayLike,
        steps: int = 50,
        *,
        n_samples: int | None = None,
        seed: int = 0,
    ) -> Float[Array, "*cells dims"] | Forecast:
        """Integrate the position over `hours`, which may be negative.

        Returns the final position or, with `n_samples`, a `Forecast` with that many random
        outcomes for each cell. Outside JAX's transformations, a warning is logged if cells leave
        the sampled states.
        """
        start = jnp.asarray(position, self.drift.dtype)
        step_hours = jnp.asarray(hours, start.dtype)[..., None] / steps
        centre, has_left = _integrate_path(self, start, step_hours, steps)
        if not isinstance(has_left, jax.core.Tracer) and (count := np.count_nonzero(has_left)):
            logger.warning(
                f"{count} of {has_left.size} cells leave the sampled states, so their positions "
                "are extrapolated. With n_samples=, has_left marks them."
            )
        if n_samples is None:
            return centre
        require_integer("n_samples", n_samples)
        starts = jnp.broadcast_to(start, (n_samples, *start.shape))
        outcomes = _sample_paths(self, starts, step_hours, steps, jax.random.key(seed))
        return Forecast(centre, outcomes, jnp.sqrt(outcomes.var(axis=0).sum(axis=-1)), has_left)


def _take_midpoint_step(field: Field, position: Array, step_hours: Array) -> Array:
    return step_hours * field(position + step_hours / 2 * field(position))


@partial(jit_full_precision, static_argnames="steps")
def _integrate_path(
    field: Field, start: Array, step_hours: Array, steps: int
) -> tuple[Array, Array]:
    def advance_position(position: Array, _: None) -> tuple[Array, Array]:
        position += _take_midpoint_step(field, position, step_hours)
        return position, field.states.is_outside(position)

    end, is_outside = jax.lax.scan(advance_position, start, length=steps)
    return end, is_outside.any(axis=0)


@partial(jit_full_precision, static_argnames="steps")
def _sample_paths(field: Field, start: Array, step_hours: Array, steps: int, key: Array) -> Array:
    """Add Langevin diffusion, whose stationary density is that of the states, to the drift.

    The diffusion is proportional to the distance travelled, so cells at rest do not spread. It
    keeps the paths near sampled states, and redraws the noise in a cell's position.
    """
    states = field.states

    def advance_position(position: Array, key: Array) -> tuple[Array, None]:
        step = _take_midpoint_step(field, position, step_hours)
        distance = jnp.linalg.norm(step * states.is_informative, axis=-1, keepdims=True)
        retention = jnp.exp(-_DIFFUSION_LENGTH * distance / (2 * states.width))
        position += step
        offset = position - states(position) @ states.centres
        noise = states.width * jax.random.normal(key, position.shape, position.dtype)
        diffusion = (retention - 1) * offset + jnp.sqrt(1 - retention**2) * noise
        return position + diffusion * states.is_informative, None

    return jax.lax.scan(advance_position, start, jax.random.split(key, steps))[0]


def place_states(position: Float[np.ndarray, "cells dims"], n_dims: int | None = None) -> States:
    """Place up to 128 states by k-means on the first `n_dims` coordinates, in any cell order."""
    sample = position[select_spread_cells(position, SAMPLE_SIZE), :n_dims]
    state_count = int(np.clip(len(sample) // _CELLS_PER_STATE, 2, _MAX_STATE_COUNT))
    centres = cluster_cells(sample, state_count)
    fourth_distance = find_nearest(centres, centres, 5)[1][:, -1]
    width = _RELATIVE_WIDTH * np.sqrt(np.mean(fourth_distance**2))
    radius = _RADIUS_MARGIN * np.quantile(find_nearest(centres, sample, 1)[1], _RADIUS_QUANTILE)
    centres = np.pad(centres, [(0, 0), (0, position.shape[1] - centres.shape[1])])
    return States(*(np.asarray(values, np.float32) for values in (centres, width or 1, radius)))


def cluster_cells(
    position: Float[np.ndarray, "cells dims"], cluster_count: int
) -> Float[np.ndarray, "clusters dims"]:
    """Find k-means centres, starting from cells that are spread over the first coordinate."""
    start = position[select_spread_cells(position, cluster_count)]
    return refine_centers(position, start, _LLOYD_ITERATIONS)


def select_spread_cells(position: Float[np.ndarray, "cells dims"], max_count: int) -> np.ndarray:
    """Select cell indices at evenly spaced ranks of the first coordinate."""
    count = min(max_count, len(position))
    ranks = (2 * np.arange(count) + 1) * len(position) // (2 * count)
    return np.argsort(position[:, 0], kind="stable")[ranks]


def count_informative_components(components: Float[np.ndarray, "cells dims"]) -> int:
    """Count the principal components with clearly more variance than the last, which is noise."""
    variance = components.var(axis=0)
    return max(2, int(np.count_nonzero(variance > _MIN_VARIANCE_RATIO * variance[-1])))


def regress_position(
    expression: Coefficients, position: Float[Array, "modes dims"], gene_count: Float[Array, ""]
) -> Float[Array, "genes dims"]:
    """Regress position on expression, which gives loadings for any coordinates.

    The ridge is the noise of `gene_count` genes, or the precision of a float if that is larger.
    """
    gram = expression @ expression.T
    ridge = gene_count + 1e-5 * jnp.trace(gram)
    regularized = gram + ridge * jnp.eye(len(gram), dtype=gram.dtype)
    factor = jnp.linalg.cholesky(regularized, symmetrize_input=False)
    return expression.T @ jax.scipy.linalg.cho_solve((factor, True), position)


def interpolate_field(
    states: States,
    position: Float[np.ndarray, "cells dims"],
    expression: Float[np.ndarray, "cells genes"],
    velocity: Float[np.ndarray, "cells genes"],
) -> Field:
    """Express layers that are smooth already as a function of `position`, by least squares."""
    sample = select_spread_cells(position, 2 * SAMPLE_SIZE)
    arrays = (values[sample].astype(np.float32) for values in (position, expression, velocity))
    return _interpolate_sample(states, *arrays)


@jit_full_precision
def _interpolate_sample(
    states: States,
    position: Float[Array, "cells dims"],
    expression: Float[Array, "cells genes"],
    velocity: Float[Array, "cells genes"],
) -> Field:
    weights = states(position)
    mass = weights.sum(axis=0)[:, None] + EPSILON
    ridge = _INTERPOLATION_RIDGE * jnp.diag(1 + mass[:, 0])
    overlap_factor = jax.scipy.linalg.cho_factor(weights.T @ weights + ridge)

    def average_locally(values: Array) -> Array:
        return weights.T @ values / mass

    def regress_on_weights(values: Array) -> Array:
        local_mean = average_locally(values)
        residual = values - weights @ local_mean
        return local_mean + jax.scipy.linalg.cho_solve(overlap_factor, weights.T @ residual)

    def standardize_states(values: Array) -> Array:
        return jnp.sqrt(mass) * average_locally(values - values.mean(axis=0))

    noise = jnp.sqrt(expression.mean(axis=0) + EPSILON)
    gene_count = jnp.asarray(len(noise), noise.dtype)
    loadings = regress_position(
        standardize_states(expression / noise), standardize_states(position), gene_count
    )
    change = regress_on_weights(velocity)
    return Field(states, change / noise @ loadings, regress_on_weights(expression), change)
