"""An experiment summed by group, replicate and stratum: the input of an estimator."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Design, Labeling, Strata
from storm_jax.data.sums import CellGeneMask, Sums, compute_sample_sums, pool_sums
from storm_jax.estimators.uncertainty import compute_degrees_of_freedom

_MAX_PADDED_SAMPLE_COUNT = 150
"""With more samples, padded strata cost more memory and time than a compilation for their shape."""


class Grouping(NamedTuple):
    """The group and the replicate of each cell."""

    group: Int[np.ndarray, " cells"]
    """-1 for an excluded cell."""
    replicate: Int[np.ndarray, " cells"]
    reference: int = 0
    successive: bool = False
    """Whether the groups are the harvests of one time course."""

    @classmethod
    def create_single_group(cls, n_cells: int) -> "Grouping":
        return cls(np.zeros(n_cells, int), np.zeros(n_cells, int))

    def select_cells(self, cells: Bool[np.ndarray, " cells"]) -> "Grouping":
        return self._replace(group=np.where(cells, self.group, -1))


class Group(NamedTuple):
    """The cells of one group, and their sums in all and by replicate."""

    cells: Bool[np.ndarray, " cells"]
    sums: Sums
    replicates: dict[int, Sums]

    @property
    def n_cells(self) -> int:
        return int(self.cells.sum())

    @property
    def dof(self) -> float:
        return float(compute_degrees_of_freedom(self.sums.n_cells[0]))


@dataclass(frozen=True)
class Study:
    """An experiment with its groups, its strata and their sums."""

    experiment: Experiment
    grouping: Grouping
    strata: Strata
    groups: dict[int, Group]
    seed: int

    @classmethod
    def from_experiment(
        cls,
        experiment: Experiment,
        grouping: Grouping,
        lag: float,
        totals: bool = True,
        seed: int = 0,
    ) -> "Study":
        """Counts are corrected only to the cells' mean efficiency, which the design carries."""
        cells, background = grouping.group >= 0, experiment.background
        signal = experiment.efficiency - background
        mean_efficiency = np.average(
            (signal / (1 - background))[cells], weights=experiment.size_factor[cells]
        )
        experiment = replace(experiment, efficiency=background + signal / mean_efficiency)
        strata = Strata.from_experiment(experiment, cells)
        if (grouping.group.max() + 1) * (grouping.replicate.max() + 1) > _MAX_PADDED_SAMPLE_COUNT:
            strata = strata._replace(design=strata.design.take_strata(np.arange(strata.used_count)))
        groups = sum_groups(experiment, strata, grouping, totals)
        study = cls(experiment, grouping, strata, groups, seed)
        return study.replace_labeling(Labeling(mean_efficiency, lag))

    @property
    def design(self) -> Design:
        return self.strata.design

    def include_all_genes(self) -> "Study":
        """The study of every gene, so that shared parameters do not depend on `genes=`."""
        if self.experiment.genes is None:
            return self
        experiment = self.experiment.select_genes(None)
        groups = sum_groups(experiment, self.strata, self.grouping)
        return replace(self, experiment=experiment, groups=groups)

    def replace_labeling(self, labeling: Labeling, **design_fields: Any) -> "Study":
        design = self.design._replace(labeling=labeling, **design_fields)
        return replace(self, strata=self.strata._replace(design=design))


def sum_groups(
    experiment: Experiment,
    strata: Strata,
    grouping: Grouping,
    totals: bool = True,
    where: CellGeneMask | None = None,
) -> dict[int, Group]:
    """Sum every group that has cells, in one pass."""
    is_included = grouping.group >= 0
    replicate_count = grouping.replicate.max() + 1
    codes = (grouping.group * replicate_count + grouping.replicate)[is_included]
    sample = np.full_like(grouping.group, -1)
    sample_codes, sample[is_included] = np.unique(codes, return_inverse=True)
    strata = strata.select_cells(is_included)
    sample_sums = compute_sample_sums(experiment, strata, sample, totals, where)

    replicates_by_group: dict[int, dict[int, Sums]] = {}
    for code, sums in zip(sample_codes, sample_sums, strict=True):
        group_index, replicate_index = divmod(int(code), int(replicate_count))
        replicates_by_group.setdefault(group_index, {})[replicate_index] = sums
    return {
        index: Group(grouping.group == index, pool_sums(replicates.values()), replicates)
        for index, replicates in replicates_by_group.items()
    }
