"""The onsets of TFs, and their activity along the tree."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from _storm_common.annotations import select_matching_names
from _storm_common.errors import InputError, format_values, require_integer
from _storm_common.forests import compute_depths
from _storm_common.plotting import (
    add_legend_below,
    add_range_colorbar,
    build_legend_handle,
    ensure_axes,
    escape_text,
)
from _storm_common.symbols import find_symbol_indices
from cshmm_jax import tools
from cshmm_jax.model.emission import GRID
from cshmm_jax.model.tree import Trajectory, find_route
from cshmm_jax.plotting.panels import (
    add_path_legend,
    compute_running_mean,
    create_panels,
    get_path_colors,
)
from cshmm_jax.tools import record
from cshmm_jax.tools.selection import read_expression

DIRECTION_COLORS = {1: "#b2182b", -1: "#2166ac"}
_UNMEASURED_NOTE = "* The TF's own gene was not measured"
_DEFAULT_PANEL_COUNT = 8
EVIDENCE_NOTE = "RNA: called by its own expression; +RNA: by its targets too"
_EVIDENCE_SUFFIXES = {"targets": "", "expression": " (RNA)", "both": " (+RNA)"}


def onsets(
    adata: ad.AnnData,
    path: int | None = None,
    *,
    n_tfs: int = 10,
    key: str = "cshmm",
    ax: Axes | None = None,
) -> Axes:
    """Draw TFs in their order of onset, with 95% intervals, against pseudotime.

    An arrowhead marks an open interval: the TF may have started before the first cells. The grey
    band is the path on which it is listed.

    Parameters
    ----------
    adata
        Data fitted with targets.
    path
        The path; by default all, one below the other.
    n_tfs
        The number of TFs of each path, the most significant first.
    key
        The fit's `key_added`.
    ax
        Where to draw; by default a new figure.
    """
    fitted = record.read_record(adata, key)
    tfs = select_top_tfs(fitted.tfs, n_tfs)
    if path is not None:
        record.require_path(path, fitted.parent)
        tfs = tfs[tfs["path"] == path]
    if tfs.empty:
        paths_with_tfs = format_values(fitted.tfs["path"].unique(), 40)
        raise InputError(f"Expected a path with TFs; they are {paths_with_tfs}.")
    ax = ensure_axes(ax, (6.0, 1.7 + 0.17 * len(tfs)))
    rows, colors = np.arange(len(tfs)), tfs["direction"].map(DIRECTION_COLORS).to_numpy()
    low, is_open = tfs["pseudotime_low"].clip(lower=0), np.isinf(tfs["pseudotime_low"])
    ax.hlines(rows, low, tfs["pseudotime_high"], colors=colors, linewidth=1.2)
    ax.scatter(tfs["pseudotime"], rows, c=colors, s=18)
    ax.scatter(low[is_open], rows[is_open], c=colors[is_open], s=18, marker="<")
    for drawn_path in tfs["path"].unique():
        top, bottom = rows[tfs["path"] == drawn_path][[0, -1]]
        start = compute_depths(fitted.parent)[drawn_path]
        ax.fill_between([start, start + 1], top - 0.4, bottom + 0.4, color="0.93", zorder=0)
        ax.text(1, top, f" P{drawn_path}", transform=ax.get_yaxis_transform(), va="center", c="0.3")
    _label_rows(ax, tfs)
    ax.set_xlabel("Onset in pseudotime, with 95% interval")
    handles = [
        build_legend_handle(label, color=DIRECTION_COLORS[direction], marker="o", ms=4)
        for direction, label in {1: "Activity rises", -1: "Activity falls"}.items()
    ]
    if is_open.any():
        handles.append(build_legend_handle("May be earlier", marker="<", ms=4, ls=""))
    add_legend_below(ax, [*handles, Patch(color="0.93", label="Its path")], 4)
    return ax


def tf_activity(
    adata: ad.AnnData, tfs: str | Sequence[str] | None = None, *, key: str = "cshmm"
) -> list[Axes]:
    """Draw TFs' mean activity against pseudotime, a panel each, with a line for each path.

    A triangle marks an onset whose interval is closed, and points the way that activity then moves.

    Parameters
    ----------
    adata
        Data fitted with targets.
    tfs
        The TFs; by default the eight most significant of those called by their targets.
    key
        The fit's `key_added`.
    """
    trajectory, assigned = record.read_trajectory(adata, key), record.read_record(adata, key).tfs
    if tfs is None:
        by_targets = assigned[assigned["evidence"] != "expression"]
        if by_targets.empty:
            raise InputError("Expected tfs, since the fit called no TF by its targets; got None.")
        tfs = list(by_targets.sort_values("p_value")["tf"].unique()[:_DEFAULT_PANEL_COUNT])
    activity = tools.tf_activity(adata, tfs, key=key)
    names = activity.columns
    panels = create_panels(len(names), "Activity", "tfs")
    curves = _compute_path_means(trajectory, activity.to_numpy())
    is_measured = find_symbol_indices(names, select_matching_names(adata, names)) >= 0
    colors, timed = get_path_colors(adata, key), assigned[np.isfinite(assigned["onset_low"])]
    for index, (name, ax) in enumerate(zip(names, panels, strict=True)):
        _draw_activity(ax, trajectory, curves[..., index], timed[timed["tf"] == name], colors)
        ax.set_title(escape_text(name) + ("" if is_measured[index] else "*"), size=10)
    handles = [
        build_legend_handle("Starts to rise", marker="^", mfc="white", ls=""),
        build_legend_handle("Starts to fall", marker="v", mfc="white", ls=""),
        build_legend_handle("Joins two paths", linestyle=":"),
    ]
    add_path_legend(panels, handles)
    if not is_measured.all():
        panels[0].figure.suptitle(_UNMEASURED_NOTE, x=0.99, ha="right", size=7, color="0.3")
    return panels


def tf_heatmap(
    adata: ad.AnnData, path: int, *, n_tfs: int = 10, key: str = "cshmm", ax: Axes | None = None
) -> Axes:
    """Draw the activity of the TFs from the root to the end of a path, in order of onset.

    A dot marks each onset whose interval is closed. A TF that rises and then falls has two rows.
    The row of a TF that was called by its own expression shows that expression.

    Parameters
    ----------
    adata
        Data fitted with targets.
    path
        The last path of the route.
    n_tfs
        The number of TFs of each path, the most significant first.
    key
        The fit's `key_added`.
    ax
        Where to draw; by default a new figure.
    """
    trajectory, assigned = record.read_trajectory(adata, key), record.read_record(adata, key).tfs
    record.require_path(path, trajectory.parent)
    paths = find_route(trajectory.parent, path)
    tfs = select_top_tfs(assigned[assigned["path"].isin(paths)], n_tfs)
    tfs = tfs.drop_duplicates(["tf", "direction"])
    if tfs.empty:
        raise InputError(
            f"Expected TFs on the route to path {path}; it has none. The paths with TFs are "
            f"{assigned['path'].unique().tolist()}."
        )
    tfs = tfs.sort_values("pseudotime", kind="stable")
    values = _read_evidence(adata, key, tfs)
    profile = np.ma.masked_invalid(np.concatenate(_compute_path_means(trajectory, values)[paths]))
    profile = (profile - profile.min(axis=0)) / profile.ptp(axis=0).clip(1e-6)

    ax = ensure_axes(ax, (6.5, 1.6 + 0.17 * len(tfs)))
    extent = (0, len(paths), len(tfs) - 0.5, -0.5)
    image = ax.imshow(profile.T, aspect="auto", extent=extent, interpolation="nearest")
    add_range_colorbar(ax, image, "Activity or RNA")
    ax.vlines(np.arange(1, len(paths)), *extent[2:], color="white", linewidth=1)
    closed_onsets = tfs["pseudotime"].where(np.isfinite(tfs["onset_low"]))
    ax.scatter(closed_onsets, np.arange(len(tfs)), 20, "white", edgecolors="k", clip_on=False)
    ax.set_xticks(np.arange(len(paths)) + 0.5, [f"P{number}" for number in paths])
    ax.set_xlabel("Pseudotime")
    _label_rows(ax, tfs)
    add_legend_below(ax, [build_legend_handle("Onset", marker="o", mfc="white", ms=4.5, ls="")])
    return ax


def select_top_tfs(tfs: pd.DataFrame, n_tfs: int) -> pd.DataFrame:
    """Select the most significant TFs of each path, and sort them by path and onset."""
    require_integer("n_tfs", n_tfs, 0)
    top = tfs.sort_values("p_value", kind="stable").groupby("path").head(n_tfs)
    return top.sort_values(["path", "onset"], kind="stable")


def format_tf_labels(tfs: pd.DataFrame) -> list[str]:
    """Format each TF, the number of others with the same targets, its direction and evidence."""
    labels = []
    for tf in tfs.itertuples():
        other_count = f" +{tf.same_targets.count(', ') + 1}" if tf.same_targets else ""
        arrow, asterisk = "↑" if tf.direction > 0 else "↓", "" if tf.measured else "*"
        labels.append(f"{tf.tf}{other_count} {arrow}{asterisk}{_EVIDENCE_SUFFIXES[tf.evidence]}")
    return [escape_text(label) for label in labels]


def _label_rows(ax: Axes, tfs: pd.DataFrame) -> None:
    """Label each row with a TF, from the top down."""
    ax.set_yticks(np.arange(len(tfs)), format_tf_labels(tfs), size=8)
    ax.set_ylim(len(tfs) - 0.5, -0.5)
    notes = [] if tfs["measured"].all() else [_UNMEASURED_NOTE]
    notes += [] if (tfs["evidence"] == "targets").all() else [EVIDENCE_NOTE]
    ax.set_title("\n".join(notes), loc="right", size=7, color="0.3")


def _read_evidence(
    adata: ad.AnnData, key: str, tfs: pd.DataFrame
) -> Float[np.ndarray, "cells tfs"]:
    """Read what each TF's onset was estimated from: its expression, or else its activity."""
    values = np.zeros((adata.n_obs, len(tfs)))
    columns = find_symbol_indices(tfs["tf"], select_matching_names(adata, tfs["tf"]))
    by_expression = (tfs["evidence"] != "targets").to_numpy() & (columns >= 0)
    if by_expression.any():
        cells = np.arange(adata.n_obs)
        values[:, by_expression] = read_expression(adata, key, cells, columns[by_expression])
    if not by_expression.all():
        values[:, ~by_expression] = tools.tf_activity(
            adata, list(tfs["tf"][~by_expression]), key=key
        )
    return values


def _draw_activity(
    ax: Axes,
    trajectory: Trajectory,
    curves: Float[np.ndarray, "paths grid"],
    responses: pd.DataFrame,
    colors: Float[np.ndarray, "paths 4"],
) -> None:
    depth = compute_depths(trajectory.parent)
    for path, (parent, color) in enumerate(zip(trajectory.parent, colors, strict=True)):
        ax.plot(depth[path] + GRID, curves[path], color=color, lw=2, label=f"P{path}")
        if parent >= 0:
            step = curves[parent, -1], curves[path, 0]
            ax.vlines(depth[path], *step, colors=[color], linestyles=":", linewidth=1)
    for tf in responses.itertuples():
        route_curve = curves[find_route(trajectory.parent, tf.path), :-1].ravel()
        height = np.interp(tf.pseudotime, GRID[1] * np.arange(len(route_curve)), route_curve)
        marker = "^" if tf.direction > 0 else "v"
        ax.scatter(tf.pseudotime, height, 45, [colors[tf.path]], marker=marker, ec="k", zorder=3)


def _compute_path_means(
    trajectory: Trajectory, values: Float[np.ndarray, "cells tfs"]
) -> Float[np.ndarray, "paths grid tfs"]:
    """Compute running means along each path; NaN on a path with no cells."""
    means = np.full((len(trajectory.parent), len(GRID), values.shape[1]), np.nan)
    for path in np.flatnonzero(trajectory.sizes):
        on_path = trajectory.path == path
        means[path] = compute_running_mean(trajectory.t[on_path], values[on_path])
    return means
