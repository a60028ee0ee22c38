import numpy as np
import pytest

import cshmm_jax as cshmm


@pytest.fixture
def fit_and_get_warnings(caplog):
    def fit_tree(adata, parent, path):
        cshmm.tl.fit(adata, init=cshmm.Tree(parent, path), hold_labels=True)
        assert all(warning in caplog.text for warning in adata.uns["cshmm"]["warnings"])
        return adata.uns["cshmm"]["warnings"]

    return fit_tree


def test_correct_tree_has_no_warning(course, fit_and_get_warnings):
    course.obs["batch"] = np.arange(500) % 3
    assert fit_and_get_warnings(course, [-1, 0, 0], course.obs["true_path"].astype(int)) == []


def test_fit_warns_of_reversing_path(course, fit_and_get_warnings):
    path = course.obs["true_path"].to_numpy(dtype=int)
    path = np.where((path == 2) & (course.obs["true_t"] < 0.3), 3, path)
    assert any(
        "Path 3 may run backward: its genes" in message
        for message in fit_and_get_warnings(course, [-1, 0, 0, 2], path)
    )


def test_fit_warns_of_path_sampled_before_parent(course, fit_and_get_warnings):
    messages = fit_and_get_warnings(course, [1, -1, 0], course.obs["true_path"].astype(int))
    assert any("Path 0 may run backward: its cells" in message for message in messages)


def test_fit_warns_of_early_leaf(course, fit_and_get_warnings):
    path = course.obs["true_path"].astype(int)
    course.obs["time"] += (path == 1) & (course.obs["true_t"] > 0.6)
    (message,) = fit_and_get_warnings(course, [-1, 0, 0], path)
    assert message.startswith("Path 2 ends early")


def test_fit_warns_of_single_batch_path_unless_confounded(course, fit_and_get_warnings):
    path = course.obs["true_path"].astype(int)
    course.obs["batch"] = course.obs["time"]
    assert fit_and_get_warnings(course, [-1, 0, 0], path) == []
    course.obs["batch"] = np.where(path == 2, 0, np.arange(500) % 3)
    (message,) = fit_and_get_warnings(course, [-1, 0, 0], path)
    assert message.startswith("Path 2 holds a single batch")
