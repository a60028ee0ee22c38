"""Simulate genes that are transcribed in bursts, one burst at a time."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from _storm_common.errors import InputError, require_choice, require_integer
from _storm_common.memory import require_memory

_DEFAULT_RANGES = {"burst_size": (1.0, 10.0), "burst_frequency": (0.1, 2.0), "gamma": (0.1, 0.7)}
_MAX_BURSTS_PER_GENE = 1e7


def simulate_bursts(
    *,
    n_cells: int = 3000,
    n_genes: int = 500,
    durations: Sequence[float] = (2.0,),
    burst_size: ArrayLike | None = None,
    burst_frequency: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
    extrinsic_variance: float = 0.0,
    extrinsic_target: str = "frequency",
    efficiency: float = 1.0,
    background: float = 0.0,
    size_spread: float = 0.3,
    seed: int = 0,
) -> ad.AnnData:
    """Simulate a labeling experiment on genes that burst, at their steady state.

    Parameters
    ----------
    durations
        Labeling durations in hours, shared equally among the cells.
    burst_size, burst_frequency, gamma
        One number, or one for each gene. By default they are drawn log-uniformly: 1 to 10 detected
        molecules, 0.1 to 2 bursts per hour, and 0.1 to 0.7 per hour.
    extrinsic_variance
        The variance of a gamma-distributed factor of mean 1, drawn for each gene in each cell.
    extrinsic_target
        What that factor multiplies: "frequency" or "size".
    efficiency, background
        The probabilities that a new and an old molecule read as labeled.
    size_spread
        The standard deviation of the log size factors.

    Returns
    -------
    The layers `new` and `total`, with `obs["duration"]` in hours. The true values are in the
    columns of `obs` and `var` that start with `true_`.
    """
    require_integer("n_cells", n_cells)
    require_integer("n_genes", n_genes)
    require_choice("extrinsic_target", extrinsic_target, ("frequency", "size"))
    if not (0 <= background < efficiency <= 1 and extrinsic_variance >= 0):
        raise InputError(
            "Expected 0 <= background < efficiency <= 1 and extrinsic_variance >= 0; "
            f"got {background}, {efficiency} and {extrinsic_variance}."
        )
    if not (len(durations) and min(durations) >= 0):
        raise InputError(f"Expected one or more durations, none negative; got {durations!r}.")
    require_memory(40 * n_cells * n_genes, "The simulation", "Lower n_cells or n_genes.")
    rng = np.random.default_rng(seed)
    arguments = {"burst_size": burst_size, "burst_frequency": burst_frequency, "gamma": gamma}
    var = pd.DataFrame(
        {name: _choose_parameter(rng, name, value, n_genes) for name, value in arguments.items()}
    )
    duration = rng.permutation(np.resize(np.asarray(durations, dtype=float), n_cells))
    if (burst_count := var["burst_frequency"].max() * duration.sum()) > _MAX_BURSTS_PER_GENE:
        raise InputError(
            f"Expected at most {_MAX_BURSTS_PER_GENE:.0e} bursts of a gene; this needs "
            f"{burst_count:.0e}. Lower n_cells or burst_frequency."
        )
    size_factor = rng.lognormal(0, size_spread, n_cells)

    labeled, total = np.empty((2, n_genes, n_cells), np.float32)
    for gene, (size, frequency, decay_rate) in enumerate(var.to_numpy()):
        factor = np.ones(n_cells)
        if extrinsic_variance:
            factor = rng.gamma(1 / extrinsic_variance, extrinsic_variance, n_cells)
        cell_size = size * size_factor * (factor if extrinsic_target == "size" else 1)
        cell_frequency = frequency * (factor if extrinsic_target == "frequency" else 1)
        new, old = _sample_gene(rng, cell_size, cell_frequency, decay_rate, duration)
        labeled[gene] = rng.binomial(new, efficiency) + rng.binomial(old, background)
        total[gene] = new + old

    var["alpha"] = var["burst_size"] * var["burst_frequency"]
    var["extrinsic_variance"] = extrinsic_variance
    obs = pd.DataFrame({"duration": duration, "true_size_factor": size_factor})
    layers = {"new": sparse.csr_matrix(labeled.T), "total": sparse.csr_matrix(total.T)}
    var = var.add_prefix("true_").rename("gene{}".format)
    return ad.AnnData(layers["total"].copy(), obs.rename("cell{}".format), var, layers=layers)


def _choose_parameter(
    rng: np.random.Generator, name: str, value: ArrayLike | None, gene_count: int
) -> np.ndarray:
    log_low, log_high = np.log(_DEFAULT_RANGES[name])
    default = np.exp(rng.uniform(log_low, log_high, gene_count))
    values = default if value is None else np.asarray(value, dtype=float)
    if values.shape not in ((), (gene_count,)) or not (np.isfinite(values) & (values > 0)).all():
        raise InputError(
            f"Expected one positive {name}, or one for each of {gene_count} genes; got {value!r}."
        )
    return np.broadcast_to(values, gene_count)


def _sample_gene(
    rng: np.random.Generator,
    size: np.ndarray,
    frequency: np.ndarray | float,
    gamma: float,
    duration: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's new and old counts. Old counts are negative binomial."""
    cell = np.repeat(np.arange(len(duration)), rng.poisson(frequency * duration))
    molecules = rng.geometric(1 / (1 + size[cell])) - 1
    survivors = rng.binomial(molecules, np.exp(-gamma * rng.uniform(0, duration[cell])))
    old = rng.poisson(rng.gamma(frequency / gamma, size * np.exp(-gamma * duration)))
    return np.bincount(cell, survivors, len(duration)).astype(int), old
