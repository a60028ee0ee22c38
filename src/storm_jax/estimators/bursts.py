"""Burst size and frequency from the factorial moments of new and old counts.

At size factor 1, let m and m_old be the mean new and old counts, b the burst size, v the extrinsic
variance and q = exp(-gamma t). Bursts before and during the labeling are independent, so

    E[new old] = m m_old (1 + v),    E[new (new - 1)] = m^2 (1 + v) + m b (1 + q) (1 + s v).

Here s, the size share, is 0 if cells differ in their burst frequency and 1 if they differ in their
burst size. Neither equation depends on the distribution of those differences, or on the history
that made the old RNA. Standard errors follow from the scatter of the cells, by the delta method.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import erfcx, ndtr, ndtri

from _storm_common.blocks import pad_axis
from _storm_common.statistics import compute_q_values
from storm_jax.data.burst_sums import NEW, NEW_NEW, NEW_OLD, OLD, SIZE, BurstSums
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.estimators.uncertainty import PerGene
from storm_jax.models.kinetics import RATE_BOUNDS, integrate_decay

SIGNIFICANCE_LEVEL = 0.05
Z_SCORE = ndtri(1 - SIGNIFICANCE_LEVEL / 2)
_EXTRINSIC_PRIOR_VARIANCE = 0.5**2
"""Of a prior around v = 0, which matters only where old counts are too few to measure v."""
_MIN_EXTRINSIC_VARIANCE = -0.5  # Estimates scatter around 0, and 1 + s v must stay positive.
_MIN_OLD_Z_SCORE = 3.0  # Old counts are used only if they exceed the missed labels by this much.
_MIN_THIRD_MOMENT_COUNT = 100  # Of new and of old molecules in a stratum.
_SIZE_SHARE_PRIOR_MEAN, _SIZE_SHARE_PRIOR_VARIANCE = 0.5, 0.25
_EPSILON = 1e-12


class BurstData(NamedTuple):
    """The cells of one group or replicate."""

    sums: BurstSums
    duration: Float[np.ndarray, " strata"]
    """The effective hours of labeling. Like `cell_count`, it is 0 in padding."""
    cell_count: Float[np.ndarray, " strata"]

    def select_strata(self, mask: np.ndarray) -> "BurstData":
        sums = self.sums.take_strata(np.flatnonzero(mask))
        size = sums.values.shape[1]
        return BurstData(sums, *(pad_axis(x[mask], size) for x in (self.duration, self.cell_count)))


class Assumptions(NamedTuple):
    """What the moments are conditioned on, with the range of each that intervals must cover."""

    gamma: PerGene
    gamma_low: PerGene
    gamma_high: PerGene
    new_factor_low: PerGene
    """The factor on the new counts at the highest plausible labeling efficiency."""
    new_factor_high: PerGene
    log_duration_error: float
    """From the error of the lag. It affects only the frequency."""
    has_old: bool
    size_share: float = 0.0
    size_share_variance: float = 0.0


class BurstEstimate(NamedTuple):
    """Errors are standard errors from the sampling of cells and molecules."""

    raw_size: Float[Any, " *genes"]
    """Unbiased, and so negative in half of the Poisson genes."""
    size_error: Float[Any, " *genes"]
    frequency_error: Float[Any, " *genes"]
    """The error of the log frequency, times the size."""
    noise_scale: Float[Any, " *genes"]
    """The errors are about proportional to the size plus this."""
    alpha: Float[Any, " *genes"]
    log_alpha_error: Float[Any, " *genes"]
    extrinsic_variance: Float[Any, " *genes"]

    @property
    def size(self) -> PerGene:
        """The mean of the sizes above 0, weighted by their likelihood."""
        inverse_mills_ratio = np.sqrt(2 / np.pi) / erfcx(-self.raw_size / self.size_error / 2**0.5)
        return self.raw_size + self.size_error * inverse_mills_ratio

    @property
    def q_value(self) -> PerGene:
        """Against a burst size of 0, among the genes that have new counts."""
        p_value = ndtr(-self.raw_size / self.size_error)
        return compute_q_values(np.where(self.alpha > 0, p_value, np.nan))


def estimate_bursts(data: BurstData, assumptions: Assumptions) -> BurstEstimate:
    prior_variance = _EXTRINSIC_PRIOR_VARIANCE * assumptions.has_old
    share = (assumptions.size_share, assumptions.size_share_variance)
    shared = (data.duration, data.cell_count, prior_variance, *share)
    return _estimate_genes(shared, (data.sums, assumptions.gamma))


def build_burst_columns(data: BurstData, assumptions: Assumptions) -> dict[str, np.ndarray]:
    """Return each gene's estimates, 95% intervals and status."""
    estimate = estimate_bursts(data, assumptions)
    size, has_counts = estimate.size, estimate.alpha > 0
    alpha = np.where(has_counts, estimate.alpha, np.nan)
    # A lower efficiency implies more new RNA, and so a higher gamma: the two err together.
    extremes = [
        _estimate_at(data, assumptions, assumptions.new_factor_low, assumptions.gamma_low),
        _estimate_at(data, assumptions, assumptions.new_factor_high, assumptions.gamma_high),
    ]
    size_shifts = np.log([extreme.size / size for extreme in extremes])
    alpha_shifts = np.log([extreme.alpha.clip(_EPSILON) / alpha for extreme in extremes])

    size_low, size_high = _compute_interval(estimate, estimate.size_error, size_shifts)
    # The frequency is alpha over the size, so its limits are those of a size at a fixed alpha.
    duration_shift = np.full_like(size, Z_SCORE * assumptions.log_duration_error)
    shifts = np.vstack([size_shifts - alpha_shifts, duration_shift, -duration_shift])
    low, high = _compute_interval(estimate, estimate.frequency_error, shifts)
    with np.errstate(divide="ignore"):
        frequency_low, frequency_high = alpha / high, alpha / low
    columns = {
        "burst_size": size,
        "burst_size_low": size_low,
        "burst_size_high": size_high,
        "burst_frequency": alpha / size,
        "burst_frequency_low": frequency_low,
        "burst_frequency_high": frequency_high,
        "extrinsic_variance": estimate.extrinsic_variance.clip(0),
        "burst_q_value": (q_value := estimate.q_value),
    }
    status = np.select([~has_counts, q_value < SIGNIFICANCE_LEVEL], ["no_counts", "ok"], "poisson")
    columns = {name: np.where(has_counts, values, np.nan) for name, values in columns.items()}
    return columns | {"burst_status": status}


def estimate_size_share(sums: BurstSums) -> tuple[float, float]:
    """Return the size share that all genes have in common, and its variance.

    Divide each moment by its means. Then the third moments of (new, new, old) and (new, old, old)
    differ by (1 + v + s v) times as much as the second moments of new and of old counts.
    """
    is_used = (sums.values[..., [NEW, OLD]] > _MIN_THIRD_MOMENT_COUNT).all(axis=-1)
    gene, _ = np.nonzero(is_used)
    values = sums.values[is_used]
    moments = (values / values[:, [SIZE]]).T
    new, old, new_new, new_old, _, old_old, new_new_old, new_old_old = moments
    extrinsic = new_old / (new * old) - 1
    new_ratio, old_ratio = new_new / new**2, old_old / old**2
    third_difference = (new_new_old / new - new_old_old / old) / (new * old)
    response = third_difference - (new_ratio - old_ratio) * (1 + extrinsic)
    predictor = (new_ratio - old_ratio) * extrinsic
    # Third moments are noisy, and biased in small samples, if the corrected counts vary much.
    squares = sums.products[is_used].diagonal(axis1=1, axis2=2).T
    relative_variance = (squares[NEW] / new**2 + squares[OLD] / old**2) / squares[SIZE] - 2
    relative_variance = relative_variance.clip(1 / new + 1 / old)
    weight = values[:, SIZE] / (relative_variance * (1 + relative_variance)) ** 2

    # A ratio of sums, because noise in the predictor would attenuate a regression.
    numerator, denominator = (np.bincount(gene, weight * x) for x in (response, predictor))
    if len(np.unique(gene)) < 10 or denominator.sum() <= 0:
        return _SIZE_SHARE_PRIOR_MEAN, _SIZE_SHARE_PRIOR_VARIANCE
    share = numerator.sum() / denominator.sum()
    variance = np.square(numerator - share.clip(0, 1) * denominator).sum() / denominator.sum() ** 2
    data_weight = _SIZE_SHARE_PRIOR_VARIANCE / (_SIZE_SHARE_PRIOR_VARIANCE + variance)
    share = _SIZE_SHARE_PRIOR_MEAN + data_weight * (share - _SIZE_SHARE_PRIOR_MEAN)
    return float(share.clip(0, 1)), float(data_weight * variance)


def estimate_group_gamma(group: BurstData, all_cells: BurstData, gamma: PerGene) -> PerGene:
    """Return the gamma of a group if decay alone made its new fraction differ from that of all.

    A recent change of transcription would also explain the difference, so it is only a bound.
    """

    def estimate_steady_gamma(data: BurstData) -> PerGene:
        new = data.sums.values[..., NEW].clip(0) + 0.5 * (data.cell_count > 0)
        old = data.sums.values[..., OLD].clip(0) + 0.5
        return ((new + old) * np.log1p(new / old)).sum(axis=1) / ((new + old) @ data.duration)

    ratio = estimate_steady_gamma(group) / estimate_steady_gamma(all_cells)
    return (gamma * ratio).clip(*RATE_BOUNDS)


def _estimate_at(
    data: BurstData, assumptions: Assumptions, new_factor: PerGene, gamma: PerGene
) -> BurstEstimate:
    if assumptions.has_old:  # No more molecules can be new than there are.
        new, old = (data.sums.values[..., kind].sum(axis=1) for kind in (NEW, OLD))
        new_factor = np.minimum(new_factor, 1 + old.clip(0) / 2 / new.clip(_EPSILON))
    sums = data.sums.scale_new(new_factor)
    if not assumptions.has_old:
        sums.values[..., [OLD, NEW_OLD]] = 0
    return estimate_bursts(data._replace(sums=sums), assumptions._replace(gamma=gamma))


def _compute_interval(
    estimate: BurstEstimate, error: PerGene, log_shifts: Float[np.ndarray, "cases genes"]
) -> tuple[PerGene, PerGene]:
    """Return limits for the size, from a sampling `error` and the shifts of the assumptions.

    The error grows with the size, so the interval is skewed. The upper limit has one more order of
    that, because a sample that misses the largest bursts also underestimates its own error.
    """
    size, scale = estimate.size, estimate.raw_size.clip(0) + estimate.noise_scale
    width = (Z_SCORE * error / scale).clip(max=10)
    low = (estimate.raw_size + scale * np.expm1(-width)).clip(0, size)
    high = np.maximum(estimate.raw_size, 0) + scale * np.expm1(width + width.clip(max=1) ** 2 / 2)
    with np.errstate(divide="ignore"):
        log_down = np.hypot(np.log(low / size), log_shifts.min(axis=0).clip(max=0))
    log_up = np.hypot(np.log(high / size), log_shifts.max(axis=0).clip(0))
    return size * np.exp(-log_down), size * np.exp(log_up)


@vectorize_genes
def _estimate_genes(shared: tuple, gene: tuple[BurstSums, Array]) -> BurstEstimate:
    duration, cell_count, prior_variance, size_share, size_share_variance = shared
    sums, gamma = gene
    products, size_sum = sums.products, sums.values[:, SIZE]
    observed, covariance = sums.values[:, :SIZE], _compute_covariance(sums)
    survival = jnp.exp(-gamma * duration)

    def sum_mean_products(statistics: Array, kind: int) -> Array:
        """Sum size x mean new x mean `kind`. Pairs of distinct cells make the product unbiased."""
        pair_sum = statistics[:, NEW] * statistics[:, kind] - products[:, NEW, kind]
        pair_size = size_sum**2 - products[:, SIZE, SIZE]
        return (size_sum * pair_sum / (pair_size + _EPSILON)).sum()

    def compute_variance(gradient: Array) -> Array:
        return jnp.einsum("si,sij,sj->", gradient, covariance, gradient)

    def estimate_extrinsic(statistics: Array) -> Array:
        return statistics[:, NEW_OLD].sum() / sum_mean_products(statistics, OLD).clip(_EPSILON) - 1

    # The scatter of few counts understates their variance, so that of Poisson counts is a minimum.
    extrinsic, gradient = jax.value_and_grad(estimate_extrinsic)(observed)
    independent_sum = sum_mean_products(observed, OLD).clip(_EPSILON)
    poisson_variance = cell_count.sum() / size_sum.sum() / independent_sum
    missing_variance = (poisson_variance - compute_variance(gradient)).clip(0)
    extrinsic_variance = compute_variance(gradient) + missing_variance
    old_error = jnp.sqrt(covariance[:, OLD, OLD].sum().clip(1))
    has_old = observed[:, OLD].sum() > _MIN_OLD_Z_SCORE * old_error
    # The prior widens for a gene that contradicts it, such as the marker of a rare cell type.
    prior_variance = jnp.maximum(prior_variance, has_old * (extrinsic**2 - extrinsic_variance))
    data_weight = jnp.where(has_old, prior_variance / (prior_variance + extrinsic_variance), 0)

    def estimate_size(statistics: Array, extrinsic_offset: Array, share: Array) -> Array:
        extrinsic = data_weight * estimate_extrinsic(statistics) + extrinsic_offset
        excess = statistics[:, NEW_NEW].sum() - (1 + extrinsic) * sum_mean_products(statistics, NEW)
        size_inflation = 1 + share * extrinsic.clip(_MIN_EXTRINSIC_VARIANCE)
        return excess / (statistics[:, NEW] @ (1 + survival)).clip(_EPSILON) / size_inflation

    size, (gradient, by_extrinsic, by_share) = jax.value_and_grad(estimate_size, (0, 1, 2))(
        observed, 0.0, size_share
    )
    new_sum = observed[:, NEW].sum().clip(_EPSILON)
    alpha_gradient = jnp.zeros_like(observed).at[:, NEW].set(1 / new_sum)
    # The variance of one corrected molecule is 1 / efficiency, which sets the counting noise.
    mean = new_sum / size_sum.sum()
    molecule_variance = ((products[:, NEW, NEW] - _sum_pairs(sums)).sum() / new_sum).clip(1)
    mean_survival = survival @ size_sum / size_sum.sum()
    noise_scale = molecule_variance / (1 + mean_survival)
    # A few cells or bursts cannot show their own scatter, so the model's variance is a minimum.
    inverse_burst_count = size.clip(0) * (1 + mean_survival) / new_sum
    min_variance = (size.clip(0) + noise_scale) ** 2 * (2 / cell_count.sum() + inverse_burst_count)
    unexplained = (1 - data_weight) ** 2 * prior_variance + data_weight**2 * missing_variance
    other_variance = by_extrinsic**2 * unexplained + by_share**2 * size_share_variance

    def compute_error(gradient: Array) -> Array:
        return jnp.sqrt(jnp.maximum(compute_variance(gradient), min_variance) + other_variance)

    return BurstEstimate(
        raw_size=size,
        size_error=compute_error(gradient),
        frequency_error=compute_error(gradient - size * alpha_gradient),
        noise_scale=noise_scale * mean / (1 + mean) + _EPSILON,
        alpha=observed[:, NEW].sum() / (size_sum @ integrate_decay(gamma, duration)),
        log_alpha_error=jnp.sqrt(compute_variance(alpha_gradient)),
        extrinsic_variance=jnp.where(has_old, data_weight * extrinsic, jnp.nan),
    )


def _sum_pairs(sums: BurstSums) -> Float[Array, " strata"]:
    """Return the sum of new (new - 1) over the cells, which NEW_NEW divides by the size factor."""
    return sums.products[:, NEW_NEW, SIZE]


def _compute_covariance(sums: BurstSums) -> Float[Array, "strata 4 4"]:
    """Return the covariance of the sums, from the residuals of cells around size x mean."""
    mean = sums.values[:, :SIZE] / (sums.values[:, SIZE, None] + _EPSILON)
    identity = jnp.broadcast_to(jnp.eye(SIZE), (len(mean), SIZE, SIZE))
    to_residuals = jnp.concatenate([identity, -mean[..., None]], axis=-1)
    return to_residuals @ sums.products @ to_residuals.mT
