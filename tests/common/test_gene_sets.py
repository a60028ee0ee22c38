"""Enrichment against SciPy, and GMT files as spreadsheets save them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from _storm_common.enrichment import compute_enrichment
from _storm_common.errors import InputError
from _storm_common.gene_sets import parse_gene_sets, read_gmt
from _storm_common.statistics import compute_q_values

GMT = "EARLY\tabout\tFos\tJun\tNA\nLATE\tabout\tMyc\t\t\n"


def test_q_values_skip_nan():
    assert_allclose(compute_q_values([0.04, np.nan, 0.01, 0.03]), [0.04, np.nan, 0.03, 0.04])
    assert np.isnan(compute_q_values([np.nan])).all()
    assert_allclose(compute_q_values([0.2]), [0.2])


def test_enrichment_matches_fisher_test_ignoring_case():
    universe = [f"Gene{i}" for i in range(100)]
    table = compute_enrichment(
        universe[:20], universe, {"set": [f"GENE{i}" for i in [*range(12, 30), 500]]}
    )
    expected = stats.fisher_exact([[8, 12], [10, 70]], alternative="greater").pvalue
    assert table["p_value"].item() == pytest.approx(expected)
    with pytest.raises(InputError, match=r"Gene0.*Actb"):
        compute_enrichment(universe[:20], universe, {"set": ["Actb"]})


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n\r\n", "utf-8-sig")])
def test_read_gmt_accepts_separators_and_encodings(tmp_path, separator, newline, encoding):
    path = tmp_path / "sets.gmt"
    path.write_bytes(GMT.replace("\t", separator).replace("\n", newline).encode(encoding))
    assert read_gmt(path) == {"EARLY": ["Fos", "Jun", "NA"], "LATE": ["Myc"]}


@pytest.mark.parametrize("description", ['"Early" genes', '5" end', '"unclosed'])
def test_read_gmt_keeps_quotes_as_text(tmp_path, description):
    (tmp_path / "sets.gmt").write_text(GMT.replace("about", description))
    assert read_gmt(tmp_path / "sets.gmt") == {"EARLY": ["Fos", "Jun", "NA"], "LATE": ["Myc"]}


@pytest.mark.parametrize("columns", [("source", "target"), ("geneset", "genesymbol")])
def test_parse_gene_sets_accepts_decoupler_table(columns):
    table = pd.DataFrame([("EARLY", "Fos"), ("LATE", "Myc"), ("EARLY", "Jun")], columns=columns)
    assert parse_gene_sets(table) == {"EARLY": ["Fos", "Jun"], "LATE": ["Myc"]}
