"""Figures of the differences between conditions."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.paths import PathLike
from _storm_common.plotting import (
    LEGEND_STYLE,
    RIGHT_MARGIN,
    build_outline_effects,
    ensure_axes,
    escape_text,
    save_figure,
    wrap_text,
)
from storm_jax.plotting.formatting import require_table
from storm_jax.tools.screen import summarize_comparison

_RATE_NAMES = {"gamma": "degradation", "alpha": "transcription"}
_MECHANISM_COLORS = {"transcription": "tab:orange", "stability": "tab:blue", "both": "tab:purple"}
_MAX_OVERVIEW_ROW_COUNT = 12
_LABEL_SIZE = (0.16, 0.045)  # Width and height, as fractions of the axis ranges.
_LABEL_LINE_OFFSETS = (0.9, -1.1, 2, -2.2)


def volcano(
    table: pd.DataFrame,
    rate: str = "gamma",
    *,
    group: Any = None,
    level: float = 0.05,
    n_labels: int = 8,
    genes: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each gene's change in one rate against its p-value.

    Parameters
    ----------
    table
        The result of `tl.compare`. If it has several values of `interaction`, select one first.
    rate
        "gamma" for degradation, or "alpha" for transcription.
    group
        The group to show, if the table has several.
    level
        Genes with a q-value below this are coloured.
    n_labels
        The number of most significant genes to label, where the labels do not overlap.
    genes
        The genes to label instead, by name or symbol.
    """
    require_choice("rate", rate, _RATE_NAMES)
    rows = _select_group(table, group).dropna(subset=f"p_{rate}")
    x, y = rows[f"log2_{rate}_ratio"], -np.log10(rows[f"p_{rate}"].clip(1e-300))
    is_called = rows[f"q_{rate}"] < level
    classes = {
        "faster": (is_called & (x > 0), "tab:red"),
        "slower": (is_called & (x < 0), "tab:blue"),
    }
    labeled = y[is_called].nlargest(n_labels).index if genes is None else _find_genes(rows, genes)
    ax = ensure_axes(ax, (6.2, 4.2))
    _scatter_classes(ax, x, y, classes, level)
    ax.axvline(0, color="grey", lw=0.5, zorder=0)
    ax.set(xlabel=_format_axis_label(rate), ylabel="-log10 p", title=_format_title(rows))
    _label_points(ax, x, y, _get_gene_names(rows)[labeled], allow_overlap=genes is not None)
    return ax


def synthesis_and_stability(
    table: pd.DataFrame,
    *,
    group: Any = None,
    level: float = 0.05,
    n_labels: int = 8,
    genes: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each gene's change in transcription against its change in degradation.

    Parameters
    ----------
    table, group, level, n_labels, genes
        As in `volcano`.
    """
    rows = _select_group(table, group).dropna(subset=["p_alpha", "p_gamma"])
    x, y = rows["log2_alpha_ratio"], rows["log2_gamma_ratio"]
    has_alpha_call, has_gamma_call = rows["q_alpha"] < level, rows["q_gamma"] < level
    classes = {
        "transcription": (has_alpha_call & ~has_gamma_call, _MECHANISM_COLORS["transcription"]),
        "degradation": (has_gamma_call & ~has_alpha_call, _MECHANISM_COLORS["stability"]),
        "both": (has_alpha_call & has_gamma_call, _MECHANISM_COLORS["both"]),
    }
    largest = np.hypot(x, y)[has_alpha_call | has_gamma_call].nlargest(n_labels).index
    labeled = largest if genes is None else _find_genes(rows, genes)
    ax = ensure_axes(ax, (6.6, 4.6))
    _scatter_classes(ax, x, y, classes, level)
    ax.axvline(0, color="grey", lw=0.5, zorder=0)
    ax.axhline(0, color="grey", lw=0.5, zorder=0)
    ax.set(xlabel=_format_axis_label("alpha"), ylabel=_format_axis_label("gamma"))
    ax.set_title(_format_title(rows))
    _label_points(ax, x, y, _get_gene_names(rows)[labeled], allow_overlap=genes is not None)
    return ax


def perturbations(
    table: pd.DataFrame, *, level: float = 0.05, n_labels: int = 10, ax: Axes | None = None
) -> Axes:
    """Plot how many genes each group changes in transcription and in stability.

    Parameters
    ----------
    table
        The result of `tl.compare`.
    level
        As in `tl.summarize_comparison`, whose `mechanism` gives the colours.
    n_labels
        The number of strongest groups to label, where the labels do not overlap.
    """
    summary = summarize_comparison(table, level=level)
    # Jitter separates groups with equal counts, such as the many with none.
    jitter = np.random.default_rng(0).uniform(-0.04, 0.04, (2, len(summary)))
    x, y = (
        np.log10(1 + summary[f"n_{rate}_up"] + summary[f"n_{rate}_down"]) + offset
        for rate, offset in zip(("alpha", "gamma"), jitter, strict=True)
    )
    classes = {
        name: (summary["mechanism"] == name, color) for name, color in _MECHANISM_COLORS.items()
    }
    ax = ensure_axes(ax, (6.6, 4.6))
    _scatter_classes(ax, x, y, classes, level, size=22)
    limit = max(1.1, x.max(), y.max()) * 1.12
    counts = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000])
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(np.log10(1 + counts), list(map(str, counts)))
    ax.set(
        xlim=(-0.08 * limit, limit),
        ylim=(-0.08 * limit, limit),
        xlabel="Genes with changed transcription",
        ylabel="Genes with changed degradation",
    )
    names = summary["group"][summary["mechanism"] != "none"].head(n_labels)
    _label_points(ax, x, y, names, allow_overlap=False)
    return ax


def save_overview(table: pd.DataFrame, path: PathLike) -> None:
    """Write both volcano plots and their joint plot for each group, or the summary of a screen."""
    contrasts = table.groupby(
        table.columns.intersection(["group", "interaction"]).tolist(), sort=False
    )
    if contrasts.ngroups > _MAX_OVERVIEW_ROW_COUNT:
        save_figure(perturbations(table), path)
        return
    size = (17, 4.2 * contrasts.ngroups)
    panels = plt.subplots(contrasts.ngroups, 3, figsize=size, layout="constrained", squeeze=False)[
        1
    ]
    for (_, rows), (left, middle, right) in zip(contrasts, panels, strict=True):
        volcano(rows, "alpha", ax=left)
        volcano(rows, "gamma", ax=middle)
        synthesis_and_stability(rows, ax=right)
    save_figure(panels[0, 0], path)


def _select_group(table: pd.DataFrame, group: Any) -> pd.DataFrame:
    require_table(table, "compare", ["group", "q_gamma"])
    groups = table["group"].unique().tolist()
    if group not in groups and (group is not None or len(groups) != 1):
        raise InputError(f"Expected group= to be one of {format_values(groups)}; got {group!r}.")
    if "interaction" in table and len(values := table["interaction"].unique()) > 1:
        raise InputError(
            f"Expected one value in table['interaction']; got {format_values(values)}. Select the "
            "rows of one value first."
        )
    return (table if group is None else table[table["group"] == group]).reset_index(drop=True)


def _find_genes(rows: pd.DataFrame, genes: str | Sequence[str]) -> pd.Index:
    requested = pd.Index(np.atleast_1d(genes)).astype(str).str.upper()
    names = rows.filter(["gene", "gene_name"]).map(lambda name: str(name).upper())
    if len(missing := requested.difference(names.to_numpy().ravel())):
        raise InputError(f"Expected genes that were tested; {format_values(missing)} were not.")
    return rows.index[names.isin(requested).any(axis=1)]


def _get_gene_names(rows: pd.DataFrame) -> pd.Series:
    return rows.get("gene_name", rows["gene"])


def _format_axis_label(rate: str) -> str:
    return f"Change in {_RATE_NAMES[rate]} (log2)"


def _format_title(rows: pd.DataFrame) -> str:
    if rows.empty:
        return ""
    row = rows.iloc[0]
    title = f"{row['group']} against {row['reference']}"
    if "interaction" in row:
        title += f", in {row['interaction']} against {row['interaction_reference']}"
    return wrap_text(title, 40)


def _scatter_classes(
    ax: Axes,
    x: pd.Series,
    y: pd.Series,
    classes: Mapping[str, tuple[pd.Series, str]],
    level: float,
    size: float = 9,
) -> None:
    """`classes` maps each legend label to a mask and a colour. The other points are grey."""
    is_other = ~np.any([mask for mask, _ in classes.values()], axis=0)
    for name, (mask, color) in {"not significant": (is_other, "lightgrey"), **classes}.items():
        label = f"{name} ({mask.sum()})"
        ax.scatter(x[mask], y[mask], size, color, linewidths=0, label=label, rasterized=True)
    ax.margins(0.1)
    marker_scale = 6 / np.sqrt(size)
    ax.legend(
        title=f"q < {level:g}",
        alignment="left",
        markerscale=marker_scale,
        **RIGHT_MARGIN,
        **LEGEND_STYLE,
    )


def _label_points(
    ax: Axes, x: pd.Series, y: pd.Series, names: pd.Series, allow_overlap: bool
) -> None:
    """Label the points in the index of `names`, each at the offset with the fewest overlaps."""
    label_size = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1) * _LABEL_SIZE
    occupied = np.empty((0, 2))
    for row, name in names.items():
        point = (x[row], y[row])
        candidates = point + np.outer(_LABEL_LINE_OFFSETS, [0, label_size[1]])
        overlap_counts = (
            (np.abs(candidates[:, None] - occupied) < label_size).all(axis=2).sum(axis=1)
        )
        if allow_overlap or overlap_counts.min() == 0:
            occupied = np.vstack([occupied, candidates[overlap_counts.argmin()]])
            ax.annotate(
                escape_text(name),
                point,
                tuple(occupied[-1]),
                arrowprops={"arrowstyle": "-", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 1},
                bbox={"pad": 0, "visible": False},
                ha="center",
                va="center",
                size="small",
                style="italic",
                path_effects=build_outline_effects(),
            )
