"""Read the results that `scvelo.tl.recover_dynamics` stored in an AnnData."""

import anndata as ad
import numpy as np
from jaxtyping import Int

from _storm_common.blocks import take_rows
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import to_dense
from _storm_common.memory import require_memory

_COLUMNS = ["fit_alpha", "fit_beta", "fit_gamma", "fit_t_", "fit_scaling"]
_LAYERS = ["fit_t", "Mu", "Ms"]


def read_scvelo_fit(
    adata: ad.AnnData, genes: Int[np.ndarray, " genes"]
) -> tuple[Int[np.ndarray, " fitted_genes"], list[np.ndarray]]:
    """Return those of `genes` that scVelo fitted, and their `_COLUMNS` and transposed `_LAYERS`."""
    missing = [name for name in _COLUMNS if name not in adata.var]
    missing += [name for name in _LAYERS if name not in adata.layers]
    if missing:
        raise InputError(
            f"Expected scVelo's results for first_stage='scvelo'; {format_values(missing)} are not "
            "in var or layers. Run scvelo.tl.recover_dynamics, or omit first_stage."
        )
    parameters = adata.var[_COLUMNS].to_numpy(dtype=float)
    is_fitted = (np.isfinite(parameters) & (parameters > 0)).all(axis=1)
    genes = genes[is_fitted[genes]]
    if not len(genes):
        raise InputError(
            f"Expected genes that scVelo fitted; no gene has positive {format_values(_COLUMNS)}."
        )
    require_memory(
        80 * adata.n_obs * max(len(genes), 512), "Reading scVelo's fit", "Fit fewer with genes=."
    )
    cells = np.arange(adata.n_obs)
    layers = [to_dense(take_rows(adata.layers[name], cells, genes)).T for name in _LAYERS]
    return genes, [*parameters[genes].T, *layers]
