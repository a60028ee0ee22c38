"""Histories of transcription for the scenarios of `simulate`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from storm_jax.datasets.expression import History, build_time_grid

CYCLE_PHASES = {"G1-S": 6.0, "S": 8.0, "G2-M": 4.0, "M": 1.0, "M-G1": 2.0}
"""Hours in each phase of the RPE1 cell cycle."""


class Scenario(NamedTuple):
    history: History
    gamma: Float[np.ndarray, " genes"]
    beta: Float[np.ndarray, " genes"]
    obs: dict[str, np.ndarray]


def _build_stationary(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """Every gene is at its steady state."""
    gamma, beta, alpha = sample_typical_rates(rng, n_genes)
    course = np.tile(alpha, build_time_grid(0).shape)
    history = History(course, alpha, np.zeros(n_cells), np.zeros(n_cells, int))
    return Scenario(history, gamma, beta, {})


def _build_two_branches(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """A trunk of 6 h and two branches of 6 h. Half the genes switch up or down 3- to 10-fold."""
    gamma, beta, alpha = sample_typical_rates(rng, n_genes)
    switch_time, branch = rng.uniform(0, 10, n_genes), rng.integers(2, size=n_genes)
    is_on_lineage = (switch_time < 6) | (branch == np.arange(2)[:, None])
    initial_alpha, final_alpha = _sample_switches(rng, alpha)
    has_switched = (build_time_grid(12) > switch_time) & is_on_lineage
    course = np.where(has_switched, final_alpha, initial_alpha)
    time, lineage = rng.uniform(0, 12, n_cells), rng.integers(2, size=n_cells)
    history = History(course, initial_alpha, time, lineage)
    return Scenario(history, gamma, beta, assign_cell_types(time > 6, lineage))


def _build_stimulus(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """Samples at 0 to 8 h after a stimulus. Half the genes respond, some transiently."""
    gamma, beta, alpha = sample_typical_rates(rng, n_genes)
    start = rng.exponential(1.0, n_genes)
    end = start + rng.uniform(1, 12, n_genes)
    initial_alpha, response_alpha = _sample_switches(rng, alpha)
    hours = build_time_grid(12)
    course = np.where((hours > start) & (hours < end), response_alpha, initial_alpha)
    nominal_time = rng.choice([0.0, 1.0, 2.0, 4.0, 6.0, 8.0], n_cells)
    time = (nominal_time * rng.lognormal(0, 0.2, n_cells)).clip(max=12)
    history = History(course, initial_alpha, time, np.zeros(n_cells, int))
    return Scenario(history, gamma, beta, {"hours_stimulated": nominal_time})


def _build_time_course(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """The responses of "stimulus", harvested every 2 h. The cells of a harvest are identical."""
    history, gamma, beta, _ = _build_stimulus(rng, n_cells, n_genes)
    harvest = rng.choice([0.0, 2.0, 4.0, 6.0, 8.0], n_cells)
    return Scenario(history._replace(time=harvest), gamma, beta, {"time": harvest})


def _build_uneven_time_course(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """As "time_course", but a third of the cells respond weakly, and a third in half the genes."""
    history, gamma, beta, obs = _build_time_course(rng, n_cells, n_genes)
    strength = np.ones((3, n_genes)) * [[1], [0.4], [1]]
    strength[2] = rng.integers(2, size=n_genes)
    course = history.initial_alpha * (history.alpha / history.initial_alpha) ** strength
    lineage = rng.integers(3, size=n_cells)
    obs["response"] = np.array(["full", "weak", "partial"])[lineage]
    return Scenario(history._replace(alpha=course, lineage=lineage), gamma, beta, obs)


def _build_cell_cycle(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """A 21-hour cycle, observed in its third period. Half the genes peak once per period."""
    gamma, beta, alpha = sample_typical_rates(rng, n_genes)
    phase_ends = np.cumsum(list(CYCLE_PHASES.values()))
    period = phase_ends[-1]
    amplitude = rng.uniform(0.6, 1.5, n_genes) * (np.arange(n_genes) % 2)
    wave = np.cos(2 * np.pi * (build_time_grid(3 * period) / period - rng.random(n_genes)))
    age = rng.uniform(0, period, n_cells)
    course = alpha * np.exp(amplitude * wave)
    history = History(course, alpha, 2 * period + age, np.zeros(n_cells, int))
    phase = np.array(list(CYCLE_PHASES))[np.searchsorted(phase_ends, age)]
    return Scenario(history, gamma, beta, {"phase": phase, "cycle_position": age / period})


def _build_pulse(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """The paper's pulse simulation: genes start without RNA, and switch off permanently."""
    alpha, gamma = rng.uniform(0.5, 1.5, n_genes), rng.uniform(0.01, 0.51, n_genes)
    course = alpha * (build_time_grid(20) < 0.5 * rng.random(n_genes) / gamma)
    time = rng.uniform(1, 20, n_cells)
    history = History(course, np.zeros(n_genes), time, np.zeros(n_cells, int))
    _, beta, _ = sample_typical_rates(rng, n_genes)
    return Scenario(history, gamma, beta, {})


def _build_on_off(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """Genes start without RNA, approach 20 to 80 spliced counts, and switch off after 3 to 12 h."""
    gamma, beta, _ = sample_typical_rates(rng, n_genes)
    alpha = gamma * rng.uniform(20, 80, n_genes)
    course = alpha * (build_time_grid(20) < rng.uniform(3, 12, n_genes))
    time = rng.uniform(1, 20, n_cells)
    history = History(course, np.zeros(n_genes), time, np.zeros(n_cells, int))
    return Scenario(history, gamma, beta, {})


def _build_bifurcation(rng: np.random.Generator, n_cells: int, n_genes: int) -> Scenario:
    """The paper's bifurcation: latent factors drift along a tree and drive transcription."""
    factor_count, hours = 8, build_time_grid(20)
    trunk, branches = rng.normal(size=factor_count), rng.normal(size=(2, factor_count))
    factors = (hours.clip(max=10) * trunk + (hours - 10).clip(0) * branches) / 10
    shape = (factor_count, n_genes)
    loadings = rng.normal(size=shape) * (rng.random(shape) < 0.3)
    gamma, beta = rng.uniform(0.05, 0.5, n_genes), rng.uniform(0.5, 5, n_genes)
    scale, offset = gamma * rng.lognormal(0, 0.5, n_genes), rng.normal(size=n_genes)
    course = scale * np.logaddexp(0, offset + factors @ loadings)
    time, lineage = rng.uniform(1, 20, n_cells), rng.integers(2, size=n_cells)
    history = History(course, scale * np.logaddexp(0, offset), time, lineage)
    return Scenario(history, gamma, beta, assign_cell_types(time > 10, lineage))


def sample_typical_rates(rng: np.random.Generator, n_genes: int) -> tuple[np.ndarray, ...]:
    """Return gamma, beta and alpha, with half-lives of 0.9 to 9 h and a 50-fold range of RNA."""
    gamma = np.exp(rng.uniform(np.log(0.08), np.log(0.8), n_genes))
    beta = np.exp(rng.uniform(np.log(1.0), np.log(5.0), n_genes))
    return gamma, beta, gamma * rng.lognormal(0, 1, n_genes)


def _sample_switches(rng: np.random.Generator, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return transcription before and after a switch that affects the genes of odd index."""
    fold = rng.uniform(3, 10, len(alpha)) ** rng.choice([-0.5, 0.5], len(alpha))
    fold[::2] = 1
    return alpha / fold, alpha * fold


def assign_cell_types(has_branched: np.ndarray, lineage: np.ndarray) -> dict[str, np.ndarray]:
    names = np.array(["Progenitor", "Fate A", "Fate B"])
    return {"cell_type": names[has_branched * (1 + lineage)]}


SCENARIOS: dict[str, Callable[[np.random.Generator, int, int], Scenario]] = {
    "two_branches": _build_two_branches,
    "stationary": _build_stationary,
    "stimulus": _build_stimulus,
    "time_course": _build_time_course,
    "uneven_time_course": _build_uneven_time_course,
    "cell_cycle": _build_cell_cycle,
    "on_off": _build_on_off,
    "pulse": _build_pulse,
    "bifurcation": _build_bifurcation,
}
