"""The tree as a diagram or on an embedding of the cells, and the convergence of its fit."""

from typing import Any, Unpack

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from scipy.interpolate import make_interp_spline

from _storm_common.cell_scatter import (
    CellColors,
    CellStyle,
    Color,
    ensure_cell_axes,
    resolve_cell_colors,
    scatter_cells,
)
from _storm_common.embeddings import get_plot_coordinates
from _storm_common.errors import require_choice
from _storm_common.forests import compute_depths
from _storm_common.plotting import (
    add_legend_below,
    build_legend_handle,
    compute_tree_rows,
    ensure_axes,
    label_embedding_axes,
    wrap_text,
)
from cshmm_jax.model.tree import Trajectory, find_children, find_leaves
from cshmm_jax.plotting.tfs import DIRECTION_COLORS, EVIDENCE_NOTE, format_tf_labels, select_top_tfs
from cshmm_jax.tools import record

_AXIS_LABELS = {"distance": "Distance in expression from the root", "pseudotime": "Pseudotime"}
_MAX_HALF_HEIGHT = 0.17  # Of a band of cells, in rows.
_LABEL_SPACING = 8.5  # In points.
_CELLS_PER_KNOT = 20
_MAX_KNOT_COUNT = 4
_MIN_LINE_WIDTH, _MAX_LINE_WIDTH = 0.6, 3.5
_ROOT_STYLE: dict[str, Any] = {"marker": "o", "ms": 8, "mfc": "w", "mec": "k", "mew": 1.5, "ls": ""}
_PATH_LABEL_BOX = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": "0.15", "lw": 0.6}


def tree(
    adata: ad.AnnData,
    *,
    color: Color = None,
    basis: str | None = None,
    x: str = "distance",
    n_tfs: int = 3,
    layer: str | None = None,
    key: str = "cshmm",
    ax: Axes | None = None,
    **style: Unpack[CellStyle],
) -> Axes:
    """Draw the tree, with cells along the paths and TFs at their onsets.

    A path is as long as the change of expression along it, and wider if it has more cells. A TF
    that began before its path is drawn at the path's start. After `tl.bootstrap`, each branch
    shows its support on its first path.

    Parameters
    ----------
    adata
        Fitted data, or cells placed by `tl.predict`.
    color
        A column of `obs`, a gene, or a Series with a value for each cell, such as a column of
        `obsm["cshmm_fates"]` or of `tl.tf_activity`. By default the cells' path.
    basis
        Draw the tree on the embedding `obsm["X_<basis>"]`, such as "umap". TFs are then left out.
    x
        "distance", or "pseudotime" to give all paths one length.
    n_tfs
        How many TFs to name on each path, the most significant first.
    layer
        Where a gene's colours come from; by default the matrix that was fitted.
    key
        The fit's `key_added`.
    ax
        Where to draw; by default a new figure, sized to the tree.
    **style
        As in scanpy: `palette` and `groups` for categories; `cmap`, `vmin`, `vmax` and `vcenter`
        for numbers; `size`, `alpha`, `legend_loc`, `title` and `frameon`.
    """
    require_choice("x", x, _AXIS_LABELS)
    fitted, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    layer = layer or fitted.config.layer or None
    colors = resolve_cell_colors(adata, f"{key}_path" if color is None else color, style, layer)
    if basis is not None:
        return _draw_on_embedding(adata, basis, trajectory, colors, ax)
    tfs = select_top_tfs(fitted.tfs, n_tfs)
    return _draw_diagram(fitted, trajectory, tfs, colors, x, ax)


def convergence(adata: ad.AnnData, *, key: str = "cshmm", ax: Axes | None = None) -> Axes:
    """Draw the gain in the objective over the iterations of EM. It should level off.

    Parameters
    ----------
    adata
        Fitted data.
    key
        The fit's `key_added`.
    ax
        Where to draw; by default a new figure.
    """
    objective = np.asarray(record.read_record(adata, key).objective)
    ax = ensure_axes(ax, (4.5, 3.0))
    ax.plot(np.arange(1, len(objective) + 1), objective - objective[0], marker=".")
    ax.set(xlabel="Iteration", ylabel="Gain in the objective (nats)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _draw_diagram(
    fitted: record.FitRecord,
    trajectory: Trajectory,
    tfs: pd.DataFrame,
    colors: CellColors,
    x: str,
    ax: Axes | None,
) -> Axes:
    def compute_x(path: np.ndarray, t: np.ndarray) -> np.ndarray:
        states = Trajectory(fitted.parent, path, t)
        if x == "pseudotime":
            return states.pseudotime
        return record.compute_distance_from_root(fitted, states)

    paths, rows = np.arange(len(fitted.parent)), compute_tree_rows(fitted.parent)
    starts, ends = compute_x(paths, np.zeros(len(paths))), compute_x(paths, np.ones(len(paths)))
    tfs = tfs.assign(x=compute_x(tfs["path"].to_numpy(int), tfs["onset"].to_numpy(float).clip(0)))
    label_count = max(tfs["path"].value_counts(), default=0)
    row_count = len(find_leaves(fitted.parent))
    width = 3.0 + min(12, 1.9 * np.ceil(trajectory.pseudotime.max()))
    height = max(3.2, 1.2 + row_count * (0.55 + 0.15 * label_count))
    ax = ensure_cell_axes(ax, colors, (width, height))

    half_heights = _MAX_HALF_HEIGHT * np.sqrt(trajectory.sizes / trajectory.sizes.max())
    jitter = np.random.default_rng(0).uniform(-0.85, 0.85, len(trajectory.t))
    cell_y = rows[trajectory.path] + jitter * half_heights[trajectory.path]
    position = np.column_stack([compute_x(trajectory.path, trajectory.t), cell_y])
    style: CellStyle = {"size": float(np.clip(9000 / len(position), 1, 20)), **colors.style}
    scatter_cells(ax, position, colors._replace(style=style))
    for path, parent in enumerate(fitted.parent):
        start, end, y = starts[path], ends[path], rows[path]
        bottom, top = y - half_heights[path], y + half_heights[path]
        ax.fill_between([start, end], bottom, top, fc="0.9", lw=0, zorder=0)
        parent_y = y if parent < 0 else rows[parent]
        ax.plot([start, start, end], [parent_y, y, y], color="0.35", linewidth=0.8, zorder=-1)
        ax.vlines(start, bottom, top, "0.35", linewidth=0.8)
        ax.annotate(
            _format_caption(fitted, path, int(trajectory.sizes[path])),
            (start, bottom),
            xytext=(3, -2),
            textcoords="offset points",
            va="top",
            size=7.5,
            color="0.3",
        )
        path_tfs = tfs[tfs["path"] == path]
        ends_in_fork = len(find_children(fitted.parent, path)) > 1
        leftward = bool(ends_in_fork and path_tfs["x"].mean() > (start + end) / 2)
        _label_tfs(ax, path_tfs, float(top), leftward)

    ax.set(xlabel=_AXIS_LABELS[x], xlim=np.array([-0.02, 1.03]) * (ends.max() or 1))
    ax.set(yticks=[], ylim=(0.5 - row_count, 0.75 if label_count else 0.4))
    ax.spines[["left", "top", "right"]].set_visible(False)
    band = Patch(color="0.9", label="Path (wider: more cells)")
    add_legend_below(ax, [band, *_build_tf_handles(tfs)], 4)
    return ax


def _format_caption(fitted: record.FitRecord, path: int, cell_count: int) -> str:
    name = "" if fitted.path_names is None else wrap_text(fitted.path_names[path], 30)
    caption = f"P{path} {name}".rstrip() + f", {cell_count:,} cells"
    if fitted.support is not None and len(find_children(fitted.parent, fitted.parent[path])) > 1:
        caption += f"\nbranch support {fitted.support['branch_support'].iloc[path]:.0%}"
    return caption


def _label_tfs(ax: Axes, tfs: pd.DataFrame, y: float, leftward: bool) -> None:
    """Stack the labels in an order in which no leader line crosses one."""
    tfs = tfs.assign(label=format_tf_labels(tfs)).sort_values("onset", ascending=leftward)
    for level, tf in enumerate(tfs.itertuples()):
        color = DIRECTION_COLORS[tf.direction]
        leader_line = {
            "arrowstyle": "-",
            "color": color,
            "linestyle": ":" if np.isinf(tf.onset_low) else "-",
            "linewidth": 0.7,
            "relpos": (leftward, 0.5),
            "shrinkA": 0,
            "shrinkB": 0,
            "patchA": None,
        }
        ax.annotate(
            f" {tf.label} ",
            (tf.x, y),
            xytext=(0, 4 + _LABEL_SPACING * level),
            textcoords="offset points",
            arrowprops=leader_line,
            bbox={"pad": 0, "visible": False},
            color=color,
            ha="right" if leftward else "left",
            size=7.5,
        )


def _build_tf_handles(tfs: pd.DataFrame) -> list[Line2D]:
    handles = [
        build_legend_handle(label, color=DIRECTION_COLORS[direction], marker="|", ls="")
        for direction, label in {1: "TF gains activity", -1: "TF loses activity"}.items()
        if (tfs["direction"] == direction).any()
    ]
    if np.isinf(tfs["onset_low"]).any():
        handles.append(build_legend_handle("It may have started earlier", ls=":"))
    if not tfs["measured"].all():
        handles.append(build_legend_handle("Its gene was not measured", marker="$*$", mew=0, ls=""))
    if (tfs["evidence"] != "targets").any():
        handles.append(build_legend_handle(EVIDENCE_NOTE.replace("; ", "\n"), ls=""))
    if (tfs["same_targets"] != "").any():
        handles.append(build_legend_handle("Other TFs with the same targets", marker="+", ls=""))
    return handles


def _draw_on_embedding(
    adata: ad.AnnData, basis: str, trajectory: Trajectory, colors: CellColors, ax: Axes | None
) -> Axes:
    position = get_plot_coordinates(adata, basis)
    ax = ensure_cell_axes(ax, colors, (6.5, 5.0))
    knots, sizes = _compute_knots(trajectory, position), trajectory.sizes
    occupied_paths = np.flatnonzero(sizes).tolist()
    for path in occupied_paths:
        width = _compute_line_width(sizes[path] / sizes.max())
        outline = [withStroke(linewidth=width + 1.5, foreground="white")]
        curve = _interpolate_knots(knots[path])
        ax.plot(*curve.T, color="0.15", lw=width, solid_capstyle="round", path_effects=outline)
        x, y = curve[len(curve) * 2 // 3] if path in trajectory.parent else curve[-1]
        ax.text(x, y, f"P{path}", ha="center", va="center", size=7, bbox=_PATH_LABEL_BOX, zorder=5)
    starts = [knots[path][0] for path in occupied_paths if not len(knots[trajectory.parent[path]])]
    ax.plot(*np.transpose(starts), zorder=4, **_ROOT_STYLE)
    scatter_cells(ax, position, colors._replace(style={"alpha": 0.7, **colors.style}))
    label_embedding_axes(ax, basis)
    width_handles = [
        build_legend_handle(f"Path of {size:,} cells", lw=_compute_line_width(size / sizes.max()))
        for size in np.unique([sizes[occupied_paths].min(), sizes.max()])
    ]
    add_legend_below(ax, [build_legend_handle("Start", **_ROOT_STYLE), *width_handles])
    return ax


def _compute_line_width(relative_size: float) -> float:
    return max(_MIN_LINE_WIDTH, _MAX_LINE_WIDTH * relative_size**0.5)


def _compute_knots(
    trajectory: Trajectory, position: Float[np.ndarray, "cells 2"]
) -> dict[int, Float[np.ndarray, "_knots 2"]]:
    """Start each path at its parent's last knot, and add the median of each segment of cells."""
    knots = {-1: np.empty((0, 2))}
    for path in np.argsort(compute_depths(trajectory.parent)).tolist():
        cells = np.flatnonzero(trajectory.path == path)
        knot_count = np.clip(len(cells) // _CELLS_PER_KNOT, 2, _MAX_KNOT_COUNT)
        segments = np.array_split(cells[np.argsort(trajectory.t[cells])], knot_count)
        medians = [np.median(position[segment], axis=0) for segment in segments if len(segment)]
        knots[path] = np.vstack([knots[trajectory.parent[path]][-1:], *medians])
    return knots


def _interpolate_knots(knots: Float[np.ndarray, "knots 2"]) -> Float[np.ndarray, "points 2"]:
    if len(knots) < 3:
        return np.linspace(knots[0], knots[-1])
    # The centripetal parameterisation keeps a spline from forming loops.
    steps = np.sqrt(np.linalg.norm(np.diff(knots, axis=0), axis=1)) + 1e-9
    parameter = np.append(0, steps.cumsum())
    return make_interp_spline(parameter, knots, bc_type="natural")(np.linspace(0, parameter[-1]))
