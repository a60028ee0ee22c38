"""Rates from harvests after a stimulus, the effective label, and the cost of many harvests."""

import logging
import time
from itertools import product

import numpy as np
from measuring import print_table, time_call
from storm_experiments import Design, Harvest, Nuisances, simulate_experiment
from storm_scoring import average_rows, score_rates

import storm_jax as storm

SEEDS = (800, 801)


def measure_rates():
    for scenario, seed in product(["time_course", "uneven_time_course"], SEEDS):
        adata = storm.datasets.simulate(scenario, n_cells=4000, n_genes=500, seed=seed)
        for time_column in ("time", None):
            storm.tl.fit(adata, duration="duration", time=time_column)
            var = adata.var[adata.var["true_changing"]]
            row = {"scenario": scenario, "time=": bool(time_column)} | score_rates(var)
            yield row | {"no_past %": 100 * (var["storm_status"] == "no_past").mean()}


def simulate_course(spacing, harvest_count, nuisances, seed, gene_count=500):
    harvests = tuple(Harvest(1.0, time=spacing * index) for index in range(harvest_count))
    design = Design(harvests, is_bulk=False, gene_count=gene_count, cell_count=2000)
    return simulate_experiment(design, nuisances, seed).adata


def measure_effective_label():
    """The label is nominally 1 h long."""
    for lag, spacing, seed in product([0, 0.5], [1, 2, 6, 24], SEEDS):
        adata = simulate_course(spacing, 5, Nuisances(lag=lag), seed)
        storm.tl.fit(adata, duration=1, time="time")
        row = {"true lag": lag, "spacing": spacing, "lag": adata.uns["storm"]["lag"]}
        yield row | score_rates(adata.var)


def measure_cost():
    """CPU seconds of a fit that is already compiled."""
    for harvest_count in (10, 100):
        adata = simulate_course(12 / harvest_count, harvest_count, Nuisances(), 0, gene_count=1000)

        def fit_course(adata=adata):
            storm.tl.fit(adata, duration=1, time="time")

        fit_course()
        seconds = time_call(fit_course, clock=time.process_time)
        yield {"harvests": harvest_count, "CPU s": np.round(seconds, 2)}


if __name__ == "__main__":
    logging.getLogger("storm_jax").setLevel("ERROR")
    print_table("Changing genes", average_rows(measure_rates(), ["scenario", "time="]))
    print_table("Effective label", average_rows(measure_effective_label(), ["true lag", "spacing"]))
    print_table("Cost", list(measure_cost()))
