"""Scatter plots of cells. `color=` and the style options have the same meaning as in scanpy."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize, TwoSlopeNorm, to_rgba_array
from matplotlib.legend import Legend

from _storm_common.annotations import UnknownGenesError, find_gene_index, get_obs_column
from _storm_common.blocks import take_rows
from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.matrices import to_dense
from _storm_common.plotting import (
    LEGEND_STYLE,
    RIGHT_MARGIN,
    build_legend_handle,
    build_outline_effects,
    build_palette,
    ensure_axes,
    escape_text,
    wrap_text,
)

Color: TypeAlias = str | pd.Series | None
Palette: TypeAlias = str | Sequence[Any] | Mapping[Any, Any] | None

MISSING_COLOR = "lightgrey"
_LEGEND_LOCATIONS = ("right margin", "on data", "none", *Legend.codes)
_MAX_LEGEND_ROWS = 20
_MAX_LEGEND_ENTRIES = 60
_CHARACTER_WIDTH_INCHES = 0.065
_DEFAULT_LEGEND_WIDTH_INCHES = 1.2
_POINT_HANDLE: dict[str, Any] = {"marker": "o", "linestyle": ""}
_MAX_MEDOID_CANDIDATES = 300
_LABEL_SIZE = (0.12, 0.045)  # Width and height, as fractions of the coordinate range.
_LABEL_LINE_OFFSETS = np.array([0, 0.5, -0.5, 1, -1, 1.5, -1.5, 2, -2, 2.5, -2.5])


class CellStyle(TypedDict, total=False):
    palette: Palette
    groups: Any
    cmap: str | Colormap
    vmin: float | str
    vmax: float | str
    vcenter: float
    size: float
    alpha: float
    legend_loc: str | None
    title: str
    frameon: bool


class CellColors(NamedTuple):
    """Numeric values with a norm and a colour map, or categories with their colours."""

    name: str
    values: pd.Categorical | Float[np.ndarray, " cells"] | None
    style: CellStyle
    category_colors: Float[np.ndarray, "categories 4"] | None = None
    norm: Normalize | None = None
    cmap: Colormap | None = None

    @property
    def legend_location(self) -> str:
        return self.style.get("legend_loc", "right margin") or "none"


def resolve_cell_colors(
    adata: ad.AnnData, color: Color, style: CellStyle, layer: str | None = None
) -> CellColors:
    """Validate `color` and `style`. Call this first, so that an error leaves no open figure."""
    for option in style:
        require_choice("an option of style", option, CellStyle.__annotations__)
    require_choice("legend_loc", style.get("legend_loc") or "none", _LEGEND_LOCATIONS)
    if color is None:
        return CellColors("", None, style)
    column = _get_color_column(adata, color, layer)
    try:
        return _map_column_to_colors(adata, column, style)
    except ValueError as error:  # Matplotlib's message names the invalid colour or limit.
        raise InputError(f"The cells cannot be coloured with {style}. {error}") from error


def get_stored_colors(adata: ad.AnnData, column: str) -> list[Any]:
    """Return the category colours that scanpy stores in `uns` for an `obs` column."""
    return list(adata.uns.get(f"{column}_colors", []))


def resolve_category_colors(
    categories: pd.Index, palette: Palette, stored_colors: list[Any]
) -> Float[np.ndarray, "categories 4"]:
    count = len(categories)
    if palette is None:
        has_stored_colors = len(stored_colors) >= count
        return to_rgba_array(stored_colors[:count]) if has_stored_colors else build_palette(count)
    if isinstance(palette, str):
        return plt.get_cmap(palette)(np.linspace(0, 1, count))
    if isinstance(palette, Mapping):
        return to_rgba_array([palette.get(name, MISSING_COLOR) for name in categories])
    return np.resize(to_rgba_array(list(palette)), (count, 4))


def _get_color_column(adata: ad.AnnData, color: Any, layer: str | None) -> pd.Series:
    if isinstance(color, pd.Series):
        if color.index.equals(adata.obs_names):
            return color
        if not (color.index.is_unique and adata.obs_names.isin(color.index).all()):
            raise InputError(
                "Expected color to be indexed by obs_names; its index starts with "
                f"{format_values(color.index, 3)}."
            )
        return color.loc[adata.obs_names]
    if not isinstance(color, str) or color in adata.obs:
        return get_obs_column(adata, color, "color")
    try:
        gene_index = find_gene_index(adata, color)
    except UnknownGenesError as error:
        raise UnknownGenesError(
            f"Expected color to name a column of obs or one gene; got {color!r}. "
            f"The columns are {format_values(adata.obs, 20)}."
        ) from error
    if layer is not None:
        require_choice("layer", layer, list(filter(None, adata.layers)))
    matrix = adata.X if layer is None else adata.layers[layer]
    values = take_rows(matrix, np.arange(adata.n_obs), np.array([gene_index]))
    return pd.Series(to_dense(values)[:, 0], name=color)


def _map_column_to_colors(adata: ad.AnnData, column: pd.Series, style: CellStyle) -> CellColors:
    name = "" if column.name is None else str(column.name)
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
        cmap = plt.get_cmap(style.get("cmap")).with_extremes(bad=MISSING_COLOR)
        return CellColors(name, values, style, norm=_build_norm(values, style), cmap=cmap)
    groups = pd.Categorical(column)
    colors = resolve_category_colors(
        groups.categories, style.get("palette"), get_stored_colors(adata, name)
    )
    if style.get("groups") is not None:
        groups[~groups.isin(_select_categories(style["groups"], groups.categories))] = np.nan
    return CellColors(name, groups, style, category_colors=colors)


def _select_categories(groups: Any, categories: pd.Index) -> pd.Index:
    requested = pd.Index(np.atleast_1d(groups)).astype(str)
    for name in requested:
        require_choice("each of groups", name, categories.astype(str))
    return categories[categories.astype(str).isin(requested)]


def _build_norm(values: Float[np.ndarray, " cells"], style: CellStyle) -> Normalize:
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    limits = style.get("vmin", "p0"), style.get("vmax", "p100")
    low, high = (
        np.percentile(finite, float(limit.removeprefix("p"))) if isinstance(limit, str) else limit
        for limit in limits
    )
    if low > high:
        raise InputError(f"Expected vmin to be at most vmax; got vmin={low:g} and vmax={high:g}.")
    if (center := style.get("vcenter")) is None:
        return Normalize(low, high)
    if not any(isinstance(limit, str) for limit in limits):
        return TwoSlopeNorm(center, low, high)
    # A symmetric range gives equal deviations from the centre equally saturated colours.
    half_range = max(center - low, high - center) or 1.0
    return Normalize(center - half_range, center + half_range)


def ensure_cell_axes(
    ax: Axes | None, colors: CellColors, size: tuple[float, float] = (6.0, 4.5)
) -> Axes:
    """Like `ensure_axes`, but widen a new figure to fit a large legend."""
    width, height = size
    if isinstance(colors.values, pd.Categorical) and colors.legend_location == "right margin":
        labels = _get_legend_labels(colors.values).values()
        max_line_length = max(len(line) for label in labels for line in label.split("\n"))
        column_width = 0.5 + _CHARACTER_WIDTH_INCHES * max_line_length
        width += max(0, _count_legend_columns(labels) * column_width - _DEFAULT_LEGEND_WIDTH_INCHES)
    return ensure_axes(ax, (width, height))


def scatter_cells(ax: Axes, position: Float[np.ndarray, "cells 2"], colors: CellColors) -> None:
    """Draw cells, with a colour bar for numeric values or a legend for categories."""
    style, values, (x, y) = colors.style, colors.values, position.T
    point_style: dict[str, Any] = {
        "s": style.get("size", float(np.clip(30_000 / max(1, len(position)), 1, 30))),
        "alpha": style.get("alpha"),
        "linewidths": 0,
        "rasterized": True,
    }
    # A random drawing order prevents one group from covering another.
    order = np.random.default_rng(0).permutation(len(position))
    if values is None:
        ax.scatter(x[order], y[order], color="darkgrey", **point_style)
    elif isinstance(values, pd.Categorical):
        order = order[np.argsort(values.codes[order] >= 0, kind="stable")]
        code_colors = np.concatenate([colors.category_colors, to_rgba_array(MISSING_COLOR)])
        ax.scatter(x[order], y[order], c=code_colors[values.codes[order]], **point_style)
        if colors.legend_location == "on data":
            _label_groups(ax, position, values)
        elif colors.legend_location != "none":
            _add_category_legend(ax, values, code_colors, colors.name, colors.legend_location)
    else:
        magnitude = np.abs(values - style["vcenter"]) if "vcenter" in style else values
        order = order[np.argsort(np.nan_to_num(magnitude[order], nan=-np.inf), kind="stable")]
        point_style |= {"cmap": colors.cmap, "norm": colors.norm, "plotnonfinite": True}
        ax.scatter(x[order], y[order], c=values[order], **point_style)
        if colors.legend_location != "none":
            _add_colorbar(ax, colors, has_missing=bool(np.isnan(values).any()))
    if "title" in style:
        ax.set_title(escape_text(style["title"]), style="normal")
    if not style.get("frameon", True):
        ax.set_axis_off()
        ax.autoscale_view()  # Without ticks, nothing else sets the limits before the layout.


def _add_colorbar(ax: Axes, colors: CellColors, has_missing: bool) -> None:
    label = "\n(".join(wrap_text(part, 32) for part in colors.name.split(" (", 1))
    opaque_mappable = ScalarMappable(colors.norm, colors.cmap)
    ax.figure.colorbar(opaque_mappable, ax=ax, label=label, shrink=0.6, pad=0.02)
    if has_missing:
        handle = build_legend_handle("no value", color=MISSING_COLOR, **_POINT_HANDLE)
        ax.legend(handles=[handle], **LEGEND_STYLE)


def _get_legend_labels(groups: pd.Categorical) -> dict[int, str]:
    """Map category codes to legend labels. Missing values, with code -1, come last."""
    codes = np.unique(groups.codes[groups.codes >= 0]).tolist()
    labels = {code: wrap_text(groups.categories[code]) for code in codes[:_MAX_LEGEND_ENTRIES]}
    return labels | ({-1: "other"} if groups.isna().any() else {})


def _count_legend_columns(labels: Collection[str]) -> int:
    line_count = sum(label.count("\n") + 1 for label in labels)
    return int(np.ceil(line_count / _MAX_LEGEND_ROWS))


def _add_category_legend(
    ax: Axes,
    groups: pd.Categorical,
    code_colors: Float[np.ndarray, "codes 4"],
    title: str,
    location: str,
) -> None:
    labels = _get_legend_labels(groups)
    handles = [
        build_legend_handle(label, color=code_colors[code], **_POINT_HANDLE)
        for code, label in labels.items()
    ]
    if (group_count := groups.remove_unused_categories().categories.size) > _MAX_LEGEND_ENTRIES:
        title += f" ({_MAX_LEGEND_ENTRIES} of {group_count})"
    ax.legend(
        handles=handles,
        labels=list(labels.values()),
        title=wrap_text(title),
        alignment="left",
        ncols=_count_legend_columns(labels.values()),
        **(RIGHT_MARGIN if location == "right margin" else {"loc": location}),
        **LEGEND_STYLE,
    )


def _label_groups(ax: Axes, position: Float[np.ndarray, "cells 2"], groups: pd.Categorical) -> None:
    """Label each group at its medoid, offset vertically to minimise overlap with other labels."""
    label_size = np.ptp(position, axis=0) * _LABEL_SIZE
    codes, cell_counts = np.unique(groups.codes[groups.codes >= 0], return_counts=True)
    for code in codes[np.argsort(-cell_counts)]:
        members = position[groups.codes == code]
        members = members[:: 1 + len(members) // _MAX_MEDOID_CANDIDATES]
        medoid = members[np.linalg.norm(members[:, None] - members, axis=-1).sum(axis=1).argmin()]
        occupied = np.reshape([text.get_position() for text in ax.texts], (-1, 2))
        candidates = medoid + np.outer(_LABEL_LINE_OFFSETS, [0, label_size[1]])
        overlaps = (np.abs(candidates[:, None] - occupied) < 0.99 * label_size).all(axis=-1)
        x, y = candidates[overlaps.sum(axis=1).argmin()]
        ax.text(
            x,
            y,
            wrap_text(groups.categories[code], 16),
            path_effects=build_outline_effects(),
            ha="center",
            va="center",
            size="small",
            weight="bold",
            zorder=6,
        )
