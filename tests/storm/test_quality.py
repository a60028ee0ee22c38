import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import storm_jax as storm
from storm_jax.datasets.scenarios import CYCLE_PHASES

CYCLE = {"order": "cycle_position", "phase": "phase"}


@pytest.fixture(scope="module")
def cycle():
    adata = storm.datasets.simulate("cell_cycle", n_genes=400, depth=2300)
    storm.tl.fit(adata, duration="duration", method="steady_state")
    return storm.tl.velocity(adata)


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    layers = {name: rng.normal(size=(80, 6)) for name in ["Ms", "velocity"]}
    obs = pd.DataFrame({"order": rng.random(80)}).rename(str)
    graph = sparse.csr_matrix((rng.random((80, 80)) < 0.1) * (np.arange(80) > 0)[:, None] * 1.0)
    return ad.AnnData(obs=obs, layers=layers, obsp={"distances": graph})


def test_correctness_matches_brute_force(noise):
    position, order = noise.layers["Ms"], noise.obs["order"].to_numpy()
    distance = cdist(position + noise.layers["velocity"], position) + 1e9 * np.eye(80)
    advance = order[distance.argmin(axis=1)] - order
    np.testing.assert_array_equal(storm.tl.correctness(noise, order="order"), advance > 0)
    cyclic = storm.tl.correctness(noise, order="order", period=1)
    np.testing.assert_array_equal(cyclic, np.sin(2 * np.pi * advance) > 0)


def test_candidate_search_finds_the_nearest_cell_among_many_genes(cycle):
    position, order = cycle.layers["Ms"], cycle.obs["true_time"].to_numpy()
    distance = cdist(position + cycle.layers["velocity"], position) + 1e9 * np.eye(len(order))
    later = order[distance.argmin(axis=1)] > order
    assert (storm.tl.correctness(cycle, order="true_time") == later).mean() > 0.995


def test_consistency_matches_brute_force(noise):
    pairs, graph = np.corrcoef(noise.layers["velocity"]), noise.obsp["distances"].toarray() > 0
    expected = [
        row[edges].mean() if edges.any() else np.nan
        for row, edges in zip(pairs, graph, strict=True)
    ]
    np.testing.assert_allclose(storm.tl.consistency(noise), expected)


@pytest.mark.parametrize("basis", [None, "pca", "ring"])
def test_a_reversed_velocity_is_as_consistent_but_not_correct(cycle, basis):
    vel = cycle.copy()
    vel.obsm["X_ring"] = vel.obsm["X_pca"][:, :2]
    options = {"order": "cycle_position", "period": 1, "basis": basis}
    assert storm.tl.correctness(vel, **options).mean() > 0.7
    vel.layers["velocity"] *= -1
    assert storm.tl.correctness(vel, **options).mean() < 0.3
    assert storm.tl.consistency(vel, basis=basis).mean() > 0.6


def test_phases_on_a_circle_at_known_speed():
    turn = (np.arange(2000) + 0.5) / 2000
    ring = np.exp(2j * np.pi * turn)
    plane = {"Ms": ring, "velocity": ring * 2j * np.pi / 10}
    layers = {name: np.column_stack([z.real, z.imag]) for name, z in plane.items()}
    obs = pd.DataFrame({"cycle_position": turn, "phase": np.where(turn < 0.3, "z", "a")})
    vel = ad.AnnData(obs=obs.rename(str), layers=layers)
    table = storm.tl.phase_durations(vel, n_neighbors=40, **CYCLE)
    assert list(table["phase"]) == ["z", "a"]
    np.testing.assert_allclose(table["hours"], [2.9, 5.8], atol=0.05)
    np.testing.assert_allclose(table["covered"], [2.9 / 3, 5.8 / 7], atol=0.01)


def test_phase_durations_match_a_simulated_cycle(cycle):
    table = storm.tl.phase_durations(cycle, **CYCLE)
    assert list(table["phase"]) == list(CYCLE_PHASES)
    truth = table["covered"] * list(CYCLE_PHASES.values())
    np.testing.assert_allclose(table["hours"][:3], truth[:3], rtol=0.15)
    assert table["hours"].sum() == pytest.approx(truth.sum(), rel=0.1)


def test_phase_durations_raise_for_a_reversed_order(cycle):
    vel = cycle[::5].copy()
    vel.obs["cycle_position"] *= -1
    with pytest.raises(storm.InputError, match="lead along the order"):
        storm.tl.phase_durations(vel, **CYCLE)


def test_correctness_requires_an_ordered_column(cycle):
    vel = cycle.copy()
    with pytest.raises(storm.InputError, match="ordered=True"):
        storm.tl.correctness(vel, order="phase")
    vel.obs["phase"] = pd.Categorical(vel.obs["phase"], list(CYCLE_PHASES), ordered=True)
    assert storm.tl.correctness(vel, order="phase", period=5).any()
    with pytest.raises(storm.InputError, match="period"):
        storm.tl.correctness(vel, order="phase", period=1)
