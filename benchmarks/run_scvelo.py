"""scVelo's dynamical model: run_scvelo.py IN.npz OUT.npz.

The cells all have one size, so nothing is normalised. Only `recover_dynamics` is timed.
"""

import sys
import time

import numpy as np
import scanpy as sc
import scvelo as scv
from anndata import AnnData

counts = np.load(sys.argv[1])
layers = {name: counts[name] for name in ["unspliced", "spliced"]}
adata = AnnData(np.log1p(sum(layers.values())), layers=layers)
sc.pp.pca(adata, n_comps=30)
sc.pp.neighbors(adata, n_neighbors=30, method="gauss")
pools = scv.utils.get_connectivities(adata)
adata.layers["Mu"], adata.layers["Ms"] = (pools @ layer for layer in layers.values())
start = time.perf_counter()
scv.tl.recover_dynamics(adata, var_names="all", n_jobs=1, show_progress_bar=False)
seconds = time.perf_counter() - start
columns = {name: adata.var[name].to_numpy() for name in adata.var if name.startswith("fit_")}
layers = {name: adata.layers[name] for name in ["fit_t", "Mu", "Ms"]}
np.savez(sys.argv[2], seconds=seconds, **columns, **layers)
