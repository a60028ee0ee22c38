"""Whole labeling experiments, drawn at random: a design, its nuisances and the counts.

The means come from integrating transcription over each molecule's age, so they share no formula
with the estimators. Gradual uptake and washout, growth, sample noise and overdispersion are
nuisances that the measurement model lacks.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

SCHEDULES = ("one_duration", "durations", "chase", "pulse_and_chase", "time_course", "stimulus")
FAMILIES = tuple(f"{unit}/{schedule}" for unit in ("bulk", "cells") for schedule in SCHEDULES)

AGE_EDGES = np.append(0, np.geomspace(0.004, 400, 700))
"""Hours. Transcription and the label's concentration are constant within each bin of age."""


class Harvest(NamedTuple):
    """In hours. A control has `pulse` 0, and a pulse has `chase` NaN."""

    pulse: float
    chase: float = np.nan
    time: float = 0.0


@dataclass(frozen=True)
class Design:
    harvests: tuple[Harvest, ...]
    is_bulk: bool
    replicate_count: int = 1
    gene_count: int = 1000
    cell_count: int = 1500
    depth: float = 1.0
    """A factor on the default of 500 counts per gene in bulk, and 2 per gene in a cell."""


@dataclass(frozen=True)
class Nuisances:
    """The defaults are clean data. Each `_sd` is the standard deviation of a logarithm."""

    efficiency: float = 1.0
    thymine_sd: float = 0.0
    sample_efficiency_sd: float = 0.0
    background: float = 0.0
    background_sd: float = 0.0
    lag: float = 0.0
    washout_delay: float = 0.0
    is_gradual: bool = False
    """Whether `lag` and `washout_delay` are time constants instead of delays."""
    dropout: float = 0.0
    growth: float = 0.0
    """Per hour, from the stimulus until the cells have doubled."""
    sample_noise_sd: float = 0.0
    dispersion: float = 0.0
    gene_fraction: float = 1.0
    """The fraction of the genes that the AnnData keeps."""

    @property
    def has_perfect_label(self):
        defects = (self.background, self.lag, self.washout_delay, self.dropout)
        return self.efficiency == 1 and not any(defects)


@dataclass(frozen=True)
class SimulatedExperiment:
    """`storm.tl.fit(adata, **options)` fits it, and `var["true_gamma"]` is the truth."""

    adata: ad.AnnData
    options: dict
    design: Design = field(repr=False)
    nuisances: Nuisances


def draw_experiment(family, seed, **design_overrides):
    """One experiment of a family in `FAMILIES`."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    design = replace(draw_design(family, rng), **design_overrides)
    nuisances = draw_nuisances(design, rng)
    return simulate_experiment(design, nuisances, rng)


def draw_design(family, rng):
    unit, schedule = family.split("/")
    harvests = draw_harvests(schedule, rng)
    if rng.random() < 0.7:
        harvests = [*harvests, Harvest(0.0)]
    is_bulk = unit == "bulk"
    replicate_count = int(rng.integers(1, 5 if is_bulk else 3))
    return Design(tuple(harvests), is_bulk, replicate_count, depth=rng.lognormal(0, 0.5))


def draw_harvests(schedule, rng):
    def draw_option(options):
        return options[rng.integers(len(options))]

    chase_times = draw_option(
        [(0, 0.5, 1, 3, 6, 12, 24), (0, 1, 2, 4, 6), (0, 3, 6), (0, 2, 4, 8, 16)]
    )
    chases = [Harvest(22.0, chase) for chase in chase_times]
    durations = draw_option(
        [(2, 3), (1, 2), (1, 2, 4), (1, 2, 4, 8), (1, 2, 3, 4), (1, 2, 4, 8, 12)]
    )
    pulses = [Harvest(duration) for duration in durations]
    if schedule == "time_course":
        spacing = draw_option([0.25, 1.0, 2.0, 6.0, 24.0])
        pulse = draw_option([1.0, 2.0]) if spacing > 1 else 1.0
        return [Harvest(pulse, time=spacing * index) for index in range(rng.integers(3, 6))]
    if schedule == "stimulus":
        pulse = draw_option([1.0, 2.0])
        return [Harvest(pulse), Harvest(pulse, time=draw_option([2.0, 4.0, 8.0]))]
    return {
        "one_duration": [Harvest(draw_option([1.0, 2.0, 2.0, 3.0, 4.0]))],
        "durations": pulses,
        "chase": chases,
        "pulse_and_chase": pulses + chases,
    }[schedule]


def draw_nuisances(design, rng):
    """A sixth of the draws are clean, and a third have a perfect label."""

    def draw_sometimes(probability, low, high):
        return rng.uniform(low, high) * (rng.random() < probability)

    level = rng.random()
    if level < 1 / 6:
        return Nuisances()
    has_stimulus = any(harvest.time for harvest in design.harvests)
    nuisances = Nuisances(
        growth=draw_sometimes(0.4, 0.01, 0.04) * has_stimulus,
        sample_noise_sd=draw_sometimes(0.7, 0.02, 0.12),
        dispersion=draw_sometimes(0.7, 0.1, 0.5) * (not design.is_bulk),
        gene_fraction=1 - draw_sometimes(0.25, 0.5, 0.8),
    )
    if level < 1 / 3:
        return nuisances
    has_controls = any(harvest.pulse == 0 for harvest in design.harvests)
    has_chase = any(harvest.chase > 0 for harvest in design.harvests)
    return replace(
        nuisances,
        efficiency=rng.uniform(0.3, 0.95),
        thymine_sd=draw_sometimes(0.8, 0.1, 0.3),
        sample_efficiency_sd=draw_sometimes(0.7, 0.03, 0.12),
        background=draw_sometimes(0.8, 0.002, 0.025 if has_controls else 0.01),
        background_sd=draw_sometimes(0.7, 0.2, 0.7),
        lag=draw_sometimes(0.7, 0.05, 0.8),
        washout_delay=draw_sometimes(0.7, 0.2, 1.3) * has_chase,
        is_gradual=rng.random() < 0.5,
        dropout=draw_sometimes(0.25, 0.1, 0.4),
    )


def simulate_experiment(design, nuisances, rng):
    rng = np.random.default_rng(rng)
    median_half_life, half_life_sd = rng.uniform(2.5, 5.5), rng.uniform(0.6, 0.85)
    gamma = np.log(2) / rng.lognormal(np.log(median_half_life), half_life_sd, design.gene_count)
    level = rng.lognormal(0, 1, design.gene_count)
    level *= design.depth * (500 if design.is_bulk else 2) / level.mean()
    transcription = draw_transcription(design.gene_count, nuisances.growth, rng)

    means = [integrate_harvest(each, gamma, transcription, nuisances) for each in design.harvests]
    new, old = level * np.repeat(np.stack(means, axis=1), design.replicate_count, axis=1)
    new, old = (x * rng.lognormal(0, nuisances.sample_noise_sd, x.shape) for x in (new, old))
    samples = pd.DataFrame(design.harvests).loc[lambda x: x.index.repeat(design.replicate_count)]
    samples = samples.reset_index(drop=True)
    samples["replicate"] = samples.index % design.replicate_count
    samples["sample"] = "sample" + samples.index.astype(str)
    efficiency, background = draw_label_rates(len(samples), design.gene_count, nuisances, rng)
    samples["true_efficiency"] = np.median(efficiency, axis=1)

    row_count = len(samples) if design.is_bulk else design.cell_count
    sample_index = np.arange(row_count) % len(samples)
    size = rng.lognormal(0, 0.3, (row_count, 1))
    new, old = (draw_counts(size * x[sample_index], nuisances.dispersion, rng) for x in (new, old))
    new = rng.binomial(new, 1 - nuisances.dropout)
    labeled = rng.binomial(new, efficiency[sample_index]) + rng.binomial(old, background)

    obs = samples.iloc[sample_index].reset_index(drop=True).rename(index="row{}".format)
    var = pd.DataFrame(
        {
            "true_gamma": gamma,
            "true_efficiency": np.median(efficiency, axis=0),
            "true_background": background,
        }
    ).rename(index="gene{}".format)
    store = np.asarray if design.is_bulk else sparse.csr_matrix
    layers = {"new": labeled.astype(np.float32), "total": (new + old).astype(np.float32)}
    adata = ad.AnnData(obs=obs, var=var, layers={name: store(x) for name, x in layers.items()})
    kept_genes = rng.permutation(design.gene_count)[: round(nuisances.gene_fraction * len(var))]
    adata = adata[:, np.sort(kept_genes)].copy()
    return SimulatedExperiment(adata, annotate_design(adata, design), design, nuisances)


def draw_transcription(gene_count, growth, rng):
    """Relative transcription as a function of the hours since the stimulus.

    Half the genes respond after a delay, and half of those return to their baseline.
    """
    log_fold = rng.normal(0, 1, gene_count) * (rng.random(gene_count) < 0.5)
    delay, rise_time = rng.exponential(0.7, gene_count), rng.lognormal(0.5, 0.7, gene_count)
    return_rate = (rng.random(gene_count) < 0.5) / rng.uniform(3, 12, gene_count)

    def compute_transcription(hours):
        elapsed = (hours[:, None] - delay).clip(0)
        response = -np.expm1(-elapsed / rise_time) * np.exp(-elapsed * return_rate)
        return np.exp(log_fold * response + (growth * hours[:, None]).clip(0, np.log(2)))

    return compute_transcription


def integrate_harvest(harvest, gamma, transcription, nuisances):
    """New and old RNA at the harvest, relative to the total before the stimulus."""
    end = np.nan_to_num(harvest.chase)
    start = end + harvest.pulse
    breakpoints = [start, start - nuisances.lag, end, end - nuisances.washout_delay]
    edges = np.unique(np.append(AGE_EDGES, breakpoints).clip(0))
    age = (edges[1:] + edges[:-1]) / 2
    remaining = -np.diff(np.exp(-np.outer(edges, gamma)), axis=0)
    remaining *= transcription(harvest.time - age)
    uptake = compute_step(start - age, nuisances.lag, nuisances.is_gradual)
    washout = compute_step(end - age, nuisances.washout_delay, nuisances.is_gradual)
    label = uptake * (1 - washout)
    return np.stack([label @ remaining, (1 - label) @ remaining])


def compute_step(hours, delay, is_gradual):
    if is_gradual and delay > 0:
        return -np.expm1(-hours.clip(0) / delay)
    return (hours > delay).astype(float)


def draw_label_rates(sample_count, gene_count, nuisances, rng):
    """The probabilities that a new read (by sample and gene) and an old read show a conversion."""
    thymines = rng.lognormal(0, nuisances.thymine_sd, gene_count)
    efficiency = 1 - (1 - nuisances.efficiency) ** thymines
    efficiency = efficiency * rng.lognormal(0, nuisances.sample_efficiency_sd, (sample_count, 1))
    error_rate = thymines * rng.lognormal(0, nuisances.background_sd, gene_count)
    background = 1 - (1 - nuisances.background) ** error_rate
    return background + (1 - background) * efficiency.clip(max=1), background


def draw_counts(mean, dispersion, rng):
    if dispersion:
        mean = mean * rng.gamma(1 / dispersion, dispersion, mean.shape)
    return rng.poisson(mean)


def annotate_design(adata, design):
    """Write the design to `obs` as a user would, and return the options of the fit."""
    obs = adata.obs
    is_chased = obs["chase"].notna()
    obs["duration"] = obs["chase"].where(is_chased, obs["pulse"])
    obs["unlabeled_control"] = obs["pulse"] == 0
    options = {"duration": "duration", "unit": "h"}
    if (is_chased | obs["unlabeled_control"]).all():
        options["method"] = "chase"
    elif is_chased.any():
        obs["exp_type"] = np.where(is_chased, "chase", "pulse")
        options["pulse_duration"] = float(obs["pulse"][is_chased].max())
    if obs["time"].any():
        options["time"] = "time"
    if design.replicate_count > 1 and not design.is_bulk:
        options["sample"] = "sample"
    return options
