"""What the user and the input state about the label, and what they leave to the fit."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_CELL_Z_SCORE = 4.0
"""A cell whose label deviates by more robust standard deviations than this is an outlier."""
MAD_TO_SD = 1.4826


class LabelingRequest(NamedTuple):
    """Which parameters of the measurement model to estimate, and what is known of the others."""

    allowed: tuple[bool, bool] = (False, False)
    """Whether to estimate the efficiency, and the lag."""
    forced: tuple[bool, bool] = (False, False)
    """Whether to keep each estimate even if it is not significant."""
    lag: float = 0.0
    """The stated lag, in hours."""
    washout_delay: float | None = 0.0
    """In hours, or None to estimate it."""
    dropout: float | None = 0.0
    """A fraction, or None to estimate it."""
    estimates_background: bool = False
    by_gene: bool = False
    """Whether genes may differ in background and efficiency."""
    is_control: Bool[np.ndarray, " #cells"] = np.zeros(1, bool)
    sample: Int[np.ndarray, " #cells"] = np.zeros(1, int)
    """Cells of one sample, duration, harvest and group share an efficiency."""
    is_bulk: bool = False
    cell_counts: tuple[Float[np.ndarray, " cells"], ...] = ()
    """Each cell's labeled and total count, which show how much the cells of a sample differ."""
    has_relative_sizes: bool = True
    """Whether the size factors come from the counts, so that dropout has biased them."""
    excludes_outlier_cells: bool = False
    """Whether the estimator ignores cells with an outlying label, so the model must as well."""
    unspliced_layers: tuple[str, ...] = ()
    """The layers of labeled and of unlabeled unspliced counts, if there are any."""
    efficiency_error: Float[np.ndarray, " #cells"] = np.zeros(1)
    """The standard error of the log of the stated efficiency."""
    background_error: Float[np.ndarray, " #cells"] = np.zeros(1)

    def restrict_to_forced(self) -> "LabelingRequest":
        """Estimate only the background from controls, and what the user asked for."""
        return self._replace(
            allowed=self.forced,
            washout_delay=self.washout_delay or 0.0,
            dropout=self.dropout or 0.0,
        )

    def restrict_to_shared(self) -> "LabelingRequest":
        """For a likelihood of raw counts, which takes one efficiency for each cell and no more."""
        return self._replace(by_gene=False, dropout=0.0)


class MeasuredLabelRates(NamedTuple):
    """The probabilities that a read shows a conversion, as conversion counts determine them."""

    background: Float[np.ndarray, "samples genes"]
    """For an old molecule."""
    efficiency: Float[np.ndarray, "samples genes"]
    """For a new molecule."""
    efficiency_error: Float[np.ndarray, " samples"]
    """The standard error of the log efficiency, which the genes of a sample share."""
    background_error: Float[np.ndarray, " samples"]
    """The same for the log background."""
    relative_efficiency: Float[np.ndarray, " cells"] | None = None
    """Each cell's efficiency, relative to its sample's."""
