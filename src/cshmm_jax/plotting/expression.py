"""Genes along the tree: a panel per gene or per module, or a heat map along one or two routes."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter1d

from _storm_common.annotations import find_gene_index, get_gene_symbols, select_matching_names
from _storm_common.errors import InputError, format_values
from _storm_common.forests import compute_depths
from _storm_common.plotting import (
    add_range_colorbar,
    build_legend_handle,
    ensure_axes,
    escape_text,
    format_gene_title,
    wrap_text,
)
from _storm_common.symbols import find_symbol_indices
from cshmm_jax import tools
from cshmm_jax.model.emission import GRID, compute_grid_means
from cshmm_jax.model.tree import find_route
from cshmm_jax.plotting.panels import (
    add_path_legend,
    compute_running_mean,
    create_panels,
    get_path_colors,
)
from cshmm_jax.regulators.evidence import SIGNIFICANCE_LEVEL
from cshmm_jax.tools import record
from cshmm_jax.tools.selection import (
    find_branch_paths,
    read_expression,
    sample_cells,
    select_route_cells,
)

_MAX_SCATTERED_CELLS = 4000
_MAX_SMOOTHED_CELLS = 5000
_BINS_PER_PATH = 40
_SMOOTHING_BINS = 4.0
_MAX_ROW_LABELS = 100
_DEFAULT_PANEL_COUNT = 8
_MAX_MODULE_CURVES = 40
_MODULE_EXAMPLE_COUNT = 3
_LINE_LABELS = {"-": "Fitted curve", "--": "Running mean", ":": "Onset as a TF"}


def genes(
    adata: ad.AnnData,
    names: str | Sequence[str] | None = None,
    *,
    path: int | None = None,
    key: str = "cshmm",
) -> list[Axes]:
    """Draw genes against pseudotime, a panel each, with the model's curve on each path.

    A gene that was not modelled gets a dashed running mean. A TF's onsets are dotted lines.

    Parameters
    ----------
    adata
        Fitted data.
    names
        The genes; by default the eight most significant measured TFs of `path`.
    path
        Draw only the route from the root to this path.
    key
        The fit's `key_added`.
    """
    fitted, trajectory = record.read_record(adata, key), record.read_trajectory(adata, key)
    paths = np.arange(len(fitted.parent))
    if path is None:
        cells = sample_cells(adata, trajectory, paths, _MAX_SCATTERED_CELLS)
    else:
        cells = select_route_cells(adata, key, path, _MAX_SCATTERED_CELLS)
        paths = find_route(fitted.parent, path)
    tfs = fitted.tfs[fitted.tfs["path"].isin(paths)].sort_values("p_value", kind="stable")
    tf_columns = find_symbol_indices(tfs["tf"], select_matching_names(adata, tfs["tf"]))
    if names is None:
        columns = pd.unique(tf_columns[(tfs["path"] == path) & (tf_columns >= 0)])
        columns = columns[:_DEFAULT_PANEL_COUNT]
        if not len(columns):
            raise InputError(f"Expected names of genes, or a path with measured TFs; got {path=}.")
    else:
        columns = _find_columns(adata, names)
    panels = create_panels(len(columns), "Expression", "genes (pl.heatmap draws more)")

    expression, sample = read_expression(adata, key, cells, columns), trajectory.select_cells(cells)
    modelled_columns = record.find_gene_columns(fitted, adata.var_names)
    model_curves = np.asarray(compute_grid_means(fitted.model))
    colors, depth = get_path_colors(adata, key), compute_depths(fitted.parent)
    point_style = {"s": np.clip(4000 / len(cells), 2, 12), "alpha": 0.35, "lw": 0}
    for ax, column, values in zip(panels, columns, expression.T, strict=True):
        ax.scatter(sample.pseudotime, values, c=colors[sample.path], rasterized=True, **point_style)
        modelled_index = np.flatnonzero(modelled_columns == column)
        for drawn_path in np.unique(sample.path):
            if len(modelled_index):
                curve, style = model_curves[drawn_path, :, modelled_index[0]], "-"
            else:
                on_path = sample.path == drawn_path
                curve, style = compute_running_mean(sample.t[on_path], values[on_path]), "--"
            color, label = colors[drawn_path], f"P{drawn_path}"
            ax.plot(depth[drawn_path] + GRID, curve, style, color=color, linewidth=2, label=label)
        for tf in tfs[tf_columns == column].itertuples():
            ax.axvline(tf.pseudotime, color=colors[tf.path], linestyle=":")
        ax.set_title(**format_gene_title(get_gene_symbols(adata)[column]), size=10)
    drawn_styles = {line.get_linestyle() for ax in panels for line in ax.lines}
    handles = [
        build_legend_handle(label, linestyle=style)
        for style, label in _LINE_LABELS.items()
        if style in drawn_styles
    ]
    add_path_legend(panels, handles)
    return panels


def heatmap(
    adata: ad.AnnData,
    path: int,
    other: int | None = None,
    *,
    genes: Sequence[str] | None = None,
    n_genes: int = 40,
    cmap: str = "viridis",
    key: str = "cshmm",
    ax: Axes | None = None,
) -> Axes:
    """Draw smoothed expression from the root to the end of a path, with genes in order of change.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The last path of the route.
    other
        The last path of a second route. The root is then in the middle, `path` runs to the left
        and `other` to the right.
    genes, n_genes
        The genes. By default, the `n_genes` with the largest fitted change on the route; with
        `other`, half are highest at the end of each route, against the end of the other.
    cmap
        A colour map of matplotlib.
    key
        The fit's `key_added`.
    ax
        Where to draw; by default a new figure.
    """
    fitted, ends = record.read_record(adata, key), [path] if other is None else [path, other]
    record.require_path(path, fitted.parent)
    if other is not None:
        find_branch_paths(fitted.parent, path, other)  # Raises unless the branches are separate.
    routes = [find_route(fitted.parent, end) for end in ends]
    if genes is None:
        columns = record.find_gene_columns(fitted, adata.var_names)
        columns = _rank_changing_genes(fitted, columns, routes)[:n_genes]
    else:
        columns = _find_columns(adata, genes)
    profiles = [_smooth_route(adata, key, end, columns) for end in ends]
    if other is not None:
        profiles[0], routes[0] = profiles[0][::-1], routes[0][::-1]
    profile, paths = np.concatenate(profiles), np.concatenate(routes)
    profile = (profile - profile.min(axis=0)) / np.ptp(profile, axis=0).clip(1e-6)
    centre_of_mass = np.arange(len(profile)) @ profile**2 / (profile**2).sum(axis=0).clip(1e-6)
    order = np.argsort(centre_of_mass)

    ax = ensure_axes(ax, (6.5, 1.2 + min(0.14 * len(columns), 14)))
    extent = (0, len(paths), len(columns) - 0.5, -0.5)
    image = ax.imshow(profile.T[order], cmap, aspect="auto", extent=extent, interpolation="nearest")
    add_range_colorbar(ax, image, "Expression")
    ax.vlines(np.arange(1, len(paths)), *extent[2:], color="white", linewidth=0.6)
    ax.set_xticks(np.arange(len(paths)) + 0.5, [f"P{number}" for number in paths])
    labelled_rows = np.arange(0, len(order), -(-len(order) // _MAX_ROW_LABELS))
    labels = [escape_text(name) for name in get_gene_symbols(adata)[columns[order[labelled_rows]]]]
    ax.set_yticks(labelled_rows, labels, size=7, style="italic")
    ax.set_xlabel("Pseudotime" if other is None else "← Pseudotime →")
    if other is not None:
        ax.axvline(len(routes[0]), color="white", linewidth=4)
        top = ax.secondary_xaxis("top")
        top.set_xticks([0, len(routes[0]), len(paths)], [f"To P{path}", "Root", f"To P{other}"])
    return ax


def gene_modules(
    adata: ad.AnnData, path: int, modules: pd.DataFrame | None = None, *, key: str = "cshmm"
) -> list[Axes]:
    """Draw the modules of a route, a panel each: the mean curve, and the curves of the top genes.

    Each curve is scaled to run from 0 to 1. The title names the most significant genes, and the
    module's gene set if its q-value is at most 0.05.

    Parameters
    ----------
    adata
        Fitted data.
    path
        The last path of the route.
    modules
        The result of `tl.find_gene_modules` for that path; by default it is computed.
    key
        The fit's `key_added`.
    """
    modules = tools.find_gene_modules(adata, path, key=key) if modules is None else modules
    if modules.empty or not {"gene", "module"} <= set(modules):
        raise InputError(
            f"Expected genes that vary on the route to path {path}, as tl.find_gene_modules lists "
            f"them; modules has {len(modules)} rows and the columns {format_values(modules)}."
        )
    curves = tools.get_gene_curves(adata, path, key=key)
    curves = (curves - curves.min()) / (curves.max() - curves.min()).clip(lower=1e-9)
    route = find_route(record.read_record(adata, key).parent, path)
    panels = create_panels(modules["module"].nunique(), "Scaled expression", "modules")
    for ax, (number, members) in zip(panels, modules.groupby("module"), strict=True):
        columns = find_symbol_indices(members["gene"], adata.var_names)
        member_curves = curves.iloc[:, columns[columns >= 0]]
        ax.plot(member_curves.iloc[:, :_MAX_MODULE_CURVES], color="0.8", linewidth=0.5)
        ax.plot(member_curves.mean(axis=1), color="black", linewidth=2)
        ax.vlines(np.arange(1, len(route)), 0, 1, color="0.5", linestyle=":", linewidth=0.8)
        ax.set_xticks(np.arange(len(route)) + 0.5, [f"P{step}" for step in route])
        ax.set_yticks([0, 1])
        examples = ", ".join(get_gene_symbols(adata)[columns[columns >= 0][:_MODULE_EXAMPLE_COUNT]])
        lines = [f"Module {number}: {len(members):,} genes", wrap_text(examples, 40)]
        if members.iloc[0].get("gene_set_q_value", 1) <= SIGNIFICANCE_LEVEL:
            lines.append(wrap_text(members["gene_set"].iloc[0], 36))
        ax.set_title("\n".join(lines), size=8)
    return panels


def _find_columns(adata: ad.AnnData, names: str | Sequence[str]) -> Int[np.ndarray, " genes"]:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("Expected at least one gene; got none.")
    return np.array([find_gene_index(adata, name) for name in names])


def _rank_changing_genes(
    fitted: record.FitRecord, columns: Int[np.ndarray, " modelled"], routes: list[np.ndarray]
) -> Int[np.ndarray, " genes"]:
    """Rank the columns by their change on one route, or alternately by their excess on two."""
    is_present = columns >= 0
    if len(routes) == 1:
        change = np.abs(fitted.change[routes[0]]).max(axis=0) / fitted.sigma
        return columns[is_present][np.argsort(-change[is_present])]
    first, second = np.asarray(compute_grid_means(fitted.model))[[routes[0][-1], routes[1][-1]], -1]
    ranked = columns[is_present][np.argsort(((second - first) / fitted.sigma)[is_present])]
    return np.column_stack([ranked, ranked[::-1]]).ravel()[: len(ranked)]


def _smooth_route(
    adata: ad.AnnData, key: str, path: int, columns: Int[np.ndarray, " genes"]
) -> Float[np.ndarray, "bins genes"]:
    trajectory = record.read_trajectory(adata, key)
    cells = select_route_cells(adata, key, path, _MAX_SMOOTHED_CELLS)
    bin_count = _BINS_PER_PATH * len(find_route(trajectory.parent, path))
    bins = (trajectory.pseudotime[cells] * _BINS_PER_PATH).astype(int).clip(max=bin_count - 1)
    weights = gaussian_filter1d(np.eye(bin_count), _SMOOTHING_BINS, truncate=20)[:, bins] + 1e-300
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ read_expression(adata, key, cells, columns)
