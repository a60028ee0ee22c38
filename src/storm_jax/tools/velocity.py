"""`tl.velocity`: validate its options, and prepare the geometry and evidence of a stored fit."""

import copy
import logging

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool
from scipy import sparse

from _storm_common.annotations import Genes, build_gene_mask, get_obs_column, load_frame
from _storm_common.embeddings import get_coordinates
from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.memory import require_memory
from _storm_common.paths import PathLike
from _storm_common.writing import (
    validate_new_store,
)
from storm_jax.data.cell_space import (
    SAMPLE_SIZE,
    Profile,
    compute_principal_coordinates,
    compute_profile,
)
from storm_jax.data.experiment import Experiment
from storm_jax.estimators.core.base import VelocityStrategy
from storm_jax.tools.record import (
    FitRecord,
    get_selected_mask,
    read_effective_experiment,
    read_fit,
    read_rates,
)
from storm_jax.tools.velocity_object import build_velocity_object
from storm_jax.tools.velocity_strategies import (
    GeneSets,
    Geometry,
    PoolingOptions,
    VelocityInputs,
    VelocityResult,
    restore_stated_durations,
    run_velocity_strategy,
)
from storm_jax.velocity import evidence, pooled, strategies
from storm_jax.velocity.field import count_informative_components, place_states

_MAX_DEFAULT_GENE_COUNT = 2000
_MIN_CELL_COUNT = 3
_COMPONENT_COUNT = 30

logger = logging.getLogger(__name__)


def velocity(
    adata: ad.AnnData,
    *,
    method: str = "auto",
    kind: str = "total",
    genes: Genes = None,
    cell_specific: bool = True,
    n_neighbors: int | None = None,
    within_duration: bool = False,
    use_rep: str | None = None,
    neighbors_key: str | None = None,
    key: str = "storm",
    seed: int = 0,
    output: PathLike | None = None,
) -> ad.AnnData:
    """RNA velocity, in detected counts per hour at size factor 1.

    Parameters
    ----------
    adata
        After `fit`. It is not changed.
    method
        "field" fits a smooth function of the cells' position, without lag. "pooled" is the paper's
        formula on neighbours, which comes out too slow. "auto" is "field", unless `kind`,
        `cell_specific`, `n_neighbors`, `within_duration` or `neighbors_key` asks for pooling.
    kind
        "total", or for the splicing model "spliced".
    genes
        Names or a mask. By default the selected genes and those whose decay varies, or the 2,000
        most variable of them.
    cell_specific
        Give each cell its own alpha and beta. If False, all cells share the gene's.
    n_neighbors
        How many cells to pool, the cell itself included. By default a twentieth of the cells,
        between 30 and 150, and those pools are pooled once more.
    within_duration
        Pool only cells of one duration, once. With `n_neighbors=30` this is the paper's smoothing.
    use_rep
        The key in `obsm` that holds the cells' position. By default, 30 principal components of
        log-normalised total counts.
    neighbors_key
        Pool over an existing graph instead: "neighbors" is that of `scanpy.pp.neighbors`.
    key
        The fit to use.
    seed
        For the cells that principal components are learnt from, above 8,000 cells.
    output
        A new file ending in ".h5ad" or ".zarr", for a result that is too large for memory. `X` and
        the layers are written there in blocks, and the returned AnnData leaves them on disk. The
        splicing model and method="pooled" still compute their layers in memory.

    Returns
    -------
    A new AnnData of cells by velocity genes, which scVelo and CellRank accept. `X` holds normalised
    total counts. The layers are `velocity`, which is `alpha` - `gamma` * `Ms` (the smoothed
    expression), and for the splicing model `beta`; scVelo's plots read `Mu`.
    `obs["velocity_q_value"]` is the evidence from the labels that cells in this state move, and
    `obs["velocity_source"]` says what supports the direction: "labels", "harvest times", "order" or
    "none". `var["decay_q_value"]` is the evidence that a gene's decay rate varies between states.
    `uns["velocity_evidence"]` has `direction_source`, `label_agreement` and `ambient_fraction`.
    The object also has `obs`, `var` and `obsm` of `adata`, a neighbour graph, `obsm["X_pca"]`
    unless there is one, and `obsm["velocity_pca"]`.
    """
    record, rates = read_fit(adata, key), read_rates(adata, key)
    kinds = ("total", "spliced") if record.has_splicing else ("total",)
    require_choice("kind, for this model,", kind, kinds)
    pooling = PoolingOptions(kind, cell_specific, n_neighbors, within_duration, neighbors_key)
    method = pooling.resolve_method(method)
    if reason := explain_missing_velocity(adata, key):
        raise InputError(f"Expected a fit that gives velocity, but {reason}.")
    is_candidate = _select_candidate_genes(adata, rates, genes)
    max_gene_count = _MAX_DEFAULT_GENE_COUNT if genes is None else adata.n_vars
    output_path = None if output is None else validate_new_store(output, "output")
    if output_path is None or record.has_splicing or method == "pooled":
        gene_count = min(int(is_candidate.sum()), max_gene_count)
        _require_layer_memory(adata.n_obs, gene_count, record, pooling)

    experiment = read_effective_experiment(adata, key)
    profile = compute_profile(experiment)
    sample = profile.shuffle_cells(experiment.size_factor > 0, seed)[:SAMPLE_SIZE]
    sample_counts = experiment.take_cells(sample)
    landmarks = experiment.select_genes(profile.landmarks)
    geometry = _build_geometry(adata, landmarks, sample_counts, use_rep, neighbors_key)
    states = place_states(geometry.position[experiment.size_factor > 0], geometry.informative_count)

    gene_sets = _choose_gene_sets(profile, rates, is_candidate, max_gene_count)
    tested, reference_count = gene_sets.list_tested()
    sample_cells = strategies.read_sample(experiment, sample_counts.select_genes(tested))
    del sample_counts
    tests = evidence.compute_evidence(
        restore_stated_durations(sample_cells, adata, key, sample),
        rates["gamma"].to_numpy(float)[tested],
        len(profile.landmarks),
        reference_count,
    )
    decay_q_value = np.full(adata.n_vars, np.nan)
    decay_q_value[tested] = tests.decay_q_value
    if genes is None:  # Varying decay widens the interval of gamma, so the fit may not select it.
        is_usable = rates["status"].isin(["ok", "no_past"]).to_numpy()
        is_candidate = is_usable & (decay_q_value < evidence.SIGNIFICANCE_LEVEL)
        is_candidate[gene_sets.requested] = True

    inputs = VelocityInputs(
        adata=adata,
        key=key,
        record=record,
        rates=rates,
        experiment=experiment,
        pooling=pooling,
        geometry=geometry,
        states=states,
        sample=sample,
        sample_cells=sample_cells,
        gene_sets=gene_sets,
        genes=np.sort(profile.select_variable_genes(is_candidate, max_gene_count)),
        motion_q_value=evidence.compute_motion_q_values(
            tests.motion_statistic, states, geometry.position, sample
        ),
        decay_q_value=decay_q_value,
        ambient_fraction=tests.ambient_fraction,
    )
    result = run_velocity_strategy(inputs, method)
    messages = _list_velocity_warnings(inputs, method, result, tests.converged)
    for message in messages:
        logger.warning(message)
    return build_velocity_object(inputs, method, result, messages, output_path)


def explain_missing_velocity(adata: ad.AnnData, key: str) -> str | None:
    """Return the reason why the fit under `key` gives no velocity, or None if it gives one."""
    record = read_fit(adata, key)
    if record.estimator.velocity_strategy is None:
        return "a chase does not measure transcription"
    if record.is_bulk:
        return "bulk samples have no cells to follow"
    if not record.has_totals:
        return "the fit had no total counts, only new ones"
    labeled_count = np.count_nonzero(get_obs_column(adata, f"{key}_duration", "duration"))
    if labeled_count < _MIN_CELL_COUNT:
        return f"there are {labeled_count} labeled cells, and {_MIN_CELL_COUNT} are required"
    return None


def _select_candidate_genes(
    adata: ad.AnnData, rates: pd.DataFrame, genes: Genes
) -> Bool[np.ndarray, " genes"]:
    if genes is None:
        mask = get_selected_mask(rates)
        if not mask.any():  # Where no gene has a past, the widened intervals leave none selected.
            mask = rates["status"].to_numpy() == "no_past"
        if not mask.any():
            raise InputError(
                "Expected selected genes; the fit found none with a well-determined gamma. "
                "Specify genes=."
            )
        return mask
    mask = build_gene_mask(adata, genes)
    if len(unfitted := adata.var_names[mask & rates["gamma"].isna().to_numpy()]):
        raise InputError(
            f"Expected genes that have rates; {len(unfitted)} were not fitted or have no counts: "
            f"{format_values(unfitted)}. Remove them from genes=."
        )
    return mask


def _choose_gene_sets(
    profile: Profile,
    rates: pd.DataFrame,
    is_candidate: Bool[np.ndarray, " genes"],
    max_gene_count: int,
) -> GeneSets:
    requested = profile.select_variable_genes(is_candidate, max_gene_count)
    selected = profile.select_variable_genes(get_selected_mask(rates), _MAX_DEFAULT_GENE_COUNT)
    return GeneSets(profile.landmarks, selected if len(selected) else requested, requested)


def _require_layer_memory(
    cell_count: int, gene_count: int, record: FitRecord, pooling: PoolingOptions
) -> None:
    layer_count = 12 if record.has_splicing else 7
    require_memory(
        cell_count * (4 * layer_count * gene_count + 24 * pooling.get_pool_size(cell_count)),
        f"Velocity for {cell_count} cells by {gene_count} genes",
        "Select fewer with genes=, or stream the default velocity to a file with output=.",
    )


def _list_velocity_warnings(
    inputs: VelocityInputs, method: str, result: VelocityResult, converged: bool
) -> list[str]:
    record, messages = inputs.record, []
    moving_fraction = np.mean(inputs.motion_q_value < evidence.SIGNIFICANCE_LEVEL)
    if result.direction_source != "labels":
        messages.append(
            f"The direction of velocity comes from the {result.direction_source}. The labels alone "
            f"show motion in {moving_fraction:.0%} of the cells, and their correlation with that "
            f"direction is {result.label_agreement:.2f}."
        )
    elif not moving_fraction:
        messages.append(
            "The labels show no motion: no cell has obs['velocity_q_value'] below "
            f"{evidence.SIGNIFICANCE_LEVEL}. The arrows may be noise."
        )
    if record.past_missing:
        messages.append(
            "The fit found no past for these cells, so arrows can point backward. If they were "
            "harvested at known times, pass those to the fit as time=."
        )
    if method == "pooled" and record.estimator.velocity_strategy is not VelocityStrategy.FIELD:
        messages.append("With method='pooled', velocity uses the fit's rates but not its course.")
    if not converged:
        messages.append(
            "The test of decay did not converge, so var['decay_q_value'] is approximate."
        )
    return messages


def _build_geometry(
    adata: ad.AnnData,
    landmarks: Experiment,
    sample: Experiment,
    use_rep: str | None,
    neighbors_key: str | None,
) -> Geometry:
    """Use the user's coordinates and graph where specified, and compute the rest."""
    obsm = {
        name: load_frame(values).copy() if isinstance(values, pd.DataFrame) else values.copy()
        for name, values in adata.obsm.items()
        if not name.startswith("velocity_")  # Another tool's arrows would be mistaken for ours.
    }
    position = None if use_rep is None else get_coordinates(adata, use_rep)
    obsp = None if neighbors_key is None else _read_neighbor_graph(adata, neighbors_key)
    if "X_pca" not in obsm or (position is None and obsp is None):
        sample = sample.select_genes(landmarks.columns)
        components = compute_principal_coordinates(landmarks, _COMPONENT_COUNT, sample)
        obsm.setdefault("X_pca", components)
        position = components if position is None else position
    if position is None:
        position = np.asarray(obsm["X_pca"])

    neighbor_count = min(pooled.GRAPH_NEIGHBOR_COUNT, adata.n_obs)
    parameters = {"n_neighbors": neighbor_count, "method": "gauss", "metric": "euclidean"}
    if obsp is None:
        obsp = pooled.build_neighbor_graph(position)
    else:
        parameters |= copy.deepcopy(adata.uns[neighbors_key].get("params", {}))
    graph_settings = {
        "connectivities_key": "connectivities",
        "distances_key": "distances",
        "params": parameters,
    }
    informative_count = count_informative_components(position) if use_rep is None else None
    return Geometry(obsm, obsp, graph_settings, position, informative_count)


def _read_neighbor_graph(adata: ad.AnnData, neighbors_key: str) -> dict[str, sparse.csr_matrix]:
    settings = adata.uns.get(neighbors_key, {})
    keys = {name: settings.get(f"{name}_key", name) for name in ("distances", "connectivities")}
    if neighbors_key not in adata.uns or not set(keys.values()) <= set(adata.obsp):
        raise InputError(
            f"Expected a graph described in uns[{neighbors_key!r}], with "
            f"{format_values(keys.values())} in obsp; obsp has {format_values(adata.obsp)}."
        )
    return {name: sparse.csr_matrix(adata.obsp[key], copy=True) for name, key in keys.items()}
