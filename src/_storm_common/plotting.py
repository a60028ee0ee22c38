"""Matplotlib helpers for the figures of both packages."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float, Int
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patheffects import AbstractPathEffect, withStroke
from matplotlib.transforms import offset_copy

from _storm_common.embeddings import get_axis_name

LEGEND_STYLE: dict[str, Any] = {
    "frameon": False,
    "fontsize": "small",
    "handlelength": 1.6,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
}
RIGHT_MARGIN: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
"""The arguments of `legend` that position it to the right of the axes."""


def ensure_axes(ax: Axes | None, size: tuple[float, float] = (6.0, 4.5)) -> Axes:
    """Return `ax`, or the axes of a new figure of `size` inches if `ax` is None."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_text(text: object) -> str:
    """Escape dollar signs, so that matplotlib does not parse user text as mathtext."""
    return str(text).replace("$", r"\$")


def wrap_text(text: object, width: int = 24) -> str:
    """Escape `text` and wrap it to at most four lines of `width` characters."""
    return escape_text(textwrap.fill(str(text), width, max_lines=4, placeholder="..."))


def format_gene_title(gene: object) -> dict[str, Any]:
    """Return the arguments of `set_title` for a gene name."""
    return {"label": wrap_text(gene, 36), "style": "italic"}


def build_palette(color_count: int) -> Float[np.ndarray, "colors 4"]:
    if color_count > 20:
        return plt.get_cmap("turbo")(np.linspace(0, 1, color_count))
    paired = plt.get_cmap("tab20")(np.arange(20))
    return np.concatenate([paired[::2], paired[1::2]])[:color_count]


def compute_tree_rows(parent: Int[np.ndarray, " paths"]) -> Float[np.ndarray, " paths"]:
    """Assign rows 0, -1, ... to the leaves, and centre every other path between its children.

    Roots have parent -1.
    """
    rows = np.zeros(len(parent))
    leaf_rows = itertools.count(0, -1)

    def assign_child_rows(path: int) -> list[float]:
        children = np.flatnonzero(parent == path).tolist()
        for child in children:
            below = assign_child_rows(child)
            rows[child] = (below[0] + below[-1]) / 2 if below else next(leaf_rows)
        return rows[children].tolist()

    assign_child_rows(-1)
    return rows


def label_embedding_axes(ax: Axes, basis: str) -> None:
    name = escape_text(get_axis_name(basis))
    ax.set(xlabel=f"{name} 1", ylabel=f"{name} 2", xticks=[], yticks=[])


def build_outline_effects() -> list[AbstractPathEffect]:
    """Return a white outline, which keeps text and lines legible on top of points."""
    return [withStroke(linewidth=2.5, foreground="white")]


def build_legend_handle(label: str, **style: Any) -> Line2D:
    """Return a legend entry: a black line, modified by the `Line2D` properties in `style`."""
    line = Line2D([], [], label=label, color="black", linewidth=1)
    line.set(**style)
    return line


def add_legend_below(ax: Axes, handles: Sequence[Artist], columns: int = 3) -> None:
    """Add a legend below the axes, without replacing an existing legend."""
    offset_points = plt.rcParams["font.size"] * (3.4 if len(ax.get_xticks()) else 1.7)
    figure = ax.get_figure(root=True)
    legend = Legend(
        ax,
        handles,
        [str(handle.get_label()) for handle in handles],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=offset_copy(ax.transAxes, figure, y=-offset_points, units="points"),
        ncols=columns,
        **LEGEND_STYLE,
    )
    ax.add_artist(legend).set_clip_on(False)


def add_range_colorbar(ax: Axes, image: AxesImage, quantity: str) -> None:
    """Add the colour bar of a heat map whose rows are each scaled to [0, 1]."""
    height_inches = ax.figure.bbox.height / ax.figure.dpi
    colorbar = ax.figure.colorbar(
        image, ax=ax, label=quantity, shrink=min(1, 3 / height_inches), pad=0.02
    )
    colorbar.set_ticks([0, 1], labels=["row's\nlowest", "row's\nhighest"], size="small")


def save_figure(ax: Axes, path: Any) -> None:
    """Write the figure of `ax` to `path` and close it."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(path, dpi=200)
    plt.close(figure)
