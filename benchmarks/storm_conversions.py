"""Gamma from simulated reads with one duration, and the cost of fitting a large cB table.

python benchmarks/storm_conversions.py accuracy [--seed 1000] [--draws 5]
python benchmarks/storm_conversions.py speed [--rows 20000000]
"""

import argparse
import logging
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import print_table

import storm_jax as storm

DURATION = 2.0
SCENARIOS = {
    "cB, four samples": {"layout": "cb"},
    "cB, four samples and a control": {"layout": "cb", "has_control": True},
    "SLAM-DUNK, four samples": {"layout": "slamdunk"},
    "dynast, two samples of 200 cells": {"layout": "dynast", "sample_count": 2, "cell_sd": 0.25},
    "cB, one sample": {"layout": "cb", "sample_count": 1},
    "cB, four shallow samples": {"layout": "cb", "depth": 300},
    "cB, rates that vary by gene and read": {"layout": "cb", "has_control": True, "noise": 0.15},
}


def simulate_reads(
    seed, sample_count=4, has_control=False, cell_sd=0.0, noise=0.0, gene_count=300, depth=1500
):
    """Return a row per read, each gene's gamma, and each sample's new and old conversion rate.

    `noise` is the standard deviation of log rates between genes and between reads, which the
    mixture does not model. Each sample has 200 cells, whose log new rates vary by `cell_sd`.
    """
    rng = np.random.default_rng(seed)
    gamma = rng.lognormal(np.log(0.2), 0.7, gene_count)
    expression = depth * rng.lognormal(-0.5, 1, gene_count)
    thymine_fraction = rng.uniform(0.12, 0.42, gene_count)
    gene_factors = rng.lognormal(0, noise, (2, gene_count))
    old_rate = np.exp(rng.uniform(np.log(0.0005), np.log(0.003)))
    names = [f"s{index}" for index in range(sample_count)] + ["control"] * has_control
    rates = pd.DataFrame(
        {
            "new_rate": rng.uniform(0.02, 0.06, len(names)),
            "old_rate": old_rate * rng.lognormal(0, 0.1, len(names)),
        },
        names,
    )
    tables = []
    for name, (new_rate, old_rate) in rates.iterrows():
        read_counts = rng.poisson(expression * rng.lognormal(0, 0.1, gene_count))
        gene = np.repeat(np.arange(gene_count), read_counts)
        cell = rng.integers(200, size=len(gene))
        thymines = rng.binomial(100, thymine_fraction[gene])
        is_new = (rng.random(len(gene)) > np.exp(-gamma[gene] * DURATION)) & (name != "control")
        new_rates = new_rate * gene_factors[0, gene] * rng.lognormal(0, cell_sd, 200)[cell]
        new_rates *= rng.lognormal(0, noise, len(gene))
        old_rates = old_rate * gene_factors[1, gene]
        conversions = rng.binomial(thymines, np.where(is_new, new_rates, old_rates))
        columns = {"sample": name, "cell": cell, "gene": gene, "nT": thymines, "TC": conversions}
        columns |= {"new_rate": new_rates, "old_rate": old_rates}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables), pd.Series(gamma).rename(index=str), rates


def write_reads(reads, layout, directory):
    """Write the reads as the pipeline would, and return the path for `storm.read`."""
    reads = reads.rename(columns={"gene": "XF"})
    if layout == "cb":
        table = reads.groupby(["sample", "XF", "TC", "nT"]).size().reset_index(name="n")
        table.to_csv(directory / "cB.csv", index=False)
        return directory / "cB.csv"
    for name, sample in reads.groupby("sample"):
        if layout == "dynast":
            (directory / name).mkdir()
            table = sample.rename(columns={"cell": "barcode", "XF": "GX", "nT": "T"})
            table[["barcode", "GX", "TC", "T"]].assign(velocity="spliced").to_csv(
                directory / name / "counts_TC.csv", index=False
            )
            continue
        counts = {"ReadCount": 1, "TcReadCount": sample["TC"] > 0}
        counts |= {"CoverageOnTs": sample["nT"], "ConversionsOnTs": sample["TC"]}
        table = pd.DataFrame(counts).groupby(sample["XF"]).sum().reindex(reads["XF"].unique())
        table = table.fillna(0).reset_index(names="Name")
        table = table.assign(Chromosome="chr1", Start=table["Name"], End=table["Name"], Strand="+")
        table.to_csv(directory / f"{name}_tcount.tsv", sep="\t", index=False)
    return directory


def estimate_with_true_rates(reads):
    """Each gene's maximum-likelihood gamma, given every read's true conversion rates."""
    reads = reads[reads["sample"] != "control"]
    gene, thymines, conversions, new_rate, old_rate = (
        reads[name].to_numpy() for name in ("gene", "nT", "TC", "new_rate", "old_rate")
    )
    log_ratio = conversions * np.log(new_rate / old_rate)
    log_ratio += (thymines - conversions) * (np.log1p(-new_rate) - np.log1p(-old_rate))
    excess = np.expm1(log_ratio)
    fraction = np.full(gene.max() + 1, 0.5)
    for step in 0.5 ** np.arange(2, 14):  # Bisection on the sign of the score.
        fraction += step * np.sign(np.bincount(gene, excess / (1 + fraction[gene] * excess)))
    return pd.Series(-np.log1p(-fraction) / DURATION).rename(index=str)


def score_draw(seed, layout, **options):
    reads, gamma, _ = simulate_reads(seed, **options)
    with tempfile.TemporaryDirectory() as directory:
        adata = storm.read(write_reads(reads, layout, Path(directory)))
    adata.obs["duration"] = np.where(adata.obs_names == "control", 0, DURATION)
    truth = gamma[adata.var_names]
    storm.tl.fit(adata, duration="duration")
    converted_fraction = adata.to_df("new")[adata.obs["duration"] > 0].sum()
    converted_fraction /= adata.to_df("total")[adata.obs["duration"] > 0].sum()
    ratio = adata.var["storm_gamma"] / truth
    low, high = adata.var["storm_gamma_low"], adata.var["storm_gamma_high"]
    return {
        "counting ratio": (
            -np.log1p(-converted_fraction.clip(upper=0.99)) / DURATION / truth
        ).median(),
        "error with true rates": (estimate_with_true_rates(reads) / truth - 1).abs().median(),
        "ratio": ratio.median(),
        "error": (ratio - 1).abs().median(),
        "coverage": truth.between(low, high).mean(),
        "width": (high / low).median(),
    }


def measure_accuracy(arguments):
    rows = []
    for name, options in SCENARIOS.items():
        seeds = range(arguments.seed, arguments.seed + arguments.draws)
        scores = pd.DataFrame([score_draw(seed, **options) for seed in seeds])
        rows.append({"scenario": name, **scores.mean(), "min coverage": scores["coverage"].min()})
    print_table("Gamma from one duration, averaged over draws", rows)


def write_large_table(path, row_count):
    """Eight samples of 12,000 genes. Rows repeat, as where a table has further feature columns."""
    import pyarrow as pa
    from pyarrow import csv

    rng = np.random.default_rng(0)
    gene_count, sample_count = 12_000, 8
    new_fraction = rng.beta(2, 4, gene_count)
    sample, gene = np.divmod(
        np.arange(row_count) * sample_count * gene_count // row_count, gene_count
    )
    thymines = rng.binomial(150, 0.25, row_count)
    rates = np.where(rng.random(row_count) < new_fraction[gene], 0.05, 0.002)
    columns = {
        "sample": pa.array([f"sample{index}" for index in range(sample_count)]).take(sample),
        "XF": pa.array([f"ENSG{index:011}" for index in range(gene_count)]).take(gene),
        "TC": rng.binomial(thymines, rates),
        "nT": thymines,
        "n": np.ones(row_count, int),
    }
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))


def measure_speed(arguments):
    """The peak memory includes the imports. Writing the table, in a child process, is excluded."""
    import resource

    statements = {
        "storm.read and tl.fit, cold": lambda path: storm.tl.fit(storm.read(path), duration=2),
        "storm.read and tl.fit, warm": lambda path: storm.tl.fit(storm.read(path), duration=2),
        "storm.read": storm.read,
        "pandas.read_csv": pd.read_csv,
    }
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cB.csv"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_large_table, path, arguments.rows).result()
        for name, statement in statements.items():
            start_time = time.process_time()
            statement(path)
            seconds = time.process_time() - start_time
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            rows.append({"step": name, "CPU seconds": seconds, "peak GB so far": peak})
    print_table(f"A cB table of {arguments.rows:,} rows", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["accuracy", "speed"])
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--rows", type=int, default=20_000_000)
    arguments = parser.parse_args()
    logging.getLogger("storm_jax").setLevel(logging.ERROR)
    {"accuracy": measure_accuracy, "speed": measure_speed}[arguments.task](arguments)
