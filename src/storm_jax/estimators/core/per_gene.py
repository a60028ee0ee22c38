"""Run a function of one gene on all genes, through one compiled program."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

from _storm_common.blocks import map_in_threads, pad_axis
from _storm_common.compiling import enable_x64, jit_full_precision

_CHUNK_SIZE = 256
_LARGE_CHUNK_SIZE = 4096
_MIN_LARGE_GENE_COUNT = 100_000  # More than a genome has: the genes of many groups, concatenated.


def vectorize_genes(function: Callable, dtype: type = np.float64) -> Callable:
    """Lift `function(shared, gene, **static)` to pytrees with a leading axis of genes.

    A direct call computes in `dtype`, whatever its input and JAX's settings, and returns NumPy
    arrays. It runs chunks of one size, so the number of genes never causes a compilation. The
    operations are too small for XLA to spread over cores, so the chunks run on several threads.

    Within `jit`, `vmap` or `grad` it is a plain `vmap`, in the precision of the enclosing program.
    """

    def map_genes(static: tuple, shared: Any, genes: Any) -> Any:
        return jax.vmap(partial(function, shared, **dict(static)))(genes)

    map_genes.__name__ = function.__name__  # Names the program in profiles and logs.
    program = jit_full_precision(map_genes, static_argnums=0)

    @wraps(function)
    def run_genes(shared: Any, genes: Any, **static: Any) -> Any:
        bound_program = partial(program, tuple(static.items()))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((shared, genes))):
            return bound_program(shared, genes)
        shared, genes = jax.tree.map(partial(_cast_floats, dtype), (shared, genes))
        return _run_chunks(bound_program, shared, genes)

    return run_genes


def _cast_floats(dtype: type, leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array


def _run_chunks(program: Callable, shared: Any, genes: Any) -> Any:
    """The results stay on the device until every chunk has finished."""
    gene_count = len(jax.tree.leaves(genes)[0])
    size = _CHUNK_SIZE if gene_count < _MIN_LARGE_GENE_COUNT else _LARGE_CHUNK_SIZE

    def run_chunk(start: int) -> Any:
        with enable_x64():
            chunk = jax.tree.map(partial(_slice_chunk, start, size), genes)
            return jax.block_until_ready(program(shared, chunk))

    chunks = list(map_in_threads(run_chunk, range(0, gene_count, size), "Fitting genes"))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:gene_count], *jax.device_get(chunks))


def _slice_chunk(start: int, size: int, array: np.ndarray) -> np.ndarray:
    chunk = array[start : start + size]
    return chunk if len(chunk) == size else pad_axis(chunk, size, mode="edge")
