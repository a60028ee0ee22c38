"""The tables of the report, and the charts that draw the fit of a chosen gene."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.annotations import get_gene_symbols
from _storm_common.report.content import Chart, Series, Table, build_colors
from storm_jax.data.experiment import Cells, Experiment
from storm_jax.data.sums import sum_rows_by_index
from storm_jax.plotting.formatting import COUNT_UNIT
from storm_jax.tools.hours import get_fitted_curve
from storm_jax.tools.record import FitRecord, read_fit, read_rates, read_stated_experiment

_MAX_CHANGE_ROW_COUNT = 20_000
_CURVE_GRID = np.linspace(0, 1, 14) ** 1.7  # Denser at the start, where fast genes change.
_BLUE, _ORANGE, _RED, _GREY = "#17598f", "#e07b00", "#c0392b", "#5f6b78"
_RATE_TITLES = {
    "status": "Status",
    "gamma": "Degradation (/h)",
    "alpha": "Transcription (/h)",
    "beta": "Splicing (/h)",
    "burst_size": "Burst size",
    "burst_frequency": "Bursts (/h)",
}
_CHANGE_TITLES = {
    "group": "Group",
    "interaction": "Within",
    "log2_alpha_ratio": "Transcription (log2)",
    "q_alpha": "q, transcription",
    "log2_gamma_ratio": "Degradation (log2)",
    "q_gamma": "q, degradation",
    "half_life": "Half-life (h)",
    "reference_half_life": "In reference (h)",
    "status": "Status",
}
_GROUP_TITLES = {
    "group": "Group",
    "interaction": "Within",
    "mechanism": "Acts on",
    "n_alpha_up": "Transcription up",
    "n_alpha_down": "Transcription down",
    "n_gamma_up": "Degradation up",
    "n_gamma_down": "Degradation down",
}


def build_gene_table(adata: ad.AnnData, key: str) -> Table:
    """Tabulate every gene that has rates, from the narrowest interval to the widest."""
    record, rates = read_fit(adata, key), read_rates(adata, key)
    genes = np.flatnonzero(rates["gamma"].notna())
    rates = rates.iloc[genes].reset_index(drop=True)
    columns = {"Gene": get_gene_symbols(adata)[genes], "Half-life (h)": rates["half_life"]}
    with np.errstate(divide="ignore"):
        columns["From (h)"] = np.log(2) / rates["gamma_high"]
        columns["To (h)"] = np.log(2) / rates["gamma_low"]
    rows = pd.DataFrame(columns).join(_select_columns(rates, _RATE_TITLES))
    if not get_gene_symbols(adata).equals(adata.var_names):
        rows["Identifier"] = adata.var_names[genes]
    order = np.lexsort([rows["To (h)"] / rows["From (h)"], rates["status"] != "ok"])

    description = (
        "Each gene's half-life, with its 95% interval (From, To). Trust the genes whose status is "
        "ok. Transcription is in counts per hour. "
    )
    if record.trajectory is not None:
        charts = _build_trajectory_charts(adata, key, genes)
    elif record.time_course is not None:
        charts = _build_course_charts(adata, key, genes)
    else:
        experiment = read_stated_experiment(adata, key).select_genes(genes)
        charts = _build_label_charts(experiment, record, rates)
        description += (
            "The chart's curve is what the half-life implies if the gene's level is steady. The "
            "points of a gene whose level is changing can lie off that curve."
        )
    return Table("Genes", description, rows.iloc[order], order, charts)


def _select_columns(frame: pd.DataFrame, titles: dict[str, str]) -> pd.DataFrame:
    return frame[[name for name in titles if name in frame]].rename(columns=titles)


def _compute_mean_counts(
    experiment: Experiment, hours: Float[np.ndarray, " cells"], cells: Bool[np.ndarray, " cells"]
) -> tuple[Float[np.ndarray, " times"], Float[np.ndarray, "kinds genes times"]]:
    """Return the distinct `hours` of `cells`, and the mean new and any total counts at each."""
    index = np.full(len(cells), -1)
    times, index[cells] = np.unique(hours[cells], return_inverse=True)
    sums = experiment.merge_channels().sum_blocks(
        partial(_sum_block, index_count=len(times)), index, description="Summing counts"
    )
    return times, sums.swapaxes(1, 2) / np.bincount(index[cells], experiment.size_factor[cells])


def _sum_block(
    cells: Cells, index: Int[np.ndarray, " cells"], index_count: int
) -> Float[np.ndarray, "kinds times genes"]:
    return np.stack([sum_rows_by_index(x, index, index_count) for x in cells.new + cells.total])


def _build_label_charts(
    experiment: Experiment, record: FitRecord, rates: pd.DataFrame
) -> list[Chart]:
    """Draw the pulse, or the chase if there is no pulse of several durations."""
    is_chase = bool(experiment.chase.any()) and len(set(experiment.duration[experiment.pulsed])) < 2
    hours, cells = experiment.duration, experiment.pulsed
    if is_chase:
        hours, cells = experiment.chase, experiment.labeled
    times, means = _compute_mean_counts(experiment, hours, cells)
    observed = means[0]
    if record.has_totals:
        observed = observed / np.where(means[1] > 0, means[1], np.nan)

    onset = max(record.washout_delay, times[0]) if is_chase else record.lag
    grid = onset + _CURVE_GRID * (1.1 * times[-1] - onset)
    gamma = rates[["gamma", "gamma_low", "gamma_high"]].to_numpy(float).T[..., None]
    elapsed = (np.append(times, grid) - onset).clip(0)
    remaining = np.exp(-gamma.clip(1e-6, 1e3) * elapsed)
    at_times, curves = np.split(remaining if is_chase else 1 - remaining, [len(times)], axis=-1)
    if is_chase or not record.has_totals:  # The half-life then predicts only the curve's shape.
        curves *= (np.nansum(observed, axis=-1) / at_times.sum(axis=-1))[..., None]
    series = [
        Series("Fitted, with 95% interval", _BLUE, grid, curves[0], interval=curves[1:]),
        Series("Measured, after correction", _ORANGE, times, observed, is_line=False),
    ]
    x_label = "Time since washout (h)" if is_chase else "Labeling duration (h)"
    y_label = "Labeled fraction of the RNA" if record.has_totals else f"Labeled RNA ({COUNT_UNIT})"
    return [Chart(x_label, y_label, series)]


def _build_course_charts(
    adata: ad.AnnData, key: str, genes: Int[np.ndarray, " genes"]
) -> list[Chart]:
    course = read_fit(adata, key).time_course
    assert course is not None
    experiment = read_stated_experiment(adata, key).select_genes(genes)
    harvests, (new, total) = _compute_mean_counts(experiment, experiment.time, experiment.labeled)
    alpha, error, level = (
        get_fitted_curve(adata, key, name)[genes]
        for name in ("transcription", "transcription_error", "expression")
    )
    # The cap keeps an undetermined stretch of the curve from flattening the rest of the chart.
    limits = alpha * np.exp(np.multiply.outer([-1.96, 1.96], error.clip(max=10)))
    limits = np.minimum(limits, 3 * alpha.max(axis=1, keepdims=True))
    rna = [
        Series("Total RNA, fitted", _GREY, course.knots, level),
        Series("Total RNA, measured", _GREY, harvests, total, is_line=False),
        Series("New RNA, measured", _ORANGE, harvests, new, is_line=False),
    ]
    rate = Series("Transcription, with 95% interval", _RED, course.knots, alpha, interval=limits)
    x_label = "Time since the stimulus (h)"
    return [
        Chart(x_label, f"RNA ({COUNT_UNIT})", rna),
        Chart(x_label, "Transcription (counts/h)", [rate]),
    ]


def _build_trajectory_charts(
    adata: ad.AnnData, key: str, genes: Int[np.ndarray, " genes"]
) -> list[Chart]:
    trajectory = read_fit(adata, key).trajectory
    assert trajectory is not None
    knots = pd.DataFrame(trajectory.knots)
    paths = knots.groupby("path").indices
    y_labels = {"expression": f"RNA ({COUNT_UNIT})", "transcription": "Transcription (counts/h)"}
    charts = []
    for name, y_label in y_labels.items():
        values, series = get_fitted_curve(adata, key, name)[genes], []
        for (path, indices), color in zip(paths.items(), build_colors(len(paths)), strict=True):
            if (parent := knots["parent"][indices[0]]) >= 0:
                indices = np.append(parent, indices)
            hours = knots["hours"].to_numpy()[indices]
            series.append(Series(f"Path {path}, fitted", color, hours, values[:, indices]))
        charts.append(Chart("Hours along the trajectory", y_label, series))
    return charts


def build_group_table(summary: pd.DataFrame) -> Table:
    description = "The number of genes that change in each group, at a q-value below 0.05."
    return Table("Groups", description, _select_columns(summary, _GROUP_TITLES))


def build_change_table(comparison: pd.DataFrame) -> Table:
    """Tabulate the rows of a comparison, from the strongest evidence to the weakest."""
    p_value = comparison[["p_alpha", "p_gamma"]].min(axis=1).to_numpy()
    changes = comparison.iloc[np.argsort(p_value, kind="stable")[:_MAX_CHANGE_ROW_COUNT]]
    rows = _select_columns(changes, _CHANGE_TITLES)
    rows.insert(0, "Gene", changes.get("gene_name", changes["gene"]).astype(str))
    description = (
        "Each gene's change against the reference. A log2 ratio of 1 is a doubling. Among the "
        "genes with a q-value below 0.05, about one in twenty is expected to be false."
    )
    if len(changes) < len(comparison):
        description += f" These are the {len(changes):,} strongest of {len(comparison):,} rows."
    hours = 12 * _CURVE_GRID
    names = ["reference_half_life", "half_life", "half_life_low", "half_life_high"]
    remaining = 0.5 ** (hours / changes[names].to_numpy(float).T[..., None].clip(1e-6))
    series = [
        Series("Reference", _GREY, hours, remaining[0]),
        Series("Group, with 95% interval", _RED, hours, remaining[1], interval=remaining[2:]),
    ]
    chart = Chart("Hours", "Fitted fraction of the RNA that remains", series)
    return Table("Changes", description, rows, np.arange(len(rows)), [chart])
