"""The leading velocity genes of each cluster, as dots."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from _storm_common.errors import require_integer
from _storm_common.plotting import (
    LEGEND_STYLE,
    build_legend_handle,
    ensure_axes,
    escape_text,
    wrap_text,
)
from storm_jax.plotting.formatting import require_table

_MAX_DOT_AREA = 130


def velocity_genes(table: pd.DataFrame, *, n_genes: int = 5, ax: Axes | None = None) -> Axes:
    """The best genes of each cluster, with their velocity and expression in all clusters.

    Parameters
    ----------
    table
        From `tl.rank_velocity_genes`.
    n_genes
        How many to take from each cluster. A gene is shown once.
    """
    require_table(table, "rank_velocity_genes", ["group", "gene", "velocity", "expression"])
    require_integer("n_genes", n_genes)
    table = table.assign(gene=table.get("gene_name", table["gene"]))
    table = table.drop_duplicates(["group", "gene"])
    genes = table.groupby("group", observed=True).head(n_genes)["gene"].unique()
    groups = table["group"].unique()
    velocity, level = (
        table.pivot(index="group", columns="gene", values=name).loc[groups, genes]
        for name in ("velocity", "expression")
    )

    ax = ensure_axes(ax, (3.6 + 0.23 * len(genes), 1.5 + 0.32 * len(groups)))
    rows, columns = np.indices(level.shape)
    dots = ax.scatter(
        columns,
        rows,
        _MAX_DOT_AREA * (level / level.max()).clip(lower=0.03).to_numpy(),
        (velocity / velocity.abs().max()).to_numpy(),
        cmap="coolwarm",
        vmin=-1,
        vmax=1,
        edgecolors="0.4",
        linewidths=0.4,
    )
    colorbar = ax.figure.colorbar(dots, ax=ax, label="Velocity", aspect=12, pad=0.01)
    colorbar.set_ticks([-1, 0, 1], labels=["falls\nfastest", "0", "rises\nfastest"], size="small")
    sizes = [
        build_legend_handle(
            f"{fraction:.0%}", marker="o", ms=(_MAX_DOT_AREA * fraction) ** 0.5, color="0.6", ls=""
        )
        for fraction in (0.1, 0.5, 1)
    ]
    location: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "labelspacing": 0.9,
    }
    title: dict[str, Any] = {
        "title": "Expression,\nof the gene's\nhighest",
        "title_fontsize": "small",
    }
    ax.legend(handles=sizes, **location, **title, **LEGEND_STYLE)
    ax.set_xticks(
        range(len(genes)), map(escape_text, genes), rotation=90, style="italic", size="small"
    )
    ax.set_yticks(range(len(groups)), map(wrap_text, groups))
    ax.set(xlim=(-0.7, len(genes) - 0.3), ylim=(len(groups) - 0.4, -0.6), xlabel="Gene")
    return ax
