"""New counts from GRAND-SLAM's fractions, in entries that have only a few reads.

A new read shows a conversion with the `detection` probability. If k of an entry's n reads show one,
the most likely new fraction is k / (n * detection), truncated at 1. Without the truncation, n times
the fraction would be unbiased. With it, a single read counts as 1 at most, and sums are too low.
"""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.special import bdtrc

from _storm_common.errors import InputError

_MIN_ENTRY_COUNT = 20
_ITERATION_COUNT = 5
_MAX_SINGLE_READ_FRACTION = 0.02
"""Of a sample's new counts, for the truncation to be negligible."""

Entries: TypeAlias = Float[np.ndarray, " entries"]


def estimate_new_counts(
    reads: Entries,
    fraction: Entries,
    gene: Int[np.ndarray, " entries"],
    sample: Int[np.ndarray, " entries"],
) -> Entries:
    """Reads times fractions, plus the truncated counts, divided among a gene's old reads."""
    new = reads * fraction.astype(float)
    for sample_index in np.unique(sample[fraction == 1]):
        entries = (sample == sample_index) & (reads > 0)
        detection = _estimate_detection(reads[entries], fraction[entries])
        if detection := detection or _estimate_detection(reads, fraction):
            new[entries] = _restore_truncated(
                reads[entries], new[entries], gene[entries], detection
            )
        elif new[entries & (reads == 1)].sum() > _MAX_SINGLE_READ_FRACTION * new[entries].sum():
            raise InputError(
                "Expected some genes with several reads in a cell. With single reads alone, "
                "GRAND-SLAM's new fractions are too low by an unknown factor. Use its pseudobulk "
                "table."
            )
    return new


def _estimate_detection(reads: Entries, fraction: Entries) -> float | None:
    """From the lowest read count that gives fractions between 0 and 1, where k is mostly 1."""
    is_interior = (fraction > 0) & (fraction < 1)
    for read_count in range(2, 7):
        entries = np.rint(reads) == read_count
        truncated_count = (entries & (fraction == 1)).sum()
        if (entries & is_interior).sum() > max(_MIN_ENTRY_COUNT, truncated_count / 4):
            return min(1.0, 1 / (read_count * float(np.median(fraction[entries & is_interior]))))
    return None


def _restore_truncated(
    reads: Entries, new: Entries, gene: Int[np.ndarray, " entries"], detection: float
) -> Entries:
    is_truncated = new == reads
    n = np.maximum(np.rint(reads[is_truncated]), 1).astype(int)
    min_k = np.ceil(n * detection)
    gene_reads, gene_new = np.bincount(gene, reads).clip(1e-9), np.bincount(gene, new)
    gene_excess = np.zeros_like(gene_new)
    for _ in range(_ITERATION_COUNT):
        new_fraction = np.minimum((gene_new + gene_excess) / gene_reads, 1)
        probability = detection * new_fraction[gene[is_truncated]]
        # The mean of a binomial k, conditional on k >= min_k.
        tail_sum = n * probability * bdtrc(min_k - 2, n - 1, probability)
        mean_k = np.maximum(tail_sum / bdtrc(min_k - 1, n, probability).clip(1e-300), min_k)
        gene_excess = np.bincount(gene[is_truncated], mean_k / detection - n, len(gene_excess))
    gene_old = (gene_reads - gene_new).clip(1e-9)
    return new + (reads - new) * np.minimum(gene_excess / gene_old, 1)[gene]
