"""Fits with and without `batch=`, `covariates=` and `use_rep=`, and the accuracy of fates."""

import argparse

import numpy as np
from cshmm_courses import compute_lineage_score, read_course
from measuring import get_data_path, print_table
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import cshmm_jax as cshmm

EFFECT = 0.5


def build_designs(adata, rng):
    """Ways in which batches relate to the sampling times and to the fates."""
    time, n_cells = adata.obs["time"].to_numpy(dtype=int), adata.n_obs
    binary, uniform = rng.integers(2, size=n_cells), rng.integers(3, size=n_cells)
    in_first_branch = adata.obs["true_path"].isin([1, 3, 4]).to_numpy(dtype=int)
    return {
        "independent": uniform,
        "each spans two times": time + binary,
        "90% from one time": np.where(rng.random(n_cells) < 0.85, time, uniform),
        "differ in fates": np.where(rng.random(n_cells) < 0.7, in_first_branch, uniform),
        "two at each time": 2 * time + binary,
        "one at each time": time,
    }


def fit_and_compute_ari(adata, **options):
    cshmm.tl.fit(adata, **options)
    return adjusted_rand_score(adata.obs["true_path"], adata.obs["cshmm_path"])


def benchmark_simulations(seed=11):
    clean, rng, rows = cshmm.datasets.simulate(seed=seed)[0], np.random.default_rng(seed), []
    rows.append({"case": "no batches", "ignored": fit_and_compute_ari(clean.copy())})
    for name, batch in build_designs(clean, rng).items():
        adata = clean.copy()
        adata.obs["batch"] = batch
        adata.X += rng.normal(0, EFFECT, (6, adata.n_vars)).astype(np.float32)[batch]
        rows.append(
            {
                "case": name,
                "ignored": fit_and_compute_ari(adata),
                "modelled": fit_and_compute_ari(adata, batch="batch"),
            }
        )
        if name == "independent":
            adata.obsm["clean"] = PCA(20, random_state=0).fit_transform(clean.X)
            rows.append(
                {
                    "case": "use_rep, no batch=",
                    "modelled": fit_and_compute_ari(adata, use_rep="clean"),
                }
            )
    for name, scenario, options in [
        ("2,000 UMIs, no batches", {"depth": 2000}, None),
        ("2,000 UMIs, independent", {"depth": 2000, "n_batches": 3}, {"batch": "batch"}),
        ("cell cycle", {"cell_cycle": 3}, {"covariates": ["S_score", "G2M_score"]}),
    ]:
        adata = cshmm.datasets.simulate(seed=seed, **scenario)[0]
        modelled = {"modelled": fit_and_compute_ari(adata, **options)} if options else {}
        rows.append({"case": name, "ignored": fit_and_compute_ari(adata)} | modelled)
    print_table("Adjusted Rand index with the true paths", rows)


def benchmark_courses():
    def score_fit(adata, edges, **options):
        cshmm.tl.fit(adata, **options)
        positions = adata.uns["cshmm"]["parent"], adata.obs["cshmm_path"], adata.obs["cshmm_t"]
        return compute_lineage_score(adata.obs["label"], edges, *positions)

    rng, rows = np.random.default_rng(0), []
    for name in ("neuron", "myoblast", "blood", "cardiac", "worm", "olfactory"):
        adata, edges = read_course(name)
        row = {"course": name, "unchanged": score_fit(adata, edges)}
        if "batch" in adata.obs:
            adata.obs["batch"] = adata.obs["batch"].astype(object).fillna("unknown")
        else:
            x, batch = adata.to_df().to_numpy(), rng.integers(3, size=adata.n_obs)
            adata.X = x + (rng.normal(0, EFFECT, (3, adata.n_vars)) * x.std(axis=0))[batch]
            adata.obs["batch"] = batch
            row["batches added"] = score_fit(adata, edges)
        rows.append(row | {"batch=": score_fit(adata, edges, batch="batch")})
    print_table("Lineage score", rows)


def benchmark_fates():
    """Blood progenitors against the types of their sisters, which carry the same barcode."""
    adata, _ = read_course("blood")
    clones = get_data_path("downloads/test_adata_preprocessed.h5ad")
    clone_membership, label = (
        cshmm.read(clones).obsm["X_clone"].toarray(),
        adata.obs["label"].to_numpy(str),
    )
    types = np.array(["Monocyte", "Neutrophil", "Baso", "Mast", "Meg"])
    tree = cshmm.Tree.from_labels(adata.obs["label"], [("undiff", fate) for fate in types])
    cshmm.tl.fit(adata, init=tree, hold_labels=True)
    sisters = (clone_membership @ clone_membership.T > 0).astype(int) @ (label[:, None] == types)
    has_sisters = (label == "undiff") & sisters.any(axis=1)
    share = sisters[has_sisters] / sisters[has_sisters].sum(axis=1, keepdims=True)
    probabilities, prior = (
        adata.obsm["cshmm_fates"][has_sisters].to_numpy(),
        adata.uns["cshmm"]["fates"]["prior"],
    )
    aucs = {
        fate: roc_auc_score(share[:, i] > 0.5, probabilities[:, i]) for i, fate in enumerate(types)
    }
    print_table(f"Area under the ROC curve, {has_sisters.sum()} progenitors", [aucs])
    log_probabilities = {
        "shares of the branches": np.log(prior[0]),
        "cshmm_fates": np.log(probabilities),
    }
    print_table(
        "Mean log probability",
        [{name: (share * p).sum(1).mean() for name, p in log_probabilities.items()}],
    )


if __name__ == "__main__":
    parts = {
        "simulated": benchmark_simulations,
        "real": benchmark_courses,
        "fates": benchmark_fates,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()
