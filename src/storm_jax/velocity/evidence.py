"""Test from the labels where cells move, and which genes change their decay rate.

Noise in a gene's counts moves both a cell's position and its labeled fraction, which resembles
motion. So each half of the genes is tested on states that the other half defines. Within a state,
the direction of motion comes from one fold of the cells and the labels from the other.
"""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, special

from _storm_common.blocks import pad_axis
from _storm_common.compiling import jit_full_precision
from _storm_common.neighbors import find_nearest
from _storm_common.pca import compute_principal_components
from _storm_common.statistics import compute_q_values
from storm_jax.data.decay_screen import compare_old_and_new_variance
from storm_jax.velocity.field import States, cluster_cells, count_informative_components
from storm_jax.velocity.fitting import LabeledCells, pad_gene_count
from storm_jax.velocity.transport import PATTERN_COUNT, StateRates, Transport, fit_transport

ByFold: TypeAlias = Float[np.ndarray, "2 states genes"]
PerGene: TypeAlias = Float[np.ndarray, " genes"]

SIGNIFICANCE_LEVEL = 0.05
_STATE_COUNT = 24
_MIN_CELLS_PER_STATE = 50
_MIN_GENE_COUNT = 20
_AGREEMENT_GROUP_COUNT = 12
_COMPONENT_COUNT = 12
_MIN_BORDER_FRACTION = 0.15  # Of a state's cells whose second nearest state is an adjacent one.
_MAX_ADJACENT_DISTANCE = 4.0  # In root mean square distances of cells from their state.
_EFFICIENCY_ITERATIONS = 5
_SCREENED_GENE_WEIGHT = 0.02  # Initially, for a gene whose old RNA varies more than its new RNA.
_BASELINE_ERROR = 0.15  # Relative error of the difference between the fitted and pooled gamma.
_MAX_FISHER_STATISTIC = 30.0  # Limits how far a state's evidence spreads to its neighbours.

_fit_transport = jit_full_precision(fit_transport)


class Evidence(NamedTuple):
    motion_statistic: Float[np.ndarray, " cells"]
    """Fisher's combination of the two halves' p-values, and NaN for an unlabeled cell."""
    decay_q_value: PerGene
    ambient_fraction: float
    """Unlabeled ambient RNA, relative to the RNA of the cell."""
    converged: bool


class _Clustering(NamedTuple):
    state_index: Int[np.ndarray, " cells"]
    is_adjacent: Bool[np.ndarray, "states states"]


class _FoldSums(NamedTuple):
    """Sums over the cells of each fold and state."""

    excess: ByFold
    """New counts beyond the gene's pooled labeled fraction."""
    variance: ByFold
    exposure: ByFold
    """Converts `excess` to a rate at size factor 1."""
    nuisance: Float[np.ndarray, "2 states 3 genes"]
    total: ByFold
    size: Float[np.ndarray, "2 states 1"]
    pooled_gamma: PerGene
    duration: PerGene


def compute_evidence(
    cells: LabeledCells, fitted_gamma: PerGene, landmark_count: int, reference_count: int
) -> Evidence:
    """Run both tests on cells in random order, with genes in order of decreasing dispersion.

    The first `landmark_count` genes define the states. The first `reference_count` determine the
    motion and the family of tests, so that the remaining genes change no other gene's result.
    """
    is_labeled = _find_labeled_cells(cells)
    statistic, p_values = np.where(is_labeled, 0.0, np.nan), np.ones(len(fitted_gamma))
    if is_labeled.sum() < 2 * _MIN_CELLS_PER_STATE or landmark_count < _MIN_GENE_COUNT:
        return Evidence(statistic, p_values, 0.0, True)

    gene_index = np.arange(len(fitted_gamma))
    is_reference, ambient_fractions, converged = gene_index < reference_count, [], True
    for half in (0, 1):
        clustering = _cluster_states(cells, is_labeled, slice(1 - half, landmark_count, 2))
        genes = np.flatnonzero(gene_index * is_reference % 2 == half)
        sums = _sum_folds(cells, is_labeled, clustering.state_index, genes)
        dispersion = _estimate_dispersion(sums, is_reference[genes])
        rates = _convert_to_rates(
            sums, dispersion, clustering.is_adjacent, fitted_gamma[genes], is_reference[genes]
        )
        transport, has_converged = _run_transport(rates)
        converged &= has_converged

        is_occupied = rates.size_fraction > 0
        degrees = np.clip(is_occupied.sum() - 1, 1, PATTERN_COUNT)
        p_values[genes] = special.chdtrc(degrees, transport.decay_chi_square.clip(0))
        ambient_fractions += list(transport.coefficients[is_occupied, -1])
        weight = is_reference[genes] * transport.gene_weight
        state_p_values = _test_motion(sums, transport, weight, dispersion, clustering.is_adjacent)
        statistic[is_labeled] -= 2 * np.log(state_p_values[clustering.state_index])
    q_values = _adjust_p_values(p_values, is_reference)
    # Ambient RNA reaches all states. Motion can resemble it in some of them.
    lower_quartile, median = np.quantile(ambient_fractions, [0.25, 0.5])
    return Evidence(statistic, q_values, float(median if lower_quartile > 0 else 0), converged)


def compute_motion_q_values(
    statistic: Float[np.ndarray, " sample"],
    states: States,
    position: Float[np.ndarray, "cells dims"],
    sample: Int[np.ndarray, " sample"],
) -> Float[np.ndarray, " cells"]:
    """Smooth the `statistic` of the sampled cells over the field's states, and test every cell."""
    is_tested = np.isfinite(statistic)
    weights = states.compute_host_weights(position[sample[is_tested]])
    capped = statistic[is_tested].clip(max=_MAX_FISHER_STATISTIC)
    state_statistic = capped @ weights / (weights.sum(axis=0) + 1e-6)
    blocks = np.array_split(position, 1 + len(position) // len(sample))
    smoothed = [states.compute_host_weights(block) @ state_statistic for block in blocks]
    return compute_q_values(special.chdtrc(4, np.concatenate(smoothed)))


def compute_label_agreement(
    cells: LabeledCells,
    genes: Int[np.ndarray, " genes"],
    point_index: Int[np.ndarray, " cells"],
    slope: Float[np.ndarray, "points genes"],
) -> float:
    """Correlate the labels with the `slope` of expression at each cell's harvest or knot.

    A `point_index` of -1 excludes a cell. No fitted rate is used: the labels enter as the excess
    over each gene's pooled labeled fraction, and the slope is centred in the same way.
    """
    is_used = _find_labeled_cells(cells) & (point_index >= 0)
    point_index = point_index[is_used]
    group_index = point_index * min(len(slope), _AGREEMENT_GROUP_COUNT) // len(slope)
    sums = _sum_folds(cells, is_used, group_index, genes)
    point_size = np.zeros((_STATE_COUNT, len(slope)))
    np.add.at(point_size, (group_index, point_index), cells.size_factor[is_used])
    slope_sum, total = point_size @ slope, sums.total.sum(axis=0)
    slope_sum -= total * slope_sum.sum(axis=0) / total.sum(axis=0).clip(1)
    group_slope = slope_sum / point_size.sum(axis=1, keepdims=True).clip(1e-6)

    noise = np.sqrt(sums.variance.sum(axis=0))
    vectors = np.stack([sums.excess.sum(axis=0), sums.exposure.sum(axis=0) * group_slope], axis=1)
    nuisance = sums.nuisance.sum(axis=0)[:, :2] / noise[:, None]
    residuals = _remove_nuisance(vectors / noise[:, None], nuisance, nuisance)
    from_labels, from_slope = residuals[:, 0].ravel(), residuals[:, 1].ravel()
    norms = np.linalg.norm(from_labels) * np.linalg.norm(from_slope)
    return float(from_labels @ from_slope / max(norms, 1e-30))


def _find_labeled_cells(cells: LabeledCells) -> Bool[np.ndarray, " cells"]:
    return np.asarray((cells.durations[cells.level] > 0) & (cells.size_factor > 0))


def _cluster_states(
    cells: LabeledCells, is_labeled: Bool[np.ndarray, " all_cells"], genes: slice
) -> _Clustering:
    size = cells.size_factor[is_labeled, None]
    logs = np.log1p(cells.total[:, genes][is_labeled].clip(0) * (np.median(size) / size))
    position = compute_principal_components(logs, _COMPONENT_COUNT).project(logs)
    position = position[:, : count_informative_components(position)]
    centres = cluster_cells(position, min(_STATE_COUNT, len(position) // _MIN_CELLS_PER_STATE))
    nearest, distance = find_nearest(centres, position, 2)

    border_count = np.zeros((_STATE_COUNT, _STATE_COUNT))
    np.add.at(border_count, tuple(nearest.T), 1)
    is_adjacent = border_count > _MIN_BORDER_FRACTION * border_count.sum(axis=1, keepdims=True)
    centres = pad_axis(centres, _STATE_COUNT)
    max_distance = _MAX_ADJACENT_DISTANCE * np.sqrt(np.mean(distance[:, 0] ** 2))
    is_close = np.linalg.norm(centres[:, None] - centres, axis=-1) < max_distance
    return _Clustering(nearest[:, 0], is_adjacent & is_close & (border_count.T > 0))


def _sum_folds(
    cells: LabeledCells,
    is_labeled: Bool[np.ndarray, " all_cells"],
    state_index: Int[np.ndarray, " cells"],
    genes: Int[np.ndarray, " genes"],
) -> _FoldSums:
    rows = np.flatnonzero(is_labeled)
    levels, duration_index = np.unique(cells.level[rows], return_inverse=True)
    shape = (2, _STATE_COUNT, len(levels))
    stratum = np.ravel_multi_index((np.arange(len(rows)) % 2, state_index, duration_index), shape)
    entries = (np.ones(len(rows), np.float32), (stratum, rows))
    membership = sparse.csr_array(entries, shape=(int(np.prod(shape)), len(is_labeled)))
    new, total = (
        (membership @ counts)[:, genes].reshape(*shape, -1) for counts in (cells.new, cells.total)
    )
    size = (membership @ cells.size_factor).reshape(*shape, 1)
    hours = cells.durations[levels, None]

    labeled_fraction = _estimate_labeled_fraction(new, total, size)
    survival, resting_new = 1 - labeled_fraction, labeled_fraction * total
    mean_total = size * total.sum(axis=(0, 1, 2)) / size.sum()
    ambient_effect = resting_new - labeled_fraction * mean_total
    nuisance = [resting_new, total - resting_new, ambient_effect]
    duration_weight = size.sum(axis=(0, 1)) * survival * hours
    return _FoldSums(
        excess=(new - resting_new).sum(axis=2),
        variance=(labeled_fraction * survival * (total + 0.1 * mean_total)).sum(axis=2) + 0.3,
        exposure=size[..., 0] @ (survival * hours) + 1e-6,
        nuisance=np.stack([effect.sum(axis=2) for effect in nuisance], axis=2),
        total=total.sum(axis=2),
        size=size.sum(axis=2),
        pooled_gamma=np.average(-np.log(survival) / hours, axis=0, weights=duration_weight),
        duration=(duration_weight * hours).sum(axis=0) / duration_weight.sum(axis=0),
    )


def _estimate_labeled_fraction(
    new: Float[np.ndarray, "2 states durations genes"],
    total: Float[np.ndarray, "2 states durations genes"],
    size: Float[np.ndarray, "2 states durations 1"],
) -> Float[np.ndarray, "durations genes"]:
    """Fit new = efficiency[state] fraction[duration, gene] total by proportional fitting."""
    new, total, state_size = new.sum(axis=0), total.sum(axis=0), size.sum(axis=(0, 2, 3))
    efficiency = np.ones(len(new), new.dtype)
    for _ in range(_EFFICIENCY_ITERATIONS):
        fraction = (new.sum(axis=0) + 0.25) / (np.tensordot(efficiency, total, axes=1) + 0.5)
        fraction = fraction.clip(1e-4, 0.999)
        expected = (fraction * total).sum(axis=(1, 2))
        efficiency = (new.sum(axis=(1, 2)).clip(0) + 1) / (expected + 1)
        efficiency /= np.average(efficiency, weights=state_size)
    return fraction


def _estimate_dispersion(sums: _FoldSums, is_reference: Bool[np.ndarray, " genes"]) -> PerGene:
    """Estimate the variance relative to the binomial from the differences between the folds."""
    has_both_folds = (sums.size[..., 0] > 0).all(axis=0)
    rate, variance = sums.excess / sums.exposure, sums.variance / sums.exposure**2
    ratio = ((rate[0] - rate[1]) ** 2 / variance.sum(axis=0))[has_both_folds].mean(axis=0)
    return ratio.clip(max(np.median(ratio[is_reference]), 0.1))


def _convert_to_rates(
    sums: _FoldSums,
    dispersion: PerGene,
    is_adjacent: Bool[np.ndarray, "states states"],
    fitted_gamma: PerGene,
    is_reference: Bool[np.ndarray, " genes"],
) -> StateRates:
    exposure, size = sums.exposure.sum(axis=0), sums.size.sum(axis=0)
    level, size_fraction = sums.total.sum(axis=0) / size.clip(1e-6), size[:, 0] / size.sum()
    cell_variance = dispersion * (level + 0.1 * size_fraction @ level)
    new, old = (
        (sums.excess + sums.nuisance[:, :, 0]).sum(axis=0),
        (sums.nuisance[:, :, 1] - sums.excess).sum(axis=0),
    )
    is_decay_driven = compare_old_and_new_variance(new, old, size[:, 0])[1]
    return StateRates(
        excess=sums.excess.sum(axis=0) / exposure,
        variance=dispersion * sums.variance.sum(axis=0) / exposure**2,
        level=level,
        level_variance=cell_variance / size.clip(1e-6),
        nuisance=sums.nuisance.sum(axis=0) / exposure[:, None],
        size_fraction=size_fraction,
        is_adjacent=is_adjacent,
        pooled_gamma=sums.pooled_gamma,
        duration=sums.duration,
        fitted_gamma=fitted_gamma,
        initial_weight=np.where(is_decay_driven, _SCREENED_GENE_WEIGHT, 0.9),
        reference=is_reference.astype(float),
    )


def _run_transport(rates: StateRates) -> tuple[Transport, bool]:
    """Run `fit_transport` in float32, with the genes padded by copies that have no weight."""
    gene_count = len(rates.reference)
    padded_count = pad_gene_count(gene_count)
    arrays = {
        name: pad_axis(values.astype(np.float32), padded_count, axis=-1, mode="edge")
        for name, values in rates._asdict().items()
        if name not in ("size_fraction", "is_adjacent")
    }
    arrays["reference"][gene_count:] = 0
    padded = rates._replace(**arrays, size_fraction=rates.size_fraction.astype(np.float32))
    (coefficients, *by_gene), converged = jax.device_get(_fit_transport(padded))
    trimmed = (values[..., :gene_count] for values in by_gene)
    return Transport(coefficients, *trimmed), bool(converged)


def _test_motion(
    sums: _FoldSums,
    transport: Transport,
    gene_weight: PerGene,
    dispersion: PerGene,
    is_adjacent: Bool[np.ndarray, "states states"],
) -> Float[np.ndarray, " states"]:
    """Compute each state's p-value for cells that come from any state or go to an adjacent one.

    The motion must be significant with and without ambient RNA as an explanation, and against two
    baselines. The pooled labeled fraction needs no fitted rate. The fitted gamma prevents resting
    states from appearing to move because others do.
    """
    # Directions, weights and instruments come from the other fold: [::-1].
    size = sums.size.clip(1e-6)
    level, rate = _shrink_levels(sums)[::-1], sums.excess / sums.exposure
    nuisance = sums.nuisance / sums.exposure[:, :, None]
    precision = sums.exposure**2 / (dispersion * (sums.variance / size)[::-1] * size)
    weight = gene_weight * precision * (sums.size > 0).all(axis=0)
    baseline = transport.gamma_offset * transport.past_level

    z_scores = []
    for count in (2, 3):
        instruments = nuisance[::-1, :, :count]
        weighted = instruments * weight[:, :, None]
        # With the fold's own totals, a change of efficiency or background is removed exactly.
        predictors = nuisance[:, :, :count] if count == 2 else instruments
        differences = level[:, :, None] - level[:, None]
        directions = _remove_nuisance(differences, instruments, weighted)
        weighted_directions = directions * weight[:, :, None]
        unit_terms = (weighted_directions * directions[::-1]).sum(axis=0)
        squares = (weighted_directions * directions).sum(axis=0)
        for offset in (np.zeros_like(baseline), baseline):
            residual = _remove_nuisance((rate - offset)[:, :, None], predictors, weighted)
            terms = (weighted_directions * residual).sum(axis=0)
            offset_error = _BASELINE_ERROR * np.vecdot(weighted_directions, offset[:, None]).sum(0)
            variance = _estimate_score_variance(terms, unit_terms, squares, gene_weight)
            z_scores.append(terms.sum(axis=-1) / np.sqrt(variance + offset_error**2 + 1e-9))

    has_cells = (sums.size[..., 0] > 0).all(axis=0)
    by_model = np.reshape(z_scores, (2, 2, *is_adjacent.shape))  # Nuisances, then baselines.
    arriving, leaving = by_model.min(axis=0), -by_model.max(axis=0)
    z_score = (np.maximum(arriving, leaving * is_adjacent) * has_cells).max(axis=-1).min(axis=0)
    comparison_count = has_cells.sum() - 1 + is_adjacent.sum(axis=1)
    p_values = special.ndtr(-z_score.astype(float)) * np.maximum(comparison_count, 2)
    return p_values.clip(1e-100, 1)


def _shrink_levels(sums: _FoldSums) -> ByFold:
    """Compute each fold's levels, less their mean, and shrunk to 0 in genes that barely vary."""
    mean = sums.total.sum(axis=1, keepdims=True) / sums.size.sum(axis=1, keepdims=True)
    deviation = (sums.total - sums.size * mean) / sums.size.clip(1e-6)
    poisson_scatter = mean * np.count_nonzero(sums.size, axis=1, keepdims=True)
    scatter = (sums.size * deviation**2).sum(axis=1, keepdims=True)
    return deviation * (1 - poisson_scatter / (scatter + 1e-9)).clip(0)


def _remove_nuisance(
    vectors: Float[np.ndarray, "*states vectors genes"],
    predictors: Float[np.ndarray, "*states predictors genes"],
    weighted_instruments: Float[np.ndarray, "*states predictors genes"],
) -> Float[np.ndarray, "*states vectors genes"]:
    """Return the residuals of an instrumental-variable regression over genes."""
    gram = (weighted_instruments @ predictors.mT).astype(float)
    coefficients = np.linalg.pinv(gram, rcond=1e-6) @ (weighted_instruments @ vectors.mT)
    return vectors - coefficients.mT.astype(vectors.dtype) @ predictors


def _estimate_score_variance(
    terms: Float[np.ndarray, "states states genes"],
    unit_terms: Float[np.ndarray, "states states genes"],
    squares: Float[np.ndarray, "states states genes"],
    gene_weight: PerGene,
) -> Float[np.ndarray, "states states"]:
    """Take the scatter of the genes' `terms` about their fit, or counting noise if that is larger.

    `unit_terms` are the expected terms at unit speed. The scatter covers genes that deviate for
    reasons of their own, such as a different decay rate.
    """
    information = np.maximum(unit_terms.sum(axis=-1), squares.sum(axis=-1) / 2)
    speed = terms.sum(axis=-1) / (information + 1e-9)
    deviation = terms - speed[..., None] * unit_terms
    return np.maximum(np.vecdot(deviation, deviation), squares @ gene_weight)


def _adjust_p_values(p_values: PerGene, is_reference: Bool[np.ndarray, " genes"]) -> PerGene:
    """Compute q-values within the reference genes, and interpolate them for the other genes."""
    reference = np.sort(p_values[is_reference])
    return np.maximum(
        p_values, np.interp(p_values, reference, compute_q_values(reference), right=1)
    )
