"""The tests of motion and of varying decay: false positives at rest, and power in motion."""

import logging
import os
from itertools import product
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from measuring import print_table
from scipy import sparse

import storm_jax as storm

SEEDS = range(100, 103)
DURATION = 2.0
STEADY_CASES = {
    "continuum": {},
    "continuum, bursts": {"burst_size": 5},
    "one state, overdispersed": {"structure": "one state", "dispersion": 0.3},
    "continuum, ambient RNA": {"ambient_fraction": 0.1},
    "cell types, ambient RNA": {"structure": "cell types", "ambient_fraction": 0.1},
    "cell types, unequal batches": {"structure": "cell types", "batch_efficiency": 0.6},
    "cell types, unequal stability": {"structure": "cell types", "stability_fraction": 0.5},
}


def simulate_steady_cells(
    structure="continuum",
    *,
    dispersion=0.0,
    burst_size=0,
    ambient_fraction=0.0,
    batch_efficiency=1.0,
    stability_fraction=0.0,
    shape=(1500, 400),
    seed=0,
):
    """Simulate cells at rest, whose levels differ by decay in `stability_fraction` of the genes."""
    rng, (cell_count, gene_count) = np.random.default_rng(seed), shape
    log_change = np.zeros(shape)
    if structure == "continuum":
        log_change = rng.uniform(-1, 1, (cell_count, 2)) @ rng.normal(0, 0.4, (2, gene_count))
    elif structure == "cell types":
        by_type = rng.normal(size=(4, gene_count)) * (rng.random((4, gene_count)) < 0.4)
        log_change = by_type[rng.integers(4, size=cell_count)]
    is_stabilized = rng.random(gene_count) < stability_fraction
    gamma = rng.lognormal(np.log(0.25), 0.7, gene_count) * np.exp(-log_change * is_stabilized)
    level = rng.lognormal(np.log(3), 1, gene_count) * np.exp(log_change)
    means = [level * -np.expm1(-gamma * DURATION), level * np.exp(-gamma * DURATION)]
    if burst_size:
        burst_counts = rng.poisson(level / burst_size * gamma * DURATION).ravel()
        entry = np.repeat(np.arange(level.size), burst_counts)
        survival = np.exp(-gamma.ravel()[entry] * rng.uniform(0, DURATION, len(entry)))
        new_level = np.bincount(entry, rng.exponential(burst_size * survival), level.size)
        old_level = rng.gamma(level / burst_size, burst_size) * np.exp(-gamma * DURATION)
        means = [new_level.reshape(shape), old_level]
    if dispersion:
        means = means * rng.gamma(1 / dispersion, dispersion, (2, *shape))

    batch, size = rng.integers(2, size=cell_count), rng.lognormal(0, 0.35, (cell_count, 1))
    capture = rng.uniform(batch_efficiency, 1, (2, gene_count))[batch]
    new, old = rng.poisson(size * capture * means)
    total = new + old + rng.poisson(ambient_fraction * size * level.mean(axis=0))
    new = rng.binomial(new, np.where(batch, batch_efficiency, 1)[:, None])
    layers = {"new": new.astype(np.float32), "total": total.astype(np.float32)}
    adata = ad.AnnData(layers["total"], layers=layers)
    adata.var["has_varying_decay"] = np.ptp(gamma, axis=0) > 0
    logs = np.log1p(total / total.mean(axis=1, keepdims=True))
    adata.obs["order"] = np.linalg.svd(logs - logs.mean(axis=0), full_matrices=False)[0][:, 0]
    adata.obs["time"] = 2.0 * rng.integers(3, size=cell_count)
    return adata


def redraw_labels(adata, seed=0):
    """Replace the new counts by binomial draws from the totals, at one fraction per gene."""
    total = sparse.csr_matrix(adata.layers["total"])
    fraction = (np.ravel(adata.layers["new"].sum(axis=0)) / np.ravel(total.sum(axis=0))).clip(0, 1)
    draws = np.random.default_rng(seed).binomial(total.data.astype(int), fraction[total.indices])
    redrawn = adata.copy()
    arrays = (draws.astype(np.float32), total.indices, total.indptr)
    redrawn.layers["new"] = sparse.csr_matrix(arrays, shape=total.shape)
    return redrawn


def summarize_motion(vel):
    turnover = np.linalg.norm(vel.layers["gamma"] * vel.layers["Ms"], axis=1)
    return {
        "moving cells": np.mean(vel.obs["velocity_q_value"] < 0.05),
        "speed / turnover": np.median(np.linalg.norm(vel.layers["velocity"], axis=1) / turnover),
    }


def score_decay(adata, vel):
    is_detected = (vel.var["decay_q_value"] < 0.05).reindex(adata.var_names, fill_value=False)
    detected = is_detected.groupby(adata.var["true_regulation"], observed=True).mean()
    genes = vel.var_names[vel.var["true_regulation"] == "decay"]
    estimate, truth = vel[:, genes].layers, adata[:, genes].layers
    gamma_error = np.abs(estimate["gamma"] / truth["true_gamma"] - 1)
    velocities = np.ravel(estimate["velocity"]), np.ravel(truth["true_velocity"])
    return detected.add_prefix("called: ").to_dict() | {
        "gamma: median error": np.median(gamma_error),
        "gamma: within 15%": np.mean(gamma_error < 0.15),
        "velocity correlation": np.corrcoef(velocities)[0, 1],
    }


def measure_steady_cases():
    fits = [(case, {}) for case in STEADY_CASES]
    fits += [("one state, overdispersed", {"trajectory": "order"}), ("continuum", {"time": "time"})]
    for (case, options), seed in product(fits, SEEDS):
        adata = simulate_steady_cells(**STEADY_CASES[case], seed=seed)
        storm.tl.fit(adata, duration=DURATION, **options)
        vel = storm.tl.velocity(adata)
        is_constant = ~vel.var["has_varying_decay"]
        false_decay = np.mean(vel.var["decay_q_value"][is_constant] < 0.05)
        name = ", ".join([case, *(f"{option}=" for option in options)])
        yield {"case": name, **summarize_motion(vel), "false decay": false_decay}


def measure_decay_cases():
    for scenario, seed in product(["lineage", "cycle"], SEEDS):
        adata = storm.datasets.simulate_decay(scenario, seed=seed)
        storm.tl.fit(adata, duration="duration")
        yield {"case": scenario} | score_decay(adata, storm.tl.velocity(adata))
        if scenario == "lineage":
            storm.tl.fit(adata, duration="duration", trajectory="true_time")
            slope = np.polyfit(adata.obs["true_time"], adata.obs["storm_hours"], 1)[0]
            scores = score_decay(adata, storm.tl.velocity(adata))
            yield {"case": "lineage, trajectory=", **scores, "hours slope": slope}


def measure_t_cells(data_directory):
    adata = storm.read(data_directory / "labeling" / "noteseq_tcell_oneshot.h5ad")
    adata = adata[:, np.ravel(adata.layers["total"].sum(axis=0)) >= 300].copy()
    datasets = {"measured": adata, "redrawn": redraw_labels(adata)}
    for (labels, data), time in product(datasets.items(), (None, "stim_time_h")):
        storm.tl.fit(data, duration=1, time=time)
        vel = storm.tl.velocity(data)
        is_moving = vel.obs["velocity_q_value"] < 0.05
        by_harvest = is_moving.groupby(vel.obs["stim_time_h"].astype(float)).mean()
        yield {
            "labels": labels,
            "time=": time,
            "moving cells": is_moving.mean(),
            **by_harvest.rename("{:g} h".format),
            "agreement": vel.uns["velocity_evidence"]["label_agreement"],
            "decay genes": np.sum(vel.var["decay_q_value"] < 0.05),
        }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    steady = pd.DataFrame(measure_steady_cases()).groupby("case", sort=False).max()
    print_table("Cells at rest, the worst of three seeds", steady.reset_index())
    decay = pd.DataFrame(measure_decay_cases()).groupby("case", sort=False).mean()
    print_table("Varying decay", decay.reset_index())
    if data_directory := os.environ.get("STORM_JAX_DATA"):
        print_table("T cells", list(measure_t_cells(Path(data_directory))))
