import numpy as np
import pytest

import cshmm_jax as cshmm
from _storm_common.matrices import to_dense
from cshmm_jax.structure.clustering import Embedding
from cshmm_jax.structure.rough_tree import Annotations, Tuning
from cshmm_jax.structure.search import search_forest


@pytest.fixture(scope="session")
def _simulated():
    """One small fork. Most tests share its shape, and so its compiled programs."""
    return cshmm.datasets.simulate(500, 600, parent=[-1, 0, 0], n_tfs=20, tfs_per_path=2, seed=1)


@pytest.fixture(scope="session")
def _fitted(_simulated):
    adata = _simulated[0].copy()
    cshmm.tl.fit(adata, targets=_simulated[1])
    return adata


@pytest.fixture
def course(_simulated):
    return _simulated[0].copy()


@pytest.fixture
def targets(_simulated):
    return _simulated[1].copy()


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()


@pytest.fixture
def assert_same_fit(_fitted):
    """Check a fit of the small fork against the default one, matching cells by name."""

    def compare_fit(adata):
        obs, expected = adata.obs.loc[_fitted.obs_names], _fitted.obs
        np.testing.assert_array_equal(obs["cshmm_path"], expected["cshmm_path"])
        np.testing.assert_allclose(obs["cshmm_t"], expected["cshmm_t"], atol=0.03)
        tfs, expected = adata.uns["cshmm"]["tfs"], _fitted.uns["cshmm"]["tfs"]
        assert list(tfs["tf"].str.upper()) == list(expected["tf"])
        np.testing.assert_allclose(tfs["onset"], expected["onset"], atol=0.021)

    return compare_fit


@pytest.fixture(scope="session")
def run_search():
    """Run the search alone, which compiles nothing. With `root`, the times are ignored."""

    def search_cells(adata, root=None, terminal=None, init=None):
        embedding = Embedding.from_expression(to_dense(adata.X))
        stage = adata.obs["time"].to_numpy(dtype=int) * (root is None)
        order = stage if root is None else np.where(root, 0, 1)
        terminal = np.full(adata.n_obs, -1) if terminal is None else terminal
        annotations = Annotations(stage, order, terminal, embedding.n_distinct)
        return search_forest(embedding, annotations, Tuning(), init)

    return search_cells
