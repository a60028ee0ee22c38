"""Simulated experiments with a known truth, and public ones."""

from storm_jax.datasets.bursts import simulate_bursts
from storm_jax.datasets.decay import simulate_decay
from storm_jax.datasets.public import calu3, k562, rpe1, t_cells
from storm_jax.datasets.reactions import gillespie
from storm_jax.datasets.simulation import simulate, simulate_tfs

__all__ = [
    "calu3",
    "gillespie",
    "k562",
    "rpe1",
    "simulate",
    "simulate_bursts",
    "simulate_decay",
    "simulate_tfs",
    "t_cells",
]
