"""The stored fit: its typed record, how it is written to an AnnData, and how it is read back.

`read_fit` migrates earlier formats, which no other code knows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from _storm_common.annotations import find_gene_index, get_obs_column, load_frame, replace_columns
from _storm_common.errors import InputError, format_values
from storm_jax.data.experiment import Experiment, GeneFactors, PerCell
from storm_jax.diagnostics.report import STATUSES, get_missing_value
from storm_jax.estimators.core.base import Estimator, GroupFit
from storm_jax.estimators.registry import ESTIMATORS
from storm_jax.io.corrections import apply_corrections
from storm_jax.io.design import CellHours
from storm_jax.io.layouts import find_roles
from storm_jax.io.loading import read_counts
from storm_jax.io.options import Setting, read_per_cell

FORMAT = 3
UNITS = {
    "duration": "h",
    "half_life": "h",
    "gamma": "1/h",
    "alpha": "counts/h at size factor 1",
}
_COMMON_ENTRIES = {
    "var": ("alpha", "gamma", "half_life", "r2", "selected"),
    "obs": ("duration",),
}
"""Some of the entries that every fit writes."""
_MARKER_COLUMNS = {"var": "status", "obs": "size_factor"}
"""Columns that identify an earlier fit whose record is lost, as it is after `anndata.concat`."""


class TimeCourseRecord(NamedTuple):
    """What a fit with `time=` stores beside its curves. Times are hours since the stimulus."""

    knots: Float[np.ndarray, " knots"]
    harvests: Float[np.ndarray, " harvests"]
    n_cells: Int[np.ndarray, " harvests"]
    uptake: Float[np.ndarray, " harvests"]
    """Each harvest's effective labeling time, relative to the typical one."""
    sample_noise: float
    """The standard deviation of a gene's log level between samples."""


class TrajectoryRecord(NamedTuple):
    """The tables of a fit with `trajectory=`, by column."""

    paths: dict[str, np.ndarray]
    knots: dict[str, np.ndarray]


class VelocityRecord(NamedTuple):
    """The options with which a velocity object was computed."""

    method: str
    kind: str
    cell_specific: bool
    within_duration: bool


@dataclass(frozen=True)
class FitRecord:
    """`uns[key]` of a fit. Scalar fields are stored under their own names."""

    method: str
    model: str
    has_splicing: bool
    is_bulk: bool
    layers: Mapping[str, Any]
    """The layer of each role, such as "new" and "total"."""
    background: Setting
    efficiency: Setting
    lag: float
    efficiency_error: float = 0.0
    lag_error: float = 0.0
    washout_delay: float = 0.0
    dropout: float = 0.0
    common_scale: tuple[float, ...] = (1.0, 1.0)
    """The 95% interval of the factor on every gamma, due to the label alone."""
    label_tables: tuple[str, ...] = ()
    """The entries of `varm` that hold the `GeneFactors`."""
    size_factor: Setting | None = None
    """The user's option, or None for the default size factors."""
    past_missing: bool | None = None
    """Whether the past states of the cells were absent, or None for other estimators."""
    time_course: TimeCourseRecord | None = None
    trajectory: TrajectoryRecord | None = None
    velocity: VelocityRecord | None = None
    """Set in a velocity object only."""
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The entries of `var` that the fit wrote, without their prefix."""
    obs_columns: tuple[str, ...] = ()
    curves: tuple[str, ...] = ()
    """The same for `varm`."""
    rows: tuple[str, ...] = ()
    """The same for `obsm`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The other entries, which document the call and which no later step reads."""

    @property
    def estimator(self) -> type[Estimator]:
        return ESTIMATORS[self.method]

    @property
    def has_totals(self) -> bool:
        return not set(self.layers) <= {"new", "ul", "sl"}

    @classmethod
    def from_mapping(cls, stored: Mapping[str, Any]) -> "FitRecord":
        """Parse the current format, whose lists and scalars may be NumPy's after reading."""
        options = {name: _convert_stored_value(value) for name, value in stored.items()}
        options.pop("format", None)
        values = {
            name: options.pop(stored_name)
            for name, stored_name in _get_stored_names().items()
            if stored_name in options
        }
        if "course" in options:
            values["time_course"] = TimeCourseRecord(**options.pop("course"))
        if "paths" in options:
            values["trajectory"] = TrajectoryRecord(options.pop("paths"), options.pop("knots"))
        if "velocity" in options:
            values["velocity"] = VelocityRecord(**options.pop("velocity"))
        return cls(**values, options=options)

    def to_mapping(self) -> dict[str, Any]:
        """The value of `uns[key]`, in types that h5ad and Zarr files can hold."""
        stored = {"format": FORMAT, **self.options}
        for name, stored_name in _get_stored_names().items():
            value = getattr(self, name)
            stored[stored_name] = list(value) if isinstance(value, tuple) else value
        if self.time_course is not None:
            stored["course"] = self.time_course._asdict()
        if self.trajectory is not None:
            stored |= self.trajectory._asdict()
        if self.velocity is not None:
            stored["velocity"] = self.velocity._asdict()
        return {name: value for name, value in stored.items() if value is not None}

    def get_entry_names(self) -> dict[str, tuple[str, ...]]:
        """The entries that the fit wrote, without their prefix, by attribute of the AnnData."""
        return {
            "var": self.columns,
            "obs": self.obs_columns,
            "varm": self.curves + self.label_tables,
            "obsm": self.rows,
        }


def _get_stored_names() -> dict[str, str]:
    """The key in `uns[key]` of each field that is stored as it is."""
    nested = ("time_course", "trajectory", "velocity", "options")
    names = {entry.name: entry.name for entry in fields(FitRecord) if entry.name not in nested}
    return names | {"is_bulk": "bulk", "has_splicing": "splicing"}


def _convert_stored_value(value: Any) -> Any:
    """Lists become tuples, and NumPy's scalars Python's. Nested tables keep their arrays."""
    if isinstance(value, Mapping):
        return {name: _load_table_entry(entry) for name, entry in value.items()}
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    return tuple(value) if isinstance(value, list) else value


def _load_table_entry(entry: Any) -> Any:
    """After `anndata.experimental.read_lazy`, stored arrays are Dask's."""
    if not hasattr(entry, "__array__"):
        return entry
    return np.asarray(entry) if np.ndim(entry) else np.asarray(entry).item()


def _migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert formats 1 and 2 to the current one."""
    migrated = dict(stored)
    if stored["format"] < 2:
        migrated |= {"lag": 0.0, "bulk": False, "obs_columns": ["size_factor", "duration"]}
        if "velocity" in stored:
            migrated["velocity"] = {"method": "pooled", **stored["velocity"]}
    if stored["format"] < 3:
        migrated["splicing"] = "gamma_s" in list(stored["columns"])
    return migrated


def _is_fit(stored: Any) -> bool:
    return isinstance(stored, Mapping) and {"format", "columns", "layers"} <= stored.keys()


def read_fit(adata: ad.AnnData, key: str) -> FitRecord:
    stored = adata.uns.get(key)
    if not _is_fit(stored):
        raise InputError(f"Expected a fit in uns[{key!r}]; there is none. Run storm.tl.fit first.")
    if stored["format"] > FORMAT:
        raise InputError(
            f"The fit in uns[{key!r}] has format {stored['format']}, from a newer storm-jax than "
            f"this one, which reads up to format {FORMAT}. Upgrade to read it."
        )
    return FitRecord.from_mapping(_migrate(stored))


def find_velocity_key(vel: ad.AnnData) -> str | None:
    """The key of the fit that `vel` was computed from, or None if it is no velocity object."""
    keys = (key for key, stored in vel.uns.items() if _is_fit(stored) and "velocity" in stored)
    return next(keys, None)


def write_fit(
    adata: ad.AnnData,
    key: str,
    record: FitRecord,
    experiment: Experiment,
    fit: GroupFit,
    columns: Mapping[str, np.ndarray],
) -> None:
    """Replace whatever an earlier fit wrote under `key`. `columns` hold the fitted genes only."""
    var = {name: _expand_genes(adata, experiment, values) for name, values in columns.items()}
    var["status"] = pd.Categorical(var["status"], STATUSES)
    cell_values = _build_cell_columns(experiment) | dict(fit.cells)
    entries = {
        "var": var,
        "obs": {name: values for name, values in cell_values.items() if values.ndim == 1},
        "varm": {name: _expand_genes(adata, experiment, x) for name, x in fit.curves.items()},
        "obsm": {name: values for name, values in cell_values.items() if values.ndim > 1},
    }
    curves, label_tables = tuple(entries["varm"]), _build_label_tables(experiment)
    entries["varm"] |= label_tables
    validate_key_available(adata, key, entries)

    earlier_names = read_fit(adata, key).get_entry_names() if key in adata.uns else {}
    for attribute, values_by_name in entries.items():
        stale = [f"{key}_{name}" for name in earlier_names.get(attribute, ())]
        prefixed = {f"{key}_{name}": values for name, values in values_by_name.items()}
        if attribute in ("var", "obs"):
            replace_columns(adata, attribute, prefixed, stale)
            continue
        for name in stale:
            getattr(adata, attribute).pop(name, None)
        getattr(adata, attribute).update(prefixed)
    adata.uns[key] = replace(
        record,
        columns=tuple(entries["var"]),
        obs_columns=tuple(entries["obs"]),
        curves=curves,
        label_tables=tuple(label_tables),
        rows=tuple(entries["obsm"]),
    ).to_mapping()


def _expand_genes(adata: ad.AnnData, experiment: Experiment, values: np.ndarray) -> np.ndarray:
    """Give the genes that were not fitted a row of missing values."""
    shape = (adata.n_vars, *values.shape[1:])
    if values.dtype.kind in "UO":
        expanded = np.full(shape, "not_fitted", object)
    else:
        expanded = np.full(shape, get_missing_value(values))
    expanded[experiment.columns] = values
    return expanded


def _build_cell_columns(experiment: Experiment) -> dict[str, np.ndarray]:
    columns = {"size_factor": experiment.size_factor, "duration": get_stated_durations(experiment)}
    if (experiment.labeled & ~experiment.pulsed).any():
        columns |= {"pulse": experiment.duration, "chase": experiment.chase}
    if experiment.time.any():
        columns["time"] = experiment.time
    columns |= {"background": experiment.background, "efficiency": experiment.efficiency}
    if (factors := experiment.gene_factors) is not None and len(factors.gain) > 1:
        columns["label_row"] = factors.row
    return columns


def _build_label_tables(experiment: Experiment) -> dict[str, np.ndarray]:
    if (factors := experiment.gene_factors) is None:
        return {}
    return {"background_factors": factors.background.T, "gain_factors": factors.gain.T}


def get_stated_durations(experiment: Experiment) -> PerCell:
    """Each cell's `duration` option: the hours of its chase if it has one, or else of its pulse."""
    return np.where(experiment.labeled & ~experiment.pulsed, experiment.chase, experiment.duration)


def validate_key_available(
    adata: ad.AnnData, key: str, names: Mapping[str, Any] = _COMMON_ENTRIES
) -> None:
    """Refuse to overwrite entries that no fit under `key` wrote. `names` are by attribute."""
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"Expected an AnnData with cells and genes; got {adata!r}.")
    if key in adata.uns and not _is_fit(adata.uns[key]):
        raise InputError(f"uns[{key!r}] holds something other than a fit. Use another key_added.")
    if key in adata.uns:
        earlier_names = read_fit(adata, key).get_entry_names()
    else:
        earlier_names = {
            attribute: names[attribute]
            for attribute in names
            if f"{key}_{_MARKER_COLUMNS[attribute[:3]]}" in getattr(adata, attribute[:3])
        }
    for attribute, new_names in names.items():
        conflicts = [
            f"{key}_{name}"
            for name in new_names
            if f"{key}_{name}" in getattr(adata, attribute)
            and name not in earlier_names.get(attribute, ())
        ]
        if conflicts:
            raise InputError(
                f"With key_added={key!r}, the fit would overwrite {format_values(conflicts)} in "
                f"{attribute}. Use another key_added."
            )


def read_rates(adata: ad.AnnData, key: str) -> pd.DataFrame:
    """The fit's columns of `var`, without their prefix."""
    names = list(read_fit(adata, key).columns)
    prefixed = [f"{key}_{name}" for name in names]
    require_columns(adata.var, "var", prefixed)
    return load_frame(adata.var)[prefixed].set_axis(names, axis=1)


def get_selected_mask(rates: pd.DataFrame) -> Bool[np.ndarray, " genes"]:
    return rates["selected"].to_numpy(dtype=bool)


def require_columns(frame: Any, axis: str, names: list[str]) -> None:
    if missing := [name for name in names if name not in frame]:
        raise InputError(
            f"Expected the fit's {format_values(missing)} in {axis}. Run storm.tl.fit again."
        )


def read_stated_experiment(adata: ad.AnnData, key: str) -> Experiment:
    """The experiment that was fitted, with the cells and genes that the AnnData has now."""
    record = read_fit(adata, key)
    roles = find_roles(adata, record.has_splicing, record.layers)
    hours = _read_cell_hours(adata, key, record)
    experiment, _, _ = read_counts(adata, roles, record.has_splicing, hours)
    size_factor = read_per_cell(adata, f"{key}_size_factor", "size_factor")
    experiment = replace(
        experiment,
        size_factor=size_factor,
        gene_factors=_read_gene_factors(adata, key, record),
        dropout=record.dropout,
    )
    if "efficiency" not in record.obs_columns:
        return apply_corrections(experiment, adata, record.background, record.efficiency)
    background, efficiency = (
        read_per_cell(adata, f"{key}_{name}", name) for name in ("background", "efficiency")
    )
    return replace(experiment, background=background, efficiency=efficiency)


def _read_gene_factors(adata: ad.AnnData, key: str, record: FitRecord) -> GeneFactors | None:
    if not record.label_tables:
        return None
    names = [f"{key}_{name}" for name in record.label_tables]
    require_columns(adata.varm, "varm", names)
    row = f"{key}_label_row" if "label_row" in record.obs_columns else 0
    background, gain = (np.asarray(adata.varm[name]).T for name in names)
    return GeneFactors(background, gain, read_per_cell(adata, row, "label_row").astype(int))


def _read_cell_hours(adata: ad.AnnData, key: str, record: FitRecord) -> CellHours:
    require_columns(adata.obs, "obs", [f"{key}_{name}" for name in record.obs_columns])
    columns = {
        name: get_obs_column(adata, f"{key}_{name}", name).to_numpy(dtype=float)
        for name in ("duration", "pulse", "chase", "time")
        if name in record.obs_columns
    }
    duration, zeros = columns["duration"], np.zeros(adata.n_obs)
    pulse, chase = (zeros + np.inf, duration) if record.estimator.is_chase else (duration, zeros)
    return CellHours(
        columns.get("pulse", pulse), columns.get("chase", chase), columns.get("time", zeros)
    )


def read_fitted_gene(adata: ad.AnnData, gene: str, key: str) -> tuple[Experiment, pd.Series]:
    """The stated experiment of one gene, and its rates."""
    index = find_gene_index(adata, gene)
    rates = read_rates(adata, key).iloc[index]
    if np.isnan(rates["gamma"]):
        raise InputError(
            f"Expected a gene that has rates; {gene!r} has the status {rates['status']!r}."
        )
    return read_stated_experiment(adata, key).select_genes(np.array([index])), rates


def read_effective_experiment(adata: ad.AnnData, key: str) -> Experiment:
    """The pulse with its effective labeling times. Cells without a pulse have duration 0."""
    experiment, record = read_stated_experiment(adata, key), read_fit(adata, key)
    duration = (experiment.duration - record.lag).clip(0)
    if (course := record.time_course) is not None:
        duration *= np.interp(experiment.time, course.harvests, course.uptake)
    return replace(
        experiment,
        duration=np.where(experiment.pulsed, duration, 0),
        chase=np.zeros_like(experiment.chase),
    )
