"""A sample of cells, and the reference states pooled from it, among which past states are found."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.matrices import Block, to_dense
from _storm_common.memory import require_memory
from _storm_common.neighbors import assign_clusters
from storm_jax.data.cell_space import (
    SAMPLE_SIZE,
    STATE_COMPONENT_COUNT,
    STATE_COUNT,
    build_state_pools,
    compute_principal_coordinates,
    compute_profile,
)
from storm_jax.data.decay_screen import screen_clusters
from storm_jax.data.experiment import Cells, Experiment

CLUSTER_COUNT = 10
_MIN_GROUP_SAMPLE_SIZE = 1000
_PADDED_SAMPLE_SIZE = SAMPLE_SIZE + _MIN_GROUP_SAMPLE_SIZE
"""One group and its controls always have this shape, so one compiled program serves any size."""
_GENE_PADDING = 128
_MIN_POOL_SIZE, _MAX_POOL_SIZE = 5, 40
_PSEUDOCOUNT = 0.02


class Landmarks(NamedTuple):
    """The most variable genes, in the sampled cells and in the states. Padding is zero."""

    new: Float[Any, "padded_sample channels padded_genes"]
    total: Float[Any, "padded_sample channels padded_genes"]
    size_factor: Float[Any, " padded_sample"]
    cluster: Int[Any, " padded_sample"]
    """A coarse partition of the cells."""
    states: Float[Any, "2 states channels padded_genes"]


class ReferenceStates(NamedTuple):
    """The sample is in random order. Its even and odd cells each give one half of the states."""

    cells: Int[np.ndarray, " sample"]
    genes: Int[np.ndarray, " landmarks"]
    sample: Experiment
    landmark_counts: Experiment
    landmarks: Landmarks
    pools: sparse.csr_array
    """The states of both halves, by cells."""
    dispersion: Float[np.ndarray, "all_genes channels"]
    """Each gene's variance among the cells of a state, relative to Poisson's."""


def build_reference_states(
    experiment: Experiment, group: Int[np.ndarray, " cells"], seed: int
) -> ReferenceStates:
    """Every group has its share of the sample. Controls, in group -1, serve as states too."""
    profile = compute_profile(experiment)
    cells = _limit_group_sizes(profile.shuffle_cells(experiment.size_factor > 0, seed), group)
    require_memory(
        24 * len(cells) * len(profile.landmarks) * experiment.n_channels,
        f"Finding past states for {len(np.unique(group[cells]))} groups",
        "Use fewer groups, or method='steady_state'.",
    )
    sample = experiment.take_cells(cells)
    landmark_counts = sample.take_genes(profile.landmarks)
    position = compute_principal_coordinates(landmark_counts, STATE_COMPONENT_COUNT)
    cluster = assign_clusters(position, position[:CLUSTER_COUNT])
    genes = profile.landmarks[~screen_clusters(landmark_counts, cluster)]
    if len(genes) < landmark_counts.n_genes:
        landmark_counts = sample.take_genes(genes)

    halves = np.arange(len(cells) // 2 * 2).reshape(-1, 2).T
    pool_size = int(np.clip(halves.shape[1] // 10, _MIN_POOL_SIZE, _MAX_POOL_SIZE))
    pools = [build_state_pools(position, sample.size_factor, pool_size, half) for half in halves]
    matrices = [half.matrix.astype(np.float32) for half in pools]
    for matrix in matrices:
        matrix.resize(STATE_COUNT, len(cells))
    pool_matrix = sparse.vstack(matrices, format="csr")

    landmarks = _build_landmarks(landmark_counts, pool_matrix, cluster)
    members = np.concatenate([half.members for half in pools])
    dispersion = _estimate_dispersion(sample.select_genes(None), members)
    return ReferenceStates(
        cells, genes, sample, landmark_counts, landmarks, pool_matrix, dispersion
    )


def _limit_group_sizes(
    cells: Int[np.ndarray, " shuffled"], group: Int[np.ndarray, " cells"]
) -> Int[np.ndarray, " sample"]:
    """The first `cells` of each group, in their order."""
    groups = np.unique(group[cells])
    quota = max(_MIN_GROUP_SAMPLE_SIZE, SAMPLE_SIZE // np.count_nonzero(groups >= 0))
    indices = [
        np.flatnonzero(group[cells] == index)[: quota if index >= 0 else _MIN_GROUP_SAMPLE_SIZE]
        for index in groups
    ]
    return cells[np.sort(np.concatenate(indices))]


def _build_landmarks(
    counts: Experiment, pools: sparse.csr_array, cluster: Int[np.ndarray, " sample"]
) -> Landmarks:
    cell_count, gene_count = len(counts.size_factor), counts.n_genes
    row_count = round_up_size(cell_count, _PADDED_SAMPLE_SIZE)
    row_shape = (counts.n_channels, round_up_size(gene_count, _GENE_PADDING))
    new, total = (np.zeros((row_count, *row_shape), np.float32) for _ in range(2))
    start = 0
    for block in counts.map_blocks(_densify_counts, description="Reading", width=gene_count):
        rows = slice(start, start + len(block[0]))
        new[rows, :, :gene_count], total[rows, :, :gene_count] = block
        start = rows.stop

    states = (pools @ total[:cell_count].reshape(cell_count, -1)).reshape(-1, *row_shape)
    states[..., :gene_count] += _PSEUDOCOUNT * pools.max(axis=1).toarray().reshape(-1, 1, 1)
    size_factor = pad_axis(counts.size_factor.astype(np.float32), row_count)
    cluster = pad_axis(cluster.astype(np.int32), row_count)
    states = states.reshape(2, STATE_COUNT, *row_shape)
    return jax.device_put(Landmarks(new, total, size_factor, cluster, states))


def _densify_counts(cells: Cells) -> list[Float[np.ndarray, "cells channels genes"]]:
    return [np.stack(list(map(to_dense, counts)), axis=1) for counts in (cells.new, cells.total)]


def _estimate_dispersion(
    sample: Experiment, members: Int[np.ndarray, "states pool"]
) -> Float[np.ndarray, "genes channels"]:
    """From the differences within pairs of a state's cells, each scaled by the other's size."""
    pairs = np.concatenate([members[:, [0, -1]], members[:, [1, -2]]])
    size_factor = sample.size_factor[pairs]
    weights = size_factor[:, ::-1] / size_factor.sum(axis=1, keepdims=True) * [1, -1]
    entries = (weights.ravel(), (pairs.ravel(), np.arange(pairs.size) // 2))
    contrasts = sparse.csr_array(entries, shape=(len(sample.size_factor), len(pairs)))
    differences, poisson_variance = sample.sum_blocks(
        _apply_contrasts, contrasts, description="Measuring noise"
    )
    squares = np.stack([(channel * channel).sum(axis=0) for channel in differences], axis=1)
    return np.maximum(squares / (poisson_variance + 1), 1)


def _apply_contrasts(
    cells: Cells, contrasts: Block
) -> tuple[list[Block], Float[np.ndarray, "genes channels"]]:
    by_pair, squared_weights = contrasts.T.tocsr(), (contrasts * contrasts).sum(axis=1)
    differences = [sparse.csr_array(by_pair @ total) for total in cells.total]
    return differences, np.stack([total.T @ squared_weights for total in cells.total], axis=1)
