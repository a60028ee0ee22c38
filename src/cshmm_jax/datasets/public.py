"""Public time courses and TF targets, downloaded on first use."""

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.download import fetch_file, resolve_url
from _storm_common.paths import PathLike
from _storm_common.targets import read_targets
from cshmm_jax.io.expression import read

_PAPER_URL = (
    "https://raw.githubusercontent.com/jessica1338/CSHMM-TF-for-time-series-scRNA-Seq/"
    "417bd71122586fe047cb45a57504ba3f4fa8cfc5/"
)
_TARGETS_SHA256 = "c99601fe6a720710c56208f3c54011dac47ba51e8192b60378d107a9964473c5"
_BLOOD_URL = (
    "https://raw.githubusercontent.com/AllonKleinLab/cospar/"
    "ca54cad8a9db9a72152ba8a8b6d67d57eace4acb/tests/data/test_adata_preprocessed.h5ad"
)
_BLOOD_SHA256 = "3c9a5d728f402ff2b87cfecb3cd6639a7fa342fe3a7d44ad57ac526a5ef674af"


def blood(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load 781 mouse blood progenitors as they differentiate (Weinreb et al. 2020).

    Parameters
    ----------
    cache
        The directory that keeps the download; by default the user's cache.
    url
        Where the file is, if not at its public address.

    Returns
    -------
    The cells and 2,481 genes that CoSpar ships, as `log1p` of counts per 10,000. `obs` has `time`
    in days and the authors' cell type, `label`. `obsm` has their `X_umap` and `X_spring`.
    """
    source = fetch_file(url or resolve_url(_BLOOD_URL), "blood.h5ad", read, cache, _BLOOD_SHA256)
    obs = {"time": source.obs["time_info"].astype(float), "label": source.obs["state_info"]}
    return ad.AnnData(
        np.log1p(source.X),
        obs=pd.DataFrame(obs),
        var=source.var[[]],
        obsm={"X_umap": source.obsm["X_umap"], "X_spring": source.obsm["X_emb"]},
        uns={"log1p": {}},
    )


def lung(*, cache: PathLike | None = None, url: str | None = None) -> ad.AnnData:
    """Load 152 cells of the developing mouse lung (Treutlein et al. 2014), in log2 FPKM.

    Parameters
    ----------
    cache
        The directory that keeps the download; by default the user's cache.
    url
        Where the table is, if not at its public address.

    Returns
    -------
    `obs` has `time`, the embryonic day, and the authors' cell type, `label`.
    """
    return fetch_file(
        url or resolve_url(_PAPER_URL + "treutlein2014"), "treutlein2014.tsv", read, cache, None
    )


def human_targets(*, cache: PathLike | None = None, url: str | None = None) -> pd.DataFrame:
    """Load the paper's table of TFs and targets, which it also uses for mouse.

    A newer table, such as CollecTRI, finds more TFs.

    Parameters
    ----------
    cache
        The directory that keeps the download; by default the user's cache.
    url
        Where the table is, if not at its public address.
    """
    name = "Human_TF_targets.txt"
    return fetch_file(
        url or resolve_url(_PAPER_URL + name), name, read_targets, cache, _TARGETS_SHA256
    )
