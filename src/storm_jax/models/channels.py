"""Represent Baseline's single count and Splicing's pair by a last axis of channels."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from storm_jax.models.baseline import Baseline
from storm_jax.models.splicing import Splicing

Kinetic: TypeAlias = Baseline | Splicing
Kinetics: TypeAlias = type[Baseline] | type[Splicing]
Channels: TypeAlias = Float[Array, "... channels"]


def build_model(kinetics: Kinetics, rates: Channels, alpha: Any = 1.0) -> Kinetic:
    """The model whose `rate_names` have the values along the last axis of `rates`."""
    rates_by_name = dict(zip(kinetics.rate_names, jnp.unstack(rates, axis=-1), strict=True))
    return kinetics(alpha=alpha, **rates_by_name)


def compute_new_mean(model: Kinetic, duration: ArrayLike) -> Channels:
    return stack_channels(model.mean(duration))


def compute_steady_total(model: Kinetic) -> Channels:
    return stack_channels(model.steady_state())


def compute_old_mean(model: Kinetic, past: Channels, duration: ArrayLike) -> Channels:
    return stack_channels(model.decay(unstack_channels(past), duration))


def stack_channels(counts: Any) -> Channels:
    return jnp.stack(jnp.broadcast_arrays(*jax.tree.leaves(counts)), axis=-1)


def unstack_channels(channels: Channels) -> Any:
    """Return counts in the form that the models take: one array, or a pair."""
    parts = jnp.unstack(channels, axis=-1)
    return parts if len(parts) > 1 else parts[0]
