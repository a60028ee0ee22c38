import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import cshmm_jax as cshmm
from cshmm_jax.model.fates import compute_fate_prior


def test_fate_prior_multiplies_branch_shares():
    prior = compute_fate_prior(np.array([-1, 0, 0, 1, 1]), np.array([50, 20, 40, 30, 10]))
    expected = [[0.4, 0.45, 0.15], [0, 0.75, 0.25], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(prior, expected, atol=1e-4)


def test_unbiased_progenitors_get_branch_shares(fitted):
    fates, obs = fitted.obsm["cshmm_fates"], fitted.obs
    assert list(fates) == ["1", "2"]
    np.testing.assert_allclose(fates.sum(axis=1), 1)
    share = np.mean(obs["cshmm_path"][obs["cshmm_path"] != 0] == 1)
    np.testing.assert_allclose(fates["1"][obs["true_pseudotime"] < 0.7], share, atol=0.2)
    assert fates["1"][(obs["cshmm_path"] == 1) & (obs["cshmm_t"] > 0.3)].min() > 0.99


def test_fates_predict_primed_progenitors(fitted, course):
    change, future = fitted.uns["cshmm"]["change"], np.arange(500) % 2 == 0
    early = (course.obs["true_pseudotime"] < 0.7).to_numpy()
    course.X += np.outer(early * (future - 0.5), 0.15 * (change[1] - change[2]))
    tree = cshmm.Tree([-1, 0, 0], fitted.obs["cshmm_path"].astype(int))
    cshmm.tl.fit(course, init=tree, search=False)
    query = course[early].copy()
    cshmm.tl.predict(query, reference=course)
    for fates in (course.obsm["cshmm_fates"][early], query.obsm["cshmm_fates"]):
        assert roc_auc_score(future[early], fates["1"]) > 0.95


def test_distance_equals_arc_length(fitted):
    model, t = cshmm.tl.fitted_model(fitted), np.linspace(0, 1, 400)
    for cell in fitted.obs.head(8).itertuples():
        intervals = [(cell.cshmm_path, t * cell.cshmm_t)] + [(0, t)] * (cell.cshmm_path > 0)
        steps = np.vstack([np.diff(cshmm.mean(model, *value), axis=0) for value in intervals])
        assert cell.cshmm_distance == pytest.approx(np.linalg.norm(steps, axis=1).sum(), rel=0.01)
