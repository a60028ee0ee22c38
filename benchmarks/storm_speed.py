"""Storm beside the paper's recipe, beside a matrix product, and from import beside Dynamo."""

import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from measuring import (
    BENCHMARK_DIRECTORY,
    measure_process,
    parse_peer_interpreter,
    print_table,
    time_call,
)
from scipy.optimize import brentq, minimize
from scipy.special import gammaln, xlogy

import storm_jax as storm
from storm_jax.velocity.pooled import solve_beta

SAMPLED_GENE_COUNT, SAMPLED_ENTRY_COUNT = 25, 5000
IMPORT_TO_VELOCITY = """
import sys, storm_jax as storm
adata = storm.read(sys.argv[1])
storm.tl.fit(adata, duration="duration")
storm.tl.velocity(adata)
"""

time_cpu = partial(time_call, clock=time.process_time)


def integrate_decay(rate, hours):
    return -np.expm1(-rate * hours) / rate


def compute_spliced_mean(beta, gamma, hours):
    in_transit = (np.exp(-gamma * hours) - np.exp(-beta * hours)) / (gamma - beta)
    return integrate_decay(gamma, hours) + in_transit


def compute_poisson_term(count, mean):
    return xlogy(count, mean) - mean


def fit_paper_recipe(model, counts, hours, size):
    """SLSQP on one gene's cells, from the steady state and within ten times of it."""
    new = counts["ul"] + counts["sl"] if model == "splicing" else counts["new"]
    total = new + counts["uu"] + counts["su"] if model == "splicing" else counts["total"]
    gamma = -np.log1p(-new.sum() / total.sum()) / hours.mean()
    start, log_factorial = [gamma * total.sum() / size.sum(), gamma], gammaln(new + 1)
    if model == "splicing":
        new_fraction = counts["ul"].sum() / (counts["ul"] + counts["uu"] + 1e-6).sum()
        start.append(-np.log1p(-new_fraction) / hours.mean())
    elif model == "switching":
        start.append(0.09)

    def compute_loss(parameters):
        alpha, gamma, *extra = parameters
        if model == "splicing":
            unspliced = size * alpha * integrate_decay(extra[0], hours)
            spliced = size * alpha * compute_spliced_mean(extra[0], gamma, hours)
            terms = map(compute_poisson_term, (counts["ul"], counts["sl"]), (unspliced, spliced))
            return -sum(terms).sum()
        terms = compute_poisson_term(new, size * alpha * integrate_decay(gamma, hours))
        if model == "baseline":
            return -terms.sum()
        probability = extra[0] * (new == 0) + (1 - extra[0]) * np.exp(terms - log_factorial)
        return -np.log(probability + 1e-300).sum()

    bounds = [(1e-6, 10 * value) for value in start]
    with np.errstate(all="ignore"):
        return minimize(compute_loss, start, method="SLSQP", bounds=bounds, tol=1e-2)


def measure_transient_fit(model):
    options = {"splicing": model == "splicing", "p_off": 0.3 * (model == "switching")}
    adata = storm.datasets.simulate(n_cells=30_000, **options)
    fit = partial(storm.tl.fit, adata, duration="duration", model=model, method="transient")
    cold, warm = time_cpu(fit), time_cpu(fit, repeats=3)
    hours, size = adata.obs[["storm_duration", "storm_size_factor"]].to_numpy().T.copy()
    layers = {
        name: adata.layers[name][:, :SAMPLED_GENE_COUNT].T.toarray().astype(float)
        for name in adata.uns["storm"]["layers"].values()
    }
    genes = [{name: x[gene] for name, x in layers.items()} for gene in range(SAMPLED_GENE_COUNT)]
    sampled = time_cpu(lambda: [fit_paper_recipe(model, counts, hours, size) for counts in genes])
    recipe = sampled * adata.n_vars / SAMPLED_GENE_COUNT
    return {"model": model, "cold": cold, "warm": warm, "recipe": recipe, "ratio": recipe / warm}


def measure_cell_beta():
    def compute_ratio(beta, gamma):
        return compute_spliced_mean(beta, gamma, 1.0) / integrate_decay(beta, 1.0)

    def find_root(target, gamma):
        return brentq(lambda beta: compute_ratio(beta, gamma) - target, 1e-3, 100)

    rng = np.random.default_rng(0)
    gamma, beta = rng.uniform(0.05, 0.5, 1000), rng.uniform(1, 5, (3000, 1000))
    ratio = compute_ratio(beta, gamma).astype(np.float32)
    solve = partial(jax.jit(solve_beta), ratio, gamma, np.ones(1), np.zeros(len(ratio), int))
    error = np.abs(np.asarray(solve()) / beta - 1).max()
    warm = time_cpu(lambda: solve().block_until_ready(), repeats=5)
    entries = ratio.ravel()[:SAMPLED_ENTRY_COUNT].tolist(), np.resize(gamma, SAMPLED_ENTRY_COUNT)
    roots = time_cpu(lambda: list(map(find_root, *entries))) * ratio.size / SAMPLED_ENTRY_COUNT
    return {"warm": warm, "brentq": roots, "ratio": roots / warm, "maximum error": error}


def measure_velocity():
    """Warm calls on all genes, in float32 products of the counts by a 1,000 x 1,000 matrix."""
    adata = storm.datasets.simulate(n_cells=30_000, splicing=True)
    left, right = np.ones(adata.shape, np.float32), np.ones((1000, 1000), np.float32)
    product = time_cpu(lambda: left @ right, repeats=3)
    variants = {"baseline": [{}, {"method": "pooled"}], "splicing": [{"kind": "spliced"}]}
    for model, option_sets in variants.items():
        storm.tl.fit(adata, duration="duration", model=model, method="steady_state")
        for options in option_sets:
            call = partial(storm.tl.velocity, adata, genes=adata.var_names, **options)
            warm = time_cpu(call, repeats=2)
            yield {"options": options, "warm": warm, "products": warm / product}


def measure_beside_dynamo(peer, cell_count, gene_count):
    with tempfile.TemporaryDirectory() as directory:
        adata = storm.datasets.simulate(n_cells=cell_count, n_genes=gene_count)
        del adata.layers["true_velocity"]
        storm.write(adata, path := Path(directory) / "cells.h5ad")
        usages = {"storm-jax": measure_process("-c", IMPORT_TO_VELOCITY, path)}
        if peer:
            arguments = (BENCHMARK_DIRECTORY / "run_dynamo.py", path, Path(directory) / "out.npz")
            # Its first run also compiles its Numba functions into a cache.
            usages["Dynamo"] = min(measure_process(*arguments, python=peer) for _ in range(2))
    for tool, usage in usages.items():
        ratio = usage.cpu_seconds / usages["storm-jax"].cpu_seconds
        yield {"tool": tool, **usage._asdict(), "CPU ratio": ratio}


if __name__ == "__main__":
    peer = parse_peer_interpreter(__doc__)
    logging.disable(logging.WARNING)
    rows = list(map(measure_transient_fit, ["baseline", "switching", "splicing"]))
    print_table("Transient fit, 30,000 by 1,000, in CPU seconds", rows)
    print_table("Cell-specific beta, 3,000 by 1,000, in CPU seconds", [measure_cell_beta()])
    print_table("Velocity, 30,000 by 1,000, in CPU seconds", list(measure_velocity()))
    for shape in [(3000, 1000), (20_000, 2000)]:
        print_table(f"Import to velocity, {shape}", list(measure_beside_dynamo(peer, *shape)))
