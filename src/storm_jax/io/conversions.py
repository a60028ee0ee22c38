"""Store conversion counts in an AnnData, and derive the efficiency and background from them.

The layers hold each entry's reads and their thymines, from which a gene's efficiency follows.
`obsm` holds each row's histogram of reads, from which the conversion rates follow. It covers all
genes of the file, so a subset of genes has the same rates. Both survive `anndata.concat`.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from scipy import sparse

from _storm_common.annotations import load_frame
from _storm_common.blocks import pad_axis, round_up_size, sum_blocks, take_rows
from _storm_common.matrices import Block, to_dense
from storm_jax.data import conversion_mixture
from storm_jax.data.conversion_mixture import (
    READ_DISPERSION,
    ReadHistogram,
    ReadTotals,
    SampleFit,
    SampleReads,
)
from storm_jax.data.labeling import MeasuredLabelRates
from storm_jax.data.strata import find_unique_columns
from storm_jax.io.layouts import BULK_KEY, Roles, is_corrected
from storm_jax.io.size_factors import MAX_BULK_SAMPLE_COUNT

HISTOGRAM_KEY = "conversion_histogram"
"""Reads by gene class, thymine count and conversion count."""
TOTALS_KEY = "conversion_totals"
"""Reads, converted reads, thymines and conversions, by gene class and mean thymine count."""
THYMINE_LAYER = "thymines"
SQUARED_THYMINE_LAYER = "thymines_squared"

_CLASS_COUNT = 12
_HISTOGRAM_SHAPE = (_CLASS_COUNT, 512, 32)
_TOTALS_SHAPE = (_CLASS_COUNT, 512, 4)
_LENGTH_BIN_STARTS = np.append(np.arange(8), np.geomspace(8, 460, 32).round()).astype(int)
"""Reads whose thymine counts differ by under 14% are fitted together."""
_MAX_RATE_RATIO = 4
_TYPICAL_NEW_RATE = 0.04
_PRIOR_READ_COUNT = 10
_MAX_SHALLOW_READ_COUNT = 300
_RAW_LAYERS = {"new", "total", "ul", "sl", "uu", "su", "X"}
_MIN_CONVERTED_READS_PER_CONVERSION = 0.3
"""If SLAM-DUNK required two conversions of a read, this ratio cannot exceed 0.298."""

logger = logging.getLogger(__name__)


class Reads(NamedTuple):
    """Each entry stands for `weight` reads with the same values."""

    row: Int[np.ndarray, " entries"]
    gene: Int[np.ndarray, " entries"]
    thymines: Float[np.ndarray, " entries"]
    conversions: Float[np.ndarray, " entries"]
    weight: Float[np.ndarray, " entries"]


class ConversionFit(NamedTuple):
    label_rates: MeasuredLabelRates
    samples: list[SampleFit]
    reads: list[SampleReads]
    cell_sd: float
    """The standard deviation of the log new rate between the cells of a sample."""


def has_conversions(adata: ad.AnnData) -> bool:
    has_rows = HISTOGRAM_KEY in adata.obsm or TOTALS_KEY in adata.obsm
    return has_rows and THYMINE_LAYER in adata.layers and "total" in adata.layers


def has_usable_conversions(adata: ad.AnnData, roles: Roles) -> bool:
    """Whether `roles` names the raw layers that the conversion counts belong to."""
    is_raw = set(roles.values()) <= _RAW_LAYERS and not is_corrected(adata, roles)
    return is_raw and has_conversions(adata)


def group_rows(adata: ad.AnnData, *keys: Shaped[np.ndarray, " cells"]) -> Int[np.ndarray, " cells"]:
    """Number the samples: each bulk row, or the cells of one run that agree in all `keys`."""
    is_dense = isinstance(adata.layers["total"], np.ndarray)  # The readers store cells as sparse.
    if adata.n_obs <= MAX_BULK_SAMPLE_COUNT and (is_dense or adata.uns.get(BULK_KEY, False)):
        return np.arange(adata.n_obs)
    runs, names = pd.factorize(load_frame(adata.obs).get("sample", pd.Series(0, adata.obs_names)))
    runs = runs * (len(names) <= MAX_BULK_SAMPLE_COUNT)
    return find_unique_columns(np.stack([runs, *keys]).astype(float))[1]


def fit_conversions(
    adata: ad.AnnData,
    sample_index: Int[np.ndarray, " cells"],
    is_control: Bool[np.ndarray, " samples"],
) -> ConversionFit:
    """Fit the mixture to each sample."""
    membership = sparse.csr_array((np.ones(adata.n_obs), (np.arange(adata.n_obs), sample_index)))
    has_histogram = HISTOGRAM_KEY in adata.obsm
    rows = _load_rows(adata.obsm[HISTOGRAM_KEY if has_histogram else TOTALS_KEY])
    sample_rows = sparse.csr_array(membership.T @ rows)
    reads = _unpack_histograms(sample_rows) if has_histogram else _unpack_totals(sample_rows)
    fits = conversion_mixture.fit_samples(reads, is_control)
    offsets, cell_variance = np.zeros(adata.n_obs), 0.0
    if has_histogram and adata.n_obs > len(is_control):
        offsets, cell_variance = _estimate_cell_offsets(rows, sample_index, is_control, reads, fits)
    if cell_variance:
        fits = conversion_mixture.fit_samples(reads, is_control, cell_variance)
    if failed_count := sum(not fit.converged for fit in fits):
        logger.warning(f"The conversion rates of {failed_count} samples did not converge.")

    moments = _compute_thymine_moments(adata, membership)
    results = list(map(conversion_mixture.compute_label_rates, fits, *moments))
    efficiency, background = np.stack([rates for rates, _ in results], axis=1)
    jacobians = np.stack([jacobian for _, jacobian in results])
    covariances = np.stack([fit.covariance for fit in fits])
    errors = np.sqrt(np.einsum("sri,sij,srj->rs", jacobians, covariances, jacobians))
    relative_efficiency = None
    if cell_variance:
        relative_efficiency = np.exp(jacobians[sample_index, 0, 0] * offsets)
        cell_reads = rows.sum(axis=1) + 1e-9
        sample_means = (cell_reads * relative_efficiency) @ membership
        sample_means /= cell_reads @ membership
        relative_efficiency /= sample_means[sample_index]
    label_rates = MeasuredLabelRates(
        background, efficiency, errors[0], errors[1], relative_efficiency
    )
    return ConversionFit(label_rates, fits, reads, cell_variance**0.5)


def add_conversion_reads(
    adata: ad.AnnData,
    reads: Reads,
    is_bulk: bool,
    splicing_masks: Mapping[str, Bool[np.ndarray, " entries"]] | None = None,
) -> ad.AnnData:
    """Fill `X`, the layers and `obsm`. The keys of `splicing_masks` are "u" and "s"."""
    entries = _SparseAccumulator(reads.row, reads.gene, adata.shape)

    def add_layer(name: str, weights: np.ndarray) -> None:
        matrix = entries.sum(weights)
        adata.layers[name] = matrix.toarray() if is_bulk else matrix

    is_converted = reads.conversions > 0
    add_layer("total", reads.weight)
    add_layer("new", reads.weight * is_converted)
    add_layer(THYMINE_LAYER, reads.weight * reads.thymines)
    add_layer(SQUARED_THYMINE_LAYER, reads.weight * reads.thymines**2)
    for prefix, mask in (splicing_masks or {}).items():
        add_layer(f"{prefix}l", reads.weight * (mask & is_converted))
        add_layer(f"{prefix}u", reads.weight * (mask & ~is_converted))
    adata.X = adata.layers["total"].copy()
    gene_sums = (
        np.asarray(adata.layers[name].sum(axis=0), float).ravel()
        for name in ("total", "new", THYMINE_LAYER)
    )
    adata.obsm[HISTOGRAM_KEY] = _build_histogram(reads, _classify_genes(*gene_sums), adata.n_obs)
    return adata


def add_conversion_totals(
    adata: ad.AnnData,
    feature_index: Int[np.ndarray, " windows"],
    reads: Float[np.ndarray, "samples windows"],
    converted_reads: Float[np.ndarray, "samples windows"],
    thymines: Float[np.ndarray, "samples windows"],
    conversions: Float[np.ndarray, "samples windows"],
) -> ad.AnnData:
    """Fill `X`, the layers and `obsm` from sums over the reads of each window."""
    indices = (np.arange(len(feature_index)), feature_index)
    membership = sparse.csr_array((np.ones(len(feature_index)), indices))
    for name, values in (("total", reads), ("new", converted_reads), (THYMINE_LAYER, thymines)):
        adata.layers[name] = np.ascontiguousarray(values @ membership)
    adata.X = adata.layers["total"].copy()
    if converted_reads.sum() < _MIN_CONVERTED_READS_PER_CONVERSION * conversions.sum():
        logger.warning(
            "TcReadCount appears to require two or more conversions, so the efficiency is not "
            "estimated from the conversions. For that, run slamdunk count with -c 1."
        )
        return adata
    # Where reads overhang a window, their conversions outside it are not counted.
    is_complete = (conversions >= converted_reads).all(axis=0)
    is_regular = is_complete & ~_find_variant_windows(thymines, conversions)
    samples, windows = np.nonzero((reads > 0) & is_regular)
    window_sums = (values.sum(axis=0) * is_regular for values in (reads, converted_reads, thymines))
    gene_class = _classify_genes(*window_sums)[windows, 0]
    totals = np.stack([reads, converted_reads, thymines, conversions], axis=-1)[samples, windows]
    mean_thymines = np.rint(totals[:, 2] / totals[:, 0]).astype(int)
    bins = np.ravel_multi_index(
        (gene_class[:, None], mean_thymines[:, None], np.arange(4)), _TOTALS_SHAPE, mode="clip"
    )
    shape = (adata.n_obs, int(np.prod(_TOTALS_SHAPE)))
    accumulator = _SparseAccumulator(np.repeat(samples, 4), bins.ravel(), shape)
    adata.obsm[TOTALS_KEY] = accumulator.sum(totals.ravel(), np.float64)
    return adata


def _load_rows(matrix: Block) -> sparse.csr_array:
    return sparse.csr_array(take_rows(matrix, np.arange(matrix.shape[0])))


def _find_variant_windows(
    thymines: Float[np.ndarray, "samples windows"],
    conversions: Float[np.ndarray, "samples windows"],
) -> Bool[np.ndarray, " windows"]:
    """Find windows with far too many conversions in the least labeled sample, as a SNP causes."""
    rates = (conversions.sum(axis=1) + 1) / (thymines.sum(axis=1) + 1)
    sample = rates.argmin()
    limit = _MAX_RATE_RATIO * rates[sample] * thymines[sample]
    return conversions[sample] > limit + 3 * np.sqrt(limit) + 2


def _merge_lengths(values: np.ndarray) -> np.ndarray:
    """Sum the axis of thymine counts, the second last, into bins."""
    return np.add.reduceat(values, _LENGTH_BIN_STARTS, axis=-2)


def _unpack_histograms(rows: sparse.csr_array) -> list[SampleReads]:
    _, thymine_limit, conversion_limit = _HISTOGRAM_SHAPE
    conversion_count = round_up_size((rows.indices % conversion_limit).max(initial=0) + 1, 16)
    samples: list[SampleReads] = []
    for index in range(rows.shape[0]):
        counts = rows[[index]].toarray().reshape(_HISTOGRAM_SHAPE)[..., :conversion_count]
        reads_by_length = counts.sum(axis=(0, 2))[:, None]
        thymines = _merge_lengths(reads_by_length * np.arange(thymine_limit)[:, None])
        mean_thymines = thymines / _merge_lengths(reads_by_length).clip(1)
        samples.append(ReadHistogram(_merge_lengths(counts), mean_thymines[:, 0]))
    return samples


def _unpack_totals(rows: sparse.csr_array) -> list[SampleReads]:
    totals = _merge_lengths(rows.toarray().reshape(-1, *_TOTALS_SHAPE))
    return [ReadTotals(*np.moveaxis(sample_totals, -1, 0)) for sample_totals in totals]


def _estimate_cell_offsets(
    histograms: sparse.csr_array,
    sample_index: Int[np.ndarray, " cells"],
    is_control: Bool[np.ndarray, " samples"],
    reads: list[Any],
    fits: list[SampleFit],
) -> tuple[Float[np.ndarray, " cells"], float]:
    """Estimate each cell's log new rate minus its sample's, and the variance of that."""
    offsets, variances = np.zeros(len(sample_index)), np.full(len(sample_index), np.inf)
    read_counts = histograms.sum(axis=1)
    for sample in np.flatnonzero(~is_control):
        cells = np.flatnonzero((sample_index == sample) & (read_counts > 0))
        if len(cells) < 2:
            continue
        scores, variance = conversion_mixture.compute_cell_scores(reads[sample], fits[sample])
        length_bin = (
            np.searchsorted(_LENGTH_BIN_STARTS, np.arange(_HISTOGRAM_SHAPE[1]), "right") - 1
        )
        score_by_bin = pad_axis(scores[:, length_bin], _HISTOGRAM_SHAPE[2], axis=2)
        offsets[cells] = histograms[cells] @ score_by_bin.ravel() / read_counts[cells]
        variances[cells] = variance / read_counts[cells]
    is_scored = np.isfinite(variances)
    if not is_scored.any():
        return offsets, 0.0
    offsets[is_scored], cell_variance = conversion_mixture.shrink_cell_offsets(
        offsets[is_scored], variances[is_scored]
    )
    return offsets, cell_variance


def _compute_thymine_moments(
    adata: ad.AnnData, membership: sparse.csr_array
) -> tuple[Float[np.ndarray, "samples genes"], ...]:
    """Return the reads, their mean thymine count, and its variance over that mean."""
    names = ["total", THYMINE_LAYER]
    if SQUARED_THYMINE_LAYER in adata.layers:
        names.append(SQUARED_THYMINE_LAYER)
    layers = [adata.layers[name] for name in names]
    sums = sum_blocks(_sum_by_sample, membership, *layers, description="Reading thymines")
    # An entry without reads takes its gene's values, and a gene without reads the overall ones.
    gene_sums = sums.sum(axis=1, keepdims=True)
    gene_sums = np.where(gene_sums[0] > 0, gene_sums, gene_sums.sum(axis=2, keepdims=True))
    reads, thymines, *squares = np.where(sums[0] > 0, sums, gene_sums)
    mean = (thymines / reads.clip(1)).clip(1)
    dispersion = squares[0] / thymines.clip(1) - mean if squares else READ_DISPERSION + 0 * mean
    return sums[0], mean, dispersion


def _sum_by_sample(membership: Block, *layers: Block) -> Float[np.ndarray, "layers samples genes"]:
    return np.stack([to_dense(membership.T @ layer, float) for layer in layers])


def _build_histogram(
    reads: Reads, gene_class: Int[np.ndarray, "genes 2"], row_count: int
) -> sparse.csr_matrix:
    """Count each row's reads by the class of their gene, their thymines and their conversions."""
    _, thymine_limit, conversion_limit = _HISTOGRAM_SHAPE
    is_in_range = (reads.thymines < thymine_limit) & (reads.conversions < conversion_limit)
    is_converted = (reads.conversions > 0).view(np.int8)
    bins = gene_class.astype(np.int32)[reads.gene, is_converted] * thymine_limit
    bins += np.where(is_in_range, reads.thymines, 0).astype(np.int32)
    bins *= conversion_limit
    bins += np.where(is_in_range, reads.conversions, 0).astype(np.int32)
    shape = (row_count, int(np.prod(_HISTOGRAM_SHAPE)))
    return _SparseAccumulator(reads.row, bins, shape).sum(reads.weight * is_in_range)


def _classify_genes(
    reads: Float[np.ndarray, " genes"],
    converted_reads: Float[np.ndarray, " genes"],
    thymines: Float[np.ndarray, " genes"],
) -> Int[np.ndarray, "genes 2"]:
    """Return the class of each gene's unconverted reads, and that of its converted reads.

    Classes hold equally many reads, in order of the approximate new fraction. They separate the two
    conversion rates far better than one pooled histogram does. In a shallow gene, a read's class
    comes from the other reads only, since its own conversions would bias the rates.
    """
    detectable_reads = -reads * np.expm1(-_TYPICAL_NEW_RATE * thymines / reads.clip(1))
    pooled_fraction = converted_reads.sum() / max(detectable_reads.sum(), 1)
    excluded_reads = np.outer(reads < _MAX_SHALLOW_READ_COUNT, [0, 1])
    fractions = converted_reads[:, None] - excluded_reads + _PRIOR_READ_COUNT * pooled_fraction
    fractions /= detectable_reads[:, None] + _PRIOR_READ_COUNT
    levels = np.arange(1, _CLASS_COUNT) / _CLASS_COUNT
    edges = np.quantile(fractions[:, 0], levels, weights=reads + 1e-9, method="inverted_cdf")
    return edges.searchsorted(fractions)


class _SparseAccumulator:
    """Sums weights by (row, column). Hashing the indices once is faster than sorting each time."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        self.shape = shape
        self.entry_index, keys = pd.factorize(rows.astype(np.int64) * shape[1] + columns)
        self.coordinates = np.divmod(keys, shape[1])

    def sum(self, weights: np.ndarray, dtype: type = np.float32) -> sparse.csr_matrix:
        values: np.ndarray = np.bincount(self.entry_index, weights).astype(dtype)
        matrix = sparse.csr_matrix((values, self.coordinates), self.shape)
        matrix.eliminate_zeros()
        return matrix
