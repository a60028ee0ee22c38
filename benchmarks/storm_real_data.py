"""Agreement with published half-lives. STORM_JAX_DATA names the directory of real data."""

import logging

import numpy as np
import pandas as pd
from measuring import get_data_path, print_table

import storm_jax as storm

MIN_TOTAL = 300
LABEL_PARAMETERS = ("background", "efficiency", "lag", "washout_delay", "dropout")


def read_k562_half_lives(directory, key):
    """Those of Schofield et al. 2018, by `key`: "gene_id" or "gene_name"."""
    table = pd.read_csv(directory / "halflives_human.csv.gz", index_col=key)
    return table.filter(like="schofield2018_K562").mean(axis=1).groupby(key).mean()


def read_mouse_half_lives(directory):
    """Those of Herzog et al. 2017, by gene name."""
    table = pd.read_csv(directory / "halflives_mouse.csv.gz")
    return table.groupby("gene_name")["herzog2017_mESC_h"].mean()


def read_chase(directory):
    """Herzog's chase by counting window, and the authors' half-lives of the same samples."""
    adata = storm.read(directory / "herzog_chase", features="windows")
    hours = adata.obs_names.str.extract(r"_24h-([\d.]+h)-", expand=False)
    adata.obs["chase"] = hours.fillna("no4sU").to_numpy()
    published = pd.read_csv(directory / "herzog_chase_published.csv.gz", index_col="window")
    return adata, published["herzog_half_life_h"]


def score_single_cells(directory):
    published = {
        "noteseq_tcell": read_mouse_half_lives(directory),
        "nascseq2_k562": read_k562_half_lives(directory, "gene_id"),
    }
    for name, half_life in published.items():
        adata = storm.read(directory / f"{name}_oneshot.h5ad")
        is_deep = np.ravel(adata.layers["total"].sum(axis=0)) >= MIN_TOTAL
        for method in ("past_state", "steady_state"):
            storm.tl.fit(adata, duration="time", method=method)
            yield {"data": name, "method": method} | score_ranks(adata.var[is_deep], half_life)


def score_ranks(var, published):
    pairs = var[["storm_half_life"]].join(published.rename("published")).dropna()
    return {"genes": len(pairs), "rank correlation": pairs.corr("spearman").iloc[0, 1]}


def describe_fit(adata):
    record = adata.uns["storm"]
    low, high = record["common_scale"]
    return {name: record[name] for name in LABEL_PARAMETERS} | {
        "median half-life": adata.var["storm_half_life"].median(),
        "scale low": low,
        "scale high": high,
    }


def score_chase(directory):
    adata, published = read_chase(directory)
    for options in ({}, {"dropout": 0}):
        storm.tl.fit(adata, duration="chase", method="chase", **options)
        yield {"options": options} | score_ranks(adata.var, published) | describe_fit(adata)


def score_mcf7(directory):
    """All durations together, and each alone with the controls."""
    adata = storm.read(directory / "bulk_slamseq_mcf7_timecourse.h5ad")
    published = adata.var["gene_name"].astype(str).map(read_k562_half_lives(directory, "gene_name"))
    storm.tl.fit(adata, duration="time")
    yield {"hours": "all"} | score_ranks(adata.var, published) | describe_fit(adata)
    for hours in (1, 2, 4, 8):
        subset = adata[adata.obs["time"].isin([0, hours])].copy()
        storm.tl.fit(subset, duration="time")
        var = subset.var
        ratio = var["storm_half_life"] / adata.var["storm_half_life"]
        is_covered = adata.var["storm_gamma"].between(
            var["storm_gamma_low"], var["storm_gamma_high"]
        )
        yield {
            "hours": hours,
            **score_ranks(var, published),
            **describe_fit(subset),
            "half-life over that of all": ratio.median(),
            "covers that of all %": 100 * is_covered.mean(),
        }


def check_bulk_samples():
    mcf7 = storm.read(get_data_path("labeling/bulk_slamseq_mcf7_timecourse.h5ad"))
    mock = storm.read(get_data_path("layouts/grandslam_calu3.tsv.gz"))[:6].copy()
    mock.obs["time"] = [name.split(".")[1] for name in mock.obs_names]
    for name, adata in {"MCF-7": mcf7, "Calu-3, mock": mock}.items():
        table = storm.tl.check_labels(adata, duration="time")
        print_table(f"{name}: {table.attrs}", table)


if __name__ == "__main__":
    logging.getLogger("storm_jax").setLevel("ERROR")
    directory = get_data_path("labeling")
    print_table("Chase of mouse stem cells", list(score_chase(directory)))
    print_table("MCF-7, against K562", list(score_mcf7(directory)))
    check_bulk_samples()
    print_table("Single cells", list(score_single_cells(directory)))
