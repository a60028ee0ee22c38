"""A few functions of t that span every curve that a gene can follow along a path.

Their coefficients replace a mean for each state, which makes the products with the data several
times smaller.
"""

from functools import cache

import jax
import numpy as np
from jaxtyping import Float, Int

from cshmm_jax.arrays import Array
from cshmm_jax.model.emission import GRID, compute_change_fraction

RATES = np.geomspace(0.1, 10, 21, dtype=np.float32)
ONSET_STEP = 0.02
ONSETS = np.arange(46, dtype=np.float32) * np.float32(ONSET_STEP)
N_TERMS = 20
_ZERO_ONSET_WEIGHT = 10  # Most genes have onset 0, so those curves must be the most accurate.


@cache
def get_basis() -> Float[np.ndarray, "grid terms"]:
    """Return orthonormal columns: the constant, then the principal components of the curves."""
    weight = np.where(ONSETS == 0, _ZERO_ONSET_WEIGHT, 1.0)[:, None, None]
    curves = (weight * _compute_curves(continuous=True)).reshape(-1, len(GRID))
    components = np.linalg.svd(curves - curves.mean(axis=1, keepdims=True), full_matrices=False).Vh
    constant = np.full(len(GRID), len(GRID) ** -0.5)
    return np.column_stack([constant, components[: N_TERMS - 1].T]).astype(np.float32)


def get_constant_coefficients() -> Float[np.ndarray, " terms"]:
    """Return the coefficients of the function that is 1 everywhere."""
    return get_basis().sum(axis=0)


@cache
def get_shape_coefficients(continuous: bool) -> Float[np.ndarray, "onsets rates terms"]:
    """Return the coefficients of `compute_change_fraction` at all `ONSETS` and `RATES`."""
    return _compute_curves(continuous) @ get_basis()


def get_onset_index(onset: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return the index of the nearest of `ONSETS`."""
    return (onset / ONSET_STEP).round().astype(int)


def _compute_curves(continuous: bool) -> Float[np.ndarray, "onsets rates grid"]:
    # The first call may occur while another function is traced.
    with jax.ensure_compile_time_eval():
        compiled = jax.jit(compute_change_fraction, static_argnames="continuous")
        return np.asarray(compiled(GRID, RATES[:, None], ONSETS[:, None, None], continuous))
