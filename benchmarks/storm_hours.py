"""Trajectories in hours: simulated trees with planted TFs, the real T cells, and speed."""

import logging
import os
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import print_table
from storm_velocity import score_with_error

import cshmm_jax as cshmm
import storm_jax as storm

SEEDS = range(3)
DESIGNS = {
    "two branches": {},
    "- one duration": {"durations": [1.0]},
    "- shallow": {"depth": 500},
    "planted TFs": None,
}
FIT = {"duration": "duration", "size_factor": "true_size_factor"}


def fit_tree(adata, **options):
    counts = adata.layers["total"].toarray()
    depth = counts.sum(axis=1, keepdims=True)
    adata.X = np.log1p(counts / depth * np.median(depth))
    cshmm.tl.fit(adata, **options)


def build_tree_options(adata, tree_source):
    """Give CSHMM the cell types, or the quarter of the course that each cell is from."""
    if tree_source == "types":
        edges = [("Progenitor", "Fate A"), ("Progenitor", "Fate B")]
        return {"time": None, "init": cshmm.Tree.from_labels(adata.obs["cell_type"], edges)}
    adata.obs["quarter"] = pd.cut(adata.obs["true_time"], 4, labels=False)
    return {"time": "quarter"}


def score_hours(adata):
    hours, truth, var = adata.obs["storm_hours"], adata.obs["true_time"], adata.var
    offset, vel = np.median(hours - truth), storm.tl.velocity(adata)
    velocity = score_with_error(
        vel.layers["velocity"], adata[:, vel.var_names].layers["true_velocity"]
    )
    changing = var[var["true_changing"]]
    covered = changing["true_gamma"].between(
        changing["storm_gamma_low"], changing["storm_gamma_high"]
    )
    return {
        "hours error": np.abs(hours - truth - offset).mean(),
        "hours slope": np.polyfit(truth, hours, 1)[0],
        "offset": offset,
        **velocity,
        "gamma %": 100 * (changing["storm_gamma"] / changing["true_gamma"] - 1).abs().median(),
        "gamma covered": covered.mean(),
    }


def score_tfs(adata, targets):
    timing, truth = storm.tl.tf_timing(adata, targets), adata.uns["true_tfs"].set_index("tf")
    best = timing.drop_duplicates("tf").set_index("tf")
    planted, inactive = best.loc[truth.index], best.drop(truth.index)
    error = (planted["hours"] - truth["hours"]).abs()
    return {
        "TFs detected": (planted["q_value"] < 0.05).mean(),
        "TF error": error.mean(),
        "worst": error.max(),
        "TFs covered": truth["hours"].between(planted["hours_low"], planted["hours_high"]).mean(),
        "inactive called": (inactive["q_value"] < 0.05).mean(),
    }


def measure_simulations():
    for (design, options), tree_source, seed in product(
        DESIGNS.items(), ["types", "quarters"], SEEDS
    ):
        if options is None:
            adata, targets = storm.datasets.simulate_tfs(seed=seed)
        else:
            adata = storm.datasets.simulate(seed=seed, **options)
        fit_tree(adata, **build_tree_options(adata, tree_source))
        storm.tl.fit(adata, trajectory="cshmm", **FIT)
        row = {"design": design, "tree from": tree_source} | score_hours(adata)
        yield row | (score_tfs(adata, targets) if options is None else {})


def measure_t_cells(data_directory):
    adata = storm.read(data_directory / "labeling" / "noteseq_tcell_oneshot.h5ad")
    harvest = adata.obs["stim_time_h"].astype(float)
    adata.obs["order"] = harvest.rank(method="dense")
    fit_tree(adata, time="order")
    for trajectory in ("cshmm", "order"):
        storm.tl.fit(adata, duration=1, trajectory=trajectory)
        print_table(f"Paths of {trajectory!r}", storm.tl.path_hours(adata))
        hours = adata.obs["storm_hours"]
        median = hours.groupby(harvest).median()
        median -= median.iloc[0]
        scaled = {f"{true:g} h": 8 * value / median.iloc[-1] for true, value in median.items()}
        rank = hours.corr(harvest, method="spearman")
        yield {"trajectory": trajectory, **scaled, "span": median.iloc[-1], "Spearman": rank}


def measure_speed():
    adata = storm.datasets.simulate()
    fit_tree(adata, **build_tree_options(adata, "quarters"))

    def time_warm_fit(**options):
        storm.tl.fit(adata, **FIT, **options)
        start = time.process_time()
        storm.tl.fit(adata, **FIT, **options)
        return time.process_time() - start

    default, trajectory = time_warm_fit(), time_warm_fit(trajectory="cshmm")
    return {"default s": default, "trajectory s": trajectory, "ratio": trajectory / default}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    if data_directory := os.environ.get("STORM_JAX_DATA"):
        print_table(
            "T cells: median hours of each harvest, scaled to 8",
            list(measure_t_cells(Path(data_directory))),
        )
    table = pd.DataFrame(measure_simulations()).groupby(["design", "tree from"], sort=False).mean()
    print_table("Simulations", table.reset_index())
    print_table("Processor time, warm", [measure_speed()])
