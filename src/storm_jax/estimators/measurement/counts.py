"""Labeled and total counts by sample and gene: the only input of the measurement model.

A sample is a set of cells that were labeled together. A population is a set of samples with the
same decay rates: those of one group at one harvest.
"""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from storm_jax.data.batches import sum_counts_by_index
from storm_jax.data.experiment import Experiment, PerCell
from storm_jax.data.labeling import MAD_TO_SD, MAX_CELL_Z_SCORE, LabelingRequest
from storm_jax.data.strata import find_unique_columns

BySample: TypeAlias = Float[np.ndarray, " samples"]
BySampleAndGene: TypeAlias = Float[np.ndarray, "samples genes"]

MAX_POPULATION_COUNT = 32
"""Cells of smaller populations get the mean efficiency, which bounds the cost of a screen."""


class SampleCounts(NamedTuple):
    """Over all genes of the matrix, whichever of them are fitted."""

    sample_index: Int[np.ndarray, " cells"]
    """-1 for a cell that is in no sample."""
    population: Int[np.ndarray, " samples"]
    """Numbered from the largest. -1 for controls that belong to no population."""
    pulse: BySample
    """Hours of labeling: 0 for controls, and infinite where a chase does not state them."""
    chase: BySample
    background: BySampleAndGene
    gain: BySampleAndGene
    """The stated `(efficiency - background) / (1 - background)`."""
    labeled: BySampleAndGene
    total: BySampleAndGene

    @property
    def is_control(self) -> Bool[np.ndarray, " samples"]:
        return self.pulse == 0

    @property
    def fraction(self) -> BySampleAndGene:
        return self.labeled / np.where(self.total > 0, self.total, 1)

    def list_populations(self, with_controls: bool = False) -> list[Int[np.ndarray, " _"]]:
        """The sample indices of each population."""
        is_member = with_controls | ~self.is_control
        return [
            np.flatnonzero(is_member & (self.population == number))
            for number in range(self.population.max() + 1)
        ]

    def count_windows(self, samples: Int[np.ndarray, " _"]) -> int:
        """The number of distinct pairs of pulse and chase hours among `samples`."""
        return len(set(zip(self.pulse[samples], self.chase[samples], strict=True)))

    def restore_dropout(self, dropout: float) -> "SampleCounts":
        """The counts before the fraction `dropout` of the labeled molecules was lost."""
        lost = self.labeled * dropout / (1 - dropout)
        background = restore_fraction(self.background, dropout)
        efficiency = restore_fraction(self.background + (1 - self.background) * self.gain, dropout)
        return self._replace(
            labeled=self.labeled + lost,
            total=self.total + lost,
            background=background,
            gain=(efficiency - background) / (1 - background),
        )


def restore_fraction(fraction: np.ndarray, dropout: float) -> np.ndarray:
    """A labeled fraction before `dropout`."""
    return fraction / (1 - dropout * (1 - fraction))


def count_by_sample(
    experiment: Experiment,
    group: Int[np.ndarray, " cells"],
    request: LabelingRequest,
) -> SampleCounts:
    """One pass over the cells. Cells of `group` -1 are left out, unless they are controls."""
    is_control = request.is_control & (experiment.size_factor > 0)
    is_labeled = experiment.labeled & (group >= 0)
    population = _number_populations(group, experiment.time, is_labeled)
    is_counted = is_control | (is_labeled & (population >= 0))
    # The controls of a population are pooled, whatever their sample.
    sample = np.where(is_control, -1, request.sample)
    keys = np.stack([population, experiment.duration, experiment.chase, sample])
    sample_keys, index = find_unique_columns(keys[:, is_counted])
    sample_index = np.full(len(group), -1)
    sample_index[is_counted] = index

    background, gain = _average_stated_rates(experiment, sample_index)
    summed_index = sample_index
    if request.excludes_outlier_cells and request.cell_counts:
        is_outlier = is_labeled & _find_outlier_cells(sample_index, *request.cell_counts)
        summed_index = np.where(is_outlier, -1, sample_index)
    labeled, total = sum_raw_counts(experiment, summed_index)
    population, pulse, chase, _ = sample_keys
    return SampleCounts(
        sample_index, population.astype(int), pulse, chase, background, gain, labeled, total
    )


def _find_outlier_cells(
    sample_index: Int[np.ndarray, " cells"], labeled: PerCell, total: PerCell
) -> Bool[np.ndarray, " cells"]:
    """Find the cells whose labeled count is far from that of their sample's typical cell."""

    def compute_sample_median(values: PerCell) -> PerCell:
        return pd.Series(values).groupby(sample_index).transform("median").to_numpy()

    expected = total * compute_sample_median(labeled / total.clip(1e-9))
    residual = (labeled - expected) / np.sqrt(expected + 1)
    scale = np.maximum(1, MAD_TO_SD * compute_sample_median(np.abs(residual)))
    return np.abs(residual) > MAX_CELL_Z_SCORE * scale


def _average_stated_rates(
    experiment: Experiment, sample_index: Int[np.ndarray, " cells"]
) -> tuple[BySampleAndGene, BySampleAndGene]:
    """Each sample's `background` and `gain`, as averages over its cells."""
    factors, cells = experiment.get_gene_factors(), sample_index >= 0
    index, size = sample_index[cells], experiment.size_factor[cells]
    weight = size / np.bincount(index, size)[index]

    def average(values: PerCell, table: np.ndarray) -> BySampleAndGene:
        shape = (index.max() + 1, len(table))
        return (
            sparse.csr_array((weight * values[cells], (index, factors.row[cells])), shape) @ table
        )

    background = average(experiment.background, factors.background)
    gain = average(experiment.efficiency - experiment.background, factors.gain)
    return background, gain / (1 - background)


def sum_raw_counts(
    experiment: Experiment, sample_index: Int[np.ndarray, " cells"]
) -> tuple[BySampleAndGene, BySampleAndGene]:
    ones = np.ones_like(experiment.size_factor)
    uncorrected = replace(experiment, background=0 * ones, efficiency=ones, gene_factors=None)
    if not experiment.layout.total:
        zeros = np.zeros((sample_index.max() + 1, uncorrected.select_genes(None).n_genes))
        return zeros, zeros
    return sum_counts_by_index(uncorrected, sample_index, sample_index.max() + 1)


def _number_populations(
    group: Int[np.ndarray, " cells"],
    harvest: Float[np.ndarray, " cells"],
    is_labeled: Bool[np.ndarray, " cells"],
) -> Int[np.ndarray, " cells"]:
    _, index = find_unique_columns(np.stack([group, harvest]))
    labeled_count = np.bincount(index, is_labeled)
    rank = np.argsort(np.argsort(-labeled_count, kind="stable"))
    return np.where((labeled_count > 0) & (rank < MAX_POPULATION_COUNT), rank, -1)[index]


def select_deepest_genes(
    total: Float[np.ndarray, " genes"], labeled: Float[np.ndarray, " genes"], max_count: int
) -> Int[np.ndarray, " selected"]:
    """By total count, which unlike the labeled count does not depend on the gene's efficiency."""
    order = np.lexsort((-labeled, -total))
    return order[total[order] > 0][:max_count]
