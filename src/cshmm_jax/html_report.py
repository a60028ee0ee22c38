"""One HTML page with a fitted tree, its TFs and its genes."""

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.colors import to_hex

from _storm_common.annotations import get_gene_symbols, select_matching_names
from _storm_common.errors import InputError
from _storm_common.forests import compute_depths
from _storm_common.paths import PathLike
from _storm_common.report.content import (
    Chart,
    Figure,
    Finding,
    Report,
    Series,
    Table,
    format_count,
    format_versions,
)
from _storm_common.report.page import write_page
from _storm_common.symbols import find_symbol_indices
from cshmm_jax import plotting as pl
from cshmm_jax.model.emission import GRID
from cshmm_jax.model.tree import Trajectory, find_leaves
from cshmm_jax.plotting.panels import compute_running_mean, get_path_colors
from cshmm_jax.regulators.network import MIN_TARGET_COUNT
from cshmm_jax.tools import record, tf_activity
from cshmm_jax.tools.selection import read_expression, sample_cells

_MAX_CELL_COUNT = 3000
_MIN_CONFIDENCE = 0.9
_GRID_STEP = 5
_TF_TITLES = {
    "tf": "TF",
    "path": "Path",
    "direction": "Direction",
    "evidence": "Evidence",
    "q_value": "q-value",
    "pseudotime": "Onset",
    "pseudotime_low": "From",
    "pseudotime_high": "To",
    "n_targets": "Targets",
}
_VERDICTS = {
    "tree": "The genes vary together more than noise does, and that variation follows the sampling "
    "times or the root cells. The data therefore support a trajectory.",
    "none": "The data show no trajectory, so the order of the cells must not be interpreted.",
    "cycle": "The cells form a cycle, which a tree cannot represent. The ends of its paths are not "
    "fates.",
    "untested": "This fit has no test of whether the data contain a trajectory.",
}


def write_report(
    adata: ad.AnnData, path: PathLike, *, color: str | None = None, key: str = "cshmm"
) -> None:
    """Write the results as one HTML file, which opens offline in any browser.

    The page states what was found and how far to trust it. Figures, searchable tables that draw a
    chosen TF or gene along the tree, and a methods paragraph follow.

    Parameters
    ----------
    adata
        The expression data, after `tl.fit`.
    path
        The file to write. An existing file is replaced.
    color
        A column of `obs` by which to colour cells; by default the sampling time.
    key
        The fit's `key_added`.
    """
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"Expected adata to be an AnnData; got {type(adata).__name__}.")
    fit, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    findings = [
        Finding("Evidence of a trajectory", _VERDICTS[fit.verdict], fit.verdict != "tree"),
        _describe_tree(fit, np.asarray(adata.obs[f"{key}_confidence"])),
        _describe_design(adata, fit),
    ]
    figures = _draw_figures(adata, key, fit, color or fit.config.time or None)
    tables = [_build_path_table(adata, key, fit, trajectory)]
    if fit.targets is not None:
        findings.append(_describe_tfs(fit.tfs))
    if len(fit.tfs):
        tables.append(_build_tf_table(adata, key, fit.tfs, trajectory))
    if fit.verdict != "none":
        tables.append(_build_gene_table(adata, key, fit, trajectory))
    options = {name: x for name, x in fit.config._asdict().items() if x not in ("", ())}
    report = Report(findings, fit.warnings, figures, tables, _describe_methods(fit), options)
    write_page("A branching trajectory and its transcription factors", [report], path)


def _describe_tree(fit: record.FitRecord, confidence: Float[np.ndarray, " cells"]) -> Finding:
    confident_fraction = float(np.mean(confidence > _MIN_CONFIDENCE))
    text = (
        f"The tree has {format_count(np.count_nonzero(fit.parent < 0), 'root')}, "
        f"{format_count(len(fit.parent), 'path')} and "
        f"{format_count(len(find_leaves(fit.parent)), 'fate')}. A path is a stretch of the tree, "
        f"and a fate is a path at which the tree ends. {confident_fraction:.0%} of the cells are "
        f"on their path with a confidence over {_MIN_CONFIDENCE}."
    )
    return Finding("The tree", text, confident_fraction < 0.5)


def _describe_design(adata: ad.AnnData, fit: record.FitRecord) -> Finding:
    config = fit.config
    sentences = [
        f"The data have {format_count(adata.n_obs, 'cell')}, and the tree models "
        f"{format_count(len(fit.genes), 'gene')}."
    ]
    if config.time:
        sentences.append(f"The sampling times in {config.time!r} give the tree its direction.")
    if nuisances := [name for name in (config.batch, *config.covariates) if name]:
        sentences.append(f"The fit allows for {', '.join(nuisances)}.")
    return Finding("Design", " ".join(sentences))


def _describe_tfs(tfs: pd.DataFrame) -> Finding:
    by_targets = tfs[tfs["evidence"] != "expression"].sort_values("p_value")["tf"].unique()
    text = (
        f"The fit calls {format_count(tfs['tf'].nunique(), 'TF')}, of which {len(by_targets):,} "
        "are supported by their target genes, and the others by their own expression alone."
    )
    if len(by_targets):
        text += (
            f" The targets give the strongest evidence for {', '.join(by_targets[:6])}. TFs of "
            "one family share targets, so read a name as that of its family."
        )
    return Finding("Transcription factors (TFs)", text)


def _describe_methods(fit: record.FitRecord) -> str:
    if fit.verdict == "none":
        return f"{format_versions()} found no evidence of a trajectory in these data."
    text = (
        f"A branching trajectory was fitted to {format_count(len(fit.genes), 'gene')} with "
        f"{format_versions()}, an implementation and extension of the continuous-state hidden "
        "Markov model CSHMM-TF (Lin, Ding and Bar-Joseph 2020, PLoS Computational Biology). The "
        "position of each cell and the expression along each path were estimated by expectation "
        "maximisation."
    )
    if fit.targets is not None:
        text += (
            " Transcription factors were assigned to paths from the expression of their target "
            "genes and from their own expression, with a correction for multiple testing."
        )
    return text


def _draw_figures(
    adata: ad.AnnData, key: str, fit: record.FitRecord, color: str | None
) -> list[Figure]:
    caption = "The tree, with each cell at its position on a path."
    figures = [Figure.from_axes(pl.tree(adata, color=color, key=key), caption, is_wide=True)]
    if "X_umap" in adata.obsm:
        ax = pl.tree(adata, basis="umap", color=color, key=key)
        figures.append(Figure.from_axes(ax, "The tree on the UMAP of the cells."))
    if len(fit.tfs):
        caption = "The three strongest TFs of each path, and when they change."
        figures.append(Figure.from_axes(pl.onsets(adata, n_tfs=3, key=key), caption))
    return figures


def _build_path_table(
    adata: ad.AnnData, key: str, fit: record.FitRecord, trajectory: Trajectory
) -> Table:
    paths = np.arange(len(fit.parent))
    confidence = np.bincount(trajectory.path, adata.obs[f"{key}_confidence"], len(paths))
    rows = pd.DataFrame(
        {
            "Path": [f"P{path}" for path in paths],
            "Follows": [f"P{parent}" if parent >= 0 else "(root)" for parent in fit.parent],
            "Is a fate": np.isin(paths, find_leaves(fit.parent)),
            "Cells": trajectory.sizes,
            "Mean confidence": confidence / trajectory.sizes.clip(1),
        }
    )
    if fit.path_names is not None:
        rows["Name"] = fit.path_names
    if fit.support is not None:
        rows["Bootstrap support"] = fit.support["branch_support"].to_numpy()
    return Table("Paths", "The paths of the tree, and the cells on each.", rows)


def _build_tf_table(
    adata: ad.AnnData, key: str, tfs: pd.DataFrame, trajectory: Trajectory
) -> Table:
    tfs = tfs.sort_values("p_value", kind="stable")
    item_index, names = pd.factorize(tfs["tf"].astype(str))
    cells = sample_cells(adata, trajectory, np.arange(len(trajectory.parent)), _MAX_CELL_COUNT)
    activity, expression = np.full((2, len(cells), len(names)), np.nan)
    has_targets = names.isin(tfs["tf"][tfs["n_targets"] >= MIN_TARGET_COUNT])
    if has_targets.any():
        activity[:, has_targets] = tf_activity(adata, list(names[has_targets]), key=key).iloc[cells]
    columns = find_symbol_indices(names, select_matching_names(adata, names))
    if (is_measured := columns >= 0).any():
        expression[:, is_measured] = read_expression(adata, key, cells, columns[is_measured])
    charts = [
        _build_path_chart(adata, key, trajectory, cells, activity, "Activity of its targets"),
        _build_path_chart(adata, key, trajectory, cells, expression, "Its own expression (log)"),
    ]
    charts = [chart for chart in charts if np.isfinite(chart.series[0].y).any()]
    rows = tfs[list(_TF_TITLES)].assign(
        path=[f"P{path}" for path in tfs["path"]],
        direction=np.where(tfs["direction"] > 0, "rises", "falls"),
    )
    description = (
        "The TFs whose activity changes on a path. The evidence is the TF's target genes, its own "
        "expression, or both. The onset, with its 95% interval (From, To), is the pseudotime at "
        "which the targets start to change, or at which the TF's own change is half complete. Each"
        " path is one unit of pseudotime long. A chart is empty if the "
        "TF's gene, or its targets, were not measured."
    )
    return Table("TFs", description, rows.rename(columns=_TF_TITLES), item_index, charts)


def _build_gene_table(
    adata: ad.AnnData, key: str, fit: record.FitRecord, trajectory: Trajectory
) -> Table:
    columns = record.find_gene_columns(fit, adata.var_names)
    change, columns = fit.change[:, columns >= 0], columns[columns >= 0]
    cells = sample_cells(adata, trajectory, np.arange(len(fit.parent)), _MAX_CELL_COUNT)
    expression = read_expression(adata, key, cells, columns)
    chart = _build_path_chart(adata, key, trajectory, cells, expression, "Expression (log)")
    curves = np.stack([series.y for series in chart.series], axis=1)
    rows = pd.DataFrame(
        {
            "Gene": get_gene_symbols(adata)[columns],
            "Range (log)": np.ptp(curves, axis=(1, 2)),
            "Highest on": [chart.series[x].label for x in curves.max(axis=2).argmax(axis=1)],
            "Changes most on": [f"P{path}" for path in np.abs(change).argmax(axis=0)],
        }
    )
    order = np.argsort(-rows["Range (log)"].to_numpy(), kind="stable")
    description = (
        "The genes that the tree models, by the range of their running mean along it. This table "
        "describes the fit; it is not a test."
    )
    return Table("Genes", description, rows.iloc[order], order, [chart])


def _build_path_chart(
    adata: ad.AnnData,
    key: str,
    trajectory: Trajectory,
    cells: Int[np.ndarray, " cells"],
    values: Float[np.ndarray, "cells items"],
    y_label: str,
) -> Chart:
    """Draw the running mean of `values` along each path that has any of `cells`."""
    depths, colors = compute_depths(trajectory.parent), get_path_colors(adata, key)
    series = []
    for path in np.unique(trajectory.path[cells]):
        on_path = trajectory.path[cells] == path
        means = compute_running_mean(trajectory.t[cells[on_path]], values[on_path])[::_GRID_STEP]
        pseudotime = depths[path] + GRID[::_GRID_STEP]
        series.append(Series(f"P{path}", to_hex(colors[path]), pseudotime, means.T))
    return Chart("Pseudotime", y_label, series, starts_at_zero=False)
