"""Each model's distribution of new counts, fitted to every duration separately."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.special import pdtr

from _storm_common.blocks import pad_axis, round_up_size
from storm_jax.data.experiment import Experiment, PerCell
from storm_jax.data.strata import Strata
from storm_jax.data.sums import EXPOSURE, NEW, Sums, compute_gene_sums
from storm_jax.estimators.count_models import (
    ZeroInflatedSums,
    extract_p_off,
    fit_zero_inflated,
    sum_zero_weights,
)
from storm_jax.models.bursting import Recurrence
from storm_jax.models.poisson import clip_to_positive

UNUSED_EDGE = 1 << 30
"""An edge that starts no class."""
_MAX_BIN_WIDTH = 0.2  # In log size factor.
_FINITE_DIFFERENCE_STEP = 1e-4

ChannelEdges: TypeAlias = Int[np.ndarray, "channels genes edges"]
"""The smallest count of each class after the first, which holds the zeros."""
Sizes: TypeAlias = Float[np.ndarray, " sizes"]
ClassProbabilities: TypeAlias = Float[np.ndarray, "genes sizes classes"]


class PoissonDistribution(NamedTuple):
    """Zero with probability `p_off`, and otherwise Poisson in each channel."""

    mean: Float[np.ndarray, "genes channels"]
    """While the gene is on, at size factor 1."""
    p_off: Float[np.ndarray, " genes"]

    @property
    def parameter_count(self) -> Int[np.ndarray, " genes"]:
        """The number of degrees of freedom used. A parameter at its bound of 0 uses none."""
        return np.count_nonzero(self.mean, axis=1) + (self.p_off > 0)

    @property
    def excess(self) -> Float[np.ndarray, " genes"]:
        """Variance / mean - 1 while the gene is on, at size factor 1."""
        return np.zeros_like(self.p_off)

    def compute_class_probabilities(self, edges: ChannelEdges, size: Sizes) -> ClassProbabilities:
        shape = (len(self.mean), len(size))
        joint = np.ones((*shape, 1))
        for mean, starts in zip(self.mean.T, edges[:, :, None], strict=True):
            cumulative = np.ones((*shape, starts.shape[-1]))
            cell_mean = np.outer(mean, size)[..., None]
            pdtr(starts - 1, cell_mean, out=cumulative, where=starts < UNUSED_EDGE)
            marginal = np.diff(cumulative, prepend=0, append=1)
            joint = (joint[..., None] * marginal[..., None, :]).reshape(*shape, -1)
        joint *= 1 - self.p_off[:, None, None]
        joint[..., 0] += self.p_off[:, None]
        return joint

    def perturb_parameters(self) -> list["PoissonDistribution"]:
        """The parameters are maximum-likelihood estimates, which the test does not refit."""
        return []


class BurstingDistribution(NamedTuple):
    """The Bursting model, with the mean and the variance of the counts."""

    mean: Float[np.ndarray, "genes 1"]
    excess: Float[np.ndarray, " genes"]
    """Variance / mean - 1 at size factor 1, which is burst_size (1 + survival)."""
    survival: Float[np.ndarray, " genes"]
    """exp(-gamma t). At a given mean and variance it has little effect on the distribution."""

    @property
    def parameter_count(self) -> Int[np.ndarray, " genes"]:
        return np.count_nonzero(self.mean, axis=1) + (self.excess > 0)

    def compute_class_probabilities(self, edges: ChannelEdges, size: Sizes) -> ClassProbabilities:
        starts = edges[0]
        last_edge = np.where(starts < UNUSED_EDGE, starts, 0).max(axis=1)
        # With the genes in this order, those that still need the recurrence are a prefix.
        order = np.argsort(-last_edge)
        starts, last_edge = starts[order], last_edge[order]
        mean, burst_size = self.mean[order], (self.excess / (1 + self.survival))[order, None]
        recurrence, log_v = Recurrence.from_parameters(
            clip_to_positive(mean) * size, burst_size * size, self.survival[order, None]
        )
        probability = np.zeros((len(starts), starts.shape[1] + 1, len(size)))
        probability[:, 0], u_over_v = np.exp(log_v), np.ones_like(log_v)
        for count in range(1, last_edge[0]):
            active = np.count_nonzero(last_edge > count)
            recurrence = Recurrence(*(coefficient[:active] for coefficient in recurrence))
            classes = (starts[:active] <= count).sum(axis=1)
            count_probability = recurrence.rate / count * np.exp(log_v[:active])
            probability[np.arange(active), classes] += count_probability
            u_over_v, growth = recurrence.advance(count, u_over_v[:active])
            log_v = log_v[:active] + np.log(growth)
        last_class = (starts < UNUSED_EDGE).sum(axis=1)
        probability[np.arange(len(starts)), last_class] += (1 - probability.sum(axis=1)).clip(0)
        return probability[np.argsort(order)].mT

    def perturb_parameters(self) -> list["BurstingDistribution"]:
        """Moment estimates are not efficient, so the test refits them along these directions."""
        factor = 1 + _FINITE_DIFFERENCE_STEP
        return [self._replace(mean=factor * self.mean), self._replace(excess=factor * self.excess)]


Distribution: TypeAlias = PoissonDistribution | BurstingDistribution


def fit_distributions(experiment: Experiment, strata: Strata, model: str) -> list[Distribution]:
    """Fit `model` to each duration that has cells."""
    needs_totals = model == "bursting" and bool(experiment.layout.total)
    sums = compute_gene_sums(experiment, strata, totals=needs_totals)
    means = sums.new / clip_to_positive(sums.exposure)
    levels = range(strata.used_count)
    if model == "switching":
        return list(_fit_switching(experiment, strata, sums, means))
    if model == "bursting":
        return [_fit_bursting(sums, means[:, level], level) for level in levels]
    return [PoissonDistribution(means[:, level], np.zeros(len(means))) for level in levels]


def compute_size_nodes(size_factor: PerCell, fit: Distribution) -> tuple[Sizes, Sizes]:
    """Return quadrature nodes and weights that replace the cells in a sum of probabilities.

    The cells of each bin become two nodes with their mean and variance. A bin is narrower than the
    relative width of the distribution, over which its probabilities are smooth.
    """
    max_precision = (fit.mean.max(axis=1) / (1 + fit.excess)).max()
    width = min(_MAX_BIN_WIDTH, (max_precision + 1) ** -0.5)
    _, bin_index, cell_counts = np.unique(
        np.log(size_factor) // width, return_inverse=True, return_counts=True
    )
    mean = np.bincount(bin_index, size_factor) / cell_counts
    deviation = np.sqrt(np.bincount(bin_index, (size_factor - mean[bin_index]) ** 2) / cell_counts)
    return np.append(mean - deviation, mean + deviation), np.tile(cell_counts / 2, 2)


def _fit_switching(
    experiment: Experiment, strata: Strata, sums: Sums, means: np.ndarray
) -> list[PoissonDistribution]:
    cell_counts = np.bincount(strata.level[strata.level >= 0])
    nodes, counts = sum_zero_weights(experiment, strata, sums)
    node_count = round_up_size(int(np.count_nonzero(nodes, axis=0).max()), 32)
    fits = []
    for level, cell_count in enumerate(cell_counts):
        level_nodes = np.flatnonzero(nodes[:, level])
        zeros = pad_axis(counts.zeros[:, level_nodes], node_count, axis=1)
        positive_count = (cell_count - zeros.sum(axis=1)).round()
        level_sums = ZeroInflatedSums(
            counts.new[:, [level]], counts.exposure[:, [level]], positive_count, zeros
        )
        log_mean = np.log(clip_to_positive(means[:, level]))
        start = np.pad(log_mean, [(0, 0), (0, 2)], constant_values=0.1)
        # One duration determines only the mean and p_off, so gamma is fixed.
        node_sizes = pad_axis(nodes[level_nodes, level], node_count)[:, None]
        design = (np.ones(1), node_sizes, 1.0, np.zeros(2))
        solution, _ = fit_zero_inflated(design, (level_sums, start))
        on_mean = np.exp(solution.parameters[:, [0]] + solution.parameters[:, [2]])
        fits.append(PoissonDistribution(on_mean * (means[:, level] > 0), extract_p_off(solution)))
    return fits


def _fit_bursting(sums: Sums, mean: np.ndarray, level: int) -> BurstingDistribution:
    """Match the first two factorial moments. Without totals, the survival is taken as 1/2."""
    new, total = sums.new[:, level, 0], sums.total[:, level, 0]
    products = sums.products[:, level, :, 0, :, 0]
    second_moment = (products[:, NEW, NEW] - new) / clip_to_positive(
        products[:, EXPOSURE, EXPOSURE]
    )
    excess = (second_moment / clip_to_positive(mean[:, 0]) - mean[:, 0]).clip(0)
    new_fraction = np.divide(new, total, out=np.full_like(new, 0.5), where=total > 0)
    return BurstingDistribution(mean, excess, (1 - new_fraction).clip(0, 1))
