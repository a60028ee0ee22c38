"""The options of a fit that describe the experiment."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import anndata as ad
import numpy as np

from _storm_common.annotations import Genes, convert_to_floats, get_obs_column
from _storm_common.errors import InputError, format_values
from storm_jax.data.experiment import PerCell
from storm_jax.io.layouts import Roles

Setting: TypeAlias = str | float
"""A column of `obs`, or one number for all cells."""
ESTIMATE = "estimate"


class Options(NamedTuple):
    """As `tl.fit` documents them."""

    duration: Setting
    time: str | None = None
    pulse_duration: Setting | None = None
    unit: str | None = None
    size_factor: Setting | None = None
    layers: Roles | None = None
    genes: Genes = None
    background: Setting | None = None
    efficiency: Setting | None = None
    lag: Setting | None = None
    washout_delay: Setting | None = None
    dropout: float | None = None
    sample: str | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        if unknown := keywords.keys() - set(cls._fields):
            raise InputError(
                f"Expected options of fit: {format_values(cls._fields, 20)}; "
                f"got {format_values(unknown)}."
            )
        return cls(**keywords)


def read_per_cell(adata: ad.AnnData, setting: Setting, option: str) -> PerCell:
    if isinstance(setting, Real):
        values = np.full(adata.n_obs, float(setting))
    elif isinstance(setting, str):
        values = convert_to_floats(get_obs_column(adata, setting, option))
    else:
        raise InputError(
            f"Expected {option} to be a number, a column of obs or {ESTIMATE!r}; got {setting!r}."
        )
    if invalid_count := np.count_nonzero(~((values >= 0) & (values < np.inf))):
        raise InputError(
            f"Expected {option}={setting!r} to be a finite number, not negative, for every cell; "
            f"it is not for {invalid_count} of them."
        )
    return values
