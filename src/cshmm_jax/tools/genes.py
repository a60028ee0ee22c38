"""Genes along a route, between branches and before a fork; their modules and their gene sets."""

from collections.abc import Collection
from itertools import chain

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import sparse

from _storm_common.annotations import build_gene_mask, select_matching_names
from _storm_common.blocks import take_rows
from _storm_common.enrichment import compute_enrichment
from _storm_common.errors import InputError, require_integer
from _storm_common.gene_sets import GeneSets, parse_gene_sets
from _storm_common.matrices import count_entries_per_row
from _storm_common.memory import require_memory
from _storm_common.statistics import compute_q_values
from cshmm_jax.analysis.cross_fitting import CellSample
from cshmm_jax.analysis.gene_tests import (
    compare_branches,
    correlate_with_fate_bias,
    correlate_with_pseudotime,
    fit_route_curves,
    select_cells,
)
from cshmm_jax.analysis.modules import cluster_curves
from cshmm_jax.analysis.statistics import summarise_groups
from cshmm_jax.model.tree import count_children, find_route
from cshmm_jax.preprocessing import DEPTH
from cshmm_jax.regulators.evidence import SIGNIFICANCE_LEVEL
from cshmm_jax.tools import record
from cshmm_jax.tools.inputs import compute_sampling_keys
from cshmm_jax.tools.selection import (
    find_branch_paths,
    find_siblings,
    sample_cells,
    select_branch_cells,
)

_CURVE_POINT_COUNT = 100
_MIN_TRUNK_CELLS = 100


def route_genes(
    adata: ad.AnnData, path: int, *, max_cells: int = 5000, key: str = "cshmm"
) -> pd.DataFrame:
    """Test every gene for any change on the route from the root to the end of a path.

    A smooth curve is fitted to each gene, so one that rises and falls again is found too. Each gene
    is tested on an order of the cells that was estimated without it, and with the fit's batches and
    covariates.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The last path of the route.
    max_cells
        A route with more cells is sampled.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per gene, most significant first:

    - `gene`, and Spearman's `correlation` of its expression with pseudotime;
    - `p_value` and `q_value`: whether it varies at all. They are NaN for a constant gene;
    - `amplitude`: the highest minus the lowest value of its curve, in the units of the data;
    - `onset`: the pseudotime at which the curve has made a fifth of its largest departure from its
      first value, and `peak`: that of its highest value;
    - `end_difference`, `end_p_value` and `end_q_value`: the last tenth of the cells against the
      first tenth.
    """
    route = _find_valid_route(adata, key, path)
    sample = _read_sample(adata, key, [route], max_cells)
    table, _ = fit_route_curves(sample, route, _CURVE_POINT_COUNT)
    _, effects = _read_requested_effects(adata, key)
    table.insert(0, "correlation", correlate_with_pseudotime(sample, route, effects))
    return _sort_by_significance(_add_q_values(adata, table))


def branch_genes(
    adata: ad.AnnData,
    path: int,
    other: int | None = None,
    *,
    max_cells: int = 5000,
    key: str = "cshmm",
) -> pd.DataFrame:
    """Test every gene for a difference between two branches, among cells of equal maturity.

    Maturity is measured by the genes that change alike on both branches. A gene that follows the
    same curve on both is therefore not called merely because one branch holds older cells. Each
    gene is tested on branches that were assigned without it, and with the fit's batches and
    covariates.

    Parameters
    ----------
    adata
        Fitted data.
    path, other
        The first path of each branch. A branch includes all paths below it. By default, `other` is
        all siblings of `path`.
    max_cells
        A branch with more cells is sampled for the tests.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per gene, most significant first. Differences are `path` minus `other`, in the units of
    the data, and positions are pseudotimes on the branch of `path`.

    - `gene`, and the `difference` between the means of the whole branches, whatever their maturity;
    - `p_value` and `q_value`: whether the curves differ anywhere at equal maturity;
    - `peak_difference`: their largest difference, `peak`: its position, and `onset`: the position
      at which it has reached a fifth of that;
    - `early_difference`, `early_p_value` and `early_q_value`: the least mature third of the cells;
    - `end_difference`, `end_p_value` and `end_q_value`: the last tenth of each branch, whatever its
      maturity.
    """
    trajectory = record.read_trajectory(adata, key)
    membership = select_branch_cells(trajectory, path, other)
    branches = [
        np.flatnonzero(side) for side in find_branch_paths(trajectory.parent, path, other).T
    ]
    table = compare_branches(_read_sample(adata, key, branches, max_cells), branches)
    first, second = summarise_groups(record.read_uncorrected_matrix(adata, key), membership)
    covariates, effects = _read_requested_effects(adata, key)
    imbalance = covariates[membership[:, 0]].mean(axis=0) - covariates[membership[:, 1]].mean(
        axis=0
    )
    table.insert(0, "difference", first.mean - second.mean - effects @ imbalance)
    return _sort_by_significance(_add_q_values(adata, table))


def get_gene_curves(
    adata: ad.AnnData, path: int, *, n_points: int = 100, max_cells: int = 5000, key: str = "cshmm"
) -> pd.DataFrame:
    """Fit the smooth curve of every gene on the route from the root to the end of a path.

    These are the curves that `route_genes` describes. The curve of a gene with no evidence of a
    change is flat.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The last path of the route.
    n_points
        The number of evenly spaced pseudotimes.
    max_cells
        A route with more cells is sampled.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per pseudotime and a column per gene, in the units of the data, at the average batch and
    covariates of the route's cells.
    """
    require_integer("n_points", n_points, 2)
    require_memory(32.0 * n_points * adata.n_vars, "The table of curves", "Lower n_points.")
    route = _find_valid_route(adata, key, path)
    _, curves = fit_route_curves(_read_sample(adata, key, [route], max_cells), route, n_points)
    return curves.set_axis(adata.var_names, axis=1).rename_axis(index="pseudotime")


def find_gene_modules(
    adata: ad.AnnData,
    path: int,
    *,
    n_modules: int | None = None,
    gene_sets: GeneSets | None = None,
    max_cells: int = 5000,
    key: str = "cshmm",
) -> pd.DataFrame:
    """Group the genes that vary on a route by the shape of their curves.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The last path of the route.
    n_modules
        The number of modules. By default it is the smallest number, up to 10, at which the genes of
        each module correlate with its mean curve by 0.9 on average.
    gene_sets
        Gene sets to test in each module, in any form that `enrich` takes.
    max_cells
        A route with more cells is sampled.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per gene with a `q_value` of at most 0.05 in `route_genes`, so there may be none: `gene`,
    its `module`, the `module_correlation` of its curve with the module's, and its `amplitude`,
    `onset`, `peak` and `q_value`. Modules are numbered from 0 in the order of their peaks. With
    `gene_sets`, each row also has its module's most enriched `gene_set`, and `gene_set_q_value`.
    """
    if n_modules is not None:
        require_integer("n_modules", n_modules)
    gene_sets = None if gene_sets is None else parse_gene_sets(gene_sets)
    route = _find_valid_route(adata, key, path)
    sample = _read_sample(adata, key, [route], max_cells)
    table, curves = fit_route_curves(sample, route, _CURVE_POINT_COUNT)
    table = _add_q_values(adata, table).sort_values(["p_value", "gene"])
    table = table[table["q_value"] <= SIGNIFICANCE_LEVEL]
    module, correlation = cluster_curves(curves[table.index].to_numpy().T, n_modules)
    table = table.assign(module=module, module_correlation=correlation)
    table = table[["gene", "module", "module_correlation", "amplitude", "onset", "peak", "q_value"]]
    if gene_sets is not None:
        best_sets = [
            _test_gene_sets(adata, table.index[module == number].to_numpy(), gene_sets).iloc[0]
            for number in np.unique(module)
        ]
        table["gene_set"] = [best_sets[number]["gene_set"] for number in module]
        table["gene_set_q_value"] = [best_sets[number]["q_value"] for number in module]
    return table.sort_values("module", kind="stable", ignore_index=True)


def rank_fate_genes(
    adata: ad.AnnData, path: int, *, max_cells: int = 5000, key: str = "cshmm"
) -> pd.DataFrame:
    """Rank the genes that predict a fate in the cells that have not yet reached its fork.

    Each such cell has a bias: how far its other genes have already moved towards the branch of
    `path`, and away from its siblings. A gene is tested for following that bias among cells of
    equal pseudotime, batch and covariates. A gene that responds only after the fork does not.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The fate. The last fork above it is used, with the cells of the path that ends there.
        Earlier paths are added until there are 100 cells.
    max_cells
        If more cells precede the fork, they are sampled.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per gene, from the highest `score` down: `gene`, `score` (a t-statistic, negative for a
    gene that predicts the other branches), `effect` (the change in expression for one standard
    deviation of bias), the partial `correlation` with the bias, `p_value` and `q_value`.
    """
    route = _find_valid_route(adata, key, path)
    trajectory = record.read_trajectory(adata, key)
    parent = trajectory.parent
    fork_indices = np.flatnonzero(count_children(parent)[route[:-1]] > 1)
    if not len(fork_indices):
        raise InputError(f"Expected a path below a fork; the route to path {path} has none.")
    ancestors, branch = route[: fork_indices[-1] + 1], int(route[fork_indices[-1] + 1])
    cell_counts = trajectory.sizes[ancestors[::-1]].cumsum()
    trunk = ancestors[-1 - np.searchsorted(cell_counts, _MIN_TRUNK_CELLS) :]
    sample = _read_sample(adata, key, [trunk], max_cells)
    table = correlate_with_fate_bias(sample, trunk, branch, find_siblings(parent, branch))
    table = _add_q_values(adata, table)
    table = table.sort_values("gene")
    return table.iloc[np.argsort(-table["score"].fillna(0), kind="stable")].reset_index(drop=True)


def enrich(adata: ad.AnnData, genes: Collection[str], gene_sets: GeneSets) -> pd.DataFrame:
    """Test gene sets for over-representation among some genes, against all measured genes.

    Parameters
    ----------
    adata
        The data, whose `var_names` are the background.
    genes
        Names, such as the top of the `gene` column of `route_genes` or `branch_genes`,
        or the genes of one module.
    gene_sets
        A GMT file, a mapping from each set's name to its genes, or a table as decoupler gives.

    Returns
    -------
    A row per set, by p-value: `gene_set`, `overlap`, `set_size`, `fold_enrichment`, `p_value`,
    `q_value` and the shared `genes`.
    """
    columns = np.flatnonzero(build_gene_mask(adata, genes))
    return _test_gene_sets(adata, columns, parse_gene_sets(gene_sets))


def _test_gene_sets(
    adata: ad.AnnData, columns: Int[np.ndarray, " genes"], gene_sets: dict[str, list[str]]
) -> pd.DataFrame:
    names = select_matching_names(adata, chain(*gene_sets.values()))
    return compute_enrichment(names[columns], names, gene_sets)


def _find_valid_route(adata: ad.AnnData, key: str, path: int) -> Int[np.ndarray, " route"]:
    parent = record.read_record(adata, key).parent
    record.require_path(path, parent)
    return find_route(parent, path)


def _read_sample(
    adata: ad.AnnData, key: str, path_groups: list[np.ndarray], max_cells: int
) -> CellSample:
    """Read up to `max_cells` of each group of paths, and of the paths that adjoin them.

    Cells of adjoining paths may belong to a group once the tested genes are left out.
    """
    require_integer("max_cells", max_cells, 10)
    fitted, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    parent, tested = trajectory.parent, np.concatenate(path_groups)
    adjoins = np.isin(parent, [*tested, *parent[tested]]) | np.isin(
        range(len(parent)), parent[tested]
    )
    groups = [*path_groups, np.setdiff1d(np.flatnonzero(adjoins), tested)]
    cells = np.concatenate([sample_cells(adata, trajectory, paths, max_cells) for paths in groups])
    for paths in path_groups:
        select_cells(trajectory, paths)  # Raises if there are too few.
    cells = cells[np.argsort(compute_sampling_keys(adata, 0)[cells], kind="stable")]

    matrix = record.read_uncorrected_matrix(adata, key)
    byte_count = 24.0 * len(cells) * count_entries_per_row(matrix)
    require_memory(byte_count, f"A sample of {len(cells)} cells", "Lower max_cells.")
    expression = take_rows(matrix, cells).T
    covariates, effects = record.read_effects(adata, key)
    columns = record.find_gene_columns(fitted, adata.var_names)
    by_name = np.argsort(fitted.genes.astype(str))
    order = by_name[columns[by_name] >= 0]
    sample = CellSample(
        expression.tocsr() if sparse.issparse(expression) else np.ascontiguousarray(expression),
        covariates[cells],
        effects,
        fitted.normalisation.base,
        trajectory.select_cells(cells),
        folds=[],
    )
    return sample.add_folds(columns[order], fitted.sigma[order], fitted.config.hold_labels)


def _read_requested_effects(adata: ad.AnnData, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the covariates and their effects, with no effect for depth, which is only in the tests.

    Subtracting it would break the ties among a gene's zeros, and rank them by depth.
    """
    covariates, effects = record.read_effects(adata, key)
    return covariates, effects * (record.read_record(adata, key).covariates.index != DEPTH)


def _add_q_values(adata: ad.AnnData, table: pd.DataFrame) -> pd.DataFrame:
    """Name the genes, and insert a q-value after each p-value."""
    for column in table.columns[table.columns.str.endswith("p_value")]:
        name = column.replace("p_value", "q_value")
        table.insert(table.columns.get_loc(column) + 1, name, compute_q_values(table[column]))
    table.insert(0, "gene", adata.var_names)
    return table


def _sort_by_significance(table: pd.DataFrame) -> pd.DataFrame:
    order = {"p_value": True, "statistic": False, "gene": True}  # p-values can underflow to 0.
    table = table.sort_values(list(order), ascending=list(order.values()), ignore_index=True)
    return table.drop(columns="statistic")
