"""From rates to motion. The names exported here are pure JAX, and are what `tl.velocity` runs."""

from storm_jax.velocity.field import Field, Forecast, States, place_states
from storm_jax.velocity.fitting import LabeledCells, fit_field
from storm_jax.velocity.pooled import Pool, pooled_velocity

__all__ = [
    "Field",
    "Forecast",
    "LabeledCells",
    "Pool",
    "States",
    "fit_field",
    "place_states",
    "pooled_velocity",
]
