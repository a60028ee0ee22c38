"""Compare a fit with annotations of its cells: their conditions, and their known stages."""

import logging
from collections.abc import Hashable, Iterator, Sequence

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from _storm_common.annotations import get_obs_column
from _storm_common.errors import InputError, format_values
from _storm_common.forests import build_ancestor_matrix, compute_reachability
from _storm_common.matrices import Matrix
from _storm_common.ordering import read_order_ranks
from _storm_common.statistics import compute_q_values
from cshmm_jax.analysis.contrasts import Samples, compute_progress, estimate_contrast
from cshmm_jax.analysis.statistics import compute_concordance
from cshmm_jax.io.cell_columns import read_complete_column, read_complete_labels
from cshmm_jax.model.tree import find_leaves
from cshmm_jax.tools import record
from cshmm_jax.tools.inputs import read_time_groups

logger = logging.getLogger(__name__)
_COLUMNS = ["test", "group", "reference", "path", "gene", "difference", "p_value", "q_value"]


def compare(
    adata: ad.AnnData,
    groupby: str,
    *,
    replicate: str | None = None,
    reference: Hashable | None = None,
    key: str = "cshmm",
) -> pd.DataFrame:
    """Test whether conditions differ in their fates, their progress and their genes along the tree.

    Parameters
    ----------
    adata
        Data of all conditions, fitted together.
    groupby
        The `obs` column of conditions.
    replicate
        The `obs` column of biological replicates. Those with one name in both conditions are
        paired. Without it, cells count as independent, and p-values say only that these samples
        differ.
    reference
        The condition that the others are compared with; by default the first.
    key
        The fit's `key_added`.

    Returns
    -------
    A row per test, with `group` minus `reference` in `difference`, its `p_value`, and a `q_value`
    among the tests of one kind. The kind is in `test`:

    - "fate": the probability of ending on the leaf `path`, at equal sampling times;
    - "progress": the completed fraction of the route to the cell's fate, at equal sampling times;
    - "gene": the expression of `gene` on `path`, at equal positions along it.
    """
    groups, reference = read_conditions(adata, groupby, replicate, reference)
    replicates = (
        None
        if replicate is None
        else read_complete_labels(adata, replicate, "replicate").codes.astype(int)
    )
    tables = []
    for group in groups.categories.drop(reference):
        samples = Samples(np.asarray(groups == group), replicates)
        included = np.asarray(groups.isin([group, reference]))
        table = pd.concat(_run_tests(adata, key, samples, included)).dropna(subset="p_value")
        if table.empty:
            raise InputError(
                f"Expected {group!r} and {reference!r} to share a sampling time or a path, with "
                "enough cells and replicates there to compare them."
            )
        tables.append(table.assign(group=group, reference=reference))
    if replicate is None:
        logger.warning("With no replicate=, p-values compare these samples, not the conditions.")
    table = pd.concat(tables, ignore_index=True)
    table["q_value"] = table.groupby("test")["p_value"].transform(compute_q_values)
    table["test_order"] = pd.factorize(table["test"])[0]
    table["path"] = table["path"].astype("Int64")
    return table.sort_values(["test_order", "p_value"], ignore_index=True)[_COLUMNS]


def ordering_accuracy(
    adata: ad.AnnData,
    stage: str,
    *,
    edges: Sequence[tuple[Hashable, Hashable]] | None = None,
    key: str = "cshmm",
) -> float:
    """Of the cell pairs whose stages are ordered, find the fraction that pseudotime orders alike.

    Parameters
    ----------
    adata
        Data with `obs[f"{key}_pseudotime"]`.
    stage
        The `obs` column of known stages. Sampling time is a fair test only of a fit with
        `use_time=False`.
    edges
        A lineage, as pairs of a stage and one that follows it. By default the stages are read as
        times, which orders them all.
    key
        The fit's `key_added`.

    Returns
    -------
    1 for a perfect order, and about 0.5 for a random one.
    """
    column = get_obs_column(adata, f"{key}_pseudotime", "key + '_pseudotime'")
    pseudotime = column.to_numpy(dtype=float)
    if edges is None:
        group = read_order_ranks(adata, stage, "stage")
        return compute_concordance(pseudotime, group, ~np.tri(group.max() + 1, dtype=bool))
    labels = get_obs_column(adata, stage, "stage").astype(str)
    codes, stages = pd.factorize(pd.Index(np.array(edges, dtype=str).ravel()))
    is_edge = np.zeros((len(stages), len(stages)), dtype=bool)
    is_edge[codes[::2], codes[1::2]] = True
    precedes = is_edge @ compute_reachability(is_edge)
    if precedes.diagonal().any():
        raise InputError(
            f"Expected edges with no cycle; {format_values(stages[precedes.diagonal()])} form one."
        )
    group = stages.get_indexer(labels)
    return compute_concordance(pseudotime[group >= 0], group[group >= 0], precedes)


def read_conditions(
    adata: ad.AnnData, groupby: str, replicate: str | None, reference: Hashable | None
) -> tuple[pd.Categorical, str]:
    """Read each cell's condition, and the reference condition, as text. No fit is required."""
    groups = read_complete_labels(adata, groupby, "groupby").rename_categories(str)
    max_group_count = adata.n_obs // 10
    if not 2 <= len(groups.categories) <= max_group_count:
        raise InputError(
            f"Expected 2 to {max_group_count} conditions in obs[{groupby!r}]; "
            f"got {format_values(groups.categories)}."
        )
    reference = groups.categories[0] if reference is None else str(reference)
    if reference not in groups.categories:
        raise InputError(
            f"Expected reference to be one of {format_values(groups.categories)}; "
            f"got {reference!r}."
        )
    if replicate is not None:
        replicates = pd.Series(read_complete_labels(adata, replicate, "replicate"))
        counts = replicates.groupby(np.asarray(groups)).nunique()
        if (counts < 2).any():
            raise InputError(
                f"Expected two replicates or more in each condition; obs[{replicate!r}] has one "
                f"in {format_values(counts.index[counts < 2])}."
            )
    return groups, reference


def _run_tests(
    adata: ad.AnnData, key: str, samples: Samples, included: Bool[np.ndarray, " cells"]
) -> Iterator[pd.DataFrame]:
    trajectory, fates = record.read_trajectory(adata, key), record.read_fates(adata, key)
    config, leaves = record.read_record(adata, key).config, find_leaves(trajectory.parent)
    batch = _read_shared_batches(adata, config.batch, samples, included)

    def run_test(test: str, values: Matrix, stratum: np.ndarray, cells: np.ndarray) -> pd.DataFrame:
        stratum = stratum * (batch.max() + 1) + batch
        difference, p_value = estimate_contrast(values, samples, stratum, included & cells)
        return pd.DataFrame({"test": test, "difference": difference, "p_value": p_value})

    time = read_time_groups(adata, config)
    if len(leaves) > 1:
        is_trunk = build_ancestor_matrix(trajectory.parent)[leaves].all(axis=0)
        yield run_test("fate", fates, time, ~is_trunk[trajectory.path]).assign(path=leaves)
    yield run_test("progress", compute_progress(trajectory, fates)[:, None], time, included)
    # If the batches are the replicates, corrected values have lost the conditions' difference.
    matrix, segments = record.read_uncorrected_matrix(adata, key), trajectory.assign_segments()
    for path, cells in enumerate(trajectory.membership.T):
        yield run_test("gene", matrix, segments, cells).assign(path=path, gene=adata.var_names)


def _read_shared_batches(
    adata: ad.AnnData, column: str, samples: Samples, included: Bool[np.ndarray, " cells"]
) -> Int[np.ndarray, " cells"]:
    """Number the batches that hold both conditions from 1. All other batches are 0."""
    if not column:
        return np.zeros(adata.n_obs, dtype=int)
    batch = pd.factorize(read_complete_column(adata, column, "the fit's batch"))[0] + 1
    shared = np.intersect1d(batch[included & samples.treated], batch[included & ~samples.treated])
    return np.where(np.isin(batch, shared), batch, 0)
