"""The files of SLAM-DUNK, bakR, EZbakR, dynast and scNT-seq, and pairs of count matrices."""

import gzip
import struct

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import io, sparse

import storm_jax as storm
from _storm_common.matrices import to_dense

SLAMDUNK = (
    "#slamdunk v0.4.3\t3\tsample info:\twt_2h\t1\tpulse\t120\n#annotation:\tutr.bed\t5a45\n"
    "Chromosome\tStart\tEnd\tName\tStrand\tCoverageOnTs\tConversionsOnTs\tReadCount\tTcReadCount\n"
    "chr1\t10\t260\tMyc\t+\t1200\t26\t100\t20\n"
    "chr1\t500\t750\tMyc\t+\t600\t6\t50\t5\n"
    "chr2\t10\t260\tFos\t-\t400\t12\t40\t10\n"
)
CB = (
    "sample,GF,XF,TC,nT,n\n"
    "a,Myc,Myc,0,20,100000\na,Myc,Myc,2,25,3\na,Myc,__no_feature,1,30,7\n"
    "b,Fos,Fos,1,10,4\nb,Myc,Myc,0,12,5\n"
)
FRACTIONS = "sample,XF,fn,se,n\na,Myc,0.25,0.01,200\nb,Myc,0.5,0.01,100\nb,Fos,0.1,0.02,50\n"
DYNAST = (
    "barcode,umi,GX,TC,TG,A,T,velocity,transcriptome\n"
    "CC,A,Myc,2,0,5,20,unspliced,False\nCC,C,Myc,0,1,5,10,spliced,True\n"
    "AA,A,Fos,1,0,5,12,spliced,True\nAA,G,Fos,0,0,5,9,ambiguous,False\n"
)
SCNT = "cell1\tcell2\nMyc--C\t1\t0\nFos--T\t2\t3\nMyc--T\t4\t5\n"
DIALECTS = {
    "plain.txt": str.encode,
    "compressed.txt.gz": lambda text: gzip.compress(text.encode()),
    "windows.txt": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.txt": lambda text: text.replace(",", ";").replace("\t", ";").encode(),
    "blank_rows.txt": lambda text: ("\nTitle\n" + text.replace("\n", "\n,,,,,\n\n")).encode(),
}
EXPECTED_LAYERS = {  # The genes are Fos and Myc.
    SLAMDUNK: {"new": [[10, 25]], "total": [[40, 150]], "thymines": [[400, 1800]]},
    CB: {"new": [[0, 3], [4, 0]], "total": [[0, 100003], [4, 5]]},
    FRACTIONS: {"new": [[0, 50], [5, 50]], "total": [[0, 200], [50, 100]]},
    DYNAST: {"new": [[1, 0], [0, 1]], "total": [[2, 0], [0, 2]], "ul": [[0, 0], [0, 1]]},
    SCNT: {"new": [[0, 1], [0, 0]], "total": [[2, 5], [3, 5]]},
}


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="table.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_text


def assert_layers(adata, **expected):
    for name, values in expected.items():
        assert_allclose(to_dense(adata[:, ["Fos", "Myc"]].layers[name]), values, rtol=1e-6)


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("text", EXPECTED_LAYERS, ids=["slamdunk", "cb", "fn", "dynast", "scnt"])
def test_each_layout_in_each_dialect(tmp_path, text, name):
    (tmp_path / name).write_bytes(DIALECTS[name](text))
    assert_layers(storm.read(tmp_path / name), **EXPECTED_LAYERS[text])


def test_a_table_written_by_r(write_file):
    text = (
        '"sample"\t"XF"\t"TC"\t"nT"\t"n"\n"1"\t"a"\t"Myc"\t0\t9\t1e+05\n"2"\t"a"\t"Fos"\t1\t9\t2\n'
    )
    assert_layers(storm.read(write_file(text)), new=[[2, 0]], total=[[2, 1e5]])


def test_features_selects_the_column_of_genes(write_file):
    assert_layers(storm.read(write_file(CB), features="GF"), new=[[0, 10], [4, 0]])
    with pytest.raises(storm.InputError, match="features='GF' applies to"):
        storm.read(write_file(DYNAST), features="GF")


def test_ezbakr_fractions_are_summed_over_finer_features(write_file):
    text = "sample,GF,XF,logit_fraction_highTC,n\na,Myc,Myc,0,10\na,Myc,NA,99,4\na,Fos,Fos,0,2\n"
    adata = storm.read(write_file(text), features="GF")
    assert_layers(adata, new=[[1, 9]], total=[[2, 14]])
    assert adata.uns["labels_corrected"]


def test_a_slamdunk_directory_is_aligned_by_window(write_file, tmp_path):
    lines = SLAMDUNK.splitlines(keepends=True)
    write_file(SLAMDUNK, "count/a.fq_slamdunk_mapped_filtered_tcount.tsv")
    write_file("".join(lines[:3] + lines[:2:-1]), "count/b_tcount.tsv")
    adata = storm.read(tmp_path, features="windows")
    assert list(adata.obs_names) == ["a", "b"]
    assert list(adata.obs["sample_name"]) == ["wt_2h", "wt_2h"]
    assert list(adata.var_names) == ["chr1-10-260", "chr1-500-750", "chr2-10-260"]
    assert list(adata.var["gene_name"]) == ["Myc", "Myc", "Fos"]
    assert_allclose(adata.layers["new"], [[20, 5, 10]] * 2)

    write_file("".join(lines[:-1]), "count/a.fq_slamdunk_mapped_filtered_tcount.tsv")
    with pytest.raises(storm.InputError, match=r"a\.fq.*Fos chr2.*truncated"):
        storm.read(tmp_path)


def test_each_dynast_run_is_a_sample(write_file, tmp_path):
    for run in ("1h", "2h"):
        write_file(DYNAST, f"{run}/counts_TC.csv")
    adata = storm.read(tmp_path)
    assert list(adata.obs_names) == ["1h_AA", "1h_CC", "2h_AA", "2h_CC"]
    assert list(adata.obs["sample"]) == ["1h", "1h", "2h", "2h"]
    assert_layers(adata, new=[[1, 0], [0, 1]] * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CB[:-6], "Row #6: Expected 6 columns, got 4"),
        (CB[:-2], "column 'n'.*row 6 has no value"),
        (CB.replace(",25,", ",many,"), "column 'nT': Row #3.*'many'"),
        (CB.replace(",2,25", ",-2,25"), "column 'TC'.*row 3 has -2"),
        (CB.replace(",2,25", ",26,25"), "at most nT.*row 3"),
        (CB.replace("b,Fos", ",Fos"), "column 'sample'.*row 5"),
        (CB.replace("nT", "Ts"), "column 'nT'"),
        (CB.partition("\n")[0], "rows below the header"),
        (FRACTIONS.replace("0.5,", "50,"), "between 0 and 1.*row 3"),
        (FRACTIONS + "a,Myc,0.3,0.01,20\n", "once per sample.*row 5"),
        (SLAMDUNK.replace("\t50\t5", "\t50\t51"), "at most ReadCount.*row 5"),
        (DYNAST.replace(",12,", ",1.5,"), "column 'T'.*row 4"),
        (SCNT + "Jun\t1\t1\n", "row 4 is 'Jun'"),
        (SCNT.replace("\t3", "\t"), "column 'cell2'.*row 3"),
        ("gene,cell1\nMyc,3\n", "GRAND-SLAM.*SLAM-DUNK.*cB.*dynast.*bakR.*scNT-seq.*read_counts"),
    ],
)
def test_malformed_tables_name_the_row_or_column(write_file, text, message):
    with pytest.raises(storm.InputError, match=message):
        storm.read(write_file(text))


def test_a_truncated_gzip_file_is_refused(tmp_path):
    rows = "".join(f"a,G{index},G{index},0,20,1\n" for index in range(20_000))
    (tmp_path / "cB.csv.gz").write_bytes(gzip.compress((CB + rows).encode())[:-500])
    with pytest.raises(storm.InputError, match="complete table"):
        storm.read(tmp_path / "cB.csv.gz")


def test_an_unknown_directory_lists_the_layouts(write_file, tmp_path):
    write_file("", "notes.txt")
    with pytest.raises(storm.InputError, match=r"'notes\.txt'.*GRAND-SLAM.*SLAM-DUNK"):
        storm.read(tmp_path)


def serialize_dgc_matrix(matrix, row_names, column_names):
    """Encode a dgCMatrix as R's saveRDS does (R Internals, "Serialization Formats")."""

    def pack_integers(*values):
        return struct.pack(f">{len(values)}i", *values)

    def pack_text(text):
        return pack_integers(0x40009, len(text)) + text.encode()

    def pack_strings(texts):
        return pack_integers(16, len(texts)) + b"".join(map(pack_text, texts))

    slots = {
        "i": pack_integers(13, matrix.nnz, *matrix.indices),
        "p": pack_integers(13, len(matrix.indptr), *matrix.indptr),
        "Dim": pack_integers(13, 2, *matrix.shape),
        "Dimnames": pack_integers(19, 2) + pack_strings(row_names) + pack_strings(column_names),
        "x": pack_integers(14, matrix.nnz) + matrix.data.astype(">f8").tobytes(),
        "class": pack_strings(["dgCMatrix"]),
    }
    attributes = b"".join(pack_integers(0x402, 1) + pack_text(k) + v for k, v in slots.items())
    preamble = b"X\n" + pack_integers(2, 0x40300, 0x20300, 0x10319)
    return gzip.compress(preamble + attributes + pack_integers(254))


def test_scnt_matrix_in_an_rds_file(tmp_path):
    matrix = sparse.csc_matrix([[1, 0], [2, 3], [4, 5]])
    content = serialize_dgc_matrix(matrix, ["Myc--C", "Fos--T", "Myc--T"], ["cell1", "cell2"])
    (tmp_path / "TC_matrix.rds").write_bytes(content)
    adata = storm.read(tmp_path / "TC_matrix.rds")
    assert list(adata.obs_names) == ["cell1", "cell2"]
    assert_layers(adata, **EXPECTED_LAYERS[SCNT])


def test_read_counts_aligns_tables_by_name(write_file):
    new = write_file("gene,a,b\nFos,1,2\nMyc,3,0\n", "new.csv")
    other = write_file(",b,a\nMyc,40,30\nFos,20,10\n", "other.csv")
    assert_layers(storm.read_counts(new, other), new=[[1, 3], [2, 0]], total=[[11, 33], [22, 40]])
    assert_layers(storm.read_counts(new, total=other), total=[[10, 30], [20, 40]])
    assert "total" not in storm.read_counts(new).layers
    with pytest.raises(storm.InputError, match="swapped"):
        storm.read_counts(other, total=new)
    with pytest.raises(storm.InputError, match="either old or total"):
        storm.read_counts(new, other, other)
    with pytest.raises(storm.InputError, match=r"gene name.*row 3 has Total"):
        storm.read_counts(write_file("gene,a,b\nFos,1,2\nTotal,1,2\n"))
    with pytest.raises(storm.InputError, match=r"same genes.*'Myc'"):
        storm.read_counts(new, write_file("gene,a,b\nFos,1,2\n"))


def test_read_counts_annotates_matrix_market_files(write_file, tmp_path):
    paths = [tmp_path / f"A549_gene_count{suffix}.txt" for suffix in ("_new", "")]
    for path, counts in zip(paths, ([[1, 0, 2], [0, 3, 0]], [[5, 6, 7], [0, 8, 9]]), strict=True):
        with path.open("wb") as file:
            io.mmwrite(file, sparse.coo_array(counts))
    write_file("gene_id,gene_type\nFos,coding\nMyc,coding\n", "A549_gene_annotate.txt")
    cells = write_file("sample,time\nx,0h\ny,2h\nz,4h\n", "metadata.csv")
    adata = storm.read_counts(paths[0], total=paths[1], cells=cells)
    assert adata.obs["time"].to_dict() == {"x": "0h", "y": "2h", "z": "4h"}
    assert_layers(adata, new=[[1, 0], [0, 3], [2, 0]], total=[[5, 0], [6, 8], [7, 9]])
    with pytest.raises(storm.InputError, match="Expected 2 genes"):
        storm.read_counts(paths[0], total=paths[1], genes=cells)


@pytest.mark.slow
def test_real_slamdunk_files(real_data):
    directory = real_data / "labeling/herzog_chase"
    adata = storm.read(directory)
    table = pd.read_csv(directory / adata.obs["file"].iloc[5], sep="\t", comment="#")
    expected = table.groupby("Name")[["TcReadCount", "ReadCount"]].sum().loc[adata.var_names]
    assert adata.shape == (24, 4193)
    assert_allclose(np.stack([adata.layers["new"][5], adata.layers["total"][5]], 1), expected)
    assert storm.read(directory, features="windows").var_names.nunique() == 5446


def test_real_cb_fractions_and_dynast_tables(real_data):
    paths = ["cb_dcp2_chr21.csv.gz", "bakr_fractions.csv.gz", "dynast_counts_TC.csv"]
    cb, fractions, dynast = (pd.read_csv(real_data / "layouts" / path) for path in paths)
    cb = cb[(cb["XF"] != "__no_feature") & (cb["TC"] > 0)]
    expected_counts = [
        cb.groupby(["sample", "XF"])["n"].sum(),
        (fractions["fn"] * fractions["n"]).set_axis(fractions.set_index(["sample", "XF"]).index),
        dynast[dynast["TC"] > 0].groupby(["barcode", "GX"]).size(),
    ]
    for path, expected in zip(paths, expected_counts, strict=True):
        actual = storm.read(real_data / "layouts" / path).to_df("new")
        assert_allclose(actual, expected.unstack().reindex_like(actual).fillna(0), rtol=1e-6)


def test_real_count_matrices(real_data):
    paths = [real_data / f"layouts/nascseq2_demo_{kind}.csv.gz" for kind in ("new", "old")]
    new, old = (pd.read_csv(path, index_col=0).T for path in paths)
    actual = storm.read_counts(*paths).to_df("total")
    assert_allclose(actual, (new + old).reindex_like(actual))
