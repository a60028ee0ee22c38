"""The time, in hours, at which each TF's targets change their transcription."""

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool
from scipy import sparse

from _storm_common.annotations import select_matching_names
from _storm_common.errors import InputError, format_values
from _storm_common.forests import build_ancestor_matrix
from _storm_common.statistics import compute_q_values
from _storm_common.targets import match_targets, parse_edges
from storm_jax.diagnostics.tf_timing import Route, TargetChanges, find_target_changes
from storm_jax.tools.hours import get_fitted_curve, get_stored_table
from storm_jax.tools.record import get_selected_mask, read_rates

_MIN_TARGET_COUNT = 5
_COLUMNS = ["tf", "path", "direction", "hours", "hours_low", "hours_high", "q_value"]


def tf_timing(adata: ad.AnnData, targets: pd.DataFrame, *, key: str = "storm") -> pd.DataFrame:
    """Estimate when the targets of each TF change their transcription together.

    Parameters
    ----------
    adata
        An AnnData after `fit` with `trajectory=`.
    targets
        A row for each TF and target, as `read_targets` returns. TFs with at least five targets
        among the selected genes are tested.
    key
        The key of the fit.

    Returns
    -------
    For each TF, the strongest increase and the strongest decrease on the route to each leaf,
    sorted by significance: `tf`, `path`, `direction` (1 where activated targets increase or
    repressed targets decrease, otherwise -1), `hours` since the start of the tree, `hours_low` and
    `hours_high` (95% interval), `q_value`, `score` and `n_targets`. `hours` is meaningful only
    where `q_value` is small.
    """
    knots, paths = get_stored_table(adata, key, "knots"), get_stored_table(adata, key, "paths")
    is_selected = get_selected_mask(read_rates(adata, key))
    alpha = get_fitted_curve(adata, key, "transcription")[is_selected]
    tfs, signs = _match_selected_genes(adata, is_selected, parse_edges(targets))

    ancestors = build_ancestor_matrix(knots["parent"].to_numpy())
    tables = []
    for is_on_route in ancestors[ancestors.sum(axis=0) == 1]:
        route_knots = knots[is_on_route]
        hours, hours_error = route_knots[["hours", "hours_error"]].to_numpy().T
        changes = find_target_changes(Route(hours, hours_error, alpha[:, is_on_route]), signs)
        tables.append(_tabulate_changes(changes, paths.loc[route_knots["path"].unique()]))

    table = pd.concat(tables)
    table["tf"] = tfs[table["tf_index"]]
    table["n_targets"] = np.diff(signs.indptr).astype(int)[table["tf_index"]]
    table["q_value"] = compute_q_values(table["p_value"])
    table = table.sort_values(["score", "tf"], ascending=[False, True])
    table = table.drop_duplicates(["tf", "path", "direction"], ignore_index=True)
    return table[[*_COLUMNS, "score", "n_targets"]]


def _tabulate_changes(changes: TargetChanges, route_paths: pd.DataFrame) -> pd.DataFrame:
    path_index = route_paths["start"].searchsorted(changes.hours, "right").clip(1) - 1
    # The time since the root is unbounded after any path of unbounded duration.
    is_unbounded = np.isinf(route_paths["hours_high"]).cummax().to_numpy()[path_index]
    return pd.DataFrame(changes._asdict()).assign(
        path=route_paths.index[path_index],
        hours_low=(changes.hours - changes.margin).clip(0),
        hours_high=np.where(is_unbounded, np.inf, changes.hours + changes.margin),
    )


def _match_selected_genes(
    adata: ad.AnnData, is_selected: Bool[np.ndarray, " genes"], edges: pd.DataFrame
) -> tuple[pd.Index, sparse.csr_array]:
    """Return the TFs with enough selected targets, and their signs by TF and selected gene."""
    gene_names = select_matching_names(adata, edges["target"])[is_selected]
    tfs, signs = match_targets(edges, gene_names)
    is_testable = np.diff(signs.indptr) >= _MIN_TARGET_COUNT
    if not is_testable.any():
        raise InputError(
            f"Expected a TF with {_MIN_TARGET_COUNT} targets among the {len(gene_names)} selected "
            f"genes, such as {format_values(gene_names, 3)}; targets starts with "
            f"{format_values(edges['target'], 3)}."
        )
    return tfs[is_testable], signs[is_testable].astype(float)
