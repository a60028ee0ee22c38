"""Validate input paths, and stage output so that it appears complete or not at all."""

import os
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from _storm_common.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
R_EXPORT_ADVICE = "Export the object from R as h5ad, for instance with the package anndataR."
_CONVERSION_ADVICE = {
    ".loom": "Convert it to h5ad, which needs loompy: "
    "import anndata, storm_jax; storm_jax.write(anndata.io.read_loom({source!r}), {target!r})",
    ".h5ad.gz": "Decompress it first: gunzip --keep {quoted}",
    ".loom.gz": "Decompress it first: gunzip --keep {quoted}",
    ".h5mu": "Save its RNA modality as h5ad, with the package mudata.",
    ".rds": R_EXPORT_ADVICE,
    ".rdata": R_EXPORT_ADVICE,
    ".h5seurat": R_EXPORT_ADVICE,
    ".xlsx": "Save the sheet as CSV UTF-8.",
    ".xls": "Save the sheet as CSV UTF-8.",
}


def resolve_path(path: PathLike) -> Path:
    """Expand `~`, and require that the file or directory exists."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file; got a {type(path).__name__}.")
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"Expected a file at {path}; there is none.")
    return path


def validate_path(path: PathLike) -> Path:
    """Like `resolve_path`, but also refuse the formats that must be converted first."""
    path = resolve_path(path)
    for suffix, template in _CONVERSION_ADVICE.items():
        if path.name.lower().endswith(suffix):
            source = str(path)
            advice = template.format(
                source=source, target=f"{source}.h5ad", quoted=shlex.quote(source)
            )
            raise InputError(f"A {suffix} file is not read. {advice}")
    return path


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, with default permissions.

    On Windows, files from a `tempfile` directory stay private to their owner after they are moved.
    """
    directory = parent / f".partial-{uuid.uuid4().hex[:8]}"
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path` only if the block succeeds."""
    with create_staging_directory(path.parent) as directory:
        yield directory / path.name
        (directory / path.name).replace(path)
