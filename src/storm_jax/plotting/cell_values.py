"""Expression, rates and velocity, cell by cell."""

from typing import Unpack

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy import sparse

from _storm_common.annotations import (
    Genes,
    build_gene_mask,
    find_gene_index,
    get_gene_symbols,
    get_obs_column,
)
from _storm_common.cell_scatter import (
    CellStyle,
    Color,
    ensure_cell_axes,
    resolve_cell_colors,
    scatter_cells,
)
from _storm_common.embeddings import get_plot_coordinates
from _storm_common.errors import InputError, require_choice
from _storm_common.plotting import (
    add_legend_below,
    add_range_colorbar,
    build_legend_handle,
    ensure_axes,
    escape_text,
    format_gene_title,
    label_embedding_axes,
    wrap_text,
)
from storm_jax.plotting.formatting import (
    AXIS_LABELS,
    COUNT_UNIT,
    FLUX_UNIT,
    explain_missing_velocity_genes,
    set_log_scale,
)
from storm_jax.tools.record import find_velocity_key, read_fit, read_rates
from storm_jax.tools.velocity_analysis import get_motion_layers, read_cell_order

_HEATMAP_COLUMN_COUNT = 100
_MAX_LABELED_GENES = 30
_CURVE_BIN_COUNT = 30
_MIN_RELATIVE_VALUE = 0.02
_RATE_CURVES = {
    "alpha": ("Transcription", "counts/h", "#d55e00"),
    "gamma": ("Decay rate", "per hour", "#0072b2"),
    "Ms": ("RNA", "counts", "black"),
}
_ARROW_SPACING = 0.06  # Of each axis.


@explain_missing_velocity_genes()
def gene_on_embedding(
    vel: ad.AnnData,
    gene: str,
    *,
    layer: str = "Ms",
    basis: str = "pca",
    ax: Axes | None = None,
    **style: Unpack[CellStyle],
) -> Axes:
    """Colour the cells by a gene's expression, velocity or rate.

    Parameters
    ----------
    vel
        From `tl.velocity`.
    gene
        Its name or symbol.
    layer
        "Ms" (smoothed expression), "velocity", "alpha", "gamma", or for the splicing model "beta".
    basis
        The embedding `obsm["X_<basis>"]`.
    **style
        As in `streamlines`.
    """
    colors = resolve_cell_colors(
        vel, _get_gene_values(vel, gene, layer), _get_color_scale(layer) | style
    )
    position = get_plot_coordinates(vel, basis)
    ax = ensure_axes(ax, (5.2, 4.0))
    ax.set_title(**format_gene_title(get_gene_symbols(vel)[find_gene_index(vel, gene)]))
    scatter_cells(ax, position, colors)
    label_embedding_axes(ax, basis)
    return ax


@explain_missing_velocity_genes()
def phase_portrait(
    vel: ad.AnnData,
    gene: str,
    *,
    color: Color = None,
    ax: Axes | None = None,
    **style: Unpack[CellStyle],
) -> Axes:
    """A gene's RNA against what flows into it, with arrows for its velocity.

    Cells above the line gain RNA and those below lose it, unless the gene's decay rate varies. The
    inflow is transcription, or for spliced velocity splicing.

    Parameters
    ----------
    vel
        From `tl.velocity`.
    gene
        Its name or symbol.
    color
        A column of `obs`, a gene, or a value for each cell. By default, the gene's velocity.
    **style
        As in `streamlines`.
    """
    layers, gene_index = get_motion_layers(vel), find_gene_index(vel, gene)
    level, velocity = (layer[:, gene_index] for layer in layers)
    if (key := find_velocity_key(vel)) is None:
        raise InputError("Expected the AnnData that storm.tl.velocity returns, with its uns.")
    options = read_fit(vel, key).velocity
    spliced = options is not None and options.kind == "spliced"
    decay = read_rates(vel, key)["gamma_s" if spliced else "gamma"].iloc[gene_index]
    inflow = velocity + decay * level if spliced else _get_layer(vel, "alpha")[:, gene_index]
    max_speed = np.quantile(np.abs(velocity), 0.99) or 1.0
    if color is None:
        color, style = _get_gene_values(vel, gene, "velocity"), _get_color_scale("velocity") | style
    colors = resolve_cell_colors(vel, color, style, layer="Ms")

    ax = ensure_cell_axes(ax, colors)
    ax.set_title(**format_gene_title(get_gene_symbols(vel)[gene_index]))
    points = np.column_stack([level, inflow])
    scatter_cells(ax, points, colors)
    ends = np.array([level.min(), level.max()])
    ax.plot(ends, decay * ends, color="black", lw=0.8, ls="--")
    grid_cell = points // (_ARROW_SPACING * np.ptp(points, axis=0)).clip(1e-30)
    cells = np.unique(grid_cell, axis=0, return_index=True)[1]
    ax.quiver(
        level[cells],
        inflow[cells],
        velocity[cells],
        0,
        scale=12 * max_speed,
        width=0.003,
        minlength=0,
    )
    ax.margins(x=0.1)
    ax.set(
        xlabel=f"{'Spliced' if spliced else 'Total'} RNA ({COUNT_UNIT})",
        ylabel=f"Splicing ({FLUX_UNIT})" if spliced else AXIS_LABELS["alpha"],
    )
    arrow = build_legend_handle(
        "Velocity of a cell", marker=r"$\rightarrow$", markersize=12, mew=0, linestyle=""
    )
    add_legend_below(ax, [build_legend_handle("Steady state", linestyle="--"), arrow])
    return ax


@explain_missing_velocity_genes()
def heatmap(
    vel: ad.AnnData,
    *,
    order: str,
    layer: str = "alpha",
    genes: Genes = None,
    ax: Axes | None = None,
) -> Axes:
    """Cell-specific rates along an order of the cells, with genes sorted by where they peak.

    Parameters
    ----------
    vel
        From `tl.velocity`.
    order
        A column of `obs`: numbers or an ordered categorical. Cells are averaged in up to 100
        columns of equal size, and cells of one value stay together.
    layer
        "alpha", "gamma", "beta" (of the splicing model), "Ms" or "velocity". For the switching
        model, alpha is multiplied by the probability of being on.
    genes
        Names or a mask. By default all. Up to 30 are named.
    """
    values, mask = _get_layer(vel, layer), build_gene_mask(vel, genes)
    order_values = read_cell_order(vel, order)
    averaging = _build_bin_averaging(order_values, _HEATMAP_COLUMN_COUNT)
    means = (averaging @ values)[:, mask].T
    by_peak = np.argsort(means.argmax(axis=1), kind="stable")

    ax = ensure_axes(ax, (6.5, 5.0))
    image = ax.imshow(
        _scale_to_unit_range(means[by_peak]), aspect="auto", interpolation="nearest", vmin=0, vmax=1
    )
    add_range_colorbar(ax, image, AXIS_LABELS[layer].partition(" (")[0])
    ticks = np.unique(np.linspace(0, means.shape[1] - 1, 6).round().astype(int))
    tick_cells = [averaging[[tick]].indices for tick in ticks]
    median_cells = [cells[order_values[cells].argsort()[len(cells) // 2]] for cells in tick_cells]
    ax.set_xticks(ticks, map(_format_order_value, vel.obs[order].iloc[median_cells]))
    symbols = get_gene_symbols(vel)[mask][by_peak] if len(means) <= _MAX_LABELED_GENES else []
    ax.set_yticks(range(len(symbols)), map(escape_text, symbols), fontsize="small", style="italic")
    ax.set(xlabel=f"Cells, by {wrap_text(order, 50)}", ylabel=f"{len(means)} genes, by their peak")
    return ax


@explain_missing_velocity_genes()
def gene_rates(vel: ad.AnnData, gene: str, *, order: str, ax: Axes | None = None) -> Axes:
    """Draw a gene's transcription, decay rate and RNA along a trajectory or a cycle.

    Each curve is relative to its mean over the cells, which the legend gives.

    Parameters
    ----------
    vel
        From `tl.velocity`. For one branch of a tree, pass the cells of that lineage.
    gene
        Its name or symbol.
    order
        A column of `obs`: numbers, such as `storm_hours`, or an ordered categorical. Cells without
        a value are left out, and the others are averaged in up to 30 bins.
    """
    gene_index, has_order = find_gene_index(vel, gene), get_obs_column(vel, order, "order").notna()
    order_values = read_cell_order(vel[has_order.to_numpy()], order)
    averaging = _build_bin_averaging(order_values, _CURVE_BIN_COUNT)
    curves = {name: _get_layer(vel, name)[has_order, gene_index] for name in _RATE_CURVES}

    ax = ensure_axes(ax, (5.2, 4.0))
    for name, (label, unit, color) in _RATE_CURVES.items():
        mean = curves[name].mean()
        relative = (averaging @ curves[name] / max(mean, 1e-30)).clip(_MIN_RELATIVE_VALUE)
        ax.plot(
            averaging @ order_values,
            relative,
            color=color,
            label=f"{label}, mean {mean:.2g} {unit}",
        )
    ax.update_datalim([(order_values[0], 0.7), (order_values[0], 1.4)])  # Noise stays small.
    set_log_scale(ax, "y")
    labels = vel.obs[order][has_order]
    if not pd.api.types.is_numeric_dtype(labels):
        ticks, first_cells = np.unique(order_values, return_index=True)
        ax.set_xticks(ticks, map(_format_order_value, labels.iloc[first_cells]))
    ax.set_title(**format_gene_title(get_gene_symbols(vel)[gene_index]))
    ax.set(xlabel=wrap_text(order, 50), ylabel="Relative to the mean")
    add_legend_below(ax, ax.lines, columns=1)
    return ax


def _build_bin_averaging(
    order: Float[np.ndarray, " cells"], max_bin_count: int
) -> sparse.csr_array:
    """Build the matrix that averages cells in bins of equal size. Tied cells share a bin."""
    quantile_bin = np.sort(order).searchsorted(order) * max_bin_count // len(order)
    _, bin_index, bin_size = np.unique(quantile_bin, return_inverse=True, return_counts=True)
    weights = (1 / bin_size[bin_index]).astype(np.float32)
    return sparse.csr_array((weights, (bin_index, np.arange(len(order)))))


def _format_order_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else wrap_text(value, 12)


def _scale_to_unit_range(
    rows: Float[np.ndarray, "rows columns"],
) -> Float[np.ndarray, "rows columns"]:
    """Scale each row to the range 0 to 1. A row that varies only by rounding stays near 0."""
    span = np.maximum(np.ptp(rows, axis=1), 1e-3 * np.abs(rows).max(axis=1) + 1e-30)
    return (rows - rows.min(axis=1, keepdims=True)) / span[:, None]


def _get_gene_values(vel: ad.AnnData, gene: str, layer: str) -> pd.Series:
    values = _get_layer(vel, layer)[:, find_gene_index(vel, gene)]
    return pd.Series(values, vel.obs_names, name=AXIS_LABELS[layer])


def _get_color_scale(layer: str) -> CellStyle:
    """Clip the colour scale at the 1st and 99th percentile, and centre velocity on 0."""
    if layer == "velocity":
        return {"vmin": "p1", "vmax": "p99", "vcenter": 0, "cmap": "coolwarm"}
    return {"vmin": "p1", "vmax": "p99"}


def _get_layer(vel: ad.AnnData, name: str) -> Float[np.ndarray, "cells genes"]:
    get_motion_layers(vel)
    require_choice("layer", name, [layer for layer in AXIS_LABELS if layer in vel.layers])
    return np.asarray(vel.layers[name])
