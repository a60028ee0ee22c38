"""The TF step of an iteration: select each path's TFs, time them, and apply them to targets."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, UInt64

from _storm_common.blocks import pad_axis, take_rows
from _storm_common.compiling import jit_full_precision
from _storm_common.forests import build_ancestor_matrix, compute_depths
from _storm_common.matrices import Matrix, to_dense
from _storm_common.solver import iterate_to_convergence
from cshmm_jax.config import Config
from cshmm_jax.model.genes import GeneScale, GeneSummary
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import StateSums
from cshmm_jax.model.tree import Parents, Trajectory
from cshmm_jax.regulators.evidence import (
    SIGNIFICANCE_LEVEL,
    combine_p_values,
    compute_gene_scores,
    compute_max_onset,
    compute_path_changes,
    drop_redundant_unmeasured,
    drop_spillover,
    find_changed_genes,
    name_evidence,
    rank_by_enrichment,
    rank_by_targets,
)
from cshmm_jax.regulators.expression import find_expression_changes
from cshmm_jax.regulators.network import Network, compute_min_detection_rate
from cshmm_jax.regulators.onsets import Onset, Response, estimate_onsets

TF_COLUMNS = {
    "path": int,
    "tf": object,
    "onset": float,
    "direction": int,
    "evidence": object,
    "p_value": float,
    "q_value": float,
    "onset_low": float,
    "onset_high": float,
    "pseudotime": float,
    "pseudotime_low": float,
    "pseudotime_high": float,
    "n_targets": int,
    "n_changed": int,
    "measured": bool,
    "same_targets": object,
}
MAX_TFS_PER_PATH = 10  # In each direction, from targets.
_NEAR_MISS_COUNT = 3
_MIN_CHANGED_SCORE = 1.5
_MIN_BASELINE_FRACTION = 0.8  # Of a root's cells from the first time, for it to be the baseline.
_DISCOUNT_RIDGE = 1.0
_MAX_EXPRESSION_CELLS = 1000  # Of each path.
_RESPONSE_KEY = list(Response._fields)


class AssignmentRules(NamedTuple):
    """How TFs are selected.

    Attributes
    ----------
    min_change
        The change, in the data's units, that scales the threshold of the paper's t-test.
    min_detection_rate
        The fraction of a path's cells that must express a measured TF.
    """

    network: Network
    min_change: float
    min_detection_rate: float
    config: Config

    @classmethod
    def from_summary(
        cls, network: Network, summary: GeneSummary, scale: GeneScale, config: Config
    ) -> Self:
        """Adapt the thresholds to the depth of the data. `summary` covers all measured genes."""
        min_change = min(math.log(2, config.log_base), float(scale.floor))
        return cls(network, min_change, compute_min_detection_rate(summary), config)


class TargetEvidence(NamedTuple):
    """The result of the tests of targets, with TFs as indices into the network.

    Attributes
    ----------
    tests
        A row per candidate, with `is_significant`. Those with an `onset` are assigned.
    """

    tests: pd.DataFrame
    is_tested: Bool[np.ndarray, " paths"]
    is_changed: Bool[np.ndarray, "paths genes"]
    expressed: Bool[np.ndarray, "paths tfs"]


class Regulation(NamedTuple):
    """The assigned TFs, the best unassigned ones, and each gene's onset and penalty discount."""

    tfs: pd.DataFrame
    near_misses: pd.DataFrame
    onset: Float[np.ndarray, "paths genes"]
    discount: Float[np.ndarray, "paths genes"]
    target_evidence: TargetEvidence | None = None

    @classmethod
    def create_empty(cls, path_count: int, gene_count: int) -> Self:
        table = _select_columns(pd.DataFrame())
        return cls(table, table.copy(), *np.zeros((2, path_count, gene_count), dtype=np.float32))


def assign_tfs(
    model: Model, sums: StateSums, scale: GeneScale, rules: AssignmentRules
) -> Regulation:
    """Assign TFs to the paths, from a model that was fitted to `sums`."""
    network, parent = rules.network, np.asarray(model.parent)
    changes = np.asarray(compute_path_changes(model, sums, scale))
    scores = compute_gene_scores(changes, np.asarray(scale.centre))
    detected = np.asarray(sums.detected >= rules.min_detection_rate * sums.sizes[:, None])
    expressed = network.mark_expressed(detected)
    is_tested = _select_tested_paths(parent, sums)
    is_candidate = network.select_candidates(expressed) & is_tested[:, None]

    tests, is_changed = _test_candidates(model, sums, scores, is_candidate, rules)
    significant = tests[tests[rules.config.tf_cutoff] <= SIGNIFICANCE_LEVEL]
    tests["is_significant"] = tests.index.isin(significant.index)
    if rules.config.changed_genes == "t-test":
        tfs = significant.groupby("path").head(MAX_TFS_PER_PATH)
    else:  # Many related TFs fall together after a response, and must not displace one that rises.
        tfs = drop_redundant_unmeasured(significant, network)
        tfs = tfs.groupby(["path", "direction"]).head(MAX_TFS_PER_PATH)
    onsets = estimate_onsets(
        _list_responses(tfs), _list_responses(significant), network, scores, model, sums, scale
    )
    tests = tests.join(pd.DataFrame(onsets, tfs.index, Onset._fields, dtype=float))
    tfs = tests.loc[tfs.index].assign(evidence="targets")
    evidence = TargetEvidence(tests, is_tested, is_changed, expressed)
    max_onset = np.asarray(compute_max_onset(sums.sizes))
    onset, discount = _apply_to_targets(tfs, network, is_changed, max_onset)
    return Regulation(*_format_tables(tfs, evidence, network, parent), onset, discount, evidence)


def add_expression_evidence(
    regulation: Regulation,
    rules: AssignmentRules,
    tf_expression: Matrix,
    covariates: Float[np.ndarray, "cells covariates"],
    trajectory: Trajectory,
    sampling_key: UInt64[np.ndarray, " cells"],
) -> Regulation:
    """Add the TFs whose own expression changes, once the tree is final.

    They are reported but do not enter the model, since nothing shows that their targets respond.
    The paper's rules use targets alone.
    """
    evidence, network = regulation.target_evidence, rules.network
    if evidence is None or rules.config.changed_genes == "t-test" or not tf_expression.shape[1]:
        return regulation
    order = pd.Series(np.argsort(sampling_key, kind="stable"))
    cells = order.groupby(trajectory.path[order]).head(_MAX_EXPRESSION_CELLS).to_numpy()
    changes = find_expression_changes(
        to_dense(take_rows(tf_expression, cells)),
        covariates[cells],
        trajectory.select_cells(cells),
        evidence.is_tested,
        network,
    )
    tfs = _merge_evidence(evidence.tests, changes, trajectory.parent)
    tfs, near_misses = _format_tables(tfs, evidence, network, trajectory.parent)
    return regulation._replace(tfs=tfs, near_misses=near_misses)


def _merge_evidence(tests: pd.DataFrame, changes: pd.DataFrame, parent: Parents) -> pd.DataFrame:
    """Join the tests of targets to the changes of expression, whose onsets take precedence.

    Targets lag behind their TF, so a change of expression also supports the paths below it.
    """
    descendant, ancestor = np.nonzero(build_ancestor_matrix(parent))
    inherited = changes.merge(pd.DataFrame({"path": ancestor, "descendant": descendant}))
    depth = compute_depths(parent)
    distance = depth[inherited["descendant"]] - depth[inherited["path"]]
    inherited[list(Onset._fields)] -= distance[:, None]
    inherited["path"] = inherited.pop("descendant")
    inherited = inherited.merge(tests.dropna(subset="onset")[_RESPONSE_KEY])
    changes = pd.concat([changes, inherited]).drop_duplicates(_RESPONSE_KEY)
    merged = changes.merge(tests, "outer", _RESPONSE_KEY, suffixes=("", "_targets"))
    merged = merged.dropna(subset=["onset", "onset_targets"], how="all")

    by_targets, by_expression = merged["is_significant"].eq(True), merged["onset"].notna()
    merged["evidence"] = name_evidence(by_targets.to_numpy(), by_expression.to_numpy())
    p_values = [merged["p_value"], merged["p_value_targets"].where(by_targets)]
    merged["p_value"] = combine_p_values(np.array(p_values))
    merged["q_value"] = np.fmin(merged["q_value"], merged["q_value_targets"])
    for column in Onset._fields:
        merged[column] = merged[column].fillna(merged[f"{column}_targets"])
    return merged


def add_pseudotime_columns(tfs: pd.DataFrame, parent: Parents) -> pd.DataFrame:
    """Add the onsets as measured from the root, where those of different paths are comparable."""
    depth = compute_depths(parent)[tfs["path"]]
    columns = {
        f"pseudotime{suffix}": (depth + tfs[f"onset{suffix}"]).round(3)
        for suffix in ("", "_low", "_high")
    }
    return tfs.assign(**columns)


def estimate_change_probability(
    is_target: Bool[np.ndarray, "genes tfs"], is_changed: Bool[np.ndarray, " genes"]
) -> Float[np.ndarray, " genes"]:
    """Fit a ridge logistic regression of `is_changed` on the TFs; 0 for a gene with none."""
    padded = pad_axis(is_target, 2 * MAX_TFS_PER_PATH, axis=1)
    design = np.column_stack([is_target.any(axis=1), padded]).astype(np.float32)
    return np.asarray(_fit_logistic_regression(design, is_changed.astype(np.float32)))


@jit_full_precision
def _fit_logistic_regression(
    design: Float[Array, "genes terms"], outcome: Float[Array, " genes"]
) -> Float[Array, " genes"]:
    """Run Newton's method. The first term is the intercept, which is 0 for excluded genes."""
    ridge = jnp.diag(jnp.full(design.shape[1], _DISCOUNT_RIDGE, design.dtype).at[0].set(0))

    def update_weights(weights: Float[Array, " terms"]) -> tuple[Array, Array]:
        probability = jax.nn.sigmoid(design @ weights)
        gradient = design.T @ (probability - outcome) + ridge @ weights
        hessian = design.T * (probability * (1 - probability)) @ design + ridge
        step = jnp.linalg.solve(hessian, gradient)
        return weights - step, gradient @ step / design[:, 0].sum()

    start = jnp.zeros(design.shape[1], design.dtype)
    # The objective is convex and the last iterate is always usable as a penalty discount.
    weights = iterate_to_convergence(update_weights, start, tolerance=1e-5, max_iterations=50).state
    return design[:, 0] * jax.nn.sigmoid(design @ weights)


def _select_tested_paths(parent: Parents, sums: StateSums) -> Bool[np.ndarray, " paths"]:
    """Exclude a root that holds the first sampling time, whose variation is no response."""
    is_baseline = sums.stages[:, :1].sum(axis=1) >= _MIN_BASELINE_FRACTION * sums.sizes
    return np.asarray((sums.sizes >= 2) & ~((parent < 0) & is_baseline))


def _test_candidates(
    model: Model,
    sums: StateSums,
    scores: Float[np.ndarray, "paths genes"],
    is_candidate: Bool[np.ndarray, "paths tfs"],
    rules: AssignmentRules,
) -> tuple[pd.DataFrame, Bool[np.ndarray, "paths genes"]]:
    """Run the test that `changed_genes` names. Also mark the genes that count as changed."""
    is_changed = np.abs(scores) > _MIN_CHANGED_SCORE
    if not is_candidate.any():
        dtypes = {"contrast": int, "tf": int, "score": float, "p_value": float, "q_value": float}
        tests = pd.DataFrame(columns=list(dtypes)).astype(dtypes)
    elif rules.config.changed_genes == "t-test":
        is_changed = find_changed_genes(model, sums, rules.min_change)
        change = np.asarray(model.realised_change)
        tests = rank_by_enrichment(rules.network, is_changed, is_candidate, change)
    else:
        tests = rank_by_targets(rules.network, scores, is_candidate)
        tests = drop_spillover(tests, np.asarray(model.parent))
    tests = tests.rename(columns={"contrast": "path"})
    return tests.assign(direction=np.where(tests["score"] < 0, -1, 1)), is_changed


def _apply_to_targets(
    tfs: pd.DataFrame,
    network: Network,
    is_changed: Bool[np.ndarray, "paths genes"],
    max_onset: Float[np.ndarray, " paths"],
) -> Float[np.ndarray, "2 paths genes"]:
    """Give each target the earliest onset of its TFs, and its probability of changing."""
    onset, discount = result = np.zeros((2, *is_changed.shape), dtype=np.float32)
    for path, path_tfs in tfs.groupby("path"):
        is_target = network.signs[path_tfs["tf"].to_numpy()].toarray().T != 0
        is_timed = np.isfinite(path_tfs["onset_low"]) & (path_tfs["onset"] <= max_onset[path])
        tf_onsets = np.where(is_timed, path_tfs["onset"].clip(lower=0), 0)
        earliest = np.where(is_target, tf_onsets, np.inf).min(axis=1)
        onset[path] = np.where(is_target.any(axis=1), earliest, 0)
        discount[path] = estimate_change_probability(is_target, is_changed[path])
    return result


def _list_responses(tests: pd.DataFrame) -> list[Response]:
    return [Response(*row) for row in tests[_RESPONSE_KEY].to_numpy().tolist()]


def _format_tables(
    tfs: pd.DataFrame, evidence: TargetEvidence, network: Network, parent: Parents
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Name the assigned TFs and the near misses, and sort them by path and onset."""
    changed_counts = abs(network.signs) @ evidence.is_changed.T

    def format_table(rows: pd.DataFrame) -> pd.DataFrame:
        path, tf = rows["path"].to_numpy(), rows["tf"].to_numpy()
        descriptions = network.describe_tfs(tf, evidence.expressed[path])
        table = add_pseudotime_columns(rows, parent)
        table = table.assign(n_changed=changed_counts[tf, path], **descriptions)
        return _select_columns(table).sort_values(["path", "onset", "p_value"], ignore_index=True)

    tests = evidence.tests
    is_assigned = tests.set_index(_RESPONSE_KEY).index.isin(tfs.set_index(_RESPONSE_KEY).index)
    near_misses = tests[~is_assigned].groupby("path").head(_NEAR_MISS_COUNT)
    return format_table(tfs), format_table(near_misses.assign(evidence="targets"))


def _select_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.reindex(columns=list(TF_COLUMNS)).astype(TF_COLUMNS)
