"""Select the search's constants, and score each data set with those that the others select.

Settings are compared on the search's own tree, with fewer rough trees, since whole fits over the
grid would take hours. STORM_JAX_DATA names the directory of real data.
"""

from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
from cshmm_courses import COURSES, SNAPSHOTS, compute_lineage_score, has_known_tree, read_course
from measuring import print_table

from _storm_common.matrices import to_dense
from cshmm_jax.structure import search
from cshmm_jax.structure.clustering import Embedding, build_clusterings
from cshmm_jax.structure.rough_tree import Annotations, Tuning

GRID = [
    Tuning(fate_distance=fate_distance, adjacency_distance=adjacency_distance)
    for fate_distance, adjacency_distance in product((4.25, 4.75, 5.25), (0, 7, 9))
]
N_TREES = 15
KNOWN_TREE_BONUS = 0.1  # In units of the lineage score.


def score_grid(name):
    adata, edges = read_course(name)
    adata = adata[np.random.default_rng(100).permutation(adata.n_obs)[: search.SAMPLE_SIZE]]
    x = to_dense(adata.X)
    embedding = Embedding.from_expression(x[:, np.argsort(-x.var(axis=0))[:3000]])
    clusterings, zeros = build_clusterings(embedding, N_TREES), np.zeros(adata.n_obs, dtype=int)
    starts = {"root": (zeros, np.where(adata.obs["root"], 0, 1))}
    if name in COURSES:
        starts["times"] = (np.unique(adata.obs["time"], return_inverse=True)[1],) * 2
    for (start, known), (index, tuning) in product(starts.items(), enumerate(GRID)):
        annotations = Annotations(*known, zeros - 1, embedding.n_distinct)
        with patch.object(search, "build_clusterings", return_value=clusterings):
            tree = search.search_forest(embedding, annotations, tuning).trajectory
        score = compute_lineage_score(adata.obs["label"], edges, *tree)
        is_correct = has_known_tree(name, adata, tree.parent, tree.path)
        yield {
            "data": name,
            "start": start,
            "setting": index,
            "score": score,
            "correct": is_correct,
            "merit": score + KNOWN_TREE_BONUS * is_correct,
        }


def select_held_out_rows(table, name):
    others = table[table["data"] != name].groupby(["setting", "data"])["merit"].mean()
    setting = others.groupby("setting").mean().idxmax()
    return table[(table["data"] == name) & (table["setting"] == setting)]


if __name__ == "__main__":
    table = pd.DataFrame([row for name in COURSES | SNAPSHOTS for row in score_grid(name)])
    merits = table.groupby(["setting", "data"])["merit"].mean().groupby("setting").mean()
    means = table.pivot_table(["score", "correct"], "setting", "start")
    print_table(
        "On all data",
        pd.DataFrame(GRID).join(merits).join(means.set_axis(means.columns.map(" ".join), axis=1)),
    )
    held_out = pd.concat([select_held_out_rows(table, name) for name in COURSES | SNAPSHOTS])
    print_table("Held out", held_out)
    courses = held_out[held_out["data"].isin(COURSES)]
    print_table(
        "Held-out means of the courses",
        courses.groupby("start", as_index=False)[["score", "correct"]].mean(),
    )
