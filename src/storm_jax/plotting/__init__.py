"""`storm.pl`: figures. Each takes `ax=` and returns its axes."""

from storm_jax.plotting.bars import enrichment, phase_durations
from storm_jax.plotting.cell_values import gene_on_embedding, gene_rates, heatmap, phase_portrait
from storm_jax.plotting.comparison import perturbations, synthesis_and_stability, volcano
from storm_jax.plotting.conversions import conversions
from storm_jax.plotting.counts import bursts, new_counts, totals
from storm_jax.plotting.hours import tree_in_hours
from storm_jax.plotting.label_check import check_labels
from storm_jax.plotting.rates import compare_fits, half_lives, robustness
from storm_jax.plotting.single_gene import gene_by_condition, gene_fit, loss_landscape, time_course
from storm_jax.plotting.streamlines import streamlines
from storm_jax.plotting.velocity_genes import velocity_genes

__all__ = [
    "bursts",
    "check_labels",
    "compare_fits",
    "conversions",
    "enrichment",
    "gene_by_condition",
    "gene_fit",
    "gene_on_embedding",
    "gene_rates",
    "half_lives",
    "heatmap",
    "loss_landscape",
    "new_counts",
    "perturbations",
    "phase_durations",
    "phase_portrait",
    "robustness",
    "streamlines",
    "synthesis_and_stability",
    "time_course",
    "totals",
    "tree_in_hours",
    "velocity_genes",
    "volcano",
]
