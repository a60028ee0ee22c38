"""The conversions of each sample, against the fitted mixture."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from _storm_common.errors import InputError
from _storm_common.plotting import wrap_text
from storm_jax.plotting.formatting import require_table

_MAX_PANEL_COUNT = 60
_MAX_TITLE_LENGTH = 48


def conversions(table: pd.DataFrame) -> list[Axes]:
    """Plot each sample's conversions against the fitted mixture, in a panel for each sample.

    For counts per read, a panel shows how many conversions the reads have. For SLAM-DUNK's sums, it
    shows how many conversions a converted read has, in twelve classes of genes.

    Parameters
    ----------
    table
        From `tl.fit_conversions`, or some of its rows. The first 60 samples are drawn.
    """
    require_table(table, "fit_conversions", ["sample", "new_rate", "old_rate", "is_control"])
    if "curves" not in table.attrs:
        raise InputError("Expected the table of storm.tl.fit_conversions, with its attrs.")
    table = table.head(_MAX_PANEL_COUNT)
    column_count = min(len(table), 3 if len(table) <= 9 else 6)
    row_count = -(-len(table) // column_count)
    figure, grid = plt.subplots(
        row_count,
        column_count,
        figsize=(0.8 + 2.4 * max(column_count, 2), 0.8 + 2.0 * row_count),
        sharex=True,
        sharey=True,
        layout="constrained",
        squeeze=False,
    )
    for unused in grid.flat[len(table) :]:
        unused.remove()
    axes = list(grid.flat[: len(table)])
    titles = _shorten_names(list(map(str, table["sample"])))
    for ax, title, (_, row) in zip(axes, titles, table.iterrows(), strict=True):
        curve = table.attrs["curves"][row["sample"]]
        draw = _draw_totals if "converted_fraction" in curve else _draw_histogram
        x_label, y_label = draw(ax, curve)
        new_rate = "control" if row["is_control"] else f"new {row['new_rate']:.1%}"
        ax.set_title(f"{wrap_text(title, 28)}\n{new_rate}, old {row['old_rate']:.2%}", size="small")
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[-column_count:]:
        ax.tick_params(labelbottom=True)
    figure.supxlabel(x_label, size="medium")
    figure.supylabel(y_label, size="medium")
    axes[0].legend(frameon=False, fontsize="small")
    return axes


def _draw_histogram(ax: Axes, curve: Mapping[str, Sequence[float]]) -> tuple[str, str]:
    observed, expected = np.array(curve["observed"]), np.array(curve["expected"])
    read_count = max(observed.sum(), 1)
    bins = np.arange(np.flatnonzero(observed).max(initial=1) + 1)
    ax.bar(bins, observed[bins] / read_count, color="lightgrey", label="observed", log=True)
    is_visible = expected[bins] > 0.1
    ax.plot(bins[is_visible], expected[bins][is_visible] / read_count, ".-", label="fit")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return "Conversions in a read", "Fraction of reads"


def _draw_totals(ax: Axes, curve: Mapping[str, Sequence[float]]) -> tuple[str, str]:
    fractions = np.array(curve["converted_fraction"])
    order = np.argsort(fractions)
    ax.plot(fractions, curve["observed"], "o", color="grey", markersize=4, label="observed")
    ax.plot(fractions[order], np.array(curve["expected"])[order], ".-", label="fit")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return "Reads with a conversion, in each class of genes", "Conversions per converted read"


def _shorten_names(names: list[str]) -> list[str]:
    """Keep both ends of a long file name, since either may distinguish the samples."""
    half = _MAX_TITLE_LENGTH // 2 - 2
    return [
        name if len(name) <= _MAX_TITLE_LENGTH else f"{name[:half]}... {name[-half:]}"
        for name in names
    ]
