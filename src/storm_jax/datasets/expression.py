"""Sample the counts of a labeling experiment from a known history of transcription.

Given that history, every count is exactly Poisson around the solution of the rate equations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import anndata as ad
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int
from scipy import sparse

from _storm_common.compiling import enable_x64
from storm_jax.models import Baseline, Splicing
from storm_jax.models.channels import (
    Kinetic,
    build_model,
    compute_new_mean,
    compute_old_mean,
    compute_steady_total,
)

STEP_HOURS = 0.025
"""A history holds transcription constant over steps of this length."""
_CELLS_PER_BLOCK = 1024


class History(NamedTuple):
    """Transcription on each lineage, and the time and lineage at which each cell is observed."""

    alpha: Float[np.ndarray, "steps lineages genes"]
    """From time 0 onwards."""
    initial_alpha: Float[np.ndarray, " genes"]
    """The constant transcription before time 0."""
    time: Float[np.ndarray, " cells"]
    lineage: Int[np.ndarray, " cells"]


def build_time_grid(hours: float) -> Float[np.ndarray, "steps 1 1"]:
    """Return the midpoint of each step of a history."""
    return (np.arange(int(hours / STEP_HOURS) + 2)[:, None, None] + 0.5) * STEP_HOURS


def sample_counts(
    history: History,
    rates: Float[np.ndarray, "genes channels"],
    rng: np.random.Generator,
    *,
    durations: Sequence[float] | np.ndarray,
    depth: float | None,
    size_spread: float,
    dispersion: float,
    p_off: float,
) -> ad.AnnData:
    """Return an AnnData of counts and true values. The options are those of `simulate`."""
    durations = np.asarray(durations, dtype=float)
    with enable_x64():
        totals = np.asarray(_integrate_history(rates, history.alpha, history.initial_alpha))
        survival = np.asarray(_compute_survival(rates, durations))
    cell_count, gene_count = len(history.time), len(rates)
    step = (history.time / STEP_HOURS).astype(int)
    scale = 1.0 if depth is None else depth / np.median(totals.sum((2, 3))[step, history.lineage])
    level = rng.permutation(cell_count) % len(durations)
    duration = durations[level]
    size_factor = rng.lognormal(0, size_spread, cell_count)

    def interpolate_total(time: np.ndarray, lineage: np.ndarray) -> np.ndarray:
        fraction, index = np.modf(time.clip(0) / STEP_HOURS)
        lower, upper = totals[index.astype(int), lineage], totals[index.astype(int) + 1, lineage]
        return scale * (lower + fraction[:, None, None] * (upper - lower))

    def sample_channels(mean: np.ndarray) -> list[sparse.csr_matrix]:
        if dispersion:
            mean = mean * rng.gamma(1 / dispersion, dispersion, (*mean.shape[:2], 1))
        channels = rng.poisson(mean).transpose(2, 0, 1)
        return [sparse.csr_matrix(counts, dtype=np.float32) for counts in channels]

    blocks, velocity = [], np.empty((cell_count, gene_count), dtype=np.float32)
    for start in range(0, cell_count, _CELLS_PER_BLOCK):
        rows = slice(start, start + _CELLS_PER_BLOCK)
        time, lineage = history.time[rows], history.lineage[rows]
        total = interpolate_total(time, lineage)
        past_total = interpolate_total(time - duration[rows], lineage)
        old = np.einsum("cgs,csgo->cgo", past_total, survival[level[rows]])
        is_on = rng.random((len(total), gene_count, 1)) >= p_off
        exposure = size_factor[rows, None, None] * is_on
        new_counts = sample_channels(exposure * (total - old).clip(0))
        blocks.append(new_counts + sample_channels(exposure * old))
        velocity[rows] = scale * history.alpha[step[rows], lineage] - rates[:, -1] * total[..., -1]

    counts = [sparse.vstack(parts, format="csr") for parts in zip(*blocks, strict=True)]
    total_counts = sum(counts[1:], counts[0])
    if rates.shape[1] == 1:
        layers, rate_columns = {"new": counts[0], "total": total_counts}, ["true_gamma"]
    else:
        layers = dict(zip(("ul", "sl", "uu", "su"), counts, strict=True))
        rate_columns = ["true_beta", "true_gamma_s"]
    var = pd.DataFrame(rates, columns=rate_columns).rename("gene{}".format)
    occupancy = np.zeros(history.alpha.shape[:2])
    np.add.at(occupancy, (step, history.lineage), 1 / cell_count)
    var["true_alpha"] = scale * np.tensordot(occupancy, history.alpha)
    var["true_changing"] = (history.alpha != history.initial_alpha).any(axis=(0, 1))
    obs = pd.DataFrame(
        {"duration": duration, "true_time": history.time, "true_size_factor": size_factor}
    ).rename("cell{}".format)
    return ad.AnnData(total_counts.copy(), obs, var, layers=layers | {"true_velocity": velocity})


def _build_unit_model(rates: Array) -> Kinetic:
    return build_model(Splicing if rates.shape[-1] > 1 else Baseline, rates)


@jax.jit
def _integrate_history(
    rates: Array, alpha: Array, initial_alpha: Array
) -> Float[Array, "steps lineages genes channels"]:
    model = _build_unit_model(rates)

    def advance_step(total: Array, alpha: Array) -> tuple[Array, Array]:
        new = alpha[..., None] * compute_new_mean(model, STEP_HOURS)
        return compute_old_mean(model, total, STEP_HOURS) + new, total

    initial_total = initial_alpha[:, None] * compute_steady_total(model)
    initial_total = jnp.broadcast_to(initial_total, (alpha.shape[1], *rates.shape))
    return jax.lax.scan(advance_step, initial_total, alpha)[1]


@jax.jit
def _compute_survival(
    rates: Array, durations: Array
) -> Float[Array, "durations sources genes channels"]:
    sources = jnp.eye(rates.shape[-1])[:, None]
    return compute_old_mean(_build_unit_model(rates), sources, durations[:, None, None])
