"""Convert an AnnData and the options of a fit to a validated experiment."""

import logging
from dataclasses import replace
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int

from _storm_common.annotations import build_gene_mask, load_frame
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import to_row_major
from storm_jax.data.batches import find_efficiency_difference
from storm_jax.data.dynast_calibration import calibrate_raw_counts
from storm_jax.data.experiment import Cells, Experiment, LayerGroups, Layout, PerCell
from storm_jax.data.label_validation import (
    find_unlabeled_cells,
    validate_duration_unit,
    validate_trend,
)
from storm_jax.data.labeling import LabelingRequest
from storm_jax.io.corrections import (
    CellTotals,
    Corrections,
    resolve_corrections,
    validate_options,
)
from storm_jax.io.design import CellHours, read_cell_hours, read_samples
from storm_jax.io.durations import has_unit
from storm_jax.io.layouts import Roles, build_layout, find_roles, get_layer
from storm_jax.io.options import Options
from storm_jax.io.size_factors import SizeFactors, compute_size_factors
from storm_jax.io.validation import validate_counts
from storm_jax.models import Baseline
from storm_jax.models.channels import Kinetics

_MAX_BATCH_COUNT = 50

logger = logging.getLogger(__name__)


class LoadedExperiment(NamedTuple):
    experiment: Experiment
    roles: Roles
    size_factors: SizeFactors
    corrections: Corrections
    labeled: PerCell
    """Each cell's labeled count, uncorrected."""
    total: PerCell | None


def load_experiment(
    adata: ad.AnnData, options: Options, kinetics: Kinetics = Baseline, chased: bool = False
) -> LoadedExperiment:
    """The experiment as the user states it. `chased` is whether the method reads only a chase."""
    if not isinstance(adata, ad.AnnData) or 0 in adata.shape:
        raise InputError(f"Expected an AnnData with cells and genes; got {adata!r}.")
    if adata.is_view and adata.isbacked:
        raise InputError(
            "Expected no view of a backed AnnData. Use .to_memory(), or storm.read(lazy=True)."
        )
    splicing = len(kinetics.rate_names) > 1
    roles = find_roles(adata, splicing, options.layers)
    hours, is_control = read_cell_hours(adata, options, chased)
    sample = read_samples(adata, options.sample)
    columns = np.flatnonzero(build_gene_mask(adata, options.genes))
    validate_options(adata, options, roles)

    experiment, labeled, total = read_counts(adata, roles, splicing, hours)
    depth = labeled if total is None else total
    if experiment.layout.all_reads:
        depth = experiment.stack_blocks(_sum_all_reads, description="Reading")
    sizes = compute_size_factors(adata, experiment, options.size_factor, depth)
    experiment = replace(experiment, size_factor=sizes.values)
    request = LabelingRequest(
        is_control=is_control,
        sample=np.arange(adata.n_obs) if sizes.bulk and options.sample is None else sample,
        is_bulk=sizes.bulk,
        cell_counts=() if total is None else (labeled, total),
        has_relative_sizes=options.size_factor is None,
    )
    totals = CellTotals(labeled, total)
    experiment, corrections = resolve_corrections(
        adata, experiment, options, roles, totals, request
    )
    experiment = experiment.select_genes(columns)
    return LoadedExperiment(experiment, roles, sizes, corrections, labeled, total)


def _sum_all_reads(cells: Cells) -> PerCell:
    return cells.all_reads[0].sum(axis=1)


def read_counts(
    adata: ad.AnnData, roles: Roles, splicing: bool, hours: CellHours
) -> tuple[Experiment, PerCell, PerCell | None]:
    """The uncorrected experiment at size factors of 1, and each cell's labeled and total count."""
    layout = build_layout(adata, roles, splicing)
    matrices = {name: to_row_major(get_layer(adata, name)) for name in layout.layers}
    row_sums = validate_counts(matrices, roles)

    def sum_layers(groups: LayerGroups) -> PerCell:
        return np.sum([row_sums[name] for names in groups for name in names], axis=0)

    labeled = sum_layers(layout.new)
    if not labeled.any():
        names = format_values(Layout(layout.new, ()).layers)
        raise InputError(f"Expected labeled counts in {names}; all are 0.")
    experiment = Experiment(
        layout,
        matrices,
        size_factor=np.ones(adata.n_obs),
        background=np.zeros(adata.n_obs),
        efficiency=np.ones(adata.n_obs),
        **hours._asdict(),
    )
    if layout.estimated_new:
        experiment = calibrate_raw_counts(experiment)
    return experiment, labeled, sum_layers(layout.total) if layout.total else None


def validate_labels(
    adata: ad.AnnData, loaded: LoadedExperiment, options: Options, group: Int[np.ndarray, " cells"]
) -> Experiment:
    """The experiment without its unlabeled cells, if the labels agree with the design."""
    experiment, total = loaded.experiment, loaded.total
    depth = experiment.size_factor if total is None else total
    labeled = loaded.labeled - experiment.background * depth
    labeled /= experiment.efficiency - experiment.background
    if total is not None:
        experiment = _exclude_unlabeled_cells(adata, experiment, labeled, total)

    fraction = labeled / np.where(depth > 0, depth, 1)
    if total is None:  # Then it is no fraction, and only its trend is meaningful.
        fraction *= 0.5 / fraction.max()
    is_fitted = (group >= 0) & (depth > 0) & experiment.labeled
    pulsed, chased = is_fitted & experiment.pulsed, is_fitted & ~experiment.pulsed
    validate_trend(experiment.duration[pulsed], fraction[pulsed], group[pulsed], is_chase=False)
    validate_trend(experiment.chase[chased], fraction[chased], group[chased], is_chase=True)
    is_unit_stated = options.unit or has_unit(adata, options.duration)
    if total is not None and pulsed.any() and not is_unit_stated:
        validate_duration_unit(experiment.duration[pulsed], fraction[pulsed])
    request = loaded.corrections.request
    if total is not None and request.allowed[0] and not request.sample.any():
        _warn_of_batches(adata, experiment, labeled, total, np.where(is_fitted, group, -1))
    return experiment


def _exclude_unlabeled_cells(
    adata: ad.AnnData, experiment: Experiment, labeled: PerCell, total: PerCell
) -> Experiment:
    is_unlabeled = find_unlabeled_cells(experiment, labeled, total)
    if is_unlabeled.any():
        logger.warning(
            f"{is_unlabeled.sum()} of {experiment.pulsed.sum()} labeled cells or samples have "
            f"almost no labeled counts, such as {format_values(adata.obs_names[is_unlabeled], 3)}. "
            "They are left out, with duration 0. They may be unlabeled controls, or have lost "
            "their layer of new counts when files were joined."
        )
    return replace(experiment, duration=np.where(is_unlabeled, 0, experiment.duration))


def _warn_of_batches(
    adata: ad.AnnData,
    experiment: Experiment,
    labeled: PerCell,
    total: PerCell,
    group: Int[np.ndarray, " cells"],
) -> None:
    """Name a column of `obs` whose values differ in efficiency, which `sample=` corrects."""
    columns = {}
    for name, column in load_frame(adata.obs).select_dtypes(exclude="floating").items():
        codes, values = pd.factorize(column.astype(str) if column.dtype == object else column)
        if 1 < len(values) <= _MAX_BATCH_COUNT and codes.min() >= 0:
            columns[name] = codes, values
    codes_by_name = {name: codes for name, (codes, _) in columns.items()}
    if difference := find_efficiency_difference(experiment, labeled, total, group, codes_by_name):
        name, code, ratio = difference
        value = columns[name][1].tolist()[code]
        logger.warning(
            f"In nearly every gene, the cells with obs[{name!r}] == {value!r} "
            f"have {ratio:.2f} times the labeled fraction of the others. If they were labeled or "
            f"sequenced separately, pass sample={name!r}, which gives each its own efficiency."
        )
