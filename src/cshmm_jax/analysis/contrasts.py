"""Test a difference between two conditions, among cells of one stratum, against replicates."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg, sparse

from _storm_common.blocks import sum_blocks
from _storm_common.forests import compute_depths
from _storm_common.matrices import Block, Matrix, get_stored_values, replace_stored_values, to_dense
from _storm_common.statistics import moderate_variances
from cshmm_jax.model.tree import Trajectory, find_leaves

_MIN_SAMPLE_CELLS = 3
_MIN_NONZERO_VALUES = 10
_MIN_MODERATED_COLUMNS = 30


class Samples(NamedTuple):
    """Each cell's condition and replicate. A sample is one replicate in one condition.

    Without replicates, each cell counts as an independent observation.
    """

    treated: Bool[np.ndarray, " cells"]
    replicate: Int[np.ndarray, " cells"] | None


def estimate_contrast(
    values: Matrix,
    samples: Samples,
    stratum: Int[np.ndarray, " cells"],
    included: Bool[np.ndarray, " cells"],
) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, " columns"]]:
    """Estimate the treatment's effect on each column, and its p-value; NaN if it is not estimable.

    Cells are regressed on strata and samples, and then the samples' levels on their condition.
    """
    from scipy.special import stdtr

    has_replicates = samples.replicate is not None
    sample = samples.treated + 2 * (0 if samples.replicate is None else samples.replicate)
    included = included & (np.bincount(sample, included)[sample] >= _MIN_SAMPLE_CELLS)
    sample_codes = np.unique(sample[included])
    sample_count, is_treated = len(sample_codes), sample_codes % 2
    untested = np.full(values.shape[1], np.nan)
    if len(np.unique(is_treated)) < 2:
        return untested, untested
    indicators = [_encode_one_hot(codes, included) for codes in (sample, stratum)]
    design = sparse.hstack(indicators, format="csr")
    gram = (design.T @ design).toarray()

    comparable = _find_comparable_contrasts(gram, sample_codes)
    treatment = comparable @ is_treated
    sample_freedom = round(np.trace(comparable)) - 1
    if treatment @ treatment < 1e-8 or (has_replicates and sample_freedom < 1):
        return untested, untested
    weights = treatment / (treatment @ treatment)

    products, squares, nonzero_counts = sum_blocks(
        _compute_block_sums, values, design, included, description="Comparing"
    )
    inverse, rank = linalg.pinvh(gram, rtol=1e-10, return_rank=True)
    coefficients = inverse @ products
    levels = coefficients[:sample_count]
    freedom = max(included.sum() - rank, 1)
    cell_variance = (squares - (coefficients * products).sum(axis=0)) / freedom
    effect = weights @ levels
    variance = cell_variance.clip(1e-12) * (
        weights @ inverse[:sample_count, :sample_count] @ weights
    )
    is_tested = nonzero_counts >= _MIN_NONZERO_VALUES
    if has_replicates:
        residuals = comparable @ levels - np.outer(treatment, effect)
        sample_variance = (residuals**2).sum(axis=0) / sample_freedom
        inflation = (sample_variance * (weights @ weights)).clip(1e-12) / variance
        freedom = sample_freedom
        if is_tested.sum() >= _MIN_MODERATED_COLUMNS:
            inflation[is_tested], freedom = moderate_variances(inflation[is_tested], freedom)
        variance *= inflation
    p_value = 2 * stdtr(freedom, -np.abs(effect) / np.sqrt(variance))
    return effect, np.where(is_tested, p_value, np.nan)


def compute_progress(
    trajectory: Trajectory, fates: Float[np.ndarray, "cells leaves"]
) -> Float[np.ndarray, " cells"]:
    """Divide each cell's pseudotime by the expected pseudotime at the end of its fate."""
    leaf_ends = compute_depths(trajectory.parent)[find_leaves(trajectory.parent)] + 1
    return trajectory.pseudotime / (fates @ leaf_ends)


def _find_comparable_contrasts(
    gram: Float[np.ndarray, "terms terms"], sample_codes: Int[np.ndarray, " samples"]
) -> Float[np.ndarray, "samples samples"]:
    """Build the projection that removes differences across strata and across pairs of samples."""
    replicate = sample_codes // 2
    inestimable = linalg.null_space(gram, rcond=1e-10)[: len(sample_codes)]
    pairs = replicate[:, None] == np.flatnonzero(np.bincount(replicate) == 2)
    nuisance = linalg.orth(np.hstack([inestimable, pairs]), rcond=1e-8)
    return np.eye(len(sample_codes)) - nuisance @ nuisance.T


def _encode_one_hot(
    codes: Int[np.ndarray, " cells"], included: Bool[np.ndarray, " cells"]
) -> sparse.csr_array:
    levels, column = np.unique(codes[included], return_inverse=True)
    entries = np.ones(len(column)), (np.flatnonzero(included), column)
    return sparse.csr_array(entries, shape=(len(codes), len(levels)))


def _compute_block_sums(
    block: Block, design: sparse.csr_array, included: np.ndarray
) -> list[np.ndarray]:
    """Sum each column's products with the design, its squares and its nonzero indicators."""
    values = block[included].astype(float)
    stored = get_stored_values(values)
    squares = replace_stored_values(values, stored**2).sum(axis=0)
    nonzero_counts = replace_stored_values(values, (stored != 0).astype(float)).sum(axis=0)
    products = to_dense(design[included].T @ values, float)
    return [products, np.ravel(squares), np.ravel(nonzero_counts)]
