"""Branching trajectories of single cells, and the transcription factors that drive them.

The method is CSHMM-TF (Lin, Ding and Bar-Joseph, PLoS Computational Biology 2020).
"""

import importlib
from typing import TYPE_CHECKING, Any

from _storm_common import __version__ as __version__
from _storm_common.errors import InputError
from _storm_common.gene_sets import read_gmt
from _storm_common.targets import read_targets
from _storm_common.writing import write
from cshmm_jax import datasets
from cshmm_jax import tools as tl
from cshmm_jax.em.loop import em_step
from cshmm_jax.io.expression import read
from cshmm_jax.io.tree import Tree, read_tree
from cshmm_jax.model.emission import log_emission, mean
from cshmm_jax.model.likelihood import log_likelihood
from cshmm_jax.model.parameters import Model

if TYPE_CHECKING:
    from cshmm_jax import plotting as pl
    from cshmm_jax.html_report import write_report

__all__ = [
    "InputError",
    "Model",
    "Tree",
    "datasets",
    "em_step",
    "log_emission",
    "log_likelihood",
    "mean",
    "pl",
    "read",
    "read_gmt",
    "read_targets",
    "read_tree",
    "tl",
    "write",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # Matplotlib and Bokeh are slow to import, and scripts that only fit never need them.
    if name == "pl":
        return importlib.import_module("cshmm_jax.plotting")
    if name == "write_report":
        return importlib.import_module("cshmm_jax.html_report").write_report
    raise AttributeError(f"module 'cshmm_jax' has no attribute {name!r}")
