"""The type of the arrays that pass in and out of compiled functions."""

from typing import TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
"""A JAX array or tracer inside a compiled function, and either kind of array outside it."""
