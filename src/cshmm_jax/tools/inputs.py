"""Convert an AnnData and the options of a fit to arrays."""

from functools import partial
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, UInt64
from scipy import sparse

from _storm_common.annotations import read_group_labels, select_matching_names
from _storm_common.blocks import stack_blocks
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import Block, Matrix, to_dense
from _storm_common.memory import require_memory
from _storm_common.ordering import read_order_ranks
from cshmm_jax.config import Config
from cshmm_jax.em.cells import CellData
from cshmm_jax.fit import Dataset
from cshmm_jax.io.cell_columns import merge_times, read_covariates, read_embedding
from cshmm_jax.io.matrix import get_expression_matrix, summarise_log_expression
from cshmm_jax.model.emission import GRID
from cshmm_jax.model.genes import GeneScale, GeneSummary
from cshmm_jax.preprocessing import Covariates, group_by_root
from cshmm_jax.regulators.assignment import AssignmentRules
from cshmm_jax.regulators.network import Network
from cshmm_jax.structure.search import MAX_PATHS, MAX_STAGES, SAMPLE_SIZE
from cshmm_jax.tools import record

_MIN_CELLS_PER_TIME = 10  # On average. Smaller times are merged when cells are compared.


class Inputs(NamedTuple):
    """The validated data, with all measured genes.

    Attributes
    ----------
    summary
        Of expression with the first estimate of the covariates' effects subtracted.
    terminal
        Each cell's known fate, or a missing value.
    """

    matrix: Matrix
    summary: GeneSummary
    covariates: Covariates
    embedding: Float[np.ndarray, "cells dimensions"]
    root: Bool[np.ndarray, " cells"]
    terminal: pd.Categorical


def read_stages(
    adata: ad.AnnData, config: Config, max_stages: int = MAX_STAGES
) -> Int[np.ndarray, " cells"]:
    """Rank the cells' sampling times, merged into at most `max_stages`. All are 0 without times."""
    if not config.time:
        return np.zeros(adata.n_obs, dtype=int)
    return merge_times(read_order_ranks(adata, config.time, "time"), max_stages)


def read_time_groups(adata: ad.AnnData, config: Config) -> Int[np.ndarray, " cells"]:
    """Rank the sampling times as finely as cells can be compared within them."""
    return read_stages(adata, config, max(MAX_STAGES, adata.n_obs // _MIN_CELLS_PER_TIME))


def compute_sampling_keys(
    adata: ad.AnnData, seed: int | np.integer
) -> UInt64[np.ndarray, " cells"]:
    """Hash the cells' names with `seed`, so that samples do not depend on the cells' order."""
    hashes = pd.util.hash_array(adata.obs_names.to_numpy(dtype=object))
    return pd.util.hash_array(hashes ^ np.random.default_rng(seed).integers(2**63, dtype=np.uint64))


def read_inputs(
    adata: ad.AnnData,
    config: Config,
    root: Bool[np.ndarray, " cells"],
    labels: Int[np.ndarray, " cells"] | None,
) -> Inputs:
    """Validate the data. `labels` are the paths of an initial tree, if there is one."""
    matrix = get_expression_matrix(adata, config.layer or None)
    table = read_covariates(adata, config.batch, config.covariates)
    points = read_embedding(adata, config.use_rep) if config.use_rep else np.zeros((adata.n_obs, 0))
    summary = summarise_log_expression(matrix, config.layer or None)
    terminal = _read_terminal_cells(adata, config, root)
    groups = _group_comparable_cells(adata, config, root, labels)
    covariates = Covariates.from_table(matrix, table, config.covariates, groups)
    return Inputs(
        matrix=matrix,
        summary=covariates.correct_summary(summary),
        covariates=covariates.add_depth(matrix, summary) if config.correct_depth else covariates,
        embedding=covariates.correct_embedding(points, groups),
        root=root,
        terminal=terminal,
    )


def read_stored_inputs(
    adata: ad.AnnData, key: str, config: Config
) -> tuple[Inputs, Int[np.ndarray, " genes"]]:
    """Return the inputs of an earlier fit, and the columns of its genes that still vary."""
    fit = record.read_record(adata, key)
    columns = record.find_gene_columns(fit, adata.var_names)
    if n_missing := np.count_nonzero(columns < 0):
        raise InputError(
            f"{n_missing} of the {len(columns)} modelled genes are missing from var_names. "
            "Fit again."
        )
    root = np.asarray(adata.obs.get(f"{key}_root", np.zeros(adata.n_obs)), dtype=bool)
    labels = None if root.any() else record.read_trajectory(adata, key).path
    inputs = read_inputs(adata, config, root, labels)
    same_covariates = inputs.covariates.scaling.index.equals(fit.covariates.index)
    if same_covariates and f"{key}_effects" in adata.varm:
        effect = np.asarray(adata.varm[f"{key}_effects"]).T
        inputs = inputs._replace(covariates=inputs.covariates._replace(effect=effect))
    return inputs, columns[inputs.summary.variance[columns] > 0]


def assemble_dataset(
    adata: ad.AnnData,
    inputs: Inputs,
    columns: Int[np.ndarray, " genes"],
    edges: pd.DataFrame | None,
    config: Config,
) -> tuple[Dataset, AssignmentRules | None]:
    """Gather what a fit of the genes in `columns` needs."""
    # Four copies of the sample, and three of the curves of a tree of 24 paths, in float32.
    bytes_per_gene = 4 * (4 * min(adata.n_obs, SAMPLE_SIZE) + 3 * 24 * len(GRID))
    require_memory(
        bytes_per_gene * len(columns), f"A model of {len(columns)} genes", "Lower n_genes."
    )
    scale = GeneScale.from_summary(inputs.summary, columns, config.penalty)
    rules, tf_expression = None, sparse.csr_array((adata.n_obs, 0), dtype=np.float32)
    if edges is not None:
        names = select_matching_names(adata, edges["target"])
        network = Network.match(edges, names[columns], names)
        rules = AssignmentRules.from_summary(network, inputs.summary, scale, config)
        if len(tf_columns := network.column[network.column >= 0]):
            select = partial(_take_sparse_columns, tf_columns)
            tf_expression = stack_blocks(select, inputs.matrix, description="Finding TFs")
    stage = read_stages(adata, config)
    cells = CellData.from_expression(*_select_columns(inputs.matrix, columns))._replace(
        stage=stage[:, None] == np.arange(stage.max() + 1 if config.use_time else 0),
        detected=(tf_expression > 0).toarray(),
        covariates=to_dense(inputs.covariates.design),
    )
    dataset = Dataset(
        cells=cells,
        scale=scale,
        stage=stage,
        sampling_key=compute_sampling_keys(adata, config.seed),
        genes=adata.var_names[columns].to_numpy(dtype=str),
        effect=to_dense(inputs.covariates.effect[:, columns]),
        has_depth=inputs.covariates.has_depth,
        embedding=inputs.embedding,
        root=inputs.root,
        terminal=inputs.terminal.codes.astype(int),
        tf_expression=tf_expression,
        tf_covariates=cells.covariates,
    )
    return dataset, rules


def _group_comparable_cells(
    adata: ad.AnnData,
    config: Config,
    root: Bool[np.ndarray, " cells"],
    labels: Int[np.ndarray, " cells"] | None,
) -> Int[np.ndarray, " cells"]:
    """Group the cells of about one stage, among which a difference can be a batch's effect."""
    if (groups := read_time_groups(adata, config)).any():
        return groups
    if labels is not None:
        return labels
    batch = adata.obs[config.batch].factorize()[0] if config.batch else groups
    return group_by_root(root, batch)


def _read_terminal_cells(
    adata: ad.AnnData, config: Config, root: Bool[np.ndarray, " cells"]
) -> pd.Categorical:
    if not config.terminal:
        return pd.Categorical([None] * adata.n_obs)
    fates = read_group_labels(adata, config.terminal, "terminal")
    is_known, name = fates.codes >= 0, f"obs[{config.terminal!r}]"
    if is_known.all() or not 1 <= len(fates.categories) <= MAX_PATHS // 2:
        raise InputError(
            f"terminal must name the cells of 1 to {MAX_PATHS // 2} fates, and be missing for all "
            f"other cells; {name} has {len(fates.categories)} values "
            f"({format_values(fates.categories)}) and {np.sum(~is_known)} missing ones."
        )
    if n_both := np.sum(is_known & root):
        raise InputError(
            f"{n_both} cells are in root and also have a fate in {name}. Remove either."
        )
    return fates


def _take_sparse_columns(columns: Int[np.ndarray, " tfs"], block: Block) -> Block:
    return sparse.csr_array(block[:, columns], dtype=np.float32)


def _select_columns(
    matrix: Matrix, columns: Int[np.ndarray, " genes"]
) -> tuple[Matrix, Int[np.ndarray, " genes"] | None]:
    """Select `columns` once if `matrix` is in memory; otherwise return them for every pass."""
    if np.array_equal(columns, np.arange(matrix.shape[1])):
        return matrix, None
    if sparse.issparse(matrix):
        return matrix[:, columns], None
    if isinstance(matrix, np.ndarray):
        n_bytes = matrix.itemsize * len(matrix) * len(columns)
        require_memory(
            n_bytes, "A copy of the modelled genes", "Lower n_genes, or read with lazy=True."
        )
        return np.asarray(matrix).take(columns, axis=1), None
    return matrix, columns
