"""Velocity against the truth: the field, the paper's formula, and Dynamo with our smoothing."""

import logging
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import BENCHMARK_DIRECTORY, measure_process, parse_peer_interpreter, print_table
from storm_accuracy import VARIANTS
from storm_scoring import average_rows, score_velocity

import storm_jax as storm
from storm_jax.velocity import pooled

SEEDS = range(3)
CELL_COUNTS = {
    "pulse": 2000,
    "bifurcation": 3000,
    "cell_cycle": 3000,
    "stimulus": 3000,
    "two_branches": 3000,
    "on_off": 2000,
}


def score_with_error(velocity, truth):
    error = np.linalg.norm(velocity - truth) / np.linalg.norm(truth)
    return {"error": error} | score_velocity(velocity, truth)


def get_true_velocity(adata, vel):
    return adata[vel.obs_names, vel.var_names].layers["true_velocity"]


def prefix_scores(scores_by_method):
    return {
        f"{method} {name}": value
        for method, scores in scores_by_method.items()
        for name, value in scores.items()
    }


def generate_simulations(variants, seeds):
    for (scenario, n_cells), variant, seed in product(CELL_COUNTS.items(), variants, seeds):
        if (scenario, variant) != ("bifurcation", "one duration"):  # That is its plain design.
            adata = storm.datasets.simulate(
                scenario, n_cells=n_cells, seed=seed, **VARIANTS[variant]
            )
            yield {"scenario": scenario, "variant": variant}, adata


def measure_methods():
    for case, adata in generate_simulations(VARIANTS, SEEDS):
        storm.tl.fit(adata, duration="duration", size_factor="true_size_factor")
        scores = {}
        for method in ("field", "pooled"):
            vel = storm.tl.velocity(adata, method=method)
            scores[method] = score_with_error(vel.layers["velocity"], get_true_velocity(adata, vel))
        evidence = {
            "moving cells": np.mean(vel.obs["velocity_q_value"] < 0.05),
            "false decay": np.mean(vel.var["decay_q_value"] < 0.05),
        }
        yield case | prefix_scores(scores) | evidence


def run_dynamo(adata, interpreter):
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory) / "cells.h5ad", Path(directory) / "result.npz"
        counts = adata.copy()
        counts.layers.pop("true_velocity", None)
        counts.write_h5ad(input_path)
        script = BENCHMARK_DIRECTORY / "run_dynamo.py"
        measure_process(script, input_path, output_path, python=interpreter)
        result = np.load(output_path)
        return pd.DataFrame(result["velocity"], result["cells"], result["genes"]).dropna(axis=1)


def generate_smoothed_velocities(velocity, vel):
    """Yield `velocity` pooled over our neighbours, and regressed on the states of our field."""
    position = vel.obsm["X_pca"]
    rule = pooled.NearestNeighborRule(position, pooled.get_default_pool_size(vel.n_obs))
    neighborhoods = pooled.pool_across_durations(rule, np.zeros(vel.n_obs, int))
    pool = neighborhoods.add_second_pass().build_pool()
    yield np.asarray(pool.sum(velocity) / pool.sum(np.ones((vel.n_obs, 1), np.float32)))
    vel = vel.copy()
    vel.layers["velocity"] = velocity
    yield np.asarray(storm.tl.velocity_field(vel).velocity(position))


def measure_dynamo(interpreter):
    """Dynamo computes its own size factors, so here the fit does too."""
    for case, adata in generate_simulations(["plain", "one duration"], [0]):
        dynamo_table = run_dynamo(adata, interpreter)
        storm.tl.fit(adata, duration="duration")
        vel = storm.tl.velocity(adata)
        vel = vel[dynamo_table.index, vel.var_names.intersection(dynamo_table.columns)]
        truth, velocity = get_true_velocity(adata, vel), dynamo_table[vel.var_names].to_numpy("f4")
        smoothed = generate_smoothed_velocities(velocity, vel)
        smoothed_scores = [score_with_error(values, truth) for values in smoothed]
        scores = {
            "storm": score_with_error(vel.layers["velocity"], truth),
            "Dynamo": score_with_error(velocity, truth),
            "smoothed": min(smoothed_scores, key=lambda scores: scores["error"]),
        }
        yield case | prefix_scores(scores)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    interpreter = parse_peer_interpreter(__doc__)
    table = average_rows(measure_methods(), ["scenario", "variant"])
    print_table("The field and the paper's formula", table)
    print(f"Mean ratio of errors: {(table['field error'] / table['pooled error']).mean():.3f}")
    if interpreter:
        print_table("Against Dynamo", measure_dynamo(interpreter))
