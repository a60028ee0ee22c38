"""The measurement model, against simulated truth and independent computations."""

import anndata as ad
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from storm_calibration import score_draws, score_fit
from storm_experiments import Design, Harvest, Nuisances, integrate_harvest, simulate_experiment

import storm_jax as storm
from _storm_common.compiling import enable_x64
from storm_jax.estimators.measurement import likelihood
from storm_jax.estimators.measurement.controls import estimate_gene_background
from storm_jax.tools.record import read_stated_experiment

CONTROL = (Harvest(0.0),)
PULSES = tuple(Harvest(hours) for hours in (1, 2, 4, 8))
CHASE = tuple(Harvest(22, hours) for hours in (0, 0.5, 1, 3, 6, 12, 24))


def simulate_bulk(harvests, replicate_count=2, gene_count=600, seed=0, **nuisances):
    """At most 8 labeled samples, so that the tests share their compiled programs."""
    design = Design(harvests, True, replicate_count, gene_count, depth=4)
    return simulate_experiment(design, Nuisances(**nuisances), seed)


def fit_experiment(experiment, **options):
    storm.tl.fit(experiment.adata, **experiment.options | options)
    return score_fit(experiment.adata.var), experiment.adata.uns["storm"]


def assert_calibrated(score, max_error):
    assert abs(score["bias %"]) < max_error / 2
    assert score["error %"] < max_error
    assert score["coverage %"] > 90


def test_labeled_fraction_matches_integration_over_age():
    gamma, nuisances = np.array([0.3]), Nuisances(lag=0.4, washout_delay=0.8)
    harvests = (Harvest(2.0), Harvest(6.0, 0.5), Harvest(6.0, 3.0))
    new, old = np.hstack(
        [integrate_harvest(harvest, gamma, lambda _: 1, nuisances) for harvest in harvests]
    )
    labeled = 0.02 + 0.98 * 0.6 * new / (new + old)
    expected = 0.7 * labeled / (0.7 * labeled + 1 - labeled)

    pulse, chase, _ = np.nan_to_num(harvests).T
    loss, zeros = np.full(3, -np.log(0.6)), np.zeros(3)
    samples = likelihood.SampleValues(pulse, chase, loss, zeros, np.zeros(5), np.zeros(()))
    values = np.zeros(8)
    columns = [likelihood.LOG_GAMMA, likelihood.LAG, likelihood.WASHOUT, likelihood.DROPOUT]
    values[columns] = np.log(0.3), 0.4, 0.8, 0.3
    with enable_x64():
        actual = likelihood.compute_labeled_fraction(samples, 0.02, 1.0, jnp.asarray(values))
    assert_allclose(actual, expected, rtol=1e-9)


def test_gene_background_is_shrunk_but_keeps_outliers():
    rng = np.random.default_rng(0)
    truth = np.append(0.3, rng.lognormal(np.log(0.01), 0.3, 2999))
    total = np.append(100, rng.integers(20, 400, 2999))
    truth[1:30] = rng.uniform(0.1, 0.5, 29)
    labeled = rng.binomial(total, truth)
    mean, variance = estimate_gene_background(labeled.astype(float), total.astype(float))
    assert np.median(np.abs(mean - truth)) < 0.5 * np.median(np.abs(labeled / total - truth))
    assert mean[0] == pytest.approx(0.3, abs=0.1)
    assert np.mean(np.abs(mean - truth) < stats.norm.ppf(0.975) * np.sqrt(variance)) > 0.9


def test_clean_data_get_no_correction_and_narrow_intervals():
    experiment = simulate_bulk(tuple(map(Harvest, (0.5, 1, 2, 4, 8))), replicate_count=1)
    score, record = fit_experiment(experiment)
    assert (record["efficiency"], record["lag"], record["dropout"]) == (1, 0, 0)
    assert not record["background"]
    assert score["width"] < 1.4
    assert_calibrated(score, 4)
    estimated = experiment.adata.var["storm_gamma"].copy()
    fit_experiment(experiment, efficiency=1, lag=0, dropout=0, background=0)
    assert_allclose(estimated, experiment.adata.var["storm_gamma"])


@pytest.mark.parametrize(("efficiency", "lag"), [(0.5, 0.75), (0.9, 0.25), (0.7, 0), (1, 0.4)])
def test_fit_estimates_efficiency_and_lag(efficiency, lag):
    score, record = fit_experiment(simulate_bulk(PULSES, efficiency=efficiency, lag=lag))
    assert record["efficiency"] == pytest.approx(efficiency, abs=0.02 * (efficiency < 1))
    assert record["lag"] == pytest.approx(lag, abs=0.04 * (lag > 0))
    assert_calibrated(score, 5)


def test_fit_estimates_efficiency_by_gene():
    experiment = simulate_bulk(PULSES, efficiency=0.47, thymine_sd=0.25)
    score, record = fit_experiment(experiment)
    var = experiment.adata.var
    assert_calibrated(score, 9)
    assert record["gene_efficiency_sd"] == pytest.approx(
        np.log(var["true_efficiency"]).std(), rel=0.25
    )
    fast = var[var["true_gamma"] > 0.3]
    assert fast["storm_efficiency"].corr(fast["true_efficiency"]) > 0.9
    z_scores = (var["storm_efficiency"] - var["true_efficiency"]) / var["storm_efficiency_error"]
    assert 0.7 < z_scores.std() < 1.3


def test_fit_estimates_background_by_gene():
    experiment = simulate_bulk(PULSES + CONTROL, efficiency=0.6, background=0.02, background_sd=0.9)
    score, _ = fit_experiment(experiment)
    var = experiment.adata.var
    assert_calibrated(score, 5)
    assert var["storm_background"].corr(var["true_background"]) > 0.98
    highest = var.nlargest(20, "true_background")
    assert score_fit(highest)["error %"] < 10
    fit_experiment(experiment, background=0.03)
    assert score_fit(experiment.adata.var.loc[highest.index])["error %"] > 25


def test_fit_estimates_background_without_controls():
    score, record = fit_experiment(simulate_bulk(PULSES, efficiency=0.6, background=0.02))
    assert record["background"] == pytest.approx(0.02, abs=0.005)
    assert_calibrated(score, 6)


@pytest.mark.parametrize("efficiencies", [(1, 0.9), (0.9, 1)])
def test_unequal_samples_of_two_durations_give_no_lag(efficiencies):
    experiment = simulate_bulk((Harvest(2), Harvest(3)), replicate_count=1)
    new = experiment.adata.layers["new"]
    new[:] = np.random.default_rng(0).binomial(new.astype(int), np.c_[list(efficiencies)])
    score, record = fit_experiment(experiment)
    assert record["lag"] == 0
    assert_calibrated(score, 12)


def test_replicates_get_their_own_efficiency():
    experiment = simulate_bulk(PULSES, efficiency=0.6, sample_efficiency_sd=0.12)
    assert_calibrated(fit_experiment(experiment)[0], 5)
    obs = experiment.adata.obs
    assert_allclose(obs["storm_efficiency"], obs["true_efficiency"], rtol=0.05)


def test_fit_restores_dropout():
    experiment = simulate_bulk(PULSES + CONTROL, dropout=0.4)
    score, record = fit_experiment(experiment)
    assert record["dropout"] == pytest.approx(0.4, abs=0.02)
    assert any("lost in handling" in warning for warning in record["warnings"])
    assert_calibrated(score, 4)
    assert fit_experiment(experiment, dropout=0)[0]["error %"] > 15
    assert_calibrated(fit_experiment(experiment, dropout=0.4)[0], 4)


def test_noise_between_samples_is_no_dropout_and_widens_the_intervals():
    score, record = fit_experiment(simulate_bulk(PULSES + CONTROL, sample_noise_sd=0.15))
    assert record["dropout"] == 0
    assert_calibrated(score, 8)


@pytest.mark.parametrize("seed", range(3))
def test_one_duration_bounds_the_efficiency_by_the_fastest_genes(seed):
    design = {"harvests": (Harvest(4),), "gene_count": 2000, "seed": seed}
    experiment = simulate_bulk(**design, efficiency=0.5, thymine_sd=0.25, lag=0.3)
    score, _ = fit_experiment(experiment)
    assert 1 / 1.5 < 1 + score["bias %"] / 100 < 1.5
    assert score["coverage %"] > 90
    assert fit_experiment(experiment, efficiency=1)[0]["bias %"] < -55
    assert fit_experiment(simulate_bulk(**design))[1]["efficiency"] == 1


@pytest.mark.parametrize(("hours", "gene_count"), [(1, 600), (4, 40)])
def test_undetermined_efficiency_widens_the_common_scale(hours, gene_count):
    experiment = simulate_bulk((Harvest(hours),), gene_count=gene_count, efficiency=0.5)
    score, record = fit_experiment(experiment)
    var, (low, high) = experiment.adata.var, record["common_scale"]
    assert record["efficiency"] == 1
    assert score["coverage %"] > 90
    assert low < (var["true_gamma"] / var["storm_gamma"]).median() < high
    assert (var["storm_gamma_relative_high"] / var["storm_gamma_relative_low"]).median() < 1.5
    assert any("A second duration" in warning for warning in record["warnings"])
    assert var["storm_selected"].mean() > 0.9
    assert fit_experiment(experiment, efficiency=0.5, lag=0)[1]["common_scale"] == [1, 1]


@pytest.mark.parametrize("efficiency", [0.5, 1])
def test_unspliced_rna_bounds_the_efficiency_of_a_short_pulse(simulated, efficiency):
    adata = simulated("stationary", splicing=True, durations=(1.0,), depth=2000)
    rng = np.random.default_rng(0)
    for labeled, unlabeled in (("ul", "uu"), ("sl", "su")):
        new, old = (adata.layers[name].toarray().astype(int) for name in (labeled, unlabeled))
        adata.layers[labeled] = rng.binomial(new, efficiency)
        adata.layers[unlabeled] = old + new - adata.layers[labeled]
    storm.tl.fit(adata, duration=1, method="steady_state")
    assert adata.uns["storm"]["efficiency"] == pytest.approx(
        efficiency, rel=0.15 * (efficiency < 1)
    )


@pytest.mark.parametrize("washout_delay", [0, 0.8])
def test_chase_estimates_background_and_washout_delay(washout_delay):
    nuisances = {"efficiency": 0.35, "thymine_sd": 0.25, "background": 0.02, "background_sd": 0.5}
    experiment = simulate_bulk(CHASE + CONTROL, 1, washout_delay=washout_delay, **nuisances)
    score, record = fit_experiment(experiment)
    assert record["washout_delay"] == pytest.approx(washout_delay, abs=0.1 * (washout_delay > 0))
    assert record["background"] == pytest.approx(0.023, abs=0.003)
    assert_calibrated(score, 6)
    assert fit_experiment(experiment, background=0)[0]["error %"] > 2 * score["error %"]


def test_chase_ignores_a_change_of_transcription():
    experiment = simulate_bulk(CHASE, 1)
    adata, induced = experiment.adata, slice(60)
    old = adata.layers["total"] - adata.layers["new"]
    adata.layers["total"][:, induced] += 3 * old[:, induced]
    fit_experiment(experiment)
    assert score_fit(adata.var.iloc[induced])["error %"] < 8


def test_pulse_and_chase_share_one_model():
    harvests = PULSES[:3] + tuple(Harvest(22, hours) for hours in (0, 1, 2, 4, 6))
    experiment = simulate_bulk(harvests, 1, efficiency=0.8, washout_delay=1.0)
    new = experiment.adata.layers["new"]
    new[3:] = np.random.default_rng(0).binomial(new[3:].astype(int), 0.75)
    score, record = fit_experiment(experiment)
    assert record["washout_delay"] == pytest.approx(1, abs=0.1)
    assert_calibrated(score, 5)


def test_stored_model_corrects_a_subset_of_a_saved_fit(tmp_path):
    nuisances = {"efficiency": 0.5, "thymine_sd": 0.3, "background": 0.02, "dropout": 0.3}
    experiment = simulate_bulk(PULSES + CONTROL, background_sd=0.7, **nuisances)
    fit_experiment(experiment)
    experiment.adata.write_h5ad(tmp_path / "fit.h5ad")
    subset = ad.read_h5ad(tmp_path / "fit.h5ad")[2:8, 500:100:-1].copy()

    def compute_fractions(adata):
        stored = read_stated_experiment(adata, "storm")
        new, total = stored.stack_blocks(lambda cells: cells.new + cells.total, description="")
        return new / total if not sparse.issparse(new) else new.toarray() / total.toarray()

    fraction = compute_fractions(subset)
    truth = -np.expm1(-np.outer(subset.obs["duration"], subset.var["true_gamma"]))
    assert np.median(np.abs(fraction / truth - 1)) < 0.1
    subset.layers.update(
        {name: sparse.csr_matrix(subset.layers[name]) for name in ("new", "total")}
    )
    assert_allclose(compute_fractions(subset), fraction)


def test_model_is_independent_of_the_fitted_genes():
    experiment = simulate_bulk(PULSES + CONTROL, efficiency=0.5, thymine_sd=0.3, background=0.02)
    fit_experiment(experiment)
    expected = experiment.adata.var.filter(like="storm_").select_dtypes("number").iloc[::50]
    fit_experiment(experiment, genes=list(expected.index))
    assert_allclose(experiment.adata.var.loc[expected.index, expected.columns], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        "one_duration",
        "durations",
        "chase",
        pytest.param(
            "pulse_and_chase",
            marks=pytest.mark.xfail(
                strict=False,
                reason="Seed 503 has a gradual uptake and washout, which the model approximates by "
                "delays. Its bias is -16% and its coverage 24%.",
            ),
        ),
        "time_course",
        "stimulus",
    ],
)
def test_intervals_cover_random_experiments(schedule):
    draws = score_draws([f"bulk/{schedule}"], range(500, 506), gene_count=400, replicate_count=1)
    assert draws["coverage %"].mean() > 88
    assert (draws.loc[draws["perfect label"], "bias %"].abs() < 15).all()


@pytest.mark.slow
def test_intervals_cover_random_experiments_of_cells():
    draws = score_draws(["cells/durations"], range(500, 504), gene_count=300, cell_count=600)
    assert 88 < draws["coverage %"].mean() < 99.5
