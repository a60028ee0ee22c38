import os
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from jaxtyping import install_import_hook
from mirror import list_published_files, serve_files

matplotlib.use("Agg")
install_import_hook(["_storm_common", "cshmm_jax", "storm_jax"], "shape_checker.check_types")


def pytest_configure(config):
    """Share one compilation cache among workers, subprocesses and later runs."""
    settings = {
        "jax_compilation_cache_dir": str(config.rootpath / ".jax_cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


@pytest.fixture(scope="session")
def real_data():
    if "STORM_JAX_DATA" not in os.environ:
        pytest.skip("STORM_JAX_DATA does not name the directory of real data")
    return Path(os.environ["STORM_JAX_DATA"])


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_cache(tmp_path_factory):
    """Keep tests and their subprocesses from writing to the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORM_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def mirror(real_data, monkeypatch):
    """Redirect every loader of public data to a local server."""
    with serve_files(list_published_files(real_data)) as url:
        monkeypatch.setenv("STORM_JAX_MIRROR", url)
        yield url


@pytest.fixture(scope="session")
def _dask_client():
    from dask.distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def dask_cluster(_dask_client):
    """A client of two worker processes, which is Dask's scheduler during one test."""
    import dask

    with _dask_client.as_current(), dask.config.set(scheduler=_dask_client):
        yield _dask_client


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
