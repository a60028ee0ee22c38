"""Parsing tables of TF targets, and matching them to genes."""

import pandas as pd
import pytest

from _storm_common.errors import InputError
from _storm_common.targets import match_targets, parse_edges, parse_interactions, read_targets

BOTH_SIGNS = {"is_inhibition": True, "is_stimulation": True}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"sign": [1, -1]}, [1, -1]),
        ({"effect": [1, -1], "confidence": ["A", "B"], "strand": ["-", "+"]}, [1, -1]),
        ({"Mode": ["Unknown", "Repression"], "PMID": [123, 456]}, [1, -1]),
        ({"weight": [0.5, 2], "regulation": ["+", "-"]}, [0.5, -2]),
        ({"is_inhibition": [False, True]}, [1, -1]),
        ({"is_inhibition": [1.0, 1.0], "is_stimulation": [1.0, 0.0]}, [1, -1]),
        (BOTH_SIGNS | {"consensus_inhibition": [0, 1]}, [1, -1]),
        (BOTH_SIGNS | {"consensus_inhibition": 1, "consensus_stimulation": [1, 0]}, [1, -1]),
        ({"likelihood": [0.5, 1]}, [1, 1]),
    ],
)
def test_parse_edges_reads_signs_under_any_header(tmp_path, columns, expected):
    table = pd.DataFrame({"TF": ["A", "B"], "Gene": ["C", "D"]} | columns)
    table.to_csv(tmp_path / "targets.csv")
    assert list(read_targets(tmp_path / "targets.csv")["weight"]) == expected
    assert list(parse_edges(table)["weight"]) == expected


def test_parse_interactions_prefers_omnipath_symbols():
    columns = ["source", "target", "source_genesymbol", "target_genesymbol"]
    table = pd.DataFrame([("P01106", "O14746", "MYC", "TERT")], columns=columns)
    assert parse_interactions(table).iloc[0].tolist() == ["MYC", "TERT"]


def test_match_targets_drops_zero_weight_and_contradictory_edges():
    rows = [
        ("A", "G1", 0.5),
        ("a", "g1", 2),
        ("A", "G2", -3),
        ("A", "G3", 0),
        ("B", "G1", 1),
        ("B", "G1", -1),
        ("C", "Absent", 1),
    ]
    edges = pd.DataFrame(rows, columns=["source", "target", "weight"])
    tfs, signs = match_targets(edges, pd.Index(["g1", "G2", "G3"]))
    assert list(tfs) == ["A"]
    assert signs.toarray().tolist() == [[1, -1, 0]]
    assert signs.nnz == 2
    assert match_targets(edges, pd.Index(["Other"]))[1].shape == (0, 1)


def test_match_targets_pairs_mouse_and_human_symbols():
    edges = parse_edges(pd.DataFrame({"source": "MDM2", "target": ["TP53", "ZNF143", "ZFP36"]}))
    _, signs = match_targets(edges, pd.Index(["Trp53", "Zfp143", "Zfp36", "Trpv1"]))
    assert signs.toarray().tolist() == [[1, 1, 1, 0]]


def test_read_targets_translates_orthologs(tmp_path):
    targets = pd.DataFrame({"source": "GATA1", "target": ["HBB", "KLF1"], "weight": [1, -1]})
    (tmp_path / "fish.csv").write_text("human,fish\nGATA1,gata1a\nHBB,ba1\nHBB,ba2\nKLF1,\n")
    edges = read_targets(targets, orthologs=tmp_path / "fish.csv")
    expected = [["gata1a", "ba1", 1], ["gata1a", "ba2", 1], ["gata1a", "KLF1", -1]]
    assert edges.to_numpy().tolist() == expected
    with pytest.raises(InputError, match=r"first column.*GATA1.*gata1a"):
        read_targets(targets, orthologs=pd.DataFrame({"fish": ["gata1a"], "human": ["GATA1"]}))
