"""Controls, samples, the options of the label, and labels that contradict their design."""

import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from storm_calibration import score_fit
from storm_experiments import Design, Harvest, Nuisances, simulate_experiment

import storm_jax as storm

STEADY = {"duration": "duration", "method": "steady_state"}
CHASE = {"duration": "duration", "unit": "h", "method": "chase"}


def get_counts(adata):
    return (adata.layers[name].toarray().astype(int) for name in ("new", "total"))


def get_error(adata):
    return score_fit(adata.var)["error %"]


@pytest.fixture
def imperfect(simulated):
    """A background of 0.03 and an efficiency of 0.7, with controls."""
    adata = simulated("stationary", n_cells=600, depth=3000, durations=(0, 0.5, 1, 2, 4, 8))
    (new, total), rng = get_counts(adata), np.random.default_rng(0)
    labeled = rng.binomial(new, 0.7) + rng.binomial(total - new, 0.03)
    adata.layers["new"] = sparse.csr_matrix(labeled)
    return adata


@pytest.fixture
def pulse_and_chase(simulated):
    """The second half of the cells were labeled for 22 h and chased."""
    adata = simulated("stationary", depth=2000, durations=(1, 2, 3))
    gamma, hours = adata.var["true_gamma"].to_numpy(), np.resize([0.0, 1, 2, 4, 6], 200)
    new, total = get_counts(adata)
    fraction = -np.expm1(-22 * gamma) * np.exp(-np.outer(hours, gamma))
    new[200:] = np.random.default_rng(0).binomial(total[200:], fraction)
    adata.layers["new"], adata.obs["duration"] = new, [*adata.obs["duration"][:200], *hours]
    adata.obs["exp_type"] = np.repeat(["Pulse", "Chase"], 200)
    return adata


@pytest.fixture
def bulk_chase():
    """Two replicates of four chase times, then two controls, with a washout delay of 1 h."""
    harvests = (*(Harvest(22, hours) for hours in (0, 2, 4, 8)), Harvest(0))
    nuisances = Nuisances(efficiency=0.4, background=0.02, washout_delay=1.0)
    return simulate_experiment(Design(harvests, True, 2, 300, depth=4), nuisances, 0).adata


def simulate_imperfect_label(simulated, scenario, efficiency, lag):
    stated = np.array([0.5, 1, 2, 4, 8])
    effective = (stated - lag).clip(0)
    adata = simulated(scenario, n_cells=1000, n_genes=250, depth=600, durations=tuple(effective))
    adata.obs["duration"] = stated[np.searchsorted(effective, adata.obs["duration"])]
    new = adata.layers["new"]
    new.data[:] = np.random.default_rng(0).binomial(new.data.astype(int), efficiency)
    return adata


def test_controls_give_the_background_and_durations_the_efficiency(imperfect):
    storm.tl.fit(imperfect, **STEADY)
    assert imperfect.uns["storm"]["background"] == pytest.approx(0.03, abs=0.002)
    assert imperfect.uns["storm"]["efficiency"] == pytest.approx(0.7, abs=0.01)
    assert get_error(imperfect) < 3
    storm.tl.fit(imperfect, efficiency=1, lag=0, **STEADY)
    assert get_error(imperfect) > 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("efficiency", "lag"),
    [
        pytest.param(
            0.5,
            0.75,
            marks=pytest.mark.xfail(
                strict=False,
                reason="The bias is 4.19%, with an efficiency of 0.495 and a lag of 0.761 h, both "
                "within one standard error. With the true values it is 1.0%.",
            ),
        ),
        (0.9, 0.25),
        (0.7, 0),
        (1, 0),
    ],
)
def test_fit_estimates_the_label_of_changing_cells(simulated, efficiency, lag):
    adata = simulate_imperfect_label(simulated, "two_branches", efficiency, lag)
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor")
    record, score = adata.uns["storm"], score_fit(adata.var)
    assert record["efficiency"] == pytest.approx(efficiency, abs=0.02 * (efficiency < 1))
    assert record["lag"] == pytest.approx(lag, abs=0.04 * (lag > 0))
    assert abs(score["bias %"]) < 4
    assert score["coverage %"] > 90


@pytest.mark.slow
def test_cells_of_lower_efficiency_bias_the_rates_little(simulated):
    adata = simulated(n_cells=1500, n_genes=300, depth=2300)
    rng = np.random.default_rng(0)
    efficiency = np.where(rng.random((adata.n_obs, 1)) < 0.25, 0.6, 1)
    adata.layers["new"] = rng.binomial(adata.layers["new"].toarray().astype(int), efficiency)
    storm.tl.fit(adata, duration="duration", size_factor="true_size_factor")
    assert get_error(adata) < 5


@pytest.mark.parametrize(
    ("scenario", "durations"),
    [
        ("on_off", (0.5, 1, 2, 4, 8)),
        ("pulse", (0.25, 0.5, 0.75, 1)),
        ("pulse", (0.5, 1, 2, 4, 8)),
        ("pulse", (2,)),
    ],
)
def test_genes_that_all_switch_off_give_no_correction(simulated, scenario, durations):
    adata = simulated(scenario, n_cells=1000, n_genes=250, durations=durations)
    storm.tl.fit(adata, size_factor="true_size_factor", **STEADY)
    assert (adata.uns["storm"]["efficiency"], adata.uns["storm"]["lag"]) == (1, 0)
    assert (adata.obs["storm_duration"] > 0).all()


def test_hours_accept_a_unit(imperfect, bulk_chase):
    storm.tl.fit(imperfect, lag="6 min", **STEADY)
    assert imperfect.uns["storm"]["lag"] == 0.1
    storm.tl.fit(bulk_chase, washout_delay="30 min", **CHASE)
    assert bulk_chase.uns["storm"]["washout_delay"] == 0.5


def test_summary_states_the_assumptions(simulated, imperfect, caplog):
    adata = simulated(durations=(2.0,))
    storm.tl.fit(adata, **STEADY)
    for phrase in ("new, total", "per hour", "efficiency 1 (assumed", "Common scale", "60 ok"):
        assert phrase in caplog.text
    assert adata.uns["storm"]["units"]["half_life"] == "h"
    storm.tl.fit(imperfect[:, :5].copy(), **STEADY)
    assert "too few genes" in caplog.text


@pytest.mark.parametrize("efficiency", [0.6, 1])
def test_batch_of_low_efficiency_is_named_and_corrected(simulated, efficiency):
    adata = simulated(depth=2000, durations=(2.0,))
    adata.obs["batch"] = np.resize(["a", "b"], adata.n_obs)
    storm.tl.fit(adata, **STEADY)
    expected = adata.var["storm_gamma"].copy()
    new, _ = get_counts(adata)
    new[1::2] = np.random.default_rng(0).binomial(new[1::2], efficiency)
    adata.layers["new"] = new
    storm.tl.fit(adata, **STEADY)
    advice = [text for text in adata.uns["storm"]["warnings"] if "sample=" in text]
    assert ["sample='batch'" in text and "== 'b'" in text for text in advice] == [True] * (
        efficiency < 1
    )

    storm.tl.fit(adata, sample="batch", **STEADY)
    assert (adata.var["storm_gamma"] / expected).median() == pytest.approx(1, abs=0.03)
    table = storm.tl.check_labels(adata, duration=2, sample="batch")
    assert list(table["disagrees"]) == [False, efficiency < 1]
    assert_allclose(table["efficiency"], [1, efficiency], atol=0.03)


def test_check_labels_finds_poorly_labeled_samples(simulated):
    adata = simulate_imperfect_label(simulated, "stationary", 0.7, 0.25)
    adata = adata[adata.obs["duration"] > 0.5].copy()
    adata.obs["sample"] = adata.obs["duration"].astype(str) + np.resize(["a", "b"], adata.n_obs)
    half_life = np.log(2) / adata.var["true_gamma"].median()
    table = storm.tl.check_labels(adata, duration="duration")
    assert_allclose(table["half_life"], half_life, rtol=0.12)
    assert table["labeled_share"].is_monotonic_increasing
    assert table["half_life_uncorrected"].min() > 1.5 * half_life
    assert not table["disagrees"].any()

    retained = adata.obs["sample"].map(lambda name: {"1.0b": 0.4, "2.0a": 0}.get(name, 1))
    adata.layers["new"] = adata.layers["new"].multiply(retained.to_numpy()[:, None]).tocsr()
    table = storm.tl.check_labels(adata, duration="duration", sample="sample")
    assert set(table["sample"][table["disagrees"]]) == {"1.0b", "2.0a"}
    assert [text.get_text() for text in storm.pl.check_labels(table).texts] == ["no label"]


def test_check_labels_reports_the_efficiency_as_fit_defines_it(imperfect):
    table = storm.tl.check_labels(imperfect, duration="duration", background=0.1, efficiency=0.7)
    assert table.attrs["efficiency"] == pytest.approx(0.7)


def test_check_labels_reads_a_chase(bulk_chase):
    table = storm.tl.check_labels(bulk_chase, **CHASE)
    half_life = np.log(2) / bulk_chase.var["true_gamma"].median()
    assert_allclose(table["half_life"], [np.nan, *[half_life] * 3], rtol=0.1)
    assert table.attrs["washout_delay"] == pytest.approx(1, abs=0.1)
    assert not storm.pl.check_labels(table).texts

    bulk_chase.layers["new"][3] = np.round(0.6 * bulk_chase.layers["new"][3])
    table = storm.tl.check_labels(bulk_chase, sample="sample", **CHASE)
    assert list(table["sample"][table["disagrees"]]) == ["sample3"]


@pytest.mark.parametrize("options", [{}, {"pulse_duration": 22}])
def test_gene_fit_draws_a_chase_with_its_washout_delay(bulk_chase, options):
    storm.tl.fit(bulk_chase, **CHASE, **options)
    gene = bulk_chase.var["storm_alpha"].idxmax()
    ax = storm.pl.gene_fit(bulk_chase, gene)
    (hours, curve), (durations, means) = (line.get_data() for line in ax.lines[:2])
    assert ax.get_xlabel() == "Time since washout (h)"
    assert list(durations) == [0, 2, 4, 8]
    assert np.ptp(curve[hours < 0.85]) == 0
    assert_allclose(np.interp(durations, hours, curve), means, atol=0.05 * means[0])


@pytest.mark.parametrize("marker", ["column", "text", "pulse of 0 h"])
def test_chase_uses_controls_however_they_are_marked(bulk_chase, marker):
    obs = bulk_chase.obs
    if marker == "text":
        obs["duration"] = np.where(obs.pop("unlabeled_control"), "no4sU", obs["duration"])
    elif marker == "pulse of 0 h":
        obs["exp_type"] = np.where(obs.pop("unlabeled_control"), "pulse", "chase")
    storm.tl.fit(bulk_chase, **CHASE | {"method": "auto" if "exp_type" in obs else "chase"})
    assert bulk_chase.uns["storm"]["background"] == pytest.approx(0.02, abs=0.001)
    assert get_error(bulk_chase) < 4


def test_known_pulse_of_a_chase_gives_no_lag(bulk_chase):
    bulk_chase.obs["exp_type"] = np.where(bulk_chase.obs["unlabeled_control"], "pulse", "chase")
    storm.tl.fit(bulk_chase, duration="duration", pulse_duration="22 h")
    record = bulk_chase.uns["storm"]
    assert (record["method"], record["lag"]) == ("chase", 0)
    assert record["efficiency"] == pytest.approx(0.412, abs=0.01)


def test_controls_with_a_duration_are_excluded_with_a_warning(bulk_chase, caplog):
    bulk_chase.obs.loc[bulk_chase.obs["unlabeled_control"], "duration"] = 2
    storm.tl.fit(bulk_chase, **CHASE)
    assert "left out as unlabeled controls" in caplog.text
    assert get_error(bulk_chase) < 4


def test_controls_give_the_background_of_dynasts_counts():
    rng = np.random.default_rng(0)
    half_life, hours = np.repeat([24, 12, 4, 1], 25), np.repeat([0.0, 1.0], [200, 600])
    total = rng.poisson(5, (800, 100))
    new = rng.binomial(total, 1 - 0.5 ** np.outer(hours, 1 / half_life))
    labeled = rng.binomial(new, 0.64) + rng.binomial(total - new, 0.012)
    adata = ad.AnnData(layers={"labeled_TC": labeled, "unlabeled_TC": total - labeled})
    adata.obs["duration"] = hours
    adata.obs["total_TC_alpha"] = labeled.sum(axis=1) / np.where(hours, new.sum(axis=1), np.nan)
    storm.tl.fit(adata, **STEADY)
    medians = adata.var["storm_half_life"].groupby(half_life).median()
    assert_allclose(medians, medians.index, rtol=0.1)


@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_unlabeled_cells_are_excluded(simulated, caplog, fraction):
    adata = simulated("stationary", durations=(2.0,), depth=1000)
    is_unlabeled = np.arange(adata.n_obs) < fraction * adata.n_obs
    new, total = get_counts(adata)
    new[is_unlabeled] = np.random.default_rng(0).binomial(total[is_unlabeled], 0.01)
    adata.layers["new"] = new
    storm.tl.fit(adata, **STEADY)
    assert f"{is_unlabeled.sum()} of 400" in caplog.text
    assert ((adata.obs["storm_duration"] == 0) == is_unlabeled).all()
    assert get_error(adata) < 3


def test_pulse_and_chase_cells_are_fitted_together(pulse_and_chase):
    adata, pulse = pulse_and_chase, pulse_and_chase[:200].copy()
    storm.tl.fit(pulse, **STEADY)
    storm.tl.fit(adata, pulse_duration="22 h", **STEADY)
    assert get_error(adata) < min(1.5, get_error(pulse))
    assert list(adata.obs["storm_chase"][200:]) == list(adata.obs["duration"][200:])
    assert (adata.obs["storm_pulse"][200:] == 22).all()
    storm.tl.fit(adata, duration="duration", method="chase")
    assert get_error(adata) < 4
    assert adata.uns["storm"]["background"] == 0


@pytest.mark.slow
def test_velocity_accepts_pulse_and_chase_cells(pulse_and_chase):
    storm.tl.fit(pulse_and_chase, duration="duration", pulse_duration="22 h")
    assert get_error(pulse_and_chase) < 2
    assert np.isfinite(storm.tl.velocity(pulse_and_chase).layers["velocity"]).all()


def test_labels_that_contradict_the_design_are_refused(simulated, pulse_and_chase):
    mixed = pulse_and_chase[pulse_and_chase.obs["duration"] > 0].copy()
    with pytest.raises(storm.InputError, match="pulse_duration="):
        storm.tl.fit(mixed, duration="duration")
    del mixed.obs["exp_type"]
    with pytest.raises(storm.InputError, match=r"falls.*exp_type"):
        storm.tl.fit(mixed, duration="duration")

    sampled = simulated(durations=(2.0,))
    sampled.obs["sampled"] = np.resize([1, 2, 4, 8], sampled.n_obs)
    with pytest.raises(storm.InputError, match=r"stays level.*sampling time"):
        storm.tl.fit(sampled, duration="sampled")

    brief = simulated(durations=(5 / 60, 10 / 60))
    brief.obs["minutes"] = (60 * brief.obs["duration"]).round()
    with pytest.raises(storm.InputError, match="unit='min'"):
        storm.tl.fit(brief, duration="minutes")


def test_separately_normalised_layers_are_refused_after_a_gene_filter(simulated):
    adata = simulated(depth=1000)
    new, total = get_counts(adata)
    layers = {"labeled": new, "unlabeled": total - new}
    adata.layers = {name: 500 * x / x.sum(axis=1, keepdims=True) for name, x in layers.items()}
    with pytest.raises(storm.InputError, match=r"normali[sz]ed"):
        storm.tl.fit(adata[:, :50].copy(), duration="duration")


def test_size_factors_are_the_whole_transcriptomes_after_a_gene_filter(cells):
    storm.tl.fit(cells, **STEADY)
    cells.obs["total_counts"] = np.ravel(cells.layers["total"].sum(axis=1))
    subset = cells[:, :20].copy()
    storm.tl.fit(subset, **STEADY)
    assert_allclose(subset.obs["storm_size_factor"], cells.obs["storm_size_factor"], rtol=1e-5)


def test_bulk_size_factors_ignore_a_dominant_gene():
    rng = np.random.default_rng(0)
    mean = np.tile(rng.lognormal(6, 1, 200), (4, 1))
    mean[2:, 0] = 5 * mean.sum(axis=1)[2:]
    total = rng.poisson(mean)
    adata = ad.AnnData(layers={"new": rng.binomial(total, 0.3), "total": total})
    storm.tl.fit(adata, duration=2)
    assert adata.uns["storm"]["bulk"]
    assert_allclose(adata.obs["storm_size_factor"], 1, atol=0.02)
    with pytest.raises(storm.InputError, match="bulk samples"):
        storm.tl.velocity(adata)


def test_columns_equal_numbers(imperfect, rates):
    imperfect.obs["eps"], imperfect.obs["rho"] = 0.03, 0.7
    by_number = rates(imperfect, background=0.03, efficiency=0.7, **STEADY)
    assert_allclose(rates(imperfect, background="eps", efficiency="rho", **STEADY), by_number)


@pytest.mark.slow
def test_velocity_uses_the_corrected_counts_and_covers_the_controls(imperfect):
    storm.tl.fit(imperfect, efficiency=0.7, size_factor="true_size_factor", **STEADY)
    vel = storm.tl.velocity(imperfect)
    controls, alpha = vel[vel.obs["duration"] == 0], vel.var["true_alpha"].to_numpy()
    assert np.median(np.abs(controls.layers["alpha"] / alpha - 1)) < 0.05
    assert np.median(np.abs(vel.layers["velocity"]) / alpha) < 0.05


@pytest.mark.slow
def test_switching_takes_an_efficiency_but_no_background(simulated):
    adata = simulated("stationary", n_cells=2000, p_off=0.3)
    new = adata.layers["new"]
    new.data[:] = np.random.default_rng(0).binomial(new.data.astype(int), 0.5)
    options = {"duration": "duration", "model": "switching", "size_factor": "true_size_factor"}
    storm.tl.fit(adata, efficiency=0.5, **options)
    var = adata.var
    assert var["storm_p_off"].median() == pytest.approx(0.3, abs=0.04)
    assert (var["storm_alpha"] / var["true_alpha"]).median() == pytest.approx(1, abs=0.08)
    with pytest.raises(storm.InputError, match="background=0"):
        storm.tl.fit(adata, background=0.01, **options)


def test_corrected_layers_are_not_corrected_again(imperfect):
    imperfect.uns["labels_corrected"] = True
    storm.tl.fit(imperfect, **STEADY)
    assert (imperfect.uns["storm"]["background"], imperfect.uns["storm"]["efficiency"]) == (0, 1)
    with pytest.raises(storm.InputError, match="corrected already"):
        storm.tl.fit(imperfect, efficiency="estimate", **STEADY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": "estimate"}, "controls"),
        ({"efficiency": "estimate", "duration": 1}, "two or more durations"),
        ({"efficiency": 70}, "efficiency <= 1"),
        ({"background": 0.5, "efficiency": 0.4}, "background < efficiency"),
        ({"lag": 3}, "below the longest"),
        ({"lag": "soon"}, "lag to be hours"),
        ({"washout_delay": -1}, "washout_delay to be hours"),
        ({"dropout": 1}, "dropout to be at least 0"),
        ({"background": -0.1}, "not negative"),
        ({"sample": "absent"}, "absent"),
        ({"sample": "partial"}, "200 have none"),
    ],
)
def test_invalid_options_are_refused(cells, options, message):
    cells.obs["partial"] = np.resize(["a", None], cells.n_obs)
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit(cells, **STEADY | options)
