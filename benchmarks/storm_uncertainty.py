"""The coverage of the intervals in overdispersed cells at steady state, with a perfect label."""

import logging
from itertools import product

from measuring import print_table
from storm_scoring import average_rows, score_rates

import storm_jax as storm

SEEDS = (900,)
FITS = [
    *product(["baseline", "splicing"], ["past_state", "steady_state", "transient"]),
    ("switching", "transient"),
]
PERFECT_LABEL = {"efficiency": 1, "lag": 0, "dropout": 0}


def measure_coverage():
    for (model, method), seed in product(FITS, SEEDS):
        options = {"splicing": model == "splicing", "p_off": 0.3 * (model == "switching")}
        adata = storm.datasets.simulate(
            "stationary", n_cells=2000, dispersion=0.5, seed=seed, **options
        )
        storm.tl.fit(adata, duration="duration", model=model, method=method, **PERFECT_LABEL)
        for rate in ["beta", "gamma_s"] if model == "splicing" else ["gamma"]:
            yield {"model": model, "method": method, "rate": rate} | score_rates(adata.var, rate)


if __name__ == "__main__":
    logging.getLogger("storm_jax").setLevel("ERROR")
    print_table("95% intervals", average_rows(measure_coverage(), ["model", "method", "rate"]))
