"""Simulate cells in which some genes change their decay rate, and others their transcription."""

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse, special

from _storm_common.errors import InputError, require_choice, require_integer
from _storm_common.memory import require_memory
from storm_jax.datasets.scenarios import sample_typical_rates

_STEP_HOURS = 0.02
_SAMPLED_HOURS = {"lineage": 12.0, "cycle": 21.0}
_BURN_IN_HOURS = 42.0
_COUNTS_PER_GENE = 2.3
_FOLD_CHANGE = 3.0
_REGULATION = ("decay", "transcription", "transcription", "none", "none", "none")


def simulate_decay(
    scenario: str = "lineage",
    *,
    n_cells: int = 3000,
    n_genes: int = 1000,
    duration: float = 2.0,
    seed: int = 0,
) -> ad.AnnData:
    """Simulate a labeling experiment with regulated decay.

    A sixth of the genes change their decay rate threefold, and a third their transcription.

    Parameters
    ----------
    scenario
        "lineage" takes 12 h, and each rate rises or falls once, over about 4 h. In the 21 h
        "cycle", each rate peaks once per turn.
    duration
        The labeling time in hours, at most 12.

    Returns
    -------
    Counts in the layers `new` and `total`. The truth is in `obs["true_time"]`,
    `obs["true_size_factor"]`, `var["true_regulation"]` ("decay", "transcription" or "none") and the
    layers `true_gamma` and `true_velocity`.
    """
    require_choice("scenario", scenario, _SAMPLED_HOURS)
    require_integer("n_cells", n_cells)
    require_integer("n_genes", n_genes)
    if not _STEP_HOURS <= duration <= 12:
        raise InputError(f"Expected duration from {_STEP_HOURS} to 12 h; got {duration!r}.")
    require_memory(80 * (n_cells + 4000) * n_genes, "The simulation", "Lower n_cells or n_genes.")
    rng = np.random.default_rng(seed)
    hours = np.arange(-_BURN_IN_HOURS, _SAMPLED_HOURS[scenario] + 2 * _STEP_HOURS, _STEP_HOURS)
    if scenario == "lineage":
        progress = special.expit(hours[:, None] - rng.uniform(2, 10, n_genes))
    else:
        turns = hours[:, None] / _SAMPLED_HOURS[scenario] - rng.random(n_genes)
        progress = (1 + np.cos(2 * np.pi * turns)) / 2
    factor = _FOLD_CHANGE ** (rng.choice([-1, 1], n_genes) * (progress - 0.5))
    regulation = np.resize(_REGULATION, n_genes)
    gamma, _, alpha = sample_typical_rates(rng, n_genes)
    gamma = gamma * np.where(regulation == "decay", factor, 1)
    alpha = alpha * np.where(regulation == "transcription", factor, 1)
    level = _integrate_levels(alpha, gamma)

    time, size = rng.uniform(0, _SAMPLED_HOURS[scenario], n_cells), rng.lognormal(0, 0.3, n_cells)
    end = hours.searchsorted(time)
    start = end - round(duration / _STEP_HOURS)
    cumulative_decay = (gamma.cumsum(axis=0) - gamma) * _STEP_HOURS
    old_level = level[start] * np.exp(cumulative_decay[start] - cumulative_decay[end])
    scale = _COUNTS_PER_GENE / level[end].mean()
    new = rng.poisson(scale * size[:, None] * (level[end] - old_level).clip(0))
    total = new + rng.poisson(scale * size[:, None] * old_level)

    obs = {"duration": float(duration), "true_time": time, "true_size_factor": size}
    layers = {
        "new": sparse.csr_matrix(new, dtype=np.float32),
        "total": sparse.csr_matrix(total, dtype=np.float32),
        "true_gamma": gamma[end].astype(np.float32),
        "true_velocity": (scale * (alpha[end] - gamma[end] * level[end])).astype(np.float32),
    }
    return ad.AnnData(
        layers["total"].copy(),
        pd.DataFrame(obs, [f"cell{index}" for index in range(n_cells)]),
        pd.DataFrame({"true_regulation": pd.Categorical(regulation)}).rename("gene{}".format),
        layers=layers,
    )


def _integrate_levels(
    alpha: Float[np.ndarray, "steps genes"], gamma: Float[np.ndarray, "steps genes"]
) -> Float[np.ndarray, "steps genes"]:
    """Solve the rate equation from a steady state, with rates that are constant in each step."""
    steady_level, survival = alpha / gamma, np.exp(-gamma * _STEP_HOURS)
    level = steady_level.copy()
    for step in range(len(level) - 1):
        level[step + 1] = steady_level[step] + survival[step] * (level[step] - steady_level[step])
    return level
