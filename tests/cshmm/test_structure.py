"""The search for the tree, on arrays."""

from itertools import product

import numpy as np
import pytest
from cshmm_snapshots import simulate_continuum, simulate_fork, simulate_transient_progenitor
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm
from _storm_common.forests import build_ancestor_matrix
from cshmm_jax.model.tree import Trajectory, find_leaves, is_forest
from cshmm_jax.structure.clustering import Embedding, compute_squared_hull_distance
from cshmm_jax.structure.consensus import (
    build_consensus,
    compute_agreement,
    find_recurring_branches,
)
from cshmm_jax.structure.rough_tree import Annotations, Tuning, find_minimum_arborescence
from cshmm_jax.structure.search import search_forest


def get_topology(parent, node=-1):
    children = np.flatnonzero(np.asarray(parent) == node)
    return sorted(get_topology(parent, child) for child in children)


def get_true_tree(adata):
    path, t = adata.obs["true_path"].to_numpy(dtype=int), adata.obs["true_t"].to_numpy()
    return Trajectory(adata.uns["true_parent"], path, t)


def build_uniform_tree(parent, sizes=40):
    path = np.arange(len(parent)).repeat(sizes)
    return Trajectory(np.array(parent), path, np.linspace(0, 1, len(path))).rank_cells()


@pytest.fixture(scope="module")
def two_forks():
    return cshmm.datasets.simulate(1000, 1000)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        {"parent": [-1, 0, 1]},
        {"parent": [-1, 0, 0, 0]},
        {"parent": [-1, 0, 0, 0], "share": [1, 1, 1, 0.1]},
        {"parent": [-1, 0, 0], "dropout": 0.2},
        {"parent": [-1, 0, 0], "depth": 1000},
    ],
    ids=["line", "three-way", "small-branch", "dropouts", "umis"],
)
def test_fit_recovers_simulated_tree(scenario):
    adata, _ = cshmm.datasets.simulate(1000, 1000, **scenario)
    cshmm.tl.fit(adata)
    assert get_topology(adata.uns["cshmm"]["parent"]) == get_topology(scenario["parent"])
    assert adjusted_rand_score(adata.obs["true_path"], adata.obs["cshmm_path"]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "nuisance", [{"lag": 1.0}, {"gap": 0.6}, {"cell_cycle": 2.0}, {"stress": 1.0}], ids=str
)
def test_search_recovers_fates_despite_nuisance(nuisance, run_search):
    adata, _ = cshmm.datasets.simulate(1000, 1000, depth=2000, **nuisance)
    tree = run_search(adata).trajectory
    assert (len(find_leaves(tree.parent)), np.sum(tree.parent < 0)) == (4, 1)
    assert find_recurring_branches(get_true_tree(adata), tree).all()


def test_search_starts_from_one_root_cell(two_forks, run_search):
    pseudotime = two_forks.obs["true_pseudotime"].to_numpy()
    tree = run_search(two_forks, root=pseudotime == pseudotime.min()).trajectory
    assert find_recurring_branches(get_true_tree(two_forks), tree).all()
    assert np.corrcoef(tree.pseudotime, pseudotime)[0, 1] > 0.9


def test_search_separates_the_ends_of_a_continuum(run_search):
    adata = simulate_continuum(0)
    tree = run_search(adata, root=adata.obs["root"]).trajectory
    paths = {np.bincount(tree.path[adata.obs["label"] == fate]).argmax() for fate in "AB"}
    assert paths == set(find_leaves(tree.parent))


def test_search_keeps_a_transient_progenitor_on_the_trunk(run_search):
    adata = simulate_transient_progenitor(0, retained=0.7)
    tree = run_search(adata, root=adata.obs["root"]).trajectory
    leaves = find_leaves(tree.parent)
    is_trunk = build_ancestor_matrix(tree.parent)[leaves].all(axis=0)
    assert len(leaves) == 2
    assert is_trunk[tree.path[adata.obs["label"] == "progenitor"]].all()


@pytest.mark.parametrize(("angle", "n_paths"), [(150, 1), (75, 2)])
def test_search_cuts_a_line_only_at_a_sharp_bend(angle, n_paths):
    rng = np.random.default_rng(0)
    position, zeros = rng.uniform(-25, 25, 400), np.zeros(400, dtype=int)
    direction = np.where(position < 0, 0, np.radians(angle))
    points = rng.normal(size=(400, 5))
    points[:, :2] += np.abs(position)[:, None] * np.c_[np.cos(direction), np.sin(direction)]
    annotations = Annotations(zeros, np.where(position < -20, 0, 1), zeros - 1, 400.0)
    tree = search_forest(Embedding(points, 400.0), annotations, Tuning()).trajectory
    assert list(tree.parent) == list(range(-1, n_paths - 1))
    assert np.mean(tree.path == (position > 0) * (n_paths - 1)) > 0.85


def test_search_repairs_merged_branches_and_a_wrong_parent(two_forks, run_search):
    truth = get_true_tree(two_forks)
    init = Trajectory(np.array([-1, 0, 0, 1, 2, 2]), truth.path.clip(max=5), truth.t)
    result = run_search(two_forks, init=init)
    assert get_topology(result.trajectory.parent) == get_topology(truth.parent)
    assert find_recurring_branches(truth, result.trajectory).all()
    assert (result.name_index == -1).all()


def test_search_keeps_the_paths_of_a_correct_initial_tree(two_forks, run_search):
    truth = get_true_tree(two_forks)
    path = np.where((truth.path == 6) & (truth.t > 0.5), 7, truth.path)
    result = run_search(two_forks, init=Trajectory(np.append(truth.parent, 6), path, truth.t))
    np.testing.assert_array_equal(result.name_index[result.trajectory.path], path)


def test_known_fates_separate_a_fork_that_is_too_weak_for_the_search(run_search):
    adata = simulate_fork(0, strength=0.45)
    label = adata.obs["label"].to_numpy()
    assert len(find_leaves(run_search(adata).trajectory.parent)) == 1
    is_known = (adata.obs["progress"] > 0.9).to_numpy()
    result = run_search(adata, terminal=np.where(is_known, label == "B", -1))
    fate = result.name_index[result.trajectory.path]
    is_mature = ~is_known & (adata.obs["progress"] > 0.8).to_numpy() & (fate >= 0)
    assert sorted(result.name_index[find_leaves(result.trajectory.parent)]) == [0, 1]
    assert np.mean(fate[is_mature] == (label[is_mature] == "B")) > 0.8


def test_branch_recurs_regardless_of_cuts_but_not_under_another_fork(two_forks):
    truth = get_true_tree(two_forks)
    late_forks = np.where(truth.t < 0.4, np.maximum(truth.parent, 0)[truth.path], truth.path)
    assert find_recurring_branches(truth, truth._replace(path=late_forks)).all()
    regrafted = truth._replace(parent=np.array([-1, 0, 0, 1, 2, 2, 2]))
    np.testing.assert_array_equal(find_recurring_branches(truth, regrafted), [1, 0, 0, 1, 1, 1, 1])
    chained = truth._replace(parent=np.array([-1, 0, 0, 1, 3, 2, 2]))
    np.testing.assert_array_equal(find_recurring_branches(truth, chained), [1, 1, 1, 0, 0, 1, 1])


@pytest.mark.parametrize("destination", [0, 2], ids=["leaf-of-progenitors", "small-neighbor"])
def test_one_false_leaf_does_not_erase_the_other_branches(destination):
    original = build_uniform_tree([-1, 0, 0, 0], [300, 300, 300, 25])
    path = np.where(original.path == 3, destination, original.path)
    other = Trajectory(np.array([-1, 0, 0]), path, original.t)
    np.testing.assert_array_equal(find_recurring_branches(original, other), [1, 1, 1, 0])


def test_agreement_counts_the_rough_trees_that_have_a_branch():
    tree = build_uniform_tree([-1, 0, 0, 0])
    without_leaf = Trajectory(np.array([-1, 0, 0]), np.where(tree.path == 3, 0, tree.path), tree.t)
    late_fork = tree._replace(path=np.where(tree.t < 0.3, 0, tree.path))
    agreement = compute_agreement(tree, [tree, tree, late_fork, without_leaf])
    expected = np.eye(4)
    expected[3] = [0.25, 0, 0, 0.75]
    np.testing.assert_allclose(agreement, expected[:, None].repeat(agreement.shape[1], axis=1))


def test_agreement_is_low_for_cells_of_a_branch_that_the_tree_lacks():
    fork = build_uniform_tree([-1, 0, 0])
    line = Trajectory(np.array([-1]), 0 * fork.path, fork.path + fork.t)
    # Path 1 of the fork holds two thirds of each middle bin of the line.
    np.testing.assert_allclose(compute_agreement(line, [line, fork])[0, :, 0], [1, 2 / 3, 2 / 3, 1])


def test_consensus_follows_the_majority():
    majority = build_uniform_tree([-1, 0, 0, 1, 1, 3, 3, 4, 4], 20)
    minority = majority._replace(parent=np.array([-1, 0, 1, 1, 2, 3, 5, 4, 0]))
    consensus = build_consensus([majority, minority], np.array([0.7, 0.3]), min_fate_size=5)
    assert get_topology(consensus.parent) == get_topology(majority.parent)
    assert adjusted_rand_score(majority.path, consensus.path) == 1


@pytest.mark.parametrize("seed", range(4))
def test_minimum_arborescence_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    cost, root, others = rng.random((5, 5)), 2, [0, 1, 3, 4]
    cost = cost + cost.T + 0.3 * rng.random((5, 5))  # Nearly symmetric costs produce cycles.
    candidates = (np.insert(choice, root, -1) for choice in product(range(5), repeat=4))
    best = min(filter(is_forest, candidates), key=lambda parent: cost[parent[others], others].sum())
    np.testing.assert_array_equal(find_minimum_arborescence(cost, root), best)


@pytest.mark.parametrize(("point", "expected"), [((1, 1), 0), ((3, 3), 2), ((-3, -4), 25)])
def test_hull_distance_of_a_triangle(point, expected):
    vertices = np.array([[0.0, 0], [4, 0], [0, 4]])
    distance = compute_squared_hull_distance(np.array(point, dtype=float), vertices)
    assert distance == pytest.approx(expected, abs=0.01)


def test_duplicates_of_a_cell_count_once(course):
    x = course.X[:100].repeat(5, axis=0)
    x = x + np.random.default_rng(0).normal(0, 0.3, x.shape)
    assert Embedding.from_expression(x).n_distinct == pytest.approx(100, abs=5)
    assert Embedding.from_expression(course.X).n_distinct == 500
