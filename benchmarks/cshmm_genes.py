"""The gene tests on simulations that the model did not generate, and on permuted real genes.

STORM_JAX_DATA names the directory of real data. Every tree is learnt from the tested cells.
"""

import argparse
import logging
import time

import anndata as ad
import numpy as np
import pandas as pd
from measuring import get_data_path, print_table
from scipy import sparse

import cshmm_jax as cshmm

FIRST_SEED = 200  # Lower seeds were used in development.
GENE_COUNTS = {
    "shared": 100,
    "first": 50,
    "second": 50,
    "pulse": 20,
    "primed": 20,
    "unrelated": 40,
    "constant": 720,
}
DESIGNS = {
    "standard": {},
    "weak signal": {"amplitude": 1.5},
    "unequal programmes": {"second": 200},
    "2,000 UMIs": {"depth": 2000},
    "batch confounded with branch": {"batch_effect": 0.5},
    "no priming": {"primed": 0},
}


def simulate_fork(seed, amplitude=3.0, depth=None, batch_effect=0.0, **gene_counts):
    """Simulate a trunk and two branches, of which the second holds the older cells."""
    rng, counts = np.random.default_rng(seed), GENE_COUNTS | gene_counts
    kind = np.repeat(list(counts), list(counts.values()))
    branch = np.repeat([0, 1, 2], 400)
    age = np.r_[rng.random(400), 1 + rng.beta(1, 2, 400), 1 + rng.beta(2, 1, 400)][:, None]
    on_first, on_second = (branch == 1)[:, None], (branch == 2)[:, None]
    bias = np.select([on_first, on_second], [1, -1], rng.uniform(-1, 1, age.shape))
    midpoint, width = rng.uniform(0.1, 1.9, len(kind)), rng.uniform(0.15, 0.5, len(kind))
    after_fork = (age - 1).clip(0) ** rng.uniform(0.5, 1.5, len(kind))
    curves = {
        "shared": np.tanh((age - midpoint) / width) / 2 * rng.choice([-1, 1], len(kind)),
        "first": after_fork * on_first,
        "second": after_fork * on_second,
        "pulse": np.exp(-(((age - rng.uniform(0.5, 0.9, len(kind))) / 0.15) ** 2)),
        "primed": bias * age.clip(max=1) / 2,
        "unrelated": rng.normal(0, 0.3, age.shape),
    }
    values = rng.uniform(3, 6, len(kind)) + rng.normal(size=(len(age), len(kind)))
    values += amplitude * sum(curve * (kind == name) for name, curve in curves.items())
    batch = rng.random(len(age)) < np.array([0.5, 0.8, 0.2])[branch]
    values += np.outer(batch, rng.normal(0, batch_effect, len(kind)))
    if depth:
        fractions = 2**values / (2**values).sum(axis=1, keepdims=True)
        umis = rng.poisson(depth * rng.lognormal(0, 0.3, age.shape) * fractions)
        values = np.log1p(depth * umis / umis.sum(axis=1, keepdims=True))
    adata = ad.AnnData(values.astype(np.float32))
    adata.obs = adata.obs.assign(time=(2 * age[:, 0]).astype(int), branch=branch, batch=batch)
    adata.var["kind"] = kind
    return adata


def score_simulation(design, seed):
    adata = simulate_fork(seed, **design)
    cshmm.tl.fit(adata, batch="batch" if "batch_effect" in design else None)
    counts = pd.crosstab(adata.obs["cshmm_path"], adata.obs["branch"])
    parent = adata.uns["cshmm"]["parent"]
    siblings = [path for path in counts.index if (parent == parent[path]).sum() > 1]
    if len(siblings) != 2:
        return {"one fork": False}
    first, second = counts.loc[siblings, 1].sort_values(ascending=False).index
    tables = (
        cshmm.tl.route_genes(adata, first),
        cshmm.tl.branch_genes(adata, first, second),
        cshmm.tl.rank_fate_genes(adata, first),
    )
    route, branch, fate = (
        (table.set_index("gene")[["p_value", "q_value"]] < 0.05).groupby(adata.var["kind"]).mean()
        for table in tables
    )
    return {
        "one fork": True,
        "pulses found": route.loc["pulse", "q_value"],
        "constant, route p": route.loc["constant", "p_value"],
        "constant, branch p": branch.loc["constant", "p_value"],
        "constant, fate p": fate.loc["constant", "p_value"],
        "identical, branch q": branch.loc["shared", "q_value"],
        "specific found": branch.loc[["first", "second"], "q_value"].mean(),
        "primed found": fate["q_value"].get("primed"),
        "unprimed, fate q": fate.loc[
            ["shared", "first", "second", "pulse", "unrelated"], "q_value"
        ].mean(),
    }


def score_permuted_genes(file, seed):
    """Append 1,000 genes whose values are permuted over the cells, and fit the tree with them."""
    rng, source = np.random.default_rng(seed), cshmm.read(get_data_path(f"timecourse/{file}.h5ad"))
    columns = rng.choice(source.n_vars, 1000, replace=False)
    matrix = sparse.csr_matrix(source.X)
    permuted = rng.permuted(matrix[:, columns].toarray(), axis=0)
    adata = ad.AnnData(sparse.hstack([matrix, permuted], format="csr"), source.obs)
    cshmm.tl.fit(adata, root="root" if "time" not in adata.obs else None)
    parent = adata.uns["cshmm"]["parent"]
    sizes = adata.obs["cshmm_path"].value_counts()
    path = next(path for path in sizes.index if path and (parent == parent[path]).sum() > 1)
    row = {"data": file}
    for test in (cshmm.tl.route_genes, cshmm.tl.branch_genes, cshmm.tl.rank_fate_genes):
        table = test(adata, path)
        p_values = table["p_value"][table["gene"].astype(int) >= source.n_vars].dropna()
        row[test.__name__] = (p_values < 0.05).mean()
    return row


def measure_speed():
    """Measure CPU seconds, compilation included."""
    adata, _ = cshmm.datasets.simulate(20_000, 15_000, depth=3000, seed=FIRST_SEED)
    steps = {
        "fit": lambda: cshmm.tl.fit(adata),
        "route_genes": lambda: cshmm.tl.route_genes(adata, len(adata.uns["cshmm"]["parent"]) - 1),
        "branch_genes": lambda: cshmm.tl.branch_genes(adata, 1, 2),
    }
    row = {}
    for name, step in steps.items():
        start = time.process_time()
        step()
        row[name] = time.process_time() - start
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["simulations", "real", "speed"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("cshmm_jax").setLevel(logging.ERROR)
    if "simulations" in options.parts:
        rows = []
        for name, design in DESIGNS.items():
            scores = [score_simulation(design, FIRST_SEED + seed) for seed in range(options.seeds)]
            rows.append({"design": name} | dict(pd.DataFrame(scores).astype(float).mean()))
        print_table("Fractions of genes below 0.05", rows)
    if "real" in options.parts:
        files = ["blood_weinreb2020", "pancreas_bastidas2019", "lung_treutlein2014"]
        print_table(
            "Permuted genes with p < 0.05", [score_permuted_genes(x, FIRST_SEED) for x in files]
        )
    if "speed" in options.parts:
        print_table("CPU seconds for 20,000 cells by 15,000 genes", [measure_speed()])
