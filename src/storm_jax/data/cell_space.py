"""Variable genes, principal coordinates and pooled states, in any order of cells and genes."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.matrices import Block, get_stored_values, replace_stored_values, to_dense
from _storm_common.neighbors import find_nearest
from _storm_common.pca import compute_principal_components
from _storm_common.reuse import reuse_last_result
from storm_jax.data.experiment import Cells, Experiment, Layout, PerCell, scale_rows

LANDMARK_COUNT = 2000
SAMPLE_SIZE = 8000
"""The maximum number of cells that principal components and states are computed from."""
STATE_COUNT = 256
STATE_COMPONENT_COUNT = 10
"""The number of principal components in which the cells of a state are neighbours."""


class Profile(NamedTuple):
    """Statistics of cells and genes that do not depend on their order."""

    fingerprint: Float[np.ndarray, "cells 2"]
    """The summed square roots of a cell's new and total counts, exact in any order of genes."""
    dispersion: Float[np.ndarray, " genes"]
    """The variance of total counts, relative to Poisson noise."""

    @property
    def landmarks(self) -> Int[np.ndarray, " landmarks"]:
        """The indices of the most variable genes."""
        return self.select_variable_genes(self.dispersion > 0, LANDMARK_COUNT)

    def select_variable_genes(
        self, mask: Bool[np.ndarray, " genes"], max_count: int
    ) -> Int[np.ndarray, " selected"]:
        order = np.argsort(-self.dispersion, kind="stable")
        return order[mask[order]][:max_count]

    def shuffle_cells(
        self, mask: Bool[np.ndarray, " cells"], seed: int | None
    ) -> Int[np.ndarray, " selected"]:
        """The indices in `mask`, in a random order that is independent of the input's order."""
        cells = np.flatnonzero(mask)
        cells = cells[np.lexsort(self.fingerprint[cells].T)]
        return np.random.default_rng(None if seed is None else int(seed) % 2**64).permutation(cells)


def compute_profile(experiment: Experiment) -> Profile:
    """One pass over all genes, so that no result depends on which of them are fitted."""
    layout = experiment.layout.merge_channels()
    layout = Layout(layout.new, layout.total)
    matrices = {name: experiment.matrices[name] for name in layout.layers}
    fingerprint, dispersion = _profile_raw_counts(layout, matrices, experiment.size_factor)
    return Profile(fingerprint + experiment.duration[:, None], dispersion)


@reuse_last_result
def _profile_raw_counts(layout: Layout, matrices: dict, size_factor: PerCell) -> Profile:
    """Raw counts do not depend on the model of the label, so later steps can reuse the fit's."""
    zeros = np.zeros_like(size_factor)
    experiment = Experiment(layout, matrices, zeros, size_factor, zeros, zeros + 1, zeros, zeros)
    fingerprints, moments = [], np.zeros((3, experiment.n_genes))
    blocks = experiment.map_blocks(_profile_block, description="Finding variable genes")
    for fingerprint, block_moments in blocks:
        fingerprints.append(fingerprint)
        moments += block_moments
    counts, counts_by_size, squares = moments
    mean = counts / size_factor.sum()
    squared_residuals = squares - 2 * mean * counts_by_size + mean**2 * (size_factor @ size_factor)
    # Rounding to float32 removes the effect of the order of summation.
    dispersion = (squared_residuals / np.maximum(counts, 1e-30)).astype(np.float32)
    return Profile(np.concatenate(fingerprints), dispersion.clip(1e-6) * (counts > 0))


def _profile_block(
    cells: Cells,
) -> tuple[Float[np.ndarray, "cells 2"], Float[np.ndarray, "3 genes"]]:
    (new,), (total,) = cells.raw_new, cells.raw_total
    cell_count, gene_count = total.shape
    root_sums = [_take_square_roots(counts) @ np.ones(gene_count) for counts in (new, total)]
    squares = replace_stored_values(total, np.square(get_stored_values(total)))
    ones = np.ones(cell_count)
    moments = [total.T @ ones, total.T @ cells.size_factor, squares.T @ ones]
    return np.stack(root_sums, axis=1), np.stack(moments)


def _take_square_roots(counts: Block) -> Block:
    """In float32, so that their sum in float64 has no rounding error."""
    return replace_stored_values(counts, np.sqrt(get_stored_values(counts), dtype=np.float32))


class StatePools(NamedTuple):
    """Reference states, each pooled from the nearest neighbours of one cell."""

    members: Int[np.ndarray, "states pool"]
    """The indices of each state's cells, from the nearest."""
    matrix: sparse.csr_array
    """States by cells: converts counts to each state's expression at size factor 1."""


def build_state_pools(
    position: Float[np.ndarray, "cells components"],
    size_factor: PerCell,
    pool_size: int,
    candidates: Int[np.ndarray, " candidates"] | None = None,
) -> StatePools:
    """Pool `candidates`, by default all cells, around the first `STATE_COUNT` of them.

    The cells must be in random order.
    """
    candidates = np.arange(len(position)) if candidates is None else candidates
    neighbors, _ = find_nearest(position[candidates], position[candidates[:STATE_COUNT]], pool_size)
    members = candidates[neighbors]
    weights = np.repeat(1 / size_factor[members].sum(axis=1), members.shape[1])
    row_starts = np.arange(len(members) + 1) * members.shape[1]
    shape = (len(members), len(size_factor))
    return StatePools(members, sparse.csr_array((weights, members.flatten(), row_starts), shape))


def normalise_totals(cells: Cells, typical_size: float = 1.0) -> Block:
    """Total counts, scaled to the size factor `typical_size`."""
    size_factor = np.where(cells.size_factor > 0, cells.size_factor, np.inf)
    return scale_rows(sum(cells.total[1:], cells.total[0]), typical_size / size_factor)


def compute_principal_coordinates(
    experiment: Experiment, n_components: int, sample: Experiment | None = None
) -> Float[np.ndarray, "cells components"]:
    """Principal components of log-normalised totals. The axes are those of `sample`, if given."""
    size_factor = experiment.size_factor
    normalise = partial(_log_normalise, typical_size=np.median(size_factor[size_factor > 0]))
    description = "Principal components"
    values = to_dense((sample or experiment).stack_blocks(normalise, description=description))
    components = compute_principal_components(values, n_components)
    if sample is None:
        return components.project(values)
    axes, offset = components.axes.astype(float), components.mean @ components.axes
    project = partial(_project_block, normalise=normalise, axes=axes, offset=offset)
    return experiment.stack_blocks(project, description=description)


def _log_normalise(cells: Cells, typical_size: float) -> Block:
    block = normalise_totals(cells, typical_size)
    logs = np.log1p(get_stored_values(block), dtype=np.float32)
    return replace_stored_values(block, logs)


def _project_block(
    cells: Cells, normalise: partial, axes: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    # A float32 product would be rounded differently according to the cell's row in its block.
    return (normalise(cells) @ axes - offset).astype(np.float32)
