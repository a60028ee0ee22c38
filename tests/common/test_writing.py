"""h5ad files are read correctly, and written atomically in encodings of anndata 0.10."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cshmm_jax as cshmm
import storm_jax as storm
from _storm_common.blocks import take_rows
from _storm_common.matrices import to_row_major
from _storm_common.paths import create_staging_directory

OLD_ENCODINGS = {
    *("array", "csr_matrix", "dict", "dataframe", "categorical", "raw"),
    *("string", "string-array", "numeric-scalar", "nullable-integer", "nullable-boolean"),
}


@pytest.fixture
def irregular_adata():
    adata = ad.AnnData(sparse.csr_matrix(np.eye(3)), layers={"new": np.eye(3)})
    columns = {
        "barcode": pd.array(["x", "y", "z"], dtype="string"),
        "type": pd.array(["B", None, "B"], dtype="string"),
        "kind": pd.Categorical(pd.array(["b", "a", "b"], dtype="string"), ordered=True),
        "CD4/CD8": pd.array([1, None, 3], dtype="Int64"),
        "mixed": [1, "two", 3.5],
        "": [True, False, True],
    }
    adata.obs = pd.DataFrame(columns, pd.Index(["a", "b", "c"], dtype="string"))
    adata.var["_index"] = ["Fos", "Jun", "Myc"]  # As SeuratDisk leaves it.
    adata.raw = adata
    adata.uns = {"log1p": {"base": None}, "tfs": adata.obs[["type"]].reset_index(drop=True)}
    return adata


def test_irregular_annotations_round_trip(irregular_adata, tmp_path):
    storm.write(irregular_adata, tmp_path / "cells.h5ad")
    restored = storm.read(tmp_path / "cells.h5ad")
    assert list(restored.obs_names) == ["a", "b", "c"]
    assert list(restored.obs["barcode"]) == ["x", "y", "z"]
    assert (
        list(restored.obs["type"].isna())
        == list(restored.obs["CD4_CD8"].isna())
        == [False, True, False]
    )
    assert list(restored.obs["kind"] > "a") == [True, False, True]
    assert list(restored.obs["mixed"]) == ["1", "two", "3.5"]
    assert list(restored.raw.var["_index_"]) == ["Fos", "Jun", "Myc"]
    assert restored.uns["log1p"] == {}
    assert (restored.X != irregular_adata.X).nnz == 0
    assert "CD4/CD8" in irregular_adata.obs

    encodings = set()
    with h5py.File(tmp_path / "cells.h5ad") as file:
        file.visititems(lambda _, element: encodings.add(element.attrs.get("encoding-type")))
    assert encodings - {None} <= OLD_ENCODINGS


def test_a_failed_write_preserves_the_previous_file(irregular_adata, tmp_path):
    (tmp_path / "cells.h5ad").write_text("earlier")
    irregular_adata.uns["model"] = object()
    with pytest.raises(storm.InputError, match="uns"):
        storm.write(irregular_adata, tmp_path / "cells.h5ad")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("lazy", [False, True])
def test_an_unknown_encoding_is_explained(irregular_adata, tmp_path, lazy):
    storm.write(irregular_adata, tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        file["uns/log1p"].attrs["encoding-version"] = "9.0.0"
    with pytest.raises(storm.InputError, match="upgrade anndata"):
        storm.read(tmp_path / "cells.h5ad", lazy=lazy)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.loom", "read_loom"), ("my cells.h5ad.gz", "gunzip --keep '"), ("a.RDS", "from R")],
)
def test_unsupported_formats_get_conversion_advice(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"\x89HDF")
    with pytest.raises(storm.InputError, match=advice):
        storm.read(tmp_path / name)


def test_views_and_lazy_matrices_are_written(irregular_adata, tmp_path):
    storm.write(irregular_adata[1:], tmp_path / "view.h5ad")
    storm.write(storm.read(tmp_path / "view.h5ad", lazy=True), tmp_path / "lazy.h5ad")
    restored = storm.read(tmp_path / "lazy.h5ad")
    np.testing.assert_array_equal(restored.X.toarray(), np.eye(3)[1:])
    np.testing.assert_array_equal(restored.layers["new"], np.eye(3)[1:])


def test_a_staging_directory_has_default_permissions(tmp_path):
    """Windows derives a private access list from the mode 0o700, and files inherit it."""
    (tmp_path / "ordinary").mkdir()
    with create_staging_directory(tmp_path) as directory:
        assert directory.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert not directory.exists()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("index_dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_sparse_indices_of_any_integer_type(tmp_path, lazy, matrix_type, index_dtype):
    counts = np.random.default_rng(0).integers(1, 9, (256, 256)).astype(np.float32)
    ad.AnnData(matrix_type(counts)).write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        indices = file["X/indices"][:]
        del file["X/indices"]
        file["X/indices"] = indices.astype(index_dtype)
    matrix = to_row_major(storm.read(tmp_path / "cells.h5ad", lazy=lazy).X)
    for rows in (np.arange(256), np.array([255, 3])):
        np.testing.assert_array_equal(take_rows(matrix, rows).toarray(), counts[rows])


@pytest.mark.parametrize("lazy", [False, True])
def test_seuratdisk_factors_are_decoded(tmp_path, lazy):
    codes = np.array([1, 0, np.iinfo(np.int32).min], np.int32)
    obs = pd.DataFrame({"time": codes, "count": codes}, list("abc"))
    ad.AnnData(np.eye(3), obs).write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        file["obs/__categories/time"] = np.array(["D14", "D3"], h5py.string_dtype())
    restored = storm.read(tmp_path / "cells.h5ad", lazy=lazy).obs
    assert list(restored["time"].astype(object).fillna("missing")) == ["D3", "D14", "missing"]
    assert list(restored["count"]) == list(codes)


def test_a_directory_that_is_not_a_zarr_store_names_the_layouts(tmp_path):
    with pytest.raises(cshmm.InputError, match="h5ad file, a Zarr store, or a text table"):
        cshmm.read(tmp_path)
