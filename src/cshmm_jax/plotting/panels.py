"""Grids of panels against pseudotime, with one colour for each path."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from _storm_common.cell_scatter import get_stored_colors, resolve_category_colors
from _storm_common.errors import InputError
from _storm_common.plotting import LEGEND_STYLE
from cshmm_jax.model.emission import GRID
from cshmm_jax.tools import record

_MAX_PANEL_COUNT = 48
_MAX_COLUMN_COUNT = 4
_MAX_LEGEND_ROWS = 13
_BANDWIDTH = 0.15


def create_panels(panel_count: int, quantity: str, option: str) -> list[Axes]:
    """Create a figure of `quantity` against pseudotime. `option` determined `panel_count`."""
    if panel_count > _MAX_PANEL_COUNT:
        raise InputError(f"Expected at most {_MAX_PANEL_COUNT} {option}; got {panel_count}.")
    row_count = -(-panel_count // _MAX_COLUMN_COUNT)
    column_count = -(-panel_count // row_count)
    size = (1.3 + 2.8 * column_count, 0.4 + 2.3 * row_count)
    figure = plt.figure(figsize=size, layout="constrained")
    figure.supxlabel("Pseudotime", size=10)
    figure.supylabel(quantity, size=10)
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    for ax in panels:
        ax.spines[["top", "right"]].set_visible(False)
    return panels


def get_path_colors(adata: ad.AnnData, key: str) -> Float[np.ndarray, "paths 4"]:
    """Get the colours that `pl.tree` and scanpy assign to the paths."""
    paths = pd.RangeIndex(len(record.read_record(adata, key).parent))
    return resolve_category_colors(paths, None, get_stored_colors(adata, f"{key}_path"))


def add_path_legend(panels: list[Axes], extra_handles: list[Line2D]) -> None:
    handles = panels[0].get_legend_handles_labels()[0] + extra_handles
    column_count = 1 + len(handles) // _MAX_LEGEND_ROWS
    panels[0].figure.legend(
        handles=handles, loc="outside right center", ncols=column_count, **LEGEND_STYLE
    )


def compute_running_mean(
    t: Float[np.ndarray, " cells"], values: Float[np.ndarray, "cells ..."]
) -> Float[np.ndarray, "grid ..."]:
    weights = np.exp(-(((GRID[:, None] - t) / _BANDWIDTH) ** 2) / 2)
    return weights / weights.sum(axis=1, keepdims=True) @ values
