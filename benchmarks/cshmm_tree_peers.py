"""The lineage score and number of fates of PAGA with DPT, and of scFates, on the real courses.

STORM_JAX_DATA names the directory of real data. The peers get the genes that our search uses.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cshmm_courses import COURSES, compute_lineage_score, has_known_fates, read_course
from measuring import BENCHMARK_DIRECTORY, measure_process, print_table

from _storm_common.matrices import to_dense
from cshmm_jax.model.tree import find_leaves

PEERS = ["PAGA", "scFates"]


def score_peer(peer, courses, directory, python):
    files = [directory / f"{name}.{kind}" for name in courses for kind in ("npz", "json")]
    measure_process(BENCHMARK_DIRECTORY / "cshmm_run_tree_peer.py", peer, *files, python=python)
    for name, (adata, edges) in courses.items():
        for setting, tree in json.loads((directory / f"{name}.json").read_text()).items():
            parent = np.array(tree[0])
            yield {
                "course": name,
                "setting": setting,
                "score": compute_lineage_score(adata.obs["label"], edges, *tree),
                "fates": len(find_leaves(parent)),
                "correct": has_known_fates(name, parent),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with scanpy, igraph, Palantir and scFates")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    arguments, courses = parser.parse_args(), {name: read_course(name) for name in COURSES}
    with tempfile.TemporaryDirectory() as directory:
        for name, (adata, _) in courses.items():
            x = to_dense(adata.X)
            variable = np.argsort(-x.var(axis=0))[:3000]
            np.savez(Path(directory) / f"{name}.npz", x=x[:, variable], time=adata.obs["time"])
        for peer in arguments.peers:
            table = pd.DataFrame(score_peer(peer, courses, Path(directory), arguments.python))
            means = table.groupby("setting").agg({"score": "mean", "correct": "sum"})
            print_table(f"{peer}, at each setting", means.reset_index())
            print_table("At the best setting", table[table["setting"] == means["score"].idxmax()])
            print_table(
                "At each course's best", table.loc[table.groupby("course")["score"].idxmax()]
            )
