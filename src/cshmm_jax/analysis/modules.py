"""Group genes into modules by the shape of their curves."""

import numpy as np
from jaxtyping import Float, Int

MAX_MODULE_COUNT = 10
_MAX_LINKED_GENES = 2000
_MIN_MEAN_CORRELATION = 0.9


def cluster_curves(
    curves: Float[np.ndarray, "genes grid"], module_count: int | None
) -> tuple[Int[np.ndarray, " genes"], Float[np.ndarray, " genes"]]:
    """Cluster curves by Ward's linkage, ignoring their level and amplitude.

    The clearest genes must come first: `_MAX_LINKED_GENES` of them define the modules. Without
    `module_count`, modules are split until the genes of each correlate with its mean curve by
    `_MIN_MEAN_CORRELATION` on average.

    Returns
    -------
    Each gene's module, numbered in order of peak, and its correlation with the module's mean curve.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(curves) < 2:
        return np.zeros(len(curves), dtype=int), np.ones(len(curves))
    shapes = _standardise_curves(curves)
    linked = shapes[:_MAX_LINKED_GENES]
    dendrogram = linkage(linked, "ward")
    for count in [module_count] if module_count else range(1, MAX_MODULE_COUNT + 1):
        label = fcluster(dendrogram, count, "maxclust")
        centres = np.array([linked[label == value].mean(axis=0) for value in np.unique(label)])
        # The length of a mean of unit vectors is their mean correlation with it.
        if np.linalg.norm(centres, axis=1).min() >= _MIN_MEAN_CORRELATION:
            break
    centre_of_mass = centres @ np.arange(centres.shape[1])
    centres = centres[np.lexsort((centre_of_mass, centres.argmax(axis=1)))]
    correlation = shapes @ _standardise_curves(centres).T
    return np.unique(correlation.argmax(axis=1), return_inverse=True)[1], correlation.max(axis=1)


def _standardise_curves(curves: Float[np.ndarray, "rows grid"]) -> Float[np.ndarray, "rows grid"]:
    centred = curves - curves.mean(axis=1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
