"""The summary and the warnings of a fit, as text."""

from collections.abc import Iterator

import anndata as ad
import numpy as np

from _storm_common.errors import format_values
from cshmm_jax.config import Config
from cshmm_jax.fit import TreeFit
from cshmm_jax.model.tree import find_leaves
from cshmm_jax.structure import checks
from cshmm_jax.structure.topology import MAX_STRUCTURE_P_VALUE
from cshmm_jax.tools.inputs import Inputs, read_stages

_MIN_CONFIDENCE = 0.9
_MIN_LEAF_AGREEMENT = 0.7


def summarize_fit(result: TreeFit) -> str:
    """Describe a fit in one line."""
    parent, confidence = result.trajectory.parent, np.asarray(result.placement.confidence)
    return (
        f"Fitted {len(confidence):,} cells. Verdict: {result.test.verdict}; "
        f"roots: {np.sum(parent < 0)}; paths: {len(parent)}; fates: {len(find_leaves(parent))}; "
        f"TFs: {len(result.state.regulation.tfs)}; cells with a confidence over "
        f"{_MIN_CONFIDENCE}: {np.mean(confidence > _MIN_CONFIDENCE):.0%}."
    )


def collect_warnings(
    adata: ad.AnnData, config: Config, inputs: Inputs, result: TreeFit, has_targets: bool
) -> list[str]:
    """List everything about a fit that its user should check."""
    warnings = list(_describe_verdict(result, uses_root=bool(inputs.root.any())))
    if inputs.covariates.n_confounded:
        names = format_values(filter(None, [config.batch, *config.covariates]))
        groups = "sampling times" if config.time else "stages of development"
        advice = " Without times, only batches with similar shares of root cells are compared."
        warnings.append(
            f"Some differences in {names} cannot be told from those between {groups}. They are "
            "kept, as part of the trajectory." + ("" if config.time else advice)
        )
    if not result.search.is_ordered:
        return warnings
    if len(result.objective) == config.max_iterations:
        warnings.append(
            f"EM stopped at max_iterations={config.max_iterations}. See pl.convergence."
        )
    regulation = result.state.regulation
    if has_targets and regulation.tfs.empty:
        rows = regulation.near_misses.sort_values("p_value").itertuples()
        nearest = (f"{row.tf} on path {row.path}, q = {row.q_value:.2g}" for row in rows)
        warnings.append(
            f"No TF passed on any path. The nearest misses: {format_values(nearest, 5)}. The test "
            "gains power from more genes (n_genes), and from a table of targets as large as "
            "CollecTRI."
        )
    for flags, finding in _check_paths(adata, config, result):
        if flags.any():
            subject = "Path" if flags.sum() == 1 else "Each of the paths"
            warnings.append(f"{subject} {', '.join(map(str, np.flatnonzero(flags)))} {finding}")
    return warnings


def _describe_verdict(result: TreeFit, uses_root: bool) -> Iterator[str]:
    test = result.test
    if test.verdict == "cycle":
        yield (
            "The cells form a cycle: two routes from the root diverge and meet again (loop depth "
            f"{test.loop_depth:.1f}). A tree cannot show that, so the ends of those routes are not "
            "fates. If it is the cell cycle, give its scores in covariates=. Otherwise remove the "
            "cells of one short arc, and give those just after it as root=."
        )
    if test.verdict != "none":
        return
    if test.structure_p_value > MAX_STRUCTURE_P_VALUE:
        reason = (
            "apart from depth, the genes do not vary together more than noise does "
            f"(p = {test.structure_p_value:.2g})."
        )
    else:
        source = "the cells in root=" if uses_root else "the sampling times"
        reason = (
            f"expression varies, but not with {source} (p = {test.direction_p_value:.2g}), so it "
            "has no start. If you know the first cells, give them in root=."
        )
    consequence = (
        "The tree follows your labels, and its order may be noise."
        if result.search.is_ordered
        else "All cells are therefore on one path at t = 0.5, with a confidence of 0."
    )
    yield f"The data show no trajectory: {reason} {consequence}"


def _check_paths(
    adata: ad.AnnData, config: Config, result: TreeFit
) -> Iterator[tuple[checks.Flags, str]]:
    """Yield each check's flags and finding. Batches are `config.batch`, or else `obs["batch"]`."""
    tree, stage = result.trajectory, read_stages(adata, config)
    yield (
        result.search.is_unrooted,
        "starts a lineage that is unrelated to the cells in root=, so its direction is unknown. "
        "Add its first cells to root=, or remove its cells.",
    )
    yield (
        checks.find_disputed_leaves(tree.parent, result.search.agreement, _MIN_LEAF_AGREEMENT),
        f"is a doubtful fate: under {_MIN_LEAF_AGREEMENT:.0%} of the rough trees end there. If you "
        "know the fates, give them in terminal=.",
    )
    yield (
        checks.find_reversing_paths(result.state.model),
        "may run backward: its genes mostly undo the changes of the path before it. That is right "
        "for a response that fades. Otherwise read its genes and TFs with care.",
    )
    yield (
        checks.find_paths_before_parent(tree, stage),
        "may run backward: its cells were sampled earlier than those of the path before it.",
    )
    yield (
        checks.find_early_leaves(tree, stage),
        "ends early: its branch has almost no cells at the last sampling time. It may be a fate "
        "that was no longer sampled, or only a transient state.",
    )
    if (column := config.batch or "batch") in adata.obs:
        batch = adata.obs[column].factorize(use_na_sentinel=False)[0]
        advice = "" if config.batch else " If the cause is technical, fit with batch='batch'."
        yield (
            checks.find_single_batch_paths(tree, stage, batch),
            f"holds a single batch of obs[{column!r}], although its sampling times have others."
            + advice,
        )
