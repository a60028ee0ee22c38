"""The real data sets whose lineages are known, and the lineage score of a tree on one."""

import json
from itertools import pairwise, permutations

import numpy as np
from measuring import get_data_path
from scipy import sparse
from scipy.stats import mannwhitneyu

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix, compute_reachability
from cshmm_jax.model.tree import find_leaves

MIN_LABEL_CELLS = 8
# Each data set's file, and the minimum and maximum number of fates that the literature allows.
COURSES = {
    "lung": ("timecourse/lung_treutlein2014", 2, 4),
    "neuron": ("timecourse/neuron_treutlein2016", 2, 2),
    "embryo": ("timecourse/embryo_guo2010_qpcr", 3, 3),
    "worm": ("timecourse/worm_neurons_packer2019", 5, 6),
    "myoblast": ("timecourse/myoblast_trapnell2014", 2, 2),
    "blood": ("timecourse/blood_weinreb2020", 5, 8),
    "cardiac": ("timecourse/cardiac_bargaje2017_qpcr", 2, 2),
    "endoderm": ("timecourse/endoderm_chu2016", 1, 1),
    "ectoderm": ("timecourse/ectoderm_semrau2017", 2, 2),
    "olfactory": ("timecourse/olfactory_fletcher2017", 3, 3),
    "T cells": ("labeling/noteseq_tcell_oneshot", 1, 1),
}
SNAPSHOTS = {
    "pancreas": ("timecourse/pancreas_bastidas2019", 2, 5),
    "myeloid": ("timecourse/myeloid_paul2015", 3, 5),
}
MYELOID_MARKERS = [["Irf8", "Csf1r"], ["Elane", "Cebpe"], ["Klf1", "Car1"]]


def read_course(name):
    """Return log expression with `root`, `label` and any `time`, and the edges between labels."""
    adata = cshmm.read(get_data_path(f"{(COURSES | SNAPSHOTS)[name][0]}.h5ad"))
    if name == "T cells":
        counts = sparse.csr_matrix(adata.layers["total"], dtype=np.float32)
        totals = np.ravel(counts.sum(axis=1))
        adata.X = (sparse.diags(np.median(totals) / totals) @ counts).log1p()
        adata.obs["time"] = adata.obs["stim_time_h"]
        adata.obs["label"] = adata.obs["time"].astype(str)
        edges = list(pairwise(np.unique(adata.obs["time"]).astype(str)))
    else:
        edges = json.loads(adata.uns["lineage_edges"])
    if name in COURSES:
        adata.obs["root"] = adata.obs["time"] == adata.obs["time"].min()
    if name == "myeloid":  # Markers may be missing from a selection of genes, so keep their scores.
        markers = (adata[:, genes].to_df() for genes in MYELOID_MARKERS)
        adata.obsm["markers"] = np.column_stack([(x / x.std()).sum(axis=1) for x in markers])
    return adata, edges


def has_known_fates(name, parent):
    _, min_fates, max_fates = (COURSES | SNAPSHOTS)[name]
    return min_fates <= len(find_leaves(np.asarray(parent))) <= max_fates


def has_known_tree(name, adata, parent, path):
    """Check the number of fates of a course, or the established facts of a snapshot.

    In the pancreas, 90% of the Ngn3-high cells precede the fork of alpha and beta cells. In the
    myeloid data, the top 5% of cells by each type's markers are mostly on a leaf of that type.
    """
    if name == "pancreas":
        label, ancestors = adata.obs["label"].to_numpy(), build_ancestor_matrix(parent)
        alpha, beta = (np.bincount(path[label == fate]).argmax() for fate in ("Alpha", "Beta"))
        is_shared = ancestors[alpha] & ancestors[beta]
        is_before = is_shared[path[label == "Ngn3 high EP"]]
        return bool(is_before.mean() > 0.9 and not is_shared[[alpha, beta]].any())
    if name == "myeloid":
        is_top = adata.obsm["markers"] > np.quantile(adata.obsm["markers"], 0.95, axis=0)
        modes = {np.bincount(path[cells]).argmax() for cells in is_top.T}
        return len(modes) == len(MYELOID_MARKERS) and modes <= set(find_leaves(parent))
    return has_known_fates(name, parent)


def score_fit(name, adata, edges):
    obs, parent = adata.obs, adata.uns["cshmm"]["parent"]
    path = obs["cshmm_path"].to_numpy(dtype=int)
    return {
        "score": compute_lineage_score(obs["label"], edges, parent, path, obs["cshmm_t"]),
        "fates": len(find_leaves(parent)),
        "correct": has_known_tree(name, adata, parent, path),
        "roots": np.sum(parent < 0),
    }


def compute_lineage_score(labels, edges, parent, path, t):
    """Score how a tree orders labels that descend from each other, and separates the others.

    A cell precedes another if its path is an ancestor, or is the same and its t is smaller.
    Shares of cell pairs are averaged over each kind of label pair, and then over the two kinds.
    """
    labels, path, t = np.asarray(labels, dtype=str), np.asarray(path, dtype=int), np.asarray(t)
    names = np.unique(edges)
    adjacency = np.zeros((len(names), len(names)), dtype=bool)
    adjacency[tuple(np.searchsorted(names, np.array(edges)).T)] = True
    leads_to, ancestors = compute_reachability(adjacency), build_ancestor_matrix(np.asarray(parent))
    precedes, is_separate = ancestors.T & ~ancestors, ~(ancestors | ancestors.T)

    masks = {index: labels == name for index, name in enumerate(names)}
    masks = {index: mask for index, mask in masks.items() if mask.sum() >= MIN_LABEL_CELLS}
    shares = {
        index: np.bincount(path[mask], minlength=len(parent)) / mask.sum()
        for index, mask in masks.items()
    }
    ordered, separated = [], []
    for first, second in permutations(masks, 2):
        if leads_to[first, second]:
            n_ordered_within_paths = sum(
                mannwhitneyu(t[masks[second] & on_path], t[masks[first] & on_path]).statistic
                for on_path in path == np.flatnonzero(shares[first] * shares[second])[:, None]
            )
            n_pairs = masks[first].sum() * masks[second].sum()
            ordered.append(
                shares[first] @ precedes @ shares[second] + n_ordered_within_paths / n_pairs
            )
        elif not leads_to[second, first]:
            separated.append(shares[first] @ is_separate @ shares[second])
    return float(np.mean([np.mean(kind) for kind in (ordered, separated) if kind]))
