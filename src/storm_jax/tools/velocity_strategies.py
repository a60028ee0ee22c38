"""The velocity strategy of each estimator: from a stored fit to a source of layers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import anndata as ad
import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.annotations import get_obs_column
from _storm_common.errors import InputError, require_choice, require_integer
from _storm_common.forests import find_node_roots
from storm_jax.data.experiment import Experiment
from storm_jax.estimators.core.base import VelocityStrategy
from storm_jax.models import Baseline, Splicing
from storm_jax.tools.hours import get_fitted_curve
from storm_jax.tools.record import (
    FitRecord,
    TrajectoryRecord,
    read_fit,
)
from storm_jax.velocity import evidence, pooled, strategies
from storm_jax.velocity.field import Field, States
from storm_jax.velocity.fitting import GeneRoles, LabeledCells

_MIN_HARVEST_FRACTION = 0.8  # Of the cells that a harvest had in the fit.
_MIN_LABEL_AGREEMENT = -0.2  # Below this, labels that show motion contradict the harvest times.
_MIN_CHANGED_FRACTION = 0.02  # Of the genes, for a time course that shows any change.


class PoolingOptions(NamedTuple):
    """The options of `velocity` that belong to the paper's formula."""

    kind: str = "total"
    cell_specific: bool = True
    n_neighbors: int | None = None
    within_duration: bool = False
    neighbors_key: str | None = None

    def resolve_method(self, method: str) -> str:
        require_choice("method", method, ("auto", "field", "pooled"))
        defaults = self._field_defaults
        specified = [name for name, value in self._asdict().items() if value != defaults[name]]
        if method == "field" and specified:
            raise InputError(f"Expected method='pooled' with {specified[0]}=; got method='field'.")
        return "pooled" if specified or method == "pooled" else "field"

    def get_pool_size(self, cell_count: int) -> int:
        if self.n_neighbors is None:
            return pooled.get_default_pool_size(cell_count)
        require_integer("n_neighbors", self.n_neighbors)
        return min(int(self.n_neighbors), cell_count)


class Geometry(NamedTuple):
    """The coordinates and the neighbour graph of a velocity object."""

    obsm: dict[str, Any]
    obsp: dict[str, sparse.csr_matrix]
    graph_settings: dict[str, Any]
    """What scanpy stores in `uns["neighbors"]`."""
    position: Float[np.ndarray, "cells dims"]
    informative_count: int | None
    """The number of leading coordinates that exceed noise, or None for all."""


class GeneSets(NamedTuple):
    """Columns of the AnnData, by decreasing dispersion, so that their order changes no result."""

    landmarks: Int[np.ndarray, " landmarks"]
    """The most variable genes, fitted or not, which define the states."""
    selected: Int[np.ndarray, " selected"]
    """The most variable selected genes, which determine the field whichever are requested."""
    requested: Int[np.ndarray, " requested"]

    def list_tested(self) -> tuple[Int[np.ndarray, " tested"], int]:
        """Return the union of the sets, and the count of leading genes that ignore `genes=`."""
        reference = pd.unique(np.concatenate([self.landmarks, self.selected]))
        return pd.unique(np.concatenate([reference, self.requested])), len(reference)


@dataclass(frozen=True)
class VelocityInputs:
    """What every velocity strategy reads."""

    adata: ad.AnnData
    key: str
    record: FitRecord
    rates: pd.DataFrame
    experiment: Experiment
    pooling: PoolingOptions
    geometry: Geometry
    states: States
    sample: Int[np.ndarray, " sample"]
    sample_cells: LabeledCells
    """The counts of the sampled cells in the tested genes."""
    gene_sets: GeneSets
    genes: Int[np.ndarray, " genes"]
    """The sorted columns of `adata` that get a velocity."""
    motion_q_value: Float[np.ndarray, " cells"]
    decay_q_value: Float[np.ndarray, " all_genes"]
    ambient_fraction: float

    @property
    def has_varying_decay(self) -> Bool[np.ndarray, " all_genes"]:
        return self.decay_q_value < evidence.SIGNIFICANCE_LEVEL


class VelocityResult(NamedTuple):
    """What a strategy returns."""

    layers: strategies.LayerSource
    field: Field | None = None
    """Set if the layers are this field's values."""
    direction_source: str = "labels"
    uses_source: Bool[np.ndarray, " cells"] | bool = False
    """The cells whose direction comes from a `direction_source` other than the labels."""
    label_agreement: float = np.nan


def run_velocity_strategy(inputs: VelocityInputs, method: str) -> VelocityResult:
    run_strategy = _STRATEGIES[inputs.record.estimator.velocity_strategy or VelocityStrategy.FIELD]
    return _run_pooled_strategy(inputs) if method == "pooled" else run_strategy(inputs)


def restore_stated_durations(
    cells: LabeledCells, adata: ad.AnnData, key: str, sample: Int[np.ndarray, " sample"]
) -> LabeledCells:
    """Undo the uptake by harvest, which a time course estimates from the harvest times."""
    stated = get_obs_column(adata, f"{key}_duration", "duration").to_numpy(np.float32)[sample]
    hours = np.where(cells.durations[cells.level] > 0, stated - read_fit(adata, key).lag, 0)
    durations, duration_index = np.unique(hours, return_inverse=True)
    return cells._replace(durations=durations, level=duration_index)


def _build_kinetic_model(inputs: VelocityInputs, genes: np.ndarray) -> Baseline | Splicing:
    """Build the model of `genes`. Under switching, alpha is the mean over being on and off."""
    rates = inputs.rates.iloc[genes]
    rates = rates.assign(alpha=(rates["alpha"] * (1 - rates.get("p_off", 0))).clip(1e-12))
    kinetics = Splicing if inputs.record.has_splicing else Baseline
    names = ("alpha", *kinetics.rate_names)
    return jax.device_get(kinetics(*(rates[name].to_numpy(np.float32) for name in names)))


def _build_pooled_velocity(inputs: VelocityInputs) -> strategies.PooledVelocity:
    options, geometry = inputs.pooling, inputs.geometry
    duration_index = strategies.index_durations(inputs.experiment)[1]
    rule: pooled.NeighborRule = pooled.GraphNeighborRule(geometry.obsp["distances"])
    if options.neighbors_key is None:
        pool_size = options.get_pool_size(len(duration_index))
        rule = pooled.NearestNeighborRule(geometry.position, pool_size)

    estimates_beta = inputs.record.has_splicing and options.cell_specific
    neighborhoods = same_duration = pooled.pool_across_durations(rule, duration_index)
    if options.within_duration or estimates_beta:
        same_duration = pooled.pool_within_durations(rule, duration_index, neighborhoods)
    if options.within_duration:
        neighborhoods = same_duration
    elif options.n_neighbors is None and options.neighbors_key is None:
        neighborhoods = neighborhoods.add_second_pass()
    return strategies.compute_pooled_velocity(
        inputs.experiment.select_genes(inputs.genes),
        _build_kinetic_model(inputs, inputs.genes),
        (neighborhoods.build_pool(), same_duration.build_pool() if estimates_beta else None),
        own_alpha=bool(options.cell_specific),
        spliced=options.kind == "spliced",
    )


def _build_field_velocity(inputs: VelocityInputs) -> strategies.FieldVelocity:
    tested, _ = inputs.gene_sets.list_tested()
    is_fitted = np.isin(tested, np.union1d(inputs.genes, inputs.gene_sets.selected))
    fitted_genes, sample_cells = tested[is_fitted], inputs.sample_cells
    if not is_fitted.all():
        new, total = (np.compress(is_fitted, counts, axis=1) for counts in sample_cells[:2])
        sample_cells = sample_cells._replace(new=new, total=total)
    is_varying = inputs.has_varying_decay[fitted_genes]
    is_reference = np.isin(fitted_genes, inputs.gene_sets.selected) & ~is_varying
    field = strategies.fit_field_in_blocks(
        inputs.experiment.select_genes(fitted_genes),
        _build_kinetic_model(inputs, fitted_genes),
        inputs.states,
        inputs.geometry.position,
        inputs.sample,
        sample_cells,
        GeneRoles(is_reference.astype(np.float32), is_varying.astype(np.float32)),
        inputs.ambient_fraction,
    )
    gamma = inputs.rates["gamma"].to_numpy(np.float32)[inputs.genes]
    return strategies.FieldVelocity(
        strategies.select_field_genes(field, pd.Index(fitted_genes).get_indexer(inputs.genes)),
        inputs.geometry.position,
        gamma,
        inputs.has_varying_decay[inputs.genes],
        strategies.compute_mean_duration(sample_cells, gamma),
        _build_pooled_velocity(inputs) if inputs.record.has_splicing else None,
    )


def _run_pooled_strategy(inputs: VelocityInputs) -> VelocityResult:
    return VelocityResult(_build_pooled_velocity(inputs))


def _run_field_strategy(inputs: VelocityInputs) -> VelocityResult:
    layers = _build_field_velocity(inputs)
    return VelocityResult(layers, None if inputs.record.has_splicing else layers.field)


def _run_time_course_strategy(inputs: VelocityInputs) -> VelocityResult:
    """Shift the field to the time course, unless the harvests show no change of transcription."""
    course, experiment = inputs.record.time_course, inputs.experiment
    assert course is not None
    times, harvest_index, cell_counts = np.unique(
        experiment.time, return_inverse=True, return_counts=True
    )
    fitted_counts = np.interp(times, course.harvests, course.n_cells)
    if (fraction := cell_counts / fitted_counts.clip(1)).min() < _MIN_HARVEST_FRACTION:
        index = fraction.argmin()
        raise InputError(
            f"Harvest {times[index]:g} h has {cell_counts[index]} of {fitted_counts[index]:.0f} "
            f"fitted cells; {_MIN_HARVEST_FRACTION:.0%} are required, since the time course gives "
            "each harvest's mean velocity. Take the subset of the velocity object, or fit again."
        )

    has_changed = inputs.rates["departed"].to_numpy(bool)[inputs.gene_sets.selected]
    if has_changed.mean() < _MIN_CHANGED_FRACTION:
        return _run_field_strategy(inputs)

    expression, alpha, decaying = (
        _interpolate_rows(course.harvests, course.knots, _read_curve(inputs, name))
        for name in ("expression", "transcription", "decaying")
    )
    slope = np.gradient(expression, course.harvests, axis=0) * (course.harvests > 0)[:, None]
    decay_rate = inputs.rates["gamma_s" if inputs.record.has_splicing else "gamma"]
    net_synthesis = alpha - decay_rate.to_numpy(float)[inputs.genes] * decaying
    net_synthesis = np.where(inputs.has_varying_decay[inputs.genes], slope, net_synthesis)
    course_velocity = strategies.shrink_to_slope(net_synthesis, slope, course.sample_noise)
    field_velocity = _build_field_velocity(inputs)
    layers = strategies.shift_to_course(
        field_velocity,
        harvest_index,
        experiment.size_factor,
        _interpolate_rows(times, course.harvests, course_velocity),
    )
    agreement = _measure_agreement(
        inputs, harvest_index, _interpolate_rows(times, course.harvests, slope)
    )
    shows_motion = np.any(inputs.motion_q_value < evidence.SIGNIFICANCE_LEVEL)
    if shows_motion and agreement < _MIN_LABEL_AGREEMENT:
        raise InputError(
            "Expected cells to move from early to late harvests; their labels show the opposite "
            f"direction (correlation {agreement:.2f}). Check that time= increases with the time "
            "since the stimulus, or fit without time=."
        )
    return VelocityResult(layers, None, "harvest times", experiment.time > 0, agreement)


def _run_trajectory_strategy(inputs: VelocityInputs) -> VelocityResult:
    """Use the fitted curves on the trees that move. Elsewhere their hours are placeholders."""
    trajectory, weights_key = inputs.record.trajectory, f"{inputs.key}_knots"
    assert trajectory is not None
    if weights_key not in inputs.adata.obsm:
        raise InputError(f"Expected the fit's obsm[{weights_key!r}]. Run storm.tl.fit again.")
    knot_weights = np.asarray(inputs.adata.obsm[weights_key], np.float32)
    uses_order = _find_cells_on_moving_trees(trajectory, knot_weights, inputs.motion_q_value)
    if not uses_order.any():
        return _run_field_strategy(inputs)

    alpha, expression = (
        _read_curve(inputs, name).astype(np.float32) for name in ("transcription", "expression")
    )
    field_velocity = _build_field_velocity(inputs)
    knot_weights = knot_weights * uses_order[:, None]
    layers = strategies.TrajectoryVelocity(field_velocity, knot_weights, alpha, expression)
    parent, hours = trajectory.knots["parent"], trajectory.knots["hours"]
    gap = np.where(parent >= 0, hours - hours[parent], np.inf)
    slope = (expression - expression[parent]) / gap[:, None]
    agreement = _measure_agreement(
        inputs, np.where(uses_order, knot_weights.argmax(axis=1), -1), slope
    )
    return VelocityResult(layers, None, "order", uses_order, agreement)


def _measure_agreement(
    inputs: VelocityInputs,
    point_index: Int[np.ndarray, " cells"],
    slope: Float[np.ndarray, "points genes"],
) -> float:
    cells = restore_stated_durations(inputs.sample_cells, inputs.adata, inputs.key, inputs.sample)
    columns = pd.Index(inputs.gene_sets.list_tested()[0]).get_indexer(inputs.genes)
    return evidence.compute_label_agreement(cells, columns, point_index[inputs.sample], slope)


def _find_cells_on_moving_trees(
    trajectory: TrajectoryRecord,
    knot_weights: Float[np.ndarray, "cells knots"],
    motion_q_value: Float[np.ndarray, " cells"],
) -> Bool[np.ndarray, " cells"]:
    """A tree moves if one of its paths has measured hours, or if enough of its cells move."""
    path_root = find_node_roots(np.asarray(trajectory.paths["parent"]))
    cell_root = path_root[trajectory.knots["path"][knot_weights.argmax(axis=1)]]
    is_placed, level = knot_weights.any(axis=1), evidence.SIGNIFICANCE_LEVEL
    moving_fraction = (
        pd.Series(motion_q_value < level)[is_placed].groupby(cell_root[is_placed]).mean()
    )
    measured_roots = path_root[np.isfinite(trajectory.paths["hours_high"])]
    moving_roots = np.union1d(moving_fraction.index[moving_fraction > level], measured_roots)
    return is_placed & np.isin(cell_root, moving_roots)


_STRATEGIES = {
    VelocityStrategy.FIELD: _run_field_strategy,
    VelocityStrategy.TIME_COURSE: _run_time_course_strategy,
    VelocityStrategy.TRAJECTORY: _run_trajectory_strategy,
}


def _read_curve(inputs: VelocityInputs, name: str) -> Float[np.ndarray, "knots genes"]:
    return get_fitted_curve(inputs.adata, inputs.key, name)[inputs.genes].T


def _interpolate_rows(
    times: Float[np.ndarray, " times"],
    grid: Float[np.ndarray, " grid"],
    values: Float[np.ndarray, "grid genes"],
) -> Float[np.ndarray, "times genes"]:
    weights = [np.interp(times, grid, indicator) for indicator in np.eye(len(grid))]
    return np.transpose(weights) @ values
