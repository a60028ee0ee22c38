"""One population's samples and genes, padded for the compiled likelihood."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from _storm_common.blocks import pad_axis, round_up_size
from storm_jax.estimators.measurement.counts import SampleCounts
from storm_jax.estimators.measurement.likelihood import (
    BACKGROUND,
    COMMON_COLUMNS,
    CURVATURE,
    EFFICIENCY,
    LATENT_COUNT,
    LOG_GAMMA,
    GeneValues,
    Linearisation,
    SampleValues,
    linearise_population,
)

GENE_COUNT = 512
"""The genes in one call of the likelihood, and in the fit of the shared parameters."""

_UNSTATED_PULSE = 1e4
_INITIAL_GAMMA = 0.25
_FLAT_VARIANCE = 1e4
"""Of log gamma. A proper prior would inform the shared parameters where the design does not."""


class Variances(NamedTuple):
    efficiency: float
    """Of the log efficiency between genes."""
    curvature: float
    noise: float


class Population(NamedTuple):
    samples: Int[np.ndarray, " samples"]
    """Their indices among the labeled samples."""
    pulse: Float[np.ndarray, " padded"]
    chase: Float[np.ndarray, " padded"]
    has_several_windows: bool
    genes: GeneValues

    @classmethod
    def from_counts(
        cls,
        counts: SampleCounts,
        samples: Int[np.ndarray, " samples"],
        genes: Int[np.ndarray, " genes"],
        background_variance: Float[np.ndarray, " all_genes"],
    ) -> "Population":
        """`samples` index the rows of `counts`, and there are at most `GENE_COUNT` `genes`."""
        padded_count = round_up_size(len(samples))
        entries = np.ix_(samples, genes)

        def pad_table(table: np.ndarray) -> np.ndarray:
            return pad_axis(pad_axis(table.T, padded_count, axis=1), GENE_COUNT)

        total = counts.total[entries]
        fraction = counts.labeled[entries] / np.where(total > 0, total, 1)
        tables = (fraction, total, counts.background[entries], counts.gain[entries])
        fraction, total, background, gain = map(pad_table, tables)
        latents, prior_variance = np.zeros((2, GENE_COUNT, LATENT_COUNT))
        latents[:, LOG_GAMMA], prior_variance[:, LOG_GAMMA] = np.log(_INITIAL_GAMMA), _FLAT_VARIANCE
        prior_variance[: len(genes), BACKGROUND] = background_variance[genes]
        pulse, chase = (
            pad_axis(hours[samples].clip(max=_UNSTATED_PULSE), padded_count, mode="edge")
            for hours in (counts.pulse, counts.chase)
        )
        return cls(
            np.cumsum(~counts.is_control)[samples] - 1,
            pulse,
            chase,
            counts.count_windows(samples) > 1,
            GeneValues(fraction, total, background, gain, latents, prior_variance, latents),
        )

    def replace_gamma_prior(self, mean: float, variance: float) -> "Population":
        prior_mean, prior_variance = self.genes.prior_mean.copy(), self.genes.prior_variance.copy()
        prior_mean[:, LOG_GAMMA], prior_variance[:, LOG_GAMMA] = mean, variance
        genes = self.genes._replace(prior_mean=prior_mean, prior_variance=prior_variance)
        return self._replace(genes=genes)

    def index_parameters(self, sample_count: int) -> Int[np.ndarray, " own"]:
        """The positions of this population's shared parameters among those of all samples."""
        common = sample_count + np.arange(len(COMMON_COLUMNS))
        return np.concatenate([self.samples, common, common[-1] + 1 + self.samples])

    def expand(
        self, point: Float[np.ndarray, " parameters"], variances: Variances, step_count: int = 2
    ) -> tuple["Population", Linearisation]:
        """The population with updated latent values, and the likelihood's expansion at `point`."""
        count, padded_count = len(self.samples), len(self.pulse)
        indices = self.index_parameters((len(point) - len(COMMON_COLUMNS)) // 2)
        loss, common, timing = np.split(point[indices], [count, -count])
        loss, timing = (pad_axis(values, padded_count) for values in (loss, timing))
        samples = SampleValues(
            self.pulse, self.chase, loss, timing, common, np.array(variances.noise)
        )
        prior_variance = self.genes.prior_variance.copy()
        prior_variance[:, [EFFICIENCY, CURVATURE]] = variances.efficiency, variances.curvature
        genes = self.genes._replace(prior_variance=prior_variance.clip(1e-14))
        for _ in range(step_count):
            expansion = linearise_population(samples, genes)
            genes = genes._replace(latents=expansion.latents)

        used = np.r_[:count, padded_count : padded_count + len(common) + count]
        expansion = expansion._replace(
            efficiency_slope=expansion.efficiency_slope[:, used],
            score=expansion.score[used],
            information=expansion.information[np.ix_(used, used)],
        )
        population = self._replace(genes=self.genes._replace(latents=expansion.latents))
        if self.has_several_windows:
            return population, expansion
        return population, _restrict_to_contrasts(expansion, count)


def _restrict_to_contrasts(expansion: Linearisation, sample_count: int) -> Linearisation:
    """With one window, only differences between samples and their noise are identified.

    Genes at the ceiling of the labeled fraction would otherwise give a spurious, one-sided score.
    """
    projection = np.zeros_like(expansion.information)
    centring = np.eye(sample_count) - 1 / sample_count
    projection[:sample_count, :sample_count] = projection[-sample_count:, -sample_count:] = centring
    is_noise = np.array(Variances._fields) == "noise"
    return expansion._replace(
        score=projection @ expansion.score,
        information=projection @ expansion.information @ projection,
        squares=expansion.squares * is_noise,
        degrees_of_freedom=expansion.degrees_of_freedom * is_noise,
    )
