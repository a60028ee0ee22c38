"""Transcription in instantaneous bursts of geometric size, and degradation."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storm_jax.models.baseline import Baseline
from storm_jax.models.kinetics import declare_parameter
from storm_jax.models.poisson import clip_to_positive

_MAX_DECAY_EXPONENT = 20.0  # Sampling treats a survival below exp(-20) as exp(-20).
_MAX_POISSON_MEAN = 1e6  # Above this, sampling uses the normal approximation.


class Bursting(eqx.Module):
    """Bursts arrive as a Poisson process, and each makes a geometric number of molecules.

    With r = `burst_frequency` / gamma, B = `burst_size` times the size factor and
    q = exp(-gamma t), new counts have the generating function
    ((1 + B q (1 - z)) / (1 + B (1 - z)))^r. With `burst_size` 0 this is `Baseline`.

    Parameters
    ----------
    alpha
        Mean transcription, in detected counts per hour at size factor 1. It is the product of the
        burst frequency and the burst size.
    gamma
        Degradation of total RNA, per hour.
    burst_size
        The mean number of detected molecules per burst, at size factor 1.
    """

    alpha: Float[Array, "..."] = declare_parameter()
    gamma: Float[Array, "..."] = declare_parameter()
    burst_size: Float[Array, "..."] = declare_parameter()

    bounds: ClassVar = Baseline.bounds | {"burst_size": (1e-4, 1e4)}

    @property
    def burst_frequency(self) -> Float[Array, "..."]:
        """Bursts per hour."""
        return self.alpha / self.burst_size

    def mean(self, duration: ArrayLike, size_factor: ArrayLike = 1.0) -> Float[Array, "..."]:
        """The expected new count after `duration` hours of labeling."""
        mean = Baseline(self.alpha, self.gamma).mean(duration, size_factor)
        return jnp.broadcast_arrays(mean, self.burst_size)[0]

    def log_prob(
        self, counts: ArrayLike, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Float[Array, "..."]:
        """The log-probability of each new count. It is -inf for a count that is not whole.

        The time taken is proportional to the largest count.
        """
        mean, survival = self.mean(duration, size_factor), jnp.exp(-self.gamma * duration)
        return _compute_log_prob(counts, mean, self.burst_size * size_factor, survival)

    def compute_old_log_prob(
        self, counts: ArrayLike, mean: Array, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Float[Array, "..."]:
        """The log-probability of old counts of the given `mean`, which are negative binomial."""
        surviving_size = self.burst_size * size_factor * jnp.exp(-self.gamma * duration)
        return _compute_log_prob(counts, mean, surviving_size, jnp.zeros_like(mean))

    def sample(
        self, key: PRNGKeyArray, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Int[Array, "..."]:
        """Draw new counts.

        They are Poisson around a sum of M exponential variables of mean B q, where M is negative
        binomial with shape r and success probability q.
        """
        mean = self.mean(duration, size_factor)
        burst_size = self.burst_size * size_factor
        decay = jnp.minimum(self.gamma * duration, _MAX_DECAY_EXPONENT)
        is_poisson = (burst_size * decay <= 0) | (mean <= 0)
        shape = jnp.where(is_poisson, 1, mean / (burst_size * -jnp.expm1(-decay)))
        shape_key, poisson_key, normal_key, sum_key, count_key = jax.random.split(key, 5)
        term_mean = jax.random.gamma(shape_key, shape, dtype=mean.dtype) * jnp.expm1(decay)
        noise = jax.random.normal(normal_key, mean.shape, mean.dtype)
        term_count = jnp.where(
            term_mean < _MAX_POISSON_MEAN,
            jax.random.poisson(poisson_key, jnp.minimum(term_mean, _MAX_POISSON_MEAN)),
            term_mean + jnp.sqrt(term_mean) * noise,
        )
        term_sum = jax.random.gamma(sum_key, jnp.maximum(term_count, 1), dtype=mean.dtype)
        intensity = (term_count > 0) * term_sum * burst_size * jnp.exp(-decay)
        return jax.random.poisson(count_key, jnp.where(is_poisson, mean, intensity))


class Recurrence(NamedTuple):
    """The recurrence for the probabilities P(n) of new counts, on NumPy or JAX arrays.

    The generating function satisfies G' = rate G / ((1 - a z) (1 - c z)). Let U(n) and V(n) be the
    coefficients of G / (1 - a z) and G / ((1 - a z) (1 - c z)). Then

        n P(n) = rate V(n - 1),    U(n) = P(n) + a U(n - 1),    V(n) = U(n) + c V(n - 1).

    Every term is positive, so nothing cancels, and carrying U / V and log V avoids underflow.
    """

    rate: Any
    a: Any
    c: Any

    @classmethod
    def from_parameters(cls, mean: Any, burst_size: Any, survival: Any) -> tuple["Recurrence", Any]:
        """Return the recurrence and log P(0), which is also log V(0). U(0) / V(0) is 1."""
        xp = mean.__array_namespace__()
        surviving_size = burst_size * survival
        x = (burst_size - surviving_size) / (1 + surviving_size)
        is_small = x < xp.finfo(mean.dtype).eps ** 0.25
        safe_x = xp.where(is_small, 1, x)
        log1p_over_x = xp.where(
            is_small, 1 - x * (1 / 2 - x * (1 / 3 - x / 4)), xp.log1p(safe_x) / safe_x
        )
        rate = mean / ((1 + burst_size) * (1 + surviving_size))
        recurrence = cls(rate, burst_size / (1 + burst_size), surviving_size / (1 + surviving_size))
        return recurrence, -mean / (1 + surviving_size) * log1p_over_x

    def advance(self, count: Any, u_over_v: Any) -> tuple[Any, Any]:
        """From U / V at `count` - 1, return U / V at `count`, and V(count) / V(count - 1)."""
        u = self.rate / count + self.a * u_over_v
        growth = u + self.c
        return u / growth, growth


@jax.jit
def _compute_log_prob(
    counts: ArrayLike, mean: Array, burst_size: Array, survival: Array
) -> Float[Array, "..."]:
    counts = jnp.asarray(counts, jnp.result_type(counts, mean))
    recurrence, log_zero = Recurrence.from_parameters(mean, burst_size, survival)
    recurrence = recurrence._replace(rate=clip_to_positive(recurrence.rate))
    is_whole = (counts >= 0) & (counts % 1 == 0)
    whole_counts, *coefficients = jnp.broadcast_arrays(jnp.where(is_whole, counts, 0), *recurrence)
    log_growth = _sum_log_growth(whole_counts, jnp.stack(coefficients))
    log_ratio = jnp.log(recurrence.rate / jnp.maximum(counts, 1)) + log_growth
    log_prob = log_zero + jnp.where(counts > 0, log_ratio, 0)
    return jnp.where(is_whole & ((counts == 0) | (mean > 0)), log_prob, -jnp.inf)


def _run_recurrence(counts: Array, coefficients: Array) -> Array:
    """Return log(V(n - 1) / V(0)) for each count n. `coefficients` stacks rate, a and c."""
    recurrence = Recurrence(*coefficients)

    def add_step(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        u_over_v, total = state
        u_over_v, growth = recurrence.advance(count, u_over_v)
        return u_over_v, total + jnp.where(count < counts, jnp.log(growth), 0)

    initial = (jnp.ones_like(recurrence.rate), jnp.zeros_like(recurrence.rate))
    return jax.lax.fori_loop(1, counts.max(initial=0).astype(int), add_step, initial)[1]


_sum_log_growth = jax.custom_jvp(_run_recurrence)


@_sum_log_growth.defjvp
def _differentiate_recurrence(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Carry the three partial derivatives forward, since the loop's length is not static.

    The result is linear in the tangents outside the loop, so reverse mode can transpose it.
    """
    counts, coefficients = primals

    def differentiate(direction: Array) -> tuple[Array, Array]:
        tangent = jnp.broadcast_to(direction, (*counts.shape, 3))
        return jax.jvp(
            lambda x: _run_recurrence(counts, x), (coefficients,), (jnp.moveaxis(tangent, -1, 0),)
        )

    directions = jnp.eye(3, dtype=coefficients.dtype)
    value, partials = jax.vmap(differentiate, out_axes=(None, 0))(directions)
    return value, (partials * tangents[1]).sum(axis=0)
