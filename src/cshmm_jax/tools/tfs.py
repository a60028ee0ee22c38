"""The TFs of a fit: their activity, their order, their interactions, and the TFs of a branch."""

from collections.abc import Sequence
from itertools import combinations

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from _storm_common.annotations import select_matching_names
from _storm_common.errors import InputError, format_values
from _storm_common.memory import require_memory
from _storm_common.paths import PathLike
from _storm_common.statistics import compute_q_values
from _storm_common.symbols import find_symbol_indices, normalize_symbols
from _storm_common.targets import parse_edges, parse_interactions
from cshmm_jax.analysis.activity import compare_activity, compute_cell_activity, find_expressed_tfs
from cshmm_jax.analysis.statistics import compute_rank_correlation, run_welch_test, summarise_groups
from cshmm_jax.model.tree import find_route
from cshmm_jax.regulators.evidence import interaction_p_value
from cshmm_jax.regulators.network import MIN_TARGET_COUNT, Network
from cshmm_jax.tools import record
from cshmm_jax.tools.selection import read_expression, sample_cells, select_branch_cells

_PAIR_COLUMNS = [
    *("path", "first", "second", "gap", "ordered", "correlation"),
    *("first_path", "first_direction", "second_path", "second_direction"),
    *("first_evidence", "second_evidence"),
]
_MAX_CORRELATED_CELLS = 5000
_PAIR_KINDS = ("all", "early-early", "late-late", "early-late")


def tf_activity(
    adata: ad.AnnData, tfs: str | Sequence[str] | None = None, *, key: str = "cshmm"
) -> pd.DataFrame:
    """Score each TF's activity in each cell, from the expression of its targets.

    Parameters
    ----------
    adata
        Data fitted with targets, or cells placed on such a fit by `tl.predict`.
    tfs
        The TFs to score; by default all with at least 3 targets among the modelled genes.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per cell and a column per TF. Activity is high where the genes that a TF activates are
    high and those that it represses are low. It is 0 in the fit's average cell, and noise alone
    moves it by about 1.
    """
    fitted = record.read_record(adata, key)
    network, is_present, columns = _match_network(adata, fitted)
    scored = np.flatnonzero(network.target_counts >= MIN_TARGET_COUNT)
    if tfs is not None:
        names = pd.Index([tfs] if isinstance(tfs, str) else list(tfs))
        indices = find_symbol_indices(names, network.tfs[scored])
        if not len(indices) or (indices < 0).any():
            raise InputError(
                f"Expected tfs with {MIN_TARGET_COUNT} or more modelled targets, such as "
                f"{format_values(network.tfs[scored], 4)}; got {format_values(names[indices < 0])}."
            )
        scored = scored[indices]
    require_memory(16.0 * adata.n_obs * len(scored), "The table of activities", "Name fewer tfs.")
    activity = compute_cell_activity(
        record.read_corrected_matrix(adata, key),
        columns,
        network.signs[scored].toarray(),
        fitted.centre[is_present],
        fitted.deviation[is_present].clip(1e-3),
    )
    return pd.DataFrame(activity, adata.obs_names, network.tfs[scored])


def branch_tfs(
    adata: ad.AnnData, path: int, other: int | None = None, *, key: str = "cshmm"
) -> pd.DataFrame:
    """Rank TFs by how much more active they are on one branch than on its siblings.

    The fit's own table says what changes along a path, which siblings often share. This says what
    sets a branch apart, from the targets of each TF and from its own expression.

    Parameters
    ----------
    adata
        Data fitted with targets.
    path
        The first path of the branch. A branch includes all paths below it.
    other
        The first path of the branch to compare with; by default all siblings of `path`.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per expressed TF, from the highest `score` down: `tf`, `score` (a z-score, negative for a
    TF that is more active on the other side), `p_value`, `q_value`, `evidence`, `n_targets`,
    `measured` and `same_targets`. `evidence` names the kinds that are significant alone: "targets",
    "expression", "both" or "none".
    """
    network, _, columns = _match_network(adata, record.read_record(adata, key))
    membership = select_branch_cells(record.read_trajectory(adata, key), path, other)
    expressed = find_expressed_tfs(record.read_uncorrected_matrix(adata, key), membership, network)
    groups = summarise_groups(record.read_corrected_matrix(adata, key), membership)
    tests = compare_activity(groups, columns, network, expressed)
    if tests.empty:
        raise InputError(
            f"No expressed TF is measured or has {MIN_TARGET_COUNT} targets among the modelled "
            "genes. Fit again with a higher n_genes or a larger table of targets."
        )
    table = tests.assign(**network.describe_tfs(tests["tf"].to_numpy(), expressed))
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def tf_pairs(adata: ad.AnnData, *, key: str = "cshmm") -> pd.DataFrame:
    """Compare the TFs that one cell can meet: which acts first, and how alike they are expressed.

    Parameters
    ----------
    adata
        Data fitted with targets.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per pair of TFs that are on one path, or on a path and one above it: `path` (the lower of
    the two), `first` and `second` by onset, the `gap` between the onsets, `ordered` (true only if
    their intervals do not overlap), and the rank `correlation` of their own expression over the
    cells of `path`, which is NaN if one was not measured. `first_path`, `first_direction`,
    `second_path` and `second_direction` say which rise or fall of each TF is meant, and
    `first_evidence` and `second_evidence` what supports it.
    """
    fitted, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    record.get_fitted_edges(fitted)  # Raises if the fit had no targets.
    assigned = fitted.tfs.sort_values(["pseudotime", "path"], kind="stable")
    gene_names, tables = select_matching_names(adata, assigned["tf"]), []
    for path in np.unique(assigned["path"]):
        tfs = assigned[assigned["path"].isin(find_route(trajectory.parent, path))]
        columns = find_symbol_indices(tfs["tf"], gene_names)
        cells = sample_cells(adata, trajectory, np.array([path]), _MAX_CORRELATED_CELLS)
        expression = (read_expression(adata, key, cells, columns.clip(0)) * (columns >= 0)).T
        indices = np.triu_indices(len(tfs), 1)
        first, second = (tfs.iloc[index].reset_index(drop=True) for index in indices)
        pairs = pd.DataFrame({"path": path, "first": first["tf"], "second": second["tf"]})
        pairs["gap"] = second["pseudotime"] - first["pseudotime"]
        pairs["ordered"] = first["pseudotime_high"] < second["pseudotime_low"]
        pairs["correlation"] = compute_rank_correlation(expression, expression)[indices]
        for column in ("path", "direction", "evidence"):
            pairs[f"first_{column}"], pairs[f"second_{column}"] = first[column], second[column]
        involves_path = (first["path"] == path) | (second["path"] == path)
        tables.append(pairs.loc[involves_path & (first["tf"] != second["tf"]), _PAIR_COLUMNS])
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_PAIR_COLUMNS)


def interaction_test(
    adata: ad.AnnData,
    interactions: pd.DataFrame | PathLike,
    *,
    early: float = 0.0,
    key: str = "cshmm",
) -> pd.DataFrame:
    """Test whether TFs that share a path are known to interact more often than other pairs.

    Parameters
    ----------
    adata
        Data fitted with targets.
    interactions
        A table, or a text file with a header, whose first two columns name interacting TFs.
    early
        The latest onset that counts as early.
    key
        The fit's `key_added`.

    Returns
    -------
    The rows "all", "early-early", "late-late" and "early-late", with the arguments of
    `interaction_p_value` and the `p_value`.
    """
    fitted = record.read_record(adata, key)
    sources = record.get_fitted_edges(fitted).query("weight != 0")["source"].unique()
    candidates = set(normalize_symbols([*sources, *fitted.tfs["tf"]]))
    table = parse_interactions(interactions)
    pairs = (frozenset(normalize_symbols(pair)) for pair in table.to_numpy())
    known_pairs = {pair for pair in pairs if len(pair) == 2 and pair <= candidates}
    if not known_pairs:
        raise InputError(
            "Expected interactions between the fit's TFs, such as "
            f"{format_values(sorted(candidates), 4)}; got {format_values(table.iloc[:, 0], 4)}."
        )
    interacts: dict[str, list[bool]] = {kind: [] for kind in _PAIR_KINDS}
    for _, tfs in fitted.tfs.sort_values("onset", kind="stable").groupby("path"):
        names, timing = (
            normalize_symbols(tfs["tf"]),
            np.where(tfs["onset"] <= early, "early", "late"),
        )
        for first, second in combinations(range(len(tfs)), 2):
            for kind in ("all", f"{timing[first]}-{timing[second]}"):
                interacts[kind].append({names[first], names[second]} in known_pairs)
    possible_count = len(candidates) * (len(candidates) - 1) // 2
    counts = [
        (possible_count, len(known_pairs), len(flags), sum(flags)) for flags in interacts.values()
    ]
    columns = ["n_possible", "n_known", "n_pairs", "n_interacting"]
    result = pd.DataFrame(counts, index=list(interacts), columns=columns)
    return result.assign(p_value=[interaction_p_value(*row) for row in counts])


def differential_tfs(
    adata: ad.AnnData, *, targets: pd.DataFrame | None = None, key: str = "cshmm"
) -> pd.DataFrame:
    """Test each TF's own expression on each path against the parent path, by Welch's t-test.

    This is the method that the paper compares with. It misses TFs regulated after transcription.

    Parameters
    ----------
    adata
        Fitted data.
    targets
        A table whose `source` names the TFs; by default that of the fit.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per path and measured TF: `path`, `tf`, `difference`, `p_value`, and `q_value` within
    the path, sorted by path and p-value.
    """
    fitted, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    edges = record.get_fitted_edges(fitted) if targets is None else parse_edges(targets)
    tfs = edges["source"].unique()
    gene_names = select_matching_names(adata, tfs)
    columns = np.setdiff1d(find_symbol_indices(tfs, gene_names), -1)
    groups = summarise_groups(record.read_corrected_matrix(adata, key), trajectory.membership)
    rows = []
    for path, parent in enumerate(trajectory.parent):
        if parent >= 0 and min(groups[path].n_cells, groups[parent].n_cells) >= 2:
            difference, p_value = np.array(run_welch_test(groups[path], groups[parent]))[:, columns]
            q_value = compute_q_values(p_value)
            tests = zip(gene_names[columns], difference, p_value, q_value, strict=True)
            rows += [(path, *test) for test in tests]
    table = pd.DataFrame(rows, columns=["path", "tf", "difference", "p_value", "q_value"])
    return table.sort_values(["path", "p_value"], ignore_index=True)


def _match_network(
    adata: ad.AnnData, fitted: record.FitRecord
) -> tuple[Network, Bool[np.ndarray, " modelled"], Int[np.ndarray, " genes"]]:
    """Match the fit's edges to the modelled genes that `adata` has. Also locate those genes."""
    edges = record.get_fitted_edges(fitted)
    columns = record.find_gene_columns(fitted, adata.var_names)
    gene_names, is_present = select_matching_names(adata, edges["target"]), columns >= 0
    network = Network.match(edges, gene_names[columns[is_present]], gene_names)
    return network, is_present, columns[is_present]
