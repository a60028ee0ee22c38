"""Reads and their estimated new fractions, as bakR, EZbakR and GRAND-SLAM report them."""

import logging
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse
from scipy.special import expit

from _storm_common.annotations import allow_duplicate_names
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import Block, get_stored_values
from _storm_common.tables import Header, read_header
from storm_jax.io.formats.columns import (
    find_header_name,
    read_columns,
    require_counts,
    require_names,
    require_rows,
)
from storm_jax.io.layouts import ALL_READS_LAYER, CONTROL_COLUMN, CORRECTED_KEY

_FEATURE_COLUMNS = ("XF", "GF")
_FRACTION_COLUMNS = ("fn", "fraction_highTC", "logit_fn", "logit_fraction_highTC")
_READ_COUNT_COLUMNS = ("n", "nreads")

logger = logging.getLogger(__name__)


def is_fraction_table(header: Header) -> bool:
    return find_header_name(header, _FRACTION_COLUMNS) is not None


def read_fractions(path: Path, features: str | None) -> ad.AnnData:
    """Read bakR's or EZbakR's table, which has a row for each sample and feature."""
    header = read_header(path)
    feature_column = select_feature_column(header, features)
    other_features = filter(None, (find_header_name(header, [name]) for name in _FEATURE_COLUMNS))
    key_columns = list(dict.fromkeys(["sample", feature_column, *other_features]))
    fraction_column = find_header_name(header, _FRACTION_COLUMNS) or "fn"
    count_column = find_header_name(header, _READ_COUNT_COLUMNS) or "n"
    table = read_columns(path, key_columns, [fraction_column, count_column])
    require_names(table, ["sample"], path)
    require_counts(table, [count_column], path)
    if fraction_column.lower().startswith("logit"):
        table[fraction_column] = expit(table[fraction_column])
    is_fraction = table[fraction_column].between(0, 1) | table[fraction_column].isna()
    require_rows(table, fraction_column, is_fraction, "a fraction between 0 and 1", path)
    table = drop_unassigned_rows(table, feature_column, path)
    is_unique = ~table.duplicated(key_columns)
    require_rows(table, feature_column, is_unique, "each feature once per sample", path)

    sample_index, samples = encode_names(table["sample"])
    gene_index, genes = encode_names(table[feature_column])
    reads, new = np.zeros((2, len(samples), len(genes)))
    counts = table[count_column].to_numpy(float)
    np.add.at(reads, (sample_index, gene_index), counts)
    np.add.at(new, (sample_index, gene_index), counts * table[fraction_column].to_numpy(float))
    fractions = np.divide(new, reads, out=np.full_like(new, np.nan), where=reads > 0)
    return build_from_fractions(reads, fractions, samples, pd.DataFrame(index=genes))


def select_feature_column(header: Header, features: str | None) -> str:
    """`XF` counts exonic reads, and `GF` the reads anywhere in a gene."""
    candidates = _FEATURE_COLUMNS if features in (None, "genes") else (features,)
    return find_header_name(header, candidates) or candidates[0]


def drop_unassigned_rows(table: pd.DataFrame, column: str, path: Path) -> pd.DataFrame:
    """Drop the rows whose feature is a placeholder such as `__no_feature`."""
    names = table[column].cat.categories
    is_assigned = ~(names.str.startswith("__") | names.isin(["", "NA"]))
    if not is_assigned.any():
        raise InputError(
            f"Expected gene names in column {column!r} of {path}; it has {format_values(names)}. "
            "Choose another column with features=."
        )
    return table if is_assigned.all() else table[is_assigned[table[column].cat.codes]]


def encode_names(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index into the sorted names that occur in a categorical column."""
    codes, names = column.cat.codes.to_numpy(), column.cat.categories
    sorted_names = names[np.bincount(codes, minlength=len(names)) > 0].sort_values()
    return sorted_names.get_indexer(names).astype(np.int32)[codes], sorted_names


def build_from_fractions(
    reads: Float[np.ndarray, "samples genes"],
    fractions: Float[np.ndarray, "samples genes"],
    samples: pd.Index,
    var: pd.DataFrame,
) -> ad.AnnData:
    """A fraction of NaN is unknown. A sample with only unknown fractions is a control."""
    is_control = np.isnan(fractions).all(axis=1)
    total = np.where(np.isnan(fractions) & ~is_control[:, None], 0, reads)
    obs = pd.DataFrame({CONTROL_COLUMN: is_control}, samples)
    return build_corrected_anndata(reads, total, total * np.nan_to_num(fractions), obs, var)


def build_corrected_anndata(
    reads: Block, total: Block, new: Block, obs: pd.DataFrame, var: pd.DataFrame
) -> ad.AnnData:
    """`total` omits the `reads` with an unknown fraction, which would otherwise count as old."""
    layers = {"new": new, "total": total}
    if omitted_count := np.count_nonzero(get_stored_values(reads) != get_stored_values(total)):
        logger.warning(
            f"{omitted_count} entries have reads but no MAP or other estimate of their new "
            "fraction, and are excluded from the fit."
        )
        layers[ALL_READS_LAYER] = reads.copy()
    for layer in filter(sparse.issparse, layers.values()):
        layer.eliminate_zeros()
    with allow_duplicate_names():
        return ad.AnnData(reads, obs, var, layers=layers, uns={CORRECTED_KEY: True})
