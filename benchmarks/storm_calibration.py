"""Bias, error, coverage and interval width of default fits, on whole random experiments."""

import argparse
import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd
from measuring import print_table
from storm_experiments import FAMILIES, draw_experiment

import storm_jax as storm


def score_fit(var, truth="true_gamma"):
    """Over the genes that have an estimate. The width is the ratio of an interval's ends."""
    var = var[var["storm_gamma"].notna()]
    log_ratio = np.log(var["storm_gamma"] / var[truth])
    is_covered = var[truth].between(var["storm_gamma_low"], var["storm_gamma_high"])
    return {
        "bias %": 100 * np.expm1(log_ratio.median()),
        "error %": 100 * np.expm1(log_ratio).abs().median(),
        "coverage %": 100 * is_covered.mean(),
        "width": (var["storm_gamma_high"] / var["storm_gamma_low"]).median(),
    }


def score_draws(families: Iterable[str], seeds: Iterable[int], **design_overrides):
    rows = []
    for family in families:
        for seed in seeds:
            experiment = draw_experiment(family, seed, **design_overrides)
            storm.tl.fit(experiment.adata, **experiment.options)
            is_perfect = experiment.nuisances.has_perfect_label
            row = {"family": family, "seed": seed, "perfect label": is_perfect}
            rows.append(row | score_fit(experiment.adata.var))
    return pd.DataFrame(rows)


def summarise_families(draws):
    """Coverage is a mean over the draws, and the other figures are medians."""
    by_family = draws.groupby("family", sort=False)
    perfect = draws[draws["perfect label"]].groupby("family")
    return pd.DataFrame(
        {
            "draws": by_family.size(),
            "bias %": by_family["bias %"].median(),
            "bias %, perfect label": perfect["bias %"].median(),
            "error %": by_family["error %"].median(),
            "coverage %": by_family["coverage %"].mean(),
            "width": by_family["width"].median(),
        }
    ).reset_index(names="family")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20, help="experiments in each family")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    arguments = parser.parse_args()
    logging.getLogger("storm_jax").setLevel("ERROR")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.draws)
    print_table("Default fits", summarise_families(score_draws(arguments.families, seeds)))
