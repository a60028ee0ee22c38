"""Tests of transcription and decay between conditions, and their summary for a screen."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.annotations import Genes, build_gene_mask, get_obs_column
from _storm_common.blocks import map_in_threads
from _storm_common.errors import InputError, format_values
from _storm_common.statistics import compute_q_values
from storm_jax.diagnostics.comparison import (
    Comparison,
    Contrast,
    GroupDifference,
    compute_half_life_interval,
    enclose_contrasts,
    mask_contrast,
    subtract_contrasts,
)
from storm_jax.diagnostics.replicates import ConfoundedDesignError, Samples
from storm_jax.diagnostics.report import STATUSES, build_gene_columns
from storm_jax.estimators.core.study import Grouping
from storm_jax.estimators.fitting import ExperimentFit
from storm_jax.io.options import Setting
from storm_jax.tools.groups import (
    GroupedRequest,
    find_category_index,
    fit_each_group,
    get_categories,
    get_gene_labels,
    prepare_groups,
)
from storm_jax.tools.summary import collect_warnings

_RATES = ("gamma", "alpha")
_MAX_SAMPLE_COUNT = 1000  # In one group.
_MAX_PRECISE_WIDTH = 1.4  # Of the 95% interval of the log ratio of alpha.
_MIN_REPORTED_LOG2_SHIFT = 0.1
_MAX_LOGGED_GROUP_COUNT = 5

logger = logging.getLogger(__name__)


class _GroupResult(NamedTuple):
    """One group's difference from the reference, for all genes."""

    gamma: Contrast
    alpha: Contrast
    half_lives: dict[str, Float[np.ndarray, " genes"]]
    status_codes: Int[np.ndarray, " genes"]
    efficiency_ratio: float


class _Comparisons(NamedTuple):
    method: str
    by_group: dict[int, _GroupResult]


def compare(
    adata: ad.AnnData,
    *,
    groupby: str,
    duration: Setting,
    time: str | None = None,
    reference: Any = None,
    replicate: str | None = None,
    covariates: str | Sequence[str] | None = None,
    interaction: str | None = None,
    interaction_reference: Any = None,
    steady: bool = False,
    genes: Genes = None,
    **options: Any,
) -> pd.DataFrame:
    """Test each gene's decay (gamma) and transcription (alpha) against a reference group.

    Parameters
    ----------
    groupby
        A column of `obs`, with up to thousands of groups. Cells without a value are excluded.
    time
        As in `fit`. Give it whenever the start of the treatment is known: groups then start from
        the reference's state. If it is the `groupby` column, the groups are successive harvests of
        one time course; otherwise they are separate conditions. If each of several conditions has
        its own harvest time, gamma is tested under both readings.
    reference
        A value of `groupby`. By default the first category, or the first in sorted order.
    replicate
        A column of `obs` that identifies biological replicates; each group needs two or more.
        Replicates of the same name in two groups are paired. Without it, each bulk sample or cell
        counts as independent, and for cells the p-values describe these samples only.
    covariates
        Columns of `obs` to adjust for, such as batch, donor or sex. A column of floats is a
        continuous covariate with one value per replicate. Any other column is categorical.
    interaction
        A column of `obs`, such as the genotype. Each row then tests whether the group's response
        in one of its values differs from the response in `interaction_reference`.
    interaction_reference
        A value of `interaction`. By default the first category, or the first in sorted order.
    steady
        Without `time`, gamma is called changed only if no recent change of transcription would
        explain it. Pass True for groups at steady state, such as cell types or cell lines.
    genes
        The genes to report. Variances and labeling are still estimated from all genes.
    duration, **options
        As in `fit`. With `efficiency=`, no difference in labeling is removed. With `size_factor=`,
        ratios of alpha are on that scale; otherwise they are relative to the typical gene, except
        for a recent change of transcription in all genes.

    Returns
    -------
    A row per gene and non-reference group:

    - `gene`, its symbol `gene_name` if `var` has one, `group` and `reference`; with `interaction`,
      also `interaction` and `interaction_reference`.
    - `log2_gamma_ratio`, its 95% interval `log2_gamma_ratio_low` to `log2_gamma_ratio_high`,
      `p_gamma` and `q_gamma`, and the same five for alpha. Q-values are Benjamini and Hochberg's,
      within each group. Gamma is tested where `status` is "ok", and alpha wherever there are new
      counts.
    - `half_life`, its 95% interval `half_life_low` to `half_life_high`, and `reference_half_life`,
      in hours.
    - `status`, and `past`, the assumption about the time before labeling: "steady", "timed" or
      "unknown". With "unknown", gamma's ratio is the smallest change that the data allow, and its
      interval covers the other pasts.

    `attrs["shared_shift"][group]` has the median log2 ratio of "gamma" and "alpha" over the
    well-measured genes, which the rows include. `attrs["efficiency_ratio"][group]` is the labeling
    efficiency relative to the reference's, which was removed from them. With `interaction`, the
    keys are "group in value". `attrs["warnings"]` lists the logged warnings, and
    `attrs["options"]` the options of the call.
    """
    options.pop("selected_share", None)  # Every gene is tested, selected or not.
    names = get_categories(adata, groupby, "groupby").categories
    if len(names) < 2:
        raise InputError(
            f"Expected two or more groups in obs[{groupby!r}]; got {format_values(names)}."
        )
    is_reported = build_gene_mask(adata, genes)
    backgrounds = _read_backgrounds(adata, groupby, interaction, interaction_reference)
    with collect_warnings() as messages:
        grouped = prepare_groups(
            adata, groupby, reference, steady, duration=duration, time=time, **options
        )
    grouping, samples = _read_samples(adata, grouped, replicate, covariates)
    reference_name = names.tolist()[grouping.reference]

    def compare_background(name: Any) -> _Comparisons:
        selected = grouping.select_cells(backgrounds[name])
        try:
            with collect_warnings() as fit_messages:
                comparisons = _compare_groups(grouped, selected, samples, replicate is not None)
        except InputError as error:
            if interaction is None:
                raise
            raise InputError(f"Where obs[{interaction!r}] is {name!r}: {error}") from error
        messages.extend(fit_messages)
        return comparisons

    baseline_name, *other_backgrounds = backgrounds
    method, baseline = compare_background(baseline_name)
    labels = [{"group": name, "reference": reference_name} for name in names[list(baseline)]]
    results = list(baseline.values())
    if other_backgrounds:
        group_labels, labels, results = labels, [], []
        for name in other_backgrounds:
            responses = compare_background(name).by_group.values()
            results += map(_subtract_results, responses, baseline.values())
            extra_labels = {"interaction": name, "interaction_reference": baseline_name}
            labels += [row | extra_labels for row in group_labels]

    keys = [
        f"{row['group']} in {row['interaction']}" if other_backgrounds else row["group"]
        for row in labels
    ]
    shifts = dict(zip(keys, map(_compute_shared_shift, results), strict=True))
    efficiency_ratios = dict(zip(keys, (x.efficiency_ratio for x in results), strict=True))
    table = _build_table(adata, pd.DataFrame(labels), results, np.flatnonzero(is_reported))
    table["past"] = pd.Categorical([grouped.assumptions.past]).repeat(len(table))
    design: dict[str, Any] = {
        "groupby": groupby,
        "duration": duration,
        "time": time,
        "steady": steady,
    }
    design |= {"replicate": replicate, "covariates": covariates, "interaction": interaction}
    shift_messages = _list_warnings(shifts, efficiency_ratios)
    table.attrs = {
        "method": method,
        "options": {name: str(x) for name, x in (design | options).items() if x is not None},
        "shared_shift": shifts,
        "efficiency_ratio": efficiency_ratios,
        "warnings": list(dict.fromkeys([*shift_messages, *messages])),
    }
    for message in shift_messages:
        logger.warning(message)
    return table


def _read_backgrounds(
    adata: ad.AnnData, groupby: str, interaction: str | None, reference: Any
) -> dict[Any, Bool[np.ndarray, " cells"]]:
    """Return the cells of each value of `interaction`, with the reference value first."""
    if interaction is None:
        if reference is not None:
            raise InputError(f"Expected interaction= with interaction_reference={reference!r}.")
        return {None: np.ones(adata.n_obs, bool)}
    values = get_categories(adata, interaction, "interaction")
    names = values.categories.tolist()
    if len(names) < 2 or interaction == groupby:
        raise InputError(
            "Expected interaction to be a column other than groupby, with two or more values; "
            f"obs[{interaction!r}] has {format_values(names)}."
        )
    first = find_category_index(values.categories, reference, "interaction_reference")
    order = [first, *(index for index in range(len(names)) if index != first)]
    return {names[index]: values.codes == index for index in order}


def _read_samples(
    adata: ad.AnnData,
    grouped: GroupedRequest,
    replicate: str | None,
    covariates: str | Sequence[str] | None,
) -> tuple[Grouping, Samples]:
    """Split each replicate by the covariates. The grouping's replicates become these samples."""
    grouping, is_bulk = grouped.request.grouping, grouped.request.loaded.size_factors.bulk
    cells = grouping.group >= 0
    replicate_index = np.arange(adata.n_obs) if is_bulk else np.zeros(adata.n_obs, int)
    if replicate is not None:
        replicate_index = _read_codes(adata, replicate, "replicate", cells)
    keys, is_categorical = [replicate_index], []
    for column in [] if covariates is None else np.atleast_1d(covariates).tolist():
        values = get_obs_column(adata, column, "covariates")
        is_categorical.append(not pd.api.types.is_float_dtype(values))
        if is_categorical[-1]:
            keys.append(_read_codes(adata, column, "covariates", cells))
        else:
            keys.append(_read_continuous(values, [grouping.group, replicate_index], cells))

    sample_index = np.zeros(adata.n_obs, int)
    sample_keys, sample_index[cells] = np.unique(
        np.column_stack(keys)[cells], axis=0, return_inverse=True
    )
    sample_counts = pd.Series(sample_index[cells]).groupby(grouping.group[cells]).nunique()
    if sample_counts.max() > _MAX_SAMPLE_COUNT:
        raise InputError(
            f"Expected at most {_MAX_SAMPLE_COUNT} samples in a group; replicate={replicate!r} and "
            f"covariates={covariates!r} give {sample_counts.max()}."
        )
    design = [np.zeros((len(sample_keys), 0))]
    for values, categorical in zip(sample_keys.T[1:], is_categorical, strict=True):
        design.append(pd.get_dummies(values).to_numpy(float) if categorical else values[:, None])
    has_units = replicate is not None or is_bulk
    samples = Samples(
        sample_keys[:, 0].astype(int) if has_units else None, np.hstack(design), is_bulk
    )
    return grouping._replace(replicate=sample_index), samples


def _read_codes(
    adata: ad.AnnData, column: str, option: str, cells: Bool[np.ndarray, " cells"]
) -> Int[np.ndarray, " cells"]:
    codes = get_categories(adata, column, option).codes.astype(int)
    if missing_count := np.count_nonzero(codes[cells] < 0):
        raise InputError(
            f"Expected a value of {option} for each cell; {missing_count} have none in "
            f"obs[{column!r}]."
        )
    return codes


def _read_continuous(
    column: pd.Series, keys: list[np.ndarray], cells: Bool[np.ndarray, " cells"]
) -> Float[np.ndarray, " cells"]:
    """Return the standardised values, which must be constant within each combination of `keys`."""
    values = column.to_numpy(float, na_value=np.nan)
    value_counts = pd.Series(values[cells]).groupby([key[cells] for key in keys]).nunique()
    if not np.isfinite(values[cells]).all() or value_counts.max() > 1:
        raise InputError(
            f"Expected one finite value of obs[{column.name!r}] for each replicate, because "
            "covariates of dtype float are continuous. Pass replicate=, or convert the column "
            "with .astype(str) if its values are categories."
        )
    return (values - values[cells].mean()) / (values[cells].std() or 1)


def _compare_groups(
    grouped: GroupedRequest, grouping: Grouping, samples: Samples, has_replicates: bool
) -> _Comparisons:
    names, reference = grouped.names, grouping.reference
    replicate_counts = np.zeros(len(names), int)
    if has_replicates:
        assert samples.replicate is not None
        cells = grouping.group >= 0
        pairs = np.column_stack([grouping.group, samples.replicate[grouping.replicate]])[cells]
        replicate_counts = np.bincount(np.unique(pairs, axis=0)[:, 0], minlength=len(names))
        if replicate_counts[reference] < 2 or (replicate_counts >= 2).sum() < 2:
            raise InputError(
                "Expected two or more replicates in each group; "
                f"{format_values(names[replicate_counts < 2])} have fewer. Without replicate=, "
                "the test describes these samples only."
            )
    fits, status_codes = fit_each_group(grouped, grouping)
    alternative_fits = [fits]
    if _may_be_successive(fits):
        alternative_fits.append(fit_each_group(grouped, grouping._replace(successive=True)).fits)
    if reference not in fits.by_group:
        raise InputError(
            f"Expected a reference whose rates can be fitted; {names[reference]!r} has no labeled "
            "cells, or too few durations. Choose another with reference=."
        )
    reference_columns = build_gene_columns(fits, fits.by_group[reference], 1.0)
    ok, no_past, few_cells = map(STATUSES.index, ("ok", "no_past", "few_cells"))
    has_no_rate = np.isin(STATUSES, ["no_counts", "not_converged"])
    reference_half_life = np.where(
        has_no_rate[status_codes[reference]], np.nan, reference_columns["half_life"]
    )

    def compare_group(index: int) -> _GroupResult:
        both_codes = status_codes[[index, reference]]
        codes = both_codes.max(axis=0)
        codes[codes == no_past] = ok  # The test allows for an unknown past.
        if (both_codes == few_cells).any() or (has_replicates and replicate_counts[index] < 2):
            missing = np.full(len(codes), np.nan)
            untested = Contrast(missing, missing, missing, missing, np.inf)
            difference, codes = GroupDifference(untested, untested, np.nan), codes.clip(few_cells)
        else:
            try:
                difference, *alternatives = (
                    Comparison(
                        x, index, samples, grouped.assumptions, codes == ok
                    ).estimate_differences()
                    for x in alternative_fits
                )
            except ConfoundedDesignError:
                raise InputError(
                    f"Expected covariates that do not determine the group; they separate "
                    f"{names[index]!r} from {names[reference]!r} completely. Remove the covariate "
                    "that does, or convert a continuous one to dtype float."
                ) from None
            if alternatives:
                gamma = enclose_contrasts([difference.gamma, alternatives[0].gamma])
                difference = difference._replace(gamma=gamma)
        half_lives = compute_half_life_interval(
            mask_contrast(difference.gamma, ~has_no_rate[both_codes].any(axis=0)), reference_columns
        )
        return _GroupResult(
            mask_contrast(difference.gamma, codes == ok),
            difference.alpha,
            half_lives | {"reference_half_life": reference_half_life},
            codes,
            float(np.exp(difference.log_efficiency_ratio)),
        )

    indices = [index for index in range(len(names)) if index != reference]
    results = map_in_threads(compare_group, indices, "Comparing groups")
    return _Comparisons(fits.estimator.name, dict(zip(indices, results, strict=True)))


def _may_be_successive(fits: ExperimentFit) -> bool:
    """Whether three or more groups each have a harvest time of their own, under other names."""
    grouping, time = fits.study.grouping, fits.study.experiment.time
    harvests = [np.unique(time[group.cells]) for group in fits.study.groups.values()]
    is_one_to_one = len(harvests) == len(np.hstack(harvests)) == len(np.unique(np.hstack(harvests)))
    return is_one_to_one and len(harvests) > 2 and not grouping.successive


def _subtract_results(response: _GroupResult, baseline: _GroupResult) -> _GroupResult:
    return response._replace(
        gamma=subtract_contrasts(response.gamma, baseline.gamma),
        alpha=subtract_contrasts(response.alpha, baseline.alpha),
        status_codes=np.maximum(response.status_codes, baseline.status_codes),
        efficiency_ratio=response.efficiency_ratio / baseline.efficiency_ratio,
    )


def _build_table(
    adata: ad.AnnData,
    labels: pd.DataFrame,
    results: list[_GroupResult],
    genes: Int[np.ndarray, " reported"],
) -> pd.DataFrame:
    """Join the results column by column. `labels` has a row for each result."""

    def join(arrays: Any) -> np.ndarray:
        return np.concatenate([values[genes] for values in arrays])

    columns = get_gene_labels(adata, np.tile(genes, len(results)))
    columns |= {name: pd.Index(labels[name]).repeat(len(genes)) for name in labels}
    for rate in _RATES:
        contrasts = [getattr(result, rate) for result in results]
        for field, suffix in {"log_ratio": "", "low": "_low", "high": "_high"}.items():
            log_ratios = join(getattr(contrast, field) for contrast in contrasts)
            columns[f"log2_{rate}_ratio{suffix}"] = log_ratios / np.log(2)
        columns[f"p_{rate}"] = join(contrast.p_value for contrast in contrasts)
        columns[f"q_{rate}"] = np.concatenate(
            [compute_q_values(contrast.p_value[genes]) for contrast in contrasts]
        )
    for name in results[0].half_lives:
        columns[name] = join(result.half_lives[name] for result in results)
    status_codes = join(result.status_codes for result in results)
    columns["status"] = pd.Categorical.from_codes(status_codes, STATUSES)
    return pd.DataFrame(columns, copy=False)


def _compute_shared_shift(result: _GroupResult) -> dict[str, float]:
    """Return the median log2 ratios of the genes with enough counts to be nearly unbiased."""
    width = np.nan_to_num(result.alpha.high - result.alpha.low, nan=np.inf)
    is_precise = width <= max(_MAX_PRECISE_WIDTH, np.sort(width)[len(width) // 10])
    shifts = {}
    for rate in _RATES:
        log_ratio = getattr(result, rate).log_ratio
        values = log_ratio[is_precise & np.isfinite(log_ratio)]
        shifts[rate] = float(np.median(values) / np.log(2)) if len(values) else np.nan
    return shifts


def _list_warnings(
    shifts: dict[Any, dict[str, float]], efficiency_ratios: dict[Any, float]
) -> list[str]:
    messages = []
    for name, shift in shifts.items():
        if abs(np.log2(efficiency_ratios[name])) > _MIN_REPORTED_LOG2_SHIFT:
            messages.append(
                f"The labeling efficiency of {name!r} appears to be {efficiency_ratios[name]:.2f} "
                "times the reference's. Its ratios are corrected for that. If you know the "
                "efficiencies, pass them as efficiency=."
            )
        if any(abs(value) > 2 * _MIN_REPORTED_LOG2_SHIFT for value in shift.values()):
            messages.append(
                f"Most genes change together in {name!r}: the median gamma is "
                f"{2 ** shift['gamma']:.2f} and the median alpha {2 ** shift['alpha']:.2f} times "
                "the reference's. The ratios include this change. A different uptake of the label "
                "would look the same, so confirm it by other evidence."
            )
    if (omitted_count := len(messages) - _MAX_LOGGED_GROUP_COUNT) > 0:
        messages[_MAX_LOGGED_GROUP_COUNT:] = [
            f"{omitted_count} similar warnings are omitted. See attrs['shared_shift'] and "
            "attrs['efficiency_ratio']."
        ]
    return messages
