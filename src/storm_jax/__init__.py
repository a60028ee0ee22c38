"""RNA kinetics and velocity, in real hours, from metabolic-labeling counts (Peng et al. 2024)."""

import importlib
from typing import TYPE_CHECKING, Any

from _storm_common import __version__ as __version__
from _storm_common.errors import InputError
from _storm_common.targets import read_targets
from _storm_common.writing import write
from storm_jax import datasets, models, velocity
from storm_jax import tools as tl
from storm_jax.data.conversion_mixture import ConversionMixture
from storm_jax.estimators.estimate import Status, estimate
from storm_jax.io.formats.count_matrices import read_counts
from storm_jax.io.reading import read
from storm_jax.io.sample_sheet import add_sample_sheet
from storm_jax.logs import enable_default_logging

if TYPE_CHECKING:
    from storm_jax import plotting as pl
    from storm_jax.html_report import write_report

__all__ = [
    "ConversionMixture",
    "InputError",
    "Status",
    "add_sample_sheet",
    "datasets",
    "estimate",
    "models",
    "pl",
    "read",
    "read_counts",
    "read_targets",
    "tl",
    "velocity",
    "write",
    "write_report",
]

enable_default_logging(__name__)


def __getattr__(name: str) -> Any:
    # Matplotlib and Bokeh are slow to import, and scripts that only fit never need them.
    if name == "pl":
        return importlib.import_module("storm_jax.plotting")
    if name == "write_report":
        return importlib.import_module("storm_jax.html_report").write_report
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
