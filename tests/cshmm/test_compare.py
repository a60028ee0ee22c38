import numpy as np
import pytest
from scipy import sparse, stats

import cshmm_jax as cshmm
from cshmm_jax.analysis.contrasts import Samples, estimate_contrast

ALL_CELLS, ONE_STRATUM = np.ones(600, dtype=bool), np.zeros(600, dtype=int)
SAMPLE = np.random.default_rng(0).integers(6, size=600)


def draw_values(n_columns):
    rng = np.random.default_rng(1)
    return rng.normal(size=(600, n_columns)) + rng.normal(0, 0.3, (6, n_columns))[SAMPLE]


@pytest.mark.parametrize("design", ["cells", "unpaired", "paired"])
def test_contrast_matches_t_test_in_one_stratum(design):
    x, treated = draw_values(3), SAMPLE >= 3
    means = np.array([x[index == SAMPLE].mean(axis=0) for index in range(6)])
    replicate, expected = {
        "cells": (None, stats.ttest_ind(x[treated], x[~treated])),
        "unpaired": (SAMPLE, stats.ttest_ind(means[3:], means[:3])),
        "paired": (SAMPLE % 3, stats.ttest_rel(means[3:], means[:3])),
    }[design]
    samples = Samples(treated, replicate)
    p_value = estimate_contrast(sparse.csr_array(x), samples, ONE_STRATUM, ALL_CELLS)[1]
    np.testing.assert_allclose(p_value, expected.pvalue, rtol=1e-6)


@pytest.mark.parametrize("nested", [False, True])
def test_contrast_p_values_are_uniform_with_unbalanced_strata(nested):
    late = np.random.default_rng(2).random(600) < np.where(SAMPLE >= 3, 0.8, 0.3)
    stratum = np.isin(SAMPLE, [2, 4, 5]) if nested else late
    x = draw_values(3000) + 5 * stratum[:, None]
    p_value = estimate_contrast(x, Samples(SAMPLE >= 3, SAMPLE), stratum.astype(int), ALL_CELLS)[1]
    assert stats.kstest(p_value, "uniform").statistic < 0.03


def test_contrast_is_nan_without_shared_strata():
    p_value = estimate_contrast(
        draw_values(2), Samples(SAMPLE >= 3, SAMPLE), SAMPLE // 3, ALL_CELLS
    )[1]
    assert np.isnan(p_value).all()


@pytest.mark.parametrize("effect", ["fate", "progress", "gene"])
def test_compare_detects_only_the_simulated_difference(fitted, effect):
    rng, obs = np.random.default_rng(0), fitted.obs
    treated_probability = {
        "fate": np.array([0.5, 0.9, 0.1])[obs["cshmm_path"].astype(int)],
        "progress": 0.1 + 0.8 * obs["cshmm_t"],
        "gene": 0.5,
    }[effect]
    obs["treated"] = rng.random(500) < treated_probability
    obs["mouse"] = 4 * obs["treated"] + rng.integers(4, size=500)
    fitted.X += rng.normal(0, 0.2, (8, 600)).astype(np.float32)[obs["mouse"]]
    fitted.X[:, 0] += 2 * (effect == "gene") * (obs["treated"] & (obs["cshmm_path"] == 2))
    table = cshmm.tl.compare(fitted, "treated", replicate="mouse")
    significant = table[table["q_value"] < 0.01]
    assert set(significant["test"]) == {effect}
    assert significant["difference"].max() > 0
    if effect == "gene":
        assert significant[["gene", "path"]].to_numpy().tolist() == [["Gene0", 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "true_t"}, "2 to 50 conditions"),
        ({"groupby": "true_path", "reference": "mock"}, "reference to be one of"),
        ({"groupby": "true_path", "replicate": "true_path"}, "two replicates"),
    ],
)
def test_compare_rejects_invalid_designs(fitted, options, message):
    with pytest.raises(cshmm.InputError, match=message):
        cshmm.tl.compare(fitted, **options)


@pytest.mark.slow
def test_compare_separates_lps_from_pam(real_data):
    adata = cshmm.read(real_data / "timecourse/dendritic_shalek2014.h5ad")
    cshmm.tl.fit(adata)
    table = cshmm.tl.compare(adata, "condition", reference="PAM").query("q_value < 1e-6")
    assert "TNF" in set(table["gene"])


def test_compare_accepts_predicted_cells_without_times(fitted, course):
    course.obs["late"] = course.obs.pop("time") > 0
    cshmm.tl.predict(course, reference=fitted)
    assert cshmm.tl.compare(course, "late").query("test == 'progress'")["difference"].item() > 0.2
