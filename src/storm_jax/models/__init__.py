"""The count models, as equinox modules whose methods are pure and broadcast."""

from storm_jax.models.baseline import Baseline
from storm_jax.models.bursting import Bursting
from storm_jax.models.splicing import Splicing
from storm_jax.models.switching import Switching

__all__ = ["Baseline", "Bursting", "Splicing", "Switching"]
