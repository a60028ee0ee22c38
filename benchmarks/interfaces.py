"""Every public function and both commands, cold and warm, on a small and a large input.

"Cold" is a function's first call in its process. Figures are timed until they are rendered. The
loaders of public data are left out, as their time is that of the download.
"""

import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from measuring import measure_process, print_table

import cshmm_jax as cshmm
import storm_jax as storm

SIZES = {"small": (1700, 730), "large": (50_000, 1300)}
VARIANTS = ("model", "method", "basis", "kind", "time", "trajectory")
COMMAND = "import sys; from {}_jax.cli import main; sys.exit(main())"


def time_function(function, *arguments, **options):
    """Print the wall and the CPU time of two calls, and return the function's result."""
    clocks = [(time.perf_counter(), time.process_time())]
    for _ in range(2):
        result = function(*arguments, **options)
        for index in plt.get_fignums():
            plt.figure(index).savefig(io.BytesIO(), dpi=150)
            plt.close(index)
        clocks.append((time.perf_counter(), time.process_time()))

    module = ".".join(function.__module__.split(".")[:2])
    variant = " ".join(str(options[name]) for name in VARIANTS if name in options)
    name = f"{module}.{function.__name__} {variant}"
    print(f"{name:58}", *(f"{x:8.2f}" for x in np.diff(clocks, axis=0).T.flat), flush=True)
    return result


def time_command(package, *arguments):
    usage = measure_process("-c", COMMAND.format(package), *arguments)
    return {"command": f"{package}-jax {arguments[0]}", **usage._asdict()}


def stream_velocity(adata, path):
    path.unlink(missing_ok=True)
    storm.tl.velocity(adata, output=path)


def time_storm_calls(n_cells, n_genes, directory):
    tl, pl, path = storm.tl, storm.pl, directory / "cells.h5ad"
    simulate = partial(
        time_function, storm.datasets.simulate, "cell_cycle", n_cells=n_cells, n_genes=n_genes
    )
    simulate(durations=[0.4, 0.9, 1.7], splicing=True, depth=1100, dispersion=0.2).write_h5ad(path)
    adata, fit = time_function(storm.read, path), {"duration": "duration"}
    time_function(tl.fit, adata, model="switching", key_added="other", **fit)
    for method in ["transient", "steady_state", "two_stage", "past_state"]:
        time_function(tl.fit, adata, model="splicing", method=method, **fit)
    time_function(tl.velocity, adata, kind="spliced")
    for method in ["transient", "steady_state", "past_state"]:
        time_function(tl.fit, adata, method=method, **fit)
    time_function(tl.rates_by_group, adata, groupby="phase", **fit)
    comparison = time_function(tl.compare, adata, groupby="phase", **fit)
    for function in (pl.volcano, pl.synthesis_and_stability):
        time_function(function, comparison, group=comparison["group"].iloc[0])
    time_function(pl.check_labels, time_function(tl.check_labels, adata, **fit))
    time_function(tl.past_states, adata, **fit)
    counts = adata.layers["sl"][:, :64]
    time_function(storm.estimate, storm.models.Baseline(1.0, 1.0), counts, adata.obs["duration"])
    time_function(tl.count_summary, time_function(tl.count_test, adata, **fit))
    time_function(tl.count_test, adata, model="bursting", **fit)
    time_function(tl.fit_bursts, adata)
    time_function(tl.compare_bursts, adata, groupby="phase")
    time_function(tl.summarize_comparison, comparison)
    time_function(pl.perturbations, comparison)
    time_function(tl.totals_test, adata, **fit)
    time_function(pl.enrichment, time_function(tl.enrich, adata, sample_gene_sets(adata)))

    time_function(tl.velocity, adata, method="pooled")
    time_function(stream_velocity, adata, directory / "streamed.h5ad")
    vel, order = time_function(tl.velocity, adata), {"order": "cycle_position"}
    vel.obsm["X_umap"], gene = vel.obsm["X_pca"][:, :2], vel.var_names[1]
    time_function(tl.project, vel, basis="umap")
    time_function(tl.correctness, vel, period=1, **order)
    time_function(
        pl.phase_durations, time_function(tl.phase_durations, vel, phase="phase", **order)
    )
    for basis in ["pca", "umap"]:
        time_function(pl.streamlines, vel, basis=basis, color="phase")
    time_function(pl.heatmap, vel, **order)
    time_function(pl.velocity_genes, time_function(tl.rank_velocity_genes, vel, groupby="phase"))
    time_function(pl.gene_by_condition, adata, gene, groupby="phase", **fit)
    time_function(pl.compare_fits, adata, ("storm", "other"))
    for function, *arguments in [
        (tl.consistency, vel),
        (tl.rank_decay_genes, vel),
        (pl.bursts, adata),
        (tl.velocity_field, vel),
        (tl.add_dynamo_keys, vel),
        (pl.half_lives, adata),
        (pl.robustness, adata),
        (pl.gene_fit, adata, gene),
        (pl.loss_landscape, adata, gene),
        (pl.gene_on_embedding, vel, gene),
        (pl.phase_portrait, vel, gene),
    ]:
        time_function(function, *arguments)
    for function in (pl.new_counts, pl.totals):
        time_function(function, adata, gene, **fit)
    time_function(storm.write_report, adata, directory / "report.html", velocity=vel)
    time_function(storm.write, vel, directory / "velocity.h5ad")
    shared = (path, "--duration", "duration", "--out", directory / "out")
    return [
        time_command("storm", "run", *shared),
        time_command("storm", "compare", *shared, "--groupby", "phase"),
    ]


def time_course_calls(n_cells, n_genes, directory):
    tl, pl, size = storm.tl, storm.pl, {"n_cells": n_cells, "n_genes": n_genes}
    time_function(
        storm.datasets.gillespie, np.full(20, 5.0), np.full(20, 0.3), n_cells=n_cells // 10
    )
    adata = storm.datasets.simulate("time_course", seed=7, **size)
    time_function(tl.fit, adata, duration="duration", time="time")
    time_function(tl.velocity, adata)
    time_function(pl.time_course, adata, adata.var_names[1])

    adata, targets = time_function(storm.datasets.simulate_tfs, seed=7, **size)
    adata.obs["stage"] = pd.qcut(adata.obs["true_time"], 4, labels=False)
    adata.X = (adata.X.multiply(1 / adata.obs[["true_size_factor"]].to_numpy())).log1p().tocsr()
    cshmm.tl.fit(adata, time="stage")
    time_function(tl.fit, adata, duration="duration", trajectory="cshmm")
    time_function(tl.velocity, adata)
    time_function(tl.path_hours, adata)
    time_function(pl.tree_in_hours, adata, time_function(tl.tf_timing, adata, targets))
    return []


def time_cshmm_calls(n_cells, n_genes, directory):
    tl, pl = cshmm.tl, cshmm.pl
    adata, targets = time_function(cshmm.datasets.simulate, n_cells, n_genes, seed=7)
    adata.write_h5ad(directory / "cells.h5ad")
    targets.to_csv(directory / "targets.csv", index=False)
    adata, targets = (
        time_function(cshmm.read, directory / "cells.h5ad"),
        time_function(cshmm.read_targets, directory / "targets.csv"),
    )
    time_function(tl.fit, adata, time="time", targets=targets)
    time_function(tl.predict, adata.copy(), reference=adata)
    time_function(tl.bootstrap, adata, n_resamples=5)
    parent = adata.uns["cshmm"]["parent"]
    leaves = np.setdiff1d(np.arange(len(parent)), parent).tolist()
    time_function(tl.route_genes, adata, path=leaves[0])
    for function in (tl.get_gene_curves, tl.find_gene_modules, tl.rank_fate_genes):
        time_function(function, adata, path=leaves[0])
    time_function(tl.branch_genes, adata, path=leaves[0], other=leaves[1])
    time_function(tl.branch_tfs, adata, path=leaves[0], other=leaves[1])
    time_function(tl.prune, adata, path=leaves[0], key_added="pruned")
    time_function(tl.merge, adata, path=leaves[0], into=leaves[1], key_added="merged")
    adata.obs["half"] = np.resize(["control", "treated"], n_cells)
    time_function(tl.compare, adata, "half")
    time_function(tl.interaction_p_value, 1000, 100, 50, 10)
    time_function(tl.enrich, adata, genes=adata.var_names[:50], gene_sets=sample_gene_sets(adata))
    time_function(tl.ordering_accuracy, adata, stage="time")
    tfs = targets["source"].unique()
    time_function(
        tl.interaction_test, adata, interactions=pd.DataFrame({"a": tfs[:-1], "b": tfs[1:]})
    )
    for function in (
        tl.fitted_model,
        tl.differential_tfs,
        tl.tf_pairs,
        tl.tf_activity,
        pl.tf_activity,
        pl.tree,
        pl.onsets,
        pl.convergence,
    ):
        time_function(function, adata)
    time_function(pl.genes, adata, adata.var_names[:4])
    for function in (pl.heatmap, pl.tf_heatmap):
        time_function(function, adata, path=leaves[0])
    time_function(cshmm.write_report, adata, directory / "report.html")
    time_function(cshmm.write, adata, directory / "fit.h5ad")
    run = (
        directory / "cells.h5ad",
        "--targets",
        directory / "targets.csv",
        "--out",
        directory / "out",
    )
    refit = (directory / "fit.h5ad", "--prune", leaves[0], "--out", directory / "pruned")
    return [time_command("cshmm", "run", *run), time_command("cshmm", "refit", *refit)]


CALLS = {"storm": time_storm_calls, "courses": time_course_calls, "cshmm": time_cshmm_calls}


def sample_gene_sets(adata):
    rng = np.random.default_rng(0)
    return {f"set {index}": list(rng.choice(adata.var_names, 60)) for index in range(50)}


def measure_import(package):
    program = (
        f"import time, jax, anndata; t = time.time(); import {package}; print(time.time() - t)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program]) for _ in range(5)]
    return {"package": package, "s beyond jax and anndata": min(map(float, runs))}


def main(package=None, size=None):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["STORM_JAX_CACHE"] = str(directory / "cache")  # So that commands start cold.
        if package:
            logging.disable(logging.WARNING)
            title = f"{package}, cells by genes: {SIZES[size]}"
            print(f"\n{title:58}   cold s   warm s cold CPU warm CPU")
            if commands := CALLS[package](*SIZES[size], directory):
                print_table("", commands)
            return
        print_table("Import", [measure_import(name) for name in ("storm_jax", "cshmm_jax")])
        print_table(
            "Demos",
            [
                time_command(package, "demo", "--out", directory / package)
                for package in ("storm", "cshmm")
            ],
        )
    for package in CALLS:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, package, size], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
