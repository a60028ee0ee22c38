"""The figure of a trajectory on a time axis in hours."""

from typing import Unpack

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from _storm_common.annotations import get_obs_column
from _storm_common.cell_scatter import (
    CellStyle,
    Color,
    ensure_cell_axes,
    resolve_cell_colors,
    scatter_cells,
)
from _storm_common.plotting import (
    add_legend_below,
    build_legend_handle,
    compute_tree_rows,
    escape_text,
)
from storm_jax.tools.hours import path_hours

_DIRECTION_STYLES = {1: ("^", "#b2182b", "Targets rise"), -1: ("v", "#2166ac", "Targets fall")}
_MAX_TFS_PER_PATH = 5
_TF_LINE_HEIGHT = 0.14  # In units of the distance between leaves.


def tree_in_hours(
    adata: ad.AnnData,
    timing: pd.DataFrame | None = None,
    *,
    color: Color = None,
    q_value: float = 0.05,
    key: str = "storm",
    ax: Axes | None = None,
    **style: Unpack[CellStyle],
) -> Axes:
    """Plot the paths and their cells on a time axis in hours, with TFs at their action times.

    A path is dashed if its duration cannot be measured.

    Parameters
    ----------
    adata
        An AnnData after `tl.fit` with `trajectory=`.
    timing
        The result of `tl.tf_timing`. Each path shows up to five TFs, with their 95% intervals.
    color
        A column of `obs` or a gene by which the cells are coloured.
    q_value
        The maximum q-value of the TFs that are shown.
    **style
        As in `streamlines`.
    """
    paths = path_hours(adata, key=key)
    path_rows = compute_tree_rows(paths["parent"].to_numpy())
    cell_hours = get_obs_column(adata, f"{key}_hours", "the fit").to_numpy(float)
    cell_path = get_obs_column(adata, f"{key}_path", "the fit").to_numpy(float).astype(int)
    colors = resolve_cell_colors(adata, color, {"size": 3, **style})
    jitter = np.random.default_rng(0).uniform(0.03, 0.16, adata.n_obs)

    ax = ensure_cell_axes(ax, colors, (8.0, min(12, 2.8 + 1.5 * np.ptp(path_rows))))
    scatter_cells(ax, np.column_stack([cell_hours, path_rows[cell_path] - jitter]), colors)
    _draw_paths(ax, paths, path_rows)
    handles = [build_legend_handle("Path")]
    if np.isinf(paths["hours_high"]).any():
        handles.append(build_legend_handle("Path of unknown duration", linestyle="--"))
    if timing is not None:
        end_hours = float((paths["start"] + paths["hours"]).max())
        _draw_tfs(ax, timing[timing["q_value"] <= q_value], path_rows, end_hours)
        handles += [
            build_legend_handle(f"{label} (95% interval)", marker=marker, color=marker_color)
            for marker, marker_color, label in _DIRECTION_STYLES.values()
        ]
    ax.set(xlabel="Hours", yticks=[], ylim=(path_rows.min() - 0.35, None))
    ax.spines["left"].set_visible(False)
    add_legend_below(ax, handles, columns=4)
    return ax


def _draw_paths(ax: Axes, paths: pd.DataFrame, path_rows: Float[np.ndarray, " paths"]) -> None:
    for path in paths.itertuples():
        start, end, y = path.start, path.start + path.hours, path_rows[path.Index]
        ax.plot((start, end), (y, y), color="black", ls="--" if np.isinf(path.hours_high) else "-")
        ax.plot(end, y, "|", color="black")
        if path.parent >= 0:
            ax.plot((start, start), (path_rows[int(path.parent)], y), color="black", lw=0.8)
        label_position = ((start + end) / 2, y - 0.18)
        ax.annotate(f"P{path.Index}", label_position, ha="center", va="top", fontsize="small")


def _draw_tfs(
    ax: Axes, timing: pd.DataFrame, path_rows: Float[np.ndarray, " paths"], end_hours: float
) -> None:
    top = timing.sort_values("q_value", kind="stable").groupby("path").head(_MAX_TFS_PER_PATH)
    top = top.sort_values("hours")
    for tf, line_index in zip(top.itertuples(), top.groupby("path").cumcount(), strict=True):
        marker, color, _ = _DIRECTION_STYLES[tf.direction]
        y = path_rows[tf.path] + _TF_LINE_HEIGHT * (line_index + 0.7)
        ax.plot((tf.hours_low, min(tf.hours_high, end_hours)), (y, y), color=color, lw=1, alpha=0.6)
        ax.plot(tf.hours, y, marker, color=color)
        ax.annotate(
            escape_text(tf.tf), (tf.hours, y), (6, 2), textcoords="offset points", fontsize="small"
        )
