"""SLAM-DUNK's count files: one per sample, with a row for each 3' counting window."""

import re
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.tables import Header, open_text, read_header
from storm_jax.io.conversions import add_conversion_totals
from storm_jax.io.formats.columns import (
    find_header_name,
    read_columns,
    require_counts,
    require_names,
    require_rows,
)

_WINDOW_COLUMNS = ["Name", "Chromosome", "Start", "End", "Strand"]
_COUNT_COLUMNS = ["ReadCount", "TcReadCount", "CoverageOnTs", "ConversionsOnTs"]
_FILE_SUFFIX = re.compile(
    r"((\.f(ast)?q)?(\.gz)?_slamdunk_mapped(_filtered)?)?(_tcount)?\.(tsv|csv|txt)(\.gz)?$", re.I
)
_FILE_NAME = re.compile(r"[^.].*_tcount\.(tsv|csv|txt)(\.gz)?", re.IGNORECASE)


def is_slamdunk_table(header: Header) -> bool:
    return find_header_name(header, _COUNT_COLUMNS[1:]) is not None


def find_slamdunk_files(directory: Path) -> list[Path]:
    """`slamdunk all` writes the files to the subdirectory `count`."""
    paths = [*directory.glob("*"), *directory.glob("count/*")]
    return sorted(path for path in paths if _FILE_NAME.fullmatch(path.name))


def read_slamdunk(path: Path, features: str | None) -> ad.AnnData:
    """Read one file, or all files of a directory, as samples by genes or by windows."""
    features = features or "genes"
    require_choice("features", features, ("genes", "windows"))
    paths = find_slamdunk_files(path) if path.is_dir() else [path]
    obs = _read_sample_metadata(paths)
    tables = [_read_windows(path) for path in paths]
    windows = max(tables, key=len).index
    for table_path, table in zip(paths, tables, strict=True):
        if len(missing := windows.difference(table.index)):
            raise InputError(
                f"Expected the same windows in every file; {table_path} ends at row {len(table)} "
                f"and lacks {len(missing)}, such as {' '.join(missing[0])}. It is truncated, or "
                "was counted with another annotation."
            )
    # The axes are the count columns, the samples and the windows.
    counts = np.stack([table.reindex(windows).to_numpy(float).T for table in tables], axis=1)
    var = windows.to_frame(index=False).astype(object)
    if features == "genes":
        feature_index, genes = pd.factorize(var["Name"], sort=True)
        var = pd.DataFrame({"window_count": np.bincount(feature_index)}, genes)
    else:
        feature_index, var = np.arange(len(var)), _name_windows(var)
    return add_conversion_totals(ad.AnnData(obs=obs, var=var), feature_index, *counts)


def _read_windows(path: Path) -> pd.DataFrame:
    """Read the counts, indexed by window. `alleyoop collapse` leaves only `gene_name`."""
    is_collapsed = find_header_name(read_header(path), ["gene_name"]) is not None
    key_columns = ["gene_name"] if is_collapsed else _WINDOW_COLUMNS
    table = read_columns(path, key_columns, _COUNT_COLUMNS)
    require_names(table, key_columns[:1], path)
    require_counts(table, _COUNT_COLUMNS, path)
    for part, whole in (("TcReadCount", "ReadCount"), ("ConversionsOnTs", "CoverageOnTs")):
        require_rows(table, part, table[part] <= table[whole], f"at most {whole}", path)
    # A window that the annotation lists twice counts the same reads twice.
    table = table.drop_duplicates()
    require_rows(table, key_columns[0], ~table.duplicated(key_columns), "each window once", path)
    index = pd.MultiIndex.from_frame(table[key_columns].astype(object))
    return table[_COUNT_COLUMNS].set_axis(index.set_names(_WINDOW_COLUMNS[: len(key_columns)]))


def _read_sample_metadata(paths: list[Path]) -> pd.DataFrame:
    """Name each sample by its file. The first line repeats SLAM-DUNK's own sample sheet."""
    names = pd.Index([_FILE_SUFFIX.sub("", path.name) for path in paths])
    if names.has_duplicates:
        repeated = format_values(names[names.duplicated()])
        raise InputError(f"Expected one file per sample in {paths[0].parent}; {repeated} has two.")
    rows = []
    for path in paths:
        with open_text(path) as file:
            fields = file.readline().partition("sample info:\t")[2].strip().split("\t")
        name, _, kind, time = fields if len(fields) == 4 else [""] * 4
        rows.append((path.name, name, kind, time))
    columns = ["file", "sample_name", "sample_type", "sample_time"]
    return pd.DataFrame(rows, names, columns, dtype=object)


def _name_windows(windows: pd.DataFrame) -> pd.DataFrame:
    if "Start" not in windows:
        raise InputError("features='windows' needs the files from before `alleyoop collapse`.")
    names = windows["Chromosome"] + "-" + windows["Start"] + "-" + windows["End"]
    var = windows.rename(columns={"Name": "gene_name"}).rename(columns=str.lower)
    # Overlapping genes can share a window.
    return var.set_axis(ad.utils.make_index_unique(pd.Index(list(names)), join="_"))
