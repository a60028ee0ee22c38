import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import cshmm_jax as cshmm
from cshmm_jax.em.e_step import build_scorer
from cshmm_jax.model.emission import GRID

PARENT = np.array([-1, 0, 0, 1])


def build_random_model(continuous=True, n_genes=40):
    rng, shape = np.random.default_rng(0), (len(PARENT), n_genes)
    return cshmm.Model(
        parent=PARENT,
        origin=rng.uniform(3, 7, n_genes),
        change=rng.normal(0, 1.5, shape),
        rate=np.exp(rng.uniform(np.log(0.1), np.log(10), shape)),
        onset=rng.uniform(0, 0.5, shape) * (rng.random(shape) < 0.5),
        sigma=rng.uniform(0.8, 2, n_genes),
        branch=np.array([1, 0.7, 0.3, 1]),
        continuous=continuous,
    )


@pytest.mark.parametrize("continuous", [True, False])
def test_emission_matches_formula(continuous):
    model, x = build_random_model(continuous), np.linspace(0, 9, 40)
    share = 1 - np.exp(-model.rate[3] * np.maximum(0.4 - model.onset[3], 0))
    if continuous:
        share /= 1 - np.exp(-model.rate[3] * (1 - model.onset[3]))
    mean = model.origin + model.change[0] + model.change[1] + share * model.change[3]
    expected = norm.logpdf(x, mean, model.sigma).sum()
    assert cshmm.log_emission(model, x, 3, 0.4) == pytest.approx(expected, rel=1e-5)


def test_mean_is_continuous_at_nodes():
    model = build_random_model()
    np.testing.assert_allclose(cshmm.mean(model, 1, 1.0), cshmm.mean(model, 3, 0.0), atol=1e-5)


def test_prior_multiplies_branches_and_sums_to_one():
    expected = np.array([1, 0.7, 0.3, 0.7]) / 2.7
    np.testing.assert_allclose(np.exp(build_random_model().log_prior), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["origin", "change", "rate", "onset", "sigma", "t"])
def test_gradients_match_finite_differences(name):
    model, x = build_random_model(), np.linspace(0, 9, 40)

    def evaluate_perturbed(step):
        if name == "t":
            return cshmm.log_emission(model, x, 3, 0.6 + step)
        changed = eqx.tree_at(lambda m: getattr(m, name), model, getattr(model, name) + step)
        return cshmm.log_emission(changed, x, 3, 0.6)

    with jax.enable_x64():
        slope = float((evaluate_perturbed(1e-6) - evaluate_perturbed(-1e-6)) / 2e-6)
        assert float(jax.grad(evaluate_perturbed)(0.0)) == pytest.approx(slope, rel=1e-5)


def simulate_cells(model, n_cells):
    rng = np.random.default_rng(1)
    x = np.asarray(cshmm.mean(model, rng.integers(4, size=n_cells), rng.random(n_cells)))
    return x + model.sigma * rng.normal(size=x.shape)


def compute_all_log_emissions(model, x):
    means = np.asarray(cshmm.mean(model, np.arange(4)[:, None], GRID))
    return np.array([norm.logpdf(cell, means, model.sigma).sum(axis=-1) for cell in x])


@pytest.mark.parametrize("continuous", [True, False])
def test_likelihood_matches_sum_over_all_states(continuous):
    model = build_random_model(continuous)
    x, prior = simulate_cells(model, 30), np.array([[1], [0.7], [0.3], [0.7]]) / 2.7 / len(GRID)
    expected = logsumexp(compute_all_log_emissions(model, x), axis=(1, 2), b=prior)
    np.testing.assert_allclose(cshmm.log_likelihood(model, x), expected, rtol=1e-5)
    assert cshmm.log_likelihood(model, x[0]) == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("continuous", [True, False])
def test_basis_e_step_matches_direct_posterior_at_5000_genes(continuous):
    model = build_random_model(continuous, n_genes=5000)
    changing = np.random.default_rng(2).random(model.change.shape) < 0.1
    model = dataclasses.replace(model, change=model.change * changing)
    x = simulate_cells(model, 30)
    fast = np.asarray(build_scorer(model, x.mean(axis=0)).expansion.compute_log_ratios(x))
    fast, direct = (
        softmax(value, axis=(1, 2)) for value in (fast, compute_all_log_emissions(model, x))
    )
    np.testing.assert_allclose(fast.sum(axis=2), direct.sum(axis=2), atol=0.02)
    # The basis rounds the corners at onsets. That moves no cell by as much as a step of the grid.
    error = np.abs((fast - direct).sum(axis=1) @ GRID)
    assert error.mean() < 0.003
    assert error.max() < GRID[1]


def test_em_steps_increase_likelihood():
    model = build_random_model()
    x = simulate_cells(model, 300)
    model = dataclasses.replace(model, change=model.change / 2, onset=0 * model.onset)
    totals = []
    for _ in range(6):
        model = cshmm.em_step(model, x, penalty=0.0)
        totals.append(float(cshmm.log_likelihood(model, x).sum()))
    assert (np.diff(totals) > 0).all()


@pytest.mark.parametrize("through_em", [False, True])
def test_likelihood_and_em_step_are_differentiable(through_em):
    model, rng = build_random_model(), np.random.default_rng(3)
    x = simulate_cells(model, 60)
    x[:, 0] = 0  # A gene that does not vary must not make the gradient NaN.
    arrays, fixed = eqx.partition((model, x), eqx.is_inexact_array)
    direction = jax.tree.map(lambda array: array * rng.normal(size=array.shape), arrays)

    def evaluate_perturbed(step):
        model, x = eqx.combine(jax.tree.map(lambda a, d: a + step * d, arrays, direction), fixed)
        return cshmm.log_likelihood(cshmm.em_step(model, x) if through_em else model, x).sum()

    with jax.enable_x64():
        slope = float((evaluate_perturbed(1e-6) - evaluate_perturbed(-1e-6)) / 2e-6)
        assert float(jax.grad(evaluate_perturbed)(0.0)) == pytest.approx(slope, rel=1e-4)
