"""The duration of each phase of a process, according to the velocity."""

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float

from _storm_common.annotations import get_obs_column
from _storm_common.errors import InputError
from storm_jax.tools.record import find_velocity_key, read_fit, read_rates
from storm_jax.tools.velocity_analysis import get_motion_layers, read_cell_order
from storm_jax.velocity.phases import compute_labeling_gain, integrate_phase_durations

_PAPER_NEIGHBOR_COUNT = 300


def phase_durations(
    vel: ad.AnnData,
    *,
    order: str,
    phase: str,
    n_neighbors: int | None = None,
    step: float = 0.01,
    stop: float = 0.88,
) -> pd.DataFrame:
    """The hours that each phase takes, by following the velocity from the earliest cells.

    Unlike the paper's method, each step is projected back onto the trajectory of the cells.

    Parameters
    ----------
    vel
        From `velocity`.
    order
        A column of `obs` with each cell's position along the process, such as the cell cycle.
    phase
        A column of `obs` with each cell's phase.
    n_neighbors
        How many cells give the velocity and the phase at each step. By default the paper's 300,
        or a tenth of the cells if that is fewer.
    step
        In hours.
    stop
        The quantile of `order` at which to stop.

    Returns
    -------
    A row per phase, in order: `phase`, `hours`, and `covered`, the fraction of the phase's cells
    between the start and the stop. Where that is below 1, `hours` is only part of the phase.
    """
    expression, velocity = get_motion_layers(vel)
    rank = (pd.Series(read_cell_order(vel, order)).rank().to_numpy() - 0.5) / vel.n_obs
    phases = pd.Categorical(get_obs_column(vel, phase, "phase")).remove_unused_categories()
    if missing_count := phases.isna().sum():
        raise InputError(f"Expected a phase for each cell; {missing_count} have none in {phase!r}.")
    k = min(_PAPER_NEIGHBOR_COUNT, 1 + vel.n_obs // 10) if n_neighbors is None else n_neighbors
    if not (isinstance(k, int | np.integer) and 0 < k <= vel.n_obs // 2):
        raise InputError(f"Expected n_neighbors from 1 to half the {vel.n_obs} cells; got {k!r}.")
    if not (step > 0 and k / vel.n_obs < stop < 1):
        raise InputError(
            f"Expected a positive step, and stop below 1 but beyond the first {k} cells; "
            f"got {step} and {stop}."
        )
    codes = phases.codes.astype(int)
    result = integrate_phase_durations(
        expression,
        velocity,
        _compute_velocity_gain(vel),
        rank,
        codes,
        k=int(k),
        step=step,
        stop=stop,
    )
    table = pd.DataFrame({"phase": phases.categories, **result._asdict()})
    median_rank = pd.Series(rank).groupby(codes).median()
    return table.iloc[median_rank.argsort()].reset_index(drop=True)


def _compute_velocity_gain(vel: ad.AnnData) -> Float[np.ndarray, " genes"]:
    """Return 1, except for the paper's cell-specific formula, which underestimates speed."""
    key = find_velocity_key(vel)
    if key is None or (record := read_fit(vel, key).velocity) is None:
        return np.ones(vel.n_vars)
    if not (record.method == "pooled" and record.kind == "total" and record.cell_specific):
        return np.ones(vel.n_vars)
    duration, size_factor = (
        get_obs_column(vel, f"{key}_{name}", "the fit").to_numpy(float)
        for name in ("duration", "size_factor")
    )
    return compute_labeling_gain(
        read_rates(vel, key)["gamma"].to_numpy(float), duration, size_factor
    )
