"""Figures of one gene's counts and of the fit to them."""

from dataclasses import replace
from itertools import product
from typing import Any

import anndata as ad
import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from _storm_common.annotations import find_gene_index, get_gene_symbols
from _storm_common.errors import InputError
from _storm_common.plotting import (
    LEGEND_STYLE,
    RIGHT_MARGIN,
    add_legend_below,
    build_legend_handle,
    ensure_axes,
    escape_text,
    format_gene_title,
    wrap_text,
)
from storm_jax.diagnostics.gene_views import (
    predict_labeled_per_alpha,
    summarize_labeled_counts,
    summarize_old_and_new,
)
from storm_jax.io.loading import load_experiment
from storm_jax.io.options import Options, Setting
from storm_jax.models import Baseline, Splicing
from storm_jax.plotting.formatting import AXIS_LABELS, COUNT_UNIT, set_log_scale
from storm_jax.tools.groups import get_categories
from storm_jax.tools.hours import get_fitted_curve
from storm_jax.tools.record import get_stated_durations, read_fit, read_fitted_gene

_LOSS_LEVELS = [0, 3, 10, 30, 100, 300, 1000]  # The first contour bounds the 95% region.
_RNA_COLORS = {"old": "#9aa5b1", "new": "tab:orange"}
_ERROR_BAR_HANDLE: dict[str, Any] = {"marker": "|", "markersize": 10, "linestyle": ""}


def gene_fit(adata: ad.AnnData, gene: str, *, key: str = "storm", ax: Axes | None = None) -> Axes:
    """Plot a gene's mean labeled counts by duration and the fitted curve, with 95% intervals.

    The band contains the curves of all rates within their intervals. Each curve is scaled to the
    summed counts, within their error, so the figure tests the shape that the rates predict.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit`.
    gene
        A gene name or symbol.
    key
        The key of the fit.
    """
    record = read_fit(adata, key)
    experiment, rates = read_fitted_gene(adata, gene, key)
    is_chase = record.estimator.is_chase or not experiment.pulsed.any()
    kinetics = Splicing if record.has_splicing else Baseline
    counts, names = summarize_labeled_counts(experiment, is_chase), list(kinetics.rate_names)
    rate_ranges = [np.geomspace(rates[f"{name}_low"], rates[f"{name}_high"], 9) for name in names]
    rate_grid = np.array([rates[names].to_numpy(float), *product(*rate_ranges)])
    # A chase curve starts at the first sample; extrapolating a fast decay would dominate the axes.
    start = counts.durations[0] if is_chase else record.lag
    hours = np.linspace(start, 1.05 * counts.durations[-1], 64)
    onset = max(start, record.washout_delay) if is_chase else start
    elapsed = (np.append(hours, counts.durations) - onset).clip(0)
    predicted = predict_labeled_per_alpha(elapsed, rate_grid, kinetics=kinetics, is_chase=is_chase)
    curves, at_durations = np.split(predicted, [len(hours)], axis=1)
    curves = curves * counts.fit_alpha(at_durations)[:, None, None]

    ax = ensure_axes(ax, (5.5, 4.0))
    channel_labels = ["unspliced", "spliced"] if record.has_splicing else ["observed"]
    for channel, label in enumerate(channel_labels):
        curve, color = curves[..., channel], f"C{channel}"
        low, high = curve.min(axis=0) / counts.scale_margin, curve.max(axis=0) * counts.scale_margin
        ax.fill_between(hours, low, high, color=color, alpha=0.2, lw=0)
        ax.plot(hours, curve[0], color=color)
        mean, margin = counts.mean[:, channel], 1.96 * counts.error[:, channel]
        ax.errorbar(counts.durations, mean, margin, fmt="o", color=color, capsize=3, label=label)
    estimates = [
        f"{name} = {rates[name]:.3g}/h ({rates[f'{name}_low']:.3g} to {rates[f'{name}_high']:.3g})"
        for name in names
    ]
    ax.legend(title="\n".join(estimates), frameon=False, alignment="left")
    _set_gene_title(ax, adata, gene)
    ax.set(
        xlabel="Time since washout (h)" if is_chase else "Labeling duration (h)",
        ylabel=f"Labeled RNA ({COUNT_UNIT})",
    )
    handles = [
        build_legend_handle("Fitted curve", color="C0"),
        Patch(color="C0", alpha=0.2, linewidth=0, label="Its 95% interval"),
        build_legend_handle("95% interval of a mean", color="C0", **_ERROR_BAR_HANDLE),
    ]
    add_legend_below(ax, handles)
    return ax


def loss_landscape(
    adata: ad.AnnData, gene: str, *, key: str = "storm", ax: Axes | None = None
) -> Axes:
    """Plot the baseline model's negative log-likelihood of new counts over gamma and alpha.

    A long valley along the line of optimal alpha means that new counts alone barely constrain
    gamma.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit` of a pulse.
    gene
        A gene name or symbol.
    key
        The key of the fit whose gamma is marked.
    """
    record = read_fit(adata, key)
    experiment, rates = read_fitted_gene(adata, gene, key)
    is_chase = not experiment.pulsed.any()
    counts = summarize_labeled_counts(experiment.merge_channels(), is_chase)
    if is_chase or counts.new.sum() <= 0:
        raise InputError(f"Expected new counts from a pulse; gene={gene!r} has none.")
    fitted_gamma = rates["gamma"]
    gamma = np.geomspace(min(0.01, fitted_gamma / 2), max(1.5, 2 * fitted_gamma), 200)
    durations = (counts.durations - record.lag).clip(1e-6)
    mean_per_alpha = predict_labeled_per_alpha(
        durations, gamma[:, None], kinetics=Baseline, is_chase=False
    )
    optimal_alpha = counts.fit_alpha(mean_per_alpha)
    alpha = np.geomspace(optimal_alpha[0] / 1.5, optimal_alpha[-1] * 1.5, 400)
    loss = counts.compute_loss(alpha, mean_per_alpha)

    ax = ensure_axes(ax)
    colors = colormaps["Blues"](np.linspace(0.85, 0, len(_LOSS_LEVELS)))
    contours = ax.contourf(
        gamma, alpha, loss - loss.min(), _LOSS_LEVELS, extend="max", colors=colors
    )
    ax.figure.colorbar(contours, ax=ax, label="Negative log-likelihood above its minimum")
    ax.plot(gamma, optimal_alpha, color="black", lw=1, label="best alpha for each gamma")
    alpha_without_decay = counts.fit_alpha(durations[None, :, None])[0]
    ax.axhline(alpha_without_decay, color="black", lw=1, ls=":", label="best alpha without decay")
    fitted_alpha = np.interp(fitted_gamma, gamma, optimal_alpha)
    label = f"gamma by {record.method}"
    ax.plot(fitted_gamma, fitted_alpha, "o", color="tab:red", mec="white", label=label)
    ax.legend(loc="upper left", fontsize="small")
    _set_gene_title(ax, adata, gene)
    ax.set(xlabel=AXIS_LABELS["gamma"], ylabel=AXIS_LABELS["alpha"])
    set_log_scale(ax, "xy")
    return ax


def time_course(
    adata: ad.AnnData, gene: str, *, key: str = "storm", ax: Axes | None = None
) -> Axes:
    """Plot a gene's transcription after the stimulus, and its old and new RNA at each harvest.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit` with `time=`.
    gene
        A gene name or symbol.
    key
        The key of the fit.
    """
    gene_index, course = find_gene_index(adata, gene), read_fit(adata, key).time_course
    if course is None:
        raise InputError(
            f"Expected a time course in uns[{key!r}]. Run storm.tl.fit with time= first."
        )
    experiment, rates = read_fitted_gene(adata, gene, key)
    harvest_index = np.full(adata.n_obs, -1)
    harvests, harvest_index[experiment.labeled] = np.unique(
        experiment.time[experiment.labeled], return_inverse=True
    )
    alpha, log_alpha_error, expression = (
        get_fitted_curve(adata, key, name)[gene_index]
        for name in ("transcription", "transcription_error", "expression")
    )

    ax, hours = ensure_axes(ax, (6.2, 4.0)), np.asarray(course.knots)
    bar_width = 0.3 * np.diff(np.union1d(harvests, 0)).min()
    _draw_stacked_bars(ax, harvests, *summarize_old_and_new(experiment, harvest_index), bar_width)
    ax.plot(hours, expression, color="black", lw=1.2, label="total RNA, fitted")
    ax.set_ylim(0, 1.05 * max(expression.max(), ax.get_ylim()[1]))
    ax.set_xlabel("Time since the stimulus (h)")

    right = ax.twinx()
    right.spines["top"].set_visible(False)
    (alpha_line,) = right.plot(hours, alpha, color="tab:red", label="transcription (right axis)")
    low, high = alpha * np.exp(-1.96 * log_alpha_error), alpha * np.exp(1.96 * log_alpha_error)
    right.fill_between(hours, low, high, color="tab:red", alpha=0.12, lw=0)
    right.set(ylim=(0, min(high.max(), 3 * alpha.max()) * 1.05))
    right.set_ylabel("Transcription (counts/h)", color="tab:red")

    half_lives = np.log(2) / rates[["gamma", "gamma_high", "gamma_low"]].to_numpy(float)
    _set_gene_title(ax, adata, gene, loc="left")
    subtitle = "half-life {:.2g} h (95% interval {:.2g} to {:.2g})".format(*half_lives)
    ax.set_title(subtitle, loc="right", size="small")
    total, old, new = ax.get_legend_handles_labels()[0]
    error_bar = build_legend_handle("95% interval", **_ERROR_BAR_HANDLE)
    band = Patch(color="tab:red", alpha=0.12, linewidth=0, label="its 95% interval")
    add_legend_below(ax, [new, old, error_bar, total, alpha_line, band])
    return ax


def gene_by_condition(
    adata: ad.AnnData,
    gene: str,
    *,
    groupby: str,
    duration: Setting,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot a gene's mean old and new RNA by group and duration, with 95% intervals.

    More new RNA indicates more transcription. Less old RNA, from the same initial level, indicates
    faster decay.

    Parameters
    ----------
    gene
        A gene name or symbol.
    groupby, duration, **options
        As in `tl.compare`. The options are `unit`, `size_factor`, `layers`, `background` and
        `efficiency`.
    """
    gene_index, groups = find_gene_index(adata, gene), get_categories(adata, groupby, "groupby")
    parsed_options = Options.from_keywords({"duration": duration, **options})
    experiment = load_experiment(adata, parsed_options).experiment
    cells = experiment.labeled & (groups.codes >= 0)
    if not (experiment.layout.total and cells.any()):
        raise InputError("Expected labeled cells with total counts, from which old RNA is derived.")
    cell_keys = np.stack([groups.codes, get_stated_durations(experiment)], axis=1)
    bar_index = np.full(adata.n_obs, -1)
    bar_keys, bar_index[cells] = np.unique(cell_keys[cells], axis=0, return_inverse=True)
    group_index, durations = bar_keys[:, 0].astype(int), bar_keys[:, 1]
    means, errors = summarize_old_and_new(
        replace(experiment, genes=np.array([gene_index])), bar_index
    )

    x, xlabel = np.arange(len(bar_keys), dtype=float), escape_text(groupby)
    labels = [wrap_text(name) for name in groups.categories[group_index]]
    if np.ptp(durations) > 0:
        x += 0.6 * group_index
        xlabel += ", labeling time"
        labels = [f"{name}, {hours:g} h" for name, hours in zip(labels, durations, strict=True)]
    ax = ensure_axes(ax, (2.6 + 0.5 * len(bar_keys), 3.8))
    _draw_stacked_bars(ax, x, means, errors, 0.8)
    rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if max(map(len, labels)) > 5 else {}
    ax.set_xticks(x, labels, **rotation)
    _set_gene_title(ax, adata, gene)
    ax.set(xlabel=xlabel, ylim=(0, None))
    old, new = ax.get_legend_handles_labels()[0]
    handles = [new, old, build_legend_handle("95% interval", **_ERROR_BAR_HANDLE)]
    ax.legend(handles=handles, **RIGHT_MARGIN, **LEGEND_STYLE)
    return ax


def _set_gene_title(ax: Axes, adata: ad.AnnData, gene: str, **style: Any) -> None:
    symbol = get_gene_symbols(adata)[find_gene_index(adata, gene)]
    ax.set_title(**format_gene_title(symbol), **style)


def _draw_stacked_bars(
    ax: Axes,
    x: Float[np.ndarray, " bars"],
    means: Float[np.ndarray, "2 bars"],
    errors: Float[np.ndarray, "2 bars"],
    width: float,
) -> None:
    bottoms = (0, means[0])
    for name, height, bottom, error in zip(_RNA_COLORS, means, bottoms, errors, strict=True):
        ax.bar(
            x,
            height,
            width,
            bottom,
            yerr=1.96 * error,
            color=_RNA_COLORS[name],
            label=f"{name} RNA",
            error_kw={"lw": 0.8},
        )
    ax.set_ylabel(f"RNA ({COUNT_UNIT})")
