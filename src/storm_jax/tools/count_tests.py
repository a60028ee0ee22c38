"""Tests of how the counts are distributed."""

from collections.abc import Mapping
from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.annotations import Genes
from _storm_common.errors import InputError, format_values, require_choice
from storm_jax.data.experiment import Experiment
from storm_jax.data.strata import Strata
from storm_jax.diagnostics.count_distributions import fit_distributions
from storm_jax.diagnostics.count_tests import (
    compare_total_distributions,
    compute_goodness_of_fit,
)
from storm_jax.io.layouts import Roles
from storm_jax.io.loading import load_experiment, validate_labels
from storm_jax.io.options import Options, Setting
from storm_jax.models import Baseline, Splicing
from storm_jax.models.channels import Kinetics

_KINETICS: dict[str, Kinetics] = {
    "baseline": Baseline,
    "splicing": Splicing,
    "switching": Baseline,
    "bursting": Baseline,
}


def count_test(
    adata: ad.AnnData,
    *,
    duration: Setting,
    unit: str | None = None,
    model: str = "baseline",
    size_factor: Setting | None = None,
    genes: Genes = None,
    layers: Roles | None = None,
) -> pd.DataFrame:
    """Test whether new counts follow a model's distribution, at each duration on its own.

    This is the paper's cell-specific chi-square test, in which each cell's distribution is scaled
    by its size factor. It needs whole, uncorrected counts, and no earlier fit.

    Parameters
    ----------
    model
        "baseline" (Poisson), "switching" (zero-inflated Poisson), "bursting" (bursts of geometric
        size), or "splicing" (independent Poisson counts of new unspliced and spliced RNA).
    duration, unit, size_factor, genes, layers
        As in `fit`. Cells of duration 0 are left out.

    Returns
    -------
    A row per gene and duration: `gene`, `duration` (hours), `statistic`, `dof` and `p_value`.
    A gene with too few counts to leave a degree of freedom is undetermined, and has NaN.
    So are all genes at a duration of under 20 cells.
    """
    require_choice("model", model, _KINETICS)
    experiment, strata = load_raw_counts(
        adata, duration, unit, size_factor, genes, layers, kinetics=_KINETICS[model]
    )
    fits = fit_distributions(experiment, strata, model)
    test = compute_goodness_of_fit(experiment, strata, fits)
    labels = {
        "gene": _get_gene_names(adata, experiment).repeat(len(fits)),
        "duration": np.tile(strata.design.began[: len(fits)], experiment.n_genes),
    }
    return pd.DataFrame(labels | {name: x.T.ravel() for name, x in test._asdict().items()})


def totals_test(
    adata: ad.AnnData,
    *,
    duration: Setting,
    unit: str | None = None,
    genes: Genes = None,
    layers: Roles | None = None,
) -> pd.DataFrame:
    """Test whether each gene's total counts have one distribution at all durations.

    They should, unless labeling disturbs the cells or the durations are different batches. Counts
    are compared as they are, so a difference in sequencing depth counts as a difference.

    Parameters
    ----------
    duration, unit, genes, layers
        As in `fit`. Cells of duration 0 are left out.

    Returns
    -------
    A row per gene: `gene`, `statistic`, `dof` and `p_value`, which is NaN where undetermined.
    """
    experiment, strata = load_total_counts(adata, duration, unit, genes, layers)
    test = compare_total_distributions(experiment, strata)
    return pd.DataFrame({"gene": _get_gene_names(adata, experiment), **test._asdict()})


def count_summary(
    tests: pd.DataFrame | Mapping[str, pd.DataFrame], *, level: float = 0.05
) -> pd.DataFrame:
    """The fractions of genes accepted, rejected and undetermined (the paper's Table 1).

    Parameters
    ----------
    tests
        A table from `count_test` or `totals_test`, or a dict of them, such as one for each model.
    level
        A gene is rejected if its p-value is below this.

    Returns
    -------
    A row per duration, and per name in a dict: `n_genes`, `accepted`, `rejected`, `undetermined`.
    """
    if isinstance(tests, Mapping) and tests:
        summaries = {name: count_summary(table, level=level) for name, table in tests.items()}
        return pd.concat(summaries, names=["test"])
    if not isinstance(tests, pd.DataFrame) or "p_value" not in tests:
        raise InputError(
            "Expected tests to be a table from count_test or totals_test, or a dict of them; "
            f"got {type(tests).__name__} without a p_value column."
        )
    if not 0 < level < 1:
        raise InputError(f"Expected level between 0 and 1; got {level}.")
    p_value = tests["p_value"]
    outcomes = pd.DataFrame(
        {"accepted": p_value >= level, "rejected": p_value < level, "undetermined": p_value.isna()}
    )
    duration = tests.get("duration", pd.Series("all", tests.index, name="duration"))
    groups = outcomes.groupby(duration)
    return pd.concat([groups.size().rename("n_genes"), groups.mean()], axis=1)


def load_raw_counts(
    adata: ad.AnnData,
    duration: Setting,
    unit: str | None,
    size_factor: Setting | None,
    genes: Genes,
    layers: Roles | None,
    kinetics: Kinetics = Baseline,
) -> tuple[Experiment, Strata]:
    """Return uncorrected counts, with the efficiency in the size factors, and their strata."""
    options = Options(
        duration, unit=unit, size_factor=size_factor, layers=layers, genes=genes, background=0
    )
    loaded = load_experiment(adata, options, kinetics)
    experiment = validate_labels(adata, loaded, options, np.zeros(adata.n_obs, int))
    experiment = replace(
        experiment,
        duration=np.where(experiment.pulsed, experiment.duration, 0),
        size_factor=experiment.size_factor * experiment.efficiency,
        efficiency=np.ones(adata.n_obs),
    )
    if not experiment.labeled.any():
        raise InputError("Expected labeled cells; every cell has duration 0 or no counts.")
    return experiment, Strata.from_experiment(experiment, experiment.labeled)


def load_total_counts(
    adata: ad.AnnData, duration: Setting, unit: str | None, genes: Genes, layers: Roles | None
) -> tuple[Experiment, Strata]:
    """Like `load_raw_counts`, for a comparison of totals between durations."""
    experiment, strata = load_raw_counts(adata, duration, unit, None, genes, layers)
    if len(durations := np.unique(strata.design.began)) < 2:
        raise InputError(
            "Expected two or more durations to compare; the cells have only "
            f"{format_values(durations)} h."
        )
    return experiment, strata


def _get_gene_names(adata: ad.AnnData, experiment: Experiment) -> pd.Index:
    return adata.var_names[experiment.columns]
