"""Fit the measurement model: dropout, background, shared parameters, then each gene's effects."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from storm_jax.data.experiment import Experiment, Layout, PerCell
from storm_jax.data.labeling import LabelingRequest
from storm_jax.data.strata import find_unique_columns
from storm_jax.estimators.measurement.bound import Fractions, LossPrior, bound_efficiency
from storm_jax.estimators.measurement.controls import (
    DropoutEstimate,
    estimate_dropout,
    estimate_gene_background,
)
from storm_jax.estimators.measurement.counts import (
    SampleCounts,
    count_by_sample,
    select_deepest_genes,
    sum_raw_counts,
)
from storm_jax.estimators.measurement.likelihood import BACKGROUND, EFFICIENCY, LOG_GAMMA
from storm_jax.estimators.measurement.model import (
    GeneEffects,
    MeasurementModel,
    SharedParameters,
    repeat_estimate,
)
from storm_jax.estimators.measurement.population import GENE_COUNT, Population
from storm_jax.estimators.measurement.shared import (
    BOUNDED_COMMON_COUNT,
    Problem,
    SharedFit,
    Terms,
    draw_standard_normal,
    fit_shared_parameters,
)

MIN_GENE_COUNT = 20
"""Of the genes with `_MIN_TOTAL` counts that a population needs to inform the model."""

_MIN_TOTAL = 60
_MIN_DROPOUT_Z_SCORE = 3.5
"""High, because a toxic label changes the totals in a similar way."""
_DROPOUT_PRIOR_SD = 0.15
_BULK_NOISE_SD = 0.05
"""Where no replicates measure it. Rates from one sample of cells are about that sample alone."""
_MIN_GENE_EFFICIENCY_SD = 0.03
_MAX_GENE_POPULATION_COUNT = 4
_LOG_GAMMA_VARIANCE = 0.9**2
_LATENT_STEP_COUNT = 8


def fit_measurement_model(
    experiment: Experiment, group: Int[np.ndarray, " cells"], request: LabelingRequest
) -> MeasurementModel:
    """From all genes of the matrix, so that it does not depend on which of them are fitted.

    Each `group` has its own decay rates at each harvest. Group -1 is left out.
    """
    raw_counts = count_by_sample(experiment, group, request)
    dropout = estimate_dropout(raw_counts) if request.dropout is None else DropoutEstimate()
    is_significant = dropout.value > _MIN_DROPOUT_Z_SCORE * dropout.error
    applied_dropout = dropout.value if is_significant else request.dropout or 0.0
    counts = raw_counts.restore_dropout(applied_dropout)
    genes = _fit_gene_background(counts, request)

    loss = np.zeros(len(counts.pulse))
    estimate = SharedParameters(loss, request.lag, request.washout_delay or 0, 0, applied_dropout)
    size_ratio = np.ones_like(loss)
    if applied_dropout and request.has_relative_sizes:
        size_ratio = counts.total.sum(axis=1) / raw_counts.total.sum(axis=1)
        size_ratio /= np.median(size_ratio)
    model = MeasurementModel(
        counts, estimate, repeat_estimate(estimate), genes, size_ratio, is_bulk=request.is_bulk
    )
    if experiment.layout.total:
        counts = counts._replace(background=counts.background + genes.background)
        problem = _build_problem(experiment, counts, genes, request, dropout, applied_dropout)
        model = _add_shared_fit(model, counts, problem, request)
    return _add_stated_errors(model, request)


def _fit_gene_background(counts: SampleCounts, request: LabelingRequest) -> GeneEffects:
    genes = GeneEffects.build_null(counts.total.shape[1])
    labeled, total = (x[counts.is_control].sum(axis=0) for x in (counts.labeled, counts.total))
    if not (
        request.estimates_background
        and request.by_gene
        and counts.background[counts.is_control].any()
    ):
        return genes
    # Conversion counts state a background that follows each gene's thymines.
    stated = counts.background[counts.is_control].mean(axis=0)
    factor = stated / stated.mean()
    mean, variance = estimate_gene_background(labeled, total * factor)
    return genes._replace(
        background=mean * factor - stated, background_variance=variance * factor**2
    )


def _build_problem(
    experiment: Experiment,
    counts: SampleCounts,
    genes: GeneEffects,
    request: LabelingRequest,
    dropout: DropoutEstimate,
    applied_dropout: float,
) -> Problem:
    candidates = (
        _build_population(counts, samples, genes)
        for samples in counts.list_populations()
        if len(samples) > 1
    )
    populations = [population for population in candidates if population is not None]
    has_windows = any(population.has_several_windows for population in populations)
    is_labeled = ~counts.is_control
    pulse, chase = counts.pulse[is_labeled], counts.chase[is_labeled]
    terms = _list_free_terms(counts, request, has_windows)
    forced = Terms(efficiency=request.forced[0], lag=request.forced[1] and terms.lag)
    loss_prior, initial_loss = _build_loss_prior(experiment, counts, request, terms)
    depth = ((counts.total.sum(axis=1) + 1) * _select_longest_pulse(counts))[is_labeled]
    composition_error, heterogeneity = _measure_heterogeneity(counts, *request.cell_counts)
    shrinkage = 1 / (1 + (dropout.error / _DROPOUT_PRIOR_SD) ** 2)
    dropout_mean = 0.0 if applied_dropout else shrinkage * dropout.value
    return Problem(
        populations=populations,
        window=find_unique_columns(np.stack([counts.population[is_labeled], pulse, chase]))[1],
        terms=terms,
        forced=forced if has_windows else Terms(),
        stated=np.array([request.lag, request.washout_delay or 0, 0, 0], float),
        max_lag=(0.98 if has_windows else 0.8) * pulse.min(),
        max_washout_delay=chase.max() / 2,
        loss_prior=loss_prior,
        loss_weights=depth / depth.sum(),
        dropout_prior=(dropout_mean, _DROPOUT_PRIOR_SD * np.sqrt(1 - shrinkage)),
        applied_dropout=applied_dropout,
        initial_loss=initial_loss,
        noise_prior_sd=_BULK_NOISE_SD * request.is_bulk,
        composition_error=composition_error,
        heterogeneity=heterogeneity,
    )


def _list_free_terms(counts: SampleCounts, request: LabelingRequest, has_windows: bool) -> Terms:
    pulse = counts.pulse[~counts.is_control]
    lacks_background = request.estimates_background and not counts.is_control.any()
    return Terms(
        efficiency=request.allowed[0],
        samples=request.allowed[0] and len(pulse) > 1,
        lag=request.allowed[1] and bool(np.isfinite(pulse).any()),
        washout_delay=request.washout_delay is None and bool(counts.chase.any()),
        background=lacks_background and request.by_gene and has_windows,
        dropout=request.dropout is None and has_windows,
    )


def _build_loss_prior(
    experiment: Experiment, counts: SampleCounts, request: LabelingRequest, terms: Terms
) -> tuple[LossPrior, float]:
    """The prior, and the loss from which the search starts."""
    if not terms.efficiency:
        return LossPrior(), 0.0
    longest = _pool_longest_pulse(counts, counts.labeled, counts.total)
    if counts.chase.any():  # Nearly all genes saturate in its pulse, so the likelihood is enough.
        highest = np.quantile(longest.fraction[longest.total >= np.median(longest.total)], 0.9)
        return LossPrior(), -np.log(highest.clip(0.02, 1))
    unspliced = _pool_unspliced(experiment, counts, request.unspliced_layers)
    lag = None if terms.lag else request.lag
    prior = bound_efficiency(longest, unspliced, counts.pulse.max(), lag)
    return prior, prior.mean


def _measure_heterogeneity(
    counts: SampleCounts, labeled: PerCell, total: PerCell
) -> tuple[Float[np.ndarray, " labeled_samples"], float]:
    """The `composition_error` and the `heterogeneity` of a `Problem`.

    A sample that drew more active cells has more label in all genes, at the same efficiency.
    """
    cells = counts.sample_index >= 0
    index, labeled, total = counts.sample_index[cells], labeled[cells], total[cells]
    sample_labeled = np.bincount(index, labeled).clip(1)
    residual = labeled - (sample_labeled / np.bincount(index, total).clip(1))[index] * total
    variance = np.bincount(index, residual**2) / sample_labeled**2
    excess = ((variance - 1 / sample_labeled) * np.bincount(index))[~counts.is_control]
    return np.sqrt(variance[~counts.is_control]), float(np.sqrt(np.median(excess).clip(0)))


def _build_population(
    counts: SampleCounts, samples: Int[np.ndarray, " samples"], genes: GeneEffects
) -> Population | None:
    """With its deepest genes, or None if it has too few."""
    labeled, total = (x[samples].sum(axis=0) for x in (counts.labeled, counts.total))
    deepest = select_deepest_genes(total * (total >= _MIN_TOTAL), labeled, GENE_COUNT)
    if len(deepest) < MIN_GENE_COUNT:
        return None
    return Population.from_counts(counts, samples, deepest, genes.background_variance)


def _select_longest_pulse(counts: SampleCounts) -> Bool[np.ndarray, " samples"]:
    """The samples of the longest pulse, and among them those of the shortest chase."""
    samples = counts.pulse == counts.pulse.max()
    return samples & (counts.chase == counts.chase[samples].min())


def _pool_longest_pulse(counts: SampleCounts, labeled: np.ndarray, total: np.ndarray) -> Fractions:
    samples = _select_longest_pulse(counts)
    background = counts.background[samples].mean(axis=0)
    labeled, total = labeled[samples].sum(axis=0), total[samples].sum(axis=0)
    return Fractions((labeled / total.clip(1e-9) - background) / (1 - background), total)


def _pool_unspliced(
    experiment: Experiment, counts: SampleCounts, layers: tuple[str, ...]
) -> Fractions | None:
    if not layers:
        return None
    unspliced = replace(experiment, layout=Layout((layers[:1],), (layers,)), calibration=None)
    return _pool_longest_pulse(counts, *sum_raw_counts(unspliced, counts.sample_index))


def _add_shared_fit(
    model: MeasurementModel, counts: SampleCounts, problem: Problem, request: LabelingRequest
) -> MeasurementModel:
    shared = fit_shared_parameters(problem)
    has_windows = problem.has_several_windows
    is_imperfect = shared.selected.efficiency or counts.gain.mean() < 0.99
    gene_sd = np.sqrt(shared.variances.efficiency) * (is_imperfect and request.by_gene)
    gene_sd *= gene_sd >= _MIN_GENE_EFFICIENCY_SD
    dropout = model.estimate.dropout
    return replace(
        model,
        estimate=_unflatten(shared.point[: problem.bounded_count], counts, dropout),
        draws=_unflatten(shared.draws, counts, dropout),
        genes=_fit_gene_effects(counts, model.genes, shared) if gene_sd else model.genes,
        selected=shared.selected._replace(dropout=request.dropout is None and dropout > 0),
        tested=problem.terms if has_windows else Terms(samples=bool(problem.populations)),
        is_bounded=problem.loss_prior.mean > 0 and not has_windows,
        sample_noise=np.sqrt(shared.variances.noise),
        gene_efficiency_sd=gene_sd,
        converged=shared.converged,
    )


def _unflatten(
    values: Float[np.ndarray, "*draws bounded"], counts: SampleCounts, dropout: float
) -> SharedParameters:
    labeled_loss = values[..., :-BOUNDED_COMMON_COUNT]
    loss = np.repeat(labeled_loss.mean(axis=-1, keepdims=True), len(counts.pulse), axis=-1)
    loss[..., ~counts.is_control] = labeled_loss
    lag, washout_delay, background, more_dropout = values[..., -BOUNDED_COMMON_COUNT:].T
    return SharedParameters(loss, lag, washout_delay, background, dropout + more_dropout)


def _fit_gene_effects(counts: SampleCounts, genes: GeneEffects, shared: SharedFit) -> GeneEffects:
    """Every gene's posterior, averaged over the largest populations by its counts in each."""
    sample_count, gene_count = counts.total.shape
    weight = np.zeros(gene_count)
    means, variances = np.zeros((2, 2, gene_count))
    slope = np.zeros((gene_count, sample_count + BOUNDED_COMMON_COUNT))
    for samples in counts.list_populations()[:_MAX_GENE_POPULATION_COUNT]:
        if (deepest := _build_population(counts, samples, genes)) is None:
            continue
        log_gamma = _solve_latents(deepest, shared)[0][deepest.genes.total.any(axis=1), LOG_GAMMA]
        parameters = np.append(samples, sample_count + np.arange(BOUNDED_COMMON_COUNT))
        for chunk in np.split(np.arange(gene_count), range(GENE_COUNT, gene_count, GENE_COUNT)):
            population = Population.from_counts(counts, samples, chunk, genes.background_variance)
            population = population.replace_gamma_prior(np.median(log_gamma), _LOG_GAMMA_VARIANCE)
            mean, variance, derivative = (
                x[: len(chunk)] for x in _solve_latents(population, shared)
            )
            depth = counts.total[np.ix_(samples, chunk)].sum(axis=0) + 1
            weight[chunk] += depth
            means[:, chunk] += depth * mean[:, [BACKGROUND, EFFICIENCY]].T
            variances[:, chunk] += depth * variance[:, [BACKGROUND, EFFICIENCY]].T
            slope[np.ix_(chunk, parameters)] += depth[:, None] * derivative[:, : len(parameters)]
    if not weight.any():
        return genes
    (background, log_efficiency), (background_variance, variance) = (
        means / weight,
        variances / weight,
    )
    if genes.background.any():
        background = (genes.background + background).clip(-counts.background.mean())
    else:
        background = genes.background
    return GeneEffects(
        background, background_variance, log_efficiency, variance, slope / weight[:, None]
    )


def _solve_latents(population: Population, shared: SharedFit) -> tuple[np.ndarray, ...]:
    _, expansion = population.expand(shared.point, shared.variances, _LATENT_STEP_COUNT)
    return expansion.latents, expansion.latent_variance, expansion.efficiency_slope


def _add_stated_errors(model: MeasurementModel, request: LabelingRequest) -> MeasurementModel:
    """The errors of rates from conversion counts, which are independent between samples."""
    if not (request.efficiency_error.any() or request.background_error.any()):
        return model
    index = model.counts.sample_index
    efficiency_error, background_error = (
        np.bincount(index + 1, np.broadcast_to(error, index.shape))[1:] / np.bincount(index + 1)[1:]
        for error in (request.efficiency_error, request.background_error)
    )
    normal = draw_standard_normal(len(efficiency_error) + 1, seed=1)
    relative_background = np.expm1(normal[:, -1] * (model.sample_weights @ background_error))
    draws = model.draws._replace(
        loss=model.draws.loss + normal[:, :-1] * efficiency_error,
        background=model.draws.background + relative_background * model.counts.background.mean(),
    )
    return replace(model, draws=draws)
