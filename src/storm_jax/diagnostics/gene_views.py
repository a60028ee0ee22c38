"""Summaries of one gene's counts for figures, and the counts that given rates predict."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from _storm_common.matrices import to_dense
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.strata import Strata
from storm_jax.data.sums import EXPOSURE, NEW, compute_gene_sums
from storm_jax.estimators.core.per_gene import vectorize_genes
from storm_jax.models.channels import (
    Kinetics,
    build_model,
    compute_new_mean,
    compute_old_mean,
    compute_steady_total,
)
from storm_jax.models.poisson import clip_to_positive


class LabeledCounts(NamedTuple):
    durations: Float[np.ndarray, " durations"]
    new: Float[np.ndarray, "durations channels"]
    exposure: Float[np.ndarray, "durations channels"]
    error: Float[np.ndarray, "durations channels"]
    """The standard error of `mean`, from the variance between cells."""

    @property
    def mean(self) -> Float[np.ndarray, "durations channels"]:
        return self.new / clip_to_positive(self.exposure)

    @property
    def scale_margin(self) -> float:
        """The multiplicative half-width of the 95% interval of the summed counts."""
        return 1 + 1.96 * np.linalg.norm(self.error * self.exposure) / max(1, self.new.sum())

    def fit_alpha(
        self, mean_per_alpha: Float[np.ndarray, "rates durations channels"]
    ) -> Float[np.ndarray, " rates"]:
        """Return the alpha at which the expected counts sum to the observed counts."""
        expected = (self.exposure * mean_per_alpha).sum(axis=(1, 2))
        return self.new.sum().clip(0) / clip_to_positive(expected)

    def compute_loss(
        self,
        alpha: Float[np.ndarray, " alphas"],
        mean_per_alpha: Float[np.ndarray, "rates durations 1"],
    ) -> Float[np.ndarray, "alphas rates"]:
        """Return the negative Poisson log-likelihood, up to a constant."""
        mean = alpha[:, None, None, None] * mean_per_alpha
        return (self.exposure * mean - self.new * np.log(mean)).sum(axis=(2, 3))


def summarize_labeled_counts(experiment: Experiment, is_chase: bool) -> LabeledCounts:
    """Sum a one-gene experiment by chase time if `is_chase`, and otherwise by pulse duration."""
    experiment = replace(experiment, time=np.zeros_like(experiment.time))
    cells = experiment.labeled if is_chase else experiment.pulsed
    strata = Strata.from_experiment(experiment, cells)
    used = slice(strata.used_count)
    durations = (strata.design.ended if is_chase else strata.design.began)[used]
    sums = compute_gene_sums(experiment, strata, totals=False)
    new, exposure = sums.new[0, used], sums.exposure[0, used]
    products = np.einsum("kicjc->ijkc", sums.products[0, used])
    mean = new / clip_to_positive(exposure)
    residual_squares = (
        products[NEW, NEW]
        - 2 * mean * products[NEW, EXPOSURE]
        + mean**2 * products[EXPOSURE, EXPOSURE]
    )
    error = np.sqrt(np.maximum(residual_squares, new.clip(0))) / clip_to_positive(exposure)
    return LabeledCounts(durations, new, exposure, error)


@vectorize_genes
def predict_labeled_per_alpha(
    duration: Float[Array, " durations"],
    rates: Float[Array, " channels"],
    *,
    kinetics: Kinetics,
    is_chase: bool,
) -> Float[Array, "durations channels"]:
    model = build_model(kinetics, rates)
    if is_chase:
        return compute_old_mean(model, compute_steady_total(model), duration)
    return compute_new_mean(model, duration)


def summarize_old_and_new(
    experiment: Experiment, group: Int[np.ndarray, " cells"]
) -> tuple[Float[np.ndarray, "2 groups"], Float[np.ndarray, "2 groups"]]:
    """Return a one-gene experiment's mean old and new RNA by group, and their standard errors.

    Cells with a negative `group` are excluded.
    """
    is_included = group >= 0
    counts = experiment.merge_channels().stack_blocks(
        _read_old_and_new, description="Reading counts"
    )
    counts, group = counts[is_included].T, group[is_included]
    size_factor = experiment.size_factor[is_included]
    exposure = np.bincount(group, size_factor)
    sums = np.array([np.bincount(group, values) for values in counts])
    residuals = counts - (sums / exposure)[:, group] * size_factor
    residual_squares = np.array([np.bincount(group, values**2) for values in residuals])
    error = np.sqrt(np.maximum(residual_squares, sums.clip(0))) / exposure
    return (sums / exposure).clip(0), error


def _read_old_and_new(cells: Cells) -> Float[np.ndarray, "cells 2"]:
    new, total = to_dense(cells.new[0], float), to_dense(cells.total[0], float)
    return np.hstack([total - new, new])
