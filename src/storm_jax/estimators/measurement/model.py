"""The fitted measurement model, and its application to an experiment.

A read of gene g in sample s is labeled with probability

    background[g] + (1 - background[g]) * efficiency[g] * efficiency[s] * new_fraction

where `new_fraction` is the fraction of the RNA that was made between the end of the lag and the
end of the washout delay. A labeled molecule is then lost with probability `dropout`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from storm_jax.data.experiment import Experiment, GeneFactors
from storm_jax.data.strata import Labeling
from storm_jax.estimators.measurement.bound import DRAW_COUNT
from storm_jax.estimators.measurement.counts import SampleCounts, restore_fraction
from storm_jax.estimators.measurement.shared import Terms, draw_standard_normal

_NO_TERMS = Terms()


class SharedParameters(NamedTuple):
    """What all genes share, in addition to what was stated."""

    loss: Float[Any, "*draws samples"]
    """Minus the log of each sample's efficiency. Controls have the mean of the others."""
    lag: Float[Any, " *draws"]
    washout_delay: Float[Any, " *draws"]
    background: Float[Any, " *draws"]
    dropout: Float[Any, " *draws"]


class GeneEffects(NamedTuple):
    """Each gene's posterior, as a deviation from the stated values, over all columns."""

    background: Float[np.ndarray, " all_genes"]
    background_variance: Float[np.ndarray, " all_genes"]
    log_efficiency: Float[np.ndarray, " all_genes"]
    efficiency_variance: Float[np.ndarray, " all_genes"]
    efficiency_slope: Float[np.ndarray, "all_genes bounded"] | None = None
    """The derivatives of `log_efficiency` in the flattened `SharedParameters`."""

    @classmethod
    def build_null(cls, gene_count: int) -> "GeneEffects":
        return cls(*np.zeros((4, gene_count)))


@dataclass(frozen=True)
class MeasurementModel:
    counts: SampleCounts
    estimate: SharedParameters
    draws: SharedParameters
    """From the posterior, with a first axis of `DRAW_COUNT`."""
    genes: GeneEffects
    size_ratio: Float[np.ndarray, " samples"]
    """The factor by which dropout had reduced each sample's size factors."""
    selected: Terms = _NO_TERMS
    """The terms whose estimate differs from the stated value."""
    tested: Terms = _NO_TERMS
    """The terms that the design measures."""
    is_bounded: bool = False
    """Whether the efficiency comes from the highest labeled fractions alone."""
    is_bulk: bool = False
    sample_noise: float = 0.0
    """The standard deviation of the logit of a gene's labeled fraction between samples."""
    gene_efficiency_sd: float = 0.0
    converged: bool = True

    @property
    def sample_weights(self) -> Float[np.ndarray, " samples"]:
        """Each labeled sample's fraction of the counts."""
        depth = (self.counts.total.sum(axis=1) + 1) * ~self.counts.is_control
        return depth / depth.sum()

    @property
    def sample_efficiency(self) -> Float[np.ndarray, " samples"]:
        """Of the typical gene, including the background."""
        background = np.median(self.counts.background, axis=1) + self.estimate.background
        gain = np.median(self.counts.gain, axis=1) * np.exp(-self.estimate.loss)
        return background + (1 - background) * gain

    def apply(self, experiment: Experiment) -> Experiment:
        """Add the estimates to the background and the efficiency that `experiment` states."""
        estimate, index = self.estimate, self.counts.sample_index
        experiment = _restore_stated_rates(experiment, estimate.dropout)
        mean_loss = self.sample_weights @ estimate.loss
        gain = (experiment.efficiency - experiment.background) / (1 - experiment.background)
        gain = gain * np.exp(-np.append(estimate.loss, mean_loss)[index])
        background = experiment.background + estimate.background
        size_ratio = np.append(self.size_ratio, self.sample_weights @ self.size_ratio)[index]
        return replace(
            experiment,
            size_factor=experiment.size_factor * size_ratio,
            background=background,
            efficiency=background + (1 - background) * gain,
            gene_factors=self._build_gene_factors(experiment, background.mean()),
            dropout=float(estimate.dropout),
        )

    def _build_gene_factors(self, experiment: Experiment, background: float) -> GeneFactors | None:
        if not (self.genes.background.any() or self.genes.log_efficiency.any()):
            return experiment.gene_factors
        stated = experiment.get_gene_factors()
        background_factor = stated.background + self.genes.background / (background or 1)
        unlabeled_ratio = (1 - background * background_factor) / (
            1 - background * stated.background
        )
        gain_factor = stated.gain * np.exp(self.genes.log_efficiency) * unlabeled_ratio
        return GeneFactors(background_factor, gain_factor, stated.row)

    def replace_scale(
        self, current: Labeling, labeling: Labeling, covariance: Float[np.ndarray, "2 2"]
    ) -> "MeasurementModel":
        """With an estimator's own `labeling` in place of `current`, the one that it started from.

        `covariance` is that of the efficiency and the lag, and replaces their common draws.
        """
        loss = self.estimate.loss - np.log(labeling.efficiency / current.efficiency)
        variances, axes = np.linalg.eigh(covariance)
        deviations = draw_standard_normal(2) * np.sqrt(variances.clip(0)) @ axes.T
        by_sample = self.draws.loss - self.estimate.loss
        by_sample -= (by_sample @ self.sample_weights)[:, None]
        loss_draws = loss + by_sample - deviations[:, :1] / labeling.efficiency
        is_estimated = np.diag(covariance) > 0
        return replace(
            self,
            estimate=self.estimate._replace(loss=loss, lag=labeling.lag),
            draws=self.draws._replace(loss=loss_draws, lag=labeling.lag + deviations[:, 1]),
            selected=self.selected._replace(efficiency=bool(loss.any()), lag=bool(is_estimated[1])),
            tested=self.tested._replace(efficiency=True, lag=True),
            is_bounded=self.is_bounded and not is_estimated[0],
        )


def _restore_stated_rates(experiment: Experiment, dropout: float) -> Experiment:
    """Stated rates describe the reads that remain. Return those from before `dropout`."""
    if not dropout:
        return experiment

    def restore(background: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        restored = restore_fraction(background, dropout)
        return restored, restore_fraction(background + gain, dropout) - restored

    stated = (experiment.background, experiment.efficiency - experiment.background)
    if (factors := experiment.gene_factors) is not None:
        cell_counts = np.bincount(factors.row)
        by_row = [(np.bincount(factors.row, values) / cell_counts)[:, None] for values in stated]
        by_gene = restore(by_row[0] * factors.background, by_row[1] * factors.gain)
        background_factors, gain_factors = by_gene / np.maximum(restore(*by_row), 1e-12)
        factors = GeneFactors(background_factors, gain_factors, factors.row)
    background, gain = restore(*stated)
    return replace(
        experiment, background=background, efficiency=background + gain, gene_factors=factors
    )


def repeat_estimate(estimate: SharedParameters) -> SharedParameters:
    """Draws without any uncertainty."""
    return SharedParameters(*(np.repeat([value], DRAW_COUNT, axis=0) for value in estimate))
