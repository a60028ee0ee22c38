"""The flow of cells on an embedding."""

from numbers import Real
from typing import Any, Unpack

import anndata as ad
import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from _storm_common.cell_scatter import (
    CellStyle,
    Color,
    ensure_cell_axes,
    resolve_cell_colors,
    scatter_cells,
)
from _storm_common.embeddings import get_plot_columns, get_plot_coordinates
from _storm_common.errors import InputError
from _storm_common.plotting import add_legend_below, build_legend_handle, label_embedding_axes
from storm_jax.plotting.formatting import explain_missing_velocity_genes
from storm_jax.tools.record import find_velocity_key, read_fit
from storm_jax.tools.velocity_analysis import compute_arrows
from storm_jax.velocity.evidence import SIGNIFICANCE_LEVEL

_GRID_SIZE = 120
_BLUR_SD = 3.0  # In grid steps.
_MAX_ARROW_COUNT = 6000
_MIN_LINE_WIDTH, _MAX_LINE_WIDTH = 0.3, 1.5
_MIN_NEARBY_CELLS = 3
"""A line is drawn only where this many cells are near, so that none leads to an outlier."""
_LABEL_STYLE = {"color": "black", "arrowstyle": "-|>"}
_EXTERNAL_STYLE = {"color": "#6a1b9a", "arrowstyle": "->"}
_EXTERNAL_SOURCES = {"harvest times": "the harvest times", "order": "the given order"}


class _Grid:
    """Kernel averages of values at the cells, on a regular grid."""

    def __init__(self, position: Float[np.ndarray, "cells 2"]) -> None:
        margin = 0.03 * np.ptp(position, axis=0)
        extent = np.transpose([position.min(axis=0) - margin, position.max(axis=0) + margin])
        self.position = position
        self.edges = np.histogramdd(position, _GRID_SIZE, extent.tolist())[1]
        self.x, self.y = ((edges[1:] + edges[:-1]) / 2 for edges in self.edges)
        self.density = self.smooth_values(np.ones(len(position)))
        self.is_occupied = self._find_occupied_points()

    def smooth_values(self, values: np.ndarray) -> Float[np.ndarray, "y x"]:
        sums = np.histogramdd(self.position, self.edges, weights=values)[0]
        blur_sd = _BLUR_SD * max(1, (1000 / len(self.position)) ** 0.25)
        return gaussian_filter(sums.T, blur_sd, mode="constant")

    def average_arrows(
        self, arrows: Float[np.ndarray, "cells 2"], is_shown: Bool[np.ndarray, " cells"]
    ) -> np.ma.MaskedArray:
        """Average the shown arrows, masked except where shown cells are the local majority."""
        density = self.smooth_values(is_shown.astype(float))
        flow = [self.smooth_values(is_shown * part) / density.clip(1e-30) for part in arrows.T]
        is_masked = ~self.is_occupied | (density <= self.density / 2)
        return np.ma.masked_array(flow, [is_masked, is_masked])

    def _find_occupied_points(self) -> Bool[np.ndarray, "y x"]:
        """Mark the points that are about as close to cells as cells are to each other."""
        step = [self.x[1] - self.x[0], self.y[1] - self.y[0]]
        coordinates = (self.position - [self.x[0], self.y[0]]) / step
        tree = KDTree(coordinates)
        spacing = np.quantile(tree.query(coordinates, [_MIN_NEARBY_CELLS + 1])[0], 0.9)
        points = np.stack(np.meshgrid(range(_GRID_SIZE), range(_GRID_SIZE)), axis=-1)
        return tree.query(points, [_MIN_NEARBY_CELLS])[0][..., 0] <= max(1.3 * spacing, 2.5)


@explain_missing_velocity_genes()
def streamlines(
    vel: ad.AnnData,
    *,
    basis: str = "pca",
    color: Color = None,
    layer: str = "Ms",
    density: float = 1.5,
    max_q_value: float = SIGNIFICANCE_LEVEL,
    ax: Axes | None = None,
    **style: Unpack[CellStyle],
) -> Axes:
    """Draw cells and the streamlines of their velocity. Faster flow has thicker lines.

    Black lines are drawn where the labels show motion. Purple lines with open arrowheads are drawn
    where the direction comes from harvest times or from a given order.

    Parameters
    ----------
    vel
        From `tl.velocity`.
    basis
        The embedding `obsm["X_<basis>"]`.
    color
        A column of `obs`, a gene, or a Series with a value for each cell.
    layer
        Where a gene's colours come from: "Ms" (smoothed expression), "velocity", "alpha" or
        "gamma".
    density
        How close the lines are.
    max_q_value
        Black lines need an `obs["velocity_q_value"]` of at most this. With 1, noise is drawn too.
    **style
        As in scanpy: `palette` and `groups` for categories; `cmap`, `vmin`, `vmax` and `vcenter`
        for numbers; `size`, `alpha`, `legend_loc`, `title` and `frameon`.
    """
    if not (isinstance(max_q_value, Real) and 0 <= max_q_value <= 1):
        raise InputError(f"Expected max_q_value from 0 to 1; got {max_q_value!r}.")
    cells = np.sort(np.random.default_rng(0).permutation(vel.n_obs)[:_MAX_ARROW_COUNT])
    arrows = compute_arrows(vel, basis, cells, per_hour=True)[:, get_plot_columns(basis)]
    position = get_plot_coordinates(vel, basis)
    colors = resolve_cell_colors(vel, color, {"alpha": 0.6, **style}, layer)
    ax = ensure_cell_axes(ax, colors)
    scatter_cells(ax, position, colors)
    label_embedding_axes(ax, basis)

    # A velocity object from an earlier release has no test, and all of its arrows are drawn.
    q_value = np.asarray(vel.obs.get("velocity_q_value", np.zeros(vel.n_obs)))
    source = np.asarray(vel.obs.get("velocity_source", np.full(vel.n_obs, "labels")))
    is_external, grid = np.isin(source, list(_EXTERNAL_SOURCES)), _Grid(position[cells])
    label_flow = grid.average_arrows(arrows, (~is_external & (q_value <= max_q_value))[cells])
    external_flow = grid.average_arrows(arrows, is_external[cells])
    speeds = np.ma.hypot(*np.ma.hstack([label_flow, external_flow])).compressed()
    if not speeds.any():
        text = f"No evidence of motion in the labels (q ≤ {max_q_value:g})"
        add_legend_below(ax, [build_legend_handle(text, linestyle="")])
        return ax

    high_speed = np.quantile(speeds, 0.9).clip(1e-30)
    handles = [
        build_legend_handle(
            f"{100 * high_speed / np.ptp(grid.x):.2g}% of the width per hour",
            linewidth=_MAX_LINE_WIDTH,
            color=(_EXTERNAL_STYLE if is_external.any() else _LABEL_STYLE)["color"],
        )
    ]
    for flow, line_style in ((label_flow, _LABEL_STYLE), (external_flow, _EXTERNAL_STYLE)):
        if flow.count():
            width_range = [_MIN_LINE_WIDTH, _MAX_LINE_WIDTH]
            width = np.interp(np.hypot(*flow.filled(0)), [0, high_speed], width_range)
            options: dict[str, Any] = {"arrowsize": 0.9, "minlength": 0.05, **line_style}
            ax.streamplot(grid.x, grid.y, *flow, density=density, linewidth=width, **options)
    if "velocity_q_value" in vel.obs:
        handles += _describe_evidence(vel, source[is_external], max_q_value, label_flow.count() > 0)
    add_legend_below(ax, handles, columns=1)
    return ax


def _describe_evidence(
    vel: ad.AnnData, external_sources: np.ndarray, max_q_value: float, has_label_lines: bool
) -> list[Line2D]:
    fraction = np.mean(vel.obs["velocity_q_value"] <= max_q_value)
    text = f"The labels show motion in {fraction:.0%} of the cells (q ≤ {max_q_value:g})"
    handles = [build_legend_handle(text, linestyle="-" if has_label_lines else "")]
    if has_label_lines and (key := find_velocity_key(vel)) and read_fit(vel, key).past_missing:
        text = "The fit lacks the past of these cells, so lines can point backward"
        handles.append(build_legend_handle(text, linestyle=""))
    if len(external_sources):
        agreement = vel.uns.get("velocity_evidence", {}).get("label_agreement", np.nan)
        source = _EXTERNAL_SOURCES[external_sources[0]]
        text = f"Direction from {source}; correlation with the labels {agreement:.2f}"
        handles.insert(0, build_legend_handle(text, color=_EXTERNAL_STYLE["color"]))
    return handles
