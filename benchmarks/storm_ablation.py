"""Switch off each correction of the past-state and time-course estimators in turn.

The seeds were not used to choose any constant. Entries are the median error of gamma and the
coverage of its intervals, both in %, over all genes of a time course. Past states are scored
on the genes that change, except in `CONSTANT_SCENARIOS`.
"""

import logging
import sys
from contextlib import ExitStack
from functools import cache
from itertools import product
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
from measuring import print_table
from storm_experiments import Design, Harvest, Nuisances, simulate_experiment
from storm_scoring import score_rates

import storm_jax as storm
from storm_jax.estimators.past_state import estimator as past_state
from storm_jax.estimators.past_state import rates, tracing
from storm_jax.estimators.time_course import effective_labeling, shared
from storm_jax.estimators.time_course import estimator as time_course

SEEDS = (701, 702)
PERFECT_LABEL = {"efficiency": 1, "lag": 0, "dropout": 0}
SCENARIOS = {
    "bifurcation": ("bifurcation", {}),
    "two branches": ("two_branches", {"durations": (1.0,)}),
    "shallow": ("two_branches", {"depth": 300}),
    "pulse": ("pulse", {}),
    "on and off": ("on_off", {"durations": (1.0,)}),
    "stationary": ("stationary", {"durations": (1.0,), "dispersion": 0.3}),
    "constant genes": ("stimulus", {"durations": (1.0,)}),
    "no time=": ("time_course", {}),
}
CONSTANT_SCENARIOS = ("stationary", "constant genes")
PAST_STATE_VARIANTS = {
    "default": [],
    "no shrinkage": [(rates, "_NOISE_FACTOR", 0.0)],
    "no error of the departure": [(rates, "_DEPARTURE_ERROR", 0.0)],
    "no test of a missing past": [(past_state, "_MIN_CHANGING_FRACTION", np.inf)],
    "no correction for exclusion": [(past_state, "_compute_exclusion_factor", lambda *sums: 1.0)],
    "no exclusion of cells": [(tracing, "_MAX_CELL_Z_SCORE", np.inf)],
    "no gain": [(tracing, "_GAIN_BOUNDS", (1.0, 1.0))],
}
COURSES = {  # The hours between five harvests, whether they are bulk, and their nuisances.
    "2 h": (2, False, Nuisances()),
    "daily": (24, False, Nuisances()),
    "daily, bulk": (24, True, Nuisances()),
    "noisy, growing": (2, False, Nuisances(sample_noise_sd=0.1, growth=0.04)),
    "uneven label": (2, True, Nuisances(efficiency=0.6, sample_efficiency_sd=0.15)),
    "late label": (2, False, Nuisances(lag=0.55)),
}


def fix_parameters(**flags):
    def build_flags(*values):
        return shared.Parameters(*values)._replace(**flags)

    return [(time_course, "Parameters", build_flags)]


TIME_COURSE_VARIANTS = {
    "default": [],
    "no scale": [(time_course, "estimate_effective_labeling", lambda *arguments: None)],
    "any scale": [(effective_labeling, "_MIN_GAIN", 0.0)],
    "one prior": [
        (effective_labeling, "_ALTERNATIVE_KNOT_POSITION", 0.5),
        (effective_labeling, "_ALTERNATIVE_RESPONSE_FRACTION", np.inf),
    ],
    "no uptake": fix_parameters(log_uptake=False),
    "no trend or amount": fix_parameters(log_alpha=False, log_size=False),
    "no sample noise": [(shared, "_INITIAL_SAMPLE_NOISE", 0.0)],
}


@cache
def simulate_cells(name, seed):
    scenario, options = SCENARIOS[name]
    return storm.datasets.simulate(scenario, n_cells=2000, n_genes=500, seed=seed, **options)


def score_past_state(name, seed):
    adata = simulate_cells(name, seed)
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor", **PERFECT_LABEL)
    return score_rates(adata.var[adata.var["true_changing"] != (name in CONSTANT_SCENARIOS)])


@cache
def simulate_course(name, seed):
    spacing, is_bulk, nuisances = COURSES[name]
    harvests = tuple(Harvest(1.0, time=spacing * index) for index in range(5))
    design = Design(harvests, is_bulk, replicate_count=1 + is_bulk, gene_count=256)
    return simulate_experiment(design, nuisances, seed).adata


def score_time_course(name, seed):
    adata = simulate_course(name, seed)
    storm.tl.fit(adata, duration=1, time="time")
    return score_rates(adata.var)


def run_variants(variants, names, score_fit):
    for variant, patches in variants.items():
        with ExitStack() as stack:
            for module, name, value in patches:
                stack.enter_context(patch.object(module, name, value))
            if any(module is tracing for module, _, _ in patches):
                jax.clear_caches()  # Its constants are part of compiled programs.
            rows = [{"name": name} | score_fit(name, seed) for name, seed in product(names, SEEDS)]
        means = pd.DataFrame(rows).groupby("name", sort=False).mean()
        yield {"variant": variant} | {
            name: f"{row['error %']:.1f} / {row['coverage %']:.0f}"
            for name, row in means.iterrows()
        }


if __name__ == "__main__":
    logging.getLogger("storm_jax").setLevel("ERROR")
    studies = {
        "past_state": (PAST_STATE_VARIANTS, SCENARIOS, score_past_state),
        "time_course": (TIME_COURSE_VARIANTS, COURSES, score_time_course),
    }
    for method in sys.argv[1:] or studies:
        print_table(method, list(run_variants(*studies[method])))
