import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import cshmm_jax as cshmm

EDGES = [("stem", "left"), ("stem", "right")]


@pytest.fixture
def labels(course):
    return course.obs["true_path"].cat.rename_categories(["stem", "left", "right"])


def test_tree_is_built_from_labels_and_edges():
    labels = pd.Series(["c", None, "other", "b", "d"], list("vwxyz"))
    tree = cshmm.Tree.from_labels(labels, [("b", "c"), ("a", "b"), ("b", "d"), ("b", "c")])
    assert tree.names == ("a", "c", "b", "d")
    assert list(tree.parent) == [-1, 2, 0, 2]
    assert tree.path.to_dict() == {"v": 1, "w": -1, "x": -1, "y": 2, "z": 3}


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("stem", "left"), ("Stem", "right")], "Use one spelling"),
        ([("Stem", "left"), ("Stem", "right")], "Use one spelling"),
        ([("stem", "left"), ("ancestor", "right")], "several types with no parent"),
        ([*EDGES, ("left", "right")], "one parent"),
        ([*EDGES, ("x", "y"), ("y", "x")], "no cycle"),
        ([("stem", "neuron")], "none has 'neuron'"),
        (["stem", "left"], "pairs"),
    ],
)
def test_from_labels_rejects_invalid_edges(labels, edges, message):
    with pytest.raises(cshmm.InputError, match=message):
        cshmm.Tree.from_labels(labels, edges)


def test_hold_labels_fixes_only_labeled_cells(course, labels):
    truth = labels.cat.codes.to_numpy().copy()
    labels.iloc[:10], labels.iloc[250:] = "left", np.nan
    cshmm.tl.fit(course, init=cshmm.Tree.from_labels(labels[::-1], EDGES), hold_labels=True)
    path = course.obs["cshmm_path"].to_numpy(dtype=int)
    np.testing.assert_array_equal(path[:250], labels.cat.codes[:250])
    assert np.mean(path[250:] == truth[250:]) > 0.9
    assert list(course.uns["cshmm"]["path_names"]) == ["stem", "left", "right"]


def test_path_names_follow_an_initial_tree_that_the_search_keeps(course, labels):
    for edges in (EDGES, EDGES[::-1]):
        cshmm.tl.fit(course, init=cshmm.Tree.from_labels(labels, edges))
        names = course.uns["cshmm"]["path_names"][course.obs["cshmm_path"].to_numpy(dtype=int)]
        assert np.mean(names == labels) > 0.9


def test_root_replaces_sampling_times(course):
    root = course.obs["true_pseudotime"] < 0.2
    cshmm.tl.fit(course, time=None, root=root[::-1])
    assert adjusted_rand_score(course.obs["true_path"], course.obs["cshmm_path"]) > 0.8
    assert course.obs["cshmm_pseudotime"].corr(course.obs["true_pseudotime"]) > 0.97
    cshmm.tl.bootstrap(course, n_resamples=1)
    assert course.uns["cshmm"]["support"]["branch_support"].min() == 1


@pytest.mark.parametrize("edit", ["prune", "merge"])
def test_editing_removes_false_branch(course, targets, edit):
    truth = course.obs["true_path"].to_numpy(dtype=int)
    path = np.where((truth == 2) & (np.arange(500) % 2 == 0), 3, truth)
    cshmm.tl.fit(course, targets=targets, init=cshmm.Tree([-1, 0, 0, 0], path), search=False)
    getattr(cshmm.tl, edit)(course, *([2] if edit == "prune" else [2, 3]), key_added="edited")
    assert list(course.uns["edited"]["parent"]) == [-1, 0, 0]
    assert np.mean(course.obs["edited_path"].astype(int) == truth) > 0.9
    assert set(course.uns["edited"]["tfs"]["tf"]) == set(course.uns["true_tfs"]["tf"])
    assert len(course.uns["cshmm"]["parent"]) == 4


def test_editing_rejects_invalid_paths(fitted):
    with pytest.raises(cshmm.InputError, match="is the root"):
        cshmm.tl.prune(fitted, 0)
    with pytest.raises(cshmm.InputError, match="not one below"):
        cshmm.tl.merge(fitted, 0, 1)


@pytest.mark.slow
def test_n_clusters_without_times_clusters_non_root_cells(course):
    root = course.obs["true_path"] == 0
    cshmm.tl.fit(course, time=None, root=root, n_clusters=1, search=False)
    assert list(course.uns["cshmm"]["parent"]) == [-1, 0]


@pytest.mark.slow
def test_single_path_starts_at_root_and_has_tfs(course, targets):
    line = course[course.obs["true_path"] == 1].copy()
    line.obs["time"], tree = 0, cshmm.Tree([-1], np.zeros(line.n_obs))
    with pytest.raises(cshmm.InputError, match="several paths"):
        cshmm.tl.fit(line, init=tree)
    cshmm.tl.fit(line, root=line.obs["true_t"] < 0.2, init=tree, search=False, targets=targets)
    assert line.obs["cshmm_t"].corr(line.obs["true_t"]) > 0.95
    planted = line.uns["true_tfs"].query("path == 1")["tf"]
    assert set(line.uns["cshmm"]["tfs"]["tf"]) == set(planted)


@pytest.mark.slow
def test_merge_into_single_path_preserves_order(course):
    line = course[course.obs["true_path"] != 2].copy()
    tree = cshmm.Tree([-1, 0], line.obs["true_path"].astype(int))
    cshmm.tl.fit(line, time=None, init=tree, search=False)
    cshmm.tl.merge(line, 1, into=0)
    assert line.obs["cshmm_t"].corr(line.obs["true_pseudotime"]) > 0.95


def test_search_false_keeps_the_initial_path_numbers(course):
    renumbered = np.array([2, 0, 1])[course.obs["true_path"].to_numpy(dtype=int)]
    cshmm.tl.fit(course, init=cshmm.Tree([2, 2, -1], renumbered), search=False)
    np.testing.assert_array_equal(course.uns["cshmm"]["parent"], [2, 2, -1])
    assert np.mean(course.obs["cshmm_path"].astype(int) == renumbered) > 0.9


def test_initial_tree_may_have_unassigned_cells_and_empty_paths(course):
    half = course.obs["true_path"].astype(int).iloc[::-2]
    cshmm.tl.fit(course, init=cshmm.Tree([-1, 0, 0, 1], half))
    np.testing.assert_array_equal(course.uns["cshmm"]["parent"], [-1, 0, 0])


def test_n_clusters_sets_the_paths_of_each_time(course):
    cshmm.tl.fit(course, n_clusters=2, search=False)
    np.testing.assert_array_equal(course.uns["cshmm"]["parent"], [-1, 0, 0])


def test_from_labels_builds_a_forest():
    tree = cshmm.Tree.from_labels(list("abcd"), [("a", "b"), ("c", "d")])
    assert tree.names == ("a", "c", "b", "d")
    assert list(tree.parent) == [-1, -1, 0, 1]


def test_terminal_cells_name_their_leaves_and_stay_on_them(course, labels):
    course.obs["fate"] = labels.where((labels != "stem") & (course.obs["true_t"] > 0.8))
    cshmm.tl.fit(course, terminal="fate")
    names = course.uns["cshmm"]["path_names"][course.obs["cshmm_path"].to_numpy(dtype=int)]
    is_known = course.obs["fate"].notna()
    np.testing.assert_array_equal(names[is_known], labels[is_known])
    assert np.mean(np.where(names == "", "stem", names) == labels) > 0.9
    cshmm.tl.bootstrap(course, n_resamples=1)
    assert course.uns["cshmm"]["support"]["branch_support"].min() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terminal": "absent"}, "terminal to name a column"),
        ({"terminal": "true_path"}, "be missing for all other cells"),
        ({"terminal": "fate", "root": np.arange(500) < 100}, "also have a fate"),
        ({"terminal": "fate", "n_clusters": 2}, "cannot be combined"),
    ],
)
def test_fit_rejects_invalid_terminal(course, labels, options, message):
    course.obs["fate"] = labels.where(labels != "stem")
    with pytest.raises(cshmm.InputError, match=message):
        cshmm.tl.fit(course, **options)
    assert "cshmm" not in course.uns
