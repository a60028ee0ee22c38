"""Burst size and frequency: accuracy, false calls, the K562 cells and time.

Run it with the names of some sections, or with none for all of them.
"""

import logging
import sys
import tempfile
from itertools import product
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from measuring import get_data_path, measure_process, print_table
from scipy import sparse, stats
from scipy.special import logsumexp

import storm_jax as storm
from storm_jax.models import Bursting

SEED = 100
ACCURACY_SEED = 200
FIT_OPTIONS = {"duration": "duration", "size_factor": "true_size_factor", "lag": 0, "dropout": 0}


def fit_simulation(adata, efficiency=1.0, background=0.0, **options):
    options = FIT_OPTIONS | {"method": "steady_state"} | options
    storm.tl.fit(adata, efficiency=efficiency, background=background, **options)
    storm.tl.fit_bursts(adata)
    return adata.var


def score_estimates(var):
    row = {}
    for name in ("size", "frequency"):
        truth, column = var[f"true_burst_{name}"], f"storm_burst_{name}"
        row[f"{name} ratio"] = (var[column] / truth).median()
        row[f"{name} error %"] = 100 * (var[column] / truth - 1).abs().median()
        is_covered = truth.between(var[f"{column}_low"], var[f"{column}_high"])
        row[f"{name} coverage %"] = 100 * is_covered.mean()
    return row | {"extrinsic": var["storm_extrinsic_variance"].median()}


def measure_accuracy():
    """3,000 cells by 500 genes, labeled for 2 h, unless the row says otherwise."""
    cases = [
        {"extrinsic_variance": variance, "efficiency": efficiency}
        for variance, efficiency in product([0, 0.1, 0.3], [1, 0.6])
    ]
    hardest = cases[-1]
    cases += [
        hardest | {"background": 0.05},
        hardest | {"durations": [0.5, 1, 2, 4]},
        hardest | {"durations": [0.5]},
        hardest | {"burst_size": 0.5, "burst_frequency": 2},
        hardest | {"n_cells": 300},
        hardest | {"extrinsic_target": "size"},
        {"extrinsic_variance": 0.3, "extrinsic_target": "size"},
    ]
    for index, options in enumerate(cases):
        adata = storm.datasets.simulate_bursts(seed=ACCURACY_SEED + index, **options)
        var = fit_simulation(adata, options.get("efficiency", 1), options.get("background", 0))
        yield {"data": " ".join(map(str, options.values()))} | score_estimates(var)


def measure_false_calls():
    """Poisson genes, with differences between cells that are shared by genes or are not."""
    for variance, efficiency in product([0, 0.3], [1, 0.6]):
        rng = np.random.default_rng(SEED)
        size, gamma = rng.lognormal(0, 0.3, (3000, 1)), np.geomspace(0.1, 0.7, 1000)
        factor = rng.lognormal(0, np.sqrt(np.log1p(variance)), (3000, 1000))
        total = rng.poisson(size * factor * rng.lognormal(0, 1.5, 1000))
        layers = {"new": rng.binomial(total, efficiency * -np.expm1(-2 * gamma)), "total": total}
        obs = pd.DataFrame({"duration": 2.0, "true_size_factor": size[:, 0]}).rename(str)
        var = fit_simulation(ad.AnnData(obs=obs, layers=layers), efficiency)
        yield {"data": f"variance {variance}, efficiency {efficiency}"} | count_calls(var)
    var = fit_simulation(storm.datasets.simulate("two_branches", seed=SEED), method="auto")
    yield {"data": "two branches"} | count_calls(var)


def count_calls(var):
    return {
        "bursty %": 100 * (var["storm_burst_status"] == "ok").mean(),
        "interval above 0 %": 100 * (var["storm_burst_size_low"] > 0).mean(),
    }


def measure_long_bursts():
    """Gillespie's algorithm: genes switch on 0.3 times an hour, and make 5 molecules each time."""
    for on_hours in (0.02, 0.25, 1.0):
        adata = storm.datasets.gillespie(
            np.full(10, 5 / on_hours),
            0.35,
            k_on=0.3,
            k_off=1 / on_hours,
            durations=[2],
            hours_before=15,
            n_cells=3000,
            seed=SEED,
        )
        adata.var["true_burst_size"], adata.var["true_burst_frequency"] = (
            5,
            1 / (1 / 0.3 + on_hours),
        )
        yield {"hours on": on_hours} | score_estimates(fit_simulation(adata, size_factor=1))


def simulate_conditions(size_fold, frequency_fold, gamma_fold, replicate_sd, seed):
    """Two conditions of three replicates. The first 100 of 500 genes change."""
    rng, parts = np.random.default_rng(seed), {}
    truth = storm.datasets.simulate_bursts(n_cells=1, seed=seed).var
    folds = {"burst_size": size_fold, "burst_frequency": frequency_fold, "gamma": gamma_fold}
    for treated, replicate in product([0, 1], range(3)):
        parameters = {
            name: truth[f"true_{name}"].to_numpy()
            * np.where(np.arange(500) < 100 * treated, fold, 1)
            * rng.lognormal(0, replicate_sd * (name != "gamma"), 500)
            for name, fold in folds.items()
        }
        part = storm.datasets.simulate_bursts(
            n_cells=500, extrinsic_variance=0.1, seed=rng.integers(1 << 30), **parameters
        )
        part.obs = part.obs.assign(condition=treated, replicate=replicate)
        parts[f"{treated}{replicate}"] = part
    return ad.concat(parts, index_unique="-")


def measure_comparisons():
    cases = [(1, 1, 1, 0), (1, 1, 1, 0.15), (2, 1, 1, 0.1), (1, 2, 1, 0.1), (1, 1, 2, 0)]
    for index, case in enumerate(cases):
        adata = simulate_conditions(*case, seed=SEED + index)
        storm.tl.fit(adata, duration="duration", method="steady_state", efficiency=1, lag=0)
        for replicate in (None, "replicate"):
            table = storm.tl.compare_bursts(adata, groupby="condition", replicate=replicate)
            row = dict(zip(["size x", "frequency x", "gamma x", "replicate SD"], case, strict=True))
            row["replicate="] = replicate
            for name in ("size", "frequency"):
                row[f"{name} calls in 100"] = (table[f"q_{name}"][:100] < 0.05).sum()
                row[f"{name} calls in 400"] = (table[f"q_{name}"][100:] < 0.05).sum()
                row[f"{name} p<0.05 %"] = 100 * (table[f"p_{name}"][100:] < 0.05).mean()
            yield row


def score_switching(training, test):
    """Fit zero-inflated Poisson counts by EM, and return each gene's test log-likelihood."""
    (counts, size), (test_counts, test_size) = training, test
    p_off, mean = np.full(counts.shape[1], 0.3), counts.sum(axis=0) / size.sum()
    for _ in range(300):
        is_off = (counts == 0) * p_off / (p_off + (1 - p_off) * np.exp(-mean * size) + 1e-300)
        p_off, mean = is_off.mean(axis=0), counts.sum(axis=0) / ((1 - is_off) * size).sum(axis=0)
    on = np.log1p(-p_off) + stats.poisson.logpmf(test_counts, mean * test_size)
    return np.where(test_counts == 0, np.logaddexp(on, np.log(p_off + 1e-300)), on).sum(axis=0)


def score_bursting(var, test):
    """The test log-likelihood, with the extrinsic factor integrated out by quadrature."""
    counts, size = test
    columns = ["burst_frequency", "burst_size", "gamma", "extrinsic_variance"]
    frequency, burst_size, gamma, variance = (var[f"storm_{x}"].to_numpy(float) for x in columns)
    sigma, (nodes, weights) = (
        np.log1p(np.nan_to_num(variance)) ** 0.5,
        np.polynomial.hermite_e.hermegauss(5),
    )
    log_probs = []
    for node in nodes:
        alpha = frequency * burst_size * np.exp(sigma * node - sigma**2 / 2)
        log_probs.append(Bursting(alpha, gamma, burst_size).log_prob(counts, 2.0, size))
    return logsumexp(log_probs, axis=0, b=weights[:, None, None] / weights.sum()).sum(axis=0)


def load_k562():
    """The 199 genes that have totals, and every fifth expressed gene of the table of new counts."""
    panel = storm.read(get_data_path("labeling/nascseq2_k562_oneshot.h5ad"))
    panel.obs["size"] = panel.obs["n_total"] / panel.obs["n_total"].median()
    yield "199 genes with totals", panel
    table = pd.read_csv(get_data_path("labeling/nascseq2_k562_new_molecules.csv.gz"), index_col=0).T
    obs = (table.sum(axis=1) / table.sum(axis=1).median()).to_frame("size")
    table = table.loc[:, table.mean() >= 0.1].iloc[:, ::5]
    layers = {"new": sparse.csr_matrix(table)}
    yield "new counts only", ad.AnnData(obs=obs, var=table.T[[]], layers=layers)


def fit_k562(adata):
    if "total" in adata.layers:
        storm.tl.fit(adata, duration=2, size_factor="size", efficiency=1, lag=0)
        storm.tl.fit_bursts(adata)
    else:
        adata.var["storm_gamma"] = 0.15
        storm.tl.fit_bursts(adata, duration=2, size_factor="size", gamma="storm_gamma")
    return adata.var


def measure_k562():
    """Each random half of the cells is scored by the fit of the other."""
    for name, adata in load_k562():
        is_first = np.random.default_rng(SEED).permutation(adata.n_obs) % 2 == 0
        halves = [adata[mask].copy() for mask in (is_first, ~is_first)]
        fits = list(map(fit_k562, halves))
        genes = np.all([var["storm_burst_size"].notna() for var in fits], axis=0)
        mean = np.asarray(adata.layers["new"].mean(axis=0)).ravel()[genes]
        fits = [var[genes] for var in fits]
        data = [
            (sparse.csr_array(x.layers["new"]).toarray()[:, genes], x.obs[["size"]].to_numpy())
            for x in halves
        ]
        gain = sum(
            score_bursting(fits[index], data[1 - index])
            - score_switching(data[index], data[1 - index])
            for index in range(2)
        )
        is_bursty = (fits[0]["storm_burst_status"] == "ok") | (
            fits[1]["storm_burst_status"] == "ok"
        )
        subsets = {f"mean >= {x}": mean >= x for x in (0, 0.1, 0.5, 1)}
        for subset, mask in (subsets | {"bursty in a half": is_bursty.to_numpy()}).items():
            row = {"data": name, "genes": subset, "count": mask.sum()}
            row["better than switching %"] = 100 * (gain[mask] > 0).mean()
            for column in ("size", "frequency"):
                row[f"{column} agrees %"] = 100 * check_agreement(fits, column)[mask].mean()
            yield row


def check_agreement(fits, name):
    """Whether the two estimates differ by less than their facing half-widths, in quadrature."""
    columns = [f"storm_burst_{name}{suffix}" for suffix in ("", "_low", "_high")]
    with np.errstate(divide="ignore"):
        first, second = (np.log(var[columns].to_numpy(float).T) for var in fits)
    lower, upper = np.where(first[0] < second[0], [first, second], [second, first])
    return upper[0] - lower[0] <= np.hypot(lower[2] - lower[0], upper[0] - upper[1])


def measure_time():
    """10,000 genes by 3,000 cells, each in a new process, with importing and compiling."""
    read = "import sys, storm_jax as storm; adata = storm.read(sys.argv[1]); "
    programs = {
        "tl.fit": read + "storm.tl.fit(adata, duration='duration')",
        "tl.fit_bursts": read + "storm.tl.fit_bursts(adata)",
    }
    adata = storm.datasets.simulate_bursts(n_genes=10_000, extrinsic_variance=0.1, seed=SEED)
    storm.tl.fit(adata, method="steady_state", efficiency=1, **FIT_OPTIONS)
    with tempfile.TemporaryDirectory() as directory:
        storm.write(adata, path := Path(directory) / "cells.h5ad")
        for name, program in programs.items():
            yield {"call": name} | measure_process("-c", program, path)._asdict()


SECTIONS = {
    "accuracy": measure_accuracy,
    "false_calls": measure_false_calls,
    "long_bursts": measure_long_bursts,
    "comparisons": measure_comparisons,
    "k562": measure_k562,
    "time": measure_time,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for section in sys.argv[1:] or SECTIONS:
        print_table(section, list(SECTIONS[section]()))
