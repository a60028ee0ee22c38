"""The estimators that assume constant transcription: steady state, transient and chase."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from _storm_common.solver import Solution
from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Design
from storm_jax.data.sums import EXPOSURE, NEW, TOTAL, Sums
from storm_jax.estimators.core.base import Estimator, GroupFit, select_best_fitting
from storm_jax.estimators.core.study import Group, Study
from storm_jax.estimators.regression import (
    LOG_BOUNDS,
    Terms,
    Values,
    compute_labeled_mean,
    fit_regression,
    linearise_rates,
    profile_alpha,
    replace_alpha,
)
from storm_jax.estimators.uncertainty import PerGene, compute_wald_interval
from storm_jax.models import Baseline
from storm_jax.models.channels import Channels, Kinetic, compute_old_mean, compute_steady_total
from storm_jax.models.poisson import clip_to_positive

_MAX_BATCH_GENE_COUNT = 1 << 18
_REWEIGHTING_COUNT = 2
_MAX_STEADY_VARIANCE_RATIO = 3.0
"""Of a gene's totals between chase times, to their variance within, for them to count as steady."""


class SteadyState(Estimator):
    """Rates from new and old counts, if transcription and decay are in balance."""

    name = "steady_state"
    constant_alpha = True
    estimates_labeling = True
    fallback_warning = (
        "past states need many single cells and genes, so every gene is taken to be at steady "
        "state. If the samples were stimulated, give the hours since then as time=."
    )

    @staticmethod
    def terms(model: Kinetic, design: Design, values: Values, inputs: Any = None) -> Terms:
        new, total, exposure = jnp.unstack(values, axis=1)
        level = compute_steady_total(model)
        labeled = compute_labeled_mean(model, design)
        unlabeled = compute_unlabeled_mean(model, design, level, level)
        expected = jnp.tile(exposure, 2) * jnp.hstack([labeled, unlabeled])
        return profile_alpha(model, jnp.hstack([new, total - new]), expected)

    def is_applicable(self, experiment: Experiment) -> bool:
        return bool(experiment.layout.total)

    def fit(self, study: Study) -> dict[int, GroupFit]:
        """The many groups of a screen with one pulse are solved in closed form, in batches."""
        design = study.design
        if len(design.ended) > 1 or design.ended.any() or self.kinetics is not Baseline:
            return super().fit(study)
        indices, gene_count, fits = list(study.groups), study.experiment.n_genes, {}
        batch_count = -(-len(indices) * gene_count // _MAX_BATCH_GENE_COUNT)
        for batch in np.array_split(indices, min(batch_count, len(indices))):
            groups = {index: study.groups[index] for index in batch.tolist()}
            sums = Sums(*map(np.concatenate, zip(*(x.sums for x in groups.values()), strict=True)))
            genes = (sums, None, None, _solve_single_pulse(design, sums))
            estimate = linearise_rates(design, genes, regression=self.regression)
            for position, (index, group) in enumerate(groups.items()):
                rows = itemgetter(slice(position * gene_count, (position + 1) * gene_count))
                fits[index] = self.build_fit(study, group, jax.tree.map(rows, estimate))
        return fits


def _solve_single_pulse(design: Design, sums: Sums) -> Solution:
    new, total = sums.new[:, 0], clip_to_positive(sums.total[:, 0])
    fraction = (new / total / design.labeling.efficiency).clip(0, 1)
    with np.errstate(divide="ignore"):
        log_gamma = np.log(-np.log1p(-fraction) / design.since_label).clip(*LOG_BOUNDS)
    return Solution(log_gamma, np.zeros(len(new)), np.ones(len(new), bool))


def compute_unlabeled_mean(
    model: Kinetic, design: Design, past: Channels, total: Channels
) -> Channels:
    """The RNA that remains of the `past`, was made after the label, or has no detected label."""
    made_before = compute_old_mean(model, past, design.since_label)
    made_after = total - compute_old_mean(model, total, design.ended)
    efficiency = design.labeling.efficiency
    return efficiency * (made_before + made_after) + (1 - efficiency) * total


class Transient(Estimator):
    """Rates from the curvature of the new counts over several durations."""

    name = "transient"
    constant_alpha = True
    reads_old = False
    select_genes = staticmethod(select_best_fitting)

    @staticmethod
    def terms(model: Kinetic, design: Design, values: Values, inputs: Any = None) -> Terms:
        expected = values[:, EXPOSURE] * compute_labeled_mean(model, design)
        return profile_alpha(model, values[:, NEW], expected)

    def is_applicable(self, experiment: Experiment) -> bool:
        return True


class ChaseInputs(NamedTuple):
    steadiness: Float[Any, " *genes"]
    """1 to take labeled counts relative to the gene's total, and 0 relative to the size factors."""
    weight: Float[Any, "*genes strata 1"]
    """The fraction of a labeled count's variance that is not due to the background."""


class Chase(Estimator):
    """Rates from the loss of labeled RNA after the label is washed out."""

    name = "chase"
    supported_kinetics = (Baseline,)
    reads_old = False
    is_chase = True
    estimates_labeling = True
    velocity_strategy = None

    @staticmethod
    def terms(model: Kinetic, design: Design, values: Values, inputs: Any = None) -> Terms:
        steadiness, weight = inputs or ChaseInputs(0.0, 1.0)
        labeled, total, exposure = jnp.unstack(values, axis=1)
        # Counting from the first sample keeps the fastest decay from underflowing in all of them.
        first = jnp.where(exposure[:, 0] > 0, design.ended, design.ended.max()).min()
        survival = compute_old_mean(model, jnp.ones(1), jnp.maximum(design.ended - first, 0))
        level = clip_to_positive(total.sum()) / exposure.sum()
        expected = survival * (steadiness * total / level + (1 - steadiness) * exposure)
        amplitude = clip_to_positive((weight * labeled).sum())
        amplitude /= clip_to_positive((weight * expected).sum())
        # A chase does not measure transcription, so alpha is the one that sustains the total.
        model = replace_alpha(model, level / compute_steady_total(model).sum())
        return Terms(labeled, amplitude * expected, model, weight, amplitude * survival)

    def fit_group(self, study: Study, group: Group) -> GroupFit:
        """Late in a chase the background dominates the noise, so a first fit sets the weights."""
        sums, experiment = group.sums, study.experiment
        factors = experiment.get_gene_factors().take_genes(experiment.columns)
        background = experiment.background.mean() * factors.background.mean(axis=0)
        spurious = background[:, None, None] * sums.total
        inputs = ChaseInputs(_estimate_steadiness(sums), np.ones_like(sums.new))
        no_variance = ChaseInputs(*map(np.zeros_like, inputs))
        estimate = fit_regression(self.regression, study.design, sums, inputs, no_variance)
        for _ in range(_REWEIGHTING_COUNT * bool(background.any())):
            # A minimum of one count keeps a first estimate that is too fast from fixing itself.
            expected = (estimate.labeled * sums.exposure).clip(1)
            inputs = inputs._replace(weight=expected / (expected + spurious))
            estimate = fit_regression(self.regression, study.design, sums, inputs, no_variance)
        return self.build_fit(study, group, estimate)

    def compute_interval(
        self, study: Study, group: Group, rate: PerGene, variance: PerGene
    ) -> tuple[PerGene, PerGene]:
        """A fast gene's rate is read from the early samples alone, which shortens its horizon."""
        horizon = np.minimum(np.std(study.experiment.chase[group.cells]), 1 / rate)
        return compute_wald_interval(rate, variance, group.dof, horizon)

    def is_applicable(self, experiment: Experiment) -> bool:
        """If all cells had one pulse, its length only scales the labeled counts."""
        pulse, chase = (x[experiment.labeled] for x in (experiment.duration, experiment.chase))
        is_one_chase = len(set(pulse)) == 1 and len(set(chase)) > 1 and not experiment.time.any()
        return bool(np.isinf(pulse).any()) or is_one_chase


def _estimate_steadiness(sums: Sums) -> PerGene:
    """The fraction of the variation of a gene's totals between chase times that is noise.

    Noise in a total is noise in its labeled part too, and cancels in their ratio. A change of
    transcription during the chase affects the total alone.
    """
    total, exposure = sums.total[..., 0], sums.exposure[..., 0]
    products = sums.products[..., 0, :, 0]
    mean = total / clip_to_positive(exposure)
    level = total.sum(axis=1, keepdims=True) / exposure.sum(axis=1, keepdims=True).clip(1e-300)
    within = products[..., TOTAL, TOTAL] - 2 * mean * products[..., TOTAL, EXPOSURE]
    within += mean**2 * products[..., EXPOSURE, EXPOSURE]
    unused = 1 - products[..., EXPOSURE, EXPOSURE] / clip_to_positive(exposure) ** 2
    dispersion = (within.sum(axis=1) / ((total * unused).sum(axis=1) + 1)).clip(1)
    between = ((total - level * exposure) ** 2 / clip_to_positive(level * exposure)).sum(axis=1)
    degrees_of_freedom = np.count_nonzero(exposure, axis=1) - 1
    noise = _MAX_STEADY_VARIANCE_RATIO * dispersion * degrees_of_freedom
    return total.any(axis=1) * (noise / clip_to_positive(between)).clip(max=1)
