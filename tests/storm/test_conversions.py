"""The mixture of conversions, against SciPy and against simulated reads."""

import anndata as ad
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from storm_conversions import simulate_reads, write_reads

import storm_jax as storm
from _storm_common.compiling import enable_x64
from storm_jax.io.conversions import fit_conversions


def simulate_file(directory, layout, **options):
    reads, gamma, rates = simulate_reads(0, **{"depth": 300} | options)
    adata = storm.read(write_reads(reads, layout, directory))
    adata.var["true_gamma"] = gamma
    adata.obs["duration"] = np.where(adata.obs_names == "control", 0, 2)
    return adata, reads, rates


@pytest.fixture(scope="module")
def cb_experiment(tmp_path_factory):
    return simulate_file(tmp_path_factory.mktemp("cb"), "cb", sample_count=3, has_control=True)


def fit_bulk(adata):
    return fit_conversions(adata, np.arange(adata.n_obs), adata.obs_names == "control")


@pytest.mark.parametrize("overdispersion", [0, 0.1])
def test_log_prob_is_a_mixture_of_scipys_distributions(overdispersion):
    conversions, thymines = np.arange(12.0), np.array([[8.0], [40.0]])
    new = stats.binom.pmf(conversions, thymines, 0.04)
    if overdispersion:
        new = stats.betabinom.pmf(conversions, thymines, 1 / 0.1, 0.96 / 0.004)
    expected = 0.3 * new + 0.7 * stats.binom.pmf(conversions, thymines, 0.002)
    mixture = storm.ConversionMixture(0.04, 0.002, float(overdispersion))
    log_prob = jax.jit(storm.ConversionMixture.log_prob)(mixture, conversions, thymines, 0.3)
    assert_allclose(np.exp(log_prob), expected, rtol=1e-3)


def test_the_gradient_of_log_prob_matches_finite_differences():
    @jax.jit
    def compute_log_prob(values):
        return storm.ConversionMixture(*values[:3]).log_prob(3.0, 30.0, values[3])

    point, steps = np.array([0.04, 0.002, 0.0, 0.3]), 1e-6 * np.eye(4)
    with enable_x64():
        differences = [compute_log_prob(point + h) - compute_log_prob(point - h) for h in steps]
        assert_allclose(jax.grad(compute_log_prob)(point), np.array(differences) / 2e-6, rtol=1e-4)


def assert_label_rates_are_recovered(adata, reads, rates):
    """Compare with the exact probabilities of each gene's simulated reads."""
    measured = fit_bulk(adata).label_rates
    for index in np.flatnonzero(adata.obs_names != "control"):
        sample = reads[reads["sample"] == adata.obs_names[index]]
        for rate, estimate, error in zip(
            rates.loc[adata.obs_names[index]],
            (measured.efficiency, measured.background),
            (measured.efficiency_error, measured.background_error),
            strict=True,
        ):
            truth = (1 - (1 - rate) ** sample["nT"]).groupby(sample["gene"].astype(str)).mean()
            log_ratio = np.log(estimate[index] / truth.reindex(adata.var_names))
            assert abs(log_ratio.mean()) < 3 * error[index]
            assert log_ratio.std() < 0.01
    assert measured.efficiency_error[adata.obs_names != "control"].max() < 0.05


def test_a_cb_table_gives_each_genes_efficiency_and_background(cb_experiment):
    adata, reads, rates = cb_experiment
    assert_label_rates_are_recovered(adata, reads, rates)
    assert_label_rates_are_recovered(adata[adata.obs_names != "control"], reads, rates)


def test_genes_with_few_reads_do_not_bias_the_rates(tmp_path):
    adata, _, rates = simulate_file(tmp_path, "cb", sample_count=2, gene_count=20_000, depth=5)
    for fit, truth in zip(fit_bulk(adata).samples, np.log(rates.to_numpy()), strict=True):
        assert (abs(fit.parameters[:2] - truth) < 3 * np.sqrt(fit.variance)).all()


def test_slamdunks_totals_give_each_genes_efficiency_and_background(tmp_path):
    assert_label_rates_are_recovered(*simulate_file(tmp_path, "slamdunk", sample_count=3))


def test_a_control_informs_only_the_old_rate(cb_experiment):
    adata, _, rates = cb_experiment
    control, *labeled = (np.exp(fit.parameters[:2]) for fit in fit_bulk(adata).samples)
    assert control[1] == pytest.approx(rates.loc["control", "old_rate"], rel=0.05)
    assert np.min(labeled, axis=0)[0] < control[0] < np.max(labeled, axis=0)[0]


def test_label_rates_survive_subsetting_concatenation_and_saving(cb_experiment, tmp_path):
    adata = cb_experiment[0]
    expected = fit_bulk(adata).label_rates.efficiency[::-1, :20]
    storm.write(ad.concat([adata[2:], adata[:2]])[adata.obs_names[::-1], :20], tmp_path / "a.h5ad")
    for lazy in (False, True):
        restored = storm.read(tmp_path / "a.h5ad", lazy=lazy)
        assert_allclose(fit_bulk(restored).label_rates.efficiency, expected, rtol=1e-6)


@pytest.mark.parametrize("cell_sd", [0, 0.3])
def test_cells_rates_are_shrunk_to_their_samples(tmp_path, cell_sd):
    adata, reads, _ = simulate_file(tmp_path, "dynast", sample_count=1, cell_sd=cell_sd, depth=600)
    fit = fit_conversions(adata, np.zeros(adata.n_obs, int), np.array([False]))
    assert fit.cell_sd == pytest.approx(cell_sd, abs=0.06)
    if cell_sd:
        # Every simulated cell has the same new fraction, so its conversions show its rate.
        conversions = reads.groupby(reads["cell"].astype(str))["TC"].mean()[adata.obs_names]
        assert np.corrcoef(fit.label_rates.relative_efficiency, conversions)[0, 1] > 0.8


def test_one_duration_gives_accurate_gammas_with_honest_intervals(cb_experiment):
    adata = cb_experiment[0][1:].copy()
    truth = adata.var["true_gamma"]
    storm.tl.fit(adata, duration=2)
    assert (adata.var["storm_gamma"] / truth).median() == pytest.approx(1, abs=0.05)
    assert truth.between(adata.var["storm_gamma_low"], adata.var["storm_gamma_high"]).mean() > 0.9
    storm.tl.fit(adata, duration=2, efficiency=1, key_added="counted")
    assert (adata.var["counted_gamma"] / truth).median() < 0.9


def test_the_table_and_figure_show_each_sample(cb_experiment):
    adata, reads, rates = cb_experiment
    table = storm.tl.fit_conversions(adata, duration="duration")
    assert list(table["is_control"]) == [True, False, False, False]
    assert_allclose(table["new_rate"][1:], rates["new_rate"][:3], rtol=0.05)
    axes = storm.pl.conversions(table)
    observed = reads.query("sample == 's0'")["TC"].value_counts(normalize=True).sort_index()
    assert_allclose([bar.get_height() for bar in axes[1].patches[:5]], observed[:5], rtol=1e-5)
    assert_allclose(axes[1].lines[0].get_ydata()[:4], observed[:4], rtol=0.05)


@pytest.mark.slow
def test_a_difference_in_conversion_rate_is_not_a_difference_in_decay(cb_experiment):
    adata, _, rates = cb_experiment
    adata = adata[[rates["new_rate"][:3].idxmin(), rates["new_rate"][:3].idxmax()]].copy()
    adata.obs["group"] = ["low", "high"]
    table = storm.tl.compare(adata, groupby="group", duration=2, steady=True)
    assert abs(table["log2_gamma_ratio"].median()) < 0.15
    assert (table["q_gamma"] < 0.05).sum() <= 1


@pytest.mark.slow
def test_cells_with_conversion_counts_are_fitted(tmp_path):
    adata, _, _ = simulate_file(tmp_path, "dynast", sample_count=2, cell_sd=0.25)
    storm.tl.fit(adata, duration=2)
    ratio = adata.var["storm_gamma"] / adata.var["true_gamma"]
    assert ratio.median() == pytest.approx(1, abs=0.06)
    assert list(storm.tl.fit_conversions(adata, duration=2)["sample"]) == ["s0, 2 h", "s1, 2 h"]
