"""Estimate smooth functions of a cell's state from noisy sums, for many genes at once.

Functions are expanded in modes, from broad to fine, in which the noise is independent and has unit
variance. Denoising then amounts to scaling each coefficient.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Coefficients: TypeAlias = Float[Array, "modes genes"]
"""Coefficients of the modes, in units of each gene's noise."""
Programs: TypeAlias = Float[Array, "programs genes"]
"""Directions in which genes vary together, by decreasing variance. Unused rows are zero."""
GeneIndicator: TypeAlias = Float[Array | np.ndarray, " genes"]

EPSILON = 1e-12
_MAX_PROGRAM_COUNT = 32
_MODE_DAMPING = 0.1  # Modes below this fraction of the mean prior variance are damped.
_SIGNAL_TO_NOISE_GRID = np.append(0, np.logspace(-2, 7, 19)).astype(np.float32)


class Modes(NamedTuple):
    basis: Float[Array, "states modes"]
    prior_variance: Float[Array, " modes"]
    """Relative to the prior variance of the broadest mode."""


class SmoothedExpression(NamedTuple):
    level: Float[Array, "states genes"]
    programs: Programs
    coefficients: Coefficients


def compute_modes(
    overlap: Float[Array, "states states"], prior_factor: Float[Array, "states states"]
) -> Modes:
    """Diagonalise the likelihood and the prior together.

    `overlap` is the sum over cells of the outer product of their state weights, and `prior_factor`
    is a square root of the prior covariance between states.
    """
    variance, rotation = jnp.linalg.eigh(prior_factor.T @ overlap @ prior_factor)
    basis = prior_factor @ rotation / jnp.sqrt(variance + _MODE_DAMPING * variance.mean())
    return Modes(basis, variance.clip(0) / variance[-1])


def find_leading_programs(expression: Coefficients, reference: GeneIndicator) -> Programs:
    """Find the principal axes whose variance exceeds that of noise (Marchenko and Pastur 1967).

    `reference` is 1 for the genes that determine the axes. Genes with 0 only receive loadings.
    """
    mode_count, gene_count = len(expression), reference.sum()
    variance, axes = jnp.linalg.eigh(expression * reference @ expression.T / gene_count)
    is_signal = variance > (1 + (mode_count / gene_count) ** 0.5) ** 2
    is_signal &= jnp.arange(mode_count)[::-1] < gene_count
    return (axes * is_signal).T[::-1][:_MAX_PROGRAM_COUNT] @ expression


def orthonormalize_programs(programs: Programs, reference: GeneIndicator) -> Programs:
    """Make the programs orthonormal over the `reference` genes."""
    gram = programs * reference @ programs.T
    jitter = jnp.diag(1e-5 * jnp.diag(gram) + EPSILON)
    factor = jnp.linalg.cholesky(gram + jitter, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(factor, programs, lower=True)


def denoise_coefficients(
    noisy: Coefficients, modes: Modes, programs: Programs, reference: GeneIndicator
) -> tuple[Coefficients, Coefficients]:
    """Return the component along orthonormal `programs`, and each gene's specific remainder."""
    shared = shrink_columns(noisy @ (programs * reference).T, modes.prior_variance) @ programs
    return shared, shrink_columns(noisy - shared, modes.prior_variance)


def shrink_columns(
    noisy: Float[Array, "modes columns"], prior_variance: Float[Array, " modes"]
) -> Float[Array, "modes columns"]:
    """Compute each column's posterior mean, integrated over its signal-to-noise ratio."""
    noise_fraction = 1 / (1 + _SIGNAL_TO_NOISE_GRID[:, None] * prior_variance)
    log_evidence = (jnp.log(noise_fraction).sum(axis=1)[:, None] - noise_fraction @ noisy**2) / 2
    return noisy * (1 - noise_fraction.T @ jax.nn.softmax(log_evidence, axis=0))


def smooth_expression(
    total: Float[Array, "states genes"],
    size: Float[Array, "states 1"],
    noise: Float[Array, " genes"],
    modes: Modes,
    reference: GeneIndicator,
) -> SmoothedExpression:
    """Estimate counts at size factor 1. `noise` is their standard deviation in one such cell."""
    mean = total.sum(axis=0) / size.sum()
    noisy = modes.basis.T @ (total - size * mean) / noise
    programs = find_leading_programs(noisy, reference)
    orthonormal = orthonormalize_programs(programs, reference)
    shared, specific = denoise_coefficients(noisy, modes, orthonormal, reference)
    return SmoothedExpression(
        mean + modes.basis @ (shared + specific) * noise, programs, shared + specific
    )
