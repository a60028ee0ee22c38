"""Read a time course from h5ad, Zarr or the table of the original program."""

import warnings
from itertools import chain

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.annotations import convert_to_floats
from _storm_common.errors import InputError, format_values
from _storm_common.files import is_anndata_file, read_anndata
from _storm_common.paths import PathLike, resolve_path
from _storm_common.tables import normalize_name, read_header_and_rows

_LAYOUT = "a header, then a row per cell: its name, time and label, and a value for each gene"
_HEADERS = {
    "cell": "cell cells cellid cellname barcode id name",
    "time": "time timepoint times timepoints samplingtime day days hour hours week stage age",
    "label": "label labels celltype type annotation cluster clusters state leiden louvain",
    "other": "batch sample condition replicate donor treatment pseudotime seuratclusters "
    "origident ncountrna nfeaturerna percentmt ncounts ngenes",
}
"""The headers of each kind of column, most likely first. No gene has these names."""


def read(path: PathLike, lazy: bool = False) -> ad.AnnData:
    """Read a single-cell time course.

    Parameters
    ----------
    path
        An h5ad file, a Zarr store, or a text table, which may be gzipped. A table has a header and
        a row per cell: its name, time and label ("NA" if unknown), then log2 expression. Columns
        with a usual header, such as Time, Day, Label, Cluster or Batch, may stand anywhere.
    lazy
        Leave the matrices of an h5ad file or a Zarr store on disk. Fits then stream them.

    Returns
    -------
    The data. A table gives `obs["time"]`, `obs["label"]` and `uns["log1p"] = {"base": 2}`.
    """
    if is_anndata_file(path):
        return read_anndata(path, lazy)
    if resolve_path(path).is_dir():
        raise InputError(
            f"Expected an h5ad file, a Zarr store, or a text table with {_LAYOUT}; {path} is "
            "a directory, and not a Zarr store."
        )
    if lazy:
        raise InputError(f"Only h5ad and Zarr can be read lazily; {path} is a text table.")
    header, rows = read_header_and_rows(path)
    if (first_row := next(rows, None)) is None:
        raise InputError(f"Expected {path} to have {_LAYOUT}. It has only one row.")
    starts_with_annotation = _find_columns(header[:1], "time") or _find_columns(header[:1], "label")
    if starts_with_annotation and any(first_row[len(header) :]):
        header = ["cell", *header]  # R gives the column of row names no header.
    columns = _locate_annotations(header, path)
    gene_columns = np.setdiff1d(np.arange(len(header)), list(columns.values()))
    genes = pd.Index([header[column] for column in gene_columns])
    annotations, values = [], []
    for row_number, row in enumerate(chain([first_row], rows), start=2):
        if not len(genes) or len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"Expected {path} to have {_LAYOUT}. Its first row has {len(header)} fields, and "
                f"row {row_number} (starting {row[0][:60]!r}) has {len(row)}."
            )
        annotations.append([row[column] for column in columns.values()])
        fields = np.array(row, object)[gene_columns]
        values.append(_parse_expression(fields, genes, f"row {row_number} of {path}"))
    if not np.isnan(convert_to_floats(genes.to_series())).any() and "." in "".join(header[1:]):
        raise InputError(f"Expected {path} to have {_LAYOUT}. Its first row holds numbers.")
    obs = pd.DataFrame(annotations, columns=list(columns), dtype=object)
    has_unnamed_label = "label" in obs and "label" not in header[columns["label"]].lower()
    if has_unnamed_label and (convert_to_floats(obs["label"]) % 1 > 0).any():
        raise InputError(
            f"Expected {path} to have {_LAYOUT}. Its first columns are "
            f"{format_values(header[:3])}, and the third holds expression. Add a column Label, "
            "which may hold only NA."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        obs, var = _parse_annotations(obs, path), pd.DataFrame(index=genes)
        return ad.AnnData(np.stack(values), obs, var, {"log1p": {"base": 2}})


def _find_columns(header: list[str], kind: str) -> list[int]:
    """Find the columns of one kind by their header. A unit may follow the name: "Time (h)"."""
    names = [normalize_name(name.partition("(")[0]) for name in header]
    indices = [names.index(name) for name in _HEADERS[kind].split() if name in names]
    if kind == "time":
        prefixes = ("time_", "time.")
        indices += [index for index, name in enumerate(header) if name.lower().startswith(prefixes)]
    return indices


def _locate_annotations(header: list[str], path: PathLike) -> dict[str, int]:
    """Find the columns that are not genes: by their header, or else by their index."""
    matches = {kind: _find_columns(header, kind) for kind in _HEADERS}
    matched = set(chain(*matches.values()))
    # Beside a column of names, a first column without a header holds row numbers.
    row_numbers = {"row": 0} if matches["cell"] and not header[0] else {}
    columns = {}
    for index, kind in enumerate(("cell", "time", "label"), start=len(row_numbers)):
        if matches[kind]:
            columns[kind] = matches[kind][0]
        elif index not in matched and index < len(header):
            columns[kind] = index
    if "cell" not in columns and header[0] and 0 in matches["other"]:
        columns["cell"] = 0  # Such as "Sample".
    if not {"cell", "time"} <= columns.keys():
        raise InputError(
            f"Expected {path} to have {_LAYOUT}; its first columns are {format_values(header, 4)}. "
            "Call the columns Cell, Time and Label."
        )
    remaining = {header[index]: index for index in sorted(matched - set(columns.values()))}
    return row_numbers | remaining | columns


def _parse_expression(fields: np.ndarray, genes: pd.Index, location: str) -> np.ndarray:
    try:
        return fields.astype(np.float32)
    except ValueError:
        column = np.isnan(convert_to_floats(pd.Series(fields))).argmax()
        raise InputError(
            f"Expected a number, with a point for decimals, for gene {genes[column]!r} in "
            f"{location}; got {fields[column]!r}."
        ) from None


def _parse_annotations(text: pd.DataFrame, path: PathLike) -> pd.DataFrame:
    names = list(text["cell"])
    if names[-1].lower() in {"total", "sum", "mean", "average"}:
        raise InputError(f"Expected only cells in {path}; remove its last row, {names[-1]!r}.")
    columns = {}
    for name, column in text.drop(columns=["cell", "row"], errors="ignore").items():
        if name == "label" or np.isnan(numbers := convert_to_floats(column)).any():
            columns[name] = pd.Categorical(np.where(column == "", "NA", column))
        else:
            columns[name] = numbers
    return pd.DataFrame(columns, index=pd.Index(names))
