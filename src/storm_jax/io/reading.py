"""Identify the layout of a file or directory, and read it."""

from collections.abc import Callable
from pathlib import Path

import anndata as ad

from _storm_common.errors import InputError, format_values
from _storm_common.files import is_anndata_file, read_anndata
from _storm_common.paths import PathLike, resolve_path
from _storm_common.tables import read_header
from storm_jax.io.formats import count_matrices, fractions, grandslam, read_tables, slamdunk
from storm_jax.io.layouts import BULK_KEY

_SUPPORTED_LAYOUTS = (
    "Expected an h5ad file or a Zarr store; GRAND-SLAM's table (Gene, '<sample> Readcount', "
    "'<sample> MAP') or directory (data.tsv.gz or matrix.mtx.gz); SLAM-DUNK's *_tcount.tsv or a "
    "directory of them; a cB table (sample, XF, TC, nT, n); dynast's counts_TC.csv; bakR's or "
    "EZbakR's fractions (sample, XF, fn or fraction_highTC, n); or scNT-seq's matrix (rows "
    "gene--C and gene--T). Read two matrices of counts with storm.read_counts (--old or --total on "
    "the command line)."
)


def read(path: PathLike, lazy: bool = False, *, features: str | None = None) -> ad.AnnData:
    """Read an AnnData, or the output of a labeling pipeline.

    Parameters
    ----------
    path
        An h5ad file, a Zarr store, or the output of GRAND-SLAM, SLAM-DUNK, bakR, EZbakR (a cB table
        or fractions), dynast (counts per read) or scNT-seq. Text files may be gzipped.
    lazy
        Leave an AnnData's matrices on disk. Fits then stream them in blocks.
    features
        For SLAM-DUNK, "genes" (the default), which sums the windows of each gene, or "windows".
        For a cB table or fractions, the column that names the genes; by default `XF`, else `GF`.

    Returns
    -------
    Samples or cells by genes. A pipeline's output gives the layers `new` and `total`, and the
    conversion counts if it has them, which `tl.fit` then uses. Add the durations to `obs` yourself.
    """
    path = resolve_path(path)
    reader = _find_reader(path)
    if reader in (slamdunk.read_slamdunk, read_tables.read_cb_table, fractions.read_fractions):
        adata = reader(path, features)
        adata.uns[BULK_KEY] = True
        return adata
    if features is not None:
        raise InputError(
            f"features={features!r} applies to SLAM-DUNK's files, cB tables and tables of "
            f"fractions; {path} is none of those. Omit it."
        )
    return read_anndata(path, lazy) if reader is read_anndata else reader(path)


def _find_reader(path: Path) -> Callable[..., ad.AnnData]:
    if path.suffix.lower() == ".rds":
        return count_matrices.read_scnt_matrix
    if is_anndata_file(path):
        return read_anndata
    return _find_directory_reader(path) if path.is_dir() else _find_table_reader(path)


def _find_directory_reader(directory: Path) -> Callable[..., ad.AnnData]:
    if grandslam.is_grandslam_directory(directory):
        return grandslam.read_grandslam_directory
    if slamdunk.find_slamdunk_files(directory):
        return slamdunk.read_slamdunk
    if read_tables.find_dynast_files(directory):
        return read_tables.read_dynast_counts
    contents = format_values(sorted(path.name for path in directory.iterdir()), 4)
    raise InputError(f"The directory {directory} contains {contents}. {_SUPPORTED_LAYOUTS}")


def _find_table_reader(path: Path) -> Callable[..., ad.AnnData]:
    try:
        header = read_header(path)
    except InputError as error:
        raise InputError(f"{error} {_SUPPORTED_LAYOUTS}") from error
    for matches, reader in (
        (slamdunk.is_slamdunk_table, slamdunk.read_slamdunk),
        (grandslam.is_grandslam_table, grandslam.read_grandslam_table),
        (read_tables.is_dynast_table, read_tables.read_dynast_counts),
        (fractions.is_fraction_table, fractions.read_fractions),
        (read_tables.is_cb_table, read_tables.read_cb_table),
        (count_matrices.is_scnt_table, count_matrices.read_scnt_matrix),
    ):
        if matches(header):
            return reader
    columns = format_values(header.names, 6)
    raise InputError(f"{path} has the columns {columns}. {_SUPPORTED_LAYOUTS}")
