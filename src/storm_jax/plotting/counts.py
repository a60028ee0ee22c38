"""Figures of the distribution of counts, and of the bursts that explain it."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from _storm_common.annotations import find_gene_index, get_gene_symbols, load_frame
from _storm_common.errors import InputError, format_values
from _storm_common.plotting import ensure_axes, escape_text
from storm_jax.data.strata import Strata
from storm_jax.diagnostics.count_distributions import compute_size_nodes, fit_distributions
from storm_jax.diagnostics.count_tests import (
    compare_total_distributions,
    compute_goodness_of_fit,
    compute_histogram,
)
from storm_jax.io.layouts import Roles
from storm_jax.io.options import Setting
from storm_jax.plotting.formatting import format_p_value, set_log_scale
from storm_jax.tools.count_tests import load_raw_counts, load_total_counts


def new_counts(
    adata: ad.AnnData,
    gene: str,
    *,
    duration: Setting,
    at: float | None = None,
    unit: str | None = None,
    size_factor: Setting | None = None,
    layers: Roles | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A gene's new counts at one duration, beside those that each count model expects.

    Parameters
    ----------
    gene
        Its name or symbol.
    at
        The duration to show, in hours. By default the longest.
    duration, unit, size_factor, layers
        As in `tl.count_test`, whose p-values the legend gives.
    """
    find_gene_index(adata, gene)
    experiment, strata = load_raw_counts(adata, duration, unit, size_factor, gene, layers)
    hours = np.unique(strata.design.began)
    matches = hours[np.isclose(hours, hours[-1] if at is None else at, rtol=0.01)]
    if not len(matches):
        raise InputError(
            f"Expected at= to be one of {format_values(hours.round(3), 20)} h; got {at}."
        )
    cells = experiment.labeled & (experiment.duration == matches[0])
    strata = Strata.from_experiment(experiment, cells)
    edges, observed = compute_histogram(experiment, strata, "new")

    ax = ensure_axes(ax, (5.5, 4.0))
    positions = np.arange(len(edges) + 1)
    ax.bar(positions, observed[0], color="lightgrey", label="observed")
    for name, marker in {"Baseline": "o", "Switching": "x", "Bursting": "s"}.items():
        (fit,) = fit_distributions(experiment, strata, name.lower())
        size, weight = compute_size_nodes(experiment.size_factor[cells], fit)
        expected = weight @ fit.compute_class_probabilities(edges[None, None], size)[0]
        p_value = compute_goodness_of_fit(experiment, strata, [fit]).p_value.item()
        label = f"{name}, {format_p_value(p_value)}"
        ax.plot(positions, expected, marker=marker, ms=4, lw=1, label=label)
    _label_class_axis(ax, edges, "New")
    ax.set(title=f"{escape_text(gene)}, labeled for {matches[0]:.3g} h", ylabel="Cells")
    ax.legend(frameon=False)
    return ax


def totals(
    adata: ad.AnnData,
    gene: str,
    *,
    duration: Setting,
    unit: str | None = None,
    layers: Roles | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The distribution of a gene's total counts at each duration.

    Parameters
    ----------
    gene
        Its name or symbol.
    duration, unit, layers
        As in `tl.totals_test`, whose p-value the title gives.
    """
    find_gene_index(adata, gene)
    experiment, strata = load_total_counts(adata, duration, unit, gene, layers)
    edges, observed = compute_histogram(experiment, strata, "total")
    p_value = compare_total_distributions(experiment, strata).p_value.item()
    ax = ensure_axes(ax, (5.5, 4.0))
    colors = colormaps["viridis"](np.linspace(0, 0.9, len(observed)))
    for hours, cells, color in zip(strata.design.began, observed, colors, strict=False):
        ax.plot(100 * cells / cells.sum(), ".-", color=color, lw=1, label=f"{hours:.3g} h")
    _label_class_axis(ax, edges, "Total")
    ax.set(title=f"{escape_text(gene)}, {format_p_value(p_value)}", ylabel="Cells (%)")
    ax.legend(title="Labeled for", frameon=False, fontsize="small", ncols=1 + len(observed) // 9)
    return ax


def bursts(
    adata: ad.AnnData,
    *,
    genes: str | Sequence[str] = (),
    key: str = "storm",
    ax: Axes | None = None,
) -> Axes:
    """Plot burst size against burst frequency, for the genes that differ from Poisson.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit_bursts`.
    genes
        Names or symbols of genes to label, and to draw with their 95% intervals.
    key
        The key of the fit.
    """
    var = load_frame(adata.var)
    if f"{key}_burst_status" not in var:
        raise InputError(f"Expected var['{key}_burst_status']. Run storm.tl.fit_bursts first.")
    prefix = f"{key}_burst_"
    table = pd.DataFrame(
        {name.removeprefix(prefix): var[name] for name in var if str(name).startswith(prefix)}
    )
    bursty = table[table["status"] == "ok"]
    if bursty.empty:
        raise InputError(f"Expected bursty genes; none has {key}_burst_status 'ok'.")
    indices = [find_gene_index(adata, gene) for gene in np.atleast_1d(genes)]

    ax = ensure_axes(ax, (5.4, 4.6))
    points = ax.scatter(
        bursty["frequency"],
        bursty["size"],
        float(np.clip(8000 / len(bursty), 2, 20)),
        bursty["frequency"] * bursty["size"],
        norm="log",
        lw=0,
        rasterized=True,
    )
    ax.figure.colorbar(points, ax=ax, label="Transcription (detected molecules per hour)")
    for index in indices:
        _draw_burst_interval(ax, table.iloc[index], get_gene_symbols(adata)[index])
    fitted_count = table["status"].isin(["ok", "poisson"]).sum()
    ax.set(
        title=f"{len(bursty):,} of {fitted_count:,} genes are bursty",
        xlabel="Burst frequency (per hour)",
        ylabel="Burst size (detected molecules)",
    )
    set_log_scale(ax, "xy")
    return ax


def _draw_burst_interval(ax: Axes, row: pd.Series, name: str) -> None:
    if row["status"] != "ok":
        raise InputError(f"Expected bursty genes; {name!r} has the status {row['status']!r}.")
    frequency, size = row["frequency"], row["size"]
    ax.plot([row["frequency_low"], row["frequency_high"]], [size, size], color="black", lw=1)
    ax.plot([frequency, frequency], [row["size_low"], row["size_high"]], color="black", lw=1)
    ax.annotate(escape_text(name), (frequency, size), (4, 4), textcoords="offset points")


def _label_class_axis(ax: Axes, edges: np.ndarray, kind: str) -> None:
    names = ["0", *map(str, edges[:-1]), f"{edges[-1]}+"]
    ticks = range(len(names) - 1, -1, -(1 + len(names) // 12))
    ax.set_xticks(ticks, [names[tick] for tick in ticks])
    width = np.diff(edges, prepend=0).max()
    ax.set(xlabel=f"{kind} counts in a cell" + (f", in classes of {width}" if width > 1 else ""))
    ax.set_ylim(bottom=0)
