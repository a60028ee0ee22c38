"""Transcription and degradation."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storm_jax.models.kinetics import RATE_BOUNDS, declare_parameter, integrate_decay
from storm_jax.models.poisson import compute_poisson_log_prob


class Baseline(eqx.Module):
    """New counts are Poisson, from constant transcription and first-order decay.

    Parameters
    ----------
    alpha
        Transcription, in detected counts per hour at size factor 1.
    gamma
        Degradation of total RNA, per hour.
    """

    alpha: Float[Array, "..."] = declare_parameter()
    gamma: Float[Array, "..."] = declare_parameter()

    bounds: ClassVar = {"alpha": (0.0, math.inf), "gamma": RATE_BOUNDS}
    rate_names: ClassVar[tuple[str, ...]] = ("gamma",)

    def mean(self, duration: ArrayLike, size_factor: ArrayLike = 1.0) -> Float[Array, "..."]:
        """The expected new count after `duration` hours of labeling."""
        return self.alpha * integrate_decay(self.gamma, duration) * size_factor

    def log_prob(
        self, counts: ArrayLike, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Float[Array, "..."]:
        """The log-probability of each new count."""
        return compute_poisson_log_prob(counts, self.mean(duration, size_factor))

    def sample(
        self, key: PRNGKeyArray, duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Int[Array, "..."]:
        """Draw new counts."""
        return jax.random.poisson(key, self.mean(duration, size_factor))

    def steady_state(self) -> Float[Array, "..."]:
        """The total RNA at which transcription and decay balance."""
        return self.alpha / self.gamma

    def decay(self, past: Array, duration: ArrayLike) -> Float[Array, "..."]:
        """The RNA that remains from `past` after `duration` hours."""
        return past * jnp.exp(-self.gamma * duration)

    def total_gamma(self, total: Array) -> Float[Array, "..."]:
        """The decay rate of total RNA, which is independent of `total`."""
        return self.gamma
