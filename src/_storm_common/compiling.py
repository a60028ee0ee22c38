"""The one way in which both packages compile, and JAX's switch for 64-bit numbers."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.experimental

# The switch left `jax.experimental` in JAX 0.8.
enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def jit_full_precision(function: Callable, **jit_options: Any) -> Callable:
    """`jax.jit`, with the matmul precision set to "highest".

    By default a GPU rounds the inputs of float32 products to ten bits, which is too coarse for a
    difference of log-likelihoods that are summed over thousands of genes.
    """

    @wraps(function)
    def trace_function(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return jax.jit(trace_function, **jit_options)
