"""Results survive saving, and data on disk or on a cluster give those of data in memory."""

import anndata as ad
import dask.array as da
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import storm_jax as storm
from _storm_common import blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*([Zz]arr|[Cc]onsolidated metadata)")


def write_adata(adata, path):
    (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
def test_fit_and_its_velocity_survive_saving(simulated, tmp_path, suffix):
    adata = simulated(splicing=True)
    storm.tl.fit(adata, duration="duration", model="splicing", genes=adata.var_names[:50])
    restored = storm.read(write_adata(adata, tmp_path / f"fit{suffix}"))
    assert list(restored.var["storm_status"]) == list(adata.var["storm_status"])
    velocity = storm.tl.velocity(restored)
    assert_allclose(velocity.layers["velocity"], storm.tl.velocity(adata).layers["velocity"])
    assert storm.pl.streamlines(
        storm.read(write_adata(velocity, tmp_path / f"vel{suffix}")), max_q_value=1
    ).patches
    assert storm.pl.half_lives(restored).patches
    storm.tl.fit(restored, duration="duration")
    assert "storm_beta" not in restored.var


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
def test_lazy_equals_in_memory(cells, rates, tmp_path, monkeypatch, suffix, matrix_type):
    fitted = cells.copy()
    expected, velocity = rates(fitted), storm.tl.velocity(fitted)
    for name in ("new", "total"):
        cells.layers[name] = matrix_type(cells.layers[name].toarray())
    lazy = storm.read(write_adata(cells, tmp_path / f"cells{suffix}"), lazy=True)
    monkeypatch.setattr(blocks, "_ENTRIES_PER_BLOCK", 5000)
    assert_allclose(rates(lazy), expected, rtol=1e-5)
    assert_allclose(
        storm.tl.velocity(lazy).layers["velocity"], velocity.layers["velocity"], atol=1e-4
    )
    assert not isinstance(lazy.layers["new"], np.ndarray | sparse.spmatrix | sparse.sparray)


def test_subset_of_lazy_data_equals_in_memory(cells, rates, tmp_path):
    lazy = storm.read(write_adata(cells, tmp_path / "cells.h5ad"), lazy=True)
    mask = (cells.obs["duration"] < 3).to_numpy()
    assert_allclose(rates(lazy[mask]), rates(cells[mask].copy()), rtol=1e-5)


@pytest.mark.slow
def test_anndata_read_lazy_equals_in_memory(cells, rates, tmp_path):
    expected = rates(cells)
    path = write_adata(cells, tmp_path / "cells.zarr")
    assert_allclose(rates(ad.experimental.read_lazy(path)), expected, rtol=1e-5)
    velocity = storm.tl.velocity(ad.experimental.read_lazy(path))
    assert_allclose(
        velocity.layers["velocity"], storm.tl.velocity(cells).layers["velocity"], atol=1e-4
    )


@pytest.mark.slow
def test_dask_equals_in_memory(cells, rates, dask_cluster):
    fitted = cells.copy()
    expected, velocity = rates(fitted), storm.tl.velocity(fitted)
    cells.layers["new"] = da.from_array(cells.layers["new"], chunks=(150, -1), asarray=False)
    cells.layers["total"] = da.from_array(cells.layers["total"].toarray(), chunks=(90, 25))
    assert_allclose(rates(cells), expected, rtol=1e-5)
    assert_allclose(
        storm.tl.velocity(cells).layers["velocity"], velocity.layers["velocity"], atol=1e-4
    )
    executed = dask_cluster.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(executed) == 2
    assert all(executed.values())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"time": "time"}], ids=["past_state", "time_course"])
def test_float64_mode_gives_the_same_rates(simulated, rates, options):
    adata = simulated("time_course" if options else "two_branches")
    expected = rates(adata, **options)
    jax.config.update("jax_enable_x64", True)  # The context manager would miss the worker threads.
    try:
        assert_allclose(rates(adata, **options), expected, rtol=1e-3)
    finally:
        jax.config.update("jax_enable_x64", False)
