"""Gillespie's algorithm: every molecule's birth, splicing and decay, one event at a time.

It uses none of the models' closed forms, so it is an independent test of them.
"""

from collections.abc import Sequence
from functools import partial

import anndata as ad
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike
from scipy import sparse

from _storm_common.compiling import enable_x64
from _storm_common.errors import InputError, require_integer
from _storm_common.memory import require_memory

_SPECIES = ("off", "on", "uu", "su", "ul", "sl")
# The reactant, the products and the rate. Transcription regenerates its reactant.
_REACTIONS = (
    ("off", "on", "k_on"),
    ("on", "off", "k_off"),
    ("on", "on uu", "alpha_before"),
    ("on", "on ul", "alpha_during"),
    ("uu", "su", "beta"),
    ("ul", "sl", "beta"),
    ("su", "", "gamma"),
    ("sl", "", "gamma"),
)
_REACTANT = np.array([_SPECIES.index(reactant) for reactant, _, _ in _REACTIONS])
_CHANGE = np.array(
    [
        [(x in products.split()) - (x == reactant) for x in _SPECIES]
        for reactant, products, _ in _REACTIONS
    ]
)
_MAX_EVENT_COUNT = 1e9


def gillespie(
    alpha: ArrayLike,
    gamma: ArrayLike,
    *,
    beta: ArrayLike | None = None,
    k_on: ArrayLike = 1.0,
    k_off: ArrayLike = 0.0,
    durations: Sequence[float] | np.ndarray = (1.0,),
    hours_before: float = 24.0,
    n_cells: int = 1000,
    seed: int = 0,
) -> ad.AnnData:
    """Simulate a labeling experiment exactly, molecule by molecule, with genes that switch.

    Each rate is per hour, and is one number or one for each gene. It is far slower than `simulate`.

    Parameters
    ----------
    alpha
        Transcription while the gene is on.
    gamma
        Degradation: of spliced RNA if there is a `beta`, and otherwise of all RNA.
    beta
        Splicing. With it the layers are `uu`, `ul`, `su` and `sl` instead of `new` and `total`.
    k_on, k_off
        Switching on and off. A gene is off with probability `k_off / (k_on + k_off)`, and follows
        the Switching model if both are slow beside the labeling.
    durations
        Labeling durations in hours, shared equally among the cells.
    hours_before
        How long the cells run, from no RNA, before the label is added.

    Returns
    -------
    Counts of molecules, so all size factors are 1, with `obs["duration"]` and the rates in `var`.
    """
    arguments = {"alpha": alpha, "gamma": gamma, "k_on": k_on, "k_off": k_off}
    rates = _validate_rates(arguments if beta is None else arguments | {"beta": beta})
    require_integer("n_cells", n_cells)
    if not (len(durations) and (np.asarray(durations) >= 0).all()):
        raise InputError(f"Expected one or more durations, none negative; got {durations!r}.")
    if not hours_before >= 0:
        raise InputError(f"Expected hours_before of at least 0; got {hours_before!r}.")
    duration = np.resize(np.asarray(durations, dtype=float), n_cells)
    require_memory(200 * n_cells * len(rates), "The simulation", "Lower n_cells.")
    mean_alpha = rates["alpha"] * rates["k_on"] / (rates["k_on"] + rates["k_off"])
    events_per_hour = (3 * mean_alpha + 2 * rates[["k_on", "k_off"]].min(axis=1)).sum()
    if not (event_count := events_per_hour * (hours_before + duration).sum()) <= _MAX_EVENT_COUNT:
        raise InputError(
            f"Expected at most {_MAX_EVENT_COUNT:.0e} events; this needs about {event_count:.0e}. "
            "Lower n_cells or hours_before, or use storm.datasets.simulate."
        )

    # Each gene in each cell is one run.
    runs = {name: np.repeat(rates[name].to_numpy(), n_cells) for name in rates}
    runs |= {"duration": np.tile(duration, len(rates)), "index": np.arange(len(rates) * n_cells)}
    with enable_x64():
        molecules = np.asarray(_simulate_runs(seed, hours_before, runs))
    molecules = molecules.reshape(len(rates), n_cells, -1).T
    uu, su, ul, sl = (sparse.csr_matrix(x, dtype=np.float32) for x in molecules[2:])
    total = uu + su + ul + sl
    layers = {"new": ul + sl, "total": total}
    if beta is not None:
        layers = {"uu": uu, "ul": ul, "su": su, "sl": sl}
        rates = rates.rename(columns={"gamma": "gamma_s"})
    obs = pd.DataFrame({"duration": duration}).rename("cell{}".format)
    return ad.AnnData(
        total.copy(), obs, rates.add_prefix("true_").rename("gene{}".format), layers=layers
    )


def _validate_rates(arguments: dict[str, ArrayLike]) -> pd.DataFrame:
    try:
        columns = np.broadcast_arrays(*(np.atleast_1d(x).astype(float) for x in arguments.values()))
        rates = pd.DataFrame(dict(zip(arguments, columns, strict=True)))
    except ValueError as error:
        shapes = {name: np.shape(value) for name, value in arguments.items()}
        raise InputError(
            f"Expected each rate to be one number, or one for each gene; the shapes are {shapes}."
        ) from error
    for name, values in rates.items():
        if rates.empty or not (np.isfinite(values) & (values >= 0)).all():
            raise InputError(f"Expected finite {name}, none negative; got {arguments[name]!r}.")
    if not (rates["k_on"] + rates["k_off"] > 0).all():
        raise InputError("Expected k_on or k_off above 0 for each gene; both are 0.")
    return rates


@jax.jit
def _simulate_runs(
    seed: Array, hours_before: Array, runs: dict[str, Array]
) -> Int[Array, "runs species"]:
    """Sequential, because under `vmap` every run would take as long as the longest."""
    return jax.lax.map(partial(_simulate_run, seed, hours_before), runs)


def _simulate_run(
    seed: Array, hours_before: Array, run: dict[str, Array]
) -> Int[Array, " species"]:
    state_key, *keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), run["index"]), 3)
    on = jax.random.bernoulli(state_key, run["k_on"] / (run["k_on"] + run["k_off"]))
    state = jnp.array([~on, on, 0, 0, 0, 0], dtype=int)
    # Without splicing, RNA leaves the first pool at gamma, and the second pool is not counted.
    rates = {"beta": run["gamma"]} | run
    for key, hours, is_labeling in zip(keys, (hours_before, run["duration"]), (0, 1), strict=True):
        rates |= {
            "alpha_before": run["alpha"] * (1 - is_labeling),
            "alpha_during": run["alpha"] * is_labeling,
        }
        state = _simulate_interval(
            key, state, jnp.stack([rates[name] for *_, name in _REACTIONS]), hours
        )
    return state if "beta" in run else state * np.array([x[0] != "s" for x in _SPECIES])


def _simulate_interval(
    key: PRNGKeyArray,
    state: Int[Array, " species"],
    rates: Float[Array, " reactions"],
    hours: Array,
) -> Int[Array, " species"]:
    def apply_next_event(
        carry: tuple[PRNGKeyArray, Array, Array],
    ) -> tuple[PRNGKeyArray, Array, Array]:
        key, state, time = carry
        key, event_key = jax.random.split(key)
        wait_draw, reaction_draw = jax.random.uniform(event_key, (2,), minval=1e-300)
        propensity = jnp.cumsum(rates * state[_REACTANT])
        time -= jnp.log(wait_draw) / propensity[-1]
        change = jnp.asarray(_CHANGE)[(propensity < reaction_draw * propensity[-1]).sum()]
        return key, state + change * (time < hours), time

    start = (key, state, jnp.zeros(()))
    return jax.lax.while_loop(lambda carry: carry[2] < hours, apply_next_event, start)[1]
