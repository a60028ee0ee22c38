"""The `storm-jax` command."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

import storm_jax as storm
from _storm_common.annotations import get_gene_symbols, get_obs_column
from _storm_common.command import add_output_options, run_command, stage_output_directory
from _storm_common.embeddings import get_coordinates
from _storm_common.errors import InputError
from _storm_common.tables import write_csv
from storm_jax.estimators.registry import ESTIMATORS, MODELS
from storm_jax.io.conversions import has_conversions
from storm_jax.io.options import Options
from storm_jax.tools.record import get_selected_mask, read_fit, read_rates
from storm_jax.tools.velocity import explain_missing_velocity

_RUN_OUTPUTS = (
    "report.html",
    "rates.csv",
    "half_lives.png",
    "rates_by_group.csv",
    "conversions.csv",
    "conversions.png",
    "bursts.png",
    "bursts_by_group.csv",
    "transcription.csv",
    "path_hours.csv",
    "cell_hours.csv",
    "tf_timing.csv",
    "tree_in_hours.png",
    "velocity.h5ad",
    "streamlines.png",
)
_COMPARE_OUTPUTS = (
    "report.html",
    "comparison.csv",
    "comparison.parquet",
    "summary.csv",
    "shared_shift.csv",
    "comparison.png",
    "conversions.csv",
    "conversions.png",
)
_FIT_OPTIONS = {*Options._fields, "model", "method", "seed"}
_GROUP_OPTIONS = {"groupby", "reference", "steady"}
_COMPARE_OPTIONS = {"replicate", "covariates", "interaction", "interaction_reference"}
_INPUT_PATHS = ("file", "old", "total", "gene_table", "cell_table", "samples", "targets")

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_build_parser(), argv, "storm_jax")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="storm-jax", description="RNA kinetics and velocity from metabolic-labeling counts."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="analyse a simulated experiment")
    add_output_options(demo, default="storm-demo")
    demo.set_defaults(action=_run_demo)

    run = commands.add_parser("run", help="rates, velocity and figures for a file")
    run.set_defaults(action=_run_fit)
    _add_common_options(run, requires_groups=False)
    add = run.add_argument_group("trajectory").add_argument
    add("--trajectory", help="the key of a CSHMM fit, or a pseudotime in obs, to measure in hours")
    add("--targets", type=Path, help="a table of TFs and their targets, to time on the trajectory")
    add = run.add_argument_group("velocity").add_argument
    add("--kind", default="total", choices=["total", "spliced"], help="of velocity")
    add("--basis", help="the embedding to draw on (default: umap if the file has one, else pca)")
    add("--color", help="a column of obs to colour cells by")
    add("--bursts", action="store_true", help="also fit burst size and frequency, from raw counts")
    add("--rates-only", action="store_true", help="skip velocity")

    compare = commands.add_parser("compare", help="test synthesis and stability between conditions")
    compare.set_defaults(action=_run_comparison)
    _add_common_options(compare, requires_groups=True)
    add = compare.add_argument_group("comparison").add_argument
    add("--replicate", help="a column of obs that identifies replicates")
    add("--covariates", nargs="+", metavar="COLUMN", help="columns of obs to adjust for")
    add("--interaction", help="a column of obs between whose values the responses are compared")
    add("--interaction-reference", help="its baseline value (default: the first)")
    add("--format", default="csv", choices=["csv", "parquet"], help="of the table of genes")
    return parser


def _add_common_options(parser: argparse.ArgumentParser, requires_groups: bool) -> None:
    add_output_options(parser)
    add = parser.add_argument_group("input").add_argument
    add(
        "file",
        type=Path,
        help="h5ad, Zarr, the output of GRAND-SLAM, SLAM-DUNK, bakR, EZbakR, dynast or scNT-seq, "
        "or a matrix of new counts",
    )
    add("--old", type=Path, help="a matrix of old counts; the file then holds the new counts")
    add("--total", type=Path, help="a matrix of total counts, instead of --old")
    add("--gene-table", type=Path, help="the gene names of MatrixMarket files")
    add("--cell-table", type=Path, help="the cell names of MatrixMarket files")
    add("--features", help="genes or windows for SLAM-DUNK; a column such as GF for a cB table")
    add("--samples", type=Path, help="a sample sheet: a table whose columns are added to obs")
    add("--layer", action="append", metavar="KIND=NAME", help="such as new=labeled; one for each")
    add("--lazy", action="store_true", help="leave the counts on disk and stream them")

    add = parser.add_argument_group("design").add_argument
    add("--duration", required=True, help="labeling or chase time: a column of obs, or a number")
    add("--time", help="a column of obs with the time from the stimulus to the harvest")
    add("--pulse-duration", help="the labeling time before a chase: a column of obs, or a number")
    add("--unit", help="h, min, s or d, for durations and times that have none")
    add("--sample", help="a column of obs with the separately labeled samples or batches")
    add("--groupby", required=requires_groups, help="a column of obs with conditions or cell types")
    add("--reference", help="the untreated group (default: the first category in sorted order)")
    add("--steady", action="store_true", help="every group is at steady state")

    add = parser.add_argument_group("model").add_argument
    add("--model", default="baseline", help=", ".join(MODELS))
    add("--method", default="auto", help=", ".join(["auto", *ESTIMATORS]))
    add("--size-factor", type=_parse_setting, help="a column of obs, or a number")
    add("--background", type=_parse_setting, help="a column of obs, a number, or 'estimate'")
    add("--efficiency", type=_parse_setting, help="a column of obs, a number, or 'estimate'")
    add("--lag", type=_parse_setting, help="hours, a time such as 45min, or 'estimate'")
    add("--washout-delay", type=_parse_setting, help="like --lag, for the start of a chase")
    add("--dropout", type=_parse_setting, help="the fraction of labeled RNA lost in handling")
    add("--seed", type=int, default=0)


def _parse_setting(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _run_demo(arguments: argparse.Namespace) -> None:
    staging = stage_output_directory(arguments.out, _RUN_OUTPUTS, overwrite=arguments.overwrite)
    with staging as directory:
        adata = storm.datasets.simulate()
        storm.tl.fit(adata, duration="duration")
        error = (adata.var["storm_gamma"] / adata.var["true_gamma"] - 1).abs().median()
        logger.info(f"On simulated cells, the median error of gamma is {error:.1%}.")
        _write_rates(adata, directory)
        vel = storm.tl.velocity(adata)
        _write_velocity(vel, directory, color="cell_type")
        storm.write_report(adata, directory / "report.html", vel, color="cell_type")
    logger.info(f"The results are in {arguments.out}.")


def _run_comparison(arguments: argparse.Namespace) -> None:
    from storm_jax.plotting.comparison import save_overview

    with _open_job(arguments, _COMPARE_OUTPUTS) as (adata, directory):
        options = _get_options(arguments, _FIT_OPTIONS | _GROUP_OPTIONS | _COMPARE_OPTIONS)
        table = storm.tl.compare(adata, **options)
        if arguments.format == "parquet":
            table.to_parquet(directory / "comparison.parquet", index=False)
        else:
            write_csv(table, directory / "comparison.csv")
        write_csv(storm.tl.summarize_comparison(table), directory / "summary.csv")
        shifts = pd.DataFrame(table.attrs["shared_shift"]).T
        shifts = shifts.add_prefix("log2_").add_suffix("_ratio")
        shifts["efficiency_ratio"] = list(table.attrs["efficiency_ratio"].values())
        write_csv(shifts.reset_index(names="group"), directory / "shared_shift.csv")
        save_overview(table, directory / "comparison.png")
        _write_conversions(adata, arguments, directory)
        adata.uns.pop("storm", None)  # A fit that the input file holds is no result of this run.
        storm.write_report(adata, directory / "report.html", comparison=table)


def _run_fit(arguments: argparse.Namespace) -> None:
    _validate_run_options(arguments)
    with _open_job(arguments, _RUN_OUTPUTS) as (adata, directory):
        basis = _validate_figure_options(adata, arguments)
        targets = storm.read_targets(arguments.targets) if arguments.targets else None
        if arguments.groupby:
            options = _get_options(arguments, _FIT_OPTIONS | _GROUP_OPTIONS)
            write_csv(storm.tl.rates_by_group(adata, **options), directory / "rates_by_group.csv")
            logger.info(
                "rates_by_group.csv has each group's rates. The other results pool all groups."
            )
        storm.tl.fit(adata, **_get_options(arguments, _FIT_OPTIONS | {"trajectory"}))
        if arguments.bursts:
            _write_bursts(adata, directory, arguments.groupby)
        _write_rates(adata, directory)
        _write_conversions(adata, arguments, directory)
        _write_transcription(adata, directory)
        if arguments.trajectory:
            _write_hours(adata, targets, directory, arguments.color)
        vel = None
        if reason := _explain_missing_velocity(adata):
            logger.info(f"There is no velocity, since {reason}.")
        elif not arguments.rates_only:
            vel = storm.tl.velocity(adata, kind=arguments.kind, seed=arguments.seed)
            _write_velocity(vel, directory, basis, arguments.color)
        storm.write_report(
            adata, directory / "report.html", vel, basis=basis, color=arguments.color
        )


@contextmanager
def _open_job(
    arguments: argparse.Namespace, outputs: Sequence[str]
) -> Iterator[tuple[ad.AnnData, Path]]:
    """Yield the data, and a directory whose files are kept if the block succeeds."""
    inputs = filter(None, map(vars(arguments).get, _INPUT_PATHS))
    with stage_output_directory(
        arguments.out, outputs, inputs=inputs, overwrite=arguments.overwrite
    ) as directory:
        yield _read_input(arguments), directory
    logger.info(f"The results are in {arguments.out}.")


def _read_input(arguments: argparse.Namespace) -> ad.AnnData:
    tables = {"genes": arguments.gene_table, "cells": arguments.cell_table}
    if arguments.old or arguments.total:
        if arguments.features:
            raise InputError("Expected no --features with --old or --total.")
        adata = storm.read_counts(arguments.file, arguments.old, arguments.total, **tables)
    elif any(tables.values()):
        raise InputError("Expected --old or --total with --gene-table or --cell-table.")
    else:
        adata = storm.read(arguments.file, lazy=arguments.lazy, features=arguments.features)
    if arguments.samples:
        storm.add_sample_sheet(adata, arguments.samples)
    return adata


def _get_options(arguments: argparse.Namespace, names: set[str]) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in names}
    if arguments.layer:
        options["layers"] = dict(pair.partition("=")[::2] for pair in arguments.layer)
    return options


def _validate_run_options(arguments: argparse.Namespace) -> None:
    if (arguments.reference or arguments.steady) and not arguments.groupby:
        raise InputError("Expected --groupby with --reference or --steady.")
    if arguments.targets and not arguments.trajectory:
        raise InputError("Expected --trajectory with --targets.")
    if arguments.kind == "spliced" and arguments.model != "splicing":
        raise InputError("Expected --model splicing with --kind spliced.")


def _validate_figure_options(adata: ad.AnnData, arguments: argparse.Namespace) -> str:
    """Validate before the fit, so that a typing error costs no time. Return the basis."""
    basis = arguments.basis or ("umap" if "X_umap" in adata.obsm else "pca")
    if basis != "pca" and not arguments.rates_only:
        get_coordinates(adata, basis)
    if arguments.color:
        get_obs_column(adata, arguments.color, "--color")
    return basis


def _explain_missing_velocity(adata: ad.AnnData) -> str | None:
    has_few_genes = get_selected_mask(read_rates(adata, "storm")).sum() < 2
    reason = "fewer than two genes have a well-determined gamma" if has_few_genes else None
    return explain_missing_velocity(adata, "storm") or reason


def _build_gene_table(adata: ad.AnnData) -> pd.DataFrame:
    table = pd.DataFrame({"gene": adata.var_names})
    if not (symbols := get_gene_symbols(adata)).equals(adata.var_names):
        table["gene_name"] = symbols
    return table


def _write_bursts(adata: ad.AnnData, directory: Path, groupby: str | None) -> None:
    """The columns for all cells are added to the fit, and so reach rates.csv."""
    from _storm_common.plotting import save_figure

    storm.tl.fit_bursts(adata)
    if (adata.var["storm_burst_status"] == "ok").any():
        save_figure(storm.pl.bursts(adata), directory / "bursts.png")
    if groupby:
        write_csv(storm.tl.fit_bursts(adata, groupby=groupby), directory / "bursts_by_group.csv")


def _write_rates(adata: ad.AnnData, directory: Path) -> None:
    from _storm_common.plotting import save_figure

    rates = read_rates(adata, "storm").reset_index(drop=True)
    for offset, (bound, opposite) in enumerate((("low", "high"), ("high", "low")), start=1):
        index = rates.columns.get_loc("half_life") + offset
        rates.insert(index, f"half_life_{bound}", np.log(2) / rates[f"gamma_{opposite}"])
    write_csv(_build_gene_table(adata).join(rates.add_prefix("storm_")), directory / "rates.csv")
    save_figure(storm.pl.half_lives(adata), directory / "half_lives.png")


def _write_conversions(adata: ad.AnnData, arguments: argparse.Namespace, directory: Path) -> None:
    from _storm_common.plotting import save_figure

    if has_conversions(adata):
        options = _get_options(arguments, {*Options._fields, "method"})
        table = storm.tl.fit_conversions(adata, **options)
        write_csv(table, directory / "conversions.csv")
        save_figure(storm.pl.conversions(table)[0], directory / "conversions.png")


def _write_transcription(adata: ad.AnnData, directory: Path) -> None:
    """Write the curves of a time course or a trajectory, with a row for each gene and knot."""
    record = read_fit(adata, "storm")
    if record.time_course is not None:
        knots = pd.DataFrame({"hours": record.time_course.knots})
    elif record.trajectory is not None:
        knots = pd.DataFrame(record.trajectory.knots)[["path", "hours"]]
    else:
        return
    table = _build_gene_table(adata).merge(knots, how="cross")
    for name in ("transcription", "transcription_error", "expression"):
        table[name] = np.ravel(adata.varm[f"storm_{name}"])
    write_csv(table.dropna(subset="transcription"), directory / "transcription.csv")


def _write_hours(
    adata: ad.AnnData, targets: pd.DataFrame | None, directory: Path, color: str | None
) -> None:
    from _storm_common.plotting import save_figure

    write_csv(storm.tl.path_hours(adata).reset_index(), directory / "path_hours.csv")
    cells = adata.obs[["storm_path", "storm_hours"]].reset_index(names="cell")
    write_csv(cells, directory / "cell_hours.csv")
    timing = None
    if targets is not None:
        timing = storm.tl.tf_timing(adata, targets)
        write_csv(timing, directory / "tf_timing.csv")
    save_figure(storm.pl.tree_in_hours(adata, timing, color=color), directory / "tree_in_hours.png")


def _write_velocity(
    vel: ad.AnnData, directory: Path, basis: str = "pca", color: str | None = None
) -> None:
    from _storm_common.plotting import save_figure

    if basis != "pca":
        storm.tl.project(vel, basis=basis)
    save_figure(storm.pl.streamlines(vel, basis=basis, color=color), directory / "streamlines.png")
    storm.write(vel, directory / "velocity.h5ad")
