"""How often `tl.compare` finds a difference where there is none, and where one is planted.

A fit does not see the conditions, so one fit serves many random assignments of its cells.
"""

import numpy as np
import pandas as pd
from measuring import get_data_path, print_table

import cshmm_jax as cshmm

N_DRAWS = 100
N_GENES = 300
DATA_DIRECTORY = get_data_path("timecourse")


def assign_samples(adata, rng, spread=0.0, planted=0.0):
    """Draw six samples of unequal size, with random preferences for a fate and for late cells."""
    fate, progress = adata.obsm["cshmm_fates"].iloc[:, 0], adata.obs["cshmm_pseudotime"]
    progress = progress - progress.groupby(adata.obs["time"], observed=True).transform("mean")
    traits = np.column_stack([fate - fate.mean(), progress / progress.std() / 2])
    preference = rng.normal(0, spread, (2, 6)) + planted * (np.arange(6) >= 3)
    log_odds = traits @ preference + rng.normal(0, 0.3, 6)
    sample = (log_odds + rng.gumbel(size=log_odds.shape)).argmax(axis=1)
    shift = rng.normal(0, 0.2 * spread, (6, adata.n_vars)) * rng.lognormal(0, 0.5, adata.n_vars)
    shift[3:, :10] += planted / 2
    assigned = adata.copy()
    assigned.X = adata.X + (shift * adata.X.std(axis=0))[sample]
    assigned.obs["sample"], assigned.obs["treated"] = sample, sample >= 3
    return assigned


def measure_rejection_rates(adata, replicate, n_draws, **options):
    rng, rows = np.random.default_rng(0), []
    for _ in range(n_draws):
        table = cshmm.tl.compare(
            assign_samples(adata, rng, **options), "treated", replicate=replicate
        )
        is_planted = table["gene"].isin(adata.var_names[: 10 * bool(options.get("planted"))])
        first_fate = table["path"] == int(adata.obsm["cshmm_fates"].columns[0])
        kind = table["test"].mask(is_planted, "planted gene")
        is_rejected = (table["p_value"] < 0.05)[(table["test"] != "fate") | first_fate]
        false_gene = (table["q_value"][kind == "gene"] < 0.05).any()
        rows.append(
            dict(is_rejected.groupby(kind).mean()) | {"any other gene at q < 0.05": false_gene}
        )
    return dict(pd.DataFrame(rows).mean())


def read_datasets():
    yield "simulated", cshmm.datasets.simulate(1500, 1000, parent=(-1, 0, 0), seed=5)[0]
    yield "blood", cshmm.read(DATA_DIRECTORY / "blood_weinreb2020.h5ad")


def compare_dendritic_cells():
    adata = cshmm.read(DATA_DIRECTORY / "dendritic_shalek2014.h5ad")
    cshmm.tl.fit(adata)
    table = cshmm.tl.compare(adata, "condition", reference="PAM")
    print(adata.uns["cshmm"]["parent"], pd.crosstab(adata.obs["cshmm_path"], adata.obs["label"]))
    print_table("Dendritic cells, LPS less PAM", table.groupby("test", sort=False).head(8))


if __name__ == "__main__":
    rows = []
    for name, adata in read_datasets():
        cshmm.tl.fit(adata)
        adata = adata[:, :N_GENES].copy()
        adata.X = adata.to_df().to_numpy()
        for case, replicate, n_draws, options in [
            ("samples alike", "sample", N_DRAWS, {}),
            ("samples differ", "sample", N_DRAWS, {"spread": 0.5}),
            ("samples differ, no replicate=", None, N_DRAWS // 5, {"spread": 0.5}),
            ("conditions differ", "sample", N_DRAWS // 5, {"spread": 0.5, "planted": 2.0}),
        ]:
            rows.append(
                {"data": name, "case": case}
                | measure_rejection_rates(adata, replicate, n_draws, **options)
            )
    print_table("Share of tests with p < 0.05", rows)
    compare_dendritic_cells()
