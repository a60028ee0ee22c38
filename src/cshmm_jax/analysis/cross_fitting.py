"""Place the cells again without some of the genes, so that those genes can be tested on the tree.

A fit orders the cells by all modelled genes, noise included, so each of them follows the fitted
order more closely than chance allows. The genes are therefore split into folds, and each fold is
tested on positions that come from the principal components of the other folds. The fit only
says where the tree lies among those few components.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.errors import InputError
from _storm_common.matrices import Block, to_dense
from _storm_common.pca import compute_principal_components
from cshmm_jax.model.splines import SplineBasis
from cshmm_jax.model.tree import Trajectory

_FOLD_COUNT = 5
_MAX_PLACEMENT_GENES = 2000
_COMPONENT_COUNT = 20
_MAX_PCA_CELLS = 2048
_T_GRID = np.linspace(0, 1, 26)


class Fold(NamedTuple):
    """Some genes, with cell positions and principal components that do not depend on them.

    `variable_columns` are those of its genes that place the cells of the other folds.
    """

    columns: Int[np.ndarray, " genes"]
    variable_columns: Int[np.ndarray, " variable"]
    trajectory: Trajectory
    components: Float[np.ndarray, "cells components"]


class CellSample(NamedTuple):
    """Cells in memory and in random order, with their fitted positions and their folds.

    `expression` is genes by cells, and still includes the `effects` of the `covariates`.
    """

    expression: Block
    covariates: Float[np.ndarray, "cells covariates"]
    effects: Float[np.ndarray, "genes covariates"]
    log_base: float
    trajectory: Trajectory
    folds: list[Fold]

    def read_corrected(
        self, genes: Int[np.ndarray, " genes"], cell_count: int | None = None
    ) -> Float[np.ndarray, "genes cells"]:
        """Read some genes in the first `cell_count` cells, minus the effects of the covariates."""
        values = to_dense(self.expression[genes][:, :cell_count])
        if self.covariates.shape[1]:
            values -= self.effects[genes] @ self.covariates[:cell_count].T
        return values

    def add_folds(
        self,
        modelled: Int[np.ndarray, " modelled"],
        sigma: Float[np.ndarray, " modelled"],
        hold_paths: bool,
    ) -> Self:
        """Split the genes into folds, and place the cells once for each fold.

        The most variable of the `modelled` genes place the cells, in units of their `sigma`. With
        `hold_paths`, the user supplied each cell's path, and only its t is estimated again.
        """
        if len(modelled) < _FOLD_COUNT:
            raise InputError(
                f"Expected {_FOLD_COUNT} or more of the modelled genes in var_names, to order the "
                f"cells without the tested gene; got {len(modelled)}."
            )
        variance = self.read_corrected(modelled, _MAX_PCA_CELLS).var(axis=1)
        order = np.argsort(-variance, kind="stable")[:_MAX_PLACEMENT_GENES]
        columns = modelled[order]
        expression = (self.read_corrected(columns) / to_dense(sigma[order, None])).T
        # Genes outside `columns` do not determine the positions, so fold 0 is valid for them.
        fold_index = np.zeros(self.expression.shape[0], dtype=int)
        fold_index[columns] = np.arange(len(columns)) % _FOLD_COUNT
        folds = []
        for index in range(_FOLD_COUNT):
            is_left_out = fold_index[columns] == index
            components = _compute_components(expression, ~is_left_out)
            trajectory = _place_cells(components, self.trajectory, hold_paths)
            genes = np.flatnonzero(fold_index == index)
            folds.append(Fold(genes, columns[is_left_out], trajectory, components))
        return self._replace(folds=folds)


def _compute_components(
    expression: Float[np.ndarray, "cells genes"], included: Bool[np.ndarray, " genes"]
) -> Float[np.ndarray, "cells components"]:
    sample = expression[:_MAX_PCA_CELLS, included]
    axes = compute_principal_components(sample, _COMPONENT_COUNT).axes
    padded_axes = np.zeros((len(included), axes.shape[1]), dtype=axes.dtype)
    padded_axes[included] = axes
    components = (expression @ padded_axes).astype(float)
    return components - components.mean(axis=0)


def _place_cells(
    components: Float[np.ndarray, "cells components"], trajectory: Trajectory, hold_paths: bool
) -> Trajectory:
    """Assign the most probable path, and the posterior mean of t on it, under Gaussian noise."""
    from scipy.special import logsumexp, softmax

    paths = np.flatnonzero(trajectory.sizes)
    means = np.zeros((len(paths), len(_T_GRID), components.shape[1]))
    residuals = components.copy()
    for index, path in enumerate(paths):
        on_path = trajectory.path == path
        means[index], fitted = _smooth_components(trajectory.t[on_path], components[on_path])
        residuals[on_path] -= fitted

    # The fitted t has absorbed the noise along the tree, so the smallest variances are too small.
    variance, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    whitening = axes / np.sqrt(np.maximum(variance, np.median(variance)) + 1e-9)
    points, means = components @ whitening, means @ whitening
    log_density = np.tensordot(points, means, (1, 2)) - (means**2).sum(axis=2) / 2
    if hold_paths:
        best = np.searchsorted(paths, trajectory.path)
    else:
        best = (logsumexp(log_density, axis=2) + np.log(trajectory.sizes[paths])).argmax(axis=1)
    t = softmax(log_density[np.arange(len(best)), best], axis=1) @ _T_GRID
    return trajectory._replace(path=paths[best], t=t)


def _smooth_components(
    t: Float[np.ndarray, " cells"], components: Float[np.ndarray, "cells components"]
) -> tuple[Float[np.ndarray, "grid components"], Float[np.ndarray, "cells components"]]:
    """Fit the curve of one path, and evaluate it on the grid and at the cells."""
    basis = SplineBasis.from_pseudotime(t)
    terms = basis.evaluate(t)
    centre, level = terms.mean(axis=0), components.mean(axis=0)
    design = terms - centre
    increments = np.linalg.solve(design.T @ design + np.eye(len(centre)), design.T @ components)
    return level + (basis.evaluate(_T_GRID) - centre) @ increments, level + design @ increments
