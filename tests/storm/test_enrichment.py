"""Gene set enrichment by rate, against planted sets and Fisher's exact test."""

import numpy as np
import pytest
from scipy import stats

import storm_jax as storm


@pytest.fixture(scope="module")
def fitted():
    adata = storm.datasets.simulate("stationary", n_cells=300, n_genes=200)
    storm.tl.fit(adata, duration="duration", method="transient", selected_share=0.6)
    storm.tl.fit(adata, duration="duration", method="steady_state", key_added="steady")
    return adata


@pytest.fixture(scope="module")
def gene_sets(fitted):
    by_gamma = list(fitted.var["true_gamma"].sort_values().index)
    return {"stable": by_gamma[:30], "unstable": by_gamma[-30:], "mixed": by_gamma[::5]}


@pytest.mark.parametrize(("side", "expected"), [("high", "unstable"), ("low", "stable")])
def test_enrich_detects_planted_set_in_gmt_file(fitted, gene_sets, tmp_path, side, expected):
    rows = ["\t".join([name, "-", *genes]).upper() for name, genes in gene_sets.items()]
    (tmp_path / "sets.gmt").write_text("\n".join(rows))
    table = storm.tl.enrich(fitted, tmp_path / "sets.gmt", side=side, key="steady")
    assert list(table["gene_set"][table["q_value"] < 0.01]) == [expected.upper()]


@pytest.mark.parametrize("universe", ["selected", "fitted"])
def test_p_values_match_fisher_exact_test(fitted, gene_sets, universe):
    table = storm.tl.enrich(fitted, gene_sets, rate="alpha", universe=universe)
    alpha = fitted.var["storm_alpha"][fitted.var["storm_selected"]]
    genes = alpha.index if universe == "selected" else fitted.var["storm_alpha"].dropna().index
    is_high = genes.isin(alpha.nlargest(len(alpha) // 2).index)
    for row in table.itertuples():
        counts = stats.contingency.crosstab(is_high, genes.isin(gene_sets[row.gene_set])).count
        expected = stats.fisher_exact(counts, alternative="greater").pvalue
        assert row.p_value == pytest.approx(expected)
    np.testing.assert_allclose(table["q_value"], stats.false_discovery_control(table["p_value"]))


def test_gene_symbols_selects_var_column(fitted, gene_sets):
    renamed = fitted.copy()
    renamed.var["label"] = list(renamed.var_names)
    renamed.var_names = [f"ENSG{index}" for index in range(renamed.n_vars)]
    with pytest.raises(storm.InputError, match="ENSG"):
        storm.tl.enrich(renamed, gene_sets)
    table = storm.tl.enrich(renamed, gene_sets, gene_symbols="label")
    assert table.equals(storm.tl.enrich(fitted, gene_sets))


@pytest.mark.parametrize(
    "options", [{"rate": "beta"}, {"side": "up"}, {"share": 50}, {"gene_symbols": "x"}]
)
def test_error_names_invalid_option(fitted, gene_sets, options):
    with pytest.raises(storm.InputError, match=next(iter(options))):
        storm.tl.enrich(fitted, gene_sets, **options)
