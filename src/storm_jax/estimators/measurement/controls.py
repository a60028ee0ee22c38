"""Background by gene from the unlabeled controls, and dropout from the total counts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import brentq
from scipy.special import softmax, xlog1py, xlogy

from storm_jax.data.strata import find_unique_columns
from storm_jax.estimators.measurement.counts import SampleCounts, select_deepest_genes
from storm_jax.estimators.uncertainty import PerGene

MAX_DROPOUT = 0.8

_BACKGROUND_GRID_SIZE = 64
_BACKGROUND_EM_STEPS = 40
_DROPOUT_GENE_COUNT = 2000
_MIN_DROPOUT_GENE_COUNT = 50
_MIN_MEAN_TOTAL = 20
_SLOPE_SD = 0.05
"""Of the slope of a sample's log totals on the labeled fraction, from library preparation alone."""


class GeneBackground(NamedTuple):
    mean: PerGene
    variance: PerGene


class DropoutEstimate(NamedTuple):
    value: float = 0.0
    error: float = np.inf


def estimate_gene_background(labeled: PerGene, total: PerGene) -> GeneBackground:
    """Each gene's posterior under a prior that all genes' control counts determine together.

    The prior is nonparametric: a variant that reads as a conversion gives a few genes many times
    the typical background, and a parametric prior would shrink those too far.
    """
    labeled = labeled.clip(0, total)
    pooled = labeled.sum() / total.sum()
    fraction = labeled / np.maximum(total, 1)
    grid = np.geomspace(pooled / 20, np.clip(fraction.max(), pooled, 0.95), _BACKGROUND_GRID_SIZE)
    log_likelihood = xlogy(labeled[:, None], grid) + xlog1py((total - labeled)[:, None], -grid)
    likelihood = softmax(log_likelihood, axis=1)
    prior = softmax(-np.abs(np.log(grid / pooled)))
    for _ in range(_BACKGROUND_EM_STEPS):
        prior *= (1 / (likelihood @ prior)) @ likelihood / len(likelihood)
    posterior = likelihood * prior / (likelihood @ prior)[:, None]
    mean = posterior @ grid
    variance = (posterior @ grid**2 - mean**2).clip(0)

    # A deep gene's likelihood is narrower than the grid, so its own fraction resolves the cell.
    cell_variance = (mean * np.log(grid[1] / grid[0])) ** 2 / 12
    weight = cell_variance * total / (cell_variance * total + mean * (1 - mean))
    return GeneBackground(
        mean + weight * (fraction - mean), variance + cell_variance * (1 - weight)
    )


def estimate_dropout(counts: SampleCounts) -> DropoutEstimate:
    """The fraction of labeled molecules whose loss explains why fast genes' totals fall.

    Within a population, restored totals must not depend on how much label a sample has. Each
    sample gives one slope across genes, so that noise in single genes cannot pass for dropout.
    """
    populations = [
        _TotalSlopes.from_counts(counts, samples)
        for samples in counts.list_populations(with_controls=True)
        if counts.count_windows(samples) > 1
    ]
    slopes = [population for population in populations if population is not None]
    if not slopes:
        return DropoutEstimate()

    def compute_score(dropout: float) -> float:
        return sum(population.compute_score(dropout) for population in slopes)

    bounds = (-1.0, MAX_DROPOUT)
    lower_score, upper_score = map(compute_score, bounds)
    if not lower_score < 0 < upper_score:
        return DropoutEstimate()
    dropout = brentq(compute_score, *bounds, xtol=1e-6)
    # The secant from 0 makes `value / error` the score test of no dropout.
    other = 0.0 if abs(dropout) > 1e-3 else 1e-2
    derivative = -compute_score(other) / (dropout - other)
    variance = sum(population.compute_score_variance(dropout) for population in slopes)
    return DropoutEstimate(dropout, np.sqrt(variance) / max(derivative, 1e-9))


class _TotalSlopes(NamedTuple):
    """The regression of one population's log totals on each gene's pooled labeled fraction."""

    log_total: Float[np.ndarray, "samples genes"]
    fraction: Float[np.ndarray, "samples genes"]
    projection: PerGene
    """Takes values by gene to their slope."""
    contrast: Float[np.ndarray, " samples"]
    """The centred slopes of the samples' labeled fractions."""
    window: Int[np.ndarray, " samples"]
    """The samples of one labeling window are usually handled together, and share their errors."""

    @classmethod
    def from_counts(
        cls, counts: SampleCounts, samples: Int[np.ndarray, " samples"]
    ) -> "_TotalSlopes | None":
        labeled, total = counts.labeled[samples], counts.total[samples]
        genes = select_deepest_genes(total.sum(axis=0), labeled.sum(axis=0), _DROPOUT_GENE_COUNT)
        genes = genes[total[:, genes].mean(axis=0) >= _MIN_MEAN_TOTAL]
        genes = genes[total[:, genes].all(axis=0)]
        if len(genes) < _MIN_DROPOUT_GENE_COUNT:
            return None
        fraction = (labeled[:, genes] / total[:, genes]).clip(0, 1)
        predictor = fraction[~counts.is_control[samples]].mean(axis=0)
        predictor -= predictor.mean()
        projection = predictor / max(predictor @ predictor, 1e-12)
        slopes = fraction @ projection
        _, window = find_unique_columns(np.stack([counts.pulse, counts.chase])[:, samples])
        return cls(np.log(total[:, genes]), fraction, projection, slopes - slopes.mean(), window)

    def compute_residuals(self, dropout: float) -> Float[np.ndarray, "samples genes"]:
        restored = self.log_total + np.log1p(self.fraction * dropout / (1 - dropout))
        restored -= restored.mean(axis=0)
        return restored - restored.mean(axis=1, keepdims=True)

    def compute_score(self, dropout: float) -> float:
        return self.contrast @ self.compute_residuals(dropout) @ self.projection

    def compute_score_variance(self, dropout: float) -> float:
        residuals = self.compute_residuals(dropout)
        by_gene = self.contrast @ residuals * self.projection
        slopes = np.bincount(self.window, residuals @ self.projection) / np.bincount(self.window)
        slope_variance = np.maximum(_SLOPE_SD**2, slopes @ slopes / max(len(slopes) - 2, 1))
        contrast = np.bincount(self.window, self.contrast)
        return by_gene @ by_gene + slope_variance * contrast @ contrast
