"""The time and memory of a whole fit, with compiling, as the cells and genes grow.

Each fit runs in a new process, which reads its data from an h5ad file.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
from cshmm_scoring import TWELVE_PATHS, score_against_truth
from measuring import measure_process, print_table, time_call

import cshmm_jax as cshmm

# Cells, genes, and UMIs a cell for sparse data.
SIZES = {
    "paper": [(21_000, 10_000, None)],
    "smaller": [(2100, 10_000, None), (21_000, 1000, None)],
    "sparse": [(200_000, 2000, 1000), (20_000, 2000, 1000)],
}


def time_with_both_clocks(function):
    """Measure wall time, and CPU time, which other jobs affect less."""
    start = time.process_time()
    return {"seconds": time_call(function), "CPU seconds": time.process_time() - start}


def time_reference_product():
    """One E-step of the paper's size, done the plain way: 12 paths of 101 states."""
    x, means = jnp.ones((21_000, 10_000)), jnp.ones((10_000, 1212))
    runs = [time_with_both_clocks(lambda: (x @ means).block_until_ready()) for _ in range(3)]
    return {clock: min(run[clock] for run in runs) for clock in runs[0]}


def measure_fit(n_cells, n_genes, depth):
    adata, targets = cshmm.datasets.simulate(
        n_cells, n_genes, parent=TWELVE_PATHS, n_tfs=350, depth=depth
    )
    adata.layers.pop("counts", None)  # The fit does not read them, and they are as large as X.
    with tempfile.TemporaryDirectory() as directory:
        adata.write_h5ad(Path(directory) / "course.h5ad")
        targets.to_csv(Path(directory) / "targets.csv", index=False)
        peak = measure_process(__file__, "--fit", directory).peak_gigabytes
        result = json.loads((Path(directory) / "result.json").read_text())
    return {"cells": n_cells, "genes": n_genes, "GB": peak} | result


def run_fit(directory):
    adata, targets = (
        cshmm.read(directory / "course.h5ad"),
        cshmm.read_targets(directory / "targets.csv"),
    )
    timings = time_with_both_clocks(lambda: cshmm.tl.fit(adata, targets=targets, n_genes=None))
    scores = score_against_truth(adata)
    result = timings | {name: scores[name] for name in ("right tree", "ARI", "recall")}
    (directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SIZES)
    parser.add_argument("--fit", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.fit:
        run_fit(arguments.fit)
    else:
        for name in [arguments.only] if arguments.only else SIZES:
            unit = time_reference_product()
            rows = [measure_fit(*size) for size in SIZES[name]]
            for row in rows:
                row["products"] = row["seconds"] / unit["seconds"]
                row["CPU products"] = row["CPU seconds"] / unit["CPU seconds"]
            product = f"one product of 21,000 x 10,000 x 1,212 takes {unit['seconds']:.2f} s"
            print_table(f"12 paths, 350 TFs; {product}", rows)
