"""The paper's velocity: transcription less decay, from counts pooled over neighbours."""

import math
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from _storm_common.errors import InputError
from _storm_common.neighbors import find_nearest, find_neighbors
from storm_jax.models import Baseline, Splicing
from storm_jax.models.kinetics import RATE_BOUNDS
from storm_jax.velocity.field import AnyArray
from storm_jax.velocity.fitting import LabeledCells, sum_channels

Layer: TypeAlias = Float[Array, "cells genes"]
Exposure: TypeAlias = Float[Array, "cells durations"]
CellMask: TypeAlias = Bool[np.ndarray, " cells"]

GRAPH_NEIGHBOR_COUNT = 30
_BETA_TABLE_SIZE = 256
_PRIOR_COUNT = 1.0


class Pool(NamedTuple):
    """Fixed neighbours: matrices of cells by cells, dense or sparse, applied one after another.

    Only labeled cells may be neighbours.
    """

    graphs: tuple[Any, ...]
    level: Int[AnyArray, " cells"] | None = None
    """Only to pool for beta: the one duration, as an index, of all of a cell's neighbours."""

    def sum(self, values: Float[AnyArray, "cells columns"]) -> Float[AnyArray, "cells columns"]:
        return reduce(lambda pooled, graph: graph @ pooled, self.graphs, values)


def pooled_velocity(
    model: Baseline | Splicing,
    cells: LabeledCells,
    pool: Pool,
    beta_pool: Pool | None = None,
    *,
    own_alpha: bool = True,
    spliced: bool = False,
    exposure: Exposure | None = None,
) -> dict[str, Layer]:
    """Compute `velocity`, `Ms`, `alpha`, `gamma` and, with splicing, `beta`, as a pure function.

    Parameters
    ----------
    model
        Each gene's rates.
    cells
        The counts.
    pool
        The neighbours that give a cell its expression and its alpha.
    beta_pool
        The neighbours that give a cell its beta. Without them all cells share the gene's.
    own_alpha
        If False, all cells share the gene's alpha.
    spliced
        Compute the velocity of spliced RNA, instead of that of total RNA.
    exposure
        The result of `pool_exposure`, if it is known from a call on other genes.
    """
    exposure = pool_exposure(cells, pool) if exposure is None else exposure
    pooled_size = exposure.sum(axis=1, keepdims=True)
    levels = [pool.sum(counts) / pooled_size for counts in jax.tree.leaves(cells.total)]
    alpha = _estimate_cell_alpha(model, cells, pool, exposure) if own_alpha else model.alpha
    if isinstance(model, Splicing):
        unspliced_level, spliced_level = levels
        beta = model.beta if beta_pool is None else _estimate_cell_beta(model, cells, beta_pool)
        inflow = beta * unspliced_level if spliced else alpha
        spliced_fraction = (spliced_level + 1e-9) / (unspliced_level + spliced_level + 1e-9)
        layers = {
            "velocity": inflow - model.gamma_s * spliced_level,
            "Ms": spliced_level if spliced else unspliced_level + spliced_level,
            "beta": beta,
            "gamma": model.gamma_s * (1 if spliced else spliced_fraction),
        }
    else:
        layers = {
            "velocity": alpha - model.gamma * levels[0],
            "Ms": levels[0],
            "gamma": model.gamma,
        }
    layers["alpha"] = alpha
    return {name: jnp.broadcast_to(layer, levels[0].shape) for name, layer in layers.items()}


def compute_duration_weight(duration: Any) -> Any:
    """Balance short labelings, which lag less, against long ones, which have more counts."""
    return duration**-0.5


def pool_exposure(cells: LabeledCells, pool: Pool) -> Exposure:
    """Sum the size factors of each cell's pool by duration."""
    size_factor = jnp.asarray(cells.size_factor)[:, None]
    indicator = jax.nn.one_hot(cells.level, len(cells.durations), dtype=size_factor.dtype)
    return jnp.asarray(pool.sum(size_factor * indicator))


def _estimate_cell_alpha(
    model: Baseline | Splicing, cells: LabeledCells, pool: Pool, exposure: Exposure
) -> Layer:
    weight = jnp.asarray(compute_duration_weight(cells.durations))[:, None]
    new_per_alpha = weight * sum_channels(model.mean(cells.durations[:, None])) / model.alpha
    pooled_new = pool.sum(weight[cells.level] * sum_channels(cells.new))
    return pooled_new.clip(0) / (exposure @ new_per_alpha)


def _estimate_cell_beta(model: Splicing, cells: LabeledCells, pool: Pool) -> Layer:
    """Solve for beta after adding one count, split as the gene's are, to regularise zeros."""
    means = model.mean(cells.durations[:, None])
    unspliced_new, spliced_new = (
        pool.sum(counts).clip(0) + _PRIOR_COUNT * (mean / sum_channels(means))[pool.level]
        for counts, mean in zip(cells.new, means, strict=True)
    )
    return solve_beta(spliced_new / unspliced_new, model.gamma_s, cells.durations, pool.level)


def solve_beta(
    ratio: Float[AnyArray, "cells genes"],
    gamma_s: Float[AnyArray, " genes"],
    durations: Float[AnyArray, " durations"],
    duration_index: Any,
) -> Layer:
    """Find the beta at which the model's sl / ul equals `ratio`, or the closest bound.

    All cells of a gene and duration solve the same equation, so its inverse is tabulated once.
    """
    log_min, log_max = map(math.log, RATE_BOUNDS)
    log_beta = jnp.linspace(log_min, log_max, _BETA_TABLE_SIZE, dtype=jnp.result_type(gamma_s))

    def tabulate_inverse(gamma_s: Array, duration: Array) -> tuple[Array, Array, Array]:
        model = Splicing(jnp.ones_like(gamma_s), jnp.exp(log_beta), gamma_s)
        unspliced_new, spliced_new = model.mean(duration)
        log_ratio = jnp.log(spliced_new / unspliced_new)
        grid, spacing = jnp.linspace(log_ratio[0], log_ratio[-1], _BETA_TABLE_SIZE, retstep=True)
        return jnp.interp(grid, log_ratio, log_beta), log_ratio[0], spacing

    tabulate_all = jnp.vectorize(tabulate_inverse, signature="(),()->(n),(),()")
    table, grid_start, spacing = tabulate_all(gamma_s, durations[:, None])
    offset = (jnp.log(ratio) - grid_start[duration_index]) / spacing[duration_index]
    offset = offset.clip(0, _BETA_TABLE_SIZE - 1.001)
    node = offset.astype(jnp.int32)
    table_row = (duration_index[:, None], jnp.arange(len(gamma_s)))
    lower, upper = table[*table_row, node], table[*table_row, node + 1]
    return jnp.exp(lower + (offset - node) * (upper - lower))


class Neighborhoods(NamedTuple):
    """For each cell, the labeled cells that it is pooled with."""

    members: sparse.csr_array
    duration_index: Int[np.ndarray, " cells"]
    """An unlabeled cell has the index of a labeled neighbour."""
    second_members: sparse.csr_array | None = None
    """The cells whose pools are pooled once more."""

    def build_pool(self) -> Pool:
        from jax.experimental.sparse import BCSR  # Slow to import, and the field needs none.

        # Cells with the same lowest member have overlapping pools. Processing them consecutively
        # keeps the members' values in the processor's cache.
        order = np.argsort(np.minimum.reduceat(self.members.indices, self.members.indptr[:-1]))
        rank = np.argsort(order).astype(self.members.indices.dtype)
        graphs = [self.members[order]]
        if self.second_members is not None:
            second = self.second_members[order]
            second.indices = rank[second.indices]
            graphs.append(second)
        graphs.append(_build_graph(np.ones((len(rank), 1), np.float32), rank[:, None]))
        arrays = [jax.device_put((graph.data, graph.indices, graph.indptr)) for graph in graphs]
        matrices = tuple(BCSR(parts, shape=self.members.shape) for parts in arrays)
        return Pool(matrices, self.duration_index)

    def add_second_pass(self) -> "Neighborhoods":
        """Pool again over about 30 members, evenly spaced in rank, since the pools overlap."""
        sorted_members = self.members.indices.reshape(len(self.duration_index), -1)
        stride = max(1, sorted_members.shape[1] // GRAPH_NEIGHBOR_COUNT)
        members = sorted_members[:, ::stride]
        graph = _build_graph(np.ones(members.shape, np.float32), members)
        return self._replace(second_members=sparse.csr_array(graph))


class NearestNeighborRule(NamedTuple):
    """Pool the nearest cells."""

    position: Float[np.ndarray, "cells dims"]
    neighbor_count: int

    def find_members(self, is_query: CellMask, is_candidate: CellMask) -> sparse.csr_array:
        candidates, queries = self.position[is_candidate], self.position[is_query]
        nearest = find_nearest(candidates, queries, self.neighbor_count)[0]
        columns = np.flatnonzero(is_candidate).astype(np.int32)[nearest].ravel()
        row_starts = np.append(0, np.cumsum(is_query * nearest.shape[1]))
        row_starts = row_starts.astype(sparse.get_index_dtype(maxval=row_starts[-1]))
        ones = np.ones(len(columns), dtype=np.float32)
        return sparse.csr_array((ones, columns, row_starts), shape=(len(is_query),) * 2)


class GraphNeighborRule(NamedTuple):
    """Pool a cell with its neighbours in a user's graph."""

    graph: sparse.csr_matrix

    def find_members(self, is_query: CellMask, is_candidate: CellMask) -> sparse.csr_array:
        edges = np.array((self.graph + sparse.eye(len(is_query))).nonzero())
        edges = edges[:, is_query[edges[0]] & is_candidate[edges[1]]]
        if isolated_count := np.count_nonzero(is_query) - len(np.unique(edges[0])):
            raise InputError(
                f"Expected a labeled neighbour for each control or empty cell; {isolated_count} "
                "have none in the graph of neighbors_key. Remove them, or omit neighbors_key."
            )
        ones = np.ones(edges.shape[1], np.float32)
        return sparse.csr_array((ones, edges), shape=self.graph.shape)


NeighborRule: TypeAlias = NearestNeighborRule | GraphNeighborRule


def get_default_pool_size(cell_count: int) -> int:
    """Return a twentieth of the cells, between 30 and 150, and at most a fifth of the cells."""
    return min(int(np.clip(cell_count // 20, 30, 150)), max(1, cell_count // 5))


def pool_across_durations(
    rule: NeighborRule, duration_index: Int[np.ndarray, " cells"]
) -> Neighborhoods:
    """Pool each cell with labeled cells. A `duration_index` of -1 marks an unlabeled cell."""
    is_labeled = duration_index >= 0
    members = rule.find_members(np.ones_like(is_labeled), is_labeled)
    first_member = members.indices[members.indptr[:-1]]
    return Neighborhoods(
        members, np.where(is_labeled, duration_index, duration_index[first_member])
    )


def pool_within_durations(
    rule: NeighborRule, duration_index: Int[np.ndarray, " cells"], across: Neighborhoods
) -> Neighborhoods:
    """Pool each cell with labeled cells of the duration that it has in `across`."""
    if duration_index.max() == 0:
        return across
    graphs = [
        rule.find_members(across.duration_index == index, duration_index == index)
        for index in np.unique(across.duration_index)
    ]
    return Neighborhoods(sum(graphs[1:], graphs[0]), across.duration_index)


def build_neighbor_graph(position: Float[np.ndarray, "cells dims"]) -> dict[str, sparse.csr_matrix]:
    """Build `distances` and `connectivities` in scanpy's format."""
    indices, distances = find_neighbors(position, GRAPH_NEIGHBOR_COUNT)
    indices = indices[:, 1:]
    distances = np.maximum(distances[:, 1:], np.float32(1e-6))  # Other tools read 0 as no edge.
    similarity = _build_graph(np.exp(-((distances / distances[:, -1:]) ** 2)), indices)
    return {
        "distances": _build_graph(distances, indices),
        "connectivities": similarity.maximum(similarity.T),
    }


def _build_graph(
    values: Float[np.ndarray, "cells neighbors"], indices: Int[np.ndarray, "cells neighbors"]
) -> sparse.csr_matrix:
    cell_count, neighbor_count = indices.shape
    row_starts = np.arange(cell_count + 1) * neighbor_count
    arrays = (values.ravel(), indices.flatten(), row_starts)
    return sparse.csr_matrix(arrays, shape=(cell_count, cell_count))
