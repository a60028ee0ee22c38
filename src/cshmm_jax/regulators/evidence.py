"""The evidence for a TF from its targets: gene scores, the signed test, and the paper's tests."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, Real

from _storm_common.compiling import jit_full_precision
from _storm_common.statistics import compute_hypergeometric_tail, compute_q_values
from cshmm_jax.model.basis import (
    ONSETS,
    get_basis,
    get_constant_coefficients,
    get_shape_coefficients,
)
from cshmm_jax.model.emission import GRID
from cshmm_jax.model.genes import GeneScale
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import StateSums
from cshmm_jax.model.tree import Parents
from cshmm_jax.regulators.network import Network

SIGNIFICANCE_LEVEL = 0.05

_ONSET_PENALTY = 6.0  # The log-likelihood that a gene must gain from a delayed onset.
_MIN_CELLS_AFTER_ONSET = 15  # With fewer, a few outlying cells would be taken for a response.
_ABUNDANCE_WINDOW = 101  # Genes.
_MIN_RELATIVE_SD = 0.5  # Within that window, as a fraction of the SD among all genes.
_MAX_GENE_SCORE = 4.0

_PERMUTATION_LEVEL = 0.001
_TILTS = np.sinh(np.linspace(-4, 4, 161)) / 4  # Dense near 0, as TFs with many targets require.
_HISTOGRAM_BIN_COUNT = 200
_UNMEASURED_WEIGHT = 0.5
_MIN_SCORE_RATIO = 0.5  # To the same TF's score on an adjacent path.

_PAPER_DIFFERENCE_RATIO = 0.6  # To `min_change`.


@jit_full_precision
def compute_path_changes(
    model: Model, sums: StateSums, scale: GeneScale
) -> Float[Array, "paths genes"]:
    """Compute each gene's change on each path, in its standard deviations, from two measures.

    The change between the nodes exaggerates whatever orders the cells within one sampling time.
    The difference from the parent's cells includes the change on the parent. This is their
    geometric mean, but at least half of the first, which alone detects a late or reversed response.
    """

    def compute_mean(weight: Float[np.ndarray, " grid"]) -> Float[Array, "paths genes"]:
        return (sums.moments @ (weight @ get_basis()) / (sums.counts @ weight + 1e-6)).T

    fitted = _fit_unconstrained_changes(model, sums, scale)
    from_parent = compute_mean(GRID) - compute_mean(np.ones_like(GRID))[model.parent]
    observed = jnp.where(model.parent[:, None] < 0, fitted, from_parent)
    product = jnp.maximum(fitted * observed, fitted**2 / 4)
    return jnp.sign(fitted) * jnp.sqrt(product / scale.variance)


def _fit_unconstrained_changes(
    model: Model, sums: StateSums, scale: GeneScale
) -> Float[Array, "paths genes"]:
    """Fit the lasso's change for each gene, with a separate onset for each.

    The model's changes assume the onsets of the TFs assigned so far. They would miss a late
    response that no TF explains yet, and confirm the earlier assignments.
    """
    curves = get_shape_coefficients(continuous=True)[::5, ::4]
    onset = ONSETS[::5].repeat(curves.shape[1])
    curves = curves.reshape(len(onset), -1)
    is_too_late = onset > compute_max_onset(sums.sizes)[:, None]
    onset_penalty = jnp.where(is_too_late, jnp.inf, _ONSET_PENALTY * (onset > 0))

    products = sums.compute_moments_about(model.start - scale.centre) @ curves.T
    squares = jnp.einsum("cr,prs,cs->pc", curves, sums.gram, curves) + 1
    variance = model.sigma[:, None, None] ** 2
    threshold = variance * scale.compute_penalty(jnp.zeros_like(model.change)).T[..., None]
    change = (products - products.clip(-threshold, threshold)) / squares
    gain = change**2 * squares / (2 * variance) - onset_penalty
    best_change = jnp.take_along_axis(change, gain.argmax(axis=-1, keepdims=True), axis=-1)
    return best_change[..., 0].T


def compute_max_onset(
    cell_counts: Float[Array | np.ndarray, " paths"],
) -> Float[Array | np.ndarray, " paths"]:
    """Compute the latest onset that leaves `_MIN_CELLS_AFTER_ONSET` cells on each path."""
    return 1 - _MIN_CELLS_AFTER_ONSET / cell_counts.clip(_MIN_CELLS_AFTER_ONSET)


def compute_gene_scores(
    change: Float[np.ndarray, "*contrasts genes"], abundance: Float[np.ndarray, " genes"]
) -> Float[np.ndarray, "*contrasts genes"]:
    """Convert standardised changes to z-scores among the genes of similar abundance.

    In counts, abundant genes show any change more clearly, and a shift in depth moves all genes of
    one abundance together. Scores are clipped, so that no single target determines a TF's result.
    """
    excess = change - compute_abundance_matched_mean(change, abundance)
    variance = compute_abundance_matched_mean(excess**2, abundance)
    scores = excess / np.sqrt(variance + (_MIN_RELATIVE_SD * _compute_row_sd(change)) ** 2)
    return (scores / _compute_row_sd(scores)).clip(-_MAX_GENE_SCORE, _MAX_GENE_SCORE)


def compute_abundance_matched_mean(
    values: Float[np.ndarray, "*rows genes"], abundance: Float[np.ndarray, " genes"]
) -> Float[np.ndarray, "*rows genes"]:
    """Compute, for each gene, the mean over the genes nearest to it in abundance."""
    from scipy.ndimage import uniform_filter1d

    if np.ptp(abundance) < 1e-3:  # Centred data do not show abundance.
        return np.broadcast_to(values.mean(axis=-1, keepdims=True), values.shape)
    order = np.argsort(abundance, kind="stable")
    sorted_means = uniform_filter1d(values[..., order], _ABUNDANCE_WINDOW, output=float)
    return sorted_means[..., np.argsort(order)]


def _compute_row_sd(values: Float[np.ndarray, "*rows genes"]) -> Float[np.ndarray, "*rows 1"]:
    return np.maximum(values.std(axis=-1, keepdims=True), 1e-6)


def rank_by_targets(
    network: Network,
    scores: Float[np.ndarray, "contrasts genes"],
    is_candidate: Bool[np.ndarray, "contrasts tfs"],
) -> pd.DataFrame:
    """Test whether each candidate's targets follow their signs more than random genes would.

    Returns
    -------
    A row per test, by p-value: the indices `contrast` and `tf`, a signed `score`, `p_value` and
    `q_value`.
    """
    from scipy.special import log_ndtr, ndtri_exp

    # Well-studied genes are targets of many TFs. When they respond, so does every large TF, even
    # in a permuted table. Genes are sampled uniformly only if the table rejects that null.
    z_scores = _compute_tf_z_scores(network, scores, gene_weights=network.regulator_counts)
    tf_gene_scores = np.where(network.modelled_index >= 0, scores[:, network.modelled_index], 0)
    testable = network.is_testable
    if _exceeds_permutation_null(z_scores[:, testable], tf_gene_scores[:, testable]):
        z_scores = _compute_tf_z_scores(network, scores, gene_weights=np.ones(scores.shape[1]))
    weight = _compute_prior_weights(network, tf_gene_scores, np.sign(z_scores), is_candidate)

    contrast, tf = np.nonzero(is_candidate)
    z_scores, weight = z_scores[is_candidate], weight[is_candidate]
    log_tail = np.minimum(log_ndtr(-np.abs(z_scores)) - np.log(weight), np.log(0.5))
    p_value = 2 * np.exp(log_tail)
    columns = {
        "contrast": contrast,
        "tf": tf,
        "score": -np.sign(z_scores) * ndtri_exp(log_tail),
        "p_value": p_value,
        "q_value": compute_q_values(p_value),
    }
    return pd.DataFrame(columns).iloc[np.lexsort((tf, log_tail))]


def drop_spillover(tests: pd.DataFrame, parent: Parents) -> pd.DataFrame:
    """Drop a TF from a path if its score is far larger on the parent or on a child.

    Cells near a node are often placed on its wrong side, where they add a weak copy of a response.
    """
    path, tf, score = (tests[name].to_numpy() for name in ("contrast", "tf", "score"))
    score_matrix = np.zeros((len(parent), tf.max() + 1))
    score_matrix[path, tf] = score
    is_child = parent[:, None] == np.arange(len(parent))
    is_adjacent = (is_child | is_child.T)[path]
    adjacent_scores = is_adjacent * score_matrix[:, tf].T * np.sign(score)[:, None]
    return tests[np.abs(score) >= _MIN_SCORE_RATIO * adjacent_scores.max(axis=1)]


def drop_redundant_unmeasured(tests: pd.DataFrame, network: Network) -> pd.DataFrame:
    """Drop an unmeasured TF if another of the same path has all of its targets and more.

    Nothing in the data then shows that it acts, or even that it is present.
    """
    path, tf = tests["path"].to_numpy(), tests["tf"].to_numpy()
    is_target, target_counts = abs(network.signs[tf]), network.target_counts[tf]
    is_subset = (is_target @ is_target.T).toarray() == target_counts[:, None]
    is_covered = is_subset & (target_counts[:, None] < target_counts) & (path[:, None] == path)
    return tests[(network.column[tf] >= 0) | ~is_covered.any(axis=1)]


def combine_p_values(p_values: Float[np.ndarray, "2 tests"]) -> Float[np.ndarray, " tests"]:
    """Combine two p-values by Fisher's method. If one is NaN, return the other."""
    from scipy.special import chdtrc

    statistic = -2 * np.nansum(np.log(p_values.clip(1e-300, 1)), axis=0)
    return chdtrc(2 * np.isfinite(p_values).sum(axis=0), statistic)


def name_evidence(
    by_targets: Bool[np.ndarray, " tests"], by_expression: Bool[np.ndarray, " tests"]
) -> np.ndarray:
    names = np.array(["none", "targets", "expression", "both"], dtype=object)
    return names[by_targets + 2 * by_expression]


def _compute_tf_z_scores(
    network: Network,
    scores: Float[np.ndarray, "contrasts genes"],
    gene_weights: Real[np.ndarray, " genes"],
) -> Float[np.ndarray, "contrasts tfs"]:
    probability = gene_weights / gene_weights.sum()
    activated_counts = (network.signs == 1).sum(axis=1)
    repressed_counts = network.target_counts - activated_counts
    centred = scores - (scores @ probability)[:, None]
    return np.array(
        [
            compute_saddlepoint_z(
                network.signs @ values, activated_counts, repressed_counts, values, probability
            )
            for values in centred
        ]
    )


def compute_saddlepoint_z(
    total: Float[np.ndarray, " sums"],
    added_counts: Int[np.ndarray, " sums"],
    subtracted_counts: Int[np.ndarray, " sums"],
    values: Float[np.ndarray, " genes"],
    probability: Float[np.ndarray, " genes"],
) -> Float[np.ndarray, " sums"]:
    """Convert each total to a z-score among signed sums of draws from `values`, whose mean is 0.

    This is the saddlepoint approximation. Dividing by the standard deviation would overrate TFs
    with few targets, because most genes do not change and a few change much.
    """
    mass, edges = np.histogram(values, _HISTOGRAM_BIN_COUNT, weights=probability)
    levels = edges[1:] - edges[1:] @ mass  # Centred again, or binning errors would accumulate.
    cumulant = np.log(np.exp(np.outer(_TILTS, levels)) @ mass)
    sum_cumulant = np.outer(added_counts, cumulant) + np.outer(subtracted_counts, cumulant[::-1])
    rate = np.outer(total, _TILTS) - sum_cumulant
    saddle, z_score = rate.argmax(axis=1), np.sqrt(2 * rate.max(axis=1).clip(0))

    # Barndorff-Nielsen's correction. It is 0 / 0 at the centre, so only the tails receive it.
    curvature = np.gradient(np.gradient(cumulant, _TILTS), _TILTS)
    variance = added_counts * curvature[saddle] + subtracted_counts * curvature[::-1][saddle]
    wald_score = np.abs(_TILTS[saddle]) * np.sqrt(variance.clip(1e-6))
    in_tail = z_score > 1
    z_score[in_tail] += np.log(wald_score[in_tail] / z_score[in_tail]).clip(0) / z_score[in_tail]
    return np.sign(total) * z_score


def _exceeds_permutation_null(
    z_scores: Float[np.ndarray, "contrasts tfs"], tf_gene_scores: Float[np.ndarray, "contrasts tfs"]
) -> bool:
    """Test whether TFs differ from each other, or agree with their genes, more than by chance.

    In a permuted table, their z-scores are independent and standard normal.
    """
    from scipy.special import chdtrc, ndtr

    contrast_count, tf_count = z_scores.shape
    dispersion_p_value = contrast_count * chdtrc(tf_count, (z_scores**2).sum(axis=1)).min()
    agreement = (z_scores * tf_gene_scores).sum(axis=0)
    agreement_p_value = ndtr(-agreement.sum() / (np.linalg.norm(agreement) + 1e-12))
    return bool(min(dispersion_p_value, agreement_p_value) < _PERMUTATION_LEVEL)


def _compute_prior_weights(
    network: Network,
    tf_gene_scores: Float[np.ndarray, "contrasts tfs"],
    direction: Float[np.ndarray, "contrasts tfs"],
    is_candidate: Bool[np.ndarray, "contrasts tfs"],
) -> Float[np.ndarray, "contrasts tfs"]:
    """Favour a TF that was measured, has many known targets, and changes in their direction.

    The weights average 1 over candidates and directions, so the false discovery rate still holds.
    """
    prior = np.sqrt(network.target_counts) * np.where(network.column >= 0, 1, _UNMEASURED_WEIGHT)
    mean_weight = (prior * np.cosh(tf_gene_scores))[is_candidate].mean()
    return prior * np.exp(tf_gene_scores * direction) / mean_weight


def rank_by_enrichment(
    network: Network,
    is_changed: Bool[np.ndarray, "paths genes"],
    is_candidate: Bool[np.ndarray, "paths tfs"],
    change: Float[np.ndarray, "paths genes"],
) -> pd.DataFrame:
    """Run the paper's hypergeometric test of targets among changed genes, as `rank_by_targets`."""
    is_target = network.regulator_counts > 0
    path, tf = np.nonzero(is_candidate)
    overlap = (is_changed @ abs(network.signs).T)[is_candidate]
    changed_counts = is_changed[:, is_target].sum(axis=1)[path]
    table = pd.DataFrame({"contrast": path, "tf": tf})
    table["score"] = (change @ network.signs.T)[is_candidate]
    table["p_value"] = compute_hypergeometric_tail(
        overlap, is_target.sum(), changed_counts, network.target_counts[tf]
    )
    table["q_value"] = table.groupby("contrast")["p_value"].transform(compute_q_values)
    return table.sort_values(["p_value", "tf"])


def find_changed_genes(
    model: Model, sums: StateSums, min_change: float
) -> Bool[np.ndarray, "paths genes"]:
    """Run the paper's t-test against the parent's cells, with sigma as the pooled deviation."""
    from scipy.special import stdtrit

    parent, sizes = np.asarray(model.parent), np.maximum(sums.sizes, 1)[:, None]
    means = (sums.moments @ get_constant_coefficients()).T / sizes
    difference = np.abs(means - means[parent])
    standard_error = np.asarray(model.sigma) * np.sqrt(1 / sizes + 1 / sizes[parent])
    critical_value = stdtrit(sizes + sizes[parent] - 2, 1 - SIGNIFICANCE_LEVEL / 2)
    threshold = np.maximum(critical_value * standard_error, _PAPER_DIFFERENCE_RATIO * min_change)
    return (parent >= 0)[:, None] & (difference > threshold)


def interaction_p_value(n_possible: int, n_known: int, n_pairs: int, n_interacting: int) -> float:
    """Test a count of interacting pairs, as in Table 1 of the paper.

    Parameters
    ----------
    n_possible, n_known
        The pairs of candidate TFs, and how many of them are known to interact.
    n_pairs, n_interacting
        The pairs of assigned TFs that share a path, and how many of them interact.

    Returns
    -------
    The hypergeometric P(X >= n_interacting). The paper prints P(X > n_interacting).
    """
    return float(compute_hypergeometric_tail(n_interacting, n_possible, n_known, n_pairs))
