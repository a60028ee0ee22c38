"""Harvests at known times after a stimulus."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import storm_jax as storm
from _storm_common.compiling import enable_x64, jit_full_precision
from storm_jax.cli import main
from storm_jax.data.strata import Design
from storm_jax.estimators.time_course.timeline import Timeline, choose_knots, compute_count_basis
from storm_jax.models import Splicing
from storm_jax.tools.fitting import fit_adata

COURSE_OPTIONS = {"duration": "duration", "time": "time"}
PERFECT_LABEL = {"efficiency": 1, "lag": 0}


@pytest.fixture
def course(simulated):
    return simulated("time_course", n_cells=2000, n_genes=250, seed=5)


def compute_median_error(var, rate="gamma"):
    return (var[f"storm_{rate}"] / var[f"true_{rate}"] - 1).abs().median()


def compute_coverage(var, rate="gamma"):
    return var[f"true_{rate}"].between(var[f"storm_{rate}_low"], var[f"storm_{rate}_high"]).mean()


def simulate_relaxation(harvests, duration, fold_change, response_hours, depth, row_count):
    """Alpha relaxes exponentially to `fold_change` times its level. Totals have a closed form."""
    rng = np.random.default_rng(0)
    gamma = rng.lognormal(np.log(0.2), 0.6, len(fold_change))
    level = depth * rng.lognormal(0, 0.8, len(fold_change))
    time = np.resize(np.array(harvests, float), (row_count, 1))

    def compute_total(hours):
        hours, rate = hours.clip(0), 1 / response_hours
        remaining = (rate * np.exp(-gamma * hours) - gamma * np.exp(-rate * hours)) / (rate - gamma)
        return level * (fold_change + (1 - fold_change) * remaining)

    old = compute_total(time - duration) * np.exp(-gamma * duration)
    layers = {"new": rng.poisson(compute_total(time) - old), "old": rng.poisson(old)}
    adata = ad.AnnData(layers=layers)
    adata.obs["time"], adata.var["true_gamma"] = time[:, 0], gamma
    return adata


def draw_fold_changes(gene_count=250):
    rng = np.random.default_rng(1)
    return rng.lognormal(0, 1, gene_count) ** (np.arange(gene_count) % 2)


def test_count_basis_solves_the_rate_equations():
    knots, alpha = np.array([0, 0.5, 1, 2.0]), np.array([1.0, 4, 6, 0.5])
    rates = np.array([[2.0, 0.3], [1.0, 0.6]])  # Before the stimulus, and after it.
    design = Design(np.array([2, 0.75, 1.5]), np.array([0, 0, 0.5]), np.array([1, 2, 2.0]))
    timeline = Timeline.from_lineages([knots[1:]], np.zeros(3, int))
    timeline = timeline._replace(epoch=np.array([0, 1, 1, 1]))
    with enable_x64():
        compute_basis = jit_full_precision(compute_count_basis, static_argnums=0)
        means = np.asarray(compute_basis(Splicing, rates, timeline, design)) @ alpha

    def compute_derivative(time, rna, label_start, label_end):
        beta, gamma = rates[int(time > 0)]
        is_labeled = label_start < time < label_end
        synthesis = np.interp(time, knots, alpha) * np.array([is_labeled, not is_labeled])
        unspliced, spliced = rna[::2], rna[1::2]
        return np.ravel([synthesis - beta * unspliced, beta * unspliced - gamma * spliced], "F")

    for stratum_means, began, ended, harvest in zip(means, *design[:3], strict=True):
        solution = solve_ivp(
            compute_derivative,
            (-2, harvest),
            [0, 0, *(alpha[0] / rates[0])],
            args=(harvest - began, harvest - ended),
            rtol=1e-9,
            atol=1e-9,
            max_step=0.01,
        )
        assert_allclose(stratum_means, solution.y[:, -1], 5e-3)


@pytest.mark.parametrize("harvest_count", [2, 12, 13, 23, 100])
def test_knots_are_bounded_in_number_and_span_the_harvests(harvest_count):
    harvests = np.arange(harvest_count, dtype=float)
    knots = choose_knots(harvests)
    assert min(harvest_count, 23) <= len(knots) <= 23
    assert 0 < knots[0] < harvests[1] <= knots[-1] == harvests[-1]


def test_fit_recovers_rates_and_transcription(course, tmp_path):
    storm.tl.fit(course, size_factor="true_size_factor", **COURSE_OPTIONS, **PERFECT_LABEL)
    assert course.uns["storm"]["method"] == "time_course"
    assert_allclose(course.obs["storm_size_factor"], course.obs["true_size_factor"])
    changing = course.var["true_changing"]
    assert compute_median_error(course.var[changing]) < 0.08
    assert 0.88 <= compute_coverage(course.var) <= 0.99
    assert course.var["storm_departed"][changing].mean() > 0.8
    assert course.var["storm_departed"][~changing].mean() < 0.05
    constant = course[:, ~changing]
    ratio = constant.varm["storm_transcription"] / constant.var[["true_alpha"]].to_numpy()
    assert np.median(np.abs(ratio / np.median(ratio) - 1)) < 0.08

    storm.write(course, tmp_path / "fit.h5ad")
    ax = storm.pl.time_course(storm.read(tmp_path / "fit.h5ad"), "gene1")
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), course.varm["storm_transcription"][1])


def test_derivatives_of_gamma_match_finite_differences(course):
    """Within the change of the walk's prior, which the derivatives hold fixed."""

    def fit_log_gamma(adata, **labeling):
        options = COURSE_OPTIONS | PERFECT_LABEL | labeling
        _, fits = fit_adata(adata, None, size_factor="true_size_factor", **options)
        return fits.by_group[0].rates["gamma"], fits.by_group[0].group.sums

    rate, sums = fit_log_gamma(course)
    for column, labeling, step in [(0, {"efficiency": 0.98}, -0.02), (1, {"lag": 0.01}, 0.01)]:
        change = fit_log_gamma(course, **labeling)[0].value - rate.value
        assert np.median(change / (step * rate.by_labeling[:, column])) == pytest.approx(
            1, abs=0.05
        )

    new = course.layers["new"].toarray()
    new[course.obs["time"] == 0, :10] *= 0.9
    course.layers["new"] = new
    changed_rate, changed_sums = fit_log_gamma(course)
    predicted = (rate.influence * (changed_sums.values - sums.values)).sum(axis=(1, 2, 3))
    change = changed_rate.value - rate.value
    assert np.median(change[:10] / predicted[:10]) == pytest.approx(1, abs=0.2)


def test_fit_measures_the_effective_label_of_each_harvest(course):
    labeled_fraction = np.where(course.obs["time"] == 4, 0.7, 1)[:, None]
    new = course.layers["new"].toarray().astype(int)
    course.layers["new"] = np.random.default_rng(0).binomial(new, labeled_fraction)
    storm.tl.fit(course, duration=1.5, time="time", size_factor="true_size_factor")
    record = course.uns["storm"]
    hours = (1.5 - record["lag"]) * record["efficiency"] * record["course"]["uptake"]
    assert_allclose(hours / hours[0], [1, 1, 0.7, 1, 1], atol=0.05)
    assert hours[0] == pytest.approx(0.5, rel=0.2)
    assert compute_coverage(course.var) > 0.88


@pytest.mark.parametrize("spacing", [0.25, 2, 6, 24])
def test_perfect_label_gives_no_lag_at_any_spacing(spacing):
    adata = simulate_relaxation(spacing * np.arange(5), 2, draw_fold_changes(), 4, 3, 1500)
    storm.tl.fit(adata, duration=2, time="time")
    assert adata.uns["storm"]["lag"] == 0
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"]).median() == pytest.approx(
        1, abs=0.05
    )
    assert compute_coverage(adata.var) > 0.9


@pytest.mark.parametrize("size_factor", [None, 1])
def test_global_transcription_block_is_not_read_as_poor_labeling(size_factor):
    adata = simulate_relaxation([0, 1, 2, 4, 6], 1, np.full(250, 0.25), 1e-3, 2000, 15)
    storm.tl.fit(adata, duration=1, time="time", size_factor=size_factor)
    alpha = adata.varm["storm_transcription"]
    assert np.median(alpha[:, -1] / alpha[:, 0]) == pytest.approx(0.25, rel=0.1)
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"]).median() == pytest.approx(
        1, abs=0.05
    )
    assert compute_coverage(adata.var) > 0.9
    assert_allclose(adata.obs["storm_size_factor"] / adata.obs["storm_size_factor"].iloc[0], 1, 0.1)


@pytest.mark.slow
def test_one_harvest_with_its_reference_has_calibrated_intervals():
    adata = simulate_relaxation([0, 4], 2, draw_fold_changes(), 1, 3, 1500)
    storm.tl.fit(adata, duration=2, time="time", **PERFECT_LABEL)
    assert compute_median_error(adata.var) < 0.04
    assert 0.88 <= compute_coverage(adata.var) <= 0.99


@pytest.mark.slow
def test_fit_finds_the_efficiency_of_a_label_added_with_the_stimulus(simulated):
    adata = simulated("time_course", n_cells=6000, n_genes=250, durations=(2, 4, 8), seed=5)
    adata = adata[adata.obs.eval("duration == time or (time == 0 and duration == 2)")].copy()
    new = adata.layers["new"]
    new.data[:] = np.random.default_rng(0).binomial(new.data.astype(int), 0.6)
    storm.tl.fit(adata, size_factor="true_size_factor", **COURSE_OPTIONS)
    assert adata.uns["storm"]["efficiency"] == pytest.approx(0.6, abs=0.02)
    assert compute_median_error(adata.var) < 0.08


@pytest.mark.slow
def test_fit_recovers_splicing_rates(simulated):
    adata = simulated("time_course", n_cells=2000, n_genes=250, splicing=True, depth=1500, seed=5)
    storm.tl.fit(adata, model="splicing", **COURSE_OPTIONS, **PERFECT_LABEL)
    for rate in ("beta", "gamma_s"):
        assert compute_median_error(adata.var[adata.var["true_changing"]], rate) < 0.08
        assert 0.88 <= compute_coverage(adata.var, rate) <= 0.99


@pytest.mark.slow
def test_later_harvests_are_not_called_less_stable(course):
    table = storm.tl.compare(course, groupby="time", **COURSE_OPTIONS)
    assert (table["q_gamma"] < 0.05).groupby(table["group"]).mean().max() <= 0.02
    changing = course.var["true_changing"][table["gene"]].to_numpy()
    assert (table["q_alpha"][changing] < 0.05).mean() > 0.5


def simulate_bulk_treatment():
    """From time 0, genes of kind 0 decay twice as fast, and kinds 1 and 2 change their alpha."""
    rng, kind = np.random.default_rng(0), np.arange(250) % 10
    gamma, level = rng.uniform(0.1, 0.6, 250), rng.lognormal(7.5, 0.5, 250)
    rows = [(condition, time) for condition in ("mock", "treated") for time in (2, 4)]
    obs = pd.DataFrame(2 * rows, columns=["condition", "time"]).rename("sample{}".format)
    is_treated, time = (obs[["condition"]] == "treated").to_numpy(), obs[["time"]].to_numpy()
    later_gamma = gamma * (1 + is_treated * (kind == 0))
    alpha_ratio = np.where(is_treated, np.select([kind == 1, kind == 2], [4, 0.1], 1), 1)
    final_level = level * alpha_ratio * gamma / later_gamma
    total, past_total = (
        final_level + (level - final_level) * np.exp(-later_gamma * hours)
        for hours in (time, time - 1)
    )
    old = past_total * np.exp(-later_gamma)
    layers = {"new": rng.poisson(total - old), "old": rng.poisson(old)}
    return ad.AnnData(obs=obs, layers=layers), kind


@pytest.mark.slow
def test_command_compares_bulk_conditions(tmp_path):
    adata, kind = simulate_bulk_treatment()
    storm.write(adata, tmp_path / "in.h5ad")
    options = [str(tmp_path / "in.h5ad"), "--duration", "1", "--time", "time"]
    options += ["--groupby", "condition", "--reference", "mock"]
    for command in ("compare", "run"):
        assert main([command, *options, "--out", str(tmp_path / command)]) == 0
    table = pd.read_csv(tmp_path / "compare" / "comparison.csv")
    assert (table["q_gamma"][kind == 0] < 0.05).mean() > 0.9
    assert (table["q_gamma"][kind > 0] < 0.05).mean() <= 0.02
    assert (table["q_alpha"][(kind == 1) | (kind == 2)] < 0.05).all()
    rates = pd.read_csv(tmp_path / "run" / "rates_by_group.csv").pivot(
        index="gene", columns="group"
    )
    ratio = rates["half_life", "mock"] / rates["half_life", "treated"]
    assert ratio[kind == 0].median() == pytest.approx(2, rel=0.1)
    assert not (tmp_path / "run" / "velocity.h5ad").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "time_course"}, "Expected time="),
        ({"time": "time", "method": "steady_state"}, "cannot use it"),
        ({"time": "true_size_factor"}, "harvests"),
    ],
)
def test_invalid_options_are_refused(course, options, message):
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit(course, duration="duration", **options)


def test_ambiguous_time_unit_is_refused_with_executable_advice(course):
    with pytest.raises(storm.InputError, match="hours or minutes") as error:
        storm.tl.fit(course, duration=30, unit="min", time="time")
    hours = course.obs["time"].copy()
    exec(str(error.value).split("If they are hours: ")[1], {"adata": course})
    storm.tl.fit(course, duration=30, unit="min", time="time")
    assert list(course.obs["storm_time"]) == list(hours)


def test_single_harvest_is_refused(course):
    with pytest.raises(storm.InputError, match="two or more harvests"):
        storm.tl.fit(course[course.obs["time"] == 2].copy(), **COURSE_OPTIONS)


def test_fit_does_not_overwrite_the_users_time_column(course):
    course.obs["stim_time"] = course.obs["time"]
    with pytest.raises(storm.InputError, match="overwrite 'stim_time'"):
        storm.tl.fit(course, key_added="stim", **COURSE_OPTIONS)


def test_velocity_of_a_subset_of_cells_is_refused(course):
    storm.tl.fit(course, **COURSE_OPTIONS)
    with pytest.raises(storm.InputError, match="fitted cells"):
        storm.tl.velocity(course[::2].copy())


@pytest.mark.slow
def test_conditions_harvested_at_different_times_are_separate_courses(course):
    is_inert = (course.obs["time"] == 0) & (np.arange(course.n_obs) % 2 == 0)
    course.obs.loc[is_inert, "time"] = 3.0
    course.obs["drug"] = course.obs["time"].map({0: "none", 2: "active", 3: "inert"})
    table = storm.tl.compare(course, groupby="drug", reference="none", **COURSE_OPTIONS)
    assert (table.query("group == 'inert'")[["q_gamma", "q_alpha"]] < 0.05).sum().max() <= 2
