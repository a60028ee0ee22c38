"""The content of a report, which each package fills in from its stored fit."""

import base64
import io
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from _storm_common import __version__
from _storm_common.plotting import build_palette

_MIN_POINT_COUNT = 6


class Finding(NamedTuple):
    """One statement of the report's summary."""

    title: str
    text: str
    is_caution: bool = False
    """Whether the statement limits how far the results can be trusted."""


class Figure(NamedTuple):
    """A rendered figure."""

    caption: str
    data_url: str
    is_wide: bool
    """Whether it takes the whole width of the page."""

    @classmethod
    def from_axes(cls, ax: Axes, caption: str, is_wide: bool = False) -> "Figure":
        """Render the figure of `ax` as an embedded image, and close the figure."""
        figure, buffer = ax.get_figure(root=True), io.BytesIO()
        assert figure is not None
        figure.savefig(buffer, format="png", dpi=130)
        plt.close(figure)
        encoded = base64.b64encode(buffer.getvalue()).decode()
        return cls(caption, f"data:image/png;base64,{encoded}", is_wide)


class Series(NamedTuple):
    """One line or set of points in a chart, with its values for every item (gene or TF)."""

    label: str
    color: str
    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, "items points"]
    is_line: bool = True
    interval: Float[np.ndarray, "2 items points"] | None = None
    """The lower and upper limits, drawn as a band for a line and as error bars for points."""

    @property
    def value_count(self) -> int:
        return self.y.size * (1 if self.interval is None else 3)

    def subsample_points(self, fraction: float) -> "Series":
        """Keep an evenly spaced `fraction` of the points, which includes both ends."""
        count = max(_MIN_POINT_COUNT, round(fraction * len(self.x)))
        kept = np.unique(np.linspace(0, len(self.x) - 1, count).round().astype(int))
        interval = None if self.interval is None else self.interval[..., kept]
        return self._replace(x=self.x[kept], y=self.y[:, kept], interval=interval)


class Chart(NamedTuple):
    """A chart that shows the item of a table's selected row."""

    x_label: str
    y_label: str
    series: Sequence[Series]
    starts_at_zero: bool = True


class Table(NamedTuple):
    """A searchable, sortable table. Its first column names the item of each row."""

    title: str
    description: str
    rows: pd.DataFrame
    item_index: Int[np.ndarray, " rows"] | None = None
    """The index of each row's item in the charts' series."""
    charts: Sequence[Chart] = ()


class Report(NamedTuple):
    """The content of one analysis. A page joins those of several analyses, section by section."""

    findings: Sequence[Finding]
    warnings: Sequence[str]
    figures: Sequence[Figure]
    tables: Sequence[Table]
    methods: str
    options: dict[str, object]


def build_colors(count: int) -> list[str]:
    return [to_hex(tuple(color)) for color in build_palette(count)]


def format_count(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * bool(count != 1)


def format_versions() -> str:
    """Name the versions of this package and of the libraries that compute its results."""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "anndata"))
    return f"storm-jax {__version__} ({libraries})"
