"""Figures of the rates of all genes of a fit."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Bool
from matplotlib.axes import Axes

from _storm_common.errors import InputError, require_choice
from _storm_common.plotting import LEGEND_STYLE, ensure_axes, escape_text
from storm_jax.plotting.formatting import AXIS_LABELS, set_log_scale
from storm_jax.tools.record import get_selected_mask, read_fit, read_rates

_LINEAR_SCALE_COLUMNS = ("r2", "p_off")
_MIN_LOG_SCALE_VALUE = 1e-9  # Excludes the near-zero alpha of genes without new counts.


def half_lives(adata: ad.AnnData, *, key: str = "storm", ax: Axes | None = None) -> Axes:
    """Plot a histogram of half-lives, with selected and other genes stacked.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit`.
    key
        The key of the fit.
    """
    rates = read_rates(adata, key).dropna(subset="half_life")
    hours, is_selected = rates["half_life"].to_numpy(), get_selected_mask(rates)
    bin_count = int(np.clip(len(hours) ** 0.5, 10, 50))
    edges = 10 ** np.histogram_bin_edges(np.log10(hours), bin_count)
    edges *= np.linspace(0.999, 1.001, bin_count + 1)  # Rounding must not exclude the extremes.

    ax = ensure_axes(ax, (5.5, 3.5))
    ax.hist(
        [hours[is_selected], hours[~is_selected]],
        edges,
        stacked=True,
        color=["tab:blue", "lightgrey"],
        label=[f"selected ({is_selected.sum()})", f"other ({(~is_selected).sum()})"],
    )
    is_relative = read_fit(adata, key).size_factor is None
    label = "Half-life (h), including dilution by growth" if is_relative else "Half-life (h)"
    ax.set(xlabel=label, ylabel="Genes")
    set_log_scale(ax, "x")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, **LEGEND_STYLE)
    return ax


def compare_fits(
    adata: ad.AnnData,
    keys: tuple[str, str],
    *,
    column: str | tuple[str, str] = "gamma",
    ax: Axes | None = None,
) -> Axes:
    """Plot a rate, or the goodness of fit, of one fit against that of another.

    Parameters
    ----------
    adata
        An AnnData after two calls of `tl.fit` with different `key_added`.
    keys
        The keys of the fits on the x axis and the y axis. They may be equal.
    column
        "gamma", "alpha", "beta", "gamma_s", "p_off", "half_life" or "r2", or one for each axis.
    """
    columns = (column, column) if isinstance(column, str) else column
    if isinstance(keys, str) or len(keys) != 2 or len(columns) != 2:
        raise InputError(
            f"Expected two keys, and one or two columns; got keys={keys!r} and column={column!r}."
        )
    values, labels, is_selected = [], [], np.ones(adata.n_vars, bool)
    for key, name in zip(keys, columns, strict=True):
        rates, record = read_rates(adata, key), read_fit(adata, key)
        require_choice(f"column, for {key!r},", name, rates.columns.intersection(list(AXIS_LABELS)))
        values.append(rates[name])
        labels.append(f"{AXIS_LABELS[name]}\n{escape_text(key)}: {record.model}, {record.method}")
        is_selected &= get_selected_mask(rates)

    x, y = values
    ax = _scatter_genes(ax, x, y, is_selected, "selected by both")
    if (columns[0] in _LINEAR_SCALE_COLUMNS) == (columns[1] in _LINEAR_SCALE_COLUMNS):
        limits = [max(x.min(), y.min()), min(x.max(), y.max())]
        ax.plot(limits, limits, color="black", lw=0.8, label="equal", scalex=False, scaley=False)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    _add_legend(ax)
    return ax


def robustness(adata: ad.AnnData, *, key: str = "storm", ax: Axes | None = None) -> Axes:
    """Plot how precisely new counts determine each gene's gamma, against its goodness of fit.

    Genes with an r2 below -1 are outside the axis limits.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit` of a pulse with several durations.
    key
        The key of the fit.
    """
    rates = read_rates(adata, key)
    ax = _scatter_genes(ax, rates["r2"], rates["robustness"], get_selected_mask(rates), "selected")
    ax.set(xlabel=AXIS_LABELS["r2"], ylabel=AXIS_LABELS["robustness"])
    if rates["r2"].min() < -1:
        ax.set_xlim(-1, 1.05)
    _add_legend(ax)
    return ax


def _scatter_genes(
    ax: Axes | None,
    x: pd.Series,
    y: pd.Series,
    is_selected: Bool[np.ndarray, " genes"],
    selected_label: str,
) -> Axes:
    points = pd.DataFrame({"x": x.to_numpy(float), "y": y.to_numpy(float)})
    log_axes = [
        axis for axis, values in (("x", x), ("y", y)) if values.name not in _LINEAR_SCALE_COLUMNS
    ]
    is_shown = points.notna().all(axis=1) & (points[log_axes] > _MIN_LOG_SCALE_VALUE).all(axis=1)
    if not is_shown.any():
        raise InputError(
            f"Expected genes with both {x.name} and {y.name}; there are none. Robustness needs "
            "several durations, and so does r2, except in a time course or with 'two_stage'."
        )
    ax = ensure_axes(ax, (5.0, 4.6))
    size = float(np.clip(8000 / is_shown.sum(), 2, 20))
    subsets = [("all", is_shown, "darkgrey"), (selected_label, is_shown & is_selected, "tab:blue")]
    for name, genes, color in subsets:
        correlation = points[genes].corr(method="spearman").iloc[0, 1]
        label = f"{name} ({genes.sum()})"
        label += "" if np.isnan(correlation) else f", Spearman {correlation:.2f}"
        ax.scatter("x", "y", size, color, data=points[genes], lw=0, label=label, rasterized=True)
    set_log_scale(ax, "".join(log_axes))
    return ax


def _add_legend(ax: Axes) -> None:
    legend = ax.legend(loc="lower left", bbox_to_anchor=(0, 1), **LEGEND_STYLE)
    plt.setp(legend.legend_handles[:2], sizes=[20])
