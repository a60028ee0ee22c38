"""`tl.bootstrap`."""

import dataclasses
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from _storm_common.blocks import map_in_threads
from _storm_common.errors import require_integer
from cshmm_jax.resampling import refit_resample
from cshmm_jax.tools import record
from cshmm_jax.tools.inputs import assemble_dataset, read_stored_inputs


def bootstrap(
    adata: ad.AnnData,
    *,
    n_resamples: int = 20,
    max_cells: int = 3000,
    key: str = "cshmm",
    seed: int = 0,
) -> None:
    """Measure how often each branch, path and TF recurs when the cells are resampled.

    The tree is sought afresh in each resample. TFs are sought afresh on the fitted tree.

    Parameters
    ----------
    adata
        Fitted data.
    n_resamples
        How many resamples to draw. Each takes less time than a fit, and they run side by side.
    max_cells
        The most cells in a resample. On larger data, the support is therefore conservative.
    key
        The fit's `key_added`.
    seed
        Fixes the resamples.

    Returns
    -------
    Nothing. `uns[key]["support"]` has a row per path. `branch_support` is the share of resamples
    in which some path leads to just the same fates, and `path_support` the share in which the path
    itself recurs under the same parent. `uns[key]["tfs"]` gains `support`.
    """
    require_integer("n_resamples", n_resamples)
    require_integer("max_cells", max_cells, 10)
    require_integer("seed", seed, 0)
    fit, tree = record.read_record(adata, key), record.read_trajectory(adata, key)
    inputs, columns = read_stored_inputs(adata, key, fit.config)
    dataset, rules = assemble_dataset(adata, inputs, columns, fit.targets, fit.config)
    config = fit.config._replace(n_clusters=(), search=True, hold_labels=False)

    rngs = np.random.default_rng(seed).spawn(n_resamples)
    refit = partial(refit_resample, dataset, rules, config, tree, max_cells=max_cells)
    with threadpool_limits(1):  # A resample's matrices are too small for multithreaded products.
        resamples = list(map_in_threads(refit, rngs, "Resampling"))
    support = {
        "path": np.arange(len(tree.parent)),
        "parent": tree.parent,
        "branch_support": np.mean([resample.branch for resample in resamples], axis=0),
        "path_support": np.mean([resample.path for resample in resamples], axis=0),
    }
    tf_support = [
        np.mean([row.tf in resample.tfs[row.path] for resample in resamples])
        for row in fit.tfs.itertuples()
    ]
    tfs = fit.tfs.assign(support=np.array(tf_support))
    record.store_record(
        adata, key, dataclasses.replace(fit, support=pd.DataFrame(support), tfs=tfs)
    )
