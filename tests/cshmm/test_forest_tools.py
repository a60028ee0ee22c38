"""The tools and figures on a fit with two roots."""

import numpy as np
import pytest

import cshmm_jax as cshmm

PARENT = [-1, 0, -1]


@pytest.fixture(scope="module")
def forest():
    adata, targets = cshmm.datasets.simulate(500, 600, parent=PARENT, n_tfs=20, seed=3)
    adata.obs["group"] = np.arange(500) % 2
    adata.obsm["X_umap"] = adata.obs[["true_path", "true_pseudotime"]].to_numpy(float)
    tree = cshmm.Tree(PARENT, adata.obs["true_path"].to_numpy(int))
    cshmm.tl.fit(adata, targets=targets, init=tree, search=False)
    return adata


def test_roots_are_compared_as_siblings(forest):
    assert (cshmm.tl.branch_genes(forest, 2)["q_value"] < 0.05).mean() > 0.7
    assert cshmm.tl.branch_tfs(forest, 0)["score"].is_monotonic_decreasing
    assert (cshmm.tl.compare(forest, "group")["q_value"] < 0.01).sum() == 0


def test_a_route_holds_only_the_cells_of_its_tree(forest):
    curves = cshmm.tl.get_gene_curves(forest, 2)
    assert curves.index.max() < 1
    expected = forest.X[forest.obs["true_path"] == 2].mean(axis=0)
    np.testing.assert_allclose(curves.mean(), expected, atol=0.2)
    assert set(cshmm.tl.tf_pairs(forest)["path"]) == {1}
    with pytest.raises(cshmm.InputError, match="below a fork"):
        cshmm.tl.rank_fate_genes(forest, 1)


def test_figures_draw_every_root(forest):
    starts = cshmm.pl.tree(forest, basis="umap").lines[3].get_xdata()
    assert sorted(starts) == [0, 2]
    captions = [text for text in cshmm.pl.tree(forest).texts if text.get_text().startswith("P")]
    assert [caption.xy[0] == 0 for caption in captions] == [True, False, True]
    assert cshmm.pl.heatmap(forest, 1, 2).images[0].get_array().shape == (40, 120)
    assert len(cshmm.pl.genes(forest, "Gene0")[0].lines) == 3
