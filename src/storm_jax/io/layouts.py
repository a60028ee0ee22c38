"""Find the count layers, whichever pipeline named them."""

from collections.abc import Mapping
from typing import TypeAlias

import anndata as ad
import numpy as np
from jaxtyping import Bool

from _storm_common.annotations import load_frame
from _storm_common.errors import InputError, format_values
from _storm_common.matrices import Matrix
from storm_jax.data.experiment import LayerGroups, Layout

Roles: TypeAlias = Mapping[str, str]
"""The name of the layer for each kind of count, such as {"new": "labeled", "total": "X"}."""

CORRECTED_KEY = "labels_corrected"
"""The key in `uns` that marks new counts as corrected, as GRAND-SLAM's are."""
CONTROL_COLUMN = "unlabeled_control"
"""The column of `obs` that marks the samples for which a pipeline estimated no new counts."""
BULK_KEY = "bulk_samples"
"""The key in `uns` that marks the rows as bulk samples, however shallow they are."""
ALL_READS_LAYER = "all_reads"
"""The layer of all reads, present if `total` omits the entries that have no new fraction."""
NEW_AND_OLD_ROLES = (("new", "old"), ("ul", "uu"), ("sl", "su"))
_ESTIMATE_SUFFIX = "_est"

# In dynast's names, n means "not labeled".
_DYNAST_ROLES = [
    {"new": "labeled_TC", "old": "unlabeled_TC"},
    {"new": "X_l_TC", "old": "X_n_TC"},
    {"ul": "ul_TC", "sl": "sl_TC", "uu": "un_TC", "su": "sn_TC"},
]
_DETECTION_COLUMN_PREFIXES = {
    "labeled_TC": ("total",),
    "X_l_TC": ("transcriptome", "X", "total"),
    "sl_TC": ("total", "spliced"),
}
_PREFERRED_ROLES: list[Roles] = [
    *({role: name + _ESTIMATE_SUFFIX for role, name in roles.items()} for roles in _DYNAST_ROLES),
    {"new": "new", "total": "total"},
    {"new": "new", "old": "old"},
    {"new": "labeled", "old": "unlabeled"},
    {"new": "labeled", "total": "total"},
    *_DYNAST_ROLES,
    {"new": "labeled_TC", "total": "total"},
    {"ul": "ul", "sl": "sl", "uu": "uu", "su": "su"},
    {"new": "new"},
    {"ul": "ul", "sl": "sl"},
]
_ROLE_SETS = list(dict.fromkeys(tuple(roles) for roles in _PREFERRED_ROLES))


def find_roles(adata: ad.AnnData, splicing: bool, layers: Roles | None) -> dict[str, str]:
    """Validate the user's `layers`, or else find the preferred layout that is present."""
    layer_names = [name for name in adata.layers if name is not None]
    role_sets = [roles for roles in _ROLE_SETS if "ul" in roles or not splicing]
    if layers is not None:
        _validate_roles(layers, role_sets, layer_names, has_x=adata.X is not None)
        return dict(layers)
    for roles in _PREFERRED_ROLES:
        if tuple(roles) in role_sets and set(roles.values()) <= set(layer_names):
            # dynast's division by a detection rate is capped, so it leaves single reads unchanged.
            raw_roles = _find_raw_layers(adata, roles)
            if raw_roles and find_detection_column(adata, raw_roles):
                return raw_roles
            return dict(roles)
    raise InputError(
        f"Expected layers of metabolic-labeling counts: {_format_role_sets(role_sets)}, or "
        f"dynast's names for them; the layers are {format_values(layer_names, 20)}. If they have "
        f"other names, pass them as in layers={dict.fromkeys(role_sets[0], '...')}."
    )


def get_control_mask(adata: ad.AnnData) -> Bool[np.ndarray, " cells"]:
    """Return the rows marked as unlabeled. A sample sheet supplies the flags as text."""
    flags = load_frame(adata.obs).get(CONTROL_COLUMN, [False] * adata.n_obs)
    return np.isin(np.asarray(flags).astype(str), ["True", "true", "TRUE"])


def is_corrected(adata: ad.AnnData, roles: Roles) -> bool:
    is_estimate = any(name.endswith(_ESTIMATE_SUFFIX) for name in roles.values())
    return is_estimate or bool(adata.uns.get(CORRECTED_KEY, False))


def find_detection_column(adata: ad.AnnData, roles: Roles) -> str | None:
    """Find the column of `obs` with dynast's detection rate ("alpha") for these layers."""
    prefixes = _DETECTION_COLUMN_PREFIXES.get(roles.get("new") or roles["sl"], ())
    columns = (f"{prefix}_TC_alpha" for prefix in prefixes)
    return next((column for column in columns if column in adata.obs), None)


def build_layout(adata: ad.AnnData, roles: Roles, splicing: bool) -> Layout:
    new, total = _group_new_layers(roles), _group_total_layers(roles)
    if total and (raw_roles := _find_raw_layers(adata, roles)):
        layout = Layout(_group_new_layers(raw_roles), _group_total_layers(raw_roles), new, total)
    elif roles.get("total") == "total" and ALL_READS_LAYER in adata.layers:
        layout = Layout(new, total, all_reads=((ALL_READS_LAYER,),))
    else:
        layout = Layout(new, total)
    return layout if splicing else layout.merge_channels()


def get_layer(adata: ad.AnnData, name: str) -> Matrix:
    return adata.X if name == "X" and name not in adata.layers else adata.layers[name]


def _validate_roles(
    layers: Roles, role_sets: list[tuple[str, ...]], layer_names: list[str], has_x: bool
) -> None:
    if not isinstance(layers, Mapping) or set(layers) not in map(set, role_sets):
        raise InputError(
            f"Expected layers= to be a dict with the keys {_format_role_sets(role_sets)}; "
            f"got {layers!r}."
        )
    available = {*layer_names, "X"} if has_x else set(layer_names)
    if missing := set(layers.values()) - available:
        raise InputError(
            f"Expected the layers {format_values(missing)}; "
            f"there are {format_values(layer_names, 20)}."
        )
    if len(set(layers.values())) < len(layers):
        raise InputError(f"Expected a different layer for each kind of count; got {layers!r}.")
    if len({name.endswith(_ESTIMATE_SUFFIX) for name in layers.values()}) > 1:
        raise InputError(
            f"Expected all layers or none to be dynast's estimates; got {layers!r}. An entry that "
            "dynast skipped is 0 in its estimates, and would read as unlabeled beside raw counts."
        )


def _format_role_sets(role_sets: list[tuple[str, ...]]) -> str:
    return " or ".join(f"({', '.join(roles)})" for roles in role_sets)


def _find_raw_layers(adata: ad.AnnData, roles: Roles) -> dict[str, str] | None:
    """Find the uncorrected counterparts of dynast's estimated layers."""
    raw_roles = {role: name.removesuffix(_ESTIMATE_SUFFIX) for role, name in roles.items()}
    are_present = all(name in adata.layers for name in raw_roles.values())
    return raw_roles if raw_roles != roles and are_present else None


def _group_new_layers(roles: Roles) -> LayerGroups:
    return ((roles["new"],),) if "new" in roles else ((roles["ul"],), (roles["sl"],))


def _group_total_layers(roles: Roles) -> LayerGroups:
    if "total" in roles:
        return ((roles["total"],),)
    return tuple((roles[new], roles[old]) for new, old in NEW_AND_OLD_ROLES if old in roles)
