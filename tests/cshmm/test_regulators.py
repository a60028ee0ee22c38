import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact, norm, ttest_ind
from sklearn.linear_model import LogisticRegression

import cshmm_jax as cshmm
from cshmm_jax.regulators.assignment import estimate_change_probability
from cshmm_jax.regulators.evidence import (
    compute_gene_scores,
    compute_saddlepoint_z,
    drop_spillover,
    rank_by_enrichment,
    rank_by_targets,
)
from cshmm_jax.regulators.network import Network

GENES = pd.Index([f"G{number}" for number in range(2000)])


def draw_network(rng, popularity=None, sizes=(30,) * 200):
    """The TFs are the first genes."""
    targets = [rng.choice(GENES, size, replace=False, p=popularity) for size in sizes]
    edges = {"source": GENES[: len(sizes)].repeat(sizes), "target": np.concatenate(targets)}
    return Network.match(pd.DataFrame(edges).assign(weight=1.0), GENES, GENES)


def rank_tfs(network, change, abundance):
    tests = rank_by_targets(
        network, compute_gene_scores(change[None], abundance), network.is_testable[None]
    )
    return tests.set_index("tf")


def test_fit_recovers_tfs_with_onsets_and_directions(fitted):
    called = fitted.uns["cshmm"]["tfs"]
    both = called.merge(fitted.uns["true_tfs"], on="tf", suffixes=("", "_true"))
    assert len(both) == len(called) == 4
    assert (both["direction"] == both["direction_true"]).all()
    assert (both["onset"] - both["onset_true"]).abs().mean() < 0.05
    assert both["onset_true"].between(both["onset_low"], both["onset_high"]).all()


def test_target_onset_is_the_minimum_over_its_tfs(fitted, targets):
    fit = fitted.uns["cshmm"]
    expected = fit["tfs"].merge(targets, left_on="tf", right_on="source")
    expected = expected.pivot_table("onset", "path", "target", aggfunc="min")
    expected = expected.reindex(index=range(3), columns=fit["genes"]).fillna(0)
    np.testing.assert_allclose(fit["onset"], expected.clip(lower=0), atol=1e-6)


def test_enrichment_matches_fisher_test(course, targets):
    network = Network.match(targets, course.var_names, course.var_names)
    changed = np.random.default_rng(0).random(course.n_vars) < 0.3
    targeted = course.var_names.isin(targets["target"])
    tests = rank_by_enrichment(
        network, changed[None], network.is_testable[None], 1.0 * changed[None]
    )
    assert len(tests) == 20
    for row in tests.itertuples():
        is_target = course.var_names.isin(
            targets["target"][targets["source"] == network.tfs[row.tf]]
        )
        table = pd.crosstab(is_target[targeted], changed[targeted])
        assert row.p_value == pytest.approx(fisher_exact(table, alternative="greater").pvalue)


def test_change_probability_matches_scikit_learn():
    rng = np.random.default_rng(0)
    is_target = rng.random((400, 4)) < 0.3
    changed = rng.random(400) < 1 / (1 + np.exp(1 - is_target @ [2, 1, 0, -1]))
    actual, targeted = estimate_change_probability(is_target, changed), is_target.any(axis=1)
    reference = LogisticRegression(tol=1e-12, solver="newton-cg").fit(
        is_target[targeted], changed[targeted]
    )
    np.testing.assert_allclose(
        actual[targeted], reference.predict_proba(is_target[targeted])[:, 1], atol=1e-4
    )
    assert not actual[~targeted].any()


@pytest.mark.parametrize("outcome", [True, False])
def test_change_probability_handles_constant_outcomes(outcome):
    actual = estimate_change_probability(
        np.eye(3, dtype=bool).repeat(20, axis=0), np.full(60, outcome)
    )
    np.testing.assert_allclose(actual, outcome, atol=1e-4)


def test_saddlepoint_matches_monte_carlo_tails():
    rng = np.random.default_rng(0)
    values = (rng.standard_t(2, 1000) * (rng.random(1000) < 0.3)).clip(-4, 4)
    values -= values.mean()
    sums = rng.choice(values, (400_000, 6)) @ [1, 1, 1, 1, 1, -1]
    tails = np.array([1e-4, 1e-3, 1 - 1e-3, 1 - 1e-4])
    totals, share = np.quantile(sums, tails), np.full(1000, 1e-3)
    z = compute_saddlepoint_z(totals, np.full(4, 5), np.full(4, 1), values, share)
    np.testing.assert_allclose(z, norm.ppf(tails), atol=0.2)
    assert np.abs(totals / sums.std() - norm.ppf(tails)).min() > 0.6


def test_shift_of_abundant_genes_calls_no_tf():
    rng = np.random.default_rng(0)
    network = draw_network(rng)
    abundance, change = rng.random(2000), rng.normal(0, 0.1, 2000)
    abundance[network.get_targets(0)[0]] = rng.uniform(0.95, 1, 30)
    change[abundance > 0.9] -= 1
    change[network.get_targets(1)[0]] += 0.3
    tests = rank_tfs(network, change, abundance)
    assert list(tests.index[tests["q_value"] < 0.05]) == [1]


def test_response_of_hub_targets_calls_no_tf():
    rng = np.random.default_rng(0)
    popular = np.arange(2000) >= 1900
    network = draw_network(rng, (1 + 19 * popular) / 3900, sizes=(60,) * 200)
    change = rng.normal(popular, 1)
    assert rank_tfs(network, change, rng.random(2000))["q_value"].min() > 0.05


def test_tf_gene_score_weights_the_target_test():
    rng = np.random.default_rng(0)
    network, abundance, change = draw_network(rng), rng.random(2000), rng.normal(size=2000)
    change[network.get_targets(0)[0]] += 1
    change[network.modelled_index[1]], p_values = 10, []
    for tf_change in (-3, 0, 3):
        change[network.modelled_index[0]] = tf_change
        tests = rank_tfs(network, change, abundance)
        p_values.append(tests.loc[0, "p_value"])
    assert p_values[0] > p_values[1] > p_values[2]
    assert tests.loc[1, "q_value"] > 0.05


def test_drop_spillover_removes_weak_adjacent_calls():
    tests = pd.DataFrame({"contrast": [0, 1, 2, 3, 4], "tf": 0, "score": [3, 10, 6, -3, 4]})
    kept = drop_spillover(tests, parent=np.array([-1, 0, 1, 1, 0]))
    assert list(kept["contrast"]) == [1, 2, 3, 4]


def test_fit_calls_no_tf_with_too_few_targets(course, targets):
    cshmm.tl.fit(course, targets=targets.groupby("source").head(2))
    assert course.uns["cshmm"]["tfs"].empty


def test_fit_matches_targets_to_gene_symbols(course, targets, assert_same_fit):
    course.var["gene_symbols"] = course.var_names
    course.var_names = [f"ENSG{number:011}" for number in range(course.n_vars)]
    cshmm.tl.fit(course, targets=targets)
    assert_same_fit(course)
    assert cshmm.tl.tf_activity(course).shape == (500, 20)


def test_tfs_with_identical_targets_share_one_row(course, targets):
    active = course.uns["true_tfs"]["tf"][0]
    duplicates = [
        targets[targets["source"] == active].assign(source=f"TFcopy{i}") for i in range(12)
    ]
    cshmm.tl.fit(course, targets=pd.concat([targets, *duplicates]))
    tfs = course.uns["cshmm"]["tfs"].set_index("tf")
    assert len(tfs) == 4
    assert len(tfs.loc[active, "same_targets"].split(", ")) == 12


def test_fit_excludes_unexpressed_tfs(course, targets):
    silent, active = course.uns["true_tfs"]["tf"][:2]
    course.var_names = [silent, active, *course.var_names[2:]]
    course.X = course.X.clip(0)
    course.X[:, 0] = 0
    cshmm.tl.fit(course, targets=targets)
    tfs = course.uns["cshmm"]["tfs"].set_index("tf")
    assert silent not in tfs.index
    assert list(tfs.index[tfs["measured"]]) == [active]


def test_permuted_table_calls_no_tf_and_logs_near_misses(course, targets, caplog):
    targets["target"] = np.random.default_rng(0).permutation(targets["target"])
    cshmm.tl.fit(course, targets=targets)
    assert course.uns["cshmm"]["tfs"].empty
    assert course.uns["cshmm"]["near_misses"]["tf"][0] in caplog.text


def test_paper_rules_use_t_test_and_p_value(course, targets):
    cshmm.tl.fit(course, targets=targets, changed_genes="t-test", tf_cutoff="p_value")
    fit, path = course.uns["cshmm"], course.obs["cshmm_path"]
    assert len(fit["tfs"]) >= 3
    assert fit["tfs"]["p_value"].max() <= 0.05 < fit["near_misses"]["p_value"].min()
    for tf in fit["tfs"].itertuples():
        x = course.to_df()[targets["target"][targets["source"] == tf.tf]].astype(float)
        on_path, on_parent = x[path == tf.path], x[path == 0]
        changed = (ttest_ind(on_path, on_parent).pvalue < 0.05) & (
            abs(on_path.mean() - on_parent.mean()) > 0.6
        )
        assert tf.n_changed == pytest.approx(
            changed.sum(), abs=2
        )  # The fit weights cells by posterior.
