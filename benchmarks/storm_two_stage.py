"""The two-stage method: its accuracy, and its first stage beside scVelo's `recover_dynamics`."""

import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import BENCHMARK_DIRECTORY, measure_process, parse_peer_interpreter, print_table

import storm_jax as storm
from storm_jax.estimators.two_stage import prepare_first_stage
from storm_jax.io.loading import load_experiment
from storm_jax.io.options import Options

SEEDS = range(3)
VARIANTS = {
    "plain": {},
    "up to 12 h": {"until": 12, "n_cells": 3450},
    "three durations": {"durations": [0.5, 1.0, 2.0]},
    "shallow": {"depth": 600},
    "overdispersed": {"dispersion": 0.3},
    "300 cells": {"n_cells": 300},
    "stationary": {"scenario": "stationary"},
    "two branches": {"scenario": "two_branches"},
}
OPTIONS = {"duration": "duration", "size_factor": "true_size_factor"}


def simulate_four_layers(until=np.inf, **options):
    """By 20 h most genes have lost their RNA again, and their means are as at a steady state."""
    design = {"scenario": "on_off", "n_cells": 2000, "n_genes": 200, "durations": [1.0]}
    adata = storm.datasets.simulate(splicing=True, **design | options)
    return adata[adata.obs["true_time"] < until].copy()


def score_fit(adata, method, **options):
    storm.tl.fit(adata, model="splicing", method=method, **OPTIONS, **options)
    row, var = {}, adata.var
    for rate in ["gamma_s", "beta"]:
        truth = var[f"true_{rate}"]
        row[f"{rate} error %"] = 100 * (var[f"storm_{rate}"] / truth - 1).abs().median()
        is_covered = truth.between(var[f"storm_{rate}_low"], var[f"storm_{rate}_high"])
        row[f"{rate} coverage %"] = 100 * is_covered[var["storm_status"] != "not_fitted"].mean()
    return row


def measure_first_stages(peer):
    """Ours is timed with its neighbours and smoothing; scVelo's without."""
    adata = simulate_four_layers(size_spread=0, n_genes=1000)
    truth = adata.var["true_beta"] / adata.var["true_gamma_s"]

    def build_row(name, seconds, kappa, **options):
        error = 100 * (kappa / truth - 1).abs().median()
        rate_scores = score_fit(adata, "two_stage", **options)
        return {"first stage": name, "seconds": seconds, "beta/gamma error %": error} | rate_scores

    timings = []
    for name in ["ours, cold", "ours, warm"]:
        start = time.perf_counter()
        experiment = load_experiment(adata, Options(**OPTIONS), storm.models.Splicing).experiment
        stage = prepare_first_stage(experiment, seed=0)(experiment.labeled)
        timings.append((name, time.perf_counter() - start, np.exp(stage.dynamics.log_kappa)))
    rows = [build_row(*entry) for entry in timings]
    if not peer:
        return rows
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory) / "counts.npz", Path(directory) / "fit.npz"
        uu, ul, su, sl = (adata.layers[name].toarray() for name in ["uu", "ul", "su", "sl"])
        np.savez(input_path, unspliced=uu + ul, spliced=su + sl)
        measure_process(BENCHMARK_DIRECTORY / "run_scvelo.py", input_path, output_path, python=peer)
        result = dict(np.load(output_path))
    seconds = float(result.pop("seconds"))
    for name, values in result.items():
        (adata.var if values.ndim == 1 else adata.layers)[name] = values
    kappa = adata.var["fit_beta"] / adata.var["fit_gamma"]
    rows.append(build_row("scVelo", seconds, kappa, first_stage="scvelo"))
    return [entry | {"times faster": seconds / entry["seconds"]} for entry in rows]


def measure_accuracy():
    for (name, options), method in product(VARIANTS.items(), ["two_stage", "steady_state"]):
        runs = [score_fit(simulate_four_layers(seed=seed, **options), method) for seed in SEEDS]
        yield {"data": name, "method": method} | pd.DataFrame(runs).mean().to_dict()


if __name__ == "__main__":
    print_table(
        "2,000 cells by 1,000 genes that switch off",
        measure_first_stages(parse_peer_interpreter(__doc__)),
    )
    print_table(
        "Median errors and coverage of 95% intervals, 200 genes, three seeds",
        list(measure_accuracy()),
    )
