"""The size of a report of 20,000 genes, its cost beside the run, and its time to open."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure_process, print_table, time_call
from playwright.sync_api import sync_playwright
from scipy import sparse

import storm_jax as storm

GENE_COUNT, CELL_COUNT = 20_000, 3000
COMMAND = "from storm_jax.cli import main; raise SystemExit(main())"
SKIP_REPORT = "import storm_jax; storm_jax.write_report = lambda *_, **__: None; "
IS_READY = "() => Bokeh.documents.length && Bokeh.documents.every(x => x.is_idle)"


def time_opening(path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def open_page():
            page.goto(path.as_uri())
            page.wait_for_function(IS_READY)

        return time_call(open_page)


def measure_report(directory, scenario, *options):
    adata = storm.datasets.simulate(scenario, n_cells=CELL_COUNT, n_genes=GENE_COUNT, depth=5000)
    adata.X = None
    adata.layers = {
        x: sparse.csr_matrix(adata.layers[x], dtype=np.float32) for x in ("new", "total")
    }
    storm.write(adata, directory / "cells.h5ad")
    arguments = ["run", directory / "cells.h5ad", "--duration", "duration", *options]
    arguments += ["--out", directory / "results", "--overwrite"]
    without_report = measure_process("-c", SKIP_REPORT + COMMAND, *arguments)
    with_report = measure_process("-c", COMMAND, *arguments)
    report = directory / "results/report.html"
    return {
        "scenario": scenario,
        "megabytes": report.stat().st_size / 1e6,
        "CPU seconds without": without_report.cpu_seconds,
        "with": with_report.cpu_seconds,
        "seconds to open": time_opening(report),
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Both runs compile their programs.
    with tempfile.TemporaryDirectory() as name:
        designs = [("two_branches",), ("time_course", "--time", "time")]
        print_table("Reports", [measure_report(Path(name), *design) for design in designs])
