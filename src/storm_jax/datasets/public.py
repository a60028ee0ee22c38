"""Public data, downloaded on first use."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from _storm_common.download import fetch_file, resolve_url
from _storm_common.errors import InputError
from _storm_common.files import read_anndata
from _storm_common.paths import PathLike
from _storm_common.resources import get_cache_directory
from storm_jax.io.durations import read_durations
from storm_jax.io.formats.count_matrices import read_counts
from storm_jax.io.layouts import CORRECTED_KEY
from storm_jax.io.reading import read

_RPE1_URL = "https://stacks.stanford.edu/file/sh696dv4420/rpe1.h5ad"
_CALU3_URL = (
    "https://raw.githubusercontent.com/erhard-lab/grandR/"
    "b8d45e98a59a0ab5907376e0bc27aa2b092fc851/inst/extdata/sars.tsv.gz"
)
_CALU3_SHA256 = "8d8c5c29a4d7ed011352b4c444ee2822820946d2e9f126e84dea8ab50eb515f5"
_K562_URL = (
    "https://raw.githubusercontent.com/sandberg-lab/NASC-seq2/"
    "fb1ad7d200a300c67d4840e735018f691d8f916e/burst_kinetic_parameter_estimation/demo/"
)
_T_CELLS_URL = (
    "https://raw.githubusercontent.com/lyuj2022/NOTE-seq/"
    "a6b2956f3649fb66346c87cddecdbdf0ad4edcb0/Analysis_and_Figures/dataset_for_figures/Fig3/"
)
_T_CELL_SAMPLES = {0: "control", 2: "mouse_2h", 4: "mouse_4h", 6: "mouse_6h", 8: "mouse_8h"}
_T_CELL_SHA256 = {
    "control_new": "2e2f07c064459eeb82ffea06fc168b2564ad1443e7fe1c57ab436952c45ca991",
    "control_old": "1b6277097e99034b8846aa5948bf17d63d9de445a9458c625f701e62a726ce4d",
    "mouse_2h_new": "d5d7f7bd89379c39d158708a6cf609c8d26c8ff99e8a4c4f1f55f03899b57478",
    "mouse_2h_old": "3b22257fe40ba86fb97cf19c2acba435e51417b2e8ba74d4f7b6fc9f894efab0",
    "mouse_4h_new": "f072c642bbf8264d32c1a3e3848ed836c04a814726403e0cd390ca8fbf0bb485",
    "mouse_4h_old": "eab68c10f9d8205af944c88de2dfe8cc1e9cfd2803553b99fce30bf4d09f3910",
    "mouse_6h_new": "0b9e2f6b638f2ed55f70958555c109a0de3ec7a55680249d54e427fc8e5213af",
    "mouse_6h_old": "f9444ea3a5c7312c13cec12e729238fdcce62fd068aeefc338bfce3956ee6197",
    "mouse_8h_new": "b560d97867f4b30dee54a807f0e75b3f691bfe150582074663d62b332a88278e",
    "mouse_8h_old": "fab065a991e1325a9ca8171341fdd701ca4ed52d6e3d3c8150b86c6a260cfe84",
}
_MIN_CELL_COUNT = 10


def t_cells(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load 4,029 mouse T cells, 0 to 8 hours after their activation (Lyu, Xu and Chen 2024).

    The files do not say how long the cells were labeled. With `duration=1`, rates are per labeling
    period, and per hour only if that was an hour. The authors corrected the new counts.

    Parameters
    ----------
    cache
        The directory that stores the download; by default the user's cache.
    url
        The URL of the directory with the ten files, if not the public one.

    Returns
    -------
    The layers `new` and `total`, for the genes detected in at least 10 cells, and `obs["time"]`,
    the hours since activation. `X` holds the total counts.
    """
    samples = [_load_t_cell_sample(hours, cache, url) for hours in _T_CELL_SAMPLES]
    adata = ad.concat(samples, join="outer")
    adata = adata[:, adata.X.getnnz(axis=0) >= _MIN_CELL_COUNT].copy()
    adata.layers["total"], adata.uns[CORRECTED_KEY] = adata.X.copy(), True
    return adata


def calu3(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load 12 bulk samples of Calu-3 cells, with and without SARS-CoV-2 (Finkel et al. 2021).

    Parameters
    ----------
    cache
        The directory that stores the download, `sars.tsv.gz`; by default the user's cache.
    url
        The URL of the table, if not the public one.

    Returns
    -------
    The layers `new` and `total` for 1,045 genes, from the GRAND-SLAM table that grandR ships. `obs`
    has `condition` ("Mock" or "SARS"), `duration` in hours (0 for the unlabeled controls) and
    `replicate`; `var` has `gene_name`, and `viral` for the genes of the virus.
    """
    adata = fetch_file(url or resolve_url(_CALU3_URL), "sars.tsv.gz", read, cache, _CALU3_SHA256)
    design = np.array([sample.split(".") for sample in adata.obs_names]).T
    for name, values in zip(("condition", "duration", "replicate"), design, strict=True):
        adata.obs[name] = pd.Categorical(values)
    adata.obs["duration"] = read_durations(adata, "duration", None)
    adata.var["viral"] = ~adata.var_names.str.startswith("ENSG")
    return adata


def k562(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load 613 K562 cells from NASC-seq2, with raw counts of 199 genes (Ramskold et al. 2024).

    These are the authors' demonstration files, which do not say how long the cells were labeled.

    Parameters
    ----------
    cache
        The directory that stores the download; by default the user's cache.
    url
        The URL of the directory with the two files, if not the public one.

    Returns
    -------
    The layers `new` and `total`, in molecules. `X` holds the total counts.
    """

    def fetch_table(kind: str) -> Path:
        name = f"demo_{kind}rna_reconstructedmolecules.csv"
        file_url = f"{url.rstrip('/')}/{name}" if url else resolve_url(_K562_URL + name)
        fetch_file(file_url, name, read_counts, cache, None)
        return (get_cache_directory() if cache is None else Path(cache).expanduser()) / name

    return read_counts(new=fetch_table("new"), old=fetch_table("old"))


def rpe1(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load the pulse-labeled RPE1 cells of scEU-seq (Battich et al. 2020), as the paper does.

    Parameters
    ----------
    cache
        The directory that stores the download; by default the user's cache.
    url
        The URL of the file, if not the public one.

    Returns
    -------
    Counts in four layers, with `obs["duration"]` in hours. The DMSO controls have duration 0.
    """
    return fetch_file(url or resolve_url(_RPE1_URL), "rpe1.h5ad", _read_rpe1, cache, None)


def _read_rpe1(path: Path) -> ad.AnnData:
    adata = read_anndata(path)
    if not {"exp_type", "time"} <= set(adata.obs):
        raise InputError(f"Expected the columns 'exp_type' and 'time' in the obs of {path}.")
    adata = adata[adata.obs["exp_type"] == "Pulse"].copy()
    adata.obs["duration"] = adata.obs["time"].astype(str).replace("dmso", "0")
    adata.obs["duration"] = read_durations(adata, "duration", "min")
    return adata


def _load_t_cell_sample(hours: int, cache: PathLike | None, base_url: str | None) -> ad.AnnData:
    from rdata import read_rds

    def load_table(kind: str) -> pd.DataFrame:
        stem = f"{_T_CELL_SAMPLES[hours]}_{kind}"
        name = f"{stem}_rna.rds"
        url = f"{base_url.rstrip('/')}/{name}" if base_url else resolve_url(_T_CELLS_URL + name)
        return fetch_file(url, name, read_rds, cache, _T_CELL_SHA256[stem]).T

    new, old = load_table("new"), load_table("old")
    new_counts, old_counts = (sparse.csr_matrix(table.to_numpy(np.float32)) for table in (new, old))
    return ad.AnnData(
        new_counts + old_counts,
        obs=pd.DataFrame({"time": float(hours)}, [f"{hours}h_{cell}" for cell in new.index]),
        var=pd.DataFrame(index=list(map(str, new.columns))),
        layers={"new": new_counts},
    )
