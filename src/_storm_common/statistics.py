"""P-values, q-values and variance moderation. `scipy.stats` is imported on first use."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import betaln

Count: TypeAlias = ArrayLike | float | int

_PRIOR_DEGREES_OF_FREEDOM = np.geomspace(0.5, 100, 32)[:, None]
_MIN_MODERATED_COUNT = 10
_LOG_VARIANCE_BIN_WIDTH = 0.1
_SCALE_ITERATION_COUNT = 30


class ModeratedVariances(NamedTuple):
    variances: Float[np.ndarray, " genes"]
    degrees_of_freedom: float
    """The sum of the prior's and the observed degrees of freedom, for a t or F test."""


def moderate_variances(
    variances: Float[np.ndarray, " genes"], degrees_of_freedom: float
) -> ModeratedVariances:
    """Shrink sample variances towards a common prior by empirical Bayes (Smyth 2004).

    If the variances have a known trend, pass their ratios to it. NaN values stay NaN. With fewer
    than 10 positive values, the variances are returned unchanged.
    """
    positive = variances[np.isfinite(variances) & (variances > 0)]
    if len(positive) < _MIN_MODERATED_COUNT:
        return ModeratedVariances(variances, float(degrees_of_freedom))
    prior_variance, prior_degrees = _fit_variance_prior(positive, degrees_of_freedom)
    total_degrees = prior_degrees + float(degrees_of_freedom)
    posterior = (prior_degrees * prior_variance + degrees_of_freedom * variances) / total_degrees
    return ModeratedVariances(posterior, total_degrees)


def _fit_variance_prior(
    variances: Float[np.ndarray, " genes"], degrees: float
) -> tuple[float, float]:
    """Fit the scale and the denominator degrees of freedom of a scaled F distribution.

    Maximum likelihood is used because the moments of log variances are dominated by values near
    zero when `degrees` is 1 or 2. Binning makes the cost independent of the gene count.
    """
    bins, counts = np.unique(
        np.round(np.log(variances) / _LOG_VARIANCE_BIN_WIDTH), return_counts=True
    )
    values = np.exp(bins * _LOG_VARIANCE_BIN_WIDTH)
    prior_degrees = _PRIOR_DEGREES_OF_FREEDOM
    scale = np.full_like(prior_degrees, np.median(variances))
    for _ in range(_SCALE_ITERATION_COUNT):
        weights = counts / (prior_degrees * scale + degrees * values)
        scale = (weights @ values / weights.sum(axis=1))[:, None]

    odds = degrees * values / (prior_degrees * scale)
    log_density = degrees / 2 * np.log(odds) - (degrees + prior_degrees) / 2 * np.log1p(odds)
    log_likelihood = (log_density - betaln(degrees / 2, prior_degrees / 2)) @ counts
    # The weakest prior within one standard error of the optimum allows for its estimation error.
    index = np.argmax(log_likelihood >= log_likelihood.max() - 0.5)
    return float(scale[index, 0]), float(prior_degrees[index, 0])


def compute_hypergeometric_tail(
    hits: Count, population: Count, successes: Count, draws: Count
) -> np.ndarray:
    """Return P(X >= hits), where X counts the successes among `draws` from `population`."""
    from scipy.stats import hypergeom

    tail = hypergeom.sf(np.asarray(hits) - 1, population, successes, draws)
    return np.where(np.asarray(hits) > 0, tail, 1.0)


def compute_q_values(p_values: ArrayLike) -> Float[np.ndarray, " tests"]:
    """Apply the Benjamini-Hochberg adjustment. NaN values stay NaN and do not count as tests.

    SciPy's version would import `scipy.stats`, which adds a second to every default analysis.
    """
    q_values = np.array(p_values, dtype=float).clip(0, 1)
    order = np.argsort(q_values, axis=None)[: np.count_nonzero(~np.isnan(q_values))]
    scaled = q_values.flat[order] * len(order) / np.arange(1, len(order) + 1)
    q_values.flat[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return q_values
