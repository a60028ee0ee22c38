"""The time of each command with an empty compilation cache, and then with a filled one."""

import os
import tempfile
from pathlib import Path

import pandas as pd
from measuring import measure_process, print_table

import cshmm_jax as cshmm
import storm_jax as storm

PAIR_COUNT = 5
ARGUMENTS = {
    "storm_jax": ["cells.h5ad", "--duration", "duration"],
    "cshmm_jax": ["course.h5ad", "--targets", "targets.csv"],
}


def write_inputs(directory):
    storm.write(storm.datasets.simulate(n_cells=3000, n_genes=1000), directory / "cells.h5ad")
    course, targets = cshmm.datasets.simulate(1000, 1000)
    cshmm.write(course, directory / "course.h5ad")
    targets.to_csv(directory / "targets.csv")


def measure_pair(package, directory, cache_directory):
    os.environ["STORM_JAX_CACHE"] = str(cache_directory)
    program = f"import sys; from {package}.cli import main; sys.exit(main())"
    arguments = ["-c", program, "run", *ARGUMENTS[package], "--out", "out", "--overwrite"]
    first, second = (measure_process(*arguments, cwd=directory).wall_seconds for _ in range(2))
    cache_bytes = sum(file.stat().st_size for file in cache_directory.rglob("*"))
    return {"first": first, "second": second, "ratio": second / first, "MB": cache_bytes / 1e6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name))
        rows = [
            {"package": package} | measure_pair(package, directory, directory / f"{package}{index}")
            for package in ARGUMENTS
            for index in range(PAIR_COUNT)
        ]
    print_table("Median seconds", pd.DataFrame(rows).groupby("package").median().reset_index())
