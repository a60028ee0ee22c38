import numpy as np
import pytest

import cshmm_jax as cshmm


def test_tree_draws_cells_and_tf_onsets(fitted):
    ax = cshmm.pl.tree(fitted, color="time", x="pseudotime")
    drawn = np.sort(ax.collections[0].get_offsets()[:, 0])
    np.testing.assert_allclose(drawn, np.sort(fitted.obs["cshmm_pseudotime"]))
    label_x = {text.get_text().split()[0]: text.xy[0] for text in ax.texts if text.arrow_patch}
    assert label_x == {
        tf.tf: 1 + max(tf.onset, 0) for tf in fitted.uns["cshmm"]["tfs"].itertuples()
    }


def test_tree_draws_distances_and_cell_counts(fitted):
    ax = cshmm.pl.tree(fitted)
    drawn = np.sort(ax.collections[0].get_offsets()[:, 0])
    np.testing.assert_allclose(drawn, np.sort(fitted.obs["cshmm_distance"]))
    captions = {
        f"P{path}, {n} cells" for path, n in fitted.obs["cshmm_path"].value_counts().items()
    }
    assert captions <= {text.get_text() for text in ax.texts}


def test_tree_on_embedding_follows_cells(fitted):
    side = np.array([0, 1, -1])[fitted.obs["cshmm_path"].to_numpy(int)]
    position = np.column_stack([fitted.obs["cshmm_pseudotime"], side * fitted.obs["cshmm_t"]])
    fitted.obsm["X_umap"] = position
    root, up, down = (line.get_xydata() for line in cshmm.pl.tree(fitted, basis="umap").lines[:3])
    np.testing.assert_allclose([up[0], down[0]], [root[-1]] * 2, atol=1e-9)
    np.testing.assert_allclose([up[-1], down[-1]], [[2, 1], [2, -1]], atol=0.2)


def test_heatmap_of_two_routes_shares_the_root(fitted):
    image = cshmm.pl.heatmap(fitted, 1, 2, n_genes=20).images[0].get_array()
    middle = image.shape[1] // 2
    np.testing.assert_allclose(image[:, middle - 1], image[:, middle], atol=1e-3)
    assert np.sign(image[:, 0] - image[:, -1]).tolist() == [1] * 10 + [-1] * 10
    with pytest.raises(cshmm.InputError, match="share a route"):
        cshmm.pl.heatmap(fitted, 1, 0)


def test_genes_draws_model_curve_after_reordering(fitted):
    expected = cshmm.mean(cshmm.tl.fitted_model(fitted), 2, 1.0)[7]
    (ax,) = cshmm.pl.genes(fitted[:, ::-1], "gene7", path=2)
    assert [line.get_label() for line in ax.lines] == ["P0", "P2"]
    assert ax.lines[1].get_ydata()[-1] == pytest.approx(float(expected), rel=1e-5)


def test_genes_defaults_to_tfs_of_path(fitted):
    tfs = fitted.uns["cshmm"]["tfs"]
    fitted.var_names, tfs.loc[0, "measured"] = [tfs["tf"][0], *fitted.var_names[1:]], True
    (ax,) = cshmm.pl.genes(fitted, path=1)
    assert [line.get_linestyle() for line in ax.lines] == ["--", "--", ":"]
    assert ax.lines[-1].get_xdata()[0] == 1 + tfs["onset"][0]


def test_onsets_draws_intervals(fitted):
    tfs = fitted.uns["cshmm"]["tfs"].query("path == 2")
    bars = np.array(cshmm.pl.onsets(fitted, 2).collections[0].get_segments())
    np.testing.assert_allclose(bars[:, :, 0], 1 + tfs[["onset_low", "onset_high"]])
    with pytest.raises(cshmm.InputError, match="path with TFs"):
        cshmm.pl.onsets(fitted, 0)


def test_heatmap_rows_show_each_labelled_gene_in_order_of_peak(fitted):
    peaks = {"Gene3": 0.3, "Gene0": 0.8, "Gene2": 1.2, "Gene1": 1.7}
    for gene, peak in peaks.items():
        pulse = 6 * np.exp(-(((fitted.obs["cshmm_pseudotime"] - peak) / 0.2) ** 2))
        fitted.X[:, fitted.var_names.get_loc(gene)] = fitted.X[:, 10] / 4 + pulse
    ax = cshmm.pl.heatmap(fitted, 1, genes=sorted(peaks))
    image = ax.images[0].get_array()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(peaks)
    drawn_peaks = 2 * (image.argmax(axis=1) + 0.5) / image.shape[1]
    np.testing.assert_allclose(drawn_peaks, list(peaks.values()), atol=0.06)


def test_heatmap_defaults_to_genes_that_change(fitted):
    labels = cshmm.pl.heatmap(fitted, 1, n_genes=20).get_yticklabels()
    route = fitted[fitted.obs["cshmm_path"] != 2]
    expression = route.to_df()[[label.get_text() for label in labels]]
    assert len(labels) == 20
    assert expression.corrwith(route.obs["true_pseudotime"]).abs().quantile(0.25) > 0.3


def test_gene_modules_draws_each_module_with_its_peak(fitted):
    modules = cshmm.tl.find_gene_modules(fitted, 1, n_modules=3)
    panels = cshmm.pl.gene_modules(fitted, 1, modules)
    assert len(panels) == 3
    peaks = [ax.lines[-1].get_ydata().argmax() for ax in panels]
    assert peaks[0] < 20 < 80 < peaks[-1]
    assert modules["gene"][0] in panels[0].get_title()


def test_convergence_draws_each_iteration(fitted):
    objective = fitted.uns["cshmm"]["objective"]
    drawn = cshmm.pl.convergence(fitted).lines[0].get_ydata()
    np.testing.assert_allclose(drawn, objective - objective[0])


def test_figures_escape_dollar_signs(fitted):
    name = r"$\nonsense$"
    fitted.obs[name], fitted.var_names = name, [name, *fitted.var_names[1:]]
    fitted.uns["cshmm"]["tfs"]["tf"] = name
    figures = [cshmm.pl.tree(fitted, color=name), cshmm.pl.onsets(fitted)]
    figures += [cshmm.pl.heatmap(fitted, 1, genes=[name]), *cshmm.pl.genes(fitted, name)]
    for ax in figures:
        ax.figure.canvas.draw()
    assert figures[-1].get_title() == r"\$\nonsense\$"
