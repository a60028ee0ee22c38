"""Assemble the velocity object, in memory or in blocks on disk."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from _storm_common.annotations import load_frame
from _storm_common.files import read_anndata
from _storm_common.matrices import Block
from _storm_common.progress import track_progress
from _storm_common.writing import (
    convert_strings_to_objects,
    stage_store,
    write_dense_blocks,
    write_elements,
    write_sparse_blocks,
)
from storm_jax.data.cell_space import (
    normalise_totals,
)
from storm_jax.data.experiment import Cells
from storm_jax.tools.record import (
    VelocityRecord,
)
from storm_jax.tools.velocity_analysis import project, store_field
from storm_jax.tools.velocity_strategies import VelocityInputs, VelocityResult
from storm_jax.velocity import evidence, strategies

_SOURCES = ("labels", "harvest times", "order", "none")


def build_velocity_object(
    inputs: VelocityInputs,
    method: str,
    result: VelocityResult,
    messages: list[str],
    output_path: Path | None,
) -> ad.AnnData:
    vel = _build_annotations(inputs, method, result, messages)
    layers = strategies.WithScveloInflow(result.layers, vel.var["velocity_gamma"].to_numpy())
    counts = inputs.experiment.select_genes(inputs.genes).merge_channels()
    totals = counts.map_blocks(_normalize_block, description="Reading counts")
    if output_path is not None:
        return _write_velocity(vel, totals, layers, output_path)
    vel.X = _stack_rows(totals, vel.shape)
    vel.layers.update(strategies.collect_layers(layers, vel.n_obs))
    project(vel, basis="pca")
    return vel


def _build_annotations(
    inputs: VelocityInputs, method: str, result: VelocityResult, messages: list[str]
) -> ad.AnnData:
    """Build the velocity object without `X` and the layers."""
    adata, pooling, geometry = inputs.adata, inputs.pooling, inputs.geometry
    options = VelocityRecord(method, pooling.kind, pooling.cell_specific, pooling.within_duration)
    record = replace(inputs.record, velocity=options, warnings=(*inputs.record.warnings, *messages))
    uns = {name: value for name, value in adata.uns.items() if name.endswith("_colors")}
    uns |= {inputs.key: record.to_mapping(), "neighbors": geometry.graph_settings}
    uns["velocity_evidence"] = {
        "direction_source": result.direction_source,
        "label_agreement": result.label_agreement,
        "ambient_fraction": inputs.ambient_fraction,
    }

    source = np.where(inputs.motion_q_value < evidence.SIGNIFICANCE_LEVEL, "labels", "none")
    source = np.where(result.uses_source, result.direction_source, source)
    obs = load_frame(adata.obs).assign(
        velocity_q_value=inputs.motion_q_value, velocity_source=pd.Categorical(source, _SOURCES)
    )
    # scVelo reads velocity as Mu - velocity_gamma * Ms.
    gamma_name = "gamma_s" if pooling.kind == "spliced" else "gamma"
    gamma = inputs.rates[gamma_name].to_numpy(np.float32)[inputs.genes]
    var = load_frame(adata.var).iloc[inputs.genes]
    var = var.assign(
        velocity_genes=True, velocity_gamma=gamma, decay_q_value=inputs.decay_q_value[inputs.genes]
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        vel = ad.AnnData(
            obs=convert_strings_to_objects(obs),
            var=convert_strings_to_objects(var),
            uns=copy.deepcopy(uns),
            obsm=geometry.obsm,
            obsp=geometry.obsp,
        )
    if result.field is not None:
        store_field(vel, result.field)
    return vel


def _write_velocity(
    vel: ad.AnnData, totals: Iterable[Block], source: strategies.LayerSource, path: Path
) -> ad.AnnData:
    """Write `vel` with its matrices, of which one block is in memory at a time, and reopen it."""
    row_blocks = track_progress(list(strategies.split_rows(vel.n_obs)), "Writing velocity")
    with stage_store(path) as store:
        write_elements(store, vel)
        vel.X = write_sparse_blocks(store, "X", totals)
        blocks = map(source.compute_layers, row_blocks)
        vel.layers.update(write_dense_blocks(store["layers"], blocks, vel.n_obs))
        project(vel, basis="pca")
        ad.io.write_elem(store["obsm"], "velocity_pca", vel.obsm["velocity_pca"])
    return read_anndata(path, lazy=True)


def _stack_rows(blocks: Iterable[Block], shape: tuple[int, int]) -> sparse.csr_matrix:
    """Concatenate CSR blocks, without the second copy that `sparse.vstack` would need."""
    capacity = shape[0] * shape[1]  # Pages that are never written take no memory.
    index_dtype = sparse.get_index_dtype(maxval=capacity)
    data, indices = np.empty(capacity, np.float32), np.empty(capacity, index_dtype)
    row_starts, row = np.zeros(shape[0] + 1, index_dtype), 0
    for block in blocks:
        entries = slice(row_starts[row], row_starts[row] + block.nnz)
        data[entries], indices[entries] = block.data, block.indices
        row_starts[row : row + len(block.indptr)] = entries.start + block.indptr
        row += block.shape[0]
    for array in (data, indices):
        array.resize(row_starts[-1], refcheck=False)
    return sparse.csr_matrix((data, indices, row_starts), shape=shape)


def _normalize_block(cells: Cells) -> Block:
    return sparse.csr_array(normalise_totals(cells), dtype=np.float32)
