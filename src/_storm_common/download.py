"""Download public files once, into the user's cache."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from _storm_common.errors import InputError
from _storm_common.paths import PathLike, stage_file
from _storm_common.resources import get_cache_directory

T = TypeVar("T")


def resolve_url(public_url: str) -> str:
    """Return `public_url`, or the same file's URL on the server that STORM_JAX_MIRROR names."""
    mirror_url = os.environ.get("STORM_JAX_MIRROR")
    file_name = public_url.rpartition("/")[2]
    return f"{mirror_url.rstrip('/')}/{file_name}" if mirror_url else public_url


def fetch_file(
    url: str, name: str, read: Callable[[Path], T], cache: PathLike | None, sha256: str | None
) -> T:
    """Apply `read` to the cached copy of `url`. A file is cached only if `read` succeeds."""
    import pooch

    path = (get_cache_directory() if cache is None else Path(cache).expanduser()) / name
    if path.exists() and (sha256 is None or pooch.file_hash(str(path)) == sha256):
        with suppress(InputError):  # A damaged copy is downloaded again.
            return read(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    advice = f"Try again later, or get the file another way and save it as {path}."
    with stage_file(path) as staged_path:
        try:
            return read(Path(pooch.retrieve(url, sha256, name, staged_path.parent)))
        except OSError as error:
            raise OSError(f"The download from {url} failed ({error}). {advice}") from error
        except ValueError as error:  # From `read`, or from pooch if the hash differs.
            raise InputError(f"The download from {url} is unusable. {error} {advice}") from error
