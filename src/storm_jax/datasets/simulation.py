"""Simulated labeling experiments with a known truth."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.errors import require_choice, require_integer
from _storm_common.memory import require_memory
from storm_jax.datasets.expression import History, build_time_grid, sample_counts
from storm_jax.datasets.scenarios import SCENARIOS, assign_cell_types, sample_typical_rates

_COUNTS_PER_GENE = 2.3
_PAPER_DURATIONS = {"pulse": (0.25, 0.5, 0.75, 1.0), "bifurcation": (1.0,)}
_TIME_COURSE_SCENARIOS = ("time_course", "uneven_time_course")
_DEFAULT_DURATIONS = (0.25, 0.5, 0.75, 1.0, 2.0, 3.0)
_FORK_HOURS, _END_HOURS = 8.0, 16.0
_ONSET_RANGES = {"Progenitor": (1.5, 7.0), "Fate A": (9.0, 14.0), "Fate B": (9.0, 14.0)}
"""The hours between which the two active TFs of each cell type act."""
_INACTIVE_TF_COUNT = 24
_TARGETS_PER_TF = 25
_RESPONDING_TARGETS_PER_TF = 20
_ONSET_SD_HOURS = 0.2


def simulate(
    scenario: str = "two_branches",
    *,
    n_cells: int = 3000,
    n_genes: int = 1000,
    durations: Sequence[float] | np.ndarray | None = None,
    splicing: bool = False,
    depth: float | None = None,
    size_spread: float | None = None,
    dispersion: float = 0.0,
    p_off: float = 0.0,
    seed: int = 0,
) -> ad.AnnData:
    """Simulate a labeling experiment.

    Parameters
    ----------
    scenario
        "two_branches", "stationary", "stimulus", "cell_cycle", "on_off" (genes start
        without RNA and switch off), or the paper's "pulse" and "bifurcation". "time_course" has
        harvests 2 h apart in `obs["time"]`, labeled for 30 min, with 600 counts a cell; in
        "uneven_time_course" the cells of a harvest differ in their response.
    durations
        Labeling durations in hours, shared equally among the cells. By default the paper's for
        its two scenarios, and otherwise six from 0.25 to 3.
    splicing
        Give the layers `uu`, `ul`, `su` and `sl` instead of `new` and `total`.
    depth
        The median cell's total count. By default 2.3 for each gene; "pulse" and "on_off" keep
        every molecule.
    size_spread
        The standard deviation of the log size factors: 0.3, or 0 in the paper's scenarios.
    dispersion
        Negative-binomial dispersion, drawn apart for new and old RNA.
    p_off
        The probability that a gene is silent in a cell. The truth is that of the other cells.

    Returns
    -------
    Counts, with `obs["duration"]` in hours. The truth is in the columns of `obs` and `var` that
    start with `true_`, and in the layer `true_velocity` (of total RNA).
    """
    require_choice("scenario", scenario, SCENARIOS)
    require_memory(40 * n_cells * n_genes, "The simulation", "Lower n_cells or n_genes.")
    rng = np.random.default_rng(seed)
    history, gamma, beta, obs = SCENARIOS[scenario](rng, n_cells, n_genes)
    if scenario in _TIME_COURSE_SCENARIOS:
        depth, durations = depth or 600, (0.5,) if durations is None else durations
    if durations is None:
        durations = _PAPER_DURATIONS.get(scenario, _DEFAULT_DURATIONS)
    if depth is None and scenario not in ("pulse", "on_off"):
        depth = _COUNTS_PER_GENE * n_genes
    if size_spread is None:
        size_spread = 0.0 if scenario in _PAPER_DURATIONS else 0.3
    adata = sample_counts(
        history,
        np.stack([beta, gamma] if splicing else [gamma], axis=1),
        rng,
        durations=durations,
        depth=depth,
        size_spread=size_spread,
        dispersion=dispersion,
        p_off=p_off,
    )
    for name, values in obs.items():
        adata.obs[name] = pd.Categorical(values) if values.dtype.kind == "U" else values
    return adata


def simulate_tfs(
    *,
    n_cells: int = 3000,
    n_genes: int = 1000,
    durations: Sequence[float] = (0.5, 1.0, 2.0),
    depth: float | None = None,
    dispersion: float = 0.0,
    seed: int = 0,
) -> tuple[ad.AnnData, pd.DataFrame]:
    """Simulate a labeled trunk of 8 h and two branches of 8 h, with two TFs acting on each.

    Of a TF's 25 listed targets, 20 respond, each within about 0.2 h of it. Another 24 TFs are
    inactive, and a third of the other genes switch at any time. The options are as in `simulate`.

    Returns
    -------
    Counts, as `simulate` gives them, and the table of targets. `uns["true_tfs"]` has the `tf`,
    `cell_type`, `direction` and `hours` of the six that act.
    """
    active_count = 2 * len(_ONSET_RANGES)
    target_count = active_count * _TARGETS_PER_TF
    require_integer("n_genes", n_genes, 2 * target_count)
    require_memory(40 * n_cells * n_genes, "The simulation", "Lower n_cells or n_genes.")
    rng = np.random.default_rng(seed)
    gamma, _, alpha = sample_typical_rates(rng, n_genes)
    switch_time, branch = rng.uniform(0, _END_HOURS - 2, n_genes), rng.integers(2, size=n_genes)
    sign = rng.choice([-1, 0, 1], n_genes, p=[1 / 6, 2 / 3, 1 / 6])

    targets = list(rng.permutation(n_genes)[:target_count].reshape(active_count, -1))
    active_tfs = []
    for index, cell_type in enumerate(np.repeat([*_ONSET_RANGES], 2)):
        hours, direction = rng.uniform(*_ONSET_RANGES[cell_type]), (1, -1)[index % 2]
        genes = targets[index][:_RESPONDING_TARGETS_PER_TF]
        switch_time[genes] = rng.normal(hours, _ONSET_SD_HOURS, len(genes))
        branch[genes], sign[genes] = cell_type == "Fate B", direction
        active_tfs.append((f"TF{index}", cell_type, direction, hours))
    for _ in range(_INACTIVE_TF_COUNT):
        targets.append(rng.choice(n_genes, _TARGETS_PER_TF, replace=False))

    fold = rng.uniform(3, 10, n_genes) ** (sign / 2)
    is_on_lineage = (switch_time < _FORK_HOURS) | (branch == np.arange(2)[:, None])
    has_switched = (build_time_grid(_END_HOURS) > switch_time) & is_on_lineage
    time, lineage = rng.uniform(0, _END_HOURS, n_cells), rng.integers(2, size=n_cells)
    adata = sample_counts(
        History(alpha * np.where(has_switched, fold, 1 / fold), alpha / fold, time, lineage),
        gamma[:, None],
        rng,
        durations=durations,
        depth=_COUNTS_PER_GENE * n_genes if depth is None else depth,
        size_spread=0.3,
        dispersion=dispersion,
        p_off=0.0,
    )
    cell_types = assign_cell_types(time > _FORK_HOURS, lineage)["cell_type"]
    adata.obs["cell_type"] = pd.Categorical(cell_types)
    columns = ["tf", "cell_type", "direction", "hours"]
    adata.uns["true_tfs"] = pd.DataFrame(active_tfs, columns=columns)
    source = np.repeat([f"TF{index}" for index in range(len(targets))], _TARGETS_PER_TF)
    return adata, pd.DataFrame({"source": source, "target": adata.var_names[np.ravel(targets)]})
