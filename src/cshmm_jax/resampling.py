"""Refit on a resample of the cells, and check which results recur."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from cshmm_jax.config import Config
from cshmm_jax.fit import Dataset, find_sample_tree, fit_dataset, sample_rows
from cshmm_jax.model.tree import Trajectory
from cshmm_jax.regulators.assignment import AssignmentRules
from cshmm_jax.structure.consensus import find_recurring_branches
from cshmm_jax.structure.search import SAMPLE_SIZE, find_earliest_cells

_MIN_JACCARD_INDEX = 0.5
_REFIT_ITERATIONS = 2  # Cells start on their fitted paths. More do not change the mean support.


class Recurrence(NamedTuple):
    """The paths and branches of the original that recur in one refit, and each path's TFs."""

    path: Bool[np.ndarray, " paths"]
    branch: Bool[np.ndarray, " paths"]
    tfs: list[set[str]]


def refit_resample(
    dataset: Dataset,
    rules: AssignmentRules | None,
    config: Config,
    original: Trajectory,
    rng: np.random.Generator,
    max_cells: int | np.integer,
) -> Recurrence:
    """Search for the tree in one bootstrap sample, and assign TFs to the `original` tree in it."""
    n_cells, key_order = len(dataset.sampling_key), np.argsort(dataset.sampling_key)
    # A cell drawn twice is used once: among thousands of genes, two copies look like a cluster.
    drawn = np.unique(key_order[rng.integers(n_cells, size=n_cells)])
    # Like the old keys, the new ones follow the cells' names and not their order.
    sampling_key = rng.integers(2**63, size=n_cells, dtype=np.uint64)[key_order.argsort()]
    if not (dataset.root.any() or dataset.stage.any()):
        dataset = dataset._replace(root=find_earliest_cells(original.pseudotime))

    def select_sample(size: int) -> tuple[Dataset, Trajectory]:
        rows = drawn[sample_rows(sampling_key[drawn], dataset.strata[drawn], size)]
        return dataset.select_cells(rows), original.select_cells(rows)

    sample, reference = select_sample(min(int(max_cells), SAMPLE_SIZE))
    search = find_sample_tree(sample, config, None)[0]
    overlap = _compute_jaccard_indices(reference.membership, search.trajectory.membership)
    best_match = overlap.argmax(axis=1)
    same_parent = (
        np.append(best_match, -1)[reference.parent] == search.trajectory.parent[best_match]
    )
    return Recurrence(
        path=search.is_ordered & (overlap.max(axis=1) > _MIN_JACCARD_INDEX) & same_parent,
        branch=search.is_ordered & find_recurring_branches(reference, search.trajectory),
        tfs=[] if rules is None else _refit_tfs(*select_sample(int(max_cells)), rules, config),
    )


def _refit_tfs(
    sample: Dataset, tree: Trajectory, rules: AssignmentRules, config: Config
) -> list[set[str]]:
    """Refit on the original tree, since a new one would have other paths."""
    config = config._replace(search=False, max_iterations=_REFIT_ITERATIONS)
    sample = sample.drop_covariates()._replace(terminal=np.full(len(tree.path), -1))
    table = fit_dataset(sample, config, rules, tree).state.regulation.tfs
    names = table["tf"] + ", " + table["same_targets"]
    paths = range(len(tree.parent))
    return [set(", ".join(names[table["path"] == path]).split(", ")) for path in paths]


def _compute_jaccard_indices(
    first: Bool[np.ndarray, "cells sets"], second: Bool[np.ndarray, "cells other_sets"]
) -> Float[np.ndarray, "sets other_sets"]:
    intersection = first.T.astype(float) @ second
    return intersection / (first.sum(axis=0)[:, None] + second.sum(axis=0) - intersection).clip(1)
