"""Transcription and degradation in a gene that is off in some cells."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storm_jax.models.baseline import Baseline
from storm_jax.models.kinetics import declare_parameter


class Switching(eqx.Module):
    """New counts are zero-inflated Poisson: the gene is off, or on, for the whole labeling.

    Parameters
    ----------
    alpha
        Transcription while on, in detected counts per hour at size factor 1.
    gamma
        Degradation of total RNA, per hour.
    p_off
        The probability that the gene is off.
    """

    alpha: Float[Array, "..."] = declare_parameter()
    gamma: Float[Array, "..."] = declare_parameter()
    p_off: Float[Array, "..."] = declare_parameter()

    bounds: ClassVar = Baseline.bounds | {"p_off": (0.0, 0.999)}

    @property
    def on(self) -> Baseline:
        """The model of the cells in which the gene is on."""
        return Baseline(self.alpha, self.gamma)

    def mean(self, duration: ArrayLike, size_factor: ArrayLike = 1.0) -> Float[Array, "..."]:
        """The expected new count after `duration` hours of labeling, over cells on and off."""
        return (1 - self.p_off) * self.on.mean(duration, size_factor)

    def log_prob(
        self, counts: ArrayLike, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Float[Array, "..."]:
        """The log-probability of each new count."""
        positive = jnp.log1p(-self.p_off) + self.on.log_prob(counts, duration, size_factor)
        zero = compute_zero_log_prob(self.on.mean(duration, size_factor), self.p_off)
        return jnp.where(jnp.equal(counts, 0), zero, positive)

    def sample(
        self, key: PRNGKeyArray, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Int[Array, "..."]:
        """Draw new counts."""
        state_key, count_key = jax.random.split(key)
        shape = self.mean(duration, size_factor).shape
        is_on = jax.random.bernoulli(state_key, 1 - self.p_off, shape)
        return self.on.sample(count_key, duration, is_on * size_factor)


def compute_zero_log_prob(
    mean: Float[Array, "..."], p_off: Float[Array, "..."]
) -> Float[Array, "..."]:
    """log(p_off + (1 - p_off) exp(-mean)), given the `mean` while on."""
    # `logaddexp` would need log(p_off), which has no derivative at 0. The true derivative
    # there is exp(mean), so it is capped where its square would overflow.
    shift = jnp.minimum(-jnp.log(jax.lax.stop_gradient(p_off)), jax.lax.stop_gradient(mean))
    cap = 0.4 * jnp.log(jnp.finfo(mean.dtype).max)
    off = p_off * jnp.exp(jnp.minimum(shift, cap))
    return jnp.log(off + (1 - p_off) * jnp.exp(shift - mean)) - shift
