"""Screen for genes whose differences between cells come from decay, before any rate is fitted.

Tracing cells back assumes one gamma per gene, and genes that violate this bias the traced motion.
With a constant gamma, RNA follows transcription with a delay, so old RNA varies no more than new
RNA does. Where it varies much more, the gene's decay rate must differ between cells.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from storm_jax.data.experiment import Cells, Experiment

_MIN_VARIANCE_RATIO = 4.0  # Of old to new RNA, each relative to its squared mean.
_MIN_CHI_SQUARE = 3.0  # Per degree of freedom, for old RNA that varies at all.
_MAX_EXCLUDED_FRACTION = 0.6  # Of the genes whose old RNA varies.


def screen_clusters(
    experiment: Experiment, cluster: Int[np.ndarray, " cells"]
) -> Bool[np.ndarray, " genes"]:
    """Apply `find_decay_driven_genes` to the labeled cells of each cluster."""
    membership = np.eye(cluster.max() + 1)[cluster] * experiment.labeled[:, None]
    new, total = experiment.merge_channels().sum_blocks(
        _sum_clusters, membership, description="Screening genes"
    )
    return find_decay_driven_genes(new, total - new, experiment.size_factor @ membership)


def _sum_clusters(cells: Cells, membership: np.ndarray) -> list[np.ndarray]:
    return [membership.T @ counts for (counts,) in (cells.new, cells.total)]


def find_decay_driven_genes(
    new: Float[np.ndarray, "groups genes"],
    old: Float[np.ndarray, "groups genes"],
    size: Float[np.ndarray, " groups"],
) -> Bool[np.ndarray, " genes"]:
    """Mark such genes, from counts and size factors that are summed over groups of similar cells.

    None is marked if most varying genes would be, as when all genes approach a new steady state
    after a change of transcription that preceded the sampled cells.
    """
    is_varying, is_driven = compare_old_and_new_variance(new, old, size)
    return is_driven & (is_driven.sum() <= _MAX_EXCLUDED_FRACTION * is_varying.sum())


def compare_old_and_new_variance(
    new: Float[np.ndarray, "groups genes"],
    old: Float[np.ndarray, "groups genes"],
    size: Float[np.ndarray, " groups"],
) -> tuple[Bool[np.ndarray, " genes"], Bool[np.ndarray, " genes"]]:
    """Mark the genes whose old RNA varies, and those where it varies much more than new RNA."""
    is_occupied = size > 0
    weights = size[is_occupied] / size.sum()

    def compute_relative_variance(counts: np.ndarray) -> np.ndarray:
        fractions = (counts[is_occupied] + weights[:, None]) / (counts.sum(axis=0).clip(0) + 1)
        return weights @ (fractions / weights[:, None] - 1) ** 2

    old_variance = compute_relative_variance(old)
    is_varying = old_variance * old.sum(axis=0) > _MIN_CHI_SQUARE * len(weights)
    is_driven = is_varying & (old_variance > _MIN_VARIANCE_RATIO * compute_relative_variance(new))
    return is_varying, is_driven
