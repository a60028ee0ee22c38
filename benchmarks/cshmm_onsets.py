"""The recovery of simulated TFs and of their onsets, which lie from 0 to 0.9 on a path."""

import argparse

import pandas as pd
from cshmm_scoring import score_against_truth
from measuring import print_table

import cshmm_jax as cshmm

FIRST_SEED = 100  # Lower seeds chose the method's constants.
DESIGNS = {
    "standard": {},
    "2,000 UMIs": {"depth": 2000},
    "20% dropouts": {"dropout": 0.2},
    "600 UMIs": {"depth": 600},
    "700 cells": {"n_cells": 700},
    "one fork, all at 0.75": {"parent": [-1, 0, 0], "onsets": (0.75, 0.75)},
}


def score_design(design, seed):
    adata, targets = cshmm.datasets.simulate(**{"onsets": (0, 0.9)} | design, seed=seed)
    cshmm.tl.fit(adata, targets=targets)
    tfs = adata.uns["cshmm"]["tfs"]
    return score_against_truth(adata) | {"width": (tfs["onset_high"] - tfs["onset_low"]).median()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    rows = [
        {"design": name} | dict(pd.DataFrame([score_design(design, seed) for seed in seeds]).mean())
        for name, design in DESIGNS.items()
    ]
    print_table(f"Means of {len(seeds)} simulations", rows)
