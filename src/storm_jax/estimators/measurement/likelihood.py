"""The quasi-likelihood of one population's labeled fractions, with the genes' effects integrated.

Each gene has four latent values: its log gamma, and random effects for its log efficiency, its
background and its curvature. Curvature is a decay rate that depends on the molecule's age. It
absorbs what changing transcription and isoforms do to a labeling curve, which would otherwise be
read as a property of the label. Latent values are solved by Gauss-Newton steps, and integrated
out by Laplace's approximation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from _storm_common.compiling import enable_x64, jit_full_precision
from storm_jax.estimators.regression import LOG_BOUNDS, is_on_bound
from storm_jax.estimators.uncertainty import invert_information

LOG_GAMMA, EFFICIENCY, BACKGROUND, CURVATURE, LAG, WASHOUT, DROPOUT, TIMING = range(8)
"""The columns of a gene's Jacobian. The first four are its latent values."""
LATENT_COUNT = 4
COMMON_COLUMNS = (LAG, WASHOUT, BACKGROUND, DROPOUT, CURVATURE)
"""The shared parameters are each sample's loss, then these, then each sample's timing."""

_COMMON_ORDER = np.argsort(COMMON_COLUMNS)
_BOUNDS = np.column_stack([LOG_BOUNDS, *[(-np.inf, np.inf)] * (LATENT_COUNT - 1)])
_MAX_LATENT_STEP = 0.7
_CURVATURE_HOURS = 4.0
_GENE_DEGREES_OF_FREEDOM = 8.0
"""Genes are weighted as under Student's t, so that those that do not fit have little influence."""


class SampleValues(NamedTuple):
    """The design and the shared parameters, as they apply to each sample."""

    pulse: Float[Any, " samples"]
    chase: Float[Any, " samples"]
    loss: Float[Any, " samples"]
    """Minus the log of the efficiency."""
    timing: Float[Any, " samples"]
    """The log of the actual over the stated hours."""
    common: Float[Any, " common"]
    """In the order of `COMMON_COLUMNS`."""
    noise_variance: Float[Any, ""]
    """Of the logit of a gene's labeled fraction between samples."""


class GeneValues(NamedTuple):
    """Padding, of genes or of samples, has a `total` of 0."""

    fraction: Float[Any, "*genes samples"]
    total: Float[Any, "*genes samples"]
    background: Float[Any, "*genes samples"]
    gain: Float[Any, "*genes samples"]
    prior_mean: Float[Any, "*genes latents"]
    prior_variance: Float[Any, "*genes latents"]
    latents: Float[Any, "*genes latents"]


class Linearisation(NamedTuple):
    latents: Float[Any, "genes latents"]
    latent_variance: Float[Any, "genes latents"]
    efficiency_slope: Float[Any, "genes parameters"]
    """The derivatives of each gene's efficiency effect in the shared parameters."""
    score: Float[Any, " parameters"]
    information: Float[Any, "parameters parameters"]
    squares: Float[Any, " components"]
    degrees_of_freedom: Float[Any, " components"]
    """Their ratio estimates the variance of efficiency, of curvature and of noise (REML)."""


def compute_labeled_fraction(
    samples: SampleValues, background: Any, gain: Any, values: Float[Array, " columns"]
) -> Float[Array, " samples"]:
    """The probability that a read is labeled."""
    scale = jnp.exp(samples.timing + values[TIMING])
    youngest = jnp.where(samples.chase > values[WASHOUT], samples.chase - values[WASHOUT], 0)
    oldest = samples.chase + samples.pulse - values[LAG]

    ages = jnp.stack([youngest, oldest])
    log_rate = values[LOG_GAMMA] + values[CURVATURE] * ages / (ages + _CURVATURE_HOURS)
    survival = jnp.exp(-jnp.exp(log_rate) * scale * ages)
    new_fraction = survival[0] - survival[1]
    efficiency = gain * jnp.exp(values[EFFICIENCY] - samples.loss)
    background = background + values[BACKGROUND]
    fraction = background + (1 - background) * efficiency * new_fraction
    return fraction * (1 - values[DROPOUT]) / (1 - values[DROPOUT] * fraction.clip(max=1))


class _GeneStep(NamedTuple):
    """Residuals and the Jacobian are standardised, and are those after the step."""

    latents: Float[Array, " latents"]
    covariance: Float[Array, "latents latents"]
    residual: Float[Array, " samples"]
    jacobian: Float[Array, "samples columns"]
    noise_share: Float[Array, " samples"]


def _step_gene(samples: SampleValues, gene: GeneValues) -> _GeneStep:
    def predict(values: Array) -> tuple[Array, Array]:
        fraction = compute_labeled_fraction(samples, gene.background, gene.gain, values)
        return fraction, fraction

    # The expansion is around the mean curvature. Around the gene's noisy estimate, the Jacobian
    # would carry information about parameters that the design does not identify.
    latents = gene.latents
    values = jnp.pad(latents[:CURVATURE], (0, TIMING + 1 - CURVATURE))
    values += jnp.pad(samples.common[_COMMON_ORDER], (BACKGROUND, 1))
    jacobian, expected = jax.jacfwd(predict, has_aux=True)(values)
    fraction = expected.clip(1e-3, 0.98)
    noise = samples.noise_variance * ((fraction - gene.background) * (1 - fraction)) ** 2
    precision = gene.total / (fraction * (1 - fraction) + gene.total * noise)
    residual = gene.fraction - expected - jacobian[:, CURVATURE] * latents[CURVATURE]
    residual, jacobian = jnp.sqrt(precision) * residual, jnp.sqrt(precision)[:, None] * jacobian

    by_latents = jacobian[:, :LATENT_COUNT]
    covariance = invert_information(by_latents.T @ by_latents + jnp.diag(1 / gene.prior_variance))
    step = covariance @ (residual @ by_latents - (latents - gene.prior_mean) / gene.prior_variance)
    moved = (latents + step / jnp.maximum(1, jnp.abs(step).max() / _MAX_LATENT_STEP)).clip(*_BOUNDS)
    return _GeneStep(moved, covariance, residual - by_latents @ step, jacobian, noise * precision)


def _gather_parameters(by_column: Any) -> Any:
    """From the axes (samples, columns) to that of the shared parameters, for NumPy or JAX."""
    common = by_column.sum(axis=-2)[..., np.array(COMMON_COLUMNS)]
    parts = [-by_column[..., EFFICIENCY], common, by_column[..., TIMING]]
    return by_column.__array_namespace__().concat(parts, axis=-1)


@jit_full_precision
def _reduce_genes(samples: SampleValues, genes: GeneValues) -> tuple[Array, ...]:
    """Everything whose cost grows with the number of genes."""
    step = jax.vmap(_step_gene, (None, 0))(samples, genes)
    latents, covariance, residual, jacobian, noise_share = step
    misfit = (residual**2).sum(axis=1)
    misfit += ((latents - genes.prior_mean) ** 2 / genes.prior_variance).sum(axis=1)
    residual_count = ((genes.total > 0).sum(axis=1) - 1).clip(0)
    weight = (_GENE_DEGREES_OF_FREEDOM + residual_count) / (_GENE_DEGREES_OF_FREEDOM + misfit)
    weight *= (residual_count > 0) & ~is_on_bound(latents[:, LOG_GAMMA])

    by_latents = jacobian[..., :LATENT_COUNT]
    coupling = _gather_parameters(by_latents.mT[..., None] * jacobian[:, None])
    response = -covariance @ coupling
    augmented = jnp.concatenate([jacobian, residual[..., None]], axis=-1)
    products = jnp.einsum("g,gsi,gsj->sij", weight, augmented, augmented)
    absorbed = jnp.einsum("g,glp,glq->pq", weight, coupling, response)
    leverage = (by_latents @ covariance * by_latents).sum(axis=-1)
    noise = (noise_share[..., None] * jnp.stack([residual**2, 1 - leverage], axis=-1)).sum(axis=1)
    return latents, covariance, response, weight, noise, products, absorbed


def linearise_population(samples: SampleValues, genes: GeneValues) -> Linearisation:
    """Advance the genes' latent values, and expand the likelihood in the shared parameters."""
    with enable_x64():
        reduced = jax.device_get(_reduce_genes(samples, genes))
    latents, covariance, response, weight, noise, products, absorbed = reduced

    # A sample's prediction depends on its own loss and timing, and on the common parameters.
    sample_count, column_count = len(products), TIMING + 1
    identity = np.eye(sample_count * column_count).reshape(
        sample_count, column_count, sample_count, -1
    )
    selection = _gather_parameters(identity)
    information = np.tensordot(selection, products[:, :-1, :-1] @ selection, axes=([0, 1], [0, 1]))

    variance, components = np.diagonal(covariance, axis1=1, axis2=2), [EFFICIENCY, CURVATURE]
    squares = np.column_stack([latents[:, components] ** 2, samples.noise_variance * noise[:, 0]])
    measured = np.column_stack([(1 - variance / genes.prior_variance)[:, components], noise[:, 1]])
    return Linearisation(
        latents=latents,
        latent_variance=variance,
        efficiency_slope=response[:, EFFICIENCY],
        score=_gather_parameters(products[:, -1, :-1]),
        information=information + absorbed,
        squares=weight @ squares,
        degrees_of_freedom=(weight > 0) @ measured,
    )
