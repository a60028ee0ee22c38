"""Data sets and scores for the benchmarks of CSHMM-TF."""

import logging

import numpy as np
from measuring import get_data_path
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm

logging.getLogger("cshmm_jax").setLevel(logging.ERROR)
TWELVE_PATHS = [-1, 0, 0, 0, 1, 1, 2, 2, 3, 3, 7, 7]
TWENTY_PATHS = [-1, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 6, 6, 9, 9, 10, 10]


def read_collectri():
    return cshmm.read_targets(get_data_path("regulators/collectri_human.tsv.gz"))


def shuffle_targets(targets, seed):
    """Permute the target column: every TF and every gene keeps its number of edges."""
    return targets.assign(target=np.random.default_rng(seed).permutation(targets["target"]))


def relabel_targets(targets, seed):
    """Permute the genes' names: the table keeps its overlaps, but means nothing."""
    genes = targets["target"].unique()
    names = dict(zip(genes, np.random.default_rng(seed).permutation(genes), strict=True))
    return targets.assign(target=targets["target"].map(names))


def compute_ari(labels, groups):
    """The adjusted Rand index, over the labelled cells."""
    labels, groups = np.asarray(labels).astype(str), np.asarray(groups)
    return adjusted_rand_score(labels[labels != "NA"], groups[labels != "NA"])


def format_topology(parent, node=-1):
    """Format a tree as text that does not depend on the indices of its paths."""
    children = np.flatnonzero(np.asarray(parent) == node)
    return "(" + "".join(sorted(format_topology(parent, child) for child in children)) + ")"


def score_against_truth(adata):
    obs, fit = adata.obs, adata.uns["cshmm"]
    true_path = obs["true_path"].astype(int).groupby(obs["cshmm_path"], observed=True)
    matching_path = true_path.agg(lambda paths: paths.mode()[0])
    assigned, planted = (
        fit["tfs"].assign(path=fit["tfs"]["path"].map(matching_path)),
        adata.uns["true_tfs"],
    )
    matches = assigned.merge(planted, on=["path", "tf"], suffixes=("", "_true"))
    matches = matches.drop_duplicates(["path", "tf"])
    return {
        "right tree": format_topology(fit["parent"]) == format_topology(adata.uns["true_parent"]),
        "ARI": compute_ari(obs["true_path"], obs["cshmm_path"]),
        "pseudotime": spearmanr(obs["true_pseudotime"], obs["cshmm_pseudotime"]).statistic,
        "precision": len(matches) / max(1, len(assigned)),
        "recall": len(matches) / len(planted),
        "onset error": (matches["onset"] - matches["onset_true"]).abs().mean(),
        "coverage": matches["onset_true"]
        .between(matches["onset_low"], matches["onset_high"])
        .mean(),
    }
