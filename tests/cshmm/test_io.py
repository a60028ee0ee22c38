import gzip

import numpy as np
import pytest

import cshmm_jax as cshmm
from cshmm_jax.io.cell_columns import merge_times

TABLE = "Cell\tTime\tLabel\tSox2\tNA\nc1\t14\tNA\t1.5\t0\n007\t16\tAT1\t2.25\t3\n"
TARGETS = "TF\tGene\tInput\nSOX2\tNA\t\nMYC\tTERT\t-1\n"
TREE = "3 5\t3 4\ncell one 3\tc2 5\tc3 4\n"
ENCODERS = {
    "plain": str.encode,
    "commas": lambda text: text.replace("\t", ",").encode(),
    "semicolons": lambda text: text.replace("\t", ";").encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank-rows": lambda text: ("\n" + text.replace("\n", "\n\t\t\n")).encode(),
    "trailing-tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "comments": lambda text: ("# CollecTRI, 2024, human\n#\n" + text.replace("\t", ",")).encode(),
    "plain.gz": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture(params=ENCODERS)
def write_file(request, tmp_path):
    def write_text(text):
        (tmp_path / request.param).write_bytes(ENCODERS[request.param](text))
        return tmp_path / request.param

    return write_text


def test_read_parses_expression_table(write_file):
    adata = cshmm.read(write_file(TABLE))
    np.testing.assert_array_equal(adata.X, [[1.5, 0], [2.25, 3]])
    assert list(adata.var_names) == ["Sox2", "NA"]
    assert adata.obs.to_dict() == {
        "time": {"c1": 14, "007": 16},
        "label": {"c1": "NA", "007": "AT1"},
    }
    assert adata.uns["log1p"]["base"] == 2


def test_read_targets_parses_table(write_file):
    expected = {"source": ["SOX2", "MYC"], "target": ["NA", "TERT"], "weight": [1, -1]}
    assert cshmm.read_targets(write_file(TARGETS)).to_dict("list") == expected


@pytest.mark.parametrize(
    "text",
    [
        "Cell,Cluster,Time,Sox2\nc1,7,14,1.5\n",
        "Cell,Sox2,Day,Batch,cell_type\nc1,1.5,14,2,7\n",
        "Time (h),Label,Barcode,Sox2\n14,7,c1,1.5\n",
        ",Cell,Time,Label,Sox2\n0,c1,14,7,1.5\n",
        "Time,Label,Sox2\nc1,14,7,1.5\n",
        "Sample,harvest,group,Sox2\nc1,14,7,1.5\n",
        "My cells,,,\n#Cell,Time,Label,Sox2\nc1,14,7,1.5\n",
    ],
)
def test_read_finds_columns_by_header(tmp_path, text):
    (tmp_path / "cells.csv").write_text(text)
    adata = cshmm.read(tmp_path / "cells.csv")
    assert adata.to_df().to_dict() == {"Sox2": {"c1": 1.5}}
    assert list(adata.obs.loc["c1", ["time", "label"]]) == [14, "7"]


def test_read_tree_parses_file(write_file):
    tree = cshmm.read_tree(write_file(TREE))
    assert list(tree.parent) == [-1, 0, 0]
    assert tree.path.to_dict() == {"cell one": 0, "c2": 2, "c3": 1}


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (cshmm.read, TABLE.replace("2.25", "2,25"), "'Sox2' in row 3.*'2,25'"),
        (cshmm.read, TABLE.replace("\t3\n", "\n"), "row 3"),
        (cshmm.read, "Cell\tCluster\tSox2\tFos\nc1\t1\t2\t3\n", "Call the columns"),
        (cshmm.read, TABLE.partition("\n")[2], "first row holds numbers"),
        (cshmm.read, "Cell\tA\tB\tC\nc1\t0.5\t1.5\t2\n", "third holds expression"),
        (cshmm.read, TABLE.partition("\n")[0], "only one row"),
        (cshmm.read, TABLE + "Total\t30\t\t3.75\t3\n", "last row, 'Total'"),
        (cshmm.read, "", "empty"),
        (cshmm.read_targets, TARGETS.partition("\n")[2], "header"),
        (cshmm.read_targets, TARGETS.replace("-1", "-0,5"), "'-0,5'"),
        (cshmm.read_targets, TARGETS.replace("TERT", ""), "edge 2"),
        (cshmm.read_targets, "TF,Gene\n", "only a header"),
        (cshmm.read_targets, "TF,Gene,score\nA,B,-0.3\n", "'score' may mark repression"),
        (cshmm.read_tree, "0 1\n", "1 lines"),
        (cshmm.read_tree, "0 1\t1 0\nc 0\n", "no cycle"),
        (cshmm.read_tree, "0 1\t0 2\t1 2\nc 0\n", "no cycle"),
        (cshmm.read_tree, "0 1\nc 7\n", "'7'"),
        (cshmm.read_tree, "0 1\nc\n", "'cell path'"),
    ],
)
def test_readers_reject_malformed_files(tmp_path, reader, text, message):
    (tmp_path / "file.txt").write_text(text)
    with pytest.raises(cshmm.InputError, match=message):
        reader(tmp_path / "file.txt")


def test_merge_times_makes_even_groups():
    np.testing.assert_array_equal(merge_times(np.arange(12)[::-1], 3), np.repeat([2, 1, 0], 4))
