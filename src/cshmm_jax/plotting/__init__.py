"""Figures of a fit. Each function returns its axes, and leaves showing and saving to the caller."""

from cshmm_jax.plotting.expression import gene_modules, genes, heatmap
from cshmm_jax.plotting.tfs import onsets, tf_activity, tf_heatmap
from cshmm_jax.plotting.trees import convergence, tree

__all__ = [
    "convergence",
    "gene_modules",
    "genes",
    "heatmap",
    "onsets",
    "tf_activity",
    "tf_heatmap",
    "tree",
]
