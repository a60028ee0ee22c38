"""A stratum is the set of cells with one labeling window and one harvest time."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.blocks import pad_axis, round_up_size
from storm_jax.data.experiment import Experiment


class Labeling(NamedTuple):
    """The parameters of the label that all genes and strata share."""

    efficiency: Any = 1.0
    """The probability that a new molecule reads as labeled, beyond the background."""
    lag: Any = 0.0
    """The hours that the label takes to reach new RNA."""


class Design(NamedTuple):
    """Each stratum's labeling window, in hours before its harvest."""

    began: Float[Any, " strata"]
    ended: Float[Any, " strata"]
    """0 in a pulse."""
    harvest: Float[Any, " strata"]
    """In hours since the stimulus."""
    labeling: Labeling = Labeling()
    uptake: Float[Any, " #strata"] = 1.0
    """Each stratum's effective labeling time, relative to the nominal time less the lag."""

    @property
    def since_label(self) -> Float[Any, " strata"]:
        """The hours from the first labeled molecule to the harvest."""
        return self.ended + self.uptake * (self.began - self.ended - self.labeling.lag).clip(0)

    def take_strata(self, strata: Int[np.ndarray, " taken"]) -> "Design":
        uptake = self.uptake + 0 * self.harvest  # Broadcasts NumPy and JAX arrays alike.
        return self._replace(
            began=self.began[strata],
            ended=self.ended[strata],
            harvest=self.harvest[strata],
            uptake=uptake[strata],
        )


class Strata(NamedTuple):
    design: Design
    """Padded with empty strata."""
    level: Int[np.ndarray, " cells"]
    """Each cell's stratum, or -1 for an excluded cell."""

    @classmethod
    def from_experiment(cls, experiment: Experiment, cells: Bool[np.ndarray, " cells"]) -> "Strata":
        keys = np.stack([experiment.time, experiment.chase, experiment.chase + experiment.duration])
        level = np.full(len(cells), -1)
        windows, level[cells] = find_unique_columns(keys[:, cells])
        padded_count = round_up_size(windows.shape[1])
        harvest, ended, began = pad_axis(windows, padded_count, axis=1, mode="edge")
        return cls(Design(began, ended, harvest), level)

    @property
    def used_count(self) -> int:
        return int(self.level.max()) + 1

    def select_cells(self, cells: Bool[np.ndarray, " cells"]) -> "Strata":
        return self._replace(level=np.where(cells, self.level, -1))


def find_unique_columns(
    keys: Float[np.ndarray, "keys cells"],
) -> tuple[Float[np.ndarray, "keys unique"], Int[np.ndarray, " cells"]]:
    """`np.unique(keys, axis=1, return_inverse=True)`, without its slow sort of records."""
    values, codes = zip(*(np.unique(row, return_inverse=True) for row in keys), strict=True)
    flat_codes = np.ravel_multi_index(codes, [len(row) for row in values])
    _, first, index = np.unique(flat_codes, return_index=True, return_inverse=True)
    return keys[:, first], index
