"""Time and memory on sparse whole transcriptomes, from import, beside reading the file.

Run it with the names of some cases, or with none for all of them. The largest needs 22 GB of
temporary disk. A reading is a new process that imports anndata and calls `read_h5ad`.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import measure_process, print_table
from transcriptomes import write_transcriptome

READ = "import sys, anndata; anndata.read_h5ad(sys.argv[1])"
RATES = """
import sys, storm_jax as storm
adata = storm.read(sys.argv[1], lazy={lazy})
storm.tl.fit(adata, duration="duration")
error = (adata.var["storm_gamma"] / adata.var["true_gamma"] - 1).abs()
assert error[adata.var["storm_selected"]].median() < 0.15
"""
IN_MEMORY = RATES.format(lazy=False) + "storm.tl.velocity(adata)"
STREAMED = RATES.format(lazy=True) + "storm.tl.velocity(adata, output=sys.argv[2])"
NEARLY_DENSE = {"depth": 2300, "abundance_spread": 0}


class Case(NamedTuple):
    cell_count: int
    gene_count: int
    program: str
    options: dict


CASES = {
    "small": Case(3000, 20_000, IN_MEMORY, {}),
    "medium": Case(30_000, 20_000, IN_MEMORY, {}),
    "streamed": Case(300_000, 20_000, STREAMED, {}),
    "rates": Case(600_000, 1000, RATES.format(lazy=True), NEARLY_DENSE),
}


def measure_case(name):
    case = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        path, output_path = Path(directory) / "cells.h5ad", Path(directory) / "velocity.h5ad"
        write_transcriptome(path, case.cell_count, case.gene_count, **case.options)
        reading = measure_process("-c", READ, path)
        usage = measure_process("-c", case.program, path, output_path)
        return {
            "case": name,
            "cells": case.cell_count,
            "genes": case.gene_count,
            "file GB": path.stat().st_size / 1e9,
            **usage._asdict(),
            "reading CPU s": reading.cpu_seconds,
            "readings, wall": usage.wall_seconds / reading.wall_seconds,
            "readings, CPU": usage.cpu_seconds / reading.cpu_seconds,
        }


if __name__ == "__main__":
    print_table("From import", [measure_case(name) for name in sys.argv[1:] or CASES])
