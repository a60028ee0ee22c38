"""Tables of TFs and their targets, and of TFs that interact."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse

from _storm_common.errors import InputError, format_values
from _storm_common.paths import PathLike
from _storm_common.symbols import normalize_symbols
from _storm_common.tables import find_column, normalize_name, read_table

_SOURCE_COLUMNS = ("source_genesymbol", "source", "tf", "regulator", "transcription_factor")
_TARGET_COLUMNS = ("target_genesymbol", "target", "gene", "target_gene")
_WEIGHT_COLUMNS = ("weight", "input", "mor", "sign")
_MISSING_WORDS = ("", "na", "nan", "none", "<na>", "unknown", "?")
_ACTIVATION_WORDS = "+ up positive activation activating activator activates stimulation"
_REPRESSION_WORDS = (
    "- down negative repression repressing repressor represses "
    "inhibition inhibiting inhibitor inhibits"
)
_SIGN_BY_WORD = (
    dict.fromkeys(_MISSING_WORDS, "1")
    | dict.fromkeys(_ACTIVATION_WORDS.split(), "1")
    | dict.fromkeys(_REPRESSION_WORDS.split(), "-1")
)


def read_targets(
    path: PathLike | pd.DataFrame, *, orthologs: PathLike | pd.DataFrame | None = None
) -> pd.DataFrame:
    """Read a table of TFs and their target genes.

    Parameters
    ----------
    path
        Text with a header, which may be gzipped. The columns are `source` or `TF`, `target` or
        `Gene`, and optionally `weight`, `Input`, `mor` or `sign`, which is negative for repression.
        A column of signs (1 and -1, or words such as Activation and Repression) may have any name.
        A DataFrame with such columns is accepted too.
    orthologs
        For data of another species: a table, or a text file with a header, with two columns. The
        first has symbols of the table of targets, and the second their symbols in the data. A gene
        may have several rows, and one with none keeps its symbol. Mouse needs no such table.

    Returns
    -------
    A row per edge, with `source`, `target` and `weight`. A missing weight is 1.
    """
    table, origin = (
        (path, "targets") if isinstance(path, pd.DataFrame) else (read_table(path), path)
    )
    edges = parse_edges(table, str(origin))
    if edges.empty:
        raise InputError(f"Expected TFs and their targets in {origin}; it has only a header.")
    return edges if orthologs is None else _translate_edges(edges, orthologs)


def parse_edges(targets: pd.DataFrame, origin: str = "targets") -> pd.DataFrame:
    """Validate a table of targets, and reduce it to `source`, `target` and a signed `weight`."""
    if not isinstance(targets, pd.DataFrame):
        raise InputError(
            f"Expected targets to be a DataFrame; got a {type(targets).__name__}. "
            "Read a file with read_targets."
        )
    source, target = find_column(targets, _SOURCE_COLUMNS), find_column(targets, _TARGET_COLUMNS)
    if source is None or target is None:
        raise InputError(
            f"Expected {origin} to have a header with the columns 'source' and 'target', or "
            f"'TF' and 'Gene'; got {format_values(targets.columns)}."
        )
    names = pd.DataFrame({"source": source.to_numpy(object), "target": target.to_numpy(object)})
    is_incomplete = (names.isna() | (names == "")).any(axis=1).to_numpy()
    if is_incomplete.any():
        row = is_incomplete.argmax()
        raise InputError(
            f"Expected a TF and a gene in each row of {origin}; edge {row + 1} has "
            f"{format_values(names.iloc[row])}."
        )
    weight = _parse_weights(targets.drop(columns=[source.name, target.name]), origin)
    return names.astype(str).assign(weight=weight)


def parse_interactions(interactions: pd.DataFrame | PathLike) -> pd.DataFrame:
    """Select the two columns of TF names: OmniPath's symbols, or else the first two of text."""
    table = interactions if isinstance(interactions, pd.DataFrame) else read_table(interactions)
    symbols = [find_column(table, [f"{end}_genesymbol"]) for end in ("source", "target")]
    if all(column is not None for column in symbols):
        return pd.concat(symbols, axis=1)
    is_text = [np.isnan(_parse_signed_numbers(column)).any() for _, column in table.items()]
    if sum(is_text) < 2:
        raise InputError(
            f"Expected two columns of TF names in interactions; got {format_values(table.columns)}."
        )
    return table.loc[:, is_text].iloc[:, :2]


def match_targets(
    edges: pd.DataFrame, gene_names: pd.Index
) -> tuple[pd.Index, Float[sparse.csr_array, "tfs genes"]]:
    """Match the result of `parse_edges` to genes, by `normalize_symbols`.

    Returns
    -------
    The TFs that have a target among `gene_names`, in alphabetical order, and +1 where one activates
    a gene and -1 where it represses it. The weights of a repeated edge are summed, and an edge
    whose sum is 0 is dropped.
    """
    genes = pd.DataFrame({"key": normalize_symbols(gene_names), "gene": np.arange(len(gene_names))})
    matched = edges.assign(key=normalize_symbols(edges["target"])).merge(genes, on="key")
    _, first_row, tf = np.unique(
        normalize_symbols(matched["source"]), return_index=True, return_inverse=True
    )
    entries = matched["weight"].to_numpy(dtype=float), (tf, matched["gene"].to_numpy())
    signs = sparse.csr_array(entries, shape=(len(first_row), len(gene_names))).sign()
    signs.eliminate_zeros()
    has_targets = np.flatnonzero(np.diff(signs.indptr))
    names = matched["source"].to_numpy(dtype=object)[first_row[has_targets]]
    return pd.Index(names, dtype=object), signs[has_targets]


def _translate_edges(edges: pd.DataFrame, orthologs: pd.DataFrame | PathLike) -> pd.DataFrame:
    table = orthologs if isinstance(orthologs, pd.DataFrame) else read_table(orthologs)
    if table.shape[1] != 2:
        raise InputError(
            "Expected orthologs to have two columns, the symbol in the table of targets and the "
            f"symbol in the data; got {format_values(table.columns)}."
        )
    pairs = table.set_axis(["key", "ortholog"], axis=1).dropna().astype(str)
    pairs = pairs[pairs["ortholog"] != ""]
    pairs = pairs.assign(key=normalize_symbols(pairs["key"])).drop_duplicates()
    if not pairs["key"].isin(normalize_symbols(edges[["source", "target"]].stack().unique())).any():
        raise InputError(
            "Expected the first column of orthologs to hold symbols of the table of targets, such "
            f"as {format_values(edges['source'].unique(), 4)}; got "
            f"{format_values(table.iloc[:, 0], 4)}."
        )
    for column in ("source", "target"):
        merged = edges.assign(key=normalize_symbols(edges[column])).merge(
            pairs, how="left", on="key"
        )
        merged[column] = merged["ortholog"].fillna(merged[column])
        edges = merged[["source", "target", "weight"]]
    return edges


def _parse_weights(table: pd.DataFrame, origin: str) -> Float[np.ndarray, " edges"]:
    """Read the weights. If none is negative, take their signs from another column."""
    column = find_column(table, _WEIGHT_COLUMNS)
    weight = np.ones(len(table)) if column is None else _parse_signed_numbers(column)
    if column is not None and not np.isfinite(weight).all():
        row = np.isfinite(weight).argmin()
        raise InputError(
            f"Expected numbers, with a point for decimals, in column {column.name!r} of {origin}; "
            f"edge {row + 1} has {column.iloc[row]!r}."
        )
    if (weight < 0).any():
        return weight
    if find_column(table, ["is_inhibition"]) is not None:
        return np.where(_find_omnipath_inhibitions(table), -weight, weight)
    return np.where(_find_repressions(table, origin), -weight, weight)


def _find_repressions(table: pd.DataFrame, origin: str) -> Bool[np.ndarray, " edges"]:
    """Read the one column that holds signs, whatever its name."""
    columns = {
        name: values
        for name in table
        if normalize_name(name) != "strand"
        and _has_signs(values := _parse_signed_numbers(table[name]))
    }
    if not columns:
        return np.zeros(len(table), dtype=bool)
    name, signs = next(iter(columns.items()))
    is_sign_column = np.isin(signs, (-1, 0, 1)).all() or normalize_name(name) in _WEIGHT_COLUMNS
    if len(columns) > 1 or not is_sign_column:
        raise InputError(
            f"Expected one column of signs in {origin}; {format_values(columns)} may mark "
            "repression. Call the column 'weight' if it does, and remove it if it does not."
        )
    return signs < 0


def _find_omnipath_inhibitions(table: pd.DataFrame) -> Bool[np.ndarray, " edges"]:
    """Resolve an edge with both signs by the consensus. A tie, with both flags set, activates."""

    def read_flag(name: str) -> Bool[np.ndarray, " edges"]:
        if (column := find_column(table, [name])) is None:
            return np.zeros(len(table), dtype=bool)
        return column.astype(str).str.lower().isin(["true", "1", "1.0"]).to_numpy()

    inhibits_by_consensus = read_flag("consensus_inhibition") & ~read_flag("consensus_stimulation")
    return read_flag("is_inhibition") & (~read_flag("is_stimulation") | inhibits_by_consensus)


def _has_signs(values: Float[np.ndarray, " edges"]) -> bool:
    return bool((values < 0).any() and np.isnan(values).mean() < 0.5)


def _parse_signed_numbers(column: pd.Series) -> Float[np.ndarray, " edges"]:
    """Parse numbers, with 1 and -1 for the words in `_SIGN_BY_WORD`, and NaN for other text."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    words = [str(value).strip().lower().replace("\N{MINUS SIGN}", "-") for value in values]
    texts = np.array([_SIGN_BY_WORD.get(word, word) for word in words], dtype=object)
    return np.asarray(pd.to_numeric(texts, errors="coerce"), dtype=float)[codes]
