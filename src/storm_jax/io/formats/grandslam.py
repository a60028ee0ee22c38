"""GRAND-SLAM's output: reads per gene, and the most likely fraction that is new (the MAP)."""

import re
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool
from scipy import sparse

from _storm_common.errors import InputError, format_values
from _storm_common.matrices import replace_stored_values
from _storm_common.tables import Header, find_column, parse_numbers, read_lines, read_table
from storm_jax.data.low_coverage import estimate_new_counts
from storm_jax.io.formats.count_matrices import find_file, read_matrix_market
from storm_jax.io.formats.fractions import build_corrected_anndata, build_from_fractions
from storm_jax.io.layouts import CONTROL_COLUMN

_READ_COUNT_COLUMN = re.compile(r"(?P<sample>.+) Read ?count", re.IGNORECASE)
# Version 3 names the label and its model, as in "4sU Binom NTR MAP".
_MAP_COLUMN = re.compile(r"(?P<sample>.+?)(?: (?P<label>\S+) (?P<model>\S+) NTR)? MAP", re.I)
_NUCLEOTIDE_BARCODE = re.compile(r"(^|\.)[ACGT]{8,}")
_CELL_SUFFIX = re.compile(r"(^|\.)([ACGT]{8,}.*|[^.]*)$")
_MISSING_VALUES = ["", "NA", "NaN", "nan", "N/A", "#N/A"]
_MIN_BULK_MEAN_COUNT = 20


def is_grandslam_table(header: Header) -> bool:
    return any(map(_READ_COUNT_COLUMN.fullmatch, header.names))


def is_grandslam_directory(directory: Path) -> bool:
    return find_file(directory, ["matrix.mtx", "data.tsv"]) is not None


def read_grandslam_table(path: Path) -> ad.AnnData:
    """Read a table with a row for each gene, and columns for each sample."""
    table = read_table(path)
    genes = find_column(table, ["Gene"])
    count_matches = filter(None, map(_READ_COUNT_COLUMN.fullmatch, table))
    count_columns = {match["sample"]: match[0] for match in count_matches}
    map_matches = filter(None, map(_MAP_COLUMN.fullmatch, table))
    map_columns: dict[tuple[str, ...], dict[str, str]] = {}
    for match in (match for match in map_matches if match["sample"] in count_columns):
        estimate = (match["label"] or "", match["model"] or "")
        map_columns.setdefault(estimate, {})[match["sample"]] = match[0]
    if genes is None or not map_columns or table.empty:
        raise InputError(
            "Expected a GRAND-SLAM table with the columns Gene, '<sample> Readcount' and "
            f"'<sample> MAP', and a row per gene; {path} has {len(table)} rows and the columns "
            f"{format_values(table, 4)}."
        )
    if len(repeated := table.columns[table.columns.duplicated()].drop("", errors="ignore")):
        raise InputError(
            f"Expected each column once in {path}; it repeats {format_values(repeated)}."
        )
    selected = map_columns[_select_estimate(list(map_columns), path)]

    samples = pd.Index(list(count_columns))
    reads = parse_numbers(table[list(count_columns.values())], path).T.copy()
    map_text = table[list(selected.values())]
    fractions = np.full_like(reads, np.nan)
    map_values = parse_numbers(map_text.mask(map_text.isin(_MISSING_VALUES)), path)
    fractions[samples.get_indexer(list(selected))] = map_values.T
    if (is_invalid := _find_invalid_entries(reads, fractions)).any():
        sample, gene = np.argwhere(is_invalid)[0]
        raise InputError(
            f"Expected counts, and MAP between 0 and 1, in {path}; gene {genes[gene]!r} has "
            f"{reads[sample, gene]:g} and {fractions[sample, gene]:g} in sample "
            f"{samples[sample]!r}."
        )
    var = _build_var(genes, find_column(table, ["Symbol"]))
    return build_from_fractions(reads, fractions, samples, var)


def read_grandslam_directory(directory: Path) -> ad.AnnData:
    """Read the sparse output of version 2 or 3, or the directory of version 3's table."""
    if find_file(directory, ["matrix.mtx"]) is None:
        return read_grandslam_table(_require_file(directory, "data.tsv"))
    names = pd.Index(read_lines(_require_file(directory, "barcodes.tsv")))
    feature_lines = read_lines(_require_file(directory, "features.tsv"))
    features = pd.DataFrame(line.split("\t") for line in feature_lines)
    shape = (len(names), len(features))
    reads = _read_matrix(_require_file(directory, "matrix.mtx"), shape)
    if 2 in features and (features[2] == "NTR").any():
        reads, fractions, features = _unstack_features(reads, features, directory)
    else:
        fractions = _read_matrix(_find_fraction_file(directory), shape)
    rows, columns = reads.nonzero()
    entry_fractions = np.asarray(fractions[rows, columns]).ravel()
    if (is_invalid := _find_invalid_entries(reads.data, entry_fractions)).any():
        entry = is_invalid.argmax()
        raise InputError(
            f"Expected counts, and fractions between 0 and 1, in {directory}; row "
            f"{columns[entry] + 1}, column {rows[entry] + 1} has {reads.data[entry]:g} and "
            f"{entry_fractions[entry]:g}."
        )
    var = _build_var(features[0], features.get(1))
    # Version 3 also writes bulk runs of more than 30 samples in this form.
    has_barcodes = any(map(_NUCLEOTIDE_BARCODE.search, names))
    if has_barcodes or reads.data.mean() < _MIN_BULK_MEAN_COUNT:
        samples = [_CELL_SUFFIX.sub("", name) or directory.name for name in names]
        obs = pd.DataFrame({"sample": pd.Categorical(samples)}, names)
        return _build_cells(reads, entry_fractions, obs, var)
    bulk_fractions = fractions.toarray().astype(float)
    bulk_fractions[~(bulk_fractions > 0).any(axis=1)] = np.nan
    adata = build_from_fractions(reads.toarray().astype(float), bulk_fractions, names, var)
    adata.obs["sample"] = pd.Categorical(names)
    return adata


def _build_cells(
    reads: sparse.csr_matrix, fractions: np.ndarray, obs: pd.DataFrame, var: pd.DataFrame
) -> ad.AnnData:
    """`fractions` has a value for each stored entry of `reads`."""
    rows, columns = reads.nonzero()
    cell_sample = obs["sample"].cat.codes.to_numpy()
    entry_sample = cell_sample[rows]
    is_labeled = np.bincount(entry_sample, fractions > 0, cell_sample.max() + 1) > 0
    obs[CONTROL_COLUMN] = ~is_labeled[cell_sample]
    total = np.where(np.isnan(fractions) & is_labeled[entry_sample], 0, reads.data)
    new = estimate_new_counts(total, np.nan_to_num(fractions), columns, entry_sample)
    total_layer = replace_stored_values(reads, total.astype(np.float32)).copy()
    new_layer = replace_stored_values(reads, new.astype(np.float32)).copy()
    return build_corrected_anndata(reads, total_layer, new_layer, obs, var)


def _unstack_features(
    matrix: sparse.csr_matrix, features: pd.DataFrame, directory: Path
) -> tuple[sparse.csr_matrix, sparse.csr_matrix, pd.DataFrame]:
    """Version 2 stores counts, fractions and intervals as features of one matrix."""
    genes = features[features[2] == "Gene Expression"]
    fraction_rows = features[features[2] == "NTR"]
    if list(fraction_rows[0].str.removesuffix(".NTR")) != list(genes[0]):
        raise InputError(
            f"Expected one NTR row for each gene in the features of {directory}, in the same "
            f"order; it lists {len(genes)} genes and {len(fraction_rows)} NTR rows."
        )
    return matrix[:, genes.index].sorted_indices(), matrix[:, fraction_rows.index], genes


def _find_fraction_file(directory: Path) -> Path:
    paths = {tuple(path.name.split(".")[:2]): path for path in directory.glob("*.*.ntr.mtx*")}
    if not paths:
        contents = format_values(sorted(path.name for path in directory.iterdir()))
        raise InputError(
            f"Expected GRAND-SLAM's new fractions in {directory}, in a file such as "
            f"4sU.Binom.ntr.mtx.gz; it has {contents}. Read two matrices of counts with "
            "storm.read_counts (--old or --total on the command line)."
        )
    return paths[_select_estimate(list(paths), directory)]


def _select_estimate(estimates: list[tuple[str, ...]], path: Path) -> tuple[str, ...]:
    """Choose among (label, model) pairs, preferring the binomial model."""
    if len(labels := {label for label, _ in estimates}) > 1:
        raise InputError(
            f"Expected one kind of label in {path}; it has {format_values(sorted(labels))}. "
            "Keep the fractions of one in a copy, and read that."
        )
    return min(estimates, key=lambda estimate: (estimate[1].lower() != "binom", estimate))


def _find_invalid_entries(reads: np.ndarray, fractions: np.ndarray) -> Bool[np.ndarray, "..."]:
    return (fractions < 0) | (fractions > 1) | ~((reads >= 0) & (reads < np.inf))


def _build_var(names: pd.Series, symbols: pd.Series | None) -> pd.DataFrame:
    var = pd.DataFrame(index=pd.Index(list(names)))
    if symbols is not None:
        var["gene_name"] = list(symbols.mask(symbols == "null", names))
    return var


def _require_file(directory: Path, name: str) -> Path:
    if (path := find_file(directory, [name])) is None:
        raise InputError(f"Expected {name} or {name}.gz in {directory}; there is neither.")
    return path


def _read_matrix(path: Path, shape: tuple[int, int]) -> sparse.csr_matrix:
    matrix = read_matrix_market(path)
    if matrix.shape != shape:
        raise InputError(
            f"Expected {shape[1]} genes by {shape[0]} cells in {path}, as its directory lists; "
            f"it has {matrix.shape[1]} by {matrix.shape[0]}."
        )
    return matrix
