"""One pass that checks that the layers hold counts, and sums them for each cell."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from _storm_common.blocks import stack_blocks
from _storm_common.errors import InputError, format_values
from _storm_common.log_scale import detect_scale, find_count_steps, has_log_dispersion
from _storm_common.matrices import (
    Block,
    Matrix,
    apply_elementwise,
    get_stored_values,
    read_rows,
    to_dense,
)
from _storm_common.reuse import reuse_last_result
from storm_jax.data.experiment import PerCell
from storm_jax.io.layouts import NEW_AND_OLD_ROLES, Roles

_SAMPLED_ROW_COUNT = 32
_RELATIVE_TOLERANCE = 1e-4


class _LayerSummary(NamedTuple):
    row_sums: Float[np.ndarray, " cells"]
    value_range: Float[np.ndarray, "blocks 2"]
    scale: np.ndarray
    """The `Scale.kind` of the rows sampled from each block."""
    has_log_dispersion: Bool[np.ndarray, " blocks"]
    count_steps: Float[np.ndarray, " sampled_rows"]


@reuse_last_result
def validate_counts(matrices: Mapping[str, Matrix], roles: Roles) -> dict[str, PerCell]:
    """Require raw counts, and return each layer's sum for each cell."""
    for name, matrix in matrices.items():
        if np.dtype(matrix.dtype).kind not in "iuf":
            raise InputError(f"Expected counts in layer {name!r}; its type is {matrix.dtype}.")
    summarize = partial(_summarize_layers, list(matrices), roles)
    summaries, excess = stack_blocks(summarize, *matrices.values(), description="Checking counts")
    for name, summary in summaries.items():
        # Estimated new counts are a smooth fraction of the total, so their dispersion can be low.
        check_dispersion = name in map(roles.get, ("total", "old", "su"))
        _require_counts(name, summary, check_dispersion)
    row_sums = {name: summary.row_sums for name, summary in summaries.items()}
    if excess.any():
        new, total = roles["new"], roles["total"]
        is_swapped = row_sums[new].sum() > row_sums[total].sum()
        advice = "The two layers look swapped." if is_swapped else "Both must be raw counts."
        raise InputError(
            f"Expected new counts (layer {new!r}) to be at most the total (layer {total!r}); "
            f"they are above it in {excess.sum()} entries. {advice}"
        )
    for pair in (("new", "total"), *NEW_AND_OLD_ROLES):
        if set(pair) <= roles.keys():
            _require_common_scale({roles[role]: summaries[roles[role]] for role in pair})
    return row_sums


def _require_common_scale(pair: Mapping[str, _LayerSummary]) -> None:
    """Layers that were normalised separately have lost the labeled fraction."""
    new_steps, other_steps = (summary.count_steps for summary in pair.values())
    is_scaled = np.isfinite(new_steps * other_steps) & (abs(other_steps - 1) > _RELATIVE_TOLERANCE)
    if is_scaled.mean() <= 0.3:
        return
    ratio = new_steps[is_scaled] / other_steps[is_scaled]
    if np.mean(abs(ratio / np.median(ratio) - 1) > 0.01) > 0.5:
        raise InputError(
            f"Expected raw counts in the layers {format_values(pair)}; each was normalised "
            "separately, which loses the labeled fraction. Use the counts from before normalising."
        )


def _require_counts(name: str, summary: _LayerSummary, check_dispersion: bool) -> None:
    expected = f"Expected raw counts in layer {name!r}"
    if not np.isfinite(summary.value_range).all():
        raise InputError(f"{expected}; it has NaN or infinite values. Drop those genes or cells.")
    if (minimum := summary.value_range.min()) < 0:
        raise InputError(f"{expected}; it has negative values, down to {minimum:g}.")
    is_fractional = summary.scale != "counts"
    is_log = is_fractional & ~np.isin(summary.scale, ["scaled_counts", "unknown"])
    has_low_dispersion = check_dispersion and summary.has_log_dispersion.mean() > 0.5
    if 2 * is_log.sum() > is_fractional.sum() or has_low_dispersion:
        raise InputError(f"{expected}; it is log-transformed. Use the counts from before log1p.")
    sums = summary.row_sums[summary.row_sums > 0]
    if is_fractional.any() and len(sums) > 2 and np.ptp(sums) < _RELATIVE_TOLERANCE * sums.mean():
        raise InputError(f"{expected}; it is normalised, to {sums.mean():.4g} in every cell.")


def _summarize_layers(
    names: list[str], roles: Roles, *blocks: Block
) -> tuple[dict[str, _LayerSummary], np.ndarray]:
    """Summarise one block of each layer, and count the entries where new exceeds total."""
    layers = dict(zip(names, blocks, strict=True))
    excess = _count_excess(layers[roles["new"]], layers[roles["total"]]) if "total" in roles else 0
    return {name: _summarize_block(block) for name, block in layers.items()}, np.array([excess])


def _summarize_block(block: Block) -> _LayerSummary:
    values = get_stored_values(block)
    sample = read_rows(block, slice(0, _SAMPLED_ROW_COUNT))
    scale, has_low_dispersion, steps = "counts", False, np.ones(sample.shape[0])
    with np.errstate(all="ignore"):  # `_require_counts` reports non-finite values.
        if not np.array_equal(get_stored_values(sample), get_stored_values(sample).round()):
            rows = to_dense(sample, float)
            scale, steps = detect_scale(rows).kind, find_count_steps(rows)
            has_low_dispersion = np.isfinite(steps).mean() <= 0.5 and has_log_dispersion(rows)
        return _LayerSummary(
            _sum_rows(block),
            np.array([[values.min(initial=0), values.max(initial=0)]], float),
            np.array([scale]),
            np.array([has_low_dispersion]),
            steps,
        )


def _sum_rows(block: Block) -> PerCell:
    if not sparse.issparse(block):
        return block.sum(axis=1, dtype=float)
    sums, is_nonempty = np.zeros(block.shape[0]), np.diff(block.indptr) > 0
    sums[is_nonempty] = np.add.reduceat(block.data.astype(float), block.indptr[:-1][is_nonempty])
    return sums


def _count_excess(new: Block, total: Block) -> int:
    if not get_stored_values(apply_elementwise(operator.gt, new, total)).any():
        return 0
    return int(apply_elementwise(operator.gt, new, total * (1 + _RELATIVE_TOLERANCE)).sum())
