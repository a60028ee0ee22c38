"""Whether the samples agree on how fast RNA decays."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from _storm_common.plotting import LEGEND_STYLE, ensure_axes, wrap_text
from storm_jax.plotting.formatting import require_table, set_log_scale


def check_labels(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The half-life that each sample implies alone, before and after the labels are corrected.

    Parameters
    ----------
    table
        From `tl.check_labels`.
    """
    require_table(table, "check_labels", ["sample", "half_life_uncorrected", "half_life"])
    ax, rows = ensure_axes(ax, (7.0, 1.4 + 0.3 * len(table))), np.arange(len(table))
    uncorrected, corrected = (
        table[x].replace(np.inf, np.nan) for x in ("half_life_uncorrected", "half_life")
    )
    ax.axvline(corrected.median(), color="grey", lw=1, ls=":", label="typical")
    ax.hlines(rows, uncorrected, corrected, color="lightgrey", zorder=1)
    ax.plot(uncorrected, rows, "o", color="grey", mfc="white", label="as read")
    disagrees = table["disagrees"].to_numpy(bool)
    series = [(~disagrees, "tab:blue", "corrected"), (disagrees, "tab:red", "disagrees")]
    for mask, color, label in series:
        if mask.any():
            ax.plot(corrected[mask], rows[mask], "o", color=color, label=label)
    for row in rows[corrected.isna() & disagrees]:
        ax.text(
            0.02,
            row,
            "poorly labeled" if np.isnan(table["half_life"].iloc[row]) else "no label",
            color="tab:red",
            va="center",
            transform=ax.get_yaxis_transform(),
        )
    names = table["sample"].astype(str)
    if names.duplicated().any():
        names = names + table["duration"].map(", {:.3g} h".format)
    pairs = zip(names, table["labeled_share"], strict=True)
    ax.set_yticks(
        rows, [f"{wrap_text(name, 30)} ({fraction:.0%} labeled)" for name, fraction in pairs]
    )
    ax.set(xlabel="Median half-life from this sample alone (h)", ylim=(len(table) - 0.5, -0.5))
    set_log_scale(ax, "x")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), **LEGEND_STYLE)
    return ax
