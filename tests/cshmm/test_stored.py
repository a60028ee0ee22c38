"""Fits that earlier releases stored still open and work."""

from pathlib import Path

import numpy as np
import pytest

import cshmm_jax as cshmm
from cshmm_jax.tools.record import FORMAT, FitRecord, read_record


def read_stored(name):
    return cshmm.read(Path(__file__).parents[1] / "stored" / f"cshmm_{name}.h5ad")


@pytest.fixture(params=["fit_1", "fit_2", "fitted_genes_2"])
def stored(request):
    return read_stored(request.param)


def test_migration_preserves_stored_entries(stored):
    entries = stored.uns["cshmm"]
    stored_format, stored_names = entries["format"], set(entries)
    migrated = read_record(stored, "cshmm").to_entries()
    assert (entries["format"], set(entries)) == (stored_format, stored_names)
    assert migrated["format"] == FORMAT
    assert stored_names <= set(migrated)
    for name in ("parent", "origin", "change", "rate", "onset", "sigma", "genes"):
        np.testing.assert_array_equal(migrated[name], entries[name])
    assert migrated["tfs"][entries["tfs"].columns].equals(entries["tfs"])
    assert set(FitRecord.from_entries(migrated).to_entries()) == set(migrated)


def test_stored_fit_reproduces_its_positions(stored, tmp_path):
    query = stored.copy()
    cshmm.tl.predict(query, reference=stored)
    assert np.mean(query.obs["cshmm_path"] == stored.obs["cshmm_path"]) > 0.93
    assert (query.obs["cshmm_pseudotime"] - stored.obs["cshmm_pseudotime"]).abs().mean() < 0.03
    query.write_h5ad(tmp_path / "query.h5ad")
    assert cshmm.read(tmp_path / "query.h5ad").uns["cshmm"]["format"] == FORMAT


@pytest.mark.slow
def test_stored_fit_can_be_analyzed_and_refitted(stored):
    assert cshmm.tl.route_genes(stored, 1)["correlation"].abs().max() > 0.5
    assert cshmm.tl.branch_genes(stored, 1, 2)["q_value"].min() < 1e-6
    assert len(cshmm.tl.tf_pairs(stored))
    assert cshmm.tl.ordering_accuracy(stored, "time") > 0.9
    stored.obs["late"] = stored.obs["cshmm_t"] > 0.5
    assert cshmm.tl.compare(stored, "late").query("test == 'progress'")["p_value"].item() < 1e-6
    cshmm.tl.bootstrap(stored, n_resamples=1)
    assert len(stored.uns["cshmm"]["support"]) == len(stored.uns["cshmm"]["parent"])
    parent = list(stored.uns["cshmm"]["parent"])
    cshmm.tl.prune(stored, 2)
    assert list(stored.uns["cshmm"]["parent"]) == parent[:2] + parent[3:]
    assert stored.uns["cshmm"]["settings"]["changed_genes"] == "scored"


@pytest.mark.slow
def test_stored_fit_can_be_plotted(stored):
    for ax in (cshmm.pl.tree(stored), cshmm.pl.onsets(stored), cshmm.pl.heatmap(stored, 1)):
        assert ax.has_data()
    assert cshmm.pl.convergence(stored).has_data()
    assert cshmm.pl.genes(stored, "Gene0")[0].has_data()


def test_format_1_gets_fates_from_its_branch_probabilities():
    stored = read_stored("fit_1")
    prior = read_record(stored, "cshmm").fates.prior
    np.testing.assert_allclose(prior[0], stored.uns["cshmm"]["branch"][1:], atol=1e-4)


def test_format_of_a_later_release_is_rejected():
    stored = read_stored("fit_2")
    stored.uns["cshmm"]["format"] = FORMAT + 1
    with pytest.raises(cshmm.InputError, match="Upgrade"):
        cshmm.tl.fitted_model(stored)
