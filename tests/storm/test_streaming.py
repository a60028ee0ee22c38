"""Velocity that is streamed to disk, and passes that are not repeated."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm
from _storm_common import blocks
from storm_jax.velocity import strategies

FIT_OPTIONS = {"duration": "duration", "efficiency": 1, "lag": 0, "dropout": 0}


@pytest.fixture(scope="module")
def fitted(simulated):
    adata = simulated()
    storm.tl.fit(adata, method="steady_state", **FIT_OPTIONS)
    return adata


@pytest.fixture(scope="module")
def expected(fitted):
    return storm.tl.velocity(fitted)


@pytest.mark.parametrize(
    ("suffix", "uses_dask"), [(".h5ad", False), pytest.param(".zarr", True, marks=pytest.mark.slow)]
)
def test_streamed_velocity_equals_that_in_memory(
    fitted, expected, tmp_path, monkeypatch, suffix, uses_dask
):
    monkeypatch.setattr(blocks, "_ENTRIES_PER_BLOCK", 5000)
    monkeypatch.setattr(blocks, "_DASK_BATCH_SIZE", 2)
    adata, path = fitted.copy(), tmp_path / f"velocity{suffix}"
    if uses_dask:
        for name in ("new", "total"):
            adata.layers[name] = da.from_array(adata.layers[name].toarray(), chunks=(90, -1))
    vel = storm.tl.velocity(adata, output=path)
    assert not isinstance(vel.layers["velocity"], np.ndarray)

    stored = ad.read_zarr(path) if suffix == ".zarr" else ad.read_h5ad(path)
    assert set(stored.layers) == set(expected.layers)
    for name in filter(None, expected.layers):
        assert_allclose(stored.layers[name], expected.layers[name], rtol=1e-3, atol=1e-3)
    assert_allclose(stored.X.toarray(), expected.X.toarray(), rtol=1e-6)
    assert_allclose(stored.obsm["velocity_pca"], expected.obsm["velocity_pca"], atol=1e-3)
    assert_allclose(storm.tl.consistency(vel), storm.tl.consistency(expected), atol=1e-3)


def test_failed_stream_leaves_no_file(fitted, tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(strategies.WithScveloInflow, "compute_layers", raise_error)
    with pytest.raises(OSError, match="No space"):
        storm.tl.velocity(fitted, output=tmp_path / "velocity.h5ad")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["existing.h5ad", "velocity.csv", "missing/velocity.zarr"])
def test_unusable_output_is_refused(fitted, tmp_path, name):
    (tmp_path / "existing.h5ad").write_text("counts")
    with pytest.raises(storm.InputError, match="output"):
        storm.tl.velocity(fitted, output=tmp_path / name)
    assert (tmp_path / "existing.h5ad").read_text() == "counts"


@pytest.mark.slow
def test_velocity_repeats_the_fits_passes_only_after_a_change(simulated, monkeypatch):
    adata, descriptions = simulated(), []
    storm.tl.fit(adata, **FIT_OPTIONS | {"efficiency": 0.9, "lag": 0.1})

    def record_pass(steps, description, total):
        descriptions.append(description)
        return steps

    monkeypatch.setattr(blocks, "track_progress", record_pass)
    reusable = {"Checking counts", "Finding variable genes"}
    storm.tl.velocity(adata)
    assert not reusable & set(descriptions)
    adata.layers["total"].data[0] += 1
    storm.tl.velocity(adata)
    assert reusable <= set(descriptions)
