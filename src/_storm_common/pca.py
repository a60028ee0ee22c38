"""Principal components by deterministic subspace iteration."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.compiling import jit_full_precision
from _storm_common.resources import has_accelerator

_OVERSAMPLING = 10
_ITERATION_COUNT = 5


class Components(NamedTuple):
    mean: Float[np.ndarray, " genes"]
    axes: Float[np.ndarray, "genes components"]
    variance: Float[np.ndarray, " components"]

    def project(
        self, values: Float[np.ndarray, "cells genes"]
    ) -> Float[np.ndarray, "cells components"]:
        return values @ self.axes - self.mean @ self.axes


def compute_principal_components(
    values: Float[np.ndarray, "cells genes"], n_components: int
) -> Components:
    """Return the leading axes, at most as many as there are cells or genes.

    The iteration starts from the cells farthest from the mean, so the order of cells and genes
    affects only the rounding.
    """
    mean = values.mean(axis=0, dtype=np.float64).astype(values.dtype)
    centred = values - mean
    squared_norm = np.einsum("cg,cg->c", centred, centred)
    farthest_cells = np.argsort(-squared_norm, kind="stable")[: n_components + _OVERSAMPLING]
    iterate = _iterate_on_device if has_accelerator() else _iterate_subspace
    basis, scores = iterate(centred, centred[farthest_cells].T)
    scores = scores.astype(np.float64)
    variance, rotation = np.linalg.eigh(scores.T @ scores / len(values))
    axes = (basis @ rotation[:, ::-1][:, :n_components]).astype(values.dtype)
    largest_loading = np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0)
    axes *= np.sign(largest_loading)
    return Components(mean, axes, np.maximum(variance[::-1][:n_components], 0))


def _iterate_subspace(
    centred: Float[Any, "cells genes"], basis: Float[Any, "genes vectors"]
) -> tuple[Any, Any]:
    """Return an orthonormal basis and the cells' scores in it, on NumPy or JAX arrays."""
    xp = centred.__array_namespace__()
    for _ in range(_ITERATION_COUNT):
        basis, _ = xp.linalg.qr(centred.T @ (centred @ basis))
    return basis, centred @ basis


_iterate_compiled = jit_full_precision(_iterate_subspace)


def _iterate_on_device(centred: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of zeros change no axis, and let data sets of similar size share one program."""
    padded = pad_axis(centred, round_up_size(len(centred), 256))
    basis, scores = jax.device_get(_iterate_compiled(padded, basis))
    return basis, scores[: len(centred)]
