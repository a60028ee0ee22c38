"""Skip a pass over the cells if it has just run on the same data."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import h5py
import jax
import numpy as np
import xxhash
from scipy import sparse

T = TypeVar("T")


class _UnknownContentError(Exception):
    """Only a pass could tell whether this value has changed, as for a Zarr or Dask array."""


def reuse_last_result(function: Callable[..., T]) -> Callable[..., T]:
    """Return the previous result of a pure `function` while its arguments have the same content.

    Hashing an array in memory takes about a twentieth of the time of a pass. The arrays of the
    result become read-only, and no reference to the arguments is kept.
    """
    last_call: list[tuple[Any, Any]] = [(None, None)]

    @wraps(function)
    def call_or_reuse(*arguments: Any) -> T:
        try:
            key = _describe_content(arguments)
        except _UnknownContentError:
            return function(*arguments)
        last_key, result = last_call[0]
        if key != last_key:
            result = function(*arguments)
            for array in jax.tree.leaves(result):
                array.flags.writeable = False
            last_call[0] = (key, result)
        return result

    return call_or_reuse


def _describe_content(value: Any) -> Any:
    """Return a small object that is equal for values of equal content."""
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    if isinstance(value, tuple | list):
        return list(map(_describe_content, value))
    if isinstance(value, dict) or is_dataclass(value):
        items = value if isinstance(value, dict) else vars(value)
        return {name: _describe_content(item) for name, item in items.items()}
    is_hashable_array = type(value) is np.ndarray and not value.dtype.hasobject
    if is_hashable_array and (value.flags.forc or value.ndim == 1):
        digest = xxhash.xxh3_128_digest(value.ravel("K").view(np.uint8).data)
        return value.shape, value.dtype.str, value.flags.c_contiguous, digest
    is_read_only = isinstance(value, h5py.Dataset) and value.file.mode == "r"
    if is_read_only and (path := Path(value.file.filename)).is_file():
        return value.id.fileno, value.name, path.stat().st_mtime_ns
    if hasattr(value, "indptr") and (not sparse.issparse(value) or value.format == "csr"):
        return value.shape, _describe_content([value.data, value.indices, value.indptr])
    raise _UnknownContentError
