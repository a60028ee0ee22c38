"""`tl.predict`."""

import dataclasses
import math

import anndata as ad
import numpy as np
from jaxtyping import Bool, Float

from _storm_common.blocks import pad_axis
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import Matrix, to_dense
from cshmm_jax.em.cells import CellData
from cshmm_jax.em.new_cells import (
    compute_relative_magnitude,
    fit_new_batches,
    place_cells,
)
from cshmm_jax.io.cell_columns import read_covariates, validate_name
from cshmm_jax.io.matrix import get_expression_matrix, read_log_base, summarise_log_expression
from cshmm_jax.model.tree import Trajectory
from cshmm_jax.preprocessing import (
    DEPTH,
    Normalisation,
    estimate_effects_within_groups,
    measure_depth,
    rescale_counts,
    standardize_table,
)
from cshmm_jax.tools import record
from cshmm_jax.tools.record import FitRecord, require_free_key, write_effects, write_fit

_MIN_SHARED_GENES = 0.5  # As a share of the modelled genes.
_SCALE_TOLERANCE = 0.12  # In log units. Single cell types of real courses reach 0.1.


def predict(
    query: ad.AnnData,
    *,
    reference: ad.AnnData,
    batch: str | None = None,
    layer: str | None = None,
    log_base: float | None = None,
    check_scale: bool = True,
    key: str = "cshmm",
    key_added: str | None = None,
) -> None:
    """Place new cells on a fitted tree. They need no sampling time.

    Parameters
    ----------
    query
        The new cells, normalised as the reference was, though to any total. Genes are matched by
        name, and at least half of the modelled ones must be there. So must the fit's covariates.
    reference
        Fitted data. Only its `uns[key]` is read.
    batch
        The query's `obs` column of batches; by default the reference's, or else all cells are one
        batch if the reference had batches. A batch that the reference has under the same column and
        name keeps its effect. That of any other is learnt here.
    layer
        The query's layer to use instead of `X`.
    log_base
        The base of the query's logarithm: by default that in its `uns["log1p"]`, or else the
        reference's. If the values show it, they decide.
    check_scale
        Whether to refuse a query whose values are much larger or smaller than the reference's.
    key, key_added
        The reference's fit, and where the query keeps the result; by default the same name.

    Returns
    -------
    Nothing. The query gains what `fit` writes, so it can be plotted alike, and
    `obs["cshmm_outlier"]`, which marks cells that fit nowhere on the tree.
    """
    fit, key_added = record.read_record(reference, key), key_added or key
    matrix = get_expression_matrix(query, layer)
    require_free_key(query, key_added)
    columns = record.find_gene_columns(fit, query.var_names)
    shared = np.flatnonzero(columns >= 0)
    if len(shared) < _MIN_SHARED_GENES * len(columns):
        raise InputError(
            f"Expected at least half of the {len(columns)} modelled genes in the query; it has "
            f"{len(shared)}. It lacks {format_values(fit.genes[columns < 0], 4)}, and its "
            f"var_names are {format_values(query.var_names, 4)}."
        )
    stated_base = read_log_base(query, log_base, fit.normalisation.base)
    summary = summarise_log_expression(matrix, layer)
    fit = fit.convert_scale(Normalisation.from_matrix(matrix, summary, stated_base))
    matrix = rescale_counts(matrix, fit.config.log_base, fit.count_factor)
    fit, design, is_new = _add_query_batches(query, matrix, fit, batch)

    model, centre = fit.model.select_genes(shared), fit.centre[shared]
    cells = CellData.from_expression(matrix, columns[shared])._replace(covariates=to_dense(design))
    cells = cells.upload_blocks()
    placement = place_cells(model, centre, fit.agreement, cells)
    if check_scale:
        magnitude = compute_relative_magnitude(model, fit.deviation[shared], cells, placement)
        _require_same_scale(magnitude, query.n_obs * len(shared), fit.config.log_base)
    if is_new.any():
        model = fit_new_batches(model, centre, cells, is_new)
        placement = place_cells(model, centre, fit.agreement, cells)

    ranks = fit.calibration.compute_ranks(placement)
    if not np.ptp(fit.calibration.t_quantiles):  # The reference's cells have no order.
        placement = placement.remove_order()
        ranks = np.asarray(placement.t, dtype=float)
    trajectory = Trajectory(fit.parent, np.asarray(placement.path), ranks)
    modelled_effect = np.array(fit.model.effect)
    effect = estimate_effects_within_groups(matrix, design, trajectory.assign_segments())[0]
    effect[:, columns[shared]] = modelled_effect[:, shared] = model.effect
    time = fit.config.time if fit.config.time in query.obs else ""
    fit = dataclasses.replace(
        fit,
        model=dataclasses.replace(fit.model, effect=modelled_effect),
        config=fit.config._replace(layer=layer or "", time=time),
    )
    is_outlier = fit.calibration.find_outliers(placement, shared)
    write_fit(query, key_added, fit, placement, trajectory, outlier=is_outlier)
    write_effects(query, key_added, design, effect)


def _add_query_batches(
    query: ad.AnnData, matrix: Matrix, fit: FitRecord, batch: str | None
) -> tuple[FitRecord, Float[np.ndarray, "cells covariates"], Bool[np.ndarray, " covariates"]]:
    """Add the query's new batches to `fit` with zero effects; also return the design and a mask."""
    config = fit.config
    if batch is None and config.batch in query.obs:
        batch = config.batch
    batch = validate_name(batch, "batch")
    table = read_covariates(query, batch, config.covariates)
    if config.batch and not batch:
        table[f"{config.batch}=(query)"] = 1.0
    if DEPTH in fit.covariates.index:
        table[DEPTH] = depth = measure_depth(matrix)
        if query.n_vars != fit.n_measured:  # Fractions of different sets of genes differ in level.
            table[DEPTH] += fit.covariates.loc[DEPTH, "mean"] - depth.mean()
    scaling = fit.covariates.reindex(fit.covariates.index.union(table.columns, sort=False))
    is_new = scaling["mean"].isna().to_numpy()
    scaling = scaling.fillna({"mean": 0.0, "scale": 1.0})
    effect = pad_axis(np.asarray(fit.model.effect), len(scaling))
    fit = dataclasses.replace(
        fit,
        model=dataclasses.replace(fit.model, effect=effect),
        config=config._replace(batch=batch),
        covariates=scaling,
    )
    return fit, standardize_table(table, scaling), is_new


def _require_same_scale(magnitude: float, n_values: int, log_base: float) -> None:
    tolerance = _SCALE_TOLERANCE + 3 / math.sqrt(n_values)
    if not math.exp(-tolerance) < magnitude < math.exp(tolerance):
        raise InputError(
            f"Expected the query on the reference's scale; its values are {magnitude:.2f} times as "
            f"large, read as logarithms of base {log_base:.3g}. If the base differs, set log_base. "
            "Otherwise normalise the query's counts as the reference's were: to the same total, "
            "over the same genes. If the difference is real, set check_scale=False."
        )
