"""Axis labels, scales and input checks that the figures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from _storm_common.annotations import UnknownGenesError
from _storm_common.errors import InputError, format_values

COUNT_UNIT = "counts at size factor 1"
FLUX_UNIT = "counts/h at size factor 1"
AXIS_LABELS = {
    "alpha": f"Transcription, alpha ({FLUX_UNIT})",
    "beta": "Splicing, beta (1/h)",
    "gamma": "Degradation, gamma (1/h)",
    "gamma_s": "Spliced degradation, gamma_s (1/h)",
    "half_life": "Half-life (h)",
    "p_off": "Probability of being off",
    "r2": "Goodness of fit, r2",
    "robustness": "Robustness (log-likelihood)",
    "Ms": f"Smoothed RNA ({COUNT_UNIT})",
    "velocity": f"Velocity ({FLUX_UNIT})",
}


def format_p_value(p_value: float) -> str:
    if np.isnan(p_value):
        return "undetermined"
    return f"p = {p_value:.2g}" if p_value >= 1e-10 else "p < 1e-10"


def set_log_scale(ax: Axes, axis_names: str) -> None:
    """Set log scales with decimal tick labels. Call this after drawing: ticks depend on limits."""
    for name in axis_names:
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        if (decades := np.ptp(np.log10(axis.get_view_interval()))) < 2.5:
            multiples = (1, 2, 5) if decades > 1.2 else (1, 1.5, 2, 3, 4, 5, 7)
            axis.set_major_locator(LogLocator(subs=multiples))
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())


@contextmanager
def explain_missing_velocity_genes() -> Iterator[None]:
    """Extend an `UnknownGenesError` with the reason why a velocity object lacks fitted genes."""
    try:
        yield
    except UnknownGenesError as error:
        raise InputError(
            f"{error} By default a velocity object has only the selected genes, and at most 2,000. "
            "Include others with storm.tl.velocity(adata, genes=...)."
        ) from None


def require_table(table: Any, function_name: str, columns: list[str]) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise InputError(
            f"Expected the table that storm.tl.{function_name} returns, with the columns "
            f"{format_values(columns)}."
        )
