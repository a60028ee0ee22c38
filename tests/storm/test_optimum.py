"""Fits from sums reach the optimum of the per-cell likelihood, as SciPy finds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, sparse
from scipy.special import xlogy

import storm_jax as storm
from _storm_common.compiling import enable_x64
from storm_jax.data.strata import Strata
from storm_jax.data.sums import compute_gene_sums
from storm_jax.estimators import count_models
from storm_jax.estimators.steady_state import Transient
from storm_jax.io.loading import load_experiment
from storm_jax.io.options import Options
from storm_jax.models import Baseline, Splicing, Switching

RATE_NAMES = {
    "baseline": ["gamma"],
    "splicing": ["beta", "gamma_s"],
    "switching": ["gamma", "p_off"],
}
PERFECT_LABEL = {"efficiency": 1, "lag": 0, "dropout": 0}
LOG_RATE_BOUNDS = (np.log(1e-3), np.log(100))


def integrate_decay(rate, duration):
    return -np.expm1(-rate * duration) / rate


def sum_poisson_terms(count, mean):
    return (xlogy(count, mean) - mean).sum()


def compute_log_likelihood(model, method, counts, duration, size_factor, alpha, *rates):
    if model == "switching":
        (gamma, p_off), new = rates, counts["new"]
        mean = size_factor * alpha * integrate_decay(gamma, duration)
        on = np.log1p(-p_off) + xlogy(new, mean) - mean
        return np.where(new == 0, np.logaddexp(np.log(p_off + 1e-300), on), on).sum()
    first = rates[0]
    new, old = integrate_decay(first, duration), np.exp(-first * duration) / first
    if model == "baseline":
        pairs = [(counts["new"], new), (counts["total"] - counts["new"], old)]
    else:
        slower_rate, rate_difference = min(rates), abs(first - rates[1]) + 1e-300
        in_transit = np.exp(-slower_rate * duration) * integrate_decay(rate_difference, duration)
        sl, su = (
            integrate_decay(rates[1], duration) - in_transit,
            np.exp(-rates[1] * duration) / rates[1] + in_transit,
        )
        pairs = [(counts["ul"], new), (counts["sl"], sl), (counts["uu"], old), (counts["su"], su)]
    observed_pairs = pairs if method == "steady_state" else pairs[: len(pairs) // 2]
    return sum(
        sum_poisson_terms(count, size_factor * alpha * mean) for count, mean in observed_pairs
    )


def maximize_with_scipy(compute_objective, model, fitted_parameters):
    """The maximum from several starts, which include `fitted_parameters`."""
    is_switching = model == "switching"
    bounds = [(-25, 15), LOG_RATE_BOUNDS, (0, 0.999) if is_switching else LOG_RATE_BOUNDS][
        : len(fitted_parameters)
    ]
    is_log = np.array([True, True, not is_switching])[: len(bounds)]
    starts = [[0, x, 0.3 if is_switching else -x][: len(bounds)] for x in (-2, 1)]
    starts.append(np.where(is_log, np.log(np.maximum(fitted_parameters, 1e-10)), fitted_parameters))

    def compute_loss(x):
        return -compute_objective(*np.where(is_log, np.exp(x), x))

    options = {"method": "L-BFGS-B", "bounds": bounds, "options": {"ftol": 1e-13}}
    return -min(optimize.minimize(compute_loss, start, **options).fun for start in starts)


def read_gene_counts(adata, gene):
    names = adata.uns["storm"]["layers"].values()
    return {name: adata.layers[name][:, gene].toarray().ravel().astype(float) for name in names}


@pytest.mark.parametrize(
    ("model", "method", "options"),
    [
        ("baseline", "transient", {}),
        ("baseline", "steady_state", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("splicing", "transient", {"splicing": True}),
                ("splicing", "steady_state", {"splicing": True}),
                ("switching", "transient", {}),
                ("switching", "transient", {"p_off": 0.4, "size_spread": 1.0, "depth": 2000}),
            ]
        ),
    ],
)
def test_every_gene_is_at_the_optimum(simulated, model, method, options):
    adata = simulated(n_genes=30, **options)
    storm.tl.fit(adata, duration="duration", model=model, method=method, **PERFECT_LABEL)
    duration, size_factor = adata.obs[["storm_duration", "storm_size_factor"]].to_numpy().T
    fitted = adata.var[[f"storm_{name}" for name in ["alpha", *RATE_NAMES[model]]]].to_numpy()
    assert set(adata.var["storm_status"]) <= {"ok", "at_bound"}
    for gene, fitted_parameters in enumerate(fitted):
        counts = read_gene_counts(adata, gene)

        def compute_objective(*parameters, counts=counts):
            return compute_log_likelihood(model, method, counts, duration, size_factor, *parameters)

        assert (
            compute_objective(*fitted_parameters)
            > maximize_with_scipy(compute_objective, model, fitted_parameters) - 1e-3
        )


def test_gene_on_a_bound_has_the_status_at_bound(cells):
    storm.tl.fit(cells, duration="duration", method="transient")
    on_bound = cells.var["storm_gamma"].isin([1e-3, 100])
    assert on_bound.any()
    assert (on_bound == (cells.var["storm_status"] == "at_bound")).all()
    assert not cells.var["storm_selected"][on_bound].any()


def test_one_duration_has_the_closed_form(simulated):
    adata = simulated(durations=(2.0,))
    storm.tl.fit(adata, duration=2, method="steady_state", **PERFECT_LABEL)
    new, total = (
        np.asarray(adata.layers[name].sum(axis=0), float).ravel() for name in ("new", "total")
    )
    gamma = -np.log1p(-new / total) / 2
    assert_allclose(adata.var["storm_gamma"], gamma, rtol=1e-6)
    assert_allclose(
        adata.var["storm_alpha"], gamma * total / adata.obs["storm_size_factor"].sum(), 1e-6
    )
    assert adata.var[["storm_r2", "storm_robustness"]].isna().all(axis=None)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Baseline, Splicing, Switching])
def test_gradients_from_sums_are_those_of_the_summed_log_prob(simulated, model):
    adata = simulated(splicing=model is Splicing)
    experiment = load_experiment(
        adata, Options("duration"), Splicing if model is Splicing else Baseline
    )[0]
    strata = Strata.from_experiment(experiment, experiment.labeled)
    sums = compute_gene_sums(experiment, strata, totals=False)
    counts = [adata.layers[name][:, 0].toarray().ravel() for (name,) in experiment.layout.new]

    def sum_log_probs(x):
        observed = counts if model is Splicing else counts[0]
        return model(*x).log_prob(observed, experiment.duration, experiment.size_factor).sum()

    with enable_x64():
        point = jnp.array([1.0, 0.5, 0.2][: 2 + (model is not Baseline)])
        if model is Switching:
            nodes, by_gene = count_models.sum_zero_weights(experiment, strata, sums)
            first = jax.tree.map(lambda x: x[0], by_gene)
            gradient_from_sums = jax.grad(
                lambda x: count_models.compute_zero_inflated_log_likelihood(
                    model(*x).on.mean(strata.design.began), x[2], nodes, first
                )
            )
            assert_allclose(
                jax.jit(gradient_from_sums)(point),
                jax.jit(jax.grad(sum_log_probs))(point),
                rtol=1e-4,
            )
            return

        def compute_terms(x):
            return Transient.terms(model(*x), strata.design, jnp.asarray(sums.values[0]))

        point = point.at[0].set(
            jax.jit(compute_terms)(point).model.alpha
        )  # On the alpha-stationary line.
        gradient_from_sums = jax.jit(jax.grad(lambda x: compute_terms(x).compute_log_likelihood()))(
            point
        )
        assert_allclose(
            gradient_from_sums, jax.jit(jax.grad(sum_log_probs))(point), rtol=1e-7, atol=1e-7
        )


@pytest.mark.slow
@pytest.mark.parametrize("model", RATE_NAMES)
def test_r2_is_the_adjusted_fraction_of_deviance(simulated, model):
    adata = simulated(splicing=model == "splicing", p_off=0.3 * (model == "switching"))
    storm.tl.fit(adata, duration="duration", model=model, method="transient")
    duration, size_factor = adata.obs[["storm_duration", "storm_size_factor"]].to_numpy().T
    for gene in range(4):
        counts, row = read_gene_counts(adata, gene), adata.var.iloc[gene]
        new = [counts[name] for name in (["ul", "sl"] if model == "splicing" else ["new"])]
        parameters = [row[f"storm_{name}"] for name in ["alpha", *RATE_NAMES[model]]]
        fitted = compute_log_likelihood(
            model, "transient", counts, duration, size_factor, *parameters
        )
        null = sum(sum_poisson_terms(x, size_factor * x.sum() / size_factor.sum()) for x in new)
        if model == "switching":

            def compute_null_likelihood(*x, counts=counts):
                return compute_log_likelihood(model, "transient", counts, 1.0, size_factor, *x)

            null = maximize_with_scipy(compute_null_likelihood, model, np.array(parameters))
        saturated, dof = sum(sum_poisson_terms(x, x) for x in new), len(new) * (len(duration) - 1)
        expected = 1 - (saturated - fitted) / (dof - 1) / ((saturated - null) / dof)
        assert_allclose(row["storm_r2"], expected, atol=1e-4)
    assert adata.var["storm_selected"].sum() == 0.4 * adata.n_vars


def test_robustness_is_the_variation_of_the_likelihood_along_the_line(cells):
    storm.tl.fit(cells, duration="duration", method="steady_state", **PERFECT_LABEL)
    duration, size_factor = cells.obs[["storm_duration", "storm_size_factor"]].to_numpy().T
    gamma = np.linspace(1e-6, 1.5, 1001)
    shapes = size_factor * integrate_decay(gamma[:, None], duration)
    for gene, new in enumerate(cells.layers["new"][:, :5].T.toarray().astype(float)):
        profile = [sum_poisson_terms(new, shape * new.sum() / shape.sum()) for shape in shapes]
        expected = integrate.trapezoid(np.abs(np.gradient(profile, gamma)), gamma)
        assert_allclose(cells.var["storm_robustness"].iloc[gene], expected, rtol=2e-3)


def test_chase_is_a_poisson_regression_on_time(cells):
    rng = np.random.default_rng(0)
    duration = rng.choice([0.0, 1, 2, 4, 6], cells.n_obs)
    total = cells.layers["total"].toarray().astype(int) * 5
    new = rng.binomial(total, 0.8 * np.exp(-np.outer(duration, cells.var["true_gamma"])))
    cells.layers.update(new=sparse.csr_matrix(new), total=total)
    cells.obs["chased"] = duration
    storm.tl.fit(cells, duration="chased", method="chase")
    # The totals do not change with the chase time, so they are the regression's exposure.
    for gene in range(5):

        def compute_score(gamma, count=new[:, gene], exposure=total[:, gene]):
            expected_time = np.average(duration, weights=exposure * np.exp(-gamma * duration))
            return expected_time - np.average(duration, weights=count)

        assert_allclose(
            cells.var["storm_gamma"].iloc[gene], optimize.brentq(compute_score, 1e-3, 10), 1e-6
        )
    is_covered = cells.var["true_gamma"].between(
        cells.var["storm_gamma_low"], cells.var["storm_gamma_high"]
    )
    assert is_covered.mean() >= 0.88
    with pytest.raises(storm.InputError, match="method='chase'"):
        storm.tl.fit(cells, duration="chased")
    with pytest.raises(storm.InputError, match="chase does not measure"):
        storm.tl.velocity(cells)


def test_fit_of_a_second_data_set_compiles_nothing(simulated, caplog):
    first, second = simulated(), simulated(n_cells=1300, n_genes=75, durations=(0.5, 1.0, 2.0))
    for adata in (first, second):
        caplog.clear()
        jax.config.update(
            "jax_log_compiles", True
        )  # The context manager would miss the worker threads.
        try:
            storm.tl.fit(adata, duration="duration")
        finally:
            jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text
