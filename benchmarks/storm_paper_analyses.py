"""The count tests' size, power and time, and phase durations on a simulated cell cycle."""

import os
from functools import partial
from itertools import product
from pathlib import Path

from measuring import print_table, time_call

import storm_jax as storm
from storm_jax.datasets.scenarios import CYCLE_PHASES

SIMULATION_OPTIONS = {"baseline": {}, "switching": {"p_off": 0.3}, "splicing": {"splicing": True}}
OPTIONS = {"duration": "duration", "size_factor": "true_size_factor"}


def summarize_outcomes(table):
    p_value = table["p_value"].dropna()
    return {
        "determined %": 100 * len(p_value) / len(table),
        "rejected %": 100 * (p_value < 0.05).mean(),
    }


def measure_count_tests():
    """3,000 cells by 2,000 genes at six durations. The first call of a model includes compiling."""
    cases = [
        *SIMULATION_OPTIONS.items(),
        ("baseline", SIMULATION_OPTIONS["switching"]),
        ("baseline", {"p_off": 0.05}),
        ("switching", {}),
    ]
    for counts_per_gene, (model, options) in product([2.3, 30], cases):
        adata = storm.datasets.simulate(
            "stationary", n_genes=2000, depth=2000 * counts_per_gene, **options
        )
        test = partial(storm.tl.count_test, adata, model=model, **OPTIONS)
        row = {
            "counts a gene": counts_per_gene,
            "tested": model,
            "true p_off": options.get("p_off", 0),
        }
        yield (
            row
            | {"first s": time_call(test), "second s": time_call(test)}
            | summarize_outcomes(test())
        )


def measure_totals_test():
    for spread in [0, 0.3]:
        adata = storm.datasets.simulate("stationary", n_genes=2000, size_spread=spread)
        yield {"size spread": spread} | summarize_outcomes(
            storm.tl.totals_test(adata, duration="duration")
        )


def measure_k562(directory):
    adata = storm.read(directory / "labeling" / "nascseq2_k562_oneshot.h5ad")
    for model in ["baseline", "switching", "bursting"]:
        yield {"tested": model} | summarize_outcomes(
            storm.tl.count_test(adata, duration="time", model=model)
        )


def measure_phases():
    """The truth is the part of each phase that lies between the start and the stop."""
    for seed in range(3):
        adata = storm.datasets.simulate("cell_cycle", seed=seed)
        storm.tl.fit(adata, duration="duration")
        vel = storm.tl.velocity(adata)
        table = storm.tl.phase_durations(vel, order="cycle_position", phase="phase")
        table = table.set_index("phase")
        truth = table["covered"] * [CYCLE_PHASES[name] for name in table.index]
        scores = {
            "correctness": storm.tl.correctness(vel, order="cycle_position", period=1).mean(),
            "consistency": storm.tl.consistency(vel).mean(),
        }
        hours = table["hours"]
        yield {"seed": seed, "hours": "estimated", **hours, "all": hours.sum()} | scores
        yield {"seed": seed, "hours": "true", **truth, "all": truth.sum()}


if __name__ == "__main__":
    print_table("Count test at the 5% level", list(measure_count_tests()))
    print_table("Totals across durations, which are the same", list(measure_totals_test()))
    if directory := os.environ.get("STORM_JAX_DATA"):
        print_table("K562", list(measure_k562(Path(directory))))
    print_table("A cycle of 21 h", list(measure_phases()))
