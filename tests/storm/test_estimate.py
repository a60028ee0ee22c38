"""The array-level fit: its optimum, its derivatives and users' models."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm
from _storm_common.compiling import enable_x64
from storm_jax.models import Baseline, Splicing, Switching

PERFECT_LABEL = {"efficiency": 1, "lag": 0, "dropout": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "start"),
    [
        ("baseline", lambda: Baseline(1e-3, 50.0)),
        ("splicing", lambda: Splicing(1.0, 1.0, 1.0)),
        ("switching", lambda: Switching(10.0, 0.01, 0.5)),
    ],
)
def test_estimate_agrees_with_the_fit_from_sums(simulated, model, start):
    adata = simulated(
        n_genes=30, splicing=model == "splicing", p_off=0.3 * (model == "switching"), depth=300
    )
    storm.tl.fit(adata, duration="duration", model=model, method="transient")
    duration, size_factor = adata.obs[["storm_duration", "storm_size_factor"]].to_numpy().T
    if model == "splicing":
        counts = (adata.layers["ul"].toarray(), adata.layers["sl"].toarray())
    else:
        counts = adata.layers["new"].toarray()
    with enable_x64():
        result = storm.estimate(start(), counts, duration, size_factor)
        from_sums = type(result.model)(
            *(adata.var[f"storm_{name}"].to_numpy() for name in result.model.bounds)
        )
        expected = from_sums.log_prob(counts, duration[:, None], size_factor[:, None]).sum(axis=0)
        assert_allclose(result.log_likelihood, expected, atol=1e-3)
    statuses = [storm.Status(int(code)).name.lower() for code in result.status]
    assert statuses == list(adata.var["storm_status"])


def test_single_precision_finds_the_rates(simulated):
    adata = simulated("stationary", depth=30_000)
    duration, size_factor = adata.obs["duration"], adata.obs["true_size_factor"]
    model, status, _ = storm.estimate(
        Baseline(1.0, 1.0), adata.layers["new"], duration, size_factor
    )
    storm.tl.fit(adata, duration="duration", method="transient", size_factor="true_size_factor")
    assert model.gamma.dtype == jnp.float32
    assert (status == storm.Status.OK).all()
    assert_allclose(model.gamma, adata.var["storm_gamma"], rtol=1e-2)


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    with enable_x64():
        duration = jnp.tile(jnp.array([0.5, 1.0, 3.0]), 20)
        counts = (
            Baseline(jnp.array([30.0, 50, 0]), 0.5).sample(jax.random.key(0), duration[:, None])
            * 1.0
        )

        def compute_objective(counts, duration):
            result = storm.estimate(Baseline(1.0, 1.0), counts, duration)
            return result.model.gamma[:2].sum() + result.model.alpha[0] + result.log_likelihood[1]

        tangents = (jnp.cos(counts) * (counts > 0), jnp.sin(jnp.arange(60)))
        upper, lower = (
            compute_objective(counts + step_size * tangents[0], duration + step_size * tangents[1])
            for step_size in (1e-4, -1e-4)
        )
        reverse_derivative = sum(
            map(jnp.vdot, jax.grad(compute_objective, (0, 1))(counts, duration), tangents)
        )
        assert_allclose(reverse_derivative, (upper - lower) / 2e-4, rtol=1e-4)
        assert_allclose(
            jax.jvp(compute_objective, (counts, duration), tangents)[1],
            reverse_derivative,
            rtol=1e-8,
        )
        assert (
            storm.estimate(Baseline(1.0, 1.0), counts, duration).status[2] == storm.Status.NO_COUNTS
        )


class Line(eqx.Module):
    """Least squares, which has a closed-form solution."""

    slope: jax.Array
    offset: jax.Array
    bounds: ClassVar = {"slope": (-np.inf, 2.0)}

    def log_prob(self, counts, duration, size_factor):
        return -((counts - self.offset - self.slope * duration) ** 2)


def test_custom_model_with_a_fixed_field_and_a_bound():
    duration, offset = jnp.arange(5.0), jnp.array([1.0, 20.0])
    counts = offset + duration[:, None] * jnp.array([3.0, -1.5])
    model, status, _ = storm.estimate(Line(0.0, offset), counts, duration)
    assert_allclose(model.slope, [2.0, -1.5], rtol=1e-5)
    assert list(status) == [storm.Status.AT_BOUND, storm.Status.OK]
    gradient = jax.grad(
        lambda value: storm.estimate(Line(0.0, value), counts, duration).model.slope.sum()
    )(offset)
    assert_allclose(gradient, [0, -duration.sum() / (duration @ duration)], rtol=1e-5)
    assert storm.estimate(Line(0.0, 20.0), counts[:, 1], duration).model.slope == pytest.approx(
        -1.5
    )


def test_genes_by_cells_is_refused():
    with pytest.raises(storm.InputError, match="cells by genes"):
        storm.estimate(Baseline(1.0, 1.0), np.ones((3, 10)), np.ones(10))


@pytest.mark.slow
@pytest.mark.parametrize("start", [Baseline(1.0, 1.0), Splicing(1.0, 1.0, 1.0)], ids=type)
def test_totals_give_the_steady_state_fit_and_its_errors(simulated, start):
    has_splicing = isinstance(start, Splicing)
    adata = simulated("stationary", splicing=has_splicing, durations=(1.0,), dispersion=0.3)
    model = type(start).__name__.lower()
    storm.tl.fit(adata, duration=1, model=model, method="steady_state", **PERFECT_LABEL)
    layers = {name: x.toarray() for name, x in adata.layers.items() if hasattr(x, "toarray")}
    new = (layers["ul"], layers["sl"]) if has_splicing else layers["new"]
    total = (new[0] + layers["uu"], new[1] + layers["su"]) if has_splicing else layers["total"]
    result = storm.estimate(start, new, 1.0, adata.obs["storm_size_factor"], total=total)
    for name in start.rate_names:
        rate, high = adata.var[f"storm_{name}"], adata.var[f"storm_{name}_high"]
        assert_allclose(getattr(result.model, name), rate, rtol=5e-3)
        error = rate * np.log(high / rate) / 1.966
        is_interior = (high < 100).to_numpy()
        assert_allclose(
            getattr(result.standard_error, name)[is_interior], error[is_interior], rtol=2e-2
        )


class NegativeBinomial(eqx.Module):
    alpha: jax.Array
    gamma: jax.Array
    dispersion: jax.Array
    bounds: ClassVar = Baseline.bounds | {"dispersion": (1e-3, 100.0)}

    def log_prob(self, counts, duration, size_factor):
        mean = Baseline(self.alpha, self.gamma).mean(duration, size_factor)
        success = 1 / (1 + self.dispersion * mean)
        return jax.scipy.stats.nbinom.logpmf(counts, 1 / self.dispersion, success)


@pytest.mark.slow
@pytest.mark.parametrize("build_model", [Baseline, lambda *rates: NegativeBinomial(*rates, 0.5)])
def test_one_duration_of_new_counts_determines_no_gamma(simulated, build_model):
    counts = simulated("stationary", durations=(1.0,), dispersion=0.5, depth=1000).layers["new"]
    for gamma in (0.05, 3.0):
        result = storm.estimate(build_model(1.0, gamma), counts[:, :8], 1.0)
        assert (result.status == storm.Status.UNDETERMINED).all()
        assert np.isinf(result.standard_error.gamma).all()


def test_ambiguous_field_shape_is_refused():
    duration, offset = jnp.arange(8.0), 10 * jnp.arange(8.0)
    counts = jnp.tile((offset + 1.5 * duration)[:, None], 8)
    with pytest.raises(storm.InputError, match="per gene or per cell"):
        storm.estimate(Line(0.0, offset), counts, duration)
    assert_allclose(
        storm.estimate(Line(0.0, offset[:, None]), counts, duration).model.slope, 1.5, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["stationary", "two_branches"])
def test_custom_model_gets_intervals_statuses_and_velocity(simulated, scenario):
    adata = simulated(scenario, n_cells=1000, n_genes=160, dispersion=0.3, depth=3000)
    adata.layers["new"] = adata.layers["new"].multiply(np.arange(160) > 0).tocsr()
    model = NegativeBinomial(1.0, 0.3, 1.0)
    storm.tl.fit(
        adata, duration="duration", model=model, size_factor="true_size_factor", **PERFECT_LABEL
    )
    var = adata.var[1:]
    assert adata.var["storm_status"].iloc[0] != "ok"
    assert (var["storm_status"] == "ok").mean() > 0.95
    assert (var["storm_gamma"] / var["true_gamma"] - 1).abs().median() < 0.05
    assert var["true_gamma"].between(var["storm_gamma_low"], var["storm_gamma_high"]).mean() > 0.88
    assert var["storm_dispersion"][~var["true_changing"]].median() == pytest.approx(0.3, abs=0.03)
    assert np.isfinite(storm.tl.velocity(adata).layers["velocity"]).all()


@pytest.mark.slow
def test_past_states_are_the_default_fit_and_differentiable(cells):
    storm.tl.fit(cells, duration="duration", **PERFECT_LABEL)
    with enable_x64():
        model, genes = storm.tl.past_states(cells, duration="duration")

        def compute_log_gamma(efficiency):
            log_gamma = jnp.log(model.rates(efficiency).gamma)
            return log_gamma.sum(), log_gamma

        differentiate = jax.value_and_grad(compute_log_gamma, has_aux=True)
        (upper, log_gamma), slope = jax.device_get(differentiate(1.0))
        (lower, _), _ = jax.device_get(differentiate(1 - 1e-7))
    assert_allclose(np.exp(log_gamma), cells.var.loc[genes, "storm_gamma"], rtol=1e-3)
    assert_allclose(slope, (upper - lower) / 1e-7, rtol=1e-3)
