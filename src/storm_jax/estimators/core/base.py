"""The estimator interface. A new estimator is a subclass with `terms`, listed in the registry."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from _storm_common.errors import InputError, format_values
from _storm_common.progress import track_progress
from storm_jax.data.experiment import Experiment
from storm_jax.data.labeling import LabelingRequest
from storm_jax.data.strata import Design, Labeling
from storm_jax.data.sums import Sums
from storm_jax.estimators.core.study import Group, Grouping, Study
from storm_jax.estimators.regression import (
    Estimate,
    Regression,
    Terms,
    Values,
    compute_poisson_r2,
    fit_regression,
)
from storm_jax.estimators.uncertainty import LogRate, PerGene, compute_wald_interval
from storm_jax.models import Baseline, Splicing
from storm_jax.models.channels import Kinetic, Kinetics

_MAX_LOG_GAMMA_ERROR = 0.25
"""The maximum standard error of log gamma in a gene that is selected for velocity."""
EMPTY_MAPPING: Mapping[Any, Any] = MappingProxyType({})


class VelocityStrategy(Enum):
    """How velocity is computed from an estimator's fit."""

    FIELD = auto()
    TIME_COURSE = auto()
    TRAJECTORY = auto()


class LabelingEstimate(NamedTuple):
    """An estimator's own estimate of the efficiency and the lag."""

    labeling: Labeling
    covariance: Float[np.ndarray, "2 2"]


class GroupFit(NamedTuple):
    """The rates of one group of cells."""

    group: Group
    rates: dict[str, LogRate]
    statuses: dict[str, Bool[np.ndarray, " genes"]]
    """A mask of genes for each status other than "ok"."""
    r2: PerGene
    departed: Bool[np.ndarray, " genes"] | None = None
    """The genes that were not at steady state, or None if the estimator does not test that."""
    columns: Mapping[str, np.ndarray] = EMPTY_MAPPING
    """Further columns of `var`."""
    interval_rates: Mapping[str, LogRate] = EMPTY_MAPPING
    """The estimates that the intervals are centred on, if they differ from `rates`."""
    shared_variance: PerGene | float = 0.0
    """Of each log rate, from errors that all genes share. It enters the intervals only."""
    cross_influence: Mapping[int, Mapping[str, np.ndarray]] = EMPTY_MAPPING
    """Each log rate's derivative in the sums of the other groups that it depends on, by index."""
    curves: Mapping[str, Float[np.ndarray, "genes knots"]] = EMPTY_MAPPING
    """Entries of `varm`."""
    cells: Mapping[str, np.ndarray] = EMPTY_MAPPING
    """Entries of `obs` (one dimension) and `obsm` (two)."""
    stored: Mapping[str, Any] = EMPTY_MAPPING
    """Entries of the stored record, in the layout of `uns`."""
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What the result depends on and these data cannot test. They are logged with the summary."""


@dataclass(frozen=True)
class Estimator:
    """An estimator owns its design checks, its terms, its intervals and its velocity strategy."""

    kinetics: Kinetics

    name: ClassVar[str]
    supported_kinetics: ClassVar[tuple[Kinetics, ...]] = (Baseline, Splicing)
    input_names: ClassVar[tuple[str, ...]] = ()
    """The fields that are set from the AnnData and the options, such as "ordering"."""
    velocity_strategy: ClassVar[VelocityStrategy | None] = VelocityStrategy.FIELD
    reads_old: ClassVar[bool] = True
    """If False, rates come from the change of labeled counts over several durations."""
    reads_time: ClassVar[bool] = False
    is_chase: ClassVar[bool] = False
    """Whether durations are times since the label was washed out."""
    constant_alpha: ClassVar[bool] = False
    """Whether all cells share one alpha, as a model's `log_prob` assumes."""
    estimates_labeling: ClassVar[bool] = False
    """Whether the efficiency and the lag are estimated by default."""
    excludes_outlier_cells: ClassVar[bool] = False
    """Whether the rates omit cells whose old RNA is far from what their state predicts."""
    fallback_warning: ClassVar[str] = ""
    """The warning that is logged if method="auto" selects this estimator."""
    min_cell_count: ClassVar[int] = 1

    @staticmethod
    def terms(model: Kinetic, design: Design, values: Values, inputs: Any) -> Terms:
        """The observed and expected counts of one gene."""
        raise NotImplementedError

    @property
    def regression(self) -> Regression:
        return Regression(self.terms, self.kinetics, self.kinetics.rate_names)

    def configure(self, **inputs: Any) -> "Estimator":
        """A copy with the fields in `input_names` set."""
        return replace(self, **inputs)

    def is_applicable(self, experiment: Experiment) -> bool:
        """Whether method="auto" may select this estimator."""
        return False

    def get_usable_cells(self, experiment: Experiment) -> Bool[np.ndarray, " cells"]:
        return experiment.labeled

    def get_durations(self, experiment: Experiment) -> Float[np.ndarray, " cells"]:
        """The hours that the user passed as `duration`."""
        return experiment.chase if self.is_chase else experiment.duration

    def select_groups(self, experiment: Experiment, grouping: Grouping) -> Grouping:
        """Exclude the cells and groups that cannot be fitted. Raise InputError if none remain."""
        cells, durations = self.get_usable_cells(experiment), self.get_durations(experiment)
        if not cells.any():
            raise InputError("Expected labeled cells; every cell has duration 0 or no counts.")
        if self.reads_old and not experiment.layout.total:
            raise InputError(
                f"Expected total or old counts for method={self.name!r}; the layers hold only new "
                "ones. Name them with layers=, or use method='transient'."
            )
        if cells.sum() < self.min_cell_count:
            raise InputError(
                f"Expected at least {self.min_cell_count} labeled cells for method={self.name!r}; "
                f"got {cells.sum()}. Use method='steady_state'."
            )
        grouping = grouping.select_cells(cells)
        if not self.reads_old:
            with_several_durations = [
                index
                for index in np.unique(grouping.group[grouping.group >= 0])
                if np.ptp(durations[grouping.group == index]) > 0
            ]
            grouping = grouping.select_cells(np.isin(grouping.group, with_several_durations))
        if (grouping.group < 0).all():
            raise InputError(
                f"Expected a group with at least two durations for method={self.name!r}; the cells "
                f"have {format_values(np.unique(durations[cells]))} h. With one duration, use "
                "method='steady_state' with model='baseline' or 'splicing', and total counts."
            )
        return grouping

    def prepare(self, study: Study) -> "Estimator":
        """A copy with any data that all groups share beyond the sums."""
        return self

    def estimate_labeling(self, study: Study, request: LabelingRequest) -> LabelingEstimate | None:
        """A replacement for the measurement model's common scale, if the estimator measures it."""
        return None

    def fit(self, study: Study) -> dict[int, GroupFit]:
        groups = track_progress(study.groups.items(), "Fitting groups", len(study.groups))
        return {index: self.fit_group(study, group) for index, group in groups}

    def fit_group(self, study: Study, group: Group) -> GroupFit:
        return self.build_fit(study, group, self.estimate(study.design, group.sums))

    def estimate(self, design: Design, sums: Sums) -> Estimate:
        """Estimate rates from sums alone. This is pure, and differentiable within a transform."""
        return fit_regression(self.regression, design, sums)

    def build_fit(self, study: Study, group: Group, estimate: Estimate) -> GroupFit:
        counts = group.sums.total if self.reads_old else group.sums.new
        statuses = {
            "no_counts": counts.sum(axis=(1, 2)) <= 0,
            "not_converged": ~estimate.converged,
            "at_bound": estimate.at_bound,
        }
        r2 = compute_poisson_r2(group.sums, estimate.labeled)
        if np.ptp(study.strata.level[group.cells]) == 0:
            r2 = np.full_like(r2, np.nan)
        return GroupFit(group, estimate.rates, statuses, r2)

    def compute_interval(
        self, study: Study, group: Group, rate: PerGene, variance: PerGene
    ) -> tuple[PerGene, PerGene]:
        """The 95% interval of `rate`, from the `variance` of its log."""
        durations = self.get_durations(study.experiment)[group.cells]
        horizon = None if self.reads_old else np.std(durations)
        return compute_wald_interval(rate, variance, group.dof, horizon)

    def select_genes(
        self, fit: GroupFit, usable: Bool[np.ndarray, " genes"], share: float
    ) -> Bool[np.ndarray, " genes"]:
        """The `usable` genes whose gamma is precise enough for velocity."""
        return usable & (fit.rates["gamma"].variance <= _MAX_LOG_GAMMA_ERROR**2)


def select_best_fitting(
    fit: GroupFit, usable: Bool[np.ndarray, " genes"], share: float
) -> Bool[np.ndarray, " genes"]:
    """The paper's selection: the `usable` genes of highest r2, as a `share` of all with one."""
    has_r2 = np.isfinite(fit.r2) & ~fit.statuses["no_counts"]
    selected_count = int(np.ceil(share * has_r2.sum() - 1e-9))
    highest_r2 = np.sort(fit.r2[has_r2 & usable])[::-1][:selected_count]
    return has_r2 & usable & (fit.r2 >= highest_r2.min(initial=np.inf))
