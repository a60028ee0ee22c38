"""Velocity after a fit with time=: on simulated time courses, and on the real T cells."""

import logging
import os
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import parse_peer_interpreter, print_table
from storm_velocity import run_dynamo, score_with_error

import storm_jax as storm


def measure_simulations():
    """Score the cells after the stimulus, since the others have no true velocity."""
    for scenario, seed in product(["time_course", "uneven_time_course"], range(3)):
        adata = storm.datasets.simulate(scenario, n_cells=4000, seed=seed)
        for time in ("time", None):
            storm.tl.fit(adata, duration="duration", time=time, size_factor="true_size_factor")
            vel = storm.tl.velocity(adata)
            estimate, truth = (
                vel.layers["velocity"],
                adata[:, vel.var_names].layers["true_velocity"],
            )
            within = [
                pd.DataFrame(values)
                - pd.DataFrame(values).groupby(vel.obs["time"].to_numpy()).transform("mean")
                for values in (estimate, truth)
            ]
            later = vel.obs["time"].to_numpy() > 0
            row = {"scenario": scenario, "time=": bool(time)} | score_with_error(
                estimate[later], truth[later]
            )
            if scenario == "uneven_time_course":
                row["within harvests"] = np.corrcoef(*map(np.ravel, within))[0, 1]
            yield row


def average_by_harvest(values, adata):
    return pd.DataFrame(values).groupby(adata.obs["stim_time_h"].to_numpy(float)).mean()


def compute_expression(adata):
    """Compute each harvest's mean fractions of the transcriptome, in counts of the median cell."""
    counts = adata.layers["total"].toarray()
    means = average_by_harvest(counts, adata).set_axis(adata.var_names, axis=1)
    return means.div(means.sum(axis=1), axis=0) * np.median(counts.sum(axis=1))


def compute_mean_velocity(adata, genes, **options):
    storm.tl.fit(adata, duration=1, **options)
    vel = storm.tl.velocity(adata, genes=genes)
    return average_by_harvest(vel.layers["velocity"], adata).set_axis(vel.var_names, axis=1)[genes]


def compare_with_other_half(levels, velocities):
    """Correlate the mean velocity of two harvests with the other half's change between them."""
    noise = np.sqrt(levels.mean())
    for name, velocity in velocities.items():
        row = {"velocity": name}
        for early, late in pairwise(levels.index):
            moving = velocity.loc[[early, late]].mean() / noise
            row[f"{early:g}-{late:g} h"] = moving.corr(
                (levels.loc[late] - levels.loc[early]) / noise
            )
        # The speed along the slope between the adjacent harvests, relative to that slope.
        slope = pd.DataFrame(
            np.gradient(levels, levels.index, axis=0), levels.index, levels.columns
        )
        relative_speed = (velocity * slope / noise**2).sum(axis=1) / (slope**2 / noise**2).sum(
            axis=1
        )
        yield row | {f"speed {hours:g}": values for hours, values in relative_speed.items()}


def predict_held_out_harvests(adata, genes, interpreter):
    """Predict a harvest by the cubic that has the levels and velocities of the two beside it."""
    levels = compute_expression(adata)[genes]
    noise = np.sqrt(levels.mean())
    for hours in levels.index[1:-1]:
        training = adata[adata.obs["stim_time_h"] != hours].copy()
        velocities = {"ours": compute_mean_velocity(training, genes, time="stim_time_h")}
        knots, curves = (
            training.uns["storm"]["course"]["knots"],
            training[:, genes].varm["storm_expression"],
        )
        if interpreter:
            velocities["Dynamo"] = compute_dynamo_means(training, genes, interpreter)
        midpoint = levels.loc[[hours - 2, hours + 2]].mean()
        predictions = {
            "interpolation": midpoint,
            "our course": [np.interp(hours, knots, values) for values in curves],
        }
        for name, velocity in velocities.items():
            predictions[name] = midpoint + (velocity.loc[hours - 2] - velocity.loc[hours + 2]) / 2
        errors = {
            name: (values - levels.loc[hours]) / noise for name, values in predictions.items()
        }
        yield {"left out": hours} | {
            name: np.sqrt(np.mean(values**2)) for name, values in errors.items()
        }


def compute_dynamo_means(adata, genes, interpreter):
    subset = adata[:, genes].copy()
    subset.obs["duration"] = 1.0
    velocity = run_dynamo(subset, interpreter).reindex(columns=genes, fill_value=0)
    return average_by_harvest(velocity.to_numpy(), adata[velocity.index]).set_axis(genes, axis=1)


def measure_t_cells(data_directory, interpreter):
    adata = storm.read(data_directory / "labeling" / "noteseq_tcell_oneshot.h5ad")
    genes = adata.var_names[np.ravel(adata.layers["total"].sum(axis=0)) >= 300]
    is_first_half = np.random.default_rng(0).random(adata.n_obs) < 0.5
    half = adata[is_first_half].copy()
    velocities = {"without time=": compute_mean_velocity(half, genes)}
    velocities["with time="] = compute_mean_velocity(half, genes, time="stim_time_h")
    if interpreter:
        velocities["Dynamo"] = compute_dynamo_means(half, genes, interpreter)
    print_table(
        "T cells, against the other half",
        compare_with_other_half(compute_expression(adata[~is_first_half])[genes], velocities),
    )
    print_table("Nr4a1's velocity", [velocities["with time="]["Nr4a1"].to_dict()])
    print_table(
        "T cells, the error on a harvest left out",
        predict_held_out_harvests(adata, genes, interpreter),
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if data_directory := os.environ.get("STORM_JAX_DATA"):
        measure_t_cells(Path(data_directory), parse_peer_interpreter(__doc__))
    table = pd.DataFrame(measure_simulations()).groupby(["scenario", "time="], sort=False).mean()
    print_table("Simulations", table.reset_index())
