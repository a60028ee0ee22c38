"""`tl.fit`."""

import logging
from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Int

from _storm_common.annotations import Genes, build_gene_mask
from _storm_common.errors import InputError, require_choice, require_integer
from _storm_common.targets import parse_edges
from cshmm_jax.config import Config
from cshmm_jax.em.new_cells import ReferenceSummary
from cshmm_jax.fit import fit_dataset
from cshmm_jax.io.cell_columns import CellMask, read_root_mask, validate_name
from cshmm_jax.io.matrix import read_log_base, require_expression
from cshmm_jax.io.tree import Tree, convert_to_trajectory, validate_path_count
from cshmm_jax.model.fates import Fates
from cshmm_jax.model.genes import rank_variable_genes
from cshmm_jax.model.tree import Trajectory
from cshmm_jax.preprocessing import Normalisation, estimate_effects_within_groups
from cshmm_jax.tools.diagnostics import collect_warnings, summarize_fit
from cshmm_jax.tools.inputs import Inputs, assemble_dataset, read_inputs, read_stages
from cshmm_jax.tools.record import FitRecord, require_free_key, write_effects, write_fit

logger = logging.getLogger(__name__)
N_GENES = 5000
_MIN_CELLS = 10


def fit(
    adata: ad.AnnData,
    *,
    time: str | None = "time",
    targets: pd.DataFrame | None = None,
    batch: str | None = None,
    covariates: str | Sequence[str] | None = None,
    correct_depth: bool = True,
    use_rep: str | None = None,
    root: CellMask | None = None,
    terminal: str | None = None,
    init: Tree | None = None,
    hold_labels: bool = False,
    n_genes: int | None = N_GENES,
    genes: Genes = None,
    layer: str | None = None,
    log_base: float | None = None,
    n_clusters: int | Sequence[int] | None = None,
    search: bool = True,
    use_time: bool = True,
    continuous: bool = True,
    penalty: float = 1.0,
    changed_genes: str = "scored",
    tf_cutoff: str = "q_value",
    max_iterations: int = 50,
    key_added: str = "cshmm",
    seed: int = 0,
) -> None:
    """Fit branching trees to a time course or a snapshot, and find the TFs of each path.

    Parameters
    ----------
    adata
        Log-scale expression: dense or sparse, in memory, on disk or in Dask.
    time
        The `obs` column of sampling times: numbers, an ordered categorical, or text such as
        "E14.5" or "24h". The first time is the root. It may be None if `root` or `init` is given.
    targets
        A table with `source`, `target` and optionally `weight`. Without it, no TFs are sought.
    batch
        The `obs` column of batches. Each batch may shift each gene, in all its cells alike.
        Differences that cannot be told from those between sampling times are kept. Without
        times, so are those of a batch that lacks root cells.
    covariates
        `obs` columns of numbers or categories whose effects are removed in the same way, such as
        cell cycle scores.
    correct_depth
        Whether each cell's depth, measured by its number of detected genes, is a covariate.
    use_rep
        The `obsm` entry in which to seek the tree, instead of the principal components.
    root
        A mask of the cells at the start of the trajectory, or the `obs` column that holds one.
    terminal
        The `obs` column that names the cells of known fates, and is missing elsewhere. These fates
        become the leaves, and their cells stay on them.
    init
        A tree to start from, such as `Tree.from_labels` makes.
    hold_labels
        Whether the cells that `init` places must stay on their paths. The tree is then kept.
    n_genes
        How many of the most variable genes to model. None means all that vary.
    genes
        The genes to model, by name or mask. It overrides `n_genes`.
    layer
        The layer to use instead of `X`.
    log_base
        The base of the data's logarithm: by default that in `uns["log1p"]`, or else e.
    n_clusters
        Start from a tree of this many clusters within each sampling time after the first: one
        number, or one for each time. With no times, the cells outside `root` are clustered.
    search
        Whether the data may overrule the tree that `init` or `n_clusters` gives.
    use_time
        Whether a cell's sampling time is evidence about its path. If not, times only guide the
        search for the tree.
    continuous
        Whether curves reach the end node. If not, they have the paper's form and jump at nodes.
    penalty
        A factor on the lasso's penalty. Larger values let fewer genes change.
    changed_genes
        How TFs are tested. "scored" weighs each target's change against genes of like abundance.
        The paper's "t-test" counts the targets that differ from the parent path.
    tf_cutoff
        What must be at most 0.05 for a TF to be assigned: "q_value", or the paper's "p_value".
    max_iterations
        The most iterations of EM.
    key_added
        The name in `uns`, and the prefix of the columns.
    seed
        Picks the 2,048 cells on which the tree is sought, if there are more.

    Returns
    -------
    Nothing. `obs` gains `cshmm_path`, `cshmm_t`, `cshmm_pseudotime`, `cshmm_distance` and
    `cshmm_confidence`. `obsm` gains `cshmm_posterior`, with a column per path, and `cshmm_fates`,
    with one per leaf. `uns["cshmm"]` holds the tree (`parent`), the `verdict` on whether there is
    one, the `warnings`, the TFs (`tfs`), the `objective` at
    each iteration and the parameters. With batches or covariates, expression less their effects is
    `X - obsm["cshmm_covariates"] @ varm["cshmm_effects"].T`.
    """
    require_expression(adata, layer)
    require_free_key(adata, key_added)
    require_choice("changed_genes", changed_genes, ("scored", "t-test"))
    require_choice("tf_cutoff", tf_cutoff, ("q_value", "p_value"))
    require_integer("n_genes", 1 if n_genes is None else n_genes)
    require_integer("max_iterations", max_iterations)
    require_integer("seed", seed, 0)
    require_integer("the number of cells", adata.n_obs, _MIN_CELLS)
    if not 0 <= penalty < np.inf:
        raise InputError(f"Expected penalty to be 0 or more; got {penalty}.")
    if hold_labels and init is None:
        raise InputError("Expected a tree in init=, whose cells hold_labels would hold.")
    if terminal is not None and (init is not None or n_clusters is not None or not search):
        raise InputError(
            "terminal guides the search for a tree, so it cannot be combined with init, "
            "n_clusters or search=False."
        )
    time = validate_name(time, "time")
    if (root is not None or init is not None) and time == "time" and time not in adata.obs:
        time = ""
    config = Config(
        time=time,
        batch=validate_name(batch, "batch"),
        covariates=() if covariates is None else tuple(np.ravel(covariates).tolist()),
        correct_depth=bool(correct_depth),
        terminal=validate_name(terminal, "terminal"),
        use_rep=validate_name(use_rep, "use_rep"),
        layer=layer or "",
        log_base=read_log_base(adata, log_base),
        search=bool(search) and not hold_labels,
        hold_labels=bool(hold_labels),
        continuous=bool(continuous),
        penalty=float(penalty),
        changed_genes=changed_genes,
        tf_cutoff=tf_cutoff,
        max_iterations=int(max_iterations),
        seed=int(seed),
    )
    n_later_stages = int(read_stages(adata, config).max())
    initial = None if init is None else convert_to_trajectory(init, adata.obs_names)
    if root is None and not n_later_stages and (initial is None or len(initial.parent) == 1):
        raise InputError(
            "Expected at least two sampling times in time=, or else the first cells in root= or a "
            "tree of several paths in init=."
        )
    is_root = np.zeros(adata.n_obs, dtype=bool) if root is None else read_root_mask(adata, root)
    config = config._replace(
        # Without times, the cells outside the root are clustered as one time.
        n_clusters=_parse_cluster_counts(n_clusters, max(n_later_stages, 1), init),
        use_time=bool(use_time and n_later_stages),
    )
    edges = None if targets is None else parse_edges(targets)
    allowed = build_gene_mask(adata, genes)

    inputs = read_inputs(adata, config, is_root, None if initial is None else initial.path)
    gene_names = adata.var_names.to_numpy(dtype=str)
    varying = rank_variable_genes(inputs.summary.variance, gene_names, allowed)
    if not len(varying):
        raise InputError("Expected genes that vary; every gene has one value in all cells.")
    columns = np.sort(varying[: n_genes if genes is None else None])
    path_names = list(inputs.terminal.categories) if init is None else init.names
    fit_and_write(adata, key_added, inputs, columns, edges, config, initial, path_names)


def fit_and_write(
    adata: ad.AnnData,
    key: str,
    inputs: Inputs,
    columns: Int[np.ndarray, " genes"],
    edges: pd.DataFrame | None,
    config: Config,
    init: Trajectory | None,
    path_names: Sequence[object] | np.ndarray,
) -> None:
    """Fit validated inputs and store the result. `path_names` name `init` or the known fates."""
    dataset, rules = assemble_dataset(adata, inputs, columns, edges, config)
    result = fit_dataset(dataset, config, rules, init)
    model, trajectory, design = result.state.model, result.trajectory, inputs.covariates.design
    name_index = result.search.name_index
    is_named = len(path_names) and (name_index >= 0).any()
    names = np.array([*map(str, path_names), ""], dtype=object)  # The last is that of index -1.
    fit = FitRecord(
        model=model,
        config=config,
        objective=result.objective,
        tfs=result.state.regulation.tfs,
        near_misses=result.state.regulation.near_misses,
        genes=dataset.genes.astype(object),
        gene_columns=columns,
        n_measured=adata.n_vars,
        deviation=result.deviation,
        centre=np.asarray(dataset.scale.centre),
        calibration=ReferenceSummary.from_fit(result.state, result.placement),
        normalisation=Normalisation.from_matrix(inputs.matrix, inputs.summary, config.log_base),
        covariates=inputs.covariates.scaling,
        fates=Fates.from_placement(
            trajectory, np.asarray(result.placement.bias), model, result.deviation
        ),
        agreement=result.search.agreement,
        tree_test=result.test,
        warnings=collect_warnings(adata, config, inputs, result, has_targets=rules is not None),
        targets=None if rules is None else rules.network.to_edges(),
        path_names=names[name_index] if is_named else None,
    )
    effect = estimate_effects_within_groups(inputs.matrix, design, trajectory.assign_segments())[0]
    effect[:, columns] = model.effect
    extra_columns = {"root": inputs.root} if inputs.root.any() else {}
    write_fit(adata, key, fit, result.placement, trajectory, **extra_columns)
    write_effects(adata, key, design, effect)
    logger.info(summarize_fit(result))
    for warning in fit.warnings:
        logger.warning(warning)


def _parse_cluster_counts(n_clusters: object, n_stages: int, init: Tree | None) -> tuple[int, ...]:
    if n_clusters is None:
        return ()
    if init is not None:
        raise InputError("Expected n_clusters or init, not both: each sets the first tree.")
    values = np.asarray(n_clusters)
    counts = values.ravel().tolist() * (1 if values.ndim else n_stages)
    if len(counts) != n_stages:
        raise InputError(
            f"Expected n_clusters for each of the {n_stages} sampling times after the first; "
            f"got {len(counts)} numbers."
        )
    for count in counts:
        require_integer("n_clusters", count)
    validate_path_count(1 + sum(counts), "n_clusters")
    return tuple(counts)
