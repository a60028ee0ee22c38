"""Default trees on real data, with times and with a root alone, and the support of their branches.

STORM_JAX_DATA names the directory of real data.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from cshmm_courses import COURSES, SNAPSHOTS, read_course, score_fit
from measuring import print_table

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.tree import find_leaves
from cshmm_jax.tools.record import read_trajectory

N_VARIABLE_GENES = 2000


def fit_and_score(name, adata, edges, **options):
    cshmm.tl.fit(adata, **options)
    extra = {
        "verdict": adata.uns["cshmm"]["verdict"],
        "confident": np.mean(adata.obs["cshmm_confidence"] > 0.9),
    }
    return {"data": name} | score_fit(name, adata, edges) | extra


def benchmark_courses(seed):
    rows = {"With times": [], "With root= alone": []}
    for name in COURSES:
        adata, edges = read_course(name)
        rows["With times"].append(fit_and_score(name, adata, edges, seed=seed))
        rows["With root= alone"].append(
            fit_and_score(name, adata, edges, time=None, root="root", seed=seed)
        )
    for title, table in rows.items():
        print_table(f"{title}: mean score {pd.DataFrame(table)['score'].mean():.3f}", table)


def select_variable_genes(adata):
    """Select genes by dispersion within bins of their mean, as scanpy does by default."""
    normalized = np.expm1(adata.to_df())
    mean = normalized.mean().clip(1e-12)
    dispersion = np.log((normalized.var() / mean).replace(0, np.nan))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), 20), observed=True)
    z_score = (dispersion - bins.transform("mean")) / bins.transform("std")
    return adata[:, adata.var_names.isin(z_score.nlargest(N_VARIABLE_GENES).index)].copy()


def benchmark_snapshots(seed):
    rows = []
    for name in SNAPSHOTS:
        adata, edges = read_course(name)
        for data in (adata, select_variable_genes(adata)):
            for offset in range(5):
                options = {"time": None, "root": "root", "seed": seed + offset}
                rows.append(fit_and_score(name, data, edges, **options) | {"genes": data.n_vars})
    print_table("Snapshots, five seeds each", rows)


def find_known_fates(label, edges):
    children = [child for parent, child in edges if parent == label]
    fates = frozenset().union(*(find_known_fates(child, edges) for child in children))
    return fates or frozenset([label])


def classify_branches(adata, edges):
    """Yield each branch after a fork, with its support and whether the known lineage has it.

    A leaf is true if the commonest label at its end leads to one fate, and no other leaf has more
    of that fate. An inner branch is true if some label leads to just the fates of its true leaves.
    """
    tree, labels = read_trajectory(adata, "cshmm"), adata.obs["label"].astype(str)
    leaves, leaf_fates = find_leaves(tree.parent), {}
    tips = {leaf: labels[(tree.path == leaf) & (tree.t >= 0.5)].value_counts() for leaf in leaves}
    for leaf in sorted((x for x in leaves if len(tips[x])), key=lambda x: -tips[x].max()):
        fates = find_known_fates(tips[leaf].idxmax(), edges)
        if len(fates) == 1 and fates not in leaf_fates.values():
            leaf_fates[leaf] = fates
    recovered = frozenset().union(*leaf_fates.values())
    clades = {find_known_fates(label, edges) & recovered for label in labels.unique()}
    for path in np.flatnonzero(np.bincount(tree.parent + 1)[tree.parent + 1] > 1):
        descendants = leaves[build_ancestor_matrix(tree.parent)[leaves, path]]
        clade = frozenset().union(*(leaf_fates.get(leaf, ()) for leaf in descendants))
        yield {
            "kind": "fate" if len(descendants) == 1 else "inner",
            "true": bool(clade) and clade in clades,
            "support": adata.uns["cshmm"]["support"]["branch_support"][path],
        }


def benchmark_support(seed):
    rows = []
    for name in COURSES:
        adata, edges = read_course(name)
        cshmm.tl.fit(adata, seed=seed)
        cshmm.tl.bootstrap(adata, n_resamples=10, seed=seed)
        rows.extend(classify_branches(adata, edges))
    table = pd.DataFrame(rows)
    counts = pd.crosstab([table["kind"], table["support"] >= 0.8], table["true"])
    print_table("True and false branches, by support of 80% or more", counts.reset_index())


if __name__ == "__main__":
    parts = {
        "courses": benchmark_courses,
        "snapshots": benchmark_snapshots,
        "support": benchmark_support,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("cshmm_jax").setLevel(logging.ERROR)
    for part in [arguments.only] if arguments.only else parts:
        parts[part](arguments.seed)
