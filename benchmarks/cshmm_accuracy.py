"""CSHMM-TF against simulated truth: trees, pseudotime, TFs, onsets, and repair of a bad start."""

import argparse

import numpy as np
import pandas as pd
from cshmm_scoring import TWELVE_PATHS, TWENTY_PATHS, compute_ari, score_against_truth
from measuring import print_table

import cshmm_jax as cshmm
from cshmm_jax.model.tree import find_leaves

SCENARIOS = {
    "3 in a line": {"parent": [-1, 0, 1], "n_cells": 1000},
    "5 in a line": {"parent": [-1, 0, 1, 2, 3], "n_cells": 1500},
    "one fork": {"parent": [-1, 0, 0], "n_cells": 1000},
    "three-way split": {"parent": [-1, 0, 1, 1, 1], "n_cells": 1500},
    "branch of 2%": {"parent": [-1, 0, 0, 1, 1], "share": [1, 1, 1, 1, 0.08]},
    "12 paths": {"parent": TWELVE_PATHS},
    "20 paths": {"parent": TWENTY_PATHS},
    "300 cells": {"n_cells": 300},
    "20% dropouts": {"dropout": 0.2},
    "2,000 UMIs": {"depth": 2000},
    "UMIs, own pace": {"depth": 2000, "lag": 1.0},
    "UMIs, gaps": {"depth": 2000, "gap": 0.6},
    "UMIs, stress": {"depth": 2000, "stress": 1.5},
    "UMIs, cell cycle": {"depth": 2000, "cell_cycle": 2.0},
}


def score_simulation(seed, start=None, **scenario):
    adata, targets = cshmm.datasets.simulate(seed=seed, **scenario)
    cshmm.tl.fit(adata, targets=targets, init=start and start(adata))
    fates = (
        len(find_leaves(parent))
        for parent in (adata.uns["cshmm"]["parent"], adata.uns["true_parent"])
    )
    return {"correct fates": len(set(fates)) == 1} | score_against_truth(adata)


def build_wrong_tree(adata):
    """The sibling paths 5 and 6 are merged, and path 4 is a child of 2 instead of 1."""
    return cshmm.Tree([-1, 0, 0, 1, 2, 2], np.minimum(adata.obs["true_path"].astype(int), 5))


def measure_stability(seed):
    """Compare fits with another seed or fewer genes with the default one."""
    adata, _ = cshmm.datasets.simulate(seed=seed)
    cshmm.tl.fit(adata)
    variants = {
        "seed=1": {"seed": 1},
        "n_genes=1000": {"n_genes": 1000},
        "n_genes=500": {"n_genes": 500},
    }
    for name, options in variants.items():
        cshmm.tl.fit(adata, key_added="other", **options)
        ari = compute_ari(adata.obs["cshmm_path"], adata.obs["other_path"])
        yield {"fit": name, "paths": len(adata.uns["other"]["parent"]), "ARI with default": ari}


def average_rows(rows):
    return pd.DataFrame(rows).astype(float).mean().to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=300)
    first_seed = parser.parse_args().first_seed
    rows = [{"seed": seed} | score_simulation(seed) for seed in range(first_seed, first_seed + 6)]
    print_table("3,000 cells, 2,000 genes, 7 paths", [*rows, average_rows(rows) | {"seed": "mean"}])
    seeds = range(first_seed, first_seed + 3)
    print_table(
        "From a wrong initial tree",
        [{"seed": seed} | score_simulation(seed, build_wrong_tree) for seed in seeds],
    )
    print_table("Other settings", list(measure_stability(first_seed)))
    print_table(
        "Other simulations, mean of 3 seeds",
        [
            {"simulation": name}
            | average_rows([score_simulation(seed, **scenario) for seed in seeds])
            for name, scenario in SCENARIOS.items()
        ],
    )
