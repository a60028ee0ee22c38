"""Every method on every simulation: errors of gamma and the coverage of its intervals.

Fits get the true size factors and a perfect label, so that they estimate the simulated gamma
itself. The rows "defaults" get neither, so their gamma includes the growth of the transcriptome.
"""

import logging
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import BENCHMARK_DIRECTORY, measure_process, parse_peer_interpreter, print_table
from storm_scoring import average_rows, score_rates

import storm_jax as storm

SEEDS = (0,)
CELL_COUNTS = {
    "pulse": 2000,
    "bifurcation": 3000,
    "cell_cycle": 3000,
    "stimulus": 3000,
    "two_branches": 3000,
    "on_off": 2000,
}
VARIANTS = {
    "plain": {},
    "shallow": {"depth": 500},
    "overdispersed": {"dispersion": 0.3},
    "one duration": {"durations": [1.0]},
}
TRUE_OPTIONS = {"size_factor": "true_size_factor", "efficiency": 1, "lag": 0, "dropout": 0}


def compute_errors(estimate, truth, is_changing):
    relative_error = 100 * (estimate / truth - 1).abs()
    return {
        "mean error": (estimate - truth).abs().mean(),
        "changing %": relative_error[is_changing].median(),
        "constant %": np.nan if is_changing.all() else relative_error[~is_changing].median(),
    }


def score_storm(adata, rate="gamma", **options):
    storm.tl.fit(adata, duration="duration", **options)
    var, is_changing = adata.var, adata.var["true_changing"]
    errors = compute_errors(var[f"storm_{rate}"], var[f"true_{rate}"], is_changing)
    return errors | {"coverage %": score_rates(var[is_changing], rate)["coverage %"]}


def score_dynamo(adata, interpreter):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory) / "cells.h5ad", Path(directory) / "out.npz"
        counts = adata.copy()
        del counts.layers["true_velocity"]
        counts.write_h5ad(input_path)
        script = BENCHMARK_DIRECTORY / "run_dynamo.py"
        measure_process(script, input_path, output_path, python=interpreter)
        result = dict(np.load(output_path))
    is_fitted = np.isfinite(result["gamma"]) & np.isfinite(result["velocity"]).all(axis=0)
    var = adata.var.loc[result["genes"][is_fitted]]
    gamma = pd.Series(result["gamma"][is_fitted], var.index)
    return compute_errors(gamma, var["true_gamma"], var["true_changing"])


def measure_baseline(interpreter):
    for scenario, variant, seed in product(CELL_COUNTS, VARIANTS, SEEDS):
        if (scenario, variant) == ("bifurcation", "one duration"):
            continue  # That is its plain design.
        adata = storm.datasets.simulate(
            scenario, n_cells=CELL_COUNTS[scenario], seed=seed, **VARIANTS[variant]
        )
        case = {"scenario": scenario, "variant": variant}
        if interpreter and seed == SEEDS[0] and variant in ("plain", "one duration"):
            yield case | {"method": "Dynamo"} | score_dynamo(adata, interpreter)
        methods = ["past_state", "steady_state"]
        if adata.obs["duration"].nunique() > 1:
            methods.append("transient")
        for method in methods:
            yield case | {"method": method} | score_storm(adata, method=method, **TRUE_OPTIONS)
        if variant == "plain":
            yield case | {"method": "defaults"} | score_storm(adata)


def measure_splicing():
    for scenario, seed in product(["two_branches", "bifurcation", "on_off"], SEEDS):
        adata = storm.datasets.simulate(scenario, durations=[1.0], splicing=True, seed=seed)
        for method in ["past_state", "steady_state"]:
            scores = score_storm(adata, "gamma_s", model="splicing", method=method, **TRUE_OPTIONS)
            beta_error = score_rates(adata.var[adata.var["true_changing"]], "beta")["error %"]
            yield {"scenario": scenario, "method": method} | scores | {"beta %": beta_error}


if __name__ == "__main__":
    logging.getLogger("storm_jax").setLevel("ERROR")
    rows = measure_baseline(parse_peer_interpreter(__doc__))
    print_table("Baseline", average_rows(rows, ["scenario", "variant", "method"]))
    print_table("Splicing: gamma_s", average_rows(measure_splicing(), ["scenario", "method"]))
