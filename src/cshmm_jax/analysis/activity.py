"""A TF's activity in single cells, and in one group of cells against another."""

from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.blocks import stack_blocks, sum_blocks
from _storm_common.matrices import Block, Matrix, to_dense
from _storm_common.statistics import compute_q_values
from cshmm_jax.model.genes import GeneSummary
from cshmm_jax.regulators.evidence import (
    SIGNIFICANCE_LEVEL,
    combine_p_values,
    compute_abundance_matched_mean,
    compute_gene_scores,
    name_evidence,
    rank_by_targets,
)
from cshmm_jax.regulators.expression import (
    compute_expression_weights,
    compute_expression_z,
    compute_upper_tail,
)
from cshmm_jax.regulators.network import Network, compute_min_detection_rate


def compute_cell_activity(
    matrix: Matrix,
    columns: Int[np.ndarray, " genes"],
    signs: Float[np.ndarray, "tfs genes"],
    centre: Float[np.ndarray, " genes"],
    deviation: Float[np.ndarray, " genes"],
) -> Float[np.ndarray, "cells tfs"]:
    """Sum each TF's signed, standardised targets, minus genes of similar abundance.

    Without that subtraction, activity would follow a cell's depth. Independent noise has SD 1.
    """
    weights = signs - compute_abundance_matched_mean(signs, centre)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-6) * deviation
    project = partial(_project_block, columns, weights.T.astype(np.float32))
    return stack_blocks(project, matrix, description="Scoring TFs") - weights @ centre


def _project_block(columns: np.ndarray, weights: np.ndarray, block: Block) -> np.ndarray:
    return block[:, columns] @ weights


def find_expressed_tfs(
    matrix: Matrix, membership: Bool[np.ndarray, "cells groups"], network: Network
) -> Bool[np.ndarray, "1 tfs"]:
    """Mark the TFs that are expressed in any of the groups."""
    count = partial(_count_detections, network.column[network.column >= 0])
    summary, detection_counts = sum_blocks(count, matrix, membership, description="Finding TFs")
    min_counts = compute_min_detection_rate(summary) * membership.sum(axis=0)[:, None]
    return network.mark_expressed((detection_counts >= min_counts).any(axis=0, keepdims=True))


def _count_detections(
    columns: np.ndarray, block: Block, membership: np.ndarray
) -> tuple[GeneSummary, Float[np.ndarray, "groups tfs"]]:
    is_detected = to_dense(block[:, columns]) > 0
    return GeneSummary.from_block(block), membership.T.astype(float) @ is_detected


def compare_activity(
    groups: list[GeneSummary],
    columns: Int[np.ndarray, " genes"],
    network: Network,
    expressed: Bool[np.ndarray, "1 tfs"],
) -> pd.DataFrame:
    """Test the TFs on the first group against the second, by their targets and their expression.

    Returns
    -------
    A row per TF that is expressed and has either kind of evidence, with `tf` as an index.
    """
    from scipy.special import ndtr, ndtri

    directions = np.array([[1], [-1]])
    target_scores = _score_targets(groups, columns, network, expressed)
    expression_scores, weights = _score_expression(groups, network)
    tfs = np.flatnonzero(expressed[0] & np.isfinite(np.fmax(target_scores, expression_scores)))
    target_tails = ndtr(-directions * target_scores[tfs])
    expression_tails = compute_upper_tail(directions * expression_scores[tfs]) / weights[tfs]
    tails = np.array([combine_p_values(x) for x in np.stack([target_tails, expression_tails], 1)])
    direction, tail = tails.argmin(axis=0), tails.min(axis=0).clip(1e-300, 0.5)

    def find_significant(one_sided: np.ndarray) -> Bool[np.ndarray, " tested"]:
        is_significant = compute_q_values(2 * one_sided.min(axis=0)) <= SIGNIFICANCE_LEVEL
        return is_significant & (one_sided.argmin(axis=0) == direction)

    table = {
        "tf": tfs,
        "score": -directions[direction, 0] * ndtri(tail),
        "p_value": 2 * tail,
        "q_value": compute_q_values(2 * tail),
        "evidence": name_evidence(
            find_significant(target_tails), find_significant(expression_tails)
        ),
    }
    return pd.DataFrame(table)


def _score_targets(
    groups: list[GeneSummary],
    columns: Int[np.ndarray, " genes"],
    network: Network,
    expressed: Bool[np.ndarray, "1 tfs"],
) -> Float[np.ndarray, " tfs"]:
    """Test the difference of the means as a path's change is tested; NaN for other TFs."""
    first, second = groups
    tf_scores, is_candidate = (
        np.full(len(network.tfs), np.nan),
        network.select_candidates(expressed),
    )
    if is_candidate.any():
        difference = (first.mean - second.mean)[columns]
        abundance = (first.mean + second.mean)[columns] / 2
        mixture_sd = np.sqrt((first.variance + second.variance)[columns] / 2 + difference**2 / 4)
        scores = compute_gene_scores(difference[None] / mixture_sd.clip(1e-6), abundance)
        tests = rank_by_targets(network, scores, is_candidate)
        tf_scores[tests["tf"]] = tests["score"]
    return tf_scores


def _score_expression(groups: list[GeneSummary], network: Network) -> Float[np.ndarray, "2 tfs"]:
    """Compute the z-score and the prior weight of each TF's gene; NaN for a TF with none."""
    first, second = groups
    result, is_measured = np.full((2, len(network.tfs)), np.nan), network.column >= 0
    if is_measured.any():
        z_scores = compute_expression_z(
            first.mean - second.mean,
            first.variance / first.n_cells + second.variance / second.n_cells,
            (first.variance + second.variance) / 2,
        )
        weights = compute_expression_weights(network)
        result[:, is_measured] = z_scores[network.column[is_measured]], weights
    return np.where(network.is_complex, np.nan, result)
