"""Bar charts of result tables."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from _storm_common.errors import require_integer
from _storm_common.plotting import (
    add_legend_below,
    build_legend_handle,
    ensure_axes,
    escape_text,
    wrap_text,
)
from storm_jax.plotting.formatting import require_table

_SIGNIFICANCE_LEVEL = 0.05
_MIN_COMPLETE_COVERAGE = 0.95


def enrichment(table: pd.DataFrame, *, n_sets: int = 10, ax: Axes | None = None) -> Axes:
    """Plot the most enriched gene sets with their overlaps. Sets with q < 0.05 are coloured.

    Parameters
    ----------
    table
        The result of `tl.enrich`.
    n_sets
        The number of sets to show.
    """
    require_table(table, "enrich", ["gene_set", "overlap", "set_size", "p_value", "q_value"])
    require_integer("n_sets", n_sets)
    top = table.nsmallest(n_sets, "p_value")
    score = np.abs(np.log10(top["q_value"].clip(lower=1e-300)))
    rows = range(len(top))

    ax = ensure_axes(ax, (7.0, 1.5 + 0.32 * len(top)))
    bars = ax.barh(
        rows, score, color=np.where(top["q_value"] < _SIGNIFICANCE_LEVEL, "C0", "silver")
    )
    overlaps = [f"{row.overlap} of {row.set_size} genes" for row in top.itertuples()]
    ax.bar_label(bars, overlaps, padding=3, fontsize="small")
    ax.set_yticks(rows, map(_format_set_name, top["gene_set"]), fontsize="small")
    ax.axvline(-np.log10(_SIGNIFICANCE_LEVEL), color="grey", lw=0.8, ls=":")
    ax.set(
        xlabel="-log10 q-value", xlim=(0, 1.3 * max(score.max(), 2)), ylim=(len(top) - 0.4, -0.6)
    )
    handles = [
        Patch(color="C0", label="Enriched"),
        Patch(color="silver", label="Not significant"),
        build_legend_handle(f"q = {_SIGNIFICANCE_LEVEL}", color="grey", linestyle=":"),
    ]
    add_legend_below(ax, handles)
    return ax


def phase_durations(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the duration of each phase. Partly covered phases are pale and show their coverage.

    Parameters
    ----------
    table
        The result of `tl.phase_durations`.
    """
    require_table(table, "phase_durations", ["phase", "hours", "covered"])
    is_complete = table["covered"] >= _MIN_COMPLETE_COVERAGE
    ax = ensure_axes(ax, (max(5.5, 0.9 * len(table)), 3.8))
    colors = np.where(is_complete, "C0", "lightsteelblue")
    bars = ax.bar(range(len(table)), table["hours"], color=colors)
    labels = [
        f"{row.hours:.1f} h" + ("" if complete else f"\n{row.covered:.0%} covered")
        for row, complete in zip(table.itertuples(), is_complete, strict=True)
    ]
    ax.bar_label(bars, labels, padding=2, fontsize="small")
    ax.set_xticks(range(len(table)), [wrap_text(name, 12) for name in table["phase"]])
    ax.margins(y=0.15)
    ax.set(xlabel="Phase", ylabel="Duration (h)", title=f"{table['hours'].sum():.1f} h in total")
    return ax


def _format_set_name(name: object) -> str:
    """Wrap `name` to at most two lines, breaking after underscores as well as at spaces."""
    wrapped = textwrap.fill(str(name).replace("_", "_ "), 44, max_lines=2)
    return escape_text(wrapped.replace("_ ", "_"))
