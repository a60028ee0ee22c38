"""Compare the results and the times of the public calls on a GPU with those on its host's CPU.

Each platform runs in a process of its own, on the same simulated data.
"""

import argparse
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import print_table

import cshmm_jax as cshmm
import storm_jax as storm


def build_calls(cell_count, gene_count):
    """Map the name of each call to a function that runs it and returns its main result."""
    cells = storm.datasets.simulate(n_cells=cell_count, n_genes=gene_count)
    cells.obs["half"] = np.random.default_rng(0).choice(["a", "b"], cell_count)
    course = storm.datasets.simulate("time_course", n_cells=cell_count, n_genes=gene_count)
    lineage = storm.datasets.simulate("stimulus", n_cells=3000, n_genes=500, durations=[2.0])
    spliced = storm.datasets.simulate(n_cells=3000, n_genes=500, splicing=True)
    tree, targets = cshmm.datasets.simulate(cell_count, gene_count)

    def fit_rates(adata, **options):
        storm.tl.fit(adata, duration="duration", **options)
        return adata.var[["storm_alpha", "storm_gamma", "storm_gamma_low"]]

    def fit_bursts():
        storm.tl.fit_bursts(cells)
        return cells.var[["storm_burst_size", "storm_burst_frequency"]]

    def compare_halves():
        table = storm.tl.compare(cells, groupby="half", duration="duration", steady=True)
        return table[["log2_gamma_ratio", "log2_alpha_ratio"]]

    def fit_tree():
        cshmm.tl.fit(tree, time="time", targets=targets)
        return tree.obs["cshmm_pseudotime"]

    return {
        "storm.tl.fit": lambda: fit_rates(cells),
        "storm.tl.velocity": lambda: storm.tl.velocity(cells).layers["velocity"],
        "storm.tl.fit_bursts": fit_bursts,
        "storm.tl.compare": compare_halves,
        "storm.tl.fit, time=": lambda: fit_rates(course, time="time"),
        "storm.tl.fit, trajectory=": lambda: fit_rates(lineage, trajectory="true_time"),
        "storm.tl.fit, splicing": lambda: fit_rates(spliced, model="splicing"),
        "cshmm.tl.fit": fit_tree,
        "cshmm.tl.route_genes": lambda: (
            cshmm.tl.route_genes(tree, 1).set_index("gene")["amplitude"].sort_index()
        ),
    }


def run_calls(cell_count, gene_count):
    """Return the result, the cold time and the warm time of each call."""
    measurements = {}
    for name, call in build_calls(cell_count, gene_count).items():
        durations = []
        for _ in range(2):
            start = time.perf_counter()
            result = np.asarray(call(), np.float32)
            durations.append(time.perf_counter() - start)
        print(name, *(f"{seconds:.2f} s" for seconds in durations), file=sys.stderr, flush=True)
        measurements[name] = (result, *durations)
    return measurements


def run_platform(platform):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "measurements.pickle"
        command = [sys.executable, *sys.argv, "--output", path]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": platform}, check=True)
        return pickle.loads(path.read_bytes())


def compute_relative_difference(result, reference):
    """The root mean square difference over that of `reference`, where both are finite."""
    is_finite = np.isfinite(result) & np.isfinite(reference)
    return np.linalg.norm((result - reference)[is_finite]) / np.linalg.norm(reference[is_finite])


def print_comparison():
    gpu, cpu = run_platform("cuda,cpu"), run_platform("cpu")
    rows = [
        {
            "call": name,
            "difference": compute_relative_difference(result, cpu[name][0]),
            "same missing": np.array_equal(np.isfinite(result), np.isfinite(cpu[name][0])),
            "CPU cold": cpu[name][1],
            "GPU cold": cold_seconds,
            "CPU warm": cpu[name][2],
            "GPU warm": warm_seconds,
        }
        for name, (result, cold_seconds, warm_seconds) in gpu.items()
    ]
    print_table("Relative differences, and seconds", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=30_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.output:
        arguments.output.write_bytes(pickle.dumps(run_calls(arguments.cells, arguments.genes)))
    else:
        print_comparison()
