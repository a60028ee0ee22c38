"""The stored fit: its typed record, its migration, and its entries in an AnnData.

`uns[key]` holds only plain arrays and tables, so an h5ad file contains the whole model.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import anndata as ad
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from _storm_common.annotations import materialize_view, replace_columns, require_key
from _storm_common.errors import InputError
from _storm_common.forests import build_ancestor_matrix
from _storm_common.matrices import Matrix, to_dense
from cshmm_jax.config import Config
from cshmm_jax.em.e_step import Placement
from cshmm_jax.em.new_cells import ReferenceSummary
from cshmm_jax.io.matrix import get_expression_matrix
from cshmm_jax.model.fates import Fates, compute_distances, compute_fate_prior
from cshmm_jax.model.parameters import GENE_PARAMETERS, Model
from cshmm_jax.model.tree import Parents, Trajectory, build_full_agreement, find_leaves
from cshmm_jax.preprocessing import Normalisation, rescale_counts, subtract_effects
from cshmm_jax.regulators.assignment import add_pseudotime_columns
from cshmm_jax.structure.topology import TreeTest

FORMAT = 3
_MODEL_ENTRIES = ("parent", "branch", "dwell", *GENE_PARAMETERS)
_NESTED_ENTRIES = {
    "calibration": ReferenceSummary,
    "normalisation": Normalisation,
    "fates": Fates,
    "tree_test": TreeTest,
}
_OBS_SUFFIXES = ("path", "t", "pseudotime", "confidence", "distance", "outlier", "root")
_OBSM_SUFFIXES = ("posterior", "fates", "covariates")


@dataclasses.dataclass(frozen=True, eq=False)
class FitRecord:
    """The content of `uns[key]`. Each field but `model` and `config` is the entry of its name.

    Attributes
    ----------
    model
        The parameters, as host arrays. Each is an entry.
    config
        The options, stored as `settings`.
    gene_columns, n_measured
        The indices of `genes` in the fitted data, and that data's number of genes.
    deviation, centre
        Each gene's residual standard deviation, and its mean.
    covariates
        The `mean` and `scale` by which each covariate was standardized.
    agreement
        The paths on which the rough trees put the cells of each path and bin of t.
    count_factor
        The factor on the data's counts that brings them to the model's scale.
    """

    model: Model
    config: Config
    objective: Float[np.ndarray, " iterations"]
    tfs: pd.DataFrame
    near_misses: pd.DataFrame
    genes: np.ndarray
    gene_columns: Int[np.ndarray, " genes"]
    n_measured: int | np.integer
    deviation: Float[np.ndarray, " genes"]
    centre: Float[np.ndarray, " genes"]
    calibration: ReferenceSummary
    normalisation: Normalisation
    covariates: pd.DataFrame
    fates: Fates
    agreement: Float[np.ndarray, "paths bins paths"]
    tree_test: TreeTest
    warnings: list[str]
    count_factor: float = 1.0
    targets: pd.DataFrame | None = None
    path_names: np.ndarray | None = None
    support: pd.DataFrame | None = None

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any]) -> Self:
        """Parse entries of the current format."""
        config = _parse_settings(entries["settings"])
        parameters = {name: np.asarray(entries[name]) for name in _MODEL_ENTRIES}
        names = [field.name for field in dataclasses.fields(cls)]
        fields = {name: entries[name] for name in names if name in entries}
        fields |= {name: kind(**entries[name]) for name, kind in _NESTED_ENTRIES.items()}
        fields["warnings"] = [str(warning) for warning in entries["warnings"]]
        return cls(Model(**parameters, continuous=config.continuous), config, **fields)

    def to_entries(self) -> dict[str, Any]:
        """Convert to what h5ad and Zarr can store. The result shares no memory with the record."""
        entries = {name: value for name, value in vars(self).items() if value is not None}
        del entries["model"], entries["config"]
        entries |= {name: entries[name]._asdict() for name in _NESTED_ENTRIES}
        entries |= {name: np.asarray(getattr(self.model, name)) for name in _MODEL_ENTRIES}
        settings = self.config._asdict() | {
            "n_clusters": np.array(self.config.n_clusters, int),
            "covariates": np.array(self.config.covariates, str),
        }
        return copy.deepcopy(entries) | {
            "format": FORMAT,
            "settings": settings,
            "verdict": self.verdict,
        }

    @property
    def parent(self) -> Parents:
        return np.asarray(self.model.parent)

    @property
    def verdict(self) -> str:
        return self.tree_test.verdict

    @property
    def change(self) -> Float[np.ndarray, "paths genes"]:
        return np.asarray(self.model.change)

    @property
    def sigma(self) -> Float[np.ndarray, " genes"]:
        return np.asarray(self.model.sigma)

    def convert_scale(self, query: Normalisation) -> Self:
        """Express the fit in the logarithm of `query`, with the factor that its counts need."""
        unit = np.float32(math.log(self.normalisation.base, query.base))
        names = ("origin", "change", "sigma", "effect", "root_offset")
        scaled = {name: unit * getattr(self.model, name) for name in names}
        has_totals = self.normalisation.total and query.total
        return dataclasses.replace(
            self,
            model=dataclasses.replace(self.model, **scaled),
            config=self.config._replace(log_base=query.base),
            deviation=unit * self.deviation,
            centre=unit * self.centre,
            normalisation=self.normalisation._replace(base=query.base),
            count_factor=round(self.normalisation.total / query.total, 4) if has_totals else 1.0,
        )


def fitted_model(adata: ad.AnnData, *, key: str = "cshmm") -> Model:
    """Rebuild the differentiable model of a fit.

    Parameters
    ----------
    adata
        Fitted data.
    key
        The fit's `key_added`.

    Returns
    -------
    A model for `cshmm_jax.mean` and `cshmm_jax.log_emission`. Its genes are `uns[key]["genes"]`.
    """
    return jax.device_put(read_record(adata, key).model)


def read_record(adata: ad.AnnData, key: str) -> FitRecord:
    """Read the fit in `uns[key]`, of any released format. The stored entries are not modified."""
    if not isinstance(adata, ad.AnnData):
        raise InputError(f"adata must be a fitted AnnData; got a {type(adata).__name__}.")
    entries = adata.uns.get(key)
    if not _is_fit(entries):
        raise InputError(
            f"Expected a fit in uns[{key!r}]. Run cshmm_jax.tl.fit first, or set key=."
        )
    if entries["format"] not in range(1, FORMAT + 1):
        raise InputError(
            f"uns[{key!r}] has format {entries['format']}, and this release reads formats 1 to "
            f"{FORMAT}. Upgrade storm-jax, or fit again."
        )
    for migrate in (_migrate_format_1, _migrate_format_2)[int(entries["format"]) - 1 :]:
        entries = migrate(entries)
    return FitRecord.from_entries(entries)


def read_trajectory(adata: ad.AnnData, key: str) -> Trajectory:
    """Read the forest and the cells' positions on it."""
    parent = read_record(adata, key).parent
    if f"{key}_path" not in adata.obs or f"{key}_t" not in adata.obs:
        raise InputError(f"Expected the columns {key}_path and {key}_t in obs. Fit again.")
    path = pd.to_numeric(adata.obs[f"{key}_path"].astype(object), errors="coerce")
    if not path.isin(range(len(parent))).all():
        raise InputError(
            f"obs['{key}_path'] does not belong to the tree in uns[{key!r}]. Fit again."
        )
    return Trajectory(parent, path.to_numpy(dtype=int), adata.obs[f"{key}_t"].to_numpy(dtype=float))


def read_fates(adata: ad.AnnData, key: str) -> Float[np.ndarray, "cells leaves"]:
    """Read the fate probabilities or, if `obsm` lacks them, those implied by the cells' paths."""
    if f"{key}_fates" in adata.obsm:
        return np.asarray(adata.obsm[f"{key}_fates"])
    return read_record(adata, key).fates.prior[read_trajectory(adata, key).path]


def read_corrected_matrix(adata: ad.AnnData, key: str) -> Matrix:
    """Return expression with the effects of batches and covariates subtracted."""
    matrix, (design, effects) = read_uncorrected_matrix(adata, key), read_effects(adata, key)
    return subtract_effects(matrix, design, effects.T) if design.shape[1] else matrix


def read_effects(
    adata: ad.AnnData, key: str
) -> tuple[Float[np.ndarray, "cells covariates"], Float[np.ndarray, "measured covariates"]]:
    """Read the cells' standardized covariates, and their effects on every gene."""
    if not len(read_record(adata, key).covariates):
        return np.zeros((adata.n_obs, 0)), np.zeros((adata.n_vars, 0))
    if f"{key}_covariates" not in adata.obsm or f"{key}_effects" not in adata.varm:
        raise InputError(f"Expected obsm['{key}_covariates'] and varm['{key}_effects']. Fit again.")
    return np.asarray(adata.obsm[f"{key}_covariates"]), np.asarray(adata.varm[f"{key}_effects"])


def read_uncorrected_matrix(adata: ad.AnnData, key: str) -> Matrix:
    """Return the fitted matrix or, after `tl.predict`, the query's on the model's scale."""
    fit = read_record(adata, key)
    matrix = get_expression_matrix(adata, fit.config.layer or None)
    return rescale_counts(matrix, fit.config.log_base, fit.count_factor)


def find_gene_columns(fit: FitRecord, names: pd.Index) -> Int[np.ndarray, " modelled"]:
    """Return the index of each modelled gene in `names`, or -1.

    Duplicate names are matched only if `names` are exactly those of the fitted data.
    """
    genes = np.asarray(fit.genes, dtype=object)
    if len(names) == fit.n_measured and (names[fit.gene_columns] == genes).all():
        return fit.gene_columns
    unique = np.flatnonzero(~names.duplicated(keep=False))
    columns = np.append(unique, -1)[names[unique].get_indexer(genes)]
    return np.where(pd.Index(genes).duplicated(keep=False), -1, columns)


def get_fitted_edges(fit: FitRecord) -> pd.DataFrame:
    """Return the edges that end in a modelled gene. A fit without TFs is refused."""
    if fit.targets is None:
        raise InputError("This fit has no TFs. Fit again with targets=.")
    return fit.targets


def require_path(path: object, parent: Parents) -> None:
    """Refuse a `path` that is not an index into `parent`."""
    if not isinstance(path, int | np.integer) or not 0 <= path < len(parent):
        advice = " Give it as an integer, not as text." if isinstance(path, str) else ""
        raise InputError(
            f"Expected a path number from 0 to {len(parent) - 1}; got {path!r}.{advice}"
        )


def require_free_key(adata: ad.AnnData, key: str) -> None:
    """Refuse a `key` under which a fit would overwrite anything but an earlier fit."""
    require_key(key)
    if _is_fit(adata.uns.get(key)):
        return
    occupied = [f"uns[{key!r}]"] if key in adata.uns else []
    # `anndata.concat` drops a fit's `uns` and keeps its columns.
    if key != "cshmm" and f"{key}_confidence" not in adata.obs:
        for slot, suffixes in (("obs", _OBS_SUFFIXES), ("obsm", _OBSM_SUFFIXES)):
            names = (f"{key}_{suffix}" for suffix in suffixes)
            occupied += [f"{slot}[{name!r}]" for name in names if name in getattr(adata, slot)]
    if occupied:
        raise InputError(f"{occupied[0]} holds something other than a fit. Use another key_added.")


def store_record(adata: ad.AnnData, key: str, fit: FitRecord) -> None:
    """Replace `uns[key]`."""
    materialize_view(adata)
    adata.uns[key] = fit.to_entries()


def write_fit(
    adata: ad.AnnData,
    key: str,
    fit: FitRecord,
    placement: Placement,
    trajectory: Trajectory,
    **extra_columns: np.ndarray,
) -> None:
    """Store a record and the cells' positions, replacing the earlier entries of `key`."""
    leaves = find_leaves(fit.parent)
    posterior, bias = np.asarray(placement.posterior), np.asarray(placement.bias)
    columns = {
        "path": pd.Categorical(trajectory.path.astype(int), categories=range(len(fit.parent))),
        "t": trajectory.t,
        "pseudotime": trajectory.pseudotime,
        "distance": compute_distance_from_root(fit, trajectory),
        "confidence": np.asarray(placement.confidence, dtype=float).clip(max=1),
    }
    fates = fit.fates.predict_probabilities(posterior, bias[:, leaves])
    prefixed = {f"{key}_{suffix}": values for suffix, values in (columns | extra_columns).items()}
    replace_columns(adata, "obs", prefixed, stale=[f"{key}_{suffix}" for suffix in _OBS_SUFFIXES])
    adata.obsm[f"{key}_posterior"] = posterior
    adata.obsm[f"{key}_fates"] = pd.DataFrame(fates, adata.obs_names, leaves.astype(str))
    store_record(adata, key, fit)


def write_effects(
    adata: ad.AnnData,
    key: str,
    design: Float[np.ndarray, "cells covariates"],
    effect: Float[np.ndarray, "covariates measured"],
) -> None:
    """Store what `read_corrected_matrix` subtracts, in slots that follow any subsetting."""
    if len(effect):
        adata.obsm[f"{key}_covariates"] = to_dense(design)
        adata.varm[f"{key}_effects"] = to_dense(effect.T)
    else:
        adata.obsm.pop(f"{key}_covariates", None)
        adata.varm.pop(f"{key}_effects", None)


def compute_distance_from_root(
    fit: FitRecord, trajectory: Trajectory
) -> Float[np.ndarray, " cells"]:
    """Compute the change of expression along the tree, in log2 units."""
    return compute_distances(fit.model, trajectory) * math.log2(fit.normalisation.base)


def _is_fit(entries: object) -> bool:
    return isinstance(entries, Mapping) and {"parent", "format"} <= entries.keys()


def _parse_settings(settings: Mapping[str, Any]) -> Config:
    values = {name: np.asarray(value).tolist() for name, value in settings.items()}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return Config(**values)


def _migrate_format_1(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Add what format 2 introduced: covariates, fates, normalisation and onsets in pseudotime."""
    parent = np.asarray(entries["parent"])
    # These numbers of cells, on the leaves alone, reproduce the stored branch probabilities.
    route_probability = np.where(build_ancestor_matrix(parent), entries["branch"], 1).prod(axis=1)
    sizes = 1e6 * route_probability * np.isin(np.arange(len(parent)), find_leaves(parent))
    prior = compute_fate_prior(parent, sizes)
    return dict(entries) | {
        "dwell": np.ones(len(parent), dtype=np.float32),
        "effect": np.zeros((0, len(entries["genes"])), dtype=np.float32),
        "covariates": pd.DataFrame({"mean": [], "scale": []}, index=pd.Index([], dtype=object)),
        "deviation": entries["sigma"] * np.sqrt(entries["calibration"]["gene_misfit"]),
        "fates": Fates(prior, 0 * prior, 0 * prior)._asdict(),
        "normalisation": Normalisation(entries["settings"]["log_base"], 0.0)._asdict(),
        "tfs": add_pseudotime_columns(entries["tfs"], parent),
        "near_misses": add_pseudotime_columns(entries["near_misses"], parent),
    }


def _migrate_format_2(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Add what format 3 introduced: forests, depth, tests of the tree and the TFs' evidence."""
    settings = dict(entries["settings"]) | {"correct_depth": False}
    if settings["changed_genes"] == "fitted":  # The test no longer exists; refits use the default.
        settings["changed_genes"] = "scored"
    return dict(entries) | {
        "settings": settings,
        "root_offset": np.zeros_like(entries["change"]),
        "agreement": build_full_agreement(len(entries["parent"])),
        "tree_test": TreeTest()._asdict(),
        "warnings": [],
        "tfs": entries["tfs"].assign(evidence="targets"),
        "near_misses": entries["near_misses"].assign(evidence="targets"),
    }
