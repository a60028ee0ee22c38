"""False calls, coverage and power of `compare`, on null and changed comparisons.

Run `python benchmarks/storm_comparison.py [SECTION ...] [--first-seed N] [--draws N]`.
"""

import argparse
import logging
from dataclasses import dataclass, replace
from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
import storm_experiments
from measuring import print_table

import storm_jax as storm

RATES = ("gamma", "alpha")


@dataclass(frozen=True)
class Scenario:
    """A control and a treated group. Each `_sd` is the standard deviation of a logarithm."""

    replicate_count: int = 3
    gene_count: int = 1000
    cells_per_replicate: int = 0
    """0 for bulk samples."""
    depth: float = 1000
    """The median gene's count in a sample."""
    durations: tuple[float, ...] = (2.0,)
    is_chase: bool = False
    hours_treated: float = np.inf
    """The time from the treatment to the harvest. It is at least the labeling time."""
    noise_sd: float = 0.1
    """Of each gene's new and old RNA in each sample, independently."""
    noise_heterogeneity_sd: float = 0.0
    """Of `noise_sd` between genes."""
    donor_sd: float = 0.0
    """Of each gene's rates in each replicate, shared by both groups."""
    uptake_sd: float = 0.0
    """Of the effective labeling time of each replicate."""
    efficiencies: tuple[float, float] = (1.0, 1.0)
    changed_fraction: float = 0.0
    """Gamma doubles in this fraction of the genes, and alpha in as many others."""
    shared_gamma_ratio: float = 1.0
    shared_alpha_ratio: float = 1.0
    fast_decay_retained: float = 1.0
    """The treatment multiplies the decay in excess of a 6 h half-life by this factor."""

    @property
    def options(self):
        options = {"groupby": "condition", "duration": "duration", "replicate": "replicate"}
        return options | ({"method": "chase"} if self.is_chase else {})


def simulate_comparison(scenario, seed):
    """Return an AnnData whose `var` has the true log2 ratios, `true_gamma` and `true_alpha`."""
    rng, gene_count = np.random.default_rng(seed), scenario.gene_count
    gamma = np.log(2) / rng.lognormal(np.log(4), 0.7, gene_count)
    level = scenario.depth * rng.lognormal(0, 0.8, gene_count)
    position = np.arange(gene_count) / gene_count
    basal_gamma = np.minimum(gamma, np.log(2) / 6)
    gamma_ratio = (basal_gamma + scenario.fast_decay_retained * (gamma - basal_gamma)) / gamma
    gamma_ratio *= scenario.shared_gamma_ratio * (1 + (position < scenario.changed_fraction))
    alpha_ratio = scenario.shared_alpha_ratio * (1 + (position[::-1] < scenario.changed_fraction))
    noise_sd = scenario.noise_sd * rng.lognormal(0, scenario.noise_heterogeneity_sd, gene_count)
    donor_effects = rng.lognormal(0, scenario.donor_sd, (scenario.replicate_count, 2, gene_count))

    rows, new_counts, total_counts = [], [], []
    for is_treated, donor in product([0, 1], range(scenario.replicate_count)):
        gamma_before, level_before = donor_effects[donor] * [gamma, level]
        gamma_after = gamma_before * gamma_ratio**is_treated
        final_level = level_before * (alpha_ratio / gamma_ratio) ** is_treated
        total = final_level + (level_before - final_level) * np.exp(
            -gamma_after * scenario.hours_treated
        )
        uptake = rng.lognormal(0, scenario.uptake_sd)
        for duration in scenario.durations:
            new = final_level * -np.expm1(-gamma_after * duration * uptake)
            if scenario.is_chase:
                new = 0.6 * total * np.exp(-gamma_after * duration)
            means = np.array([new, (total - new).clip(0)]) * rng.lognormal(
                0, noise_sd, (2, gene_count)
            )
            new, old = draw_counts(means, scenario.cells_per_replicate, rng)
            new_counts.append(rng.binomial(new, scenario.efficiencies[is_treated]))
            total_counts.append(new + old)
            row = {
                "condition": ["control", "treated"][is_treated],
                "replicate": f"{is_treated}-{donor}",
                "donor": f"donor{donor}",
                "duration": duration,
                "time": scenario.hours_treated if is_treated else 0.0,
            }
            rows += [row] * len(new)
    var = {"true_gamma": np.log2(gamma_ratio).round(12), "true_alpha": np.log2(alpha_ratio)}
    var["true_half_life"] = np.log(2) / (gamma * gamma_ratio)
    layers = {"new": np.vstack(new_counts), "total": np.vstack(total_counts)}
    obs, var = (pd.DataFrame(columns).rename(str) for columns in (rows, var))
    return ad.AnnData(obs=obs, var=var, layers=layers)


def draw_counts(means, cell_count, rng):
    """Return the new and the old counts of one bulk sample, or of overdispersed cells."""
    if cell_count == 0:
        return rng.poisson(means[:, None])
    cell_means = means[:, None] / cell_count * rng.lognormal(0, 0.3, (cell_count, 1))
    return rng.poisson(cell_means * rng.gamma(2, 0.5, cell_means.shape))


def score_table(table, truth):
    """Compare a table with the true log2 ratios, which `truth` has by gene."""
    scores, has_false_call = {}, False
    for rate in RATES:
        expected = truth[f"true_{rate}"][table["gene"]].to_numpy()
        is_called, is_null = (table[f"q_{rate}"] < 0.05).to_numpy(), expected == 0
        has_false_call |= is_called[is_null].any()
        scores[f"{rate} false %"] = 100 * pd.Series(is_called[is_null]).mean()
        scores[f"{rate} found %"] = 100 * pd.Series(is_called[~is_null]).mean()
        if f"log2_{rate}_ratio_low" in table:
            low, high = (table[f"log2_{rate}_ratio_{end}"] for end in ("low", "high"))
            is_covered = ((low <= expected) & (expected <= high))[low.notna()]
            scores[f"{rate} cover %"] = 100 * is_covered.mean()
        errors = table[f"log2_{rate}_ratio"] - expected
        scores[f"{rate} bias"] = errors[~is_null].dropna().median() if (~is_null).any() else np.nan
    return {"any false call %": 100 * has_false_call} | scores


def evaluate_scenario(scenario, seeds, **options):
    rows = []
    for seed in seeds:
        adata = simulate_comparison(scenario, seed)
        rows.append(score_table(storm.tl.compare(adata, **scenario.options | options), adata.var))
    return pd.DataFrame(rows).mean().to_dict()


PAST_OPTIONS = {"unknown": {}, "steady": {"steady": True}, "timed": {"time": "time"}}


def measure_null(seeds):
    for past, replicate_count, noise_sd in product(PAST_OPTIONS, [2, 3, 6], [0.05, 0.2]):
        scenario = Scenario(replicate_count, noise_sd=noise_sd, hours_treated=2.0)
        label = {"past": past, "replicates": replicate_count, "noise": noise_sd}
        case_seeds = [(seed, replicate_count, int(100 * noise_sd)) for seed in seeds]
        yield label | evaluate_scenario(scenario, case_seeds, **PAST_OPTIONS[past])


def measure_power(seeds):
    for past, noise_sd in product(PAST_OPTIONS, [0.05, 0.1, 0.2]):
        hours = 4.0 if past == "timed" else np.inf
        scenario = Scenario(noise_sd=noise_sd, changed_fraction=0.1, hours_treated=hours)
        label = {"past": past, "noise": noise_sd}
        yield label | evaluate_scenario(scenario, seeds, **PAST_OPTIONS[past])


def measure_designs(seeds):
    base = Scenario(changed_fraction=0.1)
    cells = replace(base, cells_per_replicate=100, depth=200, gene_count=500)
    cases = {
        "unequal noise, 2 replicates": (
            replace(base, replicate_count=2, noise_heterogeneity_sd=0.5),
            {},
        ),
        "paired": (replace(base, donor_sd=0.3), {"replicate": "donor"}),
        "donor as covariate": (replace(base, donor_sd=0.3), {"covariates": "donor"}),
        "no replicates": (replace(base, replicate_count=1), {"replicate": None}),
        "durations": (replace(base, durations=(1.0, 2.0, 4.0), replicate_count=2), {}),
        "chase": (replace(base, durations=(0.0, 3.0, 6.0), is_chase=True), {}),
        "chase, no replicate=": (
            replace(base, durations=(0.0, 3.0, 6.0), is_chase=True),
            {"replicate": None},
        ),
        "low counts": (replace(base, depth=50), {}),
        "unequal uptake": (replace(base, uptake_sd=0.15), {}),
        "cells": (cells, {"method": "steady_state"}),
        "cells, no replicate=": (
            replace(cells, noise_sd=0),
            {"method": "steady_state", "replicate": None},
        ),
    }
    for name, (scenario, options) in cases.items():
        yield {"design": name} | evaluate_scenario(scenario, seeds, steady=True, **options)


def measure_shared_changes(seeds):
    base = Scenario(noise_sd=0.05)
    cases = {
        "efficiency 0.75": replace(base, efficiencies=(1, 0.75)),
        "reference efficiency 0.75": replace(base, efficiencies=(0.75, 1)),
        "efficiency 0.75, 30 min": replace(base, efficiencies=(1, 0.75), durations=(0.5,)),
        "efficiency 0.5, doubled genes": replace(base, efficiencies=(1, 0.5), changed_fraction=0.1),
        "fast genes stabilised": replace(base, fast_decay_retained=0.3),
        "the same, efficiency 0.75": replace(base, fast_decay_retained=0.3, efficiencies=(1, 0.75)),
        "all gamma x 2": replace(base, shared_gamma_ratio=2),
        "all gamma x 0.7": replace(base, shared_gamma_ratio=0.7),
        "all alpha x 0.05, recently": replace(base, shared_alpha_ratio=0.05, hours_treated=2.5),
    }
    for (name, scenario), past in product(cases.items(), PAST_OPTIONS):
        if past == "steady" and np.isfinite(scenario.hours_treated):
            continue
        if past == "timed":
            scenario = replace(scenario, hours_treated=min(scenario.hours_treated, 4.0))
        yield {"change": name, "past": past} | evaluate_scenario(
            scenario, seeds, **PAST_OPTIONS[past]
        )


def measure_random_splits(seeds):
    """Split the replicates of the calibration benchmark's experiments into two null groups."""
    for family in storm_experiments.FAMILIES:
        rows = []
        for seed in seeds:
            experiment = storm_experiments.draw_experiment(
                family, seed, replicate_count=4, gene_count=500
            )
            adata = experiment.adata
            adata.obs["half"] = adata.obs["replicate"] % 2
            table = storm.tl.compare(
                adata, groupby="half", replicate="replicate", **experiment.options
            )
            rows.append(score_table(table, adata.var.assign(true_gamma=0.0, true_alpha=0.0)))
        yield {"family": family} | pd.DataFrame(rows).mean().to_dict()


SECTIONS = {
    "null": measure_null,
    "power": measure_power,
    "designs": measure_designs,
    "shared": measure_shared_changes,
    "splits": measure_random_splits,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    logging.getLogger("storm_jax").setLevel("ERROR")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.draws)
    for section in arguments.sections:
        print_table(section, pd.DataFrame(SECTIONS[section](seeds)).dropna(axis=1, how="all"))
