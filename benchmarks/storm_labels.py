"""Default fits of changing cells at five durations, with perfect and with imperfect labels."""

import argparse
import logging

import numpy as np
import pandas as pd
from measuring import print_table
from storm_calibration import score_fit

import storm_jax as storm

DURATIONS = np.array([0.5, 1, 2, 4, 8])
SCENARIOS = ("stationary", "two_branches", "bifurcation")
IMPERFECT_LABELS = ((0.5, 0), (0.5, 0.75), (0.7, 0.4), (0.9, 0.15), (0.9, 0.75))
"""Pairs of an efficiency and a lag."""


def simulate_imperfect_label(scenario, efficiency, lag, seed, n_cells=2000, n_genes=500):
    effective = (DURATIONS - lag).clip(0)
    adata = storm.datasets.simulate(
        scenario, n_cells=n_cells, n_genes=n_genes, durations=tuple(effective), seed=seed
    )
    adata.obs["duration"] = DURATIONS[np.searchsorted(effective, adata.obs["duration"])]
    new = adata.layers["new"]
    new.data[:] = np.random.default_rng(seed).binomial(new.data.astype(int), efficiency)
    return adata


def score_labels(labels, first_seed):
    for scenario in SCENARIOS:
        for seed, (efficiency, lag) in enumerate(labels, start=first_seed):
            adata = simulate_imperfect_label(scenario, efficiency, lag, seed)
            storm.tl.fit(adata, duration="duration")
            record = adata.uns["storm"]
            yield {
                "scenario": scenario,
                "error of efficiency": abs(record["efficiency"] - efficiency),
                "error of lag": abs(record["lag"] - lag),
                **score_fit(adata.var),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    first_seed = parser.parse_args().first_seed
    logging.getLogger("storm_jax").setLevel("ERROR")
    for title, labels in {"Perfect label": [(1, 0)] * 3, "Imperfect": IMPERFECT_LABELS}.items():
        scores = pd.DataFrame(score_labels(labels, first_seed)).groupby("scenario", sort=False)
        print_table(title, scores.mean().reset_index())
