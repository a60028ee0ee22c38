"""The ways to compute velocity layers from a fit. Each evaluates any block of cells on demand."""

import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, special

from _storm_common.blocks import pad_axis, round_up_size
from _storm_common.compiling import jit_full_precision
from _storm_common.matrices import to_dense
from _storm_common.progress import track_progress
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.models import Baseline, Splicing
from storm_jax.velocity.field import Field, States
from storm_jax.velocity.fitting import (
    ROUND_COUNT,
    GeneRoles,
    LabeledCells,
    compute_state_sums,
    create_resting_field,
    pad_gene_count,
    solve_field,
)
from storm_jax.velocity.pooled import Pool, pool_exposure, pooled_velocity
from storm_jax.velocity.projection import CellGeneMatrix

Layers: TypeAlias = dict[str, CellGeneMatrix]

_BLOCK_HEIGHT = 1024
_READ_GENE_COUNT = 256
_POOLED_GENE_COUNT = 32  # A slab of this width stays in cache while neighbours are gathered.
_MAX_GAMMA_RATIO = 20.0  # Of a cell's gamma to the gene's, or its inverse.
_MIN_RELATIVE_LEVEL = 0.05  # Of a gene's mean. Lower levels do not determine gamma.
_HALF_WEIGHT_SAMPLE_NOISE = 0.03
"""The noise between samples at which a harvest's labels weigh as much as the slope of totals."""

_compute_state_sums = jit_full_precision(compute_state_sums)
_solve_field = jit_full_precision(solve_field)
_pool_exposure = jit_full_precision(pool_exposure)
_pool_slab = jit_full_precision(pooled_velocity, static_argnames=("own_alpha", "spliced"))


@runtime_checkable
class LayerSource(Protocol):
    def compute_layers(self, rows: slice) -> Layers:
        """Compute the float32 layers of the cells in `rows`, a slice from `split_rows`."""


def split_rows(cell_count: int) -> Iterator[slice]:
    for start in range(0, cell_count, _BLOCK_HEIGHT):
        yield slice(start, min(start + _BLOCK_HEIGHT, cell_count))


def collect_layers(source: LayerSource, cell_count: int) -> Layers:
    """Evaluate `source` on all cells, into arrays in memory."""
    layers: Layers = {}
    for rows in split_rows(cell_count):
        for name, block in source.compute_layers(rows).items():
            if name not in layers:
                layers[name] = np.empty((cell_count, block.shape[1]), np.float32)
            layers[name][rows] = block
    return layers


class PooledVelocity(NamedTuple):
    """The paper's formula. Pooling needs all cells at once, so its layers are in memory."""

    layers: Layers

    def compute_layers(self, rows: slice) -> Layers:
        return {name: layer[rows] for name, layer in self.layers.items()}


class FieldVelocity(NamedTuple):
    """A smooth function of each cell's position."""

    field: Field
    position: Float[np.ndarray, "cells dims"]
    gamma: Float[np.ndarray, " genes"]
    has_varying_decay: Bool[np.ndarray, " genes"]
    mean_duration: Float[np.ndarray, " genes"]
    """With the weights that the field gives to the durations."""
    splicing: PooledVelocity | None
    """For the splicing model, the source of `Ms`, `beta` and the RNA that decays."""

    def compute_layers(self, rows: slice) -> Layers:
        weights = self.field.states.compute_host_weights(self.position[rows]).astype(np.float32)
        level, change = (weights @ self.field.level).clip(0), weights @ self.field.change
        if self.splicing is None:
            layers = {"Ms": level, "gamma": np.tile(self.gamma, (len(level), 1))}
        else:
            layers = self.splicing.compute_layers(rows)
            layers["gamma"] = layers["gamma"].copy()
        varying = np.flatnonzero(self.has_varying_decay)
        layers["gamma"][:, varying] *= self._compute_gamma_ratio(weights, varying)
        decay = layers["gamma"] * layers["Ms"]
        velocity = np.maximum(change, -decay, out=change)  # Alpha is not negative.
        return layers | {"velocity": velocity, "alpha": velocity + decay}

    def _compute_gamma_ratio(
        self, weights: Float[np.ndarray, "cells states"], genes: Int[np.ndarray, " varying"]
    ) -> Float[np.ndarray, "cells varying"]:
        """Solve excess_decay = past_level (1 - exp(-(gamma - gene_gamma) t)) / t for gamma."""
        level, hours = np.asarray(self.field.level)[:, genes], self.mean_duration[genes]
        past_level = weights @ (level - hours / 2 * np.asarray(self.field.change)[:, genes])
        excess = weights @ np.asarray(self.field.excess_decay)[:, genes]
        min_level = _MIN_RELATIVE_LEVEL * np.abs(level).mean(axis=0) + 1e-9
        decayed_fraction = hours * excess * past_level.clip(0) / (past_level**2 + min_level**2)
        ratio = 1 - np.log1p(-decayed_fraction.clip(max=0.95)) / (hours * self.gamma[genes])
        return ratio.clip(1 / _MAX_GAMMA_RATIO, _MAX_GAMMA_RATIO)


class TimeCourseVelocity(NamedTuple):
    """The field, with each harvest's mean shifted to the velocity of the fitted time course."""

    field_velocity: FieldVelocity
    harvest_index: Int[np.ndarray, " cells"]
    shift: Float[np.ndarray, "harvests genes"]

    def compute_layers(self, rows: slice) -> Layers:
        layers = self.field_velocity.compute_layers(rows)
        shift = np.maximum(self.shift[self.harvest_index[rows]], -layers["alpha"])
        return layers | {name: layers[name] + shift for name in ("alpha", "velocity")}


class TrajectoryVelocity(NamedTuple):
    """The fitted curves, averaged over each cell's posterior position on the trajectory.

    The curves assume a constant gamma, so the genes whose decay varies keep the field's layers.
    """

    field_velocity: FieldVelocity
    knot_weights: Float[np.ndarray, "cells knots"]
    """A row of zeros marks a cell that keeps the field's layers."""
    alpha: Float[np.ndarray, "knots genes"]
    expression: Float[np.ndarray, "knots genes"]

    def compute_layers(self, rows: slice) -> Layers:
        layers, weights = self.field_velocity.compute_layers(rows), self.knot_weights[rows]
        alpha, level = weights @ self.alpha, weights @ self.expression
        curves = {"velocity": alpha - layers["gamma"] * level, "Ms": level, "alpha": alpha}
        uses_curves = weights.any(axis=1, keepdims=True) & ~self.field_velocity.has_varying_decay
        return layers | {name: np.where(uses_curves, curves[name], layers[name]) for name in curves}


class WithScveloInflow(NamedTuple):
    """Adds the layer `Mu`, from which scVelo's plots compute velocity as Mu - gamma * Ms."""

    source: LayerSource
    gamma: Float[np.ndarray, " genes"]

    def compute_layers(self, rows: slice) -> Layers:
        layers = self.source.compute_layers(rows)
        return layers | {"Mu": layers["velocity"] + self.gamma * layers["Ms"]}


def read_sample(experiment: Experiment, sample: Experiment) -> LabeledCells:
    """Densify the counts of a `sample` of the experiment's cells, with all channels merged."""
    durations = to_dense(np.unique(experiment.duration))
    cells = sample.merge_channels()
    (new,), (total,) = cells.stack_blocks(
        _read_dense_counts, description="Reading cells", width=sample.n_genes
    )
    duration_index = durations.searchsorted(to_dense(cells.duration))
    return LabeledCells(new, total, to_dense(cells.size_factor), durations, duration_index)


def fit_field_in_blocks(
    experiment: Experiment,
    model: Baseline | Splicing,
    states: States,
    position: Float[np.ndarray, "cells dims"],
    sample: Int[np.ndarray, " sample"],
    sample_cells: LabeledCells,
    roles: GeneRoles,
    ambient_fraction: float,
) -> Field:
    """Run `fit_field` over blocks of cells. Rounds before the last use only the `sample`."""
    gene_count = experiment.n_genes
    shape = (min(_BLOCK_HEIGHT, round_up_size(len(position), 256)), pad_gene_count(gene_count))
    model = jax.tree.map(partial(pad_axis, size=shape[1], mode="edge"), model)
    roles = jax.tree.map(partial(pad_axis, size=shape[1]), roles)
    sample_blocks = [
        jax.device_put(_pad_block(_take_rows(sample_cells, rows), position[sample[rows]], shape))
        for rows in split_rows(len(sample))
    ]
    covers_all_cells = len(sample) == np.count_nonzero(experiment.size_factor)

    field = create_resting_field(states, shape[1])
    for round_index in range(ROUND_COUNT):
        if covers_all_cells or round_index < ROUND_COUNT - 1:
            sums = [_compute_state_sums(field, model, *block) for block in sample_blocks]
            total = reduce(partial(jax.tree.map, operator.add), jax.device_get(sums))
        else:
            total = experiment.merge_channels().sum_blocks(
                partial(_sum_block, field, model, sample_cells.durations, shape),
                position,
                description="Fitting the field",
                rows=_BLOCK_HEIGHT,
            )
        field = jax.device_get(_solve_field(field, *total, roles, np.float32(ambient_fraction)))
    return select_field_genes(field, np.arange(gene_count))


def select_field_genes(field: Field, genes: Int[np.ndarray, " genes"]) -> Field:
    by_gene = (field.level, field.change, field.excess_decay)
    selected = (np.asarray(values).take(genes, axis=1) for values in by_gene)
    return Field(field.states, field.drift, *selected)


def compute_mean_duration(
    cells: LabeledCells, gamma: Float[np.ndarray, " genes"]
) -> Float[np.ndarray, " genes"]:
    """Average the durations with the weights of `compute_state_sums`."""
    size = np.bincount(cells.level, cells.size_factor, len(cells.durations))[:, None]
    hours = cells.durations[:, None].clip(1e-6)
    weight = size * np.sqrt(cells.durations[:, None]) / special.exprel((gamma * hours).clip(max=50))
    return ((weight * hours).sum(axis=0) / weight.sum(axis=0)).astype(np.float32)


def _take_rows(cells: LabeledCells, rows: slice) -> LabeledCells:
    new, total, size_factor, durations, duration_index = cells
    return LabeledCells(new[rows], total[rows], size_factor[rows], durations, duration_index[rows])


def _pad_block(
    cells: LabeledCells, position: Float[np.ndarray, "cells dims"], shape: tuple[int, int]
) -> tuple[LabeledCells, Float[np.ndarray, "padded_cells dims"]]:
    """Pad the counts to `shape`, with cells of size factor 0 and genes without counts."""
    new, total = np.zeros((2, *shape), np.float32)
    occupied = tuple(map(slice, cells.new.shape))
    new[occupied], total[occupied] = cells.new, cells.total
    size_factor, duration_index, position = (
        pad_axis(np.asarray(values), shape[0])
        for values in (cells.size_factor, cells.level, to_dense(position))
    )
    return LabeledCells(new, total, size_factor, cells.durations, duration_index), position


def _sum_block(
    field: Field,
    model: Baseline | Splicing,
    durations: Float[Any, " durations"],
    shape: tuple[int, int],
    cells: Cells,
    position: Float[np.ndarray, "cells dims"],
) -> Any:
    (new,), (total,) = _read_dense_counts(cells)
    duration_index = durations.searchsorted(to_dense(cells.duration))
    block = LabeledCells(new, total, to_dense(cells.size_factor), durations, duration_index)
    return jax.device_get(_compute_state_sums(field, model, *_pad_block(block, position, shape)))


def compute_pooled_velocity(
    experiment: Experiment,
    model: Baseline | Splicing,
    pools: tuple[Pool, Pool | None],
    **options: bool,
) -> PooledVelocity:
    """Run `pooled_velocity` over slabs of genes, each of which needs all cells."""
    cell_count, gene_count = len(experiment.duration), experiment.n_genes
    durations, duration_index = index_durations(experiment)
    design = (to_dense(experiment.size_factor), to_dense(durations), duration_index.clip(0))
    exposure = _pool_exposure(LabeledCells([], [], *design), pools[0])
    layers: Layers = {}
    starts = range(0, gene_count, _POOLED_GENE_COUNT)
    for start in track_progress(starts, "Pooling", len(starts)):
        if start % _READ_GENE_COUNT == 0:
            chunk = experiment.select_genes(experiment.columns[start : start + _READ_GENE_COUNT])
            counts = chunk.stack_blocks(_read_dense_counts, description="Reading counts")
        genes = np.arange(start, start + _POOLED_GENE_COUNT).clip(max=gene_count - 1)
        new, total = jax.tree.map(operator.itemgetter(np.s_[:, genes % _READ_GENE_COUNT]), counts)
        rates = jax.tree.map(operator.itemgetter(genes), model)
        slab = _pool_slab(
            rates, LabeledCells(new, total, *design), *pools, exposure=exposure, **options
        )
        for name, values in jax.device_get(slab).items():
            if name not in layers:
                layers[name] = np.empty((cell_count, gene_count), np.float32)
            layers[name][:, start : start + _POOLED_GENE_COUNT] = values[:, : gene_count - start]
    return PooledVelocity(layers)


def index_durations(
    experiment: Experiment,
) -> tuple[Float[np.ndarray, " durations"], Int[np.ndarray, " cells"]]:
    """Return the distinct durations and each cell's index into them, or -1 if it is unlabeled."""
    durations = np.unique(experiment.duration[experiment.labeled])
    return durations, np.where(experiment.labeled, durations.searchsorted(experiment.duration), -1)


def _read_dense_counts(cells: Cells) -> list[list[np.ndarray]]:
    return [list(map(to_dense, counts)) for counts in (cells.new, cells.total)]


def shrink_to_slope(
    net_synthesis: Float[np.ndarray, "harvests genes"],
    slope: Float[np.ndarray, "harvests genes"],
    sample_noise: float,
) -> Float[np.ndarray, "harvests genes"]:
    """Shrink `net_synthesis`, which is alpha less decay, to the `slope` of expression.

    The fit reads noise between samples as brief changes of alpha, so the shrinkage increases with
    `sample_noise`.
    """
    return slope + (net_synthesis - slope) / (1 + (sample_noise / _HALF_WEIGHT_SAMPLE_NOISE) ** 2)


def shift_to_course(
    field_velocity: FieldVelocity,
    harvest_index: Int[np.ndarray, " cells"],
    size_factor: Float[np.ndarray, " cells"],
    course_velocity: Float[np.ndarray, "harvests genes"],
) -> TimeCourseVelocity:
    """Find the shifts that give each harvest the mean `course_velocity`."""
    harvest_size = np.bincount(harvest_index, size_factor).clip(1e-30)
    weights = (size_factor / harvest_size[harvest_index]).astype(np.float32)
    averaging = sparse.csc_array((weights, harvest_index, np.arange(len(weights) + 1)))
    field_mean = sum(
        averaging[:, rows] @ field_velocity.compute_layers(rows)["velocity"]
        for rows in split_rows(len(weights))
    )
    shift = (course_velocity - field_mean).astype(np.float32)
    return TimeCourseVelocity(field_velocity, harvest_index, shift)
