"""Burst size and frequency against simulated truth, brute force and the K562 cells."""

from itertools import permutations

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm
from storm_jax.cli import main
from storm_jax.data import burst_sums
from storm_jax.io.loading import load_experiment
from storm_jax.io.options import Options

DESIGN = {"duration": "duration", "size_factor": "true_size_factor"}
WITHOUT_FIT = DESIGN | {"gamma": "true_gamma"}
FIT_OPTIONS = DESIGN | {"method": "steady_state", "efficiency": 0.6, "lag": 0, "dropout": 0}


def simulate_bursts(**options):
    return storm.datasets.simulate_bursts(**{"n_genes": 200, "seed": 1} | options)


def compute_ratio(var, name):
    return var[f"storm_burst_{name}"] / var[f"true_burst_{name}"]


def compute_coverage(var, name):
    low, high = var[f"storm_burst_{name}_low"], var[f"storm_burst_{name}_high"]
    return var[f"true_burst_{name}"].between(low, high).mean()


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_bursts(extrinsic_variance=0.3, efficiency=0.6)
    storm.tl.fit(adata, **FIT_OPTIONS)
    storm.tl.fit_bursts(adata)
    return adata


@pytest.mark.parametrize("name", ["size", "frequency"])
def test_bursts_are_recovered_despite_extrinsic_noise_and_missed_labels(fitted, name):
    assert (compute_ratio(fitted.var, name) - 1).abs().median() < 0.09
    assert 0.9 <= compute_coverage(fitted.var, name) < 0.995
    assert fitted.var["storm_extrinsic_variance"].median() == pytest.approx(0.3, abs=0.03)
    assert (fitted.var["storm_burst_status"] == "ok").all()


@pytest.mark.parametrize(
    "options",
    [
        {"extrinsic_variance": 0.3, "extrinsic_target": "size"},
        {"extrinsic_variance": 0.1, "durations": [0.5, 1, 2, 4]},
    ],
)
def test_estimates_are_unbiased_in_other_designs(options):
    adata = simulate_bursts(**options)
    storm.tl.fit_bursts(adata, **WITHOUT_FIT)
    for name in ("size", "frequency"):
        assert compute_ratio(adata.var, name).median() == pytest.approx(1, abs=0.05)
        assert compute_coverage(adata.var, name) >= 0.9


def test_each_cells_own_efficiency_is_used():
    adata, rng = simulate_bursts(), np.random.default_rng(0)
    adata.obs["rate"] = rate = rng.uniform(0.3, 0.9, adata.n_obs)
    adata.layers["new"] = rng.binomial(adata.layers["new"].toarray().astype(int), rate[:, None])
    storm.tl.fit_bursts(adata, efficiency="rate", **WITHOUT_FIT)
    assert compute_ratio(adata.var, "frequency").median() == pytest.approx(1, abs=0.04)


def test_new_counts_alone_give_the_bursts_and_a_warning(caplog):
    adata = simulate_bursts()
    adata = ad.AnnData(obs=adata.obs, var=adata.var, layers={"new": adata.layers["new"]})
    gamma = adata.var["true_gamma"].iloc[:0:-1]
    storm.tl.fit_bursts(adata, gamma=gamma, **DESIGN)
    var = adata.var.iloc[1:]
    assert (compute_ratio(var, "frequency") - 1).abs().median() < 0.05
    assert compute_coverage(var, "size") >= 0.9
    assert var["storm_extrinsic_variance"].isna().all()
    assert adata.var["storm_burst_status"].iloc[0] == "not_fitted"
    assert "no old counts" in caplog.text


def test_poisson_genes_with_extrinsic_noise_are_not_bursty():
    rng = np.random.default_rng(0)
    mean = np.append(0, np.geomspace(0.01, 100, 400))
    total = rng.poisson(mean * rng.gamma(1 / 0.3, 0.3, (2000, len(mean))))
    adata = ad.AnnData(shape=total.shape, layers={"new": rng.binomial(total, 0.3), "total": total})
    storm.tl.fit_bursts(adata, duration=1, size_factor=1, gamma=0.7, efficiency=0.6)
    assert adata.var["storm_burst_status"].iloc[0] == "no_counts"
    var = adata.var.iloc[1:]
    assert (var["storm_burst_status"] == "poisson").mean() > 0.99
    assert (var["storm_burst_size_low"] > 0).mean() < 0.05
    assert var["storm_burst_size"].between(*var.filter(regex="size_(low|high)").T.values).all()


def test_a_single_burst_is_not_significant():
    new = np.zeros((600, 1))
    new[0] = 30
    adata = ad.AnnData(shape=new.shape, layers={"new": new})
    storm.tl.fit_bursts(adata, duration=1, size_factor=1, gamma=0.3)
    row = adata.var.iloc[0]
    assert row["storm_burst_status"] == "poisson"
    assert row["storm_burst_size_high"] > 5 * row["storm_burst_size"]


def test_sums_match_an_enumeration_of_molecules():
    labeled, unlabeled, size, background, efficiency = 3, 2, 1.7, 0.1, 0.6
    layers = {"new": np.array([[labeled]]), "total": np.array([[labeled + unlabeled]])}
    options = Options(1, size_factor=size, background=background, efficiency=efficiency)
    experiment = load_experiment(ad.AnnData(shape=(1, 1), layers=layers), options).experiment
    values = burst_sums.compute_burst_sums(experiment, np.zeros(1, int)).values[0, 0]
    new = (np.repeat([1, 0], [labeled, unlabeled]) - background) / (efficiency - background)
    weights = {"NEW": new, "OLD": 1 - new}
    for name in ["NEW", "OLD", "NEW_NEW", "NEW_OLD", "OLD_OLD", "NEW_NEW_OLD", "NEW_OLD_OLD"]:
        kinds = name.split("_")
        expected = sum(
            np.prod([weights[kind][index] for kind, index in zip(kinds, molecules, strict=True)])
            for molecules in permutations(range(len(new)), len(kinds))
        )
        assert_allclose(values[getattr(burst_sums, name)], expected / size ** (len(kinds) - 1))


def test_dense_shuffled_view_gives_the_same_estimates(fitted):
    other = fitted.copy()
    for name in ("new", "total"):
        other.layers[name] = other.layers[name].toarray()
    view = other[np.random.default_rng(0).permutation(other.n_obs)]
    storm.tl.fit_bursts(view)
    pd.testing.assert_frame_equal(view.var, fitted.var, rtol=1e-6, check_categorical=False)


def test_results_are_stored_and_a_new_fit_removes_them(fitted, tmp_path):
    storm.write(fitted, tmp_path / "bursts.h5ad")
    adata = storm.read(tmp_path / "bursts.h5ad")
    assert_allclose(adata.var["storm_burst_size"], fitted.var["storm_burst_size"])
    storm.tl.fit(adata, **FIT_OPTIONS)
    assert adata.var.filter(regex="storm_(burst|extrinsic)").empty


def test_groups_are_fitted_separately(fitted):
    adata = fitted.copy()
    adata.obs["group"] = np.repeat(["a", "b", "rare"], [1490, 1490, 20])
    table = storm.tl.fit_bursts(adata, groupby="group").set_index(["group", "gene"])
    assert (table.loc["rare", "burst_status"] == "few_cells").all()
    ratio = table.loc["b", "burst_size"] / adata.var["true_burst_size"]
    assert ratio.median() == pytest.approx(1, abs=0.06)
    assert (table.loc["a", "burst_size"] != table.loc["b", "burst_size"]).all()


def simulate_conditions(replicate_sd):
    """Genes 0-29 double their size, 30-59 their frequency, and 60-89 their gamma."""
    rng, parts = np.random.default_rng(0), {}
    truth = simulate_bursts(n_cells=1).var
    for index in range(6):
        parameters = {}
        for block, name in enumerate(["burst_size", "burst_frequency", "gamma"]):
            is_changed = (np.arange(200) // 30 == block) & (index >= 3)
            noise = rng.lognormal(0, replicate_sd * (name != "gamma"), 200)
            parameters[name] = truth[f"true_{name}"].to_numpy() * (1 + is_changed) * noise
        part = simulate_bursts(n_cells=700, extrinsic_variance=0.1, seed=index, **parameters)
        part.obs = part.obs.assign(treated=index >= 3, replicate=index % 3)
        parts[str(index)] = part
    adata = ad.concat(parts, index_unique="-")
    adata.var = truth
    return adata


def test_comparison_separates_size_from_frequency():
    adata = simulate_conditions(replicate_sd=0.05)
    table = storm.tl.compare_bursts(
        adata, groupby="treated", replicate="replicate", duration=2, gamma="true_gamma"
    )
    assert (table["change"][:30] == "size").mean() > 0.75
    assert (table["change"][30:60] == "frequency").mean() > 0.75
    assert table["change"][60:90].isin(["size", "frequency", "both"]).mean() < 0.15
    assert (table["change"][90:] == "none").mean() > 0.9
    assert table["log2_size_ratio"][:30].median() == pytest.approx(1, abs=0.15)
    assert table["log2_frequency_ratio"][30:60].median() == pytest.approx(1, abs=0.15)


def test_replicates_prevent_false_calls():
    adata = simulate_conditions(replicate_sd=0.25)[:, 90:].copy()
    pooled, replicated = (
        storm.tl.compare_bursts(adata, groupby="treated", replicate=replicate, **WITHOUT_FIT)
        for replicate in (None, "replicate")
    )
    p_values = ["p_size", "p_frequency", "p_alpha"]
    assert (pooled[p_values] < 0.05).mean(axis=None) > 0.2
    assert (replicated[p_values] < 0.05).mean(axis=None) < 0.09


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Run storm.tl.fit first"),
        (WITHOUT_FIT | {"gamma": -1}, "positive"),
        (WITHOUT_FIT | {"gamma": [0.1, 0.2]}, "one for each"),
        (WITHOUT_FIT | {"gamma": "rate"}, "column of var"),
        ({"gamma": 0.3, "size_factor": 1}, "duration="),
        (WITHOUT_FIT | {"layers": {"new": "corrected", "total": "total"}}, "whole counts"),
        (WITHOUT_FIT | {"groupby": "pair"}, "at least 50"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(options, message):
    adata = simulate_bursts(n_cells=200, n_genes=30)
    adata.layers["corrected"] = 0.9 * adata.layers["new"]
    adata.obs["pair"] = np.arange(200) // 2
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit_bursts(adata, **options)
    assert adata.var.filter(like="storm_").empty


def test_count_test_accepts_bursts_and_rejects_the_other_models():
    adata = simulate_bursts(n_cells=1000, n_genes=400)
    bursting, baseline = (
        storm.tl.count_test(adata, model=model, **DESIGN)["p_value"]
        for model in ("bursting", "baseline")
    )
    assert bursting.notna().all()
    assert 0.02 < (bursting < 0.05).mean() < 0.09
    assert (baseline < 0.05).mean() > 0.95
    inflated = storm.datasets.simulate("stationary", n_genes=40, depth=4000, p_off=0.3)
    assert (
        storm.tl.count_test(inflated, model="bursting", **DESIGN)["p_value"] < 0.05
    ).mean() > 0.8


def test_figure_shows_each_bursty_gene(fitted):
    ax = storm.pl.bursts(fitted, genes="gene3")
    expected = fitted.var[["storm_burst_frequency", "storm_burst_size"]]
    assert_allclose(ax.collections[0].get_offsets(), expected)
    assert [text.get_text() for text in ax.texts] == ["gene3"]


@pytest.mark.slow
def test_fit_takes_the_model_with_old_counts():
    adata = simulate_bursts(n_cells=600, n_genes=16, burst_size=3.0)
    model = storm.models.Bursting(1.0, 0.3, 1.0)
    storm.tl.fit(adata, model=model, **FIT_OPTIONS | {"efficiency": 1})
    assert adata.var["storm_burst_size"].median() == pytest.approx(3, rel=0.08)


@pytest.mark.slow
def test_command_writes_bursts(fitted, tmp_path):
    storm.write(fitted, tmp_path / "in.h5ad")
    options = "--duration 2 --size-factor true_size_factor --method steady_state --efficiency 0.6"
    arguments = [*options.split(), "--lag", "0", "--dropout", "0", "--bursts", "--rates-only"]
    assert main(["run", str(tmp_path / "in.h5ad"), "--out", str(tmp_path / "out"), *arguments]) == 0
    rates = pd.read_csv(tmp_path / "out" / "rates.csv")
    assert_allclose(rates["storm_burst_size"], fitted.var["storm_burst_size"], rtol=1e-3)
    assert (tmp_path / "out" / "bursts.png").exists()


@pytest.mark.slow
def test_halves_of_the_k562_cells_agree(mirror, real_data):
    adata = storm.datasets.k562()
    expected = storm.read(real_data / "labeling" / "nascseq2_k562_oneshot.h5ad")
    assert (adata.layers["total"] != expected.layers["total"]).sum() == 0
    storm.tl.fit(adata, duration=2, method="steady_state", efficiency=1, lag=0)
    adata.obs["half"] = np.random.default_rng(0).permutation(adata.n_obs) % 2
    table = storm.tl.compare_bursts(adata, groupby="half")
    table = table[table["status"] == "ok"]
    assert len(table) > 40
    assert (table[["p_size", "p_frequency"]] < 0.05).mean(axis=None) < 0.1
