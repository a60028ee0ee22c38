"""The TFs of real time courses, against established regulators, decoupler and permuted tables.

STORM_JAX_DATA names the directory of real data. The regulators are in cshmm_regulators.toml.
"""

import argparse
import itertools
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from cshmm_courses import read_course
from cshmm_scoring import read_collectri, relabel_targets, shuffle_targets
from measuring import BENCHMARK_DIRECTORY, get_data_path, measure_process, print_table

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix
from _storm_common.symbols import normalize_symbols
from cshmm_jax import fit
from cshmm_jax.model.genes import GeneSummary
from cshmm_jax.model.tree import find_route
from cshmm_jax.regulators import expression
from cshmm_jax.regulators.assignment import add_expression_evidence
from cshmm_jax.tools.selection import find_branch_paths, find_siblings

ESTABLISHED = tomllib.loads((BENCHMARK_DIRECTORY / "cshmm_regulators.toml").read_text())
MIN_FATE_FRACTION = 0.15  # Of a fate's cells, for a path to count as that fate's.
LIST_LENGTH = 20
# The size of the systematic error of expression, and its degrees of freedom.
ERROR_MODELS = list(itertools.product([0.1, 0.15, 0.25], [4, 8, 30]))
PANCREAS_PAIRS = [
    *itertools.product(["NEUROG3"], ["NEUROD1", "FEV", "PAX6", "ISL1", "MAFB"]),
    *itertools.product(["PAX4", "INSM1", "NEUROD1"], ["ISL1", "MAFB"]),
]


def load_course(name):
    if name == "dendritic":
        return cshmm.read(get_data_path("timecourse/dendritic_shalek2014.h5ad"))
    return read_course(name)[0]


def fit_course(adata, targets):
    """Fit with default settings, and return the arguments of the test of expression."""
    with mock.patch.object(fit, "add_expression_evidence", wraps=add_expression_evidence) as step:
        cshmm.tl.fit(adata, targets=targets, root=None if "time" in adata.obs else "root")
    return step.call_args.args


class Fate:
    """A fate's established regulators, and the paths that a fit assigned to its cells."""

    def __init__(self, adata, listing):
        self.established = {(tf, 1) for tf in listing["up"]} | {(tf, -1) for tf in listing["down"]}
        self.cells = adata.obs["label"].astype(str).isin(listing["labels"]).to_numpy()
        parent, path = adata.uns["cshmm"]["parent"], adata.obs["cshmm_path"].to_numpy(int)
        fraction = np.bincount(path[self.cells], minlength=len(parent)) / self.cells.sum()
        on_route = build_ancestor_matrix(parent)[fraction >= MIN_FATE_FRACTION].any(axis=0)
        self.paths = np.flatnonzero(on_route)
        route = find_route(parent, fraction.argmax()).tolist()
        self.branch = next((step for step in route[::-1] if len(find_siblings(parent, step))), None)

    def count_hits(self, calls, length=LIST_LENGTH):
        """Count the established regulators among the first distinct (TF, direction) pairs."""
        return len(self.established.intersection(list(dict.fromkeys(calls))[:length]))

    def list_calls(self, tfs):
        rows = tfs[tfs["path"].isin(self.paths)].sort_values("p_value")
        return list(zip(rows["tf"], rows["direction"], strict=True))


def compute_t_statistics(adata, cells, other_cells):
    """Compute Welch's t of each measured gene, which decoupler recommends as its input."""
    first, second = (GeneSummary.from_matrix(adata.X[mask]) for mask in (cells, other_cells))
    error = np.sqrt(first.variance / (first.n_cells - 1) + second.variance / (second.n_cells - 1))
    return (first.mean - second.mean) / np.where(error > 0, error, np.inf)


def build_contrasts(adata, fates):
    """Contrast paths with their parents, fates with the first cells, and branches with siblings."""
    parent, path = adata.uns["cshmm"]["parent"], adata.obs["cshmm_path"].to_numpy(int)
    obs = adata.obs
    is_first = np.asarray(obs["time"] == obs["time"].min() if "time" in obs else obs["root"])
    groups = {
        f"path {child}": (path == child, path == parent[child])
        for child in np.flatnonzero(parent >= 0)
    }
    for name, fate in fates.items():
        groups[name] = (fate.cells, is_first & ~fate.cells)
        if fate.branch is not None:
            groups[f"branch {fate.branch}"] = find_branch_paths(parent, fate.branch, None)[path].T
    columns = {name: compute_t_statistics(adata, *masks) for name, masks in groups.items()}
    table = pd.DataFrame(columns, normalize_symbols(adata.var_names))
    return table[~table.index.duplicated()].T


def run_decoupler(tables, targets, python):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        edges = targets.assign(target=normalize_symbols(targets["target"]))
        edges.drop_duplicates(["source", "target"]).to_csv(directory / "targets.csv", index=False)
        for course, table in tables.items():
            table.to_csv(directory / f"{course}.genes")
        measure_process(BENCHMARK_DIRECTORY / "run_decoupler.py", directory, python=python)
        return {course: pd.read_csv(directory / f"{course}.tfs", index_col=0) for course in tables}


def rank_peer_scores(scores):
    """List (TF, direction) pairs by their largest absolute score in any row."""
    stacked = scores.stack().droplevel(0).sort_values(key=abs, ascending=False)
    return [(tf, np.sign(score)) for tf, score in stacked.items()]


def compare_methods(adata, name, fate, peer_scores):
    calls = fate.list_calls(adata.uns["cshmm"]["tfs"])
    by_path = peer_scores[peer_scores.index.isin([f"path {path}" for path in fate.paths])]
    row = {
        "listed": len(fate.established),
        "ours": fate.count_hits(calls),
        "ours, any rank": fate.count_hits(calls, None),
        "decoupler by path": fate.count_hits(rank_peer_scores(by_path)),
        "decoupler by label": fate.count_hits(rank_peer_scores(peer_scores.loc[[name]])),
    }
    if fate.branch is not None:
        ours = cshmm.tl.branch_tfs(adata, fate.branch)["tf"]
        theirs = peer_scores.loc[f"branch {fate.branch}"].sort_values(ascending=False).index
        row["branch, ours"] = fate.count_hits((tf, 1) for tf in ours)
        row["branch, decoupler"] = fate.count_hits((tf, 1) for tf in theirs)
    return row


def cross_validate_error(arguments, fates):
    """Count each course's hits with the error model that is best on the other courses."""
    hits = pd.DataFrame(0, index=range(len(ERROR_MODELS)), columns=list(fates))
    for (row, (size, freedom)), course in itertools.product(enumerate(ERROR_MODELS), fates):
        constants = {"_SYSTEMATIC_ERROR": size, "_ERROR_DEGREES_OF_FREEDOM": freedom}
        with mock.patch.multiple(expression, _RESAMPLE_COUNT=2, **constants):
            tfs = add_expression_evidence(*arguments[course]).tfs
        for fate in fates[course].values():
            hits.loc[row, course] += fate.count_hits(fate.list_calls(tfs))
    totals = hits.sum(axis=1)
    return {course: hits.loc[(totals - hits[course]).idxmax(), course] for course in hits}


def score_pancreas_pairs(adata, fate):
    """Compare the most significant rise of each TF on the route."""
    tfs = adata.uns["cshmm"]["tfs"].query("path in @fate.paths and direction == 1")
    tfs = tfs.sort_values("p_value").drop_duplicates("tf").set_index("tf")
    first, second = (
        tfs.reindex(names).reset_index() for names in zip(*PANCREAS_PAIRS, strict=True)
    )
    return {
        "pairs": len(PANCREAS_PAIRS),
        "right order": (first["pseudotime"] < second["pseudotime"]).sum(),
        "with disjoint intervals": (first["pseudotime_high"] < second["pseudotime_low"]).sum(),
        "wrong order": (first["pseudotime"] >= second["pseudotime"]).sum(),
    }


def count_permuted_calls(adata, targets, seed):
    """Count calls from targets after permuting the target column, or else the gene names."""
    tree = cshmm.Tree(adata.uns["cshmm"]["parent"], adata.obs["cshmm_path"].to_numpy(int))
    counts = {}
    for name, permute in {"shuffled": shuffle_targets, "relabelled": relabel_targets}.items():
        table = permute(targets, seed)
        cshmm.tl.fit(adata, targets=table, init=tree, search=False, key_added="null")
        counts[name] = (adata.uns["null"]["tfs"]["evidence"] != "expression").sum()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has decoupler")
    parser.add_argument("--permutations", type=int, default=1)
    options = parser.parse_args()
    targets = read_collectri()
    fits = {course: load_course(course) for course in ESTABLISHED}
    arguments = {course: fit_course(adata, targets) for course, adata in fits.items()}
    fates = {
        course: {name: Fate(adata, listing) for name, listing in ESTABLISHED[course].items()}
        for course, adata in fits.items()
    }
    rows = [
        {"fate": name} | score_pancreas_pairs(fits["pancreas"], fate)
        for name, fate in fates["pancreas"].items()
    ]
    print_table("Established pairs in the pancreas", rows)
    if options.peers:
        contrasts = {course: build_contrasts(fits[course], fates[course]) for course in fits}
        peer_scores = run_decoupler(contrasts, targets, options.peers)
        rows = [
            {"course": course} | compare_methods(fits[course], name, fate, peer_scores[course])
            for course in fits
            for name, fate in fates[course].items()
        ]
        table = pd.DataFrame(rows).groupby("course", sort=False).sum()
        table["ours, left out"] = pd.Series(cross_validate_error(arguments, fates))
        table.loc["all"] = table.sum()
        print_table(f"Established regulators in lists of {LIST_LENGTH}", table.reset_index())
    rows = []
    for course, adata in fits.items():
        counts = [
            count_permuted_calls(adata, targets, seed) for seed in range(options.permutations)
        ]
        evidence = adata.uns["cshmm"]["tfs"]["evidence"].value_counts()
        rows.append({"course": course} | dict(evidence) | dict(pd.DataFrame(counts).mean()))
    print_table("Calls by evidence, and calls from targets with permuted tables", rows)


if __name__ == "__main__":
    main()
