"""Read and write the columns of an AnnData. Rows are aligned by index, never by name."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, TypeAlias

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from _storm_common.errors import InputError, format_values, require_distinct_labels
from _storm_common.tables import find_column

Genes: TypeAlias = str | Collection[str] | Sequence[bool] | np.ndarray | pd.Series | pd.Index | None
_SYMBOL_COLUMNS = (
    "gene_name",
    "gene_symbol",
    "gene_symbols",
    "symbol",
    "gene_short_name",  # Monocle and Dynamo
    "feature_name",  # CELLxGENE
    "external_gene_name",  # BioMart
    "gene_names",
)
_MISSING_SYMBOLS = ("", "nan", "null")  # GRAND-SLAM writes "null".


class UnknownGenesError(InputError):
    """Some of the requested genes are not in the AnnData."""


def load_frame(frame: Any) -> pd.DataFrame:
    """Return `obs` or `var` as a plain DataFrame, also from a view or a lazily read AnnData."""
    return pd.DataFrame(frame) if isinstance(frame, pd.DataFrame) else frame.to_memory()


def get_obs_column(adata: ad.AnnData, name: str, option: str) -> pd.Series:
    if not isinstance(name, str) or name not in adata.obs:
        raise InputError(
            f"Expected {option} to name a column of obs; got {name!r}. "
            f"The columns are {format_values(adata.obs, 20)}."
        )
    return load_frame(adata.obs)[name]


def read_group_labels(adata: ad.AnnData, name: str, option: str) -> pd.Categorical:
    """Read a column of `obs` that names groups. Blank text counts as a missing value."""
    labels = pd.Categorical(get_obs_column(adata, name, option)).remove_unused_categories()
    blanks = [label for label in labels.categories if not str(label).strip()]
    labels = labels.remove_categories(blanks) if blanks else labels
    require_distinct_labels(labels.categories, f"obs[{name!r}]")
    return labels


def convert_to_floats(column: pd.Series) -> Float[np.ndarray, " rows"]:
    """Convert a column of any type to floats, with NaN for non-numeric values."""
    values = pd.Series(pd.to_numeric(column.to_numpy(), errors="coerce"))
    return values.to_numpy(float, na_value=np.nan)


def get_gene_symbols(adata: ad.AnnData) -> pd.Index:
    """Return each gene's symbol from a column of `var`, or else its entry of `var_names`."""
    column = find_column(load_frame(adata.var), _SYMBOL_COLUMNS)
    if column is None:
        return adata.var_names
    symbols = column.to_numpy(dtype=object, na_value="").astype(str)
    is_missing = np.isin(symbols, _MISSING_SYMBOLS)
    return pd.Index(np.where(is_missing, adata.var_names, symbols), dtype=object)


def select_matching_names(adata: ad.AnnData, genes: Iterable[str]) -> pd.Index:
    """Return `var_names` or the symbols, whichever contains more of `genes`, ignoring case."""
    keys = {str(gene).upper() for gene in genes}
    candidates = (adata.var_names, get_gene_symbols(adata))
    return max(candidates, key=lambda names: len(keys.intersection(names.str.upper())))


def build_gene_mask(adata: ad.AnnData, genes: Genes) -> Bool[np.ndarray, " genes"]:
    """Select genes by name, by symbol or by mask. None selects all."""
    if genes is None:
        return np.ones(adata.n_vars, dtype=bool)
    values = np.array([genes] if np.isscalar(genes) else list(genes))
    if values.dtype == bool:
        mask = _align_mask(adata.var_names, genes, values)
    else:
        mask = _build_mask_from_names(adata, pd.Index(values.astype(str)))
    if not mask.any():
        raise InputError("Expected at least one gene; genes= selects none.")
    return mask


def find_gene_index(adata: ad.AnnData, gene: str) -> int:
    """Find the column index of one gene, by name or by symbol."""
    indices = np.flatnonzero(_build_mask_from_names(adata, pd.Index([str(gene)])))
    if len(indices) > 1:
        raise InputError(
            f"Expected one gene of var_names; {gene!r} names {len(indices)}: "
            f"{format_values(adata.var_names[indices])}."
        )
    return int(indices[0])


def _build_mask_from_names(adata: ad.AnnData, genes: pd.Index) -> Bool[np.ndarray, " genes"]:
    """Search `var_names`, then the symbols, then both again ignoring case."""
    symbols = get_gene_symbols(adata)
    mask = np.zeros(adata.n_vars, dtype=bool)
    unmatched = genes
    for normalize, names in product((str, str.upper), (adata.var_names, symbols)):
        available, requested = names.map(normalize), unmatched.map(normalize)
        mask |= available.isin(requested)
        unmatched = unmatched[~requested.isin(available)]
        if unmatched.empty:
            return mask
    raise UnknownGenesError(
        f"Expected gene symbols or names from var_names, such as {format_values(symbols, 3)}; "
        f"{len(unmatched)} of the genes are not there: {format_values(unmatched)}."
    )


def _align_mask(names: pd.Index, genes: Genes, mask: np.ndarray) -> Bool[np.ndarray, " genes"]:
    if mask.shape != names.shape:
        raise InputError(f"Expected a mask over {len(names)} genes; got {len(mask)} values.")
    if not isinstance(genes, pd.Series) or isinstance(genes.index, pd.RangeIndex):
        return mask
    if genes.index.equals(names):
        return mask
    if not (genes.index.is_unique and names.isin(genes.index).all()):
        raise InputError("Expected a mask indexed by var_names; its index has other names.")
    return genes.loc[names].to_numpy(dtype=bool)


def require_key(key: str) -> None:
    if not isinstance(key, str) or not key or "/" in key:
        raise InputError(f"Expected key_added to be a name without '/'; got {key!r}.")


@contextmanager
def allow_duplicate_names() -> Iterator[None]:
    """Suppress anndata's warning about duplicate names, which alignment by index makes harmless."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        yield


def materialize_view(adata: ad.AnnData) -> None:
    """Convert a view to a copy in place, so that later writes neither warn nor reach its parent."""
    if adata.is_view:
        replace_columns(adata, "obs", {})


def replace_columns(
    adata: ad.AnnData, axis: str, columns: Mapping[str, Any], stale: Iterable[str] = ()
) -> None:
    """Write `columns` to "obs" or "var", and drop the `stale` ones. A view becomes a copy."""
    obsolete = [name for name in stale if name not in columns]
    frame = load_frame(getattr(adata, axis)).drop(columns=obsolete, errors="ignore")
    for name, values in columns.items():
        frame[name] = values
    with allow_duplicate_names():
        warnings.simplefilter("ignore", ad.ImplicitModificationWarning)
        setattr(adata, axis, frame)
