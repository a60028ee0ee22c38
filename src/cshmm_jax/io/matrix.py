"""Find the matrix of log expression in an AnnData, and check that it is one."""

import math

import anndata as ad
import numpy as np
from jaxtyping import Float

from _storm_common.errors import InputError, format_values
from _storm_common.log_scale import detect_scale
from _storm_common.matrices import Matrix, to_row_major
from cshmm_jax.model.genes import MAX_LOG_EXPRESSION, GeneSummary
from cshmm_jax.preprocessing import take_spaced_rows

_SAMPLED_CELL_COUNT = 200
_MIN_GENE_COUNT = 200  # The total of a smaller panel reflects a cell's state, not its depth.
_MAX_LOG_TOTAL_SD = 0.25  # Below this, cells count as normalised, as SCTransform's counts are.


def get_expression_matrix(adata: ad.AnnData, layer: str | None) -> Matrix:
    """Get the matrix in row-major form, which copies one that is stored by columns."""
    require_expression(adata, layer)
    return to_row_major(adata.X if layer is None else adata.layers[layer])


def require_expression(adata: ad.AnnData, layer: str | None) -> None:
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"Expected an AnnData; got a {type(adata).__name__}. See cshmm_jax.read.")
    if 0 in adata.shape:
        raise InputError(f"Expected cells and genes; the data's shape is {adata.shape}.")
    if adata.is_view and adata.isbacked:
        raise InputError("Expected no view of a backed AnnData. Run: adata = adata.to_memory()")
    layers = [name for name in adata.layers if name is not None]
    if (adata.X is None) if layer is None else (layer not in layers):
        raise InputError(
            f"Expected expression in {format_matrix_name(layer)}, which is missing. Choose it with "
            f"layer=; the layers are {format_values(layers)}."
        )


def summarise_log_expression(matrix: Matrix, layer: str | None) -> GeneSummary:
    """Summarise the genes, and refuse values that cannot be on a log scale."""
    summary = GeneSummary.from_matrix(matrix)
    if nonfinite_count := np.count_nonzero(~np.isfinite(summary.squares)):
        raise InputError(
            f"Expected finite values in {format_matrix_name(layer)}; {nonfinite_count} genes have "
            "NaN or infinite ones. Drop those genes or fill the values in."
        )
    require_log_scale(matrix, summary, layer)
    return summary


def read_log_base(adata: ad.AnnData, log_base: float | None, otherwise: float = math.e) -> float:
    """Use `log_base`, or else the base that scanpy's log1p recorded, or else `otherwise`."""
    if log_base is None and "log1p" in adata.uns:
        log_base = adata.uns["log1p"].get("base") or math.e
    if log_base is not None and not 1 < log_base < math.inf:
        raise InputError(f"Expected log_base to be above 1; got {log_base}.")
    return float(otherwise if log_base is None else log_base)


def format_matrix_name(layer: str | None) -> str:
    return "X" if layer is None else f"layers[{layer!r}]"


def require_log_scale(matrix: Matrix, summary: GeneSummary, layer: str | None) -> None:
    """Refuse values that are not the logarithm of normalised expression, centred or not."""
    name = format_matrix_name(layer)
    options = "" if layer is None else f", layer={layer!r}"
    normalise = f"sc.pp.normalize_total(adata{options}); sc.pp.log1p(adata{options})"

    def build_error(content: str, advice: str) -> InputError:
        return InputError(f"Expected log-scale expression in {name}; it holds {content}. {advice}")

    if summary.negative:
        # By Chebyshev's inequality, z-scores cannot be this large so often.
        often_large = summary.large > np.prod(matrix.shape) / MAX_LOG_EXPRESSION**2
        if often_large or summary.variance.max() > (MAX_LOG_EXPRESSION / 2) ** 2:
            advice = "Start from the counts, normalise them, and take the logarithm."
            raise build_error("centred values that vary too much to be logarithms", advice)
        return
    if summary.large or (summary.nonzero and not summary.fractional):
        content = f"values above {MAX_LOG_EXPRESSION:g}" if summary.fractional else "raw counts"
        raise build_error(content, f"First run: {normalise}")
    if matrix.shape[1] < _MIN_GENE_COUNT:
        return

    rows = take_spaced_rows(matrix, _SAMPLED_CELL_COUNT)
    scale = detect_scale(rows)
    base = scale.base or math.e
    if scale.kind == "log_counts" and _compute_log_total_sd(rows, base) > _MAX_LOG_TOTAL_SD:
        factor = "" if base == math.e else f" * np.log({base:g})"
        invert = f"import numpy as np; adata.{name} = np.expm1(adata.{name}{factor})"
        raise build_error(
            "the logarithm of counts that were not normalised, so depth would order cells",
            f"First run: {invert}; adata.uns.pop('log1p', None); {normalise}",
        )
    if scale.kind == "scaled_counts":
        raise build_error("normalised counts with no logarithm", f"First run: {normalise}")
    if scale.kind == "double_log":
        invert = f"import numpy as np; adata.{name} = np.expm1(adata.{name})"
        raise build_error("values whose logarithm was taken twice", f"First run: {invert}")


def _compute_log_total_sd(log_counts: Float[np.ndarray, "cells genes"], base: float) -> float:
    totals = np.expm1(log_counts * math.log(base)).sum(axis=1)
    return float(np.log(totals[totals > 0]).std())
