"""Functions that read a velocity object: projection, the field, quality and ranking."""

import anndata as ad
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

from _storm_common.annotations import get_obs_column
from _storm_common.embeddings import get_basis_name, get_coordinates
from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.ordering import read_order
from storm_jax.tools.groups import get_gene_labels
from storm_jax.tools.record import find_velocity_key, read_fit
from storm_jax.velocity.evidence import SIGNIFICANCE_LEVEL
from storm_jax.velocity.field import (
    Field,
    States,
    count_informative_components,
    interpolate_field,
    place_states,
)
from storm_jax.velocity.metrics import (
    check_forward_motion,
    compute_group_motion,
    compute_neighbor_correlation,
    summarize_decay,
)
from storm_jax.velocity.projection import project_by_neighbors, project_linearly

_MAX_GROUP_COUNT = 200
_FIELD_KEY = "velocity_field"
_CHECKED_CELL_COUNT = 64


def project(vel: ad.AnnData, *, basis: str = "pca") -> None:
    """Project velocity onto an embedding.

    On "pca" the projection is linear, in the components' units per hour. On any other embedding
    an arrow points to the neighbours that the cell is heading for, and its length has no unit.

    Parameters
    ----------
    vel
        From `velocity`.
    basis
        The embedding `obsm["X_<basis>"]`.

    Returns
    -------
    None. Writes `obsm["velocity_<basis>"]`.
    """
    vel.obsm[f"velocity_{get_basis_name(basis)}"] = compute_arrows(vel, basis, np.arange(vel.n_obs))


def compute_arrows(
    vel: ad.AnnData, basis: str, cell_indices: Int[np.ndarray, " arrows"], per_hour: bool = False
) -> Float[np.ndarray, "arrows dims"]:
    _require_motion_layers(vel)
    embedding = get_coordinates(vel, basis)
    if get_basis_name(basis) == "pca":  # The layers may stay on disk.
        matrices = (vel.X, vel.layers["Ms"], vel.layers["velocity"])
        return project_linearly(*matrices, embedding, cell_indices, _get_typical_size_factor(vel))
    smoothed, velocity = get_motion_layers(vel)
    graph = get_neighbor_graph(vel)
    return project_by_neighbors(graph, smoothed, velocity, embedding, cell_indices, per_hour)


def _get_typical_size_factor(vel: ad.AnnData) -> float:
    """Return the median size factor, which is the scale of counts in the principal components."""
    column = f"{find_velocity_key(vel)}_size_factor"
    if column not in vel.obs:
        return 1.0
    size_factor = vel.obs[column].to_numpy(float)
    return float(np.median(size_factor[size_factor > 0]))


def get_motion_layers(
    vel: ad.AnnData,
) -> tuple[Float[np.ndarray, "cells genes"], Float[np.ndarray, "cells genes"]]:
    """Return smoothed expression and its velocity, in memory."""
    _require_motion_layers(vel)
    return np.asarray(vel.layers["Ms"]), np.asarray(vel.layers["velocity"])


def _require_motion_layers(vel: ad.AnnData) -> None:
    if not {"Ms", "velocity"} <= set(vel.layers):
        raise InputError(
            "Expected the AnnData that storm.tl.velocity returns, with the layers 'Ms' and "
            f"'velocity'; this one has {format_values(filter(None, vel.layers))}. "
            "Run vel = storm.tl.velocity(adata), and pass vel."
        )


def get_neighbor_graph(vel: ad.AnnData) -> sparse.csr_array:
    if "distances" not in vel.obsp:
        raise InputError("Expected a neighbour graph in obsp['distances']; there is none.")
    return sparse.csr_array(vel.obsp["distances"])


def read_cell_order(adata: ad.AnnData, order: str) -> Float[np.ndarray, " cells"]:
    """Read a column of `obs` as numbers that increase along the order, and are not all equal."""
    values = read_order(adata, order, "order")
    if not np.ptp(values):
        raise InputError(f"Expected an order in obs[{order!r}]; all cells have the same value.")
    return values


def velocity_field(vel: ad.AnnData, *, basis: str = "pca") -> Field:
    """Velocity as a smooth function of position, to evaluate anywhere and to differentiate.

    Parameters
    ----------
    vel
        From `velocity`, by any method and after any fit.
    basis
        Positions are coordinates in `obsm["X_<basis>"]`.

    Returns
    -------
    An equinox module. `field(position)` is the position's change per hour, and
    `field.follow(position, hours)` where it leads; with `n_samples=` it also gives the spread of
    outcomes, and marks the cells that leave the sampled states.
    `field.velocity(position)` and
    `field.expression(position)` have a column for each gene of `vel`. Far from all cells, it holds
    the value of the nearest.
    """
    expression, velocity = get_motion_layers(vel)
    position = get_coordinates(vel, basis)
    if (field := _read_field(vel, position)) is not None:
        return field
    n_dims = count_informative_components(position) if get_basis_name(basis) == "pca" else None
    return interpolate_field(place_states(position, n_dims), position, expression, velocity)


def store_field(vel: ad.AnnData, field: Field) -> None:
    """Store the fitted field, with its genes in `varm` so that they follow a subset of `vel`."""
    states = field.states
    vel.uns[_FIELD_KEY] = {
        "centres": states.centres,
        "width": float(states.width),
        "radius": float(states.radius),
        "drift": field.drift,
    }
    vel.varm[f"{_FIELD_KEY}_level"] = field.level.T
    vel.varm[f"{_FIELD_KEY}_change"] = field.change.T


def _read_field(vel: ad.AnnData, position: Float[np.ndarray, "cells dims"]) -> Field | None:
    """Return the stored field, if it gives the layers of `vel` as a function of `position`.

    It does not for other coordinates than those of the fit, or after the layers were edited.
    """
    stored, keys = vel.uns.get(_FIELD_KEY), [f"{_FIELD_KEY}_{name}" for name in ("level", "change")]
    if stored is None or not set(keys) <= set(vel.varm):
        return None
    if stored["centres"].shape[1] != position.shape[1]:
        return None
    states = States(
        *(np.asarray(stored[name], np.float32) for name in ("centres", "width", "radius"))
    )
    level, change = (np.asarray(vel.varm[key], np.float32).T for key in keys)
    rows = slice(None, None, 1 + vel.n_obs // _CHECKED_CELL_COUNT)
    weights = states.compute_host_weights(position[rows])
    smoothed, velocity = (layer[rows] for layer in get_motion_layers(vel))
    is_level_equal = np.allclose((weights @ level).clip(0), smoothed, atol=1e-3 * smoothed.max())
    # The layer differs from the field where it was raised to keep alpha non-negative.
    change_error = np.linalg.norm(weights @ change - velocity)
    if not is_level_equal or change_error > 0.1 * np.linalg.norm(velocity):
        return None
    return jax.device_put(Field(states, stored["drift"], level, change))


def correctness(
    vel: ad.AnnData,
    *,
    order: str,
    period: float | None = None,
    basis: str | None = None,
    hours: float = 1.0,
) -> pd.Series:
    """Whether each cell's velocity leads to a later cell. The mean is the paper's correctness.

    Parameters
    ----------
    vel
        From `velocity`.
    order
        A column of `obs` with a known order: numbers or an ordered categorical. A cell that leads
        to one of the same value is not correct, so a finer order gives a higher score.
    period
        The length of a cyclic order, in its units: 1 for a position from 0 to 1, or the number of
        categories. Later then means ahead by less than half a turn.
    basis
        Look for the nearest cell in this embedding, instead of among the genes.
    hours
        How far to follow the velocity. In an embedding other than "pca" arrows have no unit, and
        the median arrow is taken to span the distance between neighbours in an hour.

    Returns
    -------
    True or False for each cell.
    """
    position, velocity = get_motion_layers(vel)
    order_values = read_cell_order(vel, order)
    if not (hours > 0 and vel.n_obs > 1):
        raise InputError(
            f"Expected hours > 0 and at least 2 cells; got hours={hours} and {vel.n_obs} cells."
        )
    if period is not None and not period >= np.ptp(order_values):
        raise InputError(
            f"Expected period to span the order, {np.ptp(order_values):g}; got {period}."
        )
    if basis is not None:
        position, velocity = get_coordinates(vel, basis), _compute_hourly_arrows(vel, basis)
    correct = check_forward_motion(position, hours * velocity, order_values, period)
    return pd.Series(correct, vel.obs_names, name="correctness")


def _compute_hourly_arrows(vel: ad.AnnData, basis: str) -> Float[np.ndarray, "cells dims"]:
    arrow = compute_arrows(vel, basis, np.arange(vel.n_obs))
    if get_basis_name(basis) == "pca":
        return arrow
    position = get_coordinates(vel, basis)
    cell, neighbor = get_neighbor_graph(vel).nonzero()
    spacing = np.median(np.linalg.norm(position[cell] - position[neighbor], axis=1))
    return arrow * spacing / max(np.median(np.linalg.norm(arrow, axis=1)), 1e-30)


def consistency(vel: ad.AnnData, *, basis: str | None = None) -> pd.Series:
    """The mean correlation of each cell's velocity with those of its neighbours.

    Smoothing alone raises it, so compare only velocities that were smoothed alike.

    Parameters
    ----------
    vel
        From `velocity`. Neighbours are those of `obsp["distances"]`.
    basis
        Compare the arrows on this embedding, by their cosine, instead of the genes' velocities.

    Returns
    -------
    A number from -1 to 1 for each cell, or NaN for a cell with no neighbour.
    """
    velocity = get_motion_layers(vel)[1]
    if basis is not None:
        arrow = compute_arrows(vel, basis, np.arange(vel.n_obs))
        velocity = np.hstack([arrow, -arrow])  # With a mean of 0, the correlation is the cosine.
    return pd.Series(
        compute_neighbor_correlation(get_neighbor_graph(vel), velocity),
        vel.obs_names,
        name="consistency",
    )


def rank_velocity_genes(vel: ad.AnnData, *, groupby: str, reference: str = "zero") -> pd.DataFrame:
    """Rank the genes of each cluster by their velocity there.

    Cells share information about their velocity, so there is no p-value.

    Parameters
    ----------
    vel
        From `velocity`.
    groupby
        The `obs` column of clusters. Cells that have none are left out.
    reference
        "zero" finds the genes that a cluster is turning up. "rest" finds those that rise faster,
        or fall more slowly, than in the other cells, as scVelo does.

    Returns
    -------
    A row per cluster and gene, with rising genes first and falling ones last: `group`, `gene`,
    its symbol `gene_name` if `var` has one, `score`, the cluster's mean `velocity` and
    `expression`, and `rising`, the share of its cells in which the gene rises. The score is the
    velocity, less the reference's, over the square root of the gene's mean expression, so that
    abundant genes do not win by their size alone.
    """
    require_choice("reference", reference, ("zero", "rest"))
    groups = pd.Categorical(get_obs_column(vel, groupby, "groupby")).remove_unused_categories()
    min_count, group_count = 1 + (reference == "rest"), len(groups.categories)
    if not min_count <= group_count <= _MAX_GROUP_COUNT:
        raise InputError(
            f"Expected {min_count} to {_MAX_GROUP_COUNT} clusters in obs[{groupby!r}]; it has "
            f"{group_count}."
        )
    has_group = groups.codes >= 0
    expression, velocity = (layer[has_group] for layer in get_motion_layers(vel))
    motion = compute_group_motion(
        expression, velocity, groups.codes[has_group], reference == "rest"
    )
    group_index, gene_index = np.indices(motion.score.shape).reshape(2, -1)
    table = pd.DataFrame(
        {
            "group": pd.Categorical.from_codes(group_index, groups.categories),
            **get_gene_labels(vel, gene_index),
            **{name: values.ravel() for name, values in motion._asdict().items()},
        }
    )
    return table.sort_values(["group", "score"], ascending=[True, False], ignore_index=True)


def rank_decay_genes(vel: ad.AnnData) -> pd.DataFrame:
    """List the genes whose decay rate varies between cell states, the most significant first.

    Parameters
    ----------
    vel
        From `velocity` with the default method.

    Returns
    -------
    A row per gene with `var["decay_q_value"]` below 0.05: `gene`, its symbol `gene_name` if `var`
    has one, `q_value`, `gamma_low` and `gamma_high` (the 5th and 95th percentile of
    `layers["gamma"]` over the cells), their ratio `gamma_fold_change`, `alpha_fold_change`
    likewise, and `decay_share`. That is how much of the gene's regulation is due to decay: the
    standard deviation of log gamma, over its sum with that of log alpha. It is 1 if transcription
    is constant, and 0.5 if both rates vary equally.
    """
    get_motion_layers(vel)
    key = find_velocity_key(vel)
    options = None if key is None else read_fit(vel, key).velocity
    if options is None or options.method != "field" or "decay_q_value" not in vel.var:
        raise InputError(
            "Expected a velocity object with var['decay_q_value'] and method='field'. Run "
            "vel = storm.tl.velocity(adata) without options for pooling."
        )
    q_value = vel.var["decay_q_value"].to_numpy(float)
    genes = np.flatnonzero(q_value < SIGNIFICANCE_LEVEL)
    alpha, gamma = (np.asarray(vel.layers[name])[:, genes] for name in ("alpha", "gamma"))
    summary = summarize_decay(alpha, gamma)._asdict()
    table = pd.DataFrame({**get_gene_labels(vel, genes), "q_value": q_value[genes], **summary})
    return table.sort_values(
        ["q_value", "gamma_fold_change"], ascending=[True, False], ignore_index=True
    )


def add_dynamo_keys(vel: ad.AnnData) -> None:
    """Add what Dynamo's `cell_velocities` looks for.

    Call that with `ekey="M_t", vkey="velocity_T"` and a `basis` that `vel` has, such as "pca".
    Dynamo's `VectorField` needs only the arrows that `project` writes.

    Parameters
    ----------
    vel
        From `velocity`.

    Returns
    -------
    None. Writes the layers `M_t` and `velocity_T`, `var["use_for_transition"]` and
    `uns["dynamics"]`.
    """
    vel.layers["M_t"], vel.layers["velocity_T"] = (layer.copy() for layer in get_motion_layers(vel))
    vel.var["use_for_transition"] = True
    vel.uns["dynamics"] = {"has_splicing": "beta" in vel.layers, "has_labeling": True}
