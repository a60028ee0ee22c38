"""Dynamo from import to velocity, at its best settings: run_dynamo.py IN.h5ad OUT.npz."""

import sys

import anndata as ad
import dynamo as dyn
import numpy as np
from scipy import sparse

adata = ad.read_h5ad(sys.argv[1])
adata.obs["time"] = adata.obs["duration"]
is_one_shot = adata.obs["time"].nunique() == 1
# By default Dynamo normalises new RNA on its own, which halves gamma.
preprocessor = dyn.pp.Preprocessor(
    force_gene_list=list(adata.var_names),
    normalize_by_cells_function_kwargs={"total_szfactor": "total_Size_Factor"},
)
design = "one-shot" if is_one_shot else "kin"
preprocessor.preprocess_adata(adata, recipe="monocle", tkey="time", experiment_type=design)
dyn.tl.moments(adata, group="time")
if is_one_shot:
    dyn.tl.dynamics(adata, model="deterministic", one_shot_method="sci_fate")
else:
    dyn.tl.dynamics(adata, model="deterministic", est_method="twostep")
velocity = adata.layers["velocity_T"]
np.savez(
    sys.argv[2],
    genes=adata.var_names.to_numpy(dtype=str),
    cells=adata.obs_names.to_numpy(dtype=str),
    gamma=np.asarray(dyn.tl.get_vel_params(adata, params="gamma"), dtype=float),
    velocity=velocity.toarray() if sparse.issparse(velocity) else velocity,
)
