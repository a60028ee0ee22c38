"""Default fits of simulated UMI data that are not one clear tree, and their confidence."""

import argparse
import logging

import cshmm_snapshots as snapshots
import numpy as np
import pandas as pd
from measuring import print_table

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.tree import find_leaves

ROOT_ONLY = {"time": None, "root": "root"}
# Each scenario's simulator, its options, those of the fit, and the number of seeds.
SCENARIOS = {
    "noise, falling depth": (snapshots.simulate_noise, {}, {}, 20),
    "two trees": (snapshots.simulate_two_trees, {}, {}, 10),
    "two trees, root=": (snapshots.simulate_two_trees, {}, ROOT_ONLY, 10),
    "cycle": (snapshots.simulate_cycle, {}, ROOT_ONLY, 5),
    "continuum": (snapshots.simulate_continuum, {}, ROOT_ONLY, 5),
    **{
        f"progenitor, {retained:.0%} retained": (
            snapshots.simulate_transient_progenitor,
            {"retained": retained},
            ROOT_ONLY,
            5,
        )
        for retained in (0.7, 0.4, 0)
    },
}
FORK_STRENGTHS = (0.6, 0.75, 0.9, 1.05)


def describe_fit(simulate, seed, options, fit_options):
    adata = simulate(seed, **options)
    cshmm.tl.fit(adata, **fit_options)
    parent, verdict = adata.uns["cshmm"]["parent"], adata.uns["cshmm"]["verdict"]
    return f"{verdict}, roots: {np.sum(parent < 0)}, fates: {len(find_leaves(parent))}"


def find_correct_cells(adata):
    """Mark the cells whose path is, or is part of, the branch of their true label.

    Each stretch between forks is matched to the label that most of its cells have.
    """
    parent, path = adata.uns["cshmm"]["parent"], adata.obs["cshmm_path"].to_numpy(dtype=int)
    clades = build_ancestor_matrix(parent)[find_leaves(parent)].T
    stretch = np.unique(clades, axis=0, return_inverse=True)[1].ravel()[path]
    label = adata.obs["label"].astype(str)
    if len(clades.T) == 1:  # A line can hold the stem cells and one of the fates.
        return label.isin(["stem", label[label != "stem"].mode()[0]])
    return label == label.groupby(stretch).transform(lambda labels: labels.mode()[0])


def measure_confidence(strength, seeds):
    tables, n_forks = [], 0
    for seed in seeds:
        adata = snapshots.simulate_fork(seed, strength=strength)
        cshmm.tl.fit(adata, **ROOT_ONLY)
        n_forks += adata.obsm["cshmm_fates"].shape[1] == 2
        is_confident = adata.obs["cshmm_confidence"] > 0.9
        tables.append(
            pd.DataFrame({"correct": find_correct_cells(adata), "confident": is_confident})
        )
    cells = pd.concat(tables)
    return {
        "strength": strength,
        "forks found": n_forks,
        "confident": cells["confident"].mean(),
        "correct if confident": cells["correct"][cells["confident"]].mean(),
        "correct otherwise": cells["correct"][~cells["confident"]].mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["verdicts", "confidence"])
    parser.add_argument("--first-seed", type=int, default=500)
    arguments = parser.parse_args()
    first = arguments.first_seed
    logging.getLogger("cshmm_jax").setLevel(logging.ERROR)
    if arguments.only != "confidence":
        for name, (simulate, options, fit_options, n_seeds) in SCENARIOS.items():
            seeds = range(first, first + n_seeds)
            outcomes = [describe_fit(simulate, seed, options, fit_options) for seed in seeds]
            print_table(name, pd.Series(outcomes, name="outcome").value_counts().reset_index())
    if arguments.only != "verdicts":
        rows = [
            measure_confidence(strength, range(first, first + 4)) for strength in FORK_STRENGTHS
        ]
        print_table("Weak forks, 4 seeds each", rows)
