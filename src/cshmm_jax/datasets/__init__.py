"""Simulated and public time courses."""

from cshmm_jax.datasets.public import blood, human_targets, lung
from cshmm_jax.datasets.simulation import simulate

__all__ = ["blood", "human_targets", "lung", "simulate"]
