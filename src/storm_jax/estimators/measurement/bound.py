"""A prior on the efficiency, from the highest labeled fractions.

Every transcriptome has RNA that turns over within an hour or so: its fastest genes, and its
unspliced RNA. Their labeled fraction shows the efficiency, up to the unknown rate of that
turnover. The posterior is computed by importance sampling from the priors below.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from storm_jax.estimators.uncertainty import PerGene

ByDraw: TypeAlias = Float[np.ndarray, " draws"]

DRAW_COUNT = 256
LAG_PRIOR_SD = 0.5
"""Hours. The lag is 0 with probability one half, and half-normal otherwise."""
THYMINE_SD = 0.25
"""The typical spread between genes in the log of the thymines per read."""

_PROPOSAL_COUNT = 16384
_MAX_THYMINE_SD = 0.65
_MIN_EFFICIENCY = 0.15
_MIN_TOTAL = 100
_MIN_GENE_COUNT = 20
_MIN_HOURS = 2.0
"""In shorter pulses a lag and the unknown rates hide the efficiency, so the estimate stays 1."""
_MAX_HIGHEST_FRACTION = 0.8
"""Above it, a low efficiency would rest on the prior of the median half-life alone."""
_MAX_PERFECT_PROBABILITY = 0.2
"""The estimate leaves 1 only if an efficiency above 0.9 is less probable than this."""
_QUANTILE_ERROR = 0.03
_PANEL_GENE_COUNT = 150
"""A matrix with this many deep genes is as probably a chosen panel as a transcriptome."""


class _LogPrior(NamedTuple):
    """Student's t with 4 degrees of freedom, on the log of a rate per hour."""

    median: float
    scale: float

    def draw(self, rng: np.random.Generator) -> ByDraw:
        return self.median * np.exp(self.scale * rng.standard_t(4, _PROPOSAL_COUNT).clip(-8, 8))

    def compute_density(self, rate: ByDraw) -> ByDraw:
        standardised = np.log(rate / self.median) / self.scale
        return 0.375 / self.scale * (1 + standardised**2 / 4) ** -2.5


_FASTEST_RATE = _LogPrior(1.4, 0.35)
"""The 99.5th percentile of gamma. Published tables of half-lives give 0.8 to 2.5 per hour."""
_MEDIAN_RATE = _LogPrior(np.log(2) / 2.7, 0.5)
"""The same tables have median half-lives of 1.5 to 3.7 h."""
_UNSPLICED_RATE = _LogPrior(4.0, 0.5)
"""The 90th percentile of the splicing rate."""


class LossPrior(NamedTuple):
    """A normal prior on the loss, `-log(efficiency)`, which is censored at 0."""

    mean: float = 0.0
    sd: float = 0.7
    lag: float = 0.0
    """The posterior mean that goes with a `mean` above 0."""
    draws: Float[np.ndarray, "2 resampled"] | None = None
    """Of the loss and the lag, from the posterior that the normal distribution approximates."""


class Fractions(NamedTuple):
    """Background-corrected labeled fractions after the longest pulse."""

    fraction: PerGene
    total: PerGene

    def select_deep(self) -> "Fractions":
        is_deep = self.total >= _MIN_TOTAL
        return Fractions(self.fraction[is_deep], self.total[is_deep])

    def compute_quantile(self, probability: float) -> float:
        """Of lower confidence limits, so that sampling noise does not raise it."""
        fraction = self.fraction.clip(1e-3, 1)
        lower = fraction - np.sqrt(fraction * (1 - fraction) / self.total)
        return float(np.quantile(lower, probability).clip(1e-3))


def bound_efficiency(
    genes: Fractions, unspliced: Fractions | None, hours: float, lag: float | None
) -> LossPrior:
    """`hours` is the longest pulse, and `lag` is None if it is unknown."""
    genes = genes.select_deep()
    if not len(genes.total):
        return LossPrior()
    rng = np.random.default_rng(0)
    efficiency = rng.uniform(_MIN_EFFICIENCY, 2 - _MIN_EFFICIENCY, _PROPOSAL_COUNT).clip(max=1)
    lags = rng.normal(0, LAG_PRIOR_SD, _PROPOSAL_COUNT).clip(0, 0.8 * hours) if lag is None else lag
    labeled_hours = hours - lags + np.zeros(_PROPOSAL_COUNT)
    spread = rng.uniform(0, _MAX_THYMINE_SD, _PROPOSAL_COUNT) * compute_thymine_slope(efficiency)

    weight = _compute_gene_likelihood(genes, efficiency, spread, labeled_hours, rng)
    can_estimate = hours >= _MIN_HOURS and genes.compute_quantile(0.995) < _MAX_HIGHEST_FRACTION
    if (
        unspliced is not None
        and len((unspliced := unspliced.select_deep()).total) >= _MIN_GENE_COUNT
    ):
        saturation = -np.expm1(-_UNSPLICED_RATE.draw(rng) * labeled_hours)
        expected = efficiency * saturation * np.exp(ndtri(0.9) * spread * saturation)
        weight *= _compute_kernel(expected, unspliced.compute_quantile(0.9)) + 1e-3
        can_estimate = True

    draws = _resample(np.stack([-np.log(efficiency), hours - labeled_hours]), weight)
    loss = draws[0]
    is_imperfect = loss > -np.log(0.9)
    can_estimate &= is_imperfect.mean() > 1 - _MAX_PERFECT_PROBABILITY
    mean = float(np.median(loss[is_imperfect])) if can_estimate else 0.0
    mean_lag = float(draws[1, is_imperfect].mean()) if can_estimate else 0.0
    margin = np.abs(np.quantile(loss, [0.025, 0.975]) - mean).max()
    return LossPrior(mean, max(margin, 2 * _QUANTILE_ERROR) / ndtri(0.975), mean_lag, draws)


def _resample(proposals: Float[np.ndarray, "2 draws"], weight: ByDraw) -> np.ndarray:
    """Systematic resampling in order of loss, which makes the quantiles of few draws accurate."""
    order = np.lexsort(proposals[::-1])
    cumulative = np.cumsum(weight[order] + 1e-300)
    positions = (np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT * cumulative[-1]
    return proposals[:, order[np.searchsorted(cumulative, positions)]]


def compute_thymine_slope(efficiency: np.ndarray) -> np.ndarray:
    """The derivative of log efficiency in log thymines, if each converts independently."""
    missed = np.clip(1 - efficiency, 1e-12, 1 - 1e-12)
    return -missed * np.log(missed) / (1 - missed)


def _compute_gene_likelihood(
    genes: Fractions, efficiency: ByDraw, spread: ByDraw, hours: ByDraw, rng: np.random.Generator
) -> ByDraw:
    """The joint density of the logs of the median and the highest labeled fraction."""
    gene_count = len(genes.total)
    probability = np.clip(1 - 2 / gene_count, 0.5, 0.995)
    highest, z_score = genes.compute_quantile(probability), ndtri(probability)

    # A chosen panel of genes shows only that the efficiency is at least its highest fraction.
    ceiling = efficiency * np.exp(z_score * spread + _QUANTILE_ERROR)
    panel_density = (highest <= ceiling) * highest / ceiling / 2
    panel_probability = 1 / (1 + (gene_count / _PANEL_GENE_COUNT) ** 2)

    median_ratio = np.median(genes.fraction) / efficiency
    saturation = median_ratio.clip(1e-4, 1 - _QUANTILE_ERROR)
    exponent = -np.log1p(-saturation)
    jacobian = saturation / (1 - saturation) / exponent
    median_density = _MEDIAN_RATE.compute_density(exponent / hours) * jacobian
    median_density *= np.exp(-(((median_ratio - saturation) / _QUANTILE_ERROR) ** 2) / 2)

    # The highest fraction is the best split of the z-score between decay rate and efficiency.
    rate_sd = np.log(_FASTEST_RATE.draw(rng) * hours / exponent).clip(0) / ndtri(0.995)
    angle = np.linspace(0, np.pi / 2, 6)[:, None]
    fastest = -np.expm1(-exponent * np.exp(z_score * np.cos(angle) * rate_sd))
    expected = (efficiency * np.exp(z_score * np.sin(angle) * spread) * fastest).max(axis=0)
    density = median_density * _compute_kernel(expected.clip(max=1), highest)
    return panel_probability * panel_density + (1 - panel_probability) * density


def _compute_kernel(expected: ByDraw, observed: float) -> ByDraw:
    standardised = np.log(expected / observed) / _QUANTILE_ERROR
    return np.exp(-(standardised**2) / 2) / (np.sqrt(2 * np.pi) * _QUANTILE_ERROR)
