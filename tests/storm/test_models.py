"""The models against SciPy, matrix exponentials and their own samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

from storm_jax.models import Baseline, Bursting, Splicing, Switching


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64():
        yield


def solve_rate_equations(beta, gamma_s, t, expm=linalg.expm, xp=np):
    """Unspliced and spliced RNA after t hours of unit transcription."""
    return expm(t * xp.array([[0, 0, 0], [1, -beta, 0], [0, beta, -gamma_s]]))[1:, 0]


EDGE_CASES = [(2.0, 0.3, 1.0), (0.7, 0.7, 2.0), (0.7, 0.7 + 1e-9, 2.0), (1e-3, 1e-3, 0.01)]
EDGE_CASES += [(100.0, 1e-3, 3.0), (1e-3, 100.0, 3.0), (0.0165, 0.01, 1.0), (0.0167, 0.01, 1.0)]


def test_splicing_mean_and_its_derivatives_match_the_rate_equations():
    def compute_mean(rates, t):
        return jnp.stack(Splicing(1.0, *rates).mean(t))

    def compute_reference(rates, t):
        return solve_rate_equations(*rates, t, jax.scipy.linalg.expm, jnp)

    compute_hessians = jax.jit(
        lambda *x: (jax.hessian(compute_mean)(*x), jax.jacfwd(jax.jacfwd(compute_reference))(*x))
    )
    for beta, gamma_s, t in EDGE_CASES:
        rates = jnp.array([beta, gamma_s])
        assert_allclose(compute_mean(rates, t), solve_rate_equations(beta, gamma_s, t), rtol=1e-10)
        assert_allclose(*compute_hessians(rates, t), rtol=1e-6, atol=1e-12)


def test_float32_hessian_matches_float64():
    def compute_hessian(rates):
        return jax.hessian(lambda x: Splicing(1, *x).mean(1)[1])(rates)

    rates = np.geomspace(1e-3, 10, 60)[:, None] * [1, 0.7]
    double, single = (
        jax.jit(jax.vmap(compute_hessian))(rates.astype(x)) for x in ("float64", "float32")
    )
    assert single.dtype == jnp.float32
    assert_allclose(single, double, rtol=2e-3)


def test_log_probs_match_scipy():
    counts, t, size = np.arange(12), 1.5, 0.8
    mean = size * 4 * -np.expm1(-0.3 * t) / 0.3
    poisson = stats.poisson.pmf(counts, mean)
    assert_allclose(Baseline(4, 0.3).log_prob(counts, t, size), np.log(poisson))
    inflated = 0.25 * (counts == 0) + 0.75 * poisson
    assert_allclose(Switching(4, 0.3, 0.25).log_prob(counts, t, size), np.log(inflated))
    ul, sl = 4 * size * solve_rate_equations(2.0, 0.3, t)
    joint = stats.poisson.logpmf(counts, ul) + stats.poisson.logpmf(counts[::-1], sl)
    assert_allclose(Splicing(4, 2.0, 0.3).log_prob((counts, counts[::-1]), t, size), joint)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
@pytest.mark.parametrize(
    ("model", "points"),
    [
        (Baseline, [(2, 1e-12), (2, 0), (2, 100)]),
        (Splicing, [(2, 0.5, 0.5), (2, 1e-3, 1e-3), (2, 100, 1e-3)]),
        (Switching, [(2, 0.3, 0), (500, 0.3, 0), (2, 0.3, 0.999)]),
        (Bursting, [(2, 0.3, 0), (2, 1e-3, 1e4), (500, 100, 1)]),
    ],
)
def test_hessians_are_finite_at_the_limits(model, points, dtype):
    count, t = jnp.array([0, 0, 3], dtype), jnp.array([0, 1, 1], dtype)

    def sum_log_probs(parameters):
        counts = (count, count) if model is Splicing else count
        return model(*parameters).log_prob(counts, t, jnp.ones((), dtype)).sum()

    def compute_derivatives(x):
        return sum_log_probs(x), jax.grad(sum_log_probs)(x), jax.hessian(sum_log_probs)(x)

    for part in jax.jit(jax.vmap(compute_derivatives))(jnp.array(points, dtype)):
        assert part.dtype == dtype
        assert jnp.isfinite(part).all()


def test_slope_in_p_off_at_zero_is_exact():
    mean = Baseline(2.0, 0.3).mean(1.0)
    slope = jax.grad(lambda p: Switching(2.0, 0.3, p).log_prob(0, 1.0))(0.0)
    assert_allclose(slope, np.expm1(mean))


@pytest.mark.parametrize("model", [Baseline(5, 0.4), Splicing(5, 2, 0.4), Switching(5, 0.4, 0.3)])
def test_sample_mean_matches_the_model(model):
    draws = np.array(model.sample(jax.random.key(0), 1.5, jnp.full(20_000, 0.7)))
    assert_allclose(draws.mean(axis=-1), np.array(model.mean(1.5, 0.7)), rtol=0.03)


def test_log_prob_broadcasts_cells_against_genes():
    model, counts = Baseline(jnp.array([1.0, 2.0]), jnp.array([0.1, 0.2])), jnp.ones((3, 2))
    t = jnp.array([0.5, 1.0, 2.0])
    by_gene = jax.vmap(lambda m, x: m.log_prob(x, t), (0, 1), 1)(model, counts)
    assert_allclose(model.log_prob(counts, t[:, None]), by_gene)


def solve_burst_master_equation(frequency, size, gamma, hours, state_count=150):
    """The distribution of the molecules that are made in `hours`, starting from none."""
    counts = np.arange(state_count)
    jumps = stats.geom.pmf(counts[:, None] - counts + 1, 1 / (1 + size))
    decay = sparse.diags_array([-counts, counts[1:]], offsets=[0, 1], dtype=float).toarray()
    generator = frequency * (jumps - np.eye(state_count)) + gamma * decay
    return linalg.expm(hours * generator)[:, 0]


@pytest.mark.parametrize(
    ("frequency", "size", "gamma"), [(0.8, 4.0, 0.3), (0.05, 3.0, 1e-3), (6.0, 0.2, 20.0)]
)
def test_bursting_matches_the_master_equation(frequency, size, gamma):
    expected = solve_burst_master_equation(frequency, 0.7 * size, gamma, 1.5)[:30]
    model = Bursting(frequency * size, gamma, size)
    assert_allclose(np.exp(model.log_prob(np.arange(30), 1.5, 0.7)), expected, 1e-7, atol=1e-14)
    assert_allclose(model.burst_frequency, frequency)


@pytest.mark.slow
def test_bursting_samples_match_the_master_equation():
    sample = jax.jit(lambda model: model.sample(jax.random.key(0), 1.5, jnp.ones(20_000)))
    for frequency, size, gamma in [(0.8, 3.0, 0.3), (60.0, 2.0, 30.0)]:
        draws = np.asarray(sample(Bursting(frequency * size, gamma, size)))
        expected = solve_burst_master_equation(frequency, size, gamma, 1.5)[:15]
        observed = np.bincount(draws.clip(max=15))
        expected = len(draws) * np.append(expected, 1 - expected.sum())
        assert stats.chisquare(observed, expected).pvalue > 0.001
    draws = np.asarray(sample(Bursting(3.0, 0.3, 0.0)))
    assert draws.var() == pytest.approx(float(Baseline(3.0, 0.3).mean(1.5)), rel=0.04)


@pytest.mark.parametrize("size", [0.0, 1e-9])
def test_bursting_tends_to_baseline(size):
    counts = np.arange(30)
    expected = Baseline(4, 0.3).log_prob(counts, 1.5, 0.7)
    assert_allclose(Bursting(4, 0.3, size).log_prob(counts, 1.5, 0.7), expected, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float64, 1e-6), (jnp.float32, 0.1)])
def test_bursting_is_stable_for_large_counts(dtype, tolerance):
    """After many lifetimes the distribution is negative binomial. Here P(0) is exp(-9,000)."""
    counts = np.array([0, 19_000, 20_000, 30_000])
    model = Bursting(*jnp.array([2e4, 1.0, 3.0], dtype))
    log_prob = model.log_prob(counts.astype(dtype), 50.0)
    assert log_prob.dtype == dtype
    assert_allclose(log_prob, stats.nbinom.logpmf(counts, 2e4 / 3, 1 / 4), atol=tolerance)


def test_bursting_gives_impossible_counts_no_probability():
    log_prob = Bursting(4, 0.3, 2).log_prob(jnp.array([1.5, -1, 2, 0]), jnp.array([1, 1, 0, 0]))
    assert list(log_prob) == [-np.inf, -np.inf, -np.inf, 0]


def test_bursting_gradient_matches_finite_differences():
    def sum_log_probs(parameters):
        return Bursting(*parameters).log_prob(np.arange(30), 1.5, 0.7).sum()

    point = jnp.array([4.0, 0.3, 2.0])
    steps = 1e-6 * np.eye(3)
    expected = [(sum_log_probs(point + h) - sum_log_probs(point - h)) / 2e-6 for h in steps]
    assert_allclose(jax.jit(jax.grad(sum_log_probs))(point), expected, rtol=1e-6)
