"""The `cshmm-jax` command."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import anndata as ad
import pandas as pd

import cshmm_jax as cshmm
from _storm_common.annotations import convert_to_floats, get_obs_column
from _storm_common.command import add_output_options, run_command, stage_output_directory
from _storm_common.errors import format_values
from _storm_common.tables import find_column, read_table, write_csv
from cshmm_jax.model.tree import find_leaves
from cshmm_jax.tools import record
from cshmm_jax.tools.comparison import read_conditions
from cshmm_jax.tools.fitting import N_GENES
from cshmm_jax.tools.selection import find_siblings

logger = logging.getLogger(__name__)
_OUTPUT_TABLES = ("cells.csv", "tfs.csv", "paths.csv", "comparison.csv")
_GENE_TABLES = ("route_genes.csv", "branch_genes.csv")
_OUTPUT_FILES = (
    *_OUTPUT_TABLES,
    "report.html",
    *_GENE_TABLES,
    "fit.h5ad",
    "tree.png",
    "onsets.png",
    "convergence.png",
)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_build_parser(), argv, "cshmm_jax")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cshmm-jax", description="Branching trajectories and their transcription factors."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="fit a simulated time course")
    add_output_options(demo, default="cshmm-demo")
    demo.set_defaults(action=_run_demo)

    run = commands.add_parser("run", help="fit your own time course")
    run.add_argument("file", type=Path, help="log expression: h5ad, Zarr or a table of cells")
    _add_fit_options(run)
    _add_tree_options(run)
    run.add_argument("--lazy", action="store_true", help="stream the matrix; fit.h5ad omits it")
    run.set_defaults(action=_run_fit)

    refit = commands.add_parser("refit", help="prune or merge a path of a fit, and fit again")
    refit.add_argument("file", type=Path, help="the fit.h5ad of an earlier run")
    edit = refit.add_mutually_exclusive_group(required=True)
    edit.add_argument("--prune", type=int, metavar="PATH", help="remove it and all below it")
    edit.add_argument("--merge", type=int, nargs=2, metavar=("PATH", "INTO"), help="join two paths")
    refit.set_defaults(action=_run_refit)

    for command in (run, refit):
        _add_analysis_options(command)
        add_output_options(command)
    return parser


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the fit").add_argument
    add("--time", default="time", help="column of sampling times (default: time)")
    add("--no-time", action="store_true", help="ignore the times; needs --root, --labels or --init")
    add("--no-time-evidence", action="store_true", help="use times only at the start")
    add("--batch", help="column of batches")
    add("--covariates", nargs="+", help="columns whose effects are removed, such as cell cycle")
    add("--no-depth-correction", action="store_true", help="keep the effect of sequencing depth")
    add("--targets", type=Path, help="table of TFs and their targets")
    add("--orthologs", type=Path, help="table of symbols in --targets and symbols in the data")
    add("--n-genes", type=int, default=N_GENES, help="genes to model; 0 means all")
    add("--layer", help="layer to use instead of X")
    add("--log-base", type=float, help="base of the data's logarithm")


def _add_tree_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("steering the tree").add_argument
    add("--root", metavar="COLUMN[=VALUE]", help="the cells at the start, such as type=stem")
    add("--terminal", help="column that names the cells of known fates, and is empty elsewhere")
    add("--use-rep", help="entry of obsm in which to seek the tree")
    add("--n-clusters", type=int, nargs="+", help="clusters at each later time")
    add("--init", type=Path, help="initial tree, in the original program's format")
    add("--labels", help="column of cell types, from which --edges makes the initial tree")
    add("--edges", type=Path, help="table of cell types, with the columns parent and child")
    add("--hold-labels", action="store_true", help="keep the initial tree's cells on their paths")
    add("--no-search", action="store_true", help="keep the first tree")


def _add_analysis_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after the fit").add_argument
    add("--groupby", help="column of conditions to compare")
    add("--replicate", help="column of their biological replicates")
    add("--reference", help="condition to compare the others with (default: the first)")
    add("--test-genes", action="store_true", help="test all genes on each route and at each fork")
    add("--bootstrap", type=int, metavar="N", help="measure support on N resamples")
    add("--color", help="column that colours the tree (default: the labels, or the time)")
    add("--seed", type=int, default=0)


def _run_demo(arguments: argparse.Namespace) -> None:
    with stage_output_directory(
        arguments.out, _OUTPUT_FILES, overwrite=arguments.overwrite
    ) as directory:
        adata, targets = cshmm.datasets.simulate(1000, 1000)
        cshmm.tl.fit(adata, targets=targets)
        _write_results(adata, "true_path", directory)
    called, simulated = set(adata.uns["cshmm"]["tfs"]["tf"]), set(adata.uns["true_tfs"]["tf"])
    logger.info(
        "The fit found %d of the %d simulated TFs.", len(called & simulated), len(simulated)
    )
    _log_summary(adata, arguments.out)


def _run_fit(arguments: argparse.Namespace) -> None:
    files = (
        arguments.file,
        arguments.targets,
        arguments.orthologs,
        arguments.init,
        arguments.edges,
    )
    with stage_output_directory(
        arguments.out, _OUTPUT_FILES, inputs=filter(None, files), overwrite=arguments.overwrite
    ) as directory:
        targets = _read_targets(arguments)
        adata = _read_data(arguments, arguments.lazy)
        n_clusters = arguments.n_clusters
        cshmm.tl.fit(
            adata,
            time=None if arguments.no_time else arguments.time,
            targets=targets,
            batch=arguments.batch,
            covariates=arguments.covariates,
            use_rep=arguments.use_rep,
            root=_parse_root(adata, arguments.root) if arguments.root else None,
            terminal=arguments.terminal,
            correct_depth=not arguments.no_depth_correction,
            init=_read_initial_tree(adata, arguments),
            hold_labels=arguments.hold_labels,
            n_genes=arguments.n_genes or None,
            layer=arguments.layer,
            log_base=arguments.log_base,
            n_clusters=n_clusters[0] if n_clusters and len(n_clusters) == 1 else n_clusters,
            search=not arguments.no_search,
            use_time=not arguments.no_time_evidence,
            seed=arguments.seed,
        )
        _run_analyses(adata, arguments, directory)
        color = arguments.color or arguments.labels
        _write_results(adata, color, directory, keeps_matrix=not arguments.lazy)
    _log_summary(adata, arguments.out)


def _run_refit(arguments: argparse.Namespace) -> None:
    with stage_output_directory(
        arguments.out, _OUTPUT_FILES, inputs=[arguments.file], overwrite=arguments.overwrite
    ) as directory:
        adata = _read_data(arguments, lazy=False)
        if arguments.merge:
            cshmm.tl.merge(adata, *arguments.merge)
        else:
            cshmm.tl.prune(adata, arguments.prune)
        _run_analyses(adata, arguments, directory)
        _write_results(adata, arguments.color, directory)
    _log_summary(adata, arguments.out)


def _read_data(arguments: argparse.Namespace, lazy: bool) -> ad.AnnData:
    """Read the data. Columns that are used after the fit are validated before it starts."""
    adata = cshmm.read(arguments.file, lazy=lazy)
    if arguments.color:
        get_obs_column(adata, arguments.color, "--color")
    if arguments.groupby:
        read_conditions(adata, arguments.groupby, arguments.replicate, arguments.reference)
    elif arguments.replicate or arguments.reference:
        raise cshmm.InputError("Expected --groupby with --replicate or --reference.")
    return adata


def _read_targets(arguments: argparse.Namespace) -> pd.DataFrame | None:
    if arguments.targets:
        return cshmm.read_targets(arguments.targets, orthologs=arguments.orthologs)
    if arguments.orthologs:
        raise cshmm.InputError("Expected --targets with --orthologs.")
    return None


def _parse_root(adata: ad.AnnData, choice: str) -> str | pd.Series:
    name, equals, value = choice.partition("=")
    if not equals:
        return name
    column = get_obs_column(adata, name, "--root")
    mask = (column.astype(str) == value) | (
        convert_to_floats(column) == convert_to_floats(pd.Series([value]))
    )
    if not mask.any():
        raise cshmm.InputError(
            f"Expected --root to give one of {format_values(column.unique(), 20)}."
        )
    return mask


def _read_initial_tree(adata: ad.AnnData, arguments: argparse.Namespace) -> cshmm.Tree | None:
    if not arguments.labels and not arguments.edges:
        return arguments.init and cshmm.read_tree(arguments.init)
    if arguments.init or not (arguments.labels and arguments.edges):
        raise cshmm.InputError("Expected --labels and --edges together, and then no --init.")
    table = read_table(arguments.edges)
    parent, child = (find_column(table, [name]) for name in ("parent", "child"))
    if parent is None or child is None:
        raise cshmm.InputError(f"Expected the columns parent and child in {arguments.edges}.")
    labels = get_obs_column(adata, arguments.labels, "--labels")
    return cshmm.Tree.from_labels(labels, zip(parent, child, strict=True))


def _run_analyses(adata: ad.AnnData, arguments: argparse.Namespace, directory: Path) -> None:
    if arguments.groupby:
        options = {"replicate": arguments.replicate, "reference": arguments.reference}
        write_csv(
            cshmm.tl.compare(adata, arguments.groupby, **options), directory / "comparison.csv"
        )
    if arguments.test_genes:
        _write_gene_tests(adata, directory)
    if arguments.bootstrap:
        cshmm.tl.bootstrap(adata, n_resamples=arguments.bootstrap, seed=arguments.seed)


def _write_gene_tests(adata: ad.AnnData, directory: Path) -> None:
    """Test the route to each leaf, and each branch against its siblings."""
    parent = record.read_record(adata, "cshmm").parent
    branches = [path for path in range(len(parent)) if len(find_siblings(parent, path))]
    tests = (
        (cshmm.tl.route_genes, find_leaves(parent).tolist()),
        (cshmm.tl.branch_genes, branches),
    )
    for file_name, (test, paths) in zip(_GENE_TABLES, tests, strict=True):
        tables = {}
        for path in paths:
            try:
                tables[path] = test(adata, path)
            except cshmm.InputError as error:  # A path with too few cells must not cost the fit.
                logger.warning("%s omits path %d. %s", file_name, path, error)
        if tables:
            write_csv(pd.concat(tables, names=["path"]).reset_index("path"), directory / file_name)


def _write_results(
    adata: ad.AnnData, color: str | None, directory: Path, keeps_matrix: bool = True
) -> None:
    from _storm_common.plotting import save_figure

    fitted = record.read_record(adata, "cshmm")
    write_csv(_build_cell_table(adata), directory / "cells.csv")
    write_csv(fitted.tfs, directory / "tfs.csv")
    write_csv(_build_path_table(adata, fitted), directory / "paths.csv")
    color = color or ("label" if "label" in adata.obs else fitted.config.time or None)
    save_figure(cshmm.pl.tree(adata, color=color), directory / "tree.png")
    save_figure(cshmm.pl.convergence(adata), directory / "convergence.png")
    if len(fitted.tfs):
        save_figure(cshmm.pl.onsets(adata), directory / "onsets.png")
    cshmm.write_report(adata, directory / "report.html", color=color)
    if not keeps_matrix:
        adata.X, adata.layers = None, {}
    cshmm.write(adata, directory / "fit.h5ad")


def _build_cell_table(adata: ad.AnnData) -> pd.DataFrame:
    columns = {"cell": adata.obs_names}
    for name in ("path", "t", "pseudotime", "confidence", "distance"):
        columns[name] = adata.obs[f"cshmm_{name}"].array
    for leaf, probability in adata.obsm["cshmm_fates"].items():
        columns[f"fate_{leaf}"] = probability.array
    return pd.DataFrame(columns)


def _build_path_table(adata: ad.AnnData, fitted: record.FitRecord) -> pd.DataFrame:
    table = fitted.support
    if table is None:
        table = pd.DataFrame({"path": range(len(fitted.parent)), "parent": fitted.parent})
    table = table.assign(n_cells=record.read_trajectory(adata, "cshmm").sizes)
    return table if fitted.path_names is None else table.assign(name=fitted.path_names)


def _log_summary(adata: ad.AnnData, output_directory: Path) -> None:
    fitted = record.read_record(adata, "cshmm")
    logger.info(
        "%d cells lie on %d paths, with %d TFs. The results are in %s.",
        adata.n_obs,
        len(fitted.parent),
        len(fitted.tfs),
        output_directory,
    )
