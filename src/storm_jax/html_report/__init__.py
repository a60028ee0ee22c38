"""One HTML page with the results of a fit, its velocity and a comparison."""

import anndata as ad
import pandas as pd

from _storm_common.errors import InputError
from _storm_common.paths import PathLike
from _storm_common.report.content import Figure, Report
from _storm_common.report.page import write_page
from storm_jax import plotting as pl
from storm_jax.html_report import tables, text
from storm_jax.tools import summarize_comparison
from storm_jax.tools.record import FitRecord, find_velocity_key, read_fit, read_rates

_MAX_PLOTTED_GROUP_COUNT = 2


def write_report(
    adata: ad.AnnData,
    path: PathLike,
    velocity: ad.AnnData | None = None,
    comparison: pd.DataFrame | None = None,
    *,
    basis: str | None = None,
    color: str | None = None,
    key: str = "storm",
) -> None:
    """Write the results as one HTML file, which opens offline in any browser.

    The page states what was found and how far to trust it. Figures, searchable tables that draw
    the fit of a chosen gene, and a methods paragraph follow.

    Parameters
    ----------
    adata
        The counts, after `tl.fit`. With `comparison`, the fit is optional.
    path
        The file to write. An existing file is replaced.
    velocity
        The result of `tl.velocity`.
    comparison
        The result of `tl.compare`.
    basis
        The embedding of the streamlines; by default "umap" if there is one, and otherwise "pca".
    color
        A column of `obs` by which to colour cells.
    key
        The key of the fit.
    """
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"Expected adata to be an AnnData; got {type(adata).__name__}.")
    parts = []
    if comparison is None or key in adata.uns:
        parts.append(_build_fit_part(adata, key, color))
    if velocity is not None:
        parts.append(_build_velocity_part(velocity, basis, color))
    if comparison is not None:
        parts.append(_build_comparison_part(comparison))
    write_page("RNA kinetics from metabolic labeling", parts, path)


def _build_fit_part(adata: ad.AnnData, key: str, color: str | None) -> Report:
    record, rates = read_fit(adata, key), read_rates(adata, key)
    findings = [
        text.describe_rates(rates, record),
        text.describe_design(adata, key, record),
        text.describe_labeling(record),
        text.describe_common_scale(record),
    ]
    caption = "The genes' half-lives. A half-life is the time in which half of an RNA is lost."
    figures = [Figure.from_axes(pl.half_lives(adata, key=key), caption)]
    if record.trajectory is not None:
        findings.append(text.describe_path_hours(record.trajectory))
        caption = "The trajectory in hours. The length of a dashed path could not be measured."
        figures.append(Figure.from_axes(pl.tree_in_hours(adata, color=color, key=key), caption))
    return Report(
        findings,
        record.warnings,
        figures,
        [tables.build_gene_table(adata, key)],
        text.describe_fit_methods(record),
        _list_fit_options(record),
    )


def _list_fit_options(record: FitRecord) -> dict[str, object]:
    names = ("method", "model", "size_factor", "background", "efficiency", "lag")
    options = {name: getattr(record, name) for name in names} | {
        f"layer of {role} counts": name for role, name in record.layers.items()
    }
    return options | {
        name: value
        for name, value in record.options.items()
        if isinstance(value, str | int | float) and not name.endswith(("_error", "_sd"))
    }


def _build_velocity_part(velocity: ad.AnnData, basis: str | None, color: str | None) -> Report:
    key = find_velocity_key(velocity) if isinstance(velocity, ad.AnnData) else None
    if key is None:
        raise InputError("Expected velocity to be the result of storm.tl.velocity.")
    record = read_fit(velocity, key)
    assert record.velocity is not None
    basis = basis or ("umap" if "X_umap" in velocity.obsm else "pca")
    caption = (
        "Where the cells are heading. Black lines are drawn only where the labels show motion. "
        "Purple lines take their direction from the harvest times or from a given order."
    )
    return Report(
        text.describe_velocity(velocity),
        record.warnings,
        [Figure.from_axes(pl.streamlines(velocity, basis=basis, color=color), caption)],
        [],
        text.describe_velocity_methods(velocity, record.velocity),
        {f"velocity {name}": value for name, value in record.velocity._asdict().items()},
    )


def _build_comparison_part(comparison: pd.DataFrame) -> Report:
    summary = summarize_comparison(comparison)
    groups = comparison.groupby(list(summary.columns.intersection(["group", "interaction"])))
    if len(summary) > _MAX_PLOTTED_GROUP_COUNT:
        caption = "The number of genes whose transcription or stability changes in each group."
        figures = [Figure.from_axes(pl.perturbations(comparison), caption)]
    else:
        figures = [
            Figure.from_axes(
                pl.synthesis_and_stability(rows),
                f"Each gene's change in transcription and in degradation in {names[0]}. "
                "Coloured genes have a q-value below 0.05.",
            )
            for names, rows in groups
        ]
    return Report(
        text.describe_comparison(comparison, summary),
        comparison.attrs.get("warnings", ()),
        figures,
        [tables.build_group_table(summary), tables.build_change_table(comparison)],
        text.describe_comparison_methods(comparison),
        {f"compare {name}": value for name, value in comparison.attrs.get("options", {}).items()},
    )
