import functools

import pytest

import storm_jax as storm


@pytest.fixture(scope="session")
def simulated():
    """`storm.datasets.simulate`, small by default. Each call gets its own copy."""
    simulate_cached = functools.cache(storm.datasets.simulate)

    def simulate_copy(scenario="two_branches", n_cells=400, n_genes=60, **options):
        return simulate_cached(scenario, n_cells=n_cells, n_genes=n_genes, **options).copy()

    return simulate_copy


@pytest.fixture
def cells(simulated):
    return simulated()


@pytest.fixture(scope="session")
def rates():
    """Fit, and return the numeric columns of the fit."""

    def fit_rates(adata, duration="duration", **options):
        storm.tl.fit(adata, duration=duration, **options)
        return adata.var.filter(like="storm_").select_dtypes("number")

    return fit_rates
