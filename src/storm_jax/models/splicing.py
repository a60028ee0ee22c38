"""Transcription, splicing and degradation."""

import math
from typing import ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from storm_jax.models.baseline import Baseline
from storm_jax.models.kinetics import (
    RATE_BOUNDS,
    compute_transferred_fraction,
    declare_parameter,
    integrate_transferred_fraction,
)
from storm_jax.models.poisson import compute_poisson_log_prob

Pair: TypeAlias = tuple[Array, Array]
"""Unspliced, then spliced."""


class Splicing(eqx.Module):
    """New unspliced and new spliced counts, the pair `(ul, sl)`, are independent Poisson.

    Parameters
    ----------
    alpha
        Transcription, in detected counts per hour at size factor 1.
    beta
        Splicing, per hour.
    gamma_s
        Degradation of spliced RNA, per hour.
    """

    alpha: Float[Array, "..."] = declare_parameter()
    beta: Float[Array, "..."] = declare_parameter()
    gamma_s: Float[Array, "..."] = declare_parameter()

    bounds: ClassVar = {"alpha": (0.0, math.inf), "beta": RATE_BOUNDS, "gamma_s": RATE_BOUNDS}
    rate_names: ClassVar[tuple[str, ...]] = ("beta", "gamma_s")

    def mean(self, duration: ArrayLike, size_factor: ArrayLike = 1.0) -> Pair:
        """The expected `(ul, sl)` after `duration` hours of labeling."""
        spliced = self.alpha * integrate_transferred_fraction(self.beta, self.gamma_s, duration)
        spliced = spliced * size_factor
        return jnp.broadcast_to(self._unspliced.mean(duration, size_factor), spliced.shape), spliced

    def log_prob(
        self, counts: tuple[ArrayLike, ArrayLike], duration: ArrayLike, size_factor: ArrayLike = 1.0
    ) -> Float[Array, "..."]:
        """The joint log-probability of each pair `(ul, sl)`."""
        (ul, sl), (unspliced, spliced) = counts, self.mean(duration, size_factor)
        return compute_poisson_log_prob(ul, unspliced) + compute_poisson_log_prob(sl, spliced)

    def sample(self, key: PRNGKeyArray, duration: ArrayLike, size_factor: ArrayLike = 1.0) -> Pair:
        """Draw `(ul, sl)`."""
        ul, sl = jax.random.poisson(key, jnp.stack(self.mean(duration, size_factor)))
        return ul, sl

    def steady_state(self) -> Pair:
        """The unspliced and spliced RNA at which transcription, splicing and decay balance."""
        return self._unspliced.steady_state(), self.alpha / self.gamma_s

    def decay(self, past: Pair, duration: ArrayLike) -> Pair:
        """The unspliced and spliced RNA that remain from `past` after `duration` hours."""
        unspliced, spliced = past
        newly_spliced = unspliced * compute_transferred_fraction(self.beta, self.gamma_s, duration)
        remaining = Baseline(self.alpha, self.gamma_s).decay(spliced, duration)
        return self._unspliced.decay(unspliced, duration), remaining + newly_spliced

    def total_gamma(self, total: Pair) -> Float[Array, "..."]:
        """The decay rate of total RNA: `gamma_s` times the spliced fraction of `total`."""
        # Without spliced counts, the fraction is that of the steady state.
        steady_unspliced, steady_spliced = self.steady_state()
        unspliced = jnp.where(total[1] > 0, total[0], steady_unspliced)
        spliced = jnp.where(total[1] > 0, total[1], steady_spliced)
        return self.gamma_s * spliced / (unspliced + spliced)

    @property
    def _unspliced(self) -> Baseline:
        return Baseline(self.alpha, self.beta)
